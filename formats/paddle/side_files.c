/* The small files of a Paddle Trainer's checkpoint, which hold the run state. */
#include "hybrid.h"

#include "codec/pickle.h"

#include <fnmatch.h>
#include <math.h>

#define SCHEDULER_NAME "scheduler.pdparams"
#define SCALER_NAME "scaler.pdparams"

static rs_status read_plain_pickle(json_object **out, rs_source *source, const char *name,
                                   rs_arena *scratch, rs_error *err) {
    static const char *const no_classes[] = {NULL};
    if (!rs_source_has(source, name))
        return RS_OK;
    size_t index;
    rs_py *value;
    RS_TRY(rs_source_use(&index, source, name, err));
    rs_file *file = source->catalog->files.items[index];
    RS_TRY(rs_pickle_load(&value, file, no_classes, scratch, err));
    if (rs_py_to_json(out, value, source->catalog->arena, err) != RS_OK)
        return rs_wrap(err, "%s", file->path);
    return RS_OK;
}

const rs_attachment *rs_paddle_attachment(const rs_catalog *catalog, const char *name) {
    RS_EACH (attachment, catalog->attachments)
        if (rs_same(attachment->name, name))
            return attachment;
    return NULL;
}

/* The fields of a pickled TrainerState. Those that are not plain data are left out. */
static rs_status load_pickled_state(json_object **out, rs_file *file, rs_arena *arena,
                                    rs_error *err) {
    rs_py *state;
    RS_TRY(rs_pickle_load(&state, file, NULL, arena, err));
    RS_TRY(rs_json_parse(out, "{}", 2, arena, err));
    const rs_py *fields = state->kind == RS_PY_OBJECT ? state->object.state : state;
    for (size_t i = 0; rs_py_string(rs_py_key_at(fields, i)); i++) {
        json_object *value;
        rs_status status = rs_py_to_json(&value, rs_py_at(fields, i), arena, err);
        if (status == RS_ENOMEM ||
            (status == RS_OK && json_object_object_add(*out, rs_py_string(rs_py_key_at(fields, i)),
                                                       json_object_get(value)) != 0))
            return rs_out_of_memory(err);
    }
    return RS_OK;
}

/* Gives the attachment with the trainer's state and its fields, or NULL for both. */
static rs_status load_trainer_state(const rs_attachment **from, json_object **out,
                                    const rs_catalog *catalog, rs_arena *arena, rs_error *err) {
    *out = NULL;
    *from = rs_paddle_attachment(catalog, RS_PICKLED_STATE_NAME);
    if (*from)
        return load_pickled_state(out, (*from)->file, arena, err);
    *from = rs_paddle_attachment(catalog, RS_STATE_NAME);
    return *from ? rs_json_load(out, (*from)->file, arena, err) : RS_OK;
}

static rs_status read_trainer_state(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_run_state *run = &source->catalog->run;
    const rs_attachment *from;
    json_object *state;
    uint64_t step;
    RS_TRY(rs_source_attach(source, RS_STATE_NAME, RS_OF_RUN, err));
    RS_TRY(rs_source_attach(source, RS_PICKLED_STATE_NAME, RS_OF_RUN, err));
    RS_TRY(load_trainer_state(&from, &state, source->catalog, scratch, err));
    if (!from)
        return RS_OK;
    if (rs_json_size(&step, state, "global_step", INT64_MAX, err) != RS_OK)
        return rs_wrap(err, "%s", from->file->path);
    run->step = (int64_t)step;
    rs_json_integer(&run->consumed_samples, rs_json_get(state, "consumed_samples"));
    return RS_OK;
}

rs_status rs_paddle_read_side_files(rs_job *job, rs_source *source, rs_error *err) {
    rs_run_state *run = &source->catalog->run;
    RS_TRY_IN_SCRATCH(s, read_plain_pickle(&run->scheduler, source, SCHEDULER_NAME, &s, err));
    RS_TRY_IN_SCRATCH(s, read_plain_pickle(&run->scaler, source, SCALER_NAME, &s, err));
    RS_TRY_IN_SCRATCH(s, read_trainer_state(source, &s, err));
    RS_TRY_IN_SCRATCH(s, rs_paddle_read_arguments(job, source, &s, err));
    RS_EACH (name, source->names) {
        size_t file;
        if (fnmatch("rng_state*.pth", *name, 0) == 0)
            RS_TRY(rs_source_attach(source, *name, RS_OF_RANKS, err));
        else if (fnmatch(".*_done", *name, 0) == 0)
            RS_TRY(rs_source_attach(source, *name, RS_OF_RUN, err));
        else if (fnmatch("saved_signal_*", *name, 0) == 0) /* these hold no state */
            RS_TRY(rs_source_use(&file, source, *name, err));
    }
    return RS_OK;
}

/* ---- Writing. ---- */

static rs_status complete_scheduler(rs_catalog *catalog, rs_error *err) {
    rs_run_state *run = &catalog->run;
    double rate = rs_run_state_current_rate(run);
    rs_text text = {.arena = catalog->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "last_epoch", run->step);
    rs_json_put_real(&json, "last_lr", isnan(rate) ? 0 : rate);
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    RS_TRY(rs_json_parse(&run->scheduler, text.bytes, text.size, catalog->arena, err));
    return rs_note(catalog, err,
                   "the source has no Paddle scheduler, so it is set to %s; the first step after "
                   "the resume uses that rate",
                   text.bytes);
}

static void add_setting(rs_text *flags, const char *flag, double value) {
    if (!isnan(value))
        rs_text_printf(flags, " --%s %.15g", flag, value);
}

/* PyTorch's frameworks load their optimizer's settings, and Paddle takes them from its flags. */
static rs_status note_settings(rs_catalog *catalog, rs_error *err) {
    const rs_run_state *run = &catalog->run;
    rs_text flags = {.arena = catalog->arena};
    add_setting(&flags, "learning_rate", run->learning_rate);
    add_setting(&flags, "adam_beta1", run->beta1);
    add_setting(&flags, "adam_beta2", run->beta2);
    add_setting(&flags, "adam_epsilon", run->epsilon);
    add_setting(&flags, "weight_decay", run->weight_decay);
    RS_TRY(rs_text_check(&flags, err));
    return rs_note(catalog, err,
                   "Paddle has no place for the source's %zu parameter group(s) or its schedule, "
                   "which stay in reshard.json; give the job its own schedule, and%s",
                   rs_json_length(run->groups), flags.size ? flags.bytes : " its own settings");
}

rs_status rs_paddle_complete_state(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_run_state *run = &catalog->run;
    if (!rs_model_is_trained(&catalog->model))
        return RS_OK;
    if (run->step == RS_UNKNOWN)
        return rs_fail(err, RS_EUSAGE,
                       "%s has optimizer state but records no step, so a job could not resume from "
                       "it; use --weights-only",
                       target->source->path);
    bool knows_betas = !isnan(run->beta1) && !isnan(run->beta2);
    double beta1 = knows_betas ? run->beta1 : 0.9;
    double beta2 = knows_betas ? run->beta2 : 0.999;
    if (rs_model_make_beta_powers(&catalog->model, run->step, beta1, beta2) > 0)
        RS_TRY(rs_note(catalog, err,
                       "beta powers are computed from step %" PRId64 " and %s %g and %g", run->step,
                       knows_betas ? "betas" : "the default betas", beta1, beta2));
    if (run->groups)
        RS_TRY(note_settings(catalog, err));
    return run->scheduler ? RS_OK : complete_scheduler(catalog, err);
}

static rs_status draft_plain_pickle(rs_target *target, const char *name, const json_object *value,
                                    rs_error *err) {
    size_t file;
    RS_TRY(rs_target_add_file(&file, target, name, err));
    rs_text *pickle = &target->drafts.items[file]->literal;
    rs_pickle_begin(pickle);
    RS_TRY(rs_pickle_json(pickle, value, err));
    rs_pickle_end(pickle);
    return RS_OK;
}

/* The class gives each absent field its default, but that of the log is None. */
static rs_status put_pickled_state(rs_text *pickle, const json_object *fields, rs_error *err) {
    rs_pickle_begin(pickle);
    rs_pickle_begin_object(pickle, "paddleformers.trainer.trainer_callback", "TrainerState");
    rs_pickle_string(pickle, "log_history");
    rs_pickle_begin_list(pickle);
    rs_pickle_end_list(pickle);
    RS_JSON_EACH (field, fields) {
        if (!field.value)
            continue;
        rs_pickle_string(pickle, field.key);
        RS_TRY(rs_pickle_json(pickle, field.value, err));
    }
    rs_pickle_end_object(pickle);
    rs_pickle_end(pickle);
    return RS_OK;
}

static rs_status make_least_state(json_object **out, const rs_catalog *catalog, rs_error *err) {
    rs_text text = {.arena = catalog->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "global_step", catalog->run.step);
    if (!catalog->layout.variant.is_paddle2 && catalog->run.consumed_samples != RS_UNKNOWN)
        rs_json_put_integer(&json, "consumed_samples", catalog->run.consumed_samples);
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    return rs_json_parse(out, text.bytes, text.size, catalog->arena, err);
}

/* Why the source's fields will not do, or NULL. One that the loading Trainer does not know is
 * fatal. */
static const char *objection(const rs_target *target, const json_object *fields) {
    int64_t step = RS_UNKNOWN;
    rs_json_integer(&step, rs_json_get(fields, "global_step"));
    if (json_object_object_get_ex(fields, "is_hyper_param_search", NULL))
        return "Paddle refuses the fields of transformers' Trainer";
    if (step != target->catalog.run.step)
        return "the source's is of another step than its optimizer";
    if (target->catalog.layout.variant.is_paddle2 && !target->source->layout.variant.is_paddle2)
        return "2.x refuses newer fields";
    return NULL;
}

/* The source's file is carried, or else translated. */
static rs_status draft_trainer_state(rs_target *target, bool is_pickled, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const char *name = is_pickled ? RS_PICKLED_STATE_NAME : RS_STATE_NAME;
    const rs_attachment *from;
    json_object *fields;
    size_t file;
    RS_TRY(load_trainer_state(&from, &fields, target->source, catalog->arena, err));
    const char *why = from ? objection(target, fields) : NULL;
    if (rs_paddle_attachment(target->source, name) && !why)
        return RS_OK;
    if (why)
        RS_TRY(rs_note(catalog, err, "%s keeps only the step, as %s", name, why));
    if (!from || why)
        RS_TRY(make_least_state(&fields, catalog, err));
    RS_TRY(rs_target_add_file(&file, target, name, err));
    rs_json_writer json = {.text = &target->drafts.items[file]->literal, .indented_depth = 1};
    if (is_pickled)
        return put_pickled_state(json.text, fields, err);
    rs_json_put_value(&json, NULL, fields);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}

rs_status rs_paddle_draft_side_files(rs_target *target, bool pickles_state, rs_error *err) {
    const rs_run_state *run = &target->catalog.run;
    if (!rs_model_is_trained(&target->catalog.model))
        return RS_OK;
    RS_TRY(draft_plain_pickle(target, SCHEDULER_NAME, run->scheduler, err));
    if (run->scaler)
        RS_TRY(draft_plain_pickle(target, SCALER_NAME, run->scaler, err));
    return draft_trainer_state(target, pickles_state, err);
}
