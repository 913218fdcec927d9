/* From the shards that a caller declares to rectangles of parameters. */
#include "engine/local_shards.h"

/* The size of rs_local_shard in the first version that had it. */
#define LEAST_STRUCT_SIZE (offsetof(rs_local_shard, copy) + sizeof(void (*)(void)))

static rs_status check_shard(rs_declared_shard *out, const rs_local_shard *given, bool needs_values,
                             rs_error *err) {
    *out = (rs_declared_shard){
        .name = given->name,
        .slot = given->slot,
        .dtype = rs_dtype_parse(given->dtype, RS_SPELL_SHORT),
        .size.ndim = given->ndim,
        .values = given->values,
        .aliases = given->aliases,
        .copy = given->copy,
    };
    if (out->dtype == RS_NO_DTYPE)
        return rs_fail(err, RS_EUSAGE, "there is no dtype \"%s\"; give one such as \"bf16\"",
                       given->dtype);
    if (given->ndim < 0 || given->ndim > RS_MAX_DIMS)
        return rs_fail(err, RS_EUSAGE, "a tensor has 0 to %d axes, not %d", RS_MAX_DIMS,
                       given->ndim);
    for (int axis = 0; axis < given->ndim; axis++)
        if (!rs_shape_push(&out->whole, given->shape[axis]))
            return rs_fail(err, RS_EUSAGE, "its shape has more than %" PRIu64 " elements",
                           RS_MAX_ELEMENTS);
    for (int axis = 0; axis < given->ndim; axis++) {
        out->start[axis] = given->start[axis];
        out->size.dims[axis] = given->count[axis];
        if (given->start[axis] > given->shape[axis] ||
            given->count[axis] > given->shape[axis] - given->start[axis])
            return rs_fail(err, RS_EUSAGE,
                           "%" PRIu64 " indices from %" PRIu64 " on axis %d lie outside the shape "
                           "%s",
                           given->count[axis], given->start[axis], axis,
                           rs_shape_label(&out->whole).text);
    }
    out->end = rs_shape_elements(&out->size);
    if (given->is_flat) {
        out->begin = rs_min(given->first, out->end);
        out->end = out->begin + rs_min(given->length, out->end - out->begin);
    }
    if (needs_values && !out->values && !out->copy && out->begin < out->end)
        return rs_fail(err, RS_EUSAGE, "it has elements, but its `values` is NULL");
    return RS_OK;
}

rs_status rs_declare_shard(rs_declared_shard *out, const rs_local_shard *given, bool needs_values,
                           rs_error *err) {
    if (check_shard(out, given, needs_values, err) != RS_OK)
        return rs_wrap(err, "the %s of '%s'", given->slot, given->name);
    return RS_OK;
}

/* A later version's struct will do as long as it uses none of its further members. */
static rs_status copy_struct(rs_local_shard *out, const char *given, size_t size, rs_error *err) {
    *out = (rs_local_shard){0};
    memcpy(out, given, rs_min(size, sizeof *out));
    if (out->struct_size != size)
        return rs_fail(err, RS_EUSAGE, "its `struct_size` is not that of the first shard");
    for (size_t i = sizeof *out; i < size; i++)
        if (given[i] != 0)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "it uses members that this version of reshard does not have");
    if (!out->name || !out->slot || !out->dtype)
        return rs_fail(err, RS_EUSAGE, "it needs a name, a slot and a dtype");
    return RS_OK;
}

rs_status rs_declare_shards(rs_declared_shards *out, const rs_local_shard *shards, size_t count,
                            bool needs_values, rs_arena *arena, rs_error *err) {
    if (count > 0 && (!shards || shards->struct_size < LEAST_STRUCT_SIZE))
        return rs_fail(err, RS_EUSAGE,
                       "set `struct_size` to sizeof(rs_local_shard) in every shard");
    for (size_t i = 0; i < count; i++) {
        rs_local_shard given;
        rs_declared_shard shard;
        size_t size = shards->struct_size;
        if (copy_struct(&given, (const char *)shards + i * size, size, err) != RS_OK)
            return rs_wrap(err, "shard %zu", i);
        RS_TRY(rs_declare_shard(&shard, &given, needs_values, err));
        RS_PUSH(*out, shard, arena, err);
    }
    return RS_OK;
}

/* `window` is the declared box as a shard of its own. A flat range is up to three rectangles of its
 * matrix. */
static rs_status add_boxes(rs_local_boxes *out, const rs_declared_shard *shard,
                           const rs_shard *whole, rs_arena *arena, rs_arena *scratch,
                           rs_error *err) {
    rs_shard window;
    RS_TRY(rs_shard_window(&window, whole, shard->start, &shard->size, UINT64_MAX, scratch, err));
    uint64_t width = rs_shard_cols(&window);
    for (uint64_t at = shard->begin; at < shard->end;) {
        rs_rect held = rs_rect_of_range(at, shard->end, width);
        RS_EACH (box, window.boxes) {
            rs_rect rect = rs_box_logical(&window, box, held);
            if (rs_rect_area(rect) == 0)
                continue;
            rs_rect stored = rs_box_stored(&window, box, rect);
            rs_local_box local = {
                .shard = shard,
                .param = box->param,
                .rect = rect,
                .first = stored.row * width + stored.col - shard->begin,
                .row_stride = (box->gap + 1) * (window.is_transposed ? 1 : width),
                .col_stride = window.is_transposed ? width : 1,
            };
            RS_PUSH(*out, local, arena, err);
        }
        at += rs_rect_area(held);
    }
    return RS_OK;
}

rs_status rs_add_local_boxes(rs_local_boxes *out, const rs_declared_shard *shard,
                             const rs_shard *whole, rs_arena *arena, rs_error *err) {
    if (shard->begin < shard->end)
        RS_TRY_IN_SCRATCH(scratch, add_boxes(out, shard, whole, arena, &scratch, err));
    return RS_OK;
}
