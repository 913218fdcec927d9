/* What may be written over in a file system. These checks change nothing. */
#include "posix.h"

#include "base/map.h"
#include "base/size.h"
#include "base/text.h"
#include "store/folder.h"

#include <errno.h>

#define DEEPEST_PATH 4096

/* ---- The source. ---- */

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* An I/O error is reported. Taking it for an absent file would disable the checks below. */
static rs_status stat_if_exists(bool *is_there, struct stat *status, const char *path,
                                rs_disk *disk, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    *is_there = rs_call(io, stat, path, true, status) == 0;
    if (*is_there || errno == ENOENT || errno == ENOTDIR || errno == EACCES)
        return RS_OK;
    return rs_fail(err, RS_EIO, "cannot look at %s: %s", path, strerror(errno));
}

/* Whether `path`, which need not exist, is `ancestor` or lies inside it. Climbing by ".." and
 * comparing inodes sees through links and mounts. */
static rs_status is_within(bool *out, const char *path, const char *ancestor, rs_disk *disk,
                           rs_arena *arena, rs_error *err) {
    struct stat wanted;
    struct stat here;
    struct stat below = {0};
    bool exists;
    *out = false;
    RS_TRY(stat_if_exists(&exists, &wanted, ancestor, disk, err));
    if (!exists)
        return RS_OK;
    for (int depth = 0; depth < DEEPEST_PATH && !*out; depth++) {
        RS_TRY(stat_if_exists(&exists, &here, path, disk, err));
        if ((exists && is_same_file(&here, &below)) || (!exists && below.st_ino != 0))
            break;
        *out = exists && is_same_file(&here, &wanted);
        if (exists && S_ISDIR(here.st_mode)) {
            below = here;
            RS_TRY(rs_path_join(&path, path, "..", arena, err));
        } else {
            RS_TRY(rs_path_parent(&path, path, arena, err));
        }
    }
    return RS_OK;
}

static rs_status check_apart(const char *destination, const char *source, rs_disk *disk,
                             rs_arena *arena, rs_error *err) {
    const char *partial;
    bool overlaps[3];
    RS_TRY(rs_arena_printf(&partial, arena, err, "%s.partial", destination));
    RS_TRY(is_within(&overlaps[0], destination, source, disk, arena, err));
    RS_TRY(is_within(&overlaps[1], source, destination, disk, arena, err));
    RS_TRY(is_within(&overlaps[2], source, partial, disk, arena, err));
    if (overlaps[0] || overlaps[1] || overlaps[2])
        return rs_commit_fail_overlap(overlaps[2] ? partial : destination, source, err);
    return RS_OK;
}

static rs_status name_inode(const char **out, const struct stat *status, rs_arena *arena,
                            rs_error *err) {
    return rs_arena_printf(out, arena, err, "%" PRIu64 " %" PRIu64, (uint64_t)status->st_dev,
                           (uint64_t)status->st_ino);
}

/* Adds the files that go when `path` is removed, which follows no link. */
static rs_status gather_inodes(rs_map *inodes, const char *path, rs_disk *disk, rs_arena *arena,
                               rs_error *err) {
    struct stat status;
    const char *text;
    rs_names names = {0};
    RS_TRY(rs_path_status(&status, disk, path, false, err));
    if (status.st_mode == 0)
        return RS_OK;
    if (S_ISDIR(status.st_mode))
        RS_TRY(rs_folder_list(&names, disk, path, arena, err));
    RS_EACH (name, names) {
        RS_TRY(rs_path_join(&text, path, *name, arena, err));
        RS_TRY(gather_inodes(inodes, text, disk, arena, err));
    }
    RS_TRY(name_inode(&text, &status, arena, err));
    return rs_map_put(inodes, text, 0, arena, err);
}

/* Compares inodes, so it also refuses a source of hard links, which would survive. */
rs_status rs_commit_check_links(const rs_commit *commit, rs_file *const *sources, size_t count,
                                rs_error *err) {
    const char *destination = commit->destination;
    rs_disk *disk = commit->disk;
    rs_arena *arena = commit->arena;
    rs_map replaced = {0};
    if (commit->posix)
        RS_TRY(gather_inodes(&replaced, destination, disk, arena, err));
    for (size_t i = 0; replaced.count > 0 && i < count; i++) {
        const rs_file *file = sources[i];
        struct stat status;
        const char *inode;
        bool exists = false;
        if (file->state->store == &rs_posix_store)
            RS_TRY(stat_if_exists(&exists, &status, file->path, disk, err));
        if (!exists)
            continue;
        RS_TRY(name_inode(&inode, &status, arena, err));
        if (rs_map_get(&replaced, inode) != RS_NONE)
            return rs_fail(err, RS_EUSAGE,
                           "%s, which is being read, is a link into %s; write somewhere else",
                           file->path, destination);
    }
    return RS_OK;
}

/* ---- What is there already. ---- */

/* Our DST.partial holds only a commit's names, and unless it is empty, an empty lock file. */
static rs_status holds_only_work(bool *out, const rs_commit *commit, rs_error *err) {
    const char *own[] = {commit->posix->lock_path, commit->folder, commit->posix->old,
                         commit->journal, commit->posix->probe};
    struct stat lock;
    rs_names names;
    RS_TRY(rs_folder_list(&names, commit->disk, commit->partial, commit->arena, err));
    RS_TRY(rs_path_status(&lock, commit->disk, commit->posix->lock_path, false, err));
    *out = true;
    RS_EACH (name, names) {
        bool is_own = false;
        for (size_t i = 0; i < RS_COUNT(own); i++)
            is_own |= rs_same(*name, strrchr(own[i], '/') + 1);
        *out &= (is_own && S_ISREG(lock.st_mode) && lock.st_size == 0) ||
                rs_name_is_of_removed_file(*name);
    }
    return RS_OK;
}

rs_status rs_destination_check_partial(const rs_commit *commit, rs_error *err) {
    struct stat status;
    RS_TRY(rs_path_status(&status, commit->disk, commit->partial, false, err));
    bool is_ours = status.st_mode == 0;
    if (S_ISDIR(status.st_mode))
        RS_TRY(holds_only_work(&is_ours, commit, err));
    if (!is_ours)
        return rs_commit_fail_foreign_work(commit, err);
    return RS_OK;
}

static rs_status check_not_mounted(const rs_commit *commit, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    const char *path = commit->destination;
    int is_mounted = rs_call(io, is_mount_point, path, commit->parent);
    if (is_mounted < 0)
        return rs_fail(err, RS_EIO, "cannot look at %s: %s", path, strerror(errno));
    if (is_mounted)
        return rs_fail(err, RS_EUSAGE,
                       "%s is a mount point, which cannot be replaced in one step; write to a name "
                       "inside a mounted folder, such as %s/checkpoint",
                       path, path);
    return RS_OK;
}

static rs_status check_may_replace(const rs_commit *commit, rs_error *err) {
    rs_path_kind kind;
    bool is_vacant;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    RS_TRY(check_not_mounted(commit, err));
    RS_TRY(rs_commit_is_vacant(&is_vacant, commit, err));
    if (!is_vacant && !commit->replaces)
        return rs_fail(err, RS_EUSAGE, "%s exists; give --force to replace it",
                       commit->destination);
    return RS_OK;
}

rs_status rs_destination_check(const rs_commit *commit, rs_error *err) {
    RS_TRY(check_may_replace(commit, err));
    return commit->guard(commit, err);
}

rs_status rs_posix_check(const rs_commit *commit, const char *source, rs_error *err) {
    if (source)
        RS_TRY(check_apart(commit->destination, source, commit->disk, commit->arena, err));
    RS_TRY(check_may_replace(commit, err));
    return rs_destination_check_partial(commit, err);
}
