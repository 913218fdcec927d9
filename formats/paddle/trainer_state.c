/* The Trainer's step and log: trainer_state.json, which PaddleFormers 1.x pickles as
 * trainer_state.bin. A field that the loading Trainer does not know is fatal to it. */
#include "saved.h"

#define STEP_KEY "global_step"
#define SAMPLES_KEY "consumed_samples"

/* Those of every version. 3.x added the samples. */
static const char *const known_fields[] = {
    "best_metric",
    "best_model_checkpoint",
    "epoch",
    STEP_KEY,
    "is_local_process_zero",
    "is_world_process_zero",
    "log_history",
    "max_steps",
    "num_train_epochs",
    "total_flos",
    "trial_name",
    "trial_params",
};

static rs_status load_fields(json_object **out, const rs_attachment *from, rs_arena *arena,
                             rs_error *err) {
    rs_py *state;
    bool is_whole;
    if (rs_same(from->name, RS_STATE_NAME))
        return rs_json_load(out, from->file, arena, err);
    RS_TRY(rs_pickle_load(&state, from->file, NULL, arena, err));
    return rs_paddle_take_plain(
        out, &is_whole, state->kind == RS_PY_OBJECT ? state->object.state : state, arena, err);
}

/* The pickle comes first, as a Trainer that writes it reads nothing else. */
static const rs_attachment *find_state(const rs_metadata *metadata) {
    const rs_attachment *pickled = rs_metadata_attachment(metadata, RS_PICKLED_STATE_NAME);
    return pickled ? pickled : rs_metadata_attachment(metadata, RS_STATE_NAME);
}

/* ---- Reading. ---- */

static rs_status read_fields(rs_metadata *metadata, const rs_attachment *from, rs_arena *scratch,
                             rs_error *err) {
    json_object *fields;
    uint64_t step;
    RS_TRY(load_fields(&fields, from, scratch, err));
    if (rs_json_size(&step, fields, STEP_KEY, INT64_MAX, err) != RS_OK)
        return rs_wrap(err, "%s", from->file->path);
    metadata->run.step = (int64_t)step;
    rs_json_integer(&metadata->run.consumed_samples, rs_json_get(fields, SAMPLES_KEY));
    rs_py numbers = {.kind = RS_PY_DICT};
    RS_JSON_EACH (field, fields) {
        rs_py value = {.kind = RS_PY_FLOAT};
        if (json_object_is_type(field.value, json_type_double))
            value.real = json_object_get_double(field.value);
        else if (json_object_is_type(field.value, json_type_int))
            value = (rs_py){.kind = RS_PY_INT, .integer = json_object_get_int64(field.value)};
        else
            continue;
        RS_TRY(rs_py_set(&numbers, field.key, value, scratch, err));
    }
    return rs_paddle_keep_scalars(metadata, "trainer_state", &numbers, err);
}

rs_status rs_paddle_read_state(rs_source *source, rs_arena *scratch, rs_error *err) {
    RS_TRY(rs_source_attach(source, RS_STATE_NAME, RS_OF_RUN, err));
    RS_TRY(rs_source_attach(source, RS_PICKLED_STATE_NAME, RS_OF_RUN, err));
    const rs_attachment *from = find_state(source->metadata);
    rs_status status = from ? read_fields(source->metadata, from, scratch, err) : RS_OK;
    bool is_unreadable = status == RS_ECORRUPT || status == RS_EUNSUPPORTED;
    return is_unreadable && source->options->skips_optimizer ? RS_OK : status;
}

/* ---- Writing. ---- */

/* Whether the target's Trainer can load the source's file as it is. */
static bool fits(const rs_plan *target, const json_object *fields) {
    int64_t step = RS_UNKNOWN;
    rs_json_integer(&step, rs_json_get(fields, STEP_KEY));
    bool is_older =
        rs_is_paddle2(&target->metadata.layout) && !rs_is_paddle2(&target->source->layout);
    bool is_transformers = json_object_object_get_ex(fields, "is_hyper_param_search", NULL);
    return !is_transformers && step == target->source->run.step && !is_older;
}

/* Of transformers' callbacks, only its own switches hold no state of the run. */
static rs_status lose_callbacks(rs_plan *target, const json_object *fields, rs_error *err) {
    RS_JSON_EACH (callback, rs_json_get(fields, "stateful_callbacks"))
        if (!rs_same(callback.key, "TrainerControl"))
            return rs_plan_lose(target, RS_PADDLE_CLIENT_STATE, err,
                                "the state of %s in " RS_STATE_NAME, callback.key);
    return RS_OK;
}

static rs_status translate(json_object **out, rs_plan *target, const json_object *fields,
                           rs_error *err) {
    const rs_run_state *run = &target->metadata.run;
    rs_json_writer json = {.arena = target->metadata.arena};
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < RS_COUNT(known_fields); i++) {
        json_object *value;
        if (rs_same(known_fields[i], STEP_KEY))
            rs_json_put_integer(&json, STEP_KEY, run->step);
        else if (json_object_object_get_ex(fields, known_fields[i], &value))
            rs_json_put_value(&json, known_fields[i], value);
    }
    if (!rs_is_paddle2(&target->metadata.layout) && run->consumed_samples != RS_UNKNOWN)
        rs_json_put_integer(&json, SAMPLES_KEY, run->consumed_samples);
    rs_json_end_object(&json);
    RS_TRY(lose_callbacks(target, fields, err));
    return rs_json_tree(out, &json, err);
}

/* The class gives each absent field its default, but that of the log is None. */
static rs_status put_pickled(rs_text *pickle, const json_object *fields, rs_error *err) {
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

static const char *state_name(const rs_plan *target) {
    return rs_target_trainer(target) == RS_FORMERS_1 ? RS_PICKLED_STATE_NAME : RS_STATE_NAME;
}

/* Gives NULL if the source has no such file. */
static rs_status load_source_fields(json_object **out, const rs_plan *target, rs_error *err) {
    const rs_attachment *own = rs_metadata_attachment(target->source, state_name(target));
    const rs_attachment *from = own ? own : find_state(target->source);
    *out = NULL;
    return from ? load_fields(out, from, target->scratch, err) : RS_OK;
}

rs_status rs_paddle_adopt_loop_step(rs_plan *target, rs_error *err) {
    rs_run_state *run = &target->metadata.run;
    json_object *fields;
    int64_t counted = 0;
    if (run->step == RS_UNKNOWN)
        return RS_OK;
    RS_TRY(load_source_fields(&fields, target, err));
    rs_json_integer(&counted, rs_json_get(fields, STEP_KEY));
    if (counted > run->step) {
        run->optimizer_step = rs_run_optimizer_step(run);
        run->step = counted;
    }
    return RS_OK;
}

rs_status rs_paddle_plan_state(rs_plan *target, rs_error *err) {
    bool is_pickled = rs_target_trainer(target) == RS_FORMERS_1;
    const char *name = state_name(target);
    const rs_attachment *own = rs_metadata_attachment(target->source, name);
    json_object *fields;
    size_t file;
    RS_TRY(load_source_fields(&fields, target, err));
    if (own && fits(target, fields))
        return RS_OK;
    RS_TRY(translate(&fields, target, fields, err));
    RS_TRY(rs_plan_add_file(&file, target, name, err));
    rs_json_writer json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 1};
    if (is_pickled)
        return put_pickled(json.text, fields, err);
    rs_json_put_value(&json, NULL, fields);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}
