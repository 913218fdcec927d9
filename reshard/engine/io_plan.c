/* From a tile to its read items or write items. */
#include "io_item.h"
#include "parts.h"

/* In a bucket, reading this much more is quicker than another request. */
#define LONGEST_SKIP (512 * RS_KIB)

/* ---- Overlaps. ---- */

bool rs_overlap_find(rs_overlap *out, const rs_stored_box *stored_box, const rs_tile_part *part) {
    rs_rect common = rs_rect_overlap(stored_box->box->rect, part->rect);
    if (rs_rect_area(common) == 0)
        return false;
    *out = (rs_overlap){.stored_box = stored_box,
                        .part = part,
                        .stored = rs_box_stored(stored_box->shard, stored_box->box, common),
                        .values = rs_part_of(&part->values, part->rect, common)};
    if (stored_box->shard->is_transposed)
        out->values = rs_matrix_transposed(out->values);
    return true;
}

bool rs_overlap_clip(rs_overlap *out, const rs_overlap *overlap, rs_rect stored) {
    const rs_stored_box *stored_box = overlap->stored_box;
    rs_rect common = rs_rect_overlap(overlap->stored, stored);
    if (rs_rect_area(common) == 0)
        return false;
    rs_rect all = rs_box_logical(stored_box->shard, stored_box->box, overlap->stored);
    rs_rect kept = rs_box_logical(stored_box->shard, stored_box->box, common);
    if (rs_rect_area(kept) == 0)
        return false;
    *out = *overlap;
    out->stored = rs_box_stored(stored_box->shard, stored_box->box, kept);
    out->values = stored_box->shard->is_transposed
                      ? rs_part_of(&out->values, rs_rect_transposed(all), rs_rect_transposed(kept))
                      : rs_part_of(&out->values, all, kept);
    return true;
}

static rs_status add_overlaps(rs_io_plan *plan, const rs_tile_part *part,
                              rs_stored_boxes stored_boxes, rs_arena *arena, rs_error *err) {
    rs_overlap overlap;
    RS_EACH (stored_box, stored_boxes)
        if (rs_overlap_find(&overlap, stored_box, part))
            RS_PUSH(plan->overlaps, overlap, arena, err);
    return RS_OK;
}

static int by_stored_position(const void *left, const void *right) {
    const rs_overlap *a = left;
    const rs_overlap *b = right;
    if (a->stored_box->extents.items != b->stored_box->extents.items)
        return a->stored_box->extents.items < b->stored_box->extents.items ? -1 : 1;
    return a->stored.row != b->stored.row ? rs_compare_u64(a->stored.row, b->stored.row)
                                          : rs_compare_u64(a->stored.col, b->stored.col);
}

static bool share_extents(const rs_overlap *a, const rs_overlap *b) {
    return b->stored_box->extents.items == a->stored_box->extents.items &&
           b->stored_box->is_replica == a->stored_box->is_replica;
}

static bool has_gaps(const rs_overlap *overlap) {
    return rs_rect_area(overlap->stored) != overlap->values.rows * overlap->values.cols;
}

/* Counts the sorted overlaps, from number `at` on, that interleave, and gives the rectangle that
 * they span. They fill it if they are one more than their boxes' gap. */
static size_t count_interleaved(rs_rect *spanned, const rs_io_plan *plan, size_t at) {
    const rs_overlap *first = &plan->overlaps.items[at];
    uint64_t gap = has_gaps(first) ? first->stored_box->box->gap : 0;
    bool is_transposed = first->stored_box->shard->is_transposed;
    rs_rect expected = first->stored;
    size_t count = 1;
    *spanned = first->stored;
    for (; count <= gap && at + count < plan->overlaps.count; count++) {
        const rs_overlap *next = first + count;
        ++*(is_transposed ? &expected.col : &expected.row);
        if (!share_extents(first, next) || next->stored_box->box->gap != gap ||
            memcmp(&next->stored, &expected, sizeof expected) != 0)
            break;
        ++*(is_transposed ? &spanned->cols : &spanned->rows);
    }
    return count;
}

/* A read item may take in gaps, but a write item may not. So where a tile has only some of the
 * boxes that interleave, which tiling avoids, each of their rows becomes an overlap. */
static rs_status split_at_gaps(rs_io_plan *plan, rs_arena *arena, rs_error *err) {
    RS_SORT(plan->overlaps, by_stored_position);
    size_t sorted = plan->overlaps.count;
    for (size_t at = 0, end = 0; at < sorted; at = end) {
        rs_rect spanned;
        size_t count = count_interleaved(&spanned, plan, at);
        end = rs_min(at + count, sorted);
        if (end - at > plan->overlaps.items[at].stored_box->box->gap)
            continue;
        for (size_t i = at; i < end; i++) {
            rs_overlap whole = plan->overlaps.items[i];
            const rs_shard *shard = whole.stored_box->shard;
            const rs_box *box = whole.stored_box->box;
            rs_rect row = rs_box_logical(shard, box, whole.stored);
            uint64_t rows = has_gaps(&whole) ? row.rows : 0;
            row.rows = 1;
            for (uint64_t done = 0; done < rows; done++, row.row++) {
                if (done > 0)
                    RS_PUSH(plan->overlaps, whole, arena, err);
                rs_overlap_clip(&plan->overlaps.items[done > 0 ? plan->overlaps.count - 1 : i],
                                &whole, rs_box_stored(shard, box, row));
            }
        }
    }
    return RS_OK;
}

/* Takes the sorted overlaps, from number `at` on, that lie side by side or interleave. */
static rs_overlaps join_overlaps(rs_rect *joined, const rs_io_plan *plan, size_t at) {
    rs_overlaps taken = {.items = &plan->overlaps.items[at],
                         .count = count_interleaved(joined, plan, at)};
    while (at + taken.count < plan->overlaps.count &&
           share_extents(taken.items, &taken.items[taken.count])) {
        rs_rect next;
        size_t count = count_interleaved(&next, plan, at + taken.count);
        if (next.row != joined->row || next.rows != joined->rows ||
            next.col != joined->col + joined->cols)
            break;
        joined->cols += next.cols;
        taken.count += count;
    }
    return taken;
}

/* ---- Items. ---- */

/* Bytes from one row to the next in an item's buffer. Rows that are apart in the file each keep
 * their offset within a page, and have room for the whole pages that a direct read transfers. */
static uint64_t buffer_pitch(uint64_t row_bytes, uint64_t file_pitch, uint64_t alignment) {
    if (row_bytes == file_pitch)
        return row_bytes;
    return rs_round_up(row_bytes, alignment) + alignment + file_pitch % alignment;
}

/* The step, no larger than `most`, that cuts `size` into the fewest and most equal parts. */
static uint64_t even_step(uint64_t size, uint64_t most) {
    return rs_divide_up(size, rs_divide_up(size, rs_max(most, 1)));
}

/* Cuts a rectangle of an extent into items that fit the staging buffer. `item` has all the members
 * that they have in common. */
static rs_status cut_into_items(rs_io_plan *plan, rs_io_item item, rs_rect area, rs_thread *thread,
                                rs_error *err) {
    const rs_extent *extent = &item.extent;
    rs_dtype dtype = rs_extent_dtype(item.metadata, extent);
    uint64_t size = rs_dtype_size(dtype);
    uint64_t width = rs_shard_cols(item.overlaps.items[0].stored_box->shard);
    const rs_file *file = item.metadata->files.items[extent->file];
    uint64_t alignment = rs_disk_alignment(file->disk);
    uint64_t room = thread->staging_bytes - 2 * alignment;
    uint64_t cols = even_step(area.cols, room / size);
    uint64_t pitch = buffer_pitch(cols * size, width * size, alignment);
    item.file_pitch = width * size;
    if (rs_file_is_remote(file) && item.file_pitch <= rs_min(cols * size + LONGEST_SKIP, room))
        pitch = item.file_pitch;
    uint64_t rows = even_step(area.rows, room / pitch);
    for (uint64_t row = area.row; row < area.row + area.rows; row += rows) {
        for (uint64_t col = area.col; col < area.col + area.cols; col += cols) {
            item.stored = rs_rect_overlap(
                area, (rs_rect){.row = row, .col = col, .rows = rows, .cols = cols});
            item.offset = extent->offset + (row * width + col - extent->begin) * size;
            item.buffer = (rs_matrix){.dtype = dtype,
                                      .rows = item.stored.rows,
                                      .cols = item.stored.cols,
                                      .row_stride = pitch / size,
                                      .col_stride = 1};
            rs_io_item_place(&item, thread->staging);
            RS_PUSH(plan->items, item, &thread->arena, err);
        }
    }
    return RS_OK;
}

/* Adds the items of `item`'s extent that lie in a rectangle of the shard. An extent is a flat
 * range, and so up to three rectangles: the end of a row, whole rows, and the start of a row.
 * `place` is where the extent lies in a part, or NULL. */
static rs_status add_items(rs_io_plan *plan, rs_io_item item, rs_rect joined, char *place,
                           rs_thread *thread, rs_error *err) {
    const rs_extent *extent = &item.extent;
    rs_dtype dtype = rs_extent_dtype(item.metadata, extent);
    uint64_t width = rs_shard_cols(item.overlaps.items[0].stored_box->shard);
    uint64_t end = rs_min(extent->begin + extent->count, (joined.row + joined.rows) * width);
    for (uint64_t at = rs_max(extent->begin, joined.row * width); at < end;) {
        rs_rect rect = rs_rect_of_range(at, end, width);
        rs_rect area = rs_rect_overlap(rect, joined);
        at += rs_rect_area(rect);
        if (rs_rect_area(area) > 0 && !place)
            RS_TRY(cut_into_items(plan, item, area, thread, err));
        if (rs_rect_area(area) == 0 || !place)
            continue;
        uint64_t before = (area.row * width + area.col - extent->begin) * rs_dtype_size(dtype);
        item.stored = area;
        item.offset = extent->offset + before;
        item.file_pitch = width * rs_dtype_size(dtype);
        item.buffer = rs_dense(place + before, dtype, area.rows, area.cols);
        item.buffer.row_stride = width;
        RS_PUSH(plan->items, item, &thread->arena, err);
    }
    return RS_OK;
}

static rs_status add_items_in_parts(rs_io_plan *plan, rs_io_item item, rs_rect joined,
                                    rs_thread *thread, rs_error *err) {
    const rs_filling *filling = thread->filling;
    rs_extent whole = item.extent;
    rs_span found = rs_batch_find(filling->batch, whole.file, whole.offset,
                                  whole.offset + rs_extent_bytes(item.metadata, &whole));
    for (size_t i = found.begin; i < found.end; i++) {
        const rs_file_part *part = filling->batch->parts.items[i];
        item.extent = rs_extent_within(item.metadata, &whole, part);
        RS_TRY(add_items(plan, item, joined,
                         filling->bytes[i] + (item.extent.offset - part->offset), thread, err));
    }
    return RS_OK;
}

/* Turns the plan's overlaps into items. */
static rs_status make_items(rs_io_plan *plan, const rs_metadata *metadata, bool skips_replicas,
                            rs_thread *thread, rs_error *err) {
    bool is_in_parts = plan == &thread->writes && thread->filling;
    RS_SORT(plan->overlaps, by_stored_position);
    plan->items.count = 0;
    for (size_t next = 0; next < plan->overlaps.count;) {
        const rs_overlap *first = &plan->overlaps.items[next];
        rs_rect joined;
        rs_io_item item = {.metadata = metadata, .overlaps = join_overlaps(&joined, plan, next)};
        next += item.overlaps.count;
        uint64_t elements = 0;
        RS_EACH (overlap, item.overlaps)
            elements += overlap->values.rows * overlap->values.cols;
        item.takes_gaps = elements < rs_rect_area(joined);
        uint64_t width = rs_shard_cols(first->stored_box->shard);
        RS_EACH_EXTENT_IN (extent, first->stored_box->extents, joined.row * width,
                           (joined.row + joined.rows) * width) {
            item.extent = *extent;
            item.is_replica = first->stored_box->is_replica || extent->is_replica;
            if (is_in_parts)
                RS_TRY(add_items_in_parts(plan, item, joined, thread, err));
            else if (!(item.is_replica && skips_replicas))
                RS_TRY(add_items(plan, item, joined, NULL, thread, err));
        }
    }
    return RS_OK;
}

rs_status rs_plan_reads(rs_thread *thread, const rs_metadata *source, const rs_tile *tile,
                        rs_error *err) {
    thread->reads.overlaps.count = 0;
    RS_EACH (part, *tile) {
        int origin = source->model.params.items[part->param].slots[part->slot].origin;
        rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(source, part->param, origin);
        RS_TRY(add_overlaps(&thread->reads, part, stored_boxes, &thread->arena, err));
    }
    return make_items(&thread->reads, source,
                      thread->policy.trusts_replicas || thread->is_repeating, thread, err);
}

rs_status rs_plan_writes(rs_thread *thread, const rs_metadata *target, const rs_tile *tile,
                         rs_error *err) {
    thread->writes.overlaps.count = 0;
    RS_EACH (part, *tile) {
        const rs_param *param = &target->model.params.items[part->param];
        for (int slot = 0; slot < target->model.slot_count; slot++) {
            if (!rs_param_has_tensor(param, slot) || param->slots[slot].origin != part->slot)
                continue;
            rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(target, part->param, slot);
            RS_TRY(add_overlaps(&thread->writes, part, stored_boxes, &thread->arena, err));
        }
    }
    RS_TRY(split_at_gaps(&thread->writes, &thread->arena, err));
    return make_items(&thread->writes, target, false, thread, err);
}
