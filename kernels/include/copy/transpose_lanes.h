/* For AVX-512: the transposition that the copies and the trainer's products share. */
#ifndef RS_COPY_TRANSPOSE_LANES_H
#define RS_COPY_TRANSPOSE_LANES_H

#include <immintrin.h>
#include <stddef.h>

#define RS_LANES 16

/* Transposes 16 vectors of 32-bit lanes, by interleaving four times. */
__attribute__((target("avx512f"), always_inline)) static inline void
rs_transpose_lanes(__m512i *rows) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m512i mixed[RS_LANES];
#pragma GCC unroll 8
        for (size_t i = 0; i < RS_LANES / 2; i++) {
            mixed[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + RS_LANES / 2]);
            mixed[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + RS_LANES / 2]);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < RS_LANES; i++)
            rows[i] = mixed[i];
    }
}

#endif
