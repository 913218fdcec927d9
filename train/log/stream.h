/* A file that grows as the run goes. */
#ifndef RS_TRAIN_LOG_STREAM_H
#define RS_TRAIN_LOG_STREAM_H

#include "base/text.h"

#include <stdio.h>

typedef struct rs_stream {
    const char *path; /* set by the caller */
    FILE *file;       /* the arena closes it */
} rs_stream;

rs_status rs_stream_open(rs_stream *stream, const char *mode, rs_arena *arena, rs_error *err);
/* Opens a file of JSON lines, and drops those from the first with a "step" after `last_step`. */
rs_status rs_stream_resume(rs_stream *stream, int64_t last_step, rs_arena *arena, rs_error *err);
/* Flushes too. */
rs_status rs_stream_append(const rs_stream *stream, const rs_text *text, rs_error *err);
/* The error that errno stands for. */
rs_status rs_cannot_write(const char *path, rs_error *err);
/* Refuses an existing file that does not begin as ours do. */
rs_status rs_stream_check_start(const char *path, const char *start, rs_error *err);

#endif
