/* From the options to a rank that is ready for its next step. The phases that do not communicate
 * end in an agreement, so that no rank waits for one that has given up. */
#include "checkpoint/load.h"
#include "checkpoint/run_folder.h"
#include "devices.h"
#include "exact.h"
#include "layout/family.h"
#include "log/console.h"
#include "log/profile.h"
#include "optimizer.h"
#include "registry/registry.h"
#include "settings.h"
#include "trainer.h"

static void give_slots(rs_model *model, rs_dtype dtype) {
    RS_EACH (param, model->params)
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            if (slot != RS_MASTER || dtype != RS_F32)
                param->slots[slot] = (rs_slot){slot == RS_WEIGHT ? dtype : RS_F32, .origin = slot};
}

static rs_dtype dtype_of(const rs_options *options) {
    return options->precision == RS_IN_BF16 ? RS_BF16 : RS_F32;
}

static void release_json(void *object) {
    json_object_put(object);
}

/* For a setting of both the options and the config. An option that was given counts. */
static void reconcile(rs_options *options, double *option, double *in_config) {
    if (rs_options_origin(options, option) == RS_FROM_DEFAULT)
        *option = *in_config;
    *in_config = *option;
}

static rs_status settle_balance(rs_options *o, rs_config *config, rs_arena *arena, rs_error *err) {
    reconcile(o, &o->balance_loss, &config->balance_weight);
    if (!config->experts || o->balance_loss > 0 ||
        rs_options_origin(o, &o->balance_loss) != RS_FROM_DEFAULT)
        return RS_OK;
    return rs_options_notice(o, arena, err,
                             "the experts have no balancing loss; give --balance-loss, or set "
                             "\"output_router_logits\" in the config");
}

static rs_status describe_model(rs_trainer *t, json_object *json, rs_error *err) {
    rs_model *model = &t->model;
    rs_config *config = &t->network.config;
    rs_model_init(model);
    model->config = json_object_get(json);
    RS_TRY(rs_arena_defer(t->arena, release_json, json, err));
    RS_TRY(rs_config_read(config, json, t->options->seq_len, err));
    reconcile(t->options, &t->options->attention_dropout, &config->attention_dropout);
    RS_TRY(settle_balance(t->options, config, t->arena, err));
    RS_TRY(rs_family_find(&model->family, json, t->arena, err));
    if (!model->family)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"model_type\" names no built-in family, such as llama");
    RS_TRY(rs_family_add_params(model, t->arena, err));
    give_slots(model, dtype_of(t->options));
    return RS_OK;
}

static rs_counts counts_at_the_end(const rs_trainer *t) {
    int64_t last = (int64_t)rs_max(t->options->stop_at, t->done.steps);
    int64_t samples =
        rs_samples_before(t->options, last) - rs_samples_before(t->options, t->done.steps);
    return (rs_counts){last, t->done.adam_steps + last - t->done.steps, t->done.samples + samples,
                       t->done.epoch_samples};
}

static rs_status plan_saves(rs_trainer *t, const rs_start *start, rs_arena *scratch,
                            rs_error *err) {
    rs_options *o = t->options;
    rs_names notes = {0};
    rs_counts last = counts_at_the_end(t);
    t->series = (rs_series){o, &t->model, &t->layout, t->device, .clipper = &t->clipper};
    if (rs_format_named(&t->series.format, o->save_format, err) != RS_OK ||
        rs_series_check(&notes, &t->series, last, scratch, err) != RS_OK)
        return rs_wrap(err, "--save-format %s", o->save_format);
    if (t->series.format->is_weights_only && o->keep > 0 && start->is_resume)
        return rs_fail(err, RS_EUSAGE,
                       "--save-format %s holds no optimizer state, so --keep could delete every "
                       "checkpoint that can be resumed; leave out one of them",
                       o->save_format);
    RS_EACH (note, notes)
        RS_TRY(rs_options_notice(o, t->arena, err, "--save-format %s, at step %" PRId64 ": %s",
                                 o->save_format, last.steps, *note));
    if (!start->source)
        return RS_OK;
    return rs_series_adopt_companions(&t->series, start->source, t->arena, err);
}

static rs_status plan_gradients(rs_trainer *t, const rs_start *start, rs_error *err) {
    rs_options *o = t->options;
    RS_TRY(rs_exact_settle(o, &t->network.config, &t->model, err));
    RS_TRY(rs_clipper_init(&t->clipper, &t->model, o, t->arena, err));
    if (!start->is_resume)
        return RS_OK;
    RS_TRY(rs_exact_resume(o, t->device, start->source->run.trainer, t->arena, err));
    return rs_clipper_resume(&t->clipper, o, start->source->run.trainer, t->arena, err);
}

static rs_status open_data(rs_trainer *t, rs_error *err) {
    rs_options *o = t->options;
    int64_t before = t->done.epoch_samples;
    t->data = (rs_data){o->data, o->seq_len, t->network.config.vocabulary, o->seed,
                        .shuffles = o->shuffle};
    RS_TRY(rs_data_open(&t->data, t->arena, err));
    t->done.epoch_samples = (int64_t)t->data.samples;
    if (before == 0 || before == t->done.epoch_samples)
        return RS_OK;
    return rs_options_notice(o, t->arena, err,
                             "%s has %" PRIu64 " samples, where the checkpoint's data had %" PRId64
                             ", so their order does not go on",
                             o->data, t->data.samples, before);
}

/* Everything that can be refused without touching a tensor. */
static rs_status plan(rs_trainer *t, const rs_start *start, rs_arena *scratch, rs_error *err) {
    rs_options *o = t->options;
    if (start->is_resume)
        RS_TRY(rs_resume_options(o, start->source, t->arena, err));
    RS_TRY(rs_settle_options(o, &t->layout.topology, err));
    if (start->is_resume)
        RS_TRY(rs_resume_counts(&t->done, o, start->source, t->arena, err));
    if (describe_model(t, start->config, err) != RS_OK)
        return rs_wrap(err, "%s", start->config_path);
    RS_TRY(rs_start_check(start, &t->model, err));
    t->layout.dialect = RS_LOGICAL;
    RS_TRY(rs_layout_build(&t->layout, &t->model, t->arena, err));
    RS_TRY(rs_layout_partition(&t->layout, &t->model, t->arena, err));
    RS_TRY(plan_gradients(t, start, err));
    RS_TRY(open_data(t, err));
    return plan_saves(t, start, scratch, err);
}

static rs_status allocate_model(rs_trainer *t, rs_error *err) {
    const rs_options *o = t->options;
    t->state = (rs_state){.arena = t->arena, .grid = &t->grid, .dtype = dtype_of(o)};
    t->state.gradient_dtype = o->exact ? RS_FIXED : o->main_grads ? RS_F32 : t->state.dtype;
    t->state.grain = o->grain;
    t->state.device = t->device;
    t->state.overlaps = o->overlap;
    t->state.releases_gradients = o->release_grads;
    RS_TRY(rs_state_init(&t->state, &t->model, &t->layout, err));
    t->network.state = &t->state;
    t->network.topology = &t->layout.topology;
    t->network.sequence_length = o->seq_len;
    t->network.max_sequences = o->micro_batch;
    t->network.seed = o->seed;
    t->network.dropout = (float)o->dropout;
    t->network.recomputes = o->recompute;
    RS_TRY(rs_network_init(&t->network, err));
    t->stepper.runner = (rs_runner){&t->network, &t->data, .options = o};
    return rs_stepper_init(&t->stepper, &t->model, t->done.steps, err);
}

static rs_status build(rs_trainer *t, const rs_start *start, rs_arena *scratch, rs_error *err) {
    RS_TRY(plan(t, start, scratch, err));
    RS_TRY(allocate_model(t, err));
    if (!start->source)
        return rs_network_randomize(&t->network, err);
    bool has_moments = start->is_resume && !t->options->fresh_optimizer;
    return rs_start_load(&t->bytes_loaded, start, &t->state, &t->model, has_moments, err);
}

static void report_source(const rs_trainer *t, const rs_start *start, int64_t highest_step) {
    const rs_catalog *source = start->source;
    const rs_group *world = t->world.group;
    RS_EACH (note, source->notes)
        rs_say(world, "%s", *note);
    for (int slot = RS_STANDARD_SLOTS; slot < source->model.slot_count; slot++)
        rs_say(world, "the checkpoint's %s is not used, and will not be saved",
               source->model.slot_names[slot]);
    if (!start->is_resume)
        return;
    rs_say(world, "resuming from %s (%s; %s) after step %" PRId64, source->path, source->format,
           rs_topology_label(&source->layout.topology).text, t->done.steps);
    if (highest_step > t->done.steps)
        rs_say(world,
               "%s has checkpoints up to step %" PRId64
               "; saves replace those of their steps, and --resume auto takes the highest",
               t->options->output, highest_step);
}

static rs_status start_model(rs_trainer *t, rs_arena *scratch, rs_error *err) {
    rs_group *world = t->world.group;
    rs_start start;
    int64_t highest_step = -1;
    rs_status claimed = world->rank == 0
                            ? rs_run_folder_claim(&highest_step, t->options->output, t->arena, err)
                            : RS_OK;
    RS_TRY(rs_follow_first(world, claimed, err));
    rs_broadcast_bytes(world, &highest_step, sizeof highest_step, 0);
    RS_TRY(rs_start_find(&start, t->options, highest_step, world, scratch, err));
    RS_TRY(rs_agree(world, build(t, &start, scratch, err), err));
    RS_TRY(rs_exact_check_ranks(&t->state, err));
    rs_optimizer_round_masters(&t->state);
    rs_sharding_spread_weights(&t->state);
    t->is_saved = highest_step >= t->done.steps;
    if (start.source)
        report_source(t, &start, highest_step);
    RS_EACH (notice, t->options->notices)
        rs_say(world, "%s", *notice);
    return RS_OK;
}

static bool saves_in_background(const rs_trainer *t) {
    const rs_options *o = t->options;
    return o->save_every > 0 && !o->sync_save &&
           (t->done.steps / o->save_every + 1) * o->save_every < o->stop_at;
}

static rs_status open_log(rs_trainer *t, rs_error *err) {
    if (t->world.group->rank != 0)
        return RS_OK;
    return rs_log_open(&t->log, t->options->output, t->done.steps, t->arena, err);
}

static void settle_overlap(rs_trainer *t) {
    rs_group *world = t->world.group;
    const rs_topology *topology = &t->layout.topology;
    bool sums_once = topology->sharding > 1 && topology->strategy <= RS_V2;
    if (!t->state.overlaps)
        return;
    t->state.overlaps = rs_count_members(world, rs_debugs_hangs(t->options)) == 0;
    if (!t->state.overlaps)
        rs_say(world, "--overlap is off, for --debug-hang or PADDLE_DEBUG_HANG");
    else if (topology->dp == 1 && !sums_once)
        rs_say(world, "--overlap has no effect without --dp, or --sharding with v1 or v2");
    else if (sums_once && topology->strategy == RS_V2 &&
             rs_count_members(world, t->state.buckets.count == 1) > 0)
        rs_say(world, "--overlap gains nothing on a rank with one bucket; lower --bucket-mb");
}

rs_status rs_trainer_prepare(rs_trainer *t, rs_error *err) {
    rs_group *world = t->world.group;
    rs_topology *topology = &t->layout.topology;
    RS_TRY(
        rs_agree(world, rs_settle_topology(topology, t->options, world->size, t->arena, err), err));
    t->watch.patience = t->options->timeout;
    if (world->size > 1)
        world->watch = &t->watch;
    rs_settle_threads(t->options, t->world.ranks_on_host);
    RS_TRY(rs_agree(world, rs_device_open(&t->device, t->options, &t->world, t->arena, err), err));
    RS_TRY(rs_grid_init(&t->grid, world, t->device, topology, t->arena, err));
    RS_TRY_IN_SCRATCH(scratch, start_model(t, &scratch, err));
    RS_TRY(rs_saver_open(&t->saver, &t->series, &t->state, saves_in_background(t), err));
    RS_TRY(rs_follow_first(world, open_log(t, err), err));
    RS_TRY(rs_profile_open(&t->state.profile, t->options, &t->grid, t->device, t->done.steps,
                           t->arena, err));
    settle_overlap(t);
    rs_trainer_report(t);
    return RS_OK;
}
