#include "window.h"

#include "base/size.h"

#include <string.h>

rs_status rs_window_skip(rs_window *window, uint64_t size, rs_error *err) {
    RS_TRY(rs_file_check_range(window->file, window->position, size, err));
    window->position += size;
    return RS_OK;
}

rs_status rs_window_read(void *bytes, rs_window *window, uint64_t size, rs_error *err) {
    uint64_t offset = window->position;
    RS_TRY(rs_window_skip(window, size, err));
    if (size > sizeof window->buffer)
        return rs_file_read(bytes, window->file, offset, size, err);
    if (offset + size > window->end) {
        uint64_t filled = rs_min(sizeof window->buffer, window->file->size - offset);
        RS_TRY(rs_file_read(window->buffer, window->file, offset, filled, err));
        window->start = offset;
        window->end = offset + filled;
    }
    memcpy(bytes, window->buffer + (offset - window->start), size);
    return RS_OK;
}

rs_status rs_window_number(uint64_t *out, rs_window *window, size_t size, rs_error *err) {
    *out = 0;
    return rs_window_read(out, window, size, err);
}
