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

/* Asks for the line in which the RS_CACHE_LINE bytes at base + offset end: of an unaligned run's
 * lines, the first came with the run before it. The address may lie outside any object. */
RS_INLINE void rs_prefetch(const char *base, size_t offset) {
    uintptr_t address = (uintptr_t)base + offset + RS_CACHE_LINE - 1;
    __builtin_prefetch((const void *)address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
}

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

#endif
