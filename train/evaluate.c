/* A sweep keeps the residual streams of as many samples as fit, and takes them through one module
 * after another, so it reads each layer once. The embedding and the head may be larger than any
 * layer, and are read in bands of the vocabulary. */
#include "evaluate.h"

#include "base/clock.h"
#include "checkpoint/opened.h"
#include "data.h"
#include "devices.h"
#include "exact.h"
#include "log/console.h"
#include "model/module.h"
#include "reshard.h"
#include "settings.h"
#include "tokenizer.h"

#include <math.h>

#define SWEEP_BYTES (192 * RS_MIB)
#define BAND_ENTRIES 8192
#define READ_MEMORY "32M"

typedef struct evaluator {
    rs_train_options *options;
    const rs_world *world;
    rs_arena *arena;
    rs_device *device;
    rs_checkpoint *checkpoint;
    rs_model model;
    rs_grid grid;
    rs_state state;
    rs_network network;
    rs_data data;
    uint64_t pass_rows; /* the most */
    uint64_t bands;
    uint64_t sweep_samples;
    uint32_t *tokens[2]; /* on the host: one pass's inputs and targets */
    /* On the device, for each row of a sweep. */
    float *streams;
    uint32_t *inputs;
    uint32_t *targets;
    rs_softmax_part *parts; /* pass after pass: (bands, its rows) */
    /* On the device, for one pass. */
    void *input; /* two messages */
    void *output;
    void *head_input;
    void *logits;
} evaluator;

/* ---- Preparing. ---- */

static void free_checkpoint(void *checkpoint) {
    rs_checkpoint_free(checkpoint);
}

static rs_status open_checkpoint(evaluator *e, rs_error *err) {
    const rs_train_options *o = e->options;
    const char *const given[][2] = {{"config", o->config}, {"rules", o->rules}};
    rs_options *options;
    RS_TRY(rs_make_options(&options, (const char *[]){"memory", READ_MEMORY, NULL}, e->arena, err));
    for (size_t i = 0; i < RS_COUNT(given); i++)
        if (given[i][1])
            RS_TRY(rs_options_set(options, given[i][0], given[i][1], err));
    RS_EACH (list, o->drops)
        RS_TRY(rs_options_set(options, "drop", *list, err));
    RS_TRY(rs_checkpoint_open_model(&e->checkpoint, o->model, options, err));
    return rs_arena_defer(e->arena, free_checkpoint, e->checkpoint, err);
}

/* Where --seq-len is not given, it yields to a sliding window and to short data. */
static bool may_shorten(const evaluator *e) {
    return rs_origin_of(e->options, &e->options->seq_len) == RS_FROM_DEFAULT;
}

static rs_status describe_model(evaluator *e, rs_error *err) {
    const char *text = rs_checkpoint_config(e->checkpoint);
    json_object *json;
    RS_TRY(rs_json_parse(&json, text, strlen(text), e->arena, err));
    RS_TRY(rs_config_read(&e->network.config, json, may_shorten(e) ? 1 : e->options->seq_len, err));
    return rs_config_describe(&e->model, json, e->arena, err);
}

static rs_status check_text(const evaluator *e, rs_error *err) {
    const rs_train_options *o = e->options;
    rs_tokenizer tokenizer;
    json_object *report;
    rs_disk *disk;
    RS_TRY(rs_parse_report(&report, rs_checkpoint_report(e->checkpoint), e->arena, err));
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, e->arena, err));
    RS_TRY(rs_tokenizer_init(&tokenizer, o->tokenizer, disk, e->arena, err));
    /* The report's path is that of the save, if --model is a run's folder. */
    const char *const places[] = {rs_json_string(rs_json_get(report, "path")), o->model, o->config};
    for (size_t i = 0; i < RS_COUNT(places); i++)
        RS_TRY(rs_tokenizer_find(&tokenizer, places[i], disk, e->arena, err));
    RS_TRY(rs_tokenizer_check_data(&tokenizer, &e->data, true, e->arena, err));
    return rs_add_notice(e->options, e->arena, err,
                         "the model has no tokenizer, so %s is read as a byte to a token",
                         e->data.path);
}

static rs_status open_data(evaluator *e, rs_error *err) {
    rs_train_options *o = e->options;
    e->data = (rs_data){.path = o->data,
                        .sequence_length = rs_min(o->seq_len, e->network.config.window),
                        .vocabulary = e->network.config.vocabulary,
                        .may_shorten = may_shorten(e),
                        .is_bytes = o->bytes};
    RS_TRY(rs_data_open(&e->data, e->arena, err));
    o->seq_len = (int64_t)e->data.sequence_length;
    if (rs_data_is_text(&e->data))
        RS_TRY(check_text(e, err));
    return rs_data_check_tokens(&e->data, err);
}

/* Each parameter is a transient bucket, as in stage 3. A vocabulary is one band. */
static rs_status add_tensors(evaluator *e, rs_error *err) {
    rs_state *state = &e->state;
    RS_NEW(state->tensors.items, e->model.params.count, e->arena, err);
    RS_NEW(state->buckets.items, e->model.params.count, e->arena, err);
    RS_EACH (param, e->model.params) {
        rs_rect rect = {.rows = rs_shape_rows(&param->shape), .cols = rs_shape_cols(&param->shape)};
        if (param->is_vocabulary)
            rect.rows = rs_min(rect.rows, BAND_ENTRIES);
        rs_bucket *bucket = &state->buckets.items[state->buckets.count++];
        bucket->weights = (rs_flat_buffer){
            .whole = rs_dense(NULL, state->dtype, 1, rs_rect_area(rect)), .is_transient = true};
        RS_TRY(rs_map_put(&state->by_name, param->name, state->tensors.count, e->arena, err));
        state->tensors.items[state->tensors.count++] =
            (rs_tensor){.param = param, .rect = rect, .bucket = bucket};
    }
    return RS_OK;
}

static rs_status allocate_sweep(evaluator *e, rs_error *err) {
    const rs_config *config = &e->network.config;
    uint64_t length = e->network.sequence_length;
    uint64_t stream_bytes = config->width * sizeof(float);
    e->bands = rs_divide_up(config->vocabulary, BAND_ENTRIES);
    uint64_t row_bytes = stream_bytes + e->bands * sizeof *e->parts + 2 * sizeof *e->inputs;
    e->sweep_samples = rs_min(rs_max(SWEEP_BYTES / row_bytes / length, 1), e->data.samples);
    uint64_t rows = e->sweep_samples * length;
    const struct {
        void *pointer;
        uint64_t bytes;
    } buffers[] = {
        {&e->streams, rows * stream_bytes},
        {&e->inputs, rows * sizeof *e->inputs},
        {&e->targets, rows * sizeof *e->targets},
        {&e->parts, rows * e->bands * sizeof *e->parts},
        {&e->input, rs_message_bytes(&e->network, e->pass_rows)},
        {&e->output, rs_message_bytes(&e->network, e->pass_rows)},
        {&e->head_input, e->pass_rows * stream_bytes},
        {&e->logits, e->pass_rows * rs_min(config->vocabulary, BAND_ENTRIES) * sizeof(float)},
    };
    for (size_t i = 0; i < RS_COUNT(buffers); i++)
        RS_TRY(rs_state_allocate(buffers[i].pointer, &e->state, RS_FOR_ACTIVATIONS,
                                 buffers[i].bytes, err));
    RS_NEW(e->tokens[0], e->pass_rows, e->arena, err);
    RS_NEW(e->tokens[1], e->pass_rows, e->arena, err);
    return RS_OK;
}

static rs_status build_network(evaluator *e, rs_error *err) {
    rs_train_options *o = e->options;
    RS_TRY(rs_exact_resolve(o, &e->network.config, &e->model, err));
    RS_TRY(rs_device_open(&e->device, o, e->world, e->arena, err));
    RS_TRY(rs_grid_init(&e->grid, e->world->group, e->device, &rs_single_rank, e->arena, err));
    e->state = (rs_state){.arena = e->arena,
                          .device = e->device,
                          .grid = &e->grid,
                          .dtype = o->precision == RS_PRECISION_BF16 ? RS_BF16 : RS_F32,
                          .grain = o->grain};
    RS_TRY(add_tensors(e, err));
    e->network.state = &e->state;
    e->network.topology = &rs_single_rank;
    e->network.sequence_length = o->seq_len;
    e->network.max_sequences = rs_min(o->micro_batch, e->data.samples);
    e->network.keeps_nothing = true;
    e->pass_rows = e->network.max_sequences * o->seq_len;
    RS_TRY(rs_network_init(&e->network, err));
    return allocate_sweep(e, err);
}

/* ---- Reading weights. ---- */

/* In one read, so that a checksum of the whole tensor is checked too. */
static rs_status read_tensor(const evaluator *e, const rs_tensor *tensor, rs_arena *scratch,
                             rs_error *err) {
    const char *name = tensor->param->name;
    uint64_t start[] = {tensor->rect.row, 0};
    uint64_t count[] = {tensor->rect.rows, tensor->rect.cols};
    rs_tensor_info info;
    RS_TRY(rs_checkpoint_find(&info, e->checkpoint, name, "weight", err));
    rs_matrix weight = rs_weight(tensor);
    rs_matrix cast = weight;
    rs_matrix stored = weight;
    stored.dtype = rs_dtype_parse(info.dtype, RS_SPELL_SHORT);
    if (!rs_dtype_is_castable(stored.dtype))
        return rs_fail(err, RS_EUNSUPPORTED, "%s: cannot evaluate '%s', which is %s",
                       e->options->model, name, info.dtype);
    if (!e->device->is_host)
        RS_NEW(cast.data, rs_buffer_bytes(cast), scratch, err);
    stored.data = cast.data;
    if (stored.dtype != cast.dtype)
        RS_NEW(stored.data, rs_buffer_bytes(stored), scratch, err);
    RS_TRY(rs_checkpoint_read(stored.data, rs_buffer_bytes(stored), e->checkpoint, name, "weight",
                              start, count, err));
    if (stored.data != cast.data)
        rs_matrix_copy(&cast, &stored);
    if (cast.data != weight.data)
        e->device->upload(e->device, weight.data, cast.data, rs_buffer_bytes(cast));
    return RS_OK;
}

static rs_status read_module(const evaluator *e, const rs_module *module, rs_error *err) {
    rs_network_place_tensors(&e->network, module);
    RS_EACH (tensor, module->tensors)
        RS_TRY_IN_SCRATCH(scratch, read_tensor(e, *tensor, &scratch, err));
    return RS_OK;
}

/* The embedding and the head have one tensor each, which this moves to a band. */
static rs_status read_band(rs_tensor **out, const evaluator *e, const rs_module *module,
                           uint64_t band, rs_error *err) {
    *out = module->tensors.items[0];
    (*out)->rect.row = band * BAND_ENTRIES;
    (*out)->rect.rows = rs_min(BAND_ENTRIES, e->network.config.vocabulary - (*out)->rect.row);
    return read_module(e, module, err);
}

/* ---- A sweep over `rows` tokens. ---- */

/* The streams of the pass that starts at row `first`. */
static rs_matrix streams_at(const evaluator *e, uint64_t first, uint64_t rows) {
    uint64_t width = e->network.config.width;
    return rs_dense(e->streams + first * width, RS_F32, rs_min(e->pass_rows, rows - first), width);
}

static rs_status read_tokens(const evaluator *e, uint64_t position, uint64_t rows, rs_error *err) {
    uint64_t length = e->network.sequence_length;
    for (uint64_t first = 0; first < rows; first += e->pass_rows) {
        uint64_t count = streams_at(e, first, rows).rows;
        RS_TRY(rs_data_read(e->tokens[0], e->tokens[1], &e->data, position + first / length,
                            count / length, err));
        e->device->upload(e->device, e->inputs + first, e->tokens[0], count * sizeof *e->inputs);
        e->device->upload(e->device, e->targets + first, e->tokens[1], count * sizeof *e->targets);
    }
    rs_data_release(&e->data);
    return RS_OK;
}

static rs_status embed(const evaluator *e, const rs_module *module, uint64_t rows, rs_error *err) {
    rs_device *device = e->device;
    for (uint64_t band = 0; band < e->bands; band++) {
        rs_tensor *table;
        RS_TRY(read_band(&table, e, module, band, err));
        for (uint64_t first = 0; first < rows; first += e->pass_rows) {
            rs_matrix streams = streams_at(e, first, rows);
            rs_matrix found = rs_dense(e->output, RS_F32, streams.rows, streams.cols);
            device->embed(device, found, rs_weight(table),
                          (rs_tokens){.ids = e->inputs + first, .first = table->rect.row});
            device->add(device, streams, band > 0 ? streams : RS_NO_MATRIX, found, RS_NO_DROPOUT);
        }
    }
    return RS_OK;
}

/* A message has room for the experts' loads after its rows, so a pass works on a copy. */
static rs_status run_module(const evaluator *e, const rs_module *module, uint64_t rows,
                            rs_error *err) {
    rs_device *device = e->device;
    RS_TRY(read_module(e, module, err));
    for (uint64_t first = 0; first < rows; first += e->pass_rows) {
        rs_matrix streams = streams_at(e, first, rows);
        rs_matrix input = rs_dense(e->input, RS_F32, streams.rows, streams.cols);
        rs_matrix output = rs_dense(e->output, RS_F32, streams.rows, streams.cols);
        device->add(device, input, RS_NO_MATRIX, streams, RS_NO_DROPOUT);
        rs_network_apply(&e->network, module, output, input);
        device->add(device, streams, RS_NO_MATRIX, output, RS_NO_DROPOUT);
    }
    return device->finish(device, err);
}

/* Each band gives a part of every row's softmax, as a tensor-parallel rank would. */
static rs_status add_losses(const evaluator *e, const rs_module *module, uint64_t rows,
                            rs_error *err) {
    rs_device *device = e->device;
    rs_linear_pass pass = {.state = &e->state, .sequence_length = e->network.sequence_length};
    for (uint64_t band = 0; band < e->bands; band++) {
        rs_linear head = {0};
        RS_TRY(read_band(&head.weight, e, module, band, err));
        RS_TRY(rs_linear_partition(&head, &e->state, RS_COLUMN_PARALLEL, 1, err));
        for (uint64_t first = 0; first < rows; first += e->pass_rows) {
            rs_matrix streams = streams_at(e, first, rows);
            rs_matrix x = rs_dense(e->head_input, e->state.dtype, streams.rows, streams.cols);
            rs_softmax_part *parts = e->parts + first * e->bands;
            rs_cross_entropy op = {
                .logits = rs_dense(e->logits, RS_F32, x.rows, head.weight->rect.rows),
                .targets = {.ids = e->targets + first, .first = head.weight->rect.row},
                .parts = parts,
                .part_count = e->bands};
            device->add(device, x, RS_NO_MATRIX, streams, RS_NO_DROPOUT);
            rs_linear_forward(&pass, op.logits, &head, 1, x);
            device->softmax_parts(device, parts + band * x.rows, op.logits, op.targets);
            if (band + 1 == e->bands)
                device->cross_entropy(device, e->network.loss, RS_NO_MATRIX, &op);
        }
    }
    return RS_OK;
}

static rs_status sweep(double *loss, const evaluator *e, uint64_t position, uint64_t samples,
                       rs_error *err) {
    uint64_t rows = samples * e->network.sequence_length;
    e->device->zero(e->device, e->network.loss, sizeof *loss);
    RS_TRY(read_tokens(e, position, rows, err));
    RS_EACH (module, e->network.modules) {
        if (module->kind == &rs_embedding_module)
            RS_TRY(embed(e, module, rows, err));
        else if (module->kind == &rs_head_module)
            RS_TRY(add_losses(e, module, rows, err));
        else
            RS_TRY(run_module(e, module, rows, err));
    }
    e->device->download(e->device, loss, e->network.loss, sizeof *loss);
    return e->device->finish(e->device, err);
}

static rs_status run(const evaluator *e, rs_error *err) {
    const rs_group *world = e->world->group;
    uint64_t length = e->network.sequence_length;
    double start = rs_seconds();
    double total = 0;
    rs_print_status(world,
                    "evaluating %" PRIu64 " samples of %" PRIu64 " tokens in %s on %s kernels",
                    e->data.samples, length, rs_dtype_name(e->state.dtype), e->device->name);
    for (uint64_t done = 0; done < e->data.samples;) {
        uint64_t samples = rs_min(e->sweep_samples, e->data.samples - done);
        double loss;
        RS_TRY(sweep(&loss, e, done, samples, err));
        if (!isfinite(loss))
            return rs_fail(err, RS_ECORRUPT,
                           "%s has the loss %g; `reshard verify` names any weights that are not "
                           "finite",
                           e->options->model, loss);
        total += loss;
        done += samples;
        rs_print_status(world, "%" PRIu64 "/%" PRIu64 " samples  loss %.4f  %.0f tokens/s", done,
                        e->data.samples, total / (double)(done * length),
                        (double)(done * length) / (rs_seconds() - start));
    }
    uint64_t tokens = e->data.samples * length;
    rs_print_result(world, "{\"loss\": %.17g, \"tokens\": %" PRIu64 "}", total / (double)tokens,
                    tokens);
    return RS_OK;
}

rs_status rs_evaluate(rs_train_options *options, const rs_world *world, rs_arena *arena,
                      rs_error *err) {
    evaluator *e;
    RS_NEW(e, 1, arena, err);
    *e = (evaluator){.options = options, .world = world, .arena = arena};
    RS_TRY(rs_check_evaluation(options, world->group->size, arena, err));
    RS_TRY(open_checkpoint(e, err));
    if (describe_model(e, err) != RS_OK)
        return rs_wrap(err, "%s", options->config ? options->config : options->model);
    RS_TRY(open_data(e, err));
    RS_TRY(rs_resolve_evaluation(options, e->network.config.experts > 0, err));
    RS_TRY(build_network(e, err));
    RS_EACH (notice, options->notices)
        rs_print_note(world->group, "%s", *notice);
    return run(e, err);
}
