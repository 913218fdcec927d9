#include "tensor/remainders.h"

static uint64_t work_bytes(const rs_derivation *derivation, rs_rect rect) {
    (void)derivation;
    return 2 * rs_work_bytes(RS_F32, rect.rows, rect.cols) +
           rs_work_bytes(RS_I16, rect.rows, rect.cols);
}

/* Loads an input in its own type. */
static rs_status load(rs_matrix *out, rs_evaluation *e, size_t index, rs_error *err) {
    const rs_input *input = &e->derivation->inputs[index];
    *out = rs_evaluation_matrix(e, rs_input_dtype(input), e->rect.rows, e->rect.cols);
    return e->load(e, input, e->rect, out, err);
}

static bool remainder_at(int32_t *out, const rs_matrix *remainders, uint64_t index) {
    float value = remainders->dtype == RS_I16 ? (float)((const int16_t *)remainders->data)[index]
                                              : ((const float *)remainders->data)[index];
    *out = value >= INT16_MIN && value <= INT16_MAX ? (int32_t)value : 0;
    return (float)*out == value;
}

static rs_status fail_remainder(const rs_evaluation *e, rs_error *err) {
    return rs_fail(
        err, RS_ECORRUPT,
        "%s stores masters as 16-bit remainders, but '%s' has one that is no such number",
        e->metadata->path, e->metadata->model.params.items[e->param].name);
}

/* The inputs are the remainder and the weight. */
static rs_status join(rs_evaluation *e, rs_error *err) {
    rs_matrix remainders;
    rs_matrix weights;
    RS_TRY(load(&remainders, e, 0, err));
    RS_TRY(load(&weights, e, 1, err));
    rs_matrix masters = rs_evaluation_matrix(e, RS_F32, e->rect.rows, e->rect.cols);
    for (uint64_t i = 0; i < rs_rect_area(e->rect); i++) {
        int32_t remainder;
        if (!remainder_at(&remainder, &remainders, i))
            return fail_remainder(e, err);
        uint32_t high = ((const uint16_t *)weights.data)[i];
        ((uint32_t *)masters.data)[i] = (high << 16) + (uint32_t)remainder;
    }
    rs_matrix_copy(&e->values, &masters);
    return RS_OK;
}

/* The input is a stored remainder, which becomes fp32. */
static rs_status widen(rs_evaluation *e, rs_error *err) {
    rs_matrix remainders;
    RS_TRY(load(&remainders, e, 0, err));
    rs_matrix wide = rs_evaluation_matrix(e, RS_F32, e->rect.rows, e->rect.cols);
    for (uint64_t i = 0; i < rs_rect_area(e->rect); i++) {
        int32_t remainder;
        if (!remainder_at(&remainder, &remainders, i))
            return fail_remainder(e, err);
        ((float *)wide.data)[i] = (float)remainder;
    }
    rs_matrix_copy(&e->values, &wide);
    return RS_OK;
}

/* The input is the master. The weight's slot gets its high half, and the master's its low half. */
static rs_status split(rs_evaluation *e, rs_error *err) {
    rs_matrix masters = rs_evaluation_matrix(e, RS_F32, e->rect.rows, e->rect.cols);
    rs_matrix half = rs_evaluation_matrix(e, e->values.dtype, e->rect.rows, e->rect.cols);
    RS_TRY(e->load(e, e->derivation->inputs, e->rect, &masters, err));
    for (uint64_t i = 0; i < rs_rect_area(e->rect); i++) {
        uint32_t bits = ((const uint32_t *)masters.data)[i];
        if (half.dtype == RS_BF16)
            ((uint16_t *)half.data)[i] = (uint16_t)((bits + 0x8000) >> 16);
        else
            ((float *)half.data)[i] = (float)(int16_t)bits;
    }
    rs_matrix_copy(&e->values, &half);
    return RS_OK;
}

static const rs_operation join_operation = {
    .name = "join-remainders",
    .phrase = "joined from a bf16 weight and its 16-bit remainder",
    .is_exact = true,
    .work_bytes = work_bytes,
    .evaluate = join,
};

static const rs_operation widen_operation = {
    .is_exact = true, .work_bytes = work_bytes, .evaluate = widen};

static const rs_operation split_operation = {
    .name = "split-masters",
    .phrase = "the halves of a master: a bf16 weight, or its 16-bit remainder",
    .is_exact = true,
    .work_bytes = work_bytes,
    .evaluate = split,
};

rs_status rs_metadata_join_remainders(rs_metadata *metadata, rs_error *err) {
    rs_metadata *stored;
    if (!metadata->holds_remainders)
        return RS_OK;
    RS_NEW(stored, 1, metadata->arena, err);
    *stored = *metadata;
    RS_TRY(rs_model_copy(&stored->model, &metadata->model, metadata->arena, err));
    RS_PUSH(metadata->checkpoints, stored, metadata->arena, err);
    RS_EACH (param, metadata->model.params) {
        size_t index = param - metadata->model.params.items;
        rs_input inputs[] = {
            {.metadata = stored, .param = index, .slot = RS_MASTER},
            {.metadata = stored, .param = index, .slot = RS_WEIGHT, .is_reread = true},
        };
        rs_derivation sum = {
            .operation = &join_operation, .inputs = inputs, .input_count = RS_COUNT(inputs)};
        if (rs_param_takes_remainder(param))
            RS_TRY(rs_slot_derive(&param->slots[RS_MASTER], RS_MASTER, RS_F32, sum, metadata->arena,
                                  err));
    }
    return RS_OK;
}

/* A master that was joined is taken apart by going back to what is stored. */
static rs_status split_master(rs_metadata *values, const rs_metadata *source, rs_param *wanted,
                              size_t index, rs_error *err) {
    rs_slot *slots = values->model.params.items[index].slots;
    int origin = wanted->slots[RS_MASTER].origin;
    const rs_derivation *joined = slots[origin].derived;
    rs_input master = {.metadata = source, .param = index, .slot = origin, .is_reread = true};
    rs_derivation half = {.operation = &split_operation, .inputs = &master, .input_count = 1};
    wanted->slots[RS_WEIGHT].origin = RS_WEIGHT;
    wanted->slots[RS_MASTER].origin = RS_MASTER;
    if (joined && joined->operation == &join_operation) {
        half.operation = &widen_operation;
        master = joined->inputs[0];
    } else {
        RS_TRY(rs_slot_derive(&slots[RS_WEIGHT], RS_WEIGHT, RS_BF16, half, values->arena, err));
    }
    return rs_slot_derive(&slots[RS_MASTER], RS_MASTER, RS_F32, half, values->arena, err);
}

rs_status rs_metadata_split_masters(const rs_metadata **source, rs_metadata *target,
                                    rs_error *err) {
    rs_metadata *values;
    if (!target->holds_remainders)
        return RS_OK;
    RS_TRY(rs_metadata_derive(&values, *source, target->arena, err));
    RS_EACH (param, target->model.params)
        if (rs_param_takes_remainder(param))
            RS_TRY(split_master(values, *source, param, param - target->model.params.items, err));
    *source = values;
    return RS_OK;
}
