#include "checkpoint/run_folder.h"

#include "base/size.h"
#include "base/text.h"
#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define PREFIX "checkpoint-"
#define DELETING_SUFFIX ".deleting"
#define METRICS "metrics.jsonl"

static void close_descriptor(void *fd) {
    close(*(int *)fd);
}

/* The ranks of a run that was just killed may need a moment to go. A file system without locks
 * gets no protection. */
static rs_status lock(const char *folder, rs_arena *arena, rs_error *err) {
    int *fd;
    RS_NEW(fd, 1, arena, err);
    *fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0 || access(folder, W_OK) != 0) {
        rs_error_set(err, RS_EIO, "cannot write into %s: %s", folder, strerror(errno));
        if (*fd >= 0)
            close(*fd);
        return RS_EIO;
    }
    RS_TRY(rs_arena_defer(arena, close_descriptor, fd, err));
    for (int attempt = 0; attempt < 40; attempt++) {
        if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            return RS_OK;
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return rs_fail(err, RS_EUSAGE, "another run is using %s; stop it, or give another --output",
                   folder);
}

rs_status rs_run_folder_claim(const char *path, rs_arena *arena, rs_error *err) {
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    RS_TRY(rs_folder_make(disk, path, arena, err));
    return lock(path, arena, err);
}

static int newest_first(const void *left, const void *right) {
    return rs_compare_u64(((const rs_run_entry *)right)->step, ((const rs_run_entry *)left)->step);
}

static rs_status list(rs_run_entries *out, const rs_run_folder *f, bool with_suffix,
                      rs_error *err) {
    rs_names names;
    *out = (rs_run_entries){0};
    RS_TRY(rs_folder_list(&names, f->disk, f->path, f->arena, err));
    RS_EACH (name, names) {
        const char *number = rs_starts_with(*name, PREFIX) ? *name + strlen(PREFIX) : "";
        size_t digits = strspn(number, "0123456789");
        if (digits == 0 || digits > 18 || (number[digits] != '\0') != with_suffix)
            continue;
        rs_run_entry found = {
            .step = strtoll(number, NULL, 10), .name = *name, .suffix = number + digits};
        RS_TRY(rs_path_join(&found.path, f->path, *name, f->arena, err));
        RS_PUSH(*out, found, f->arena, err);
    }
    RS_SORT(*out, newest_first);
    return RS_OK;
}

rs_status rs_run_folder_list(rs_run_entries *out, const rs_run_folder *folder, rs_error *err) {
    return list(out, folder, false, err);
}

rs_status rs_checkpoint_path(const char **out, const rs_run_folder *f, int64_t step,
                             rs_error *err) {
    const char *folder;
    RS_TRY(rs_path_trim(&folder, f->path, f->arena, err));
    return rs_arena_printf(out, f->arena, err, "%s/" PREFIX "%" PRId64, folder, step);
}

bool rs_path_is_same(const char *a, const char *b) {
    struct stat x;
    struct stat y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

/* A plain .partial is not among these: it is the work of a `reshard convert`. */
rs_status rs_run_folder_tidy(const rs_run_folder *f, const char *source, rs_error *err) {
    static const char *const unfinished[] = {RS_SAVING_SUFFIX, RS_SAVING_SUFFIX ".partial",
                                             RS_CONVERTING_SUFFIX, RS_CONVERTING_SUFFIX ".partial",
                                             DELETING_SUFFIX};
    rs_run_entries found;
    RS_TRY(list(&found, f, true, err));
    RS_EACH (entry, found)
        for (size_t i = 0; i < RS_COUNT(unfinished); i++)
            if (rs_same(entry->suffix, unfinished[i]) &&
                !(source && rs_path_is_same(entry->path, source)))
                RS_TRY(rs_path_remove(f->disk, entry->path, f->arena, err));
    return RS_OK;
}

rs_status rs_run_folder_write(const rs_run_folder *f, const char *name, const char *bytes,
                              uint64_t size, rs_error *err) {
    const char *path;
    const char *temporary;
    rs_file *file;
    RS_TRY(rs_path_join(&path, f->path, name, f->arena, err));
    RS_TRY(rs_arena_printf(&temporary, f->arena, err, "%s" RS_SAVING_SUFFIX, path));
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

/* The newest goes last, so a kill on the way leaves the run where it was. */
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

/* It loses its name first, so that a kill leaves no half of a checkpoint under it. */
rs_status rs_run_folder_delete(const rs_run_folder *f, const char *checkpoint, rs_error *err) {
    const char *renamed;
    RS_TRY(rs_arena_printf(&renamed, f->arena, err, "%s" DELETING_SUFFIX, checkpoint));
    RS_TRY(rs_path_rename(f->disk, checkpoint, renamed, err));
    RS_TRY(rs_folder_sync(f->disk, f->path, err));
    return rs_path_remove(f->disk, renamed, f->arena, err);
}
