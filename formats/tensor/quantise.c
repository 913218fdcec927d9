#include "tensor/quantise.h"

#include "copy/quantise.h"
#include "tensor/rearrange.h"

/* Codes become fp32 in runs that stay in a core's first cache, and are narrowed from there. */
#define RUN_ELEMENTS 2048
/* MXFP4 is decoded and transposed in bands of this many stored rows. */
#define BAND_ROWS 64

/* ---- Dequantising. ---- */

static bool is_packed(const rs_derivation *derivation) {
    return rs_input_dtype(derivation->inputs) != RS_F8_E4M3;
}

/* Enough for a rectangle of a matrix at any place, with rows that are up to `spread` times as long
 * as it needs. */
static uint64_t decoding_work(const rs_derivation *derivation, uint64_t rows, uint64_t cols,
                              uint64_t spread) {
    uint64_t scale_rows = rows / derivation->group.rows + 2;
    uint64_t scale_cols = cols / derivation->group.cols + 2;
    return rs_work_bytes(RS_U8, rows, spread * (is_packed(derivation) ? cols / 2 + 2 : cols)) +
           rs_work_bytes(rs_input_dtype(&derivation->inputs[1]), scale_rows, spread * scale_cols) +
           rs_work_bytes(RS_F32, 1, scale_cols);
}

/* One of the derivation's matrices, as its inputs store it. */
typedef struct coded_matrix {
    uint64_t index;
    uint64_t rows;
    uint64_t cols;
    uint64_t spread; /* whole rows are read if they are at most this many times what is needed */
    uint64_t gap;    /* rows that are skipped after each, where a group has one row */
} coded_matrix;

static rs_status load_rows(rs_matrix *out, rs_evaluation *e, const rs_input *input, uint64_t width,
                           rs_rect rect, uint64_t spread, rs_error *err) {
    rs_rect read = rect;
    if (width <= spread * rect.cols) {
        read.col = 0;
        read.cols = width;
    }
    rs_matrix loaded = rs_evaluation_matrix(e, rs_input_dtype(input), read.rows, read.cols);
    *out = rs_part_of(&loaded, read, rect);
    return rs_load_reshaped(e, input, width, read, &loaded, err);
}

static rs_status decode_row(const rs_evaluation *e, const rs_matrix *values, uint64_t index,
                            rs_coded_row row, rs_error *err) {
    float run[RUN_ELEMENTS];
    for (uint64_t done = 0; done < values->cols; done += RUN_ELEMENTS) {
        rs_matrix to = rs_part_of(values, (rs_rect){0},
                                  (rs_rect){.row = index,
                                            .col = done,
                                            .rows = 1,
                                            .cols = rs_min(RUN_ELEMENTS, values->cols - done)});
        rs_matrix from = to;
        from.data = (char *)run;
        from.dtype = RS_F32;
        rs_dequantise_row(run, &row, to.cols);
        if (to.dtype == RS_F16 && rs_matrix_overflows(&from, RS_F16))
            return rs_fail(err, RS_EUSAGE,
                           "'%s' has values beyond the range of fp16, which would become "
                           "infinite; use --dtype bf16",
                           e->metadata->model.params.items[e->param].name);
        rs_matrix_copy(&to, &from);
        row.first += to.cols;
        row.codes += to.cols >> row.is_packed;
    }
    return RS_OK;
}

/* Fills `values` with a rectangle of one matrix. `e` is a copy, so its work memory is used again.
 */
static rs_status decode(rs_evaluation e, coded_matrix m, rs_rect rect, const rs_matrix *values,
                        rs_error *err) {
    const rs_derivation *derivation = e.derivation;
    rs_grain group = derivation->group;
    int shift = is_packed(derivation);
    rs_rect bytes = rs_groups_of(rect, (rs_grain){.rows = 1, .cols = 1 + shift});
    rs_rect groups = rs_groups_of(rect, group);
    rs_matrix codes;
    rs_matrix scales;
    bytes.row += m.index * m.rows;
    groups.row += m.index * rs_divide_up(m.rows, group.rows);
    RS_TRY(load_rows(&codes, &e, &derivation->inputs[0], m.cols >> shift, bytes, m.spread, err));
    RS_TRY(load_rows(&scales, &e, &derivation->inputs[1], rs_divide_up(m.cols, group.cols), groups,
                     m.spread, err));
    float *factors = (float *)rs_evaluation_matrix(&e, RS_F32, 1, groups.cols).data;
    size_t scale_size = rs_dtype_size(scales.dtype);
    for (uint64_t i = 0; i < rect.rows; i += m.gap + 1) {
        uint64_t scale_row = (rect.row % group.rows + i) / group.rows;
        const char *scale = rs_matrix_at(&scales, scale_row, 0);
        if (i == 0 || (rect.row + i) % group.rows == 0)
            for (uint64_t col = 0; col < groups.cols; col++)
                factors[col] = rs_scale_value(scale + col * scale_size, scales.dtype);
        rs_coded_row row = {.codes = (const uint8_t *)rs_matrix_at(&codes, i, 0),
                            .scales = factors,
                            .first = rect.col % group.cols,
                            .group = group.cols,
                            .is_packed = shift};
        RS_TRY(decode_row(&e, values, i / (m.gap + 1), row, err));
    }
    return RS_OK;
}

/* The rows of the evaluation's rectangle, from `row` on, that lie in one matrix of `height`. */
static rs_rect rows_in_matrix(const rs_evaluation *e, uint64_t row, uint64_t height) {
    rs_rect rect = e->rect;
    rect.row = row;
    rect.rows = rs_min(height - row % height, e->rect.row + e->rect.rows - row);
    return rect;
}

static uint64_t dequantise_work(const rs_derivation *derivation, rs_rect rect) {
    return decoding_work(derivation, rect.rows, rect.cols, 1);
}

static rs_status dequantise(rs_evaluation *e, rs_error *err) {
    coded_matrix m = {
        .rows = (uint64_t)e->derivation->constant, .cols = rs_evaluation_width(e), .spread = 1};
    for (uint64_t row = e->rect.row; row < e->rect.row + e->rect.rows;) {
        rs_rect rect = rows_in_matrix(e, row, m.rows);
        rs_matrix values = rs_part_of(&e->values, e->rect, rect);
        m.index = row / m.rows;
        rect.row %= m.rows;
        RS_TRY(decode(*e, m, rect, &values, err));
        row += rect.rows;
    }
    return RS_OK;
}

const rs_operation rs_dequantise_operation = {
    .name = "dequantise",
    .phrase = "dequantised, as the product of code and scale in fp32",
    .moments = RS_INVALIDATES_MOMENTS,
    .work_bytes = dequantise_work,
    .evaluate = dequantise,
};

/* A stored row of MXFP4 has about a thousand bytes, so one long read beats many parts of rows. */
#define MXFP4_SPREAD 16

static uint64_t mxfp4_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t band = rs_min(BAND_ROWS, rect.cols);
    return rs_work_bytes(RS_F32, band, rect.rows) +
           decoding_work(derivation, band, rect.rows, MXFP4_SPREAD);
}

static rs_status dequantise_mxfp4(rs_evaluation *e, rs_error *err) {
    coded_matrix m = {.rows = rs_evaluation_width(e),
                      .cols = (uint64_t)e->derivation->constant,
                      .spread = MXFP4_SPREAD};
    for (uint64_t row = e->rect.row; row < e->rect.row + e->rect.rows;) {
        rs_rect rect = rows_in_matrix(e, row, m.cols);
        m.index = row / m.cols;
        for (uint64_t done = 0; done < e->rect.cols; done += BAND_ROWS) {
            rs_evaluation inner = *e;
            rect.col = e->rect.col + done;
            rect.cols = rs_min(BAND_ROWS, e->rect.cols - done);
            rs_rect stored = rs_rect_transposed(rect);
            stored.col %= m.cols;
            rs_matrix band =
                rs_evaluation_matrix(&inner, e->values.dtype, stored.rows, stored.cols);
            RS_TRY(decode(inner, m, stored, &band, err));
            rs_matrix values = rs_part_of(&e->values, e->rect, rect);
            band = rs_matrix_transposed(band);
            rs_matrix_copy(&values, &band);
        }
        row += rect.rows;
    }
    return RS_OK;
}

const rs_operation rs_dequantise_mxfp4_operation = {
    .name = "dequantise_mxfp4",
    .phrase = "dequantised from MXFP4",
    .is_exact = true,
    .moments = RS_INVALIDATES_MOMENTS,
    .transposes = true,
    .work_bytes = mxfp4_work,
    .evaluate = dequantise_mxfp4,
};

static uint64_t mxfp4_box_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t rows = rect.rows * (derivation->boxes->box->gap + 1);
    return decoding_work(derivation, rows, rect.cols, MXFP4_SPREAD);
}

/* The shard is (experts * in, out), and the box lies within one expert. */
static rs_status dequantise_mxfp4_box(rs_evaluation *e, rs_error *err) {
    const rs_stored_box *from = e->derivation->boxes;
    coded_matrix m = {.rows = rs_shard_cols(from->shard),
                      .cols = (uint64_t)e->derivation->constant,
                      .spread = MXFP4_SPREAD,
                      .gap = from->box->gap};
    rs_rect coded = rs_rect_transposed(rs_box_stored(from->shard, from->box, e->rect));
    m.index = coded.col / m.cols;
    coded.col %= m.cols;
    return decode(*e, m, coded, &e->values, err);
}

const rs_operation rs_dequantise_mxfp4_box_operation = {
    .name = "dequantise_mxfp4",
    .phrase = "dequantised from MXFP4",
    .is_exact = true,
    .moments = RS_INVALIDATES_MOMENTS,
    .ignores_shards = true,
    .work_bytes = mxfp4_box_work,
    .evaluate = dequantise_mxfp4_box,
};

/* ---- Quantising. ---- */

static uint64_t quantise_work(const rs_derivation *derivation, rs_rect rect) {
    return rs_work_bytes(rs_input_dtype(derivation->inputs), rect.rows, rect.cols) +
           rs_work_bytes(RS_F32, derivation->group.rows, derivation->group.cols);
}

/* Either of `codes` (rect) and `scales` (its groups) may be without data. */
static rs_status encode(rs_evaluation *e, rs_rect rect, const rs_matrix *codes,
                        const rs_matrix *scales, rs_error *err) {
    const rs_input *input = e->derivation->inputs;
    rs_grain size = e->derivation->group;
    rs_matrix loaded = rs_evaluation_matrix(e, rs_input_dtype(input), rect.rows, rect.cols);
    rs_matrix group = rs_evaluation_matrix(e, RS_F32, size.rows, size.cols);
    RS_TRY(e->load(e, input, rect, &loaded, err));
    rs_rect at = {.rows = size.rows, .cols = size.cols};
    for (at.row = 0; at.row < rect.rows; at.row += size.rows) {
        for (at.col = 0; at.col < rect.cols; at.col += size.cols) {
            rs_matrix values = rs_part_of(&loaded, (rs_rect){0}, at);
            rs_matrix coded = codes->data ? rs_part_of(codes, (rs_rect){0}, at) : *codes;
            float scale;
            rs_matrix_copy(&group, &values);
            if (!rs_quantise_group(&coded, &scale, &group))
                return rs_fail(err, RS_ECORRUPT,
                               "%s: '%s' has values that are NaN or infinite, so it cannot be "
                               "quantised",
                               e->metadata->path, rs_input_param(input)->name);
            if (scales->data)
                memcpy(rs_matrix_at(scales, at.row / size.rows, at.col / size.cols), &scale,
                       sizeof scale);
        }
    }
    return RS_OK;
}

static rs_status quantise(rs_evaluation *e, rs_error *err) {
    return encode(e, e->rect, &e->values, &e->by_product, err);
}

const rs_operation rs_quantise_operation = {
    .name = "quantise",
    .phrase = "quantised to fp8, from their masters where they have one",
    .moments = RS_INVALIDATES_MOMENTS,
    .needs_whole_groups = true,
    .work_bytes = quantise_work,
    .evaluate = quantise,
};

static rs_rect elements_of(rs_rect groups, rs_grain group) {
    return (rs_rect){.row = groups.row * group.rows,
                     .col = groups.col * group.cols,
                     .rows = groups.rows * group.rows,
                     .cols = groups.cols * group.cols};
}

static uint64_t scales_work(const rs_derivation *derivation, rs_rect rect) {
    return quantise_work(derivation, elements_of(rect, derivation->group));
}

static rs_status compute_scales(rs_evaluation *e, rs_error *err) {
    return encode(e, elements_of(e->rect, e->derivation->group), &(rs_matrix){0}, &e->values, err);
}

const rs_operation rs_scales_operation = {
    .name = "scales",
    .phrase = "the scales of quantised ones",
    .is_by_product = true,
    .work_bytes = scales_work,
    .evaluate = compute_scales,
};
