/* Loops in plain C that are compiled into their callers, so that each copy gets a constant element
 * size, and is vectorised for its caller's instruction set. */
#ifndef RS_COPY_PORTABLE_H
#define RS_COPY_PORTABLE_H

#include "loops.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Checkpoints are little-endian, and their elements are used as they lie"
#endif

#define RS_INLINE static inline __attribute__((always_inline))

#define RS_CACHE_LINE 64

#define RS_LOOK_AHEAD_BYTES 4096 /* how far a loop that streams from memory prefetches */

/* Asks for the line of the byte at base + offset. The address may lie outside any object. */
RS_INLINE void rs_prefetch_line(const char *base, size_t offset) {
    uintptr_t address = (uintptr_t)base + offset;
    __builtin_prefetch((const void *)address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
}

/* Asks for the line in which the RS_CACHE_LINE bytes at base + offset end: of an unaligned run's
 * lines, the first came with the run before it. */
RS_INLINE void rs_prefetch(const char *base, size_t offset) {
    rs_prefetch_line(base, offset + RS_CACHE_LINE - 1);
}

/* Orders the stores of a stream loop before all later ones, such as those that start a write. */
RS_INLINE void rs_end_streaming(void) {
#ifdef __x86_64__
    __builtin_ia32_sfence();
#endif
}

static const float rs_e2m1_values[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                         -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/* An element's bits, zero-extended. Whole integers are loaded because those loads vectorise. */
RS_INLINE uint64_t rs_load_bits(const char *element, size_t size) {
    uint16_t two;
    uint32_t four;
    uint64_t eight;
    switch (size) {
    case 1:
        return (unsigned char)*element;
    case 2:
        memcpy(&two, element, sizeof two);
        return two;
    case 4:
        memcpy(&four, element, sizeof four);
        return four;
    default:
        memcpy(&eight, element, sizeof eight);
        return eight;
    }
}

RS_INLINE void rs_transpose_sized(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                                  size_t rows, size_t cols, size_t size) {
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            memcpy(dst + col * dst_pitch + row * size, src + row * src_pitch + col * size, size);
}

RS_INLINE uint64_t rs_hash_sized(const char *src, size_t size, size_t count, rs_sequence indices) {
    uint64_t sum = 0;
    uint64_t index = indices.first;
    for (size_t i = 0; i < count; i++, index += indices.step)
        sum += rs_mix(rs_mix(index) + rs_load_bits(src + i * size, size));
    return sum;
}

RS_INLINE uint64_t rs_hash_portable(const char *src, size_t size, size_t count,
                                    rs_sequence indices) {
    switch (size) {
    case 1:
        return rs_hash_sized(src, 1, count, indices);
    case 2:
        return rs_hash_sized(src, 2, count, indices);
    case 4:
        return rs_hash_sized(src, 4, count, indices);
    default:
        return rs_hash_sized(src, 8, count, indices);
    }
}

RS_INLINE void rs_randomize_portable(char *dst, size_t count, rs_sequence seeds, float low,
                                     float range) {
    uint64_t seed = seeds.first;
    for (size_t i = 0; i < count; i++, seed += seeds.step) {
        float fraction = (float)(int32_t)(rs_mix(seed) >> 40) * 0x1p-24F;
        float value = low + range * fraction;
        memcpy(dst + i * sizeof value, &value, sizeof value);
    }
}

/* CRC-32's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, also with x^256 in place of x. So
 * a word of 256 bits may be taken out of a message, if it is XORed into those that lie 145, 183,
 * 211 and 300 words later. */
typedef uint64_t rs_fold_word __attribute__((vector_size(32)));
#define RS_FOLD_WORDS (RS_FOLD_BYTES / sizeof(rs_fold_word))

/* Words [begin, end) of a round. `ring` has the last 300 words, each with what was XORed into it.
 */
RS_INLINE void rs_fold_span(rs_fold_word *ring, const char *src, size_t begin, size_t end) {
    const rs_fold_word *a = ring + (begin + 155) % RS_FOLD_WORDS;
    const rs_fold_word *b = ring + (begin + 117) % RS_FOLD_WORDS;
    const rs_fold_word *c = ring + (begin + 89) % RS_FOLD_WORDS;
#pragma GCC unroll 4
    for (size_t i = 0; i < end - begin; i++) {
        rs_fold_word word;
        memcpy(&word, src + (begin + i) * sizeof word, sizeof word);
        ring[begin + i] ^= word ^ a[i] ^ b[i] ^ c[i];
    }
}

RS_INLINE void rs_fold_portable(char *dst, const char *src, size_t rounds) {
    rs_fold_word ring[RS_FOLD_WORDS] = {0};
    for (size_t round = 0; round < rounds; round++, src += RS_FOLD_BYTES) {
        rs_fold_span(ring, src, 0, 145);
        rs_fold_span(ring, src, 145, 183);
        rs_fold_span(ring, src, 183, 211);
        rs_fold_span(ring, src, 211, RS_FOLD_WORDS);
    }
    for (size_t i = 0; i < 211; i++) {
        ring[i] ^= ring[i + 89];
        if (i < 183)
            ring[i] ^= ring[i + 117];
        if (i < 145)
            ring[i] ^= ring[i + 155];
    }
    memcpy(dst, ring, RS_FOLD_BYTES);
}

#endif
