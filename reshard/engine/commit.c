#include "engine/commit.h"

#include "io/folder.h"
#include "registry/registry.h"

#include <errno.h>
#include <fcntl.h>

#define DEEPEST_PATH 4096

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A disk that fails must not pass for one without the file, or the guards would let anything by. */
static rs_status look_at(bool *is_there, struct stat *status, const char *path, rs_disk *disk,
                         rs_error *err) {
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
    RS_TRY(look_at(&exists, &wanted, ancestor, disk, err));
    if (!exists)
        return RS_OK;
    for (int depth = 0; depth < DEEPEST_PATH && !*out; depth++) {
        RS_TRY(look_at(&exists, &here, path, disk, err));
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
        return rs_fail(
            err, RS_EUSAGE,
            "%s is %s, which is being read, or is inside or above it; write somewhere else",
            overlaps[2] ? partial : destination, source);
    return RS_OK;
}

/* A finished run's folder looks like a checkpoint, with all the real ones inside it. */
static rs_status check_nothing_else_inside(const char *destination, const rs_names *names,
                                           rs_disk *disk, rs_arena *arena, rs_error *err) {
    const char *foreign = NULL;
    rs_path_kind kind = RS_PATH_FILE;
    for (size_t i = 0; i < names->count && kind != RS_PATH_FOLDER; i++) {
        const char *inside;
        RS_TRY(rs_path_join(&inside, destination, names->items[i], arena, err));
        RS_TRY(rs_path_kind_of(&kind, disk, inside, err));
    }
    if (kind == RS_PATH_FOLDER)
        RS_TRY(rs_find_foreign_folder(&foreign, destination, disk, arena, err));
    if (foreign)
        return rs_fail(
            err, RS_EUSAGE,
            "%s is no part of the checkpoint %s, so --force will not replace that; write "
            "somewhere else",
            foreign, destination);
    return RS_OK;
}

rs_status rs_commit_check(const char *destination, const char *source, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err) {
    rs_path_kind kind;
    const char *name = strrchr(destination, '/') ? strrchr(destination, '/') + 1 : destination;
    if (name[strspn(name, ".")] == '\0' && strlen(name) <= 2)
        return rs_fail(err, RS_EUSAGE, "the destination \"%s\" must end in a name", destination);
    if (source)
        RS_TRY(check_apart(destination, source, disk, arena, err));
    RS_TRY(rs_path_kind_of(&kind, disk, destination, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    if (!replaces)
        return rs_fail(err, RS_EUSAGE, "%s exists; give --force to replace it", destination);
    rs_names names = {0};
    bool is_checkpoint;
    if (kind == RS_PATH_FOLDER)
        RS_TRY(rs_folder_list(&names, disk, destination, arena, err));
    RS_TRY(rs_is_checkpoint(&is_checkpoint, destination, disk, arena, err));
    if (!is_checkpoint && (kind != RS_PATH_FOLDER || names.count > 0))
        return rs_fail(err, RS_EUSAGE,
                       "%s is not a checkpoint, so --force will not replace it; remove it yourself",
                       destination);
    return check_nothing_else_inside(destination, &names, disk, arena, err);
}

static rs_status name_inode(const char **out, const struct stat *status, rs_arena *arena,
                            rs_error *err) {
    return rs_arena_printf(out, arena, err, "%" PRIu64 " %" PRIu64, (uint64_t)status->st_dev,
                           (uint64_t)status->st_ino);
}

/* Adds the files that go when `path` is removed, which follows no link. */
static rs_status gather_inodes(rs_map *inodes, const char *path, rs_disk *disk, rs_arena *arena,
                               rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    struct stat status;
    const char *text;
    rs_names names = {0};
    if (rs_call(io, stat, path, false, &status) != 0)
        return errno == ENOENT || errno == ENOTDIR
                   ? RS_OK
                   : rs_fail(err, RS_EIO, "cannot look at %s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        RS_TRY(rs_folder_list(&names, disk, path, arena, err));
    RS_EACH (name, names) {
        RS_TRY(rs_path_join(&text, path, *name, arena, err));
        RS_TRY(gather_inodes(inodes, text, disk, arena, err));
    }
    RS_TRY(name_inode(&text, &status, arena, err));
    return rs_map_put(inodes, text, 0, arena, err);
}

/* A source of hard links would survive, but is not told from one that would not. */
rs_status rs_commit_check_links(const char *destination, const rs_catalog *source, rs_disk *disk,
                                rs_arena *arena, rs_error *err) {
    rs_map doomed = {0};
    RS_TRY(gather_inodes(&doomed, destination, disk, arena, err));
    for (size_t i = 0; doomed.count > 0 && i < source->files.count; i++) {
        const rs_file *file = source->files.items[i];
        struct stat status;
        const char *inode;
        bool exists = false;
        if (!file->memory)
            RS_TRY(look_at(&exists, &status, file->path, disk, err));
        if (!exists)
            continue;
        RS_TRY(name_inode(&inode, &status, arena, err));
        if (rs_map_get(&doomed, inode) != RS_NONE)
            return rs_fail(err, RS_EUSAGE,
                           "%s, which is being read, is a link into %s; write somewhere else",
                           file->path, destination);
    }
    return RS_OK;
}

/* A run that stopped between the two renames of a replacement left the old checkpoint in
 * DST.partial, and that goes back. Nothing there is removed before its successor's name is durable.
 */
static rs_status settle_old(rs_commit *commit, rs_arena *arena, rs_error *err) {
    rs_path_kind old;
    rs_path_kind current;
    RS_TRY(rs_path_kind_of(&old, commit->disk, commit->old, err));
    RS_TRY(rs_path_kind_of(&current, commit->disk, commit->destination, err));
    if (old != RS_PATH_ABSENT && current == RS_PATH_ABSENT)
        RS_TRY(rs_path_rename(commit->disk, commit->old, commit->destination, err));
    if (current != RS_PATH_ABSENT)
        RS_TRY(rs_folder_sync(commit->disk, commit->parent, err));
    return rs_path_remove(commit->disk, commit->old, arena, err);
}

/* The journal must be gone for good before anything else takes the folder's place. */
static rs_status drop_journal(rs_commit *commit, rs_arena *arena, rs_error *err) {
    rs_path_kind kind;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->journal, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    RS_TRY(rs_path_remove(commit->disk, commit->journal, arena, err));
    return rs_folder_sync(commit->disk, commit->partial, err);
}

static rs_status clear(rs_commit *commit, rs_arena *arena, rs_error *err) {
    RS_TRY(settle_old(commit, arena, err));
    RS_TRY(drop_journal(commit, arena, err));
    return rs_path_remove(commit->disk, commit->folder, arena, err);
}

/* Failing to tidy up changes no result, and the next run tries again. */
static void tidy_up(void *resource) {
    rs_commit *commit = resource;
    const rs_io *io = rs_disk_io(commit->disk);
    rs_arena scratch = {0};
    rs_error ignored;
    if (!commit->keeps_work)
        clear(commit, &scratch, &ignored);
    rs_arena_free(&scratch);
    (void)rs_call(io, remove, commit->lock_path);
    io->close(io, commit->lock);
    (void)rs_call(io, remove, commit->partial);
}

/* A file system without locks cannot tell a live run from a dead one, and gets no protection. */
static rs_status take_lock(rs_commit *commit, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    commit->lock = rs_call(io, open, commit->lock_path, O_RDWR | O_CREAT);
    if (commit->lock < 0)
        return rs_fail(err, RS_EIO, "cannot create %s: %s", commit->lock_path, strerror(errno));
    if (rs_call(io, lock, commit->lock, commit->lock_path) == 0 || errno != EWOULDBLOCK)
        return RS_OK;
    io->close(io, commit->lock);
    return rs_fail(err, RS_EUSAGE, "another run is writing %s; wait for it, or write elsewhere",
                   commit->destination);
}

rs_status rs_commit_name(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                         rs_arena *arena, rs_error *err) {
    rs_commit *commit;
    RS_NEW(commit, 1, arena, err);
    *commit = (rs_commit){disk, arena, destination, .replaces = replaces};
    *out = commit;
    RS_TRY(rs_arena_printf(&commit->partial, arena, err, "%s.partial", destination));
    RS_TRY(rs_path_parent(&commit->parent, destination, arena, err));
    RS_TRY(rs_path_join(&commit->folder, commit->partial, "new", arena, err));
    RS_TRY(rs_path_join(&commit->old, commit->partial, "old", arena, err));
    RS_TRY(rs_path_join(&commit->journal, commit->partial, "journal", arena, err));
    return rs_path_join(&commit->lock_path, commit->partial, "lock", arena, err);
}

rs_status rs_commit_begin(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err) {
    RS_TRY(rs_commit_name(out, destination, replaces, disk, arena, err));
    rs_commit *commit = *out;
    RS_TRY(rs_folder_make(disk, commit->partial, arena, err));
    RS_TRY(take_lock(commit, err));
    RS_TRY(rs_arena_defer(arena, tidy_up, commit, err));
    RS_TRY(settle_old(commit, arena, err));
    return rs_commit_check(destination, NULL, replaces, disk, arena, err);
}

rs_status rs_commit_start_over(rs_commit *commit, rs_error *err) {
    RS_TRY(clear(commit, commit->arena, err));
    return rs_folder_make(commit->disk, commit->folder, commit->arena, err);
}

/* Where the file system will not say, reserving the files is the only check. */
rs_status rs_commit_check_space(const rs_commit *commit, uint64_t bytes, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    uint64_t room;
    rs_path_kind old;
    if (rs_call(io, free_space, commit->folder, &room) != 0 || bytes <= room)
        return RS_OK;
    RS_TRY(rs_path_kind_of(&old, commit->disk, commit->destination, err));
    return rs_fail(err, RS_EIO,
                   "%s needs %s, and its disk has %s free%s; make room, or write elsewhere",
                   commit->destination, rs_bytes_label(bytes).text, rs_bytes_label(room).text,
                   old == RS_PATH_ABSENT ? "" : " (the old one stays until the new one is whole)");
}

/* After an exchange the old checkpoint is under the new one's name, and is tidied away. */
static rs_status put_in_place(rs_commit *commit, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    rs_path_kind kind;
    RS_TRY(rs_commit_check(commit->destination, NULL, commit->replaces, commit->disk, commit->arena,
                           err));
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    if (kind != RS_PATH_ABSENT && rs_call(io, exchange, path, commit->destination) == 0)
        return RS_OK;
    if (kind != RS_PATH_ABSENT)
        RS_TRY(rs_path_rename(commit->disk, commit->destination, commit->old, err));
    return rs_path_rename(commit->disk, path, commit->destination, err);
}

rs_status rs_commit_finish(rs_commit *commit, const char *only, rs_error *err) {
    const char *path = commit->folder;
    if (only)
        RS_TRY(rs_path_join(&path, commit->folder, only, commit->arena, err));
    RS_TRY(rs_folder_sync(commit->disk, commit->folder, err));
    RS_TRY(drop_journal(commit, commit->arena, err));
    RS_TRY(put_in_place(commit, path, err));
    return rs_folder_sync(commit->disk, commit->parent, err);
}
