/* What the Trainer saves for a LoRAModel: only the trained tensors, and lora_config.json. Outside
 * a pipeline it joins the tensor-parallel ranks' weights into one file, end to end whatever their
 * fusion, and leaves out their static names. */
#include "hybrid.h"

#include "container/items.h"
#include "container/pickle.h"
#include "family/adapters.h"

#include <regex.h>

/* ---- Joined weights. ---- */

/* A joined tensor is `runs` times each rank's run of `length` elements, rank after rank. */
typedef struct joined_tensor {
    rs_shape shape;
    uint64_t runs;
    uint64_t length;
    uint64_t ranks;
} joined_tensor;

static rs_status describe_joined(joined_tensor *out, const rs_metadata *metadata,
                                 const rs_shard *shard, rs_error *err) {
    const rs_param *param = rs_shard_param(shard, &metadata->model);
    if (shard->is_split && shard->boxes.count > 1 && !rs_adapter_named(param->name))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "'%s' is fused, split and trained beside adapters, which is not supported",
                       shard->name);
    bool cuts_columns = shard->boxes.items[0].rect.cols < rs_shape_cols(&param->shape);
    int axis = shard->is_split && cuts_columns != shard->is_transposed;
    *out = (joined_tensor){.shape = shard->shape, .runs = axis ? shard->shape.dims[0] : 1};
    out->length = rs_shape_elements(&shard->shape) / out->runs;
    out->ranks = shard->is_split ? metadata->layout.topology.tp : 1;
    out->shape.dims[axis] *= out->ranks;
    return RS_OK;
}

static uint64_t run_offset(const joined_tensor *j, const rs_array *array, uint64_t run,
                           uint64_t rank) {
    return array->offset + (run * j->ranks + rank) * j->length * rs_dtype_size(array->dtype);
}

rs_status rs_lora_add_joined(rs_metadata *metadata, const rs_array *array, size_t file,
                             size_t index, rs_error *err) {
    const rs_shard *shard = &metadata->layout.shards.items[index];
    joined_tensor j;
    RS_TRY(describe_joined(&j, metadata, shard, err));
    if (!rs_shape_equal(&j.shape, &array->shape))
        return rs_fail(err, RS_ECORRUPT, "%s: '%s' has shape %s, where %s is expected",
                       metadata->files.items[file]->path, shard->name,
                       rs_shape_label(&array->shape).text, rs_shape_label(&j.shape).text);
    rs_stored_array stored = rs_array_as_stored(array, file, index, RS_WEIGHT);
    stored.shape = (rs_shape){1, {j.length}};
    for (uint64_t run = 0; run < j.runs && (uint64_t)shard->cell.tp < j.ranks; run++) {
        stored.offset = run_offset(&j, array, run, shard->cell.tp);
        RS_TRY(rs_metadata_add_part(metadata, &stored, run * j.length, err));
    }
    return RS_OK;
}

rs_status rs_lora_plan_joined(rs_plan *target, size_t file, size_t index, rs_error *err) {
    const rs_layout *layout = &target->metadata.layout;
    size_t shards_each = layout->shards.count / layout->topology.tp;
    rs_write_item item = {.shard = index, .slot = RS_WEIGHT};
    joined_tensor j;
    RS_TRY(describe_joined(&j, &target->metadata, &layout->shards.items[index], err));
    rs_array array = {.dtype = rs_write_item_slot(target, &item)->dtype, .shape = j.shape};
    RS_TRY(rs_pickle_array(target->file_plans.items[file], &array, NULL, err));
    for (uint64_t rank = 0; rank < j.ranks; rank++, item.shard += shards_each) {
        for (uint64_t run = 0; run < j.runs; run++) {
            rs_flat_range flat_range = {
                .shard = item.shard, .is_flat = true, .begin = run * j.length, .length = j.length};
            item.flat_range = &flat_range;
            RS_TRY(rs_plan_place(target, &item, file, run_offset(&j, &array, run, rank), err));
        }
    }
    return RS_OK;
}

/* ---- Static names. LoRAModel replaces the layers that match each of its patterns in turn. ---- */

typedef struct namer {
    const char **names;
    const rs_layout *layout;
    const rs_model *model;
    rs_map built; /* for each kind of layer, how many this process has built */
    rs_arena *arena;
    rs_error *err;
} namer;

static const char *kind_of(const rs_layout *layout, const rs_shard *a, const rs_shard *b) {
    bool is_sequence_parallel = rs_is_sequence_parallel(layout);
    if (a->is_split)
        return is_sequence_parallel ? "row_sequence_parallel_lo_ra_linear"
                                    : "row_parallel_lo_ra_linear";
    if (b->is_split)
        return is_sequence_parallel ? "column_sequence_parallel_lo_ra_linear"
                                    : "column_parallel_lo_ra_linear";
    return "lo_ra_linear";
}

static bool is_matrix(const namer *n, size_t shard, rs_adapter adapter) {
    return rs_adapter_named(rs_shard_param(&n->layout->shards.items[shard], n->model)->name) ==
           adapter;
}

static rs_status name_matches(namer *n, rs_span cell, const regex_t *pattern) {
    for (size_t i = cell.begin; i + 1 < cell.end; i++) {
        const rs_shard *a = &n->layout->shards.items[i];
        const char *dot = strrchr(a->name, '.');
        const char *layer;
        if (!dot || !is_matrix(n, i, RS_LORA_A) || !is_matrix(n, i + 1, RS_LORA_B))
            continue;
        RS_TRY(rs_arena_printf(&layer, n->arena, n->err, "%.*s", (int)(dot - a->name), a->name));
        if (regexec(pattern, layer, 0, NULL, 0) != 0)
            continue;
        const char *kind = kind_of(n->layout, a, a + 1);
        size_t count = rs_map_get(&n->built, kind);
        count = count == RS_NONE ? 0 : count;
        RS_TRY(rs_map_put(&n->built, kind, count + 1, n->arena, n->err));
        RS_TRY(rs_arena_printf(&n->names[i], n->arena, n->err, "%s_%zu.w_1", kind, count));
        RS_TRY(rs_arena_printf(&n->names[i + 1], n->arena, n->err, "%s_%zu.w_2", kind, count));
    }
    return RS_OK;
}

/* Whether POSIX reads a pattern as Python does, and cheaply. */
static bool is_simple(const char *pattern) {
    for (const char *c = pattern; *c; c++)
        if (*c == '{' || (*c == '\\' && c[1] != '.') || (c[1] == '?' && strchr("(*+?", *c)))
            return false;
    return strlen(pattern) < sizeof(rs_label);
}

static rs_status name_cell(namer *n, rs_span cell, const json_object *patterns) {
    n->built = (rs_map){0};
    for (size_t i = 0; i < rs_max(rs_json_length(patterns), 1); i++) {
        const char *text =
            rs_json_string(rs_json_length(patterns) ? rs_json_at(patterns, i) : patterns);
        const char *anchored;
        regex_t pattern;
        if (!text || !is_simple(text))
            return RS_OK;
        RS_TRY(rs_arena_printf(&anchored, n->arena, n->err, "^(%s)$", text));
        if (regcomp(&pattern, anchored, REG_EXTENDED | REG_NOSUB) != 0)
            return RS_OK;
        rs_status status = name_matches(n, cell, &pattern);
        regfree(&pattern);
        RS_TRY(status);
    }
    return RS_OK;
}

rs_status rs_lora_predict_names(const char **names, const rs_metadata *metadata, rs_arena *arena,
                                rs_error *err) {
    const rs_layout *layout = &metadata->layout;
    const json_object *patterns = rs_json_get(metadata->model.adapter_config, "target_modules");
    namer n = {
        .names = names, .layout = layout, .model = &metadata->model, .arena = arena, .err = err};
    for (int index = 0; index < rs_cell_count(&layout->topology) && patterns; index++)
        RS_TRY(
            name_cell(&n, rs_layout_cell(layout, rs_cell_at(&layout->topology, index)), patterns));
    return RS_OK;
}

/* ---- The rest of a target. ---- */

rs_status rs_lora_plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    if (topology->ep > 1)
        return rs_fail(err, RS_EUSAGE, "PaddleNLP cannot resume adapters with --ep");
    metadata->subformat = RS_PLAIN;
    metadata->layout.variant.omits_frozen = true;
    return RS_OK;
}

rs_status rs_lora_plan_config(rs_plan *target, int tp, rs_error *err) {
    const json_object *config = target->metadata.model.adapter_config;
    size_t file;
    if (!config)
        return RS_OK;
    RS_TRY(rs_plan_add_file(&file, target, RS_LORA_CONFIG_NAME, err));
    rs_json_writer json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 1};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, config)
        if (!rs_same(member.key, "tensor_parallel_degree"))
            rs_json_put_value(&json, member.key, member.value);
    rs_json_put_integer(&json, "tensor_parallel_degree", tp);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}
