#include "copy/sums.h"

#include "base/size.h"
#include "portable.h"

#include <stdalign.h>

/* Values are widened and narrowed through a buffer that stays in the core's first cache. */
#define BUFFER_ROWS 8
#define BUFFER_COLS 512
#define SUMMED_COLS 1024

static rs_matrix widen(float *buffer, const rs_matrix *values) {
    rs_matrix wide = rs_dense(buffer, RS_F32, values->rows, values->cols);
    rs_matrix_copy(&wide, values);
    return wide;
}

static void add_term(double *sums, const rs_matrix *term, double factor) {
    float buffer[SUMMED_COLS];
    if (term->dtype != RS_F64) {
        widen(buffer, term);
        rs_best_loops()->add_scaled(sums, buffer, term->cols, factor);
        return;
    }
    for (uint64_t col = 0; col < term->cols; col++)
        sums[col] += factor * rs_element_value(rs_matrix_at(term, 0, col), RS_F64);
}

void rs_matrix_mean(const rs_matrix *out, const rs_matrix *terms, const double *factors,
                    size_t count) {
    double sums[SUMMED_COLS];
    float buffer[SUMMED_COLS];
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += factors[i];
    for (uint64_t row = 0; row < out->rows; row++) {
        for (uint64_t col = 0; col < out->cols; col += SUMMED_COLS) {
            rs_matrix means = rs_matrix_window(out, row, col, 1, SUMMED_COLS);
            memset(sums, 0, means.cols * sizeof *sums);
            for (size_t i = 0; i < count; i++) {
                rs_matrix term = rs_matrix_window(&terms[i], row, col, 1, SUMMED_COLS);
                add_term(sums, &term, factors[i]);
            }
            if (out->dtype != RS_F64) {
                rs_matrix rounded = means;
                rounded.data = (char *)buffer;
                rounded.dtype = RS_F32;
                rs_best_loops()->divide(rounded.data, sums, means.cols, total);
                rs_matrix_copy(&means, &rounded);
            }
            for (uint64_t i = 0; out->dtype == RS_F64 && i < means.cols; i++)
                memcpy(rs_matrix_at(&means, 0, i), &(double){sums[i] / total}, sizeof(double));
        }
    }
}

/* sums (rows, cols), without gaps, += the product after a cast to `dtype`. */
static void add_rounded_product(const rs_matrix *sums, rs_product product, rs_dtype dtype) {
    alignas(RS_CACHE_LINE) float terms[BUFFER_ROWS * BUFFER_COLS] = {0};
    alignas(RS_CACHE_LINE) char cast[sizeof terms];
    rs_matrix wide = rs_dense(terms, RS_F32, sums->rows, sums->cols);
    rs_matrix rounded = rs_dense(cast, dtype, sums->rows, sums->cols);
    float *values = (float *)sums->data;
    rs_best_loops()->add_product(terms, wide.cols, wide.rows, wide.cols, product);
    rs_matrix_copy(&rounded, &wide);
    rs_matrix_copy(&wide, &rounded);
    for (uint64_t i = 0; i < sums->rows * sums->cols; i++)
        values[i] += terms[i];
}

void rs_add_product(const rs_matrix *out, const rs_matrix *base, const rs_matrix *left,
                    const rs_matrix *right, float scale, bool rounds_product) {
    alignas(RS_CACHE_LINE) float buffer[BUFFER_ROWS * BUFFER_COLS];
    for (uint64_t row = 0; row < out->rows; row += BUFFER_ROWS) {
        for (uint64_t col = 0; col < out->cols; col += BUFFER_COLS) {
            rs_matrix from = rs_matrix_window(base, row, col, BUFFER_ROWS, BUFFER_COLS);
            rs_matrix to = rs_matrix_window(out, row, col, BUFFER_ROWS, BUFFER_COLS);
            rs_matrix sums = widen(buffer, &from);
            rs_product product = {.left = (const float *)rs_matrix_at(left, row, 0),
                                  .right = (const float *)rs_matrix_at(right, 0, col),
                                  .left_stride = left->row_stride,
                                  .right_stride = right->row_stride,
                                  .rank = left->cols,
                                  .scale = scale};
            if (rounds_product)
                add_rounded_product(&sums, product, out->dtype);
            else
                rs_best_loops()->add_product(buffer, sums.cols, sums.rows, sums.cols, product);
            rs_matrix_copy(&to, &sums);
        }
    }
}
