#include "registry/ownership.h"

#include "registry/manifest.h"
#include "registry/registry.h"
#include "store/checksums.h"

#include <fnmatch.h>

typedef struct owner_search {
    const char *root;
    const json_object *listed; /* the manifest's files, or NULL */
    rs_map known;              /* the checkpoint's files and their folders, by relative name */
    const char *saved_along;   /* the format's, if a reader has read the checkpoint */
    rs_disk *disk;
    rs_arena *scratch;
    rs_ownership *result;
    rs_arena *arena; /* for the result */
} owner_search;

static bool is_failure_of_the_system(rs_status status) {
    return status == RS_EIO || status == RS_ENOMEM;
}

static rs_status add_known(owner_search *s, const char *name, rs_error *err) {
    while (!rs_same(name, ".") && rs_path_is_confined(name)) {
        RS_TRY(rs_map_put(&s->known, name, 0, s->scratch, err));
        RS_TRY(rs_path_parent(&name, name, s->scratch, err));
    }
    return RS_OK;
}

/* ---- What the checkpoint claims. ---- */

/* The manifest's own checksum does not matter, since each file is compared with its entry. */
static rs_status read_manifest(owner_search *s, rs_error *err) {
    const char *path;
    rs_file *file;
    json_object *manifest = NULL;
    RS_TRY(rs_path_join(&path, s->root, RS_MANIFEST_NAME, s->scratch, err));
    rs_status status = rs_file_open(&file, s->disk, path, err);
    if (status == RS_OK)
        status = rs_json_load(&manifest, file, s->scratch, err);
    if (is_failure_of_the_system(status))
        return status;
    if (status != RS_OK || !rs_json_get(manifest, "format") || !rs_json_get(manifest, "crc32"))
        return RS_OK;
    s->listed = rs_json_get(manifest, "files");
    RS_JSON_EACH (entry, s->listed)
        RS_TRY(add_known(s, entry.key, err));
    return s->listed ? add_known(s, RS_MANIFEST_NAME, err) : RS_OK;
}

static bool is_only_carried(const rs_metadata *metadata, const rs_file *file) {
    RS_EACH (attachment, metadata->attachments)
        if (attachment->file == file)
            return attachment->belonging != RS_OF_READER;
    return false;
}

/* What a reader met before it failed proves nothing: any text file can be called "latest". */
static rs_status ask_reader(owner_search *s, rs_error *err) {
    rs_open_options options = {.may_skip_optimizer = true, .only_lists_files = true};
    rs_metadata *metadata;
    rs_status status = rs_metadata_open(&metadata, s->root, &options, s->disk, s->scratch, err);
    if (is_failure_of_the_system(status))
        return status;
    if (status != RS_OK)
        return rs_arena_printf(&s->result->doubt, s->arena, err, "%s", err->message);
    if (!rs_same(metadata->path, s->root))
        return rs_arena_printf(&s->result->doubt, s->arena, err, "it holds the checkpoint %s",
                               metadata->path);
    const rs_format *format;
    RS_TRY(rs_format_named(&format, metadata->format, err));
    s->saved_along = format->saved_along;
    /* A reader uses any config.json that it finds, but only some frameworks and Trainers save one.
     */
    bool saves_config = rs_matches_any(s->saved_along, "config.json", 0) ||
                        rs_metadata_attachment(metadata, "trainer_state.json");
    size_t length = strlen(s->root);
    RS_EACH (file, metadata->files)
        if (rs_starts_with((*file)->path, s->root) && (*file)->path[length] == '/' &&
            !is_only_carried(metadata, *file) &&
            (saves_config || !rs_same((*file)->path + length, "/config.json")))
            RS_TRY(add_known(s, (*file)->path + length + 1, err));
    return RS_OK;
}

/* ---- What is there. ---- */

static bool is_tensor_file(const rs_checksums *sums) {
    RS_EACH (block, sums->blocks)
        if (block->holds_tensor_data)
            return !sums->blocks.items[0].holds_tensor_data;
    return false;
}

/* A tensor file is known by its header, so that one that is cut or damaged can be replaced, and
 * terabytes need not be read. */
static rs_status compare_with_entry(const owner_search *s, const char *path,
                                    const json_object *entry, rs_error *err) {
    const char *text = rs_json_string(rs_json_get(entry, "checksums"));
    rs_checksums *sums;
    rs_file *file;
    uint64_t size;
    RS_TRY(rs_file_open(&file, s->disk, path, err));
    RS_TRY(rs_json_size(&size, entry, "size", INT64_MAX, err));
    RS_TRY(rs_checksums_parse(&sums, text ? text : "", size, s->scratch, err));
    if (is_tensor_file(sums))
        sums->blocks.count = file->size > 0 ? 1 : 0;
    else if (file->size != size)
        return rs_fail(err, RS_ECORRUPT, "%s has another size", path);
    RS_EACH (block, sums->blocks)
        RS_TRY(rs_checksums_compare(file, block->offset, block->size, block->expected, err));
    return RS_OK;
}

static rs_status is_own_file(bool *is_own, const owner_search *s, const char *name,
                             const char *path, rs_error *err) {
    const json_object *entry = rs_json_get(s->listed, name);
    *is_own = rs_map_get(&s->known, name) != RS_NONE ||
              rs_matches_any(s->saved_along, name, FNM_PATHNAME);
    if (!entry)
        return RS_OK;
    rs_status status = compare_with_entry(s, path, entry, err);
    *is_own = status == RS_OK;
    return is_failure_of_the_system(status) ? status : RS_OK;
}

/* Follows no link to a folder, as a removal would not. */
static rs_status list_foreign(owner_search *s, const char *folder, rs_error *err) {
    rs_names names;
    RS_TRY(rs_folder_list(&names, s->disk, folder, s->scratch, err));
    RS_EACH (entry, names) {
        const char *path;
        struct stat status;
        bool is_own = false;
        RS_TRY(rs_path_join(&path, folder, *entry, s->scratch, err));
        RS_TRY(rs_path_status(&status, s->disk, path, false, err));
        const char *name = path + strlen(s->root) + 1;
        if (S_ISDIR(status.st_mode) && rs_map_get(&s->known, name) != RS_NONE) {
            RS_TRY(list_foreign(s, path, err));
            continue;
        }
        if (!S_ISDIR(status.st_mode))
            RS_TRY(is_own_file(&is_own, s, name, path, err));
        if (is_own || rs_name_is_of_removed_file(*entry))
            continue;
        RS_TRY(rs_arena_printf(&name, s->arena, err, "%s", name));
        RS_PUSH(s->result->foreign, name, s->arena, err);
    }
    return RS_OK;
}

static rs_status find_foreign(owner_search s, const rs_io *io, rs_arena *scratch, rs_error *err) {
    rs_path_kind kind;
    s.scratch = scratch;
    RS_TRY(rs_path_trim(&s.root, s.root, scratch, err));
    RS_TRY(rs_disk_new(&s.disk, io, scratch, err));
    RS_TRY(rs_path_kind_of(&kind, s.disk, s.root, err));
    if (kind == RS_PATH_FOLDER)
        RS_TRY(read_manifest(&s, err));
    if (!s.listed)
        RS_TRY(ask_reader(&s, err));
    return kind == RS_PATH_FOLDER ? list_foreign(&s, s.root, err) : RS_OK;
}

rs_status rs_ownership_find(rs_ownership *out, const char *path, const rs_io *io, rs_arena *arena,
                            rs_error *err) {
    owner_search s = {.root = path, .result = out, .arena = arena};
    *out = (rs_ownership){0};
    RS_TRY_IN_SCRATCH(scratch, find_foreign(s, io, &scratch, err));
    return RS_OK;
}
