/* CRC-32, as in zlib and zip, computed from parts that arrive in any order. */
#ifndef RS_COPY_CRC_H
#define RS_COPY_CRC_H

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

#endif
