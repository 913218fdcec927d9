/* Loops that copy rows and fold their CRC-32 in the same pass, with carry-less products. */
#ifndef RS_COPY_CRC_COPY_H
#define RS_COPY_CRC_COPY_H

#include "copy/crc.h"

/* The two halves of 16 bytes, times these, have the same term a certain distance later. */
typedef struct rs_crc_leap {
    uint64_t low;
    uint64_t high;
} rs_crc_leap;

/* Copies rows of whole strides. Gives the RS_CRC_STRIDE bytes that have the same term as all of
 * them, in the place of the last stride. `along` leaps one stride, and `down` from the last stride
 * of a row to the first of the next. */
typedef void rs_crc_copy_loop(char *folded, const rs_rows *rows, rs_crc_leap along,
                              rs_crc_leap down);

typedef struct rs_crc_copier {
    bool (*is_usable)(void);
    rs_crc_copy_loop *loop;
} rs_crc_copier;

/* Fastest first, then an entry of NULLs. */
extern const rs_crc_copier rs_crc_copiers[];

/* rs_crc32_copy with a given loop, or with none. */
uint32_t rs_crc32_copy_with(rs_crc_copy_loop *loop, const rs_rows *rows, uint64_t following);

#endif
