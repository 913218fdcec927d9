/* The SwiGLU feed-forward network. A tensor-parallel rank has some of its hidden units. */
#include "model/branch.h"

typedef struct projections {
    rs_linear gate;
    rs_linear up;
    rs_linear down;
} projections;

typedef struct memory {
    rs_matrix gate; /* the backward pass turns these two into their gradients */
    rs_matrix up;
    rs_matrix hidden; /* cheaper to make again than to keep; then its gradient */
} memory;

static rs_status bind(void **parts, rs_item *item, const rs_network *network, rs_error *err) {
    projections *p;
    RS_NEW(p, 1, network->state->arena, err);
    *parts = p;
    RS_TRY(rs_item_bind_linear(&p->gate, item, network, "mlp.gate_proj", err));
    RS_TRY(rs_item_bind_linear(&p->up, item, network, "mlp.up_proj", err));
    return rs_item_bind_linear(&p->down, item, network, "mlp.down_proj", err);
}

static memory carve(rs_frame *f, const projections *p) {
    uint64_t units = p->gate.weight->rect.rows;
    memory m;
    m.gate = rs_carve_rows(f, &f->saved, units);
    m.up = rs_carve_rows(f, &f->saved, units);
    m.hidden = rs_carve_rows(f, &f->scratch, units);
    return m;
}

static void measure(rs_frame *f, const void *parts) {
    carve(f, parts);
}

static void forward(rs_frame *f, const void *parts, rs_matrix y, rs_matrix x) {
    const projections *p = parts;
    memory m = carve(f, p);
    rs_linear_forward(f->state, m.gate, &p->gate, x);
    rs_linear_forward(f->state, m.up, &p->up, x);
    f->device->swiglu(f->device, m.hidden, m.gate, m.up);
    rs_linear_forward(f->state, y, &p->down, m.hidden);
}

static void backward(rs_frame *f, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x) {
    const projections *p = parts;
    memory m = carve(f, p);
    f->device->swiglu(f->device, m.hidden, m.gate, m.up);
    rs_linear_weight_gradient(f->state, &p->down, d_y, m.hidden);
    rs_linear_input_gradient(f->state, m.hidden, &p->down, d_y, false);
    f->device->swiglu_backward(f->device, m.gate, m.up, m.hidden);
    rs_linear_input_gradient(f->state, d_x, &p->gate, m.gate, false);
    rs_linear_weight_gradient(f->state, &p->gate, m.gate, x);
    rs_linear_input_gradient(f->state, d_x, &p->up, m.up, true);
    rs_linear_weight_gradient(f->state, &p->up, m.up, x);
    rs_sum_over_parts(f->state, p->gate.weight, d_x);
}

const rs_branch_kind rs_feed_forward_branch = {"post_attention_layernorm", bind, measure, forward,
                                               backward};
