/* Finding a source's files in its folders, and reading its description. */
#include "checkpoint/source.h"

#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "checkpoint/model_config.h"
#include "checkpoint/read_ahead.h"
#include "family/family.h"
#include "family/model_class.h"
#include "store/folder.h"
#include "store/framing.h"
#include "store/lfs.h"

#include <stdlib.h>

#define COMPARED_BYTES (64 * RS_KIB)

static const char *folder_at(const rs_source *source, size_t index) {
    return index == 0 ? source->folder : source->options->further_folders.items[index - 1];
}

rs_status rs_source_list_in(rs_names *out, const rs_source *source, const char *inside,
                            rs_arena *arena, rs_error *err) {
    *out = (rs_names){0};
    for (size_t i = 0; i <= source->options->further_folders.count; i++) {
        const char *path = folder_at(source, i);
        rs_path_kind kind = RS_PATH_FOLDER;
        rs_names names = {0};
        if (inside) {
            RS_TRY(rs_path_join(&path, path, inside, arena, err));
            RS_TRY(rs_path_kind_of(&kind, source->disk, path, err));
        }
        if (kind != RS_PATH_ABSENT)
            RS_TRY(rs_folder_list(&names, source->disk, path, arena, err));
        RS_EACH (name, names)
            RS_PUSH(*out, *name, arena, err);
    }
    RS_SORT(*out, rs_compare_names);
    size_t kept = 0;
    RS_EACH (name, *out)
        if (kept == 0 || !rs_same(out->items[kept - 1], *name))
            out->items[kept++] = *name;
    out->count = kept;
    return RS_OK;
}

rs_status rs_source_list(rs_names *out, const rs_source *source, const char *inside,
                         rs_error *err) {
    const rs_names *listed = inside ? rs_source_listed_ahead(source, inside) : NULL;
    if (!listed)
        return rs_source_list_in(out, source, inside, source->metadata->arena, err);
    *out = *listed;
    return RS_OK;
}

rs_status rs_source_locate(const char **path, rs_path_kind *kind, const rs_source *source,
                           const char *name, rs_error *err) {
    size_t index = 0;
    if (source->options->further_folders.count == 0 && rs_source_listed_ahead(source, name)) {
        *kind = RS_PATH_FOLDER;
        return rs_path_join(path, source->folder, name, source->metadata->arena, err);
    }
    do {
        RS_TRY(rs_path_join(path, folder_at(source, index), name, source->metadata->arena, err));
        RS_TRY(rs_path_kind_of(kind, source->disk, *path, err));
    } while (*kind == RS_PATH_ABSENT && index++ < source->options->further_folders.count);
    return RS_OK;
}

rs_status rs_files_equal(bool *is_same, rs_file *a, rs_file *b, rs_error *err) {
    char bytes[2][COMPARED_BYTES];
    *is_same = a->size == b->size;
    for (uint64_t at = 0; at < a->size && *is_same; at += COMPARED_BYTES) {
        uint64_t size = rs_min(a->size - at, COMPARED_BYTES);
        RS_TRY(rs_file_read(bytes[0], a, at, size, err));
        RS_TRY(rs_file_read(bytes[1], b, at, size, err));
        *is_same = memcmp(bytes[0], bytes[1], size) == 0;
    }
    return RS_OK;
}

rs_status rs_source_copies_differ(bool *out, const rs_source *source, const char *name,
                                  rs_error *err) {
    size_t further = source->options->further_folders.count;
    rs_file *first = NULL;
    bool is_same = true;
    for (size_t i = 0; further > 0 && i <= further && is_same; i++) {
        const char *path;
        rs_path_kind kind;
        rs_file *file;
        RS_TRY(rs_path_join(&path, folder_at(source, i), name, source->metadata->arena, err));
        RS_TRY(rs_path_kind_of(&kind, source->disk, path, err));
        if (kind != RS_PATH_FILE)
            continue;
        RS_TRY(rs_file_open(&file, source->disk, path, err));
        if (first)
            RS_TRY(rs_files_equal(&is_same, first, file, err));
        first = first ? first : file;
    }
    *out = !is_same;
    return RS_OK;
}

static rs_status check_same_step(rs_file *a, rs_file *b, rs_arena *scratch, rs_error *err) {
    json_object *states[2];
    RS_TRY(rs_json_load(&states[0], a, scratch, err));
    RS_TRY(rs_json_load(&states[1], b, scratch, err));
    if (json_object_equal(rs_json_get(states[0], "global_step"),
                          rs_json_get(states[1], "global_step")))
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s and %s are of different steps, so the folders are not of one checkpoint",
                   a->path, b->path);
}

/* Takes the first folder's file of that name. Any others must be the same. */
rs_status rs_source_find_file(rs_file **out, const rs_source *source, const char *name,
                              rs_arena *scratch, rs_error *err) {
    const rs_names *further = &source->options->further_folders;
    /* Each node's job writes these with its own rank or paths in them. */
    bool may_differ =
        rs_same(name, "config.json") || rs_file_has_role(source->formats, name, RS_FILE_JOB_STATE);
    *out = NULL;
    for (size_t i = 0; i <= further->count; i++) {
        const char *path;
        rs_path_kind kind = RS_PATH_FILE;
        rs_file *file;
        RS_TRY(rs_path_join(&path, folder_at(source, i), name, scratch, err));
        if (*out || i < further->count)
            RS_TRY(rs_path_kind_of(&kind, source->disk, path, err));
        if (kind == RS_PATH_ABSENT)
            continue;
        RS_TRY(rs_file_open(&file, source->disk, path, err));
        RS_TRY(rs_lfs_refuse_pointer(file, err));
        bool is_same = true;
        if (*out && !may_differ)
            RS_TRY(rs_files_equal(&is_same, *out, file, err));
        if (!is_same)
            return rs_fail(err, RS_ECORRUPT,
                           "%s and %s differ, so the folders are not of one checkpoint",
                           (*out)->path, file->path);
        if (*out && rs_same(name, "trainer_state.json"))
            RS_TRY(check_same_step(*out, file, scratch, err));
        *out = *out ? *out : file;
    }
    return RS_OK;
}

bool rs_source_has(const rs_source *source, const char *name) {
    return name && source->names.count > 0 &&
           bsearch((const void *)&name, (const void *)source->names.items, source->names.count,
                   sizeof name, rs_compare_names);
}

static rs_status open_unchecked(size_t *file, rs_source *source, const char *name, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    size_t damage = rs_map_get(&source->damaged, name);
    *file = rs_map_get(&source->opened, name);
    if (damage != RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s", source->damage.items[damage]);
    if (*file != RS_NONE)
        return RS_OK;
    if (!rs_path_is_confined(name))
        return rs_fail(err, RS_ECORRUPT, "%s refers to \"%s\", which is outside it", metadata->path,
                       name);
    rs_file *opened;
    RS_TRY(rs_source_file_ahead(&opened, source, name, err));
    if (!opened)
        RS_TRY(rs_source_find_file(&opened, source, name, metadata->arena, err));
    RS_TRY(rs_arena_printf(&name, metadata->arena, err, "%s", name));
    *file = metadata->files.count;
    RS_PUSH(metadata->files, opened, metadata->arena, err);
    return rs_map_put(&source->opened, name, *file, metadata->arena, err);
}

rs_status rs_source_open(size_t *file, rs_source *source, const char *name, rs_error *err) {
    RS_TRY(open_unchecked(file, source, name, err));
    if (rs_map_get(&source->unchecked, name) != true)
        return RS_OK;
    rs_file *opened = source->metadata->files.items[*file];
    rs_framing framing = {.file = opened, .sums = opened->checksums};
    RS_TRY(rs_check_framing(&framing, 1, err));
    if (!framing.is_sound)
        RS_TRY(rs_checksums_compare_range(opened, 0, opened->size, err));
    RS_TRY(rs_arena_printf(&name, source->metadata->arena, err, "%s", name));
    return rs_map_put(&source->unchecked, name, false, source->metadata->arena, err);
}

rs_status rs_source_ignore(rs_source *source, const char *name, rs_error *err) {
    rs_arena *arena = source->metadata->arena;
    if (rs_map_get(&source->used, name) != RS_NONE)
        return RS_OK;
    RS_TRY(rs_arena_printf(&name, arena, err, "%s", name));
    return rs_map_put(&source->used, name, 0, arena, err);
}

rs_status rs_source_use(size_t *file, rs_source *source, const char *name, rs_error *err) {
    RS_TRY(rs_source_open(file, source, name, err));
    return rs_source_use_unread(file, source, name, err);
}

rs_status rs_source_use_unread(size_t *file, rs_source *source, const char *name, rs_error *err) {
    rs_arena *arena = source->metadata->arena;
    RS_TRY(open_unchecked(file, source, name, err));
    if (rs_map_get(&source->used, name) != RS_NONE)
        return RS_OK;
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *folder;
        RS_TRY(rs_arena_printf(&folder, arena, err, "%.*s", (int)(slash - name), name));
        RS_TRY(rs_map_put(&source->entered, folder, 0, arena, err));
    }
    return rs_source_ignore(source, name, err);
}

rs_status rs_source_json(json_object **out, rs_source *source, const char *name, rs_arena *arena,
                         rs_error *err) {
    *out = NULL;
    if (!rs_source_has(source, name))
        return RS_OK;
    size_t file;
    RS_TRY(rs_source_use(&file, source, name, err));
    return rs_json_load(out, source->metadata->files.items[file], arena, err);
}

/* The lowest that describes it, so that older readers open all that they can. */
static int needed_version(const rs_metadata *metadata) {
    if (!rs_same(metadata->format, "native"))
        return 1;
    bool has_powers = false; /* from which any version finds the optimizer's step */
    RS_EACH (param, metadata->model.params)
        has_powers |= rs_param_has(param, RS_BETA1_POW);
    if (metadata->model.is_base_model ||
        (rs_run_lists_optimizer_step(&metadata->run) && !has_powers))
        return 2;
    RS_EACH (shard, metadata->layout.shards)
        RS_EACH (box, shard->boxes)
            if (shard->width || shard->value_offset != 0 || box->gap ||
                rs_layout_repeats_dense(&metadata->layout, shard))
                return 2;
    return 1;
}

void rs_description_to_json(rs_json_writer *json, const rs_metadata *metadata) {
    rs_json_put_string(json, "format", metadata->format);
    rs_json_put_integer(json, "version", needed_version(metadata));
    rs_topology_to_json(json, "topology", &metadata->layout.topology);
    rs_variant_to_json(json, "variant", &metadata->layout.variant);
    rs_run_state_to_json(json, "run", &metadata->run);
    if (metadata->model.config)
        rs_json_put_value(json, "config", metadata->model.config);
    if (metadata->model.origin)
        rs_json_put_value(json, "origin", metadata->model.origin);
    if (metadata->model.adapter_config)
        rs_json_put_value(json, "adapter_config", metadata->model.adapter_config);
    rs_extra_states_to_json(json, "extra_state", metadata);
    rs_attachments_to_json(json, "attachments", metadata);
}

rs_status rs_metadata_adopt_config(rs_metadata *metadata, json_object *config,
                                   const char *rules_path, rs_disk *disk, rs_error *err) {
    metadata->model.config = config;
    rs_config_fusion(&metadata->layout.variant, config);
    if (!rules_path)
        return rs_family_find(&metadata->model.family, config, metadata->arena, err);
    rs_file *rules;
    if (rs_file_open(&rules, disk, rules_path, err) != RS_OK)
        return err->status = RS_EUSAGE;
    rs_status status = rs_family_load(&metadata->model.family, rules, metadata->arena, err);
    return status == RS_ECORRUPT ? err->status = RS_EUSAGE : status;
}

rs_status rs_source_adopt_outer_config(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    json_object *config = NULL;
    if (!metadata->model.config && !source->manifest && !source->options->ignores_family)
        RS_TRY(rs_source_neighbouring_config(&config, source, "../config.json", err));
    if (!config)
        return RS_OK;
    RS_TRY(rs_note(&source->notes, err, "the model's config is the config.json beside %s",
                   metadata->path));
    return rs_metadata_adopt_config(metadata, config, source->options->rules_path, source->disk,
                                    err);
}

rs_status rs_source_describe(rs_source *source, const json_object *description, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    uint64_t version = RS_FORMAT_VERSION;
    if (description && rs_json_size(&version, description, "version", INT64_MAX, err) != RS_OK)
        return rs_wrap(err, "%s", metadata->path);
    if (version > RS_FORMAT_VERSION)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s has format version %" PRIu64
                       ", and this reshard reads up to %d; upgrade",
                       metadata->path, version, RS_FORMAT_VERSION);
    json_object *config;
    RS_TRY(rs_source_find_config(&config, source, description, err));
    RS_TRY(
        rs_metadata_adopt_config(metadata, config, source->options->rules_path, source->disk, err));
    if (source->options->ignores_family)
        metadata->model.family = NULL;
    if (!description)
        return RS_OK;
    metadata->model.origin = rs_json_get(description, "origin");
    metadata->model.adapter_config = rs_json_get(description, "adapter_config");
    source->attachments = rs_json_get(description, "attachments");
    RS_TRY(rs_extra_states_from_json(metadata, rs_json_get(description, "extra_state"), err));
    metadata->layout.variant = rs_variant_from_json(rs_json_get(description, "variant"));
    rs_run_state_from_json(&metadata->run, rs_json_get(description, "run"));
    if (rs_topology_from_json(&metadata->layout.topology, rs_json_get(description, "topology"),
                              metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s", metadata->path);
    return RS_OK;
}
