/* Linear layers under tensor parallelism. Every matrix product of the model is made here.
 *
 *                 a rank holds     forward                backward
 *   column layer  some outputs     no traffic             d_x is summed over the ranks
 *   row layer     some inputs      y is summed over them  no traffic
 *
 * What is summed over ranks is fp32. */
#ifndef RS_TRAIN_PARALLEL_LINEAR_H
#define RS_TRAIN_PARALLEL_LINEAR_H

#include "state.h"

typedef struct rs_linear {
    rs_tensor *weight; /* (out, in) */
    rs_tensor *bias;   /* or NULL */
} rs_linear;

/* y = x weight' + bias. */
void rs_linear_forward(const rs_state *state, rs_matrix y, const rs_linear *linear, rs_matrix x);
/* d_x = d_y weight, or += with `accumulate`. For column layers that is one rank's term: add those
 * of the layers that read the same x, then call rs_sum_over_parts once. */
void rs_linear_input_gradient(const rs_state *state, rs_matrix d_x, const rs_linear *linear,
                              rs_matrix d_y, bool accumulate);
/* Adds to the gradients of the weight and the bias. */
void rs_linear_weight_gradient(const rs_state *state, const rs_linear *linear, rs_matrix d_y,
                               rs_matrix x);

/* Sums terms that were made from each rank's part of a tensor. Does nothing if it is whole. */
void rs_sum_over_parts(const rs_state *state, const rs_tensor *tensor, rs_matrix terms);

#endif
