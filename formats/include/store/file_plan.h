/* A file laid out before any tensor data moves: literal bytes, and gaps that the executor fills.
 * Bytes of a gap that it does not fill are zero. */
#ifndef RS_STORE_FILE_PLAN_H
#define RS_STORE_FILE_PLAN_H

#include "base/text.h"
#include "store/file.h"

typedef struct rs_gap {
    uint64_t offset; /* in the file */
    uint64_t size;
} rs_gap;

/* Four literal bytes that are zero until they get the CRC-32 of a gap. */
typedef struct rs_crc_fixup {
    uint64_t offset; /* in the file */
    rs_gap gap;
} rs_crc_fixup;

/* A gap that gets bytes of another file when the file is created. */
typedef struct rs_gap_copy {
    size_t gap;
    rs_file *file;
    uint64_t offset; /* in that file */
} rs_gap_copy;

typedef struct rs_file_plan {
    const char *name; /* relative to the checkpoint's folder */
    rs_text literal;  /* everything but the gaps, in order; writers append to it */
    RS_ARRAY(rs_gap) gaps;
    uint64_t gap_bytes;
    RS_ARRAY(rs_crc_fixup) crc_fixups;
    RS_ARRAY(rs_gap_copy) copies;
} rs_file_plan;

static inline uint64_t rs_file_plan_size(const rs_file_plan *file_plan) {
    return file_plan->literal.size + file_plan->gap_bytes;
}

/* Appends a gap, and gives its offset in the file. */
rs_status rs_file_plan_reserve(uint64_t *offset, rs_file_plan *file_plan, uint64_t size,
                               rs_error *err);
/* Appends a range of a file, which is streamed and never held in memory. It is a gap too, so it
 * may have a CRC fix-up. */
rs_status rs_file_plan_copy(rs_file_plan *file_plan, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err);
/* Appends a CRC fix-up for a gap, which may come before or after it. */
rs_status rs_file_plan_add_crc_fixup(rs_file_plan *file_plan, rs_gap gap, rs_error *err);

/* The file's size and checksum blocks, for one that another process creates. It is on no disk. */
rs_status rs_file_plan_outline(rs_file **out, const rs_file_plan *file_plan, rs_error *err);

/* Gives a file of the right size its literal bytes, and a checksum table in which only the gaps
 * are still missing. */
rs_status rs_file_plan_write(const rs_file_plan *file_plan, rs_file *file, rs_error *err);
/* Creates such a file. */
rs_status rs_file_plan_create(rs_file **out, const rs_file_plan *file_plan, rs_disk *disk,
                              const char *path, rs_error *err);
/* Writes the CRC fix-ups, once the gaps are filled. */
rs_status rs_file_plan_fix_crcs(const rs_file_plan *file_plan, rs_file *file, rs_error *err);

#endif
