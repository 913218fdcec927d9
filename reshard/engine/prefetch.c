#include "prefetch.h"

#include "io_item.h"

#define LONGEST_SKIP (32 * RS_KIB) /* of unwanted bytes within a request */
#define LONGEST_REQUEST (8 * RS_MIB)
#define LONGEST_SHORT_READ RS_MIB
#define ENTRY_BYTES (4 * sizeof(rs_fetch)) /* in an array that has grown by doubling */

static int by_position(const void *left, const void *right) {
    const rs_fetch *a = left;
    const rs_fetch *b = right;
    return a->file != b->file ? rs_compare_u64((uintptr_t)a->file, (uintptr_t)b->file)
                              : rs_compare_u64(a->offset, b->offset);
}

/* The ranges that some tiles will read, before they are merged. */
typedef struct read_list {
    rs_prefetch *out;
    uint64_t longest; /* of the ranges that are listed */
    uint64_t bytes;   /* of those, and of their entries */
    rs_tile tile;
    rs_thread *thread;
    rs_arena *arena;
} read_list;

static rs_status list_stored(read_list *list, const rs_metadata *stored, const rs_tile *tile,
                             rs_error *err) {
    if (stored->provide)
        return RS_OK;
    RS_TRY(rs_plan_reads(list->thread, stored, tile, err));
    RS_EACH (read, list->thread->reads.items) {
        rs_fetch range = {.file = stored->files.items[read->extent.file],
                          .offset = read->offset,
                          .size = rs_rect_area(read->stored) * rs_dtype_size(read->buffer.dtype)};
        if (!rs_file_is_remote(range.file) || !rs_io_item_is_contiguous(read) ||
            range.size > list->longest)
            continue;
        RS_PUSH(list->out->ranges, range, list->arena, err);
        list->bytes += range.size + ENTRY_BYTES;
    }
    return RS_OK;
}

/* Follows rs_tile_load. An operation that moves no element reads the part's own rectangle of each
 * input that has the part's shape. */
static rs_status list_loads(read_list *list, const rs_metadata *source, const rs_tile *tile,
                            rs_error *err) {
    if (!rs_tile_is_derived(source, tile))
        return list_stored(list, rs_metadata_stored(source), tile, err);
    RS_EACH (part, *tile) {
        const rs_derivation *derivation = rs_derivation_of(source, part->param, part->slot);
        const rs_shape *shape = rs_slot_shape(&source->model.params.items[part->param], part->slot);
        rs_tile_part same = *part;
        rs_tile alone = {.items = &same, .count = 1};
        if (!derivation)
            RS_TRY(list_stored(list, rs_metadata_stored(source), &alone, err));
        if (!derivation || derivation->boxes || derivation->operation->transposes)
            continue;
        for (size_t i = 0; i < derivation->input_count; i++) {
            const rs_input *input = &derivation->inputs[i];
            same.param = input->param;
            same.slot = input->slot;
            if (rs_shape_equal(shape, rs_slot_shape(rs_input_param(input), input->slot)))
                RS_TRY(list_loads(list, input->metadata, &alone, err));
        }
    }
    return RS_OK;
}

static rs_status list_tile(read_list *list, const rs_tiling *tiling, uint64_t index,
                           rs_error *err) {
    const rs_pass *pass = tiling->pass;
    RS_TRY(rs_thread_take_tile(&list->tile, list->thread, tiling, index, list->arena, err));
    RS_TRY(list_loads(list, pass->source, &list->tile, err));
    if (!pass->second_load)
        return RS_OK;
    return list_loads(list, pass->second_load(pass, &list->tile), &list->tile, err);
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

static rs_status make_requests(rs_prefetch *out, char *room, uint64_t room_bytes, rs_arena *arena,
                               rs_error *err) {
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

rs_status rs_prefetch_plan(rs_prefetch *out, const rs_tiling *tiling, char *room,
                           uint64_t room_bytes, rs_thread *thread, rs_arena *arena, rs_error *err) {
    read_list list = {.out = out, .longest = UINT64_MAX, .thread = thread, .arena = arena};
    *out = (rs_prefetch){0};
    for (uint64_t index = 0; index < tiling->tile_count && room_bytes > 0; index++)
        RS_TRY(list_tile(&list, tiling, index, err));
    return make_requests(out, room, room_bytes, arena, err);
}

/* A quarter of the room is left for the bytes that requests skip. */
rs_status rs_prefetch_plan_next(rs_prefetch *out, uint64_t *next, const rs_tiling *tiling,
                                char *room, uint64_t room_bytes, rs_thread *thread, rs_arena *arena,
                                rs_error *err) {
    read_list list = {.out = out, .longest = LONGEST_SHORT_READ, .thread = thread, .arena = arena};
    *out = (rs_prefetch){0};
    for (uint64_t first = *next; *next < tiling->tile_count; ++*next) {
        size_t before = out->ranges.count;
        RS_TRY(list_tile(&list, tiling, *next, err));
        if (list.bytes > room_bytes / 4 * 3 && *next > first) {
            out->ranges.count = before;
            break;
        }
    }
    return make_requests(out, room, room_bytes, arena, err);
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
