#include "checkpoint/load.h"

#include "checkpoint/host_state.h"
#include "checkpoint/run_folder.h"
#include "model/config.h"
#include "store/folder.h"

#include <limits.h>
#include <stdio.h>

/* ---- Finding the start. ---- */

typedef struct finder {
    rs_start *start;
    const rs_train_options *options;
    rs_disk *disk;
    rs_arena *arena;
    rs_error *err;
} finder;

static rs_status find_tokenizer(const finder *f, const char *path) {
    return rs_tokenizer_find(&f->start->tokenizer, path, f->disk, f->arena, f->err);
}

static rs_status open_model(const finder *f, const char *path) {
    rs_start *start = f->start;
    rs_path_kind kind;
    bool is_checkpoint = false;
    start->config_path = path;
    RS_TRY(rs_path_kind_of(&kind, f->disk, path, f->err));
    if (kind == RS_PATH_FILE && !rs_ends_with(path, ".json"))
        RS_TRY(rs_checkpoint_probe(&is_checkpoint, path, f->err));
    if (kind == RS_PATH_FILE && !is_checkpoint) {
        rs_file *file;
        RS_TRY(rs_file_open(&file, f->disk, path, f->err));
        RS_TRY(rs_json_load(&start->config, file, f->arena, f->err));
        return find_tokenizer(f, path);
    }
    RS_TRY(rs_open_checkpoint(&start->source, path, NULL, false, f->arena, f->err));
    start->config = start->source->model.config;
    RS_TRY(find_tokenizer(f, start->source->path));
    return find_tokenizer(f, path);
}

static rs_status open_checkpoint(const finder *f, const char *path) {
    rs_start *start = f->start;
    RS_TRY(rs_open_checkpoint(&start->source, path, start->config, !f->options->fresh_optimizer,
                              f->arena, f->err));
    start->is_resume = true;
    if (!start->config) {
        start->config = start->source->model.config;
        start->config_path = start->source->path;
    }
    RS_TRY(find_tokenizer(f, start->source->path));
    return find_tokenizer(f, path);
}

/* The step of a conversion that the output folder itself is, or -1. */
static rs_status find_top_step(int64_t *out, const finder *f) {
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    json_object *manifest;
    *out = -1;
    RS_TRY(rs_path_join(&path, f->options->output, "reshard.json", f->arena, f->err));
    RS_TRY(rs_path_kind_of(&kind, f->disk, path, f->err));
    if (kind != RS_PATH_FILE)
        return RS_OK;
    RS_TRY(rs_file_open(&file, f->disk, path, f->err));
    RS_TRY(rs_json_load(&manifest, file, f->arena, f->err));
    rs_json_integer(out, rs_json_get(rs_json_get(manifest, "run"), "step"));
    return RS_OK;
}

/* Opens the newest checkpoint that is not damaged. Any other error ends the search. */
static rs_status open_newest(const finder *f, const rs_run_entries *saves, int64_t top_step) {
    RS_EACH (save, *saves) {
        bool is_checkpoint;
        const char *warning;
        if (save->step < top_step)
            break;
        RS_TRY(rs_checkpoint_probe(&is_checkpoint, save->path, f->err));
        rs_status status = is_checkpoint ? open_checkpoint(f, save->path)
                                         : rs_fail(f->err, RS_ECORRUPT, "it is no checkpoint");
        if (status != RS_ECORRUPT)
            return status;
        RS_TRY(rs_arena_printf(&warning, f->arena, f->err, "passed over %s: %s", save->name,
                               f->err->message));
        RS_PUSH(f->start->warnings, warning, f->arena, f->err);
    }
    if (f->start->warnings.count == 0)
        return open_checkpoint(f, f->options->output);
    return rs_fail(f->err, RS_ECORRUPT, "%s has no whole checkpoint to resume; %s",
                   f->options->output, f->start->warnings.items[0]);
}

/* Whether the output folder is a job's checkpoint, as opposed to a model's folder. */
static rs_status is_job(bool *out, const finder *f) {
    rs_opened *opened;
    RS_TRY(rs_checkpoint_probe(out, f->options->output, f->err));
    if (*out && rs_open_checkpoint(&opened, f->options->output, f->start->config, true, f->arena,
                                   f->err) == RS_OK)
        *out = rs_model_is_trained(&opened->model) || opened->run.step != RS_UNKNOWN;
    return RS_OK;
}

static rs_status open_resume(const finder *f, const rs_run_entries *saves, int64_t top_step) {
    const rs_train_options *o = f->options;
    bool is_optional = rs_same(o->resume, "if-any");
    bool has_any = saves->count > 0;
    if (o->resume && !is_optional && !rs_same(o->resume, "auto"))
        return open_checkpoint(f, o->resume);
    if (!has_any)
        RS_TRY(is_job(&has_any, f));
    if (has_any && !o->resume)
        return rs_fail(f->err, RS_EUSAGE,
                       "%s has checkpoints already; give --resume auto to go on from them, or "
                       "another --output",
                       o->output);
    if (has_any)
        return open_newest(f, saves, top_step);
    if (!o->resume || (is_optional && o->model))
        return RS_OK;
    return rs_fail(f->err, RS_EUSAGE,
                   "%s has no checkpoint to resume; --resume if-any with --model starts afresh in "
                   "that case",
                   o->output);
}

/* The first rank chooses the checkpoint. An output folder that is itself a checkpoint of a later
 * step is refused, since it cannot be set aside. */
static rs_status choose(const finder *f) {
    rs_start *start = f->start;
    rs_run_folder folder = {.path = f->options->output, .disk = f->disk, .arena = f->arena};
    rs_run_entries saves;
    int64_t top_step;
    RS_TRY(rs_run_folder_list(&saves, &folder, f->err));
    RS_TRY(find_top_step(&top_step, f));
    RS_TRY(open_resume(f, &saves, top_step));
    start->highest_step = saves.count > 0 ? saves.items[0].step : -1;
    RS_EACH (save, saves)
        if (start->is_resume && rs_path_is_same(f->disk, save->path, start->source->path))
            start->own_step = save->step;
    if (start->is_resume && top_step > start->source->run.step)
        return rs_fail(f->err, RS_EUSAGE,
                       "%s is itself a checkpoint of step %" PRId64
                       ", which would hide the saves of this run; give another --output",
                       folder.path, top_step);
    return RS_OK;
}

static rs_status check_found(rs_start *start, const rs_train_options *o, rs_error *err) {
    if (!start->config)
        return rs_fail(err, RS_EUSAGE, "%s has no config.json; %s", start->config_path,
                       start->is_resume ? "give it with --model"
                                        : "put the model's beside its weights");
    if (!start->source && !o->fresh_weights &&
        rs_origin_of(o, &o->fresh_weights) == RS_FROM_ARGS_FILE)
        return rs_fail(err, RS_EUSAGE,
                       "%s has \"continue_training\", but %s has no weights; give a checkpoint as "
                       "--model, or --fresh-weights",
                       o->args, o->model);
    if (o->fresh_weights && !start->is_resume)
        start->source = NULL;
    return RS_OK;
}

/* The first rank decides what "newest" means, and the others open what it did. */
rs_status rs_start_find(rs_start *out, const rs_train_options *options, rs_group *world,
                        rs_disk *disk, rs_arena *arena, rs_error *err) {
    finder f = {.start = out, .options = options, .disk = disk, .arena = arena, .err = err};
    char chosen[PATH_MAX] = "";
    *out = (rs_start){.own_step = -1};
    rs_status status = rs_tokenizer_init(&out->tokenizer, options->tokenizer, disk, arena, err);
    if (status == RS_OK && options->model)
        status = open_model(&f, options->model);
    RS_TRY(rs_agree(world, status, err));
    RS_TRY(rs_broadcast_status(world, world->rank == 0 ? choose(&f) : RS_OK, err));
    if (out->is_resume)
        snprintf(chosen, sizeof chosen, "%s", out->source->path);
    rs_broadcast_bytes(world, chosen, sizeof chosen, 0);
    rs_broadcast_bytes(world, &out->own_step, sizeof out->own_step, 0);
    rs_broadcast_bytes(world, &out->highest_step, sizeof out->highest_step, 0);
    status = world->rank != 0 && *chosen ? open_checkpoint(&f, chosen) : RS_OK;
    return rs_agree(world, status == RS_OK ? check_found(out, options, err) : status, err);
}

rs_status rs_start_check(const rs_start *start, const rs_model *model, rs_error *err) {
    const rs_opened *source = start->source;
    if (source && (rs_model_check_same(model, &source->model, err) != RS_OK ||
                   rs_config_check_same(model->config, source->model.config, err) != RS_OK))
        return rs_wrap(err, "the config of %s and the checkpoint %s disagree", start->config_path,
                       source->path);
    return RS_OK;
}

/* ---- Loading. ---- */

/* Weights are not read where there are masters: they are the masters, rounded. */
static rs_status declare(rs_local_shards *out, rs_host_state *host, const rs_model *source,
                         bool has_moments, rs_arena *arena, rs_error *err) {
    const rs_model *model = host->model;
    rs_local_shards all = {0};
    RS_TRY(rs_host_state_init(host, host->state, model, false, arena, err));
    RS_TRY(rs_host_state_declare(&all, host, arena, err));
    RS_EACH (shard, all) {
        const rs_param *param = &model->params.items[rs_map_get(&model->by_name, shard->name)];
        const rs_param *stored = &source->params.items[rs_map_get(&source->by_name, shard->name)];
        int slot = rs_model_find_slot(model, shard->slot);
        if (slot == RS_WEIGHT ? !rs_param_has(param, RS_MASTER)
                              : slot == RS_MASTER || (has_moments && rs_param_has(stored, slot)))
            RS_PUSH(*out, *shard, arena, err);
    }
    return RS_OK;
}

/* What is left over has been judged with the run's other losses. */
rs_status rs_start_load(uint64_t *bytes_read, const rs_start *start, const rs_state *state,
                        const rs_model *model, bool has_moments, rs_group *world, rs_arena *arena,
                        rs_error *err) {
    rs_host_state host = {.state = state, .model = model};
    rs_local_shards shards = {0};
    rs_options *options = NULL;
    rs_job job = rs_job_of(world);
    rs_report *report;
    json_object *json;
    rs_status status = declare(&shards, &host, &start->source->model, has_moments, arena, err);
    if (status == RS_OK)
        status = rs_make_options(&options, (const char *[]){"drop", "*", NULL}, arena, err);
    RS_TRY(rs_agree(world, status, err));
    RS_TRY(rs_load(&report, start->source->checkpoint, shards.items, shards.count, &job, options,
                   err));
    rs_host_state_upload(&host);
    status = rs_parse_report(&json, report, arena, err);
    rs_report_free(report);
    if (status == RS_OK)
        *bytes_read = json_object_get_uint64(rs_json_get(json, "bytes_read"));
    return rs_agree(world, status, err);
}
