/* A file laid out before any tensor data moves: literal bytes, and gaps that the executor fills.
 * What it leaves unfilled of a gap is zero. */
#ifndef RS_STORE_FILE_PLAN_H
#define RS_STORE_FILE_PLAN_H

#include "base/text.h"
#include "store/file.h"

typedef struct rs_gap {
    uint64_t offset; /* in the file */
    uint64_t size;
} rs_gap;

/* Four literal bytes that are zero until they get the CRC-32 of a gap. */
typedef struct rs_seal {
    uint64_t offset; /* in the file */
    rs_gap gap;
} rs_seal;

/* A gap that gets bytes of another file when the draft is written. */
typedef struct rs_gap_copy {
    size_t gap;
    rs_file *file;
    uint64_t offset; /* in that file */
} rs_gap_copy;

typedef struct rs_draft {
    const char *name; /* relative to the checkpoint's folder */
    rs_text literal;  /* everything but the gaps, in order; writers append to it */
    RS_ARRAY(rs_gap) gaps;
    uint64_t gap_bytes;
    RS_ARRAY(rs_seal) seals;
    RS_ARRAY(rs_gap_copy) copies;
} rs_draft;

static inline uint64_t rs_draft_size(const rs_draft *draft) {
    return draft->literal.size + draft->gap_bytes;
}

/* Appends a gap, and gives its offset in the file. */
rs_status rs_draft_reserve(uint64_t *offset, rs_draft *draft, uint64_t size, rs_error *err);
/* Appends a range of a file, which is streamed and never held in memory. It is a gap too, so it
 * may have a seal. */
rs_status rs_draft_copy(rs_draft *draft, rs_file *file, uint64_t offset, uint64_t size,
                        rs_error *err);
/* Appends a seal for a gap, which may come before or after it. */
rs_status rs_draft_add_seal(rs_draft *draft, rs_gap gap, rs_error *err);

/* The file's size and checksum blocks, for one that another process creates. It is on no disk. */
rs_status rs_draft_outline(rs_file **out, const rs_draft *draft, rs_error *err);

/* Gives a file of the right size its literal bytes, and checksums that await the gaps. */
rs_status rs_draft_write(const rs_draft *draft, rs_file *file, rs_error *err);
/* Creates such a file. */
rs_status rs_draft_create(rs_file **out, const rs_draft *draft, rs_disk *disk, const char *path,
                          rs_error *err);
/* Writes the seals, once the gaps are filled. */
rs_status rs_draft_seal(const rs_draft *draft, rs_file *file, rs_error *err);

#endif
