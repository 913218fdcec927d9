/* Tensors that stack a layer's experts on a leading axis, as transformers 5 holds them. A dialect
 * names each slice "<tensor>[<expert>]". The shard of a stack of shape (experts, rows, cols) is the
 * matrix (experts * rows, cols), whose elements are in the same order. */
#ifndef RS_CONTAINER_STACKS_H
#define RS_CONTAINER_STACKS_H

#include "container/torch_save.h"
#include "family/binder.h"

#define RS_STACKED_DIALECT "hf_stacked"

/* rs_bind for one cell. Unless the rules explain every slice, stacks are taken as they are. */
rs_status rs_bind_stacks(rs_metadata *metadata, const char *framework,
                         rs_stored_tensors *stored_tensors, rs_arena *scratch, rs_error *err);
/* Joins the shards of a target's slices, and gives the shape that each shard is stored in. */
rs_status rs_join_stacks(rs_shape **shapes, rs_metadata *metadata, rs_error *err);

/* rs_torch_place for a shard that may be of a stack. The tensor is the box at `origin` of a stored
 * one of shape `whole`; both are NULL if it is all of it. */
rs_status rs_place_stacked(rs_torch_placer *placer, size_t shard, int slot,
                           const rs_torch_tensor *tensor, const uint64_t *origin,
                           const rs_shape *whole, rs_error *err);

#endif
