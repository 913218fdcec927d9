/* Writing a DeepSpeed job's model files. */
#include "write.h"

#define UNIVERSAL_VERSION 0.4

static const char *shard_name(const rs_zero_writer *w, size_t shard) {
    return w->target->metadata.layout.shards.items[shard].name;
}

/* Whether a shard is one of the module's buffers. Other formats do not tell those from frozen
 * parameters, so without DeepSpeed's list the type and the name decide. */
static bool is_buffer(const rs_zero_writer *w, size_t shard) {
    static const char *const usual[] = {"running_mean", "running_var", "inv_freq"};
    const rs_param *param = rs_plan_param(w->target, shard);
    const json_object *job = w->plan.job ? w->plan.job : w->own;
    const json_object *listed = rs_json_get(rs_json_get(job, "model_file"), "buffer_names");
    if (rs_param_is_trained(param))
        return false;
    bool is_guessed = !listed && param->is_opaque;
    bool is_one = is_guessed && !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype);
    is_one |= !listed && w->target->metadata.layout.shards.items[shard].is_buffer;
    for (size_t i = 0; i < RS_COUNT(usual) && is_guessed; i++)
        is_one |= rs_ends_with(param->name, usual[i]);
    return is_one || rs_json_has_string(listed, shard_name(w, shard));
}

static bool is_frozen(const rs_zero_writer *w, const rs_torch_weight *weight) {
    return !weight->is_alias && !rs_param_is_trained(rs_plan_param(w->target, weight->shard)) &&
           !is_buffer(w, weight->shard);
}

/* Whether a ZeRO-2 source has a parameter that requires a gradient but is not in the optimizer. The
 * engine lists it neither as trained nor as frozen. */
static bool is_unlisted(const rs_zero_writer *w, const rs_torch_weight *weight) {
    const rs_py *shapes = rs_py_get(w->model, "frozen_param_shapes");
    return w->old_stage == 2 && !rs_py_is_none(shapes) && is_frozen(w, weight) &&
           rs_py_get(rs_py_get(w->model, "module"), weight->name) &&
           !rs_py_get(shapes, weight->name);
}

/* In stage 3 a fragment is the only place for the values of a parameter that is not trained. */
static bool has_fragment(const rs_zero_writer *w, const rs_torch_weight *weight) {
    return is_frozen(w, weight) && (w->stage == 3 || !is_unlisted(w, weight));
}

rs_status rs_zero_note_unlisted(const rs_zero_writer *w) {
    const char *first = NULL;
    size_t count = 0;
    RS_EACH (weight, w->plan.weights)
        if (w->stage == 3 && is_unlisted(w, weight) && count++ == 0)
            first = weight->name;
    if (count == 0)
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "set requires_grad=False on the %zu parameter(s) outside the optimizer, "
                          "such as '%s', or ZeRO-3 will not load them",
                          count, first);
}

/* ---- The module. ---- */

/* Writes a whole weight. Tied weights share a storage, as do a frozen weight and its fragment. */
static rs_status put_whole(rs_zero_file *file, size_t shard) {
    const rs_shape *shape = &file->w->target->metadata.layout.shards.items[shard].shape;
    rs_dtype dtype = rs_plan_param(file->w->target, shard)->slots[RS_WEIGHT].dtype;
    if (file->storages[shard]) {
        rs_torch_put_again(&file->out, file->storages[shard] - 1, shape);
        return RS_OK;
    }
    RS_TRY(rs_torch_put_tensor(&file->out, dtype, shape, file->err));
    file->storages[shard] = file->out.storages.count;
    return rs_torch_fill(&file->out, shard, RS_WEIGHT, 0, 0, rs_shape_elements(shape), file->err);
}

/* Writes an entry of the module. In stage 3 a parameter's is an empty placeholder. */
static rs_status put_weight(rs_zero_file *file, const rs_torch_weight *weight) {
    const rs_zero_writer *w = file->w;
    rs_pickle_string(&file->out.pickle, weight->name);
    if (w->stage < 3 || is_buffer(w, weight->shard))
        return put_whole(file, weight->shard);
    rs_dtype dtype = rs_plan_param(w->target, weight->shard)->slots[RS_WEIGHT].dtype;
    return rs_torch_put_tensor(&file->out, dtype, &(rs_shape){.ndim = 1, .dims = {0}}, w->err);
}

/* Whether to copy an entry that is not in the metadata: extra state, a tensor of another type, a
 * buffer that the rules drop, or a placeholder of stage 3 that exclude_frozen_parameters left. */
static bool keeps_entry(const rs_zero_writer *w, const char *name, const rs_py *value) {
    if (rs_zero_is_blank(value))
        return false;
    if (!name || rs_ends_with(name, "_extra_state"))
        return !rs_request_drops(w->target->request, RS_ZERO_EXTRA_STATE);
    bool is_placeholder =
        w->old_stage == 3 && rs_py_get(rs_py_get(w->model, "shared_params"), name);
    return !is_placeholder || w->stage == 3;
}

/* Marks as done the weights in a dict of shapes. A script may have filtered those out of the
 * source's module, and they then stay out. */
static void mark_listed(bool *is_done, const rs_map *weights, const rs_py *shapes) {
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        const char *name = rs_py_string(rs_py_key_at(shapes, i));
        if (name && rs_map_get(weights, name) != RS_NONE)
            is_done[rs_map_get(weights, name)] = true;
    }
}

/* Writes the source's entries in their order, and then the weights that it lacks. */
static rs_status put_module(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    const rs_torch_weight *weights = w->plan.weights.items;
    rs_arena *scratch = file->out.pickle.arena;
    rs_map by_name = {0};
    bool *is_done;
    RS_NEW(is_done, w->plan.weights.count, scratch, w->err);
    RS_EACH (weight, w->plan.weights)
        RS_TRY(rs_map_put(&by_name, weight->name, weight - weights, scratch, w->err));
    RS_TRY(rs_zero_open(file, old));
    for (size_t i = 0; i < rs_py_length(old); i++) {
        const char *name = rs_py_string(rs_py_key_at(old, i));
        size_t index = name ? rs_map_get(&by_name, name) : RS_NONE;
        if (index != RS_NONE) {
            is_done[index] = true;
            RS_TRY(put_weight(file, &weights[index]));
        } else if (keeps_entry(w, name, rs_py_at(old, i))) {
            RS_TRY(rs_zero_copy(file, rs_py_key_at(old, i)));
            RS_TRY(rs_zero_copy(file, rs_py_at(old, i)));
        }
    }
    const rs_py *buffers = rs_py_get(w->model, "param_shapes");
    for (size_t i = 0; i < rs_py_length(buffers) && w->stage > 0; i++)
        mark_listed(is_done, &by_name, rs_py_at(buffers, i));
    if (w->stage == 3 && w->old_stage == 3)
        mark_listed(is_done, &by_name, rs_py_get(w->model, "frozen_param_shapes"));
    RS_EACH (weight, w->plan.weights)
        if (!is_done[weight - weights])
            RS_TRY(put_weight(file, weight));
    return rs_zero_close(file, old);
}

/* ---- Frozen parameters. ---- */

/* Given a dict of fragments, the job looks up each of its frozen parameters there. So a source
 * that was saved without them has None, and so must the target. */
static rs_status choose_fragments(bool *has_them, const rs_zero_writer *w) {
    const rs_py *old = rs_py_get(w->model, "frozen_param_fragments");
    const rs_torch_weight *frozen = NULL;
    RS_EACH (weight, w->plan.weights)
        frozen = !frozen && is_frozen(w, weight) ? weight : frozen;
    bool are_excluded = w->old_stage >= 2 && old && rs_py_is_none(old);
    *has_them = w->stage >= 2 && !are_excluded && (frozen || !rs_py_is_none(old));
    if (w->stage == 2 && w->old_stage == 2 && !old)
        *has_them = false;
    if (!frozen || !are_excluded || w->stage < 3)
        return RS_OK;
    return rs_fail(w->err, RS_EUNSUPPORTED,
                   "%s was saved without its frozen parameters but for '%s', and ZeRO stage 3 "
                   "loads all or none of them; give --strategy stage2",
                   w->target->source->path, frozen->name);
}

static rs_status put_fragments(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    RS_TRY(rs_zero_open(file, old));
    RS_EACH (weight, w->plan.weights) {
        if (!has_fragment(w, weight))
            continue;
        rs_pickle_string(&file->out.pickle, weight->name);
        if (w->stage < 3) {
            RS_TRY(put_whole(file, weight->shard));
            continue;
        }
        uint64_t elements =
            rs_shape_elements(&w->target->metadata.layout.shards.items[weight->shard].shape);
        rs_zero_range range = rs_zero_tensor_range(0, elements, w->ranks, file->rank);
        RS_TRY(rs_torch_put_tensor(
            &file->out, rs_plan_param(w->target, weight->shard)->slots[RS_WEIGHT].dtype,
            &(rs_shape){.ndim = 1, .dims = {rs_divide_up(elements, w->ranks)}}, w->err));
        RS_TRY(rs_torch_fill(&file->out, weight->shard, RS_WEIGHT, 0, range.begin, range.count,
                             w->err));
    }
    return rs_zero_close(file, old);
}

/* ---- Names and shapes. ---- */

static void put_shape(rs_zero_file *file, size_t shard) {
    rs_pickle_string(&file->out.pickle, shard_name(file->w, shard));
    rs_torch_pickle_size(&file->out.pickle,
                         &file->w->target->metadata.layout.shards.items[shard].shape);
}

static rs_status put_trained_shapes(rs_zero_file *file, const rs_py *old) {
    rs_pickle_begin_list(&file->out.pickle);
    RS_EACH (buffer, file->w->buffers) {
        RS_TRY(rs_zero_open(file, rs_py_at(old, 0)));
        RS_EACH (member, buffer->members)
            put_shape(file, member->shard);
        RS_TRY(rs_zero_close(file, rs_py_at(old, 0)));
    }
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

static rs_status put_frozen_shapes(rs_zero_file *file, const rs_py *old) {
    RS_TRY(rs_zero_open(file, old));
    RS_EACH (weight, file->w->plan.weights)
        if (has_fragment(file->w, weight))
            put_shape(file, weight->shard);
    return rs_zero_close(file, old);
}

static rs_status put_ties(rs_zero_file *file, const rs_py *old) {
    RS_TRY(rs_zero_open(file, old));
    RS_EACH (weight, file->w->plan.weights)
        if (weight->is_alias)
            rs_pickle_key_string(&file->out.pickle, weight->name,
                                 shard_name(file->w, weight->shard));
    return rs_zero_close(file, old);
}

static rs_status put_buffer_names(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_list(&file->out.pickle);
    RS_EACH (weight, file->w->plan.weights)
        if (is_buffer(file->w, weight->shard))
            rs_pickle_string(&file->out.pickle, weight->name);
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

/* ---- The file. ---- */

static rs_status put_empty_set(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_call(&file->out.pickle, "__builtin__", "set");
    rs_pickle_end_call(&file->out.pickle);
    return RS_OK;
}

static rs_status put_universal_info(rs_zero_file *file, const rs_py *old) {
    const rs_zero_edit edit = {.key = "universal_checkpoint_version",
                               .change = RS_ZERO_ADD,
                               .value = {.kind = RS_PY_FLOAT, .real = UNIVERSAL_VERSION}};
    return rs_zero_put_dict(file, old, &edit, 1);
}

static bool is_engine_key(const char *key) {
    return !rs_zero_is_client_key(key);
}

/* None takes the place of state that is dropped. */
static rs_zero_change keep_state(const rs_zero_writer *w, const char *name) {
    return rs_plan_keeps(w->target, name) ? RS_ZERO_KEEP : RS_ZERO_UPDATE;
}

/* A Trainer's job may have given its schedule to DeepSpeed, whose loader then needs one. */
static bool makes_schedule(const rs_zero_writer *w) {
    bool is_kept = !rs_py_is_none(rs_py_get(w->model, "lr_scheduler")) &&
                   rs_plan_keeps(w->target, RS_ZERO_SCHEDULER);
    const rs_metadata *job = w->target->reference;
    bool is_in_file =
        rs_same(job->format, "deepspeed") && rs_metadata_attachment(job, "scheduler.pt");
    return w->tool == &rs_tool_trainer && !is_kept && !is_in_file &&
           (!w->tree || job != w->target->source);
}

static rs_status put_schedule(rs_zero_file *file, const rs_py *old) {
    (void)old;
    return rs_schedule_put(&file->out.pickle, file->w->target, &file->w->plan, true, file->err);
}

static rs_status put_engine_entries(rs_zero_file *file, const json_object *recorded) {
    const rs_zero_writer *w = file->w;
    const rs_py *old = w->model;
    int64_t samples = w->target->metadata.run.consumed_samples;
    bool is_unsharded = w->stage == 0 && w->buffers.count > 0;
    bool has_fragments;
    RS_TRY(choose_fragments(&has_fragments, w));
    rs_zero_change if_new = old ? RS_ZERO_KEEP : RS_ZERO_ADD;
    rs_zero_change if_there = old ? RS_ZERO_UPDATE : RS_ZERO_SET;
    rs_zero_change count = w->target->drops_training ? RS_ZERO_SET : RS_ZERO_ADD;
    bool has_ties = w->stage == w->old_stage || !rs_py_is_none(rs_py_get(old, "shared_params"));
    const rs_zero_edit edits[] = {
        {.key = "module", .change = RS_ZERO_SET, .put = put_module},
        {.key = "buffer_names", .change = if_new, .put = put_buffer_names},
        {.key = "optimizer",
         .change = if_there,
         .put = is_unsharded ? rs_zero_put_unsharded : NULL},
        {.key = "param_shapes",
         .change = RS_ZERO_SET,
         .put = w->stage > 0 ? put_trained_shapes : NULL},
        {.key = "frozen_param_shapes",
         .change = has_fragments ? RS_ZERO_SET : if_there,
         .put = has_fragments ? put_frozen_shapes : NULL},
        {.key = "shared_params", .change = has_ties ? RS_ZERO_KEEP : RS_ZERO_SET, .put = put_ties},
        {.key = "frozen_param_fragments",
         .change = has_fragments ? RS_ZERO_SET : if_there,
         .put = has_fragments ? put_fragments : NULL},
        {.key = "lr_scheduler",
         .put = makes_schedule(w) ? put_schedule : NULL,
         .change = makes_schedule(w)                       ? RS_ZERO_SET
                   : old                                   ? keep_state(w, RS_ZERO_SCHEDULER)
                   : rs_json_get(recorded, "lr_scheduler") ? RS_ZERO_KEEP
                                                           : RS_ZERO_ADD},
        {.key = "random_ltd", .change = keep_state(w, RS_ZERO_SCHEDULER)},
        {.key = "data_sampler", .change = keep_state(w, RS_ZERO_SAMPLER)},
        {.key = "sparse_tensor_module_names",
         .change = if_new,
         .put = put_empty_set}, /* needed before 0.20 */
        {.key = "skipped_steps",
         .change = rs_json_get(recorded, "skipped_steps") ? RS_ZERO_KEEP : count,
         .value = rs_zero_integer(0)},
        {.key = "global_steps", .change = count, .value = rs_zero_integer(w->global_steps)},
        {.key = "global_samples",
         .change = samples == RS_UNKNOWN ? RS_ZERO_REMOVE : if_new,
         .value = rs_zero_integer(samples)},
        {.key = "dp_world_size",
         .change = is_unsharded ? RS_ZERO_KEEP : RS_ZERO_SET,
         .value = rs_zero_integer(w->ranks)},
        {.key = "mp_world_size", .change = if_new, .value = rs_zero_integer(1)},
        {.key = "ds_config", .change = RS_ZERO_SET, .put = rs_zero_put_config},
        {.key = "ds_version", .change = if_new, .put = rs_zero_put_version},
        {.key = "universal_checkpoint_info",
         .change = w->old_stage > 0 || is_unsharded ? RS_ZERO_KEEP : RS_ZERO_ADD,
         .put = put_universal_info},
    };
    return rs_zero_put_entries(file, old, edits, RS_COUNT(edits), is_engine_key);
}

/* Each rank keeps its client state if the ranks stay the same. Otherwise all get rank 0's, or, if
 * only random states differ, the old ranks' in turn. */
static rs_status put_client_state(rs_zero_file *file) {
    const rs_zero_writer *w = file->w;
    const rs_torch_archive *source = file->source;
    bool is_lightnings = rs_py_get(w->model, RS_LIGHTNING_VERSION);
    if (w->tool && w->tool->put_entries &&
        (!is_lightnings || !rs_plan_keeps(w->target, RS_ZERO_CLIENT_STATE)))
        RS_TRY(w->tool->put_entries(&file->out, &w->plan, file->err));
    if (!w->tree || !rs_plan_keeps(w->target, RS_ZERO_CLIENT_STATE) ||
        (is_lightnings && w->changes_tool))
        return RS_OK;
    if (rs_plan_keeps(w->target, RS_ZERO_RANK_STATE))
        file->source = &w->tree->models.items[file->rank % w->tree->models.count];
    RS_TRY(rs_zero_put_entries(file, file->source->root, NULL, 0, rs_zero_is_client_key));
    file->source = source;
    return RS_OK;
}

rs_status rs_zero_fill_model_file(const rs_zero_writer *w, size_t index, int rank,
                                  rs_arena *scratch) {
    const json_object *recorded = w->tree ? NULL : rs_json_get(w->plan.own, "model_file");
    rs_zero_file file =
        rs_zero_begin_file(w, index, rank, w->tree ? w->tree->models.items : NULL, scratch);
    RS_NEW(file.storages, w->target->metadata.layout.shards.count, scratch, w->err);
    RS_TRY(rs_zero_open(&file, w->model));
    RS_TRY(put_engine_entries(&file, recorded));
    RS_TRY(put_client_state(&file));
    RS_JSON_EACH (member, recorded) {
        if (!member.value || rs_same(member.key, "ds_config") ||
            rs_same(member.key, "buffer_names") ||
            (rs_same(member.key, "lr_scheduler") && makes_schedule(w)))
            continue;
        rs_pickle_string(&file.out.pickle, member.key);
        RS_TRY(rs_pickle_json(&file.out.pickle, member.value, w->err));
    }
    RS_TRY(rs_zero_close(&file, w->model));
    return rs_torch_finish(&file.out, w->err);
}

/* Each rank has all of a buffer of the module, and a slice of anything else. */
rs_status rs_zero_repeat_model_extents(const rs_zero_writer *w, size_t first_file,
                                       size_t first_extent, rs_arena *scratch) {
    rs_metadata *metadata = &w->target->metadata;
    rs_extents first = {0};
    rs_partitions *files;
    RS_TRY(rs_partitions_new(&files, w->ranks, w->arena, w->err));
    for (int rank = 0; rank < w->ranks; rank++)
        files->items[rank].file = first_file + rank;
    for (size_t i = first_extent; i < metadata->extents.count; i++)
        RS_PUSH(first, metadata->extents.items[i], scratch, w->err);
    metadata->extents.count = first_extent;
    RS_EACH (extent, first) {
        if (!is_buffer(w, extent->shard)) {
            RS_TRY(rs_plan_place_sliced(w->target, extent->shard, extent->slot, files,
                                        extent->offset, w->err));
            continue;
        }
        for (int rank = 0; rank < w->ranks; rank++, extent->file++)
            RS_PUSH(metadata->extents, *extent, metadata->arena, w->err);
    }
    return RS_OK;
}
