#include "checkpoint/run_folder.h"

#include "base/size.h"
#include "base/text.h"
#include "engine/commit.h"
#include "io/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define PREFIX "checkpoint-"
#define DELETING_SUFFIX ".deleting"

/* Something named checkpoint-<step><suffix>. */
typedef struct entry {
    int64_t step;
    const char *path;
    const char *suffix;
} entry;

typedef RS_ARRAY(entry) entries;

static int newest_first(const void *left, const void *right) {
    return rs_compare_u64(((const entry *)right)->step, ((const entry *)left)->step);
}

static rs_status list(entries *out, const char *folder, rs_disk *disk, rs_arena *arena,
                      rs_error *err) {
    rs_names names;
    *out = (entries){0};
    RS_TRY(rs_folder_list(&names, disk, folder, arena, err));
    RS_EACH (name, names) {
        const char *number = rs_starts_with(*name, PREFIX) ? *name + strlen(PREFIX) : "";
        size_t digits = strspn(number, "0123456789");
        if (digits == 0 || digits > 18)
            continue;
        entry found = {strtoll(number, NULL, 10), .suffix = number + digits};
        RS_TRY(rs_path_join(&found.path, folder, *name, arena, err));
        RS_PUSH(*out, found, arena, err);
    }
    RS_SORT(*out, newest_first);
    return RS_OK;
}

rs_status rs_checkpoint_path(const char **out, const char *folder, int64_t step, rs_arena *arena,
                             rs_error *err) {
    RS_TRY(rs_path_trim(&folder, folder, arena, err));
    return rs_arena_printf(out, arena, err, "%s/" PREFIX "%" PRId64, folder, step);
}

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

/* Beginning a commit and dropping it clears a .partial folder, and puts back a checkpoint that was
 * half replaced. What cannot be cleared is left for the save of that step to report. */
static rs_status tidy(const entry *e, rs_disk *disk, rs_arena *scratch, rs_error *err) {
    if (rs_same(e->suffix, RS_SAVING_SUFFIX) || rs_same(e->suffix, RS_SAVING_SUFFIX ".partial") ||
        rs_same(e->suffix, DELETING_SUFFIX))
        return rs_path_remove(disk, e->path, scratch, err);
    if (!rs_same(e->suffix, ".partial"))
        return RS_OK;
    const char *destination;
    rs_commit *commit;
    rs_error ignored;
    RS_TRY(rs_arena_printf(&destination, scratch, err, "%.*s",
                           (int)(strlen(e->path) - strlen(e->suffix)), e->path));
    rs_commit_begin(&commit, destination, true, disk, scratch, &ignored);
    return RS_OK;
}

rs_status rs_run_folder_claim(int64_t *highest_step, const char *folder, rs_arena *arena,
                              rs_error *err) {
    rs_disk *disk;
    entries found;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    RS_TRY(rs_folder_make(disk, folder, arena, err));
    RS_TRY(lock(folder, arena, err));
    RS_TRY(list(&found, folder, disk, arena, err));
    RS_EACH (e, found)
        RS_TRY_IN_SCRATCH(scratch, tidy(e, disk, &scratch, err));
    RS_TRY(list(&found, folder, disk, arena, err));
    *highest_step = -1;
    RS_EACH (e, found)
        if (!*e->suffix && *highest_step < 0)
            *highest_step = e->step;
    return RS_OK;
}

/* It loses its name first, so that a kill leaves no half of a checkpoint under it. */
static rs_status delete_checkpoint(const char *path, const char *folder, rs_disk *disk,
                                   rs_arena *arena, rs_error *err) {
    const char *doomed;
    rs_path_kind kind;
    RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    RS_TRY(rs_arena_printf(&doomed, arena, err, "%s" DELETING_SUFFIX, path));
    RS_TRY(rs_path_rename(disk, path, doomed, err));
    RS_TRY(rs_folder_sync(disk, folder, err));
    return rs_path_remove(disk, doomed, arena, err);
}

rs_status rs_run_folder_prune(const char *folder, int64_t step, int64_t keep, rs_disk *disk,
                              rs_arena *arena, rs_error *err) {
    entries found;
    RS_TRY(list(&found, folder, disk, arena, err));
    RS_EACH (e, found)
        if (!*e->suffix && e->step <= step && keep-- <= 0)
            RS_TRY(delete_checkpoint(e->path, folder, disk, arena, err));
    return RS_OK;
}
