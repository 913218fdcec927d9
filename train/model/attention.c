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
    rs_tensor *norms[V]; /* of each head of q and of k, or NULL */
} projections;

/* An RMS norm over each head. Its matrices have a row for each head of each token. */
typedef struct head_norm {
    rs_norm op;
    rs_matrix y; /* or its gradient */
    rs_matrix d_x;
    rs_matrix d_weight; /* of this rank's heads */
} head_norm;

typedef struct attention_buffers {
    rs_attention op;
    /* q, k and v side by side. If partitions share heads, k and v are in the second. */
    rs_matrix joined[2];
    rs_matrix d_joined[2];
    rs_matrix inputs[INPUTS]; /* views of those */
    rs_matrix d_inputs[INPUTS];
    head_norm norms[V];
    rs_matrix d_out;
    rs_linear_pass pass;
    rs_matrix d_x_of_shared;
    rs_head_copies copies;
} attention_buffers;

static bool partitions_share_heads(const projections *p) {
    return p->inputs[K].partitions < p->inputs[Q].partitions;
}

/* How many of the inputs are cut as q is. */
static size_t joined_with_q(const projections *p) {
    return partitions_share_heads(p) ? 1 : INPUTS;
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
    static const char *const names[] = {"q_proj", "k_proj", "v_proj", "o_proj"};
    static const char *const norm_names[] = {"self_attn.q_norm", "self_attn.k_norm"};
    const rs_config *config = &network->config;
    projections *p;
    RS_NEW(p, 1, network->state->arena, err);
    RS_TRY(rs_module_bind_linears(p->inputs, module, network, "self_attn", names, INPUTS, err));
    RS_TRY(
        rs_module_bind_linears(&p->output, module, network, "self_attn", names + INPUTS, 1, err));
    for (int i = Q; i <= K && config->norms_heads; i++)
        RS_TRY(rs_module_bind_weight(&p->norms[i], module, network, norm_names[i], err));
    for (int i = 0; i < INPUTS; i++)
        RS_TRY(rs_linear_partition(&p->inputs[i], network->state, RS_COLUMN_PARALLEL,
                                   i == Q ? config->heads : config->kv_heads, err));
    RS_TRY(rs_linear_partition(&p->output, network->state, RS_ROW_PARALLEL, config->heads, err));
    *parts = p;
    return check_heads(p, network, err);
}

static void alloc_inputs(rs_matrix joined[2], rs_matrix inputs[INPUTS], rs_frame *f, rs_bump *bump,
                         const projections *p) {
    uint64_t cols[2] = {0};
    for (size_t i = 0; i < INPUTS; i++)
        cols[i >= joined_with_q(p)] += p->inputs[i].weight->rect.rows;
    joined[0] = rs_alloc_activations(f, bump, cols[0]);
    joined[1] = rs_alloc_activations(f, bump, cols[1]);
    for (size_t i = 0; i < INPUTS; i++)
        inputs[i] = i < joined_with_q(p) ? rs_linear_columns(joined[0], p->inputs, i)
                                         : rs_linear_columns(joined[1], p->inputs + K, i - K);
}

static head_norm alloc_head_norm(rs_frame *f, uint64_t cols) {
    const rs_config *config = &f->network->config;
    uint64_t size = config->head_size;
    uint64_t rows = f->pass->rows * (cols / size);
    head_norm n = {.op = {.epsilon = (float)config->norm_epsilon}};
    n.op.x = rs_bump_alloc(&f->saved, f->state->dtype, rows, size);
    n.op.scales = rs_bump_floats(&f->saved, rows);
    n.y = rs_bump_alloc(&f->scratch, f->state->dtype, rows, size);
    n.d_x = rs_bump_alloc(&f->scratch, f->state->dtype, rows, size);
    n.d_weight = rs_bump_alloc(&f->scratch, f->state->grain ? RS_FIXED : RS_F32, 1, size);
    return n;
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
    alloc_inputs(m.joined, m.inputs, f, &f->saved, p);
    alloc_inputs(m.d_joined, m.d_inputs, f, &f->scratch, p);
    m.op.q = m.inputs[Q];
    m.op.k = m.inputs[K];
    m.op.v = m.inputs[V];
    m.op.out = rs_alloc_activations(f, &f->saved, q.rows);
    m.op.log_sums = rs_bump_floats(&f->saved, f->pass->rows * q.rows / config->head_size);
    for (int i = Q; i <= K && config->norms_heads; i++)
        m.norms[i] = alloc_head_norm(f, i == Q ? q.rows : k.rows);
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

/* Copies between a matrix with a row for each token and a dense one with a row for each head. */
static void copy_heads(rs_device *device, rs_matrix tokens, rs_matrix heads, bool is_to_tokens) {
    rs_matrix dense = rs_dense(heads.data, heads.dtype, tokens.rows, tokens.cols);
    device->add(device, is_to_tokens ? tokens : dense, RS_NO_MATRIX, is_to_tokens ? dense : tokens,
                RS_NO_DROPOUT);
}

static void norm_heads(const rs_frame *f, const rs_tensor *weight, head_norm n, rs_matrix x) {
    n.op.weight = rs_weight(weight);
    copy_heads(f->device, x, n.op.x, false);
    f->device->norm(f->device, n.y, &n.op);
    copy_heads(f->device, x, n.y, true);
}

/* Every rank has the whole weight, so its gradient is summed over those that divide the heads. In
 * exact mode a token gives it a term for each head. */
static void norm_heads_backward(const rs_frame *f, const projections *p, int input, head_norm n,
                                rs_matrix d) {
    rs_device *device = f->device;
    rs_matrix gradient = rs_gradient(p->norms[input]);
    float term_limit = device->term_limit;
    n.op.weight = rs_weight(p->norms[input]);
    copy_heads(device, d, n.y, false);
    device->zero(device, n.d_x.data, rs_buffer_bytes(n.d_x));
    device->zero(device, n.d_weight.data, rs_buffer_bytes(n.d_weight));
    device->term_limit /= (float)f->network->config.heads;
    device->norm_backward(device, n.d_x, n.d_weight, n.y, &n.op);
    device->term_limit = term_limit;
    copy_heads(device, d, n.d_x, true);
    rs_all_reduce_tp(f->state, p->inputs[input].weight, n.d_weight);
    device->add(device, gradient, gradient, n.d_weight, RS_NO_DROPOUT);
}

static void rotate(const rs_frame *f, rs_matrix x, bool inverse) {
    if (f->network->config.rope.is_interleaved)
        f->device->rope_interleaved(f->device, x, f->network->angles, inverse);
    else
        f->device->rope(f->device, x, f->network->angles, inverse);
}

static void forward(rs_frame *f, const void *parts, rs_matrix y, rs_matrix x) {
    const projections *p = parts;
    attention_buffers m = alloc_buffers(f, p);
    rs_linear_forward(&m.pass, m.joined[0], p->inputs, joined_with_q(p), x);
    if (partitions_share_heads(p))
        rs_linear_forward(&m.pass, m.joined[1], p->inputs + K, 2, x);
    for (int i = Q; i <= K; i++) {
        if (p->norms[i])
            norm_heads(f, p->norms[i], m.norms[i], m.inputs[i]);
        rotate(f, m.inputs[i], false);
    }
    if (uses_copies(f, p))
        rs_attention_on_copies(f, &m.copies, &m.op);
    else
        f->device->attention(f->device, &m.op);
    rs_linear_forward(&m.pass, y, &p->output, 1, m.op.out);
}

/* The keys and values get what the queries of all ranks gave. */
static void attend_backward(const rs_frame *f, const projections *p, const attention_buffers *m) {
    if (uses_copies(f, p)) {
        rs_attention_backward_on_copies(f, &m->copies, m->d_inputs, m->d_out, &m->op);
        return;
    }
    f->device->attention_backward(f->device, m->d_inputs[Q], m->d_inputs[K], m->d_inputs[V],
                                  m->d_out, &m->op);
    if (partitions_share_heads(p))
        rs_all_reduce_tp(f->state, p->inputs[Q].weight, m->d_joined[1]);
}

static void backward(rs_frame *f, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x) {
    const projections *p = parts;
    attention_buffers m = alloc_buffers(f, p);
    rs_linear_input_gradient(&m.pass, m.d_out, &p->output, 1, d_y);
    rs_linear_weight_gradient(&m.pass, &p->output, 1, d_y, m.op.out);
    attend_backward(f, p, &m);
    for (int i = Q; i <= K; i++) {
        rotate(f, m.d_inputs[i], true);
        if (p->norms[i])
            norm_heads_backward(f, p, i, m.norms[i], m.d_inputs[i]);
    }
    rs_linear_weight_gradient(&m.pass, p->inputs, joined_with_q(p), m.d_joined[0], x);
    rs_linear_input_gradient(&m.pass, d_x, p->inputs, joined_with_q(p), m.d_joined[0]);
    if (partitions_share_heads(p)) {
        rs_linear_weight_gradient(&m.pass, p->inputs + K, 2, m.d_joined[1], x);
        rs_linear_input_gradient(&m.pass, m.d_x_of_shared, p->inputs + K, 2, m.d_joined[1]);
        f->device->add(f->device, d_x, d_x, m.d_x_of_shared, RS_NO_DROPOUT);
    }
}

const rs_sublayer_kind rs_attention_sublayer = {.norm_name = "input_layernorm",
                                                .bind = bind,
                                                .measure = measure,
                                                .forward = forward,
                                                .backward = backward};
