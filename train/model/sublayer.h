/* The two sublayers of a decoder layer: attention, and the MLP or experts. Each maps the normed
 * residual stream to what is added to the stream. */
#ifndef RS_TRAIN_MODEL_SUBLAYER_H
#define RS_TRAIN_MODEL_SUBLAYER_H

#include "model/module.h"

/* All matrices are (rows, width). Those that are written are fp32, and complete on every rank. */
typedef struct rs_sublayer_kind {
    const char *norm_name;
    rs_status (*bind)(void **parts, rs_module *, const rs_network *, rs_error *);
    void (*measure)(rs_frame *, const void *parts);
    void (*forward)(rs_frame *, const void *parts, rs_matrix y, rs_matrix x);
    void (*backward)(rs_frame *, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x);
} rs_sublayer_kind;

extern const rs_sublayer_kind rs_attention_sublayer, rs_feed_forward_sublayer, rs_experts_sublayer;

#endif
