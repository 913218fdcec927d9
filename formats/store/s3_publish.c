/* The end of a commit in a bucket, which cannot change many keys in one step. In order:
 *
 *     1. DST gets RS_UNFINISHED_NAME, for which reshard's readers refuse it.
 *     2. What is replaced is removed, its markers first, so that frameworks refuse it too.
 *     3. The new files appear, and then the markers, each on condition that its key is free.
 *     4. RS_UNFINISHED_NAME is removed.
 *
 * That object lists what is replaced, and the marks that the new objects have. A later run can
 * thus finish or withdraw the commit, and touch nothing else. */
#include "s3_commit.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "store/json.h"

#include <limits.h>

/* What is at the destination. */
typedef struct contents {
    const rs_commit *commit;
    rs_s3_objects objects; /* in the folder, without the flag */
    rs_s3_object file;     /* at its very name; the path is NULL if there is none */
    rs_s3_object flag;     /* RS_UNFINISHED_NAME; the ETag is NULL if it is absent */
    json_object *replaced; /* the flag's: ETags by name */
    json_object *marks;
    bool *is_foreign; /* for each object, if there is a flag */
} contents;

static int order_of(const rs_commit *commit, const char *name) {
    return commit->marker_order && !commit->only ? commit->marker_order(name) : 0;
}

static bool is_replaced(const contents *there, const rs_s3_object *object) {
    return rs_same(rs_json_string(rs_json_get(there->replaced, object->name)), object->etag);
}

static rs_status judge_object(void *state, size_t index, rs_error *err) {
    const contents *there = state;
    const rs_s3_object *object = &there->objects.items[index];
    rs_arena scratch = {0};
    rs_s3_reply reply;
    if (is_replaced(there, object))
        return RS_OK;
    rs_status status = rs_s3_head(&reply, there->commit->s3->s3, object->path, &scratch, err);
    there->is_foreign[index] =
        status == RS_OK && reply.status == 200 && !rs_json_get(there->marks, reply.mark);
    rs_arena_free(&scratch);
    return status;
}

static rs_status read_flag(contents *there, rs_error *err) {
    const rs_commit *commit = there->commit;
    rs_s3_reply reply;
    json_object *flag = NULL;
    RS_TRY(rs_s3_get(&reply, commit->s3->s3, there->flag.path, commit->arena, err));
    if (reply.status != 200) {
        there->flag.etag = NULL;
        return RS_OK;
    }
    if (rs_json_parse(&flag, rs_text_string(&reply.body), reply.body.size, commit->arena, err) !=
            RS_OK ||
        !rs_json_get(flag, "marks"))
        return rs_fail(err, RS_EUSAGE, "%s is not reshard's, which needs that name; move it away",
                       there->flag.path);
    there->replaced = rs_json_get(flag, "replaced");
    there->marks = rs_json_get(flag, "marks");
    RS_NEW(there->is_foreign, there->objects.count + 1, commit->arena, err);
    return rs_parallel(there->objects.count, RS_FILES_AT_ONCE, judge_object, there, err);
}

/* An empty object whose key ends in a slash only marks a folder, and is left alone. */
static rs_status look(contents *out, const rs_commit *commit, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    rs_s3_objects all;
    rs_s3_reply reply;
    *out = (contents){.commit = commit};
    RS_TRY(rs_path_join(&out->flag.path, c->root, RS_UNFINISHED_NAME, commit->arena, err));
    RS_TRY(rs_s3_list_tree(&all, c->s3, c->root, commit->arena, err));
    RS_EACH (object, all) {
        if (rs_same(object->name, RS_UNFINISHED_NAME))
            out->flag = *object;
        else if (object->size > 0 || !rs_ends_with(object->path, "/"))
            RS_PUSH(out->objects, *object, commit->arena, err);
    }
    RS_TRY(rs_s3_head(&reply, c->s3, c->root, commit->arena, err));
    if (reply.status == 200 && (reply.size > 0 || all.count == 0))
        out->file = (rs_s3_object){.path = c->root, .etag = reply.etag};
    if (out->file.path && out->objects.count > 0)
        return rs_fail(err, RS_EUSAGE, "%s is both an object and a folder; write somewhere else",
                       commit->destination);
    return out->flag.etag ? read_flag(out, err) : RS_OK;
}

static rs_status check_contents(const contents *there, rs_error *err) {
    const rs_commit *commit = there->commit;
    bool holds_older = there->file.path != NULL;
    for (size_t i = 0; i < there->objects.count; i++) {
        const rs_s3_object *object = &there->objects.items[i];
        holds_older |= !there->flag.etag || is_replaced(there, object);
        if (there->flag.etag && there->is_foreign[i])
            return rs_fail(
                err, RS_EUSAGE,
                "%s holds an unfinished checkpoint, and %s, which is no part of it; move "
                "that away, or write somewhere else",
                commit->destination, object->name);
    }
    if (holds_older && !commit->replaces)
        return rs_fail(err, RS_EUSAGE, "%s exists; give --force to replace it",
                       commit->destination);
    rs_s3_forget(commit->s3->s3);
    return holds_older && !there->flag.etag && commit->guard ? commit->guard(commit, err) : RS_OK;
}

rs_status rs_s3_check_destination(const rs_commit *commit, rs_error *err) {
    contents there;
    RS_TRY(look(&there, commit, err));
    return check_contents(&there, err);
}

/* ---- Removing. ---- */

/* In the reverse of the order in which a checkpoint appears. */
static rs_status remove_in_order(const rs_commit *commit, rs_s3_objects objects, rs_error *err) {
    int (*order)(const char *) = commit->marker_order;
    while (objects.count > 0) {
        int highest = 0;
        size_t rest = objects.count;
        RS_EACH (object, objects)
            if (order && order(object->name) > highest)
                highest = order(object->name);
        for (size_t i = rest; i-- > 0;) {
            rs_s3_object object = objects.items[i];
            if (highest > 0 && order(object.name) < highest)
                continue;
            objects.items[i] = objects.items[--rest];
            objects.items[rest] = object;
        }
        RS_TRY(rs_s3_delete(commit->s3->s3, commit->s3->lock, objects.items + rest,
                            objects.count - rest, err));
        objects.count = rest;
    }
    return RS_OK;
}

/* A checkpoint that was to be replaced stays if it is still whole. */
rs_status rs_s3_withdraw(const rs_commit *commit, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    contents there;
    rs_s3_objects own = {0};
    size_t missing = 0;
    RS_TRY(look(&there, commit, err));
    if (!there.flag.etag)
        return RS_OK;
    RS_JSON_EACH (member, there.replaced)
        missing++;
    RS_EACH (object, there.objects)
        missing -= is_replaced(&there, object);
    for (size_t i = 0; i < there.objects.count; i++)
        if (!there.is_foreign[i] && (missing > 0 || !is_replaced(&there, &there.objects.items[i])))
            RS_PUSH(own, there.objects.items[i], commit->arena, err);
    RS_TRY(remove_in_order(commit, own, err));
    return rs_s3_delete(c->s3, c->lock, &there.flag, 1, err);
}

/* ---- Publishing. ---- */

/* Writes an object in DST, over the one with the ETag `replaced`, or with NULL where there is none.
 */
static rs_status put_object(rs_s3_reply *out, const rs_s3_commit *c, const char *path,
                            const char *replaced, const char *mark, const rs_text *bytes,
                            rs_arena *scratch, rs_error *err) {
    rs_s3_request request = {.method = "PUT",
                             .action = "write",
                             .path = path,
                             .if_match = replaced,
                             .if_absent = !replaced,
                             .lock = c->lock,
                             .mark = mark,
                             .body = bytes->bytes,
                             .size = bytes->size};
    RS_TRY(rs_s3_send(out, c->s3, &request, scratch, err));
    return rs_s3_check_written(c->s3, out, path, mark, scratch, err);
}

static rs_status write_flag(contents *there, const rs_s3_objects *replaced, rs_error *err) {
    const rs_commit *commit = there->commit;
    const rs_s3_commit *c = commit->s3;
    rs_text text = {.arena = commit->arena};
    rs_json_writer json = {.text = &text, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_json_begin_object(&json, "marks");
    rs_json_put_bool(&json, c->mark, true);
    for (size_t i = 0; i < c->uploads.count; i++)
        if (i == 0 || c->uploads.items[i]->mark != c->uploads.items[i - 1]->mark)
            rs_json_put_bool(&json, c->uploads.items[i]->mark, true);
    RS_JSON_EACH (mark, there->marks)
        rs_json_put_bool(&json, mark.key, true);
    rs_json_end_object(&json);
    if (there->flag.etag) { /* all else that is there now is of an earlier attempt */
        rs_json_put_value(&json, "replaced", there->replaced);
    } else {
        rs_json_begin_object(&json, "replaced");
        RS_EACH (object, *replaced)
            rs_json_put_string(&json, object->name, object->etag);
        rs_json_end_object(&json);
    }
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    rs_s3_reply reply;
    RS_TRY(put_object(&reply, c, there->flag.path, there->flag.etag, c->mark, &text, commit->arena,
                      err));
    there->flag.etag = reply.status == 200 ? reply.etag : "";
    return RS_OK;
}

/* Steps 1 and 2. An object that an earlier run completed from these uploads stays. */
static rs_status make_way(contents *there, rs_error *err) {
    const rs_commit *commit = there->commit;
    const rs_s3_commit *c = commit->s3;
    rs_s3_objects replaced = {0};
    RS_EACH (object, there->objects) {
        size_t index = rs_map_get(&c->by_name, object->name);
        const rs_s3_upload *upload = index == RS_NONE ? NULL : c->uploads.items[index];
        if (!upload || !upload->is_complete || !rs_same(upload->path, object->path))
            RS_PUSH(replaced, *object, commit->arena, err);
    }
    if (there->file.path && !commit->only)
        RS_TRY(rs_s3_delete(c->s3, c->lock, &there->file, 1, err));
    if (commit->only && replaced.count == 0 && !there->flag.etag)
        return RS_OK;
    RS_TRY(write_flag(there, &replaced, err));
    RS_TRY(remove_in_order(commit, replaced, err));
    return commit->only ? rs_s3_delete(c->s3, c->lock, &there->flag, 1, err) : RS_OK;
}

rs_status rs_s3_remove_destination(const rs_commit *commit, rs_error *err) {
    contents there;
    RS_TRY(look(&there, commit, err));
    RS_TRY(make_way(&there, err));
    return rs_s3_delete(commit->s3->s3, commit->s3->lock, &there.flag, 1, err);
}

typedef struct file_set {
    const rs_commit *commit;
    int order;
    const char *replaced; /* the ETag of a one-file checkpoint, or NULL */
    rs_indices files;     /* uploads, and after them additions */
} file_set;

static const char *name_at(const rs_s3_commit *c, size_t index) {
    return index < c->uploads.count ? c->uploads.items[index]->name
                                    : c->additions.items[index - c->uploads.count].name;
}

static rs_status publish_file(const file_set *r, size_t index, rs_arena *scratch, rs_error *err) {
    const rs_s3_commit *c = r->commit->s3;
    rs_s3_reply staged;
    rs_s3_reply reply;
    const char *path;
    RS_TRY(rs_path_join(&path, c->root, name_at(c, index), scratch, err));
    if (index >= c->uploads.count)
        return put_object(&reply, c, path, NULL, c->mark,
                          &c->additions.items[index - c->uploads.count].bytes, scratch, err);
    rs_s3_upload *upload = c->uploads.items[index];
    if (upload->is_copy)
        return RS_OK;
    if (!upload->is_staged)
        return rs_s3_complete(c, upload, r->replaced, scratch, err);
    RS_TRY(rs_s3_get(&staged, c->s3, upload->path, scratch, err));
    if (!rs_same(staged.mark, upload->mark) || staged.body.size != upload->size)
        return rs_fail(err, RS_ECORRUPT, "%s was changed or removed; run the command again",
                       upload->path);
    return put_object(&reply, c, path, NULL, upload->mark, &staged.body, scratch, err);
}

static rs_status publish_step(void *state, size_t index, rs_error *err) {
    const file_set *r = state;
    RS_TRY_IN_SCRATCH(scratch, publish_file(r, r->files.items[index], &scratch, err));
    return RS_OK;
}

/* Publishes the files of one order, and finds the next order that any has, or INT_MAX. */
static rs_status publish_set(int *next, file_set r, rs_error *err) {
    const rs_s3_commit *c = r.commit->s3;
    *next = INT_MAX;
    for (size_t i = 0; i < c->uploads.count + c->additions.count; i++) {
        int order = order_of(r.commit, name_at(c, i));
        if (order == r.order)
            RS_PUSH(r.files, i, r.commit->arena, err);
        else if (order > r.order && order < *next)
            *next = order;
    }
    return rs_parallel(r.files.count, RS_FILES_AT_ONCE, publish_step, &r, err);
}

rs_status rs_s3_stage(rs_commit *commit, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    const char *path;
    RS_TRY(rs_s3_prepare_uploads(commit, err));
    RS_EACH (addition, c->additions) {
        RS_TRY(rs_path_join(&path, commit->folder, addition->name, commit->arena, err));
        RS_TRY(rs_s3_put_work(commit, path, addition->bytes.bytes, addition->bytes.size, err));
    }
    rs_s3_forget(c->s3);
    return RS_OK;
}

rs_status rs_s3_finish(rs_commit *commit, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    contents there;
    RS_TRY(rs_s3_prepare_uploads(commit, err));
    RS_TRY(look(&there, commit, err));
    RS_TRY(check_contents(&there, err));
    RS_TRY(rs_s3_lock_confirm(c->lock, rs_seconds(), err));
    RS_TRY(make_way(&there, err));
    file_set set = {.commit = commit, .replaced = commit->only ? there.file.etag : NULL};
    while (set.order != INT_MAX) {
        RS_TRY(rs_s3_lock_confirm(c->lock, rs_seconds(), err));
        RS_TRY(publish_set(&set.order, set, err));
    }
    if (!commit->only)
        RS_TRY(rs_s3_delete(c->s3, c->lock, &there.flag, 1, err));
    rs_s3_forget(c->s3);
    c->is_finished = commit->discards_work = true;
    return RS_OK;
}
