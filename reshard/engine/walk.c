#include "walk.h"

/* ---- Fragments. ---- */

bool rs_meet(rs_fragment *out, const rs_stored_box *stored_box, const rs_tile_part *patch) {
    rs_rect part = rs_rect_overlap(stored_box->box->rect, patch->rect);
    if (rs_rect_area(part) == 0)
        return false;
    *out = (rs_fragment){stored_box, patch, rs_box_stored(stored_box->shard, stored_box->box, part),
                         rs_part_of(&patch->values, patch->rect, part)};
    if (stored_box->shard->is_transposed)
        out->values = rs_matrix_transposed(out->values);
    return true;
}

bool rs_narrow(rs_fragment *out, const rs_fragment *f, const rs_parcel *p) {
    *out = *f;
    out->stored = rs_rect_overlap(f->stored, p->stored);
    if (rs_rect_area(out->stored) == 0)
        return false;
    out->values = rs_part_of(&f->values, f->stored, out->stored);
    return true;
}

static int by_stored_position(const void *left, const void *right) {
    const rs_fragment *a = left;
    const rs_fragment *b = right;
    if (a->stored_box->extents.items != b->stored_box->extents.items)
        return a->stored_box->extents.items < b->stored_box->extents.items ? -1 : 1;
    return a->stored.row != b->stored.row ? rs_compare_u64(a->stored.row, b->stored.row)
                                          : rs_compare_u64(a->stored.col, b->stored.col);
}

static rs_status add_fragments(rs_fragments *fragments, const rs_tile_part *patch,
                               rs_stored_boxes stored_boxes, rs_arena *arena, rs_error *err) {
    rs_fragment f;
    RS_EACH (stored_box, stored_boxes)
        if (rs_meet(&f, stored_box, patch))
            RS_PUSH(*fragments, f, arena, err);
    return RS_OK;
}

rs_status rs_find_source_fragments(rs_thread *thread, const rs_metadata *source,
                                   const rs_tile *tile, rs_error *err) {
    thread->source_fragments.count = 0;
    RS_EACH (patch, *tile) {
        int stored = source->model.params.items[patch->param].slots[patch->slot].origin;
        RS_TRY(add_fragments(&thread->source_fragments, patch,
                             rs_metadata_stored_boxes(source, patch->param, stored), &thread->arena,
                             err));
    }
    RS_SORT(thread->source_fragments, by_stored_position);
    return RS_OK;
}

rs_status rs_find_target_fragments(rs_thread *thread, const rs_metadata *target,
                                   const rs_tile *tile, rs_error *err) {
    thread->target_fragments.count = 0;
    RS_EACH (patch, *tile) {
        const rs_param *param = &target->model.params.items[patch->param];
        for (int slot = 0; slot < target->model.slot_count; slot++)
            if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == patch->slot)
                RS_TRY(add_fragments(&thread->target_fragments, patch,
                                     rs_metadata_stored_boxes(target, patch->param, slot),
                                     &thread->arena, err));
    }
    RS_SORT(thread->target_fragments, by_stored_position);
    return RS_OK;
}

/* ---- One rectangle of an extent, cut into parcels. ---- */

/* Direct I/O needs every run to have the same place in a page of memory as in a page of its file,
 * and room around it. */
static uint64_t staging_pitch(uint64_t row_bytes, uint64_t file_pitch, uint64_t alignment) {
    if (row_bytes == file_pitch)
        return row_bytes;
    return rs_round_up(row_bytes, alignment) + alignment + file_pitch % alignment;
}

static uint64_t even_step(uint64_t size, uint64_t most) {
    return rs_divide_up(size, rs_divide_up(size, rs_max(most, 1)));
}

static rs_status walk_area(rs_walk *w, const rs_strip *s, const rs_extent *extent, rs_rect area) {
    rs_dtype dtype = rs_extent_dtype(w->metadata, extent);
    uint64_t size = rs_dtype_size(dtype);
    uint64_t width = rs_shape_cols(&s->items[0].stored_box->shard->shape);
    uint64_t alignment = rs_disk_alignment(w->metadata->files.items[extent->file]->disk);
    uint64_t room = w->thread->staging_bytes - 2 * alignment;
    uint64_t cols = even_step(area.cols, room / size);
    uint64_t pitch = staging_pitch(cols * size, width * size, alignment);
    uint64_t rows = even_step(area.rows, room / pitch);
    for (uint64_t row = area.row; row < area.row + area.rows; row += rows) {
        for (uint64_t col = area.col; col < area.col + area.cols; col += cols) {
            rs_parcel p = {w->metadata, extent, .file_pitch = width * size};
            p.stored = rs_rect_overlap(area, (rs_rect){row, col, rows, cols});
            p.offset = extent->offset + (row * width + col - extent->begin) * size;
            p.staged = (rs_matrix){NULL, dtype, p.stored.rows, p.stored.cols, pitch / size, 1};
            rs_parcel_place(&p, w->thread->staging);
            RS_TRY(w->visit(w, s, &p));
        }
    }
    return RS_OK;
}

static rs_status walk_extent(rs_walk *w, const rs_strip *s, const rs_extent *extent) {
    uint64_t width = rs_shape_cols(&s->items[0].stored_box->shard->shape);
    uint64_t at = rs_max(extent->begin, s->stored.row * width);
    uint64_t end = rs_min(extent->begin + extent->count, (s->stored.row + s->stored.rows) * width);
    while (at < end) {
        rs_rect rect = rs_rect_of_range(at, end, width);
        at += rs_rect_area(rect);
        rs_rect area = rs_rect_overlap(rect, s->stored);
        if (rs_rect_area(area) > 0)
            RS_TRY(walk_area(w, s, extent, area));
    }
    return RS_OK;
}

/* ---- Strips. ---- */

bool rs_strip_fills_in_one_pass(const rs_strip *strip, const rs_parcel *parcel) {
    RS_EACH (f, *strip)
        if (!rs_fills_in_one_pass(parcel->staged.dtype, &f->values))
            return false;
    return true;
}

static rs_status walk_strip(rs_walk *w, const rs_strip *s) {
    const rs_stored_box *stored_box = s->items[0].stored_box;
    RS_EACH (extent, stored_box->extents) {
        bool is_replica = stored_box->is_replica || extent->is_replica;
        if (w->route == RS_TARGET_ALL || is_replica == (w->route == RS_SOURCE_COPIES))
            RS_TRY(walk_extent(w, s, extent));
    }
    return RS_OK;
}

static bool continues(const rs_strip *s, const rs_fragment *next) {
    const rs_stored_box *stored_box = s->items[0].stored_box;
    return next->stored_box->extents.items == stored_box->extents.items &&
           next->stored_box->is_replica == stored_box->is_replica &&
           next->stored.row == s->stored.row && next->stored.rows == s->stored.rows &&
           next->stored.col == s->stored.col + s->stored.cols;
}

rs_status rs_walk_parcels(rs_walk *walk) {
    const rs_fragments *fragments = walk->route == RS_TARGET_ALL ? &walk->thread->target_fragments
                                                                 : &walk->thread->source_fragments;
    for (size_t at = 0; at < fragments->count;) {
        const rs_fragment *first = &fragments->items[at];
        rs_strip s = {first, 1, first->stored};
        while (at + s.count < fragments->count && continues(&s, first + s.count))
            s.stored.cols += first[s.count++].stored.cols;
        RS_TRY(walk_strip(walk, &s));
        at += s.count;
    }
    return RS_OK;
}
