/* The native format: a safetensors file for each rank. docs/formats/native.md specifies it. */
#include "native.h"

#include "checkpoint/read_ahead.h"
#include "container/items.h"
#include "container/safetensors.h"

#include <stdio.h>

static rs_label file_name(rs_cell cell, int rank) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "rank.tp%02d_pp%02d_ep%02d_shard%02d.safetensors",
             cell.tp, cell.pp, cell.ep, rank);
    return name;
}

static bool probe(const rs_source *source) {
    return rs_source_has(source, file_name((rs_cell){0}, 0).text);
}

/* ---- Reading. ---- */

typedef struct cell_reader {
    rs_source *source;
    rs_span shards;
    rs_map keys;      /* to (shard - shards.begin) * RS_MAX_SLOTS + slot */
    uint64_t *joined; /* by the same index: elements of slices met so far */
} cell_reader;

static rs_status read_array(cell_reader *r, const rs_array *array, size_t file, rs_error *err) {
    rs_metadata *metadata = r->source->metadata;
    size_t index = rs_map_get(&r->keys, array->key);
    if (index == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s holds '%s', which belongs to no tensor of its rank",
                       metadata->files.items[file]->path, array->key);
    rs_stored_array stored = rs_array_as_stored(array, file, r->shards.begin + index / RS_MAX_SLOTS,
                                                (int)(index % RS_MAX_SLOTS));
    const rs_shape *whole = &metadata->layout.shards.items[stored.shard].shape;
    const json_object *shapes = rs_json_get(r->source->manifest, RS_NATIVE_SLOT_SHAPES);
    const rs_param *param =
        rs_shard_param(&metadata->layout.shards.items[stored.shard], &metadata->model);
    if (rs_json_get(rs_json_get(shapes, param->name), metadata->model.slot_names[stored.slot]))
        return rs_metadata_add_reduced(metadata, &stored, &array->shape, 0,
                                       r->source->options->trusts_replicas, err);
    if (array->shape.ndim != 1 || rs_shape_equal(&array->shape, whole))
        return rs_source_add_whole(r->source, &stored, err);
    uint64_t begin = r->joined[index];
    r->joined[index] += array->shape.dims[0];
    if (shapes && stored.slot >= RS_STANDARD_SLOTS) /* which may be a slice of one element */
        return rs_metadata_add_part(metadata, &stored, begin, err);
    return rs_source_add(r->source, &stored, begin, err);
}

static rs_status read_rank(cell_reader *r, const char *name, rs_arena *scratch, rs_error *err) {
    size_t file;
    rs_safetensors contents;
    RS_TRY(rs_source_use_header(&file, r->source, name, rs_safetensors_scan, err));
    RS_TRY(rs_safetensors_load(&contents, r->source->metadata->files.items[file], scratch, err));
    RS_EACH (array, contents.arrays)
        RS_TRY(read_array(r, array, file, err));
    return RS_OK;
}

static rs_status slot_key(const char **out, const rs_model *model, const rs_shard *shard, int slot,
                          rs_arena *arena, rs_error *err) {
    *out = shard->name;
    if (slot == RS_WEIGHT)
        return RS_OK;
    return rs_arena_printf(out, arena, err, "%s/%s", shard->name, model->slot_names[slot]);
}

static rs_status read_cell(rs_source *source, rs_cell cell, rs_arena *scratch, rs_error *err) {
    const rs_metadata *metadata = source->metadata;
    cell_reader r = {.source = source, .shards = rs_layout_cell(&metadata->layout, cell)};
    RS_NEW(r.joined, (r.shards.end - r.shards.begin) * RS_MAX_SLOTS, scratch, err);
    for (size_t shard = r.shards.begin; shard < r.shards.end; shard++) {
        for (int slot = 0; slot < metadata->model.slot_count; slot++) {
            const char *key;
            RS_TRY(slot_key(&key, &metadata->model, &metadata->layout.shards.items[shard], slot,
                            scratch, err));
            RS_TRY(rs_map_put(&r.keys, key, (shard - r.shards.begin) * RS_MAX_SLOTS + slot, scratch,
                              err));
        }
    }
    for (int rank = 0; rank < metadata->layout.topology.sharding; rank++)
        RS_TRY_IN_SCRATCH(header, read_rank(&r, file_name(cell, rank).text, &header, err));
    return RS_OK;
}

static rs_status expect_files(rs_source *source, rs_arena *scratch, rs_error *err) {
    const rs_topology *topology = &source->metadata->layout.topology;
    size_t ranks = (size_t)rs_cell_count(topology) * topology->sharding;
    rs_names names = {0};
    for (size_t i = 0; i < rs_min(ranks, source->names.count); i++) {
        rs_cell cell = rs_cell_at(topology, (int)(i / topology->sharding));
        RS_PUSH(names, NULL, scratch, err);
        RS_TRY(rs_arena_printf(&names.items[i], scratch, err, "%s",
                               file_name(cell, (int)(i % topology->sharding)).text));
    }
    return rs_source_expect(source, &names, err);
}

static rs_status read_native(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    if (!source->manifest)
        return rs_fail(err, RS_ECORRUPT, "%s/reshard.json is missing: the checkpoint is incomplete",
                       metadata->path);
    if (rs_native_read_description(source, err) != RS_OK)
        return rs_wrap(err, "%s/reshard.json", metadata->path);
    RS_TRY_IN_SCRATCH(names, expect_files(source, &names, err));
    for (int index = 0; index < rs_cell_count(topology); index++)
        RS_TRY_IN_SCRATCH(keys, read_cell(source, rs_cell_at(topology, index), &keys, err));
    return RS_OK;
}

/* ---- Writing. ---- */

rs_status rs_add_slot_items(rs_write_items *items, const rs_plan *target, size_t shard,
                            const rs_flat_range *flat_range, rs_arena *arena, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    const rs_shard *stored = &target->metadata.layout.shards.items[shard];
    for (int slot = 0; slot < model->slot_count && !stored->is_alias; slot++) {
        rs_write_item item = {.shard = shard, .slot = slot, .flat_range = flat_range};
        if (!rs_param_has(rs_shard_param(stored, model), slot))
            continue;
        if (rs_write_item_slot(target, &item)->shape) { /* goes whole with the first element */
            const rs_rect *rect = &stored->boxes.items[0].rect;
            if (rect->row > 0 || rect->col > 0 || (flat_range && flat_range->begin > 0))
                continue;
            item.flat_range = NULL;
        }
        RS_TRY(slot_key(&item.key, model, stored, slot, arena, err));
        RS_PUSH(*items, item, arena, err);
    }
    return RS_OK;
}

/* A shard that the optimizer is not given goes whole to rank 0. Dense shards are stored by the
 * first expert rank alone. */
static rs_status add_shard_items(rs_write_items *by_rank, const rs_plan *target, size_t shard,
                                 rs_arena *scratch, rs_error *err) {
    const rs_layout *layout = &target->metadata.layout;
    rs_span flat_ranges = rs_layout_flat_ranges(layout, shard);
    if (rs_layout_repeats_dense(layout, &layout->shards.items[shard]))
        return RS_OK;
    if (flat_ranges.begin == flat_ranges.end)
        return rs_add_slot_items(&by_rank[0], target, shard, NULL, scratch, err);
    for (size_t i = flat_ranges.begin; i < flat_ranges.end; i++) {
        const rs_flat_range *flat_range = &layout->flat_ranges.items[i];
        if (i == flat_ranges.begin ||
            rs_flat_range_elements(flat_range, &layout->shards.items[shard]) > 0)
            RS_TRY(rs_add_slot_items(&by_rank[flat_range->rank], target, shard, flat_range, scratch,
                                     err));
    }
    return RS_OK;
}

static rs_status plan_cell(rs_plan *target, rs_cell cell, rs_arena *scratch, rs_error *err) {
    static const char *const metadata[] = {"format", "pt", NULL};
    const rs_layout *layout = &target->metadata.layout;
    rs_write_items *by_rank;
    RS_NEW(by_rank, layout->topology.sharding, scratch, err);
    rs_span shards = rs_layout_cell(layout, cell);
    for (size_t shard = shards.begin; shard < shards.end; shard++)
        RS_TRY(add_shard_items(by_rank, target, shard, scratch, err));
    for (int rank = 0; rank < layout->topology.sharding; rank++)
        RS_TRY(
            rs_plan_safetensors(target, file_name(cell, rank).text, &by_rank[rank], metadata, err));
    return RS_OK;
}

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(rs_plan_topology(target, false, err));
    RS_TRY(rs_plan_shards(target, err));
    return rs_layout_partition(&metadata->layout, &metadata->model, metadata->arena, err);
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    const rs_topology *topology = &target->metadata.layout.topology;
    for (int index = 0; index < rs_cell_count(topology); index++)
        RS_TRY_IN_SCRATCH(items, plan_cell(target, rs_cell_at(topology, index), &items, err));
    return rs_plan_carry_attachments(target, err);
}

const rs_format rs_format_native = {
    .name = "native",
    .parallelism = RS_HAS_ALL,
    .capabilities = RS_HOLDS_ANY_STATE,
    .probe = probe,
    .read = read_native,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
    .describe = rs_native_describe,
};
