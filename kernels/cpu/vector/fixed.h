/* Between floats and fixed point. Only AVX-512 has instructions for that. */
#ifndef RS_CPU_VECTOR_FIXED_H
#define RS_CPU_VECTOR_FIXED_H

#include "lanes.h"

/* Half as many lanes as `floats`. */
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

INLINE uint64_t *fixed_row(rs_matrix m, uint64_t row) {
    return (uint64_t *)m.data + row * m.row_stride;
}

INLINE doubles widen_half(floats x, bool is_upper) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(is_upper ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(is_upper ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
#else
    return is_upper ? (doubles){x[2], x[3]} : (doubles){x[0], x[1]};
#endif
}

INLINE bool in_all_lanes(flags condition) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)condition) == 0xFFFF;
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)condition) == 0xFF;
#else
    return condition[0] & condition[1] & condition[2] & condition[3];
#endif
}

/* Asks for the sum that lies `ahead` further on, which may be outside any object. The hardware
 * alone does not keep up with gradients of 8 bytes. */
INLINE void prefetch_sum(const uint64_t *sum, uint64_t ahead) {
    uintptr_t address = (uintptr_t)sum + ahead * sizeof *sum;
    __builtin_prefetch((const void *)address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
}

/* Adding this to a term below a third of it leaves the term's units in the low bits. */
#define FIXED_ROUNDER (0x1.8p52 / RS_FIXED_ONE)

INLINE void add_small_terms(uint64_t *sums, doubles terms) {
    const doubles rounder = FIXED_ROUNDER - (doubles){0};
    longs total;
    memcpy(&total, sums, sizeof total);
    total += (longs)(terms + rounder) - (longs)rounder;
    memcpy(sums, &total, sizeof total);
}

/* rs_cpu_add_term for each of the terms. The sums that come next lie `ahead` further on. */
INLINE void add_fixed_terms(rs_device *device, uint64_t *sums, uint64_t ahead, span terms,
                            uint64_t tokens) {
    float small = fminf(device->term_limit * (float)tokens, (float)(FIXED_ROUNDER / 3));
    for (uint64_t i = 0; i < terms.count; i += LANES) {
        floats values = load(terms, i);
        prefetch_sum(sums + i, ahead);
        prefetch_sum(sums + i, ahead + LANES / 2);
        if (i + LANES <= terms.count && in_all_lanes((floats)((words)values << 1 >> 1) < small)) {
            add_small_terms(sums + i, widen_half(values, false));
            add_small_terms(sums + i + LANES / 2, widen_half(values, true));
            continue;
        }
        float each[LANES];
        store_whole(each, false, load(terms, i));
        for (uint64_t lane = 0; lane < rs_min(LANES, terms.count - i); lane++)
            rs_cpu_add_term(device, sums + i + lane, each[lane], tokens);
    }
}

INLINE span round_fixed(float *rounded, const uint64_t *sums, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        rounded[i] = (float)(int64_t)sums[i] * (float)(1 / RS_FIXED_ONE);
    return span_of_floats(rounded, count);
}

#endif
