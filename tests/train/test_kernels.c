/* Every kernel set against the references, at awkward sizes and in both dtypes. A case runs once on
 * each side with the same seeded inputs; then all of its matrices are compared, with the inputs
 * and the guard columns between rows. */
#include "base/size.h"
#include "base/text.h"
#include "cpu/cpu.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define GUARD_COLS 3

typedef struct side {
    rs_arena arena;
    rs_device *device;
    rs_dtype dtype;
    uint64_t random;
    rs_matrix made[16]; /* with their guards */
    size_t count;
} side;

typedef struct sizes {
    uint64_t rows;
    uint64_t cols;
    uint64_t depth;
} sizes;

static const sizes awkward[] = {{0, 5, 3},   {1, 1, 1},    {3, 17, 1},    {1, 33, 7},   {7, 1, 9},
                                {5, 16, 31}, {33, 67, 40}, {70, 530, 65}, {2, 20011, 2}};

static void *memory(side *s, uint64_t bytes) {
    void *out;
    rs_error err;
    assert_int_equal(s->device->allocate(&out, s->device, bytes, &s->arena, &err), RS_OK);
    return out;
}

static rs_matrix filled(side *s, rs_dtype dtype, uint64_t rows, uint64_t cols, float low,
                        float high) {
    rs_matrix whole = rs_dense(NULL, dtype, rows, cols + GUARD_COLS);
    whole.data = memory(s, rows * whole.cols * rs_dtype_size(dtype));
    rs_matrix_randomize(&whole, (rs_position){0, whole.cols}, s->random++, low, high);
    assert_true(s->count < RS_COUNT(s->made));
    s->made[s->count++] = whole;
    return rs_matrix_cols(whole, 0, cols);
}

static rs_matrix typed(side *s, uint64_t rows, uint64_t cols) {
    return filled(s, s->dtype, rows, cols, -2, 2);
}

static rs_matrix wide(side *s, uint64_t rows, uint64_t cols) {
    return filled(s, RS_F32, rows, cols, -2, 2);
}

static float *floats(side *s, uint64_t count) {
    return (float *)wide(s, 1, count).data;
}

/* From -2 to 2. */
static rs_matrix fixed(side *s, uint64_t rows, uint64_t cols) {
    rs_matrix whole = rs_dense(NULL, RS_FIXED, rows, cols + GUARD_COLS);
    int64_t *sums = memory(s, rows * whole.cols * sizeof *sums);
    for (uint64_t i = 0; i < rows * whole.cols; i++)
        sums[i] = (int64_t)rs_mix(s->random++) / (INT64_C(1) << 18);
    whole.data = (char *)sums;
    assert_true(s->count < RS_COUNT(s->made));
    s->made[s->count++] = whole;
    return rs_matrix_cols(whole, 0, cols);
}

/* Some lie before the part of the vocabulary, and some after. */
static rs_tokens tokens(side *s, uint64_t count, uint64_t part) {
    uint32_t *ids = memory(s, count * sizeof *ids);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = (uint32_t)(rs_mix(s->random++) % (part + 4));
    return (rs_tokens){ids, 2};
}

static void case_matmul(side *s, sizes n) {
    for (int form = 0; form < 4; form++) {
        rs_matrix a =
            form & 1 ? rs_matrix_transposed(typed(s, n.depth, n.rows)) : typed(s, n.rows, n.depth);
        rs_matrix b =
            form & 2 ? rs_matrix_transposed(typed(s, n.cols, n.depth)) : typed(s, n.depth, n.cols);
        s->device->matmul(s->device, typed(s, n.rows, n.cols), a, b, form < 2);
        s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, form != 2);
    }
}

static void case_matmul_of_nothing(side *s, sizes n) {
    rs_matrix a = typed(s, n.rows, 0);
    rs_matrix b = typed(s, 0, n.cols);
    s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, false);
    s->device->matmul(s->device, wide(s, n.rows, n.cols), a, b, true);
}

static void case_add(side *s, sizes n) {
    rs_matrix src = wide(s, n.rows, n.cols);
    rs_matrix bias = typed(s, 1, n.cols);
    rs_matrix sum = typed(s, n.rows, n.cols);
    bias.row_stride = 0;
    s->device->add(s->device, sum, bias, sum, RS_NO_DROPOUT);
    s->device->add(s->device, typed(s, n.rows, n.cols), RS_NO_MATRIX, src, RS_NO_DROPOUT);
    rs_matrix base = wide(s, n.rows, n.cols);
    s->device->add(s->device, base, base, src, (rs_dropout){0.3F, 5, 1000});
}

static void case_sums(side *s, sizes n) {
    rs_matrix src = typed(s, n.rows, n.cols);
    s->device->sum_rows(s->device, wide(s, 1, n.cols), src);
    double total = 3;
    s->device->sum_squares(s->device, &total, typed(s, 1, n.rows * n.cols * 2));
    *floats(s, 1) = (float)total;
}

static void case_embed(side *s, sizes n) {
    rs_tokens ids = tokens(s, n.rows, n.depth);
    rs_matrix table = typed(s, n.depth, n.cols);
    rs_matrix out = wide(s, n.rows, n.cols);
    s->device->embed(s->device, out, table, ids);
    s->device->embed_backward(s->device, wide(s, n.depth, n.cols), out, ids, 3);
}

static void case_norm(side *s, sizes n) {
    rs_norm op = {.x = wide(s, n.rows, n.cols), .epsilon = 0.01F};
    op.weight = typed(s, 1, n.cols);
    op.scales = floats(s, n.rows);
    s->device->norm(s->device, typed(s, n.rows, n.cols), &op);
    rs_matrix d_x = wide(s, n.rows, n.cols);
    rs_matrix d_y = wide(s, n.rows, n.cols);
    s->device->norm_backward(s->device, d_x, typed(s, 1, n.cols), d_y, &op);
}

static void case_rope(side *s, sizes n) {
    rs_matrix angles = wide(s, 4, 2 * n.depth);
    s->device->rope(s->device, typed(s, n.rows, 6 * n.depth), angles, false);
    s->device->rope(s->device, typed(s, n.rows, 2 * n.depth), angles, true);
}

static void case_swiglu(side *s, sizes n) {
    float range = n.rows % 2 ? 200 : 6;
    rs_matrix gate = filled(s, s->dtype, n.rows, n.cols, -range, range);
    rs_matrix up = typed(s, n.rows, n.cols);
    s->device->swiglu(s->device, typed(s, n.rows, n.cols), gate, up);
    s->device->swiglu_backward(s->device, gate, up, typed(s, n.rows, n.cols));
}

/* Three query heads that start inside a group, against keys of which the last is read by none. */
static void case_attention(side *s, sizes n) {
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

static void case_cross_entropy(side *s, sizes n) {
    rs_softmax_part *parts = (rs_softmax_part *)floats(s, n.rows * 6);
    rs_cross_entropy op = {.parts = parts, .part_count = 2, .gradient_scale = 3};
    op.logits = filled(s, RS_F32, n.rows, n.cols, -110, n.rows % 2 ? -100 : 4);
    op.targets = tokens(s, n.rows, n.cols);
    s->device->softmax_parts(s->device, parts, op.logits, op.targets);
    s->device->softmax_parts(s->device, parts + n.rows, filled(s, RS_F32, n.rows, 2, -105, -95),
                             (rs_tokens){op.targets.ids, 0});
    double loss = 1;
    s->device->cross_entropy(s->device, &loss, typed(s, n.rows, n.cols), &op);
    *floats(s, 1) = (float)loss;
}

static void case_adamw(side *s, sizes n) {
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

/* Two sequences and two slabs: a column layer's forward pass, and its weight's gradient. */
static void case_products(side *s, sizes n) {
    uint64_t cols = rs_min(n.cols, 100);
    rs_matrix x = typed(s, 2 * n.rows, n.depth);
    rs_matrix weight = typed(s, 2 * cols, n.depth);
    rs_matrix y = typed(s, 2 * n.rows, 2 * cols);
    float *counts = memory(s, 2 * sizeof *counts);
    counts[0] = (float)n.rows;
    rs_products op = {.sequences = 2, .slabs = 2};
    op.c = rs_matrix_cols(rs_matrix_rows(y, 0, n.rows), 0, cols);
    op.a = rs_matrix_rows(x, 0, n.rows);
    op.b = rs_matrix_transposed(rs_matrix_rows(weight, 0, cols));
    op.per_sequence = (rs_steps){n.rows * y.row_stride, n.rows * x.row_stride, 0};
    op.per_slab = (rs_steps){cols, 0, cols * weight.row_stride};
    s->device->products(s->device, &op);

    y = typed(s, 2 * n.rows, 2 * cols);
    op.a = rs_matrix_transposed(rs_matrix_cols(rs_matrix_rows(y, 0, n.rows), 0, cols));
    op.b = rs_matrix_rows(x, 0, n.rows);
    op.per_sequence = (rs_steps){0, n.rows * y.row_stride, n.rows * x.row_stride};
    op.per_slab = (rs_steps){cols * weight.row_stride, cols, 0};
    op.accumulate = true;
    op.c = rs_matrix_rows(wide(s, 2 * cols, n.depth), 0, cols);
    s->device->products(s->device, &op);

    uint64_t used = n.rows / 3; /* of the second sequence */
    counts[1] = (float)used;
    op.counts = counts;
    s->device->zero(s->device, rs_matrix_at(&y, n.rows + used, 0),
                    (n.rows - used) * y.row_stride * rs_dtype_size(y.dtype));
    op.c = rs_matrix_rows(fixed(s, 2 * cols, n.depth), 0, cols);
    s->device->products(s->device, &op);
}

static void case_fixed_sums(side *s, sizes n) {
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

static void case_row_factors(side *s, sizes n) {
    rs_matrix a = typed(s, n.rows, n.cols);
    rs_matrix b = filled(s, RS_F32, n.rows, n.cols, -0.1F, 0.1F);
    s->device->dot_rows(s->device, floats(s, n.rows), a, b);
    s->device->scale_rows(s->device, a, a, floats(s, n.rows));
}

/* The CPU has only the reference, which transformers judges; this is for other devices. */
static void case_routing(side *s, sizes n) {
    uint64_t rows = 2 * n.rows;
    rs_routing op = {.chosen = rs_min(n.depth, 2), .sequence_length = rs_max(n.rows, 1)};
    op.capacity = 3 * op.sequence_length;
    op.scores = wide(s, rows, n.depth);
    op.slots = memory(s, rows * op.chosen * sizeof *op.slots);
    op.tokens = memory(s, n.depth * op.capacity * sizeof *op.tokens);
    op.weights = floats(s, n.depth * op.capacity);
    op.counts = floats(s, n.depth * 3);
    s->device->route(s->device, &op);
    rs_matrix slots = wide(s, n.depth * op.capacity, 1);
    s->device->embed(s->device, slots, wide(s, rows, 1), (rs_tokens){op.tokens, 0});
    s->device->embed(s->device, wide(s, rows * op.chosen, 1), slots, (rs_tokens){op.slots, 0});
    double loss = 1;
    rs_balance balance = {floats(s, n.depth * 3), 0.5F, 3};
    const float *d_weights = floats(s, n.depth * op.capacity);
    s->device->route_backward(s->device, &loss, typed(s, rows, n.depth), d_weights, &balance, &op);
    *floats(s, 1) = (float)loss;
}

static side open_side(const char *kernel_set, int threads, rs_dtype dtype) {
    side s = {.dtype = dtype};
    rs_error err;
    assert_int_equal(rs_cpu_open(&s.device, kernel_set, threads, &s.arena, &err), RS_OK);
    s.device->term_limit = 100;
    return s;
}

static double value_at(rs_matrix m, uint64_t at) {
    if (m.dtype == RS_FIXED)
        return (double)((const int64_t *)m.data)[at] / RS_FIXED_ONE;
    return rs_element_value(m.data + at * rs_dtype_size(m.dtype), m.dtype);
}

/* A tolerance of 1 allows one rounding in bf16, and the errors of a sum in fp32. */
static void assert_close(const side *got, const side *expected, double tolerance, sizes n) {
    for (size_t i = 0; i < got->count; i++) {
        rs_matrix m = got->made[i];
        for (uint64_t at = 0; at < m.rows * m.cols; at++) {
            double value = value_at(m, at);
            double wanted = value_at(expected->made[i], at);
            double allowed = fabs(wanted) * (m.dtype == RS_BF16 ? 0x1p-7 : 1e-5) + 3e-5;
            if (!(fabs(value - wanted) <= allowed * tolerance))
                fail_msg("%s, %s, sizes %d %d %d: element %d of matrix %zu is %.9g, not %.9g",
                         got->device->name, rs_dtype_name(got->dtype), (int)n.rows, (int)n.cols,
                         (int)n.depth, (int)at, i, value, wanted);
        }
    }
}

typedef struct kernel_case {
    void (*run)(side *, sizes);
    bool depends_on_threads;
} kernel_case;

static void check_sets(const kernel_case *kernel, rs_dtype dtype, sizes n) {
    side reference = open_side("reference", 1, dtype);
    kernel->run(&reference, n);
    for (const char *const *set = rs_cpu_kernel_sets(); !rs_same(*set, "reference"); set++) {
        side sides[2];
        for (int i = 0; i < 2; i++) {
            rs_error err;
            sides[i] = open_side(*set, i + 1, dtype);
            kernel->run(&sides[i], n);
            if (sides[i].device->finish(sides[i].device, &err) != RS_OK)
                fail_msg("%s", err.message);
            assert_close(&sides[i], &reference, 1, n);
        }
        if (!kernel->depends_on_threads)
            assert_close(&sides[0], &sides[1], 0, n);
        rs_arena_free(&sides[0].arena);
        rs_arena_free(&sides[1].arena);
    }
    rs_arena_free(&reference.arena);
}

static void test_against_reference(void **state) {
    for (size_t i = 0; i < RS_COUNT(awkward); i++) {
        check_sets(*state, RS_F32, awkward[i]);
        check_sets(*state, RS_BF16, awkward[i]);
    }
}

static void test_dropout_drops_at_its_rate_and_independently(void **state) {
    (void)state;
    enum {
        ROWS = 400,
        COLS = 500
    };
    double dropped = 0;
    double with_left = 0;
    double with_above = 0;
    for (uint64_t row = 1; row <= ROWS; row++) {
        rs_mask mask = rs_dropout_mask((rs_dropout){0.25F, 9, 0}, row, 0);
        rs_mask above = rs_dropout_mask((rs_dropout){0.25F, 9, 0}, row - 1, 0);
        for (uint32_t col = 1; col <= COLS; col++) {
            bool is_dropped = rs_mask_factor(mask, col) == 0;
            assert_true(is_dropped || rs_mask_factor(mask, col) == 1 / 0.75F);
            dropped += is_dropped;
            with_left += is_dropped && rs_mask_factor(mask, col - 1) == 0;
            with_above += is_dropped && rs_mask_factor(above, col) == 0;
        }
    }
    assert_true(fabs(dropped / ROWS / COLS - 0.25) < 0.005);
    assert_true(fabs(with_left / dropped - 0.25) < 0.01);
    assert_true(fabs(with_above / dropped - 0.25) < 0.01);
}

/* Terms around the bound between the vector kernels' two ways to round, and ties. */
static void test_terms_are_rounded_exactly_and_overflow_is_an_error(void **state) {
    (void)state;
    const float terms[] = {0x1p-45F, 0x3p-45F, -0x5p-45F, 1e-9F, -127.9F, 128, 300.5F, -1e4F};
    const int64_t units[] = {0,
                             2,
                             -2,
                             17592,
                             -2250040621924352,
                             INT64_C(128) << 44,
                             INT64_C(601) << 43,
                             -(INT64_C(10000) << 44)};
    const float wrong[] = {10001, -INFINITY, NAN};
    for (const char *const *set = rs_cpu_kernel_sets(); *set; set++) {
        for (size_t w = 0; w < RS_COUNT(wrong); w++) {
            side s = open_side(*set, 1, RS_F32);
            float row[35];
            rs_matrix src = rs_dense(row, RS_F32, 1, RS_COUNT(row));
            rs_error err;
            s.device->term_limit = 1e4F;
            for (size_t t = 0; t < RS_COUNT(terms); t++) {
                int64_t sums[RS_COUNT(row)] = {0};
                for (size_t i = 0; i < RS_COUNT(row); i++)
                    row[i] = terms[t];
                s.device->sum_rows(s.device, rs_dense(sums, RS_FIXED, 1, src.cols), src);
                for (size_t i = 0; i < RS_COUNT(row); i++)
                    assert_int_equal(sums[i], units[t]);
            }
            assert_int_equal(s.device->finish(s.device, &err), RS_OK);
            row[5] = wrong[w];
            s.device->sum_rows(s.device, fixed(&s, 1, src.cols), src);
            assert_int_equal(s.device->finish(s.device, &err), RS_EUSAGE);
            rs_arena_free(&s.arena);
        }
    }
}

static void test_fixed_squares_are_exact_beyond_128_bits(void **state) {
    (void)state;
    /* 9 (2^63)^2 + 3^2 = 2^96 (9 * 2^30) + 9 */
    int64_t values[10] = {3};
    for (size_t i = 1; i < RS_COUNT(values); i++)
        values[i] = INT64_MIN;
    for (const char *const *set = rs_cpu_kernel_sets(); *set; set++) {
        side s = open_side(*set, 2, RS_F32);
        uint64_t digits[RS_SQUARE_DIGITS] = {1};
        const uint64_t expected[RS_SQUARE_DIGITS] = {10, 0, 0, UINT64_C(9) << 30};
        s.device->sum_fixed_squares(s.device, digits, rs_dense(values, RS_FIXED, 1, 10));
        assert_memory_equal(digits, expected, sizeof digits);
        rs_arena_free(&s.arena);
    }
}

static void test_an_unknown_kernel_set_is_refused(void **state) {
    (void)state;
    rs_arena arena = {0};
    rs_device *device;
    rs_error err;
    assert_int_equal(rs_cpu_open(&device, "sve", 1, &arena, &err), RS_EUSAGE);
    assert_non_null(strstr(err.message, "'sve'"));
    rs_arena_free(&arena);
}

#define KERNEL_TEST(run, depends_on_threads)                                                       \
    ((struct CMUnitTest){#run, test_against_reference, NULL, NULL,                                 \
                         &(kernel_case){run, depends_on_threads}})

int main(void) {
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(case_matmul, true),
        KERNEL_TEST(case_matmul_of_nothing, false),
        KERNEL_TEST(case_add, false),
        KERNEL_TEST(case_sums, false),
        KERNEL_TEST(case_embed, false),
        KERNEL_TEST(case_norm, false),
        KERNEL_TEST(case_rope, false),
        KERNEL_TEST(case_swiglu, false),
        KERNEL_TEST(case_attention, false),
        KERNEL_TEST(case_cross_entropy, false),
        KERNEL_TEST(case_adamw, false),
        KERNEL_TEST(case_products, false),
        KERNEL_TEST(case_fixed_sums, false),
        KERNEL_TEST(case_row_factors, false),
        KERNEL_TEST(case_routing, false),
        cmocka_unit_test(test_terms_are_rounded_exactly_and_overflow_is_an_error),
        cmocka_unit_test(test_fixed_squares_are_exact_beyond_128_bits),
        cmocka_unit_test(test_dropout_drops_at_its_rate_and_independently),
        cmocka_unit_test(test_an_unknown_kernel_set_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
