/* Calls of every operation of a device, at awkward sizes and in both dtypes. A case runs once on
 * each side with the same seeded inputs; then all of its matrices are compared, with the inputs
 * and the guard columns between rows. */
#ifndef RS_TESTS_KERNEL_CASES_H
#define RS_TESTS_KERNEL_CASES_H

#include "base/size.h"
#include "base/text.h"
#include "cpu/cpu.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define ODD_GUARD 3
#define ALIGNED_GUARD 8 /* keeps rows of 8 n elements at multiples of 16 bytes */

typedef struct side {
    rs_arena arena;
    rs_device *device;
    rs_dtype dtype;
    uint64_t guard_cols;
    double slack; /* an absolute error that its bf16 results may have on top */
    uint64_t random;
    rs_matrix made[16]; /* with their guards */
    size_t count;
} side;

typedef struct sizes {
    uint64_t rows;
    uint64_t cols;
    uint64_t depth;
} sizes;

static const sizes awkward[] = {
    {0, 5, 3},   {1, 1, 1},    {3, 17, 1},    {1, 33, 7},    {7, 1, 9},
    {5, 16, 31}, {33, 67, 40}, {70, 530, 65}, {2, 20011, 2},
};

static inline void *memory(side *s, uint64_t bytes) {
    void *out;
    rs_error err;
    assert_int_equal(s->device->allocate(&out, s->device, bytes, &s->arena, &err), RS_OK);
    return out;
}

static inline void *uploaded(side *s, const void *host, uint64_t bytes) {
    void *copy = memory(s, bytes);
    s->device->upload(s->device, copy, host, bytes);
    return copy;
}

static inline uint64_t bytes_in(rs_matrix dense) {
    return dense.rows * dense.cols * rs_dtype_size(dense.dtype);
}

static inline rs_matrix on_host(side *s, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    rs_matrix m = rs_dense(NULL, dtype, rows, cols);
    m.data = rs_arena_alloc(&s->arena, bytes_in(m) + 1, 1);
    assert_non_null(m.data);
    return m;
}

/* Takes a matrix of the host with its guards, and gives one of the device without. */
static inline rs_matrix compared(side *s, rs_matrix whole) {
    whole.data = uploaded(s, whole.data, bytes_in(whole));
    assert_true(s->count < RS_COUNT(s->made));
    s->made[s->count++] = whole;
    return rs_matrix_cols(whole, 0, whole.cols - s->guard_cols);
}

static inline rs_matrix filled(side *s, rs_dtype dtype, uint64_t rows, uint64_t cols, float low,
                               float high) {
    rs_matrix whole = on_host(s, dtype, rows, cols + s->guard_cols);
    rs_matrix_randomize(&whole, (rs_position){0, cols + ALIGNED_GUARD}, s->random++, low, high);
    return compared(s, whole);
}

static inline double *total_of(side *s, double start) {
    rs_matrix whole = on_host(s, RS_F64, 1, 1 + s->guard_cols);
    memcpy(whole.data, &start, sizeof start);
    return (double *)compared(s, whole).data;
}

static inline rs_matrix typed(side *s, uint64_t rows, uint64_t cols) {
    return filled(s, s->dtype, rows, cols, -2, 2);
}

static inline rs_matrix wide(side *s, uint64_t rows, uint64_t cols) {
    return filled(s, RS_F32, rows, cols, -2, 2);
}

static inline float *floats(side *s, uint64_t count) {
    return (float *)wide(s, 1, count).data;
}

/* From -2 to 2. */
static inline rs_matrix fixed(side *s, uint64_t rows, uint64_t cols) {
    rs_matrix whole = on_host(s, RS_FIXED, rows, cols + s->guard_cols);
    uint64_t key = rs_mix(s->random++);
    for (uint64_t i = 0; i < rows * whole.cols; i++) {
        uint64_t noise = rs_mix(key + (i / whole.cols << 32) + i % whole.cols);
        ((int64_t *)whole.data)[i] = (int64_t)noise / (INT64_C(1) << 18);
    }
    return compared(s, whole);
}

/* Some lie before the part of the vocabulary, and some after. */
static inline rs_tokens tokens(side *s, uint64_t count, uint64_t part) {
    uint32_t *ids = (uint32_t *)on_host(s, RS_U32, 1, count).data;
    for (uint64_t i = 0; i < count; i++)
        ids[i] = (uint32_t)(rs_mix(s->random++) % (part + 4));
    return (rs_tokens){uploaded(s, ids, count * sizeof *ids), 2};
}

static inline void case_matmul(side *s, sizes n) {
    for (int form = 0; form < 4; form++) {
        rs_matrix a =
            form & 1 ? rs_matrix_transposed(typed(s, n.depth, n.rows)) : typed(s, n.rows, n.depth);
        rs_matrix b =
            form & 2 ? rs_matrix_transposed(typed(s, n.cols, n.depth)) : typed(s, n.depth, n.cols);
        s->device->matmul(s->device, typed(s, n.rows, n.cols), a, b, form < 2);
        s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, form != 2);
    }
}

static inline void case_matmul_of_nothing(side *s, sizes n) {
    rs_matrix a = typed(s, n.rows, 0);
    rs_matrix b = typed(s, 0, n.cols);
    s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, false);
    s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, true);
}

static inline void case_add(side *s, sizes n) {
    rs_matrix src = wide(s, n.rows, n.cols);
    rs_matrix bias = typed(s, 1, n.cols);
    rs_matrix sum = typed(s, n.rows, n.cols);
    bias.row_stride = 0;
    s->device->add(s->device, sum, bias, sum, RS_NO_DROPOUT);
    s->device->add(s->device, typed(s, n.rows, n.cols), RS_NO_MATRIX, src, RS_NO_DROPOUT);
    rs_matrix base = wide(s, n.rows, n.cols);
    s->device->add(s->device, base, base, src, (rs_dropout){0.3F, 5, 1000});
}

static inline void case_sums(side *s, sizes n) {
    rs_matrix src = typed(s, n.rows, n.cols);
    s->device->sum_rows(s->device, wide(s, 1, n.cols), src);
    double *total = total_of(s, 3);
    s->device->sum_squares(s->device, total, typed(s, 1, n.rows * n.cols * 2));
}

static inline void case_embed(side *s, sizes n) {
    rs_tokens ids = tokens(s, n.rows, n.depth);
    rs_matrix table = typed(s, n.depth, n.cols);
    rs_matrix out = wide(s, n.rows, n.cols);
    s->device->embed(s->device, out, table, ids);
    s->device->embed_backward(s->device, wide(s, n.depth, n.cols), out, ids, 3);
}

static inline void case_norm(side *s, sizes n) {
    rs_norm op = {.x = wide(s, n.rows, n.cols), .epsilon = 0.01F};
    op.weight = typed(s, 1, n.cols);
    op.scales = floats(s, n.rows);
    s->device->norm(s->device, typed(s, n.rows, n.cols), &op);
    rs_matrix d_x = wide(s, n.rows, n.cols);
    rs_matrix d_y = wide(s, n.rows, n.cols);
    s->device->norm_backward(s->device, d_x, typed(s, 1, n.cols), d_y, &op);
}

static inline void case_rope(side *s, sizes n) {
    rs_matrix angles = wide(s, 4, 2 * n.depth);
    s->device->rope(s->device, typed(s, n.rows, 6 * n.depth), angles, false);
    s->device->rope(s->device, typed(s, n.rows, 2 * n.depth), angles, true);
    s->device->rope_interleaved(s->device, typed(s, n.rows, 6 * n.depth), angles, false);
    s->device->rope_interleaved(s->device, typed(s, n.rows, 2 * n.depth), angles, true);
}

static inline void case_swiglu(side *s, sizes n) {
    float range = n.rows % 2 ? 200 : 6;
    rs_matrix gate = filled(s, s->dtype, n.rows, n.cols, -range, range);
    rs_matrix up = typed(s, n.rows, n.cols);
    s->device->swiglu(s->device, typed(s, n.rows, n.cols), gate, up);
    s->device->swiglu_backward(s->device, gate, up, typed(s, n.rows, n.cols));
}

/* Three query heads that start inside a group, against keys of which the last is read by none. */
static inline void case_attention(side *s, sizes n) {
    uint64_t rows = 2 * n.rows;
    rs_attention op = {.sequence_length = rs_max(n.rows, 1), .head_size = n.depth, .group = 2};
    op.first_head = 3;
    op.first_kv_head = 1;
    op.dropout = (rs_dropout){n.cols % 2 ? 0.25F : 0, 7, 64};
    op.q = typed(s, rows, 3 * n.depth);
    op.k = typed(s, rows, 3 * n.depth);
    op.v = typed(s, rows, 3 * n.depth);
    op.out = typed(s, rows, 3 * n.depth);
    op.log_sums = floats(s, rows * 3);
    s->device->attention(s->device, &op);
    op.out = typed(s, rows, 3 * n.depth); /* the same on both sides, however they rounded */
    rs_matrix d[4];
    for (int i = 0; i < 4; i++)
        d[i] = typed(s, rows, 3 * n.depth);
    s->device->attention_backward(s->device, d[0], d[1], d[2], d[3], &op);
}

static inline void case_cross_entropy(side *s, sizes n) {
    rs_softmax_part *parts = (rs_softmax_part *)floats(s, n.rows * 6);
    rs_cross_entropy op = {.parts = parts, .part_count = 2, .gradient_scale = 3};
    op.logits = filled(s, RS_F32, n.rows, n.cols, -110, n.rows % 2 ? -100 : 4);
    op.targets = tokens(s, n.rows, n.cols);
    s->device->softmax_parts(s->device, parts, op.logits, op.targets);
    s->device->softmax_parts(s->device, parts + n.rows, filled(s, RS_F32, n.rows, 2, -105, -95),
                             (rs_tokens){op.targets.ids, 0});
    double *loss = total_of(s, 1);
    s->device->cross_entropy(s->device, loss, typed(s, n.rows, n.cols), &op);
}

static inline void case_adamw(side *s, sizes n) {
    uint64_t count = n.rows * n.cols;
    rs_adamw op = {.gradient_scale = 0.5F, .decay = 0.9F, .rate1 = 0.1F, .rate2 = 0.05F};
    op.step_size = 0.3F;
    op.root_correction = 2;
    op.epsilon = 0.01F;
    op.master = floats(s, count);
    op.moment1 = floats(s, count);
    op.moment2 = (float *)filled(s, RS_F32, 1, count, 0, 1).data;
    op.gradient = typed(s, 1, count);
    op.weight = s->dtype == RS_F32 ? rs_dense(op.master, RS_F32, 1, count) : typed(s, 1, count);
    s->device->adamw(s->device, &op);
    op.gradient = fixed(s, 1, count);
    s->device->adamw(s->device, &op);
}

/* Two sequences and two partitions: a column layer's forward pass, and its weight's gradient. */
static inline void case_products(side *s, sizes n) {
    uint64_t cols = rs_min(n.cols, 100);
    rs_matrix x = typed(s, 2 * n.rows, n.depth);
    rs_matrix weight = typed(s, 2 * cols, n.depth);
    rs_matrix y = typed(s, 2 * n.rows, 2 * cols);
    rs_products op = {.sequences = 2, .partitions = 2};
    op.c = rs_matrix_cols(rs_matrix_rows(y, 0, n.rows), 0, cols);
    op.a = rs_matrix_rows(x, 0, n.rows);
    op.b = rs_matrix_transposed(rs_matrix_rows(weight, 0, cols));
    op.per_sequence = (rs_product_strides){n.rows * y.row_stride, n.rows * x.row_stride, 0};
    op.per_partition = (rs_product_strides){cols, 0, cols * weight.row_stride};
    s->device->products(s->device, &op);

    y = typed(s, 2 * n.rows, 2 * cols);
    op.a = rs_matrix_transposed(rs_matrix_cols(rs_matrix_rows(y, 0, n.rows), 0, cols));
    op.b = rs_matrix_rows(x, 0, n.rows);
    op.per_sequence = (rs_product_strides){0, n.rows * y.row_stride, n.rows * x.row_stride};
    op.per_partition = (rs_product_strides){cols * weight.row_stride, cols, 0};
    op.accumulate = true;
    op.c = rs_matrix_rows(wide(s, 2 * cols, n.depth), 0, cols);
    s->device->products(s->device, &op);

    uint64_t used = n.rows / 3; /* of the second sequence */
    const float counts[] = {(float)n.rows, (float)used};
    op.counts = uploaded(s, counts, sizeof counts);
    s->device->zero(s->device, rs_matrix_at(&y, n.rows + used, 0),
                    (n.rows - used) * y.row_stride * rs_dtype_size(y.dtype));
    op.c = rs_matrix_rows(fixed(s, 2 * cols, n.depth), 0, cols);
    s->device->products(s->device, &op);
}

static inline void case_fixed_sums(side *s, sizes n) {
    rs_matrix terms = wide(s, n.rows, n.cols);
    rs_matrix table = fixed(s, n.depth, n.cols);
    s->device->sum_rows(s->device, fixed(s, 1, n.cols), typed(s, n.rows, n.cols));
    s->device->embed_backward(s->device, table, terms, tokens(s, n.rows, n.depth), 3);
    s->device->add(s->device, table, table, fixed(s, n.depth, n.cols), RS_NO_DROPOUT);
    rs_norm op = {.x = terms, .weight = typed(s, 1, n.cols)};
    op.scales = floats(s, n.rows);
    rs_matrix d_x = wide(s, n.rows, n.cols);
    rs_matrix d_y = filled(s, RS_F32, n.rows, n.cols, -0.5F, 0.5F);
    s->device->norm_backward(s->device, d_x, fixed(s, 1, n.cols), d_y, &op);
}

static inline void case_row_factors(side *s, sizes n) {
    rs_matrix a = typed(s, n.rows, n.cols);
    rs_matrix b = filled(s, RS_F32, n.rows, n.cols, -0.1F, 0.1F);
    s->device->dot_rows(s->device, floats(s, n.rows), a, b);
    s->device->scale_rows(s->device, a, a, floats(s, n.rows));
}

/* The CPU has only the reference, which transformers judges; this is for other devices. */
static inline void case_routing(side *s, sizes n) {
    uint64_t rows = 2 * n.rows;
    rs_routing op = {.chosen = rs_min(n.depth, 2), .sequence_length = rs_max(n.rows, 1)};
    op.capacity = 3 * op.sequence_length;
    op.keeps_probabilities = s->dtype == RS_F32 ? n.cols % 2 : !(n.cols % 2);
    op.scores = wide(s, rows, n.depth);
    op.slots = memory(s, rows * op.chosen * sizeof *op.slots);
    op.tokens = memory(s, n.depth * op.capacity * sizeof *op.tokens);
    op.weights = floats(s, n.depth * op.capacity);
    op.counts = floats(s, n.depth * 3);
    s->device->route(s->device, &op);
    rs_matrix slots = wide(s, n.depth * op.capacity, 1);
    s->device->embed(s->device, slots, wide(s, rows, 1), (rs_tokens){op.tokens, 0});
    s->device->embed(s->device, wide(s, rows * op.chosen, 1), slots, (rs_tokens){op.slots, 0});
    double *loss = total_of(s, 1);
    rs_balance balance = {floats(s, n.depth * 3), 0.5F, 3};
    const float *d_weights = floats(s, n.depth * op.capacity);
    s->device->route_backward(s->device, loss, typed(s, rows, n.depth), d_weights, &balance, &op);
}

static inline rs_matrix downloaded(side *s, rs_matrix dense) {
    rs_matrix copy = on_host(s, dense.dtype, dense.rows, dense.cols);
    s->device->download(s->device, copy.data, dense.data, bytes_in(dense));
    return copy;
}

static inline double value_at(rs_matrix m, uint64_t row, uint64_t col) {
    if (m.dtype == RS_FIXED)
        return (double)*(const int64_t *)rs_matrix_at(&m, row, col) / RS_FIXED_ONE;
    return rs_element_value(rs_matrix_at(&m, row, col), m.dtype);
}

/* A tolerance of 1 allows one rounding in bf16, and the errors of a sum in fp32. */
static inline void assert_close(side *got, side *expected, double tolerance, sizes n) {
    for (size_t i = 0; i < got->count; i++) {
        rs_matrix m = downloaded(got, got->made[i]);
        rs_matrix other = downloaded(expected, expected->made[i]);
        uint64_t cols = rs_min(m.cols, other.cols);
        for (uint64_t at = 0; at < m.rows * cols; at++) {
            double value = value_at(m, at / cols, at % cols);
            double wanted = value_at(other, at / cols, at % cols);
            double allowed = m.dtype == RS_BF16 ? fabs(wanted) * 0x1p-7 + 3e-5 + got->slack
                                                : fabs(wanted) * 1e-5 + 3e-5;
            if (!(fabs(value - wanted) <= allowed * tolerance))
                fail_msg("%s, %s, sizes %d %d %d: element %d of matrix %zu is %.9g, not %.9g",
                         got->device->name, rs_dtype_name(got->dtype), (int)n.rows, (int)n.cols,
                         (int)n.depth, (int)at, i, value, wanted);
        }
    }
}

typedef struct kernel_case {
    void (*run)(side *, sizes);
    bool bits_may_vary; /* with threads and strides */
} kernel_case;

#define KERNEL_TEST(test, run, bits_may_vary)                                                      \
    ((struct CMUnitTest){#run, test, NULL, NULL, &(kernel_case){run, bits_may_vary}})

/* Entries of a list of tests. The state of each is its kernel_case. */
#define KERNEL_TESTS(test)                                                                         \
    KERNEL_TEST(test, case_matmul, true), KERNEL_TEST(test, case_matmul_of_nothing, false),        \
        KERNEL_TEST(test, case_add, false), KERNEL_TEST(test, case_sums, false),                   \
        KERNEL_TEST(test, case_embed, false), KERNEL_TEST(test, case_norm, false),                 \
        KERNEL_TEST(test, case_rope, false), KERNEL_TEST(test, case_swiglu, false),                \
        KERNEL_TEST(test, case_attention, false), KERNEL_TEST(test, case_cross_entropy, false),    \
        KERNEL_TEST(test, case_adamw, false), KERNEL_TEST(test, case_products, false),             \
        KERNEL_TEST(test, case_fixed_sums, false), KERNEL_TEST(test, case_row_factors, false),     \
        KERNEL_TEST(test, case_routing, false)

#endif
