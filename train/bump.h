/* A bump allocator over one allocation of device memory. With a NULL base it only counts bytes, so
 * the same code first measures the allocation and then uses it. */
#ifndef RS_TRAIN_BUMP_H
#define RS_TRAIN_BUMP_H

#include "base/size.h"
#include "device/device.h"

typedef struct rs_bump {
    char *base;
    uint64_t used;
} rs_bump;

static inline rs_matrix rs_bump_alloc(rs_bump *bump, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    char *data = bump->base ? bump->base + bump->used : NULL;
    bump->used += rs_round_up(rows * cols * rs_dtype_size(dtype), 256);
    return rs_dense(data, dtype, rows, cols);
}

static inline float *rs_bump_floats(rs_bump *bump, uint64_t count) {
    return (float *)rs_bump_alloc(bump, RS_F32, 1, count).data;
}

#endif
