/* What tiles read from a bucket. Every request waits long and costs much, so the read items of
 * many tiles are merged where they are neighbours, and fetched at once by many threads. */
#ifndef RS_ENGINE_PREFETCH_H
#define RS_ENGINE_PREFETCH_H

#include "tiling.h"

#define RS_THREADS_FOR_BUCKETS 48

typedef struct rs_fetch {
    rs_file *file;
    uint64_t offset;
    uint64_t size;
    char *bytes;
} rs_fetch;

typedef struct rs_prefetch {
    RS_ARRAY(rs_fetch) ranges;   /* disjoint; by file, then offset */
    RS_ARRAY(rs_fetch) requests; /* the same, cut to a good size; the caller reads them */
} rs_prefetch;

/* Plans for as much as fits in `room`. The tiles read the rest themselves, as they do strided rows
 * and those inputs of derived tensors that have another shape or order. */
rs_status rs_prefetch_plan(rs_prefetch *out, const rs_tiling *tiling, char *room,
                           uint64_t room_bytes, rs_thread *thread, rs_arena *arena, rs_error *err);
/* The same for the tiles from `*next` on whose short reads fit, and at least one. Moves `*next`
 * past them. Long reads gain nothing from merging, so the tiles make them while others compute. */
rs_status rs_prefetch_plan_next(rs_prefetch *out, uint64_t *next, const rs_tiling *tiling,
                                char *room, uint64_t room_bytes, rs_thread *thread, rs_arena *arena,
                                rs_error *err);
/* Where a range of a file lies in the room, or NULL. `prefetch` may be NULL. */
const char *rs_prefetch_find(const rs_prefetch *prefetch, const rs_file *file, uint64_t offset,
                             uint64_t size);

#endif
