#include "crc_copy.h"

#ifdef __x86_64__

#include "base/size.h"
#include "lanes_avx512.h"

#define AVX __attribute__((target("avx,pclmul")))
#define AVX2 __attribute__((target("avx2,vpclmulqdq")))
#define AVX512 __attribute__((target("avx512f,vpclmulqdq")))

/* AVX-512 marks the processors that start a narrow product in every cycle. On older ones, copying
 * and then folding without products is faster. */
static bool has_fast_narrow_products(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("pclmul");
}

static bool has_avx2_products(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
}

static bool has_avx512_products(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
}

static __m128i factors_of(rs_crc_leap leap) {
    return _mm_set_epi64x((int64_t)leap.high, (int64_t)leap.low);
}

/* Asks for the stride that comes a page after the one at `at`, or a row after it if rows are
 * shorter. The processor's own prefetching stops at the end of each page and of each row. */
RS_INLINE void look_ahead(const char *row, size_t at, size_t stride, size_t row_bytes,
                          size_t pitch) {
    size_t ahead = at + rs_min(row_bytes, RS_LOOK_AHEAD_BYTES);
    if (ahead >= row_bytes)
        ahead += pitch - row_bytes;
#pragma GCC unroll 4
    for (size_t line = 0; line < stride; line += RS_CACHE_LINE)
        rs_prefetch(row, ahead + line);
}

AVX static void copy_avx(char *folded, const rs_rows *rows, rs_crc_leap along, rs_crc_leap down) {
    __m128i sums[RS_CRC_NARROW_STRIDE / sizeof(__m128i)];
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        sums[i] = _mm_loadu_si128((const __m128i_u *)folded + i);
    size_t bytes = rows->bytes;
    bool copies = rows->dst != rows->src;
    for (size_t row = 0; row < rows->count; row++) {
        const char *src = rows->src + row * rows->src_pitch;
        char *dst = rows->dst + row * rows->dst_pitch;
        __m128i factors = factors_of(down);
        for (size_t at = 0; at < bytes; at += RS_CRC_NARROW_STRIDE) {
            if (copies) {
                look_ahead(src, at, RS_CRC_NARROW_STRIDE, bytes, rows->src_pitch);
                look_ahead(dst, at, RS_CRC_NARROW_STRIDE, bytes, rows->dst_pitch);
            }
#pragma GCC unroll 8
            for (size_t i = 0; i < sizeof sums / sizeof *sums; i++) {
                __m128i words = _mm_loadu_si128((const __m128i_u *)(src + at) + i);
                if (copies)
                    _mm_storeu_si128((__m128i_u *)(dst + at) + i, words);
                sums[i] = words ^ _mm_clmulepi64_si128(sums[i], factors, 0x00) ^
                          _mm_clmulepi64_si128(sums[i], factors, 0x11);
            }
            factors = factors_of(along);
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        _mm_storeu_si128((__m128i_u *)folded + i, sums[i]);
}

AVX2 static void copy_avx2(char *folded, const rs_rows *rows, rs_crc_leap along, rs_crc_leap down) {
    __m256i sums[RS_CRC_WIDE_STRIDE / sizeof(__m256i)];
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        sums[i] = _mm256_loadu_si256((const __m256i_u *)folded + i);
    size_t bytes = rows->bytes;
    bool copies = rows->dst != rows->src;
    for (size_t row = 0; row < rows->count; row++) {
        const char *src = rows->src + row * rows->src_pitch;
        char *dst = rows->dst + row * rows->dst_pitch;
        __m256i factors = _mm256_broadcastsi128_si256(factors_of(down));
        for (size_t at = 0; at < bytes; at += RS_CRC_WIDE_STRIDE) {
            if (copies) {
                look_ahead(src, at, RS_CRC_WIDE_STRIDE, bytes, rows->src_pitch);
                look_ahead(dst, at, RS_CRC_WIDE_STRIDE, bytes, rows->dst_pitch);
            }
#pragma GCC unroll 8
            for (size_t i = 0; i < sizeof sums / sizeof *sums; i++) {
                __m256i words = _mm256_loadu_si256((const __m256i_u *)(src + at) + i);
                if (copies)
                    _mm256_storeu_si256((__m256i_u *)(dst + at) + i, words);
                sums[i] = words ^ _mm256_clmulepi64_epi128(sums[i], factors, 0x00) ^
                          _mm256_clmulepi64_epi128(sums[i], factors, 0x11);
            }
            factors = _mm256_broadcastsi128_si256(factors_of(along));
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        _mm256_storeu_si256((__m256i_u *)folded + i, sums[i]);
}

AVX512 static void copy_avx512(char *folded, const rs_rows *rows, rs_crc_leap along,
                               rs_crc_leap down) {
    __m512i sums[RS_CRC_WIDE_STRIDE / sizeof(__m512i)];
#pragma GCC unroll 4
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        sums[i] = _mm512_loadu_si512(folded + i * sizeof *sums);
    size_t bytes = rows->bytes;
    bool copies = rows->dst != rows->src;
    for (size_t row = 0; row < rows->count; row++) {
        const char *src = rows->src + row * rows->src_pitch;
        char *dst = rows->dst + row * rows->dst_pitch;
        __m512i factors = _mm512_broadcast_i32x4(factors_of(down));
        for (size_t at = 0; at < bytes; at += RS_CRC_WIDE_STRIDE) {
            if (copies) {
                look_ahead(src, at, RS_CRC_WIDE_STRIDE, bytes, rows->src_pitch);
                look_ahead(dst, at, RS_CRC_WIDE_STRIDE, bytes, rows->dst_pitch);
            }
#pragma GCC unroll 4
            for (size_t i = 0; i < sizeof sums / sizeof *sums; i++) {
                __m512i words = _mm512_loadu_si512(src + at + i * sizeof words);
                if (copies)
                    _mm512_storeu_si512(dst + at + i * sizeof words, words);
                sums[i] = words ^ _mm512_clmulepi64_epi128(sums[i], factors, 0x00) ^
                          _mm512_clmulepi64_epi128(sums[i], factors, 0x11);
            }
            factors = _mm512_broadcast_i32x4(factors_of(along));
        }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        _mm512_storeu_si512(folded + i * sizeof *sums, sums[i]);
}

/* `lines` is a constant: the cache lines of a row. */
AVX512 RS_INLINE void transpose_lines(__m512i *sums, const rs_rows *rows, __m512i factors,
                                      size_t lines) {
    size_t dst_pitch = rows->dst_pitch;
    size_t src_step = rows->src_step;
    for (size_t row = 0; row < rows->count; row += RS_LANES) {
        const char *src = rows->src + row * sizeof(float);
#pragma GCC unroll 4
        for (size_t line = 0; line < lines; line++) {
            char *dst = rows->dst + row * dst_pitch + line * RS_CACHE_LINE;
            __m512i lanes[RS_LANES];
#pragma GCC unroll 16
            for (size_t i = 0; i < RS_LANES; i++, src += src_step)
                lanes[i] = _mm512_loadu_si512(src);
            rs_transpose_lanes(lanes);
#pragma GCC unroll 16
            for (size_t i = 0; i < RS_LANES; i++, dst += dst_pitch) {
                __m512i *sum = &sums[(i * lines + line) % 4];
                _mm512_stream_si512((__m512i *)dst, lanes[i]);
                *sum = lanes[i] ^ _mm512_clmulepi64_epi128(*sum, factors, 0x00) ^
                       _mm512_clmulepi64_epi128(*sum, factors, 0x11);
            }
        }
    }
}

AVX512 static void transpose_avx512(char *folded, const rs_rows *rows, rs_crc_leap down) {
    __m512i sums[RS_CRC_WIDE_STRIDE / sizeof(__m512i)];
    __m512i factors = _mm512_broadcast_i32x4(factors_of(down));
#pragma GCC unroll 4
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        sums[i] = _mm512_loadu_si512(folded + i * sizeof *sums);
    if (rows->bytes == RS_CRC_WIDE_STRIDE)
        transpose_lines(sums, rows, factors, 4);
    else
        transpose_lines(sums, rows, factors, 2);
#pragma GCC unroll 4
    for (size_t i = 0; i < sizeof sums / sizeof *sums; i++)
        _mm512_storeu_si512(folded + i * sizeof *sums, sums[i]);
}

#endif

const rs_crc_copier rs_crc_copiers[] = {
#ifdef __x86_64__
    {.is_usable = has_avx512_products,
     .loop = copy_avx512,
     .transpose = transpose_avx512,
     .stride = RS_CRC_WIDE_STRIDE},
    {.is_usable = has_avx2_products, .loop = copy_avx2, .stride = RS_CRC_WIDE_STRIDE},
    {.is_usable = has_fast_narrow_products, .loop = copy_avx, .stride = RS_CRC_NARROW_STRIDE},
#endif
    {0},
};
