/* The CRC terms of what one pass has read, kept apart from the files so that passes may run at the
 * same time. Bytes may be read in any order and any number of times. */
#ifndef RS_STORE_READ_TERMS_H
#define RS_STORE_READ_TERMS_H

#include "store/checksums.h"

#include <pthread.h>

/* Some ranges of one block, taken together. */
typedef struct rs_block_terms {
    rs_file *file;
    const rs_checksum *block;
    uint64_t bytes;
    /* The sum of rs_range_hash over the ranges. Neighbours' ends cancel, so it tells which bytes
     * were read and how often, however they were cut. */
    uint64_t coverage;
    uint32_t value; /* the XOR of their terms */
} rs_block_terms;

uint64_t rs_range_hash(uint64_t begin, uint64_t end);

/* Adds bytes that lie within the block. */
void rs_block_terms_add(rs_block_terms *terms, const void *bytes, uint64_t offset, uint64_t size);

/* Start with `{.lock = PTHREAD_MUTEX_INITIALIZER}`, and free the arena. */
typedef struct rs_read_terms {
    pthread_mutex_t lock;
    rs_arena arena;
    /* A hash table by block, with `count` places. Unused ones, and blocks that were completed and
     * checked, have no bytes. */
    rs_block_terms *items;
    size_t count;
    size_t used;
} rs_read_terms;

/* Adds bytes that were read, and checks each block that they complete. Thread-safe. */
rs_status rs_read_terms_add(rs_read_terms *terms, rs_file *file, const void *bytes, uint64_t offset,
                            uint64_t size, rs_error *err);
/* After the pass: what it has read of a block without completing it, or NULL. */
const rs_block_terms *rs_read_terms_find(const rs_read_terms *terms, const rs_checksum *block);

#endif
