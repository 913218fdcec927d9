/* The matrix functions in every orientation, against the same work done element by element. */
#include "copy/matrix.h"
#include "support/scratch.h"

#include <math.h>

typedef struct extent {
    uint64_t rows;
    uint64_t cols;
} extent;

/* They cross the edges of vectors, bands, blocks and chunks. */
static const extent extents[] = {{0, 5},  {5, 0},    {1, 1},    {1, 37},   {37, 1},
                                 {17, 9}, {2, 1030}, {1030, 2}, {131, 261}};

/* A layout is any combination of these. */
enum {
    BY_COLUMNS = 1,
    PADDED = 2,
    LAYOUTS = 4,
};

/* A matrix of noise at an odd address, with noise around it. */
typedef struct sample {
    rs_matrix m;
    char *memory;
    size_t bytes;
} sample;

static sample make_sample(scratch *s, rs_dtype dtype, extent e, int layout, uint64_t seed) {
    uint64_t runs = layout & BY_COLUMNS ? e.cols : e.rows;
    uint64_t pitch = (layout & BY_COLUMNS ? e.rows : e.cols) + (layout & PADDED ? 3 : 0);
    sample made = {.bytes = 1 + runs * pitch * rs_dtype_size(dtype) + 32};
    made.memory = scratch_noise(s, made.bytes, seed);
    made.m = (rs_matrix){.data = made.memory + 1,
                         .dtype = dtype,
                         .rows = e.rows,
                         .cols = e.cols,
                         .row_stride = pitch,
                         .col_stride = 1};
    if (layout & BY_COLUMNS)
        made.m = (rs_matrix){.data = made.memory + 1,
                             .dtype = dtype,
                             .rows = e.rows,
                             .cols = e.cols,
                             .row_stride = 1,
                             .col_stride = pitch};
    return made;
}

static rs_matrix element_of(const rs_matrix *m, uint64_t row, uint64_t col) {
    return (rs_matrix){.data = rs_matrix_at(m, row, col),
                       .dtype = m->dtype,
                       .rows = 1,
                       .cols = 1,
                       .row_stride = 1,
                       .col_stride = 1};
}

/* The values of single casts are checked in test_casts_give_known_bits, and in test_loops.c. */
static void copy_slowly(const rs_matrix *dst, const rs_matrix *src) {
    for (uint64_t row = 0; row < dst->rows; row++) {
        for (uint64_t col = 0; col < dst->cols; col++) {
            rs_matrix to = element_of(dst, row, col);
            rs_matrix from = element_of(src, row, col);
            if (dst->dtype == src->dtype)
                memcpy(to.data, from.data, rs_dtype_size(dst->dtype));
            else
                rs_matrix_copy(&to, &from);
        }
    }
}

typedef void pair_check(scratch *s, const sample *a, const sample *b);

/* Calls `check` with every extent, every two layouts, and every kind of copy. */
static void for_all_pairs(pair_check *check) {
    static const rs_dtype dtypes[][2] = {
        {RS_U8, RS_U8},    {RS_BF16, RS_BF16}, {RS_F32, RS_F32},  {RS_I64, RS_I64},
        {RS_BF16, RS_F32}, {RS_F32, RS_F16},   {RS_F16, RS_BF16},
    };
    for (size_t d = 0; d < RS_COUNT(dtypes); d++) {
        for (size_t e = 0; e < RS_COUNT(extents); e++) {
            for (int layouts = 0; layouts < LAYOUTS * LAYOUTS; layouts++) {
                scratch s = {0};
                sample a = make_sample(&s, dtypes[d][0], extents[e], layouts / LAYOUTS, 1);
                sample b = make_sample(&s, dtypes[d][1], extents[e], layouts % LAYOUTS, 2);
                check(&s, &a, &b);
                rs_arena_free(&s.arena);
            }
        }
    }
}

static void check_copy(scratch *s, const sample *dst, const sample *src) {
    char *expected = memcpy(scratch_alloc(s, dst->bytes), dst->memory, dst->bytes);
    rs_matrix twin = dst->m;
    twin.data = expected + (dst->m.data - dst->memory);
    copy_slowly(&twin, &src->m);
    rs_matrix_copy(&dst->m, &src->m);
    require(memcmp(dst->memory, expected, dst->bytes) == 0, "%s to %s, %" PRIu64 " x %" PRIu64,
            rs_dtype_name(src->m.dtype), rs_dtype_name(twin.dtype), twin.rows, twin.cols);
}

static void test_copy_touches_its_elements_and_nothing_else(void **state) {
    (void)state;
    for_all_pairs(check_copy);
}

static void test_a_single_row_or_column_ignores_its_other_stride(void **state) {
    (void)state;
    for (uint64_t stride = 0; stride < 6; stride++) {
        char out[] = "....";
        rs_matrix dst = {.data = out,
                         .dtype = RS_U8,
                         .rows = 3,
                         .cols = 1,
                         .row_stride = 1,
                         .col_stride = stride};
        rs_matrix src = {.data = "a-b-c",
                         .dtype = RS_U8,
                         .rows = 3,
                         .cols = 1,
                         .row_stride = 2,
                         .col_stride = 1};
        rs_matrix_copy(&dst, &src);
        assert_string_equal(out, "abc.");
        dst = rs_matrix_transposed(dst);
        rs_matrix_copy(&dst, &(rs_matrix){.data = "xyz",
                                          .dtype = RS_U8,
                                          .rows = 1,
                                          .cols = 3,
                                          .row_stride = 5 - stride,
                                          .col_stride = 1});
        assert_string_equal(out, "xyz.");
    }
}

/* 1.1 in each type, and cast to the others, as PyTorch gives them. */
static void test_casts_give_known_bits(void **state) {
    (void)state;
    static const rs_dtype dtypes[] = {RS_F32, RS_BF16, RS_F16};
    static const uint32_t bits[3][3] = {
        {0x3F8CCCCD, 0x3F8D, 0x3C66},
        {0x3F8D0000, 0x3F8D, 0x3C68},
        {0x3F8CC000, 0x3F8D, 0x3C66},
    };
    for (int from = 0; from < 3; from++) {
        for (int to = 0; to < 3; to++) {
            uint32_t out = 0;
            rs_matrix_copy(&(rs_matrix){.data = (char *)&out,
                                        .dtype = dtypes[to],
                                        .rows = 1,
                                        .cols = 1,
                                        .row_stride = 1,
                                        .col_stride = 1},
                           &(rs_matrix){.data = (char *)&bits[from][from],
                                        .dtype = dtypes[from],
                                        .rows = 1,
                                        .cols = 1,
                                        .row_stride = 1,
                                        .col_stride = 1});
            assert_int_equal(out, bits[from][to]);
        }
    }
}

static void check_compare(scratch *s, const sample *a, const sample *b) {
    (void)s;
    rs_matrix_copy(&a->m, &b->m);
    assert_int_equal(rs_matrix_compare(&a->m, &b->m).count, 0);
    if (a->m.rows == 0 || a->m.cols == 0)
        return;
    /* First the last element, then one that is first by rows, then one that is first by columns. */
    uint64_t last_row = a->m.rows - 1;
    uint64_t last_col = a->m.cols - 1;
    *rs_matrix_at(&a->m, last_row, last_col) ^= 1;
    rs_difference found = rs_matrix_compare(&a->m, &b->m);
    assert_true(found.count == 1 && found.row == last_row && found.col == last_col);
    if (last_row == 0 || last_col == 0)
        return;
    *rs_matrix_at(&a->m, last_row / 2, last_col) ^= 1;
    *rs_matrix_at(&a->m, last_row, 0) ^= 1;
    found = rs_matrix_compare(&a->m, &b->m);
    assert_true(found.count == 3 && found.row == last_row / 2 && found.col == last_col);
}

static void test_compare_counts_and_finds_the_first_difference(void **state) {
    (void)state;
    for_all_pairs(check_compare);
}

static void test_compare_measures_errors(void **state) {
    (void)state;
    float a[] = {NAN, 0.0F, 1.0F, 8.0F, 5.0F, 1.0F};
    float b[] = {NAN, -0.0F, 1.5F, 6.0F, NAN, 2.0F};
    static const double largest[] = {0, 0, 0.5, 2, INFINITY, INFINITY};
    for (uint64_t cols = 1; cols <= RS_COUNT(a); cols++) {
        rs_difference found = rs_matrix_compare(&(rs_matrix){.data = (char *)a,
                                                             .dtype = RS_F32,
                                                             .rows = 1,
                                                             .cols = cols,
                                                             .row_stride = cols,
                                                             .col_stride = 1},
                                                &(rs_matrix){.data = (char *)b,
                                                             .dtype = RS_F32,
                                                             .rows = 1,
                                                             .cols = cols,
                                                             .row_stride = cols,
                                                             .col_stride = 1});
        assert_int_equal(found.count, cols - 1);
        assert_true(found.largest == largest[cols - 1]);
    }
}

/* Hashes b as a's dtype, both as a whole tensor and as a part of a wider one. */
static void check_hash(scratch *s, const sample *a, const sample *b) {
    (void)s;
    rs_matrix_copy(&a->m, &b->m);
    rs_position position = {.first = UINT64_C(1) << 33,
                            .width = a->m.cols + (a->m.row_stride == 1 ? 5 : 0)};
    uint64_t expected = 0;
    for (uint64_t row = 0; row < a->m.rows; row++) {
        for (uint64_t col = 0; col < a->m.cols; col++) {
            uint64_t bits = 0;
            memcpy(&bits, rs_matrix_at(&a->m, row, col), rs_dtype_size(a->m.dtype));
            expected += rs_mix(rs_mix(position.first + row * position.width + col) + bits);
        }
    }
    assert_int_equal(rs_matrix_hash(&b->m, position, a->m.dtype), expected);
}

static void test_hash_does_not_depend_on_layout(void **state) {
    (void)state;
    assert_int_equal(rs_mix(0), UINT64_C(0xE220A8397B1DCDAF)); /* SplitMix64's first output */
    for_all_pairs(check_hash);
}

static void check_randomize(scratch *s, rs_dtype dtype, extent e, int layout, uint64_t width) {
    sample actual = make_sample(s, dtype, e, layout, 1);
    sample expected = make_sample(s, dtype, e, layout, 1);
    for (uint64_t row = 0; row < e.rows; row++) {
        for (uint64_t col = 0; col < e.cols; col++) {
            float value = -1 + 4 * (float)(rs_mix(99 + 7 + row * width + col) >> 40) / 16777216;
            rs_matrix to = element_of(&expected.m, row, col);
            rs_matrix_copy(&to, &(rs_matrix){.data = (char *)&value,
                                             .dtype = RS_F32,
                                             .rows = 1,
                                             .cols = 1,
                                             .row_stride = 1,
                                             .col_stride = 1});
        }
    }
    rs_matrix_randomize(&actual.m, (rs_position){.first = 7, .width = width}, 99, -1, 3);
    assert_memory_equal(actual.memory, expected.memory, actual.bytes);
}

static void test_random_values_do_not_depend_on_layout(void **state) {
    for (size_t e = 0; e < RS_COUNT(extents); e++) {
        for (int layout = 0; layout < LAYOUTS; layout++) {
            check_randomize(*state, RS_F32, extents[e], layout, extents[e].cols);
            check_randomize(*state, RS_BF16, extents[e], layout, extents[e].cols + 5);
        }
    }
}

static void test_element_values(void **state) {
    (void)state;
    static const struct {
        rs_dtype dtype;
        uint64_t bits;
        double value;
    } cases[] = {
        {RS_BF16, 0xBFC0, -1.5},
        {RS_F16, 0x7BFF, 65504},
        {RS_F16, 0x0001, 0x1p-24},
        {RS_F16, 0xFC00, -INFINITY},
        {RS_F32, 0x00000001, 0x1p-149},
        {RS_F32, 0x3F8CCCCD, 1.1F},
        {RS_F32, 0x7F800001, NAN},
        {RS_F64, UINT64_C(0x3FB999999999999A), 0.1},
        {RS_F8_E4M3, 0x7E, 448},
        {RS_F8_E4M3, 0xF8, -256},
        {RS_F8_E4M3, 0x7F, NAN},
        {RS_F8_E8M0, 0x7E, 0.5},
        {RS_F8_E4M3_FNUZ, 0xFF, -240},
        {RS_F8_E5M2_FNUZ, 0x7F, 57344},
        {RS_F8_E5M2_FNUZ, 0x01, 0x1p-17},
        {RS_F8_E5M2, 0x7B, 57344},
        {RS_F8_E5M2, 0x7C, INFINITY},
        {RS_BOOL, 1, 1},
        {RS_I8, 0xFF, -1},
        {RS_U8, 0xFF, 255},
        {RS_I16, 0x8000, -32768},
        {RS_I32, 0xFFFFFFFE, -2},
        {RS_I64, UINT64_MAX, -1},
        {RS_U64, UINT64_C(1) << 63, 0x1p63},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        double value = rs_element_value(&cases[i].bits, cases[i].dtype);
        require(isnan(cases[i].value) ? isnan(value) : value == cases[i].value, "case %zu: %g", i,
                value);
    }
}

static void test_overflow_starts_where_a_cast_gives_infinity(void **state) {
    (void)state;
    static const struct {
        rs_dtype from;
        rs_dtype to;
        uint64_t last_finite; /* the bits of the largest value that stays finite */
        uint64_t infinity;
    } cases[] = {
        {RS_F32, RS_F16, 0x477FEFFF, 0x7F800000},
        {RS_BF16, RS_F16, 0xC77F, 0xFF80},
        {RS_F64, RS_F32, 0x47EFFFFFEFFFFFFF, 0x7FF0000000000000},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const uint64_t values[] = {cases[i].last_finite, cases[i].last_finite + 1,
                                   cases[i].infinity};
        for (size_t v = 0; v < RS_COUNT(values); v++) {
            uint64_t from = values[v];
            uint64_t cast = 0;
            rs_matrix src = {.data = (char *)&from,
                             .dtype = cases[i].from,
                             .rows = 1,
                             .cols = 1,
                             .row_stride = 1,
                             .col_stride = 1};
            rs_matrix_copy(&(rs_matrix){.data = (char *)&cast,
                                        .dtype = cases[i].to,
                                        .rows = 1,
                                        .cols = 1,
                                        .row_stride = 1,
                                        .col_stride = 1},
                           &src);
            assert_int_equal(isinf(rs_element_value(&cast, cases[i].to)) != 0, v > 0);
            assert_int_equal(rs_matrix_overflows(&src, cases[i].to), v == 1);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_copy_touches_its_elements_and_nothing_else),
        cmocka_unit_test(test_a_single_row_or_column_ignores_its_other_stride),
        cmocka_unit_test(test_casts_give_known_bits),
        cmocka_unit_test(test_compare_counts_and_finds_the_first_difference),
        cmocka_unit_test(test_compare_measures_errors),
        cmocka_unit_test(test_hash_does_not_depend_on_layout),
        scratch_test(test_random_values_do_not_depend_on_layout),
        cmocka_unit_test(test_element_values),
        cmocka_unit_test(test_overflow_starts_where_a_cast_gives_infinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
