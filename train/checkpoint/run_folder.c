#include "checkpoint/run_folder.h"

#include "base/text.h"
#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <time.h>

#define SAVING_SUFFIX ".saving"
#define DELETING_SUFFIX ".deleting"
#define METRICS "metrics.jsonl"

typedef struct folder_lock {
    const rs_io *io;
    int fd;
} folder_lock;

static void unlock(void *resource) {
    const folder_lock *lock = resource;
    lock->io->close(lock->io, lock->fd);
}

/* Waits two seconds for the lock, since the ranks of a run that was just killed may still hold it.
 * A file system without locks gets no protection. */
rs_status rs_run_folder_lock(const rs_run_folder *f, rs_error *err) {
    const rs_io *io = rs_disk_io(f->disk);
    folder_lock *lock;
    RS_NEW(lock, 1, f->arena, err);
    RS_TRY(rs_folder_make(f->disk, f->path, f->arena, err));
    *lock = (folder_lock){.io = io, .fd = rs_call(io, open, f->path, O_RDONLY | O_DIRECTORY)};
    if (lock->fd < 0)
        return rs_fail(err, RS_EIO, "cannot write into %s: %s", f->path, strerror(errno));
    RS_TRY(rs_arena_defer(f->arena, unlock, lock, err));
    for (int tries = 1; rs_call(io, lock, lock->fd, f->path) != 0 && errno == EWOULDBLOCK;
         tries++) {
        if (tries == 40)
            return rs_fail(err, RS_EUSAGE,
                           "another run is using %s; stop it, or give another --output", f->path);
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }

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
    return rs_run_folder_scan(out, f->path, &names, false, f->arena, err);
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
    return rs_arena_printf(out, f->arena, err, "%s" SAVING_SUFFIX, *out);
}

bool rs_path_is_same(rs_disk *disk, const char *a, const char *b) {
    const rs_io *io = rs_disk_io(disk);
    struct stat x;
    struct stat y;
    return rs_call(io, stat, a, true, &x) == 0 && rs_call(io, stat, b, true, &y) == 0 &&
           x.st_dev == y.st_dev && x.st_ino == y.st_ino;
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
        if (rs_matches_any(unfinished, entry->suffix, 0) &&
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
    RS_TRY(rs_arena_printf(&renamed, f->arena, err, "%s" DELETING_SUFFIX, checkpoint));
    RS_TRY(rs_path_rename(f->disk, checkpoint, renamed, err));
    RS_TRY(rs_folder_sync(f->disk, f->path, err));
    return rs_path_remove(f->disk, renamed, f->arena, err);
}
