/* Shards that a caller declares in its own memory: the side of a load or a save that is no file. */
#ifndef RS_ENGINE_LOCAL_SHARDS_H
#define RS_ENGINE_LOCAL_SHARDS_H

#include "reshard.h"
#include "tensor/layout.h"

/* A caller's shard whose numbers have been checked. It borrows the names and the memory. */
typedef struct rs_declared_shard {
    const char *name;
    const char *slot;
    rs_dtype dtype;
    rs_shape whole;
    uint64_t start[RS_MAX_DIMS];
    rs_shape size;  /* of the box */
    uint64_t begin; /* `values` has the elements [begin, end) of the flattened box */
    uint64_t end;
    char *values;
    const char *const *aliases;
    __typeof__(((rs_local_shard *)0)->copy) copy;
} rs_declared_shard;

typedef RS_ARRAY(rs_declared_shard) rs_declared_shards;

/* `needs_values` refuses a shard that has elements but no memory. */
rs_status rs_declare_shard(rs_declared_shard *out, const rs_local_shard *given, bool needs_values,
                           rs_error *err);
/* Checks and appends a caller's array, which may have been compiled against another version of
 * reshard.h. */
rs_status rs_declare_shards(rs_declared_shards *out, const rs_local_shard *shards, size_t count,
                            bool needs_values, rs_arena *arena, rs_error *err);

/* A rectangle of a parameter, and where it lies in a declared shard: its element (r, c) is
 * values[first + r * row_stride + c * col_stride]. */
typedef struct rs_local_box {
    const rs_declared_shard *shard;
    size_t param;
    rs_rect rect;
    uint64_t first;
    uint64_t row_stride;
    uint64_t col_stride;
} rs_local_box;

typedef RS_ARRAY(rs_local_box) rs_local_boxes;

/* Appends the boxes of a declared shard. `whole` is the tensor that it is a part of, and has its
 * shape: one of rs_shard_whole, or a dialect's. Padding gets no box. */
rs_status rs_add_local_boxes(rs_local_boxes *out, const rs_declared_shard *shard,
                             const rs_shard *whole, rs_arena *arena, rs_error *err);

/* The index in its shard's values of the first element of `part`, which lies within the box. */
static inline uint64_t rs_local_box_index(const rs_local_box *box, rs_rect part) {
    return box->first + (part.row - box->rect.row) * box->row_stride +
           (part.col - box->rect.col) * box->col_stride;
}

/* The caller's memory for such a part. */
static inline rs_matrix rs_local_box_values(const rs_local_box *box, rs_rect part) {
    rs_dtype dtype = box->shard->dtype;
    return (rs_matrix){.data = box->shard->values +
                               rs_local_box_index(box, part) * rs_dtype_size(dtype),
                       .dtype = dtype,
                       .rows = part.rows,
                       .cols = part.cols,
                       .row_stride = box->row_stride,
                       .col_stride = box->col_stride};
}

#endif
