/* Turning strided tensors, and boxes of larger ones, into extents. */
#include "container/torch_save.h"

#include <stdio.h>

/* Each run of a strided tensor is an extent. */
#define MOST_RUNS (UINT64_C(1) << 18)

/* The first axis from which on the elements lie end to end. */
static int dense_from(const rs_torch_tensor *t, uint64_t *run) {
    int axis = t->shape.ndim;
    for (*run = 1; axis > 0; *run *= t->shape.dims[--axis])
        if (t->shape.dims[axis - 1] != 1 && t->strides[axis - 1] != *run)
            break;
    return axis;
}

bool rs_torch_is_dense(const rs_torch_tensor *tensor) {
    uint64_t run;
    return rs_shape_elements(&tensor->shape) == 0 || dense_from(tensor, &run) == 0;
}

bool rs_torch_same_tensor(const rs_torch_tensor *a, const rs_torch_tensor *b) {
    return a->file == b->file && a->offset == b->offset && a->dtype == b->dtype &&
           rs_shape_equal(&a->shape, &b->shape) && rs_shape_elements(&a->shape) > 0 &&
           memcmp(a->strides, b->strides, sizeof a->strides) == 0;
}

static rs_status wrap_error(const rs_metadata *metadata, size_t shard, int slot,
                            const rs_torch_tensor *t, rs_error *err) {
    return rs_wrap(err, "%s: %s of '%s'", metadata->files.items[t->file]->path,
                   metadata->model.slot_names[slot], metadata->layout.shards.items[shard].name);
}

static rs_status add_run(rs_metadata *metadata, size_t shard, int slot, const rs_torch_tensor *t,
                         uint64_t at, uint64_t begin, uint64_t count, rs_error *err) {
    uint64_t offset = t->offset + at * rs_dtype_size(t->dtype);
    rs_stored_array stored = {.shard = shard,
                              .slot = slot,
                              .file = t->file,
                              .offset = offset,
                              .dtype = t->dtype,
                              .shape = {.ndim = 1, .dims = {count}}};
    return rs_metadata_add_part(metadata, &stored, begin, err);
}

rs_status rs_torch_place_flat(rs_metadata *metadata, size_t shard, int slot,
                              const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                              uint64_t count, rs_error *err) {
    uint64_t held = rs_shape_elements(&tensor->shape);
    if (rs_torch_is_dense(tensor) && at <= held && count <= held - at)
        return add_run(metadata, shard, slot, tensor, at, begin, count, err);
    rs_error_set(err, RS_ECORRUPT,
                 "it should be elements %" PRIu64 " to %" PRIu64 " of a flat buffer, but that has "
                 "shape %s; the file is from another model or topology",
                 at, at + count, rs_shape_label(&tensor->shape).text);
    return wrap_error(metadata, shard, slot, tensor, err);
}

/* Gives RS_NONE for a part that is all padding. */
static rs_status keep_part(size_t *out, rs_torch_placer *placer, const rs_shard *part,
                           const char *key, rs_error *err) {
    rs_metadata *metadata = placer->metadata;
    *out = part->boxes.count > 0 ? metadata->layout.shards.count : RS_NONE;
    if (*out == RS_NONE)
        return RS_OK;
    RS_PUSH(metadata->layout.shards, *part, metadata->arena, err);
    RS_TRY(rs_arena_printf(&key, metadata->arena, err, "%s", key));
    return rs_map_put(&placer->parts, key, *out, metadata->arena, err);
}

/* The shard of a box that is no rectangle of its shard's matrix. */
static rs_status find_window(size_t *shard, rs_torch_placer *placer, const uint64_t *origin,
                             const rs_shape *shape, rs_error *err) {
    rs_metadata *metadata = placer->metadata;
    const rs_shard *whole = &metadata->layout.shards.items[*shard];
    uint64_t first = 0;
    uint64_t last = 0;
    for (int axis = 0; axis < shape->ndim; axis++) {
        first = first * whole->shape.dims[axis] + origin[axis];
        last = last * whole->shape.dims[axis] + origin[axis] + shape->dims[axis] - 1;
    }
    rs_label key;
    snprintf(key.text, sizeof key.text, "%zu %" PRIu64 " %" PRIu64, *shard, first, last);
    *shard = rs_map_get(&placer->parts, key.text);
    if (*shard != RS_NONE)
        return RS_OK;
    rs_shard window;
    RS_TRY(
        rs_shard_window(&window, whole, origin, shape, RS_MOST_STORED_RUNS, metadata->arena, err));
    return keep_part(shard, placer, &window, key.text, err);
}

rs_status rs_torch_part(size_t *out, rs_torch_placer *placer, size_t shard, rs_rect rect,
                        bool is_column_major, rs_error *err) {
    rs_metadata *metadata = placer->metadata;
    rs_label key;
    snprintf(key.text, sizeof key.text, "%zu %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %d",
             shard, rect.row, rect.col, rect.rows, rect.cols, is_column_major);
    *out = rs_map_get(&placer->parts, key.text);
    if (*out != RS_NONE)
        return RS_OK;
    rs_shard part;
    RS_TRY(rs_shard_part(&part, &metadata->layout.shards.items[shard], rect, is_column_major,
                         metadata->arena, err));
    return keep_part(out, placer, &part, key.text, err);
}

/* The tensor's elements, in order, are the shard's from `begin` on. */
static rs_status add_runs(rs_metadata *metadata, size_t shard, int slot, const rs_torch_tensor *t,
                          uint64_t begin, rs_error *err) {
    uint64_t run;
    int outer_axes = dense_from(t, &run);
    uint64_t runs = rs_shape_elements(&t->shape) / run;
    if (runs > MOST_RUNS) {
        rs_error_set(err, RS_EUNSUPPORTED,
                     "its strides scatter it into %" PRIu64 " runs; save it .contiguous()", runs);
        return wrap_error(metadata, shard, slot, t, err);
    }
    for (uint64_t i = 0; i < runs; i++) {
        uint64_t at = 0;
        uint64_t rest = i;
        for (int axis = outer_axes; axis-- > 0; rest /= t->shape.dims[axis])
            at += rest % t->shape.dims[axis] * t->strides[axis];
        RS_TRY(add_run(metadata, shard, slot, t, at, begin + i * run, run, err));
    }
    return RS_OK;
}

static rs_status check_box(const rs_shape *whole, const rs_shape *box, const uint64_t *origin,
                           rs_error *err) {
    bool fits = origin ? whole->ndim == box->ndim : rs_shape_equal(whole, box);
    for (int axis = 0; origin && fits && axis < whole->ndim; axis++)
        fits = origin[axis] <= whole->dims[axis] &&
               box->dims[axis] <= whole->dims[axis] - origin[axis];
    if (fits)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "it has shape %s, which does not fit %s; the file is from another model or "
                   "topology",
                   rs_shape_label(box).text, rs_shape_label(whole).text);
}

rs_status rs_torch_place(rs_torch_placer *placer, size_t shard, int slot,
                         const rs_torch_tensor *tensor, const uint64_t *origin, rs_error *err) {
    static const uint64_t start[RS_MAX_DIMS];
    rs_metadata *metadata = placer->metadata;
    rs_shape whole = metadata->layout.shards.items[shard].shape;
    bool is_matrix = whole.ndim == 2 && metadata->layout.shards.items[shard].width == 0;
    const rs_shape *box = &tensor->shape;
    if (check_box(&whole, box, origin, err) != RS_OK)
        return wrap_error(metadata, shard, slot, tensor, err);
    if (rs_shape_elements(box) == 0)
        return add_run(metadata, shard, slot, tensor, 0, 0, 0, err);
    origin = origin ? origin : start;
    if (is_matrix && tensor->strides[0] == 1 && !rs_torch_is_dense(tensor)) {
        rs_rect rect = {
            .row = origin[0], .col = origin[1], .rows = box->dims[0], .cols = box->dims[1]};
        rs_torch_tensor transposed = *tensor;
        transposed.shape = (rs_shape){.ndim = 2, .dims = {rect.cols, rect.rows}};
        transposed.strides[0] = tensor->strides[1];
        transposed.strides[1] = 1;
        RS_TRY(rs_torch_part(&shard, placer, shard, rect, true, err));
        return shard == RS_NONE ? RS_OK : add_runs(metadata, shard, slot, &transposed, 0, err);
    }
    /* Boxes that differ only on the first axis are flat ranges of one shard. */
    if (rs_shape_cols(box) != rs_shape_cols(&whole)) {
        rs_shape column = *box;
        uint64_t corner[RS_MAX_DIMS] = {0};
        column.dims[0] = whole.dims[0];
        memcpy(corner + 1, origin + 1, (box->ndim - 1) * sizeof *corner);
        RS_TRY(find_window(&shard, placer, corner, &column, err));
    }
    uint64_t begin = box->ndim > 0 ? origin[0] * rs_shape_cols(box) : 0;
    return shard == RS_NONE ? RS_OK : add_runs(metadata, shard, slot, tensor, begin, err);
}
