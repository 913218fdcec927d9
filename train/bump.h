/* Cuts one block of device memory into matrices. Without a block, it measures how large one must
 * be, so the code that uses the memory is also its only description. */
#ifndef RS_TRAIN_BUMP_H
#define RS_TRAIN_BUMP_H

#include "base/size.h"
#include "device/device.h"

typedef struct rs_carver {
    char *block;
    uint64_t used;
} rs_carver;

static inline rs_matrix rs_carve(rs_carver *carver, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    char *data = carver->block ? carver->block + carver->used : NULL;
    carver->used += rs_round_up(rows * cols * rs_dtype_size(dtype), 256);
    return rs_dense(data, dtype, rows, cols);
}

static inline float *rs_carve_floats(rs_carver *carver, uint64_t count) {
    return (float *)rs_carve(carver, RS_F32, 1, count).data;
}

#endif
