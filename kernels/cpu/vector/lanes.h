/* Vectors as wide as the instruction set that this folder is being compiled for. The end of a row
 * goes through the same arithmetic as the rest, so an element's bits do not depend on its place. */
#ifndef RS_CPU_VECTOR_LANES_H
#define RS_CPU_VECTOR_LANES_H

#include "../internal.h"

#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES UINT64_C(16)
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES UINT64_C(8)
#else
#define LANES UINT64_C(4)
#endif

/* Gives an external name the suffix of this compilation: RS_KERNEL_SET comes from the build. */
#define PASTE(name, set) name##_##set
#define EXPAND_AND_PASTE(name, set) PASTE(name, set)
#define IN_THIS_SET(name) EXPAND_AND_PASTE(name, RS_KERNEL_SET)

void IN_THIS_SET(rs_cpu_use_attention)(rs_device *device);

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t flags __attribute__((vector_size(4 * LANES))); /* all ones, or zero */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE words lane_numbers(void) {
    words numbers = {0};
    for (uint32_t i = 0; i < LANES; i++)
        numbers[i] = i;
    return numbers;
}

INLINE floats choose(flags condition, floats yes, floats no) {
    return (floats)((condition & (flags)yes) | (~condition & (flags)no));
}

/* `values` in the first `count` lanes, and `rest` in the others. */
INLINE floats first_lanes(floats values, uint64_t count, float rest) {
    return count >= LANES ? values : choose(lane_numbers() < (uint32_t)count, values, splat(rest));
}

INLINE floats larger(floats a, floats b) {
    return choose(a > b, a, b);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE floats square_root(floats x) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    for (uint64_t i = 0; i < LANES; i++)
        x[i] = sqrtf(x[i]);
    return x;
#endif
}

INLINE float sum_of_lanes(floats x) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(x);
#else
    float sum = 0;
    for (uint64_t i = 0; i < LANES; i++)
        sum += x[i];
    return sum;
#endif
}

INLINE float largest_lane(floats x) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(x);
#else
    float largest = x[0];
    for (uint64_t i = 1; i < LANES; i++)
        largest = x[i] > largest ? x[i] : largest;
    return largest;
#endif
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its series: within 2 units in the last place.
 * Zero below -60, so that products of the results stay clear of slow subnormal numbers. */
INLINE floats exponential(floats x) {
    static const float save_config[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const float rounder = 0x1.8p23F; /* adding it leaves a whole number in the low bits */
    flags vanishes = x < -60;
    x = choose(vanishes, splat(0), choose(x > 88, splat(88), x));
    floats shifted = multiply_add(x, splat((float)M_LOG2E), splat(rounder));
    floats n = shifted - rounder;
    floats r = multiply_add(n, splat(-0.693359375F), x); /* ln 2 in two parts */
    r = multiply_add(n, splat(2.12194440e-4F), r);
    floats sum = splat(1.0F / 5040);
    for (size_t i = 0; i < RS_COUNT(save_config); i++)
        sum = multiply_add(sum, r, splat(save_config[i]));
    return choose(vanishes, splat(0), sum * (floats)(((words)shifted + 127) << 23));
}

/* rs_mask_factor for the columns from `col` on. */
INLINE floats mask_factors(rs_mask mask, uint64_t col) {
    words noise = lane_numbers() + ((uint32_t)col + mask.offset);
    noise = (noise ^ (noise >> 16)) * RS_NOISE_FIRST ^ mask.flip;
    noise = (noise ^ (noise >> 13)) * RS_NOISE_SECOND;
    return choose((noise ^ (noise >> 16)) < mask.threshold, splat(0), splat(mask.scale));
}

/* Consecutive elements of one of the two dtypes. */
typedef struct span {
    char *data;
    bool is_bf16;
    uint64_t count;
} span;

INLINE span span_of(rs_matrix m, uint64_t row, uint64_t col, uint64_t count) {
    bool is_bf16 = m.dtype == RS_BF16;
    return (span){.data = m.data + (row * m.row_stride + col) * (is_bf16 ? 2 : 4),
                  .is_bf16 = is_bf16,
                  .count = count};
}

INLINE span row_of(rs_matrix m, uint64_t row) {
    return span_of(m, row, 0, m.cols);
}

INLINE span span_of_floats(float *data, uint64_t count) {
    return (span){.data = (char *)data, .is_bf16 = false, .count = count};
}

INLINE floats load_whole(const void *from, bool is_bf16) {
    floats values;
    halves packed;
    if (!is_bf16)
        return *(floats *)memcpy(&values, from, sizeof values);
    memcpy(&packed, from, sizeof packed);
#if defined(__AVX512F__)
    return (floats)((words)_mm512_cvtepu16_epi32((__m256i)packed) << 16);
#elif defined(__AVX2__)
    return (floats)((words)_mm256_cvtepu16_epi32((__m128i)packed) << 16);
#else
    return (floats)(__builtin_convertvector(packed, words) << 16);
#endif
}

INLINE void store_whole(void *to, bool is_bf16, floats values) {
    if (!is_bf16) {
        memcpy(to, &values, sizeof values);
        return;
    }
    flags is_nan = ((words)values & 0x7FFFFFFF) > 0x7F800000;
    words bits = (words)choose(is_nan, splat(NAN), values);
    halves packed = __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, halves);
    memcpy(to, &packed, sizeof packed);
}

static __attribute__((noinline, unused)) floats load_end(const char *from, bool is_bf16,
                                                         uint64_t count) {
    char padded[sizeof(floats)] = {0};
    memcpy(padded, from, count * (is_bf16 ? 2 : 4));
    return load_whole(padded, is_bf16);
}

static __attribute__((noinline, unused)) void store_end(char *to, bool is_bf16, uint64_t count,
                                                        floats values) {
    char padded[sizeof(floats)];
    store_whole(padded, is_bf16, values);
    memcpy(to, padded, count * (is_bf16 ? 2 : 4));
}

/* Lanes beyond the end of the span are read as zero, and not written. */
INLINE floats load(span from, uint64_t at) {
    const char *data = from.data + at * (from.is_bf16 ? 2 : 4);
    if (__builtin_expect(at + LANES > from.count, 0))
        return load_end(data, from.is_bf16, from.count - at);
    return load_whole(data, from.is_bf16);
}

INLINE void store(span to, uint64_t at, floats values) {
    char *data = to.data + at * (to.is_bf16 ? 2 : 4);
    if (__builtin_expect(at + LANES > to.count, 0))
        store_end(data, to.is_bf16, to.count - at, values);
    else
        store_whole(data, to.is_bf16, values);
}

INLINE float largest_of(span values) {
    floats largest = splat(-INFINITY);
    for (uint64_t i = 0; i < values.count; i += LANES)
        largest = larger(largest, first_lanes(load(values, i), values.count - i, -INFINITY));
    return largest_lane(largest);
}

INLINE float dot(span a, span b) {
    floats sum = {0};
    for (uint64_t i = 0; i < a.count; i += LANES)
        sum = multiply_add(load(a, i), load(b, i), sum);
    return sum_of_lanes(sum);
}

INLINE void copy_scaled(span to, span from, float scale) {
    for (uint64_t i = 0; i < to.count; i += LANES)
        store(to, i, load(from, i) * scale);
}

#endif
