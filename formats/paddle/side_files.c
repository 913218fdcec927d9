/* The small files of a Paddle Trainer's checkpoint, which hold the run state. */
#include "saved.h"

#include <fnmatch.h>

/* ---- Scalars for the run state. ---- */

static bool is_private(const char *key, const char *text) {
    return rs_matches_any(
               "*token *key* *secret* *password* *proxy* *_dir *path* *_url run_name resume_*", key,
               0) ||
           strchr(text, '/');
}

/* A string, or the value of an enum, which is pickled as a call with that one argument. */
static const char *text_of(const rs_py *value) {
    bool is_enum = rs_py_callee(value) && rs_py_length(value->object.arguments) == 1;
    return rs_py_string(is_enum ? rs_py_at(value->object.arguments, 0) : value);
}

static void put_scalar(rs_json_writer *json, const char *key, const rs_py *value) {
    /* The Trainer turns its one-word argument into a list of enums. */
    const char *text = text_of(rs_same(key, "sharding") ? rs_py_at(value, 0) : value);
    if (text && !is_private(key, text))
        rs_json_put_string(json, key, text);
    else if (value->kind == RS_PY_BOOL)
        rs_json_put_bool(json, key, value->integer);
    else if (value->kind == RS_PY_INT)
        rs_json_put_integer(json, key, value->integer);
    else if (value->kind == RS_PY_FLOAT)
        rs_json_put_real(json, key, value->real);
}

static void put_others(rs_json_writer *json, const json_object *object, const char *key) {
    RS_JSON_EACH (other, object)
        if (!rs_same(other.key, key))
            rs_json_put_value(json, other.key, other.value);
}

rs_status rs_paddle_keep_scalars(rs_metadata *metadata, const char *key, const rs_py *members,
                                 rs_error *err) {
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    put_others(&json, metadata->run.by_format, RS_PADDLE);
    rs_json_begin_object(&json, RS_PADDLE);
    put_others(&json, rs_json_get(metadata->run.by_format, RS_PADDLE), key);
    if (key)
        rs_json_begin_object(&json, key);
    for (size_t i = 0; rs_py_string(rs_py_key_at(members, i)); i++)
        put_scalar(&json, rs_py_string(rs_py_key_at(members, i)), rs_py_at(members, i));
    if (key)
        rs_json_end_object(&json);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    return rs_json_tree(&metadata->run.by_format, &json, err);
}

/* ---- Reading. ---- */

static rs_status load_plain_pickle(rs_py **out, rs_file **file, rs_source *source, const char *name,
                                   rs_arena *scratch, rs_error *err) {
    static const char *const no_classes[] = {NULL};
    size_t index;
    *out = NULL;
    if (!rs_source_has(source, name) || source->options->skips_optimizer)
        return rs_source_ignore(source, name, err);
    RS_TRY(rs_source_use(&index, source, name, err));
    *file = source->metadata->files.items[index];
    return rs_pickle_load(out, *file, no_classes, scratch, err);
}

rs_status rs_paddle_take_plain(json_object **out, bool *is_whole, const rs_py *dict,
                               rs_arena *arena, rs_error *err) {
    rs_status status = rs_py_to_json(out, dict, arena, err);
    *is_whole = status == RS_OK;
    if (status == RS_OK || status == RS_ENOMEM)
        return status;
    RS_TRY(rs_json_parse(out, "{}", 2, arena, err));
    for (size_t i = 0; i < rs_py_length(dict); i++) {
        const char *key = rs_py_string(rs_py_key_at(dict, i));
        json_object *value;
        status = rs_py_to_json(&value, rs_py_at(dict, i), arena, err);
        if (status == RS_ENOMEM ||
            (status == RS_OK && key && json_object_object_add(*out, key, json_object_get(value))))
            return rs_out_of_memory(err);
    }
    return RS_OK;
}

/* Most schedules are functions of the step, which every format holds. */
static bool holds_only_step(const json_object *scheduler) {
    RS_JSON_EACH (member, scheduler)
        if (!rs_same(member.key, "last_epoch") && !rs_same(member.key, "last_lr") &&
            !rs_same(member.key, RS_CLIP_IN_SCHEDULER) &&
            !(rs_json_get(member.value, "last_epoch") && holds_only_step(member.value)))
            return false;
    return true;
}

static rs_status read_scheduler(rs_saved *saved, rs_source *source, rs_arena *scratch,
                                rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_extra_state state = {.name = RS_PADDLE_SCHEDULER, .format = RS_PADDLE_FORMATS};
    rs_py *top;
    RS_TRY(load_plain_pickle(&top, &saved->scheduler, source, RS_SCHEDULER_NAME, scratch, err));
    if (!top)
        return RS_OK;
    RS_TRY(rs_paddle_take_plain(&metadata->run.scheduler, &state.is_portable, top, metadata->arena,
                                err));
    if (state.is_portable && holds_only_step(metadata->run.scheduler))
        return RS_OK;
    return rs_metadata_declare(metadata, state, err, "the schedule's state in " RS_SCHEDULER_NAME);
}

static rs_status read_scaler(rs_saved *saved, rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_extra_state state = {.name = RS_PADDLE_SCALER, .format = RS_PADDLE_FORMATS};
    rs_py *top;
    RS_TRY(load_plain_pickle(&top, &saved->scaler, source, RS_SCALER_NAME, scratch, err));
    if (!top)
        return RS_OK;
    RS_TRY(
        rs_paddle_take_plain(&metadata->run.scaler, &state.is_portable, top, metadata->arena, err));
    if (rs_py_length(top) == 0) /* one that is switched off */
        return RS_OK;
    return rs_metadata_declare(metadata, state, err, "the loss scaler in " RS_SCALER_NAME);
}

rs_status rs_paddle_read_side_files(rs_saved **out, rs_source *source, rs_error *err) {
    rs_saved *saved;
    RS_NEW(saved, 1, source->metadata->arena, err);
    source->metadata->format_state = *out = saved;
    RS_TRY_IN_SCRATCH(scratch, read_scheduler(saved, source, &scratch, err));
    RS_TRY_IN_SCRATCH(scratch, read_scaler(saved, source, &scratch, err));
    RS_TRY_IN_SCRATCH(scratch, rs_paddle_read_state(source, &scratch, err));
    RS_TRY_IN_SCRATCH(scratch, rs_paddle_read_arguments(saved, source, &scratch, err));
    RS_EACH (name, source->names) {
        size_t file;
        if (fnmatch(RS_SIGNAL_PREFIX "*[0-9]", *name, 0) != 0)
            continue;
        saved->has_signals = true;
        RS_TRY(rs_source_use(&file, source, *name, err));
    }
    return RS_OK;
}

bool rs_paddle_is_step_folder(const rs_source *source) {
    const char *slash = strrchr(source->folder, '/');
    return fnmatch("checkpoint-[0-9]*", slash ? slash + 1 : source->folder, 0) == 0;
}

rs_status rs_paddle_check_complete(const rs_source *source, const char *optimizer, rs_error *err) {
    const rs_metadata *metadata = source->metadata;
    const rs_saved *saved = metadata->format_state;
    bool has_state =
        rs_source_has(source, RS_STATE_NAME) || rs_source_has(source, RS_PICKLED_STATE_NAME);
    const char *missing = NULL;
    const char *content = NULL;
    /* reshard.json lists the files of a folder that we wrote. */
    if (source->manifest || source->options->wants_weights_only || saved->job.omits_optimizer)
        return RS_OK;
    if (!saved->has_optimizer) {
        bool is_trainers = rs_paddle_is_step_folder(source) && (has_state || saved->arguments);
        if (metadata->run.step == 0 || (!is_trainers && !saved->scheduler))
            return RS_OK;
        missing = optimizer;
        content = "optimizer";
    } else if (saved->arguments && !saved->scheduler) {
        missing = RS_SCHEDULER_NAME;
        content = "schedule";
    } else if (saved->arguments && !has_state) {
        bool is_pickled = rs_paddle_argument(metadata, rs_degree_names[RS_AXIS_TP][1]) != NULL;
        missing = is_pickled ? RS_PICKLED_STATE_NAME : RS_STATE_NAME;
        content = "step";
    } else {
        return RS_OK;
    }
    return rs_fail(err, RS_ECORRUPT,
                   "%s/%s, which holds the %s, is missing; the save may have been cut off (for the "
                   "weights alone, give --weights-only)",
                   metadata->path, missing, content);
}

rs_status rs_paddle_declare_members(rs_metadata *metadata, const json_object *object,
                                    const char *const *known, const char *file, rs_error *err) {
    rs_extra_state state = {.name = RS_PADDLE_CLIENT_STATE, .format = metadata->format};
    RS_JSON_EACH (member, object) {
        const char *const *key = known;
        while (*key && !rs_same(*key, member.key))
            key++;
        if (!*key)
            return rs_metadata_declare(metadata, state, err, "'%s' in %s", member.key, file);
    }
    return RS_OK;
}

rs_status rs_paddle_is_saved_over(bool *out, rs_source *source, const char *const *patterns,
                                  rs_error *err) {
    static const char framed[] = "\x80\x04\x95";
    *out = false;
    RS_JSON_EACH (listed, rs_json_get(source->manifest, "files")) {
        char head[sizeof framed] = "";
        size_t index;
        const char *const *pattern = patterns;
        while (*pattern && fnmatch(*pattern, listed.key, FNM_PATHNAME | FNM_PERIOD) != 0)
            pattern++;
        if (!*pattern)
            continue;
        rs_status status = rs_source_open(&index, source, listed.key, err);
        if (status == RS_OK && source->metadata->files.items[index]->size >= sizeof head)
            status =
                rs_file_read(head, source->metadata->files.items[index], 0, strlen(framed), err);
        *out = rs_same(head, framed);
        if (!*out)
            return status == RS_ECORRUPT ? RS_OK : status;
    }
    return RS_OK;
}

rs_status rs_paddle_bind(rs_source *source, rs_stored_tensors *stored_tensors, rs_error *err) {
    rs_binding binding = rs_source_binding(source, RS_PADDLE);
    binding.trains_all_rows = !source->options->config_path;
    return rs_bind(binding, stored_tensors, err);
}

rs_dtype rs_paddle_weight_dtype(const rs_metadata *metadata) {
    const rs_saved *saved = metadata->format_state;
    const json_object *stated = rs_json_get(metadata->model.config, "dtype");
    stated = stated ? stated : rs_json_get(metadata->model.config, "torch_dtype");
    bool is_fp16 =
        saved->job.is_known ? saved->job.is_fp16 : rs_same(rs_json_string(stated), "float16");
    return is_fp16 ? RS_F16 : RS_BF16;
}

rs_status rs_paddle_add_mini(rs_source *source, const rs_stored_array *stored, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    if (!metadata->run.optimizers)
        RS_TRY(rs_run_add_optimizer(&metadata->run, RS_ADAM_MINI, 0, NULL, metadata->arena, err));
    return rs_metadata_add_reduced(metadata, stored, &stored->shape, 0,
                                   source->options->trusts_replicas, err);
}

rs_status rs_paddle_check_state_shape(const rs_metadata *metadata, int slot, const rs_array *stored,
                                      const rs_shape *whole, const char *path, rs_error *err) {
    const char *optimizer = rs_json_string(rs_paddle_argument(metadata, "optim"));
    bool is_one_number = rs_shape_elements(&stored->shape) == 1;
    bool is_mini = slot == RS_MOMENT2 && (is_one_number || rs_same(optimizer, "adamw_mini"));
    if (rs_shape_equal(&stored->shape, whole) || rs_slot_is_scalar(slot, &stored->shape, whole) ||
        (!is_mini && slot < RS_STANDARD_SLOTS))
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "%s: '%s' has shape %s for a parameter of %s, as %s keeps it", path, stored->key,
                   rs_shape_label(&stored->shape).text, rs_shape_label(whole).text,
                   is_mini ? "Paddle's optim adamw_mini" : "the job's own optimizer");
}

rs_status rs_paddle_note_frozen(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const rs_param *first = NULL;
    size_t count = 0;
    RS_EACH (param, metadata->model.params)
        if (!rs_param_is_trained(param) && rs_param_has(param, RS_WEIGHT) && count++ == 0)
            first = param;
    if (!first || !rs_model_is_trained(&metadata->model))
        return RS_OK;
    return rs_note(&source->notes, err, "%zu tensor(s) are frozen, or buffers; the first is '%s'",
                   count, first->name);
}

/* ---- Writing. ---- */

bool rs_paddle_resumes(const rs_plan *target) {
    const rs_saved *saved = rs_source_saved(target);
    if (rs_model_is_trained(&target->metadata.model))
        return true;
    return !target->is_weights_only &&
           (saved ? saved->has_optimizer : target->metadata.run.step == 0);
}

/* Parameters that are fused in one tensor have one pair of powers, those of the first. */
static rs_status make_beta_powers(rs_plan *target, rs_error *err) {
    const rs_run_state *run = &target->metadata.run;
    rs_model *model = &target->metadata.model;
    int64_t usual = rs_run_optimizer_step(run);
    bool lacks_powers = false;
    RS_EACH (param, model->params)
        lacks_powers |= rs_param_has(param, RS_MOMENT2) && !rs_param_has(param, RS_BETA1_POW);
    if (!lacks_powers)
        return RS_OK;
    RS_TRY(rs_plan_require_settings(target, RS_SETTING_BETAS, err));
    RS_EACH (shard, target->metadata.layout.shards) {
        int64_t steps = rs_run_parameter_step(run, rs_shard_param(shard, model)->name, usual);
        RS_EACH (box, shard->boxes) {
            rs_model alone = {.params = {.items = &model->params.items[box->param], .count = 1}};
            const char *name = alone.params.items->name;
            if (rs_run_parameter_step(run, name, usual) != steps)
                RS_TRY(rs_plan_lose(
                    target, RS_STATE_STEP_COUNTS, err,
                    "the step count of '%s', which is fused with parameters that have another",
                    name));
            if (steps != usual)
                rs_model_make_beta_powers(&alone, steps, run->beta1, run->beta2);
        }
    }
    rs_model_make_beta_powers(model, usual, run->beta1, run->beta2);
    return RS_OK;
}

/* Of PyTorch's optimizers, which record their groups, Paddle has the same state for Adam alone. */
static rs_status lose_foreign_optimizer(rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    RS_EACH (param, model->params) {
        bool is_adam = rs_param_has(param, RS_MOMENT1) == rs_param_has(param, RS_MOMENT2);
        for (int slot = RS_STANDARD_SLOTS; slot < model->slot_count; slot++)
            is_adam &= !rs_param_has(param, slot);
        if (!is_adam && target->metadata.run.groups)
            return rs_plan_lose(target, RS_STATE_OPTIMIZER, err,
                                "the optimizer state, which for '%s' is not that of Paddle's AdamW",
                                param->name);
    }
    return RS_OK;
}

static rs_status complete_optimizer(rs_plan *target, rs_error *err) {
    rs_run_state *run = &target->metadata.run;
    bool is_paddles = rs_source_saved(target) != NULL;
    bool keeps_scheduler = rs_plan_keeps(target, RS_PADDLE_SCHEDULER);
    if (!rs_paddle_resumes(target))
        return RS_OK;
    if (!rs_plan_keeps(target, RS_PADDLE_SCALER))
        run->scaler = NULL;
    if (is_paddles && (keeps_scheduler || !run->scheduler))
        return RS_OK;
    if (run->step == RS_UNKNOWN)
        return rs_fail(err, RS_EUSAGE,
                       "%s has optimizer state but records no step, so a job could not resume from "
                       "it; use --weights-only",
                       target->source->path);
    if (!is_paddles) {
        RS_TRY(lose_foreign_optimizer(target, err));
        RS_TRY(make_beta_powers(target, err));
    }
    if (run->scheduler && keeps_scheduler)
        return RS_OK;
    /* Paddle loads the step and the rate of the next step, and has the rest from its flags. */
    RS_TRY(rs_plan_require_settings(target, RS_SETTING_LR, err));
    return rs_run_make_scheduler(run, rs_run_state_current_rate(run), target->metadata.arena, err);
}

/* adamw_mini's second moment is a mean over what one rank updates as one tensor. */
static rs_status check_mini(rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_request *request = target->request;
    const rs_topology *topology = &metadata->layout.topology;
    int sharding = (int)rs_max(topology->sharding, request->topology.sharding);
    rs_strategy strategy =
        request->strategy ? (rs_strategy)(request->strategy - 1) : topology->strategy;
    const char *change = NULL;
    if (!rs_same_fusion(metadata->layout.variant, target->source->layout.variant))
        change = "fuses its tensors otherwise";
    if (request->topology.tp > 1 || (sharding > 1 && (strategy == RS_V2 || strategy == RS_STAGE3)))
        change = "cuts its tensors";
    RS_EACH (param, metadata->model.params)
        if (change && rs_slot_is_reduced(param, RS_MOMENT2))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "adamw_mini's second moment of '%s' is a mean over the whole tensor, "
                           "but the new job %s. Keep the fusion, with tp 1 and --strategy v1 or "
                           "stage2, or give --drop " RS_STATE_OPTIMIZER,
                           param->name, change);
    return RS_OK;
}

rs_status rs_paddle_complete_state(rs_plan *target, rs_error *err) {
    RS_TRY(check_mini(target, err));
    RS_TRY(complete_optimizer(target, err));
    bool has_side_files = rs_source_saved(target) || rs_paddle_resumes(target);
    return has_side_files ? rs_paddle_adopt_loop_step(target, err) : RS_OK;
}

rs_status rs_paddle_lose_files(rs_plan *target, const char *name, const char *why, rs_error *err) {
    const rs_extra_state *state = rs_metadata_state(target->source, name);
    if (!state || !rs_plan_keeps(target, name))
        return RS_OK;
    return rs_plan_lose(target, name, err, "%s, which %s", state->what, why);
}

rs_status rs_paddle_copy_file(rs_plan *target, const char *name, rs_file *file, rs_error *err) {
    size_t index;
    RS_TRY(rs_plan_add_file(&index, target, name, err));
    return rs_file_plan_copy(target->file_plans.items[index], file, 0, file->size, err);
}

/* The source's own file, if the target has its state as it was. */
static rs_status plan_plain_pickle(rs_plan *target, const char *name, const json_object *value,
                                   rs_file *original, rs_error *err) {
    size_t file;
    if (!value)
        return RS_OK;
    if (original)
        return rs_paddle_copy_file(target, name, original, err);
    RS_TRY(rs_plan_add_file(&file, target, name, err));
    rs_text *pickle = &target->file_plans.items[file]->literal;
    rs_pickle_begin(pickle);
    RS_TRY(rs_pickle_json(pickle, value, err));
    rs_pickle_end(pickle);
    return RS_OK;
}

rs_status rs_paddle_plan_side_files(rs_plan *target, rs_error *err) {
    const rs_run_state *run = &target->metadata.run;
    const rs_saved *saved = rs_source_saved(target);
    bool is_unchanged = saved && run->scheduler == target->source->run.scheduler;
    if (!saved && !rs_paddle_resumes(target))
        return RS_OK;
    RS_TRY(plan_plain_pickle(target, RS_SCHEDULER_NAME, run->scheduler,
                             is_unchanged ? saved->scheduler : NULL, err));
    RS_TRY(
        plan_plain_pickle(target, RS_SCALER_NAME, run->scaler, saved ? saved->scaler : NULL, err));
    return run->step == RS_UNKNOWN ? RS_OK : rs_paddle_plan_state(target, err);
}
