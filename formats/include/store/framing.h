/* Checking the framing of many files at once: their checksum blocks that hold no tensor data. */
#ifndef RS_STORE_FRAMING_H
#define RS_STORE_FRAMING_H

#include "store/checksums.h"

typedef struct rs_framing {
    rs_file *file;
    const rs_checksums *sums; /* NULL for one that is passed over */
    atomic_bool is_sound;     /* the result */
} rs_framing;

/* Reads the blocks in parallel and in merged ranges. It only tells which files are sound:
 * rs_checksums_finish says what is wrong with the others. */
rs_status rs_check_framing(rs_framing *files, size_t count, rs_error *err);
/* The same after a pass, for the small blocks that rs_checksums_finish would read one by one. It
 * then finds the sound ones checked. */
rs_status rs_check_small_blocks(rs_file *const *files, size_t count, rs_check_scope scope,
                                rs_arena *scratch, rs_error *err);
/* Reads a file's framing into its view, in parallel. A parser that hops from one header to the next
 * would wait for each. */
rs_status rs_hold_framing(rs_file *view, rs_arena *scratch, rs_error *err);

#endif
