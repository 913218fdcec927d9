/* Reading verl's rank files. Rank 0's become a state tree, which gives each value a shard and a
 * slot. The other ranks' files are then opened one at a time, and only add their parts. */
#include "verl.h"

#include "checkpoint/losses.h"

#define MODEL_ROOT "model."
#define OPTIMIZER_ROOT "optimizer."
#define MOST_VALUES (UINT64_C(1) << 19)

/* A value of a rank's file. Every rank has the same ones, in the same order. */
typedef struct rank_value {
    const char *name; /* of a weight, or the key in a parameter's state */
    int64_t position; /* of that parameter in the optimizer; -1 for a weight */
    rs_py *py;
    rs_dtensor tensor; /* without a type if it is no tensor */
    size_t entry;      /* in the tree, or RS_NONE */
} rank_value;

typedef RS_ARRAY(rank_value) values;
typedef RS_ARRAY(rs_indices) units; /* each lists stored tensors */

/* The files of one kind, with rank 0's. */
typedef struct rank_files {
    const char *kind;
    rs_torch_archive archive;
    values values;
    units units; /* by position, if they hold FSDP1's flat state */
} rank_files;

static rs_status add_value(values *out, rs_verl_reader *v, const rs_torch_archive *archive,
                           rank_value next, int rank, rs_arena *arena) {
    rs_error *err = v->tree.err;
    if (!next.name || out->count >= MOST_VALUES)
        return rs_fail(err, RS_EUNSUPPORTED, "%s has too many values, or one without a name",
                       archive->file->path);
    if (next.py->kind == RS_PY_OBJECT)
        RS_TRY(rs_dtensor_of(&next.tensor, archive, next.py, rank, v->ranks, next.name, err));
    if (!v->sharding && next.tensor.mesh) {
        v->sharding = next.tensor.sharding;
        RS_TRY(rs_mesh_to_json(&v->own, next.tensor.mesh, v->tree.scratch, err));
    }
    if (next.tensor.mesh && next.tensor.sharding != v->sharding)
        return rs_fail(err, RS_EUNSUPPORTED, "%s: '%s' is cut among %d ranks, and others among %d",
                       archive->file->path, next.name, next.tensor.sharding, v->sharding);
    if (next.tensor.mesh && next.tensor.axis != 0)
        rs_json_put_bool(&v->own, "cuts_other_axes", true);
    next.entry = RS_NONE;
    RS_PUSH(*out, next, arena, err);
    return RS_OK;
}

static rs_status open_rank(rank_files *out, rs_verl_reader *v, int rank, rs_arena *arena) {
    rs_error *err = v->tree.err;
    rs_label name = rs_verl_file_name(out->kind, v->ranks, rank);
    rs_step_folder folder = {.source = v->tree.source,
                             .prefix = v->folders.prefixes[RS_VERL_IN_ROLE]};
    if (!rs_verl_has(v, name.text))
        return rs_fail(err, RS_ECORRUPT,
                       "%s/%s%s is missing; if the nodes saved to their own disks, give all their "
                       "folders",
                       v->tree.metadata->path, folder.prefix, name.text);
    RS_TRY(rs_step_folder_load(&out->archive, &folder, name.text, arena, err));
    RS_TRY(rs_torch_check_name(out->archive.file, err));
    bool is_model = rs_same(out->kind, "model");
    const rs_py *dict = is_model ? out->archive.root : rs_py_get(out->archive.root, "state");
    if (!dict || dict->kind != RS_PY_DICT ||
        (!is_model &&
         (rs_py_length(out->archive.root) != 2 || !rs_py_get(out->archive.root, "param_groups"))))
        return rs_fail(err, RS_EUNSUPPORTED, "%s holds no plain state dict of %s",
                       out->archive.file->path, is_model ? "a model" : "an optimizer");
    for (size_t i = 0; i < rs_py_length(dict); i++) {
        rs_py *member = rs_py_at(dict, i);
        rank_value next = {
            .name = rs_py_string(rs_py_key_at(dict, i)), .position = -1, .py = member};
        if (is_model)
            RS_TRY(add_value(&out->values, v, &out->archive, next, rank, arena));
        else if (!rs_py_integer(&next.position, rs_py_key_at(dict, i)) || next.position < 0)
            return rs_fail(err, RS_EUNSUPPORTED, "%s does not number its parameters",
                           out->archive.file->path);
        for (size_t j = 0; !is_model && j < rs_py_length(member); j++) {
            next.name = rs_py_string(rs_py_key_at(member, j));
            next.py = rs_py_at(member, j);
            RS_TRY(add_value(&out->values, v, &out->archive, next, rank, arena));
        }
    }
    return RS_OK;
}

/* ---- Rank 0's values as entries. ---- */

static bool is_tensor(const rank_value *own) {
    return own->tensor.local.dtype != RS_NO_DTYPE;
}

/* `whole` is the shape of a parameter whose flat state this is, or NULL. Such an entry has no
 * chunks, as place_flat adds its elements. */
static rs_status add_entry(rs_tree_reader *r, const rank_files *files, rank_value *own,
                           const char *key, const rs_shape *whole) {
    rs_state_entry entry = {.key = key,
                            .is_tensor = is_tensor(own),
                            .dtype = own->tensor.local.dtype,
                            .shape = whole ? *whole : own->tensor.shape};
    rs_state_chunk chunk = {.file = files->archive.index,
                            .archive = &files->archive,
                            .value = own->py,
                            .tensor = entry.is_tensor ? &own->tensor.local : NULL};
    if (r->tree.entries.count >= 2 * MOST_VALUES)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s has too many values",
                       files->archive.file->path);
    if (!whole)
        RS_PUSH(entry.chunks, chunk, r->scratch, r->err);
    own->entry = r->tree.entries.count;
    return rs_state_add(&r->tree, entry, r->scratch, r->err);
}

/* FSDP cuts parameters, and leaves buffers whole. */
static rs_status read_model(rs_verl_reader *v, rank_files *files) {
    rs_tree_reader *r = &v->tree;
    RS_TRY(open_rank(files, v, 0, r->scratch));
    r->tree.path = files->archive.file->path;
    RS_EACH (own, files->values) {
        const char *key;
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err, MODEL_ROOT "%s", own->name));
        if (is_tensor(own))
            RS_TRY(add_entry(r, files, own, key, NULL));
        else
            RS_TRY(rs_metadata_declare(r->metadata, (rs_extra_state){.name = "extra-state"}, r->err,
                                       "the extra state of modules ('%s')", own->name));
    }
    if (r->tree.entries.count == 0)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s holds no weights", r->tree.path);
    RS_NEW(r->uses, r->tree.entries.count, r->scratch, r->err);
    RS_TRY(rs_tree_read_model(r));
    RS_EACH (own, files->values)
        if (own->entry != RS_NONE && r->uses[own->entry].is_slot && v->sharding &&
            !own->tensor.mesh)
            r->metadata->layout.shards.items[r->uses[own->entry].shard].is_buffer = true;
    return RS_OK;
}

/* ---- FSDP1. Its optimizer has one flat parameter for each unit, in equal parts with padding. */

static rs_status find_units(units *out, rs_tree_reader *r) {
    const rs_metadata *metadata = r->metadata;
    bool *is_listed;
    RS_NEW(is_listed, metadata->model.params.count, r->scratch, r->err);
    for (int is_layer = 0; is_layer < 2; is_layer++) {
        const char *last = NULL;
        RS_EACH (weight, r->stored_tensors) {
            if (weight->shard == RS_NONE || (rs_verl_unit_length(weight->name) > 0) != is_layer)
                continue;
            const rs_shard *shard = &metadata->layout.shards.items[weight->shard];
            size_t param = shard->boxes.items[0].param;
            rs_dtype dtype = metadata->model.params.items[param].slots[RS_WEIGHT].dtype;
            if (is_listed[param] || shard->is_buffer || !rs_dtype_is_castable(dtype))
                continue;
            is_listed[param] = true;
            if (!last || !rs_verl_same_unit(last, weight->name))
                RS_PUSH(*out, (rs_indices){0}, r->scratch, r->err);
            RS_PUSH(out->items[out->count - 1], weight - r->stored_tensors.items, r->scratch,
                    r->err);
            last = weight->name;
        }
    }
    return RS_OK;
}

static bool is_flat(const rank_value *own) {
    return is_tensor(own) && own->tensor.shape.ndim > 0;
}

/* Nothing records how a job wrapped its model, so every size must confirm verl's default. */
static bool units_fit(const rs_verl_reader *v, const rank_files *files, const rs_py *groups) {
    const rs_py *numbers = rs_py_get(rs_py_at(groups, 0), "params");
    bool fits = rs_py_length(groups) == 1 && rs_py_length(numbers) == files->units.count;
    int64_t number;
    for (size_t i = 0; fits && i < files->units.count; i++)
        fits = rs_py_integer(&number, rs_py_at(numbers, i)) && number == (int64_t)i;
    RS_EACH (own, files->values) {
        uint64_t elements = 0;
        if (!fits || (uint64_t)own->position >= files->units.count)
            return false;
        RS_EACH (member, files->units.items[own->position])
            fits &= rs_add_u64(&elements, elements,
                               rs_shape_elements(&v->tree.stored_tensors.items[*member].shape));
        if (is_flat(own))
            fits &= own->tensor.shape.ndim == 1 && !own->tensor.mesh &&
                    own->tensor.shape.dims[0] == rs_divide_up(elements, rs_max(v->sharding, 1));
    }
    return fits;
}

/* Gives each parameter its unit's entries, and lists the parameters in the one group. */
static rs_status add_unit_entries(rs_verl_reader *v, rank_files *files, rs_py *groups) {
    rs_tree_reader *r = &v->tree;
    rs_py names = {.kind = RS_PY_LIST};
    RS_TRY(find_units(&files->units, r));
    if (!units_fit(v, files, groups))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has FSDP1's flat state, but not of the root and each layer (%zu units), "
                       "so its parameters are in doubt; the job may have had LoRA, use_orig_params "
                       "or its own wrap_policy. --weights-only converts the rest",
                       files->archive.file->path, files->units.count);
    RS_EACH (own, files->values) {
        RS_EACH (member, files->units.items[own->position]) {
            const rs_stored_tensor *weight = &r->stored_tensors.items[*member];
            const char *key;
            RS_TRY(rs_arena_printf(&key, r->scratch, r->err, OPTIMIZER_ROOT "state.%s.%s",
                                   weight->name, own->name));
            RS_TRY(add_entry(r, files, own, key, is_flat(own) ? &weight->shape : NULL));
        }
    }
    RS_EACH (unit, files->units) {
        RS_EACH (member, *unit) {
            rs_py *name;
            RS_NEW(name, 1, r->scratch, r->err);
            *name = (rs_py){.kind = RS_PY_STRING, .text = r->stored_tensors.items[*member].name};
            RS_PUSH(names.children, name, r->scratch, r->err);
        }
    }
    return rs_py_set(rs_py_at(groups, 0), "params", names, r->scratch, r->err);
}

static rs_status place_flat(rs_verl_reader *v, const rs_indices *unit, const rank_value *own,
                            int rank) {
    rs_tree_reader *r = &v->tree;
    uint64_t length = own->tensor.shape.dims[0];
    uint64_t first = length * (rank % rs_max(v->sharding, 1));
    uint64_t at = 0;
    int slot;
    RS_TRY(rs_torch_slot(&slot, r->metadata, own->name, r->err));
    RS_EACH (member, *unit) {
        const rs_stored_tensor *weight = &r->stored_tensors.items[*member];
        uint64_t begin = rs_max(at, first);
        uint64_t end = rs_min(at + rs_shape_elements(&weight->shape), first + length);
        if (begin < end)
            RS_TRY(rs_torch_place_flat(r->metadata, weight->shard, slot, &own->tensor.local,
                                       begin - first, begin - at, end - begin, r->err));
        at += rs_shape_elements(&weight->shape);
    }
    return RS_OK;
}

/* ---- The optimizer, and the other ranks. ---- */

/* Early releases save no fsdp_config.json. There FSDP1 shows in state that is no DTensor. */
static bool is_fsdp1(const rs_verl_reader *v, const rank_files *files) {
    int64_t version = 0;
    if (rs_json_integer(&version, rs_json_get(v->config, RS_VERL_VERSION)))
        return version == 1;
    RS_EACH (own, files->values)
        if (is_flat(own))
            return v->sharding && !own->tensor.mesh;
    return false;
}

/* State such as Adafactor's is not cut as its parameter is, so the ranks' parts have no place. */
static rs_status refuse_reduced(rs_tree_reader *r, const rank_files *files) {
    RS_EACH (param, r->metadata->model.params)
        for (int slot = 0; slot < r->metadata->model.slot_count; slot++)
            if (param->slots[slot].shape && !param->slots[slot].is_scalar)
                return rs_fail(
                    r->err, RS_EUNSUPPORTED,
                    "%s: the %s of '%s' is not shaped like it; --weights-only converts the rest",
                    files->archive.file->path, r->metadata->model.slot_names[slot], param->name);
    return RS_OK;
}

static rs_status read_optimizer(rs_verl_reader *v, rank_files *files) {
    rs_tree_reader *r = &v->tree;
    size_t weights = r->tree.entries.count;
    const rs_tree_use *of_weights = r->uses;
    RS_TRY(open_rank(files, v, 0, r->scratch));
    rank_value *groups;
    RS_NEW(groups, 1, r->scratch, r->err);
    groups->py = rs_py_get(files->archive.root, "param_groups");
    bool has_units = is_fsdp1(v, files);
    RS_PUSH(r->optimizers, OPTIMIZER_ROOT, r->scratch, r->err);
    RS_TRY(add_entry(r, files, groups, OPTIMIZER_ROOT "param_groups", NULL));
    if (has_units)
        RS_TRY(add_unit_entries(v, files, groups->py));
    for (size_t i = 0; !has_units && i < files->values.count; i++) {
        rank_value *own = &files->values.items[i];
        const char *key;
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err, OPTIMIZER_ROOT "state.%" PRId64 ".%s",
                               own->position, own->name));
        RS_TRY(add_entry(r, files, own, key, NULL));
    }
    RS_NEW(r->uses, r->tree.entries.count, r->scratch, r->err);
    memcpy(r->uses, of_weights, weights * sizeof *of_weights);
    if (!has_units)
        RS_TRY(rs_tree_name_positions(r));
    if (!r->unread)
        RS_TRY(rs_tree_read_optimizer(r));
    if (r->unread)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "the optimizer in %s cannot be read, as %s; --weights-only converts the rest",
            files->archive.file->path, r->unread);
    RS_TRY(refuse_reduced(r, files));
    RS_EACH (own, files->values)
        if (has_units && is_flat(own))
            RS_TRY(place_flat(v, &files->units.items[own->position], own, 0));
    rs_json_begin_object(&v->own, "config");
    RS_JSON_EACH (member, v->config)
        rs_json_put_value(&v->own, member.key, member.value);
    rs_json_put_integer(&v->own, RS_VERL_VERSION, has_units ? 1 : 2);
    rs_json_end_object(&v->own);
    rs_verl_put_members(&v->own, r->metadata->run.groups);
    return RS_OK;
}

/* Whether a rank's value has the key, the shape and any count that rank 0's has. */
static rs_status agrees(bool *out, rs_verl_reader *v, const rank_files *first,
                        const rank_files *files, size_t index) {
    const rank_value *a = &first->values.items[index];
    const rank_value *b = &files->values.items[index];
    double counts[2];
    *out = rs_same(a->name, b->name) && a->position == b->position &&
           a->tensor.local.dtype == b->tensor.local.dtype && a->tensor.axis == b->tensor.axis &&
           rs_shape_equal(&a->tensor.shape, &b->tensor.shape);
    if (!*out || a->position < 0 || !rs_same(a->name, "step") ||
        v->tree.source->options->trusts_replicas)
        return RS_OK;
    RS_TRY(rs_torch_number(&counts[0], &first->archive, a->py, v->tree.err));
    RS_TRY(rs_torch_number(&counts[1], &files->archive, b->py, v->tree.err));
    *out = counts[0] == counts[1];
    return RS_OK;
}

static rs_status add_rank(rs_verl_reader *v, const rank_files *first, int rank, rs_arena *arena) {
    rs_tree_reader *r = &v->tree;
    rank_files files = {.kind = first->kind};
    RS_TRY(open_rank(&files, v, rank, arena));
    bool is_same = files.values.count == first->values.count;
    for (size_t i = 0; is_same && i < files.values.count; i++)
        RS_TRY(agrees(&is_same, v, first, &files, i));
    if (!is_same)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s and %s differ in their keys, shapes or step; they are from two saves",
                       first->archive.file->path, files.archive.file->path);
    RS_EACH (own, files.values) {
        size_t entry = first->values.items[own - files.values.items].entry;
        const rs_tree_use *use = entry == RS_NONE ? NULL : &r->uses[entry];
        if (first->units.count > 0 && is_flat(own))
            RS_TRY(place_flat(v, &first->units.items[own->position], own, rank));
        else if (use && use->is_slot && (own->position < 0 || is_flat(own)))
            RS_TRY(rs_torch_place(&r->placer, use->shard, use->slot, &own->tensor.local,
                                  own->tensor.origin, r->err));
    }
    return RS_OK;
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_verl_reader v = {
        .tree = {.source = source,
                 .metadata = metadata,
                 .profile = rs_profile_named(RS_VERL_FORMAT, NULL),
                 .tree = {.metadata = metadata},
                 .model = MODEL_ROOT,
                 .placer = {.metadata = metadata},
                 .scratch = scratch,
                 .err = err},
        .own = {.arena = scratch},
    };
    rank_files files[] = {{.kind = "model"}, {.kind = "optim"}};
    rs_json_begin_object(&v.own, NULL);
    RS_TRY(rs_verl_read_configs(&v));
    metadata->layout.topology = rs_single_rank;
    RS_TRY(read_model(&v, &files[0]));
    bool has_optimizer = false;
    for (int rank = 0; rank < v.ranks && !has_optimizer; rank++)
        has_optimizer = !source->options->skips_optimizer &&
                        rs_verl_has(&v, rs_verl_file_name("optim", v.ranks, rank).text);
    if (has_optimizer)
        RS_TRY(read_optimizer(&v, &files[1]));
    for (int kind = 0; kind <= has_optimizer; kind++)
        for (int rank = 1; rank < v.ranks; rank++)
            RS_TRY_IN_SCRATCH(arena, add_rank(&v, &files[kind], rank, &arena));
    rs_topology *topology = &metadata->layout.topology;
    topology->sharding = (int)rs_max(v.sharding, 1);
    topology->dp = v.ranks / topology->sharding;
    topology->strategy = topology->sharding > 1 ? RS_STAGE3 : RS_V1;
    metadata->layout.scheme = topology->sharding > 1 ? RS_FSDP_SCHEME : NULL;
    RS_TRY(rs_verl_read_state(&v));
    rs_json_end_object(&v.own);
    return rs_torch_keep_own(metadata, &v.own, err);
}

rs_status rs_verl_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
