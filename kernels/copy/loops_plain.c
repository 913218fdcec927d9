/* The reference loops. Casts use integer arithmetic alone, so no floating-point mode affects them.
 *
 * PyTorch's NaNs depend on strides and on the CPU, so there is no one result to match. Here a NaN
 * becomes 0x7FC0 in bf16, as in PyTorch's scalar code. To and from fp16 it keeps its sign and
 * leading payload and turns quiet, as in hardware. */
#include "portable.h"

#include <math.h>

#define F32_INFINITY UINT32_C(0x7F800000)
#define F32_QUIET UINT32_C(0x00400000)
#define F32_MAGNITUDE UINT32_C(0x7FFFFFFF)
#define F32_FRACTION UINT32_C(0x007FFFFF)
#define F16_INFINITY UINT32_C(0x7C00)
#define F16_QUIET UINT32_C(0x0200)
#define F16_FRACTION UINT32_C(0x03FF)
#define BIAS_DIFFERENCE (127U - 15U)

/* value / 2^shift, to nearest, with ties to even. */
static uint32_t round_off(uint32_t value, uint32_t shift) {
    uint32_t just_under_half = (UINT32_C(1) << (shift - 1)) - 1;
    return (value + just_under_half + (value >> shift & 1)) >> shift;
}

static uint32_t f32_from_bf16(uint32_t bits) {
    return bits << 16;
}

static uint32_t bf16_from_f32(uint32_t bits) {
    return (bits & F32_MAGNITUDE) > F32_INFINITY ? 0x7FC0 : round_off(bits, 16);
}

static uint32_t f32_from_f16(uint32_t bits) {
    uint32_t sign = bits >> 15 << 31;
    uint32_t exponent = bits >> 10 & 0x1F;
    uint32_t fraction = bits & F16_FRACTION;
    if (exponent == 0x1F)
        return sign | F32_INFINITY | (fraction ? F32_QUIET : 0) | fraction << 13;
    if (exponent > 0)
        return sign | (exponent + BIAS_DIFFERENCE) << 23 | fraction << 13;
    if (fraction == 0)
        return sign;
    uint32_t shift = __builtin_clz(fraction) - 21; /* brings the leading 1 to the hidden bit */
    return sign | (BIAS_DIFFERENCE + 1 - shift) << 23 | (fraction << shift & F16_FRACTION) << 13;
}

static uint32_t f16_from_f32(uint32_t bits) {
    uint32_t sign = bits >> 31 << 15;
    uint32_t magnitude = bits & F32_MAGNITUDE;
    uint32_t exponent = magnitude >> 23;
    if (magnitude > F32_INFINITY)
        return sign | F16_INFINITY | F16_QUIET | (bits & F32_FRACTION) >> 13;
    if (exponent > BIAS_DIFFERENCE) {
        uint32_t rounded = round_off(magnitude - (BIAS_DIFFERENCE << 23), 13);
        return sign | (rounded < F16_INFINITY ? rounded : F16_INFINITY);
    }
    uint32_t shift = BIAS_DIFFERENCE + 14 - exponent; /* to a count of the smallest subnormal */
    uint32_t significand = (bits & F32_FRACTION) | (F32_FRACTION + 1);
    return sign | (shift > 24 ? 0 : round_off(significand, shift));
}

RS_INLINE void widen(char *dst, const char *src, size_t count, uint32_t (*convert)(uint32_t)) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = convert(rs_load_bits(src + 2 * i, 2));
        memcpy(dst + 4 * i, &bits, 4);
    }
}

RS_INLINE void narrow(char *dst, const char *src, size_t count, uint32_t (*convert)(uint32_t)) {
    for (size_t i = 0; i < count; i++) {
        uint16_t bits = convert(rs_load_bits(src + 4 * i, 4));
        memcpy(dst + 2 * i, &bits, 2);
    }
}

static void widen_bf16(char *dst, const char *src, size_t count) {
    widen(dst, src, count, f32_from_bf16);
}

static void widen_f16(char *dst, const char *src, size_t count) {
    widen(dst, src, count, f32_from_f16);
}

static void narrow_bf16(char *dst, const char *src, size_t count) {
    narrow(dst, src, count, bf16_from_f32);
}

static void narrow_f16(char *dst, const char *src, size_t count) {
    narrow(dst, src, count, f16_from_f32);
}

static void transpose_2(char *dst, size_t dst_pitch, const char *src, size_t src_pitch, size_t rows,
                        size_t cols) {
    rs_transpose_sized(dst, dst_pitch, src, src_pitch, rows, cols, 2);
}

static void transpose_4(char *dst, size_t dst_pitch, const char *src, size_t src_pitch, size_t rows,
                        size_t cols) {
    rs_transpose_sized(dst, dst_pitch, src, src_pitch, rows, cols, 4);
}

static void stream(char *dst, size_t dst_pitch, const char *src, size_t src_pitch, size_t rows,
                   size_t bytes) {
    for (size_t row = 0; row < rows; row++)
        memcpy(dst + row * dst_pitch, src + row * src_pitch, bytes);
}

static uint64_t hash(const char *src, size_t size, size_t count, rs_sequence indices) {
    return rs_hash_portable(src, size, count, indices);
}

static void randomize(char *dst, size_t count, rs_sequence seeds, float low, float range) {
    rs_randomize_portable(dst, count, seeds, low, range);
}

static void fold(char *dst, const char *src, size_t rounds) {
    rs_fold_portable(dst, src, rounds);
}

/* ---- Quantising. ---- */

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* An e4m3 is 256 times the fp16 with the same sign, exponent and fraction. */
static void decode_e4m3(float *dst, const uint8_t *codes, size_t count, float scale) {
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = codes[i] & 0x7FU;
        uint32_t half = (codes[i] & 0x80U) << 8 | magnitude << 7;
        uint32_t bits = f32_from_f16(magnitude == 0x7F ? half | F16_INFINITY : half);
        memcpy(&dst[i], &bits, sizeof bits);
        dst[i] = dst[i] * 256 * scale;
    }
}

static void decode_e2m1(float *dst, const uint8_t *codes, size_t count, float scale) {
    for (size_t i = 0; i < count; i++)
        dst[i] = rs_e2m1_values[codes[i / 2] >> 4 * (i % 2) & 0xF] * scale;
}

static void decode_e2m1_across(float *dst, const char *words, unsigned shift, const float *scales,
                               size_t count) {
    for (size_t i = 0; i < count; i++)
        dst[i] = rs_e2m1_values[rs_load_bits(words + 4 * i, 4) >> shift & 0xF] * scales[i];
}

static void encode_e4m3(uint8_t *codes, const float *src, size_t count, float factor) {
    const uint32_t bias_difference = 127 - 7;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(src[i] * factor);
        uint32_t magnitude = bits & F32_MAGNITUDE;
        uint32_t exponent = magnitude >> 23;
        uint32_t shift = bias_difference + 21 - exponent; /* to a count of the smallest subnormal */
        uint32_t code = 0;
        if (magnitude >= bits_of(RS_E4M3_LARGEST))
            code = 0x7E;
        else if (exponent > bias_difference)
            code = round_off(magnitude - (bias_difference << 23), 20);
        else if (shift <= 24)
            code = round_off((bits & F32_FRACTION) | (F32_FRACTION + 1), shift);
        codes[i] = bits >> 31 << 7 | code;
    }
}

static uint32_t largest_magnitude(const float *src, size_t count) {
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = bits_of(src[i]) & F32_MAGNITUDE;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

static void add_scaled(double *sums, const float *src, size_t count, double factor) {
    for (size_t i = 0; i < count; i++)
        sums[i] += src[i] * factor;
}

static void divide(char *dst, const double *sums, size_t count, double total) {
    for (size_t i = 0; i < count; i++)
        memcpy(dst + i * sizeof(float), &(float){(float)(sums[i] / total)}, sizeof(float));
}

static void add_product(float *sums, size_t stride, size_t rows, size_t cols, rs_product p) {
    for (size_t row = 0; row < rows; row++) {
        for (size_t col = 0; col < cols; col++) {
            float dot = 0;
            for (size_t k = 0; k < p.rank; k++)
                dot = fmaf(p.left[row * p.left_stride + k], p.right[k * p.right_stride + col], dot);
            sums[row * stride + col] += dot * p.scale;
        }
    }
}

const rs_loops rs_plain_loops = {
    .name = "plain",
    .widen_bf16 = widen_bf16,
    .widen_f16 = widen_f16,
    .narrow_bf16 = narrow_bf16,
    .narrow_f16 = narrow_f16,
    .transpose_2 = transpose_2,
    .transpose_4 = transpose_4,
    .stream = stream,
    .decode_e4m3 = decode_e4m3,
    .decode_e2m1 = decode_e2m1,
    .decode_e2m1_across = decode_e2m1_across,
    .encode_e4m3 = encode_e4m3,
    .largest_magnitude = largest_magnitude,
    .add_scaled = add_scaled,
    .divide = divide,
    .add_product = add_product,
    .hash = hash,
    .randomize = randomize,
    .fold = fold,
};
