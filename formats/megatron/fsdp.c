/* fsdp_dtensor, which Megatron-FSDP saves with PyTorch's own DCP writer. Its keys are the flattened
 * paths of one state dict:
 *     model.<module>...<name>                           the weights, in the masters' type
 *     optimizer.state.<module>...<name>.<key>           the moments
 *     optimizer.param_to_group_meta.<module>...<name>.<key>   a copy of the parameter's group
 * The gate and the up projection are two tensors, whose names end in "_w" and "_v". What is read
 * is kept as torch_dist has it, beside the keys that fsdp_write.c needs. */
#include "megatron.h"

#include "tensor/optimizers.h"

#define WRAPPER "module."

static const rs_py empty_dict = {.kind = RS_PY_DICT};

static const char *word_at(const rs_state_entry *entry, size_t index) {
    return rs_py_string(rs_py_at(entry->path, index));
}

/* A chain puts each optimizer's number before its members, so these count from the end. */
static const char *word_from_end(const rs_state_entry *entry, size_t back) {
    size_t length = rs_py_length(entry->path);
    return back < length ? word_at(entry, length - 1 - back) : NULL;
}

static bool is_under(const rs_state_entry *entry, const char *member) {
    return rs_same(word_at(entry, 0), "optimizer") && rs_same(word_from_end(entry, 2), member) &&
           word_from_end(entry, 1) && word_from_end(entry, 0);
}

static bool is_weight(const rs_state_entry *entry) {
    return entry->is_tensor && rs_py_length(entry->path) == 2 &&
           rs_same(word_at(entry, 0), "model") && word_at(entry, 1) &&
           !strstr(entry->key, "_extra_state");
}

bool rs_megatron_is_fsdp(const rs_state_tree *dcp) {
    return rs_state_find(dcp, "checkpoint_version") && !rs_state_find(dcp, RS_MEGATRON_COMMON_ITEM);
}

/* ---- The common state. ---- */

/* The member of a dict, which is made an empty dict if it is absent. */
static rs_status enter_member(rs_py **dict, const char *key, rs_megatron_reader *r) {
    if (!rs_py_get(*dict, key))
        RS_TRY(rs_py_set(*dict, key, empty_dict, r->scratch, r->err));
    *dict = rs_py_get(*dict, key);
    return RS_OK;
}

/* Puts an item into `dict`, under its path's words from `first` on. */
static rs_status insert(rs_py *dict, rs_megatron_reader *r, const rs_state_tree *dcp,
                        const rs_state_entry *entry, size_t first) {
    size_t length = rs_py_length(entry->path);
    bool is_plain = !entry->is_tensor && first < length;
    rs_torch_archive archive = {0};
    for (size_t i = first; i < length; i++)
        is_plain &= word_at(entry, i) != NULL;
    if (is_plain)
        RS_TRY(rs_state_open(&archive, dcp, entry, r->scratch, r->err));
    for (size_t i = first; i + 1 < length && is_plain; i++) {
        RS_TRY(enter_member(&dict, word_at(entry, i), r));
        is_plain = dict->kind == RS_PY_DICT;
    }
    if (is_plain && archive.storages.count == 0)
        return rs_py_set(dict, word_from_end(entry, 0), *archive.root, r->scratch, r->err);
    if (rs_metadata_state(r->metadata, "objects"))
        return RS_OK;
    return rs_metadata_declare(r->metadata, (rs_extra_state){.name = "objects"}, r->err,
                               "the job's own '%s'", entry->key);
}

/* Random states and the rerun state machine have another form in torch_dist. */
static rs_status read_common(rs_megatron_reader *r, const rs_state_tree *dcp) {
    RS_TRY(rs_state_open(&r->common, dcp, rs_state_find(dcp, "checkpoint_version"), r->scratch,
                         r->err));
    RS_NEW(r->state, 1, r->scratch, r->err);
    *r->state = empty_dict;
    RS_EACH (entry, dcp->entries) {
        const char *top = word_at(entry, 0);
        r->omits_random |= rs_same(top, RS_MEGATRON_RANDOM);
        bool is_rebuilt = rs_same(top, "model") && strstr(entry->key, "_extra_state");
        if (!is_weight(entry) && !is_rebuilt && !rs_same(top, "optimizer") &&
            !rs_same(top, RS_MEGATRON_RANDOM) && !rs_same(top, RS_MEGATRON_RERUN))
            RS_TRY(insert(r->state, r, dcp, entry, 0));
    }
    RS_TRY(rs_megatron_read_args(r));
    if (r->job.pp > 1 || rs_same(rs_py_string(rs_py_get(r->args, "ckpt_format")), "torch_dcp"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved by Megatron as %s, which is not supported", r->metadata->path,
                       r->job.pp > 1 ? "fsdp_dtensor under a pipeline" : "torch_dcp");
    return RS_OK;
}

/* ---- Tensors. ---- */

rs_status rs_megatron_parse_fsdp_key(rs_megatron_fsdp_name *out, const char *key, rs_arena *arena,
                                     rs_error *err) {
    while (rs_starts_with(key, WRAPPER))
        key += strlen(WRAPPER);
    bool is_half =
        strstr(key, "linear_fc1.") && (rs_ends_with(key, "_w") || rs_ends_with(key, "_v"));
    *out =
        (rs_megatron_fsdp_name){.halves = 1 + is_half, .half = is_half && rs_ends_with(key, "_v")};
    RS_TRY(rs_arena_printf(&key, arena, err, "%.*s", (int)strlen(key) - 2 * is_half, key));
    return rs_megatron_global_name(&out->name, key, 0, 0, arena, err);
}

static rs_status list_weight(rs_megatron_reader *r, const rs_state_tree *dcp,
                             const rs_state_entry *entry) {
    rs_megatron_fsdp_name parsed;
    rs_shape whole = {0};
    RS_PUSH(r->fsdp.weights, word_at(entry, 1), r->scratch, r->err);
    RS_TRY(rs_megatron_parse_fsdp_key(&parsed, word_at(entry, 1), r->scratch, r->err));
    for (int axis = 0; axis < entry->shape.ndim; axis++)
        if (!rs_shape_push(&whole, entry->shape.dims[axis] * (axis == 0 ? parsed.halves : 1)))
            return rs_fail(r->err, RS_ECORRUPT, "%s: '%s' is too large", dcp->path, entry->key);
    return rs_megatron_list_tensor(r, parsed.name, &whole, dcp->path);
}

static rs_status place(rs_megatron_reader *r, const rs_state_tree *dcp, const rs_state_entry *entry,
                       const char *key, int slot) {
    rs_megatron_fsdp_name parsed;
    size_t shard;
    RS_TRY(rs_megatron_parse_fsdp_key(&parsed, key, r->scratch, r->err));
    RS_TRY(rs_megatron_shard(&shard, r, parsed.name));
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor tensor;
        uint64_t origin[RS_MAX_DIMS];
        RS_TRY(rs_state_tensor(&tensor, dcp, entry, chunk, r->err));
        memcpy(origin, chunk->origin, sizeof origin);
        origin[0] += parsed.half * entry->shape.dims[0];
        if (rs_shape_elements(&tensor.shape) > 0)
            RS_TRY(rs_torch_place(&r->placer, shard, slot, &tensor, origin, r->err));
    }
    return RS_OK;
}

/* ---- The optimizer. ---- */

static rs_status read_state(rs_megatron_reader *r, const rs_state_tree *dcp,
                            const rs_state_entry *entry) {
    const char *key = word_from_end(entry, 0);
    rs_torch_archive archive;
    int slot;
    r->fsdp.is_chained |= !rs_same(word_at(entry, 1), "state");
    if (rs_same(key, "exp_avg"))
        RS_PUSH(r->fsdp.states, word_from_end(entry, 1), r->scratch, r->err);
    if (rs_same(key, "step")) {
        r->fsdp.has_state_steps = true;
        RS_TRY(rs_state_open(&archive, dcp, entry, r->scratch, r->err));
        return rs_torch_agree_on_step(&r->step, r->options->trusts_replicas, &archive, archive.root,
                                      r->err);
    }
    if (!entry->is_tensor || (!rs_same(key, "exp_avg") && !rs_same(key, "exp_avg_sq")))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: of fsdp_dtensor only Adam's moments are supported, and not '%s'",
                       dcp->path, entry->key);
    RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
    return place(r, dcp, entry, word_from_end(entry, 1), slot);
}

/* Experts get their own optimizer's groups from the others' when they are written. */
static rs_status add_group(rs_py *groups, rs_megatron_reader *r, rs_py *group) {
    size_t index = 0;
    r->fsdp.has_group_steps |= rs_py_get(group, "step") != NULL;
    RS_TRY(rs_py_set(group, "is_expert_parallel", (rs_py){.kind = RS_PY_BOOL}, r->scratch, r->err));
    if (r->step != RS_UNKNOWN)
        RS_TRY(rs_py_set(group, "step", (rs_py){.kind = RS_PY_INT, .integer = r->step}, r->scratch,
                         r->err));
    while (index < groups->children.count &&
           rs_megatron_groups_differ(groups->children.items[index], group))
        index++;
    if (index == groups->children.count)
        RS_PUSH(groups->children, group, r->scratch, r->err);
    RS_PUSH(r->fsdp.groups, index, r->scratch, r->err);
    return RS_OK;
}

static rs_status read_groups(rs_megatron_reader *r, const rs_state_tree *dcp) {
    rs_py groups = {.kind = RS_PY_LIST, .children = {0}};
    RS_ARRAY(rs_py *) copies = {0};
    rs_map by_name = {0};
    RS_EACH (entry, dcp->entries) {
        if (!is_under(entry, RS_MEGATRON_FSDP_GROUPS))
            continue;
        size_t index = rs_map_get(&by_name, word_from_end(entry, 1));
        if (index >= copies.count) {
            rs_py *copy;
            RS_NEW(copy, 1, r->scratch, r->err);
            *copy = empty_dict;
            index = copies.count;
            RS_TRY(rs_map_put(&by_name, word_from_end(entry, 1), index, r->scratch, r->err));
            RS_PUSH(copies, copy, r->scratch, r->err);
            RS_PUSH(r->fsdp.members, word_from_end(entry, 1), r->scratch, r->err);
        }
        RS_TRY(insert(copies.items[index], r, dcp, entry, rs_py_length(entry->path) - 1));
    }
    RS_EACH (copy, copies)
        RS_TRY(add_group(&groups, r, *copy));
    if (copies.count == 0)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has Megatron's moments, but no " RS_MEGATRON_FSDP_GROUPS, dcp->path);
    rs_py *inner = r->state;
    RS_TRY(enter_member(&inner, "optimizer", r));
    RS_TRY(enter_member(&inner, "optimizer", r));
    return rs_py_set(inner, "param_groups", groups, r->scratch, r->err);
}

rs_status rs_megatron_read_fsdp(rs_megatron_reader *r, const rs_state_tree *dcp) {
    bool is_trained = false;
    RS_TRY(read_common(r, dcp));
    RS_EACH (entry, dcp->entries) {
        is_trained |= is_under(entry, "state") && !r->options->skips_optimizer;
        if (is_weight(entry))
            RS_TRY(list_weight(r, dcp, entry));
    }
    RS_TRY(rs_megatron_bind(r));
    r->is_recast = r->is_distributed = true;
    if (is_trained) {
        RS_EACH (entry, dcp->entries) {
            if (is_under(entry, "state"))
                RS_TRY(read_state(r, dcp, entry));
            else if (rs_same(word_at(entry, 0), "optimizer") &&
                     !is_under(entry, RS_MEGATRON_FSDP_GROUPS))
                return rs_fail(r->err, RS_EUNSUPPORTED,
                               "%s: Megatron's optimizer has '%s', which is not supported",
                               dcp->path, entry->key);
        }
        RS_TRY(read_groups(r, dcp));
    }
    /* The job computes with 16-bit copies of the trained parameters, which it does not save. */
    rs_dtype dtype = rs_megatron_flag(r->args, "bf16")   ? RS_BF16
                     : rs_megatron_flag(r->args, "fp16") ? RS_F16
                                                         : RS_F32;
    RS_EACH (entry, dcp->entries) {
        rs_megatron_fsdp_name parsed;
        size_t shard;
        if (!is_weight(entry))
            continue;
        RS_TRY(rs_megatron_parse_fsdp_key(&parsed, word_at(entry, 1), r->scratch, r->err));
        RS_TRY(rs_megatron_shard(&shard, r, parsed.name));
        const rs_param *param =
            rs_shard_param(&r->metadata->layout.shards.items[shard], &r->metadata->model);
        bool is_master =
            dtype != RS_F32 && entry->dtype == RS_F32 && rs_param_has(param, RS_MOMENT1);
        RS_TRY(place(r, dcp, entry, word_at(entry, 1), is_master ? RS_MASTER : RS_WEIGHT));
    }
    rs_metadata_derive_weights(r->metadata, dtype);
    return RS_OK;
}

static void put_names(rs_json_writer *index, const char *key, const rs_names *names) {
    rs_json_begin_array(index, key);
    RS_EACH (name, *names)
        rs_json_put_string(index, NULL, *name);
    rs_json_end_array(index);
}

void rs_megatron_keep_fsdp_keys(rs_json_writer *index, const rs_megatron_reader *r) {
    const rs_megatron_fsdp_keys *keys = &r->fsdp;
    if (keys->weights.count == 0 || keys->is_chained)
        return;
    rs_json_begin_object(index, RS_MEGATRON_FSDP);
    put_names(index, "weights", &keys->weights);
    put_names(index, "states", &keys->states);
    rs_json_begin_object(index, "groups");
    for (size_t i = 0; i < keys->members.count; i++)
        rs_json_put_integer(index, keys->members.items[i], (int64_t)keys->groups.items[i]);
    rs_json_end_object(index);
    rs_json_put_bool(index, "has_state_steps", keys->has_state_steps);
    rs_json_put_bool(index, "has_group_steps", keys->has_group_steps);
    rs_json_end_object(index);
}
