/* Loops for AVX-512. Those for AVX2 take the tails, and the work that waits for memory anyway. */
#include "portable.h"

#ifdef __x86_64__

#include "lanes_avx512.h"

#define AVX512 __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))

#define PANEL_ROWS 8

static bool has_avx512(void) {
    return rs_avx2_loops.is_usable() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
}

/* The mask of a vector's first bytes, from 1 to all. */
AVX512 RS_INLINE __mmask64 first_bytes(size_t count) {
    return UINT64_MAX >> (RS_CACHE_LINE - count) % RS_CACHE_LINE;
}

/* ---- Casts. ---- */

AVX512 RS_INLINE __m512i widened(const char *src) {
    return _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i_u *)src)), 16);
}

AVX512 static void widen_bf16(char *dst, const char *src, size_t count) {
    for (; count >= 32; count -= 32, src += 64, dst += 128) {
        rs_prefetch(src, RS_LOOK_AHEAD_BYTES);
        _mm512_storeu_si512(dst, widened(src));
        _mm512_storeu_si512(dst + 64, widened(src + 32));
    }
    if (count > 0)
        rs_avx2_loops.widen_bf16(dst, src, count);
}

AVX512 static void narrow_bf16(char *dst, const char *src, size_t count) {
    static const uint16_t high_halves[32] = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                             23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                             45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    __m512i order = _mm512_loadu_si512(high_halves);
    for (; count >= 32; count -= 32, src += 128, dst += 64) {
        rs_prefetch(src, RS_LOOK_AHEAD_BYTES);
        rs_prefetch(src, RS_LOOK_AHEAD_BYTES + RS_CACHE_LINE);
        rs_prefetch(dst, RS_LOOK_AHEAD_BYTES / 2);
        _mm512_storeu_si512(
            dst, _mm512_permutex2var_epi16(rs_round_to_bf16(_mm512_loadu_si512(src)), order,
                                           rs_round_to_bf16(_mm512_loadu_si512(src + 64))));
    }
    if (count > 0)
        rs_avx2_loops.narrow_bf16(dst, src, count);
}

static void widen_f16(char *dst, const char *src, size_t count) {
    rs_avx2_loops.widen_f16(dst, src, count);
}

static void narrow_f16(char *dst, const char *src, size_t count) {
    rs_avx2_loops.narrow_f16(dst, src, count);
}

/* ---- Quantising, by the methods that loops_avx2.c explains. ---- */

AVX512 static void decode_e4m3(float *dst, const uint8_t *codes, size_t count, float scale) {
    for (; count >= 32; count -= 32, codes += 32, dst += 32) {
        rs_prefetch_line((const char *)codes, RS_LOOK_AHEAD_BYTES);
        __m512i shifted = _mm512_slli_epi16(
            _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i_u *)codes)), 7);
        __m512i halves = _mm512_and_si512(shifted, _mm512_set1_epi16((short)0xBF80));
        __mmask32 is_nan = _mm512_cmpeq_epi16_mask(
            _mm512_and_si512(shifted, _mm512_set1_epi16(0x3F80)), _mm512_set1_epi16(0x3F80));
        halves = _mm512_mask_add_epi16(halves, is_nan, halves, _mm512_set1_epi16(0x4000));
        _mm512_storeu_ps(dst, _mm512_cvtph_ps(_mm512_castsi512_si256(halves)) * 256 * scale);
        _mm512_storeu_ps(dst + RS_LANES,
                         _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)) * 256 * scale);
    }
    if (count > 0)
        rs_avx2_loops.decode_e4m3(dst, codes, count, scale);
}

static void decode_e2m1(float *dst, const uint8_t *codes, size_t count, float scale) {
    rs_avx2_loops.decode_e2m1(dst, codes, count, scale);
}

AVX512 static void decode_e2m1_across(float *dst, const char *words, unsigned shift,
                                      const float *scales, size_t count) {
    __m512 values = _mm512_loadu_ps(rs_e2m1_values);
    for (; count >= RS_LANES; count -= RS_LANES, words += 64, scales += RS_LANES, dst += RS_LANES) {
        __m512i lanes = _mm512_srlv_epi32(_mm512_loadu_si512(words), _mm512_set1_epi32((int)shift));
        _mm512_storeu_ps(dst, _mm512_permutexvar_ps(lanes, values) * _mm512_loadu_ps(scales));
    }
    if (count > 0)
        rs_avx2_loops.decode_e2m1_across(dst, words, shift, scales, count);
}

AVX512 static void encode_e4m3(uint8_t *codes, const float *src, size_t count, float factor) {
    for (; count >= RS_LANES; count -= RS_LANES, src += RS_LANES, codes += RS_LANES) {
        __m512 values = _mm512_loadu_ps(src) * factor;
        __m512 magnitude = _mm512_min_ps(_mm512_abs_ps(values), _mm512_set1_ps(RS_E4M3_LARGEST));
        __m512i power =
            _mm512_and_si512(_mm512_castps_si512(_mm512_max_ps(magnitude, _mm512_set1_ps(0x1p-6F))),
                             _mm512_set1_epi32(0x7F800000));
        /* Only the low byte of each lane counts, and that of the addend is 0. */
        __m512 addend = _mm512_castsi512_ps(_mm512_add_epi32(power, _mm512_set1_epi32(20 << 23)));
        __m512i exponent =
            _mm512_sub_epi32(_mm512_srli_epi32(power, 20), _mm512_set1_epi32(121 << 3));
        __m512i code = _mm512_add_epi32(exponent, _mm512_castps_si512(magnitude + addend));
        __m512i sign = _mm512_and_si512(_mm512_srli_epi32(_mm512_castps_si512(values), 24),
                                        _mm512_set1_epi32(0x80));
        _mm_storeu_si128((__m128i_u *)codes, _mm512_cvtepi32_epi8(_mm512_or_si512(code, sign)));
    }
    if (count > 0)
        rs_avx2_loops.encode_e4m3(codes, src, count, factor);
}

static uint32_t largest_magnitude(const float *src, size_t count) {
    return rs_avx2_loops.largest_magnitude(src, count);
}

/* ---- Sums. ---- */

static void add_scaled(double *sums, const float *src, size_t count, double factor) {
    rs_avx2_loops.add_scaled(sums, src, count, factor);
}

static void divide(char *dst, const double *sums, size_t count, double total) {
    rs_avx2_loops.divide(dst, sums, count, total);
}

/* PANEL_ROWS rows by two vectors. */
AVX512 RS_INLINE void add_panel(float *sums, size_t stride, const float *right,
                                const rs_product *p) {
    __m512 dots[PANEL_ROWS][2];
#pragma GCC unroll 8
    for (size_t row = 0; row < PANEL_ROWS; row++)
        dots[row][0] = dots[row][1] = _mm512_setzero_ps();
    for (size_t k = 0; k < p->rank; k++, right += p->right_stride) {
        __m512 low = _mm512_loadu_ps(right);
        __m512 high = _mm512_loadu_ps(right + RS_LANES);
#pragma GCC unroll 8
        for (size_t row = 0; row < PANEL_ROWS; row++) {
            __m512 factor = _mm512_set1_ps(p->left[row * p->left_stride + k]);
            dots[row][0] = _mm512_fmadd_ps(factor, low, dots[row][0]);
            dots[row][1] = _mm512_fmadd_ps(factor, high, dots[row][1]);
        }
    }
#pragma GCC unroll 8
    for (size_t row = 0; row < PANEL_ROWS; row++, sums += stride) {
        _mm512_storeu_ps(sums, _mm512_loadu_ps(sums) + dots[row][0] * p->scale);
        _mm512_storeu_ps(sums + RS_LANES,
                         _mm512_loadu_ps(sums + RS_LANES) + dots[row][1] * p->scale);
    }
}

AVX512 static void add_product(float *sums, size_t stride, size_t rows, size_t cols, rs_product p) {
    size_t whole_cols = cols - cols % 32;
    for (; rows >= PANEL_ROWS; rows -= PANEL_ROWS, sums += PANEL_ROWS * stride) {
        for (size_t col = 0; col < whole_cols; col += 32)
            add_panel(sums + col, stride, p.right + col, &p);
        rs_product rest = p;
        rest.right += whole_cols;
        if (whole_cols < cols)
            rs_avx2_loops.add_product(sums + whole_cols, stride, PANEL_ROWS, cols % 32, rest);
        p.left += PANEL_ROWS * p.left_stride;
    }
    if (rows > 0)
        rs_avx2_loops.add_product(sums, stride, rows, cols, p);
}

/* ---- Transposition. A square has one cache line of each of its rows, so no line is needed again,
 * and it does no harm that rows a power of two apart evict each other. ---- */

AVX512 RS_INLINE __m512i load_row(const char *src, size_t pitch, size_t row, size_t rows,
                                  size_t bytes) {
    if (row >= rows)
        return _mm512_setzero_si512();
    return bytes == RS_CACHE_LINE ? _mm512_loadu_si512(src + row * pitch)
                                  : _mm512_maskz_loadu_epi8(first_bytes(bytes), src + row * pitch);
}

/* dst (cols, rows) = src (rows, cols), which is at most a square. Elements of 2 bytes are paired
 * with those of the next row, and then move as 32-bit lanes, half of the columns at a time. */
AVX512 RS_INLINE void transpose_square(char *dst, size_t dst_pitch, const char *src,
                                       size_t src_pitch, size_t rows, size_t cols, size_t size) {
    size_t halves = 4 / size;
#pragma GCC unroll 2
    for (size_t half = 0; half < halves; half++) {
        __m512i lanes[RS_LANES];
#pragma GCC unroll 16
        for (size_t i = 0; i < RS_LANES; i++) {
            lanes[i] = load_row(src, src_pitch, i * 4 / size, rows, cols * size);
            if (size == 4)
                continue;
            __m512i next = load_row(src, src_pitch, 2 * i + 1, rows, cols * size);
            lanes[i] = half ? _mm512_unpackhi_epi16(lanes[i], next)
                            : _mm512_unpacklo_epi16(lanes[i], next);
        }
        rs_transpose_lanes(lanes);
#pragma GCC unroll 16
        for (size_t i = 0; i < RS_LANES; i++) {
            size_t col = size == 4 ? i : i / 4 * 8 + half * 4 + i % 4;
            if (col < cols && rows * size == RS_CACHE_LINE)
                _mm512_storeu_si512(dst + col * dst_pitch, lanes[i]);
            else if (col < cols)
                _mm512_mask_storeu_epi8(dst + col * dst_pitch, first_bytes(rows * size), lanes[i]);
        }
    }
}

/* These are not inlined, since a loop around them would spend more on its many addresses than a
 * band's few squares cost. */
AVX512 __attribute__((noinline)) static void
whole_square(char *dst, size_t dst_pitch, const char *src, size_t src_pitch, size_t size) {
    if (size == 4)
        transpose_square(dst, dst_pitch, src, src_pitch, 16, 16, 4);
    else
        transpose_square(dst, dst_pitch, src, src_pitch, 32, 32, 2);
}

AVX512 __attribute__((noinline)) static void edge_square(char *dst, size_t dst_pitch,
                                                         const char *src, size_t src_pitch,
                                                         size_t rows, size_t cols, size_t size) {
    if (size == 4)
        transpose_square(dst, dst_pitch, src, src_pitch, rows, cols, 4);
    else
        transpose_square(dst, dst_pitch, src, src_pitch, rows, cols, 2);
}

/* The hardware does not foresee short runs that lie far apart, so each square asks for the one 32
 * rows below. A single column of squares comes from a caller that has it in the cache. */
AVX512 RS_INLINE void transpose(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                                size_t rows, size_t cols, size_t size) {
    size_t side = RS_CACHE_LINE / size;
    for (size_t row = 0; row < rows; row += side) {
        for (size_t col = 0; col < cols; col += side) {
            char *to = dst + col * dst_pitch + row * size;
            const char *from = src + row * src_pitch + col * size;
            for (size_t i = 0; cols > side && i < side; i++)
                rs_prefetch(from, (32 + i) * src_pitch);
            if (rows - row >= side && cols - col >= side)
                whole_square(to, dst_pitch, from, src_pitch, size);
            else
                edge_square(to, dst_pitch, from, src_pitch, rs_min(side, rows - row),
                            rs_min(side, cols - col), size);
        }
    }
}

AVX512 static void transpose_2(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                               size_t rows, size_t cols) {
    transpose(dst, dst_pitch, src, src_pitch, rows, cols, 2);
}

AVX512 static void transpose_4(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                               size_t rows, size_t cols) {
    transpose(dst, dst_pitch, src, src_pitch, rows, cols, 4);
}

/* The store is aligned, since even its masked bytes would fetch the next line. */
AVX512 RS_INLINE void copy_partial_line(char *dst, const char *src, size_t bytes, size_t ahead) {
    size_t before = (uintptr_t)dst % RS_CACHE_LINE;
    __mmask64 mask = first_bytes(bytes) << before;
    rs_prefetch_line(dst, ahead);
    _mm512_mask_storeu_epi8(dst - before, mask, _mm512_maskz_loadu_epi8(mask, src - before));
}

AVX512 static void stream(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                          size_t rows, size_t bytes) {
    for (size_t row = 0; row < rows; row++, dst += dst_pitch, src += src_pitch) {
        size_t at = rs_min(-(uintptr_t)dst % RS_CACHE_LINE, bytes);
        if (at > 0)
            copy_partial_line(dst, src, at, rows * dst_pitch);
        for (; at + RS_CACHE_LINE <= bytes; at += RS_CACHE_LINE)
            _mm512_stream_si512((__m512i *)(dst + at), _mm512_loadu_si512(src + at));
        if (at < bytes)
            copy_partial_line(dst + at, src + at, bytes - at, rows * dst_pitch);
    }
}

/* ---- Hashing and random values, vectorised by the compiler. ---- */

AVX512 static uint64_t hash(const char *src, size_t size, size_t count, rs_sequence indices) {
    return rs_hash_portable(src, size, count, indices);
}

AVX512 static void randomize(char *dst, size_t count, rs_sequence seeds, float low, float range) {
    rs_randomize_portable(dst, count, seeds, low, range);
}

static void fold(char *dst, const char *src, size_t rounds) {
    rs_avx2_loops.fold(dst, src, rounds);
}

const rs_loops rs_avx512_loops = {
    .name = "avx512",
    .is_usable = has_avx512,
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

#endif
