/* Writing verl's rank files. They fit only a job with the same version of FSDP, the same order of
 * parameters and the same classes in PyTorch, so a target always follows one of verl's saves. */
#include "verl.h"

#include "checkpoint/losses.h"

#include <stdio.h>

typedef struct verl_writer {
    rs_plan *target;
    rs_torch_plan plan;
    const json_object *job; /* the save that is followed */
    const json_object *own; /* the source's record, or NULL */
    rs_verl_folders folders;
    int64_t global_step;
    bool is_fsdp1;
    int ranks;
    rs_mesh mesh;        /* of the current file */
    rs_torch_writer out; /* the same */
    rs_error *err;
} verl_writer;

static bool job_is(const verl_writer *w, const char *trait) {
    return rs_json_is_true(rs_json_get(w->job, trait));
}

static const rs_shard *shard_at(const verl_writer *w, size_t shard) {
    return &w->target->metadata.layout.shards.items[shard];
}

static rs_status name_in(const char **out, verl_writer *w, rs_verl_place place, const char *name) {
    return rs_arena_printf(out, w->target->metadata.arena, w->err, "%s%s",
                           w->folders.prefixes[place], name);
}

static rs_status begin_file(verl_writer *w, const char *kind, int rank, rs_arena *scratch) {
    const char *name;
    size_t file;
    RS_TRY(name_in(&name, w, RS_VERL_IN_ROLE, rs_verl_file_name(kind, w->ranks, rank).text));
    RS_TRY(rs_plan_add_file(&file, w->target, name, w->err));
    w->out = rs_torch_begin(w->target, file, scratch);
    w->mesh.rank = rank % w->mesh.sharding;
    w->mesh.is_written = false;
    return RS_OK;
}

/* ---- The model. ---- */

/* Appends this rank's rows of a slot. `storage` is that of an earlier name for them plus 1, or 0.
 * Buffers stay whole, and so does everything where FSDP1 has no ranks to share it among. */
static rs_status put_rows(verl_writer *w, size_t shard, int slot, size_t *storage) {
    const rs_shape *whole = &shard_at(w, shard)->shape;
    rs_dtype dtype = rs_plan_param(w->target, shard)->slots[slot].dtype;
    bool is_cut = !shard_at(w, shard)->is_buffer && whole->ndim > 0 &&
                  (rs_dtype_is_castable(dtype) || dtype == RS_F64) &&
                  !(w->is_fsdp1 && w->mesh.sharding == 1);
    rs_shape local = *whole;
    uint64_t begin = 0;
    if (is_cut) {
        rs_gap rows = rs_torch_chunk(whole->dims[0], w->mesh.sharding, w->mesh.rank);
        local.dims[0] = rows.size;
        begin = rows.offset * rs_shape_cols(whole);
        rs_dtensor_begin(&w->out.pickle, dtype, whole);
    }
    if (*storage)
        rs_torch_put_again(&w->out, *storage - 1, &local);
    else
        RS_TRY(rs_torch_put_tensor(&w->out, dtype, &local, w->err));
    if (!*storage && rs_shape_elements(&local) > 0)
        RS_TRY(rs_torch_fill(&w->out, shard, slot, 0, begin, rs_shape_elements(&local), w->err));
    *storage = *storage ? *storage : w->out.storages.count;
    return is_cut ? rs_dtensor_end(&w->out.pickle, &w->mesh, dtype, whole, w->err) : RS_OK;
}

/* FSDP keeps no 16-bit copy of a weight, so that is stored as its master. */
static rs_status put_model(verl_writer *w, int rank, rs_arena *scratch) {
    size_t *storages; /* by shard */
    RS_NEW(storages, w->target->metadata.layout.shards.count, scratch, w->err);
    RS_TRY(begin_file(w, "model", rank, scratch));
    rs_pickle_begin_dict(&w->out.pickle);
    RS_EACH (weight, w->plan.weights) {
        bool has_master = rs_param_has(rs_plan_param(w->target, weight->shard), RS_MASTER);
        rs_pickle_string(&w->out.pickle, weight->name);
        RS_TRY(put_rows(w, weight->shard, has_master ? RS_MASTER : RS_WEIGHT,
                        &storages[weight->shard]));
    }
    rs_pickle_end_dict(&w->out.pickle);
    return rs_torch_finish(&w->out, w->err);
}

/* ---- The optimizer. A position is one parameter in FSDP2, and one unit's in FSDP1. ---- */

static size_t position_end(const verl_writer *w, const rs_indices *shards, size_t begin) {
    size_t end = begin + 1;
    while (w->is_fsdp1 && end < shards->count &&
           rs_verl_same_unit(shard_at(w, shards->items[begin])->name,
                             shard_at(w, shards->items[end])->name))
        end++;
    return end;
}

static rs_status check_unit(const verl_writer *w, const size_t *shards, size_t count) {
    const rs_param *first = rs_plan_param(w->target, shards[0]);
    for (size_t i = 1; i < count; i++) {
        const rs_param *param = rs_plan_param(w->target, shards[i]);
        bool is_same = rs_torch_step_of(&w->plan, w->target, shards[i]) ==
                       rs_torch_step_of(&w->plan, w->target, shards[0]);
        for (int slot = RS_MOMENT1; slot < w->target->metadata.model.slot_count; slot++)
            if (rs_torch_slot_key(param, &w->target->metadata.model, slot) ||
                rs_torch_slot_key(first, &w->target->metadata.model, slot))
                is_same &= param->slots[slot].dtype == first->slots[slot].dtype;
        if (!is_same)
            return rs_fail(w->err, RS_EUSAGE,
                           "'%s' and '%s' differ in their optimizer state or its step, but FSDP1 "
                           "flattens them together; use a job with FSDP2, or --weights-only",
                           first->name, param->name);
    }
    return RS_OK;
}

static rs_status put_flat(verl_writer *w, const size_t *shards, size_t count, int slot) {
    uint64_t elements = 0;
    for (size_t i = 0; i < count; i++)
        elements += rs_shape_elements(&shard_at(w, shards[i])->shape);
    rs_shape shape = {.ndim = 1, .dims = {rs_divide_up(elements, w->mesh.sharding)}};
    uint64_t first = shape.dims[0] * w->mesh.rank;
    uint64_t at = 0;
    RS_TRY(rs_torch_put_tensor(&w->out, rs_plan_param(w->target, shards[0])->slots[slot].dtype,
                               &shape, w->err));
    for (size_t i = 0; i < count; i++) {
        uint64_t size = rs_shape_elements(&shard_at(w, shards[i])->shape);
        uint64_t begin = rs_max(at, first);
        uint64_t end = rs_min(at + size, first + shape.dims[0]);
        if (begin < end)
            RS_TRY(rs_torch_fill(&w->out, shards[i], slot, begin - first, begin - at, end - begin,
                                 w->err));
        at += size;
    }
    return RS_OK;
}

/* A parameter that never had a gradient has a position, and no state. */
static rs_status put_state(verl_writer *w, int64_t position, const size_t *shards, size_t count) {
    const rs_model *model = &w->target->metadata.model;
    const rs_param *param = rs_plan_param(w->target, shards[0]);
    rs_text *pickle = &w->out.pickle;
    bool has_state = false;
    bool is_counted = false;
    RS_TRY(check_unit(w, shards, count));
    for (int slot = 0; slot < model->slot_count; slot++) {
        has_state |= rs_torch_slot_key(param, model, slot) != NULL;
        is_counted |= rs_torch_is_counted(rs_torch_slot_key(param, model, slot));
    }
    if (!has_state)
        return RS_OK;
    rs_pickle_integer(pickle, position);
    rs_pickle_begin_dict(pickle);
    if (is_counted) {
        float step = (float)rs_torch_step_of(&w->plan, w->target, shards[0]);
        uint64_t bits = 0;
        memcpy(&bits, &step, sizeof step);
        rs_pickle_string(pickle, "step");
        RS_TRY(rs_torch_put_scalar(&w->out, RS_F32, bits, w->err));
    }
    for (int slot = 0; slot < model->slot_count; slot++) {
        const rs_slot *held = &param->slots[slot];
        if (!rs_torch_slot_key(param, model, slot))
            continue;
        rs_pickle_string(pickle, rs_torch_slot_key(param, model, slot));
        if (held->is_scalar)
            RS_TRY(rs_torch_put_scalar(&w->out, held->dtype, held->bits, w->err));
        else
            RS_TRY(w->is_fsdp1 ? put_flat(w, shards, count, slot)
                               : put_rows(w, shards[0], slot, &(size_t){0}));
    }
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status put_optimizer(verl_writer *w, int rank, rs_arena *scratch) {
    rs_text *pickle = &w->out.pickle;
    rs_text groups = {.arena = scratch};
    int64_t position = 0;
    RS_TRY(begin_file(w, "optim", rank, scratch));
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "state");
    rs_pickle_begin_dict(pickle);
    RS_EACH (group, w->plan.groups) {
        rs_pickle_begin_dict(&groups);
        RS_TRY(rs_pickle_members(&groups, group->settings, w->err));
        rs_pickle_string(&groups, "params");
        rs_pickle_begin_list(&groups);
        for (size_t begin = 0, end; begin < group->shards.count; begin = end) {
            end = position_end(w, &group->shards, begin);
            rs_pickle_integer(&groups, position);
            RS_TRY(put_state(w, position++, group->shards.items + begin, end - begin));
        }
        rs_pickle_end_list(&groups);
        rs_pickle_end_dict(&groups);
    }
    RS_TRY(rs_text_check(&groups, w->err));
    rs_pickle_end_dict(pickle);
    rs_pickle_string(pickle, "param_groups");
    rs_pickle_begin_list(pickle);
    rs_text_append(pickle, groups.bytes, groups.size);
    rs_pickle_end_list(pickle);
    rs_pickle_end_dict(pickle);
    return rs_torch_finish(&w->out, w->err);
}

/* The optimizer loads by position, so its parameters must be those of the save that is followed. */
static rs_status check_members(verl_writer *w) {
    rs_plan *target = w->target;
    rs_json_writer json = {.arena = target->scratch};
    json_object *members;
    rs_json_begin_array(&json, NULL);
    RS_EACH (group, w->plan.groups) {
        rs_json_begin_array(&json, NULL);
        RS_EACH (shard, group->shards)
            rs_torch_put_members(&json, &target->metadata, *shard);
        rs_json_end_array(&json);
    }
    rs_json_end_array(&json);
    RS_TRY(rs_json_tree(&members, &json, w->err));
    if (w->plan.groups.count == 0 || json_object_equal(members, rs_json_get(w->job, "members")))
        return RS_OK;
    return rs_fail(w->err, RS_EUSAGE,
                   "verl loads an optimizer by position, and %s does not show the job's order of "
                   "these parameters; give as --like a save of the job that has its optimizer",
                   target->reference->path);
}

/* A reader takes the order of the optimizer's parameters from the model's file. The shards have the
 * job's order only if they were copied from one of its saves. */
static rs_status order_weights(verl_writer *w) {
    rs_plan *target = w->target;
    size_t *places; /* by shard: the index of its first name in the old order, plus 1 */
    rs_torch_weight *old;
    size_t count = 0;
    if (rs_same(target->reference->format, RS_VERL_FORMAT) || w->plan.weights.count == 0)
        return RS_OK;
    RS_NEW(places, target->metadata.layout.shards.count, target->scratch, w->err);
    RS_NEW(old, w->plan.weights.count, target->scratch, w->err);
    for (size_t i = w->plan.weights.count; i-- > 0;) {
        old[i] = w->plan.weights.items[i];
        places[old[i].shard] = old[i].is_alias ? places[old[i].shard] : i + 1;
    }
    RS_EACH (group, w->plan.groups) {
        RS_EACH (shard, group->shards) {
            w->plan.weights.items[count++] = old[places[*shard] - 1];
            old[places[*shard] - 1].name = NULL;
        }
    }
    for (size_t i = 0; i < w->plan.weights.count; i++)
        if (old[i].name)
            w->plan.weights.items[count++] = old[i];
    return RS_OK;
}

/* ---- The other files. ---- */

static rs_status put_extra_state(verl_writer *w, const rs_torch_archive *old, int rank,
                                 rs_arena *scratch) {
    rs_text *pickle = &w->out.pickle;
    bool has_schedule = false;
    RS_TRY(begin_file(w, "extra_state", rank, scratch));
    rs_pickle_begin_dict(pickle);
    for (size_t i = 0; i < rs_py_length(old->root); i++) {
        bool is_schedule = rs_same(rs_py_string(rs_py_key_at(old->root, i)), "lr_scheduler");
        if (!rs_plan_keeps(w->target, is_schedule ? "scheduler" : "client-state"))
            continue;
        has_schedule |= is_schedule;
        RS_TRY(rs_torch_copy(&w->out, old, rs_py_key_at(old->root, i), w->err));
        RS_TRY(rs_torch_copy(&w->out, old, rs_py_at(old->root, i), w->err));
    }
    if (!has_schedule) {
        rs_pickle_string(pickle, "lr_scheduler");
        RS_TRY(rs_schedule_put(pickle, w->target, &w->plan, false, w->err));
    }
    rs_pickle_end_dict(pickle);
    return rs_torch_finish(&w->out, w->err);
}

/* The source's own files go to its own ranks. Others get them without random states. */
static rs_status plan_extra_states(verl_writer *w) {
    rs_plan *target = w->target;
    rs_metadata *metadata = &target->metadata;
    const rs_attachment *copy = rs_metadata_attachment(target->source, RS_VERL_EXTRA_COPY);
    bool is_unchanged = rs_plan_keeps(target, "scheduler") && rs_plan_keeps(target, "client-state");
    rs_torch_archive old = {0};
    size_t kept = 0;
    RS_EACH (attachment, metadata->attachments)
        if (is_unchanged || !rs_matches_any(RS_VERL_EXTRA_FILES, attachment->name, 0))
            metadata->attachments.items[kept++] = *attachment;
    metadata->attachments.count = kept;
    if (target->drops_training || (!copy && w->plan.groups.count == 0) ||
        (!copy && w->job == w->own && rs_same(target->source->format, RS_VERL_FORMAT)))
        return RS_OK;
    if (copy)
        RS_TRY(rs_torch_load_file(&old, copy->file, target->scratch, w->err));
    for (int rank = 0; rank < w->ranks; rank++)
        if (!rs_metadata_attachment(metadata,
                                    rs_verl_file_name("extra_state", w->ranks, rank).text))
            RS_TRY_IN_SCRATCH(scratch, put_extra_state(w, &old, rank, &scratch));
    return RS_OK;
}

static rs_status plan_attachments(verl_writer *w) {
    rs_plan *target = w->target;
    RS_TRY(rs_plan_choose_attachments(target, w->err));
    RS_TRY(plan_extra_states(w));
    RS_EACH (attachment, target->metadata.attachments) {
        bool is_of_model =
            attachment->belonging == RS_OF_MODEL || attachment->belonging == RS_OF_WEIGHTS;
        int64_t place = -1;
        size_t file;
        rs_json_integer(&place, rs_json_get(rs_json_get(w->own, "places"), attachment->name));
        if (place < 0 || place >= RS_VERL_PLACES)
            place = is_of_model ? RS_VERL_IN_HUGGINGFACE : RS_VERL_IN_ROLE;
        RS_TRY(name_in(&attachment->name, w, place, attachment->name));
        RS_TRY(rs_plan_add_file(&file, target, attachment->name, w->err));
        RS_TRY(rs_file_plan_copy(target->file_plans.items[file], attachment->file, 0,
                                 attachment->file->size, w->err));
    }
    return RS_OK;
}

static rs_status plan_configs(verl_writer *w) {
    rs_plan *target = w->target;
    rs_json_writer tree = {.arena = target->scratch};
    json_object *config;
    const char *name;
    size_t file = target->file_plans.count;
    RS_TRY(rs_plan_config(target, NULL, w->err));
    if (file < target->file_plans.count) {
        rs_file_plan *planned = target->file_plans.items[file];
        RS_TRY(name_in(&planned->name, w, RS_VERL_IN_HUGGINGFACE, planned->name));
    }
    rs_label step;
    snprintf(step.text, sizeof step.text, "%" PRId64, w->global_step);
    if (job_is(w, "is_run"))
        RS_TRY(rs_plan_text_file(target, RS_VERL_POINTER, step.text, w->err));
    if (!rs_json_get(w->job, "config"))
        return RS_OK;
    rs_json_begin_object(&tree, NULL);
    RS_JSON_EACH (member, rs_json_get(w->job, "config"))
        rs_json_put_value(&tree, member.key, member.value);
    rs_json_put_integer(&tree, "world_size", w->ranks);
    rs_json_end_object(&tree);
    RS_TRY(rs_json_tree(&config, &tree, w->err));
    RS_TRY(name_in(&name, w, RS_VERL_IN_ROLE, RS_VERL_CONFIG));
    RS_TRY(rs_plan_add_file(&file, target, name, w->err));
    rs_json_writer json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 1};
    rs_json_put_value(&json, NULL, config);
    return RS_OK;
}

/* verl takes its step from the name of the folder. */
static rs_status report(verl_writer *w) {
    rs_plan *target = w->target;
    rs_notes *notes = &target->report.notes;
    rs_text *text = &target->report.resume_with;
    const char *path = target->metadata.path;
    rs_label step;
    snprintf(step.text, sizeof step.text, RS_VERL_STEP "%" PRId64, w->global_step);
    rs_text_printf(text, "trainer.resume_mode=%s=",
                   job_is(w, "is_run") ? "auto trainer.default_local_dir"
                                       : "resume_path trainer.resume_from_path");
    bool is_role = !job_is(w, "is_run") && !job_is(w, "has_role");
    if (is_role && rs_matches_any("*/actor */" RS_VERL_CRITIC, path, 0))
        RS_TRY(rs_path_parent(&path, path, target->scratch, w->err));
    rs_text_shell_word(text, path);
    rs_text_printf(text, "  # on %d rank(s), with ", w->ranks);
    if (w->mesh.replicas > 1)
        rs_text_printf(text, "fsdp_size=%d and ", w->mesh.sharding);
    rs_text_printf(text, "strategy=%s", w->is_fsdp1 ? "fsdp" : "fsdp2");
    if (!job_is(w, "is_run") && !rs_ends_with(path, step.text))
        RS_TRY(rs_note_action(notes, w->err,
                              "put this folder where verl looks for it, as %s%s, and resume from "
                              "that step's folder",
                              step.text,
                              is_role ? "/actor or /critic (SFT: the step's folder)" : ""));
    if (w->plan.groups.count == 0)
        RS_TRY(rs_note_action(notes, w->err, "give the job checkpoint.load_contents=[model]"));
    if (rs_metadata_state(target->source, RS_VERL_CRITIC) && !target->is_export &&
        !rs_plan_keeps(target, RS_VERL_CRITIC))
        RS_TRY(rs_note_action(notes, w->err, "convert the critic's folder to %s/%s" RS_VERL_CRITIC,
                              target->metadata.path, w->folders.prefixes[RS_VERL_IN_STEP]));
    if (!rs_mesh_is_made_on_load(&w->mesh) || (w->is_fsdp1 && w->mesh.sharding == 1))
        return RS_OK;
    return rs_note(notes, w->err,
                   "these files make their device mesh as they load, so only a job's ranks can "
                   "open them; --to hf does the work of verl's model_merger");
}

/* ---- The format's hooks. ---- */

/* verl's count follows the source's, unless another tool has trained the model since. */
static int64_t global_step_of(const verl_writer *w) {
    const rs_metadata *source = w->target->source;
    int64_t step = RS_UNKNOWN;
    int64_t count = source->run.step;
    if (rs_json_integer(&step, rs_json_get(w->own, "step")) && step == source->run.step)
        rs_json_integer(&count, rs_json_get(w->own, "global_step"));
    return count > 0 ? count : 0;
}

rs_status rs_verl_plan_layout(rs_plan *target, rs_error *err) {
    rs_topology *topology = &target->metadata.layout.topology;
    verl_writer *w;
    int64_t version = 2;
    RS_NEW(w, 1, target->scratch, err);
    target->format_state = w;
    *w = (verl_writer){.target = target,
                       .job = rs_json_get(target->reference->run.by_format, RS_VERL_FORMAT),
                       .own = rs_json_get(target->source->run.by_format, RS_VERL_FORMAT),
                       .err = err};
    if (!w->job)
        return rs_fail(err, RS_EUSAGE,
                       "verl's files depend on the job's version of FSDP and of PyTorch; give one "
                       "of its saves as --like, or start it from an export made with --to hf");
    if (job_is(w, "cuts_other_axes"))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the job of %s cuts some tensors on another axis than the first, which it "
                       "chooses by its number of ranks; export with --to hf",
                       target->reference->path);
    RS_TRY(rs_plan_topology(target, true, err));
    if ((int64_t)topology->dp * topology->sharding > RS_MAX_DEGREE)
        return rs_fail(err, RS_EUSAGE, "dp %d x sharding %d is more than %d ranks", topology->dp,
                       topology->sharding, RS_MAX_DEGREE);
    topology->strategy = topology->sharding > 1 ? RS_STAGE3 : RS_V1;
    target->metadata.layout.scheme = topology->sharding > 1 ? RS_FSDP_SCHEME : NULL;
    rs_json_integer(&version, rs_json_get(rs_json_get(w->job, "config"), RS_VERL_VERSION));
    w->is_fsdp1 = version == 1;
    w->ranks = topology->dp * topology->sharding;
    w->mesh = (rs_mesh){.job = w->job, .replicas = topology->dp, .sharding = topology->sharding};
    w->global_step = global_step_of(w);
    RS_TRY(rs_plan_shards(target, err));
    RS_TRY(rs_torch_plan_weights(&w->plan, target, err));
    w->plan.names_members = true; /* verl gives its optimizer frozen parameters too */
    RS_TRY(rs_torch_plan_optimizer(&w->plan, target, err));
    RS_TRY(check_members(w));
    RS_TRY(order_weights(w));
    return rs_torch_keep_own(&target->metadata, NULL, err);
}

rs_status rs_verl_plan_files(rs_plan *target, rs_error *err) {
    verl_writer *w = target->format_state;
    rs_label step;
    snprintf(step.text, sizeof step.text, RS_VERL_STEP "%" PRId64, w->global_step);
    RS_TRY(rs_verl_name_folders(&w->folders, job_is(w, "is_run") ? step.text : NULL,
                                job_is(w, "has_role"), target->scratch, err));
    for (int rank = 0; rank < w->ranks; rank++) {
        RS_TRY_IN_SCRATCH(scratch, put_model(w, rank, &scratch));
        if (w->plan.groups.count > 0)
            RS_TRY_IN_SCRATCH(scratch, put_optimizer(w, rank, &scratch));
    }
    RS_TRY(plan_configs(w));
    RS_TRY(plan_attachments(w));
    RS_TRY(rs_tree_check_masters(target, err));
    return report(w);
}
