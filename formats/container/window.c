#include "window.h"

#include "base/size.h"
#include "store/held.h"

#include <string.h>

#define SHORTEST_READ RS_KIB
#define LONGEST_READ RS_MIB
#define WIDEST_GAP (16 * RS_KIB) /* that is worth reading over */

rs_status rs_window_skip(rs_window *window, uint64_t size, rs_error *err) {
    RS_TRY(rs_file_check_range(window->file, window->position, size, err));
    window->position += size;
    return RS_OK;
}

/* Makes the window show at least a range. */
static rs_status move_to(rs_window *w, uint64_t offset, uint64_t size, rs_error *err) {
    bool is_near = offset >= w->start && offset <= w->end + WIDEST_GAP;
    uint64_t ahead = is_near ? rs_min(2 * (w->end - w->start), LONGEST_READ) : 0;
    ahead = rs_min(rs_max(ahead, SHORTEST_READ), w->limit - rs_min(offset, w->limit));
    rs_gap range = {.offset = offset, .size = rs_min(rs_max(size, ahead), w->file->size - offset)};
    w->start = w->end = offset;
    w->bytes = rs_file_held(&w->end, w->file, offset, size);
    if (!w->bytes) {
        RS_TRY(rs_file_hold(w->file, &range, 1, err));
        w->bytes = rs_file_held(&w->end, w->file, offset, size);
    }
    if (w->bytes)
        return RS_OK;
    char *buffer = rs_arena_grow(w->arena, w->buffer, &w->capacity, range.size, 1);
    if (!buffer)
        return rs_out_of_memory(err);
    w->bytes = w->buffer = buffer;
    RS_TRY(rs_file_read(buffer, w->file, offset, range.size, err));
    w->end = offset + range.size;
    return RS_OK;
}

rs_status rs_window_read(void *bytes, rs_window *window, uint64_t size, rs_error *err) {
    uint64_t offset = window->position;
    if (size == 0)
        return RS_OK;
    if (offset >= window->end || size > window->end - offset) {
        RS_TRY(rs_file_check_range(window->file, offset, size, err));
        if (size > LONGEST_READ) {
            window->position += size;
            return rs_file_read(bytes, window->file, offset, size, err);
        }
        RS_TRY(move_to(window, offset, size, err));
    }
    window->position += size;
    memcpy(bytes, window->bytes + (offset - window->start), size);
    return RS_OK;
}

rs_status rs_window_number(uint64_t *out, rs_window *window, size_t size, rs_error *err) {
    *out = 0;
    return rs_window_read(out, window, size, err);
}
