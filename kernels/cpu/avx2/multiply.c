/* A tile of a matrix product with AVX2. oneDNN has no bf16 for it, so it would copy the operands
 * once more after we have widened them; here one pass widens and arranges them.
 *
 * The depth goes in blocks, each summed from zero: one chain over a whole vocabulary would lose its
 * small terms. An element's bits depend on its row of a and its column of b, and on nothing else.
 */
#include "../vector/lanes.h"

#define DEPTH UINT64_C(288) /* a panel of b fits the first cache, and all of a the second */
#define BAND UINT64_C(96)   /* columns of b that are arranged at a time */
#define ROWS UINT64_C(4)    /* of the sums in the registers */
#define VECTORS UINT64_C(3)
#define COLS (VECTORS * LANES)

/* Makes dst[i * stride + j] of lane i of rows[j]. */
INLINE void store_transposed(float *dst, uint64_t stride, const floats rows[LANES]) {
    floats pairs[LANES];
    floats quads[LANES];
#pragma GCC unroll 4
    for (uint64_t i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
#pragma GCC unroll 4
    for (uint64_t i = 0; i < 4; i++) {
        uint64_t from = i / 2 * 4 + i % 2;
        quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
#pragma GCC unroll 4
    for (uint64_t i = 0; i < 4; i++) {
        store_whole(dst + i * stride, false, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
        store_whole(dst + (i + 4) * stride, false,
                    _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
    }
}

/* Copies m into panels (DEPTH, width) of its columns, and pads the last one with zeros. */
INLINE void arrange_rows(float *panels, uint64_t width, rs_matrix m) {
    for (uint64_t row = 0; row < m.rows; row++) {
        span values = row_of(m, row);
        for (uint64_t at = 0; at < m.cols; at += 32)
            __builtin_prefetch(span_of(m, row + 8, at, 0).data);
        for (uint64_t first = 0; first < m.cols; first += width)
#pragma GCC unroll 4
            for (uint64_t i = 0; i < width; i += LANES)
                store_whole(panels + first * DEPTH + row * width + i, false,
                            first + i < m.cols ? load(values, first + i) : splat(0));
    }
}

/* The same for the transpose of m. */
INLINE void arrange_cols(float *panels, uint64_t width, rs_matrix m) {
    for (uint64_t first = 0; first < rs_round_up(m.rows, width); first += LANES) {
        float *dst = panels + first / width * width * DEPTH + first % width;
        for (uint64_t at = 0; at < m.cols; at += LANES) {
            floats rows[LANES];
            uint64_t coming =
                first + LANES + at / LANES % LANES; /* each of the next rows in turn */
            __builtin_prefetch(span_of(m, coming, at, 0).data);
#pragma GCC unroll 8
            for (uint64_t i = 0; i < LANES; i++)
                rows[i] = first + i < m.rows ? load(row_of(m, first + i), at) : splat(0);
            store_transposed(dst + at * width, width, rows);
        }
    }
}

INLINE void arrange_as(float *panels, uint64_t width, rs_matrix m, rs_dtype dtype) {
    m.dtype = dtype;
    if (m.col_stride == 1)
        arrange_rows(panels, width, m);
    else
        arrange_cols(panels, width, rs_matrix_transposed(m));
}

/* The dtype is a constant in each copy of the loops. */
INLINE void arrange(float *panels, uint64_t width, rs_matrix m) {
    if (m.dtype == RS_BF16)
        arrange_as(panels, width, m, RS_BF16);
    else
        arrange_as(panels, width, m, RS_F32);
}

/* c (ROWS, COLS) = a' b, or +=, for part of a panel of a and a panel of b. */
INLINE void multiply_panels(float *c, uint64_t stride, const float *a, const float *b,
                            uint64_t depth, bool accumulate) {
    floats sums[ROWS * VECTORS] = {0};
    for (uint64_t row = 0; row < ROWS; row++) {
        __builtin_prefetch(c + row * stride);
        __builtin_prefetch(c + row * stride + COLS - 1);
    }
#pragma GCC unroll 2
    for (uint64_t k = 0; k < depth; k++, a += LANES, b += COLS) {
#pragma GCC unroll 16
        for (uint64_t i = 0; i < ROWS * VECTORS; i++)
            sums[i] = multiply_add(splat(a[i / VECTORS]),
                                   load_whole(b + i % VECTORS * LANES, false), sums[i]);
    }
#pragma GCC unroll 16
    for (uint64_t i = 0; i < ROWS * VECTORS; i++) {
        float *at = c + i / VECTORS * stride + i % VECTORS * LANES;
        store_whole(at, false, accumulate ? load_whole(at, false) + sums[i] : sums[i]);
    }
}

static void multiply_band(rs_matrix sums, const float *a, const float *b, uint64_t depth,
                          bool accumulate) {
    for (uint64_t col = 0; col < sums.cols; col += COLS)
        for (uint64_t row = 0; row < sums.rows; row += ROWS)
            multiply_panels((float *)sums.data + row * sums.row_stride + col, sums.row_stride,
                            a + row / LANES * LANES * DEPTH + row % LANES, b + col * DEPTH, depth,
                            accumulate);
}

rs_status rs_cpu_multiply_avx2(rs_matrix *sums, rs_matmul_workspace *self, rs_matrix a, rs_matrix b,
                               bool is_invariant, rs_error *err) {
    (void)is_invariant;
    uint64_t rows = rs_round_up(a.rows, LANES);
    uint64_t stride = rs_round_up(b.cols, COLS) + LANES;
    RS_TRY(rs_cpu_buffer_reserve(&self->sums, rows * stride * sizeof(float), err));
    RS_TRY(rs_cpu_buffer_reserve(&self->operands[0], rows * DEPTH * sizeof(float), err));
    RS_TRY(rs_cpu_buffer_reserve(&self->operands[1], BAND * DEPTH * sizeof(float), err));
    *sums = (rs_matrix){.data = self->sums.data,
                        .dtype = RS_F32,
                        .rows = a.rows,
                        .cols = b.cols,
                        .row_stride = stride,
                        .col_stride = 1};
    uint64_t step = rs_round_up(rs_divide_up(a.cols, rs_divide_up(a.cols, DEPTH)), LANES);
    for (uint64_t first = 0; first < a.cols; first += step) {
        uint64_t depth = rs_min(step, a.cols - first);
        arrange(self->operands[0].data, LANES,
                rs_matrix_transposed(rs_matrix_cols(a, first, depth)));
        for (uint64_t col = 0; col < b.cols; col += BAND) {
            uint64_t cols = rs_min(BAND, b.cols - col);
            arrange(self->operands[1].data, COLS,
                    rs_matrix_cols(rs_matrix_rows(b, first, depth), col, cols));
            multiply_band(rs_matrix_cols(*sums, col, cols), self->operands[0].data,
                          self->operands[1].data, depth, first > 0);
        }
    }
    return RS_OK;
}
