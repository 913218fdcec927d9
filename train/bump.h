/* Cuts one block of device memory into matrices. Without a block, it measures how large one must
 * be, so the code that uses the memory is also its only description. */
#ifndef RS_TRAIN_BUMP_H
#define RS_TRAIN_BUMP_H

#include "base/size.h"
#include "device/device.h"

typedef struct rs_bump {
    char *block;
    uint64_t used;
} rs_bump;

static inline rs_matrix rs_bump_alloc(rs_bump *bump, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    char *data = bump->block ? bump->block + bump->used : NULL;
    bump->used += rs_round_up(rows * cols * rs_dtype_size(dtype), 256);
    return rs_dense(data, dtype, rows, cols);
}

static inline float *rs_bump_floats(rs_bump *bump, uint64_t count) {
    return (float *)rs_bump_alloc(bump, RS_F32, 1, count).data;
}

#endif
