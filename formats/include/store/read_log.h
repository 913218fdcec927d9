/* Checks the reads that a block's running CRC cannot count, because their bytes may be read more
 * than once. Neighbouring reads are joined, and those that make up a whole block are compared with
 * its checksum. At the end, the others are completed by reading the rest of their block, or else
 * read again and compared. */
#ifndef RS_STORE_READ_LOG_H
#define RS_STORE_READ_LOG_H

#include "store/checksums.h"

#include <pthread.h>

/* Start with `{.lock = PTHREAD_MUTEX_INITIALIZER}`, and free the arena. Thread-safe. */
typedef struct rs_read_log {
    pthread_mutex_t lock;
    rs_arena arena;
    RS_ARRAY(struct rs_logged_read) reads;
} rs_read_log;

/* Adds bytes that were read, and checks each block that they complete. */
rs_status rs_read_log_add(rs_read_log *log, rs_file *file, const void *bytes, uint64_t offset,
                          uint64_t size, rs_error *err);
/* Keeps the log small, by checking its reads early if it has many. */
rs_status rs_read_log_trim(rs_read_log *log, rs_error *err);
/* Checks all its reads, and empties it. Damage that both reads agree on is left to the block's
 * other reads, or to rs_checksums_finish. */
rs_status rs_read_log_check(rs_read_log *log, rs_error *err);

#endif
