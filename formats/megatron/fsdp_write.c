/* Writing fsdp_dtensor, which fsdp.c describes. Its keys depend on the job's modules and optimizer
 * but not on its ranks, so they are those that the source or --like had. */
#include "checkpoint/attachments.h"
#include "write.h"

typedef struct state_path {
    const char *words[RS_DEEPEST_PATH];
    int count;
} state_path;

static rs_py *groups_of(const rs_py *state, int optimizer) {
    const rs_py *chain = rs_py_get(state, "optimizer");
    return rs_py_get(rs_megatron_inner(rs_megatron_optimizer_at(chain, optimizer)), "param_groups");
}

/* The source's group with weight decay, or the one without. NULL unless there is just one. */
static const rs_py *only_group(const rs_py *state, bool decays) {
    const rs_py *found = NULL;
    for (int optimizer = 0; optimizer < RS_MEGATRON_MOST_OPTIMIZERS; optimizer++) {
        const rs_py *groups = groups_of(state, optimizer);
        for (size_t i = 0; i < rs_py_length(groups); i++) {
            const rs_py *group = rs_py_at(groups, i);
            if (rs_megatron_group_decays(group) != decays)
                continue;
            if (found && rs_megatron_groups_differ(found, group))
                return NULL;
            found = found ? found : group;
        }
    }
    return found;
}

/* Whether a source of another kind has nothing but args, weights and a plain distributed Adam. */
static bool fits_other_job(const rs_megatron_writer *w) {
    const rs_plan *target = w->target;
    const rs_py *state = w->common.root;
    const rs_py *first = rs_megatron_optimizer_at(rs_py_get(state, "optimizer"), 0);
    RS_JSON_EACH (object, rs_json_get(w->index, "objects")) {
        const char *name = rs_json_string(rs_json_at(object.value, 2));
        if (name && rs_plan_keeps(target, name))
            return false;
    }
    if (rs_py_is_none(rs_py_get(state, "args")) || rs_megatron_is_rerunning(state))
        return false;
    if (target->drops_training || !first)
        return true;
    return rs_py_get(first, "param_state_sharding_type") && only_group(state, true) &&
           only_group(state, false) && rs_py_length(w->job_groups) > 0 &&
           !rs_metadata_state(target->source, "scaler") && !target->metadata.holds_remainders;
}

rs_status rs_megatron_choose_fsdp(rs_megatron_writer *w) {
    const rs_metadata *like = w->target->reference;
    const rs_attachment *index = rs_metadata_attachment(like, RS_MEGATRON_KEPT RS_MEGATRON_INDEX);
    const rs_attachment *common = rs_metadata_attachment(like, RS_MEGATRON_KEPT RS_MEGATRON_COMMON);
    rs_torch_archive archive;
    json_object *parsed;
    const char *text;
    if (!w->common.root || w->job.pp > 1)
        return RS_OK;
    w->fsdp = rs_json_get(w->index, RS_MEGATRON_FSDP);
    if (w->fsdp || !index || !common)
        return RS_OK;
    RS_TRY(rs_attachment_read(&text, index, w->scratch, w->err));
    RS_TRY(rs_json_parse(&parsed, text, index->file->size, w->scratch, w->err));
    RS_TRY(rs_torch_load_file(&archive, common->file, w->scratch, w->err));
    w->job_groups = groups_of(archive.root, 0);
    w->fsdp = fits_other_job(w) ? rs_json_get(parsed, RS_MEGATRON_FSDP) : NULL;
    return RS_OK;
}

/* Gives the key of a path, and records the path for readers that rebuild the nested dict. */
static rs_status add_path(const char **key, rs_megatron_writer *w, const state_path *path) {
    rs_text text = {.arena = w->scratch};
    for (int i = 0; i < path->count; i++)
        rs_text_printf(&text, "%s%s", i > 0 ? "." : "", path->words[i]);
    RS_TRY(rs_text_check(&text, w->err));
    *key = rs_text_string(&text);
    rs_pickle_string(&w->dcp.paths, *key);
    rs_pickle_begin_tuple(&w->dcp.paths);
    for (int i = 0; i < path->count; i++)
        rs_pickle_string(&w->dcp.paths, path->words[i]);
    rs_pickle_end_tuple(&w->dcp.paths);
    return RS_OK;
}

/* ---- Tensors. ---- */

/* The whole of a shard, or its gate or up projection. Norms may be under their other name. */
static rs_status find_box(rs_dcp_box *out, rs_megatron_writer *w, const rs_map *by_name,
                          const char *key) {
    const rs_shard *shards = w->target->metadata.layout.shards.items;
    rs_megatron_fsdp_name parsed;
    rs_megatron_norm norm;
    RS_TRY(rs_megatron_parse_fsdp_key(&parsed, key ? key : "", w->scratch, w->err));
    RS_TRY(rs_megatron_find_norm(&norm, parsed.name, w->scratch, w->err));
    size_t shard = rs_map_get(by_name, parsed.name);
    if (shard == RS_NONE && norm.other)
        shard = rs_map_get(by_name, norm.other);
    if (shard == RS_NONE || shards[shard].shape.dims[0] % parsed.halves != 0)
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "the job of %s has '%s', which the converted model lacks; to write "
                       "torch_dist, give --fully-reshardable",
                       w->target->reference->path, parsed.name);
    *out = (rs_dcp_box){.shard = shard, .shape = shards[shard].shape};
    out->origin.ndim = out->shape.ndim;
    out->shape.dims[0] /= parsed.halves;
    out->begin = parsed.half * rs_shape_elements(&out->shape);
    return RS_OK;
}

/* Each file has some of a matrix's rows, so that a rank need not read them all. */
static rs_status put_tensor(rs_megatron_writer *w, const state_path *path, rs_dcp_box whole,
                            int slot) {
    const rs_param *param = rs_plan_param(w->target, whole.shard);
    uint64_t rows = whole.shape.dims[0];
    uint64_t parts = whole.shape.ndim > 1 ? rs_max(rs_min(rows, (uint64_t)w->dcp.files), 1) : 1;
    const char *key;
    if (!rs_param_has(param, slot))
        return RS_OK;
    RS_TRY(add_path(&key, w, path));
    rs_dcp_begin_tensor(&w->dcp, key, param->slots[slot].dtype, &whole.shape);
    rs_dcp_box box = whole;
    box.slot = slot;
    for (uint64_t part = 0; part < parts; part++) {
        box.file = (int)part;
        box.shape.dims[0] = rows / parts + (part < rows % parts);
        RS_TRY(rs_dcp_put_chunk(&w->dcp, key, &box, w->err));
        box.origin.dims[0] += box.shape.dims[0];
        box.begin += rs_shape_elements(&box.shape);
    }
    rs_dcp_end_tensor(&w->dcp);
    return RS_OK;
}

static rs_status put_state(rs_megatron_writer *w, const rs_map *by_name, const char *name) {
    state_path path = {{"optimizer", "state", name, "step"}, 4};
    union {
        float real;
        uint32_t bits;
    } step = {(float)w->target->metadata.run.step};
    rs_dcp_box whole;
    const char *key;
    RS_TRY(find_box(&whole, w, by_name, name));
    if (rs_json_is_true(rs_json_get(w->fsdp, "has_state_steps"))) {
        RS_TRY(add_path(&key, w, &path));
        RS_TRY(rs_dcp_put_scalar(&w->dcp, key, RS_F32, step.bits, w->err));
    }
    for (int slot = RS_MOMENT1; slot <= RS_MOMENT2; slot++) {
        path.words[3] = rs_megatron_state_keys[slot - RS_MASTER];
        RS_TRY(put_tensor(w, &path, whole, slot));
    }
    return RS_OK;
}

/* The job's keys must name both halves of every shard, or of every trained one for the states. */
static rs_status check_keys(rs_megatron_writer *w, const rs_map *by_name, const json_object *keys,
                            int slot) {
    const rs_layout *layout = &w->target->metadata.layout;
    uint64_t *named;
    RS_NEW(named, layout->shards.count, w->scratch, w->err);
    for (size_t i = 0; i < rs_json_length(keys); i++) {
        rs_dcp_box box;
        RS_TRY(find_box(&box, w, by_name, rs_json_string(rs_json_at(keys, i))));
        named[box.shard] += rs_shape_elements(&box.shape);
    }
    RS_EACH (shard, layout->shards) {
        size_t index = shard - layout->shards.items;
        bool is_held = rs_param_has(rs_plan_param(w->target, index), slot);
        if (!shard->is_alias && named[index] != is_held * rs_shape_elements(&shard->shape))
            return rs_fail(w->err, RS_EUNSUPPORTED,
                           "%s and the job of %s differ in having %s'%s'; to write torch_dist, "
                           "give --fully-reshardable",
                           w->target->source->path, w->target->reference->path,
                           slot == RS_WEIGHT ? "" : "Adam's moments for ", shard->name);
    }
    return RS_OK;
}

/* A parameter that has a master is saved as that alone. */
rs_status rs_megatron_put_fsdp_tensors(rs_megatron_writer *w) {
    const rs_layout *layout = &w->target->metadata.layout;
    const json_object *weights = rs_json_get(w->fsdp, "weights");
    const json_object *states = w->is_distributed ? rs_json_get(w->fsdp, "states") : NULL;
    rs_map by_name = {0};
    RS_EACH (shard, layout->shards)
        RS_TRY(rs_map_put(&by_name, shard->name, shard - layout->shards.items, w->scratch, w->err));
    RS_TRY(check_keys(w, &by_name, weights, RS_WEIGHT));
    if (states)
        RS_TRY(check_keys(w, &by_name, states, RS_MOMENT2));
    for (size_t i = 0; i < rs_json_length(weights); i++) {
        state_path path = {{"model", rs_json_string(rs_json_at(weights, i))}, 2};
        rs_dcp_box whole;
        RS_TRY(find_box(&whole, w, &by_name, path.words[1]));
        bool has_master = rs_param_has(rs_plan_param(w->target, whole.shard), RS_MASTER);
        RS_TRY(put_tensor(w, &path, whole, has_master ? RS_MASTER : RS_WEIGHT));
    }
    for (size_t i = 0; i < rs_json_length(states); i++)
        RS_TRY(put_state(w, &by_name, rs_json_string(rs_json_at(states, i))));
    return RS_OK;
}

/* ---- The common state. ---- */

static rs_status put_item(rs_megatron_writer *w, const char *key, const rs_py *value,
                          rs_arena *scratch) {
    uint64_t start = rs_file_plan_size(rs_dcp_file_plan(&w->dcp, 0));
    rs_torch_writer item = rs_torch_begin(w->target, w->dcp.first_file, scratch);
    RS_TRY(rs_torch_copy(&item, &w->common, value, w->err));
    RS_TRY(rs_torch_finish(&item, w->err));
    rs_dcp_record(&w->dcp, key, NULL, start);
    return RS_OK;
}

/* As DCP flattens a value: each member of a dict is an item of its own. */
static rs_status put_flattened(rs_megatron_writer *w, state_path path, const rs_py *value) {
    bool is_opened = value->kind == RS_PY_DICT && path.count < RS_DEEPEST_PATH;
    const char *key;
    for (size_t i = 0; is_opened && i < rs_py_length(value); i++)
        is_opened = rs_py_string(rs_py_key_at(value, i)) != NULL;
    if (!is_opened) {
        RS_TRY(add_path(&key, w, &path));
        RS_TRY_IN_SCRATCH(scratch, put_item(w, key, value, &scratch));
        return RS_OK;
    }
    path.count++;
    for (size_t i = 0; i < rs_py_length(value); i++) {
        path.words[path.count - 1] = rs_py_string(rs_py_key_at(value, i));
        RS_TRY(put_flattened(w, path, rs_py_at(value, i)));
    }
    return RS_OK;
}

/* A group of --like has the members that its job asks for, and gets the source's values. */
static rs_status take_settings(rs_megatron_writer *w, rs_py *group) {
    const rs_py *own = only_group(w->common.root, rs_megatron_group_decays(group));
    rs_py step = {.kind = RS_PY_INT, .integer = w->target->metadata.run.step};
    for (size_t i = 0; i < rs_py_length(group); i++) {
        const char *key = rs_py_string(rs_py_key_at(group, i));
        if (key && rs_py_get(own, key))
            RS_TRY(rs_py_set(group, key, *rs_py_get(own, key), w->scratch, w->err));
    }
    return rs_py_set(group, "step", step, w->scratch, w->err);
}

static rs_status put_groups(rs_megatron_writer *w) {
    const rs_py *groups = w->job_groups ? w->job_groups : groups_of(w->common.root, 0);
    RS_JSON_EACH (member, rs_json_get(w->fsdp, "groups")) {
        state_path path = {{"optimizer", RS_MEGATRON_FSDP_GROUPS, member.key}, 3};
        rs_py is_expert = {.kind = RS_PY_BOOL,
                           .integer = w->has_expert_optimizer && strstr(member.key, ".experts.")};
        int64_t index = -1;
        rs_json_integer(&index, member.value);
        rs_py *group = rs_py_at(groups, (size_t)index);
        if (!group || group->kind != RS_PY_DICT)
            return rs_fail(w->err, RS_ECORRUPT, "%s has no parameter group for '%s'",
                           w->target->source->path, member.key);
        if (w->job_groups)
            RS_TRY(take_settings(w, group));
        if (!rs_json_is_true(rs_json_get(w->fsdp, "has_group_steps")))
            rs_py_remove(group, "step");
        RS_TRY(rs_py_set(group, "is_expert_parallel", is_expert, w->scratch, w->err));
        RS_TRY(put_flattened(w, path, group));
    }
    return RS_OK;
}

rs_status rs_megatron_put_fsdp_common(rs_megatron_writer *w) {
    rs_py *state = w->common.root;
    if (w->is_distributed)
        RS_TRY(put_groups(w));
    rs_py_remove(state, "optimizer");
    rs_py_remove(state, "content_metadata");
    rs_py_remove(state, RS_MEGATRON_RERUN);
    return put_flattened(w, (state_path){0}, state);
}
