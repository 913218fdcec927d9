/* Folders and links of a file system. */
#include "posix.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <time.h>

#define MOST_LINKS 40
#define LONGEST_PAUSE 600000000L /* nanoseconds; all pauses together take twice as long */

static rs_status fail_call(const char *action, const char *path, rs_error *err) {
    return rs_fail(err, RS_EIO, "cannot %s %s: %s", action, path, strerror(errno));
}

rs_status rs_posix_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                          rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    if (rs_call(io, stat, path, follows_links, out) == 0)
        return RS_OK;
    *out = (struct stat){0};
    return errno == ENOENT || errno == ENOTDIR ? RS_OK : fail_call("look at", path, err);
}

rs_status rs_path_follow(const char **out, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    *out = path;
    if (rs_path_is_bucket(path))
        return RS_OK;
    for (int links = 0; links < MOST_LINKS; links++) {
        char target[PATH_MAX + 1] = "";
        const char *next = target;
        struct stat status;
        RS_TRY(rs_path_status(&status, disk, *out, false, err));
        if (!S_ISLNK(status.st_mode))
            return RS_OK;
        if (rs_call(io, readlink, *out, target, PATH_MAX) < 0)
            return fail_call("follow", *out, err);
        if (target[0] != '/' && (strchr(*out, '/') || rs_path_is_bucket(target))) {
            RS_TRY(rs_path_parent(&next, *out, arena, err));
            RS_TRY(rs_path_join(&next, next, target, arena, err));
        }
        RS_TRY(rs_path_trim(out, next, arena, err));
    }
    errno = ELOOP;
    return fail_call("follow", path, err);
}

typedef struct name_collector {
    rs_names *names;
    rs_arena *arena;
    rs_error *err;
    rs_status status;
} name_collector;

static rs_status add_name(name_collector *list, const char *name) {
    const char *copy;
    RS_TRY(rs_arena_printf(&copy, list->arena, list->err, "%s", name));
    RS_PUSH(*list->names, copy, list->arena, list->err);
    return RS_OK;
}

static bool visit_name(void *state, const char *name) {
    name_collector *list = state;
    list->status = add_name(list, name);
    return list->status == RS_OK;
}

rs_status rs_posix_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                        rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    name_collector list = {.names = out, .arena = arena, .err = err, .status = RS_OK};
    int result;
    do {
        *out = (rs_names){0};
        result = io->list(io, path, visit_name, &list);
    } while (result != 0 && errno == EINTR);
    if (result != 0)
        return fail_call("list", path, err);
    return list.status;
}

rs_status rs_folder_make(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    rs_path_kind kind;
    if (rs_path_is_bucket(path))
        return RS_OK;
    RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    if (kind == RS_PATH_FOLDER)
        return RS_OK;
    if (kind == RS_PATH_FILE)
        return rs_fail(err, RS_EUSAGE, "%s is a file, where a folder is needed", path);
    const char *parent;
    RS_TRY(rs_path_parent(&parent, path, arena, err));
    if (!rs_same(parent, path))
        RS_TRY(rs_folder_make(disk, parent, arena, err));
    if (rs_call(io, mkdir, path) != 0 && errno != EEXIST)
        return fail_call("create", path, err);
    return rs_folder_sync(disk, parent, err);
}

rs_status rs_folder_sync(rs_disk *disk, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    if (rs_path_is_bucket(path))
        return RS_OK;
    int fd = rs_call(io, open, path, O_RDONLY | O_DIRECTORY);
    if (fd < 0)
        return fail_call("open", path, err);
    /* Some file systems cannot sync a folder, and do not need to. */
    bool has_failed = rs_call(io, fsync, fd) != 0 && errno != EINVAL && errno != EOPNOTSUPP;
    rs_status status = has_failed ? fail_call("sync", path, err) : RS_OK;
    io->close(io, fd);
    return status;
}

rs_status rs_path_uncache(rs_disk *disk, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    if (rs_path_is_bucket(path))
        return RS_OK;
    int fd = rs_call(io, open, path, O_RDONLY);
    if (fd < 0)
        return fail_call("open", path, err);
    rs_status status = rs_call(io, uncache, fd) == 0 ? RS_OK : fail_call("read", path, err);
    io->close(io, fd);
    return status;
}

rs_status rs_path_rename(rs_disk *disk, const char *from, const char *to, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    if (rs_path_is_bucket(from) || rs_path_is_bucket(to))
        return rs_fail(err, RS_EUNSUPPORTED, "cannot rename %s to %s: a bucket has no renames",
                       from, to);
    if (rs_call(io, rename, from, to) != 0)
        return rs_fail(err, RS_EIO, "cannot rename %s to %s: %s", from, to, strerror(errno));
    return RS_OK;
}

bool rs_name_is_of_removed_file(const char *name) {
    const char *prefix = rs_starts_with(name, ".nfs") ? ".nfs" : ".fuse_hidden";
    if (!rs_starts_with(name, prefix))
        return false;
    size_t digits = strspn(name + strlen(prefix), "0123456789abcdef");
    return digits >= 8 && name[strlen(prefix) + digits] == '\0';
}

/* Both NFS and FUSE take such a file away in the background, a moment after its last close. */
rs_status rs_folder_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    for (long pause = 500000; rs_call(io, remove, path) != 0 && errno != ENOENT; pause *= 2) {
        bool may_pass = (errno == ENOTEMPTY || errno == EEXIST) && pause <= LONGEST_PAUSE;
        rs_status failure = fail_call("remove", path, err);
        rs_names names = {0};
        if (may_pass)
            RS_TRY(rs_folder_list(&names, disk, path, arena, err));
        RS_EACH (name, names)
            may_pass &= rs_name_is_of_removed_file(*name);
        if (!may_pass)
            return failure;
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
    }
    return RS_OK;
}

rs_status rs_posix_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    struct stat status;
    rs_names names;
    RS_TRY(rs_path_status(&status, disk, path, false, err));
    if (status.st_mode == 0)
        return RS_OK;
    if (!S_ISDIR(status.st_mode))
        return rs_call(io, remove, path) == 0 ? RS_OK : fail_call("remove", path, err);
    RS_TRY(rs_folder_list(&names, disk, path, arena, err));
    RS_EACH (name, names) {
        const char *child;
        RS_TRY(rs_path_join(&child, path, *name, arena, err));
        if (rs_name_is_of_removed_file(*name))
            (void)rs_call(io, remove, child); /* which works if a crash left it */
        else
            RS_TRY(rs_path_remove(disk, child, arena, err));
    }
    return rs_folder_remove(disk, path, arena, err);
}

typedef struct folder_lock {
    const rs_io *io;
    int fd;
} folder_lock;

static void unlock(void *resource) {
    const folder_lock *lock = resource;
    lock->io->close(lock->io, lock->fd);
}

/* Waits two seconds, since the processes of a run that was just killed may still hold the lock. A
 * file system without locks gets no protection. */
rs_status rs_posix_lock(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                        rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    folder_lock *lock;
    RS_NEW(lock, 1, arena, err);
    *lock = (folder_lock){.io = io, .fd = rs_call(io, open, path, O_RDONLY | O_DIRECTORY)};
    if (lock->fd < 0)
        return fail_call("write into", path, err);
    RS_TRY(rs_arena_defer(arena, unlock, lock, err));
    for (int tries = 1;; tries++) {
        *is_locked = rs_call(io, lock, lock->fd, path) == 0 || errno != EWOULDBLOCK;
        if (*is_locked || tries == 40)
            return RS_OK;
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
}
