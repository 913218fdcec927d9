/* Every table of loops, against values worked out here. */
#include "kernels/copy/loops.h"
#include "support/scratch.h"

#include <math.h>

#define HALVES ((size_t)65536)
#define GUARD 0x5A

static const rs_loops *loops; /* the table under test */

static void skip_unless_usable(void) {
    if (loops->is_usable && !loops->is_usable()) {
        print_message("this CPU lacks %s\n", loops->name);
        skip();
    }
}

typedef struct half_format {
    int fraction_bits;
    int bias;
    uint16_t infinity;
} half_format;

static const half_format bf16 = {.fraction_bits = 7, .bias = 127, .infinity = 0x7F80};
static const half_format f16 = {.fraction_bits = 10, .bias = 15, .infinity = 0x7C00};

/* Infinity counts as the next power of two, which is how rounding treats it. */
static double magnitude_of(const half_format *format, uint32_t bits) {
    int exponent = (int)(bits & 0x7FFF) >> format->fraction_bits;
    double fraction = ldexp(bits % (1U << format->fraction_bits), -format->fraction_bits);
    return exponent ? ldexp(1 + fraction, exponent - format->bias)
                    : ldexp(fraction, 1 - format->bias);
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static uint32_t widened(const half_format *format, uint32_t half) {
    uint32_t sign = half >> 15 << 31;
    uint32_t magnitude = half & 0x7FFF;
    if (magnitude < format->infinity)
        return sign | bits_of((float)magnitude_of(format, half));
    uint32_t payload = (magnitude - format->infinity) << (23 - format->fraction_bits);
    return sign | bits_of(INFINITY) | payload | (payload && format == &f16 ? 1U << 22 : 0);
}

static void check_widening(scratch *s, const half_format *format, rs_cast_loop *widen) {
    uint16_t *halves = scratch_alloc(s, 2 * HALVES);
    uint32_t *wide = scratch_alloc(s, 4 * HALVES);
    for (uint32_t half = 0; half < HALVES; half++)
        halves[half] = half;
    widen((char *)wide, (char *)halves, HALVES);
    for (uint32_t half = 0; half < HALVES; half++)
        require(wide[half] == widened(format, half), "%04x became %08x", half, wide[half]);
}

static void test_every_half_widens_exactly(void **state) {
    skip_unless_usable();
    check_widening(*state, &bf16, loops->widen_bf16);
    check_widening(*state, &f16, loops->widen_f16);
}

/* Casts 8 values and their negatives, which fills the widest vector loop. */
static void check_narrowed(rs_cast_loop *narrow, const uint32_t wide[8], const uint16_t half[8]) {
    uint32_t inputs[16];
    uint16_t outputs[16];
    for (uint32_t i = 0; i < 16; i++)
        inputs[i] = wide[i % 8] | i / 8 << 31;
    narrow((char *)outputs, (char *)inputs, 16);
    for (uint32_t i = 0; i < 16; i++)
        require(outputs[i] == (half[i % 8] | i / 8 << 15), "%08x became %04x", inputs[i],
                outputs[i]);
}

/* For each two neighbours: both, the tie between them, and the floats next to those three. */
static void check_rounding(const half_format *format, rs_cast_loop *narrow) {
    for (uint16_t below = 0; below < format->infinity; below++) {
        uint16_t above = below + 1;
        uint16_t even = below % 2 ? above : below;
        uint32_t low = bits_of((float)magnitude_of(format, below));
        uint32_t high = above == bf16.infinity ? bits_of(INFINITY)
                                               : bits_of((float)magnitude_of(format, above));
        uint32_t tie =
            bits_of((float)((magnitude_of(format, below) + magnitude_of(format, above)) / 2));
        check_narrowed(
            narrow,
            (uint32_t[]){low, low + 1, low / 2 + tie / 2, tie - 1, tie, tie + 1, high - 1, high},
            (uint16_t[]){below, below, below, below, even, above, above, above});
    }
}

static void test_narrowing_rounds_to_nearest_even(void **state) {
    (void)state;
    skip_unless_usable();
    check_rounding(&bf16, loops->narrow_bf16);
    check_rounding(&f16, loops->narrow_f16);
}

static void test_narrowing_overflows_and_keeps_nans(void **state) {
    (void)state;
    skip_unless_usable();
    check_narrowed(loops->narrow_f16,
                   (uint32_t[]){bits_of(65536), bits_of(1e6F), 0x7F7FFFFF, 0x7F800000, 0x7F800001,
                                0x7FA12345, 0x7FC00000, 0x7FFFFFFF},
                   (uint16_t[]){0x7C00, 0x7C00, 0x7C00, 0x7C00, 0x7E00, 0x7F09, 0x7E00, 0x7FFF});
    uint32_t nans[16];
    uint16_t halves[16];
    for (size_t i = 0; i < 16; i++)
        nans[i] = (uint32_t[]){0x7F800001, 0x7FFFFFFF, 0xFF808000, 0xFFFFFFFF}[i % 4];
    loops->narrow_bf16((char *)halves, (char *)nans, 16);
    for (size_t i = 0; i < 16; i++)
        assert_int_equal(halves[i], 0x7FC0);
}

/* The source is exactly as long as needed, so that AddressSanitizer sees a read past it. */
static void check_cast_lengths(scratch *s, rs_cast_loop *cast, rs_cast_loop *plain, size_t size) {
    for (size_t count = 0; count <= 67; count++) {
        char actual[300];
        char expected[300];
        memset(actual, GUARD, sizeof actual);
        memset(expected, GUARD, sizeof expected);
        const char *src = scratch_noise(s, 1 + count * size, count) + 1;
        cast(actual + 3, src, count);
        for (size_t i = 0; i < count; i++)
            plain(expected + 3 + i * (6 - size), src + i * size, 1);
        assert_memory_equal(actual, expected, sizeof actual);
    }
}

static void test_casts_take_any_length_and_address(void **state) {
    skip_unless_usable();
    check_cast_lengths(*state, loops->widen_bf16, rs_plain_loops.widen_bf16, 2);
    check_cast_lengths(*state, loops->widen_f16, rs_plain_loops.widen_f16, 2);
    check_cast_lengths(*state, loops->narrow_bf16, rs_plain_loops.narrow_bf16, 4);
    check_cast_lengths(*state, loops->narrow_f16, rs_plain_loops.narrow_f16, 4);
}

static void check_transpose(scratch *s, rs_transpose_loop *transpose, size_t size, size_t rows,
                            size_t cols) {
    char actual[6000];
    char expected[6000];
    memset(actual, GUARD, sizeof actual);
    memset(expected, GUARD, sizeof expected);
    size_t src_pitch = (cols + 1) * size;
    size_t dst_pitch = (rows + 3) * size;
    const char *src = scratch_noise(s, 1 + rows * src_pitch - size, rows * cols) + 1;
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            memcpy(expected + 5 + col * dst_pitch + row * size, src + row * src_pitch + col * size,
                   size);
    transpose(actual + 5, dst_pitch, src, src_pitch, rows, cols);
    assert_memory_equal(actual, expected, sizeof actual);
}

static void test_transposes_take_any_shape_and_address(void **state) {
    skip_unless_usable();
    for (size_t rows = 1; rows <= 35; rows++) {
        for (size_t cols = 1; cols <= 35; cols++) {
            check_transpose(*state, loops->transpose_2, 2, rows, cols);
            check_transpose(*state, loops->transpose_4, 4, rows, cols);
        }
    }
}

static void test_hash_follows_its_definition(void **state) {
    skip_unless_usable();
    const rs_sequence indices = {.first = UINT64_C(1) << 40, .step = 7};
    for (size_t size = 1; size <= 8; size *= 2) {
        for (size_t count = 0; count <= 140; count++) {
            const char *src = scratch_noise(*state, 1 + count * size, count) + 1;
            uint64_t expected = 0;
            for (size_t i = 0; i < count; i++) {
                uint64_t bits = 0;
                memcpy(&bits, src + i * size, size);
                expected += rs_mix(rs_mix(indices.first + i * indices.step) + bits);
            }
            assert_int_equal(loops->hash(src, size, count, indices), expected);
        }
    }
}

static void test_random_values_follow_their_definition(void **state) {
    (void)state;
    skip_unless_usable();
    for (size_t count = 0; count <= 67; count++) {
        char actual[300];
        char expected[300];
        memset(actual, GUARD, sizeof actual);
        memset(expected, GUARD, sizeof expected);
        for (size_t i = 0; i < count; i++) {
            /* Being volatile, the product is rounded before the sum on every CPU. */
            volatile float product = 0.7F * (float)(rs_mix(count + 3 * i) >> 40) / 16777216;
            memcpy(expected + 1 + 4 * i, &(float){-0.3F + product}, 4);
        }
        loops->randomize(actual + 1, count, (rs_sequence){.first = count, .step = 3}, -0.3F, 0.7F);
        assert_memory_equal(actual, expected, sizeof actual);
    }
}

static void test_every_code_decodes(void **state) {
    static const float fp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    uint8_t codes[256];
    float values[513];
    (void)state;
    skip_unless_usable();
    for (int i = 0; i < 256; i++)
        codes[i] = i;
    for (size_t count = 239; count <= 256; count++) {
        values[count] = -1;
        loops->decode_e4m3(values, codes, count, 0.3F);
        for (size_t i = 0; i < count; i++) {
            float expected = (float)rs_element_value(&codes[i], RS_F8_E4M3) * 0.3F;
            assert_true(isnan(expected) ? isnan(values[i])
                                        : bits_of(values[i]) == bits_of(expected));
        }
        assert_true(values[count] == -1);
    }
    for (size_t count = 503; count <= 512; count++) {
        values[count] = -1;
        loops->decode_e2m1(values, codes, count, 0.25F);
        for (size_t i = 0; i < count; i++) {
            size_t code = i % 2 ? i / 32 : i / 2 % 16;
            assert_int_equal(bits_of(values[i]),
                             bits_of(fp4[code % 8] * (code < 8 ? 0.25F : -0.25F)));
        }
        assert_true(values[count] == -1);
    }
}

static void test_words_decode_with_a_scale_each(void **state) {
    static const float fp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const char *words = scratch_noise(*state, 1 + 4 * 43, 3) + 1;
    float scales[43];
    float values[44];
    skip_unless_usable();
    for (size_t i = 0; i < 43; i++)
        scales[i] = (float)i + 1;
    for (size_t count = 0; count <= 43; count++) {
        size_t place = count % 8;
        values[count] = -1;
        loops->decode_e2m1_across(values, words, 4 * place, scales, count);
        for (size_t i = 0; i < count; i++) {
            int code = (unsigned char)words[4 * i + place / 2] >> place % 2 * 4 & 15;
            assert_int_equal(bits_of(values[i]),
                             bits_of(fp4[code % 8] * (code < 8 ? scales[i] : -scales[i])));
        }
        assert_true(values[count] == -1);
    }
}

static void test_streaming_takes_any_length_and_address(void **state) {
    const char *src = scratch_noise(*state, 500, 5);
    skip_unless_usable();
    for (size_t i = 0; i < (size_t)64 * 200; i += 7) {
        char actual[700];
        char expected[700];
        memset(actual, GUARD, sizeof actual);
        memset(expected, GUARD, sizeof expected);
        for (size_t row = 0; row < 2; row++)
            memcpy(expected + i % 64 + 300 * row, src + 250 * row, i / 64);
        loops->stream(actual + i % 64, 300, src, 250, 2, i / 64);
        assert_memory_equal(actual, expected, sizeof actual);
    }
}

/* Each code, the middle between it and the next, and the two floats beside that middle. */
static void test_encoding_rounds_to_nearest_even_and_saturates(void **state) {
    enum {
        COUNT = 8 * 0x7F
    };
    float values[COUNT];
    uint8_t expected[COUNT];
    uint8_t codes[COUNT];
    (void)state;
    skip_unless_usable();
    for (size_t code = 0; code < 0x7F; code++) {
        uint8_t next = code < 0x7E ? code + 1 : code;
        float low = (float)rs_element_value(&(uint8_t){code}, RS_F8_E4M3);
        float middle = code < 0x7E ? (low + (float)rs_element_value(&next, RS_F8_E4M3)) / 2 : 1e9F;
        float cases[] = {low, nextafterf(middle, 0), middle, nextafterf(middle, INFINITY)};
        uint8_t results[] = {code, code, code % 2 ? next : code, next};
        for (size_t i = 0; i < 8; i++) {
            values[8 * code + i] = cases[i % 4] * (i < 4 ? 0.5F : -0.5F);
            expected[8 * code + i] = results[i % 4] | (i < 4 ? 0 : 0x80);
        }
    }
    loops->encode_e4m3(codes, values, COUNT, 2);
    assert_memory_equal(codes, expected, COUNT);
    for (size_t count = 8; count <= 64; count++) {
        float largest = 0;
        for (size_t i = 0; i < count; i++)
            largest = fmaxf(largest, fabsf(values[i + 5]));
        assert_int_equal(loops->largest_magnitude(values + 5, count), bits_of(largest));
    }
}

static float some_value(uint64_t seed) {
    return (float)(rs_mix(seed) >> 40) / 8388608 - 1;
}

static void test_means_take_any_length(void **state) {
    (void)state;
    skip_unless_usable();
    for (size_t count = 0; count <= 19; count++) {
        float values[20];
        double sums[20];
        char actual[90];
        char expected[90];
        memset(actual, GUARD, sizeof actual);
        memset(expected, GUARD, sizeof expected);
        double total = count % 2 ? 7 : 4;
        for (size_t i = 0; i < count; i++) {
            values[i] = some_value(i);
            sums[i] = -0.3 * values[i] + 1e-13; /* so that a fused multiply-add would show */
            volatile double product = 0.3 * values[i];
            memcpy(expected + 1 + 4 * i, &(float){(float)((sums[i] + product) / total)}, 4);
        }
        loops->add_scaled(sums, values, count, 0.3);
        loops->divide(actual + 1, sums, count, total);
        assert_memory_equal(actual, expected, sizeof actual);
    }
}

static void test_products_take_any_shape(void **state) {
    (void)state;
    skip_unless_usable();
    float left[10][6];
    float right[5][37];
    for (size_t i = 0; i < 60; i++)
        left[i / 6][i % 6] = some_value(i);
    for (size_t i = 0; i < 185; i++)
        right[i / 37][i % 37] = some_value(100 + i);
    rs_product product = {.left = (const float *)left,
                          .right = (const float *)right,
                          .left_stride = 6,
                          .right_stride = 37,
                          .rank = 5,
                          .scale = 1.7F};
    for (size_t shape = 0; shape < 360; shape++) {
        size_t rows = shape / 36;
        size_t cols = shape % 36;
        float actual[400];
        float expected[400];
        for (size_t i = 0; i < 400; i++) {
            float dot = 0;
            actual[i] = expected[i] = some_value(300 + i);
            if (i / 40 >= rows || i % 40 >= cols)
                continue;
            for (size_t k = 0; k < 5; k++)
                dot = fmaf(left[i / 40][k], right[k][i % 40], dot);
            volatile float scaled = dot * 1.7F;
            expected[i] += scaled;
        }
        loops->add_product(actual, 40, rows, cols, product);
        assert_memory_equal(actual, expected, sizeof actual);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_every_half_widens_exactly),
        cmocka_unit_test(test_narrowing_rounds_to_nearest_even),
        cmocka_unit_test(test_narrowing_overflows_and_keeps_nans),
        scratch_test(test_casts_take_any_length_and_address),
        scratch_test(test_transposes_take_any_shape_and_address),
        cmocka_unit_test(test_every_code_decodes),
        scratch_test(test_words_decode_with_a_scale_each),
        scratch_test(test_streaming_takes_any_length_and_address),
        cmocka_unit_test(test_encoding_rounds_to_nearest_even_and_saturates),
        scratch_test(test_hash_follows_its_definition),
        cmocka_unit_test(test_random_values_follow_their_definition),
        cmocka_unit_test(test_means_take_any_length),
        cmocka_unit_test(test_products_take_any_shape),
    };
    int failures = 0;
    for (size_t i = 0; rs_all_loops[i]; i++) {
        loops = rs_all_loops[i];
        print_message("The %s loops\n", loops->name);
        failures += cmocka_run_group_tests_name(loops->name, tests, NULL, NULL);
    }
    return failures;
}
