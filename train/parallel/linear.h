/* Linear layers under tensor parallelism. Every matrix product of the model is made here.
 *
 *                 is cut along     forward                  backward
 *   column layer  its outputs      no traffic               d_x is a sum over partitions
 *   row layer     its inputs       y is a sum over them     no traffic
 *
 * Ordinarily a partition is what one rank holds. In exact mode the grain decides the partitions,
 * and a rank has several: each product is one sequence by one partition, and a sum goes in the
 * partitions' order. What is summed is fp32. */
#ifndef RS_TRAIN_PARALLEL_LINEAR_H
#define RS_TRAIN_PARALLEL_LINEAR_H

#include "state.h"

typedef enum rs_linear_kind {
    RS_COLUMN_PARALLEL,
    RS_ROW_PARALLEL,
} rs_linear_kind;

typedef struct rs_linear {
    rs_tensor *weight; /* (out, in) */
    rs_tensor *bias;   /* or NULL */
    rs_linear_kind kind;
    uint64_t partitions; /* of the whole layer */
    uint64_t first_partition;
    uint64_t own_partitions;
} rs_linear;

/* Chooses the partitions of a layer whose tensors are set. `units` counts what no partition may
 * divide, such as attention heads. */
rs_status rs_linear_partition(rs_linear *linear, const rs_state *state, rs_linear_kind kind,
                              uint64_t units, rs_error *err);

/* What the products over some rows have in common. */
typedef struct rs_linear_pass {
    const rs_state *state;
    uint64_t sequence_length; /* divides the rows */
    const float *counts;      /* as in rs_products; may be NULL */
    float *terms;             /* room for (the grain, rows, the model's width) */
} rs_linear_pass;

/* The next three take `count` layers that read the same x and are cut alike; only column layers
 * come in more than one. Their outputs lie side by side in y. They are one product if their weights
 * lie end to end, except in exact mode, since that depends on the topology. */

/* y = x weight' + bias. A row layer's y is dense fp32. */
void rs_linear_forward(const rs_linear_pass *pass, rs_matrix y, const rs_linear *linears,
                       size_t count, rs_matrix x);
/* d_x = d_y weight. For column layers, d_x is dense fp32. */
void rs_linear_input_gradient(const rs_linear_pass *pass, rs_matrix d_x, const rs_linear *linears,
                              size_t count, rs_matrix d_y);
/* Adds to the gradients of the weights and the biases. */
void rs_linear_weight_gradient(const rs_linear_pass *pass, const rs_linear *linears, size_t count,
                               rs_matrix d_y, rs_matrix x);

/* Of the outputs of such layers, those of one. */
rs_matrix rs_linear_columns(rs_matrix y, const rs_linear *linears, size_t index);

/* Sums terms that were made from each rank's part of a tensor. Does nothing if it is whole. */
void rs_all_reduce_tp(const rs_state *state, const rs_tensor *tensor, rs_matrix terms);

#endif
