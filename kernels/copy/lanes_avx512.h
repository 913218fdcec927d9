/* What the plain loops for AVX-512 share with those that take a CRC. */
#ifndef RS_COPY_LANES_AVX512_H
#define RS_COPY_LANES_AVX512_H

#include "copy/transpose_lanes.h"
#include "portable.h"

#include <immintrin.h>

/* The result is in the high half of each lane. AVX-512 has an instruction for this, but it flushes
 * subnormals to zero. */
__attribute__((target("avx512f"))) RS_INLINE __m512i rs_round_to_bf16(__m512i bits) {
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF));
    __mmask16 is_number =
        _mm512_cmp_ps_mask(_mm512_castsi512_ps(bits), _mm512_castsi512_ps(bits), _CMP_ORD_Q);
    return _mm512_mask_add_epi32(_mm512_set1_epi32(0x7FC00000), is_number, bits, bias);
}

#endif
