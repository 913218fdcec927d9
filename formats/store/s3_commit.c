/* Beginning a commit in a bucket, and clearing its work away. */
#include "s3_commit.h"

#include "base/clock.h"
#include "base/size.h"

static rs_status name(rs_commit *commit, rs_error *err) {
    rs_s3_commit *c;
    RS_NEW(c, 1, commit->arena, err);
    *c = (rs_s3_commit){.arena_lock = PTHREAD_MUTEX_INITIALIZER};
    commit->s3 = c;
    RS_TRY(rs_s3_of(&c->s3, commit->disk, err));
    RS_TRY(rs_bucket_path_normalise(&c->root, commit->destination, commit->arena, err));
    if (!*rs_s3_key(c->root))
        return rs_fail(err, RS_EUSAGE,
                       "the destination %s must be a name inside a bucket, such as "
                       "s3://bucket/checkpoint",
                       commit->destination);
    RS_TRY(rs_arena_printf(&c->work, commit->arena, err, "%s.partial", c->root));
    return rs_path_join(&commit->folder, c->work, "new", commit->arena, err);
}

/* ---- Checks. ---- */

static bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return rs_starts_with(path, folder) && (path[length] == '\0' || path[length] == '/');
}

static bool is_work(const rs_s3_object *object) {
    return rs_matches_any("uploads/* journal/* new/*", object->name, 0);
}

/* The lock is written first and removed last, so all our work has one beside it. */
static rs_status check_partial(const rs_commit *commit, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    rs_s3_objects objects;
    const char *lock = NULL;
    bool has_work = false;
    bool is_ours = true;
    RS_TRY(rs_s3_list_tree(&objects, c->s3, c->work, commit->arena, err));
    RS_EACH (object, objects) {
        if (rs_same(object->name, "lock"))
            lock = object->path;
        else if (is_work(object))
            has_work = true;
        else
            is_ours &= object->size == 0 && rs_ends_with(object->path, "/");
    }
    if (is_ours && lock)
        RS_TRY(rs_s3_is_lock(&is_ours, c->s3, lock, commit->arena, err));
    if (is_ours && (lock || !has_work))
        return RS_OK;
    return rs_commit_fail_foreign_work(commit, err);
}

static rs_status check(const rs_commit *commit, const char *source, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    const char *read;
    if (source) {
        RS_TRY(rs_bucket_path_normalise(&read, source, commit->arena, err));
        if (is_within(c->root, read) || is_within(read, c->root))
            return rs_commit_fail_overlap(commit->destination, source, err);
        if (is_within(read, c->work))
            return rs_commit_fail_overlap(commit->partial, source, err);
    }
    RS_TRY(rs_s3_check_destination(commit, err));
    return check_partial(commit, err);
}

/* ---- The work. ---- */

/* The journal goes first, since it vouches for the uploads, and their records go last. */
static rs_status clear(const rs_commit *commit, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    rs_s3_objects objects;
    rs_s3_objects journal = {0};
    rs_s3_objects rest = {0};
    if (c->is_clear)
        return RS_OK;
    RS_TRY(rs_s3_lock_confirm(c->lock, rs_seconds(), err));
    RS_TRY(rs_s3_list_tree(&objects, c->s3, c->work, commit->arena, err));
    RS_EACH (object, objects) {
        if (rs_starts_with(object->name, "journal/"))
            RS_PUSH(journal, *object, commit->arena, err);
        else if (is_work(object))
            RS_PUSH(rest, *object, commit->arena, err);
    }
    RS_TRY(rs_s3_delete(c->s3, c->lock, journal.items, journal.count, err));
    if (!c->is_finished)
        RS_TRY(rs_s3_withdraw(commit, err));
    if (rest.count > 0)
        RS_TRY(rs_s3_abort_uploads(commit, err));
    RS_TRY(rs_s3_delete(c->s3, c->lock, rest.items, rest.count, err));
    c->is_clear = c->is_finished;
    return RS_OK;
}

/* Errors are ignored: the next run cleans up again. */
static void release_commit(void *resource) {
    rs_arena scratch = {0};
    rs_commit commit = *(rs_commit *)resource;
    rs_error ignored;
    commit.arena = &scratch;
    rs_s3_forget(commit.s3->s3);
    bool is_empty = !rs_commit_keeps_work(&commit) && clear(&commit, &ignored) == RS_OK;
    rs_s3_lock_release(commit.s3->lock, is_empty);
    rs_arena_free(&scratch);
}

static rs_status claim_partial(rs_commit *commit, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    const char *lock;
    RS_TRY(check_partial(commit, err));
    RS_TRY(rs_s3_new_mark(c->mark, err));
    RS_TRY(rs_path_join(&lock, c->work, "lock", commit->arena, err));
    RS_TRY(rs_s3_lock_take(&c->lock, c->s3, lock, commit->arena, err));
    if (!c->lock)
        return rs_commit_fail_locked(commit, err);
    RS_TRY(rs_arena_defer(commit->arena, release_commit, commit, err));
    /* MinIO takes keys in a folder that has an object's name, but does not list that folder. */
    rs_s3_objects listed;
    RS_TRY(rs_s3_list_tree(&listed, c->s3, c->work, commit->arena, err));
    if (listed.count == 0)
        return rs_fail(err, RS_EUSAGE,
                       "the server does not list what is written in %s; an object may have the "
                       "name of that folder, so move that away, or write somewhere else",
                       commit->partial);
    return RS_OK;
}

static rs_status begin(rs_commit *commit, rs_error *err) {
    RS_TRY(claim_partial(commit, err));
    return rs_s3_check_destination(commit, err);
}

static rs_status discard(rs_commit *commit, bool removes_destination, rs_error *err) {
    RS_TRY(claim_partial(commit, err));
    RS_TRY(clear(commit, err));
    if (removes_destination)
        RS_TRY(rs_s3_remove_destination(commit, err));
    commit->s3->is_clear = true;
    return RS_OK;
}

static rs_status start_over(rs_commit *commit, rs_error *err) {
    return clear(commit, err);
}

static rs_status add(rs_commit *commit, const char *file_name, const void *bytes, uint64_t size,
                     rs_error *err) {
    rs_s3_addition addition = {.bytes = {.arena = commit->arena}};
    rs_text_append(&addition.bytes, bytes, size);
    RS_TRY(rs_text_check(&addition.bytes, err));
    RS_TRY(rs_arena_printf(&addition.name, commit->arena, err, "%s", file_name));
    RS_PUSH(commit->s3->additions, addition, commit->arena, err);
    return RS_OK;
}

static rs_status put_record(rs_commit *commit, uint64_t writer, const void *bytes, uint64_t size,
                            rs_error *err) {
    rs_arena scratch = {0};
    const char *path;
    rs_status status = rs_arena_printf(&path, &scratch, err, "%s/journal/%" PRIu64 ".%08" PRIu64,
                                       commit->s3->work, writer, commit->s3->logged++);
    if (status == RS_OK)
        status = rs_s3_put_work(commit, path, bytes, size, err);
    rs_arena_free(&scratch);
    return status;
}

const rs_store rs_s3_store = {
    .parts = {.least = 5 * RS_MIB, .largest = 5 * RS_GIB, .most = 10000},
    .status = rs_s3_status,
    .list = rs_s3_list,
    .remove = rs_s3_remove,
    .put_whole = rs_s3_put_whole,
    .lock = rs_s3_lock_folder,
    .open = rs_s3_open,
    .read = rs_s3_read,
    .put = rs_s3_put,
    .name = name,
    .check = check,
    .begin = begin,
    .start_over = start_over,
    .create = rs_s3_create,
    .reopen = rs_s3_reopen,
    .check_files = rs_s3_check_files,
    .add = add,
    .log = put_record,
    .stage = rs_s3_stage,
    .finish = rs_s3_finish,
    .clear = clear,
    .discard = discard,
};
