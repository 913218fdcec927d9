#include "prefetch.h"

#include "io_item.h"

#define LONGEST_SKIP (32 * RS_KIB) /* of unwanted bytes within a request */
#define LONGEST_REQUEST (8 * RS_MIB)

static int by_position(const void *left, const void *right) {
    const rs_fetch *a = left;
    const rs_fetch *b = right;
    return a->file != b->file ? rs_compare_u64((uintptr_t)a->file, (uintptr_t)b->file)
                              : rs_compare_u64(a->offset, b->offset);
}

static rs_status list_reads(rs_prefetch *out, const rs_tiling *tiling, rs_thread *thread,
                            rs_arena *arena, rs_error *err) {
    const rs_metadata *stored = rs_metadata_stored(tiling->pass->source);
    rs_tile tile = {0};
    for (uint64_t index = 0; index < tiling->tile_count && !stored->provide; index++) {
        RS_TRY(rs_thread_take_tile(&tile, thread, tiling, index, arena, err));
        if (rs_tile_is_derived(tiling->pass->source, &tile))
            continue;
        RS_TRY(rs_plan_reads(thread, stored, &tile, err));
        RS_EACH (read, thread->reads.items) {
            rs_fetch range = {.file = stored->files.items[read->extent.file],
                              .offset = read->offset,
                              .size =
                                  rs_rect_area(read->stored) * rs_dtype_size(read->buffer.dtype)};
            if (rs_file_is_remote(range.file) && rs_io_item_is_contiguous(read))
                RS_PUSH(out->ranges, range, arena, err);
        }
    }
    return RS_OK;
}

static void merge_ranges(rs_prefetch *out, char *room, uint64_t room_bytes) {
    size_t kept = 0;
    RS_SORT(out->ranges, by_position);
    RS_EACH (range, out->ranges) {
        rs_fetch *last = kept > 0 ? &out->ranges.items[kept - 1] : NULL;
        bool joins = last && last->file == range->file &&
                     range->offset <= last->offset + last->size + LONGEST_SKIP;
        uint64_t start = joins ? last->offset + last->size : range->offset;
        uint64_t more = rs_max(range->offset + range->size, start) - start;
        if (more > room_bytes)
            continue;
        range->bytes = room;
        room += more;
        room_bytes -= more;
        if (joins)
            last->size += more;
        else
            out->ranges.items[kept++] = *range;
    }
    out->ranges.count = kept;
}

rs_status rs_prefetch_plan(rs_prefetch *out, const rs_tiling *tiling, char *room,
                           uint64_t room_bytes, rs_thread *thread, rs_arena *arena, rs_error *err) {
    *out = (rs_prefetch){0};
    if (room_bytes > 0)
        RS_TRY(list_reads(out, tiling, thread, arena, err));
    merge_ranges(out, room, room_bytes);
    RS_EACH (range, out->ranges) {
        uint64_t step = rs_divide_up(range->size, rs_divide_up(range->size, LONGEST_REQUEST));
        for (uint64_t at = 0; at < range->size; at += step) {
            rs_fetch request = {.file = range->file,
                                .offset = range->offset + at,
                                .size = rs_min(step, range->size - at),
                                .bytes = range->bytes + at};
            RS_PUSH(out->requests, request, arena, err);
        }
    }
    return RS_OK;
}

const char *rs_prefetch_find(const rs_prefetch *prefetch, const rs_file *file, uint64_t offset,
                             uint64_t size) {
    rs_fetch wanted = {.file = (rs_file *)file, .offset = offset};
    size_t low = 0; /* ends as the first range that begins after the offset */
    for (size_t high = prefetch ? prefetch->ranges.count : 0; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (by_position(&prefetch->ranges.items[middle], &wanted) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    const rs_fetch *range = low > 0 ? &prefetch->ranges.items[low - 1] : NULL;
    if (!range || range->file != file || offset + size > range->offset + range->size)
        return NULL;
    return range->bytes + (offset - range->offset);
}
