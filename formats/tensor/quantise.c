#include "tensor/quantise.h"

#include "copy/quantise.h"
#include "tensor/rearrange.h"

#include <stdalign.h>

/* Codes become fp32 in runs that stay in a core's first cache, and are narrowed from there. */
#define RUN_ELEMENTS 2048
#define RUN_ALIGNMENT 64
/* MXFP4 is read and transposed in bands of this many stored rows, which is about a megabyte. */
#define BAND_ROWS 1024

/* ---- Dequantising. ---- */

static bool is_packed(const rs_derivation *derivation) {
    return rs_input_dtype(derivation->inputs) != RS_F8_E4M3;
}

/* Enough for `rows` of a matrix at any place, of which up to `cols` are read. */
static uint64_t decoding_work(const rs_derivation *derivation, uint64_t rows, uint64_t cols) {
    uint64_t scale_rows = rows / derivation->group.rows + 2;
    uint64_t scale_cols = cols / derivation->group.cols + 2;
    return rs_work_bytes(RS_U8, rows, is_packed(derivation) ? cols / 2 + 2 : cols) +
           rs_work_bytes(rs_input_dtype(&derivation->inputs[1]), scale_rows, scale_cols) +
           rs_work_bytes(RS_F32, 1, scale_cols);
}

/* One of the derivation's matrices, as its inputs store it. */
typedef struct coded_matrix {
    uint64_t index;
    uint64_t rows;
    uint64_t cols;
    bool reads_whole_rows;
    uint64_t gap; /* rows that are skipped after each, where a group has one row */
} coded_matrix;

static rs_status load_rows(rs_matrix *out, rs_evaluation *e, const rs_input *input, uint64_t width,
                           rs_rect rect, bool are_whole, rs_error *err) {
    rs_rect read = rect;
    if (are_whole) {
        read.col = 0;
        read.cols = width;
    }
    rs_matrix loaded = rs_evaluation_matrix(e, rs_input_dtype(input), read.rows, read.cols);
    *out = rs_part_of(&loaded, read, rect);
    return rs_load_reshaped(e, input, width, read, &loaded, err);
}

/* Loads the codes and the scales of a rectangle of one matrix. */
static rs_status load_coded(rs_matrix *codes, rs_matrix *scales, rs_evaluation *e, coded_matrix m,
                            rs_rect rect, rs_error *err) {
    const rs_input *inputs = e->derivation->inputs;
    rs_grain group = e->derivation->group;
    int shift = is_packed(e->derivation);
    rs_rect bytes = rs_groups_of(rect, (rs_grain){.rows = 1, .cols = 1 + shift});
    rs_rect groups = rs_groups_of(rect, group);
    bytes.row += m.index * m.rows;
    groups.row += m.index * rs_divide_up(m.rows, group.rows);
    RS_TRY(load_rows(codes, e, &inputs[0], m.cols >> shift, bytes, m.reads_whole_rows, err));
    return load_rows(scales, e, &inputs[1], rs_divide_up(m.cols, group.cols), groups,
                     m.reads_whole_rows, err);
}

/* Fills `to`, a part of one row, from fp32. */
static rs_status store_run(const rs_matrix *to, float *run, const rs_evaluation *e, rs_error *err) {
    rs_matrix from = rs_dense(run, RS_F32, 1, to->cols);
    if (to->dtype == RS_F16 && rs_matrix_overflows(&from, RS_F16))
        return rs_fail(err, RS_EUSAGE,
                       "'%s' has values beyond the range of fp16, which would become "
                       "infinite; use --dtype bf16",
                       e->metadata->model.params.items[e->param].name);
    rs_matrix_copy(to, &from);
    return RS_OK;
}

/* Fills the evaluation's values, or a part of them, with a rectangle of one matrix. `e` is a copy,
 * so its work memory is used again. */
static rs_status decode(rs_evaluation e, coded_matrix m, rs_rect rect, const rs_matrix *values,
                        rs_error *err) {
    alignas(RUN_ALIGNMENT) float run[RUN_ELEMENTS];
    rs_grain group = e.derivation->group;
    rs_matrix codes;
    rs_matrix scales;
    RS_TRY(load_coded(&codes, &scales, &e, m, rect, err));
    float *factors = (float *)rs_evaluation_matrix(&e, RS_F32, 1, scales.cols).data;
    for (uint64_t i = 0; i < rect.rows; i += m.gap + 1) {
        if (i == 0 || (rect.row + i) % group.rows == 0) {
            uint64_t scale_row = (rect.row % group.rows + i) / group.rows;
            rs_matrix own = rs_matrix_window(&scales, scale_row, 0, 1, scales.cols);
            rs_scale_values(factors, &own);
        }
        rs_coded_row row = {.codes = (const uint8_t *)rs_matrix_at(&codes, i, 0),
                            .scales = factors,
                            .first = rect.col % group.cols,
                            .group = group.cols,
                            .is_packed = is_packed(e.derivation)};
        for (uint64_t done = 0; done < values->cols; done += RUN_ELEMENTS) {
            rs_matrix to = rs_matrix_window(values, i / (m.gap + 1), done, 1, RUN_ELEMENTS);
            rs_dequantise_row(run, &row, to.cols);
            RS_TRY(store_run(&to, run, &e, err));
            row.first += to.cols;
            row.codes += to.cols >> row.is_packed;
        }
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
    return decoding_work(derivation, rect.rows, rect.cols);
}

static rs_status dequantise(rs_evaluation *e, rs_error *err) {
    coded_matrix m = {.rows = (uint64_t)e->derivation->constant, .cols = rs_evaluation_width(e)};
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

/* ---- MXFP4. A stored row has about a thousand bytes, so one read of whole rows beats many reads
 * of their parts. ---- */

/* Codes are transposed as 32-bit words, one cache line of each stored row at a time. */
#define LINE_WORDS 16
#define LINE_CODES ((uint64_t)LINE_WORDS * RS_FP4_IN_WORD)

static uint64_t mxfp4_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t band = rs_min(BAND_ROWS, rect.cols);
    return decoding_work(derivation, band, (uint64_t)derivation->constant) +
           rs_work_bytes(RS_U32, LINE_WORDS, band) + rs_work_bytes(RS_F32, 1, band);
}

/* Fills `values` (rect.cols, rect.rows) with the transpose of a band of one matrix. Transposing the
 * codes moves a quarter of the bytes, and lets the values be written row by row. */
static rs_status decode_transposed(rs_evaluation e, coded_matrix m, rs_rect rect,
                                   const rs_matrix *values, rs_error *err) {
    alignas(RUN_ALIGNMENT) float run[BAND_ROWS];
    uint64_t group = e.derivation->group.cols;
    rs_matrix codes;
    rs_matrix scales;
    RS_TRY(load_coded(&codes, &scales, &e, m,
                      (rs_rect){.row = rect.row, .rows = rect.rows, .cols = m.cols}, err));
    rs_matrix all_words =
        rs_matrix_transposed(rs_dense(codes.data, RS_U32, rect.rows, m.cols / RS_FP4_IN_WORD));
    rs_matrix words = rs_evaluation_matrix(&e, RS_U32, LINE_WORDS, rect.rows);
    float *factors = (float *)rs_evaluation_matrix(&e, RS_F32, 1, rect.rows).data;
    scales = rs_matrix_transposed(scales);
    for (uint64_t at = rect.col; at < rect.col + rect.cols; at++) {
        if (at == rect.col || at % LINE_CODES == 0) {
            rs_matrix line = rs_matrix_window(&all_words, at / LINE_CODES * LINE_WORDS, 0,
                                              LINE_WORDS, rect.rows);
            words.rows = line.rows;
            rs_matrix_copy(&words, &line);
        }
        if (at == rect.col || at % group == 0) {
            rs_matrix own = rs_matrix_window(&scales, at / group, 0, 1, rect.rows);
            rs_scale_values(factors, &own);
        }
        rs_matrix to = rs_matrix_window(values, at - rect.col, 0, 1, rect.rows);
        rs_dequantise_across(run, rs_matrix_at(&words, at % LINE_CODES / RS_FP4_IN_WORD, 0),
                             at % RS_FP4_IN_WORD, factors, rect.rows);
        RS_TRY(store_run(&to, run, &e, err));
    }
    return RS_OK;
}

static rs_status dequantise_mxfp4(rs_evaluation *e, rs_error *err) {
    coded_matrix m = {.rows = rs_evaluation_width(e),
                      .cols = (uint64_t)e->derivation->constant,
                      .reads_whole_rows = true};
    for (uint64_t row = e->rect.row; row < e->rect.row + e->rect.rows;) {
        rs_rect rect = rows_in_matrix(e, row, m.cols);
        m.index = row / m.cols;
        for (uint64_t done = 0; done < e->rect.cols; done += BAND_ROWS) {
            rect.col = e->rect.col + done;
            rect.cols = rs_min(BAND_ROWS, e->rect.cols - done);
            rs_matrix values = rs_part_of(&e->values, e->rect, rect);
            rs_rect stored = rs_rect_transposed(rect);
            stored.col %= m.cols;
            RS_TRY(decode_transposed(*e, m, stored, &values, err));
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
    return decoding_work(derivation, rows, (uint64_t)derivation->constant);
}

/* The shard is (experts * in, out), and the box lies within one expert. */
static rs_status dequantise_mxfp4_box(rs_evaluation *e, rs_error *err) {
    const rs_stored_box *from = e->derivation->boxes;
    coded_matrix m = {.rows = rs_shard_cols(from->shard),
                      .cols = (uint64_t)e->derivation->constant,
                      .reads_whole_rows = true,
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
    .reads_whole_rows = true,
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
    float *group = (float *)rs_evaluation_matrix(e, RS_F32, size.rows, size.cols).data;
    RS_TRY(e->load(e, input, rect, &loaded, err));
    rs_rect at = {.rows = size.rows, .cols = size.cols};
    for (at.row = 0; at.row < rect.rows; at.row += size.rows) {
        for (at.col = 0; at.col < rect.cols; at.col += size.cols) {
            rs_matrix values = rs_part_of(&loaded, (rs_rect){0}, at);
            rs_matrix coded = codes->data ? rs_part_of(codes, (rs_rect){0}, at) : *codes;
            float scale;
            if (!rs_quantise_group(&coded, &scale, &values, group))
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
