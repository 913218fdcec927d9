/* A decoder layer: twice, stream += dropout(branch(norm(stream))). */
#include "model/branch.h"

enum {
    HALVES = 2
};

typedef struct half {
    const rs_branch_kind *kind;
    rs_tensor *norm;
    void *parts;
} half;

/* One half's memory, apart from its branch's. */
typedef struct half_memory {
    float *scales;
    rs_matrix normed;
    rs_matrix result; /* fp32: the branch's output, or the gradient of its input */
    rs_matrix d_result;
} half_memory;

static rs_status bind(rs_item *item, const rs_network *network, rs_error *err) {
    half *halves;
    RS_NEW(halves, HALVES, network->state->arena, err);
    halves[0].kind = &rs_attention_branch;
    halves[1].kind = network->config.experts ? &rs_experts_branch : &rs_feed_forward_branch;
    for (half *h = halves; h < halves + HALVES; h++) {
        RS_TRY(rs_item_bind_weight(&h->norm, item, network, h->kind->norm_name, err));
        RS_TRY(h->kind->bind(&h->parts, item, network, err));
    }
    item->parts = halves;
    return RS_OK;
}

static half_memory carve_half(rs_frame *f) {
    uint64_t width = f->network->config.width;
    half_memory m;
    m.scales = rs_carve_floats(&f->saved, f->pass->rows);
    m.normed = rs_carve_rows(f, &f->saved, width);
    m.result = rs_carve(&f->scratch, RS_F32, f->pass->rows, width);
    m.d_result = rs_carve_rows(f, &f->scratch, width);
    return m;
}

/* Gives each half a frame of its own, with the stream between them. They share the scratch. */
static void divide(rs_frame frames[HALVES], rs_frame *f) {
    const half *halves = f->item->parts;
    rs_matrix middle = rs_carve(&f->saved, RS_F32, f->pass->rows, f->network->config.width);
    rs_bump scratch = f->scratch;
    for (int i = 0; i < HALVES; i++) {
        frames[i] = *f;
        frames[i].scratch = scratch;
        rs_frame after = frames[i];
        carve_half(&after);
        halves[i].kind->measure(&after, halves[i].parts);
        f->saved = after.saved;
        f->scratch.used = rs_max(f->scratch.used, after.scratch.used);
    }
    frames[0].output = middle;
    frames[1].input = middle;
}

static void measure(rs_frame *f) {
    rs_frame frames[HALVES];
    divide(frames, f);
}

static rs_norm norm_of(const rs_frame *f, const half *h, const half_memory *m) {
    return (rs_norm){f->input, rs_weight(h->norm), m->scales,
                     (float)f->network->config.norm_epsilon};
}

static rs_dropout dropout_of(const rs_frame *f, const half *h) {
    return rs_frame_dropout(f, h->kind->norm_name, f->network->dropout);
}

static void half_forward(rs_frame *f, const half *h) {
    half_memory m = carve_half(f);
    rs_norm norm = norm_of(f, h, &m);
    f->device->norm(f->device, m.normed, &norm);
    h->kind->forward(f, h->parts, m.result, m.normed);
    f->device->add(f->device, f->output, f->input, m.result, dropout_of(f, h));
}

static void half_backward(rs_frame *f, const half *h) {
    half_memory m = carve_half(f);
    rs_norm norm = norm_of(f, h, &m);
    f->device->add(f->device, m.d_result, RS_NO_MATRIX, f->d_stream, dropout_of(f, h));
    h->kind->backward(f, h->parts, m.result, m.d_result, m.normed);
    f->device->norm_backward(f->device, f->d_stream, rs_gradient(h->norm), m.result, &norm);
}

static void forward(rs_frame *f) {
    const half *halves = f->item->parts;
    rs_frame frames[HALVES];
    divide(frames, f);
    rs_hand_on_loads(f, f->output);
    half_forward(&frames[0], &halves[0]);
    half_forward(&frames[1], &halves[1]);
}

static void backward(rs_frame *f) {
    const half *halves = f->item->parts;
    rs_frame frames[HALVES];
    divide(frames, f);
    half_backward(&frames[1], &halves[1]);
    half_backward(&frames[0], &halves[0]);
}

const rs_item_kind rs_layer_item = {bind, measure, forward, backward};
