/* HDF5's chunks and standard filters, without the library, so that any thread can code them. */
#ifndef RS_HDF5_CHUNKS_H
#define RS_HDF5_CHUNKS_H

#include "checkpoint/encoder.h"

/* Filters apply in this order. */
enum {
    RS_H5_SHUFFLE = 1 << 0,
    RS_H5_DEFLATE = 1 << 1,
    RS_H5_FLETCHER32 = 1 << 2,
};

#define RS_H5_DEFLATE_LEVEL 1
#define RS_H5_CHECKSUM_BYTES 4

/* How a dataset's chunks are stored. Those at its edges are stored whole too. */
typedef struct rs_h5_coding {
    rs_dtype dtype;
    rs_grain grain;
    unsigned filters;
} rs_h5_coding;

static inline uint64_t rs_h5_chunk_bytes(const rs_h5_coding *coding) {
    return coding->grain.rows * coding->grain.cols * rs_dtype_size(coding->dtype);
}

/* The shape of the chunks that we write for a tensor that is not empty. */
rs_shape rs_h5_chunk_shape(const rs_shape *tensor);
/* Zero unless the chunks are a grid of rectangles in the tensor's matrix. */
rs_grain rs_h5_grain(const rs_shape *tensor, const rs_shape *chunk);

/* For both, `scratch` holds twice rs_h5_chunk_bytes. */

/* Sets the chunk's bytes and size from its values. */
void rs_h5_encode(rs_chunk *chunk, const rs_h5_coding *coding, char *scratch);
/* Gives a whole grain, which lies in `bytes` or in `scratch`. */
rs_status rs_h5_decode(rs_matrix *out, char *bytes, uint64_t size, const rs_h5_coding *coding,
                       char *scratch, rs_error *err);

#endif
