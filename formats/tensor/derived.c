/* Making derived metadata, and the operations that name no format. */
#include "tensor/derived.h"

#include "tensor/optimizers.h"

rs_matrix rs_evaluation_matrix(rs_evaluation *evaluation, rs_dtype dtype, uint64_t rows,
                               uint64_t cols) {
    rs_matrix matrix = rs_dense(evaluation->work, dtype, rows, cols);
    evaluation->work += rs_work_bytes(dtype, rows, cols);
    return matrix;
}

rs_status rs_metadata_derive(rs_metadata **out, const rs_metadata *base, rs_arena *arena,
                             rs_error *err) {
    rs_metadata *derived;
    RS_NEW(derived, 1, arena, err);
    *derived = *base;
    derived->arena = arena;
    memset(&derived->files, 0, sizeof derived->files);
    memset(&derived->checkpoints, 0, sizeof derived->checkpoints);
    memset(&derived->extra_states, 0, sizeof derived->extra_states);
    *out = derived;
    RS_EACH (state, base->extra_states)
        RS_PUSH(derived->extra_states, *state, arena, err);
    RS_TRY(rs_model_copy(&derived->model, &base->model, arena, err));
    return rs_metadata_depend_on(derived, base, err);
}

rs_status rs_metadata_depend_on(rs_metadata *derived, const rs_metadata *other, rs_error *err) {
    RS_EACH (file, other->files)
        RS_PUSH(derived->files, *file, derived->arena, err);
    RS_EACH (checkpoint, other->checkpoints)
        RS_PUSH(derived->checkpoints, *checkpoint, derived->arena, err);
    if (other->checkpoints.count == 0)
        RS_PUSH(derived->checkpoints, other, derived->arena, err);
    return RS_OK;
}

bool rs_metadata_was_trained(const rs_metadata *metadata) {
    RS_EACH (checkpoint, metadata->checkpoints)
        if (rs_model_is_trained(&(*checkpoint)->model))
            return true;
    return metadata->checkpoints.count == 0 && rs_model_is_trained(&metadata->model);
}

rs_status rs_slot_derive(rs_slot *slot, int index, rs_dtype dtype, rs_derivation derivation,
                         rs_arena *arena, rs_error *err) {
    rs_derivation *copy;
    rs_input *inputs;
    RS_NEW(copy, 1, arena, err);
    RS_NEW(inputs, derivation.input_count, arena, err);
    for (size_t i = 0; i < derivation.input_count; i++)
        inputs[i] = derivation.inputs[i];
    *copy = derivation;
    copy->inputs = inputs;
    slot->dtype = dtype;
    slot->origin = index;
    slot->derived = copy;
    return RS_OK;
}

/* ---- Casting and copying. ---- */

const rs_operation rs_cast_operation = {.name = "cast", .phrase = "cast to another type"};
const rs_operation rs_round_operation = {
    .name = "round",
    .phrase = "weights that the source does not store, rounded from their masters"};

uint64_t rs_no_work(const rs_derivation *derivation, rs_rect rect) {
    (void)derivation;
    (void)rect;
    return 0;
}

static rs_status copy_input(rs_evaluation *e, rs_error *err) {
    return e->load(e, e->derivation->inputs, e->rect, &e->values, err);
}

const rs_operation rs_copy_operation = {
    .is_exact = true, .work_bytes = rs_no_work, .evaluate = copy_input};

/* ---- Offsets. ---- */

static uint64_t offset_work(const rs_derivation *derivation, rs_rect rect) {
    (void)derivation;
    return rs_work_bytes(RS_F32, rect.rows, rect.cols);
}

static rs_status add_offset(rs_evaluation *e, rs_error *err) {
    rs_matrix sums = rs_evaluation_matrix(e, RS_F32, e->rect.rows, e->rect.cols);
    RS_TRY(e->load(e, e->derivation->inputs, e->rect, &sums, err));
    float *values = (float *)sums.data;
    float offset = (float)e->derivation->constant;
    for (uint64_t i = 0; i < rs_rect_area(e->rect); i++)
        values[i] += offset;
    rs_matrix_copy(&e->values, &sums);
    return RS_OK;
}

const rs_operation rs_offset_operation = {
    .name = "offset",
    .phrase = "shifted in fp32 by a norm's offset, which rounds and so cannot be undone exactly",
    .moments = RS_KEEPS_MOMENTS,
    .work_bytes = offset_work,
    .evaluate = add_offset,
};

/* The offset of each of the first `count` parameters, or NULL if none has one. */
static rs_status list_offsets(float **out, const rs_layout *layout, size_t count, rs_arena *arena,
                              rs_error *err) {
    *out = NULL;
    RS_EACH (shard, layout->shards) {
        if (shard->value_offset == 0)
            continue;
        if (!*out)
            RS_NEW(*out, count, arena, err);
        RS_EACH (box, shard->boxes)
            (*out)[box->param] = shard->value_offset;
    }
    return RS_OK;
}

/* An average of the weights moves with them. Moments are of gradients, which do not. */
static bool holds_weights(const rs_model *model, size_t param, int slot) {
    return rs_param_has_tensor(&model->params.items[param], slot) &&
           (slot <= RS_MASTER || rs_starts_with(model->slot_names[slot], RS_EMA));
}

static rs_status derive_offset(rs_metadata *metadata, size_t index, int slot, rs_dtype dtype,
                               rs_input input, double offset, rs_error *err) {
    rs_param *param = &metadata->model.params.items[index];
    if (offset != 0 && !rs_dtype_is_castable(rs_input_dtype(&input)))
        return rs_fail(
            err, RS_EUNSUPPORTED,
            "%s: '%s' is %s, and a norm's offset can be added only to bf16, fp16 or fp32",
            metadata->path, param->name, rs_dtype_name(rs_input_dtype(&input)));
    rs_derivation sum = {.operation = offset != 0 ? &rs_offset_operation : &rs_copy_operation,
                         .inputs = &input,
                         .input_count = 1,
                         .constant = offset};
    return rs_slot_derive(&param->slots[slot], slot, dtype, sum, metadata->arena, err);
}

rs_status rs_metadata_remove_offsets(rs_metadata *metadata, rs_error *err) {
    rs_model *model = &metadata->model;
    float *offsets;
    rs_metadata *stored;
    RS_TRY(list_offsets(&offsets, &metadata->layout, model->params.count, metadata->arena, err));
    if (!offsets)
        return RS_OK;
    RS_NEW(stored, 1, metadata->arena, err);
    *stored = *metadata;
    RS_TRY(rs_model_copy(&stored->model, model, metadata->arena, err));
    RS_PUSH(metadata->checkpoints, stored, metadata->arena, err);
    for (size_t index = 0; index < model->params.count; index++) {
        rs_param *param = &model->params.items[index];
        for (int slot = 0; slot < model->slot_count && offsets[index] != 0; slot++) {
            rs_input input = {.metadata = stored, .param = index, .slot = slot};
            if (slot == RS_WEIGHT && rs_param_has_tensor(param, RS_MASTER))
                param->slots[slot].origin = RS_MASTER;
            else if (holds_weights(model, index, slot))
                RS_TRY(derive_offset(metadata, index, slot, param->slots[slot].dtype, input,
                                     -offsets[index], err));
        }
    }
    return RS_OK;
}

/* The source's offset and the target's are added at once, so that there is one rounding or none. */
static rs_status apply_offset(rs_metadata *values, const rs_metadata *source, rs_param *wanted,
                              size_t index, float offset, rs_error *err) {
    rs_slot *slots = values->model.params.items[index].slots;
    for (int slot = 0; slot < source->model.slot_count; slot++) {
        if (!holds_weights(&source->model, index, slot) || slots[slot].origin != slot)
            continue;
        const rs_derivation *removal = slots[slot].derived;
        bool is_shifted = removal && removal->operation == &rs_offset_operation;
        rs_input own = {.metadata = source, .param = index, .slot = slot};
        rs_input input = is_shifted ? removal->inputs[0] : own;
        double net = offset + (is_shifted ? removal->constant : 0);
        if (net == 0 && !is_shifted)
            continue;
        RS_TRY(derive_offset(values, index, slot, net == 0 ? slots[slot].dtype : RS_F32, input, net,
                             err));
        const rs_slot *weight = &rs_input_param(&input)->slots[RS_WEIGHT];
        if (slot != RS_MASTER || wanted->slots[RS_WEIGHT].dtype == RS_NO_DTYPE)
            continue;
        bool is_copied = net == 0 && weight->origin == RS_WEIGHT &&
                         weight->dtype == wanted->slots[RS_WEIGHT].dtype;
        input.slot = RS_WEIGHT;
        slots[RS_WEIGHT].derived = NULL;
        slots[RS_WEIGHT].origin = wanted->slots[RS_WEIGHT].origin =
            is_copied ? RS_WEIGHT : RS_MASTER;
        if (is_copied)
            RS_TRY(derive_offset(values, index, RS_WEIGHT, weight->dtype, input, 0, err));
    }
    return RS_OK;
}

rs_status rs_metadata_apply_offsets(const rs_metadata **source, rs_metadata *target,
                                    rs_error *err) {
    size_t count = target->model.params.count;
    float *stored;
    float *wanted;
    rs_metadata *values;
    RS_TRY(list_offsets(&stored, &(*source)->layout, count, target->arena, err));
    RS_TRY(list_offsets(&wanted, &target->layout, count, target->arena, err));
    if (!stored && !wanted)
        return RS_OK;
    RS_TRY(rs_metadata_derive(&values, *source, target->arena, err));
    for (size_t index = 0; index < count; index++) {
        float offset = wanted ? wanted[index] : 0;
        if (offset != 0 || (stored && stored[index] != 0))
            RS_TRY(apply_offset(values, *source, &target->model.params.items[index], index, offset,
                                err));
    }
    *source = values;
    return RS_OK;
}
