#include "crc_copy.h"

#ifdef __x86_64__

#include "base/size.h"
#include "lanes_avx512.h"

#define AVX __attribute__((target("avx,pclmul")))
#define AVX2 __attribute__((target("avx2,vpclmulqdq")))
#define AVX512 __attribute__((target("avx512f,avx512bw,vpclmulqdq")))

/* AVX-512 marks the processors that start a narrow product in every cycle. On older ones, copying
 * and then folding without products is faster. */
static bool has_fast_narrow_products(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("pclmul");
}

static bool has_avx2_products(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
}

static bool has_avx512_products(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("vpclmulqdq");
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

/* What up to 16 rows have in one cache line each. */
typedef struct line_span {
    char *dst;       /* the first row's line */
    const char *src; /* the first row's element `first` */
    size_t rows;
    size_t first; /* a line's elements [first, end) belong to the row */
    size_t end;
} line_span;

/* The same element of each row's line, or zeros if it is not the row's. */
AVX512 RS_INLINE __m512i load_across(line_span span, size_t element, size_t src_step) {
    if (element < span.first || element >= span.end)
        return _mm512_setzero_si512();
    return _mm512_maskz_loadu_epi32((1U << span.rows) - 1,
                                    span.src + (element - span.first) * src_step);
}

/* Fills the lines with elements of `size` bytes, and folds them into `sum`. Those of bf16 are
 * rounded and paired first, so that they too move as 32-bit lanes. A partial line cannot be
 * streamed, so the one that the next 16 rows need is prefetched. */
AVX512 RS_INLINE __m512i transpose_span(line_span span, const rs_rows *rows, __m512i sum,
                                        __m512i factors, size_t size) {
    size_t src_step = rows->src_step;
    size_t dst_pitch = rows->dst_pitch;
    __m512i lanes[RS_LANES];
#pragma GCC unroll 16
    for (size_t i = 0; i < RS_LANES; i++) {
        lanes[i] = load_across(span, i * 4 / size, src_step);
        if (size == 2)
            lanes[i] = _mm512_mask_blend_epi16(
                0xAAAAAAAA, _mm512_srli_epi32(rs_round_to_bf16(lanes[i]), 16),
                rs_round_to_bf16(load_across(span, 2 * i + 1, src_step)));
    }
    rs_transpose_lanes(lanes);
    size_t bytes = (span.end - span.first) * size;
    __mmask64 mask = UINT64_MAX >> (RS_CACHE_LINE - bytes) << span.first * size;
#pragma GCC unroll 16
    for (size_t i = 0; i < RS_LANES; i++) {
        if (i >= span.rows)
            break;
        char *line = span.dst + i * dst_pitch;
        if (bytes == RS_CACHE_LINE) {
            _mm512_stream_si512((__m512i *)line, lanes[i]);
        } else {
            rs_prefetch_line(line, RS_LANES * dst_pitch);
            _mm512_mask_storeu_epi8(line, mask, lanes[i]);
        }
        sum = lanes[i] ^ _mm512_clmulepi64_epi128(sum, factors, 0x00) ^
              _mm512_clmulepi64_epi128(sum, factors, 0x11);
    }
    return sum;
}

/* `size` is a constant. Whole spans, the usual ones, get a copy of the code without tests. */
AVX512 RS_INLINE void transpose_sized(char *folded, const rs_rows *rows, __m512i factors,
                                      size_t size) {
    size_t before = (uintptr_t)rows->dst % RS_CACHE_LINE;
    size_t end = before + rows->bytes;
    for (size_t row = 0; row < rows->count; row += RS_LANES) {
        for (size_t at = 0; at < end; at += RS_CACHE_LINE) {
            size_t first = rs_max(at, before);
            line_span span = {.dst = rows->dst + row * rows->dst_pitch + at - before,
                              .src = rows->src + row * sizeof(float) +
                                     (first - before) / size * rows->src_step,
                              .rows = rs_min(rows->count - row, RS_LANES),
                              .first = (first - at) / size,
                              .end = rs_min(end - at, RS_CACHE_LINE) / size};
            line_span whole = {
                .dst = span.dst, .src = span.src, .rows = RS_LANES, .end = RS_CACHE_LINE / size};
            __m512i sum = _mm512_loadu_si512(folded + at);
            if (span.rows == whole.rows && span.end - span.first == whole.end)
                sum = transpose_span(whole, rows, sum, factors, size);
            else
                sum = transpose_span(span, rows, sum, factors, size);
            _mm512_storeu_si512(folded + at, sum);
        }
    }
}

AVX512 static void transpose_avx512(char *folded, const rs_rows *rows, rs_crc_leap down) {
    __m512i factors = _mm512_broadcast_i32x4(factors_of(down));
    if (rows->dst_dtype == rows->src_dtype)
        transpose_sized(folded, rows, factors, 4);
    else
        transpose_sized(folded, rows, factors, 2);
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
