/* Data parallelism and sharding: moving weights from their owners, and gradients to them. The
 * strategies differ only in their buckets:
 *
 *            owner           gradients                          weights
 *   none     every rank      all-reduce after the last pass     stay
 *   v1       one rank        reduce after the last pass         broadcast after the update
 *   v2       equal slices    reduce-scatter after the last      all-gather after the update
 *   stage 2  one rank        reduce in each pass                broadcast after the update
 *   stage 3  equal slices    reduce-scatter in each pass        all-gather in each pass
 *
 * With `overlaps`, a bucket's sum starts as soon as the step's last addition to it is made.
 *
 * All functions but the first two are collective. */
#ifndef RS_TRAIN_PARALLEL_SHARDING_H
#define RS_TRAIN_PARALLEL_SHARDING_H

#include "bump.h"
#include "state.h"

/* The tensors that one module uses. */
typedef RS_ARRAY(rs_tensor *) rs_tensor_list;

/* Counts the uses of each bucket. Call it once for each module. */
void rs_sharding_count_uses(const rs_tensor_list *tensors);
/* Allocates the whole buffers of transient weights and gradients. */
void rs_sharding_alloc(const rs_tensor_list *tensors, rs_bump *weights, rs_bump *gradients);
/* Zeroes the gradients, and counts what each bucket has to wait for. */
void rs_sharding_begin_step(const rs_state *state, uint64_t passes);
/* Between these two, rs_weight is valid, and in a backward pass rs_gradient may be added to. */
void rs_sharding_before_use(const rs_state *state, const rs_tensor_list *tensors, bool is_backward);
void rs_sharding_after_backward(const rs_state *state, const rs_tensor_list *tensors);

/* After a step's last pass: leaves every owner with the sum over all data ranks, and over both
 * ends of the pipeline for a tied tensor. */
void rs_sharding_reduce_gradients(const rs_state *state);
/* After the owners have changed their weights. */
void rs_sharding_gather_weights(const rs_state *state);

#endif
