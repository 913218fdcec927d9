/* From a tile to its read items or write items. */
#include "io_item.h"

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
    *out = *overlap;
    out->stored = rs_rect_overlap(overlap->stored, stored);
    if (rs_rect_area(out->stored) == 0)
        return false;
    out->values = rs_part_of(&overlap->values, overlap->stored, out->stored);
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

/* Whether `b` continues the rows of `a` to the right. */
static bool are_side_by_side(const rs_overlap *a, const rs_overlap *b) {
    return b->stored_box->extents.items == a->stored_box->extents.items &&
           b->stored_box->is_replica == a->stored_box->is_replica &&
           b->stored.row == a->stored.row && b->stored.rows == a->stored.rows &&
           b->stored.col == a->stored.col + a->stored.cols;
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
    const rs_extent *extent = item.extent;
    rs_dtype dtype = rs_extent_dtype(item.metadata, extent);
    uint64_t size = rs_dtype_size(dtype);
    uint64_t width = rs_shape_cols(&item.overlaps.items[0].stored_box->shard->shape);
    uint64_t alignment = rs_disk_alignment(item.metadata->files.items[extent->file]->disk);
    uint64_t room = thread->staging_bytes - 2 * alignment;
    uint64_t cols = even_step(area.cols, room / size);
    uint64_t pitch = buffer_pitch(cols * size, width * size, alignment);
    uint64_t rows = even_step(area.rows, room / pitch);
    item.file_pitch = width * size;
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

/* Turns the plan's overlaps into items. An extent is a flat range, and so up to three rectangles:
 * the end of a row, whole rows, and the start of a row. */
static rs_status make_items(rs_io_plan *plan, const rs_metadata *metadata, bool skips_replicas,
                            rs_thread *thread, rs_error *err) {
    RS_SORT(plan->overlaps, by_stored_position);
    plan->items.count = 0;
    for (size_t next = 0; next < plan->overlaps.count;) {
        const rs_overlap *first = &plan->overlaps.items[next];
        rs_io_item item = {.metadata = metadata, .overlaps = {.items = first, .count = 1}};
        rs_rect joined = first->stored;
        while (++next < plan->overlaps.count &&
               are_side_by_side(&plan->overlaps.items[next - 1], &plan->overlaps.items[next]))
            joined.cols += first[item.overlaps.count++].stored.cols;
        uint64_t width = rs_shape_cols(&first->stored_box->shard->shape);
        RS_EACH (extent, first->stored_box->extents) {
            item.extent = extent;
            item.is_replica = first->stored_box->is_replica || extent->is_replica;
            if (item.is_replica && skips_replicas)
                continue;
            uint64_t at = rs_max(extent->begin, joined.row * width);
            uint64_t end =
                rs_min(extent->begin + extent->count, (joined.row + joined.rows) * width);
            while (at < end) {
                rs_rect rect = rs_rect_of_range(at, end, width);
                rs_rect area = rs_rect_overlap(rect, joined);
                at += rs_rect_area(rect);
                if (rs_rect_area(area) > 0)
                    RS_TRY(cut_into_items(plan, item, area, thread, err));
            }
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
    return make_items(&thread->reads, source, thread->policy.trusts_replicas, thread, err);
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
    return make_items(&thread->writes, target, false, thread, err);
}
