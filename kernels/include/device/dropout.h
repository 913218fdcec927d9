/* Dropout masks are functions of a key and an element's place in the whole batch. They need no
 * state and no storage, and do not depend on the device or on how the batch is divided. */
#ifndef RS_DEVICE_DROPOUT_H
#define RS_DEVICE_DROPOUT_H

#include "copy/matrix.h"

typedef struct rs_dropout {
    float rate; /* below 1; at 0 nothing is dropped */
    uint64_t key;
    uint64_t first_row; /* the place of the matrix's first row in the whole batch */
} rs_dropout;

#define RS_NO_DROPOUT ((rs_dropout){0})

/* The mask of one row. */
typedef struct rs_mask {
    uint32_t offset;
    uint32_t flip;
    uint32_t threshold; /* an element whose noise is below this is dropped */
    float scale;        /* of those that are kept */
} rs_mask;

/* Odd multipliers that scatter a 32-bit counter: those of MurmurHash3's finaliser. */
#define RS_NOISE_FIRST 0x85EBCA6BU
#define RS_NOISE_SECOND 0xC2B2AE35U

RS_ANYWHERE static inline rs_mask rs_dropout_mask(rs_dropout dropout, uint64_t row,
                                                  uint64_t stream) {
    uint64_t key = rs_mix(rs_mix(dropout.key + stream) + dropout.first_row + row);
    return (rs_mask){(uint32_t)key, (uint32_t)(key >> 32), (uint32_t)(dropout.rate * 0x1p32),
                     1 / (1 - dropout.rate)};
}

/* What an element is multiplied by. */
RS_ANYWHERE static inline float rs_mask_factor(rs_mask mask, uint32_t col) {
    uint32_t noise = col + mask.offset;
    noise = (noise ^ (noise >> 16)) * RS_NOISE_FIRST ^ mask.flip;
    noise = (noise ^ (noise >> 13)) * RS_NOISE_SECOND;
    return (noise ^ (noise >> 16)) < mask.threshold ? 0 : mask.scale;
}

#endif
