#include "tensor/combine.h"

#include "copy/sums.h"

/* Rows that lie a power of two apart would compete for one set of the cache. */
#define ROW_PADDING 16
#define NARROWEST_BAND 64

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

static rs_product_part part_of(const rs_derivation *derivation) {
    return derivation->product_part ? *derivation->product_part
                                    : (rs_product_part){.experts = 1, .row_step = 1};
}

static uint64_t adapter_rank(const rs_derivation *derivation) {
    return rs_shape_rows(&rs_input_param(&derivation->inputs[RS_MERGE_A])->shape) /
           part_of(derivation).experts;
}

/* Where the factor for a rectangle's rows, or for its columns, lies in A or B. */
typedef struct factor_place {
    int input;
    rs_rect rect;  /* with what lies between its elements */
    uint64_t step; /* along the axis that is not the rank */
} factor_place;

static factor_place place_of(const rs_derivation *derivation, rs_rect rect, bool is_for_rows) {
    rs_product_part part = part_of(derivation);
    uint64_t rank = adapter_rank(derivation);
    uint64_t step = is_for_rows ? part.row_step : 1;
    uint64_t first = is_for_rows ? part.first_row + rect.row * step : part.first_col + rect.col;
    uint64_t span = is_for_rows ? (rect.rows - 1) * step + 1 : rect.cols;
    if (is_for_rows == derivation->transposes_product)
        return (factor_place){
            .input = RS_MERGE_A,
            .rect = {.row = part.expert * rank, .col = first, .rows = rank, .cols = span},
            .step = step};
    return (factor_place){.input = RS_MERGE_B,
                          .rect = {.row = first, .rows = span, .cols = rank * part.experts},
                          .step = step};
}

/* At a high rank, the factor for all columns is larger than a tile of wide rows. So the product is
 * taken in bands of columns, whose factor has about an eighth of the rectangle's elements. */
static rs_rect first_band(const rs_derivation *derivation, rs_rect rect) {
    rs_rect band = rect;
    band.cols = 1;
    uint64_t for_column = rs_rect_area(place_of(derivation, band, false).rect);
    band.cols =
        rs_min(rs_round_up(rs_rect_area(rect) / 8 / for_column + 1, NARROWEST_BAND), rect.cols);
    return band;
}

/* Each factor is held twice: as stored, and in fp32. */
static uint64_t merge_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t rank = adapter_rank(derivation);
    rs_dtype base = rs_input_dtype(&derivation->inputs[RS_MERGE_BASE]);
    rs_rect band = first_band(derivation, rect);
    return rs_work_bytes(base, rect.rows, rect.cols) + rs_work_bytes(RS_F32, rect.rows, rank) +
           rs_work_bytes(RS_F32, rank, band.cols + ROW_PADDING) +
           rs_work_bytes(RS_F32, 1, rs_rect_area(place_of(derivation, rect, true).rect)) +
           rs_work_bytes(RS_F32, 1, rs_rect_area(place_of(derivation, band, false).rect));
}

/* Fills `factor` (the rectangle's rows or columns, rank). It passes through the slot's own type, as
 * a weight that is not stored would otherwise come with all the bits of its master. */
static rs_status load_factor(rs_matrix factor, rs_evaluation *e, bool is_for_rows, rs_error *err) {
    factor_place place = place_of(e->derivation, e->rect, is_for_rows);
    rs_product_part part = part_of(e->derivation);
    const rs_input *input = &e->derivation->inputs[place.input];
    rs_matrix stored =
        rs_evaluation_matrix(e, rs_input_dtype(input), place.rect.rows, place.rect.cols);
    RS_TRY(e->load(e, input, place.rect, &stored, err));
    if (place.input == RS_MERGE_A) {
        stored = rs_matrix_transposed(stored);
    } else {
        stored.data = rs_matrix_at(&stored, 0, part.expert);
        stored.col_stride = part.experts;
    }
    stored.rows = factor.rows;
    stored.cols = factor.cols;
    stored.row_stride *= place.step;
    rs_matrix_copy(&factor, &stored);
    return RS_OK;
}

/* `e` is a copy, so each band uses the same work memory. `base` is that of its whole rectangle. */
static rs_status merge_band(rs_evaluation e, rs_rect band, const rs_matrix *base,
                            const rs_matrix *left, rs_error *err) {
    rs_matrix values = rs_part_of(&e.values, e.rect, band);
    rs_matrix own_base = rs_part_of(base, e.rect, band);
    rs_matrix right = rs_evaluation_matrix(&e, RS_F32, left->cols, band.cols + ROW_PADDING);
    right.cols = band.cols;
    e.rect = band;
    RS_TRY(load_factor(rs_matrix_transposed(right), &e, false, err));
    rs_add_product(&values, &own_base, left, &right, (float)e.derivation->constant,
                   e.derivation->product_part != NULL);
    return RS_OK;
}

static rs_status merge(rs_evaluation *e, rs_error *err) {
    const rs_input *input = &e->derivation->inputs[RS_MERGE_BASE];
    rs_rect rect = e->rect;
    rs_matrix left = rs_evaluation_matrix(e, RS_F32, rect.rows, adapter_rank(e->derivation));
    RS_TRY(load_factor(left, e, true, err));
    rs_matrix base = e->values;
    if (rs_input_dtype(input) != base.dtype)
        base = rs_evaluation_matrix(e, rs_input_dtype(input), rect.rows, rect.cols);
    RS_TRY(e->load(e, input, rect, &base, err));
    for (rs_rect band = first_band(e->derivation, rect); band.col < rect.col + rect.cols;
         band.col += band.cols)
        RS_TRY(merge_band(*e, rs_rect_overlap(band, rect), &base, &left, err));
    return RS_OK;
}

const rs_operation rs_merge_operation = {
    .name = "merge",
    .phrase = "merged with their adapters in fp32, and rounded once",
    .moments = RS_INVALIDATES_MOMENTS,
    .work_bytes = merge_work,
    .evaluate = merge,
};

const rs_operation rs_merge_parameter_operation = {
    .name = "merge_parameter",
    .phrase = "merged with adapters of \"target_parameters\", whose product is rounded first",
    .moments = RS_INVALIDATES_MOMENTS,
    .work_bytes = merge_work,
    .evaluate = merge,
};
