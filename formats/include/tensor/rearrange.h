/* Derived tensors that only move values between parameters and the shards that hold them. They
 * let an operation work on a tensor as some framework stores it. */
#ifndef RS_TENSOR_REARRANGE_H
#define RS_TENSOR_REARRANGE_H

#include "tensor/derived.h"

/* A parameter, from the shards that hold it. Input i has the elements of the shard of box i, in
 * order. A box that repeats an earlier one is compared with it. */
extern const rs_operation rs_unshard_operation;
/* A shard, as a parameter with its elements in order. Input i is the parameter of box i. */
extern const rs_operation rs_shard_operation;
/* Its one input in another shape. The derivation's groups are what that input needs whole. */
extern const rs_operation rs_reshape_operation;

/* Loads a rectangle of an input that is seen as a matrix of `width` columns. `values` has
 * col_stride 1. */
rs_status rs_load_reshaped(const rs_evaluation *evaluation, const rs_input *input, uint64_t width,
                           rs_rect rect, const rs_matrix *values, rs_error *err);

#endif
