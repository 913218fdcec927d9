/* Reading a unified checkpoint. Two things need care: PaddleFormers stores some weights as the
 * transpose of their own optimizer state, and leaves the slices of sharding v2 unmerged. */
#include "structured.h"

#include "checkpoint/read_ahead.h"
#include "container/safetensors.h"
#include "container/shard_set.h"
#include "store/folder.h"

#include <stdio.h>

/* v2 pads a tensor by less than this many elements for each sharding rank. */
#define MOST_PADDING 256
#define PROBED_ELEMENTS 16

typedef struct unified_entry {
    size_t tensor; /* in the stored tensors */
    int slot;
    size_t file;
    int tp_rank; /* whose own part it is; -1 if the ranks' parts are merged */
    rs_array array;
} unified_entry;

/* What is known of a stored tensor's arrays. */
typedef struct unified_tensor {
    const unified_entry *first[RS_MAX_SLOTS];
    uint64_t filled[RS_MAX_SLOTS]; /* elements of a rank's slices so far */
    int filling[RS_MAX_SLOTS];     /* that tensor-parallel rank, if they are not merged */
    size_t rank_shards;            /* the first of tp shards; 0 until they are made */
} unified_tensor;

typedef struct unified_reader {
    rs_source *source;
    rs_metadata *metadata;
    rs_arena *scratch;
    rs_saved *saved;
    bool skips_optimizer;
    bool is_quantised;               /* so the moments are only carried */
    const json_object *listed_state; /* the weight_map of the optimizer, or NULL */
    rs_trainer trainer;
    RS_ARRAY(unified_entry) entries; /* set after set, file after file */
    rs_stored_tensors stored_tensors;
    rs_map by_name;
    unified_tensor *tensors; /* (stored tensors) */
    size_t state_files;
    const char *absent;    /* a numbered file of optimizer state that does not exist */
    bool is_saved_as_hf;   /* the model files are labelled as Hugging Face's layout */
    bool is_label_wrong;   /* some weight's shape contradicts that label */
    bool has_only_masters; /* skip_save_model_weight: they are in the model files */
    bool is_sliced;
    rs_error *err;
} unified_reader;

static const char *label_of(const json_object *metadata) {
    return rs_json_string(rs_json_get(metadata, "format"));
}

static bool is_labelled_numpy(const rs_source *source, const char *name) {
    rs_arena arena = {0};
    rs_error *err = source->probe_failure;
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    rs_safetensors contents;
    bool is_numpy = rs_source_locate(&path, &kind, source, name, err) == RS_OK &&
                    rs_file_open(&file, source->disk, path, err) == RS_OK &&
                    rs_safetensors_load(&contents, file, &arena, err) == RS_OK &&
                    rs_same(label_of(contents.metadata), "np");
    rs_arena_free(&arena);
    return is_numpy;
}

/* Weights alone are in this format if they have Paddle's layout, or are what is left of a Paddle
 * Trainer's save. Otherwise they are in `hf`. */
bool rs_unified_probe(const rs_source *source) {
    const char *weights = rs_names_find(&source->names, RS_MODEL_STEM "[-.]*safetensors");
    if (weights && rs_paddle_is_step_folder(source) && !source->options->wants_weights_only &&
        !rs_names_find(&source->names, "*.pdopt") && !rs_source_has(source, "reshard.json") &&
        rs_paddle_job_saves_optimizer(source))
        return true;
    return rs_names_find(&source->names, RS_OPTIMIZER_STEM "[-.]*safetensors*") ||
           rs_names_find(&source->names, RS_ADAPTERS_STEM "[-.]*safetensors*") ||
           rs_names_find(&source->names, RS_MASTER_STEM "[-.]*safetensors*") ||
           (weights && is_labelled_numpy(source, weights));
}

static const char *path_of(const unified_reader *r, const unified_entry *e) {
    return r->metadata->files.items[e->file]->path;
}

/* ---- The files. ---- */

/* A job that trains adapters saves only those, under a stem of their own. */
static rs_status find_model_stem(const char **out, unified_reader *r) {
    const char *adapters = rs_names_find(&r->source->names, RS_ADAPTERS_STEM "[-.]*safetensors*");
    *out = adapters ? RS_ADAPTERS_STEM : RS_MODEL_STEM;
    if (!adapters)
        return RS_OK;
    if (!rs_source_has(r->source, RS_LORA_CONFIG_NAME))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s/%s holds adapters, but there is no " RS_LORA_CONFIG_NAME
                       "; of Paddle's adapters, reshard reads only LoRA",
                       r->metadata->path, adapters);
    return rs_source_json(&r->metadata->model.adapter_config, r->source, RS_LORA_CONFIG_NAME,
                          r->metadata->arena, r->err);
}

static rs_status add_entry(unified_reader *r, const rs_filed_array *found, int slot, bool is_numpy,
                           int tp_rank) {
    unified_entry e = {
        .slot = slot, .file = found->file, .tp_rank = tp_rank, .array = found->array};
    rs_stored_tensor listed = {.name = e.array.key, .path = path_of(r, &e)};
    if (slot > RS_MASTER && rs_state_key_parse(&listed.name, &e.slot, r->metadata, e.array.key, '/',
                                               r->scratch, r->err) != RS_OK)
        return rs_wrap(r->err, "%s", listed.path);
    if (is_numpy && e.array.dtype == RS_U16)
        e.array.dtype = RS_BF16;
    e.tensor = rs_map_get(&r->by_name, listed.name);
    if (e.tensor == RS_NONE && slot != RS_WEIGHT)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s holds '%s', but no model file has that tensor; they are from different "
                       "checkpoints",
                       listed.path, e.array.key);
    if (e.tensor == RS_NONE) {
        e.tensor = r->stored_tensors.count;
        RS_TRY(rs_map_put(&r->by_name, listed.name, e.tensor, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, listed, r->scratch, r->err);
    }
    if (slot == RS_WEIGHT && r->has_only_masters && e.array.dtype != RS_F32)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s/" RS_MASTER_STEM RS_INDEX_SUFFIX " is missing, though the optimizer's "
                       "index says that there are master weights",
                       r->metadata->path);
    e.slot = slot == RS_WEIGHT && r->has_only_masters ? RS_MASTER : e.slot;
    RS_PUSH(r->entries, e, r->scratch, r->err);
    return RS_OK;
}

/* Keeps what a set's index and first file have beside tensors. */
static rs_status keep_members(unified_reader *r, rs_set set, const rs_shard_set *loaded,
                              const char *name) {
    static const char *const known[] = {
        "metadata", "weight_map", RS_MASTER_STEM, "ckpt_quant_stage", "quant_ckpt_resume_times",
        "type",     NULL,
    };
    rs_saved_unified *kept = r->saved->unified;
    kept->indexes[set] = json_object_get(loaded->index);
    RS_TRY(rs_json_own(kept->indexes[set], r->metadata->arena, r->err));
    kept->metadata[set] = json_object_get(loaded->metadata);
    RS_TRY(rs_json_own(kept->metadata[set], r->metadata->arena, r->err));
    return rs_paddle_declare_members(r->metadata, loaded->index, known, name, r->err);
}

static const int slots[RS_SET_COUNT] = {RS_WEIGHT, RS_MOMENT1, RS_MASTER};

static rs_status load_rank_file(unified_reader *r, rs_set set, const char *stem, const char *name) {
    rs_filed_array found;
    rs_safetensors contents;
    rs_rank rank = {0};
    rs_unified_rank_of(&rank, name, stem);
    RS_TRY(rs_source_use_header(&found.file, r->source, name, rs_safetensors_scan, r->err));
    RS_TRY(
        rs_safetensors_load(&contents, r->metadata->files.items[found.file], r->scratch, r->err));
    RS_EACH (array, contents.arrays) {
        found.array = *array;
        RS_TRY(rs_saved_add_key(r->metadata, set, array->key, r->err));
        RS_TRY(add_entry(r, &found, slots[set], true, rank.at[RS_AXIS_TP]));
    }
    return RS_OK;
}

static rs_status load_set(unified_reader *r, rs_set set, const char *stem) {
    rs_names of_ranks = {0};
    if (set != RS_MODEL_SET)
        RS_TRY(rs_unified_rank_files(&of_ranks, r->source, stem, r->scratch, r->err));
    RS_EACH (name, of_ranks)
        RS_TRY(load_rank_file(r, set, stem, *name));
    r->state_files = rs_max(r->state_files, of_ranks.count);
    if (of_ranks.count > 0)
        return RS_OK;
    rs_shard_set loaded;
    rs_label index;
    snprintf(index.text, sizeof index.text, "%s" RS_INDEX_SUFFIX, stem);
    if (!rs_shard_set_exists(r->source, stem))
        return rs_fail(r->err, RS_ECORRUPT, "%s/%s is missing", r->metadata->path, index.text);
    RS_TRY(rs_shard_set_load_ranks(&loaded, r->source, stem, r->scratch, r->err));
    RS_TRY(keep_members(r, set, &loaded, index.text));
    bool is_numpy = !rs_same(label_of(loaded.metadata), "pt");
    if (set == RS_MODEL_SET) {
        r->is_saved_as_hf = !is_numpy;
        RS_EACH (found, loaded.arrays)
            r->has_only_masters &= !r->skips_optimizer || found->array.dtype == RS_F32;
    }
    if (set != RS_MODEL_SET || r->has_only_masters) {
        r->absent = loaded.absent ? loaded.absent : r->absent;
        r->state_files = rs_max(r->state_files, loaded.numbered_files);
    }
    RS_EACH (found, loaded.arrays) {
        RS_TRY(rs_saved_add_key(r->metadata, set, found->array.key, r->err));
        RS_TRY(add_entry(r, found, slots[set], is_numpy, -1));
    }
    return RS_OK;
}

static bool is_skipped(const unified_reader *r, rs_status status) {
    return r->skips_optimizer && (status == RS_ECORRUPT || status == RS_EUNSUPPORTED);
}

static rs_status load_sets(unified_reader *r) {
    json_object *index = NULL;
    rs_status status =
        rs_source_json(&index, r->source, RS_OPTIMIZER_STEM RS_INDEX_SUFFIX, r->scratch, r->err);
    RS_TRY(is_skipped(r, status) ? RS_OK : status);
    const char *stage = rs_json_string(rs_json_get(index, "ckpt_quant_stage"));
    const char *model_stem;
    RS_TRY(find_model_stem(&model_stem, r));
    r->is_quantised = stage && !rs_same(stage, "O0") && !r->skips_optimizer;
    bool has_master_files =
        rs_names_find(&r->source->names, RS_MASTER_STEM "[-.]*safetensors*") != NULL;
    r->has_only_masters = rs_json_is_true(rs_json_get(index, RS_MASTER_STEM)) && !has_master_files;
    r->listed_state = rs_json_get(index, "weight_map");
    RS_TRY(load_set(r, RS_MODEL_SET, model_stem));
    if (has_master_files) {
        /* Without the optimizer, masters that can be read still show the weights' orientation. */
        size_t count = r->entries.count;
        status = load_set(r, RS_MASTER_SET, RS_MASTER_STEM);
        if (is_skipped(r, status))
            r->entries.count = count;
        else
            RS_TRY(status);
    }
    r->saved->has_optimizer =
        !r->skips_optimizer &&
        (index || has_master_files ||
         rs_names_find(&r->source->names, RS_OPTIMIZER_STEM "-*.safetensors"));
    r->saved->unified->is_saved_as_hf = r->is_saved_as_hf;
    r->saved->unified->has_only_masters = r->has_only_masters;
    if (r->is_quantised)
        return rs_unified_carry_quantised(r->source, index, r->err);
    return r->saved->has_optimizer ? load_set(r, RS_OPTIMIZER_SET, RS_OPTIMIZER_STEM) : RS_OK;
}

/* ---- Shapes. ---- */

/* Sliced moments are all 1-D, though the model has matrices. */
static rs_status find_slicing(unified_reader *r) {
    bool has_matrices = r->metadata->model.family != NULL;
    int most_moment_axes = 0;
    RS_NEW(r->tensors, r->stored_tensors.count, r->scratch, r->err);
    RS_EACH (e, r->entries) {
        const unified_entry **first = &r->tensors[e->tensor].first[e->slot];
        *first = *first ? *first : e;
        has_matrices |= e->array.shape.ndim > 1;
        if (e->slot == (r->skips_optimizer || r->is_quantised ? RS_MASTER : RS_MOMENT1) &&
            e->array.shape.ndim > most_moment_axes)
            most_moment_axes = e->array.shape.ndim;
    }
    r->is_sliced = has_matrices && most_moment_axes == 1;
    if (r->skips_optimizer && !r->has_only_masters)
        return RS_OK;
    if (r->is_sliced && r->absent)
        return rs_fail(r->err, RS_ECORRUPT, "%s/%s is missing", r->metadata->path, r->absent);
    if (r->is_sliced && r->trainer != RS_FORMERS_1 && !r->saved->job.is_known)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s/training_args.bin is missing or unreadable, and only it says among how "
                       "many tensor-parallel ranks the slices of sharding v2 are divided",
                       r->metadata->path);
    return RS_OK;
}

static bool is_slice(const unified_reader *r, const unified_entry *e) {
    return r->is_sliced && e->slot != RS_WEIGHT && e->array.shape.ndim == 1;
}

/* An array of a tensor that is sure to have the tensor's shape in Paddle's layout, or NULL. */
static const unified_entry *find_shaped(const unified_reader *r, const unified_tensor *t) {
    for (int slot = RS_MOMENT1; slot >= RS_MASTER; slot--)
        if (t->first[slot] && !is_slice(r, t->first[slot]) && t->first[slot]->tp_rank < 0)
            return t->first[slot];
    const unified_entry *weight = t->first[RS_WEIGHT];
    if (!weight || weight->array.shape.ndim != 2)
        return weight;
    /* A wrong label shows only against the moments, or else against the rules. */
    if (!r->is_saved_as_hf &&
        !(r->skips_optimizer && rs_is_saved_as_hf(r->metadata, weight->array.key) == RS_YES))
        return weight;
    const uint64_t *dims = weight->array.shape.dims;
    bool is_sure = dims[0] == dims[1] || rs_is_saved_as_hf(r->metadata, weight->array.key) == RS_NO;
    return is_sure ? weight : NULL;
}

static rs_status bind(unified_reader *r) {
    for (size_t i = 0; i < r->stored_tensors.count; i++) {
        const unified_entry *shaped = find_shaped(r, &r->tensors[i]);
        if (!shaped)
            continue;
        r->stored_tensors.items[i].has_shape = true;
        r->stored_tensors.items[i].shape = shaped->array.shape;
        r->stored_tensors.items[i].path = path_of(r, shaped);
    }
    RS_TRY(rs_paddle_bind(r->source, &r->stored_tensors, r->err));
    int64_t tp = r->saved->job.degrees[RS_AXIS_TP];
    if (!r->saved->job.is_known || r->source->manifest)
        rs_json_integer(&tp,
                        rs_json_get(r->metadata->model.adapter_config, "tensor_parallel_degree"));
    if (!r->metadata->model.adapter_config || tp <= 1 || tp > RS_MAX_DEGREE)
        return RS_OK;
    r->saved->job.degrees[RS_AXIS_TP] = (int)tp;
    RS_EACH (listed, r->stored_tensors)
        if (listed->shard != RS_NONE)
            RS_TRY(rs_order_adapter(&listed->shard, r->metadata, (int)tp, r->err));
    return RS_OK;
}

static const rs_shard *shard_of(const unified_reader *r, const unified_entry *e) {
    return &r->metadata->layout.shards.items[r->stored_tensors.items[e->tensor].shard];
}

/* ---- Weights. ---- */

static rs_choice labelled_orientation(const unified_reader *r, const unified_entry *weight) {
    if (!r->is_saved_as_hf)
        return RS_NO;
    if (!rs_layout_recipe(&r->metadata->layout, weight->array.key))
        return RS_UNSET;
    return rs_is_saved_as_hf(r->metadata, weight->array.key);
}

/* Whether a weight's shape is the transpose of its shard's. Unset for a square. */
static rs_choice shaped_orientation(const unified_reader *r, const unified_entry *weight) {
    const rs_shape *shape = &weight->array.shape;
    const rs_shape turned = {2, {shape->dims[1], shape->dims[0]}};
    if (shape->ndim != 2 || !rs_shape_equal(&turned, &shard_of(r, weight)->shape))
        return RS_NO;
    return shape->dims[0] == shape->dims[1] && shape->dims[0] > 1 ? RS_UNSET : RS_YES;
}

/* Whether `count` elements of a weight, `stride` apart, are its master's first ones, rounded. */
static rs_status matches_master(bool *out, unified_reader *r, const unified_entry *weight,
                                uint64_t count, uint64_t stride) {
    const unified_entry *master = r->tensors[weight->tensor].first[RS_MASTER];
    rs_file **files = r->metadata->files.items;
    size_t size = rs_dtype_size(weight->array.dtype);
    float exact[PROBED_ELEMENTS];
    float rounded[PROBED_ELEMENTS];
    float stored[PROBED_ELEMENTS];
    RS_TRY(rs_file_read(exact, files[master->file], master->array.offset, count * sizeof *exact,
                        r->err));
    for (uint64_t i = 0; i < count; i++)
        RS_TRY(rs_file_read((char *)stored + i * size, files[weight->file],
                            weight->array.offset + i * stride * size, size, r->err));
    rs_matrix_copy(&(rs_matrix){(char *)rounded, weight->array.dtype, 1, count, count, 1},
                   &(rs_matrix){(char *)exact, RS_F32, 1, count, count, 1});
    *out = memcmp((char *)rounded, (char *)stored, count * size) == 0;
    return RS_OK;
}

/* A square weight's first row or first column is its master's first row. Leaves *out as it is if
 * both or neither are. */
static rs_status probe_orientation(rs_choice *out, unified_reader *r, const unified_entry *weight) {
    const unified_entry *master = r->tensors[weight->tensor].first[RS_MASTER];
    if (!master || master->tp_rank >= 0 || master->array.dtype != RS_F32 ||
        !rs_dtype_is_castable(weight->array.dtype))
        return RS_OK;
    uint64_t side = weight->array.shape.dims[0];
    uint64_t count = rs_min(rs_min(side, PROBED_ELEMENTS), rs_shape_elements(&master->array.shape));
    bool is_row;
    bool is_column;
    RS_TRY(matches_master(&is_row, r, weight, count, 1));
    RS_TRY(matches_master(&is_column, r, weight, count, side));
    if (is_row != is_column)
        *out = is_column ? RS_YES : RS_NO;
    return RS_OK;
}

static rs_status add_weight(unified_reader *r, const unified_entry *weight) {
    rs_stored_array stored = rs_array_as_stored(
        &weight->array, weight->file, r->stored_tensors.items[weight->tensor].shard, RS_WEIGHT);
    rs_choice is_transposed = shaped_orientation(r, weight);
    if (is_transposed == RS_UNSET) {
        is_transposed = r->is_label_wrong ? RS_UNSET : labelled_orientation(r, weight);
        RS_TRY(probe_orientation(&is_transposed, r, weight));
    }
    if (is_transposed == RS_UNSET)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "%s: '%s' is square, and neither a master weight nor the rules show whether "
            "it is transposed; give the model's --config, or --rules with \"saved_as_hf\"",
            path_of(r, weight), weight->array.key);
    if (is_transposed == RS_YES)
        RS_TRY(rs_add_transposed_shard(&stored.shard, r->metadata, stored.shard, r->err));
    return rs_source_add_whole(r->source, &stored, r->err);
}

static bool is_bound(const unified_reader *r, const unified_entry *e) {
    return r->stored_tensors.items[e->tensor].shard != RS_NONE;
}

/* ---- Slices. ---- */

/* Gives the number of tensor-parallel ranks that share a tensor, whose shards follow each other. */
static rs_status find_rank_shards(uint64_t *ranks, size_t *first, unified_reader *r,
                                  const unified_entry *e) {
    rs_metadata *metadata = r->metadata;
    const rs_stored_tensor *listed = &r->stored_tensors.items[e->tensor];
    const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, listed->name);
    size_t *made = &r->tensors[e->tensor].rank_shards;
    int tp = (int)rs_max(r->saved->job.degrees[RS_AXIS_TP], 1);
    if (tp > 1 && !recipe)
        return rs_fail(r->err, RS_EUSAGE,
                       "%s holds slices of %d tensor-parallel ranks, and no rule says how they "
                       "share '%s'; give --rules",
                       path_of(r, e), tp, listed->name);
    for (int rank = 0, count = tp > 1 && !*made ? tp : 0; rank < count; rank++) {
        const rs_param *param = &metadata->model.params.items[recipe->parts.items[0].param];
        rs_shard shard;
        RS_TRY(rs_recipe_shard(&shard, recipe, &metadata->model, rank, tp,
                               param->spare_rows ? rs_param_held_rows(param) : 0, metadata->arena,
                               r->err));
        shard.name = metadata->layout.shards.items[listed->shard].name;
        *made = rank == 0 ? metadata->layout.shards.count : *made;
        RS_PUSH(metadata->layout.shards, shard, metadata->arena, r->err);
    }
    bool is_split = *made && metadata->layout.shards.items[*made].is_split;
    *ranks = is_split ? tp : 1;
    *first = is_split ? *made : listed->shard;
    return RS_OK;
}

/* The ranks' slices were merged as if they were the tensor: end to end, or for gate and up first
 * halves, then second halves. */
static rs_status add_slice(unified_reader *r, const unified_entry *e) {
    uint64_t ranks;
    size_t first_shard;
    RS_TRY(find_rank_shards(&ranks, &first_shard, r, e));
    const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, shard_of(r, e)->name);
    uint64_t parts = ranks > 1 && rs_recipe_is_in_rank_order(recipe) ? recipe->part_count : 1;
    uint64_t length = e->array.shape.dims[0] / (ranks * parts);
    uint64_t *filled = &r->tensors[e->tensor].filled[e->slot];
    uint64_t elements = rs_shape_elements(&r->metadata->layout.shards.items[first_shard].shape);
    if (length * ranks * parts != e->array.shape.dims[0] ||
        *filled + length * parts > elements + rs_max(r->state_files, 1) * MOST_PADDING)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s: the %" PRIu64 " elements of '%s' are no slice of %s at tp %" PRIu64
                       "; the file is from another checkpoint",
                       path_of(r, e), e->array.shape.dims[0], e->array.key,
                       rs_shape_label(&shard_of(r, e)->shape).text, ranks);
    rs_stored_array stored = rs_array_as_stored(&e->array, e->file, first_shard, e->slot);
    stored.shape.dims[0] = length;
    for (uint64_t part = 0; part < parts; part++, *filled += length) {
        for (stored.shard = first_shard; stored.shard < first_shard + ranks; stored.shard++) {
            RS_TRY(rs_source_add(r->source, &stored, *filled, r->err));
            stored.offset += length * rs_dtype_size(stored.dtype);
        }
    }
    return RS_OK;
}

/* One tensor-parallel rank's own part, or under sharding v2 its next slice of that. */
static rs_status add_rank_part(unified_reader *r, const unified_entry *e) {
    unified_tensor *t = &r->tensors[e->tensor];
    uint64_t ranks;
    size_t first;
    RS_TRY(find_rank_shards(&ranks, &first, r, e));
    rs_stored_array stored =
        rs_array_as_stored(&e->array, e->file, first + e->tp_rank % ranks, e->slot);
    if (!is_slice(r, e))
        return rs_source_add_whole(r->source, &stored, r->err);
    uint64_t begin = t->filling[e->slot] == e->tp_rank ? t->filled[e->slot] : 0;
    t->filling[e->slot] = e->tp_rank;
    t->filled[e->slot] = begin + e->array.shape.dims[0];
    return rs_source_add(r->source, &stored, begin, r->err);
}

/* ---- The whole. ---- */

/* Without the optimizer's files, its index may still tell. */
static bool has_moments(const unified_reader *r, const unified_entry *e) {
    size_t length = strlen(e->array.key);
    if (!r->skips_optimizer && !r->is_quantised)
        return r->tensors[e->tensor].first[RS_MOMENT1] != NULL;
    RS_JSON_EACH (listed, r->listed_state)
        if (rs_starts_with(listed.key, e->array.key) && listed.key[length] == '/')
            return true;
    return !r->listed_state;
}

/* The masters include a copy of each fp32 weight, which the Trainers do not load. */
static bool is_fp32_copy(const unified_reader *r, const unified_entry *e) {
    const unified_tensor *t = &r->tensors[e->tensor];
    if (t->first[RS_WEIGHT])
        return t->first[RS_WEIGHT]->array.dtype == RS_F32;
    const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, e->array.key);
    bool is_tied = rs_shard_param(shard_of(r, e), &r->metadata->model)->aliases.count > 0;
    return (!is_tied && !has_moments(r, e)) || (recipe && recipe->keeps_fp32);
}

static rs_status add_array(unified_reader *r, const unified_entry *e) {
    rs_stored_array stored =
        rs_array_as_stored(&e->array, e->file, r->stored_tensors.items[e->tensor].shard, e->slot);
    if (e->slot == RS_WEIGHT)
        return add_weight(r, e);
    if (r->skips_optimizer && !r->has_only_masters)
        return RS_OK;
    if (e->slot == RS_MASTER && is_fp32_copy(r, e)) {
        stored.slot = RS_WEIGHT;
        return r->has_only_masters ? rs_source_add_whole(r->source, &stored, r->err) : RS_OK;
    }
    bool is_mini = rs_paddle_is_mini(e->slot, &stored.shape, &shard_of(r, e)->shape);
    if (is_mini && !r->is_sliced && e->tp_rank < 0)
        return rs_paddle_add_mini(r->source, &stored, r->err);
    if (e->tp_rank >= 0 && !is_mini &&
        !rs_slot_is_scalar(e->slot, &stored.shape, &shard_of(r, e)->shape))
        return add_rank_part(r, e);
    if (is_slice(r, e) && !is_mini &&
        !rs_slot_is_scalar(e->slot, &stored.shape, &shard_of(r, e)->shape))
        return add_slice(r, e);
    RS_TRY(rs_paddle_check_state_shape(r->metadata, e->slot, &e->array, &shard_of(r, e)->shape,
                                       path_of(r, e), r->err));
    return rs_source_add_whole(r->source, &stored, r->err);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    unified_reader r = {
        .source = source,
        .metadata = source->metadata,
        .scratch = scratch,
        .skips_optimizer = source->options->skips_optimizer,
        .err = err,
    };
    RS_TRY(rs_paddle_read_side_files(&r.saved, source, err));
    RS_TRY(rs_clip_attach(source, "is read only beside a hybrid checkpoint", err));
    RS_NEW(r.saved->unified, 1, r.metadata->arena, err);
    RS_TRY(load_sets(&r));
    RS_TRY(rs_paddle_check_complete(source, RS_OPTIMIZER_STEM RS_INDEX_SUFFIX, err));
    r.trainer = rs_paddle_find_trainer(source, r.is_saved_as_hf);
    RS_TRY(find_slicing(&r));
    RS_TRY(bind(&r));
    RS_EACH (e, r.entries) {
        if (e->slot != RS_WEIGHT || e->array.shape.ndim != 2 || !is_bound(&r, e) ||
            rs_shape_elements(&e->array.shape) == 1)
            continue;
        rs_choice shaped = shaped_orientation(&r, e);
        rs_choice labelled = labelled_orientation(&r, e);
        r.is_label_wrong |= shaped != RS_UNSET && labelled != RS_UNSET && shaped != labelled;
    }
    RS_EACH (e, r.entries)
        if (is_bound(&r, e))
            RS_TRY(add_array(&r, e));
    rs_metadata_derive_weights(r.metadata, rs_paddle_weight_dtype(r.metadata));
    return rs_paddle_note_frozen(source, err);
}

rs_status rs_unified_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
