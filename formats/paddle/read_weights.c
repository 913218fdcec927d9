/* The stored tensors of a hybrid checkpoint: their names, shapes and weights. */
#include "structured.h"

#include "checkpoint/read_ahead.h"
#include "container/items.h"
#include "container/safetensors.h"

typedef struct stored_weight {
    size_t stored_tensor;
    size_t file;
    rs_array array;
} stored_weight;

typedef struct weight_reader {
    rs_hybrid_reader *r;
    rs_stored_tensors stored_tensors;
    rs_names static_names; /* for each stored tensor; NULL if no file gives it */
    RS_ARRAY(stored_weight) weights;
    rs_cell cell;
    rs_map by_name; /* this cell's stored tensors */
    rs_map by_static;
    size_t *counts; /* (cells) of stored tensors */
} weight_reader;

static rs_status add_stored_tensor(weight_reader *w, rs_stored_tensor tensor,
                                   const char *static_name) {
    rs_arena *scratch = w->r->scratch;
    rs_error *err = w->r->err;
    size_t index = w->stored_tensors.count;
    RS_TRY(rs_arena_printf(&tensor.name, scratch, err, "%s", tensor.name));
    RS_TRY(rs_map_put(&w->by_name, tensor.name, index, scratch, err));
    if (static_name) {
        RS_TRY(rs_arena_printf(&static_name, w->r->metadata->arena, err, "%s", static_name));
        size_t original = rs_map_get(&w->by_static, static_name);
        if (original == RS_NONE)
            RS_TRY(rs_map_put(&w->by_static, static_name, index, scratch, err));
        else
            tensor.same_as = w->stored_tensors.items[original].name;
    }
    tensor.cell = w->cell;
    RS_PUSH(w->stored_tensors, tensor, scratch, err);
    RS_PUSH(w->static_names, static_name, scratch, err);
    return RS_OK;
}

static rs_status list_meta_tensors(weight_reader *w, const json_object *meta) {
    const char *path;
    RS_TRY(
        rs_arena_printf(&path, w->r->scratch, w->r->err, "%s/" RS_META_NAME, w->r->metadata->path));
    RS_JSON_EACH (entry, rs_json_get(meta, "structure_name_mapping")) {
        rs_stored_tensor tensor = {.name = entry.key, .path = path};
        const json_object *details = rs_json_get(rs_json_get(meta, "param_meta"), entry.key);
        tensor.has_shape = rs_json_shape(&tensor.shape, rs_json_at(details, 0));
        tensor.has_borrowed_name = w->cell.ep > 0;
        tensor.is_split = rs_json_is_true(rs_json_at(details, 2));
        if (!rs_json_string(entry.value))
            return rs_fail(w->r->err, RS_ECORRUPT, "%s gives '%s' no static name", path, entry.key);
        RS_TRY(add_stored_tensor(w, tensor, rs_json_string(entry.value)));
    }
    return RS_OK;
}

static rs_status add_weight(weight_reader *w, size_t file, const char *key, const rs_array *array,
                            const char *static_name) {
    const char *path = w->r->metadata->files.items[file]->path;
    stored_weight weight = {
        .stored_tensor = rs_map_get(&w->by_name, key), .file = file, .array = *array};
    /* The meta lists only the experts of the first expert rank. */
    if (weight.stored_tensor == RS_NONE && w->r->meta && w->cell.ep > 0 && static_name)
        weight.stored_tensor = rs_map_get(&w->by_static, static_name);
    if (weight.stored_tensor == RS_NONE && w->r->meta)
        return rs_fail(w->r->err, RS_ECORRUPT,
                       "%s holds '%s', which " RS_META_NAME " does not list for its rank; the file "
                       "is misnamed, or is from another checkpoint",
                       path, key);
    if (weight.stored_tensor >= w->stored_tensors.count) {
        weight.stored_tensor = w->stored_tensors.count;
        RS_TRY(add_stored_tensor(w, (rs_stored_tensor){.name = key, .path = path}, static_name));
    }
    rs_stored_tensor *tensor = &w->stored_tensors.items[weight.stored_tensor];
    if (!tensor->has_shape)
        tensor->shape = weight.array.shape;
    tensor->has_shape = !w->r->is_joined;
    if (tensor->has_borrowed_name)
        RS_TRY(rs_arena_printf(&tensor->name, w->r->scratch, w->r->err, "%s", key));
    tensor->has_borrowed_name = false;
    RS_PUSH(w->weights, weight, w->r->scratch, w->r->err);
    return RS_OK;
}

/* Only the sharded variant has these, and in bf16 they hold little: a matrix may be transposed. */
static rs_status read_safe_file(weight_reader *w, size_t file, rs_arena *arena) {
    rs_file *stored = w->r->metadata->files.items[file];
    rs_safetensors contents;
    RS_TRY(rs_safetensors_load(&contents, stored, arena, w->r->err));
    bool is_numpy = rs_same(rs_json_string(rs_json_get(contents.metadata, "format")), "np");
    RS_EACH (array, contents.arrays) {
        if (array->shape.ndim == 2 && !is_numpy)
            return rs_fail(w->r->err, RS_EUNSUPPORTED,
                           "%s has the matrix '%s' in Hugging Face's layout (PaddleFormers' "
                           "sharding_io with save_to_hf), which reshard does not read; save with "
                           "--save_to_hf false",
                           stored->path, array->key);
        array->dtype = is_numpy && array->dtype == RS_U16 ? RS_BF16 : array->dtype;
        RS_TRY(add_weight(w, file, array->key, array, NULL));
    }
    return RS_OK;
}

/* A tensor is an array, or if the file has nested ones a pair of its static name and an array. */
static rs_status read_entry(weight_reader *w, size_t file, int shard, const rs_py *top,
                            size_t index, const char *key, const char *static_name) {
    rs_hybrid_reader *r = w->r;
    rs_file *stored = r->metadata->files.items[file];
    const rs_py *value = rs_py_tensor(rs_py_at(top, index));
    rs_array array;
    if (!key || !value)
        return rs_entries_add(rs_entries_of(r, RS_WEIGHTS_FILE, w->cell, shard), top, index, stored,
                              r->metadata->arena, r->err);
    RS_TRY(rs_paddle_array_at(&array, &file, r->metadata, top, index, key, r->err));
    return add_weight(w, file, key, &array,
                      static_name ? static_name : rs_py_string(rs_py_at(rs_py_at(top, index), 0)));
}

static rs_status read_file(weight_reader *w, int shard, rs_arena *arena) {
    static const char *const no_classes[] = {NULL};
    rs_hybrid_reader *r = w->r;
    size_t file;
    rs_py *top;
    rs_map table = {0};
    RS_TRY(rs_source_use_header(
        &file, r->source, rs_hybrid_file(r, RS_WEIGHTS_FILE, w->cell, shard).text,
        r->has_safe_weights ? rs_safetensors_scan : rs_pickle_scan, r->err));
    if (r->has_safe_weights)
        return read_safe_file(w, file, arena);
    RS_TRY(rs_pickle_load(&top, r->metadata->files.items[file], no_classes, arena, r->err));
    top = rs_hybrid_state_dict(r, RS_WEIGHTS_FILE, top);
    if (top->kind != RS_PY_DICT)
        return rs_fail(r->err, RS_ECORRUPT, "%s is not a dict of named tensors",
                       r->metadata->files.items[file]->path);
    const rs_py *names = rs_py_get(top, RS_NAME_TABLE);
    for (size_t i = 0; rs_py_string(rs_py_key_at(names, i)); i++)
        RS_TRY(rs_map_put(&table, rs_py_string(rs_py_key_at(names, i)), i, arena, r->err));
    for (size_t i = 0; i < rs_py_length(top); i++) {
        const char *key;
        RS_TRY(rs_paddle_key_at(&key, top, i, arena, r->err));
        const rs_py *listed = key ? rs_py_at(names, rs_map_get(&table, key)) : NULL;
        if (!rs_same(key, RS_NAME_TABLE))
            RS_TRY(read_entry(w, file, shard, top, i, key, rs_py_string(listed)));
    }
    return RS_OK;
}

static rs_status read_cell(weight_reader *w, int index) {
    rs_hybrid_reader *r = w->r;
    const rs_topology *topology = &r->metadata->layout.topology;
    size_t first = w->stored_tensors.count;
    w->cell = rs_cell_at(topology, index);
    w->by_name = (rs_map){0};
    w->by_static = (rs_map){0};
    if (r->meta)
        RS_TRY(list_meta_tensors(w, r->cells[index]));
    for (int shard = 0; shard < (r->meta ? topology->sharding : 1); shard++)
        RS_TRY_IN_SCRATCH(pickle, read_file(w, shard, &pickle));
    const char *nested = rs_entries_of(r, RS_WEIGHTS_FILE, w->cell, 0)->example;
    if (first == w->stored_tensors.count && nested)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "%s has no tensors but inside other entries, such as %s; reshard reads a "
            "model's state_dict() at the top of a file, or one level down in a script's save",
            r->metadata->path, nested);
    if (first == w->stored_tensors.count)
        return rs_fail(r->err, RS_ECORRUPT, "%s/%s holds no tensors", r->metadata->path,
                       rs_hybrid_file(r, RS_WEIGHTS_FILE, w->cell, 0).text);
    rs_cell sister = {0, w->cell.pp, 0};
    w->counts[index] = w->stored_tensors.count - first;
    if (w->counts[index] != w->counts[rs_cell_index(topology, sister)])
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s/%s has %zu tensors, but %s has %zu; one is from another checkpoint",
                       r->metadata->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, w->cell, 0).text,
                       w->counts[index], rs_hybrid_file(r, RS_WEIGHTS_FILE, sister, 0).text,
                       w->counts[rs_cell_index(topology, sister)]);
    if (w->cell.ep > 0 && r->has_optimizer)
        RS_TRY(rs_hybrid_find_replicas(r, w->cell, &w->by_static, &w->stored_tensors, first));
    for (size_t i = first; i < w->stored_tensors.count && !r->is_joined; i++)
        if (!w->stored_tensors.items[i].has_shape && topology->strategy == RS_V1)
            return rs_hybrid_find_shapes(r, w->cell, &w->by_static, &w->stored_tensors);
    return RS_OK;
}

static rs_status add_weights(weight_reader *w) {
    rs_metadata *metadata = w->r->metadata;
    RS_EACH (weight, w->weights) {
        size_t shard = w->stored_tensors.items[weight->stored_tensor].shard;
        rs_stored_array stored = rs_array_as_stored(&weight->array, weight->file, shard, RS_WEIGHT);
        if (shard != RS_NONE && w->r->is_joined)
            RS_TRY(rs_lora_add_joined(metadata, &weight->array, weight->file, shard, w->r->err));
        else if (shard != RS_NONE)
            RS_TRY(rs_source_add_whole(w->r->source, &stored, w->r->err));
    }
    return RS_OK;
}

/* Paddle puts the embedding on the first stage and the head on the last, and layers in order. */
static rs_status check_stage_order(weight_reader *w) {
    rs_hybrid_reader *r = w->r;
    const rs_layout *layout = &r->metadata->layout;
    const rs_topology *topology = &layout->topology;
    if (topology->vpp == 1 || topology->stage_layers.count == 0 || !r->metadata->model.family ||
        r->source->manifest)
        return RS_OK;
    size_t chunk = 0;
    while (chunk < topology->stage_layers.count && topology->stage_layers.items[chunk] > 0)
        chunk++;
    if (chunk == topology->stage_layers.count)
        return RS_OK;
    rs_cell cell = {.pp = (int)(chunk % topology->pp)};
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s/%s does not hold the layers that come next in the pipeline; stages' files "
                   "are misnamed, or are from different checkpoints",
                   r->metadata->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, cell, 0).text);
}

/* No file name shows that a plain checkpoint has lost its last stage, but the model does. */
static rs_status check_last_stage(rs_hybrid_reader *r) {
    const rs_metadata *metadata = r->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    if (r->meta || r->is_lora || topology->pp == 1 || r->job.degrees[RS_AXIS_PP] > 0)
        return RS_OK;
    RS_EACH (param, metadata->model.params)
        if (!rs_param_has(param, RS_WEIGHT))
            return rs_fail(
                r->err, RS_ECORRUPT, "no stage holds '%s'; it seems that %s/%s is missing",
                param->name, metadata->path,
                rs_hybrid_file(r, RS_WEIGHTS_FILE, (rs_cell){.pp = topology->pp}, 0).text);
    return RS_OK;
}

/* Sequence parallelism shows only after binding, and changes the kinds of layers in the recipes. */
static rs_status set_sequence_parallel(rs_hybrid_reader *r, bool is_on) {
    rs_metadata *metadata = r->metadata;
    if (rs_is_sequence_parallel(&metadata->layout) == is_on)
        return RS_OK;
    rs_variant_set(&metadata->layout.variant, RS_SEQUENCE_PARALLEL, is_on);
    return rs_layout_make_recipes(&metadata->layout, &metadata->model, metadata->arena, r->err);
}

/* Joined weights have no static names, and only the optimizer's keys show sequence parallelism. */
static rs_status name_joined(rs_hybrid_reader *r) {
    rs_metadata *metadata = r->metadata;
    bool is_on = rs_is_sequence_parallel(&metadata->layout);
    if (!r->source->manifest && r->has_optimizer)
        RS_TRY(rs_hybrid_optimizer_mentions(&is_on, r, "sequence_parallel"));
    RS_TRY(set_sequence_parallel(r, is_on));
    return rs_predict_static_names(metadata, r->err);
}

/* The order of a joined gate_up adapter's columns depends on the number of ranks. */
static rs_status check_joined_order(const rs_hybrid_reader *r) {
    const rs_layout *layout = &r->metadata->layout;
    RS_EACH (shard, layout->shards)
        if (r->is_tp_unknown && rs_recipe_is_in_rank_order(rs_layout_recipe(layout, shard->name)))
            return rs_fail(
                r->err, RS_EUSAGE,
                "%s: the order of the columns of '%s' depends on the job's tensor-parallel "
                "degree, which no file records; put back " RS_ARGUMENTS_NAME ", or set "
                "tensor_parallel_degree in a copy's " RS_LORA_CONFIG_NAME,
                r->metadata->path, shard->name);
    return RS_OK;
}

rs_status rs_hybrid_read_weights(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    weight_reader w = {.r = r};
    RS_NEW(w.counts, rs_cell_count(&layout->topology), r->scratch, r->err);
    for (int index = 0; index < rs_cell_count(&layout->topology); index++)
        RS_TRY(read_cell(&w, index));
    RS_TRY(rs_paddle_bind(r->source, &w.stored_tensors, r->err));
    for (size_t i = 0; i < w.stored_tensors.count; i++) {
        const char *static_name = w.static_names.items[i];
        if (w.stored_tensors.items[i].shard == RS_NONE || !static_name)
            continue;
        rs_set_static_name(&layout->shards.items[w.stored_tensors.items[i].shard], static_name);
        if (strstr(static_name, "sequence_parallel"))
            RS_TRY(set_sequence_parallel(r, true));
    }
    layout->is_reference = true;
    RS_TRY(check_stage_order(&w));
    RS_TRY(check_joined_order(r));
    RS_TRY(add_weights(&w));
    if (r->is_joined && !w.static_names.items[0])
        RS_TRY(name_joined(r));
    return check_last_stage(r);
}
