#include "checkpoint/resume.h"

#include "batch.h"
#include "checkpoint/framework_options.h"
#include "checkpoint/retention.h"
#include "optimizer.h"
#include "settings.h"
#include "store/folder.h"
#include "tensor/beta_powers.h"

#include <math.h>
#include <stdio.h>

#define OPTIMIZER "optimizer" /* its name for --drop */
#define OPT_OUT "--fresh-optimizer resumes without it"
/* Of the description of lost state, so that the advice after it fits the message. */
#define MAX_DESCRIBED_BYTES 1300

/* ---- Options. ---- */

/* A run's folder goes on in the format that it is in. */
static rs_status saved_options(json_object **out, const rs_start *start, rs_arena *arena,
                               rs_error *err) {
    const rs_opened *checkpoint = start->source;
    rs_json_writer json = {.arena = arena};
    rs_run_folder folder = {.arena = arena};
    bool is_sync;
    RS_TRY(rs_disk_new(&folder.disk, &rs_posix_io, arena, err));
    RS_TRY(rs_path_parent(&folder.path, checkpoint->path, arena, err));
    RS_TRY(rs_retention_is_sync(&is_sync, &folder, checkpoint->run.step, err));
    rs_json_begin_object(&json, NULL);
    if (is_sync)
        rs_json_put_bool(&json, "sync-save", true);
    if (start->own_step >= 0 && rs_model_is_trained(&checkpoint->model))
        rs_json_put_string(&json, "save-format", checkpoint->format);
    if (!checkpoint->run.trainer)
        rs_framework_options(&json, checkpoint);
    RS_JSON_EACH (member, checkpoint->run.trainer)
        rs_json_put_value(&json, member.key, member.value);
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, err);
}

static bool drops(const rs_train_options *options, const char *name) {
    RS_EACH (list, options->drops)
        if (rs_list_has(*list, ',', name))
            return true;
    return false;
}

static bool has_file(const rs_opened *checkpoint, const char *name) {
    RS_EACH (file, checkpoint->files)
        if (rs_same(file->name, name))
            return true;
    return false;
}

/* The converter can do without these, but a folder that lacks one is not what Paddle saved. */
static rs_status check_paddle_files(const rs_opened *checkpoint, const char *advice, rs_disk *disk,
                                    rs_arena *arena, rs_error *err) {
    static const char *const needed[][2] = {{"scheduler.pdparams", "schedule"},
                                            {"trainer_state.json", "step"}};
    for (size_t i = 0; i < RS_COUNT(needed) && rs_same(checkpoint->format, "paddle"); i++) {
        const char *path;
        rs_path_kind kind;
        if (rs_same(needed[i][1], "step") && has_file(checkpoint, "trainer_state.bin"))
            continue;
        RS_TRY(rs_path_join(&path, checkpoint->path, needed[i][0], arena, err));
        RS_TRY(rs_path_kind_of(&kind, disk, path, err));
        if (kind == RS_PATH_ABSENT)
            return rs_fail(err, RS_ECORRUPT, "%s, which holds the %s, is missing; %s", path,
                           needed[i][1], advice);
    }
    return RS_OK;
}

static bool has_moments(const rs_model *model) {
    RS_EACH (param, model->params)
        if (rs_param_has(param, RS_MOMENT1) || rs_param_has(param, RS_MOMENT2))
            return true;
    return false;
}

/* Other trainers write a save in place, so the newest may be cut off. Resuming that with zero
 * moments would throw away the optimizer that the save before it has. */
static rs_status check_complete(const rs_start *start, const rs_train_options *o, rs_arena *arena,
                                rs_error *err) {
    const rs_opened *checkpoint = start->source;
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    bool may_be_cut = start->own_step >= 0 && !checkpoint->run.trainer &&
                      !rs_path_is_same(disk, o->resume, checkpoint->path);
    const char *advice = may_be_cut ? "the save may have been cut off, so name the checkpoint to "
                                      "go on from with --resume"
                                    : OPT_OUT;
    const rs_other_state *unread = NULL;
    RS_EACH (state, checkpoint->other_states)
        unread = !unread && rs_same(state->name, OPTIMIZER) ? state : unread;
    /* Before its first step a job has none, and nothing is lost by starting them at zero. */
    bool needs_moments = checkpoint->run.step != 0 || has_moments(&checkpoint->model);
    if (unread && may_be_cut)
        return rs_fail(err, RS_EUNSUPPORTED, "resuming from %s would lose %.1300s; %s",
                       checkpoint->path, unread->what, advice);
    if (unread)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "resuming from %s would lose %.1300s. To start with zero moments, give "
                       "--drop optimizer, which is the same as --fresh-optimizer",
                       checkpoint->path, unread->what);
    RS_EACH (param, checkpoint->model.params)
        if (needs_moments &&
            (!rs_param_has_tensor(param, RS_MOMENT1) || !rs_param_has_tensor(param, RS_MOMENT2)))
            return rs_fail(err, RS_EUSAGE, "%s has no AdamW optimizer state for '%s'; %s",
                           checkpoint->path, param->name,
                           has_moments(&checkpoint->model) ? OPT_OUT : advice);
    if (checkpoint->run.step == RS_UNKNOWN)
        return rs_fail(err, RS_EUSAGE, "%s has no step, and so no place in the schedule; %s",
                       checkpoint->path, advice);
    return check_paddle_files(checkpoint, advice, disk, arena, err);
}

static rs_status read_counts(rs_counts *out, const rs_train_options *options,
                             const rs_opened *checkpoint, rs_error *err) {
    const rs_run_state *run = &checkpoint->run;
    int64_t steps = run->step == RS_UNKNOWN ? 0 : run->step;
    int64_t adam_steps = run->optimizer_step != RS_UNKNOWN ? run->optimizer_step : steps;
    if (steps < 0 || steps > INT32_MAX || adam_steps < 0 || adam_steps > steps ||
        run->consumed_samples < RS_UNKNOWN || run->consumed_samples > INT64_MAX / 2)
        return rs_fail(err, RS_ECORRUPT, "%s has an impossible step or data position",
                       checkpoint->path);
    *out = (rs_counts){
        .steps = steps,
        .adam_steps = options->fresh_optimizer ? 0 : adam_steps,
        .samples = run->consumed_samples,
    };
    rs_json_integer(&out->epoch_samples, rs_json_get(run->trainer, "epoch-samples"));
    rs_json_integer(&out->data_hash, rs_json_get(run->trainer, "data-hash"));
    int64_t scheduled;
    if (run->trainer)
        rs_json_integer(&out->schedule_lag, rs_json_get(run->trainer, "schedule-lag"));
    else if (rs_json_get(run->by_format, "paddle") &&
             rs_json_integer(&scheduled, rs_json_get(run->scheduler, "last_epoch")) &&
             scheduled >= 0)
        out->schedule_lag = steps - scheduled;
    if (out->schedule_lag > steps || out->schedule_lag < -INT32_MAX)
        return rs_fail(err, RS_ECORRUPT, "%s has an impossible place in its schedule",
                       checkpoint->path);
    return RS_OK;
}

/* A checkpoint without a step starts a new run with the defaults. A run that is at its last step
 * needs no settings, and its save leaves out the unknown ones. */
static rs_status check_settings_are_known(rs_train_options *o, const rs_opened *checkpoint,
                                          rs_arena *arena, rs_error *err) {
    rs_text flags = {.arena = arena};
    if (checkpoint->run.step == RS_UNKNOWN)
        return RS_OK;
    bool needs_interval =
        rs_saves_by_epoch(&checkpoint->run) && rs_origin_of(o, &o->save_every) == RS_FROM_DEFAULT;
    rs_train_options_find_unknown(&flags, o);
    if (needs_interval)
        rs_text_printf(&flags, " --save-every N");
    RS_TRY(rs_text_check(&flags, err));
    if (flags.size == 0 || (!needs_interval && o->steps && checkpoint->run.step >= o->stop_at))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s does not record all settings of its run in a form that the trainer has; "
                   "give the job's values, here or in --args:%s",
                   checkpoint->path, flags.bytes);
}

/* Compares the saved learning rate with what the settings give at that step. A difference means
 * that the job had another schedule. */
static rs_status check_rate(rs_train_options *o, const json_object *saved, rs_counts done,
                            const rs_opened *checkpoint, rs_arena *arena, rs_error *err) {
    const void *const shaping[] = {&o->steps, &o->decay_steps, &o->warmup_steps, &o->min_lr,
                                   &o->schedule};
    const rs_run_state *run = &checkpoint->run;
    double reached = rs_run_state_current_rate(run);
    double lr = rs_learning_rate(o, rs_schedule_step(done));
    bool is_recorded = run->scheduler || (run->groups && !run->trainer);
    if (!is_recorded || run->step == RS_UNKNOWN || run->step >= o->stop_at ||
        !(fabs(lr - reached) > 1e-3 * lr))
        return RS_OK;
    bool is_asked_for = run->trainer || rs_origin_of(o, &o->lr) > RS_FROM_CHECKPOINT;
    for (size_t i = 0; i < RS_COUNT(shaping); i++)
        is_asked_for |= rs_differs_from_saved(o, shaping[i], saved);
    if (is_asked_for)
        return rs_add_notice(o, arena, err,
                             "the learning rate goes on at %g, where the checkpoint's schedule "
                             "had %g",
                             lr, reached);
    return rs_fail(err, RS_EUSAGE,
                   "%s has reached the learning rate %g, but the schedule would go on at %g; give "
                   "the job's peak as --lr, with its --schedule, --warmup-steps and --min-lr",
                   checkpoint->path, reached, lr);
}

/* Paddle's ramp unit is proportional to the number of data ranks, so a new topology changes it. */
static rs_status check_ramp(const rs_train_options *o, const json_object *saved, int64_t steps,
                            rs_error *err) {
    if (steps >= o->ramp_steps || rs_origin_of(o, &o->ramp_unit) != RS_FROM_ARGS_FILE ||
        !rs_differs_from_saved(o, &o->ramp_unit, saved))
        return RS_OK;
    const char *before = json_object_get_string(rs_json_get(saved, "ramp-unit"));
    return rs_fail(err, RS_EUSAGE,
                   "on these ranks, %s makes the batch rise in units of %" PRId64 "; give "
                   "--ramp-unit %s to keep the checkpoint's, or --ramp-unit %" PRId64,
                   o->args, o->ramp_unit, before, o->ramp_unit);
}

/* The checkpoint's run state, with the options' betas where it records none. */
static rs_run_state run_with_betas(const rs_opened *checkpoint, const rs_train_options *o) {
    rs_run_state run = checkpoint->run;
    run.beta1 = isnan(run.beta1) ? o->beta1 : run.beta1;
    run.beta2 = isnan(run.beta2) ? o->beta2 : run.beta2;
    return run;
}

rs_status rs_resume_plan(rs_counts *out, rs_train_options *o, const rs_topology *topology,
                         const rs_start *start, rs_arena *arena, rs_error *err) {
    const rs_opened *checkpoint = start->source;
    json_object *saved;
    o->fresh_optimizer |= drops(o, OPTIMIZER);
    if (!o->fresh_optimizer)
        RS_TRY(check_complete(start, o, arena, err));
    RS_TRY(read_counts(out, o, checkpoint, err));
    RS_TRY(saved_options(&saved, start, arena, err));
    RS_TRY(rs_train_options_inherit(o, saved, arena, err));
    RS_TRY(rs_resolve_options(o, topology, err));
    RS_TRY(check_settings_are_known(o, checkpoint, arena, err));
    RS_TRY(check_ramp(o, saved, out->steps, err));
    RS_TRY(rs_train_options_note_changes(o, saved, arena, err));
    if (out->samples == RS_UNKNOWN && !rs_is_unknown_option(o, &o->global_batch))
        out->samples = rs_samples_before(o, out->steps);
    rs_run_state run = run_with_betas(checkpoint, o);
    if (!o->fresh_optimizer)
        out->adam_steps = rs_adam_steps(&checkpoint->model, &run);
    return check_rate(o, saved, *out, checkpoint, arena, err);
}

/* ---- Losses. ---- */

typedef struct state_losses {
    const rs_train_options *options;
    rs_text described;
    rs_text names; /* each after a comma */
} state_losses;

static void add_loss(state_losses *losses, const char *name, const char *what) {
    if (rs_list_has(rs_text_string(&losses->names), ',', name) || drops(losses->options, name))
        return;
    rs_text_printf(&losses->described, "%s %s [%s]", losses->names.size ? "; and" : "", what, name);
    rs_text_printf(&losses->names, ",%s", name);
}

/* Whether the trainer can do without this state. The options replace a scheduler, but a Paddle
 * job's must be given anew, since its saved arguments do not describe a stateful one. Neither bf16
 * nor fp32 needs a loss scaler. */
static bool is_replaced(const char *name, const rs_opened *source, const rs_train_options *o) {
    if (rs_same(name, "clip-history")) /* rs_clipper_resume refuses one that it cannot use */
        return o->fresh_clip || o->adaptive_clip;
    rs_origin least =
        rs_json_get(source->run.by_format, "paddle") ? RS_FROM_ARGS_FILE : RS_FROM_CHECKPOINT;
    if (rs_same(name, "scheduler"))
        return source->run.trainer || rs_origin_of(o, &o->schedule) >= least;
    return rs_same(name, "scaler") || (rs_same(name, OPTIMIZER) && o->fresh_optimizer);
}

static void add_adam_steps_loss(state_losses *losses, const rs_opened *source, int64_t steps) {
    rs_run_state run = run_with_betas(source, losses->options);
    const rs_param *param = rs_param_with_other_powers(&source->model, &run, steps);
    char what[256];
    if (!param)
        return;
    snprintf(what, sizeof what,
             "Adam's bias correction of '%.120s', whose beta powers are not those of %" PRId64
             " steps; the trainer has one count for all parameters",
             param->name, steps);
    add_loss(losses, "step-counts", what);
}

static void add_training_state_losses(state_losses *losses, const rs_opened *source, rs_counts done,
                                      const rs_data *data) {
    const rs_train_options *o = losses->options;
    const char *unsupported = source->run.trainer ? NULL : rs_unsupported_param_groups(source);
    RS_EACH (state, source->other_states)
        if (!is_replaced(state->name, source, o))
            add_loss(losses, state->name, state->what);
    for (int slot = RS_STANDARD_SLOTS; slot < source->model.slot_count; slot++) {
        const char *name = source->model.slot_names[slot];
        if (strstr(name, "ema") || !o->fresh_optimizer)
            add_loss(losses, name, "a tensor of each parameter that AdamW does not have");
    }
    if (unsupported && !o->fresh_optimizer)
        add_loss(losses, "groups", unsupported);
    if (!o->fresh_optimizer)
        add_adam_steps_loss(losses, source, done.adam_steps);
    if (done.data_hash && done.data_hash != data->hash)
        add_loss(losses, "dataloader", "its place in its data, since --data has other tokens");
    else if (done.epoch_samples && done.epoch_samples != (int64_t)data->samples)
        add_loss(losses, "dataloader",
                 "its place in its data, since that now has another number of samples");
}

rs_status rs_start_check_losses(const rs_start *start, rs_train_options *options, rs_counts done,
                                const rs_data *data, rs_arena *arena, rs_error *err) {
    const rs_opened *source = start->source;
    state_losses losses = {
        .options = options, .described = {.arena = arena}, .names = {.arena = arena}};
    if (!source)
        return RS_OK;
    RS_EACH (state, source->other_states)
        if (state->is_of_model)
            add_loss(&losses, state->name, state->what);
    if (start->is_resume)
        add_training_state_losses(&losses, source, done, data);
    RS_TRY(rs_text_check(&losses.described, err));
    RS_TRY(rs_text_check(&losses.names, err));
    if (losses.names.size == 0)
        return RS_OK;
    rs_error_set(err, RS_EUNSUPPORTED, "%s from %s would lose%.*s. To accept that, give --drop ",
                 start->is_resume ? "resuming" : "training", source->path, MAX_DESCRIBED_BYTES,
                 losses.described.bytes);
    RS_EACH (list, options->drops)
        rs_error_append(err, "%s,", *list);
    return rs_advise(err, "%s", losses.names.bytes + 1);
}
