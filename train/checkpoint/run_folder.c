#include "checkpoint/run_folder.h"

#include "base/text.h"
#include "store/folder.h"

#include <errno.h>

#define SAVING_SUFFIX ".saving"
#define DELETING_SUFFIX ".deleting"
#define METRICS "metrics.jsonl"

rs_status rs_run_folder_lock(const rs_run_folder *f, rs_error *err) {
    const rs_io *io = rs_disk_io(f->disk);
    bool is_locked;
    RS_TRY(rs_path_refuse_url(f->path, err));
    RS_TRY(rs_folder_make(f->disk, f->path, f->arena, err));
    RS_TRY(rs_folder_lock(&is_locked, f->disk, f->path, f->arena, err));
    if (!is_locked)
        return rs_fail(err, RS_EUSAGE, "another run is using %s; stop it, or give another --output",
                       f->path);
    if (rs_path_is_bucket(f->path)) /* where taking the lock is a write */
        return RS_OK;

    /* The probe has the name of the list's temporary file, which the next run removes if need be.
     */
    const char *probe;
    RS_TRY(rs_path_join(&probe, f->path, RS_SAVE_LIST_NAME SAVING_SUFFIX, f->arena, err));
    if (rs_call(io, mkdir, probe) != 0 && errno != EEXIST)
        return rs_fail(err, RS_EIO, "cannot write into %s: %s", f->path, strerror(errno));
    return rs_path_remove(f->disk, probe, f->arena, err);
}

rs_status rs_run_folder_list(rs_run_entries *out, const rs_run_folder *f, rs_error *err) {
    rs_names names;
    RS_TRY(rs_folder_list(&names, f->disk, f->path, f->arena, err));
    return rs_run_folder_scan_finished(out, f->path, &names, f->disk, f->arena, err);
}

rs_status rs_checkpoint_path(const char **out, const rs_run_folder *f, int64_t step,
                             rs_error *err) {
    const char *folder;
    RS_TRY(rs_path_trim(&folder, f->path, f->arena, err));
    return rs_arena_printf(out, f->arena, err, "%s/" RS_CHECKPOINT_PREFIX "%" PRId64, folder, step);
}

rs_status rs_unpublished_path(const char **out, const rs_run_folder *f, int64_t step,
                              rs_error *err) {
    RS_TRY(rs_checkpoint_path(out, f, step, err));
    if (rs_path_is_bucket(*out))
        return RS_OK;
    return rs_arena_printf(out, f->arena, err, "%s" SAVING_SUFFIX, *out);
}

rs_status rs_run_folder_of_logs(const char **out, const char *folder, rs_arena *arena,
                                rs_error *err) {
    rs_disk *disk;
    *out = folder;
    if (!rs_path_is_bucket(folder))
        return RS_OK;
    RS_TRY(rs_bucket_path_normalise(&folder, folder, arena, err));
    RS_TRY(rs_path_join(out, "reshard-logs", folder + strlen(RS_BUCKET_SCHEME), arena, err));
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    return rs_folder_make(disk, *out, arena, err);
}

/* In a bucket, unfinished saves have the names of conversions. */
static rs_status tidy_in_bucket(const rs_run_folder *f, const rs_run_entry *entry, rs_error *err) {
    const char *checkpoint;
    int length = (int)(strlen(entry->path) - strlen(".partial"));
    if (rs_same(entry->suffix, ".ranks"))
        return rs_path_remove(f->disk, entry->path, f->arena, err);
    if (!rs_matches_any(".partial .ranks.partial", entry->suffix, 0))
        return RS_OK;
    RS_TRY(rs_arena_printf(&checkpoint, f->arena, err, "%.*s", length, entry->path));
    return rs_run_folder_discard(checkpoint, false, f->disk, err);
}

/* A plain .partial is not among these: it is the work of a `reshard convert`. */
rs_status rs_run_folder_tidy(const rs_run_folder *f, const char *source, rs_error *err) {
    static const char unfinished[] =
        ".saving .saving.partial .saving.ranks .saving.ranks.partial .converting "
        ".converting.partial " DELETING_SUFFIX;
    rs_run_entries found;
    rs_names names;
    RS_TRY(rs_folder_list(&names, f->disk, f->path, f->arena, err));
    RS_TRY(rs_run_folder_scan(&found, f->path, &names, true, f->arena, err));
    RS_EACH (entry, found)
        if (rs_path_is_bucket(f->path))
            RS_TRY(tidy_in_bucket(f, entry, err));
        else if (rs_matches_any(unfinished, entry->suffix, 0) &&
                 !(source && rs_path_is_same(f->disk, entry->path, source)))
            RS_TRY(rs_path_remove(f->disk, entry->path, f->arena, err));
    return RS_OK;
}

rs_status rs_run_folder_write(const rs_run_folder *f, const char *name, const char *bytes,
                              uint64_t size, rs_error *err) {
    const char *path;
    const char *temporary;
    rs_file *file;
    RS_TRY(rs_path_join(&path, f->path, name, f->arena, err));
    if (rs_path_is_bucket(path))
        return rs_path_put(f->disk, path, bytes, size, err);
    RS_TRY(rs_arena_printf(&temporary, f->arena, err, "%s" SAVING_SUFFIX, path));
    RS_TRY(rs_path_remove(f->disk, temporary, f->arena, err));
    RS_TRY(rs_file_create(&file, f->disk, temporary, size, err));
    RS_TRY(rs_file_write(file, bytes, 0, size, err));
    RS_TRY(rs_file_sync(file, err));
    RS_TRY(rs_path_rename(f->disk, temporary, path, err));
    return rs_folder_sync(f->disk, f->path, err);
}

static rs_status make_aside(const char **out, const rs_run_folder *f, rs_error *err) {
    const char *folder;
    rs_path_kind kind = RS_PATH_FOLDER;
    RS_TRY(rs_path_trim(&folder, f->path, f->arena, err));
    for (int number = 1; kind != RS_PATH_ABSENT; number++) {
        RS_TRY(rs_arena_printf(out, f->arena, err, "%s/abandoned-%d", folder, number));
        RS_TRY(rs_path_kind_of(&kind, f->disk, *out, err));
    }
    RS_TRY(rs_folder_make(f->disk, *out, f->arena, err));
    return rs_folder_sync(f->disk, f->path, err);
}

static rs_status copy_metrics(const char *aside, const rs_run_folder *f, rs_error *err) {
    rs_run_folder to = {.path = aside, .disk = f->disk, .arena = f->arena};
    const char *path;
    char *bytes;
    rs_path_kind kind;
    rs_file *file;
    RS_TRY(rs_path_join(&path, f->path, METRICS, f->arena, err));
    RS_TRY(rs_path_kind_of(&kind, f->disk, path, err));
    if (kind != RS_PATH_FILE)
        return RS_OK;
    RS_TRY(rs_file_open(&file, f->disk, path, err));
    RS_NEW(bytes, file->size + 1, f->arena, err);
    RS_TRY(rs_file_read(bytes, file, 0, file->size, err));
    return rs_run_folder_write(&to, METRICS, bytes, file->size, err);
}

/* The newest is moved last, so that after a kill the newest checkpoint is still the same. */
rs_status rs_run_folder_set_aside(const char **aside, const rs_run_folder *f, int64_t first_step,
                                  int64_t last_step, rs_error *err) {
    rs_run_entries found;
    *aside = NULL;
    RS_TRY(rs_run_folder_list(&found, f, err));
    for (size_t i = found.count; i-- > 0;) {
        const rs_run_entry *entry = &found.items[i];
        const char *path;
        if (entry->step < first_step || entry->step > last_step)
            continue;
        if (rs_path_is_bucket(f->path))
            return rs_fail(err, RS_EUSAGE,
                           "%s would hide the saves of this run, and a bucket cannot set it aside; "
                           "move it and any later ones away, or give another --output",
                           entry->path);
        if (!*aside) {
            RS_TRY(make_aside(aside, f, err));
            RS_TRY(copy_metrics(*aside, f, err));
        }
        RS_TRY(rs_path_join(&path, *aside, entry->name, f->arena, err));
        RS_TRY(rs_path_rename(f->disk, entry->path, path, err));
        RS_TRY(rs_folder_sync(f->disk, *aside, err));
        RS_TRY(rs_folder_sync(f->disk, f->path, err));
    }
    return RS_OK;
}

/* It is renamed first, so that a kill never leaves a partial checkpoint-N. */
rs_status rs_run_folder_delete(const rs_run_folder *f, const char *checkpoint, rs_error *err) {
    const char *renamed;
    if (rs_path_is_bucket(checkpoint))
        return rs_run_folder_discard(checkpoint, true, f->disk, err);
    RS_TRY(rs_arena_printf(&renamed, f->arena, err, "%s" DELETING_SUFFIX, checkpoint));
    RS_TRY(rs_path_rename(f->disk, checkpoint, renamed, err));
    RS_TRY(rs_folder_sync(f->disk, f->path, err));
    return rs_path_remove(f->disk, renamed, f->arena, err);
}
