/* A mixture of experts. Each rank gives each expert a buffer with a slot for every one of
 * its tokens. An all-to-all sends the buffers to the ranks that have the experts, so a rank
 * receives as many as it sends. No shape depends on the routing, so the host never waits for the
 * device, and products skip the empty slots. An evaluation without training needs none of that. */
#include "model/feed_forward.h"
#include "model/sublayer.h"

typedef struct moe_layer {
    rs_linear router;
    rs_feed_forward *experts; /* this rank's */
    uint64_t count;
} moe_layer;

/* A row for each slot, before and after the exchange. Without one, the two are the same. */
typedef struct dispatch_buffers {
    rs_matrix at_tokens;
    rs_matrix at_experts;
} dispatch_buffers;

typedef struct moe_buffers {
    rs_routing routing;
    rs_linear_pass pass;
    rs_hidden_units units; /* of all expert batches */
    dispatch_buffers counts;
    dispatch_buffers inputs;
    dispatch_buffers outputs;
    dispatch_buffers d_outputs;
    dispatch_buffers d_inputs;
    rs_matrix weighted; /* the outputs times their weights */
    rs_matrix picked;   /* (rows * chosen, width) */
    float *d_weights;
    rs_matrix d_scores;
} moe_buffers;

static rs_status bind(void **parts, rs_module *module, const rs_network *network, rs_error *err) {
    static const char *const router = "gate";
    const rs_expert_names *names = network->config.expert_names;
    const rs_state *state = network->state;
    moe_layer *moe;
    RS_NEW(moe, 1, state->arena, err);
    *parts = moe;
    moe->count = network->config.experts / state->grid->ep->size;
    RS_NEW(moe->experts, moe->count, state->arena, err);
    for (uint64_t i = 0; i < moe->count; i++) {
        const char *prefix;
        RS_TRY(rs_arena_printf(&prefix, state->arena, err, "%s.experts.%" PRIu64, names->module,
                               state->grid->cell.ep * moe->count + i));
        RS_TRY(rs_feed_forward_bind(&moe->experts[i], module, network, prefix, names->projections,
                                    err));
    }
    if (network->config.experts * network->max_sequences * network->sequence_length >= RS_NO_TOKEN)
        return rs_fail(err, RS_EUSAGE,
                       "a pass is too large for %" PRIu64 " experts; lower --micro-batch",
                       network->config.experts);
    RS_TRY(rs_module_bind_linears(&moe->router, module, network, names->module, &router, 1, err));
    return rs_linear_partition(&moe->router, state, RS_COLUMN_PARALLEL, 1, err);
}

static uint32_t *alloc_indices(rs_bump *bump, uint64_t count) {
    return (uint32_t *)rs_bump_alloc(bump, RS_I32, 1, count).data;
}

static rs_routing alloc_routing(rs_frame *f) {
    const rs_network *network = f->network;
    uint64_t experts = network->config.experts;
    rs_routing routing = {.chosen = network->config.chosen_experts,
                          .sequence_length = network->sequence_length,
                          .capacity = network->max_sequences * network->sequence_length,
                          .keeps_probabilities = network->config.keeps_probabilities};
    routing.scores = rs_bump_alloc(&f->saved, RS_F32, f->pass->rows, experts);
    routing.slots = alloc_indices(&f->saved, f->pass->rows * routing.chosen);
    routing.tokens = alloc_indices(&f->saved, experts * routing.capacity);
    routing.weights = rs_bump_floats(&f->saved, experts * routing.capacity);
    routing.counts = rs_bump_floats(&f->saved, experts * network->max_sequences);
    return routing;
}

/* The buffer for the other side of an all-to-all: `m` itself without expert parallelism. */
static rs_matrix peer_buffer(const rs_frame *f, rs_bump *bump, rs_matrix m) {
    return f->state->grid->ep->size > 1 ? rs_bump_alloc(bump, m.dtype, m.rows, m.cols) : m;
}

static moe_buffers alloc_buffers(rs_frame *f, const moe_layer *moe) {
    const rs_config *config = &f->network->config;
    rs_bump *scratch = &f->scratch;
    moe_buffers m = {.routing = alloc_routing(f)};
    uint64_t slots = config->experts * m.routing.capacity;
    m.pass = rs_alloc_linear_pass(f, scratch, m.routing.capacity);
    m.units = rs_feed_forward_alloc(f, moe->experts, slots);
    m.counts.at_tokens =
        rs_dense(m.routing.counts, RS_F32, config->experts, f->network->max_sequences);
    m.counts.at_experts = peer_buffer(f, &f->saved, m.counts.at_tokens);
    m.inputs.at_experts = rs_bump_alloc(&f->saved, f->state->dtype, slots, config->width);
    m.inputs.at_tokens = peer_buffer(f, scratch, m.inputs.at_experts);
    m.outputs.at_tokens = rs_bump_alloc(&f->saved, RS_F32, slots, config->width);
    m.outputs.at_experts = peer_buffer(f, scratch, m.outputs.at_tokens);
    m.d_outputs.at_tokens = rs_bump_alloc(scratch, f->state->dtype, slots, config->width);
    m.d_outputs.at_experts = peer_buffer(f, scratch, m.d_outputs.at_tokens);
    m.weighted = rs_bump_alloc(scratch, RS_F32, slots, config->width);
    m.d_inputs.at_tokens = m.weighted;
    m.d_inputs.at_experts = peer_buffer(f, scratch, m.d_inputs.at_tokens);
    m.picked = rs_bump_alloc(scratch, RS_F32, f->pass->rows * m.routing.chosen, config->width);
    m.d_weights = rs_bump_floats(scratch, slots);
    m.d_scores = rs_alloc_activations(f, scratch, config->experts);
    return m;
}

/* For a network that keeps nothing: room for one expert at a time. */
typedef struct evaluation_buffers {
    rs_routing routing;
    rs_linear_pass pass;
    rs_hidden_units units;
    rs_matrix inputs;
    rs_matrix outputs;
} evaluation_buffers;

/* The pass is routed as one sequence, so that an expert's tokens lie together. In exact mode, a
 * sequence's bits must not depend on the others. */
static evaluation_buffers alloc_evaluation(rs_frame *f, const moe_layer *moe) {
    uint64_t width = f->network->config.width;
    evaluation_buffers m = {.routing = alloc_routing(f)};
    m.routing.capacity = f->pass->rows;
    if (!f->state->grain)
        m.routing.sequence_length = f->pass->rows;
    m.pass = rs_alloc_linear_pass(f, &f->scratch, f->pass->rows);
    m.units = rs_feed_forward_alloc(f, moe->experts, f->pass->rows);
    m.inputs = rs_alloc_activations(f, &f->scratch, width);
    m.outputs = rs_bump_alloc(&f->scratch, RS_F32, f->pass->rows, width);
    return m;
}

static void measure(rs_frame *f, const void *parts) {
    if (f->network->keeps_nothing)
        alloc_evaluation(f, parts);
    else
        alloc_buffers(f, parts);
}

/* Waits for the routing, and runs each expert on its own tokens alone. */
static void evaluate(rs_frame *f, const moe_layer *moe, rs_matrix y, rs_matrix x) {
    rs_device *device = f->device;
    evaluation_buffers m = alloc_evaluation(f, moe);
    uint64_t length = m.routing.sequence_length;
    uint64_t sequences = x.rows / length;
    rs_linear_forward(&m.pass, m.routing.scores, &moe->router, 1, x);
    device->route(device, &m.routing);
    device->zero(device, y.data, rs_buffer_bytes(y));
    for (uint64_t i = 0; i < moe->count * sequences; i++) {
        float count = 0;
        device->download(device, &count, &m.routing.counts[i], sizeof count);
        uint64_t rows = rs_min(rs_round_up((uint64_t)count, RS_COUNT_UNIT), length);
        if (rows == 0)
            continue;
        rs_tokens tokens = {.ids = m.routing.tokens + i * length, .first = 0};
        rs_hidden_units units = {.gate_up = rs_matrix_rows(m.units.gate_up, 0, rows),
                                 .product = rs_matrix_rows(m.units.product, 0, rows)};
        rs_matrix inputs = rs_matrix_rows(m.inputs, 0, rows);
        rs_matrix outputs = rs_matrix_rows(m.outputs, 0, rows);
        m.pass.sequence_length = rows;
        device->embed(device, inputs, x, tokens);
        rs_feed_forward_run(&m.pass, &moe->experts[i / sequences], &units, outputs, inputs);
        device->scale_rows(device, outputs, outputs, m.routing.weights + i * length);
        device->embed_backward(device, y, outputs, tokens, RS_NO_TOKEN);
    }
}

static void exchange(const rs_frame *f, rs_matrix received, rs_matrix sent) {
    if (f->state->grid->ep->size > 1)
        rs_all_to_all(f->state->grid->ep, received, NULL, sent, NULL);
}

/* Gives each slot its token's row, or zeros. */
static void dispatch(const rs_frame *f, const moe_buffers *m, rs_matrix slots, rs_matrix tokens) {
    f->device->embed(f->device, slots, tokens, (rs_tokens){.ids = m->routing.tokens, .first = 0});
}

/* Adds each token's slots to its row of `base`, the best expert's first. */
static void combine(const rs_frame *f, const moe_buffers *m, rs_matrix tokens, rs_matrix base,
                    rs_matrix slots) {
    rs_matrix side_by_side =
        rs_dense(m->picked.data, RS_F32, tokens.rows, m->routing.chosen * tokens.cols);
    f->device->embed(f->device, m->picked, slots, (rs_tokens){.ids = m->routing.slots, .first = 0});
    for (uint64_t i = 0; i < m->routing.chosen; i++)
        f->device->add(f->device, tokens, i == 0 ? base : tokens,
                       rs_matrix_cols(side_by_side, i * tokens.cols, tokens.cols), RS_NO_DROPOUT);
}

/* The work of one expert on the slots that one rank sent. */
typedef struct expert_batch {
    const rs_feed_forward *expert;
    rs_linear_pass pass;
    rs_hidden_units units;
} expert_batch;

static rs_matrix slots_of(const moe_buffers *m, rs_matrix all, uint64_t index) {
    return rs_matrix_rows(all, index * m->routing.capacity, m->routing.capacity);
}

static expert_batch expert_batch_at(const moe_layer *moe, const moe_buffers *m, uint64_t index) {
    expert_batch b = {.expert = &moe->experts[index % moe->count], .pass = m->pass};
    b.pass.counts = (const float *)rs_matrix_at(&m->counts.at_experts, index, 0);
    b.units.gate_up = slots_of(m, m->units.gate_up, index);
    b.units.product = slots_of(m, m->units.product, 0);
    return b;
}

static void forward(rs_frame *f, const void *parts, rs_matrix y, rs_matrix x) {
    const moe_layer *moe = parts;
    rs_device *device = f->device;
    if (f->network->keeps_nothing) {
        evaluate(f, moe, y, x);
        return;
    }
    moe_buffers m = alloc_buffers(f, moe);
    rs_matrix loads = rs_expert_loads(f, f->output);
    rs_linear_forward(&m.pass, m.routing.scores, &moe->router, 1, x);
    device->route(device, &m.routing);
    device->add(device, loads, loads, m.counts.at_tokens, RS_NO_DROPOUT);
    dispatch(f, &m, m.inputs.at_tokens, x);
    exchange(f, m.counts.at_experts, m.counts.at_tokens);
    exchange(f, m.inputs.at_experts, m.inputs.at_tokens);
    for (uint64_t i = 0; i < f->network->config.experts; i++) {
        expert_batch b = expert_batch_at(moe, &m, i);
        rs_feed_forward_run(&b.pass, b.expert, &b.units, slots_of(&m, m.outputs.at_experts, i),
                            slots_of(&m, m.inputs.at_experts, i));
    }
    exchange(f, m.outputs.at_tokens, m.outputs.at_experts);
    device->scale_rows(device, m.weighted, m.outputs.at_tokens, m.routing.weights);
    combine(f, &m, y, RS_NO_MATRIX, m.weighted);
}

/* A sequence's balancing loss is the number of experts times the sum over them of the mean load
 * times the mean probability. Both means are over its tokens in all layers with experts. */
static rs_balance balance_of(const rs_frame *f) {
    const rs_config *config = &f->network->config;
    double choices = (double)config->expert_layers * (double)f->network->sequence_length;
    double factor = config->balance_weight * (double)config->experts / choices;
    return (rs_balance){.loads = (const float *)rs_expert_loads(f, f->d_stream).data,
                        .factor = (float)(factor / (double)config->expert_layers),
                        .gradient_scale = f->pass->loss_scale};
}

static void backward(rs_frame *f, const void *parts, rs_matrix d_x, rs_matrix d_y, rs_matrix x) {
    const moe_layer *moe = parts;
    rs_device *device = f->device;
    moe_buffers m = alloc_buffers(f, moe);
    rs_balance balance = balance_of(f);
    dispatch(f, &m, m.d_outputs.at_tokens, d_y);
    device->dot_rows(device, m.d_weights, m.d_outputs.at_tokens, m.outputs.at_tokens);
    device->scale_rows(device, m.d_outputs.at_tokens, m.d_outputs.at_tokens, m.routing.weights);
    exchange(f, m.d_outputs.at_experts, m.d_outputs.at_tokens);
    for (uint64_t i = 0; i < f->network->config.experts; i++) {
        expert_batch b = expert_batch_at(moe, &m, i);
        rs_feed_forward_run_backward(
            &b.pass, b.expert, &b.units, slots_of(&m, m.d_inputs.at_experts, i),
            slots_of(&m, m.d_outputs.at_experts, i), slots_of(&m, m.inputs.at_experts, i));
    }
    exchange(f, m.d_inputs.at_tokens, m.d_inputs.at_experts);
    device->route_backward(device, f->network->loss, m.d_scores, m.d_weights, &balance, &m.routing);
    rs_linear_weight_gradient(&m.pass, &moe->router, 1, m.d_scores, x);
    rs_linear_input_gradient(&m.pass, d_x, &moe->router, 1, m.d_scores);
    combine(f, &m, d_x, d_x, m.d_inputs.at_tokens);
}

const rs_sublayer_kind rs_experts_sublayer = {.norm_name = "post_attention_layernorm",
                                              .bind = bind,
                                              .measure = measure,
                                              .forward = forward,
                                              .backward = backward};
