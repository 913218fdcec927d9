#include "model/feed_forward.h"

#include "model/sublayer.h"

rs_status rs_feed_forward_bind(rs_feed_forward *out, rs_module *module, const rs_network *network,
                               const char *prefix, const char *const names[RS_PROJECTIONS],
                               rs_error *err) {
    for (int i = 0; i < RS_PROJECTIONS; i++) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, network->state->arena, err, "%s.%s", prefix, names[i]));
        RS_TRY(rs_module_bind_linear(&out->projections[i], module, network, name, err));
        RS_TRY(rs_linear_partition(&out->projections[i], network->state,
                                   i == RS_DOWN ? RS_ROW_PARALLEL : RS_COLUMN_PARALLEL,
                                   network->config.hidden_units, err));
    }
    return RS_OK;
}

rs_hidden_units rs_feed_forward_alloc(rs_frame *f, const rs_feed_forward *network, uint64_t rows) {
    uint64_t cols = network->projections[RS_GATE].weight->rect.rows;
    rs_hidden_units units;
    units.inputs[RS_GATE] = rs_bump_alloc(&f->saved, f->state->dtype, rows, cols);
    units.inputs[RS_UP] = rs_bump_alloc(&f->saved, f->state->dtype, rows, cols);
    units.product = rs_bump_alloc(&f->scratch, f->state->dtype, rows, cols);
    return units;
}

void rs_feed_forward_run(const rs_linear_pass *pass, const rs_feed_forward *network,
                         const rs_hidden_units *units, rs_matrix y, rs_matrix x) {
    rs_device *device = pass->state->device;
    for (int i = RS_GATE; i <= RS_UP; i++)
        rs_linear_forward(pass, units->inputs[i], &network->projections[i], x);
    device->swiglu(device, units->product, units->inputs[RS_GATE], units->inputs[RS_UP]);
    rs_linear_forward(pass, y, &network->projections[RS_DOWN], units->product);
}

void rs_feed_forward_run_backward(const rs_linear_pass *pass, const rs_feed_forward *network,
                                  const rs_hidden_units *units, rs_matrix d_x, rs_matrix d_y,
                                  rs_matrix x) {
    rs_device *device = pass->state->device;
    const rs_linear *down = &network->projections[RS_DOWN];
    device->swiglu(device, units->product, units->inputs[RS_GATE], units->inputs[RS_UP]);
    rs_linear_weight_gradient(pass, down, d_y, units->product);
    rs_linear_input_gradient(pass, units->product, down, &d_y, 1);
    device->swiglu_backward(device, units->inputs[RS_GATE], units->inputs[RS_UP], units->product);
    for (int i = RS_GATE; i <= RS_UP; i++)
        rs_linear_weight_gradient(pass, &network->projections[i], units->inputs[i], x);
    rs_linear_input_gradient(pass, d_x, network->projections, units->inputs,
                             RS_COUNT(units->inputs));
}

/* ---- As a sublayer. ---- */

typedef struct mlp_buffers {
    rs_linear_pass pass;
    rs_hidden_units units;
} mlp_buffers;

static rs_status bind(void **parts, rs_module *module, const rs_network *network, rs_error *err) {
    static const char *const names[] = {"gate_proj", "up_proj", "down_proj"};
    rs_feed_forward *dense;
    RS_NEW(dense, 1, network->state->arena, err);
    *parts = dense;
    return rs_feed_forward_bind(dense, module, network, "mlp", names, err);
}

static mlp_buffers alloc_buffers(rs_frame *f, const rs_feed_forward *network) {
    mlp_buffers m;
    m.pass = rs_alloc_linear_pass(f, &f->scratch, f->pass->rows);
    m.units = rs_feed_forward_alloc(f, network, f->pass->rows);
    return m;
}

static void measure(rs_frame *f, const void *parts) {
    alloc_buffers(f, parts);
}

static void forward(rs_frame *f, const void *parts, rs_matrix y, rs_matrix x) {
    mlp_buffers m = alloc_buffers(f, parts);
    rs_feed_forward_run(&m.pass, parts, &m.units, y, x);
}

static void backward(rs_frame *f, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x) {
    mlp_buffers m = alloc_buffers(f, parts);
    rs_feed_forward_run_backward(&m.pass, parts, &m.units, d_x, d_y, x);
}

const rs_sublayer_kind rs_feed_forward_sublayer = {.norm_name = "post_attention_layernorm",
                                                   .bind = bind,
                                                   .measure = measure,
                                                   .forward = forward,
                                                   .backward = backward};
