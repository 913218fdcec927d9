/* The interface of a module: the embedding, a layer, the final norm or the output head. */
#ifndef RS_TRAIN_MODEL_MODULE_H
#define RS_TRAIN_MODEL_MODULE_H

#include "model/network.h"
#include "parallel/linear.h"

typedef struct rs_module rs_module;

/* What one module works with during one micro-batch. */
typedef struct rs_frame {
    const rs_network *network;
    const rs_state *state;
    rs_device *device;
    const rs_module *module;
    const rs_micro_batch *pass;
    rs_matrix input; /* (rows, width), fp32 */
    rs_matrix output;
    rs_matrix d_stream;
    rs_bump saved;   /* lasts from the forward to the backward pass */
    rs_bump scratch; /* lasts for one call */
} rs_frame;

typedef struct rs_module_kind {
    /* Finds the module's tensors. */
    rs_status (*bind)(rs_module *, const rs_network *, rs_error *);
    /* Makes the same bump allocations as the forward and backward passes, to measure them. */
    void (*measure)(rs_frame *);
    void (*forward)(rs_frame *); /* optional */
    void (*backward)(rs_frame *);
    void (*evaluate)(rs_frame *); /* optional: adds to the loss, where there is no backward pass */
} rs_module_kind;

struct rs_module {
    const rs_module_kind *kind;
    uint64_t layer;
    const char *prefix; /* of its parameters' names */
    rs_tensor_list tensors;
    void *parts; /* the same tensors, in a struct of the kind's own */
};

extern const rs_module_kind rs_embedding_module, rs_layer_module, rs_final_norm_module,
    rs_head_module;

/* These take names without the module's prefix and without ".weight". */
rs_status rs_module_bind_weight(rs_tensor **out, rs_module *module, const rs_network *network,
                                const char *name, rs_error *err);
/* The weights come before the biases, so that transient ones lie end to end. */
rs_status rs_module_bind_linears(rs_linear *out, rs_module *module, const rs_network *network,
                                 const char *prefix, const char *const *names, size_t count,
                                 rs_error *err);
bool rs_module_has(const rs_module *module, const rs_network *network, const char *prefix,
                   const char *name);

/* A matrix with a row for each token, in the dtype of the activations. */
static inline rs_matrix rs_alloc_activations(const rs_frame *frame, rs_bump *bump, uint64_t cols) {
    return rs_bump_alloc(bump, frame->state->dtype, frame->pass->rows, cols);
}

static inline rs_linear_pass rs_alloc_linear_pass(const rs_frame *frame, rs_bump *bump,
                                                  uint64_t rows) {
    float *terms = rs_bump_floats(bump, frame->state->grain * rows * frame->network->config.width);
    return (rs_linear_pass){.state = frame->state,
                            .sequence_length = frame->network->sequence_length,
                            .counts = NULL,
                            .terms = terms};
}

/* (experts, max_sequences), after the rows of a message: how many tokens of each sequence chose
 * each expert. Forwards it counts the layers so far, and backwards all of them. */
static inline rs_matrix rs_expert_loads(const rs_frame *frame, rs_matrix stream) {
    return rs_dense(rs_matrix_at(&stream, stream.rows, 0), RS_F32, frame->network->config.experts,
                    frame->network->max_sequences);
}

static inline void rs_copy_expert_loads(const rs_frame *frame, rs_matrix stream) {
    frame->device->add(frame->device, rs_expert_loads(frame, stream), RS_NO_MATRIX,
                       rs_expert_loads(frame, frame->input), RS_NO_DROPOUT);
}

/* A mask that is the same whenever, and on whichever rank, it is asked for. */
rs_dropout rs_frame_dropout(const rs_frame *frame, const char *purpose, double rate);

#endif
