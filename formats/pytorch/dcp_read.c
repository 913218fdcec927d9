/* Reading a DCP checkpoint of a model and its optimizer, wherever the trainer put them. */
#include "dcp_tree.h"

#include "checkpoint/losses.h"
#include "family/wrappers.h"

#include <fnmatch.h>

rs_status rs_dcp_place(rs_dcp_reader *r, const rs_state_entry *entry,
                       const rs_stored_tensor *weight, int slot) {
    size_t shard = weight->shard;
    if (shard == RS_NONE)
        return RS_OK;
    r->uses[entry - r->dcp.entries.items] =
        (rs_dcp_use){.is_slot = true, .shard = shard, .slot = slot};
    bool is_reduced = !rs_shape_equal(&entry->shape, &weight->shape);
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor t;
        RS_TRY(rs_state_tensor(&t, &r->dcp, entry, chunk, r->err));
        RS_TRY(is_reduced ? rs_torch_place_reduced(r->metadata, shard, slot, &t, chunk->origin,
                                                   &entry->shape,
                                                   r->source->options->trusts_replicas, r->err)
                          : rs_place_stacked(&r->placer, shard, slot, &t, chunk->origin,
                                             &weight->shape, r->err));
    }
    return RS_OK;
}

rs_status rs_dcp_find_weight(const rs_stored_tensor **out, rs_dcp_reader *r, const char *name) {
    if (rs_map_get(&r->weights, name) == RS_NONE)
        RS_TRY(rs_plain_name(&name, name, r->scratch, r->err));
    size_t index = rs_map_get(&r->weights, name);
    *out = index == RS_NONE ? NULL : &r->stored_tensors.items[index];
    return RS_OK;
}

static bool is_weight(const rs_dcp_reader *r, const rs_state_entry *entry) {
    return entry->dtype != RS_NO_DTYPE && entry->chunks.count > 0 && rs_dcp_is_of_model(r, entry);
}

static rs_status read_model(rs_dcp_reader *r) {
    const json_object *ties = rs_json_get(r->source->manifest, RS_DCP_TIES);
    RS_EACH (entry, r->dcp.entries) {
        if (!is_weight(r, entry))
            continue;
        const char *name = entry->key + strlen(r->model);
        rs_stored_tensor weight = {
            .name = name,
            .shape = entry->shape,
            .has_shape = true,
            .path = r->dcp.path,
            .same_as = rs_json_string(rs_json_get(ties, name)),
        };
        RS_TRY(rs_map_put(&r->weights, name, r->stored_tensors.count, r->scratch, r->err));
        RS_TRY(rs_plain_name(&name, name, r->scratch, r->err));
        if (rs_map_get(&r->weights, name) == RS_NONE)
            RS_TRY(rs_map_put(&r->weights, name, r->stored_tensors.count, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, weight, r->scratch, r->err);
    }
    rs_binding binding = rs_source_binding(r->source, RS_CANONICAL);
    binding.unwraps_runtime = true; /* as get_state_dict does */
    RS_TRY(rs_bind_stacks(binding, &r->stored_tensors, r->scratch, r->err));
    const rs_stored_tensor *weight = r->stored_tensors.items;
    RS_EACH (entry, r->dcp.entries)
        if (weight && is_weight(r, entry))
            RS_TRY(rs_dcp_place(r, entry, weight++, RS_WEIGHT));
    return RS_OK;
}

/* A DCP folder loads on any number of ranks, so a Trainer's other ones are carried as they are. */
static rs_status declare_other_folders(rs_source *source, rs_error *err) {
    RS_EACH (name, source->names) {
        bool is_optimizer = fnmatch("optimizer_[0-9]*", *name, 0) == 0;
        if (!is_optimizer && fnmatch("pytorch_model_fsdp_[1-9]*", *name, 0) != 0)
            continue;
        rs_extra_state state = {
            .name = is_optimizer ? RS_STATE_OPTIMIZER : "other-weights",
            .format = RS_DCP_FORMAT,
            .is_of_model = !is_optimizer,
        };
        RS_TRY(rs_source_attach_state(source, *name, state.name, err));
        RS_TRY(rs_metadata_declare(source->metadata, state, err,
                                   "the %s that accelerate saved in the folder %s",
                                   is_optimizer ? "optimizer" : "further model", *name));
    }
    return RS_OK;
}

static rs_status open_folder(rs_dcp_reader *r) {
    rs_source *source = r->source;
    bool has_metadata = rs_source_has(source, RS_DCP_METADATA);
    bool is_nested = !has_metadata && rs_source_has(source, RS_DCP_MODEL_FOLDER);
    RS_TRY(
        rs_step_folder_enter(&r->folder, source, is_nested ? RS_DCP_MODEL_FOLDER : NULL, r->err));
    if (rs_step_folder_find(&r->folder, "__*.metadata") &&
        !rs_step_folder_find(&r->folder, RS_DCP_METADATA))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved with use_collectives=False, which is not supported",
                       r->metadata->path);
    RS_TRY(rs_dcp_load(&r->dcp, &r->folder, r->scratch, r->err));
    return is_nested ? declare_other_folders(source, r->err) : RS_OK;
}

/* A rank that had nothing to save leaves an empty file. An earlier save into the same folder
 * leaves files that the metadata does not name. */
static rs_status count_ranks(rs_dcp_reader *r) {
    size_t ranks = 0;
    RS_EACH (listed, r->folder.names) {
        const char *name;
        size_t file;
        if (fnmatch("__*.distcp", *listed, 0) != 0)
            continue;
        RS_TRY(
            rs_arena_printf(&name, r->metadata->arena, r->err, "%s%s", r->folder.prefix, *listed));
        bool is_named = rs_map_get(&r->source->opened, name) != RS_NONE;
        RS_TRY(rs_source_open(&file, r->source, name, r->err));
        RS_TRY(rs_source_ignore(r->source, name, r->err));
        ranks += rs_ends_with(name, "_0.distcp") &&
                 (is_named || r->metadata->files.items[file]->size == 0);
    }
    rs_topology *topology = &r->metadata->layout.topology;
    topology->sharding = (int)rs_min(rs_max(ranks, 1), RS_MAX_DEGREE);
    topology->strategy = ranks > 1 ? RS_STAGE3 : RS_V1;
    r->metadata->layout.scheme = ranks > 1 ? RS_DCP_SCHEME : NULL;
    return RS_OK;
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_dcp_reader r = {
        .source = source,
        .metadata = metadata,
        .placer = {.metadata = metadata},
        .scratch = scratch,
        .err = err,
    };
    RS_TRY(open_folder(&r));
    RS_NEW(r.uses, r.dcp.entries.count, scratch, err);
    metadata->layout.topology = rs_single_rank;
    RS_TRY(rs_dcp_find_roots(&r));
    RS_TRY(read_model(&r));
    if (!source->options->skips_optimizer)
        RS_TRY(rs_dcp_read_optimizer(&r));
    RS_TRY(count_ranks(&r));
    return rs_dcp_keep_tree(&r);
}

rs_status rs_dcp_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
