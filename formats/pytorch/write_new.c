/* Writing a new tree, with the entries of get_state_dict or of an optimizer's state_dict. */
#include "writer.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"

#include <math.h>

static rs_status put_slot(rs_tree_writer *w, const char *root, rs_key_path at, size_t shard,
                          int slot) {
    const char *key;
    RS_TRY(rs_tree_make_key(&key, w, root, at));
    return rs_tree_put_tensor(w, shard, slot);
}

/* A parameter that never had a gradient has no state at all. */
static rs_status put_state(rs_tree_writer *w, size_t shard) {
    const rs_metadata *metadata = &w->target->metadata;
    rs_key_path at = {.section = "state",
                      .number = w->numbers ? w->numbers[shard] : -1,
                      .name = metadata->layout.shards.items[shard].name};
    bool is_counted = false;
    for (int slot = 0; slot < metadata->model.slot_count; slot++) {
        at.leaf = rs_torch_slot_key(rs_plan_param(w->target, shard), &metadata->model, slot);
        if (at.leaf)
            RS_TRY(put_slot(w, w->optimizer, at, shard, slot));
        w->has_state |= at.leaf != NULL;
        is_counted |= rs_torch_is_counted(at.leaf);
    }
    if (!is_counted)
        return RS_OK;
    float step = (float)rs_torch_step_of(&w->plan, w->target, shard);
    uint64_t bits = 0;
    const char *key;
    memcpy(&bits, &step, sizeof step);
    at.leaf = "step";
    RS_TRY(rs_tree_make_key(&key, w, w->optimizer, at));
    return rs_state_put_scalar(w->out, RS_F32, bits, w->err);
}

static rs_status put_setting(rs_tree_writer *w, rs_key_path at, const rs_text *value) {
    const char *key;
    RS_TRY(rs_tree_make_key(&key, w, w->optimizer, at));
    return rs_state_put_pickled(w->out, value, w->err);
}

static rs_status put_settings(rs_tree_writer *w, rs_key_path at, const json_object *settings) {
    RS_JSON_EACH (setting, settings) {
        rs_text value = {.arena = w->scratch};
        at.leaf = setting.key;
        RS_TRY(rs_pickle_json(&value, setting.value, w->err));
        RS_TRY(put_setting(w, at, &value));
    }
    return RS_OK;
}

static void pickle_names(rs_text *pickle, const rs_tree_writer *w, const rs_torch_group *group) {
    rs_pickle_begin_list(pickle);
    RS_EACH (shard, group->shards) {
        if (w->numbers)
            rs_pickle_integer(pickle, w->numbers[*shard]);
        else
            rs_pickle_string(pickle, w->target->metadata.layout.shards.items[*shard].name);
    }
    rs_pickle_end_list(pickle);
}

static rs_status put_group(rs_tree_writer *w, const rs_torch_group *group, int64_t number) {
    if (job_is(w, "flat")) {
        RS_EACH (shard, group->shards) {
            const char *name = w->target->metadata.layout.shards.items[*shard].name;
            RS_TRY(put_settings(
                w, (rs_key_path){.section = "param_groups", .number = -1, .name = name},
                group->settings));
        }
        return RS_OK;
    }
    rs_key_path at = {.section = "param_groups", .number = number, .leaf = "params"};
    rs_text names = {.arena = w->scratch};
    pickle_names(&names, w, group);
    RS_TRY(put_settings(w, at, group->settings));
    return put_setting(w, at, &names);
}

/* A job with several optimizers has a root for each, or lets get_state_dict join them. */
static const char *root_of(const rs_tree_writer *w, const rs_torch_group *group,
                           const char *first_root) {
    const char *root =
        rs_json_string(rs_json_at(rs_json_get(w->job, "optimizers"), group->instance));
    return root && group->instance > 0 ? root : first_root;
}

static rs_status put_listed_groups(rs_tree_writer *w, const char *first_root) {
    rs_text list = {.arena = w->scratch};
    rs_pickle_begin_list(&list);
    RS_EACH (group, w->plan.groups) {
        if (!rs_same(root_of(w, group, first_root), w->optimizer))
            continue;
        rs_pickle_begin_dict(&list);
        RS_TRY(rs_pickle_members(&list, group->settings, w->err));
        rs_pickle_string(&list, "params");
        pickle_names(&list, w, group);
        rs_pickle_end_dict(&list);
    }
    rs_pickle_end_list(&list);
    return put_setting(w, (rs_key_path){.section = "param_groups", .number = -1}, &list);
}

/* Writes the groups and the state of the optimizer whose root is w->optimizer. */
static rs_status put_optimizer(rs_tree_writer *w, const char *first_root) {
    bool is_pickled = rs_profile_container(w->profile, RS_PART_OPTIMIZER) != RS_IN_DCP;
    bool is_listed = is_pickled || job_is(w, "listed");
    size_t keys = w->written.count;
    int64_t groups = 0;
    int64_t members = 0;
    RS_EACH (group, w->plan.groups) {
        if (!rs_same(root_of(w, group, first_root), w->optimizer))
            continue;
        RS_EACH (shard, group->shards) {
            if (w->numbers)
                w->numbers[*shard] = members++;
            RS_TRY(put_state(w, *shard));
        }
        if (!is_listed)
            RS_TRY(put_group(w, group, groups++));
    }
    if (is_pickled && w->written.count == keys) { /* load_state_dict needs the key */
        rs_text empty = {.arena = w->scratch};
        rs_pickle_begin_dict(&empty);
        rs_pickle_end_dict(&empty);
        RS_TRY(put_setting(w, (rs_key_path){.section = "state", .number = -1}, &empty));
    }
    return is_listed ? put_listed_groups(w, first_root) : RS_OK;
}

static rs_status put_optimizers(rs_tree_writer *w) {
    const json_object *recorded = rs_json_get(w->job, "by_position");
    const char *first_root = w->optimizer;
    rs_map roots = {0};
    if (recorded ? rs_json_is_true(recorded) : w->profile->is_by_position)
        RS_NEW(w->numbers, w->target->metadata.layout.shards.count, w->scratch, w->err);
    RS_EACH (group, w->plan.groups) {
        w->optimizer = root_of(w, group, first_root);
        if (rs_map_get(&roots, w->optimizer) != RS_NONE)
            continue;
        RS_TRY(rs_map_put(&roots, w->optimizer, 0, w->scratch, w->err));
        RS_TRY(put_optimizer(w, first_root));
    }
    w->optimizer = first_root;
    if (!w->numbers || w->plan.groups.count == 0 || recorded)
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "give the job's optimizer the same %zu group(s) in the same order, as it "
                          "loads its state by position; --like takes them from the job",
                          w->plan.groups.count);
}

rs_status rs_tree_put_new(rs_tree_writer *w) {
    /* Only the source's own tree has a place for optimizer state that is not in slots. */
    static const char *const unplaced[] = {RS_STATE_OPTIMIZER, RS_TREE_STEP_COUNTS};
    for (size_t i = 0; i < RS_COUNT(unplaced); i++) {
        const rs_extra_state *state = rs_metadata_state(w->target->source, unplaced[i]);
        if (state && rs_same(state->format, w->profile->format) &&
            rs_plan_keeps(w->target, unplaced[i]))
            RS_TRY(rs_plan_lose(w->target, unplaced[i], w->err, "%s, which cannot get other keys",
                                state->what));
    }
    RS_TRY(rs_torch_plan_optimizer(&w->plan, w->target, w->err));
    /* save_pretrained stores a tied weight once. */
    bool has_aliases = rs_profile_container(w->profile, RS_PART_MODEL) != RS_IN_SAFETENSORS;
    bool is_saved_by_peft =
        w->profile->tool == &rs_tool_trainer && rs_model_lacks_base(&w->target->metadata.model);
    RS_EACH (weight, w->plan.weights) {
        const char *name = weight->name;
        if (is_saved_by_peft)
            RS_TRY(rs_adapter_saved_name(&name, name, w->scratch, w->err));
        if (has_aliases || !weight->is_alias)
            RS_TRY(put_slot(w, w->model, (rs_key_path){.number = -1, .name = name}, weight->shard,
                            RS_WEIGHT));
    }
    RS_TRY(put_optimizers(w));
    int average = rs_model_find_slot(&w->target->metadata.model, RS_EMA);
    RS_EACH (weight, w->plan.weights)
        if (w->average && rs_param_has(rs_plan_param(w->target, weight->shard), average))
            RS_TRY(put_slot(w, w->average, (rs_key_path){.number = -1, .name = weight->name},
                            weight->shard, average));
    if (w->plan.groups.count == 0)
        return RS_OK;
    if (!w->has_state)
        return rs_note_action(&w->target->report.notes, w->err,
                              "the optimizer has taken no step, so load only the model's state");
    if (!isnan(w->target->metadata.run.learning_rate))
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "if the job has a scheduler, convert with its peak rate as --settings "
                          "lr=X: the source does not tell, and dcp.load asks for initial_lr");
}
