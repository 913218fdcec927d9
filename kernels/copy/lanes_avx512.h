/* What the plain loops for AVX-512 share with those that take a CRC. */
#ifndef RS_COPY_LANES_AVX512_H
#define RS_COPY_LANES_AVX512_H

#include "portable.h"

#include <immintrin.h>

#define RS_LANES 16

/* The result is in the high half of each lane. AVX-512 has an instruction for this, but it flushes
 * subnormals to zero. */
__attribute__((target("avx512f"))) RS_INLINE __m512i rs_round_to_bf16(__m512i bits) {
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF));
    __mmask16 is_number =
        _mm512_cmp_ps_mask(_mm512_castsi512_ps(bits), _mm512_castsi512_ps(bits), _CMP_ORD_Q);
    return _mm512_mask_add_epi32(_mm512_set1_epi32(0x7FC00000), is_number, bits, bias);
}

/* Transposes 16 vectors of 32-bit lanes, by interleaving four times. */
__attribute__((target("avx512f"))) RS_INLINE void rs_transpose_lanes(__m512i *rows) {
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
