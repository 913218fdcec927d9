/* The SwiGLU feed-forward network, on its own or as an expert. A tensor-parallel rank has some of
 * its hidden units. */
#ifndef RS_TRAIN_MODEL_FEED_FORWARD_H
#define RS_TRAIN_MODEL_FEED_FORWARD_H

#include "model/module.h"

enum {
    RS_GATE,
    RS_UP,
    RS_DOWN,
    RS_PROJECTIONS
};

typedef struct rs_feed_forward {
    rs_linear projections[RS_PROJECTIONS];
} rs_feed_forward;

typedef struct rs_hidden_units {
    rs_matrix gate_up; /* (rows, twice this rank's units); the backward pass leaves its gradient */
    rs_matrix product; /* cheaper to make again than to keep; then its gradient */
} rs_hidden_units;

rs_status rs_feed_forward_bind(rs_feed_forward *out, rs_module *module, const rs_network *network,
                               const char *prefix, const char *const names[RS_PROJECTIONS],
                               rs_error *err);
rs_hidden_units rs_feed_forward_alloc(rs_frame *frame, const rs_feed_forward *network,
                                      uint64_t rows);
void rs_feed_forward_run(const rs_linear_pass *pass, const rs_feed_forward *network,
                         const rs_hidden_units *units, rs_matrix y, rs_matrix x);
void rs_feed_forward_run_backward(const rs_linear_pass *pass, const rs_feed_forward *network,
                                  const rs_hidden_units *units, rs_matrix d_x, rs_matrix d_y,
                                  rs_matrix x);

#endif
