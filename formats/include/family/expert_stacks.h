/* Tensors that stack a layer's experts on a leading axis, as transformers 5 holds them. A dialect
 * names each slice "<tensor>[<expert>]". The shard of a stack of shape (experts, rows, cols) is the
 * matrix (experts * rows, cols), whose elements are in the same order. */
#ifndef RS_FAMILY_EXPERT_STACKS_H
#define RS_FAMILY_EXPERT_STACKS_H

#include "family/binder.h"

#define RS_STACKED_DIALECT RS_CANONICAL "_stacked"
#define RS_MOST_STACKED_EXPERTS 10000

/* rs_bind for one cell. Unless the rules explain every slice, stacks are taken as they are. */
rs_status rs_bind_stacks(rs_binding binding, rs_stored_tensors *stored_tensors, rs_arena *scratch,
                         rs_error *err);
/* Joins the shards of a target's slices, and gives the shape that each shard is stored in. */
rs_status rs_join_stacks(rs_shape **shapes, rs_metadata *metadata, rs_error *err);

#endif
