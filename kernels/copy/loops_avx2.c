/* Loops for AVX2 with F16C and FMA. */
#include "portable.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c,fma")))

#define PREFETCHED_ROWS 32

static bool has_avx2(void) {
    unsigned eax;
    unsigned ebx;
    unsigned ecx;
    unsigned edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

AVX2 RS_INLINE __m128i load_16(const char *bytes) {
    return _mm_loadu_si128((const __m128i_u *)bytes);
}

AVX2 RS_INLINE __m256i load_32(const char *bytes) {
    return _mm256_loadu_si256((const __m256i_u *)bytes);
}

AVX2 RS_INLINE void store_32(char *bytes, __m256i lanes) {
    _mm256_storeu_si256((__m256i_u *)bytes, lanes);
}

/* ---- Casts. The plain loops take the tails. ---- */

AVX2 static void widen_bf16(char *dst, const char *src, size_t count) {
    for (; count >= 16; count -= 16, src += 32, dst += 64) {
        rs_prefetch(src, RS_LOOK_AHEAD_BYTES);
        store_32(dst, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16(src)), 16));
        store_32(dst + 32, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16(src + 16)), 16));
    }
    rs_plain_loops.widen_bf16(dst, src, count);
}

AVX2 static void widen_f16(char *dst, const char *src, size_t count) {
    for (; count >= 8; count -= 8, src += 16, dst += 32)
        store_32(dst, _mm256_castps_si256(_mm256_cvtph_ps(load_16(src))));
    rs_plain_loops.widen_f16(dst, src, count);
}

/* AVX-512 has an instruction for this, but it flushes subnormals to zero. */
AVX2 RS_INLINE __m256i round_to_bf16(__m256i bits) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(0x7FFFFFFF));
    __m256i is_nan = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(0x7F800000));
    return _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7FC0), is_nan);
}

AVX2 static void narrow_bf16(char *dst, const char *src, size_t count) {
    for (; count >= 16; count -= 16, src += 64, dst += 32) {
        rs_prefetch(src, RS_LOOK_AHEAD_BYTES);
        rs_prefetch(dst, RS_LOOK_AHEAD_BYTES / 2);
        __m256i packed =
            _mm256_packus_epi32(round_to_bf16(load_32(src)), round_to_bf16(load_32(src + 32)));
        store_32(dst, _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
    rs_plain_loops.narrow_bf16(dst, src, count);
}

AVX2 static void narrow_f16(char *dst, const char *src, size_t count) {
    for (; count >= 8; count -= 8, src += 32, dst += 16) {
        __m256 values = _mm256_castsi256_ps(load_32(src));
        _mm_storeu_si128((__m128i_u *)dst, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
    rs_plain_loops.narrow_f16(dst, src, count);
}

/* ---- Quantising. The plain loops take the tails. ---- */

AVX2 static void decode_e4m3(float *dst, const uint8_t *codes, size_t count, float scale) {
    for (; count >= 16; count -= 16, codes += 16, dst += 16) {
        /* Extending the sign and shifting leaves it in the two highest bits of an fp16. */
        __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16((const char *)codes)), 7);
        __m256i halves = _mm256_and_si256(shifted, _mm256_set1_epi16((short)0xBF80));
        __m256i is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, _mm256_set1_epi16(0x3F80)),
                                            _mm256_set1_epi16(0x3F80));
        halves = _mm256_or_si256(halves, _mm256_and_si256(is_nan, _mm256_set1_epi16(0x4000)));
        __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
        _mm256_storeu_ps(dst, low * 256 * scale);
        _mm256_storeu_ps(dst + 8, high * 256 * scale);
    }
    if (count > 0)
        rs_plain_loops.decode_e4m3(dst, codes, count, scale);
}

/* Of the lowest four bits of each lane. */
AVX2 RS_INLINE __m256 e2m1_values(__m256i lanes) {
    __m256 signs = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(lanes, 3), 31));
    return _mm256_or_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(rs_e2m1_values), lanes), signs);
}

AVX2 static void decode_e2m1(float *dst, const uint8_t *codes, size_t count, float scale) {
    const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    for (; count >= 8; count -= 8, codes += 4, dst += 8) {
        __m256i eight = _mm256_set1_epi32((int)rs_load_bits((const char *)codes, 4));
        _mm256_storeu_ps(dst, e2m1_values(_mm256_srlv_epi32(eight, shifts)) * scale);
    }
    if (count > 0)
        rs_plain_loops.decode_e2m1(dst, codes, count, scale);
}

AVX2 static void decode_e2m1_across(float *dst, const char *words, unsigned shift,
                                    const float *scales, size_t count) {
    for (; count >= 8; count -= 8, words += 32, scales += 8, dst += 8) {
        __m256i lanes = _mm256_srlv_epi32(load_32(words), _mm256_set1_epi32((int)shift));
        _mm256_storeu_ps(dst, e2m1_values(lanes) * _mm256_loadu_ps(scales));
    }
    rs_plain_loops.decode_e2m1_across(dst, words, shift, scales, count);
}

/* Adding 2^20 times a value's power of two rounds it to three bits of fraction, and leaves its
 * significand in the lowest bits of the sum. Subnormals take the power of the smallest normal. */
AVX2 RS_INLINE __m256i round_to_e4m3(__m256 values) {
    __m256 sign = _mm256_set1_ps(-0.0F);
    __m256 magnitude =
        _mm256_min_ps(_mm256_andnot_ps(sign, values), _mm256_set1_ps(RS_E4M3_LARGEST));
    __m256i power =
        _mm256_and_si256(_mm256_castps_si256(_mm256_max_ps(magnitude, _mm256_set1_ps(0x1p-6F))),
                         _mm256_set1_epi32(0x7F800000));
    __m256i addend = _mm256_add_epi32(power, _mm256_set1_epi32(20 << 23));
    __m256i significand =
        _mm256_sub_epi32(_mm256_castps_si256(magnitude + _mm256_castsi256_ps(addend)), addend);
    __m256i exponent = _mm256_sub_epi32(_mm256_srli_epi32(power, 20), _mm256_set1_epi32(121 << 3));
    return _mm256_or_si256(_mm256_add_epi32(exponent, significand),
                           _mm256_srli_epi32(_mm256_castps_si256(_mm256_and_ps(values, sign)), 24));
}

AVX2 static void encode_e4m3(uint8_t *codes, const float *src, size_t count, float factor) {
    for (; count >= 32; count -= 32, src += 32, codes += 32) {
        __m256i low = _mm256_packus_epi32(round_to_e4m3(_mm256_loadu_ps(src) * factor),
                                          round_to_e4m3(_mm256_loadu_ps(src + 8) * factor));
        __m256i high = _mm256_packus_epi32(round_to_e4m3(_mm256_loadu_ps(src + 16) * factor),
                                           round_to_e4m3(_mm256_loadu_ps(src + 24) * factor));
        store_32((char *)codes,
                 _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high),
                                             _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    if (count > 0)
        rs_plain_loops.encode_e4m3(codes, src, count, factor);
}

AVX2 static uint32_t largest_magnitude(const float *src, size_t count) {
    __m256i most = _mm256_setzero_si256();
    for (; count >= 8; count -= 8, src += 8)
        most = _mm256_max_epi32(
            most, _mm256_and_si256(load_32((const char *)src), _mm256_set1_epi32(0x7FFFFFFF)));
    float lanes[8];
    store_32((char *)lanes, most);
    uint32_t of_lanes = rs_plain_loops.largest_magnitude(lanes, 8);
    uint32_t of_tail = rs_plain_loops.largest_magnitude(src, count);
    return of_lanes > of_tail ? of_lanes : of_tail;
}

/* ---- Sums. ---- */

AVX2 static void add_scaled(double *sums, const float *src, size_t count, double factor) {
    for (; count >= 4; count -= 4, src += 4, sums += 4)
        _mm256_storeu_pd(sums, _mm256_loadu_pd(sums) + _mm256_cvtps_pd(_mm_loadu_ps(src)) * factor);
    rs_plain_loops.add_scaled(sums, src, count, factor);
}

AVX2 static void divide(char *dst, const double *sums, size_t count, double total) {
    /* A power of two has an exact reciprocal, and a product is several times as fast. */
    bool is_power = rs_load_bits((const char *)&total, 8) << 12 == 0;
    double reciprocal = 1 / total;
    for (; is_power && count >= 4; count -= 4, sums += 4, dst += 16)
        _mm_storeu_si128((__m128i_u *)dst,
                         _mm_castps_si128(_mm256_cvtpd_ps(_mm256_loadu_pd(sums) * reciprocal)));
    for (; count >= 4; count -= 4, sums += 4, dst += 16)
        _mm_storeu_si128((__m128i_u *)dst,
                         _mm_castps_si128(_mm256_cvtpd_ps(_mm256_loadu_pd(sums) / total)));
    rs_plain_loops.divide(dst, sums, count, total);
}

/* Up to 4 rows by 16 columns. Eight chains at once hide the latency of a fused multiply-add. */
AVX2 RS_INLINE void add_panel(float *sums, size_t stride, size_t rows, const float *left,
                              const float *right, const rs_product *p) {
    __m256 dots[4][2] = {0};
    for (size_t k = 0; k < p->rank; k++, right += p->right_stride) {
        __m256 low = _mm256_loadu_ps(right);
        __m256 high = _mm256_loadu_ps(right + 8);
#pragma GCC unroll 4
        for (size_t row = 0; row < rows; row++) {
            __m256 factor = _mm256_set1_ps(left[row * p->left_stride + k]);
            dots[row][0] = _mm256_fmadd_ps(factor, low, dots[row][0]);
            dots[row][1] = _mm256_fmadd_ps(factor, high, dots[row][1]);
        }
    }
#pragma GCC unroll 4
    for (size_t row = 0; row < rows; row++, sums += stride) {
        _mm256_storeu_ps(sums, _mm256_loadu_ps(sums) + dots[row][0] * p->scale);
        _mm256_storeu_ps(sums + 8, _mm256_loadu_ps(sums + 8) + dots[row][1] * p->scale);
    }
}

AVX2 static void add_product(float *sums, size_t stride, size_t rows, size_t cols, rs_product p) {
    for (; cols >= 16; cols -= 16, sums += 16, p.right += 16) {
        size_t row = 0;
        for (; row + 4 <= rows; row += 4)
            add_panel(sums + row * stride, stride, 4, p.left + row * p.left_stride, p.right, &p);
        for (; row < rows; row++)
            add_panel(sums + row * stride, stride, 1, p.left + row * p.left_stride, p.right, &p);
    }
    rs_plain_loops.add_product(sums, stride, rows, cols, p);
}

/* ---- Transposition. ---- */

/* Interleaves each of the first `side` / 2 vectors with its partner in the second half. Doing so
 * log2(side) times transposes the (side, side) square that each 16-byte lane holds. */
AVX2 RS_INLINE void interleave(__m256i *rows, size_t side) {
    __m256i mixed[8];
    for (size_t i = 0; i < side / 2; i++) {
        __m256i a = rows[i];
        __m256i b = rows[i + side / 2];
        mixed[2 * i] = side == 8 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
        mixed[2 * i + 1] = side == 8 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
    }
    for (size_t i = 0; i < side; i++)
        rows[i] = mixed[i];
}

/* dst (side, 2 * side) = src (2 * side, side), where `side` elements are 16 bytes. */
AVX2 RS_INLINE void transpose_square(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                                     size_t side) {
    __m256i rows[8];
    for (size_t i = 0; i < side; i++)
        rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(src + i * src_pitch)),
                                          load_16(src + (i + side) * src_pitch), 1);
    interleave(rows, side);
    interleave(rows, side);
    if (side == 8)
        interleave(rows, side);
    for (size_t i = 0; i < side; i++)
        store_32(dst + i * dst_pitch, rows[i]);
}

/* The hardware does not foresee short runs that lie far apart. Four squares side by side share
 * 2 * side cache lines, so each asks for a quarter of the lines that lie below them. */
AVX2 RS_INLINE void prefetch_below(const char *src, size_t src_pitch, size_t row, size_t square,
                                   size_t side) {
    size_t first_row = row + PREFETCHED_ROWS + square % 4 * side / 2;
    for (size_t i = 0; i < side / 2; i++)
        rs_prefetch(src, (first_row + i) * src_pitch + square / 4 * RS_CACHE_LINE);
}

AVX2 RS_INLINE void transpose(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                              size_t rows, size_t cols, size_t size) {
    size_t side = 16 / size;
    size_t whole_rows = rows - rows % (2 * side);
    size_t whole_cols = cols - cols % side;
    for (size_t row = 0; row < whole_rows; row += 2 * side) {
        for (size_t col = 0; col < whole_cols; col += side) {
            prefetch_below(src, src_pitch, row, col / side, side);
            transpose_square(dst + col * dst_pitch + row * size, dst_pitch,
                             src + row * src_pitch + col * size, src_pitch, side);
        }
    }
    if (whole_cols < cols)
        rs_transpose_sized(dst + whole_cols * dst_pitch, dst_pitch, src + whole_cols * size,
                           src_pitch, whole_rows, cols - whole_cols, size);
    if (whole_rows < rows)
        rs_transpose_sized(dst + whole_rows * size, dst_pitch, src + whole_rows * src_pitch,
                           src_pitch, rows - whole_rows, cols, size);
}

AVX2 static void transpose_2(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                             size_t rows, size_t cols) {
    transpose(dst, dst_pitch, src, src_pitch, rows, cols, 2);
}

AVX2 static void transpose_4(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                             size_t rows, size_t cols) {
    transpose(dst, dst_pitch, src, src_pitch, rows, cols, 4);
}

AVX2 static void stream(char *dst, size_t dst_pitch, const char *src, size_t src_pitch, size_t rows,
                        size_t bytes) {
    for (size_t row = 0; row < rows; row++, dst += dst_pitch, src += src_pitch) {
        size_t at = rs_min(-(uintptr_t)dst % RS_CACHE_LINE, bytes);
        if (at > 0) {
            rs_prefetch_line(dst, rows * dst_pitch);
            memcpy(dst, src, at);
        }
        for (; at + RS_CACHE_LINE <= bytes; at += RS_CACHE_LINE) {
            _mm256_stream_si256((__m256i *)(dst + at), load_32(src + at));
            _mm256_stream_si256((__m256i *)(dst + at + 32), load_32(src + at + 32));
        }
        if (at < bytes) {
            rs_prefetch_line(dst, rows * dst_pitch + at);
            memcpy(dst + at, src + at, bytes - at);
        }
    }
}

/* ---- Hashing and random values, vectorised by the compiler. ---- */

AVX2 static uint64_t hash(const char *src, size_t size, size_t count, rs_sequence indices) {
    return rs_hash_portable(src, size, count, indices);
}

AVX2 static void randomize(char *dst, size_t count, rs_sequence seeds, float low, float range) {
    rs_randomize_portable(dst, count, seeds, low, range);
}

AVX2 static void fold(char *dst, const char *src, size_t rounds) {
    rs_fold_portable(dst, src, rounds);
}

const rs_loops rs_avx2_loops = {
    .name = "avx2",
    .is_usable = has_avx2,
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
    .fold_beats_isal = true,
};

#endif
