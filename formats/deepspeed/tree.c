/* What DeepSpeed's files hold beside the metadata's tensors: which of it is state, and how it
 * travels through our own formats. */
#include "deepspeed.h"

#include "checkpoint/losses.h"

/* The most bytes that a tree's attachments may have together, since they are held in memory. */
#define LARGEST_PORTABLE_TREE (32 * RS_MIB)
#define OPTIMIZER_TREE "deepspeed-tree-zero.pt"

/* What the engine itself puts in a model file. */
static const char *const engine_keys[] = {
    "module",
    "buffer_names",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "frozen_param_fragments",
    "lr_scheduler",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",
    "csr_tensor_module_names",
    "skipped_steps",
    "global_steps",
    "global_samples",
    "dp_world_size",
    "mp_world_size",
    "num_experts",
    "checkpoint_parallel_dimensions",
    "ds_config",
    "ds_version",
    "universal_checkpoint_info",
};

static const struct {
    const char *key;
    const char *state;
    const char *what;
} engine_states[] = {
    {.key = "lr_scheduler",
     .state = RS_ZERO_SCHEDULER,
     .what = "the state of DeepSpeed's scheduler"},
    {.key = "random_ltd",
     .state = RS_ZERO_SCHEDULER,
     .what = "the schedule of DeepSpeed's token dropping"},
    {.key = "data_sampler",
     .state = RS_ZERO_SAMPLER,
     .what = "the position of DeepSpeed's data sampler"},
};

const rs_py rs_zero_blank = {.kind = RS_PY_GLOBAL, .text = "builtins Ellipsis"};

bool rs_zero_is_blank(const rs_py *value) {
    return value && value->kind == RS_PY_GLOBAL && rs_same(value->text, rs_zero_blank.text);
}

bool rs_zero_is_client_key(const char *key) {
    for (size_t i = 0; i < RS_COUNT(engine_keys); i++)
        if (rs_same(key, engine_keys[i]))
            return false;
    return true;
}

static const char *key_at(const rs_py *dict, size_t index) {
    return rs_py_string(rs_py_key_at(dict, index));
}

static rs_label model_tree_name(size_t rank) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "deepspeed-tree-%zu.pt", rank);
    return name;
}

/* ---- Client state. ---- */

bool rs_zero_has_client_state(const rs_py *model) {
    for (size_t i = 0; i < rs_py_length(model); i++)
        if (rs_zero_is_client_key(key_at(model, i)))
            return true;
    return false;
}

rs_status rs_zero_compare_client_state(bool *differs, rs_zero_reader *r,
                                       const rs_torch_archive *other) {
    if (r->skips_optimizer || r->rank_key)
        return RS_OK;
    /* The loop follows the file with more entries, so that it meets a key that the other lacks. */
    bool is_longer = rs_py_length(other->root) > rs_py_length(r->model.root);
    const rs_torch_archive *a = is_longer ? other : &r->model;
    const rs_torch_archive *b = is_longer ? &r->model : other;
    for (size_t i = 0; i < rs_py_length(a->root); i++) {
        const char *key = key_at(a->root, i);
        uint32_t digests[2];
        if (!rs_zero_is_client_key(key))
            continue;
        RS_TRY(rs_torch_digest(&digests[0], a, rs_py_at(a->root, i), r->err));
        RS_TRY(rs_torch_digest(&digests[1], b, key ? rs_py_get(b->root, key) : rs_py_at(b->root, i),
                               r->err));
        if (digests[0] == digests[1])
            continue;
        *differs = true;
        bool is_random_state =
            key && (strstr(key, "rng") || strstr(key, "RNG") || strstr(key, "random_state"));
        if (!r->rank_key && !is_random_state)
            RS_TRY(rs_arena_printf(&r->rank_key, r->scratch, r->err, "%s", key ? key : "?"));
    }
    return RS_OK;
}

/* ---- Blanks. ---- */

static rs_status blank_key(rs_zero_reader *r, rs_py *dict, const char *key) {
    if (rs_py_length(rs_py_get(dict, key)) == 0)
        return RS_OK;
    return rs_py_set(dict, key, rs_zero_blank, r->metadata->arena, r->err);
}

/* Blanks the tensors in an optimizer's own state_dict, except its step counts. */
static rs_status blank_slots(rs_zero_reader *r, const rs_py *inner) {
    const rs_py *states = rs_py_get(inner, "state");
    for (size_t i = 0; i < rs_py_length(states); i++) {
        rs_py *state = rs_py_at(states, i);
        for (size_t j = 0; j < rs_py_length(state); j++)
            if (key_at(state, j) && !rs_same(key_at(state, j), "step") &&
                rs_torch_is_tensor(rs_py_at(state, j)))
                RS_TRY(
                    rs_py_set(state, key_at(state, j), rs_zero_blank, r->metadata->arena, r->err));
    }
    return RS_OK;
}

/* ---- Attachments. ---- */

/* Copies a model file's entries: the engine's, the training script's, or both. */
static rs_status copy_root(rs_torch_writer *out, const rs_torch_archive *archive,
                           bool has_engine_keys, bool has_client_keys, rs_error *err) {
    rs_pickle_copier *copier = rs_torch_copier(out, archive);
    RS_TRY(rs_pickle_open_like(copier, archive->root, err));
    for (size_t i = 0; i < rs_py_length(archive->root); i++) {
        if (rs_zero_is_client_key(key_at(archive->root, i)) ? !has_client_keys : !has_engine_keys)
            continue;
        RS_TRY(rs_pickle_copy(copier, rs_py_key_at(archive->root, i), err));
        RS_TRY(rs_pickle_copy(copier, rs_py_at(archive->root, i), err));
    }
    return rs_pickle_close_like(copier, archive->root, err);
}

/* Attaches the tree, unless it is too large. The ranks after the first add only client state. */
static rs_status attach(bool *is_attached, rs_zero_reader *r, bool has_client_state,
                        rs_arena *scratch) {
    const rs_zero_tree *tree = r->tree;
    size_t models = has_client_state ? tree->models.count : 1;
    size_t count = models + (tree->optimizer.root != NULL);
    rs_torch_writer *files;
    uint64_t size = 0;
    RS_NEW(files, count, scratch, r->err);
    for (size_t i = 0; i < count; i++) {
        files[i] = rs_torch_begin(NULL, 0, scratch);
        if (i < models)
            RS_TRY(copy_root(&files[i], &tree->models.items[i], i == 0, has_client_state, r->err));
        else
            RS_TRY(rs_torch_copy(&files[i], &tree->optimizer, tree->optimizer.root, r->err));
        size += files[i].pickle.size + rs_torch_storage_bytes(&files[i]);
        if (size > LARGEST_PORTABLE_TREE)
            return RS_OK;
    }
    for (size_t i = 0; i < count; i++) {
        rs_text bytes = {.arena = r->metadata->arena};
        rs_attachment attachment = {.belonging = RS_OF_READER};
        RS_TRY(rs_arena_printf(&attachment.name, bytes.arena, r->err, "%s",
                               i < models ? model_tree_name(i).text : OPTIMIZER_TREE));
        RS_TRY(rs_torch_finish_in_memory(&bytes, &files[i], r->err));
        RS_TRY(rs_metadata_attach_bytes(r->metadata, attachment, bytes.bytes, bytes.size,
                                        r->folder.source->disk, r->err));
    }
    *is_attached = true;
    return RS_OK;
}

rs_status rs_zero_find_tree(const rs_zero_tree **out, const rs_metadata *metadata, rs_arena *arena,
                            rs_error *err) {
    *out = rs_same(metadata->format, "deepspeed") ? metadata->format_state : NULL;
    if (*out || !rs_metadata_attachment(metadata, model_tree_name(0).text))
        return RS_OK;
    rs_zero_tree *tree;
    const rs_attachment *stored = rs_metadata_attachment(metadata, OPTIMIZER_TREE);
    RS_NEW(tree, 1, arena, err);
    if (stored)
        RS_TRY(rs_torch_load_file(&tree->optimizer, stored->file, arena, err));
    while ((stored = rs_metadata_attachment(metadata, model_tree_name(tree->models.count).text))) {
        rs_torch_archive model;
        RS_TRY(rs_torch_load_file(&model, stored->file, arena, err));
        RS_PUSH(tree->models, model, arena, err);
    }
    *out = tree;
    return RS_OK;
}

/* ---- Declaring. ---- */

static rs_status declare_client_state(rs_zero_reader *r, bool is_portable) {
    const rs_py *root = r->model.root;
    rs_extra_state state = {
        .name = RS_ZERO_CLIENT_STATE, .format = "deepspeed", .is_portable = is_portable};
    rs_text keys = {.arena = r->scratch};
    for (size_t i = 0; i < rs_py_length(root); i++)
        if (rs_zero_is_client_key(key_at(root, i)) && !rs_py_is_none(rs_py_at(root, i)))
            rs_text_printf(&keys, "%s%s", keys.size ? ", " : "",
                           key_at(root, i) ? key_at(root, i) : "?");
    RS_TRY(rs_text_check(&keys, r->err));
    if (keys.size > 0 && !rs_py_get(root, RS_LIGHTNING_VERSION)) /* which declares its own */
        RS_TRY(rs_metadata_declare(r->metadata, state, r->err,
                                   "the training script's client_state (%.200s)", keys.bytes));
    if (!r->rank_key)
        return RS_OK;
    state.name = RS_ZERO_RANK_STATE;
    state.is_per_rank = true;
    return rs_metadata_declare(r->metadata, state, r->err,
                               "the client_state of the ranks after the first, whose '%s' differs",
                               r->rank_key);
}

static rs_status declare_engine_state(rs_zero_reader *r, bool is_portable) {
    rs_extra_state state = {.format = "deepspeed", .is_portable = is_portable};
    for (size_t i = 0; i < RS_COUNT(engine_states); i++) {
        state.name = engine_states[i].state;
        const rs_py *value = rs_py_get(r->model.root, engine_states[i].key);
        state.format = rs_schedule_is_position(value, r->metadata->run.step)
                           ? "deepspeed," RS_SCHEDULE_MAKERS
                           : "deepspeed";
        if (!rs_py_is_none(value))
            RS_TRY(rs_metadata_declare(r->metadata, state, r->err, "%s", engine_states[i].what));
    }
    state.format = "deepspeed";
    state.name = RS_ZERO_SCALER;
    if (r->has_scaler)
        RS_TRY(rs_metadata_declare(r->metadata, state, r->err, "DeepSpeed's dynamic loss scale"));
    state.name = RS_ZERO_EXTRA_STATE;
    if (r->extra_key)
        RS_TRY(rs_metadata_declare(r->metadata, state, r->err,
                                   "the modules' extra state, as in '%s'", r->extra_key));
    return RS_OK;
}

/* Large client state, such as an average of the weights, stays in the source's files. */
rs_status rs_zero_keep_tree(rs_zero_reader *r) {
    bool has_all = false;
    bool has_engine_state = false;
    r->metadata->format_state = r->tree;
    if (!r->skips_optimizer) {
        rs_py *fragments = rs_py_get(r->model.root, "frozen_param_fragments");
        if (rs_py_length(fragments) > 0)
            fragments->children.count = 0;
        rs_py *state = rs_py_get(r->tree->optimizer.root, "optimizer_state_dict");
        rs_py *unsharded = rs_py_get(r->model.root, "optimizer");
        RS_TRY(blank_slots(r, rs_py_get(state, rs_zero_inner_key(r->is_stage3))));
        RS_TRY(blank_key(r, state, rs_zero_masters_key(r->is_stage3)));
        RS_TRY(blank_slots(r, unsharded));
        RS_TRY(blank_slots(r, rs_py_get(unsharded, "optimizer_state_dict")));
        RS_TRY(blank_key(r, unsharded, "fp32_groups"));
        RS_TRY_IN_SCRATCH(scratch, attach(&has_all, r, true, &scratch));
        if (!has_all)
            RS_TRY_IN_SCRATCH(scratch, attach(&has_engine_state, r, false, &scratch));
    }
    RS_TRY(declare_client_state(r, has_all));
    return declare_engine_state(r, has_all || has_engine_state);
}
