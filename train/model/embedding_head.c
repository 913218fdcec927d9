/* The modules before and after the layers. A tensor-parallel rank has part of the vocabulary, in
 * the embedding and in the head; logits are never gathered. */
#include "model/module.h"

#define EMBEDDING "model.embed_tokens"
#define LOGIT_BYTES (128 * RS_MIB) /* the head takes as many rows at a time as fit into these */
/* Each band reads the weight and rewrites its gradient. With fewer rows, a GPU waits for memory. */
#define LEAST_GPU_ROWS 2048

static rs_status bind_one(rs_module *module, const rs_network *network, const char *name,
                          rs_error *err) {
    rs_tensor *tensor;
    RS_TRY(rs_module_bind_weight(&tensor, module, network, name, err));
    module->parts = tensor;
    return RS_OK;
}

static rs_status embedding_bind(rs_module *module, const rs_network *network, rs_error *err) {
    return bind_one(module, network, EMBEDDING, err);
}

static void embedding_measure(rs_frame *f) {
    (void)f;
}

static void embedding_forward(rs_frame *f) {
    const rs_tensor *table = f->module->parts;
    f->device->embed(f->device, f->output, rs_weight(table),
                     (rs_tokens){.ids = f->pass->inputs, .first = table->rect.row});
    rs_all_reduce_tp(f->state, table, f->output);
    rs_matrix loads = rs_expert_loads(f, f->output);
    f->device->zero(f->device, loads.data, rs_buffer_bytes(loads));
}

static void embedding_backward(rs_frame *f) {
    const rs_tensor *table = f->module->parts;
    f->device->embed_backward(f->device, rs_gradient(table), f->d_stream,
                              (rs_tokens){.ids = f->pass->inputs, .first = table->rect.row},
                              f->network->config.padding_token);
}

const rs_module_kind rs_embedding_module = {.bind = embedding_bind,
                                            .measure = embedding_measure,
                                            .forward = embedding_forward,
                                            .backward = embedding_backward};

static rs_status norm_bind(rs_module *module, const rs_network *network, rs_error *err) {
    return bind_one(module, network, "model.norm", err);
}

static rs_matrix norm_alloc(rs_norm *norm, rs_frame *f) {
    *norm = (rs_norm){.x = f->input, .epsilon = (float)f->network->config.norm_epsilon};
    norm->scales = rs_bump_floats(&f->saved, f->pass->rows);
    return rs_bump_alloc(&f->scratch, RS_F32, f->pass->rows, f->network->config.width);
}

static void norm_measure(rs_frame *f) {
    rs_norm norm;
    norm_alloc(&norm, f);
}

static void norm_forward(rs_frame *f) {
    rs_norm norm;
    norm_alloc(&norm, f);
    norm.weight = rs_weight(f->module->parts);
    f->device->norm(f->device, f->output, &norm);
    rs_copy_expert_loads(f, f->output);
}

static void norm_backward(rs_frame *f) {
    rs_norm norm;
    rs_matrix d_y = norm_alloc(&norm, f);
    norm.weight = rs_weight(f->module->parts);
    f->device->add(f->device, d_y, RS_NO_MATRIX, f->d_stream, RS_NO_DROPOUT);
    f->device->zero(f->device, f->d_stream.data, d_y.rows * d_y.cols * sizeof(float));
    f->device->norm_backward(f->device, f->d_stream, rs_gradient(f->module->parts), d_y, &norm);
}

const rs_module_kind rs_final_norm_module = {
    .bind = norm_bind, .measure = norm_measure, .forward = norm_forward, .backward = norm_backward};

static rs_status head_bind(rs_module *module, const rs_network *network, rs_error *err) {
    bool is_tied = !rs_find_tensor(network->state, "lm_head.weight");
    rs_linear *head;
    RS_NEW(head, 1, network->state->arena, err);
    module->parts = head;
    RS_TRY(rs_module_bind_weight(&head->weight, module, network, is_tied ? EMBEDDING : "lm_head",
                                 err));
    return rs_linear_partition(head, network->state, RS_COLUMN_PARALLEL, network->config.vocabulary,
                               err);
}

typedef struct head_memory {
    rs_linear_pass pass;
    rs_matrix x;
    rs_matrix logits;
    rs_matrix d_logits;
    rs_matrix parts; /* (partitions, an rs_softmax_part for each row) */
} head_memory;

/* The rows of the band that starts at `first`, which are the same on every tensor-parallel rank. In
 * exact mode a band is whole sequences, or a fixed part of one, on every topology. */
static uint64_t head_band_rows(const rs_frame *f, uint64_t first) {
    const rs_linear *head = f->module->parts;
    uint64_t parts = f->state->grain ? 1 : head->partitions;
    uint64_t row_bytes = rs_divide_up(f->network->config.vocabulary, parts) * sizeof(float);
    uint64_t limit = rs_max(LOGIT_BYTES / row_bytes / 128, 1) * 128;
    uint64_t length = rs_max(f->network->sequence_length, 1);
    uint64_t rows = f->network->max_sequences * length;
    uint64_t least = f->device->is_host ? 1 : LEAST_GPU_ROWS;
    limit = rs_max(limit, least);
    if (!f->state->grain)
        return rs_divide_up(rows, rs_max(rs_min(rs_divide_up(rows, limit), rows / least), 1));
    if (length > limit)
        return rs_min(limit, length - first % length);
    return rs_min(rows, rs_max(limit / length * length, rs_round_up(least, length)));
}

static head_memory head_alloc(const rs_frame *f, rs_bump *bump, uint64_t rows) {
    const rs_linear *head = f->module->parts;
    rs_rect weight = head->weight->rect;
    head_memory m;
    m.pass = rs_alloc_linear_pass(f, bump, rows);
    m.pass.sequence_length = rs_min(m.pass.sequence_length, rows);
    m.x = rs_bump_alloc(bump, f->state->dtype, rows, weight.cols);
    m.logits = rs_bump_alloc(bump, RS_F32, rows, weight.rows);
    m.d_logits = rs_bump_alloc(bump, f->state->dtype, rows, weight.rows);
    m.parts = rs_bump_alloc(bump, RS_U8, head->partitions, rows * sizeof(rs_softmax_part));
    return m;
}

static void head_measure(rs_frame *f) {
    head_alloc(f, &f->scratch, head_band_rows(f, 0));
}

static void gather_softmax_parts(const rs_frame *f, const head_memory *m, rs_tokens targets) {
    const rs_linear *head = f->module->parts;
    uint64_t cols = m->logits.cols / head->own_partitions;
    for (uint64_t partition = 0; partition < head->own_partitions; partition++) {
        void *parts = rs_matrix_at(&m->parts, head->first_partition + partition, 0);
        f->device->softmax_parts(
            f->device, parts, rs_matrix_cols(m->logits, partition * cols, cols),
            (rs_tokens){.ids = targets.ids, .first = targets.first + partition * cols});
    }
    if (head->weight->is_split)
        rs_communicate(f->state->grid->tp, RS_ALL_GATHER, m->parts, 0);
}

static void head_band(const rs_frame *f, uint64_t first, uint64_t rows) {
    rs_device *device = f->device;
    const rs_linear *head = f->module->parts;
    rs_bump bump = f->scratch;
    head_memory m = head_alloc(f, &bump, rows);
    rs_tokens targets = {.ids = f->pass->targets + first, .first = head->weight->rect.row};
    rs_cross_entropy loss = {.logits = m.logits,
                             .targets = targets,
                             .parts = (rs_softmax_part *)m.parts.data,
                             .part_count = head->partitions,
                             .gradient_scale = f->pass->loss_scale};

    device->add(device, m.x, RS_NO_MATRIX, rs_matrix_rows(f->input, first, rows), RS_NO_DROPOUT);
    rs_linear_forward(&m.pass, m.logits, head, 1, m.x);
    gather_softmax_parts(f, &m, targets);
    bool has_gradient = !f->pass->is_evaluation;
    device->cross_entropy(device, f->network->loss, has_gradient ? m.d_logits : RS_NO_MATRIX,
                          &loss);
    if (!has_gradient)
        return;
    rs_linear_input_gradient(&m.pass, rs_matrix_rows(f->d_stream, first, rows), head, 1,
                             m.d_logits);
    rs_linear_weight_gradient(&m.pass, head, 1, m.d_logits, m.x);
}

static void head_all_bands(rs_frame *f) {
    for (uint64_t first = 0; first < f->pass->rows; first += head_band_rows(f, first))
        head_band(f, first, rs_min(head_band_rows(f, first), f->pass->rows - first));
}

static void head_backward(rs_frame *f) {
    head_all_bands(f);
    rs_copy_expert_loads(f, f->d_stream);
}

const rs_module_kind rs_head_module = {.bind = head_bind,
                                       .measure = head_measure,
                                       .forward = NULL,
                                       .backward = head_backward,
                                       .evaluate = head_all_bands};
