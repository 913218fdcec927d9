/* A rectangle of an extent on its way between a file and memory, checksums included. */
#ifndef RS_ENGINE_PARCEL_H
#define RS_ENGINE_PARCEL_H

#include "engine/pass.h"

typedef struct rs_parcel {
    const rs_metadata *metadata;
    const rs_extent *extent;
    rs_rect stored;      /* in the stored tensor's matrix */
    rs_matrix staged;    /* (stored.rows, stored.cols); in a page, where it is in the file's */
    uint64_t offset;     /* in the file, of its first element */
    uint64_t file_pitch; /* bytes from one row to the next in the file */
} rs_parcel;

/* The whole pages of memory that it needs, in bytes. */
uint64_t rs_parcel_room(const rs_parcel *parcel);
/* Gives it the memory from the start of a page on. */
void rs_parcel_place(rs_parcel *parcel, char *page);
/* A rectangle of it, in the same memory. */
rs_parcel rs_parcel_part(const rs_parcel *whole, rs_rect rect);
/* Whether its rows join up in the file, and so in memory. */
bool rs_parcel_is_one_run(const rs_parcel *parcel);

/* ---- From a source. ---- */

/* Whether reading it is only a copy from the page cache. */
rs_status rs_parcel_is_cached(bool *out, const rs_parcel *parcel, rs_error *err);
/* Reads it, without checking it. */
rs_status rs_parcel_fetch(const rs_parcel *parcel, rs_thread *thread, rs_error *err);
/* Adds it to its file's checksums, and checks those that this completes. */
rs_status rs_parcel_check(const rs_parcel *parcel, rs_thread *thread, rs_error *err);
/* Both. */
rs_status rs_parcel_read(const rs_parcel *parcel, rs_thread *thread, rs_error *err);

/* ---- To a target. ---- */

/* A parcel whose memory is being filled, each element once. */
typedef struct rs_filling {
    rs_parcel parcel;
    bool records_each_part; /* in its file's checksums; or else all of it, when it is written */
} rs_filling;

/* Whether values can be copied and recorded in one pass. If not, it is faster to record at the
 * end. */
bool rs_fills_in_one_pass(rs_dtype dtype, const rs_matrix *values);
/* Copies `values` into a rectangle of it. */
rs_status rs_filling_put(const rs_filling *filling, rs_rect rect, const rs_matrix *values,
                         rs_thread *thread, rs_error *err);
/* Reads a cached parcel of a source straight to `place`, in the filling's memory, and checks it.
 * Both parcels are one run, so one CRC serves both files. */
rs_status rs_filling_read(const rs_filling *filling, char *place, const rs_parcel *source,
                          rs_thread *thread, rs_error *err);
rs_status rs_filling_write(const rs_filling *filling, rs_thread *thread, rs_error *err);

#endif
