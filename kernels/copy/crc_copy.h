/* Loops that copy rows and fold their CRC-32 in the same pass, with carry-less products. */
#ifndef RS_COPY_CRC_COPY_H
#define RS_COPY_CRC_COPY_H

#include "copy/crc.h"

#define RS_CRC_WIDE_STRIDE 256
#define RS_CRC_NARROW_STRIDE 128

/* The two halves of 16 bytes, times these, have the same term a certain distance later. */
typedef struct rs_crc_leap {
    uint64_t low;
    uint64_t high;
} rs_crc_leap;

/* Copies rows of whole strides, unless `dst` is `src`. `folded` is the stride of bytes that has the
 * same term as all rows so far, in the place of the last; it starts as zeros. `along` leaps one
 * stride, and `down` from the last stride of a row to the first of the next. */
typedef void rs_crc_copy_loop(char *folded, const rs_rows *rows, rs_crc_leap along,
                              rs_crc_leap down);

/* The same from a transposed source of 4-byte elements, which are copied, or rounded from fp32 to
 * bf16. All rows start at the same element of a cache line, and their lines make at most a stride.
 * `folded` stands for those whole lines, with zeros around the row, and `down` leaps one row. */
typedef void rs_crc_transpose_loop(char *folded, const rs_rows *rows, rs_crc_leap down);

typedef struct rs_crc_copier {
    bool (*is_usable)(void);
    rs_crc_copy_loop *loop;
    rs_crc_transpose_loop *transpose; /* or NULL */
    size_t stride;                    /* bytes */
} rs_crc_copier;

/* Fastest first, then an entry of NULLs. */
extern const rs_crc_copier rs_crc_copiers[];

/* rs_crc32_copy with a given entry. */
uint32_t rs_crc32_copy_with(const rs_crc_copier *copier, const rs_rows *rows, uint64_t following);

#endif
