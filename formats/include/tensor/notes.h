/* What a reader or a planner has to tell the user. Only a report reads it. */
#ifndef RS_TENSOR_NOTES_H
#define RS_TENSOR_NOTES_H

#include "base/arena.h"

#include <stdarg.h>

/* Start with `{.arena = arena}`. */
typedef struct rs_notes {
    rs_arena *arena;
    rs_names actions; /* what the user must do */
    rs_names remarks; /* routine ones, never a loss or a guess */
} rs_notes;

rs_status rs_note(rs_notes *notes, rs_error *err, const char *format, ...) RS_PRINTF(3);
rs_status rs_note_action(rs_notes *notes, rs_error *err, const char *format, ...) RS_PRINTF(3);
/* A line for a report, cut to the length of an error's message. */
rs_status rs_format_line(const char **out, rs_arena *arena, rs_error *err, const char *format,
                         va_list args);

#endif
