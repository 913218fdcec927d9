/* The Llama shape, as a chain of modules: the embedding, the layers, the final norm and the head.
 * These are the modules that a pipeline is cut between. Each reads the fp32 residual stream (rows,
 * width) and writes the next; backwards, each turns the gradient of its output into that of its
 * input. */
#ifndef RS_TRAIN_MODEL_NETWORK_H
#define RS_TRAIN_MODEL_NETWORK_H

#include "model/config.h"
#include "parallel/sharding.h"

typedef struct rs_network {
    /* Set by the caller. */
    rs_state *state;
    rs_config config;
    const rs_topology *topology;
    uint64_t sequence_length;
    uint64_t max_sequences; /* in a pass */
    uint64_t seed;
    float dropout; /* of what each sublayer adds to the stream */
    bool recomputes;
    bool keeps_nothing; /* for a backward pass, so modules run only through rs_network_apply */

    RS_ARRAY(struct rs_module) modules; /* those of this stage */
    rs_span *chunks;                    /* (vpp): the modules of each */
    rs_matrix angles;
    char *scratch; /* these three serve one module at a time */
    char *transient_weights;
    char *transient_gradients;
    double *loss; /* on the device: backward passes add their tokens' losses to it */
} rs_network;

/* One micro-batch on its way forward and back through one chunk. */
typedef struct rs_micro_batch {
    rs_span modules;
    uint64_t rows;      /* tokens: whole sequences, perhaps none */
    uint64_t first_row; /* in the step's global batch */
    uint64_t step;
    float loss_scale;   /* of each token's loss, in the gradient */
    bool is_evaluation; /* nothing is dropped, and the forward pass adds to the loss */
    /* All below are on the device. */
    uint32_t *inputs;  /* (rows): set only in the model's first chunk */
    uint32_t *targets; /* set only in its last */
    /* The caller lends two messages. The first is what the previous chunk made, and lasts until the
     * backward pass. That pass turns the second from the next chunk's into the previous one's. */
    void *input;
    void *d_stream;
    void **streams; /* (the network's modules): the output of each; the chunk's last is a message */
    char **saved;   /* (the network's modules): what each keeps for its backward pass */
    rs_arena **saved_arenas; /* their owners, where gradients take that memory over; else NULLs */
} rs_micro_batch;

rs_status rs_network_init(rs_network *network, rs_error *err);
/* `chunk` counts this stage's chunks. */
rs_status rs_micro_batch_init(rs_micro_batch *pass, const rs_network *network, int chunk,
                              rs_error *err);
/* The size of what passes between two chunks, in either direction: the stream, and then the loads
 * of any experts. */
uint64_t rs_message_bytes(const rs_network *network, uint64_t rows);

/* Both are collective. The head has no forward pass: it makes logits, loss and gradient in its
 * backward pass, a few rows at a time. */
void rs_network_forward(const rs_network *network, const rs_micro_batch *pass);
void rs_network_backward(const rs_network *network, const rs_micro_batch *pass);

/* Gives a module's transient tensors their memory, in place of any other module's. */
void rs_network_place_tensors(const rs_network *network, const struct rs_module *module);
/* Evaluates a layer or the final norm, whose weights are in place. Both matrices are messages. */
void rs_network_apply(const rs_network *network, const struct rs_module *module, rs_matrix output,
                      rs_matrix input);

/* Gives this rank's masters fresh values, which depend only on the seed. */
rs_status rs_network_randomize(const rs_network *network, rs_error *err);

#endif
