#include "log/console.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

#define COLUMNS 80

typedef struct style {
    FILE *stream;
    const char *lead;
    const char *indent; /* of further lines; NULL for one line of any length */
} style;

static void print(const rs_group *group, style how, const char *format, va_list args) {
    char line[4096];
    rs_arena arena = {0};
    rs_text text = {.arena = &arena};
    if (group->rank != 0)
        return;
    vsnprintf(line, sizeof line, format, args);
    rs_text_printable(&text, line);
    const char *at = text.failed ? "out of memory" : rs_text_string(&text);
    for (const char *lead = how.lead; *at; lead = how.indent) {
        size_t length =
            how.indent ? rs_first_line(at, " ", COLUMNS - strlen(lead), false) : strlen(at);
        fprintf(how.stream, "%s%.*s\n", lead, (int)length, at);
        at += length + (at[length] == ' ');
    }
    fflush(how.stream);
    rs_arena_free(&arena);
}

void rs_print_status(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    print(group, (style){.stream = stderr, .lead = "reshard-train: "}, format, args);
    va_end(args);
}

void rs_print_result(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    print(group, (style){.stream = stdout, .lead = ""}, format, args);
    va_end(args);
}

void rs_print_warning(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    print(group, (style){.stream = stderr, .lead = "WARNING: ", .indent = "         "}, format,
          args);
    va_end(args);
}

void rs_print_note(const rs_group *group, const char *format, ...) {
    va_list args;
    va_start(args, format);
    print(group, (style){.stream = stderr, .lead = "  note: ", .indent = "        "}, format, args);
    va_end(args);
}
