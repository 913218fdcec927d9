/* A rectangle of an extent on its way between a file and memory, checksums included. */
#ifndef RS_ENGINE_PARCEL_H
#define RS_ENGINE_PARCEL_H

#include "engine/pass.h"

typedef struct rs_parcel {
    const rs_catalog *catalog;
    const rs_extent *extent;
    rs_rect stored;      /* in the stored tensor's matrix */
    rs_matrix staged;    /* (stored.rows, stored.cols); in a page, where it is in the file's */
    uint64_t offset;     /* in the file, of its first element */
    uint64_t file_pitch; /* bytes from one row to the next in the file */
} rs_parcel;

/* Reads it, and checks the checksums that this completes. */
rs_status rs_parcel_read(const rs_parcel *parcel, rs_worker *worker, rs_error *err);

/* Adds it to the checksums of the file that it is going to. */
rs_status rs_parcel_record(const rs_parcel *parcel, rs_worker *worker, rs_error *err);
/* Copies `values` into a rectangle of it, and records just that. */
rs_status rs_parcel_fill(const rs_parcel *parcel, rs_rect rect, const rs_matrix *values,
                         rs_worker *worker, rs_error *err);
/* If not, it is faster to copy all of a parcel and then record it. */
bool rs_parcel_fills_in_one_pass(const rs_parcel *parcel, const rs_matrix *values);
rs_status rs_parcel_write(const rs_parcel *parcel, rs_worker *worker, rs_error *err);

#endif
