/* A dense, row-major, little-endian array in a container file. */
#ifndef RS_CONTAINER_ARRAY_H
#define RS_CONTAINER_ARRAY_H

#include "base/dtype.h"
#include "base/size.h"
#include "store/file_plan.h"

typedef struct rs_array {
    const char *key;
    rs_dtype dtype;
    rs_shape shape;
    uint64_t offset; /* of its bytes, all of which lie inside the file */
} rs_array;

static inline uint64_t rs_array_bytes(const rs_array *array) {
    return rs_shape_elements(&array->shape) * rs_dtype_size(array->dtype);
}

/* Appends the array's bytes, which are `data`, or a gap if that is NULL, and sets its offset. */
rs_status rs_array_plan(rs_file_plan *file_plan, rs_array *array, const void *data, rs_error *err);

#endif
