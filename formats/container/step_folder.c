/* Pointer files such as `latest`, and the step folders that they name. */
#include "container/step_folder.h"

#include "store/folder.h"

#include <ctype.h>

rs_status rs_read_pointer(const char **out, rs_source *source, const char *name, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    size_t file;
    const char *text;
    RS_TRY(rs_source_use(&file, source, name, err));
    RS_TRY(rs_file_read_all(&text, metadata->files.items[file], metadata->arena, err));
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    RS_TRY(rs_arena_printf(out, metadata->arena, err, "%.*s", (int)length, text));
    if (length == 0 || !rs_path_is_confined(*out))
        return rs_fail(err, RS_ECORRUPT, "%s names \"%s\", which is no folder beside it",
                       metadata->files.items[file]->path, *out);
    return RS_OK;
}

rs_status rs_step_folder_enter(rs_step_folder *out, rs_source *source, const char *name,
                               rs_error *err) {
    rs_arena *arena = source->metadata->arena;
    *out = (rs_step_folder){.source = source, .prefix = "", .names = source->names};
    if (!name)
        return RS_OK;
    const char *path;
    rs_path_kind kind;
    RS_TRY(rs_source_locate(&path, &kind, source, name, err));
    if (kind != RS_PATH_FOLDER)
        return rs_fail(err, RS_ECORRUPT,
                       "the folder %s is missing, although the checkpoint refers to it", path);
    RS_TRY(rs_arena_printf(&out->prefix, arena, err, "%s/", name));
    return rs_source_list(&out->names, source, name, err);
}

static rs_status use(size_t *file, const rs_step_folder *folder, const char *name,
                     rs_arena *scratch, rs_error *err) {
    RS_TRY(rs_arena_printf(&name, scratch, err, "%s%s", folder->prefix, name));
    return rs_source_use(file, folder->source, name, err);
}

rs_status rs_step_folder_use(size_t *file, const rs_step_folder *folder, const char *name,
                             rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, use(file, folder, name, &scratch, err));
    return RS_OK;
}

rs_status rs_step_folder_load(rs_torch_archive *out, const rs_step_folder *folder, const char *name,
                              rs_arena *scratch, rs_error *err) {
    RS_TRY(rs_arena_printf(&name, scratch, err, "%s%s", folder->prefix, name));
    return rs_torch_open(out, folder->source, name, scratch, err);
}
