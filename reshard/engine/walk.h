/* Where a tile lies in the files of the metadata, as parcels whose runs are as long as possible.
 * Rectangles here are in the coordinates of a stored tensor's matrix. */
#ifndef RS_ENGINE_WALK_H
#define RS_ENGINE_WALK_H

#include "parcel.h"

/* Where a patch meets a piece. */
typedef struct rs_fragment {
    const rs_stored_box *stored_box;
    const rs_tile_part *patch;
    rs_rect stored;
    rs_matrix values; /* (stored.rows, stored.cols), in the patch */
} rs_fragment;

/* Returns false if they do not meet. */
bool rs_meet(rs_fragment *out, const rs_stored_box *stored_box, const rs_tile_part *patch);
/* What of a fragment lies in a parcel. Returns false if nothing does. */
bool rs_narrow(rs_fragment *out, const rs_fragment *f, const rs_parcel *p);

/* These replace the thread's fragments of a source, or of a target, by those of `tile`. */
rs_status rs_find_source_fragments(rs_thread *thread, const rs_metadata *source,
                                   const rs_tile *tile, rs_error *err);
rs_status rs_find_target_fragments(rs_thread *thread, const rs_metadata *target,
                                   const rs_tile *tile, rs_error *err);

/* Fragments of one stored tensor that lie side by side, so that their rows join up. */
typedef struct rs_strip {
    const rs_fragment *items;
    size_t count;
    rs_rect stored;
} rs_strip;

/* Whether rs_fills_in_one_pass holds for all its fragments. */
bool rs_strip_fills_in_one_pass(const rs_strip *strip, const rs_parcel *parcel);

typedef enum rs_route {
    RS_SOURCE_FIRSTS, /* the first copy of each element */
    RS_SOURCE_COPIES, /* the others */
    RS_TARGET_ALL,
} rs_route;

typedef struct rs_walk rs_walk;

/* A walk that needs more state is the first member of a larger struct. */
struct rs_walk {
    const rs_metadata *metadata;
    rs_thread *thread;
    rs_route route;
    /* Each parcel lies within its strip, and has the thread's staging buffer for its memory. */
    rs_status (*visit)(rs_walk *walk, const rs_strip *strip, const rs_parcel *parcel);
    rs_error *err;
};

/* Visits the parcels that hold the fragments which the thread has found. */
rs_status rs_walk_parcels(rs_walk *walk);

#endif
