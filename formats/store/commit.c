#include "store/commit.h"

#include "base/size.h"
#include "base/text.h"
#include "destination.h"
#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>

/* ---- DST.partial. ---- */

/* A run that stopped between the two renames of a replacement left the old checkpoint in
 * DST.partial, and that goes back. Nothing there is removed before its successor's name is durable.
 */
static rs_status restore_or_remove_old(const rs_commit *commit, rs_error *err) {
    rs_path_kind old;
    rs_path_kind current;
    RS_TRY(rs_path_kind_of(&old, commit->disk, commit->old, err));
    RS_TRY(rs_path_kind_of(&current, commit->disk, commit->destination, err));
    if (old != RS_PATH_ABSENT && current == RS_PATH_ABSENT)
        RS_TRY(rs_path_rename(commit->disk, commit->old, commit->destination, err));
    if (current != RS_PATH_ABSENT)
        RS_TRY(rs_folder_sync(commit->disk, commit->parent, err));
    return rs_path_remove(commit->disk, commit->old, commit->arena, err);
}

/* The journal must be gone for good before anything else takes the folder's place. */
static rs_status drop_journal(const rs_commit *commit, rs_error *err) {
    rs_path_kind kind;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->journal, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    RS_TRY(rs_path_remove(commit->disk, commit->journal, commit->arena, err));
    return rs_folder_sync(commit->disk, commit->partial, err);
}

rs_status rs_commit_clear(const rs_commit *commit, rs_error *err) {
    rs_disk_close_files(commit->disk);
    RS_TRY(restore_or_remove_old(commit, err));
    RS_TRY(drop_journal(commit, err));
    RS_TRY(rs_path_remove(commit->disk, commit->folder, commit->arena, err));
    return rs_path_remove(commit->disk, commit->probe, commit->arena, err);
}

/* If the disk fails here, the work is kept, since there may be a journal. */
bool rs_commit_keeps_work(const rs_commit *commit) {
    rs_path_kind journal;
    rs_error ignored;
    return !commit->discards_work &&
           (rs_path_kind_of(&journal, commit->disk, commit->journal, &ignored) != RS_OK ||
            journal != RS_PATH_ABSENT);
}

/* Errors are ignored: the next run cleans up again, and knows DST.partial by the lock file, which
 * is removed last. That is done with the lock held, so as never to remove another run's lock. */
static void release_commit(void *resource) {
    rs_arena scratch = {0};
    rs_commit commit = *(rs_commit *)resource;
    const rs_io *io = rs_disk_io(commit.disk);
    rs_error ignored;
    commit.arena = &scratch;
    bool is_empty = !rs_commit_keeps_work(&commit) && rs_commit_clear(&commit, &ignored) == RS_OK &&
                    rs_call(io, remove, commit.lock_path) == 0;
    io->close(io, commit.lock);
    if (is_empty)
        rs_folder_remove(commit.disk, commit.partial, &scratch, &ignored);
    rs_arena_free(&scratch);
}

/* A file system without locks cannot tell a live run from a dead one, and gets no protection. */
static rs_status take_lock(rs_commit *commit, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    commit->lock = rs_call(io, open, commit->lock_path, O_RDWR | O_CREAT);
    if (commit->lock < 0) {
        rs_error_set(err, RS_EIO, "cannot create %s: %s", commit->lock_path, strerror(errno));
        (void)rs_call(io, remove, commit->partial);
        return RS_EIO;
    }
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
    RS_TRY(rs_path_follow(&destination, disk, destination, arena, err));
    *commit =
        (rs_commit){.disk = disk, .arena = arena, .destination = destination, .replaces = replaces};
    *out = commit;
    RS_TRY(rs_arena_printf(&commit->partial, arena, err, "%s.partial", destination));
    RS_TRY(rs_path_parent(&commit->parent, destination, arena, err));
    RS_TRY(rs_path_join(&commit->folder, commit->partial, "new", arena, err));
    RS_TRY(rs_path_join(&commit->old, commit->partial, "old", arena, err));
    RS_TRY(rs_path_join(&commit->journal, commit->partial, "journal", arena, err));
    RS_TRY(rs_path_join(&commit->probe, commit->partial, "probe", arena, err));
    return rs_path_join(&commit->lock_path, commit->partial, "lock", arena, err);
}

rs_status rs_commit_begin(rs_commit *commit, rs_commit_guard *guard, rs_error *err) {
    commit->guard = guard;
    RS_TRY(rs_destination_check_partial(commit, err));
    if (rs_folder_make(commit->disk, commit->partial, commit->arena, err) != RS_OK)
        return err->status == RS_EIO && errno == EACCES
                   ? rs_advise(err, "; give a name inside a folder that you may write to")
                   : rs_error_status(err);
    RS_TRY(take_lock(commit, err));
    RS_TRY(rs_arena_defer(commit->arena, release_commit, commit, err));
    RS_TRY(restore_or_remove_old(commit, err));
    return rs_destination_check(commit, err);
}

/* ---- Before any work. ---- */

/* Does to one small file what a conversion will: writes out of order and after a sync, and renames
 * the file or its folder. */
static rs_status try_writing(const rs_commit *commit, rs_error *err) {
    rs_disk *disk = commit->disk;
    const char *folder;
    const char *path;
    const char *renamed;
    rs_file *file;
    RS_TRY(rs_path_join(&folder, commit->probe, "folder", commit->arena, err));
    RS_TRY(rs_path_join(&path, folder, "file", commit->arena, err));
    RS_TRY(rs_path_join(&renamed, commit->probe, "renamed", commit->arena, err));
    RS_TRY(rs_folder_make(disk, folder, commit->arena, err));
    RS_TRY(rs_file_create(&file, disk, path, 2, err));
    RS_TRY(rs_file_write(file, "2", 1, 1, err));
    RS_TRY(rs_file_sync(file, err));
    RS_TRY(rs_file_write(file, "1", 0, 1, err));
    RS_TRY(rs_file_sync(file, err));
    return rs_path_rename(disk, commit->only ? path : folder, renamed, err);
}

rs_status rs_commit_expect(rs_commit *commit, const char *only, rs_error *err) {
    rs_path_kind kind;
    commit->only = only;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    if (only && kind == RS_PATH_FOLDER && !commit->replaces)
        return rs_fail(err, RS_EUSAGE,
                       "%s is a folder, and this format is one file; give a file's name, such as "
                       "%s/%s",
                       commit->destination, commit->destination, only);
    return RS_OK;
}

static rs_status inherit_access(const rs_commit *commit, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    rs_path_kind kind;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    if (kind == RS_PATH_ABSENT || rs_call(io, copy_access, commit->destination, path) == 0)
        return RS_OK;
    return rs_fail(err, RS_EIO, "cannot keep the mode and group of %s: %s; write to a new name",
                   commit->destination, strerror(errno));
}

/* The folder gets DST's mode and group at once, so its files inherit the group, and never have
 * more readers than DST has. */
rs_status rs_commit_start_over(rs_commit *commit, rs_error *err) {
    RS_TRY(rs_commit_clear(commit, err));
    if (try_writing(commit, err) != RS_OK)
        return rs_advise(err, "; a destination must take writes in any order, and renames: if this "
                              "is a bucket mount, write to a disk, and copy the result");
    RS_TRY(rs_path_remove(commit->disk, commit->probe, commit->arena, err));
    RS_TRY(rs_folder_make(commit->disk, commit->folder, commit->arena, err));
    return inherit_access(commit, commit->folder, err);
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

/* ---- Finishing. ---- */

/* After an exchange the old checkpoint is under the new one's name, and is tidied away. */
static rs_status replace(const rs_commit *commit, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    RS_TRY(drop_journal(commit, err));
    if (rs_call(io, exchange, path, commit->destination) == 0)
        return RS_OK;
    RS_TRY(rs_path_rename(commit->disk, commit->destination, commit->old, err));
    return rs_path_rename(commit->disk, path, commit->destination, err);
}

/* A folder takes the place of an empty one in a plain rename. */
static rs_status put_in_place(const rs_commit *commit, const char *path, rs_error *err) {
    rs_path_kind kind;
    bool is_vacant;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    RS_TRY(rs_commit_is_vacant(&is_vacant, commit, err));
    if (kind == RS_PATH_ABSENT || (is_vacant && !commit->only))
        return rs_path_rename(commit->disk, path, commit->destination, err);
    return replace(commit, path, err);
}

/* DST is checked again, since someone may have put a file there in the meantime. */
rs_status rs_commit_finish(rs_commit *commit, rs_error *err) {
    const char *path = commit->folder;
    if (commit->only)
        RS_TRY(rs_path_join(&path, commit->folder, commit->only, commit->arena, err));
    rs_disk_close_files(commit->disk);
    RS_TRY(inherit_access(commit, path, err));
    RS_TRY(rs_folder_sync(commit->disk, commit->folder, err));
    RS_TRY(rs_destination_check(commit, err));
    RS_TRY(put_in_place(commit, path, err));
    commit->discards_work = true;
    return rs_folder_sync(commit->disk, commit->parent, err);
}
