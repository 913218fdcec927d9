/* Finding a DeepSpeed checkpoint's files, and reading its model files. */
#include "deepspeed.h"

#include "io/folder.h"

/* transformers' Trainer keeps it beside the step's folder, and cannot resume without it. */
#define TRAINER_SCHEDULE "scheduler.pt"

/* The keys of a model file that describe its tensors, or are written anew. */
static const char *const understood_keys[] = {
    "module",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "frozen_param_fragments",
    "global_steps",
    "global_samples",
    "dp_world_size",
    "mp_world_size",
    "checkpoint_parallel_dimensions",
    "ds_version",
    "universal_checkpoint_info",
    "sparse_tensor_module_names",
};

static const struct {
    const char *pattern;
    const char *variant;
} unsupported_files[] = {
    {"layer_*_expert_*", "mixture-of-experts layers"},
    {"expp_rank_*", "mixture-of-experts layers"},
    {"layer_*", "a PipelineModule"},
    {"*mp_rank_01_*", "tensor or pipeline parallelism"},
    {"offloaded_tensors", "NVMe offload"},
};

static bool probe(const rs_source *source) {
    RS_EACH (name, source->names)
        if (rs_ends_with(*name, "_model_states.pt") || rs_ends_with(*name, "_optim_states.pt"))
            return true;
    /* A run folder may have a link of that name. */
    const char *path;
    rs_path_kind kind = RS_PATH_ABSENT;
    if (rs_source_has(source, RS_ZERO_POINTER))
        rs_source_locate(&path, &kind, source, RS_ZERO_POINTER, source->probe_failure);
    return kind == RS_PATH_FILE || rs_source_has(source, RS_ZERO_UNIVERSAL_POINTER);
}

static rs_status current_step(const char **tag, rs_source *source, rs_error *err) {
    const char *pointer =
        rs_source_has(source, RS_ZERO_POINTER) ? RS_ZERO_POINTER : RS_ZERO_UNIVERSAL_POINTER;
    return rs_source_has(source, pointer) ? rs_read_pointer(tag, source, pointer, err) : RS_OK;
}

static rs_status enter(rs_zero_reader *r, rs_source *source) {
    const char *tag = NULL;
    RS_TRY(current_step(&tag, source, r->err));
    RS_TRY(rs_step_folder_enter(&r->folder, source, tag, r->err));
    for (size_t i = 0; i < RS_COUNT(unsupported_files); i++) {
        const char *name = rs_step_folder_find(&r->folder, unsupported_files[i].pattern);
        if (name)
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s/%s%s shows that the job used DeepSpeed with %s, which is not "
                           "supported",
                           source->folder, r->folder.prefix, name, unsupported_files[i].variant);
    }
    r->is_stage3 = rs_step_folder_find(&r->folder, "zero_pp_rank_*_model_states.pt") != NULL;
    RS_TRY(rs_step_folder_load(&r->model, &r->folder, rs_zero_model_name(r->is_stage3, 0).text,
                               r->scratch, r->err));
    int64_t ranks = 0;
    int64_t model_parallel = 1;
    rs_py_integer(&ranks, rs_py_get(r->model.root, "dp_world_size"));
    rs_py_integer(&model_parallel, rs_py_get(r->model.root, "mp_world_size"));
    if (ranks < 1 || ranks > RS_MAX_DEGREE || !rs_py_get(r->model.root, "module"))
        return rs_fail(r->err, RS_ECORRUPT, "%s is not a model file of DeepSpeed's",
                       r->model.file->path);
    if (model_parallel != 1)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s shows that the job used DeepSpeed with tensor or pipeline parallelism, "
                       "which is not supported",
                       r->model.file->path);
    r->ranks = (int)ranks;
    return RS_OK;
}

/* ---- The module. ---- */

/* A key of the module's state_dict. */
typedef struct key {
    rs_torch_tensor tensor; /* in stage 3, a parameter's is empty */
    bool is_trained;
    bool is_frozen;
    bool is_buffer;
} key;

typedef struct module {
    rs_zero_reader *r;
    rs_sightings sightings;
    RS_ARRAY(key) keys; /* one for each sighting */
    rs_map by_name;
    rs_map by_place; /* the first key of a tensor at each offset, with each shape */
} module;

static rs_status find_or_add(size_t *index, module *m, const char *name) {
    rs_zero_reader *r = m->r;
    if (!name)
        return rs_fail(r->err, RS_ECORRUPT, "%s has a tensor without a name", r->model.file->path);
    *index = rs_map_get(&m->by_name, name);
    if (*index != RS_NONE)
        return RS_OK;
    *index = m->keys.count;
    rs_sighting seen = {.name = name, .has_shape = true, .path = r->model.file->path};
    RS_PUSH(m->sightings, seen, r->scratch, r->err);
    RS_PUSH(m->keys, (key){0}, r->scratch, r->err);
    return rs_map_put(&m->by_name, name, *index, r->scratch, r->err);
}

static rs_status find_tie(module *m, size_t index) {
    rs_zero_reader *r = m->r;
    const rs_torch_tensor *tensor = &m->keys.items[index].tensor;
    const char *place;
    RS_TRY(rs_arena_printf(&place, r->scratch, r->err, "%" PRIu64 " %s", tensor->offset,
                           rs_shape_label(&tensor->shape).text));
    size_t first = rs_map_get(&m->by_place, place);
    if (first == RS_NONE)
        return rs_map_put(&m->by_place, place, index, r->scratch, r->err);
    if (first != index && rs_torch_same_tensor(tensor, &m->keys.items[first].tensor))
        m->sightings.items[index].same_as = m->sightings.items[first].name;
    return RS_OK;
}

static rs_status list_tensors(module *m) {
    rs_zero_reader *r = m->r;
    const rs_py *tensors = rs_py_get(r->model.root, "module");
    for (size_t i = 0; i < rs_py_length(tensors); i++) {
        const char *name = rs_py_string(rs_py_key_at(tensors, i));
        size_t index;
        if (name && rs_ends_with(name, "_extra_state")) {
            RS_TRY(rs_note(r->catalog, r->err, "dropped '%s', which is no weight", name));
            continue;
        }
        RS_TRY(find_or_add(&index, m, name));
        rs_torch_tensor *tensor = &m->keys.items[index].tensor;
        RS_TRY(rs_torch_tensor_of(tensor, &r->model, rs_py_at(tensors, i), name, r->err));
        m->sightings.items[index].shape = tensor->shape;
        RS_TRY(find_tie(m, index));
    }
    return RS_OK;
}

static rs_status take_shapes(module *m, const rs_py *shapes, bool is_trained) {
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index;
        RS_TRY(find_or_add(&index, m, rs_py_string(rs_py_key_at(shapes, i))));
        if (!rs_py_shape(&m->sightings.items[index].shape, rs_py_at(shapes, i)))
            return rs_fail(m->r->err, RS_ECORRUPT, "%s has no valid shape for '%s'",
                           m->r->model.file->path, m->sightings.items[index].name);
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
        m->sightings.items[alias].shape = m->sightings.items[owner].shape;
        m->keys.items[alias] = m->keys.items[owner];
        m->sightings.items[rs_max(alias, owner)].same_as =
            m->sightings.items[rs_min(alias, owner)].name;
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
                           m->r->model.file->path, m->sightings.items[i].name);
    }
    return RS_OK;
}

static size_t view_named(const module *m, const rs_py *name) {
    const rs_layout *layout = &m->r->catalog->layout;
    size_t view = m->sightings.items[index_of(m, name)].view;
    if (view == RS_NONE || !layout->views.items[view].is_alias)
        return view;
    return rs_layout_original(layout, &layout->views.items[view]) - layout->views.items;
}

static rs_status list_buffer(module *m, const rs_py *shapes) {
    rs_zero_reader *r = m->r;
    rs_zero_buffer buffer = {0};
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        size_t index = index_of(m, rs_py_key_at(shapes, i));
        const rs_sighting *seen = &m->sightings.items[index];
        rs_zero_member member = {seen->name, view_named(m, rs_py_key_at(shapes, i)),
                                 .elements = rs_shape_elements(&seen->shape)};
        if (member.view == RS_NONE)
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
    const rs_py *buffers = rs_py_get(r->model.root, "param_shapes");
    m->keys.capacity = m->sightings.capacity = rs_py_length(rs_py_get(r->model.root, "module"));
    RS_NEW(m->keys.items, m->keys.capacity, r->scratch, r->err);
    RS_NEW(m->sightings.items, m->sightings.capacity, r->scratch, r->err);
    RS_TRY(list_tensors(m));
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(take_shapes(m, rs_py_at(buffers, i), true));
    RS_TRY(take_shapes(m, rs_py_get(r->model.root, "frozen_param_shapes"), false));
    take_aliases(m);
    RS_TRY(check_placeholders(m));
    RS_TRY(rs_bind_stacks(r->catalog, RS_TORCH_FRAMEWORK, &m->sightings, r->scratch, r->err));
    for (size_t i = 0; i < rs_py_length(buffers); i++)
        RS_TRY(list_buffer(m, rs_py_at(buffers, i)));
    return RS_OK;
}

static rs_status place_weights(module *m, bool has_masters) {
    rs_zero_reader *r = m->r;
    r->master_slot = r->dtype == RS_F32 ? RS_WEIGHT : RS_MASTER;
    for (size_t i = 0; i < m->keys.count; i++) {
        const key *k = &m->keys.items[i];
        const rs_sighting *seen = &m->sightings.items[i];
        bool is_placeholder = r->is_stage3 && (k->is_trained || k->is_frozen);
        bool is_master = has_masters && k->is_trained && r->master_slot == RS_WEIGHT;
        if (seen->view == RS_NONE || seen->same_as || k->tensor.dtype == RS_NO_DTYPE)
            continue;
        if (!k->is_buffer) {
            RS_PUSH(r->trainable, seen->view, r->scratch, r->err);
            RS_PUSH(r->trainable_shapes, seen->shape, r->scratch, r->err);
        }
        if (!is_placeholder && !is_master)
            RS_TRY(rs_place_stacked(&r->placer, seen->view, RS_WEIGHT, &k->tensor, NULL, NULL,
                                    r->err));
    }
    return RS_OK;
}

/* Stage 3 cuts frozen parameters too, and keeps the slices in the model files. Without any, those
 * files only repeat the first, at length, and are left for `verify` to parse. */
static rs_status read_frozen_slices(module *m, int rank, rs_arena *header) {
    rs_zero_reader *r = m->r;
    const rs_py *shapes = rs_py_get(r->model.root, "frozen_param_shapes");
    rs_torch_archive own = r->model;
    int64_t steps[2] = {0, 0};
    if (rs_py_length(shapes) == 0 && !r->catalog->faults)
        return rs_step_folder_use(&own.index, &r->folder, rs_zero_model_name(true, rank).text,
                                  r->err);
    if (rank > 0)
        RS_TRY(rs_step_folder_load(&own, &r->folder, rs_zero_model_name(true, rank).text, header,
                                   r->err));
    rs_py_integer(&steps[0], rs_py_get(r->model.root, "global_steps"));
    rs_py_integer(&steps[1], rs_py_get(own.root, "global_steps"));
    if (steps[0] != steps[1])
        return rs_fail(r->err, RS_ECORRUPT, "%s is of step %" PRId64 ", but %s is of step %" PRId64,
                       own.file->path, steps[1], r->model.file->path, steps[0]);
    const rs_py *slices = rs_py_get(own.root, "frozen_param_fragments");
    for (size_t i = 0; i < rs_py_length(shapes); i++) {
        const rs_sighting *seen = &m->sightings.items[index_of(m, rs_py_key_at(shapes, i))];
        size_t view = view_named(m, rs_py_key_at(shapes, i));
        bool is_in_order = rs_same(rs_py_string(rs_py_key_at(slices, i)), seen->name);
        rs_zero_piece piece =
            rs_zero_cut_tensor(0, rs_shape_elements(&seen->shape), r->ranks, rank);
        rs_torch_tensor slice;
        RS_TRY(rs_torch_tensor_of(&slice, &own,
                                  is_in_order ? rs_py_at(slices, i) : rs_py_get(slices, seen->name),
                                  seen->name, r->err));
        if (view != RS_NONE)
            RS_TRY(rs_torch_place_flat(r->catalog, view, RS_WEIGHT, &slice, 0, piece.begin,
                                       piece.count, r->err));
    }
    return RS_OK;
}

/* ---- The run. ---- */

static rs_status keep_other_keys(rs_zero_reader *r) {
    const rs_py *root = r->model.root;
    rs_json_begin_object(&r->own, "model_file");
    for (size_t i = 0; i < rs_py_length(root); i++) {
        const char *name = rs_py_string(rs_py_key_at(root, i));
        bool is_understood = !name;
        for (size_t known = 0; known < RS_COUNT(understood_keys); known++)
            is_understood |= rs_same(name, understood_keys[known]);
        if (!is_understood)
            RS_TRY(rs_torch_put_plain(&r->own, name, r->catalog, &r->model, rs_py_at(root, i),
                                      r->err));
    }
    rs_json_end_object(&r->own);
    return RS_OK;
}

/* The engine counts the steps that overflowed in fp16, and Adam does not. */
static rs_status finish_run(rs_zero_reader *r) {
    rs_run_state *run = &r->catalog->run;
    int64_t steps = RS_UNKNOWN;
    rs_py_integer(&steps, rs_py_get(r->model.root, "global_steps"));
    rs_py_integer(&run->consumed_samples, rs_py_get(r->model.root, "global_samples"));
    run->step = r->step != RS_UNKNOWN ? r->step : steps < 0 ? RS_UNKNOWN : steps;
    rs_json_put_integer(&r->own, "uncounted_steps", steps > run->step ? steps - run->step : 0);
    if (steps >= 0 && steps != run->step)
        RS_TRY(rs_note(r->catalog, r->err,
                       "the engine is at step %" PRId64 " and the optimizer at step %" PRId64
                       ", which is what other formats get",
                       steps, run->step));
    RS_TRY(keep_other_keys(r));
    rs_json_end_object(&r->own);
    return rs_torch_keep_own(r->catalog, r->own.text, r->err);
}

static rs_status read_optimizer(rs_zero_reader *r, bool is_partitioned, bool is_universal) {
    if (is_universal)
        return rs_zero_read_universal(r);
    if (is_partitioned)
        return rs_zero_read_partitions(r);
    if (!rs_py_is_none(rs_py_get(r->model.root, "optimizer")))
        return rs_zero_read_unsharded(r);
    if (r->buffers.count == 0 || r->folder.source->options->wants_weights_only)
        return RS_OK;
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s is of a job with ZeRO, but the *_optim_states.pt files beside it are "
                   "missing; --weights-only does without them",
                   r->model.file->path);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    rs_text own = {.arena = scratch};
    rs_zero_reader r = {catalog,
                        .placer = {.catalog = catalog},
                        .step = RS_UNKNOWN,
                        .own = {.text = &own},
                        .scratch = scratch,
                        .err = err};
    module m = {.r = &r};
    catalog->layout.topology = rs_single_rank;
    rs_json_begin_object(&r.own, NULL);
    RS_TRY(enter(&r, source));
    bool is_universal = rs_step_folder_find(&r.folder, "zero") != NULL;
    bool is_partitioned = r.is_stage3 || rs_step_folder_find(&r.folder, "*_optim_states.pt");
    RS_TRY(bind_module(&m));
    RS_TRY(place_weights(&m, is_universal || is_partitioned));
    for (int rank = 0; r.is_stage3 && rank < r.ranks; rank++)
        RS_TRY_IN_SCRATCH(header, read_frozen_slices(&m, rank, &header));
    RS_TRY(read_optimizer(&r, is_partitioned, is_universal));
    rs_catalog_derive_weights(catalog, r.dtype != RS_NO_DTYPE ? r.dtype : RS_BF16);
    RS_TRY(finish_run(&r));
    RS_TRY(rs_source_attach(source, TRAINER_SCHEDULE, RS_OF_RUN, err));
    return rs_step_folder_leave(&r.folder, err);
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

const rs_format rs_format_deepspeed = {
    .name = "deepspeed",
    .framework = RS_TORCH_FRAMEWORK,
    .parallelism = RS_HAS_SHARDING,
    .probe = probe,
    .current_step = current_step,
    .read = read_folder,
    .draft = rs_zero_draft,
};
