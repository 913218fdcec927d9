/* Copying, comparing and hashing rectangles of elements. Nothing here needs aligned memory. */
#ifndef RS_COPY_MATRIX_H
#define RS_COPY_MATRIX_H

#include "base/dtype.h"
#include "base/size.h"

#include <stdint.h>

/* Element (r, c) lies r * row_stride + c * col_stride elements after `data`. One of the two
 * strides is 1, except in what rs_matrix_copy and rs_matrix_compare are given. Borrows its memory.
 */
typedef struct rs_matrix {
    char *data;
    rs_dtype dtype;
    uint64_t rows;
    uint64_t cols;
    uint64_t row_stride;
    uint64_t col_stride;
} rs_matrix;

/* A row-major matrix with no gaps between its rows. */
static inline rs_matrix rs_dense(void *data, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    return (rs_matrix){.data = (char *)data,
                       .dtype = dtype,
                       .rows = rows,
                       .cols = cols,
                       .row_stride = cols,
                       .col_stride = 1};
}

static inline rs_matrix rs_matrix_transposed(rs_matrix m) {
    return (rs_matrix){.data = m.data,
                       .dtype = m.dtype,
                       .rows = m.cols,
                       .cols = m.rows,
                       .row_stride = m.col_stride,
                       .col_stride = m.row_stride};
}

static inline char *rs_matrix_at(const rs_matrix *m, uint64_t row, uint64_t col) {
    return m->data + (row * m->row_stride + col * m->col_stride) * rs_dtype_size(m->dtype);
}

/* At most (rows, cols) of m, from (row, col) on. */
static inline rs_matrix rs_matrix_window(const rs_matrix *m, uint64_t row, uint64_t col,
                                         uint64_t rows, uint64_t cols) {
    rs_matrix window = *m;
    window.data = rs_matrix_at(m, row, col);
    window.rows = rs_min(rows, m->rows - row);
    window.cols = rs_min(cols, m->cols - col);
    return window;
}

/* dst (rows, cols) = src (rows, cols), which do not overlap. With one dtype, bits are copied.
 * Otherwise both are castable, or src is fp64, and values round to nearest even, as in PyTorch. A
 * NaN stays a NaN, with the same bits on every CPU. */
void rs_matrix_copy(const rs_matrix *dst, const rs_matrix *src);

/* One element as a double: exact for every float type. For messages and error sizes. */
double rs_element_value(const void *element, rs_dtype dtype);

typedef struct rs_difference {
    uint64_t count; /* elements whose bits differ */
    uint64_t row;   /* the first of them in row-major order */
    uint64_t col;
    double largest; /* absolute error; infinite if a differing element is NaN on either side */
} rs_difference;

/* Compares the bits of a (rows, cols) and b (rows, cols), where b is first cast to a's dtype. */
rs_difference rs_matrix_compare(const rs_matrix *a, const rs_matrix *b);

typedef struct rs_value_stats {
    uint64_t not_finite;
    uint64_t negative; /* finite, and below zero */
} rs_value_stats;

/* Counts nothing unless the type is castable. */
rs_value_stats rs_matrix_value_stats(const rs_matrix *m);

/* Whether a cast would take a finite value beyond the range of fp16, or an fp64 beyond fp32's. */
bool rs_matrix_overflows(const rs_matrix *m, rs_dtype to);

/* Where a matrix lies in its whole tensor: element (r, c) has the row-major index
 * first + r * width + c. */
typedef struct rs_position {
    uint64_t first;
    uint64_t width;
} rs_position;

/* The sum, modulo 2^64, of rs_mix(rs_mix(index) + bits) over all elements, each cast to `as`
 * first and zero-extended. Being a sum, it does not depend on how a tensor is cut. Fingerprints
 * depend on this definition, so it cannot change. */
uint64_t rs_matrix_hash(const rs_matrix *m, rs_position position, rs_dtype as);

/* Fills a castable matrix with a function of (key, index): fp32 values spread evenly over
 * [low, high), then cast. The bits are the same on every CPU. */
void rs_matrix_randomize(const rs_matrix *m, rs_position position, uint64_t key, float low,
                         float high);

/* Marks an inline function that CUDA kernels call too. */
#ifdef __CUDACC__
#define RS_ANYWHERE __host__ __device__
#else
#define RS_ANYWHERE
#endif

/* The SplitMix64 output function: a bijection that scatters its input. */
RS_ANYWHERE static inline uint64_t rs_mix(uint64_t x) {
    x += UINT64_C(0x9E3779B97F4A7C15);
    x = (x ^ (x >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94D049BB133111EB);
    return x ^ (x >> 31);
}

#endif
