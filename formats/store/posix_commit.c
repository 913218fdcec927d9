/* The commit in a file system: DST.partial/new is renamed to DST. */
#include "posix.h"

#include "base/parallel.h"
#include "base/size.h"
#include "base/text.h"

#include <fcntl.h>

#define FILES_PER_THREAD 8

/* ---- DST.partial. ---- */

/* A run that stopped between the two renames of a replacement left the old checkpoint in
 * DST.partial, and that goes back. Nothing there is removed before its successor's name is durable.
 */
static rs_status restore_or_remove_old(const rs_commit *commit, rs_error *err) {
    rs_path_kind old;
    rs_path_kind current;
    RS_TRY(rs_path_kind_of(&old, commit->disk, commit->posix->old, err));
    RS_TRY(rs_path_kind_of(&current, commit->disk, commit->destination, err));
    if (old != RS_PATH_ABSENT && current == RS_PATH_ABSENT)
        RS_TRY(rs_path_rename(commit->disk, commit->posix->old, commit->destination, err));
    if (current != RS_PATH_ABSENT)
        RS_TRY(rs_folder_sync(commit->disk, commit->parent, err));
    return rs_path_remove(commit->disk, commit->posix->old, commit->arena, err);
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

static rs_status clear(const rs_commit *commit, rs_error *err) {
    rs_disk_close_files(commit->disk);
    RS_TRY(restore_or_remove_old(commit, err));
    RS_TRY(drop_journal(commit, err));
    RS_TRY(rs_path_remove(commit->disk, commit->folder, commit->arena, err));
    return rs_path_remove(commit->disk, commit->posix->probe, commit->arena, err);
}

/* Errors are ignored: the next run cleans up again, and knows DST.partial by the lock file, which
 * is removed last. That is done with the lock held, so as never to remove another run's lock. */
static void release_commit(void *resource) {
    rs_arena scratch = {0};
    rs_commit commit = *(rs_commit *)resource;
    const rs_io *io = rs_disk_io(commit.disk);
    rs_error ignored;
    commit.arena = &scratch;
    bool is_empty = !rs_commit_keeps_work(&commit) && clear(&commit, &ignored) == RS_OK &&
                    rs_call(io, remove, commit.posix->lock_path) == 0;
    io->close(io, commit.posix->lock);
    if (is_empty)
        rs_folder_remove(commit.disk, commit.partial, &scratch, &ignored);
    rs_arena_free(&scratch);
}

/* A file system without locks cannot tell a live run from a dead one, and gets no protection. */
static rs_status take_lock(rs_commit *commit, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    commit->posix->lock = rs_call(io, open, commit->posix->lock_path, O_RDWR | O_CREAT);
    if (commit->posix->lock < 0) {
        rs_error_set(err, RS_EIO, "cannot create %s: %s", commit->posix->lock_path,
                     strerror(errno));
        (void)rs_call(io, remove, commit->partial);
        return RS_EIO;
    }
    if (rs_call(io, lock, commit->posix->lock, commit->posix->lock_path) == 0 ||
        errno != EWOULDBLOCK)
        return RS_OK;
    io->close(io, commit->posix->lock);
    return rs_commit_fail_locked(commit, err);
}

static rs_status name(rs_commit *commit, rs_error *err) {
    rs_arena *arena = commit->arena;
    RS_NEW(commit->posix, 1, arena, err);
    RS_TRY(rs_path_join(&commit->folder, commit->partial, "new", arena, err));
    RS_TRY(rs_path_join(&commit->posix->old, commit->partial, "old", arena, err));
    RS_TRY(rs_path_join(&commit->posix->probe, commit->partial, "probe", arena, err));
    return rs_path_join(&commit->posix->lock_path, commit->partial, "lock", arena, err);
}

static rs_status claim_partial(rs_commit *commit, rs_error *err) {
    RS_TRY(rs_destination_check_partial(commit, err));
    if (rs_folder_make(commit->disk, commit->partial, commit->arena, err) != RS_OK)
        return err->status == RS_EIO && errno == EACCES
                   ? rs_advise(err, "; give a name inside a folder that you may write to")
                   : rs_error_status(err);
    RS_TRY(take_lock(commit, err));
    RS_TRY(rs_arena_defer(commit->arena, release_commit, commit, err));
    return restore_or_remove_old(commit, err);
}

static rs_status begin(rs_commit *commit, rs_error *err) {
    RS_TRY(claim_partial(commit, err));
    return rs_destination_check(commit, err);
}

static rs_status discard(rs_commit *commit, bool removes_destination, rs_error *err) {
    RS_TRY(claim_partial(commit, err));
    RS_TRY(clear(commit, err));
    if (!removes_destination)
        return RS_OK;
    RS_TRY(rs_path_rename(commit->disk, commit->destination, commit->folder, err));
    RS_TRY(rs_folder_sync(commit->disk, commit->parent, err));
    return clear(commit, err);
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
    RS_TRY(rs_path_join(&folder, commit->posix->probe, "folder", commit->arena, err));
    RS_TRY(rs_path_join(&path, folder, "file", commit->arena, err));
    RS_TRY(rs_path_join(&renamed, commit->posix->probe, "renamed", commit->arena, err));
    RS_TRY(rs_folder_make(disk, folder, commit->arena, err));
    RS_TRY(rs_file_create(&file, disk, path, 2, err));
    RS_TRY(rs_file_write(file, "2", 1, 1, err));
    RS_TRY(rs_file_sync(file, err));
    RS_TRY(rs_file_write(file, "1", 0, 1, err));
    RS_TRY(rs_file_sync(file, err));
    return rs_path_rename(disk, commit->only ? path : folder, renamed, err);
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
static rs_status start_over(rs_commit *commit, rs_error *err) {
    RS_TRY(clear(commit, err));
    if (try_writing(commit, err) != RS_OK)
        return rs_advise(err, "; a destination must take writes in any order, and renames: if this "
                              "is a bucket mount, write to a disk, and copy the result");
    RS_TRY(rs_path_remove(commit->disk, commit->posix->probe, commit->arena, err));
    RS_TRY(rs_folder_make(commit->disk, commit->folder, commit->arena, err));
    return inherit_access(commit, commit->folder, err);
}

/* Where the file system will not say, reserving the files is the only check. */
rs_status rs_commit_check_space(const rs_commit *commit, uint64_t bytes, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    uint64_t room;
    rs_path_kind old;
    if (!commit->posix || rs_call(io, free_space, commit->folder, &room) != 0 || bytes <= room)
        return RS_OK;
    RS_TRY(rs_path_kind_of(&old, commit->disk, commit->destination, err));
    return rs_fail(err, RS_EIO,
                   "%s needs %s, and its disk has %s free%s; make room, or write elsewhere",
                   commit->destination, rs_bytes_label(bytes).text, rs_bytes_label(room).text,
                   old == RS_PATH_ABSENT ? "" : " (the old one stays until the new one is whole)");
}

/* ---- Files. ---- */

typedef struct file_batch {
    const rs_commit *commit;
    rs_new_file *files;
    const char **paths;
    bool creates;
} file_batch;

static rs_status open_one(void *state, size_t index, rs_error *err) {
    const file_batch *batch = state;
    rs_new_file *f = &batch->files[index];
    const char *path = batch->paths[index];
    if (batch->creates)
        return rs_file_create(&f->file, batch->commit->disk, path, f->size, err);
    RS_TRY(rs_file_reopen(&f->file, batch->commit->disk, path, err));
    if (f->file->size != f->size)
        return rs_fail(err, RS_ECORRUPT, "%s has %" PRIu64 " bytes, not %" PRIu64, path,
                       f->file->size, f->size);
    return RS_OK;
}

static rs_status open_files(file_batch batch, size_t count, rs_arena *scratch, rs_error *err) {
    const rs_commit *commit = batch.commit;
    rs_names folders = {0};
    RS_NEW(batch.paths, count, scratch, err);
    for (size_t i = 0; i < count; i++) {
        const char *parent;
        RS_TRY(rs_path_join(&batch.paths[i], commit->folder, batch.files[i].name, scratch, err));
        RS_TRY(rs_path_parent(&parent, batch.paths[i], scratch, err));
        if (!batch.creates || rs_same(parent, commit->folder) ||
            (folders.count > 0 && rs_same(folders.items[folders.count - 1], parent)))
            continue;
        RS_TRY(rs_folder_make(commit->disk, parent, scratch, err));
        RS_PUSH(folders, parent, scratch, err);
    }
    RS_TRY(rs_parallel(count, rs_min(count / FILES_PER_THREAD, RS_FILES_AT_ONCE), open_one, &batch,
                       err));
    RS_EACH (folder, folders)
        RS_TRY(rs_folder_sync(commit->disk, *folder, err));
    return RS_OK;
}

static rs_status create(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    file_batch batch = {.commit = commit, .files = files, .creates = true};
    RS_TRY_IN_SCRATCH(scratch, open_files(batch, count, &scratch, err));
    return RS_OK;
}

static rs_status reopen(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    file_batch batch = {.commit = commit, .files = files};
    RS_TRY_IN_SCRATCH(scratch, open_files(batch, count, &scratch, err));
    return RS_OK;
}

static rs_status add(rs_commit *commit, const char *name, const void *bytes, uint64_t size,
                     rs_error *err) {
    const char *path;
    RS_TRY(rs_path_join(&path, commit->folder, name, commit->arena, err));
    return rs_path_put(commit->disk, path, bytes, size, err);
}

static rs_status create_log(rs_commit *commit, uint64_t writer, rs_arena *scratch, rs_error *err) {
    const char *path;
    RS_TRY(rs_arena_printf(&path, scratch, err, "%s/%" PRIu64, commit->journal, writer));
    RS_TRY(rs_folder_make(commit->disk, commit->journal, scratch, err));
    RS_TRY(rs_file_create(&commit->posix->log, commit->disk, path, 0, err));
    return rs_folder_sync(commit->disk, commit->journal, err);
}

static rs_status append(rs_commit *commit, uint64_t writer, const void *bytes, uint64_t size,
                        rs_error *err) {
    rs_posix_commit *posix = commit->posix;
    if (!posix->log)
        RS_TRY_IN_SCRATCH(scratch, create_log(commit, writer, &scratch, err));
    RS_TRY(rs_file_write(posix->log, bytes, posix->log_end, size, err));
    posix->log_end += size;
    return rs_file_flush(posix->log, err);
}

/* ---- Finishing. ---- */

static rs_status uncache(const rs_commit *commit, const char *path, rs_error *err) {
    rs_path_kind kind;
    rs_names names;
    RS_TRY(rs_path_kind_of(&kind, commit->disk, path, err));
    if (kind != RS_PATH_FOLDER)
        return rs_path_uncache(commit->disk, path, err);
    RS_TRY(rs_folder_list(&names, commit->disk, path, commit->arena, err));
    RS_EACH (entry, names) {
        const char *inside;
        RS_TRY(rs_path_join(&inside, path, *entry, commit->arena, err));
        RS_TRY(uncache(commit, inside, err));
    }
    return RS_OK;
}

static rs_status stage(rs_commit *commit, rs_error *err) {
    return uncache(commit, commit->folder, err);
}

/* After an exchange the old checkpoint is under the new one's name, and is tidied away. */
static rs_status replace(const rs_commit *commit, const char *path, rs_error *err) {
    const rs_io *io = rs_disk_io(commit->disk);
    RS_TRY(drop_journal(commit, err));
    if (rs_call(io, exchange, path, commit->destination) == 0)
        return RS_OK;
    RS_TRY(rs_path_rename(commit->disk, commit->destination, commit->posix->old, err));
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
static rs_status finish(rs_commit *commit, rs_error *err) {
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

const rs_store rs_posix_store = {
    .status = rs_posix_status,
    .list = rs_posix_list,
    .remove = rs_posix_remove,
    .put_whole = rs_posix_put_whole,
    .lock = rs_posix_lock,
    .open = rs_posix_open,
    .read = rs_posix_read,
    .put = rs_posix_put,
    .name = name,
    .check = rs_posix_check,
    .begin = begin,
    .start_over = start_over,
    .create = create,
    .reopen = reopen,
    .check_files = reopen,
    .add = add,
    .log = append,
    .stage = stage,
    .finish = finish,
    .clear = clear,
    .discard = discard,
};
