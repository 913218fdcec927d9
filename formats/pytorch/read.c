/* Reading a model and its optimizer from a state tree, wherever the job put them. */
#include "tree.h"

#include "family/adapters.h"
#include "family/names.h"
#include "family/wrappers.h"

rs_status rs_tree_place(rs_tree_reader *r, const rs_state_entry *entry,
                        const rs_stored_tensor *weight, int slot) {
    size_t shard = weight->shard;
    if (shard == RS_NONE)
        return RS_OK;
    r->uses[entry - r->tree.entries.items] =
        (rs_tree_use){.is_slot = true, .shard = shard, .slot = slot};
    bool is_reduced = !rs_shape_equal(&entry->shape, &weight->shape);
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor t;
        RS_TRY(rs_state_tensor(&t, &r->tree, entry, chunk, r->err));
        RS_TRY(is_reduced ? rs_torch_place_reduced(r->metadata, shard, slot, &t, chunk->origin,
                                                   &entry->shape,
                                                   r->source->options->trusts_replicas, r->err)
                          : rs_torch_place(&r->placer, shard, slot, &t, chunk->origin, r->err));
    }
    return RS_OK;
}

rs_status rs_tree_find_weight(const rs_stored_tensor **out, rs_tree_reader *r, const char *name) {
    if (rs_map_get(&r->weights, name) == RS_NONE)
        RS_TRY(rs_plain_name(&name, name, r->scratch, r->err));
    if (rs_map_get(&r->weights, name) == RS_NONE)
        RS_TRY(rs_name_rewrite(&name, RS_SAVED_MODULE, RS_AT_COMPONENT, "", r->scratch, r->err));
    size_t index = rs_map_get(&r->weights, name);
    *out = index == RS_NONE ? NULL : &r->stored_tensors.items[index];
    return RS_OK;
}

static bool is_weight(const rs_tree_reader *r, const rs_state_entry *entry) {
    return entry->dtype != RS_NO_DTYPE && entry->chunks.count > 0 && rs_tree_is_of_model(r, entry);
}

/* Tied weights share their elements in a torch.save file. Gives the first name of those, or NULL.
 */
static rs_status find_tie(const char **out, rs_tree_reader *r, rs_map *by_offset,
                          const rs_state_entry *entry) {
    const rs_torch_tensor *tensor = entry->chunks.items[0].tensor;
    const char *place;
    if (!tensor || *out)
        return RS_OK;
    RS_TRY(
        rs_arena_printf(&place, r->scratch, r->err, "%zu %" PRIu64, tensor->file, tensor->offset));
    size_t first = rs_map_get(by_offset, place);
    if (first == RS_NONE)
        return rs_map_put(by_offset, place, entry - r->tree.entries.items, r->scratch, r->err);
    if (rs_torch_same_tensor(tensor, r->tree.entries.items[first].chunks.items[0].tensor))
        *out = r->tree.entries.items[first].key + strlen(r->model);
    return RS_OK;
}

rs_status rs_tree_read_model(rs_tree_reader *r) {
    rs_map by_offset = {0};
    const json_object *ties = rs_json_get(r->source->manifest, RS_TREE_TIES);
    RS_EACH (entry, r->tree.entries) {
        if (!is_weight(r, entry))
            continue;
        const char *name = entry->key + strlen(r->model);
        rs_stored_tensor weight = {
            .name = name,
            .shape = entry->shape,
            .has_shape = true,
            .path = r->tree.path,
            .same_as = rs_json_string(rs_json_get(ties, name)),
        };
        RS_TRY(find_tie(&weight.same_as, r, &by_offset, entry));
        RS_TRY(rs_map_put(&r->weights, name, r->stored_tensors.count, r->scratch, r->err));
        RS_TRY(rs_plain_name(&name, name, r->scratch, r->err));
        if (rs_map_get(&r->weights, name) == RS_NONE)
            RS_TRY(rs_map_put(&r->weights, name, r->stored_tensors.count, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, weight, r->scratch, r->err);
    }
    rs_binding binding = rs_source_binding(r->source, RS_CANONICAL);
    binding.unwraps_runtime = true; /* as get_state_dict does */
    /* A model in safetensors was written by save_pretrained, so its names are an export's. */
    const char *format = r->metadata->format;
    bool is_export = rs_profile_container(r->profile, RS_PART_MODEL) == RS_IN_SAFETENSORS;
    binding.carries_unbound = !is_export && !rs_same(format, RS_VERL_FORMAT);
    if (is_export)
        r->metadata->format = RS_CANONICAL;
    RS_TRY(rs_bind(binding, &r->stored_tensors, r->err));
    r->metadata->format = format;
    const rs_stored_tensor *weight = r->stored_tensors.items;
    RS_EACH (entry, r->tree.entries)
        if (weight && is_weight(r, entry))
            RS_TRY(rs_tree_place(r, entry, weight++, RS_WEIGHT));
    return RS_OK;
}

static void set_topology(rs_tree_reader *r) {
    rs_topology *topology = &r->metadata->layout.topology;
    topology->sharding = (int)rs_min(rs_max(r->ranks, 1), RS_MAX_DEGREE);
    topology->strategy = r->ranks > 1 ? RS_STAGE3 : RS_V1;
    r->metadata->layout.scheme = r->ranks > 1 ? RS_FSDP_SCHEME : NULL;
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_tree_reader r = {
        .source = source,
        .metadata = metadata,
        .placer = {.metadata = metadata},
        .scratch = scratch,
        .err = err,
    };
    RS_TRY(rs_tree_open_parts(&r));
    RS_NEW(r.uses, r.tree.entries.count, scratch, err);
    metadata->layout.topology = rs_single_rank;
    RS_TRY(rs_tree_find_roots(&r));
    RS_TRY(rs_tree_read_model(&r));
    if (!source->options->skips_optimizer)
        RS_TRY(rs_tree_name_positions(&r));
    if (!source->options->skips_optimizer && !r.unread)
        RS_TRY(rs_tree_read_optimizer(&r));
    if (r.live_dialect && !r.unread) {
        metadata->layout.dialect = r.live_dialect;
        metadata->layout.recipes = r.live_recipes;
    }
    if (!source->options->skips_optimizer)
        RS_TRY(rs_tree_read_average(&r));
    RS_TRY(rs_tree_read_tool(&r));
    set_topology(&r);
    return rs_tree_record(&r);
}

rs_status rs_tree_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
