/* Prepares a rank for its first step. Each phase that does not communicate ends in rs_agree, so
 * that no rank waits for one that has failed. */
#include "checkpoint/resume.h"
#include "checkpoint/retention.h"
#include "devices.h"
#include "exact.h"
#include "family/family.h"
#include "log/console.h"
#include "log/profile.h"
#include "optimizer.h"
#include "settings.h"
#include "trainer.h"

static rs_dtype dtype_of(const rs_train_options *options) {
    return options->precision == RS_PRECISION_BF16 ? RS_BF16 : RS_F32;
}

/* For a setting that is both an option and a key of the config. A given option wins. */
static void reconcile(rs_train_options *options, double *option, double *in_config) {
    if (rs_origin_of(options, option) == RS_FROM_DEFAULT)
        *option = *in_config;
    *in_config = *option;
}

static rs_status resolve_balance(rs_train_options *o, rs_config *config, rs_arena *arena,
                                 rs_error *err) {
    reconcile(o, &o->balance_loss, &config->balance_weight);
    if (!config->experts || o->balance_loss > 0 ||
        rs_origin_of(o, &o->balance_loss) != RS_FROM_DEFAULT)
        return RS_OK;
    return rs_add_notice(o, arena, err,
                         "the experts have no balancing loss; give --balance-loss, or set "
                         "\"output_router_logits\" in the config");
}

static rs_status describe_model(rs_train_context *t, json_object *json, rs_error *err) {
    rs_model *model = &t->model;
    rs_config *config = &t->network.config;
    RS_TRY(rs_config_read(config, json, t->options->seq_len, err));
    if (config->router_jitter > 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"router_jitter_noise\" is %g, but the trainer adds no noise; set it to 0",
                       config->router_jitter);
    reconcile(t->options, &t->options->attention_dropout, &config->attention_dropout);
    RS_TRY(resolve_balance(t->options, config, t->arena, err));
    RS_TRY(rs_config_describe(model, json, t->arena, err));
    rs_dtype dtype = dtype_of(t->options);
    RS_EACH (param, model->params)
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            if (slot != RS_MASTER || dtype != RS_F32)
                param->slots[slot] =
                    (rs_slot){.dtype = slot == RS_WEIGHT ? dtype : RS_F32, .origin = slot};
    return RS_OK;
}

/* The job that is resumed can only go on from saves that have its own tensors. */
static rs_status keep_job_layout(rs_save_config *save_config, const rs_opened *source,
                                 rs_arena *arena, rs_error *err) {
    save_config->fusion =
        (rs_variant){.fuse_qkv = source->variant.fuse_qkv, .fuse_ffn = source->variant.fuse_ffn};
    if (!source->dialect || !rs_starts_with(source->format, "paddle") ||
        !rs_same(source->format, save_config->options->save_format))
        return RS_OK;
    return rs_arena_printf(&save_config->dialect, arena, err, "%s", source->dialect);
}

/* A tokenizer that --args names takes the place of the model's, as in Paddle's saves. */
static rs_status keep_files(rs_train_context *t, const rs_start *start, rs_arena *scratch,
                            rs_error *err) {
    const rs_tokenizer *tokenizer = &start->tokenizer;
    const char *folder = tokenizer->folder ? tokenizer->folder : tokenizer->config_folder;
    if (tokenizer->name && !tokenizer->is_named_folder)
        RS_TRY(rs_add_notice(t->options, t->arena, err,
                             "the saves lack the tokenizer that --args names, since %s is no "
                             "folder with one",
                             tokenizer->name));
    if (start->source)
        RS_TRY(rs_save_config_keep_model_files(&t->save_config, start->source,
                                               !tokenizer->is_named_folder, t->arena, err));
    return folder ? rs_save_config_keep_tokenizer(&t->save_config, folder, t->arena, scratch, err)
                  : RS_OK;
}

static rs_status plan_saves(rs_train_context *t, const rs_start *start, rs_arena *scratch,
                            rs_error *err) {
    rs_train_options *o = t->options;
    rs_names notes = {0};
    bool has_optimizer;
    rs_counts last = t->done; /* the format is checked with the counts of the last save */
    last.steps = (int64_t)rs_max(o->stop_at, t->done.steps);
    last.adam_steps += last.steps - t->done.steps;
    last.samples += rs_samples_before(o, last.steps) - rs_samples_before(o, t->done.steps);
    t->save_config = (rs_save_config){.options = o,
                                      .model = &t->model,
                                      .topology = &t->layout.topology,
                                      .device = t->device,
                                      .clipper = &t->clipper};
    if (start->is_resume)
        RS_TRY(keep_job_layout(&t->save_config, start->source, t->arena, err));
    if (rs_save_config_check(&notes, &has_optimizer, &t->save_config, last, scratch, err) != RS_OK)
        return rs_wrap(err, "%s--save-format %s",
                       rs_origin_of(o, &o->save_format) == RS_FROM_CHECKPOINT
                           ? "give --save-format native in place of the checkpoint's "
                           : "",
                       o->save_format);
    if (!has_optimizer && o->keep > 0 && start->is_resume)
        return rs_fail(
            err, RS_EUSAGE,
            "--save-format %s holds no optimizer state, so none of the saves that --keep "
            "keeps can be resumed; give another format, or --keep 0",
            o->save_format);
    RS_EACH (note, notes)
        RS_TRY(rs_add_notice(o, t->arena, err, "--save-format %s, at step %" PRId64 ": %s",
                             o->save_format, last.steps, *note));
    return keep_files(t, start, scratch, err);
}

static rs_status open_data(rs_train_context *t, const rs_start *start, rs_error *err) {
    rs_train_options *o = t->options;
    t->data = (rs_data){
        .path = o->data,
        .sequence_length = o->seq_len,
        .vocabulary = t->network.config.vocabulary,
        .seed = o->seed,
        .shuffles = o->shuffle,
        .is_bytes = o->bytes,
    };
    t->held_out = t->data;
    t->held_out.path = o->eval_data;
    t->held_out.shuffles = false;
    bool is_foreign = start->source && !start->source->run.trainer;
    rs_data *const files[] = {&t->data, o->eval_data ? &t->held_out : NULL};
    for (size_t i = 0; i < RS_COUNT(files) && files[i]; i++) {
        RS_TRY(rs_data_open(files[i], t->arena, err));
        RS_TRY(rs_tokenizer_check_data(&start->tokenizer, files[i], is_foreign, t->arena, err));
    }
    if (o->eval_data && t->world.group->rank == 0)
        RS_TRY(rs_data_check_tokens(&t->held_out, err));
    RS_TRY(rs_start_check_losses(start, o, t->done, &t->data, t->arena, err));
    if (t->done.steps >= o->stop_at)
        return RS_OK; /* no step is taken on it */
    t->done.epoch_samples = (int64_t)t->data.samples;
    t->done.data_hash = t->data.hash;
    return RS_OK;
}

/* Everything that can be refused without touching a tensor. */
static rs_status plan(rs_train_context *t, const rs_start *start, rs_arena *scratch,
                      rs_error *err) {
    rs_train_options *o = t->options;
    if (start->is_resume)
        RS_TRY(rs_resume_plan(&t->done, o, &t->layout.topology, start, t->arena, err));
    else
        RS_TRY(rs_resolve_options(o, &t->layout.topology, err));
    if (!o->steps)
        return rs_fail(err, RS_EUSAGE, "--steps is missing, and no checkpoint gives it");
    if (describe_model(t, start->config, err) != RS_OK)
        return rs_wrap(err, "%s", start->config_path);
    RS_TRY(rs_start_check(start, &t->model, err));
    t->layout.dialect = RS_LOGICAL;
    RS_TRY(rs_layout_build(&t->layout, &t->model, t->arena, err));
    RS_TRY(rs_layout_partition(&t->layout, &t->model, t->arena, err));
    RS_TRY(rs_exact_resolve(o, &t->network.config, &t->model, err));
    RS_TRY(rs_clipper_init(&t->clipper, &t->model, o, t->arena, err));
    if (start->is_resume) {
        RS_TRY(rs_exact_resume(o, t->device, start->source->run.trainer, t->arena, err));
        const rs_run_state *run = &start->source->run;
        RS_TRY(rs_clipper_resume(
            &t->clipper, o, run->trainer ? run->trainer : rs_json_get(run->by_format, "paddle"),
            t->arena, err));
    }
    RS_TRY(open_data(t, start, err));
    return plan_saves(t, start, scratch, err);
}

static rs_status allocate_model(rs_train_context *t, rs_error *err) {
    const rs_train_options *o = t->options;
    t->state = (rs_state){
        .arena = t->arena,
        .device = t->device,
        .grid = &t->grid,
        .dtype = dtype_of(o),
        .gradient_dtype = o->exact        ? RS_FIXED
                          : o->main_grads ? RS_F32
                                          : dtype_of(o),
        .grain = o->grain,
        .overlaps = o->overlap,
        .releases_gradients = o->release_grads,
    };
    RS_TRY(rs_state_init(&t->state, &t->model, &t->layout, err));
    t->network.state = &t->state;
    t->network.topology = &t->layout.topology;
    t->network.sequence_length = o->seq_len;
    t->network.max_sequences = o->micro_batch;
    t->network.seed = o->seed;
    t->network.dropout = (float)o->dropout;
    t->network.recomputes = o->recompute;
    RS_TRY(rs_network_init(&t->network, err));
    t->stepper.runner = (rs_runner){.network = &t->network, .data = &t->data, .options = o};
    return rs_stepper_init(&t->stepper, &t->model, t->done.steps, err);
}

static rs_status build_model(rs_train_context *t, const rs_start *start, rs_arena *scratch,
                             rs_error *err) {
    RS_TRY(plan(t, start, scratch, err));
    RS_TRY(allocate_model(t, err));
    return start->source ? RS_OK : rs_network_randomize(&t->network, err);
}

static rs_status load_model(rs_train_context *t, const rs_start *start, rs_arena *scratch,
                            rs_error *err) {
    bool has_moments = start->is_resume && !t->options->fresh_optimizer;
    rs_status status = rs_start_load(&t->bytes_loaded, start, &t->state, &t->model, has_moments,
                                     t->world.group, scratch, err);
    if (status == RS_ECORRUPT && start->own_step >= 0)
        return rs_advise(err, ". To go back to an older step, name it with --resume");
    return status;
}

/* Sets aside the checkpoints after the run's start, so that `--resume auto` continues this run. A
 * run that resumes one of the folder's checkpoints and takes no step changes nothing. */
static rs_status prepare_folder(const rs_train_context *t, const rs_start *start, rs_arena *scratch,
                                rs_error *err) {
    rs_run_folder folder = {.path = t->options->output, .arena = scratch};
    const char *aside;
    if (start->own_step >= 0 && t->done.steps >= t->options->stop_at)
        return RS_OK;
    int64_t first = t->done.steps + (start->own_step == t->done.steps);
    RS_TRY(rs_disk_new(&folder.disk, &rs_posix_io, scratch, err));
    RS_TRY(rs_run_folder_tidy(&folder, start->source ? start->source->path : NULL, err));
    RS_TRY(rs_run_folder_set_aside(&aside, &folder, first, INT64_MAX, err));
    if (aside)
        rs_print_warning(t->world.group,
                         "the checkpoints from step %" PRId64
                         " on are set aside in %s; delete that once you no longer need them",
                         first, aside);
    return rs_retention_start(&folder, start->own_step == t->done.steps ? t->done.steps : -1, err);
}

static void report_source(const rs_train_context *t, const rs_start *start) {
    const rs_opened *source = start->source;
    const rs_train_options *o = t->options;
    const rs_group *world = t->world.group;
    if (start->is_resume) {
        rs_print_status(world, "resuming from %s", source->path);
        rs_print_status(world, "  (%s; %s) after step %" PRId64, source->format,
                        rs_topology_label(&source->topology).text, t->done.steps);
    }
    if (start->is_resume && !source->run.trainer && t->done.steps > 0 && t->done.steps < o->stop_at)
        rs_print_note(world,
                      "the job goes on with --steps %" PRId64 " --global-batch %" PRId64
                      " --lr %g --warmup-steps %" PRId64
                      " --clip %g --weight-decay %g, after %" PRId64
                      " samples; their order is the trainer's own",
                      o->steps, o->global_batch, o->lr, o->warmup_steps, o->clip, o->weight_decay,
                      t->done.samples);
    RS_EACH (note, source->notes)
        rs_print_note(world, "%s", *note);
}

static rs_status start_model(rs_train_context *t, rs_arena *scratch, rs_error *err) {
    rs_group *world = t->world.group;
    bool is_first = world->rank == 0;
    rs_start start;
    rs_disk *disk = NULL;
    RS_TRY(rs_agree(world, rs_disk_new(&disk, &rs_posix_io, scratch, err), err));
    rs_run_folder folder = {.path = t->options->output, .disk = disk, .arena = t->arena};
    RS_TRY(rs_broadcast_status(world, is_first ? rs_run_folder_lock(&folder, err) : RS_OK, err));
    RS_TRY(rs_start_find(&start, t->options, world, disk, scratch, err));
    RS_TRY(rs_agree(world, build_model(t, &start, scratch, err), err));
    if (start.source)
        RS_TRY(load_model(t, &start, scratch, err));
    RS_TRY(rs_exact_check_ranks(&t->state, err));
    rs_optimizer_round_masters(&t->state);
    rs_sharding_gather_weights(&t->state);
    RS_EACH (warning, start.warnings)
        rs_print_warning(world, "%s", *warning);
    RS_TRY(rs_broadcast_status(world, is_first ? prepare_folder(t, &start, scratch, err) : RS_OK,
                               err));
    if (t->done.steps >= t->options->stop_at)
        t->needs_initial_save = start.source && start.own_step < 0 &&
                                !rs_path_is_same(disk, start.source->path, folder.path);
    else
        t->needs_initial_save = start.highest_step >= 0 && start.own_step != t->done.steps;
    rs_broadcast_bytes(world, &t->needs_initial_save, sizeof t->needs_initial_save, 0);
    if (start.source)
        report_source(t, &start);
    RS_EACH (notice, t->options->notices)
        rs_print_note(world, "%s", *notice);
    return RS_OK;
}

static rs_status open_log(rs_train_context *t, rs_error *err) {
    const char *folder;
    RS_TRY(rs_run_folder_of_logs(&folder, t->options->output, t->arena, err));
    if (folder != t->options->output)
        rs_print_note(t->world.group, "the logs stay on this machine, in %s", folder);
    return rs_log_open(&t->log, folder, t->done.steps, t->arena, err);
}

static void resolve_overlap(rs_train_context *t) {
    rs_group *world = t->world.group;
    const rs_topology *topology = &t->layout.topology;
    bool sums_once = topology->sharding > 1 && topology->strategy <= RS_V2;
    if (!t->state.overlaps)
        return;
    t->state.overlaps = rs_count_members(world, rs_debugs_hangs(t->options)) == 0;
    if (!t->state.overlaps)
        rs_print_note(world, "--overlap is off, for --debug-hang or PADDLE_DEBUG_HANG");
    else if (topology->dp == 1 && !sums_once)
        rs_print_note(world, "--overlap has no effect without --dp, or --sharding with v1 or v2");
    else if (sums_once && topology->strategy == RS_V2 &&
             rs_count_members(world, t->state.buckets.count == 1) > 0)
        rs_print_note(world,
                      "--overlap gains nothing on a rank with one bucket; lower --bucket-mb");
}

rs_status rs_train_prepare(rs_train_context *t, rs_error *err) {
    rs_group *world = t->world.group;
    rs_topology *topology = &t->layout.topology;
    RS_TRY(rs_agree(world, rs_resolve_topology(topology, t->options, world->size, err), err));
    t->watch.timeout = t->options->timeout;
    if (world->size > 1)
        world->watch = &t->watch;
    rs_resolve_threads(t->options, t->world.ranks_on_host);
    RS_TRY(rs_agree(world, rs_device_open(&t->device, t->options, &t->world, t->arena, err), err));
    RS_TRY(rs_grid_init(&t->grid, world, t->device, topology, t->arena, err));
    RS_TRY_IN_SCRATCH(scratch, start_model(t, &scratch, err));

    const rs_train_options *o = t->options;
    bool saves_in_background = o->save_every > 0 && !o->sync_save &&
                               (t->done.steps / o->save_every + 1) * o->save_every < o->stop_at;
    RS_TRY(rs_saves_open(&t->saves, &t->save_config, &t->state, saves_in_background, err));
    bool logs = world->rank == 0 && (t->done.steps < o->stop_at || t->needs_initial_save);
    RS_TRY(rs_broadcast_status(world, logs ? open_log(t, err) : RS_OK, err));
    RS_TRY(rs_profile_open(&t->state.profile, t->options, &t->grid, t->device, t->done.steps,
                           t->arena, err));
    resolve_overlap(t);
    rs_train_report(t);
    return RS_OK;
}
