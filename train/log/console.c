#include "log/console.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

static void print_line(FILE *stream, const char *prefix, const char *format, va_list args) {
    char line[4096];
    rs_arena arena = {0};
    rs_text text = {.arena = &arena};
    vsnprintf(line, sizeof line, format, args);
    rs_text_printable(&text, line);
    fprintf(stream, "%s%s\n", prefix, text.failed ? "out of memory" : rs_text_string(&text));
    fflush(stream);
    rs_arena_free(&arena);
}

void rs_say(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (group->rank == 0)
        print_line(stderr, "reshard-train: ", format, args);
    va_end(args);
}

void rs_show(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (group->rank == 0)
        print_line(stdout, "", format, args);
    va_end(args);
}
