#include "copy/sums.h"

#include "base/arena.h"
#include "base/size.h"
#include "portable.h"

/* Values are widened and narrowed through a buffer that stays in the core's first cache. */
#define BUFFER_ROWS 8
#define BUFFER_COLS 512

static rs_matrix window(const rs_matrix *m, uint64_t row, uint64_t col, uint64_t rows,
                        uint64_t cols) {
    rs_matrix part = *m;
    part.data = rs_matrix_at(m, row, col);
    part.rows = rs_min(rows, m->rows - row);
    part.cols = rs_min(cols, m->cols - col);
    return part;
}

static rs_matrix widen(float *buffer, const rs_matrix *values) {
    rs_matrix wide = {.data = (char *)buffer,
                      .dtype = RS_F32,
                      .rows = values->rows,
                      .cols = values->cols,
                      .row_stride = values->cols,
                      .col_stride = 1};
    rs_matrix_copy(&wide, values);
    return wide;
}

void rs_sums_add(double *sums, const rs_matrix *values, double factor) {
    float buffer[BUFFER_ROWS * BUFFER_COLS];
    rs_matrix flat = *values;
    flat.cols = flat.row_stride = values->rows * values->cols;
    flat.rows = 1;
    if (values->dtype == RS_F64) {
        for (uint64_t i = 0; i < flat.cols; i++)
            sums[i] += factor * rs_element_value(rs_matrix_at(&flat, 0, i), RS_F64);
        return;
    }
    for (uint64_t at = 0; at < flat.cols; at += RS_COUNT(buffer)) {
        rs_matrix part = window(&flat, 0, at, 1, RS_COUNT(buffer));
        widen(buffer, &part);
        rs_best_loops()->add_scaled(sums + at, buffer, part.cols, factor);
    }
}

void rs_sums_divide(const rs_matrix *means, const double *sums, double total) {
    for (uint64_t row = 0; row < means->rows; row++, sums += means->cols) {
        if (means->dtype == RS_F32)
            rs_best_loops()->divide(rs_matrix_at(means, row, 0), sums, means->cols, total);
        for (uint64_t col = 0; means->dtype == RS_F64 && col < means->cols; col++)
            memcpy(rs_matrix_at(means, row, col), &(double){sums[col] / total}, sizeof(double));
    }
}

void rs_add_product(const rs_matrix *out, const rs_matrix *base, const rs_matrix *left,
                    const rs_matrix *right, float scale) {
    float buffer[BUFFER_ROWS * BUFFER_COLS];
    for (uint64_t row = 0; row < out->rows; row += BUFFER_ROWS) {
        for (uint64_t col = 0; col < out->cols; col += BUFFER_COLS) {
            rs_matrix from = window(base, row, col, BUFFER_ROWS, BUFFER_COLS);
            rs_matrix to = window(out, row, col, BUFFER_ROWS, BUFFER_COLS);
            rs_matrix sums = widen(buffer, &from);
            rs_product product = {.left = (const float *)rs_matrix_at(left, row, 0),
                                  .right = (const float *)rs_matrix_at(right, 0, col),
                                  .left_stride = left->row_stride,
                                  .right_stride = right->row_stride,
                                  .rank = left->cols,
                                  .scale = scale};
            rs_best_loops()->add_product(buffer, sums.cols, sums.rows, sums.cols, product);
            rs_matrix_copy(&to, &sums);
        }
    }
}
