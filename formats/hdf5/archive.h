/* What the parts of the hdf5 format share. */
#ifndef RS_HDF5_ARCHIVE_H
#define RS_HDF5_ARCHIVE_H

#include "checkpoint/format.h"
#include "chunks.h"
#include "container/array.h"

#include <hdf5.h>

#define RS_H5_DESCRIPTION "reshard" /* an attribute of the root */
#define RS_H5_MODEL_FILES ".files/model/"
#define RS_H5_MOST_ATTACHED_BYTES (256 * RS_MIB)
#define RS_H5_RUN_FILES ".files/run/"

/* An open file. The library may be used on it only inside rs_h5_run. */
typedef struct rs_h5 {
    rs_file *file;
    bool is_writable;
    hid_t id;
    hid_t driver;
    hid_t types[RS_DTYPE_COUNT];
    hid_t e4m3_float; /* which is only read */
    uint64_t end;     /* of what has been written, or of a file that is read */
    rs_error failure; /* the driver's first */
    /* When the library moves this buffer to or from the file, the driver only notes where, and
     * forgets the buffer. The caller then moves the bytes, without the lock. */
    const void *diverted;
    uint64_t diverted_offset;
} rs_h5;

/* ---- library.c. HDF5 is not thread-safe, so all of its use is inside calls. ---- */

typedef struct rs_h5_call {
    rs_h5 *h5;
    rs_arena arena; /* freed, with the identifiers that it owns, when the call ends */
    rs_error *err;
} rs_h5_call;

/* Runs `body` under the one lock, with the library's error printing off. Calls may nest. */
rs_status rs_h5_run(rs_h5 *h5, rs_status (*body)(rs_h5_call *, void *), void *state, rs_error *err);

/* Sets the error from the library's. */
void rs_h5_explain(rs_h5_call *call);
rs_status rs_h5_own(rs_h5_call *call, hid_t id);

/* These return from the calling function if the library fails. */
#define RS_H5_TRY(call, result)                                                                    \
    do {                                                                                           \
        if ((result) < 0) {                                                                        \
            rs_h5_explain(call);                                                                   \
            return rs_error_status((call)->err);                                                   \
        }                                                                                          \
    } while (0)

/* Declares an identifier that the call owns. */
#define RS_H5_LET(name, call, result)                                                              \
    hid_t name = (result);                                                                         \
    RS_TRY(rs_h5_own(call, name))

/* Opens a file, or starts one that has just been created. The arena closes it. */
rs_status rs_h5_open(rs_h5 **out, rs_file *file, bool is_writable, rs_arena *arena, rs_error *err);
rs_status rs_h5_close(rs_h5 *h5, rs_error *err);

/* The coordinates of an element of a tensor's matrix. */
void rs_h5_coordinates(hsize_t *out, const rs_shape *shape, uint64_t row, uint64_t col);

/* ---- driver.c ---- */

/* Makes the library reach h5->file through our table of file calls. */
rs_status rs_h5_use_driver(rs_h5_call *call, hid_t access);

/* ---- attributes.c: the description, and the run state. ---- */

rs_status rs_h5_write_attributes(rs_h5_call *call, const char *description,
                                 const rs_run_state *run);
/* The description is NULL if there is none. `others` has the numbers and JSON objects beside it. */
rs_status rs_h5_read_attributes(const char **description, json_object **others, rs_h5_call *call,
                                rs_arena *arena);

/* ---- datasets.c ---- */

typedef struct rs_h5_dataset {
    rs_array array;      /* its key is its path */
    rs_h5_coding coding; /* the grain is zero unless its chunks are rectangles */
    bool is_direct;      /* we can decode its chunks */
    bool has_checksums;
} rs_h5_dataset;

typedef RS_ARRAY(rs_h5_dataset) rs_h5_datasets;

/* Refuses links, storage outside the file, and datasets that were not written in full. */
rs_status rs_h5_list(rs_h5_datasets *out, rs_h5 *h5, rs_arena *arena, rs_error *err);

/* ---- values.c ---- */

/* Fills `values` with a rectangle of a dataset's matrix. Thread-safe. */
rs_status rs_h5_load(const rs_matrix *values, rs_h5 *h5, const rs_h5_dataset *dataset, rs_rect rect,
                     rs_error *err);

/* ---- read.c and write.c ---- */

rs_status rs_h5_read(rs_source *source, rs_error *err);
rs_status rs_h5_plan(rs_plan *target, rs_error *err);
extern const rs_encoder rs_h5_encoder;

#endif
