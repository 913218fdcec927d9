/* Every function first transposes its matrices, if that makes the rows of the first contiguous. It
 * then gives the loops whole rows, or rectangles that fit the cache. */
#include "copy/matrix.h"

#include "base/size.h"
#include "portable.h"

#include <math.h>
#include <stdalign.h>

#define CAST_ELEMENTS 1024 /* elements that are cast at a time through the stack */
#define BLOCK_BYTES 32768  /* likewise, for a transposition */
#define BLOCK_COLS 128
#define BAND_ROWS 4

static bool is_empty(const rs_matrix *m) {
    return m->rows == 0 || m->cols == 0;
}

static bool runs_down_columns(const rs_matrix *m) {
    return m->row_stride == 1 && (m->col_stride != 1 || m->cols == 1);
}

static bool has_contiguous_rows(const rs_matrix *m) {
    return m->col_stride == 1 || m->cols == 1;
}

/* Whether contiguous rows follow each other without a gap. */
static bool is_dense(const rs_matrix *m) {
    return m->row_stride == m->cols || m->rows == 1;
}

static rs_matrix transposed_if(const rs_matrix *m, bool transpose) {
    return transpose ? rs_matrix_transposed(*m) : *m;
}

/* ---- Copying. ---- */

static void narrow_f64(char *dst, const char *src, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double wide;
        memcpy(&wide, src + i * sizeof wide, sizeof wide);
        float value = (float)wide;
        memcpy(dst + i * sizeof value, &value, sizeof value);
    }
}

/* Between any two types, values pass through fp32, as in PyTorch. */
static void copy_run(char *dst, rs_dtype to, const char *src, rs_dtype from, size_t count) {
    if (to == from) {
        memcpy(dst, src, count * rs_dtype_size(to));
        return;
    }
    const rs_loops *loops = rs_best_loops();
    rs_cast_loop *widen = from == RS_BF16 ? loops->widen_bf16 : loops->widen_f16;
    rs_cast_loop *narrow = to == RS_BF16 ? loops->narrow_bf16 : loops->narrow_f16;
    widen = from == RS_F64 ? narrow_f64 : widen;
    if (to == RS_F32 || from == RS_F32) {
        (to == RS_F32 ? widen : narrow)(dst, src, count);
        return;
    }
    alignas(RS_CACHE_LINE) char wide[CAST_ELEMENTS * sizeof(float)];
    for (size_t done = 0; done < count; done += CAST_ELEMENTS) {
        widen(wide, src + rs_dtype_size(from) * done, rs_min(CAST_ELEMENTS, count - done));
        narrow(dst + 2 * done, wide, rs_min(CAST_ELEMENTS, count - done));
    }
}

/* Both have contiguous rows. */
static void copy_rows(const rs_matrix *dst, const rs_matrix *src) {
    if (is_dense(dst) && is_dense(src)) {
        copy_run(dst->data, dst->dtype, src->data, src->dtype, dst->rows * dst->cols);
        return;
    }
    size_t dst_pitch = dst->row_stride * rs_dtype_size(dst->dtype);
    size_t src_pitch = src->row_stride * rs_dtype_size(src->dtype);
    for (uint64_t row = 0; row < dst->rows; row++)
        copy_run(dst->data + row * dst_pitch, dst->dtype, src->data + row * src_pitch, src->dtype,
                 dst->cols);
}

/* Makes a dense, row-major copy of a block that has contiguous columns. */
static rs_matrix gather_block(char *buffer, const rs_matrix *src) {
    const rs_loops *loops = rs_best_loops();
    size_t size = rs_dtype_size(src->dtype);
    size_t dst_pitch = src->cols * size;
    size_t src_pitch = src->col_stride * size;
    if (size == 1)
        rs_transpose_sized(buffer, dst_pitch, src->data, src_pitch, src->cols, src->rows, 1);
    else if (size == 2)
        loops->transpose_2(buffer, dst_pitch, src->data, src_pitch, src->cols, src->rows);
    else if (size == 4)
        loops->transpose_4(buffer, dst_pitch, src->data, src_pitch, src->cols, src->rows);
    else
        rs_transpose_sized(buffer, dst_pitch, src->data, src_pitch, src->cols, src->rows, 8);
    return rs_dense(buffer, src->dtype, src->rows, src->cols);
}

/* Receives the blocks of two matrices, both with contiguous rows, that start at (row, col). */
typedef void block_visitor(void *state, const rs_matrix *a, const rs_matrix *b, uint64_t row,
                           uint64_t col);

/* Asks for the block of the same size that lies to the right. */
static void prefetch_beside(const rs_matrix *block) {
    size_t size = rs_dtype_size(block->dtype);
    size_t width = block->cols * size;
    for (uint64_t row = 0; row < block->rows; row++)
        for (size_t offset = 0; offset < width; offset += RS_CACHE_LINE)
            rs_prefetch(block->data, row * block->row_stride * size + width + offset);
}

/* Covers a, with contiguous rows, and b, with contiguous columns. Blocks of b are transposed into
 * a dense buffer, where no pitch can make their rows evict each other from the cache. They are
 * visited in bands, because prefetches help only when spread among other work. */
static void visit_transposed(const rs_matrix *a, const rs_matrix *b, block_visitor *visit,
                             void *state) {
    alignas(RS_CACHE_LINE) char buffer[BLOCK_BYTES];
    uint64_t block_rows = BLOCK_BYTES / BLOCK_COLS / rs_dtype_size(b->dtype);
    for (uint64_t row = 0; row < a->rows; row += block_rows) {
        for (uint64_t col = 0; col < a->cols; col += BLOCK_COLS) {
            rs_matrix block = rs_matrix_window(b, row, col, block_rows, BLOCK_COLS);
            block = gather_block(buffer, &block);
            for (uint64_t band = 0; band < block.rows; band += BAND_ROWS) {
                rs_matrix b_band = rs_matrix_window(&block, band, 0, BAND_ROWS, BLOCK_COLS);
                rs_matrix a_band = rs_matrix_window(a, row + band, col, b_band.rows, b_band.cols);
                if (col + BLOCK_COLS < a->cols)
                    prefetch_beside(&a_band);
                visit(state, &a_band, &b_band, row + band, col);
            }
        }
    }
}

static void copy_block(void *state, const rs_matrix *dst, const rs_matrix *src, uint64_t row,
                       uint64_t col) {
    (void)state;
    (void)row;
    (void)col;
    copy_rows(dst, src);
}

/* ---- Matrices without a stride of 1 pass through a dense block. ---- */

static bool is_scattered(const rs_matrix *m) {
    return !has_contiguous_rows(m) && m->row_stride != 1;
}

static inline void move_sized(const rs_matrix *dst, const rs_matrix *src, size_t size) {
    size_t dst_step = dst->col_stride * size;
    size_t src_step = src->col_stride * size;
    for (uint64_t row = 0, cols = dst->cols; row < dst->rows; row++) {
        char *to = dst->data + row * dst->row_stride * size;
        const char *from = src->data + row * src->row_stride * size;
#pragma GCC unroll 8
        for (uint64_t col = 0; col < cols; col++)
            memcpy(to + col * dst_step, from + col * src_step, size);
    }
}

/* Both have one type. Constant sizes turn the copies into plain moves. */
static void move_elements(const rs_matrix *dst, const rs_matrix *src) {
    size_t size = rs_dtype_size(dst->dtype);
    if (size == 2)
        move_sized(dst, src, 2);
    else if (size == 4)
        move_sized(dst, src, 4);
    else
        move_sized(dst, src, size);
}

/* Visits dense blocks in the place of whichever of the two is scattered, or of `a` if both are. If
 * `fills_a`, what the visitor leaves in a block of `a` is stored there. */
static void visit_scattered(const rs_matrix *a, const rs_matrix *b, bool fills_a,
                            block_visitor *visit, void *state) {
    alignas(RS_CACHE_LINE) char buffer[BLOCK_BYTES];
    bool is_a = is_scattered(a);
    uint64_t block_rows = BLOCK_BYTES / BLOCK_COLS / rs_dtype_size((is_a ? a : b)->dtype);
    for (uint64_t row = 0; row < a->rows; row += block_rows) {
        for (uint64_t col = 0; col < a->cols; col += BLOCK_COLS) {
            rs_matrix of_a = rs_matrix_window(a, row, col, block_rows, BLOCK_COLS);
            rs_matrix of_b = rs_matrix_window(b, row, col, block_rows, BLOCK_COLS);
            const rs_matrix *scattered = is_a ? &of_a : &of_b;
            rs_matrix dense = rs_dense(buffer, scattered->dtype, of_a.rows, of_a.cols);
            if (!is_a || !fills_a)
                move_elements(&dense, scattered);
            visit(state, is_a ? &dense : &of_a, is_a ? &of_b : &dense, row, col);
            if (is_a && fills_a)
                move_elements(scattered, &dense);
        }
    }
}

static void copy_any_block(void *state, const rs_matrix *dst, const rs_matrix *src, uint64_t row,
                           uint64_t col) {
    (void)state;
    (void)row;
    (void)col;
    rs_matrix_copy(dst, src);
}

void rs_matrix_copy(const rs_matrix *dst, const rs_matrix *src) {
    if (is_empty(dst))
        return;
    if (is_scattered(dst) || is_scattered(src)) {
        const rs_matrix *scattered = is_scattered(dst) ? dst : src;
        bool turns = scattered->row_stride < scattered->col_stride; /* to take the shorter steps */
        rs_matrix a = transposed_if(dst, turns);
        rs_matrix b = transposed_if(src, turns);
        visit_scattered(&a, &b, true, copy_any_block, NULL);
        return;
    }
    rs_matrix to = transposed_if(dst, runs_down_columns(dst));
    rs_matrix from = transposed_if(src, runs_down_columns(dst));
    if (has_contiguous_rows(&from))
        copy_rows(&to, &from);
    else
        visit_transposed(&to, &from, copy_block, NULL);
}

/* ---- Comparing. ---- */

typedef struct comparison {
    rs_difference found;
    bool is_transposed; /* against the caller's matrices */
} comparison;

static void note_difference(comparison *c, double error, uint64_t row, uint64_t col) {
    rs_difference *found = &c->found;
    uint64_t true_row = c->is_transposed ? col : row;
    uint64_t true_col = c->is_transposed ? row : col;
    if (found->count++ == 0 || true_row < found->row ||
        (true_row == found->row && true_col < found->col)) {
        found->row = true_row;
        found->col = true_col;
    }
    found->largest = isnan(error) ? INFINITY : fmax(found->largest, error);
}

/* a (count) and b (count) have one dtype, and start at (row, col). */
static void compare_run(comparison *c, const char *a, const char *b, rs_dtype dtype, size_t count,
                        uint64_t row, uint64_t col) {
    size_t size = rs_dtype_size(dtype);
    if (memcmp(a, b, count * size) == 0)
        return;
    for (size_t i = 0; i < count; i++, a += size, b += size)
        if (rs_load_bits(a, size) != rs_load_bits(b, size))
            note_difference(c, fabs(rs_element_value(a, dtype) - rs_element_value(b, dtype)), row,
                            col + i);
}

static void compare_block(void *state, const rs_matrix *a, const rs_matrix *b, uint64_t row,
                          uint64_t col) {
    bool needs_cast = a->dtype != b->dtype;
    if (!needs_cast && is_dense(a) && is_dense(b) &&
        memcmp(a->data, b->data, a->rows * a->cols * rs_dtype_size(a->dtype)) == 0)
        return;
    alignas(RS_CACHE_LINE) char cast[CAST_ELEMENTS * sizeof(float)];
    for (uint64_t r = 0; r < a->rows; r++) {
        for (uint64_t done = 0; done < a->cols; done += CAST_ELEMENTS) {
            size_t count = rs_min(CAST_ELEMENTS, a->cols - done);
            const char *b_run = rs_matrix_at(b, r, done);
            if (needs_cast)
                copy_run(cast, a->dtype, b_run, b->dtype, count);
            compare_run(state, rs_matrix_at(a, r, done), needs_cast ? cast : b_run, a->dtype, count,
                        row + r, col + done);
        }
    }
}

static void compare_any_block(void *state, const rs_matrix *a, const rs_matrix *b, uint64_t row,
                              uint64_t col) {
    comparison *c = state;
    rs_difference found = rs_matrix_compare(a, b);
    if (found.count == 0)
        return;
    note_difference(c, found.largest, row + found.row, col + found.col);
    c->found.count += found.count - 1;
}

rs_difference rs_matrix_compare(const rs_matrix *a, const rs_matrix *b) {
    comparison c = {0};
    if (is_empty(a))
        return c.found;
    if (is_scattered(a) || is_scattered(b)) {
        visit_scattered(a, b, false, compare_any_block, &c);
        return c.found;
    }
    c.is_transposed = runs_down_columns(a);
    rs_matrix left = transposed_if(a, c.is_transposed);
    rs_matrix right = transposed_if(b, c.is_transposed);
    if (has_contiguous_rows(&right))
        compare_block(&c, &left, &right, 0, 0);
    else
        visit_transposed(&left, &right, compare_block, &c);
    return c.found;
}

/* ---- Functions of an element's index. ---- */

/* A matrix with contiguous rows, whose (r, c) has the index first + r * row_step + c * col_step. */
typedef struct indexed_matrix {
    rs_matrix m;
    uint64_t first;
    uint64_t row_step;
    uint64_t col_step;
} indexed_matrix;

static indexed_matrix in_memory_order(const rs_matrix *m, rs_position position) {
    if (runs_down_columns(m))
        return (indexed_matrix){.m = rs_matrix_transposed(*m),
                                .first = position.first,
                                .row_step = 1,
                                .col_step = position.width};
    if (is_dense(m) && position.width == m->cols)
        return (indexed_matrix){.m = rs_dense(m->data, m->dtype, 1, m->rows * m->cols),
                                .first = position.first,
                                .row_step = 0,
                                .col_step = 1};
    return (indexed_matrix){
        .m = *m, .first = position.first, .row_step = position.width, .col_step = 1};
}

static rs_sequence indices_from(const indexed_matrix *x, uint64_t row, uint64_t col) {
    return (rs_sequence){.first = x->first + row * x->row_step + col * x->col_step,
                         .step = x->col_step};
}

uint64_t rs_matrix_hash(const rs_matrix *m, rs_position position, rs_dtype as) {
    rs_hash_loop *hash = rs_best_loops()->hash;
    indexed_matrix x = in_memory_order(m, position);
    alignas(RS_CACHE_LINE) char cast[CAST_ELEMENTS * sizeof(float)];
    uint64_t sum = 0;
    for (uint64_t row = 0; row < x.m.rows; row++) {
        for (uint64_t col = 0; col < x.m.cols; col += CAST_ELEMENTS) {
            size_t count = rs_min(CAST_ELEMENTS, x.m.cols - col);
            const char *run = rs_matrix_at(&x.m, row, col);
            if (as != m->dtype) {
                copy_run(cast, as, run, m->dtype, count);
                run = cast;
            }
            sum += hash(run, rs_dtype_size(as), count, indices_from(&x, row, col));
        }
    }
    return sum;
}

void rs_matrix_randomize(const rs_matrix *m, rs_position position, uint64_t key, float low,
                         float high) {
    rs_randomize_loop *randomize = rs_best_loops()->randomize;
    indexed_matrix x =
        in_memory_order(m, (rs_position){.first = key + position.first, .width = position.width});
    alignas(RS_CACHE_LINE) char values[CAST_ELEMENTS * sizeof(float)];
    for (uint64_t row = 0; row < x.m.rows; row++) {
        for (uint64_t col = 0; col < x.m.cols; col += CAST_ELEMENTS) {
            size_t count = rs_min(CAST_ELEMENTS, x.m.cols - col);
            randomize(values, count, indices_from(&x, row, col), low, high - low);
            copy_run(rs_matrix_at(&x.m, row, col), m->dtype, values, RS_F32, count);
        }
    }
}
