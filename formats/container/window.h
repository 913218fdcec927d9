/* Reads a file front to back. Its reads grow while what is skipped is small, so that a dense header
 * takes few calls and large tensors are never read. Errors name the file. */
#ifndef RS_CONTAINER_WINDOW_H
#define RS_CONTAINER_WINDOW_H

#include "store/file.h"

/* The caller sets the first four members. What it reads of a view, the view holds. */
typedef struct rs_window {
    rs_file *file;
    uint64_t position; /* of the next byte; never past the end of the file */
    uint64_t limit;    /* nothing is read ahead beyond it */
    rs_arena *arena;   /* for the buffer */
    const char *bytes; /* from `start` up to `end` */
    uint64_t start;
    uint64_t end;
    char *buffer;
    size_t capacity;
} rs_window;

rs_status rs_window_read(void *bytes, rs_window *window, uint64_t size, rs_error *err);
/* An unsigned little-endian number of at most 8 bytes. */
rs_status rs_window_number(uint64_t *out, rs_window *window, size_t size, rs_error *err);
rs_status rs_window_skip(rs_window *window, uint64_t size, rs_error *err);

#endif
