#include "tensor/combine.h"

#include "copy/sums.h"

/* Rows that lie a power of two apart would compete for one set of the cache. */
#define ROW_PADDING 16

rs_status rs_param_derive_weight(rs_param *param, rs_derivation derivation, rs_arena *arena,
                                 rs_error *err) {
    rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
    memset(param->slots, 0, sizeof param->slots);
    if (dtype != RS_BF16 && dtype != RS_F16)
        return rs_slot_derive(&param->slots[RS_WEIGHT], RS_WEIGHT, dtype, derivation, arena, err);
    param->slots[RS_WEIGHT] = (rs_slot){.dtype = dtype, .origin = RS_MASTER};
    return rs_slot_derive(&param->slots[RS_MASTER], RS_MASTER, RS_F32, derivation, arena, err);
}

/* ---- Means. ---- */

static uint64_t mean_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t bytes = rs_work_bytes(RS_U8, derivation->input_count, sizeof(rs_matrix));
    for (size_t i = 0; i < derivation->input_count; i++)
        bytes += rs_work_bytes(rs_input_dtype(&derivation->inputs[i]), rect.rows, rect.cols);
    return bytes;
}

/* All inputs are loaded first, so that the sums never leave the core's cache. */
static rs_status mean(rs_evaluation *e, rs_error *err) {
    const rs_derivation *derivation = e->derivation;
    size_t count = derivation->input_count;
    rs_matrix *terms = (rs_matrix *)rs_evaluation_matrix(e, RS_U8, count, sizeof *terms).data;
    for (size_t i = 0; i < count; i++) {
        const rs_input *input = &derivation->inputs[i];
        terms[i] = rs_evaluation_matrix(e, rs_input_dtype(input), e->rect.rows, e->rect.cols);
        RS_TRY(e->load(e, input, e->rect, &terms[i], err));
    }
    rs_matrix_mean(&e->values, terms, derivation->factors, count);
    return RS_OK;
}

const rs_operation rs_mean_operation = {
    .name = "average",
    .phrase = "means, summed in fp64",
    .moments = RS_INVALIDATES_MOMENTS,
    .casts_result = true,
    .work_bytes = mean_work,
    .evaluate = mean,
};

/* ---- Merged adapters. ---- */

static uint64_t adapter_rank(const rs_derivation *derivation) {
    return rs_shape_rows(&rs_input_param(&derivation->inputs[RS_MERGE_A])->shape);
}

/* Each factor is held twice: as stored, and in fp32. */
static uint64_t merge_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t rank = adapter_rank(derivation);
    rs_dtype base = rs_input_dtype(&derivation->inputs[RS_MERGE_BASE]);
    return rs_work_bytes(base, rect.rows, rect.cols) + 2 * rs_work_bytes(RS_F32, rect.rows, rank) +
           2 * rs_work_bytes(RS_F32, rank, rect.cols + ROW_PADDING);
}

/* Fills `factor` with a rectangle of A or B, or of its transpose. It passes through the slot's own
 * type, as a weight that is not stored would otherwise come with all the bits of its master. */
static rs_status load_factor(const rs_matrix *factor, rs_evaluation *e, int which, rs_rect rect,
                             rs_error *err) {
    const rs_input *input = &e->derivation->inputs[which];
    bool transposes = e->derivation->transposes_product;
    rect = transposes ? rs_rect_transposed(rect) : rect;
    rs_matrix stored = rs_evaluation_matrix(e, rs_input_dtype(input), rect.rows, rect.cols);
    RS_TRY(e->load(e, input, rect, &stored, err));
    stored = transposes ? rs_matrix_transposed(stored) : stored;
    rs_matrix_copy(factor, &stored);
    return RS_OK;
}

static rs_status merge(rs_evaluation *e, rs_error *err) {
    const rs_input *input = &e->derivation->inputs[RS_MERGE_BASE];
    bool transposes = e->derivation->transposes_product;
    uint64_t rank = adapter_rank(e->derivation);
    rs_rect rect = e->rect;
    rs_matrix left = rs_evaluation_matrix(e, RS_F32, rect.rows, rank);
    rs_matrix right = rs_evaluation_matrix(e, RS_F32, rank, rect.cols + ROW_PADDING);
    right.cols = rect.cols;
    RS_TRY(load_factor(&left, e, transposes ? RS_MERGE_A : RS_MERGE_B,
                       (rs_rect){.row = rect.row, .rows = rect.rows, .cols = rank}, err));
    RS_TRY(load_factor(&right, e, transposes ? RS_MERGE_B : RS_MERGE_A,
                       (rs_rect){.col = rect.col, .rows = rank, .cols = rect.cols}, err));
    rs_matrix base = e->values;
    if (rs_input_dtype(input) != base.dtype)
        base = rs_evaluation_matrix(e, rs_input_dtype(input), rect.rows, rect.cols);
    RS_TRY(e->load(e, input, rect, &base, err));
    rs_add_product(&e->values, &base, &left, &right, (float)e->derivation->constant);
    return RS_OK;
}

const rs_operation rs_merge_operation = {
    .name = "merge",
    .phrase = "merged with their adapters in fp32, and rounded once",
    .moments = RS_INVALIDATES_MOMENTS,
    .work_bytes = merge_work,
    .evaluate = merge,
};
