#include "model/feed_forward.h"

#include "model/sublayer.h"

rs_status rs_feed_forward_bind(rs_feed_forward *out, rs_module *module, const rs_network *network,
                               const char *prefix, const char *const names[RS_PROJECTIONS],
                               rs_error *err) {
    rs_linear *linears = out->projections;
    RS_TRY(rs_module_bind_linears(linears, module, network, prefix, names, RS_PROJECTIONS, err));
    uint64_t units = rs_shape_rows(&linears[RS_GATE].weight->param->shape);
    for (int i = 0; i < RS_PROJECTIONS; i++)
        RS_TRY(rs_linear_partition(&linears[i], network->state,
                                   i == RS_DOWN ? RS_ROW_PARALLEL : RS_COLUMN_PARALLEL, units,
                                   err));
    return RS_OK;
}

rs_hidden_units rs_feed_forward_alloc(rs_frame *f, const rs_feed_forward *network, uint64_t rows) {
    uint64_t cols = network->projections[RS_GATE].weight->rect.rows;
    return (rs_hidden_units){.gate_up = rs_bump_alloc(&f->saved, f->state->dtype, rows, 2 * cols),
                             .product = rs_bump_alloc(&f->scratch, f->state->dtype, rows, cols)};
}

void rs_feed_forward_run(const rs_linear_pass *pass, const rs_feed_forward *network,
                         const rs_hidden_units *units, rs_matrix y, rs_matrix x) {
    rs_device *device = pass->state->device;
    const rs_linear *linears = network->projections;
    rs_linear_forward(pass, units->gate_up, linears, 2, x);
    device->swiglu(device, units->product, rs_linear_columns(units->gate_up, linears, RS_GATE),
                   rs_linear_columns(units->gate_up, linears, RS_UP));
    rs_linear_forward(pass, y, &linears[RS_DOWN], 1, units->product);
}

void rs_feed_forward_run_backward(const rs_linear_pass *pass, const rs_feed_forward *network,
                                  const rs_hidden_units *units, rs_matrix d_x, rs_matrix d_y,
                                  rs_matrix x) {
    rs_device *device = pass->state->device;
    const rs_linear *linears = network->projections;
    rs_matrix gate = rs_linear_columns(units->gate_up, linears, RS_GATE);
    rs_matrix up = rs_linear_columns(units->gate_up, linears, RS_UP);
    device->swiglu(device, units->product, gate, up);
    rs_linear_weight_gradient(pass, &linears[RS_DOWN], 1, d_y, units->product);
    rs_linear_input_gradient(pass, units->product, &linears[RS_DOWN], 1, d_y);
    device->swiglu_backward(device, gate, up, units->product);
    rs_linear_weight_gradient(pass, linears, 2, units->gate_up, x);
    rs_linear_input_gradient(pass, d_x, linears, 2, units->gate_up);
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
