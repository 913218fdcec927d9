/* A tile of a matrix product with AVX2 or AVX-512, for processors without bf16 instructions. oneDNN
 * would copy the operands once more after we have widened them. Here one pass widens and arranges
 * them, and the sums go from the registers to their place.
 *
 * The depth goes in steps, each summed from zero: one chain over a whole vocabulary would lose its
 * small terms. An element's bits depend on its row of a and its column of b, and on nothing else.
 */
#include "../vector/fixed.h"
#include "copy/transpose_lanes.h"

#define DEPTH UINT64_C(288) /* a few rows of a fit the first cache, and all of b the second */
#define ROWS (LANES / 2)    /* of the sums in the registers */
#define VECTORS UINT64_C(3)
#define COLS (VECTORS * LANES)
#define BAND UINT64_C(32)       /* rows of a transposed a that are arranged at a time */
#define A_STRIDE (DEPTH + 16)   /* between arranged rows of any other a */
#define LAST_ROWS UINT64_C(160) /* of a step, during which the next step's b is fetched */
#define LINE UINT64_C(64)

/* Makes dst[i * stride + j] of lane i of rows[j]. */
INLINE void store_transposed(float *dst, uint64_t stride, floats rows[LANES]) {
#ifdef __AVX512F__
    rs_transpose_lanes((__m512i *)rows);
#pragma GCC unroll 16
    for (uint64_t i = 0; i < LANES; i++)
        store_whole(dst + i * stride, false, rows[i]);
#else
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
#endif
}

/* Copies m into panels (DEPTH, COLS) of its columns, and pads the last one with zeros. */
INLINE void arrange_rows(float *panels, rs_matrix m) {
    for (uint64_t row = 0; row < m.rows; row++) {
        span values = row_of(m, row);
        for (uint64_t at = 0; at < m.cols; at += 32)
            __builtin_prefetch(span_of(m, row + 8, at, 0).data);
        for (uint64_t first = 0; first < m.cols; first += COLS)
#pragma GCC unroll 4
            for (uint64_t i = 0; i < COLS; i += LANES)
                store_whole(panels + first * DEPTH + row * COLS + i, false,
                            first + i < m.cols ? load(values, first + i) : splat(0));
    }
}

/* The same for the transpose of m. */
INLINE void arrange_cols(float *panels, rs_matrix m) {
    for (uint64_t first = 0; first < rs_round_up(m.rows, COLS); first += LANES) {
        float *dst = panels + first / COLS * COLS * DEPTH + first % COLS;
        for (uint64_t at = 0; at < m.cols; at += LANES) {
            floats rows[LANES];
            if (first + LANES <= m.rows && at + LANES <= m.cols) {
#pragma GCC unroll 16
                for (uint64_t i = 0; i < LANES; i++) {
                    __builtin_prefetch(span_of(m, first + LANES + i, at, 0).data, 0, 2);
                    rows[i] = load_whole(span_of(m, first + i, at, 0).data, m.dtype == RS_BF16);
                }
                store_transposed(dst + at * COLS, COLS, rows);
                continue;
            }
            floats ends[LANES];
            for (uint64_t i = 0; i < LANES; i++)
                ends[i] = first + i < m.rows ? load(row_of(m, first + i), at) : splat(0);
            store_transposed(dst + at * COLS, COLS, ends);
        }
    }
}

/* Copies up to ROWS rows, and pads them with zeros. */
INLINE void widen_rows(float *dst, rs_matrix m) {
    for (uint64_t row = 0; row < ROWS; row++)
        for (uint64_t at = 0; at < m.cols; at += LANES)
            store_whole(dst + row * A_STRIDE + at, false,
                        row < m.rows ? load(row_of(m, row), at) : splat(0));
}

/* Copies the BAND or fewer columns of m into panels (DEPTH, ROWS), and pads them with zeros. */
INLINE void arrange_band(float *panels, rs_matrix m) {
    for (uint64_t row = 0; row < m.rows; row++) {
#pragma GCC unroll 4
        for (uint64_t first = 0; first < BAND; first += LANES) {
            floats values = first < m.cols ? load(row_of(m, row), first) : splat(0);
            float *dst = panels + first * DEPTH + row * ROWS;
            memcpy(dst, &values, sizeof values / 2);
            memcpy(dst + ROWS * DEPTH, (const float *)&values + ROWS, sizeof values / 2);
        }
    }
}

INLINE void arrange_as(float *dst, rs_matrix m, bool is_a, rs_dtype dtype) {
    m.dtype = dtype;
    if (is_a && m.col_stride == 1)
        widen_rows(dst, m);
    else if (is_a)
        arrange_band(dst, rs_matrix_transposed(m));
    else if (m.col_stride == 1)
        arrange_rows(dst, m);
    else
        arrange_cols(dst, rs_matrix_transposed(m));
}

/* The dtype is a constant in each copy of the loops. */
static void arrange(float *dst, rs_matrix m, bool is_a) {
    if (m.dtype == RS_BF16)
        arrange_as(dst, m, is_a, RS_BF16);
    else
        arrange_as(dst, m, is_a, RS_F32);
}

/* Cache lines to ask for while the arithmetic runs: a matrix's, row after row. */
typedef struct lines {
    uintptr_t row;
    uint64_t at;
    uint64_t row_bytes;
    uint64_t stride;
    uint64_t rows;
} lines;

INLINE lines lines_of(rs_matrix m, uint64_t size) {
    if (m.col_stride != 1)
        m = rs_matrix_transposed(m);
    uint64_t skew = (uintptr_t)m.data % LINE;
    return (lines){.row = (uintptr_t)m.data - skew,
                   .row_bytes = m.cols * size + skew,
                   .stride = m.row_stride * size,
                   .rows = m.cols > 0 ? m.rows : 0};
}

INLINE void fetch_next(lines *l) {
    if (l->rows == 0)
        return;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)(l->row + l->at), 0, 2);
    l->at += LINE;
    if (l->at >= l->row_bytes) {
        l->at = 0;
        l->row += l->stride;
        l->rows--;
    }
}

/* One step of the depth, for up to ROWS rows: to = onto + a b. */
typedef struct row_product {
    rs_device *device;
    rs_matrix to;
    rs_matrix onto; /* or RS_NO_MATRIX */
    const float *a;
    const float *b;
    uint64_t depth;
    uint64_t tokens; /* of the terms of an RS_FIXED `to` */
    lines *coming;   /* (2): what is arranged next of a, and of b */
} row_product;

/* Left to itself, gcc moves the sums between registers, which takes the multipliers' ports. */
INLINE floats add_product(floats sum, floats a, floats b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE void add_step(floats sums[ROWS][VECTORS], const float *a, uint64_t a_stride, const float *b,
                     uint64_t vectors) {
    floats right[VECTORS];
    for (uint64_t j = 0; j < vectors; j++)
        right[j] = load_whole(b + j * LANES, false);
#pragma GCC unroll 8
    for (uint64_t i = 0; i < ROWS; i++)
#pragma GCC unroll 3
        for (uint64_t j = 0; j < vectors; j++)
            sums[i][j] = add_product(sums[i][j], splat(a[i * a_stride]), right[j]);
}

/* For a whole panel of sums. `to` starts at them, and its dtype is a constant. */
INLINE void store_whole_sums(rs_matrix to, const rs_matrix *onto, uint64_t col,
                             floats sums[ROWS][VECTORS], uint64_t vectors, rs_dtype dtype) {
    const float *base = onto->data ? (const float *)onto->data + col : NULL;
    uint64_t base_stride = onto->row_stride;
    to.dtype = dtype;
#pragma GCC unroll 8
    for (uint64_t i = 0; i < ROWS; i++)
#pragma GCC unroll 3
        for (uint64_t j = 0; j < vectors; j++)
            store_whole(span_of(to, i, j * LANES, 0).data, dtype == RS_BF16,
                        base ? load_whole(base + i * base_stride + j * LANES, false) + sums[i][j]
                             : sums[i][j]);
}

/* For sums at an edge, onto bf16, or in fixed point. */
static void store_sums(const row_product *p, uint64_t col, float *sums) {
    uint64_t count = rs_min(COLS, p->to.cols - col);
    bool is_fixed = p->to.dtype == RS_FIXED;
    for (uint64_t row = 0; row < p->to.rows; row++) {
        span own = span_of_floats(sums + row * COLS, count);
        for (uint64_t i = 0; i < count && p->onto.data; i += LANES)
            store(own, i, load(span_of(p->onto, row, col, count), i) + load(own, i));
        if (is_fixed)
            add_fixed_terms(p->device, fixed_row(p->to, row) + col, 0, own, p->tokens);
        else
            copy_scaled(span_of(p->to, row, col, count), own, 1);
    }
}

INLINE void multiply_panel(const row_product *p, uint64_t col, uint64_t vectors,
                           bool is_transposed) {
    floats sums[ROWS][VECTORS];
    const uint64_t a_stride = is_transposed ? 1 : A_STRIDE;
    const uint64_t a_step = is_transposed ? ROWS : 1;
    const float *a = p->a;
    const float *b = p->b + col * DEPTH;
    uint64_t size = p->to.dtype == RS_FIXED ? 8 : p->to.dtype == RS_F32 ? 4 : 2;
    rs_matrix to = p->to;
    to.data += col * size;
    to.cols = vectors * LANES;
    lines own = lines_of(to, size);
    lines *source = p->coming + (p->coming->rows == 0);
    lines coming = *source;
#pragma GCC unroll 24
    for (uint64_t i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] = splat(0);
    uint64_t k = 0;
    for (; k + 4 <= p->depth; k += 4) {
        if (own.rows > 0)
            fetch_next(&own);
        else
            fetch_next(&coming);
#pragma GCC unroll 1 /* unrolled, the sums no longer keep their registers */
        for (int i = 0; i < 4; i++, a += a_step, b += COLS) {
            for (uint64_t at = 0; at < vectors * LANES; at += LINE / sizeof *b)
                __builtin_prefetch(b + 8 * COLS + at);
            if (is_transposed)
                __builtin_prefetch(a + 16 * ROWS);
            add_step(sums, a, a_stride, b, vectors);
        }
    }
    for (; k < p->depth; k++, a += a_step, b += COLS)
        add_step(sums, a, a_stride, b, vectors);
    *source = coming;
    if (size < 8 && p->onto.dtype != RS_BF16 && to.rows == ROWS && col + to.cols <= p->to.cols) {
        if (size == 4)
            store_whole_sums(to, &p->onto, col, sums, vectors, RS_F32);
        else
            store_whole_sums(to, &p->onto, col, sums, vectors, RS_BF16);
        return;
    }
    floats spilled[ROWS][VECTORS];
#pragma GCC unroll 24
    for (uint64_t i = 0; i < ROWS * VECTORS; i++)
        spilled[i / VECTORS][i % VECTORS] = sums[i / VECTORS][i % VECTORS];
    store_sums(p, col, (float *)spilled);
}

INLINE void multiply_rows_as(const row_product *p, bool is_transposed) {
    for (uint64_t col = 0; col < p->to.cols; col += COLS) {
        if (p->to.cols - col > 2 * LANES)
            multiply_panel(p, col, 3, is_transposed);
        else if (p->to.cols - col > LANES)
            multiply_panel(p, col, 2, is_transposed);
        else
            multiply_panel(p, col, 1, is_transposed);
    }
}

static __attribute__((noinline)) void multiply_rows(const row_product *p, bool is_transposed) {
    if (is_transposed)
        multiply_rows_as(p, true);
    else
        multiply_rows_as(p, false);
}

/* `whole` has all rows of one step of the depth, and b is arranged. */
static void multiply_step(row_product whole, float *arranged, rs_matrix a, rs_matrix next_b) {
    bool is_transposed = a.col_stride != 1;
    uint64_t band = is_transposed ? BAND : ROWS;
    uint64_t size = rs_dtype_size(a.dtype);
    lines coming[2] = {0};
    for (uint64_t first = 0; first < a.rows; first += band) {
        uint64_t end = rs_min(first + band, a.rows);
        coming[0] = lines_of(rs_matrix_rows(a, end, rs_min(band, a.rows - end)), size);
        if (first == (a.rows - rs_min(a.rows, LAST_ROWS)) / band * band)
            coming[1] = lines_of(next_b, size);
        arrange(arranged, rs_matrix_rows(a, first, end - first), true);
        for (uint64_t row = first; row < end; row += ROWS) {
            row_product p = whole;
            p.to = rs_matrix_rows(whole.to, row, rs_min(ROWS, end - row));
            p.onto = whole.onto.data ? rs_matrix_rows(whole.onto, row, p.to.rows) : RS_NO_MATRIX;
            p.a = arranged + (row - first) * DEPTH;
            p.coming = coming;
            multiply_rows(&p, is_transposed);
        }
    }
}

/* Unless c is fp32, the sums of all steps but the last stay in the workspace. */
rs_status IN_THIS_SET(rs_cpu_multiply)(rs_matmul_workspace *own, const rs_product_tile *tile,
                                       rs_error *err) {
    rs_matrix c = tile->c;
    uint64_t depth = tile->a.cols;
    uint64_t step = rs_round_up(rs_divide_up(depth, rs_divide_up(depth, DEPTH)), LANES);
    rs_matrix sums = c;
    rs_matrix onto = tile->accumulate && c.dtype != RS_FIXED ? c : RS_NO_MATRIX;
    RS_TRY(rs_cpu_buffer_reserve(&own->operands[0], BAND * DEPTH * sizeof(float), err));
    RS_TRY(rs_cpu_buffer_reserve(&own->operands[1],
                                 rs_round_up(c.cols, COLS) * DEPTH * sizeof(float), err));
    if (c.dtype != RS_F32 && step < depth) {
        RS_TRY(rs_cpu_buffer_reserve(&own->sums, c.rows * c.cols * sizeof(float), err));
        sums = rs_dense(own->sums.data, RS_F32, c.rows, c.cols);
    }
    for (uint64_t first = 0; first < depth; first += step, onto = sums) {
        row_product whole = {.device = tile->device,
                             .to = first + step < depth ? sums : c,
                             .onto = onto,
                             .b = own->operands[1].data,
                             .depth = rs_min(step, depth - first),
                             .tokens = tile->tokens};
        arrange(own->operands[1].data, rs_matrix_rows(tile->b, first, whole.depth), false);
        uint64_t end = first + whole.depth;
        multiply_step(whole, own->operands[0].data, rs_matrix_cols(tile->a, first, whole.depth),
                      rs_matrix_rows(tile->b, end, rs_min(step, depth - end)));
    }
    return RS_OK;
}
