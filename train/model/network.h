/* The Llama shape, as a chain of items: the embedding, the layers, the final norm and the head.
 * These are the items that a pipeline is cut between. Each reads one fp32 stream (rows, width) and
 * writes the next; backwards, each turns the gradient of its output into that of its input. */
#ifndef RS_TRAIN_MODEL_NETWORK_H
#define RS_TRAIN_MODEL_NETWORK_H

#include "model/config.h"
#include "parallel/sharding.h"

typedef struct rs_network {
    /* Set by the caller. */
    rs_state *state;
    rs_config config;
    uint64_t sequence_length;
    uint64_t max_sequences; /* in a pass */
    uint64_t seed;
    float dropout; /* of what each half of a layer adds to the stream */
    bool recomputes;

    RS_ARRAY(struct rs_item) items;
    rs_matrix angles;
    char *scratch; /* these three serve one item at a time */
    char *transient_weights;
    char *transient_gradients;
    double *loss; /* on the device: backward passes add their tokens' losses to it */
} rs_network;

/* One micro-batch on its way forward and back. */
typedef struct rs_micro_batch {
    uint64_t rows;      /* tokens: whole sequences, perhaps none */
    uint64_t first_row; /* in the step's global batch */
    uint64_t step;
    float loss_scale; /* of each token's loss, in the gradient */
    uint32_t *inputs; /* (rows) on the device, as is all below */
    uint32_t *targets;
    void **streams; /* (items): the output of each */
    void *d_stream;
    char **saved; /* (items): what each keeps for its backward pass */
} rs_micro_batch;

rs_status rs_network_init(rs_network *network, rs_error *err);
rs_status rs_micro_batch_init(rs_micro_batch *pass, const rs_network *network, rs_error *err);

/* These run items [span.begin, span.end), and are collective. The head has no forward pass: it
 * makes logits, loss and gradient in its backward pass, a few rows at a time. */
void rs_network_forward(const rs_network *network, const rs_micro_batch *pass, rs_span span);
void rs_network_backward(const rs_network *network, const rs_micro_batch *pass, rs_span span);

/* Gives this rank's masters fresh values, which depend only on the seed. */
rs_status rs_network_randomize(const rs_network *network, rs_error *err);

#endif
