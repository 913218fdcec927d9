/* The small files of a Paddle Trainer's checkpoint, which hold the run state. */
#include "hybrid.h"

#include "codec/pickle.h"

#include <fnmatch.h>
#include <math.h>

#define SCHEDULER_NAME "scheduler.pdparams"
#define SCALER_NAME "scaler.pdparams"
#define STATE_NAME "trainer_state.json"
#define ARGUMENTS_NAME "training_args.bin"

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

static rs_status read_trainer_state(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_run_state *run = &source->catalog->run;
    json_object *state;
    uint64_t step;
    RS_TRY(rs_source_json(&state, source, STATE_NAME, scratch, err));
    if (!state)
        return RS_OK;
    if (rs_json_size(&step, state, "global_step", INT64_MAX, err) != RS_OK)
        return rs_wrap(err, "%s/" STATE_NAME, source->catalog->path);
    run->step = (int64_t)step;
    rs_json_integer(&run->consumed_samples, rs_json_get(state, "consumed_samples"));
    return RS_OK;
}

/* The arguments are only hints, so a file that cannot be understood is passed over. */
static rs_status read_arguments(rs_job *job, rs_source *source, rs_arena *scratch, rs_error *err) {
    static const char *const degree_names[RS_AXIS_COUNT] = {
        "tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree",
        "data_parallel_degree"};
    rs_run_state *run = &source->catalog->run;
    size_t file;
    rs_py *arguments;
    int64_t value;
    RS_TRY(rs_source_open(&file, source, ARGUMENTS_NAME, err));
    if (rs_pickle_load(&arguments, source->catalog->files.items[file], NULL, scratch, err) != RS_OK)
        return err->status == RS_EIO || err->status == RS_ENOMEM ? err->status : RS_OK;
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++)
        if (rs_py_integer(&value, rs_py_get(arguments, degree_names[axis])) && value > 1)
            job->degrees[axis] = (int)rs_min(value, RS_MAX_DEGREE);
    if (rs_py_integer(&value, rs_py_get(arguments, "sharding_comm_buffer_size_MB")) && value > 0)
        job->bucket_bytes = rs_min(value, INT32_MAX) * RS_MIB;
    const char *pipeline = rs_py_string(rs_py_get(arguments, "pipeline_parallel_config"));
    job->overlap = pipeline && strstr(pipeline, "enable_sharding_comm_overlap");
    rs_py_integer(&run->seed, rs_py_get(arguments, "seed"));
    rs_py_real(&run->learning_rate, rs_py_get(arguments, "learning_rate"));
    rs_py_real(&run->beta1, rs_py_get(arguments, "adam_beta1"));
    rs_py_real(&run->beta2, rs_py_get(arguments, "adam_beta2"));
    rs_py_real(&run->epsilon, rs_py_get(arguments, "adam_epsilon"));
    rs_py_real(&run->weight_decay, rs_py_get(arguments, "weight_decay"));
    return RS_OK;
}

rs_status rs_paddle_read_side_files(rs_job *job, rs_source *source, rs_error *err) {
    rs_run_state *run = &source->catalog->run;
    RS_TRY_IN_SCRATCH(s, read_plain_pickle(&run->scheduler, source, SCHEDULER_NAME, &s, err));
    RS_TRY_IN_SCRATCH(s, read_plain_pickle(&run->scaler, source, SCALER_NAME, &s, err));
    RS_TRY_IN_SCRATCH(s, read_trainer_state(source, &s, err));
    if (rs_source_has(source, ARGUMENTS_NAME))
        RS_TRY_IN_SCRATCH(s, read_arguments(job, source, &s, err));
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
    rs_text text = {.arena = catalog->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "last_epoch", run->step);
    rs_json_put_real(&json, "last_lr", isnan(run->learning_rate) ? 0 : run->learning_rate);
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    RS_TRY(rs_json_parse(&run->scheduler, text.bytes, text.size, catalog->arena, err));
    return rs_note(catalog, err,
                   "the source has no Paddle scheduler, so it is set to %s; the first step after "
                   "the resume uses that rate",
                   text.bytes);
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

/* A key that the loading version does not know is fatal, so 2.x cannot take a 3.x file. */
static rs_status draft_trainer_state(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    bool is_paddle2 = catalog->layout.variant.is_paddle2;
    RS_EACH (attachment, target->source->attachments) {
        if (!rs_same(attachment->name, STATE_NAME))
            continue;
        if (!is_paddle2 || target->source->layout.variant.is_paddle2)
            return RS_OK;
        RS_TRY(
            rs_note(catalog, err, STATE_NAME " keeps only the step, as 2.x refuses newer fields"));
    }
    size_t file;
    RS_TRY(rs_target_add_file(&file, target, STATE_NAME, err));
    rs_json_writer json = {.text = &target->drafts.items[file]->literal, .indented_depth = 1};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "global_step", catalog->run.step);
    if (!is_paddle2 && catalog->run.consumed_samples != RS_UNKNOWN)
        rs_json_put_integer(&json, "consumed_samples", catalog->run.consumed_samples);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}

rs_status rs_paddle_draft_side_files(rs_target *target, rs_error *err) {
    const rs_run_state *run = &target->catalog.run;
    if (!rs_model_is_trained(&target->catalog.model))
        return RS_OK;
    RS_TRY(draft_plain_pickle(target, SCHEDULER_NAME, run->scheduler, err));
    if (run->scaler)
        RS_TRY(draft_plain_pickle(target, SCALER_NAME, run->scaler, err));
    return draft_trainer_state(target, err);
}
