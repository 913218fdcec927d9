#include "model/module.h"
#include "random.h"

#include <stdio.h>

static rs_status bind(rs_tensor **out, rs_module *module, const rs_network *network,
                      const char *name, const char *suffix, rs_error *err) {
    rs_arena *arena = network->state->arena;
    const char *full_name;
    RS_TRY(rs_arena_printf(&full_name, arena, err, "%s%s.%s", module->prefix, name, suffix));
    *out = rs_find_tensor(network->state, full_name);
    if (*out)
        RS_PUSH(module->tensors, *out, arena, err);
    return RS_OK;
}

rs_status rs_module_bind_weight(rs_tensor **out, rs_module *module, const rs_network *network,
                                const char *name, rs_error *err) {
    RS_TRY(bind(out, module, network, name, "weight", err));
    if (!*out)
        return rs_fail(err, RS_EUNSUPPORTED, "the model lacks '%s%s.weight' of the Llama shape",
                       module->prefix, name);
    return RS_OK;
}

rs_status rs_module_bind_linears(rs_linear *out, rs_module *module, const rs_network *network,
                                 const char *prefix, const char *const *names, size_t count,
                                 rs_error *err) {
    for (int is_bias = false; is_bias <= true; is_bias++) {
        for (size_t i = 0; i < count; i++) {
            const char *name;
            RS_TRY(rs_arena_printf(&name, network->state->arena, err, "%s.%s", prefix, names[i]));
            RS_TRY(is_bias ? bind(&out[i].bias, module, network, name, "bias", err)
                           : rs_module_bind_weight(&out[i].weight, module, network, name, err));
        }
    }
    return RS_OK;
}

bool rs_module_has(const rs_module *module, const rs_network *network, const char *prefix,
                   const char *name) {
    char full_name[128];
    snprintf(full_name, sizeof full_name, "%s%s.%s.weight", module->prefix, prefix, name);
    return rs_find_tensor(network->state, full_name) != NULL;
}

rs_dropout rs_frame_dropout(const rs_frame *frame, const char *purpose, double rate) {
    uint64_t key = rs_random_key(frame->network->seed, purpose, frame->module->layer);
    return (rs_dropout){.rate = frame->pass->is_evaluation ? 0 : (float)rate,
                        .key = rs_mix(key + frame->pass->step),
                        .first_row = frame->pass->first_row};
}

static rs_status check_all_are_used(const rs_network *network, rs_error *err) {
    const rs_state *state = network->state;
    bool *is_used;
    RS_NEW(is_used, state->tensors.count, state->arena, err);
    RS_EACH (module, network->modules)
        RS_EACH (tensor, module->tensors)
            is_used[*tensor - state->tensors.items] = true;
    for (size_t i = 0; i < state->tensors.count; i++)
        if (!is_used[i])
            return rs_fail(err, RS_EUNSUPPORTED, "the Llama shape has no place for '%s'",
                           state->tensors.items[i].param->name);
    return RS_OK;
}

/* A frame whose allocators hold the bytes that the module needs for the largest micro-batch. */
static rs_frame measured(const rs_network *network, const rs_module *module) {
    rs_micro_batch largest = {.rows = network->max_sequences * network->sequence_length};
    rs_frame frame = {.network = network,
                      .state = network->state,
                      .device = network->state->device,
                      .module = module,
                      .pass = &largest};
    module->kind->measure(&frame);
    frame.pass = NULL;
    return frame;
}

static bool is_recomputed(const rs_network *network, const rs_module *module) {
    return network->keeps_nothing || (network->recomputes && module->kind == &rs_layer_module);
}

static rs_status allocate(void *pointer, const rs_network *network, rs_purpose purpose,
                          uint64_t bytes, rs_error *err) {
    void *memory;
    RS_TRY(rs_state_allocate(&memory, network->state, purpose, bytes, err));
    memcpy(pointer, &memory, sizeof memory);
    return RS_OK;
}

static rs_status allocate_shared(rs_network *network, rs_error *err) {
    uint64_t scratch_bytes = 0;
    uint64_t weight_bytes = 0;
    uint64_t gradient_bytes = 0;
    RS_EACH (module, network->modules) {
        rs_bump weights = {0};
        rs_bump gradients = {0};
        bool is_run = !network->keeps_nothing || module->kind->forward;
        rs_frame frame = is_run ? measured(network, module) : (rs_frame){0};
        uint64_t saved = is_recomputed(network, module) ? frame.saved.used : 0;
        rs_sharding_alloc(&module->tensors, &weights, &gradients);
        scratch_bytes = rs_max(scratch_bytes, saved + frame.scratch.used);
        weight_bytes = rs_max(weight_bytes, weights.used);
        gradient_bytes = rs_max(gradient_bytes, gradients.used);
    }
    RS_TRY(allocate(&network->scratch, network, RS_FOR_ACTIVATIONS, scratch_bytes, err));
    RS_TRY(allocate(&network->transient_weights, network, RS_FOR_WEIGHTS, weight_bytes, err));
    RS_TRY(allocate(&network->transient_gradients, network, RS_FOR_GRADIENTS, gradient_bytes, err));
    return allocate(&network->loss, network, RS_FOR_ACTIVATIONS, sizeof *network->loss, err);
}

static rs_status upload_angles(rs_network *network, rs_error *err) {
    rs_device *device = network->state->device;
    rs_matrix *angles = &network->angles;
    *angles = rs_dense(NULL, RS_F32, network->sequence_length, network->config.head_size);
    uint64_t count = angles->rows * angles->cols;
    float *host;
    RS_NEW(host, count, network->state->arena, err);
    RS_TRY(allocate(&angles->data, network, RS_FOR_ACTIVATIONS, count * sizeof *host, err));
    rs_rope_angles(host, &network->config, network->sequence_length);
    device->upload(device, angles->data, host, count * sizeof *host);
    return RS_OK;
}

/* Adds the modules that the layout gives to this pipeline stage. */
static rs_status add_modules(rs_network *network, rs_error *err) {
    const rs_topology *topology = network->topology;
    uint64_t layers = network->config.layers;
    RS_NEW(network->chunks, topology->vpp, network->state->arena, err);
    for (uint64_t i = 0; i < layers + RS_ITEMS_BESIDE_LAYERS; i++) {
        int chunk = rs_chunk_of_item(topology, layers, i);
        if (chunk % topology->pp != network->state->grid->cell.pp)
            continue;
        const rs_module_kind *kind = i == 0            ? &rs_embedding_module
                                     : i <= layers     ? &rs_layer_module
                                     : i == layers + 1 ? &rs_final_norm_module
                                                       : &rs_head_module;
        rs_span *span = &network->chunks[chunk / topology->pp];
        if (span->end == 0)
            span->begin = network->modules.count;
        uint64_t layer = kind == &rs_layer_module ? i - 1 : 0;
        rs_arena *arena = network->state->arena;
        rs_module module = {.kind = kind, .layer = layer, .prefix = ""};
        if (kind == &rs_layer_module)
            RS_TRY(rs_arena_printf(&module.prefix, arena, err, "model.layers.%" PRIu64 ".", layer));
        RS_TRY(kind->bind(&module, network, err));
        rs_sharding_count_uses(&module.tensors);
        RS_PUSH(network->modules, module, arena, err);
        span->end = network->modules.count;
    }
    return RS_OK;
}

rs_status rs_network_init(rs_network *network, rs_error *err) {
    RS_TRY(add_modules(network, err));
    RS_TRY(check_all_are_used(network, err));
    RS_TRY(allocate_shared(network, err));
    return upload_angles(network, err);
}

uint64_t rs_message_bytes(const rs_network *network, uint64_t rows) {
    uint64_t loads = network->config.experts * network->max_sequences;
    return (rows * network->config.width + loads) * sizeof(float);
}

rs_status rs_micro_batch_init(rs_micro_batch *pass, const rs_network *network, int chunk,
                              rs_error *err) {
    const rs_purpose purpose = RS_FOR_ACTIVATIONS;
    uint64_t rows = network->max_sequences * network->sequence_length;
    uint64_t stream_bytes = rs_message_bytes(network, rows);
    *pass = (rs_micro_batch){.modules = network->chunks[chunk]};
    RS_NEW(pass->streams, network->modules.count, network->state->arena, err);
    RS_NEW(pass->saved, network->modules.count, network->state->arena, err);
    RS_NEW(pass->saved_arenas, network->modules.count, network->state->arena, err);
    RS_TRY(allocate(&pass->inputs, network, purpose, rows * sizeof *pass->inputs, err));
    RS_TRY(allocate(&pass->targets, network, purpose, rows * sizeof *pass->targets, err));
    for (size_t i = pass->modules.begin; i < pass->modules.end; i++) {
        const rs_module *module = &network->modules.items[i];
        if (module->kind->forward)
            RS_TRY(allocate(&pass->streams[i], network, purpose, stream_bytes, err));
        if (is_recomputed(network, module))
            continue;
        uint64_t saved_bytes = measured(network, module).saved.used;
        if (network->state->releases_gradients) {
            network->state->bytes[purpose] += saved_bytes;
            RS_TRY(rs_state_new_arena(&pass->saved_arenas[i], network->state, err));
        } else {
            RS_TRY(allocate(&pass->saved[i], network, purpose, saved_bytes, err));
        }
    }
    return RS_OK;
}

static rs_frame frame_of(const rs_network *network, const rs_micro_batch *pass, size_t index) {
    uint64_t width = network->config.width;
    void *input = index > pass->modules.begin ? pass->streams[index - 1] : pass->input;
    rs_frame frame = {
        .network = network,
        .state = network->state,
        .device = network->state->device,
        .module = &network->modules.items[index],
        .pass = pass,
        .input = rs_dense(input, RS_F32, pass->rows, width),
        .output = rs_dense(pass->streams[index], RS_F32, pass->rows, width),
        .d_stream = rs_dense(pass->d_stream, RS_F32, pass->rows, width),
        .saved = {.base = pass->saved[index]},
        .scratch = {.base = network->scratch},
    };
    if (is_recomputed(network, frame.module)) {
        frame.saved.base = network->scratch;
        frame.scratch.used = measured(network, frame.module).saved.used;
    }
    return frame;
}

void rs_network_apply(const rs_network *network, const rs_module *module, rs_matrix output,
                      rs_matrix input) {
    rs_micro_batch pass = {.rows = input.rows, .is_evaluation = true};
    rs_frame frame = {
        .network = network,
        .state = network->state,
        .device = network->state->device,
        .module = module,
        .pass = &pass,
        .input = input,
        .output = output,
        .saved = {.base = network->scratch},
        .scratch = {.base = network->scratch, .used = measured(network, module).saved.used},
    };
    module->kind->forward(&frame);
}

void rs_network_place_tensors(const rs_network *network, const rs_module *module) {
    rs_bump weights = {.base = network->transient_weights, .used = 0};
    rs_bump gradients = {.base = network->transient_gradients, .used = 0};
    rs_sharding_alloc(&module->tensors, &weights, &gradients);
}

static void prepare_tensors(const rs_network *network, const rs_module *module, bool is_backward) {
    rs_network_place_tensors(network, module);
    rs_sharding_before_use(network->state, &module->tensors, is_backward);
}

static void release_saved(const rs_micro_batch *pass, size_t index) {
    if (!pass->saved_arenas[index])
        return;
    rs_arena_free(pass->saved_arenas[index]);
    pass->saved[index] = NULL;
}

void rs_network_forward(const rs_network *network, const rs_micro_batch *pass) {
    for (size_t i = pass->modules.begin; i < pass->modules.end; i++) {
        if (pass->saved_arenas[i] && !pass->saved[i])
            pass->saved[i] = rs_state_allocate_briefly(
                network->state, measured(network, &network->modules.items[i]).saved.used,
                pass->saved_arenas[i]);
        rs_frame frame = frame_of(network, pass, i);
        const rs_module_kind *kind = frame.module->kind;
        void (*run)(rs_frame *) =
            pass->is_evaluation && kind->evaluate ? kind->evaluate : kind->forward;
        if (!run)
            continue;
        prepare_tensors(network, frame.module, false);
        run(&frame);
    }
}

void rs_network_backward(const rs_network *network, const rs_micro_batch *pass) {
    for (size_t i = pass->modules.end; i-- > pass->modules.begin;) {
        rs_frame frame = frame_of(network, pass, i);
        prepare_tensors(network, frame.module, true);
        if (is_recomputed(network, frame.module)) {
            rs_frame again = frame;
            frame.module->kind->forward(&again);
        }
        frame.module->kind->backward(&frame);
        rs_sharding_after_backward(network->state, &frame.module->tensors);
        release_saved(pass, i);
    }
}
