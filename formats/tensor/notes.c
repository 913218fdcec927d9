#include "tensor/notes.h"

#include <stdio.h>

rs_status rs_format_line(const char **out, rs_arena *arena, rs_error *err, const char *format,
                         va_list args) {
    char line[sizeof err->message];
    vsnprintf(line, sizeof line, format, args);
    return rs_arena_printf(out, arena, err, "%s", line);
}

static rs_status add_line(rs_names *lines, rs_arena *arena, rs_error *err, const char *format,
                          va_list args) {
    const char *line;
    RS_TRY(rs_format_line(&line, arena, err, format, args));
    RS_PUSH(*lines, line, arena, err);
    return RS_OK;
}

rs_status rs_note(rs_notes *notes, rs_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    rs_status status = add_line(&notes->remarks, notes->arena, err, format, args);
    va_end(args);
    return status;
}

rs_status rs_note_action(rs_notes *notes, rs_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    rs_status status = add_line(&notes->actions, notes->arena, err, format, args);
    va_end(args);
    return status;
}
