/* The GPU's table against the CPU's references, on a real GPU or an emulated one. */
#include "cuda/gpu.h"
#include "support/kernel_cases.h"

static rs_arena arena;
static rs_device *gpu;
static rs_error err;

/* Whole packs, several tiles, and both widths of attention. */
static const sizes aligned[] = {{150, 136, 64}, {81, 8, 128}};

static side side_of(rs_device *device, rs_dtype dtype, uint64_t guard_cols) {
    side s = {.device = device, .dtype = dtype, .guard_cols = guard_cols};
    if (!device)
        assert_int_equal(rs_cpu_open(&s.device, "reference", 1, &s.arena, &err), RS_OK);
    s.device->term_limit = 100;
    return s;
}

static void finish(rs_device *device) {
    if (device->finish(device, &err) != RS_OK)
        fail_msg("%s", err.message);
}

/* An expert's forward pass: its second sequence has few tokens, and its third none. */
static void case_counted_rows(side *s, sizes n) {
    const float counts[] = {(float)n.rows, 3, 0};
    rs_matrix x = typed(s, 3 * n.rows, n.depth);
    rs_matrix y = wide(s, 3 * n.rows, n.cols);
    rs_products op = {rs_matrix_rows(y, 0, n.rows), rs_matrix_rows(x, 0, n.rows), .sequences = 3};
    op.b = typed(s, n.depth, n.cols);
    op.partitions = 1;
    op.per_sequence = (rs_product_strides){n.rows * y.row_stride, n.rows * x.row_stride, 0};
    op.counts = uploaded(s, counts, sizeof counts);
    s->device->zero(s->device, rs_matrix_at(&x, n.rows + 3, 0),
                    (2 * n.rows - 3) * x.row_stride * rs_dtype_size(x.dtype));
    s->device->products(s->device, &op);
}

/* The second run has other strides, which exact mode needs to change no bit. */
static void check(const kernel_case *kernel, sizes n) {
    static const rs_dtype dtypes[] = {RS_F32, RS_BF16};
    for (size_t d = 0; d < RS_COUNT(dtypes); d++) {
        side sides[] = {side_of(NULL, dtypes[d], ODD_GUARD), side_of(gpu, dtypes[d], ODD_GUARD),
                        side_of(gpu, dtypes[d], ALIGNED_GUARD)};
        for (size_t i = 0; i < RS_COUNT(sides); i++) {
            /* Tensor cores take the probabilities and their gradients in bf16. */
            sides[i].slack = kernel->run == case_attention ? 0.06 : 0;
            kernel->run(&sides[i], n);
            finish(sides[i].device);
        }
        /* Real tensor cores do not round their sums to nearest. */
        bool is_product = kernel->run == case_matmul || kernel->run == case_products ||
                          kernel->run == case_counted_rows;
        double tolerance = is_product ? 3 : 1;
        assert_close(&sides[1], &sides[0], tolerance, n);
        if (kernel->bits_may_vary)
            assert_close(&sides[2], &sides[0], tolerance, n);
        else
            assert_close(&sides[2], &sides[1], 0, n);
        for (size_t i = 0; i < RS_COUNT(sides); i++)
            rs_arena_free(&sides[i].arena);
    }
}

static void test_against_reference(void **state) {
    for (size_t i = 0; i < RS_COUNT(awkward); i++)
        check(*state, awkward[i]);
    for (size_t i = 0; i < RS_COUNT(aligned); i++)
        check(*state, aligned[i]);
}

/* Sizes at which a kernel takes another turn of an outer loop, or another launch. */
static void test_long_inputs(void **state) {
    (void)state;
    check(&(kernel_case){case_embed, false}, (sizes){4200, 2, 1500});
    check(&(kernel_case){case_routing, false}, (sizes){300, 1, 5});
    check(&(kernel_case){case_counted_rows, false}, (sizes){140, 136, 72});
}

static void test_squares_of_many_elements(void **state) {
    (void)state;
    const uint64_t count = 2100001;
    side sides[] = {side_of(NULL, RS_BF16, ODD_GUARD), side_of(gpu, RS_BF16, ODD_GUARD)};
    uint64_t digits[2][RS_SQUARE_DIGITS] = {{1}, {1}};
    for (int i = 0; i < 2; i++) {
        side *s = &sides[i];
        double *total = total_of(s, 3);
        s->device->sum_squares(s->device, total, typed(s, 1, count));
        uint64_t *on_device = uploaded(s, digits[i], sizeof digits[i]);
        s->device->sum_fixed_squares(s->device, on_device, fixed(s, 1, 5003));
        s->device->download(s->device, digits[i], on_device, sizeof digits[i]);
    }
    assert_close(&sides[1], &sides[0], 0.01, (sizes){1, count, 1});
    assert_memory_equal(digits[0], digits[1], sizeof digits[0]);
    rs_arena_free(&sides[0].arena);
    rs_arena_free(&sides[1].arena);
}

/* More than the ring of pinned memory holds, from a buffer that changes at once. */
static void test_uploads_are_done_with_the_hosts_memory(void **state) {
    (void)state;
    const uint64_t part_bytes = 3 * RS_MIB;
    side s = side_of(gpu, RS_F32, 0);
    rs_matrix all = rs_dense(memory(&s, 4 * part_bytes), RS_U8, 4, part_bytes);
    char *host = on_host(&s, RS_U8, 1, part_bytes).data;
    for (int i = 0; i < 4; i++)
        gpu->upload(gpu, rs_matrix_at(&all, i, 0), memset(host, i + 1, part_bytes), part_bytes);
    rs_matrix got = downloaded(&s, all);
    for (int i = 0; i < 4; i++)
        assert_memory_equal(rs_matrix_at(&got, i, 0), memset(host, i + 1, part_bytes), part_bytes);
    rs_arena_free(&s.arena);
}

/* A failure stays, so each of these gets a device of its own. */
static side fresh_side(bool uses_tf32) {
    side s = {.dtype = RS_F32};
    assert_int_equal(rs_gpu_open(&s.device, 0, uses_tf32, &s.arena, &err), RS_OK);
    return s;
}

static void test_terms_round_to_even_and_overflow_is_an_error(void **state) {
    (void)state;
    const float terms[] = {0x1p-45F, 0x3p-45F, -0x5p-45F, 300.5F, 301, NAN};
    const int64_t units[] = {0, 2, -2, INT64_C(601) << 43};
    for (size_t wrong = RS_COUNT(units); wrong < RS_COUNT(terms); wrong++) {
        side s = fresh_side(false);
        rs_matrix src = rs_dense(uploaded(&s, terms, sizeof terms), RS_F32, 1, RS_COUNT(terms));
        rs_matrix sums = rs_dense(memory(&s, sizeof units), RS_FIXED, 1, RS_COUNT(units));
        s.device->term_limit = 300.5F;
        s.device->sum_rows(s.device, sums, rs_matrix_cols(src, 0, sums.cols));
        assert_memory_equal(downloaded(&s, sums).data, units, sizeof units);
        finish(s.device);
        s.device->sum_rows(s.device, rs_matrix_cols(sums, 0, 1), rs_matrix_cols(src, wrong, 1));
        assert_int_equal(s.device->finish(s.device, &err), RS_EUSAGE);
        rs_arena_free(&s.arena);
    }
}

/* cuBLAS may ignore the permission, so only its absence promises anything. */
static void test_fp32_products_keep_their_bits_without_tf32(void **state) {
    (void)state;
    for (int uses_tf32 = 0; uses_tf32 < 2; uses_tf32++) {
        side s = fresh_side(uses_tf32);
        rs_matrix a = filled(&s, RS_F32, 256, 256, 1 + 0x1p-12F, 1 + 0x1p-12F);
        rs_matrix b = filled(&s, RS_F32, 256, 256, 1, 1);
        rs_matrix c = wide(&s, 256, 256);
        s.device->matmul(s.device, c, a, b, false);
        double got = value_at(downloaded(&s, c), 5, 7);
        assert_true(got == 256 + 0x1p-4 || (uses_tf32 && got == 256));
        rs_arena_free(&s.arena);
    }
}

static void test_a_wide_head_is_refused(void **state) {
    (void)state;
    side s = fresh_side(false);
    case_attention(&s, (sizes){2, 2, 130});
    assert_int_equal(s.device->finish(s.device, &err), RS_EUNSUPPORTED);
    assert_non_null(strstr(err.message, "wider than 128"));
    rs_arena_free(&s.arena);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        KERNEL_TESTS(test_against_reference),
        cmocka_unit_test(test_long_inputs),
        cmocka_unit_test(test_squares_of_many_elements),
        cmocka_unit_test(test_uploads_are_done_with_the_hosts_memory),
        cmocka_unit_test(test_terms_round_to_even_and_overflow_is_an_error),
        cmocka_unit_test(test_fp32_products_keep_their_bits_without_tf32),
        cmocka_unit_test(test_a_wide_head_is_refused),
    };
    int count;
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (rs_gpu_count(&count, &err) != RS_OK || rs_gpu_open(&gpu, 0, false, &arena, &err) != RS_OK) {
        print_error("%s\n", err.message);
        return 2;
    }
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rs_arena_free(&arena);
    return failures > 0;
}
