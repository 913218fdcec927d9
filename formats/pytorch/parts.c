/* Reading the containers that a profile lists into one state tree, and the tool's state beside it.
 */
#include "tree.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/losses.h"
#include "container/shard_set.h"

#include <fnmatch.h>

/* A rank that had nothing to save leaves an empty file. An earlier save into the same folder
 * leaves files that the metadata does not name. */
static rs_status count_ranks(size_t *ranks, rs_tree_reader *r, const rs_step_folder *folder) {
    RS_EACH (listed, folder->names) {
        const char *name;
        size_t file;
        if (fnmatch("__*.distcp", *listed, 0) != 0)
            continue;
        RS_TRY(rs_arena_printf(&name, r->metadata->arena, r->err, "%s%s", folder->prefix, *listed));
        bool is_named = rs_map_get(&r->source->used, name) != RS_NONE;
        RS_TRY(rs_source_open(&file, r->source, name, r->err));
        RS_TRY(rs_source_ignore(r->source, name, r->err));
        *ranks += rs_ends_with(name, "_0.distcp") &&
                  (is_named || r->metadata->files.items[file]->size == 0);
    }
    return RS_OK;
}

static rs_status add_dcp(rs_tree_reader *r, const rs_tree_part *part) {
    rs_step_folder folder;
    size_t ranks = 0;
    RS_TRY(rs_step_folder_enter(&folder, r->source, part->name, r->err));
    if (!rs_names_find(&folder.names, RS_DCP_METADATA) &&
        rs_names_find(&folder.names, "__*.metadata"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved with use_collectives=False, which is not supported",
                       r->metadata->path);
    if (!rs_names_find(&folder.names, RS_DCP_METADATA) &&
        rs_names_find(&folder.names, "__*.distcp"))
        return rs_fail(
            r->err, RS_ECORRUPT,
            "%s has the files of PyTorch's DCP, but %s" RS_DCP_METADATA
            " is missing: the job did not finish saving, or a copy left hidden files out",
            r->metadata->path, folder.prefix);
    RS_TRY(rs_dcp_add(&r->tree, &folder, r->scratch, r->err));
    RS_TRY(count_ranks(&ranks, r, &folder));
    r->ranks = rs_max(r->ranks, ranks);
    return RS_OK;
}

/* In a file that has the loop's state too, these are Lightning's keys for the tree. */
static bool is_of_tree(const char *key) {
    return rs_same(key, "state_dict") || rs_same(key, "optimizer_states") ||
           rs_same(key, RS_LIGHTNING_TRAINED);
}

static bool is_of_loop(const char *key) {
    return !is_of_tree(key);
}

static rs_status add_archive(rs_tree_reader *r, const rs_tree_part *part,
                             rs_torch_archive *archive) {
    rs_metadata *metadata = r->metadata;
    if (part->name) {
        RS_TRY(rs_torch_open(archive, r->source, part->name, metadata->arena, r->err));
    } else {
        RS_TRY(rs_source_hold_header(r->source, 0, "", rs_torch_scan, r->err));
        RS_TRY(rs_torch_load(archive, metadata, 0, (rs_gap){.size = r->source->file->size},
                             metadata->arena, r->err));
    }
    if (!(part->holds & RS_PART_TREE))
        return RS_OK;
    return rs_state_add_archive(&r->tree, archive, part->mount,
                                part->holds & RS_PART_LOOP ? is_of_tree : NULL, r->scratch, r->err);
}

static rs_status add_part(rs_tree_reader *r, size_t index) {
    const rs_tree_part *part = &r->profile->parts[index];
    bool is_optional = part->name && !(part->holds & RS_PART_MODEL);
    r->tree.part = index;
    if (is_optional && !rs_source_has(r->source, part->name))
        return RS_OK;
    if (is_optional && r->source->options->skips_optimizer)
        return rs_source_ignore(r->source, part->name, r->err);
    switch (part->container) {
    case RS_IN_DCP:
        return add_dcp(r, part);
    case RS_IN_ARCHIVE:
        return add_archive(r, part, &r->kept->archives[index]);
    case RS_IN_SAFETENSORS:
        return rs_state_add_safetensors(&r->tree, r->source, part->name, part->mount, r->scratch,
                                        r->err);
    default:
        return RS_OK;
    }
}

rs_status rs_tree_open_parts(rs_tree_reader *r) {
    rs_source *source = r->source;
    rs_metadata *metadata = r->metadata;
    RS_NEW(r->kept, 1, metadata->arena, r->err);
    metadata->format_state = r->kept;
    r->tree.metadata = metadata;
    if (source->file)
        RS_TRY(rs_source_describe(source, NULL, r->err));
    RS_TRY(rs_profile_find(&r->profile, source, metadata->format, NULL, r->err));
    if (!r->profile) /* our own folder of weights alone */
        r->profile =
            rs_profile_named(metadata->format,
                             rs_shard_set_exists(source, "adapter_model") ? RS_PEFT_PROFILE : NULL);
    for (size_t i = 0; i < RS_MOST_PARTS; i++)
        RS_TRY(add_part(r, i));
    const rs_profile *by_keys;
    RS_TRY(rs_profile_find(&by_keys, source, metadata->format, &r->tree, r->err));
    r->profile = by_keys ? by_keys : r->profile;
    /* Some of a tool's layouts have no config, and its users keep theirs in the run's folder. */
    if (r->profile->tool && !source->file)
        RS_TRY(rs_source_adopt_outer_config(source, r->err));
    return rs_same(r->profile->name, RS_PEFT_PROFILE) ? rs_adapter_config_untie(source, r->err)
                                                      : RS_OK;
}

/* accelerate numbers a job's further models and optimizers. A DCP folder loads on any number of
 * ranks, so they are carried as they are. */
static rs_status declare_other_folders(rs_source *source, rs_error *err) {
    RS_EACH (name, source->names) {
        bool is_optimizer = fnmatch("optimizer_[1-9]*", *name, 0) == 0;
        if (!is_optimizer && fnmatch("pytorch_model_fsdp_[1-9]*", *name, 0) != 0)
            continue;
        rs_extra_state state = {
            .name = is_optimizer ? "other-optimizer" : "other-weights",
            .format = source->metadata->format,
            .is_of_model = !is_optimizer,
        };
        RS_TRY(rs_source_attach_state(source, *name, state.name, err));
        RS_TRY(rs_metadata_declare(source->metadata, state, err,
                                   "the further %s that accelerate saved in %s",
                                   is_optimizer ? "optimizer" : "model", *name));
    }
    return RS_OK;
}

rs_status rs_tree_read_tool(rs_tree_reader *r) {
    size_t loop = rs_profile_part(r->profile, RS_PART_LOOP);
    if (r->profile->tool == &rs_tool_lightning)
        return rs_lightning_read(r->source, &r->kept->archives[loop], is_of_loop, "", r->err);
    if (r->profile->tool != &rs_tool_trainer)
        return RS_OK;
    RS_TRY(declare_other_folders(r->source, r->err));
    return rs_trainer_read(r->source, "", r->scratch, r->err);
}
