/* Every kernel set of the CPU against the references. */
#include "support/kernel_cases.h"

static side open_side(const char *kernel_set, int threads, rs_dtype dtype) {
    side s = {.dtype = dtype, .guard_cols = ODD_GUARD};
    rs_error err;
    assert_int_equal(rs_cpu_open(&s.device, kernel_set, threads, &s.arena, &err), RS_OK);
    s.device->term_limit = 100;
    return s;
}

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
        if (!kernel->bits_may_vary)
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
        rs_mask mask = rs_dropout_mask((rs_dropout){.rate = 0.25F, .key = 9}, row, 0);
        rs_mask above = rs_dropout_mask((rs_dropout){.rate = 0.25F, .key = 9}, row - 1, 0);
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

/* As the gradient of the logits has: each small one is below half a unit of the large one. */
static void test_a_long_product_keeps_its_small_terms(void **state) {
    (void)state;
    enum {
        DEPTH = 50000
    };
    static float terms[DEPTH];
    static float ones[DEPTH];
    for (size_t i = 0; i < DEPTH; i++) {
        terms[i] = i == 0 ? 1 : 2e-8F;
        ones[i] = 1;
    }
    for (const char *const *set = rs_cpu_kernel_sets(); *set; set++) {
        side s = open_side(*set, 1, RS_F32);
        float sum;
        s.device->matmul(s.device, rs_dense(&sum, RS_F32, 1, 1), rs_dense(terms, RS_F32, 1, DEPTH),
                         rs_dense(ones, RS_F32, DEPTH, 1), false);
        if (!strstr(s.device->arithmetic, "oneDNN")) /* which chooses its own order */
            assert_true(fabs(sum - 1.001) < 5e-5);
        rs_arena_free(&s.arena);
    }
}

/* Several steps of the depth, and several tiles down and across. */
static void test_large_products(void **state) {
    (void)state;
    const sizes large[] = {{41, 97, 301}, {530, 50, 9}, {9, 1100, 17}};
    for (size_t i = 0; i < 2 * RS_COUNT(large); i++) {
        rs_dtype dtype = i % 2 ? RS_BF16 : RS_F32;
        check_sets(&(kernel_case){.run = case_matmul, .bits_may_vary = true}, dtype, large[i / 2]);
        check_sets(&(kernel_case){.run = case_products}, dtype, large[i / 2]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        KERNEL_TESTS(test_against_reference),
        cmocka_unit_test(test_terms_are_rounded_exactly_and_overflow_is_an_error),
        cmocka_unit_test(test_fixed_squares_are_exact_beyond_128_bits),
        cmocka_unit_test(test_dropout_drops_at_its_rate_and_independently),
        cmocka_unit_test(test_large_products),
        cmocka_unit_test(test_a_long_product_keeps_its_small_terms),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
