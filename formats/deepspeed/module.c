/* Reading the module's tensors from DeepSpeed's model files. */
#include "deepspeed.h"

#include "checkpoint/losses.h"

#include <fnmatch.h>

/* A key of the module's state_dict. */
typedef struct key {
    rs_torch_tensor tensor; /* in stage 3, a parameter's is empty */
    bool is_trained;
    bool is_frozen;
    bool is_buffer;
} key;

typedef struct module {
    rs_zero_reader *r;
    rs_stored_tensors stored_tensors;
    RS_ARRAY(key) keys; /* one for each stored tensor */
    rs_map by_name;
    rs_map by_place; /* the first key of a tensor at each offset, with each shape */
} module;

static rs_status find_or_add(size_t *index, module *m, const char *name) {
    rs_zero_reader *r = m->r;
    if (!name)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s has a tensor without a name",
                       r->model.file->path);
    *index = rs_map_get(&m->by_name, name);
    if (*index != RS_NONE)
        return RS_OK;
    *index = m->keys.count;
    rs_stored_tensor seen = {.name = name, .has_shape = true, .path = r->model.file->path};
    RS_PUSH(m->stored_tensors, seen, r->scratch, r->err);
    RS_PUSH(m->keys, (key){0}, r->scratch, r->err);
    return rs_map_put(&m->by_name, name, *index, r->scratch, r->err);
}

static rs_status find_tie(module *m, size_t index) {
    rs_zero_reader *r = m->r;
    const rs_torch_tensor *tensor = &m->keys.items[index].tensor;
    const char *place;
    RS_TRY(rs_arena_printf(&place, r->scratch, r->err, "%zu %" PRIu64 " %s", tensor->file,
                           tensor->offset, rs_shape_label(&tensor->shape).text));
    size_t first = rs_map_get(&m->by_place, place);
    if (first == RS_NONE)
        return rs_map_put(&m->by_place, place, index, r->scratch, r->err);
    if (first != index && rs_torch_same_tensor(tensor, &m->keys.items[first].tensor))
        m->stored_tensors.items[index].same_as = m->stored_tensors.items[first].name;
    return RS_OK;
}

/* What a module's get_extra_state gives may be anything. */
static bool is_extra_state(const char *name, const rs_py *value) {
    const char *callee = rs_py_callee(value);
    return !name || rs_ends_with(name, "_extra_state") || !callee || !strstr(callee, " _rebuild");
}

/* exclude_frozen_parameters removes a tied weight only under its first name. In stage 3 that leaves
 * a placeholder under the second. */
static bool is_left_over(const rs_zero_reader *r, const char *name) {
    const rs_py *root = r->model.root;
    if (!r->is_stage3 || !rs_py_get(root, "frozen_param_shapes"))
        return false;
    const char *owner = rs_py_string(rs_py_get(rs_py_get(root, "shared_params"), name));
    return owner && !rs_py_get(rs_py_get(root, "module"), owner) &&
           rs_py_is_none(rs_py_get(root, "frozen_param_shapes"));
}

/* What is no tensor that we read stays in the tree, which only rank 0's model file has. */
static rs_status list_tensors(module *m, const rs_torch_archive *archive, const rs_py *tensors) {
    rs_zero_reader *r = m->r;
    for (size_t i = 0; i < rs_py_length(tensors); i++) {
        const char *name = rs_py_string(rs_py_key_at(tensors, i));
        rs_torch_tensor tensor;
        size_t index;
        if (is_extra_state(name, rs_py_at(tensors, i)) || is_left_over(r, name))
            continue;
        rs_status status = rs_torch_tensor_of(&tensor, archive, rs_py_at(tensors, i), name, r->err);
        if (status == RS_EUNSUPPORTED && archive == &r->model)
            continue;
        RS_TRY(status);
        RS_TRY(find_or_add(&index, m, name));
        m->keys.items[index].tensor = tensor;
        m->stored_tensors.items[index].shape = tensor.shape;
        RS_TRY(find_tie(m, index));
    }
    return RS_OK;
}

/* DeepSpeed-MoE saves each expert in a file of its own, under its number in the whole layer. */
static rs_status list_experts(module *m) {
    rs_zero_reader *r = m->r;
    RS_EACH (name, r->folder.names) {
        rs_torch_archive archive;
        if (fnmatch(RS_ZERO_EXPERT_FILES, *name, 0) != 0)
            continue;
        if (rs_step_folder_load(&archive, &r->folder, *name, r->scratch, r->err) != RS_OK)
            return rs_wrap(r->err, "an expert of DeepSpeed's mixture-of-experts layers");
        RS_TRY(rs_torch_check_name(archive.file, r->err));
        RS_TRY(list_tensors(m, &archive, archive.root));
    }
    return RS_OK;
}

static rs_status take_shapes(module *m, const rs_py *shapes, bool is_trained) {
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index;
        RS_TRY(find_or_add(&index, m, rs_py_string(rs_py_key_at(shapes, i))));
        if (!rs_py_shape(&m->stored_tensors.items[index].shape, rs_py_at(shapes, i)))
            return rs_fail(m->r->err, RS_EUNSUPPORTED, "%s has no usable shape for '%s'",
                           m->r->model.file->path, m->stored_tensors.items[index].name);
        m->keys.items[index].is_trained = is_trained;
        m->keys.items[index].is_frozen = !is_trained;
    }
    return RS_OK;
}

static size_t index_of(const module *m, const rs_py *name) {
    return rs_py_string(name) ? rs_map_get(&m->by_name, rs_py_string(name)) : RS_NONE;
}

/* The optimizer's name for a tied weight need not be the first, which the binder takes. */
static void take_aliases(module *m) {
    const rs_py *shared = rs_py_get(m->r->model.root, "shared_params");
    const rs_py *buffers = rs_py_get(m->r->model.root, "buffer_names");
    for (size_t i = 0; i < rs_py_length(shared); i++) {
        size_t alias = index_of(m, rs_py_key_at(shared, i));
        size_t owner = index_of(m, rs_py_at(shared, i));
        if (alias == RS_NONE || owner == RS_NONE || alias == owner)
            continue;
        m->stored_tensors.items[alias].shape = m->stored_tensors.items[owner].shape;
        m->keys.items[alias] = m->keys.items[owner];
        m->stored_tensors.items[rs_max(alias, owner)].same_as =
            m->stored_tensors.items[rs_min(alias, owner)].name;
    }
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        if (index_of(m, rs_py_at(buffers, i)) != RS_NONE)
            m->keys.items[index_of(m, rs_py_at(buffers, i))].is_buffer = true;
}

/* Older versions of stage 3 saved neither frozen parameters nor ties. */
static rs_status check_placeholders(const module *m) {
    for (size_t i = 0; i < m->keys.count && m->r->is_stage3; i++) {
        const key *k = &m->keys.items[i];
        if (!k->is_trained && !k->is_frozen && !k->is_buffer &&
            rs_shape_elements(&k->tensor.shape) == 0)
            return rs_fail(m->r->err, RS_EUNSUPPORTED,
                           "%s has only a placeholder for '%s', and does not say that it is "
                           "trained, frozen or tied, so its values were not saved",
                           m->r->model.file->path, m->stored_tensors.items[i].name);
    }
    return RS_OK;
}

static size_t shard_named(const module *m, const rs_py *name) {
    const rs_layout *layout = &m->r->metadata->layout;
    size_t shard = m->stored_tensors.items[index_of(m, name)].shard;
    if (shard == RS_NONE || !layout->shards.items[shard].is_alias)
        return shard;
    return rs_layout_original(layout, &layout->shards.items[shard]) - layout->shards.items;
}

static rs_status list_buffer(module *m, const rs_py *shapes) {
    rs_zero_reader *r = m->r;
    rs_zero_buffer buffer = {0};
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index = index_of(m, rs_py_key_at(shapes, i));
        const rs_stored_tensor *seen = &m->stored_tensors.items[index];
        rs_zero_member member = {seen->name, shard_named(m, rs_py_key_at(shapes, i)),
                                 .elements = rs_shape_elements(&seen->shape)};
        if (member.shard == RS_NONE)
            return rs_fail(r->err, RS_EUSAGE, "%s trains '%s', which the rules drop", seen->path,
                           seen->name);
        RS_PUSH(buffer, member, r->scratch, r->err);
        if (r->dtype == RS_NO_DTYPE)
            r->dtype = m->keys.items[index].tensor.dtype;
    }
    RS_PUSH(r->buffers, buffer, r->scratch, r->err);
    return RS_OK;
}

static rs_status bind_module(module *m) {
    rs_zero_reader *r = m->r;
    bool needs_buffers = r->has_masters || !r->skips_optimizer;
    const rs_py *buffers = needs_buffers ? rs_py_get(r->model.root, "param_shapes") : NULL;
    if (r->has_masters && (!buffers || buffers->kind != RS_PY_LIST))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s does not list the parameters of its flat buffers, as DeepSpeed has done "
                       "since 0.6",
                       r->model.file->path);
    m->keys.capacity = m->stored_tensors.capacity =
        rs_py_length(rs_py_get(r->model.root, "module"));
    RS_NEW(m->keys.items, m->keys.capacity, r->scratch, r->err);
    RS_NEW(m->stored_tensors.items, m->stored_tensors.capacity, r->scratch, r->err);
    RS_TRY(list_tensors(m, &r->model, rs_py_get(r->model.root, "module")));
    RS_TRY(list_experts(m));
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(take_shapes(m, rs_py_at(buffers, i), true));
    if (r->is_stage3)
        RS_TRY(take_shapes(m, rs_py_get(r->model.root, "frozen_param_shapes"), false));
    take_aliases(m);
    RS_TRY(check_placeholders(m));
    RS_TRY(rs_bind_stacks(rs_source_binding(r->folder.source, RS_CANONICAL), &m->stored_tensors,
                          r->scratch, r->err));
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(list_buffer(m, rs_py_at(buffers, i)));
    return RS_OK;
}

static rs_status place_weights(module *m) {
    rs_zero_reader *r = m->r;
    r->master_slot = r->dtype == RS_F32 ? RS_WEIGHT : RS_MASTER;
    for (size_t i = 0; i < m->keys.count; i++) {
        const key *k = &m->keys.items[i];
        const rs_stored_tensor *seen = &m->stored_tensors.items[i];
        bool is_placeholder = r->is_stage3 && (k->is_trained || k->is_frozen);
        bool is_master = r->has_masters && k->is_trained && r->master_slot == RS_WEIGHT;
        if (seen->shard == RS_NONE || seen->same_as || k->tensor.dtype == RS_NO_DTYPE)
            continue;
        if (!k->is_buffer) {
            RS_PUSH(r->trainable, seen->shard, r->scratch, r->err);
            RS_PUSH(r->trainable_shapes, seen->shape, r->scratch, r->err);
        }
        if (!is_placeholder && !is_master)
            RS_TRY(rs_place_stacked(&r->placer, seen->shard, RS_WEIGHT, &k->tensor, NULL, NULL,
                                    r->err));
    }
    return RS_OK;
}

/* ---- The other ranks of stage 3. ---- */

/* Stage 3 cuts frozen parameters too, and keeps the slices in the model files. */
static rs_status place_frozen_slices(module *m, const rs_torch_archive *own, int rank) {
    rs_zero_reader *r = m->r;
    const rs_py *shapes = rs_py_get(r->model.root, "frozen_param_shapes");
    const rs_py *slices = rs_py_get(own->root, "frozen_param_fragments");
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        const rs_stored_tensor *seen =
            &m->stored_tensors.items[index_of(m, rs_py_key_at(shapes, i))];
        size_t shard = shard_named(m, rs_py_key_at(shapes, i));
        bool is_in_order = rs_same(rs_py_string(rs_py_key_at(slices, i)), seen->name);
        rs_zero_piece piece =
            rs_zero_cut_tensor(0, rs_shape_elements(&seen->shape), r->ranks, rank);
        rs_torch_tensor slice;
        RS_TRY(rs_torch_tensor_of(&slice, own,
                                  is_in_order ? rs_py_at(slices, i) : rs_py_get(slices, seen->name),
                                  seen->name, r->err));
        if (shard != RS_NONE)
            RS_TRY(rs_torch_place_flat(r->metadata, shard, RS_WEIGHT, &slice, 0, piece.begin,
                                       piece.count, r->err));
    }
    return RS_OK;
}

/* Without frozen parameters or client state, such a file only repeats the first, at length, and is
 * left for `verify` to parse. */
static rs_status read_other_rank(bool *differs, module *m, int rank, rs_arena *header) {
    rs_zero_reader *r = m->r;
    rs_label name = rs_zero_model_name(true, rank);
    rs_torch_archive own;
    int64_t steps[2] = {0, 0};
    RS_TRY(rs_step_folder_use(&own.index, &r->folder, name.text, r->err));
    RS_TRY(rs_torch_check_name(r->metadata->files.items[own.index], r->err));
    if (rs_py_length(rs_py_get(r->model.root, "frozen_param_shapes")) == 0 &&
        !rs_zero_has_client_state(r->model.root) && !r->folder.source->options->faults)
        return RS_OK;
    RS_TRY(rs_step_folder_load(&own, &r->folder, name.text, header, r->err));
    rs_py_integer(&steps[0], rs_py_get(r->model.root, "global_steps"));
    rs_py_integer(&steps[1], rs_py_get(own.root, "global_steps"));
    if (steps[0] != steps[1])
        return rs_fail(r->err, RS_ECORRUPT, "%s is of step %" PRId64 ", but %s is of step %" PRId64,
                       own.file->path, steps[1], r->model.file->path, steps[0]);
    RS_TRY(place_frozen_slices(m, &own, rank));
    return rs_zero_compare_client_state(differs, r, &own);
}

static rs_status read_stage3_ranks(module *m) {
    rs_zero_reader *r = m->r;
    bool differs = false;
    RS_TRY(place_frozen_slices(m, &r->model, 0));
    for (int rank = 1; rank < r->ranks; rank++)
        RS_TRY_IN_SCRATCH(header, read_other_rank(&differs, m, rank, &header));
    for (int rank = 1; rank < r->ranks && differs; rank++) {
        rs_torch_archive own;
        RS_TRY(rs_step_folder_use(&own.index, &r->folder, rs_zero_model_name(true, rank).text,
                                  r->err));
        RS_TRY(rs_torch_load_file(&own, r->metadata->files.items[own.index], r->metadata->arena,
                                  r->err));
        RS_PUSH(r->tree->models, own, r->metadata->arena, r->err);
    }
    return RS_OK;
}

/* ---- What stays in the tree. ---- */

static bool is_empty(const rs_torch_archive *archive, const rs_py *value) {
    rs_torch_tensor tensor;
    rs_error ignored;
    if (rs_torch_tensor_of(&tensor, archive, value, "", &ignored) == RS_OK)
        return rs_shape_elements(&tensor.shape) == 0;
    return rs_py_is_none(value);
}

/* Blanks the module's entries that are in the metadata. Of the rest, what the rules drop and empty
 * placeholders are no state. */
static rs_status blank_module(module *m) {
    rs_zero_reader *r = m->r;
    rs_py *tensors = rs_py_get(r->model.root, "module");
    rs_py *blank;
    RS_NEW(blank, 1, r->metadata->arena, r->err);
    *blank = rs_zero_blank;
    for (size_t i = 0; i < rs_py_length(tensors); i++) {
        const char *name = rs_py_string(rs_py_key_at(tensors, i));
        size_t index = index_of(m, rs_py_key_at(tensors, i));
        if (index != RS_NONE && m->stored_tensors.items[index].shard != RS_NONE)
            tensors->children.items[2 * i + 1] = blank;
        if (index != RS_NONE || is_empty(&r->model, rs_py_at(tensors, i)))
            continue;
        if (is_extra_state(name, rs_py_at(tensors, i))) {
            r->extra_key = r->extra_key ? r->extra_key : name ? name : "module";
            continue;
        }
        rs_extra_state state = {.name = "tensors", .format = "deepspeed", .is_of_model = true};
        RS_TRY(rs_metadata_declare(r->metadata, state, r->err,
                                   "'%s', a tensor of a type that is not read", name));
    }
    return RS_OK;
}

rs_status rs_zero_read_module(rs_zero_reader *r) {
    module m = {.r = r};
    RS_TRY(bind_module(&m));
    RS_TRY(place_weights(&m));
    if (r->is_stage3)
        RS_TRY(read_stage3_ranks(&m));
    return blank_module(&m);
}
