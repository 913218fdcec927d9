#include "store.h"

#include "base/text.h"

rs_part_limits rs_store_parts(const char *path) {
    return rs_store_of(path)->parts;
}

rs_status rs_commit_name(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                         rs_arena *arena, rs_error *err) {
    rs_commit *commit;
    RS_NEW(commit, 1, arena, err);
    RS_TRY(rs_path_refuse_url(destination, err));
    RS_TRY(rs_path_follow(&destination, disk, destination, arena, err));
    *commit = (rs_commit){.store = rs_store_of(destination),
                          .disk = disk,
                          .arena = arena,
                          .destination = destination,
                          .replaces = replaces};
    *out = commit;
    RS_TRY(rs_arena_printf(&commit->partial, arena, err, "%s.partial", destination));
    RS_TRY(rs_path_parent(&commit->parent, destination, arena, err));
    RS_TRY(rs_path_join(&commit->journal, commit->partial, "journal", arena, err));
    return commit->store->name(commit, err);
}

rs_status rs_commit_fail_overlap(const char *written, const char *source, rs_error *err) {
    return rs_fail(err, RS_EUSAGE,
                   "%s is %s, which is being read, or is inside or above it; write somewhere else",
                   written, source);
}

rs_status rs_commit_fail_foreign_work(const rs_commit *commit, rs_error *err) {
    return rs_fail(err, RS_EUSAGE,
                   "%s exists, and is not known to be reshard's, which needs that name for its "
                   "unfinished work; move or remove it, or write somewhere else",
                   commit->partial);
}

rs_status rs_commit_fail_locked(const rs_commit *commit, rs_error *err) {
    return rs_fail(err, RS_EUSAGE, "another run is writing %s; wait for it, or write elsewhere",
                   commit->destination);
}

rs_status rs_commit_check(const char *destination, const char *source, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err) {
    rs_commit *commit;
    RS_TRY(rs_commit_name(&commit, destination, replaces, disk, arena, err));
    const char *path = commit->destination;
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (name[strspn(name, ".")] == '\0' && strlen(name) <= 2)
        return rs_fail(err, RS_EUSAGE, "the destination \"%s\" must end in a name", path);
    bool shares_store = source && rs_store_of(source) == commit->store;
    return commit->store->check(commit, shares_store ? source : NULL, err);
}

rs_status rs_commit_is_unfinished(bool *out, const char *path, rs_disk *disk, rs_error *err) {
    rs_arena scratch = {0};
    rs_path_kind kind = RS_PATH_ABSENT;
    rs_status status = rs_path_join(&path, path, RS_UNFINISHED_NAME, &scratch, err);
    if (status == RS_OK && rs_path_is_bucket(path))
        status = rs_path_kind_of(&kind, disk, path, err);
    rs_arena_free(&scratch);
    *out = kind == RS_PATH_FILE;
    return status;
}

rs_status rs_commit_is_vacant(bool *out, const rs_commit *commit, rs_error *err) {
    rs_path_kind kind;
    rs_names names = {0};
    RS_TRY(rs_path_kind_of(&kind, commit->disk, commit->destination, err));
    if (kind == RS_PATH_FOLDER)
        RS_TRY(rs_folder_list(&names, commit->disk, commit->destination, commit->arena, err));
    *out = kind != RS_PATH_FILE && names.count == 0;
    return RS_OK;
}

rs_status rs_commit_begin(rs_commit *commit, rs_commit_guard *guard, rs_error *err) {
    commit->guard = guard;
    return commit->store->begin(commit, err);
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

rs_status rs_commit_start_over(rs_commit *commit, rs_error *err) {
    return commit->store->start_over(commit, err);
}

rs_status rs_commit_create(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    return commit->store->create(commit, files, count, err);
}

rs_status rs_commit_reopen(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    return commit->store->reopen(commit, files, count, err);
}

rs_status rs_commit_check_files(rs_commit *commit, rs_new_file *files, size_t count,
                                rs_error *err) {
    return commit->store->check_files(commit, files, count, err);
}

rs_status rs_commit_add(rs_commit *commit, const char *name, const void *bytes, uint64_t size,
                        rs_error *err) {
    return commit->store->add(commit, name, bytes, size, err);
}

rs_status rs_commit_log(rs_commit *commit, uint64_t writer, const void *bytes, uint64_t size,
                        rs_error *err) {
    return commit->store->log(commit, writer, bytes, size, err);
}

rs_status rs_commit_stage(const char **path, rs_commit *commit, rs_error *err) {
    RS_TRY(commit->store->stage(commit, err));
    *path = commit->folder;
    return commit->only ? rs_path_join(path, commit->folder, commit->only, commit->arena, err)
                        : RS_OK;
}

rs_status rs_commit_finish(rs_commit *commit, rs_error *err) {
    return commit->store->finish(commit, err);
}

rs_status rs_commit_clear(const rs_commit *commit, rs_error *err) {
    return commit->store->clear(commit, err);
}

/* If the disk fails here, the work is kept, since there may be a journal. */
bool rs_commit_keeps_work(const rs_commit *commit) {
    rs_path_kind journal;
    rs_error ignored;
    return !commit->discards_work &&
           (rs_path_kind_of(&journal, commit->disk, commit->journal, &ignored) != RS_OK ||
            journal != RS_PATH_ABSENT);
}

rs_status rs_commit_discard(rs_commit *commit, bool removes_destination, rs_error *err) {
    commit->discards_work = true;
    return commit->store->discard(commit, removes_destination, err);
}
