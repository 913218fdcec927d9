/* A file's CRCs, one for each block. Parts of a block may be read or written in any order, by any
 * thread. Each byte passes once; store/read_log.h is for those that may not. */
#ifndef RS_STORE_CHECKSUMS_H
#define RS_STORE_CHECKSUMS_H

#include "base/size.h"
#include "base/text.h"
#include "copy/crc.h"
#include "store/file.h"

#include <stdatomic.h>

#define RS_CHECKSUM_BLOCK (4 * RS_MIB)

/* What a pass knows of a block, apart from the bytes that it has counted. */
typedef enum rs_block_state {
    RS_BLOCK_UNTOUCHED,
    RS_BLOCK_POSTPONED, /* bytes of it were used without being counted, so it must be checked */
    RS_BLOCK_CHECKED,   /* by a read log */
} rs_block_state;

typedef struct rs_checksum {
    uint64_t offset;
    uint64_t size;
    uint32_t expected;      /* when reading */
    _Atomic uint32_t terms; /* XOR of rs_crc32_term over the parts seen */
    _Atomic uint64_t seen;  /* bytes */
    _Atomic rs_block_state state;
    bool holds_tensor_data;
} rs_checksum;

/* What the terms of all the bytes of an undamaged block come to. */
static inline uint32_t rs_whole_block_term(const rs_checksum *block) {
    return block->expected ^ rs_crc32_of_zeros(block->size);
}

typedef struct rs_checksums {
    RS_ARRAY(rs_checksum) blocks; /* in order; ours tile the file */
    bool are_foreign;             /* the file's own, as a zip has: of any size, and with gaps */
    bool has_overlaps;            /* tensors share bytes, so no read of it is counted */
} rs_checksums;

/* A CRC term: what some bytes contribute to the CRC of one block (see copy/crc.h). One of no
 * bytes postpones its block. */
typedef struct rs_term {
    uint64_t block;
    uint64_t bytes;
    uint32_t value;
} rs_term;

/* Bytes to checksum. Their CRC is cached here, for when they go into a second file unchanged. */
typedef struct rs_crc_input {
    const void *bytes;
    uint64_t size;
    bool has_term;
    uint32_t term; /* with nothing following */
} rs_crc_input;

/* Gets each term as it is added. One that needs state is the first member of a larger struct. */
typedef struct rs_term_listener {
    rs_status (*on_term)(struct rs_term_listener *listener, rs_term term); /* may be NULL */
    rs_status status; /* its first failure, after which it is not called again */
} rs_term_listener;

/* Appends blocks for the next `size` bytes of a file that is being laid out. */
rs_status rs_checksums_extend(rs_checksums *sums, uint64_t size, bool holds_tensor_data,
                              rs_arena *arena, rs_error *err);
/* Adds the CRC of bytes that are written at `offset`. `listener` may be NULL, here and below. */
void rs_checksums_record(rs_checksums *sums, rs_crc_input *input, uint64_t offset,
                         rs_term_listener *listener);
/* Copies `rows` and adds their CRC. Row 0 is at file offset `offset`, and `rows.message_pitch` is
 * their pitch in the file. */
void rs_checksums_record_copy(rs_checksums *sums, rs_rows rows, uint64_t offset,
                              rs_term_listener *listener);
/* Adds a term from a journal or another process. If it was read, checks a block that it ends. */
rs_status rs_checksums_restore(rs_file *file, rs_term term, bool was_read, rs_error *err);
/* The CRC of whole blocks of a file that was written. */
uint32_t rs_checksums_join(const rs_checksums *sums, uint64_t offset, uint64_t size);

/* Adds a CRC that the container stores, unless the file has our checksums. Call rs_checksums_sort
 * before reading. */
rs_status rs_checksums_expect(rs_file *file, uint64_t offset, uint64_t size, uint32_t crc,
                              rs_arena *arena, rs_error *err);
void rs_checksums_sort(rs_file *file);
/* Reads a range of any file, and compares it with a CRC. */
rs_status rs_checksums_compare(rs_file *file, uint64_t offset, uint64_t size, uint32_t crc,
                               rs_error *err);

/* The text form is "size=crc size:crc ...", with sizes in decimal and CRCs in eight hex digits.
 * A colon marks tensor data. */
void rs_checksums_format(rs_text *text, const rs_checksums *sums);
rs_status rs_checksums_parse(rs_checksums **out, const char *text, uint64_t file_size,
                             rs_arena *arena, rs_error *err);

/* Reports that a block does not match its checksum. */
rs_status rs_checksums_fail(const rs_file *file, const rs_checksum *block, rs_error *err);

/* The functions below do nothing for a file without checksums. */

typedef struct rs_blocks {
    rs_checksum *items;
    size_t count;
} rs_blocks;

/* The blocks that a range touches. */
rs_blocks rs_checksums_touched(const rs_file *file, uint64_t offset, uint64_t size);

/* Reads and compares the blocks that a range touches. It does not mark them as seen. */
rs_status rs_checksums_compare_range(rs_file *file, uint64_t offset, uint64_t size, rs_error *err);

/* Adds the CRC of bytes that were read, and checks each block that they complete. */
rs_status rs_checksums_check(rs_file *file, rs_crc_input *input, uint64_t offset,
                             rs_term_listener *listener, rs_error *err);

/* For bytes that are used but not counted: leaves their blocks to rs_checksums_finish, unless
 * something checks them before. */
void rs_checksums_postpone(rs_file *file, uint64_t offset, uint64_t size,
                           rs_term_listener *listener);

bool rs_checksums_are_partly_read(const rs_file *file);
/* Reads what lies of a range in blocks that were counted in part, in order to complete them.
 * `scratch` holds RS_CHECKSUM_BLOCK bytes. */
rs_status rs_checksums_fill(rs_file *file, uint64_t offset, uint64_t end, void *scratch,
                            rs_error *err);

typedef enum rs_check_scope {
    RS_CHECK_FRAMING, /* blocks without tensor data */
    RS_CHECK_TOUCHED, /* blocks that were read in part */
    RS_CHECK_ALL,
} rs_check_scope;

/* Whether a block is in scope and not checked yet. */
bool rs_checksum_is_due(const rs_checksum *block, rs_check_scope scope);

/* Reads and checks the blocks in scope that are not checked yet, then forgets what was read.
 * `scratch` holds RS_CHECKSUM_BLOCK bytes. */
rs_status rs_checksums_finish(rs_file *file, rs_check_scope scope, void *scratch, rs_error *err);

#endif
