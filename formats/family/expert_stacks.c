#include "family/expert_stacks.h"

#include "family/family.h"
#include "family/names.h"

#define SLICE "[{expert}]"

/* ---- Joining shards. ---- */

typedef struct joiner {
    rs_metadata *metadata;
    size_t *new_index; /* by the old index of a shard */
    rs_shape *shapes;  /* by the new one */
    rs_map by_name;    /* of the stacks */
    size_t count;
    rs_error *err;
} joiner;

static rs_status append_slice(joiner *j, size_t index, const rs_shard *slice) {
    const rs_model *model = &j->metadata->model;
    rs_shard *stack = &j->metadata->layout.shards.items[index];
    const rs_param *first = rs_shard_param(stack, model);
    const rs_param *param = rs_shard_param(slice, model);
    for (int slot = 0; slot < model->slot_count; slot++)
        if (param->slots[slot].dtype != first->slots[slot].dtype ||
            param->slots[slot].bits != first->slots[slot].bits)
            return rs_fail(j->err, RS_EUSAGE,
                           "'%s' and '%s' differ in their %s, so they cannot be stacked in '%s'",
                           first->name, param->name, model->slot_names[slot], stack->name);
    if (slice->shape.dims[0] != j->shapes[index].dims[1] ||
        slice->shape.dims[1] != stack->shape.dims[1] ||
        slice->is_transposed != stack->is_transposed)
        return rs_fail(j->err, RS_EUSAGE, "the rules give the slices of '%s' different shapes",
                       stack->name);
    RS_EACH (box, slice->boxes) {
        rs_box moved = *box;
        moved.stored_row += stack->shape.dims[0];
        RS_PUSH(stack->boxes, moved, j->metadata->arena, j->err);
    }
    stack->shape.dims[0] += slice->shape.dims[0];
    j->shapes[index].dims[0]++;
    return RS_OK;
}

/* Slices come in the order of their experts. */
static rs_status join_shard(joiner *j, size_t old_index) {
    rs_metadata *metadata = j->metadata;
    rs_shard shard = metadata->layout.shards.items[old_index];
    rs_shape shape = shard.shape;
    rs_name_match slice;
    if (rs_name_find(&slice, shard.name, SLICE, RS_AT_END) && shape.ndim == 2 &&
        !rs_shard_param(&shard, &metadata->model)->is_opaque) {
        RS_TRY(rs_name_replace(&shard.name, slice, "", metadata->arena, j->err));
        j->new_index[old_index] = rs_map_get(&j->by_name, shard.name);
        if (j->new_index[old_index] != RS_NONE)
            return append_slice(j, j->new_index[old_index], &shard);
        RS_TRY(rs_map_put(&j->by_name, shard.name, j->count, metadata->arena, j->err));
        shape = (rs_shape){.ndim = 3, .dims = {1, shape.dims[0], shape.dims[1]}};
    }
    j->new_index[old_index] = j->count;
    j->shapes[j->count] = shape;
    metadata->layout.shards.items[j->count++] = shard;
    return RS_OK;
}

static rs_status join_all(joiner *j) {
    size_t count = j->metadata->layout.shards.count;
    RS_NEW(j->new_index, count, j->metadata->arena, j->err);
    RS_NEW(j->shapes, count, j->metadata->arena, j->err);
    for (size_t shard = 0; shard < count; shard++)
        RS_TRY(join_shard(j, shard));
    j->metadata->layout.shards.count = j->count;
    return RS_OK;
}

rs_status rs_join_stacks(rs_shape **shapes, rs_metadata *metadata, rs_error *err) {
    joiner j = {.metadata = metadata, .err = err};
    RS_TRY(join_all(&j));
    *shapes = j.shapes;
    return RS_OK;
}

/* ---- Binding. ---- */

/* 0 for a tensor that is no stack. */
static size_t slice_count(const rs_stored_tensor *tensor) {
    bool is_stack = tensor->shape.ndim == 3 && tensor->shape.dims[0] <= RS_MOST_STACKED_EXPERTS &&
                    strstr(tensor->name, ".experts.");
    return is_stack ? tensor->shape.dims[0] : 0;
}

static rs_status list_slices(rs_stored_tensors *out, const rs_stored_tensor *stack,
                             rs_arena *scratch, rs_error *err) {
    size_t length = strlen(stack->name);
    rs_stored_tensor slice = *stack;
    slice.shape = (rs_shape){.ndim = 2, .dims = {stack->shape.dims[1], stack->shape.dims[2]}};
    for (size_t expert = 0; expert < slice_count(stack); expert++) {
        rs_name_match end = {.begin = length, .end = length, .number = (uint32_t)expert};
        slice.name = stack->name;
        RS_TRY(rs_name_replace(&slice.name, end, SLICE, scratch, err));
        RS_PUSH(*out, slice, scratch, err);
    }
    return RS_OK;
}

rs_status rs_bind_stacks(rs_binding binding, rs_stored_tensors *stored_tensors, rs_arena *scratch,
                         rs_error *err) {
    rs_metadata *metadata = binding.metadata;
    size_t remarks = binding.notes->remarks.count;
    rs_stored_tensors sliced = {0};
    if (!rs_family_dialect(metadata->model.family, RS_STACKED_DIALECT))
        return rs_bind(binding, stored_tensors, err);
    RS_EACH (tensor, *stored_tensors) {
        if (slice_count(tensor) > 0)
            RS_TRY(list_slices(&sliced, tensor, scratch, err));
        else
            RS_PUSH(sliced, *tensor, scratch, err);
    }
    rs_metadata unbound = *metadata;
    RS_TRY(rs_bind(binding, &sliced, err));
    bool lacks_rule = false;
    RS_EACH (param, metadata->model.params)
        lacks_rule |= param->is_opaque && rs_name_has(param->name, SLICE, RS_AT_END);
    if (lacks_rule) {
        metadata->model = unbound.model;
        metadata->layout = unbound.layout;
        binding.notes->remarks.count = remarks;
        return rs_bind(binding, stored_tensors, err);
    }
    joiner j = {.metadata = metadata, .err = err};
    size_t at = 0;
    RS_TRY(join_all(&j));
    RS_EACH (tensor, *stored_tensors) {
        size_t shard = sliced.items[at].shard;
        tensor->shard = shard == RS_NONE ? RS_NONE : j.new_index[shard];
        at += rs_max(slice_count(tensor), 1);
    }
    return RS_OK;
}
