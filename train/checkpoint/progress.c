#include "checkpoint/progress.h"

#include "batch.h"
#include "exact.h"
#include "io/folder.h"
#include "layout/target.h"
#include "optimizer.h"

#include <math.h>

#define OPT_OUT "; --fresh-optimizer resumes without it"

static rs_status parse_text(json_object **out, const rs_text *text, rs_error *err) {
    RS_TRY(rs_text_check(text, err));
    return rs_json_parse(out, text->bytes, text->size, text->arena, err);
}

rs_status rs_run_state_make(rs_run_state *out, const rs_clipper *clipper, const rs_device *device,
                            rs_counts at, rs_arena *arena, rs_error *err) {
    const rs_options *o = clipper->options;
    rs_text text = {.arena = arena};
    rs_json_writer json = {.text = &text};
    json_object *both;
    rs_json_begin_object(&json, NULL);
    rs_json_begin_object(&json, "scheduler");
    rs_json_put_integer(&json, "last_epoch", at.steps);
    rs_json_put_real(&json, "last_lr", rs_learning_rate(o, at.steps));
    rs_json_end_object(&json);
    rs_json_begin_object(&json, "trainer");
    rs_options_to_json(&json, o);
    rs_json_put_integer(&json, "adam-steps", at.adam_steps);
    rs_json_put_integer(&json, "epoch-samples", at.epoch_samples);
    rs_exact_to_json(&json, o, device);
    rs_clipper_snapshot_to_json(&json, clipper);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    RS_TRY(parse_text(&both, &text, err));
    rs_run_state_init(out);
    rs_run_state_from_json(out, both);
    out->step = at.steps;
    out->consumed_samples = at.samples;
    out->seed = o->seed;
    out->learning_rate = o->lr;
    out->beta1 = o->beta1;
    out->beta2 = o->beta2;
    out->epsilon = o->epsilon;
    out->weight_decay = o->weight_decay;
    return RS_OK;
}

/* The options that another framework's checkpoint amounts to. */
static rs_status foreign_options(json_object **out, const rs_catalog *checkpoint, rs_arena *arena,
                                 rs_error *err) {
    const rs_run_state *run = &checkpoint->run;
    const struct {
        const char *flag;
        double value;
    } known[] = {
        {"seed", run->seed == RS_UNKNOWN ? NAN : (double)run->seed},
        {"lr", run->learning_rate},
        {"beta1", run->beta1},
        {"beta2", run->beta2},
        {"epsilon", run->epsilon},
        {"weight-decay", run->weight_decay},
    };
    rs_text text = {.arena = arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < RS_COUNT(known); i++)
        if (!isnan(known[i].value))
            rs_json_put_real(&json, known[i].flag, known[i].value);
    if (rs_main_dtype(&checkpoint->model) == RS_F32)
        rs_json_put_string(&json, "precision", "fp32");
    rs_json_end_object(&json);
    return parse_text(out, &text, err);
}

static rs_status saved_options(json_object **out, const rs_catalog *checkpoint, rs_arena *arena,
                               rs_error *err) {
    *out = checkpoint->run.trainer;
    return *out ? RS_OK : foreign_options(out, checkpoint, arena, err);
}

rs_status rs_resume_options(rs_options *options, const rs_catalog *checkpoint, rs_arena *arena,
                            rs_error *err) {
    json_object *saved;
    RS_TRY(saved_options(&saved, checkpoint, arena, err));
    return rs_options_inherit(options, saved, err);
}

/* The converter can do without these, but a folder that lacks one is not what Paddle saved. */
static rs_status check_paddle_files(const rs_catalog *checkpoint, rs_arena *arena, rs_error *err) {
    static const char *const needed[][2] = {{"scheduler.pdparams", "schedule"},
                                            {"trainer_state.json", "step"}};
    for (size_t i = 0; i < RS_COUNT(needed) && rs_same(checkpoint->format, "paddle"); i++) {
        const char *path;
        rs_path_kind kind;
        RS_TRY(rs_path_join(&path, checkpoint->path, needed[i][0], arena, err));
        RS_TRY(rs_path_kind_of(&kind, checkpoint->files.items[0]->disk, path, err));
        if (kind == RS_PATH_ABSENT)
            return rs_fail(err, RS_ECORRUPT, "%s, which holds the %s, is missing" OPT_OUT, path,
                           needed[i][1]);
    }
    return RS_OK;
}

static rs_status check_complete(const rs_catalog *checkpoint, rs_arena *arena, rs_error *err) {
    RS_EACH (param, checkpoint->model.params)
        if (!rs_param_has_tensor(param, RS_MOMENT1) || !rs_param_has_tensor(param, RS_MOMENT2))
            return rs_fail(err, RS_EUSAGE, "%s has no AdamW optimizer state for '%s'" OPT_OUT,
                           checkpoint->path, param->name);
    if (checkpoint->run.step == RS_UNKNOWN)
        return rs_fail(err, RS_EUSAGE, "%s has no step, and so no place in the schedule" OPT_OUT,
                       checkpoint->path);
    return check_paddle_files(checkpoint, arena, err);
}

static rs_status note_assumptions(rs_options *o, const rs_run_state *run, rs_counts at,
                                  rs_arena *arena, rs_error *err) {
    const json_object *last_lr = rs_json_get(run->scheduler, "last_lr");
    double lr = rs_learning_rate(o, at.steps);
    if (run->consumed_samples == RS_UNKNOWN && at.steps > 0)
        RS_TRY(rs_options_notice(o, arena, err,
                                 "the checkpoint has no data position: taking %" PRId64
                                 " samples for its %" PRId64 " steps",
                                 at.samples, at.steps));
    if (last_lr && !(fabs(lr - json_object_get_double(last_lr)) <= 1e-3 * lr))
        RS_TRY(rs_options_notice(o, arena, err,
                                 "the learning rate goes on at %g, where the checkpoint's schedule "
                                 "had %g",
                                 lr, json_object_get_double(last_lr)));
    if (run->trainer)
        return RS_OK;
    return rs_options_notice(
        o, arena, err,
        "the checkpoint is from another trainer, so the options give the batch "
        "and the schedule; AdamW has --lr %g --beta1 %g --beta2 %g --epsilon "
        "%g --weight-decay %g",
        o->lr, o->beta1, o->beta2, o->epsilon, o->weight_decay);
}

rs_status rs_resume_counts(rs_counts *out, rs_options *options, const rs_catalog *checkpoint,
                           rs_arena *arena, rs_error *err) {
    const rs_run_state *run = &checkpoint->run;
    json_object *saved;
    RS_TRY(saved_options(&saved, checkpoint, arena, err));
    RS_TRY(rs_options_note_changes(options, saved, arena, err));
    if (!options->fresh_optimizer)
        RS_TRY(check_complete(checkpoint, arena, err));
    int64_t steps = run->step == RS_UNKNOWN ? 0 : run->step;
    int64_t adam_steps = steps;
    rs_json_integer(&adam_steps, rs_json_get(run->trainer, "adam-steps"));
    if (steps < 0 || steps > INT32_MAX || adam_steps < 0 || adam_steps > steps ||
        run->consumed_samples < RS_UNKNOWN || run->consumed_samples > INT64_MAX / 2)
        return rs_fail(err, RS_ECORRUPT, "%s has an impossible step or data position",
                       checkpoint->path);
    *out = (rs_counts){steps, options->fresh_optimizer ? 0 : adam_steps,
                       .samples = run->consumed_samples};
    rs_json_integer(&out->epoch_samples, rs_json_get(run->trainer, "epoch-samples"));
    if (out->samples == RS_UNKNOWN)
        out->samples = rs_samples_before(options, steps);
    return note_assumptions(options, run, *out, arena, err);
}
