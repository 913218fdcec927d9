/* PEFT's "target_parameters": adapters of tensors that are no linear layer's weight, such as a
 * router or a stack of experts. They are named after the module of the running model, and a module
 * with several nests them, with one "base_layer." more for each earlier tensor. */
#ifndef RS_CHECKPOINT_TARGET_PARAMETERS_H
#define RS_CHECKPOINT_TARGET_PARAMETERS_H

#include "tensor/combine.h"

/* The tensors of the running model that a config names, in the order of their modules. */
typedef struct rs_target_parameters {
    const json_object *config;
    RS_ARRAY(rs_shard) shards;
    /* Whether some adapter's shapes have shown that B runs along the rows of a stack's matrices, or
     * along their columns. That depends on the class of the experts and on PEFT's version. */
    bool has_b_along_rows;
    bool has_b_along_cols;
} rs_target_parameters;

rs_status rs_target_parameters_list(rs_target_parameters *out, const json_object *config,
                                    const rs_model *base, rs_arena *arena, rs_error *err);

/* The tensor that an adapter is of, or NULL if it is an ordinary layer's. `layer` is the adapter's
 * name without ".lora_B.weight". Checks the shapes of A and B. */
rs_status rs_target_parameters_find(const rs_shard **out, rs_target_parameters *targets,
                                    const char *layer, const rs_shape *a, const rs_shape *b,
                                    rs_arena *arena, rs_error *err);

/* The matrices of a stack, or 1. */
static inline uint64_t rs_target_experts(const rs_shard *shard) {
    return shard->shape.ndim == 3 ? shard->shape.dims[0] : 1;
}

/* Makes a merge that of one box of the tensor. All adapters must have been found first. */
rs_status rs_target_parameters_place(rs_derivation *sum, const rs_target_parameters *targets,
                                     const rs_shard *shard, const rs_box *box, rs_arena *arena,
                                     rs_error *err);

#endif
