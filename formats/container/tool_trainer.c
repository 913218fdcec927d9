/* transformers' Trainer. It cannot resume without trainer_state.json, and without scheduler.pt it
 * silently leaves the optimizer unloaded. */
#include "container/tools.h"

#include "checkpoint/losses.h"

#define SCHEDULER_FILE "scheduler.pt"
#define SCHEDULER "scheduler"
#define STEP "global_step"
#define OWN_FIELD "is_hyper_param_search" /* which Paddle's Trainers do not have */
#define CALLBACKS "stateful_callbacks"

static bool is_of_the_system(rs_status status) {
    return status == RS_EIO || status == RS_ENOMEM;
}

/* Gives NULL for a file that is absent or no JSON. */
static rs_status load_fields(json_object **out, const rs_metadata *metadata, rs_arena *scratch,
                             rs_error *err) {
    const rs_attachment *state = rs_metadata_attachment(metadata, RS_TRAINER_STATE);
    rs_status status = state ? rs_json_load(out, state->file, scratch, err) : RS_ECORRUPT;
    *out = status == RS_OK ? *out : NULL;
    return is_of_the_system(status) ? status : RS_OK;
}

rs_status rs_trainer_state(json_object **out, const rs_metadata *metadata, rs_arena *scratch,
                           rs_error *err) {
    RS_TRY(load_fields(out, metadata, scratch, err));
    *out = rs_json_get(*out, OWN_FIELD) ? *out : NULL;
    return RS_OK;
}

/* Gives NULL if there is none, or if it can only be carried. */
static rs_status load_scheduler(const rs_py **out, const rs_metadata *metadata, rs_arena *scratch,
                                rs_error *err) {
    const rs_attachment *stored = rs_metadata_attachment(metadata, SCHEDULER_FILE);
    rs_torch_archive archive = {0};
    rs_status status = stored ? rs_torch_load_file(&archive, stored->file, scratch, err) : RS_OK;
    *out = status == RS_OK ? archive.root : NULL;
    return status == RS_EUNSUPPORTED ? RS_OK : status;
}

rs_status rs_trainer_read(rs_source *source, const char *formats, rs_arena *scratch,
                          rs_error *err) {
    rs_metadata *metadata = source->metadata;
    json_object *fields;
    int64_t step;
    RS_TRY(rs_source_attach(source, RS_TRAINER_STATE, RS_OF_RUN, err));
    RS_TRY(rs_trainer_state(&fields, metadata, scratch, err));
    if (!fields)
        return RS_OK;
    metadata->subformat = RS_TRAINER;
    if (source->options->skips_optimizer)
        return RS_OK;
    if (metadata->run.step == RS_UNKNOWN && rs_model_is_trained(&metadata->model) &&
        rs_json_integer(&step, rs_json_get(fields, STEP)) && step >= 0)
        metadata->run.step = step;
    if (!rs_source_has(source, SCHEDULER_FILE))
        return RS_OK;
    const rs_py *schedule;
    rs_extra_state state = {.name = SCHEDULER, .is_portable = true};
    RS_TRY(rs_source_attach_state(source, SCHEDULER_FILE, SCHEDULER, err));
    RS_TRY(load_scheduler(&schedule, metadata, scratch, err));
    RS_TRY(rs_arena_printf(
        &state.format, metadata->arena, err, "%s%s", formats,
        rs_schedule_is_position(schedule, metadata->run.step) ? RS_SCHEDULE_MAKERS : RS_TRAINER));
    return rs_metadata_declare(metadata, state, err,
                               "the learning rate's schedule in " SCHEDULER_FILE);
}

/* ---- Writing. ---- */

/* A schedule has a rate for each group, and --like may have given the target other groups. */
static bool has_same_groups(const rs_py *schedule, const rs_torch_plan *plan) {
    const rs_py *rates = rs_py_get(schedule, "base_lrs");
    if (!rates || plan->groups.count == 0)
        return true;
    RS_EACH (group, plan->groups) {
        double rate;
        if (!rs_py_real(&rate, rs_py_at(rates, group - plan->groups.items)) ||
            rate != json_object_get_double(rs_json_get(group->settings, "initial_lr")))
            return false;
    }
    return rs_py_length(rates) == plan->groups.count;
}

static rs_status plan_scheduler(rs_plan *target, const rs_torch_plan *plan, rs_error *err) {
    const rs_metadata *source = target->source;
    bool is_stored = rs_metadata_attachment(source, SCHEDULER_FILE);
    const rs_py *schedule;
    size_t file;
    if (!is_stored && target->reference == source &&
        rs_same(source->format, target->metadata.format))
        return RS_OK; /* DeepSpeed has the schedule */
    if (is_stored && rs_plan_keeps(target, SCHEDULER)) {
        RS_TRY(load_scheduler(&schedule, source, target->scratch, err));
        if (target->reference == source || has_same_groups(schedule, plan))
            return RS_OK;
        if (!rs_schedule_is_position(schedule, source->run.step))
            RS_TRY(rs_plan_lose(target, SCHEDULER, err,
                                "the schedule in " SCHEDULER_FILE
                                ", which is for other parameter groups"));
    }
    RS_TRY(rs_plan_add_file(&file, target, SCHEDULER_FILE, err));
    rs_torch_writer out = rs_torch_begin(target, file, target->scratch);
    RS_TRY(rs_schedule_put(&out.pickle, target, plan, false, err));
    RS_TRY(rs_torch_finish(&out, err));
    return rs_note(
        &target->report.notes, err,
        SCHEDULER_FILE
        " is made from the step and the rates; the job's arguments give the schedule's shape");
}

static void put_fields(rs_json_writer *json, const json_object *from, const char *const *keys) {
    for (; *keys; keys++)
        if (rs_json_get(from, *keys))
            rs_json_put_value(json, *keys, rs_json_get(from, *keys));
}

/* The Trainer's next save looks each of its callbacks up here. They start afresh. */
static void put_callbacks(rs_json_writer *json, const json_object *job) {
    static const char *const arguments[] = {"args", NULL};
    const json_object *callbacks = rs_json_get(job, CALLBACKS);
    rs_json_begin_object(json, CALLBACKS);
    rs_json_begin_object(json, "TrainerControl");
    rs_json_begin_object(json, "args");
    rs_json_end_object(json);
    rs_json_begin_object(json, "attributes");
    rs_json_end_object(json);
    rs_json_end_object(json);
    RS_JSON_EACH (callback, callbacks) {
        if (rs_same(callback.key, "TrainerControl"))
            continue;
        rs_json_begin_object(json, callback.key);
        put_fields(json, callback.value, arguments);
        rs_json_begin_object(json, "attributes");
        rs_json_end_object(json);
        rs_json_end_object(json);
    }
    rs_json_end_object(json);
}

/* Progress comes from the source, whose file may be a Paddle Trainer's, and settings from --like.
 */
static rs_status make_state(rs_plan *target, const json_object *old, rs_error *err) {
    static const char *const progress[] = {"epoch", "total_flos", "best_metric", "log_history",
                                           NULL};
    static const char *const settings[] = {"max_steps",  "num_train_epochs", "logging_steps",
                                           "eval_steps", "save_steps",       "train_batch_size",
                                           NULL};
    json_object *job;
    size_t file;
    int64_t step = rs_run_loop_step(&target->source->run, target->source->format);
    rs_json_integer(&step, rs_json_get(old, STEP));
    if (target->source->run.step == RS_UNKNOWN && !rs_json_get(old, STEP))
        return rs_fail(
            err, RS_EUSAGE,
            "%s records no step, so the Trainer could not resume from it; export it with --to hf",
            target->source->path);
    RS_TRY(rs_trainer_state(&job, target->reference, target->scratch, err));
    RS_TRY(rs_plan_add_file(&file, target, RS_TRAINER_STATE, err));
    rs_json_writer json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 1};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, STEP, step);
    rs_json_put_bool(&json, OWN_FIELD, false);
    put_fields(&json, old, progress);
    put_fields(&json, job, settings);
    put_callbacks(&json, job);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    if (!job)
        RS_TRY(rs_note_action(
            &target->report.notes, err,
            "add the job's logging_steps, eval_steps and save_steps to " RS_TRAINER_STATE
            ", or convert with --like: the Trainer takes them from there, or else uses 500"));
    return rs_note_action(&target->report.notes, err,
                          "the Trainer skips the first %" PRId64
                          " batches of its own order of the data, which may not be the source's; "
                          "ignore_data_skip turns that off",
                          step);
}

static rs_status plan_files(rs_plan *target, const rs_torch_plan *plan, rs_error *err) {
    const rs_metadata *source = target->source;
    json_object *old;
    RS_TRY(load_fields(&old, source, target->scratch, err));
    if (rs_model_is_trained(&target->metadata.model))
        RS_TRY(plan_scheduler(target, plan, err));
    if (!rs_json_get(old, OWN_FIELD))
        return make_state(target, old, err);
    if (target->reference == source && !target->request->topology.sharding)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "keep per_device_train_batch_size x gradient_accumulation_steps x ranks "
                          "as it was, since the Trainer finds its place in the data by the step");
}

const rs_tool rs_tool_trainer = {
    .name = RS_TRAINER,
    .resume = "trainer.train(resume_from_checkpoint=",
    .plan_files = plan_files,
};
