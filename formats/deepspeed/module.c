/* Reading the module's tensors from DeepSpeed's model files. */
#include "deepspeed.h"

#include "checkpoint/losses.h"

#include <fnmatch.h>

/* An entry of the module's state_dict. */
typedef struct module_entry {
    rs_torch_tensor tensor; /* in stage 3, a parameter's is empty */
    bool is_trained;
    bool is_frozen;
    bool is_buffer;
} module_entry;

typedef struct module {
    rs_zero_reader *r;
    rs_stored_tensors stored;
    RS_ARRAY(module_entry) entries; /* one for each stored tensor */
    rs_map by_name;
    rs_map by_place; /* from file, offset and shape to the first entry that is stored there */
} module;

static rs_status find_or_add(size_t *index, module *m, const char *name) {
    rs_zero_reader *r = m->r;
    if (!name)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s has a tensor without a name",
                       r->model.file->path);
    *index = rs_map_get(&m->by_name, name);
    if (*index != RS_NONE)
        return RS_OK;
    *index = m->entries.count;
    rs_stored_tensor stored = {.name = name, .has_shape = true, .path = r->model.file->path};
    RS_PUSH(m->stored, stored, r->scratch, r->err);
    RS_PUSH(m->entries, (module_entry){0}, r->scratch, r->err);
    return rs_map_put(&m->by_name, name, *index, r->scratch, r->err);
}

/* Whether an entry comes from a module's get_extra_state, which may return any object. */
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

/* Adds the tensors of a state_dict. Entries that are not read stay in the tree. Only rank 0's model
 * file has a tree, so in an expert's file a tensor of an unknown type is refused. */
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
        m->entries.items[index].tensor = tensor;
        m->stored.items[index].shape = tensor.shape;
        /* Entries that share their bytes are tied. */
        const char *place;
        RS_TRY(rs_arena_printf(&place, r->scratch, r->err, "%zu %" PRIu64 " %s", tensor.file,
                               tensor.offset, rs_shape_label(&tensor.shape).text));
        size_t first = rs_map_get(&m->by_place, place);
        if (first == RS_NONE)
            RS_TRY(rs_map_put(&m->by_place, place, index, r->scratch, r->err));
        else if (first != index && rs_torch_same_tensor(&tensor, &m->entries.items[first].tensor))
            m->stored.items[index].same_as = m->stored.items[first].name;
    }
    return RS_OK;
}

/* Reads one dict of param_shapes, or frozen_param_shapes. */
static rs_status read_shapes(module *m, const rs_py *shapes, bool is_trained) {
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index;
        RS_TRY(find_or_add(&index, m, rs_py_string(rs_py_key_at(shapes, i))));
        if (!rs_py_shape(&m->stored.items[index].shape, rs_py_at(shapes, i)))
            return rs_fail(m->r->err, RS_EUNSUPPORTED, "%s has no usable shape for '%s'",
                           m->r->model.file->path, m->stored.items[index].name);
        m->entries.items[index].is_trained = is_trained;
        m->entries.items[index].is_frozen = !is_trained;
    }
    return RS_OK;
}

static size_t index_of(const module *m, const rs_py *name) {
    return rs_py_string(name) ? rs_map_get(&m->by_name, rs_py_string(name)) : RS_NONE;
}

/* Reads shared_params and buffer_names. The optimizer may know a tied weight by a later name, but
 * binding takes the first, so the later entry always becomes the alias. */
static void read_ties_and_buffers(module *m) {
    const rs_py *shared = rs_py_get(m->r->model.root, "shared_params");
    const rs_py *buffers = rs_py_get(m->r->model.root, "buffer_names");
    for (size_t i = 0; i < rs_py_length(shared); i++) {
        size_t alias = index_of(m, rs_py_key_at(shared, i));
        size_t owner = index_of(m, rs_py_at(shared, i));
        if (alias == RS_NONE || owner == RS_NONE || alias == owner)
            continue;
        m->stored.items[alias].shape = m->stored.items[owner].shape;
        m->entries.items[alias] = m->entries.items[owner];
        m->stored.items[rs_max(alias, owner)].same_as = m->stored.items[rs_min(alias, owner)].name;
    }
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        if (index_of(m, rs_py_at(buffers, i)) != RS_NONE)
            m->entries.items[index_of(m, rs_py_at(buffers, i))].is_buffer = true;
}

/* Older versions of stage 3 saved neither frozen parameters nor ties. */
static rs_status check_placeholders(const module *m) {
    for (size_t i = 0; i < m->entries.count && m->r->is_stage3; i++) {
        const module_entry *entry = &m->entries.items[i];
        if (!entry->is_trained && !entry->is_frozen && !entry->is_buffer &&
            rs_shape_elements(&entry->tensor.shape) == 0)
            return rs_fail(m->r->err, RS_EUNSUPPORTED,
                           "%s has only a placeholder for '%s', and does not say that it is "
                           "trained, frozen or tied, so its values were not saved",
                           m->r->model.file->path, m->stored.items[i].name);
    }
    return RS_OK;
}

/* The shard that holds an entry's values, which for a tied weight is the original. RS_NONE if the
 * rules drop the entry. */
static size_t shard_named(const module *m, const rs_py *name) {
    const rs_layout *layout = &m->r->metadata->layout;
    size_t shard = m->stored.items[index_of(m, name)].shard;
    if (shard == RS_NONE || !layout->shards.items[shard].is_alias)
        return shard;
    return rs_layout_original(layout, &layout->shards.items[shard]) - layout->shards.items;
}

static rs_status list_buffer(module *m, const rs_py *shapes) {
    rs_zero_reader *r = m->r;
    rs_zero_buffer buffer = {0};
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index = index_of(m, rs_py_key_at(shapes, i));
        const rs_stored_tensor *stored = &m->stored.items[index];
        rs_zero_member member = {.name = stored->name,
                                 .shard = shard_named(m, rs_py_key_at(shapes, i)),
                                 .elements = rs_shape_elements(&stored->shape)};
        if (member.shard == RS_NONE)
            return rs_fail(r->err, RS_EUSAGE, "%s trains '%s', which the rules drop", stored->path,
                           stored->name);
        RS_PUSH(buffer, member, r->scratch, r->err);
        if (r->dtype == RS_NO_DTYPE)
            r->dtype = m->entries.items[index].tensor.dtype;
    }
    RS_PUSH(r->buffers, buffer, r->scratch, r->err);
    return RS_OK;
}

/* Lists every entry, binds the names to parameters, and lists the flat buffers' members. */
static rs_status bind_module(module *m) {
    rs_zero_reader *r = m->r;
    bool needs_buffers = r->has_masters || !r->skips_optimizer;
    const rs_py *buffers = needs_buffers ? rs_py_get(r->model.root, "param_shapes") : NULL;
    if (r->has_masters && (!buffers || buffers->kind != RS_PY_LIST))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s does not list the parameters of its flat buffers, as DeepSpeed has done "
                       "since 0.6",
                       r->model.file->path);
    m->entries.capacity = m->stored.capacity = rs_py_length(rs_py_get(r->model.root, "module"));
    RS_NEW(m->entries.items, m->entries.capacity, r->scratch, r->err);
    RS_NEW(m->stored.items, m->stored.capacity, r->scratch, r->err);
    RS_TRY(list_tensors(m, &r->model, rs_py_get(r->model.root, "module")));
    /* DeepSpeed-MoE saves each expert in a file of its own, under its number in the whole layer. */
    RS_EACH (name, r->folder.names) {
        rs_torch_archive archive;
        if (fnmatch(RS_ZERO_EXPERT_FILES, *name, 0) != 0)
            continue;
        if (rs_step_folder_load(&archive, &r->folder, *name, r->scratch, r->err) != RS_OK)
            return rs_wrap(r->err, "an expert of DeepSpeed's mixture-of-experts layers");
        RS_TRY(rs_torch_check_name(archive.file, r->err));
        RS_TRY(list_tensors(m, &archive, archive.root));
    }
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(read_shapes(m, rs_py_at(buffers, i), true));
    if (r->is_stage3)
        RS_TRY(read_shapes(m, rs_py_get(r->model.root, "frozen_param_shapes"), false));
    read_ties_and_buffers(m);
    RS_TRY(check_placeholders(m));
    rs_binding binding = rs_source_binding(r->folder.source, RS_CANONICAL);
    binding.carries_unbound = true;
    RS_TRY(rs_bind(binding, &m->stored, r->err));
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(list_buffer(m, rs_py_at(buffers, i)));
    return RS_OK;
}

/* Records the extents of the weights that the model file holds whole. An fp32 job's trained weights
 * are read from its masters instead. */
static rs_status place_weights(module *m) {
    rs_zero_reader *r = m->r;
    r->master_slot = r->dtype == RS_F32 ? RS_WEIGHT : RS_MASTER;
    for (size_t i = 0; i < m->entries.count; i++) {
        const module_entry *entry = &m->entries.items[i];
        const rs_stored_tensor *stored = &m->stored.items[i];
        bool is_placeholder = r->is_stage3 && (entry->is_trained || entry->is_frozen);
        bool is_master = r->has_masters && entry->is_trained && r->master_slot == RS_WEIGHT;
        if (stored->shard == RS_NONE || stored->same_as || entry->tensor.dtype == RS_NO_DTYPE)
            continue;
        if (!entry->is_buffer) {
            RS_PUSH(r->trainable, stored->shard, r->scratch, r->err);
            RS_PUSH(r->trainable_shapes, stored->shape, r->scratch, r->err);
        }
        if (!is_placeholder && !is_master)
            RS_TRY(
                rs_torch_place(&r->placer, stored->shard, RS_WEIGHT, &entry->tensor, NULL, r->err));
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
        const rs_stored_tensor *stored = &m->stored.items[index_of(m, rs_py_key_at(shapes, i))];
        size_t shard = shard_named(m, rs_py_key_at(shapes, i));
        bool is_in_order = rs_same(rs_py_string(rs_py_key_at(slices, i)), stored->name);
        rs_zero_range range =
            rs_zero_tensor_range(0, rs_shape_elements(&stored->shape), r->ranks, rank);
        rs_torch_tensor slice;
        RS_TRY(rs_torch_tensor_of(
            &slice, own, is_in_order ? rs_py_at(slices, i) : rs_py_get(slices, stored->name),
            stored->name, r->err));
        if (shard != RS_NONE)
            RS_TRY(rs_torch_place_flat(r->metadata, shard, RS_WEIGHT, &slice, 0, range.begin,
                                       range.count, r->err));
    }
    return RS_OK;
}

/* Loads another rank's model file, which must be of rank 0's step. */
static rs_status load_other_rank(rs_torch_archive *own, rs_zero_reader *r, int rank,
                                 rs_arena *header) {
    int64_t steps[2] = {0, 0};
    RS_TRY(
        rs_step_folder_load(own, &r->folder, rs_zero_model_name(true, rank).text, header, r->err));
    rs_py_integer(&steps[0], rs_py_get(r->model.root, "global_steps"));
    rs_py_integer(&steps[1], rs_py_get(own->root, "global_steps"));
    if (steps[0] != steps[1])
        return rs_fail(r->err, RS_ECORRUPT, "%s is of step %" PRId64 ", but %s is of step %" PRId64,
                       own->file->path, steps[1], r->model.file->path, steps[0]);
    return RS_OK;
}

rs_status rs_zero_check_model_steps(rs_zero_reader *r) {
    rs_torch_archive own;
    for (int rank = 1; rank < r->ranks; rank++)
        RS_TRY_IN_SCRATCH(header, load_other_rank(&own, r, rank, &header));
    return RS_OK;
}

/* Reads the model file of a rank after the first. Without frozen parameters or client state it only
 * repeats the first at length, and is left for `verify` to parse. */
static rs_status read_other_rank(bool *differs, module *m, int rank, rs_arena *header) {
    rs_zero_reader *r = m->r;
    rs_source *source = r->folder.source;
    rs_torch_archive own;
    if (rs_py_length(rs_py_get(r->model.root, "frozen_param_shapes")) == 0 &&
        !rs_zero_has_client_state(r->model.root) && !source->options->faults) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, header, r->err, "%s%s", r->folder.prefix,
                               rs_zero_model_name(true, rank).text));
        RS_TRY(rs_source_use_unread(&own.index, source, name, r->err));
        RS_TRY(rs_source_hold_header(source, own.index, name, rs_zip_scan_first_name, r->err));
        return rs_torch_check_name(r->metadata->files.items[own.index], r->err);
    }
    RS_TRY(load_other_rank(&own, r, rank, header));
    RS_TRY(rs_torch_check_name(own.file, r->err));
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
        RS_TRY(rs_step_folder_load(&own, &r->folder, rs_zero_model_name(true, rank).text,
                                   r->metadata->arena, r->err));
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

/* Blanks the module's entries that are in the metadata. The others are declared as state, unless
 * the rules drop them or they are empty. */
static rs_status blank_module(module *m) {
    rs_zero_reader *r = m->r;
    rs_py *tensors = rs_py_get(r->model.root, "module");
    rs_py *blank;
    RS_NEW(blank, 1, r->metadata->arena, r->err);
    *blank = rs_zero_blank;
    for (size_t i = 0; i < rs_py_length(tensors); i++) {
        const char *name = rs_py_string(rs_py_key_at(tensors, i));
        size_t index = index_of(m, rs_py_key_at(tensors, i));
        if (index != RS_NONE && m->stored.items[index].shard != RS_NONE)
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
