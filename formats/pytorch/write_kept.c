/* Writing the source's own tree again, and the entries of it that are in no slot. */
#include "writer.h"

#include "checkpoint/losses.h"

/* Whether the target has the slot that a tensor of the tree was read into. */
static bool find_slot(size_t *shard, int *slot, const rs_tree_writer *w,
                      const json_object *tensor) {
    const rs_model *model = &w->target->metadata.model;
    size_t param = rs_map_get(&model->by_name, string_of(tensor, "param", ""));
    *shard = param == RS_NONE ? RS_NONE : w->shards[param];
    *slot = rs_model_find_slot(model, string_of(tensor, "slot", ""));
    return *shard != RS_NONE && *slot >= 0 && rs_param_has(&model->params.items[param], *slot);
}

/* The source's tree is kept if its keys are exactly the target's tensors, which a change of dialect
 * can end. --like, another kernel and --drop step-counts also need a new tree. */
rs_status rs_tree_check_kept(rs_tree_writer *w) {
    const rs_plan *target = w->target;
    const rs_model *model = &target->metadata.model;
    bool is_trained = rs_model_is_trained(model);
    unsigned *held; /* by shard: a bit for each slot */
    RS_NEW(held, target->metadata.layout.shards.count, w->scratch, w->err);
    RS_NEW(w->shards, model->params.count, w->scratch, w->err);
    for (size_t param = 0; param < model->params.count; param++)
        w->shards[param] = RS_NONE;
    RS_EACH (weight, w->plan.weights)
        w->shards[target->metadata.layout.shards.items[weight->shard].boxes.items[0].param] =
            weight->shard;

    const char *dialect = target->metadata.layout.dialect;
    w->keeps_tree =
        w->tree && w->tree == w->job && rs_same(string_of(w->tree, "dialect", dialect), dialect);
    RS_JSON_EACH (tensor, rs_json_get(w->tree, "tensors")) {
        size_t shard;
        int slot;
        if (find_slot(&shard, &slot, w, tensor.value))
            held[shard] |= 1U << slot;
        else if (slot == RS_WEIGHT ||
                 (is_trained && !rs_same(string_of(tensor.value, "slot", ""), RS_EMA)))
            w->keeps_tree = false;
    }
    RS_EACH (weight, w->plan.weights)
        for (int slot = 0; slot < model->slot_count; slot++)
            if (slot == RS_WEIGHT ||
                rs_torch_slot_key(rs_plan_param(target, weight->shard), model, slot))
                w->keeps_tree &= held[weight->shard] >> slot & 1;
    if (!is_trained)
        return RS_OK;

    rs_choice fused = target->request->settings.fused;
    const json_object *groups = target->source->run.groups;
    for (size_t i = 0; fused != RS_UNSET && i < rs_json_length(groups); i++)
        if (rs_json_is_true(rs_json_get(rs_json_at(groups, i), "fused")) != (fused == RS_YES))
            w->keeps_tree = false;
    w->keeps_tree &= rs_plan_keeps(target, RS_TREE_STEP_COUNTS);
    return RS_OK;
}

rs_status rs_tree_put_kept(rs_tree_writer *w) {
    RS_JSON_EACH (tensor, rs_json_get(w->tree, "tensors")) {
        size_t shard;
        int slot;
        const char *key;
        if (!find_slot(&shard, &slot, w, tensor.value))
            continue;
        size_t part =
            rs_profile_part(w->profile, slot == RS_WEIGHT ? RS_PART_MODEL : RS_PART_OPTIMIZER);
        RS_TRY(rs_tree_keep_key(&key, w, tensor, slot == RS_WEIGHT ? "model" : "optimizer", part));
        RS_TRY(rs_tree_put_tensor(w, shard, slot));
    }
    return RS_OK;
}

/* The run state may still list state that an earlier conversion dropped. */
bool rs_tree_keeps_state(const rs_plan *target, const char *name) {
    return rs_metadata_state(target->source, name) && rs_plan_keeps(target, name);
}

static bool is_wanted(const rs_tree_writer *w, rs_json_member entry) {
    const char *state = string_of(entry.value, "state", NULL);
    const char *root = string_of(entry.value, "root", NULL);
    if (rs_same(root, "optimizer") && !w->keeps_tree)
        return false;
    if (rs_map_get(&w->written, entry.key) != RS_NONE)
        return false;
    if (rs_same(state, RS_TREE_STEP_COUNTS))
        return !w->target->drops_training;
    if (rs_same(root, "model")) /* which even a job that loads only the weights asks for */
        return !(state && rs_request_drops(w->target->request, state)) &&
               (w->kept || rs_json_get(entry.value, "archive") ||
                rs_json_get(entry.value, "same_as"));
    return state ? rs_tree_keeps_state(w->target, state) : !w->target->drops_training;
}

/* The part that takes an entry of the source, or RS_NONE. A tool reads no other job's entries. */
static size_t part_for(const rs_tree_writer *w, const char *root, size_t old_part) {
    if (root)
        return rs_profile_part(w->profile,
                               rs_same(root, "model") ? RS_PART_MODEL : RS_PART_OPTIMIZER);
    if (rs_tree_has_source_profile(w))
        return w->profile->parts[old_part].container ? old_part : RS_NONE;
    return w->profile->tool ? RS_NONE : rs_profile_part(w->profile, RS_PART_REST);
}

static rs_status put_other(rs_tree_writer *w, const json_object *others, rs_json_member entry) {
    const char *root = string_of(entry.value, "root", NULL);
    const rs_extra_state *state =
        rs_metadata_state(w->target->source, string_of(entry.value, "state", ""));
    const char *key;
    int64_t old_part = 0;
    rs_json_integer(&old_part, rs_json_get(entry.value, "part"));
    old_part = old_part > 0 && old_part < RS_MOST_PARTS ? old_part : 0;
    size_t part = part_for(w, root, old_part);
    /* torchtitan's releases have different data loaders. */
    if (w->tool == &rs_tool_torchtitan && !root && !rs_tree_is_per_rank(entry.key) &&
        !rs_json_get(rs_json_get(w->job, "others"), entry.key))
        part = RS_NONE;
    if (part != RS_NONE && w->profile->parts[part].container == RS_IN_DCP) {
        RS_TRY(rs_tree_keep_key(&key, w, entry, root, part));
        return rs_dcp_put_kept(&w->out->dcp, key, others, entry.key,
                               w->kept ? &w->kept->large : NULL, w->err);
    }
    const rs_profile *old =
        rs_profile_named(w->profile->format, string_of(w->tree, "profile", NULL));
    const rs_torch_archive *archive = w->kept ? &w->kept->archives[old_part] : NULL;
    const rs_py *value =
        archive ? rs_state_seek(&w->cursor, archive->root, rs_json_get(entry.value, "path"),
                                old->parts[old_part].mount)
                : NULL;
    if (value && part != RS_NONE && w->profile->parts[part].container == RS_IN_ARCHIVE) {
        RS_TRY(rs_tree_keep_key(&key, w, entry, root, part));
        rs_state_put_copy(w->out, archive, value);
        return RS_OK;
    }
    if (!state || (w->tool && state->format && strstr(state->format, w->tool->name)))
        return RS_OK; /* a count, a buffer that the model rebuilds, or what the tool makes again */
    return rs_plan_lose(w->target, state->name, w->err, "%s", state->what);
}

/* Where the job of --like keeps the step beside its optimizer, that entry gets the source's.
 * torchtitan gets its schedule too. */
static rs_status put_job_steps(rs_tree_writer *w) {
    size_t part = rs_profile_part(w->profile, RS_PART_REST);
    int64_t step = w->target->metadata.run.step;
    RS_JSON_EACH (entry, rs_json_get(w->job, "others")) {
        rs_text value = {.arena = w->scratch};
        bool is_made = rs_json_get(entry.value, "counts");
        if (step == RS_UNKNOWN || part == RS_NONE || rs_map_get(&w->written, entry.key) != RS_NONE)
            continue;
        if (is_made)
            rs_pickle_integer(&value, step);
        else if (w->tool == &rs_tool_torchtitan)
            RS_TRY(
                rs_torchtitan_make_entry(&is_made, &value, entry.key, w->target, &w->plan, w->err));
        if (!is_made)
            continue;
        RS_TRY(rs_tree_name_entry(w, part, entry.key, rs_json_get(entry.value, "path")));
        RS_TRY(rs_state_put_pickled(w->out, &value, w->err));
    }
    return RS_OK;
}

rs_status rs_tree_put_others(rs_tree_writer *w) {
    const json_object *others = rs_json_get(w->tree, "others");
    RS_JSON_EACH (entry, others)
        if (is_wanted(w, entry))
            RS_TRY(put_other(w, others, entry));
    return put_job_steps(w);
}
