/* Moving a tile between memory and the files of a catalog, in runs that are as long as possible.
 * Rectangles here are in the coordinates of a stored tensor's matrix. */
#include "engine/pass.h"

#include "engine/team.h"
#include "io/checksums.h"

typedef enum direction {
    LOAD,
    COMPARE,
    STORE
} direction;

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
    direction direction;
    rs_error *err;
} transfer;

/* A rectangle of an extent, in the staging buffer. */
typedef struct window {
    const rs_extent *extent;
    rs_rect stored;
    rs_matrix staged;
    uint64_t offset;     /* in the file, of its first element */
    uint64_t file_pitch; /* bytes from one row to the next in the file */
} window;

/* ---- One window. ---- */

typedef struct term_keeper {
    transfer *t;
    uint32_t file;
    rs_status status;
} term_keeper;

/* The rows of a strided rectangle make one term for each block. */
static rs_status keep_term(term_keeper *k, rs_term term) {
    rs_worker *worker = k->t->worker;
    rs_file_term kept = {term, k->file, k->t->direction == STORE};
    rs_file_term *last =
        worker->terms.count > 0 ? &worker->terms.items[worker->terms.count - 1] : NULL;
    if (last && last->file == kept.file && last->is_written == kept.is_written &&
        last->term.block == term.block) {
        last->term.bytes += term.bytes;
        last->term.value ^= term.value;
        return RS_OK;
    }
    RS_PUSH(worker->terms, kept, &worker->arena, k->t->err);
    return RS_OK;
}

static void hear_term(void *state, rs_term term) {
    term_keeper *k = state;
    if (k->status == RS_OK && k->t->worker->keeps_terms)
        k->status = keep_term(k, term);
}

/* A window's rows, or all of it if they join up in the file. */
static rs_errand runs_of(const window *w) {
    uint64_t size = rs_dtype_size(w->staged.dtype);
    rs_errand runs = {w->extent->file,       w->offset,     w->stored.rows,
                      w->stored.cols * size, w->file_pitch, w->staged.row_stride * size};
    if (runs.run_bytes == runs.file_pitch) {
        runs.run_bytes *= runs.runs;
        runs.runs = 1;
    }
    return runs;
}

static rs_status read_run(transfer *t, const rs_extent *extent, char *bytes, uint64_t offset,
                          uint64_t size) {
    const rs_catalog *catalog = t->catalog;
    rs_file *file = catalog->files.items[extent->file];
    term_keeper keeper = {t, extent->file, RS_OK};
    rs_term_listener listener = {hear_term, &keeper};
    t->worker->bytes_read += size;
    RS_TRY(rs_file_read_bulk(bytes, file, offset, size, t->err));
    if (rs_checksums_check(file, bytes, offset, size, &listener, t->err) == RS_OK)
        return keeper.status;
    rs_error_prefix(t->err, "%s of '%s'", catalog->model.slot_names[extent->slot],
                    catalog->layout.views.items[extent->view].name);
    return rs_tolerate(catalog->faults, rs_error_status(t->err), t->err);
}

static rs_status read_window(transfer *t, const window *w) {
    rs_errand e = runs_of(w);
    for (uint64_t run = 0; run < e.runs; run++)
        RS_TRY(read_run(t, w->extent, w->staged.data + run * e.memory_pitch,
                        e.offset + run * e.file_pitch, e.run_bytes));
    return RS_OK;
}

static rs_status write_window(transfer *t, const window *w) {
    rs_errand e = runs_of(w);
    term_keeper keeper = {t, w->extent->file, RS_OK};
    rs_term_listener listener = {hear_term, &keeper};
    for (uint64_t run = 0; run < e.runs; run++)
        rs_checksums_record(t->catalog->files.items[e.file]->checksums,
                            w->staged.data + run * e.memory_pitch, e.offset + run * e.file_pitch,
                            e.run_bytes, &listener);
    RS_TRY(keeper.status);
    return rs_relay_write(t->worker->relay, t->catalog, e, w->staged.data, t->err);
}

static rs_status fail_replica(transfer *t, const window *w, const fragment *f, rs_rect part,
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
                   catalog->files.items[w->extent->file]->path,
                   catalog->files.items[first->extents.items[0].file]->path, element,
                   difference.largest);
}

static rs_status copy_fragments(transfer *t, const strip *s, const window *w) {
    RS_EACH (f, *s) {
        rs_rect part = rs_rect_overlap(f->stored, w->stored);
        if (rs_rect_area(part) == 0)
            continue;
        rs_matrix staged = rs_part_of(&w->staged, w->stored, part);
        rs_matrix in_tile = rs_part_of(&f->values, f->stored, part);
        rs_difference difference = {0};
        if (t->direction == STORE)
            rs_matrix_copy(&staged, &in_tile);
        else if (t->direction == LOAD)
            rs_matrix_copy(&in_tile, &staged);
        else
            difference = rs_matrix_compare(&in_tile, &staged);
        if (difference.count > 0)
            RS_TRY(
                rs_tolerate(t->catalog->faults, fail_replica(t, w, f, part, difference), t->err));
    }
    return RS_OK;
}

static rs_status move_window(transfer *t, const strip *s, const window *w) {
    if (t->direction != STORE)
        RS_TRY(read_window(t, w));
    RS_TRY(copy_fragments(t, s, w));
    return t->direction == STORE ? write_window(t, w) : RS_OK;
}

/* ---- One rectangle of an extent, cut into windows. ---- */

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
            window w = {.extent = extent, .file_pitch = width * size};
            w.stored = rs_rect_overlap(area, (rs_rect){row, col, rows, cols});
            w.offset = extent->offset + (row * width + col - extent->begin) * size;
            w.staged = (rs_matrix){t->worker->staging + w.offset % alignment,
                                   dtype,
                                   w.stored.rows,
                                   w.stored.cols,
                                   pitch / size,
                                   1};
            RS_TRY(move_window(t, s, &w));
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
        if (t->direction == STORE || is_copy == (t->direction == COMPARE))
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

static rs_status move_fragments(const rs_catalog *catalog, direction way, rs_worker *worker,
                                rs_error *err) {
    transfer t = {catalog, worker, way, err};
    for (size_t at = 0; at < worker->fragments.count;) {
        const fragment *first = &worker->fragments.items[at];
        strip s = {first, 1, first->stored};
        while (at + s.count < worker->fragments.count && continues(&s, first + s.count))
            s.stored.cols += first[s.count++].stored.cols;
        RS_TRY(move_strip(&t, &s));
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
    RS_EACH (piece, pieces) {
        rs_rect part = rs_rect_overlap(piece->block->rect, patch->rect);
        if (rs_rect_area(part) == 0)
            continue;
        fragment f = {piece, patch, rs_block_stored(piece->view, piece->block, part),
                      rs_part_of(&patch->values, patch->rect, part)};
        if (piece->view->is_transposed)
            f.values = rs_matrix_transposed(f.values);
        RS_PUSH(worker->fragments, f, &worker->arena, err);
    }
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

rs_status rs_tile_load(const rs_catalog *source, const rs_tile *tile, rs_worker *worker,
                       rs_error *err) {
    if (source->provide)
        return ask_provider(source, tile, worker, err);
    worker->fragments.count = 0;
    RS_EACH (patch, *tile) {
        int stored = source->model.params.items[patch->param].slots[patch->slot].origin;
        RS_TRY(add_fragments(worker, patch, rs_catalog_pieces(source, patch->param, stored), err));
    }
    RS_SORT(worker->fragments, by_stored_position);
    RS_TRY(move_fragments(source, LOAD, worker, err));
    return source->trusts_replicas ? RS_OK : move_fragments(source, COMPARE, worker, err);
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
    return move_fragments(target, STORE, worker, err);
}
