/* CRC-32, as in zlib and zip, computed from parts that arrive in any order. */
#ifndef RS_COPY_CRC_H
#define RS_COPY_CRC_H

#include "base/dtype.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint32_t rs_crc32(const void *bytes, size_t size);

/* The CRC of a message of `size` zero bytes. */
uint32_t rs_crc32_of_zeros(uint64_t size);

/* What `bytes` contribute to the CRC of a message in which `following` bytes come after them.
 * A message's CRC is rs_crc32_of_zeros(its size) XOR the terms of its parts, so parts that are
 * zero can be left out. */
uint32_t rs_crc32_term(const void *bytes, size_t size, uint64_t following);
/* A term, once `following` more bytes come after it. */
uint32_t rs_crc32_shift(uint32_t term, uint64_t following);

/* Rows to copy, which do not overlap. A pitch is the bytes from one row to the next. */
typedef struct rs_rows {
    size_t count;
    size_t bytes; /* of each */
    char *dst;
    size_t dst_pitch;
    const char *src;
    size_t src_pitch;
    uint64_t message_pitch; /* in the bytes whose CRC is being computed, such as a file */
    /* If not 0, the source is transposed: a row's elements lie this many bytes apart, and
     * src_pitch is one element. They are cast, and stored past the caches. */
    size_t src_step;
    rs_dtype src_dtype;
    rs_dtype dst_dtype;
} rs_rows;

/* A transposed source is fastest with rows of a multiple of this many bytes, and a `dst` that is
 * aligned to this many. */
#define RS_TRANSPOSED_BYTES 256
#define RS_TRANSPOSED_ALIGNMENT 64

/* Copies the rows, and gives their term, with `following` bytes after the last. */
uint32_t rs_crc32_copy(const rs_rows *rows, uint64_t following);
/* Whether that takes one pass on this CPU for rows of such a length, and so beats copying first. */
bool rs_crc32_copies_in_one_pass(size_t row_bytes);

#endif
