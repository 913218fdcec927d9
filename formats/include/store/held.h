/* Ranges of a file that are held in memory, so that a parser's many small reads cost no file calls.
 * Reads of other ranges go to the file as always, so holding changes no result. */
#ifndef RS_STORE_HELD_H
#define RS_STORE_HELD_H

#include "base/size.h"
#include "store/file_plan.h"

#include <stdatomic.h>

/* On cluster storage a call mostly waits, so this many run at once, whatever the cores. Each needs
 * a descriptor. */
static inline size_t rs_header_threads(const rs_disk *disk) {
    return rs_min(64, rs_disk_open_limit(disk));
}

typedef struct rs_hold_limits {
    size_t threads;        /* for one call of rs_file_hold */
    _Atomic int64_t *room; /* bytes that may still be held, shared with others; NULL for any */
} rs_hold_limits;

/* Gives a view: a read-only twin of the file, which holds nothing yet. The arena owns it and all
 * that it comes to hold. Many threads may read a view while none adds to it. */
rs_status rs_file_view(rs_file **out, const rs_file *file, rs_hold_limits limits, rs_arena *arena,
                       rs_error *err);
/* Whether it is a view that can be added to. */
bool rs_file_is_view(const rs_file *file);

/* Reads ranges into a view, in parallel, and with one call for those that lie close. They should be
 * in the order of their offsets, and are clipped to the file. Fails with RS_ENOMEM if the room is
 * used up. Does nothing to a file that is no view. */
rs_status rs_file_hold(rs_file *view, const rs_gap *ranges, size_t count, rs_error *err);
/* If a view, or a file that borrows from one, holds the whole range: its bytes, and in `end` how
 * far they go on. Else NULL. */
const char *rs_file_held(uint64_t *end, const rs_file *file, uint64_t offset, uint64_t size);

/* Between these two, the file itself reads from what its view holds. */
void rs_file_borrow(rs_file *file, const rs_file *view);
void rs_file_give_back(rs_file *file);

#endif
