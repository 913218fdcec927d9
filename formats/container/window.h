/* Reads a file front to back through a small buffer, so that what is skipped is never read. Errors
 * name the file. */
#ifndef RS_CONTAINER_WINDOW_H
#define RS_CONTAINER_WINDOW_H

#include "store/file.h"

/* Start with `rs_window window = {.file = file}`. */
typedef struct rs_window {
    rs_file *file;
    uint64_t position; /* of the next byte; never past the end of the file */
    uint64_t start;    /* the buffer holds the bytes from `start` up to `end` */
    uint64_t end;
    char buffer[4096];
} rs_window;

rs_status rs_window_read(void *bytes, rs_window *window, uint64_t size, rs_error *err);
/* An unsigned little-endian number of at most 8 bytes. */
rs_status rs_window_number(uint64_t *out, rs_window *window, size_t size, rs_error *err);
rs_status rs_window_skip(rs_window *window, uint64_t size, rs_error *err);

#endif
