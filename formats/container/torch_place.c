/* Turning strided tensors, and boxes of larger ones, into extents. */
#include "container/torch_save.h"
#include "family/expert_stacks.h"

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
    const char *name;
    RS_TRY(rs_shard_part(&part, &metadata->layout.shards.items[shard], rect, is_column_major,
                         metadata->arena, err));
    if (part.boxes.count == 0)
        return RS_OK;
    *out = metadata->layout.shards.count;
    RS_PUSH(metadata->layout.shards, part, metadata->arena, err);
    RS_TRY(rs_arena_printf(&name, metadata->arena, err, "%s", key.text));
    return rs_map_put(&placer->parts, name, *out, metadata->arena, err);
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

/* A box is a rectangle of its tensor's matrix unless it is cut on an axis after the second. */
static rs_status find_rect(rs_rect *out, const rs_shape *whole, const rs_shape *box,
                           const uint64_t *origin, rs_error *err) {
    bool fits = origin ? whole->ndim == box->ndim : rs_shape_equal(whole, box);
    bool is_rectangle = true;
    uint64_t earlier = 1;
    *out = (rs_rect){.row = origin && box->ndim ? origin[0] : 0,
                     .rows = rs_shape_rows(box),
                     .cols = rs_shape_cols(box)};
    for (int axis = 0; origin && fits && axis < whole->ndim; axis++) {
        fits = origin[axis] <= whole->dims[axis] &&
               box->dims[axis] <= whole->dims[axis] - origin[axis];
        if (axis == 0)
            continue;
        is_rectangle &= earlier == 1 || box->dims[axis] == whole->dims[axis];
        earlier *= box->dims[axis];
        out->col = out->col * whole->dims[axis] + origin[axis];
    }
    if (!fits)
        return rs_fail(err, RS_ECORRUPT,
                       "it has shape %s, which does not fit %s; the file is from another model or "
                       "topology",
                       rs_shape_label(box).text, rs_shape_label(whole).text);
    if (!is_rectangle && rs_rect_area(*out) > 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "a tensor of shape %s is cut into boxes of %s; cuts on an axis after the "
                       "second are not supported",
                       rs_shape_label(whole).text, rs_shape_label(box).text);
    return RS_OK;
}

rs_status rs_torch_place(rs_torch_placer *placer, size_t shard, int slot,
                         const rs_torch_tensor *tensor, const uint64_t *origin, rs_error *err) {
    rs_metadata *metadata = placer->metadata;
    rs_shape whole = metadata->layout.shards.items[shard].shape;
    rs_rect rect;
    if (find_rect(&rect, &whole, &tensor->shape, origin, err) != RS_OK)
        return wrap_error(metadata, shard, slot, tensor, err);
    if (rs_rect_area(rect) == 0)
        return add_run(metadata, shard, slot, tensor, 0, 0, 0, err);
    if (whole.ndim == 2 && tensor->strides[0] == 1 && !rs_torch_is_dense(tensor)) {
        rs_torch_tensor transposed = *tensor;
        transposed.shape = (rs_shape){.ndim = 2, .dims = {rect.cols, rect.rows}};
        transposed.strides[0] = tensor->strides[1];
        transposed.strides[1] = 1;
        RS_TRY(rs_torch_part(&shard, placer, shard, rect, true, err));
        return shard == RS_NONE ? RS_OK : add_runs(metadata, shard, slot, &transposed, 0, err);
    }
    rs_rect columns = {.col = rect.col, .rows = rs_shape_rows(&whole), .cols = rect.cols};
    if (rect.cols != rs_shape_cols(&whole))
        RS_TRY(rs_torch_part(&shard, placer, shard, columns, false, err));
    return shard == RS_NONE ? RS_OK
                            : add_runs(metadata, shard, slot, tensor, rect.row * rect.cols, err);
}

rs_status rs_place_stacked(rs_torch_placer *placer, size_t shard, int slot,
                           const rs_torch_tensor *tensor, const uint64_t *origin,
                           const rs_shape *whole, rs_error *err) {
    static const uint64_t start[3] = {0};
    const rs_shard *stack = &placer->metadata->layout.shards.items[shard];
    if (tensor->shape.ndim != 3 || stack->shape.ndim != 2)
        return rs_torch_place(placer, shard, slot, tensor, origin, err);
    const uint64_t *box = tensor->shape.dims;
    origin = origin ? origin : start;
    whole = whole ? whole : &tensor->shape;
    bool fits = rs_shape_elements(whole) == rs_shape_elements(&stack->shape) &&
                whole->dims[0] <= RS_MOST_STACKED_EXPERTS;
    for (int axis = 0; axis < 2; axis++)
        fits &= origin[axis] <= whole->dims[axis] && box[axis] <= whole->dims[axis] - origin[axis];
    if (!fits)
        return rs_fail(err, RS_ECORRUPT,
                       "%s: a tensor of shape %s does not fit '%s'; the file is from another model "
                       "or topology",
                       placer->metadata->files.items[tensor->file]->path,
                       rs_shape_label(&tensor->shape).text, stack->name);
    rs_torch_tensor slice = {.file = tensor->file,
                             .dtype = tensor->dtype,
                             .shape = {.ndim = 2, .dims = {box[1], box[2]}},
                             .strides = {tensor->strides[1], tensor->strides[2]}};
    for (uint64_t expert = 0; expert < box[0]; expert++) {
        uint64_t at[2] = {(origin[0] + expert) * whole->dims[1] + origin[1], origin[2]};
        slice.offset = tensor->offset + expert * tensor->strides[0] * rs_dtype_size(tensor->dtype);
        RS_TRY(rs_torch_place(placer, shard, slot, &slice, at, err));
    }
    return RS_OK;
}
