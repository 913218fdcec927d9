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

typedef RS_ARRAY(rs_crc_fixup) rs_crc_fixups;

/* A gap that gets bytes of another file. */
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
    rs_crc_fixups crc_fixups;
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

/* Gives a file of the right size an empty checksum table, and its original's mode if it is the copy
 * of a private file. */
rs_status rs_file_plan_attach(const rs_file_plan *file_plan, rs_file *file, rs_error *err);

/* ---- Writing in place. ---- */

/* Attaches a file, and gives it its literal bytes and copies. */
rs_status rs_file_plan_write(const rs_file_plan *file_plan, rs_file *file, rs_error *err);
/* Writes the CRC fix-ups, once the gaps are filled. */
rs_status rs_file_plan_fix_crcs(const rs_file_plan *file_plan, rs_file *file, rs_error *err);
/* Adds one to the file's checksums, which have had zeros for it, and writes it if it is missing. */
rs_status rs_crc_fixup_apply(const rs_crc_fixup *fixup, rs_file *file, bool is_missing,
                             rs_error *err);

/* ---- Writing in parts. No part may cut a fix-up. ---- */

/* The fix-ups that begin within the bytes [begin, end). */
rs_crc_fixups rs_file_plan_fixups_in(const rs_file_plan *file_plan, uint64_t begin, uint64_t end);
/* Gives a range of the file as it is before its gaps are filled. Thread-safe. */
rs_status rs_file_plan_read(char *bytes, const rs_file_plan *file_plan, uint64_t offset,
                            uint64_t size, rs_error *err);
/* Puts the fix-ups into such a range, once the file's checksums have all of their gaps. */
void rs_file_plan_put_crcs(char *bytes, const rs_file_plan *file_plan, const rs_file *file,
                           uint64_t offset, uint64_t size);

#endif
