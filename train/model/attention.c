/* Self-attention. A tensor-parallel rank has some query heads, and either the key-value heads that
 * only they read, or all of those. */
#include "model/shared_heads.h"
#include "model/sublayer.h"

enum {
    Q,
    K,
    V,
    INPUTS
};

typedef struct projections {
    rs_linear inputs[INPUTS];
    rs_linear output;
} projections;

typedef struct attention_buffers {
    rs_attention op;
    rs_matrix d_inputs[INPUTS];
    rs_matrix d_out;
    rs_linear_pass pass;
    rs_matrix d_x_of_shared;
    rs_head_copies copies;
} attention_buffers;

static bool partitions_share_heads(const projections *p) {
    return p->inputs[K].partitions < p->inputs[Q].partitions;
}

static bool uses_copies(const rs_frame *f, const projections *p) {
    return f->state->grain && partitions_share_heads(p);
}

static rs_status check_heads(const projections *p, const rs_network *network, rs_error *err) {
    const rs_config *config = &network->config;
    rs_rect q = p->inputs[Q].weight->rect;
    rs_rect k = p->inputs[K].weight->rect;
    uint64_t group = config->heads / config->kv_heads;
    bool has_whole_heads = q.row % config->head_size == 0 && q.rows % config->head_size == 0;
    bool has_own_keys = q.row == k.row * group && q.rows == k.rows * group;
    if (has_whole_heads &&
        (!p->inputs[K].weight->is_split || (has_own_keys && k.rows % config->head_size == 0)))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "--tp %d does not divide %" PRIu64 " attention heads with %" PRIu64
                   " key-value heads",
                   network->state->grid->tp->size, config->heads, config->kv_heads);
}

static rs_status bind(void **parts, rs_module *module, const rs_network *network, rs_error *err) {
    projections *p;
    RS_NEW(p, 1, network->state->arena, err);
    RS_TRY(rs_module_bind_linear(&p->inputs[Q], module, network, "self_attn.q_proj", err));
    RS_TRY(rs_module_bind_linear(&p->inputs[K], module, network, "self_attn.k_proj", err));
    RS_TRY(rs_module_bind_linear(&p->inputs[V], module, network, "self_attn.v_proj", err));
    RS_TRY(rs_module_bind_linear(&p->output, module, network, "self_attn.o_proj", err));
    const rs_config *config = &network->config;
    for (int i = 0; i < INPUTS; i++)
        RS_TRY(rs_linear_partition(&p->inputs[i], network->state, RS_COLUMN_PARALLEL,
                                   i == Q ? config->heads : config->kv_heads, err));
    RS_TRY(rs_linear_partition(&p->output, network->state, RS_ROW_PARALLEL, config->heads, err));
    *parts = p;
    return check_heads(p, network, err);
}

static attention_buffers alloc_buffers(rs_frame *f, const projections *p) {
    const rs_config *config = &f->network->config;
    rs_rect q = p->inputs[Q].weight->rect;
    rs_rect k = p->inputs[K].weight->rect;
    attention_buffers m = {
        .op = {
            .sequence_length = f->network->sequence_length,
            .head_size = config->head_size,
            .group = config->heads / config->kv_heads,
            .first_head = q.row / config->head_size,
            .first_kv_head = k.row / config->head_size,
            .dropout = rs_frame_dropout(f, "attention", config->attention_dropout),
        }};
    m.op.q = rs_alloc_activations(f, &f->saved, q.rows);
    m.op.k = rs_alloc_activations(f, &f->saved, k.rows);
    m.op.v = rs_alloc_activations(f, &f->saved, k.rows);
    m.op.out = rs_alloc_activations(f, &f->saved, q.rows);
    m.op.log_sums = rs_bump_floats(&f->saved, f->pass->rows * q.rows / config->head_size);
    for (int i = 0; i < INPUTS; i++)
        m.d_inputs[i] = rs_alloc_activations(f, &f->scratch, i == Q ? q.rows : k.rows);
    m.d_out = rs_alloc_activations(f, &f->scratch, q.rows);
    m.pass = rs_alloc_linear_pass(f, &f->scratch, f->pass->rows);
    if (partitions_share_heads(p))
        m.d_x_of_shared = rs_bump_alloc(&f->scratch, RS_F32, f->pass->rows, config->width);
    if (uses_copies(f, p))
        m.copies = rs_head_copies_alloc(f, &m.op);
    return m;
}

static void measure(rs_frame *f, const void *parts) {
    alloc_buffers(f, parts);
}

static void forward(rs_frame *f, const void *parts, rs_matrix y, rs_matrix x) {
    const projections *p = parts;
    attention_buffers m = alloc_buffers(f, p);
    rs_linear_forward(&m.pass, m.op.q, &p->inputs[Q], x);
    rs_linear_forward(&m.pass, m.op.k, &p->inputs[K], x);
    rs_linear_forward(&m.pass, m.op.v, &p->inputs[V], x);
    f->device->rope(f->device, m.op.q, f->network->angles, false);
    f->device->rope(f->device, m.op.k, f->network->angles, false);
    if (uses_copies(f, p))
        rs_attention_on_copies(f, &m.copies, &m.op);
    else
        f->device->attention(f->device, &m.op);
    rs_linear_forward(&m.pass, y, &p->output, m.op.out);
}

/* The keys and values get what the queries of all ranks gave. */
static void attend_backward(const rs_frame *f, const projections *p, const attention_buffers *m) {
    if (uses_copies(f, p)) {
        rs_attention_backward_on_copies(f, &m->copies, m->d_inputs, m->d_out, &m->op);
        return;
    }
    f->device->attention_backward(f->device, m->d_inputs[Q], m->d_inputs[K], m->d_inputs[V],
                                  m->d_out, &m->op);
    for (int i = K; i <= V && partitions_share_heads(p); i++)
        rs_all_reduce_tp(f->state, p->inputs[Q].weight, m->d_inputs[i]);
}

static void backward(rs_frame *f, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x) {
    const projections *p = parts;
    attention_buffers m = alloc_buffers(f, p);
    rs_linear_input_gradient(&m.pass, m.d_out, &p->output, &d_y, 1);
    rs_linear_weight_gradient(&m.pass, &p->output, d_y, m.op.out);
    attend_backward(f, p, &m);
    f->device->rope(f->device, m.d_inputs[Q], f->network->angles, true);
    f->device->rope(f->device, m.d_inputs[K], f->network->angles, true);
    for (int i = 0; i < INPUTS; i++)
        rs_linear_weight_gradient(&m.pass, &p->inputs[i], m.d_inputs[i], x);
    rs_linear_input_gradient(&m.pass, d_x, p->inputs, m.d_inputs,
                             partitions_share_heads(p) ? 1 : INPUTS);
    if (partitions_share_heads(p)) {
        rs_linear_input_gradient(&m.pass, m.d_x_of_shared, p->inputs + K, m.d_inputs + K, 2);
        f->device->add(f->device, d_x, d_x, m.d_x_of_shared, RS_NO_DROPOUT);
    }
}

const rs_sublayer_kind rs_attention_sublayer = {.norm_name = "input_layernorm",
                                                .bind = bind,
                                                .measure = measure,
                                                .forward = forward,
                                                .backward = backward};
