/* Moving a tile between memory and the files of a catalog, in runs that are as long as possible.
 * Rectangles here are in the coordinates of a stored tensor's matrix. */
#include "parcel.h"

/* Every parcel of the target looks through all parts, so a tile in more is gathered instead. */
#define MOST_PARTS 128

typedef enum action {
    MEASURE, /* what LAND would need */
    LAND,    /* reads parcels into the tile's memory one after another, and leaves them there */
    LOAD,    /* reads them through the staging buffer into the patches */
    COMPARE,
    STORE
} action;

/* Where a patch meets a piece. */
typedef struct rs_fragment {
    const rs_piece *piece;
    const rs_patch *patch;
    rs_rect stored;
    rs_matrix values; /* (stored.rows, stored.cols), in the tile */
} fragment;

/* Fragments of one stored tensor that lie side by side, so that their rows join up. */
typedef struct strip {
    const fragment *items;
    size_t count;
    rs_rect stored;
} strip;

typedef struct transfer {
    const rs_catalog *catalog;
    rs_worker *worker;
    action action;
    rs_error *err;
    bool records_copies; /* into the parcel that is being stored, as they are made */
    uint64_t landed_bytes;
    uint64_t part_count; /* at most, as MEASURE finds */
} transfer;

/* Returns false if they do not meet. */
static bool meet(fragment *out, const rs_piece *piece, const rs_patch *patch) {
    rs_rect part = rs_rect_overlap(piece->block->rect, patch->rect);
    if (rs_rect_area(part) == 0)
        return false;
    *out = (fragment){piece, patch, rs_block_stored(piece->view, piece->block, part),
                      rs_part_of(&patch->values, patch->rect, part)};
    if (piece->view->is_transposed)
        out->values = rs_matrix_transposed(out->values);
    return true;
}

/* ---- One parcel. ---- */

static rs_status fail_replica(transfer *t, const rs_parcel *p, const fragment *f, rs_rect part,
                              rs_difference difference) {
    const rs_catalog *catalog = t->catalog;
    const rs_piece *first = rs_catalog_pieces(catalog, f->patch->param, f->piece->slot).items;
    uint64_t element = (part.row + difference.row) * rs_shape_cols(&f->piece->view->shape) +
                       part.col + difference.col;
    return rs_fail(t->err, RS_ECORRUPT,
                   "copies of the %s of '%s' differ: '%s' in %s is not as in %s, first at element "
                   "%" PRIu64 ", by up to %g; if the files do belong together, --replicas first "
                   "takes the first copy",
                   catalog->model.slot_names[f->piece->slot],
                   catalog->model.params.items[f->patch->param].name, f->piece->view->name,
                   catalog->files.items[p->extent->file]->path,
                   catalog->files.items[first->extents.items[0].file]->path, element,
                   difference.largest);
}

static rs_status copy_fragment(transfer *t, const fragment *f, const rs_parcel *p) {
    rs_rect part = rs_rect_overlap(f->stored, p->stored);
    if (rs_rect_area(part) == 0)
        return RS_OK;
    rs_matrix in_tile = rs_part_of(&f->values, f->stored, part);
    if (t->records_copies)
        return rs_parcel_fill(p, part, &in_tile, t->worker, t->err);
    rs_matrix staged = rs_part_of(&p->staged, p->stored, part);
    rs_difference difference = {0};
    if (t->action == STORE)
        rs_matrix_copy(&staged, &in_tile);
    else if (t->action == LOAD)
        rs_matrix_copy(&in_tile, &staged);
    else
        difference = rs_matrix_compare(&in_tile, &staged);
    if (difference.count == 0)
        return RS_OK;
    return rs_tolerate(t->catalog->faults, fail_replica(t, p, f, part, difference), t->err);
}

static rs_status copy_from_parts(transfer *t, const fragment *whole, const rs_parcel *p) {
    fragment f;
    RS_EACH (part, t->worker->parts)
        if (part->task == whole->patch->task && meet(&f, whole->piece, part))
            RS_TRY(copy_fragment(t, &f, p));
    return RS_OK;
}

static rs_status copy_fragments(transfer *t, const strip *s, const rs_parcel *p) {
    RS_EACH (f, *s)
        RS_TRY(t->worker->parts.count > 0 ? copy_from_parts(t, f, p) : copy_fragment(t, f, p));
    return RS_OK;
}

static rs_status land(transfer *t, const strip *s, const rs_parcel *p) {
    RS_TRY(rs_parcel_read(p, t->worker, t->err));
    RS_EACH (f, *s) {
        rs_rect stored = rs_rect_overlap(f->stored, p->stored);
        if (rs_rect_area(stored) == 0)
            continue;
        rs_patch part = *f->patch;
        part.rect = rs_block_logical(f->piece->view, f->piece->block, stored);
        part.values = rs_part_of(&p->staged, p->stored, stored);
        if (f->piece->view->is_transposed)
            part.values = rs_matrix_transposed(part.values);
        RS_PUSH(t->worker->parts, part, &t->worker->arena, t->err);
    }
    return RS_OK;
}

static rs_status store(transfer *t, const strip *s, const rs_parcel *p) {
    t->records_copies = true;
    RS_EACH (f, *s)
        t->records_copies &= rs_parcel_fills_in_one_pass(p, &f->values);
    RS_TRY(copy_fragments(t, s, p));
    if (!t->records_copies)
        RS_TRY(rs_parcel_record(p, t->worker, t->err));
    return rs_parcel_write(p, t->worker, t->err);
}

static rs_status move_parcel(transfer *t, const strip *s, const rs_parcel *p) {
    switch (t->action) {
    case MEASURE:
        t->part_count += s->count;
        return RS_OK;
    case LAND:
        return land(t, s, p);
    case STORE:
        return store(t, s, p);
    default:
        RS_TRY(rs_parcel_read(p, t->worker, t->err));
        return copy_fragments(t, s, p);
    }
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

/* Gives a parcel its place in memory. One that is only measured gets none. */
static char *place(transfer *t, uint64_t offset, uint64_t bytes, uint64_t alignment) {
    uint64_t lead = offset % alignment;
    if (t->action != MEASURE && t->action != LAND)
        return t->worker->staging + lead;
    uint64_t start = t->landed_bytes + lead;
    t->landed_bytes = rs_round_up(start + bytes, alignment);
    return t->action == LAND ? t->worker->landing + start : NULL;
}

static rs_status move_area(transfer *t, const strip *s, const rs_extent *extent, rs_rect area) {
    rs_dtype dtype = rs_extent_dtype(t->catalog, extent);
    uint64_t size = rs_dtype_size(dtype);
    uint64_t width = rs_shape_cols(&s->items[0].piece->view->shape);
    uint64_t alignment = rs_disk_alignment(t->catalog->files.items[extent->file]->disk);
    uint64_t room = t->worker->staging_bytes - 2 * alignment;
    uint64_t cols = even_step(area.cols, room / size);
    uint64_t pitch = staging_pitch(cols * size, width * size, alignment);
    uint64_t rows = even_step(area.rows, room / pitch);
    for (uint64_t row = area.row; row < area.row + area.rows; row += rows) {
        for (uint64_t col = area.col; col < area.col + area.cols; col += cols) {
            rs_parcel p = {t->catalog, extent, .file_pitch = width * size};
            p.stored = rs_rect_overlap(area, (rs_rect){row, col, rows, cols});
            p.offset = extent->offset + (row * width + col - extent->begin) * size;
            char *data = place(t, p.offset, p.stored.rows * pitch, alignment);
            p.staged = (rs_matrix){data, dtype, p.stored.rows, p.stored.cols, pitch / size, 1};
            RS_TRY(move_parcel(t, s, &p));
        }
    }
    return RS_OK;
}

static rs_status move_extent(transfer *t, const strip *s, const rs_extent *extent) {
    uint64_t width = rs_shape_cols(&s->items[0].piece->view->shape);
    uint64_t at = rs_max(extent->begin, s->stored.row * width);
    uint64_t end = rs_min(extent->begin + extent->count, (s->stored.row + s->stored.rows) * width);
    while (at < end) {
        rs_rect rect = rs_rect_of_range(at, end, width);
        at += rs_rect_area(rect);
        rs_rect area = rs_rect_overlap(rect, s->stored);
        if (rs_rect_area(area) > 0)
            RS_TRY(move_area(t, s, extent, area));
    }
    return RS_OK;
}

/* ---- Strips. ---- */

static rs_status move_strip(transfer *t, const strip *s) {
    const rs_piece *piece = s->items[0].piece;
    RS_EACH (extent, piece->extents) {
        bool is_copy = piece->is_copy || extent->is_copy;
        if (t->action == STORE || is_copy == (t->action == COMPARE))
            RS_TRY(move_extent(t, s, extent));
    }
    return RS_OK;
}

static bool continues(const strip *s, const fragment *next) {
    const rs_piece *piece = s->items[0].piece;
    return next->piece->extents.items == piece->extents.items &&
           next->piece->is_copy == piece->is_copy && next->stored.row == s->stored.row &&
           next->stored.rows == s->stored.rows &&
           next->stored.col == s->stored.col + s->stored.cols;
}

static rs_status move_fragments(transfer *t) {
    const rs_worker *worker = t->worker;
    for (size_t at = 0; at < worker->fragments.count;) {
        const fragment *first = &worker->fragments.items[at];
        strip s = {first, 1, first->stored};
        while (at + s.count < worker->fragments.count && continues(&s, first + s.count))
            s.stored.cols += first[s.count++].stored.cols;
        RS_TRY(move_strip(t, &s));
        at += s.count;
    }
    return RS_OK;
}

static int by_stored_position(const void *left, const void *right) {
    const fragment *a = left;
    const fragment *b = right;
    if (a->piece->extents.items != b->piece->extents.items)
        return a->piece->extents.items < b->piece->extents.items ? -1 : 1;
    return a->stored.row != b->stored.row ? rs_compare_u64(a->stored.row, b->stored.row)
                                          : rs_compare_u64(a->stored.col, b->stored.col);
}

static rs_status add_fragments(rs_worker *worker, const rs_patch *patch, rs_pieces pieces,
                               rs_error *err) {
    fragment f;
    RS_EACH (piece, pieces)
        if (meet(&f, piece, patch))
            RS_PUSH(worker->fragments, f, &worker->arena, err);
    return RS_OK;
}

static rs_status ask_provider(const rs_catalog *source, const rs_tile *tile, rs_worker *worker,
                              rs_error *err) {
    RS_EACH (patch, *tile) {
        const rs_slot *slots = source->model.params.items[patch->param].slots;
        int stored = slots[patch->slot].origin;
        RS_TRY(source->provide(source, &patch->values, patch->param, stored, patch->rect, err));
        if (source->files.count > 0)
            worker->bytes_read += rs_rect_area(patch->rect) * rs_dtype_size(slots[stored].dtype);
    }
    return RS_OK;
}

static bool can_land(const rs_catalog *source, rs_worker *worker, rs_error *err) {
    transfer t = {source, worker, MEASURE, .err = err};
    return worker->landing && move_fragments(&t) == RS_OK && t.part_count <= MOST_PARTS &&
           t.landed_bytes <= worker->landing_bytes;
}

rs_status rs_tile_load(const rs_catalog *source, const rs_tile *tile, rs_worker *worker,
                       rs_error *err) {
    worker->parts.count = 0;
    if (source->provide)
        return ask_provider(source, tile, worker, err);
    worker->fragments.count = 0;
    RS_EACH (patch, *tile) {
        int stored = source->model.params.items[patch->param].slots[patch->slot].origin;
        RS_TRY(add_fragments(worker, patch, rs_catalog_pieces(source, patch->param, stored), err));
    }
    RS_SORT(worker->fragments, by_stored_position);
    action reading = can_land(source, worker, err) ? LAND : LOAD;
    RS_TRY(move_fragments(&(transfer){source, worker, reading, .err = err}));
    if (source->trusts_replicas)
        return RS_OK;
    return move_fragments(&(transfer){source, worker, COMPARE, .err = err});
}

rs_status rs_tile_store(const rs_catalog *target, const rs_tile *tile, rs_worker *worker,
                        rs_error *err) {
    worker->fragments.count = 0;
    RS_EACH (patch, *tile) {
        const rs_param *param = &target->model.params.items[patch->param];
        for (int slot = 0; slot < target->model.slot_count; slot++)
            if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == patch->slot)
                RS_TRY(add_fragments(worker, patch, rs_catalog_pieces(target, patch->param, slot),
                                     err));
    }
    RS_SORT(worker->fragments, by_stored_position);
    return move_fragments(&(transfer){target, worker, STORE, .err = err});
}
