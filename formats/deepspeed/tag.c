/* Which of the saves in a DeepSpeed job's folder is read. */
#include "deepspeed.h"

#include "store/folder.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>

#define UNIVERSAL_SUFFIX "_universal"
#define MOST_DIGITS 18

rs_status rs_zero_current_tag(const char **tag, rs_source *source, rs_error *err) {
    const char *pointer =
        rs_source_has(source, RS_ZERO_POINTER) ? RS_ZERO_POINTER : RS_ZERO_UNIVERSAL_POINTER;
    return rs_source_has(source, pointer) ? rs_read_pointer(tag, source, pointer, err) : RS_OK;
}

/* torch.save records a file's name inside it. Our model files record a stream's name instead, so a
 * file that records its own was saved by a job. */
rs_status rs_zero_is_saved_over(bool *out, rs_source *source, rs_error *err) {
    const char *tag = NULL;
    RS_TRY(rs_zero_current_tag(&tag, source, err));
    for (int is_stage3 = 0; tag && is_stage3 < 2; is_stage3++) {
        rs_label name = rs_zero_model_name(is_stage3, 0);
        rs_label inner;
        const char *path;
        rs_path_kind kind;
        rs_file *file;
        RS_TRY(rs_path_join(&path, tag, name.text, source->metadata->arena, err));
        RS_TRY(rs_source_locate(&path, &kind, source, path, err));
        if (kind != RS_PATH_FILE)
            continue;
        RS_TRY(rs_file_open(&file, source->disk, path, err));
        RS_TRY(rs_zip_first_name(&inner, file, err));
        *out |= strncmp(inner.text, name.text, strlen(name.text) - strlen(".pt")) == 0;
    }
    return RS_OK;
}

/* Gives the number that a tag ends with, or -1, and the length of what comes before it. */
static int64_t number_of(const char *tag, size_t *stem) {
    size_t length = strlen(tag);
    for (*stem = length; *stem > 0 && isdigit((unsigned char)tag[*stem - 1]);)
        --*stem;
    return *stem < length && length - *stem <= MOST_DIGITS ? strtoll(tag + *stem, NULL, 10) : -1;
}

/* The global_step<N> with the highest N, for a job with save_latest=False, which writes no pointer.
 * NULL if there is none, or if this folder is itself a step's. */
static const char *highest_usual_tag(const rs_source *source) {
    const char *tag = NULL;
    size_t stem;
    RS_EACH (name, source->names) {
        if (rs_ends_with(*name, "_states.pt"))
            return NULL;
        if (fnmatch(RS_ZERO_USUAL_TAGS, *name, 0) == 0 &&
            (!tag || number_of(*name, &stem) > number_of(tag, &stem)))
            tag = *name;
    }
    return tag;
}

rs_status rs_zero_enter_tag(rs_zero_reader *r, rs_source *source) {
    const char *folder = highest_usual_tag(source);
    rs_status status = rs_zero_current_tag(&folder, source, r->err);
    if (status == RS_OK)
        status = rs_step_folder_enter(&r->folder, source, folder, r->err);
    if (status == RS_ECORRUPT && highest_usual_tag(source))
        rs_error_append(r->err, "; to read another save, give its folder, such as %s/%s",
                        source->folder, highest_usual_tag(source));
    RS_TRY(status);
    if (rs_source_has(source, RS_ZERO_UNIVERSAL_POINTER))
        RS_TRY(rs_source_ignore(source, RS_ZERO_UNIVERSAL_POINTER, r->err));
    /* A step's folder that is given directly has its own name for a tag. */
    const char *slash = strrchr(r->metadata->path, '/');
    const char *tag = folder ? folder : slash ? slash + 1 : r->metadata->path;
    size_t length = strlen(tag);
    if (rs_ends_with(tag, UNIVERSAL_SUFFIX) && rs_names_find(&r->folder.names, "zero"))
        length -= strlen(UNIVERSAL_SUFFIX);
    if (length == 0 || tag[0] == '.' || !rs_is_utf8(tag))
        return RS_OK;
    return rs_arena_printf(&r->tag, r->metadata->arena, r->err, "%.*s", (int)length, tag);
}

/* Reads the engine's step of another save. Leaves `step` as it is if that save is unreadable. */
static rs_status read_step(int64_t *step, const rs_source *source, const char *tag, bool is_stage3,
                           rs_arena *scratch, rs_error *err) {
    const char *name;
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    rs_torch_archive archive;
    RS_TRY(rs_path_join(&name, tag, rs_zero_model_name(is_stage3, 0).text, scratch, err));
    rs_status status = rs_source_locate(&path, &kind, source, name, err);
    if (status == RS_OK && kind != RS_PATH_FILE)
        return RS_OK;
    if (status == RS_OK)
        status = rs_file_open(&file, source->disk, path, err);
    if (status == RS_OK)
        status = rs_torch_load_file(&archive, file, scratch, err);
    if (status == RS_OK)
        rs_py_integer(step, rs_py_get(archive.root, "global_steps"));
    return status == RS_ECORRUPT || status == RS_EUNSUPPORTED ? RS_OK : status;
}

/* Tags of one series are told apart by their numbers, even if a save was cut short. Other tags are
 * compared by the steps in their files. */
static rs_status is_newer(bool *out, const rs_zero_reader *r, const char *other) {
    const rs_source *source = r->folder.source;
    const char *path;
    rs_path_kind kind;
    size_t stems[2];
    int64_t ours = number_of(r->tag, &stems[0]);
    int64_t theirs = number_of(other, &stems[1]);
    RS_TRY(rs_source_locate(&path, &kind, source, other, r->err));
    *out = false;
    if (kind != RS_PATH_FOLDER || other[0] == '.')
        return RS_OK;
    if (ours < 0 || theirs < 0 || stems[0] != stems[1] || memcmp(r->tag, other, stems[0]) != 0) {
        ours = INT64_MAX;
        theirs = fnmatch(RS_ZERO_USUAL_TAGS, other, 0) == 0 ? theirs : -1;
        rs_py_integer(&ours, rs_py_get(r->model.root, "global_steps"));
        RS_TRY_IN_SCRATCH(scratch,
                          read_step(&theirs, source, other, r->is_stage3, &scratch, r->err));
    }
    *out = theirs > ours;
    return RS_OK;
}

rs_status rs_zero_check_tag(const rs_zero_reader *r) {
    rs_source *source = r->folder.source;
    size_t length = strcspn(r->folder.prefix, "/");
    if (length == 0 || !r->tag)
        return RS_OK;
    RS_EACH (name, source->names) {
        bool is_hidden = false;
        if (strlen(*name) != length || !rs_starts_with(r->folder.prefix, *name))
            RS_TRY(is_newer(&is_hidden, r, *name));
        if (!is_hidden)
            continue;
        /* A job may go back, or count from 0, after it has loaded our files. Its pointer then names
         * a save that reshard.json does not list, and the listed one is the older. */
        json_object *manifest = NULL;
        bool is_ours = false;
        if (!source->manifest)
            RS_TRY(rs_source_json(&manifest, source, "reshard.json", r->scratch, r->err));
        RS_JSON_EACH (entry, rs_json_get(manifest, "files"))
            is_ours |= rs_starts_with(entry.key, *name) && entry.key[strlen(*name)] == '/';
        if (!is_ours)
            return rs_fail(r->err, RS_EUSAGE,
                           "%s holds the save %s, which is newer than its current one, %.*s; give "
                           "the folder of the step to use, as %s/%s",
                           source->folder, *name, (int)length, r->folder.prefix, source->folder,
                           *name);
    }
    return RS_OK;
}
