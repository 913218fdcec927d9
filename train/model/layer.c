/* A decoder layer: twice, stream += dropout(sublayer(norm(stream))). */
#include "model/sublayer.h"

enum {
    SUBLAYERS = 2
};

typedef struct sublayer {
    const rs_sublayer_kind *kind;
    rs_tensor *norm;
    void *parts;
} sublayer;

/* The buffers of the norm and the residual connection around a sublayer. */
typedef struct sublayer_memory {
    float *scales;
    rs_matrix normed;
    rs_matrix result; /* fp32: the sublayer's output, or the gradient of its input */
    rs_matrix d_result;
} sublayer_memory;

static rs_status bind(rs_module *module, const rs_network *network, rs_error *err) {
    sublayer *sublayers;
    RS_NEW(sublayers, SUBLAYERS, network->state->arena, err);
    sublayers[0].kind = &rs_attention_sublayer;
    const rs_expert_names *names = network->config.expert_names;
    bool has_router = names && rs_module_has(module, network, names->module, "gate");
    sublayers[1].kind = has_router ? &rs_experts_sublayer : &rs_feed_forward_sublayer;
    for (sublayer *sub = sublayers; sub < sublayers + SUBLAYERS; sub++) {
        RS_TRY(rs_module_bind_weight(&sub->norm, module, network, sub->kind->norm_name, err));
        RS_TRY(sub->kind->bind(&sub->parts, module, network, err));
    }
    module->parts = sublayers;
    return RS_OK;
}

static sublayer_memory alloc_sublayer(rs_frame *f) {
    uint64_t width = f->network->config.width;
    sublayer_memory m;
    m.scales = rs_bump_floats(&f->saved, f->pass->rows);
    m.normed = rs_alloc_activations(f, &f->saved, width);
    m.result = rs_bump_alloc(&f->scratch, RS_F32, f->pass->rows, width);
    m.d_result = rs_alloc_activations(f, &f->scratch, width);
    return m;
}

/* Gives each sublayer its own frame, joined by an intermediate stream. They share the scratch. */
static void split_frame(rs_frame frames[SUBLAYERS], rs_frame *f) {
    const sublayer *sublayers = f->module->parts;
    rs_matrix middle = rs_bump_alloc(&f->saved, RS_F32, f->pass->rows, f->network->config.width);
    rs_bump scratch = f->scratch;
    for (int i = 0; i < SUBLAYERS; i++) {
        frames[i] = *f;
        frames[i].scratch = scratch;
        rs_frame after = frames[i];
        alloc_sublayer(&after);
        sublayers[i].kind->measure(&after, sublayers[i].parts);
        f->saved = after.saved;
        f->scratch.used = rs_max(f->scratch.used, after.scratch.used);
    }
    frames[0].output = middle;
    frames[1].input = middle;
}

static void measure(rs_frame *f) {
    rs_frame frames[SUBLAYERS];
    split_frame(frames, f);
}

static rs_norm norm_of(const rs_frame *f, const sublayer *sub, const sublayer_memory *m) {
    return (rs_norm){.x = f->input,
                     .weight = rs_weight(sub->norm),
                     .scales = m->scales,
                     .epsilon = (float)f->network->config.norm_epsilon};
}

static rs_dropout dropout_of(const rs_frame *f, const sublayer *sub) {
    return rs_frame_dropout(f, sub->kind->norm_name, f->network->dropout);
}

static void sublayer_forward(rs_frame *f, const sublayer *sub) {
    sublayer_memory m = alloc_sublayer(f);
    rs_norm norm = norm_of(f, sub, &m);
    f->device->norm(f->device, m.normed, &norm);
    sub->kind->forward(f, sub->parts, m.result, m.normed);
    f->device->add(f->device, f->output, f->input, m.result, dropout_of(f, sub));
}

static void sublayer_backward(rs_frame *f, const sublayer *sub) {
    sublayer_memory m = alloc_sublayer(f);
    rs_norm norm = norm_of(f, sub, &m);
    f->device->add(f->device, m.d_result, RS_NO_MATRIX, f->d_stream, dropout_of(f, sub));
    sub->kind->backward(f, sub->parts, m.result, m.d_result, m.normed);
    f->device->norm_backward(f->device, f->d_stream, rs_gradient(sub->norm), m.result, &norm);
}

static void forward(rs_frame *f) {
    const sublayer *sublayers = f->module->parts;
    rs_frame frames[SUBLAYERS];
    split_frame(frames, f);
    rs_copy_expert_loads(f, f->output);
    sublayer_forward(&frames[0], &sublayers[0]);
    sublayer_forward(&frames[1], &sublayers[1]);
}

static void backward(rs_frame *f) {
    const sublayer *sublayers = f->module->parts;
    rs_frame frames[SUBLAYERS];
    split_frame(frames, f);
    sublayer_backward(&frames[1], &sublayers[1]);
    sublayer_backward(&frames[0], &sublayers[0]);
}

const rs_module_kind rs_layer_module = {
    .bind = bind, .measure = measure, .forward = forward, .backward = backward};
