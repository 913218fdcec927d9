/* Multipart uploads, and the records by which other processes and later runs find them. The server
 * keeps the parts' ETags and checksums, and is asked for them at the end. */
#include "s3_commit.h"

#include "base/parallel.h"
#include "store/json.h"

#include <stdlib.h>

#define LARGEST_STAGED (64 * RS_MIB) /* it passes through memory */

typedef rs_status upload_step(const rs_commit *commit, rs_s3_upload *upload, rs_arena *scratch,
                              rs_error *err);

typedef struct upload_loop {
    const rs_commit *commit;
    rs_s3_upload *const *uploads;
    upload_step *step;
} upload_loop;

static rs_status run_step(void *state, size_t index, rs_error *err) {
    const upload_loop *l = state;
    RS_TRY_IN_SCRATCH(scratch, l->step(l->commit, l->uploads[index], &scratch, err));
    return RS_OK;
}

/* Runs a step for the uploads from `first` on. */
static rs_status for_uploads(const rs_commit *commit, size_t first, upload_step *step,
                             rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    if (first == c->uploads.count)
        return RS_OK;
    upload_loop loop = {.commit = commit, .uploads = c->uploads.items + first, .step = step};
    return rs_parallel(c->uploads.count - first, RS_FILES_AT_ONCE, run_step, &loop, err);
}

/* Copies a text into the commit's arena, from any thread. */
static rs_status keep(const char **out, const rs_commit *commit, const char *text, rs_error *err) {
    pthread_mutex_lock(&commit->s3->arena_lock);
    rs_status status = rs_arena_printf(out, commit->arena, err, "%s", text);
    pthread_mutex_unlock(&commit->s3->arena_lock);
    return status;
}

/* Sends a request about an upload, which may be absent. `name` may be NULL, or a parameter that
 * sorts before the upload's id. */
static rs_status send_about(rs_s3_reply *out, rs_s3 *s3, const rs_s3_upload *upload,
                            rs_s3_request request, const char *name, uint64_t value,
                            rs_arena *scratch, rs_error *err) {
    rs_text query = {.arena = scratch};
    if (name)
        rs_text_printf(&query, "%s=%" PRIu64, name, value);
    rs_s3_add_parameter(&query, "uploadId", upload->id);
    RS_TRY(rs_text_check(&query, err));
    request.path = upload->path;
    request.query = query.bytes;
    request.accepts_absent = true;
    return rs_s3_send(out, s3, &request, scratch, err);
}

static rs_status list_parts(rs_s3_reply *out, rs_s3 *s3, const rs_s3_upload *upload, uint64_t after,
                            rs_arena *scratch, rs_error *err) {
    rs_s3_request request = {
        .method = "GET", .action = "list the parts of", .answer = "ListPartsResult"};
    return send_about(out, s3, upload, request, after ? "part-number-marker" : NULL, after, scratch,
                      err);
}

/* For an upload that the server no longer has. An earlier run may have completed it. */
static rs_status expect_complete(rs_s3 *s3, const rs_s3_upload *upload, rs_arena *scratch,
                                 rs_error *err) {
    rs_s3_reply reply;
    RS_TRY(rs_s3_head(&reply, s3, upload->path, scratch, err));
    if (reply.status == 200 && rs_same(reply.mark, upload->mark) && reply.size == upload->size)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "the upload of %s was aborted, by another run or by the bucket's lifecycle rule",
                   upload->path);
}

/* ---- Aborting. ---- */

static rs_status abort_upload(const rs_s3_commit *c, const rs_s3_upload *upload, rs_arena *scratch,
                              rs_error *err) {
    rs_s3_reply reply;
    rs_s3_request request = {.method = "DELETE", .action = "abort the upload of", .lock = c->lock};
    return send_about(&reply, c->s3, upload, request, NULL, 0, scratch, err);
}

/* An upload whose id never reached us is known by its key, and by having no bytes. While we have
 * an upload to that key, its empty first part protects it. */
static rs_status abort_unrecorded(const rs_s3_commit *c, const rs_s3_upload *upload,
                                  rs_arena *scratch, rs_error *err) {
    rs_s3 *s3 = c->s3;
    rs_text query = {.arena = scratch};
    rs_s3_reply reply;
    rs_s3_add_parameter(&query, "encoding-type", "url");
    rs_s3_add_parameter(&query, "prefix", rs_s3_key(upload->path));
    rs_s3_add_parameter(&query, "uploads", "");
    RS_TRY(rs_text_check(&query, err));
    rs_s3_request request = {.method = "GET",
                             .action = "list the uploads of",
                             .path = upload->path,
                             .is_for_bucket = true,
                             .query = query.bytes,
                             .answer = "ListMultipartUploadsResult",
                             .accepts_denied = true};
    RS_TRY(rs_s3_send(&reply, s3, &request, scratch, err));
    if (reply.status != 200)
        return RS_OK; /* an empty upload costs nothing */
    RS_XML_EACH (element, reply.xml, "Upload") {
        rs_s3_upload other = {.path = upload->path, .id = rs_xml_text(element, "UploadId")};
        rs_s3_reply parts;
        const char *key;
        RS_TRY(rs_s3_listed_name(&key, reply.xml, rs_xml_text(element, "Key"), scratch, err));
        if (!rs_same(key, rs_s3_key(upload->path)))
            continue;
        RS_TRY(list_parts(&parts, s3, &other, 0, scratch, err));
        bool is_empty = parts.status == 200;
        if (is_empty)
            RS_XML_EACH (part, parts.xml, "Part")
                is_empty &= !upload->id && rs_same(rs_xml_text(part, "Size"), "0");
        if (is_empty)
            RS_TRY(abort_upload(c, &other, scratch, err));
    }
    return RS_OK;
}

static rs_status abort_step(const rs_commit *commit, rs_s3_upload *upload, rs_arena *scratch,
                            rs_error *err) {
    if (upload->is_complete)
        return RS_OK;
    return (upload->id ? abort_upload : abort_unrecorded)(commit->s3, upload, scratch, err);
}

/* ---- Records. Each is a JSON array of uploads, and is named by their mark. ---- */

rs_status rs_s3_put_work(const rs_commit *commit, const char *path, const void *bytes,
                         uint64_t size, rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    rs_s3_reply reply;
    rs_s3_request request = {.method = "PUT",
                             .action = "write",
                             .path = path,
                             .lock = c->lock,
                             .body = bytes,
                             .size = size};
    RS_TRY_IN_SCRATCH(scratch, rs_s3_send(&reply, c->s3, &request, &scratch, err));
    rs_s3_forget(c->s3);
    return RS_OK;
}

/* A copy comes right after its original. */
static rs_status add_upload(const rs_commit *commit, rs_s3_upload upload, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    rs_s3_upload *kept;
    RS_NEW(kept, 1, commit->arena, err);
    *kept = upload;
    if (!upload.is_copy)
        RS_TRY(rs_map_put(&c->by_name, upload.name, c->uploads.count, commit->arena, err));
    else if (c->uploads.count > 0 &&
             rs_same(c->uploads.items[c->uploads.count - 1]->name, upload.name))
        c->uploads.items[c->uploads.count - 1]->copy = kept;
    RS_PUSH(c->uploads, kept, commit->arena, err);
    return RS_OK;
}

/* A record says which of three places a file has, so that none can name a key outside the commit.
 */
static rs_status place_upload(rs_s3_upload *upload, const rs_commit *commit, bool is_only,
                              rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    upload->path = c->root;
    if (is_only)
        return RS_OK;
    return rs_path_join(&upload->path, upload->is_staged ? commit->folder : c->root, upload->name,
                        commit->arena, err);
}

static rs_status write_record(const rs_commit *commit, size_t first, rs_arena *scratch,
                              rs_error *err) {
    const rs_s3_commit *c = commit->s3;
    rs_text text = {.arena = scratch};
    rs_json_writer json = {.text = &text, .indented_depth = 1};
    const char *path;
    rs_json_begin_array(&json, NULL);
    for (size_t i = first; i < c->uploads.count; i++) {
        const rs_s3_upload *u = c->uploads.items[i];
        rs_json_begin_object(&json, NULL);
        rs_json_put_string(&json, "name", u->name);
        rs_json_put_integer(&json, "size", (int64_t)u->size);
        rs_json_put_string(&json, "id", u->id);
        rs_json_put_bool(&json, "staged", u->is_staged);
        rs_json_put_bool(&json, "copy", u->is_copy);
        rs_json_put_bool(&json, "only", u->path == c->root);
        rs_json_end_object(&json);
    }
    rs_json_end_array(&json);
    RS_TRY(rs_text_check(&text, err));
    RS_TRY(rs_arena_printf(&path, scratch, err, "%s/uploads/%s", c->work,
                           c->uploads.items[first]->mark));
    return rs_s3_put_work(commit, path, text.bytes, text.size, err);
}

typedef struct record_loop {
    const rs_commit *commit;
    rs_s3_objects records;
} record_loop;

static rs_status parse_record(const rs_commit *commit, const rs_s3_object *record,
                              const rs_text *text, rs_error *err) {
    json_object *uploads;
    RS_TRY(rs_json_parse_container(&uploads, rs_text_string(text), text->size, commit->arena, err));
    for (size_t i = 0; i < rs_json_length(uploads); i++) {
        const json_object *entry = rs_json_at(uploads, i);
        rs_s3_upload upload = {.name = rs_json_string(rs_json_get(entry, "name")),
                               .is_staged = rs_json_is_true(rs_json_get(entry, "staged")),
                               .is_copy = rs_json_is_true(rs_json_get(entry, "copy")),
                               .mark = record->name,
                               .id = rs_json_string(rs_json_get(entry, "id"))};
        RS_TRY(rs_json_size(&upload.size, entry, "size", INT64_MAX, err));
        if (!upload.name || !rs_path_is_confined(upload.name))
            return rs_fail(err, RS_ECORRUPT, "an upload has no valid name");
        RS_TRY(place_upload(&upload, commit, rs_json_is_true(rs_json_get(entry, "only")), err));
        RS_TRY(add_upload(commit, upload, err));
    }
    return rs_map_put(&commit->s3->records, record->name, 0, commit->arena, err);
}

static rs_status read_record(void *state, size_t index, rs_error *err) {
    const record_loop *l = state;
    const rs_s3_object *record = &l->records.items[index];
    rs_s3_commit *c = l->commit->s3;
    rs_arena scratch = {0};
    rs_s3_reply reply;
    rs_status status = rs_s3_get(&reply, c->s3, record->path, &scratch, err);
    if (status == RS_OK && reply.status == 200) {
        pthread_mutex_lock(&c->arena_lock);
        if (parse_record(l->commit, record, &reply.body, err) != RS_OK)
            status = rs_wrap(err, "%s is damaged, so remove it", record->path);
        pthread_mutex_unlock(&c->arena_lock);
    }
    rs_arena_free(&scratch);
    return status;
}

static rs_status read_new_records(const rs_commit *commit, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    record_loop loop = {.commit = commit};
    const char *folder;
    size_t count = 0;
    RS_TRY(rs_path_join(&folder, c->work, "uploads", commit->arena, err));
    RS_TRY(rs_s3_list_tree(&loop.records, c->s3, folder, commit->arena, err));
    RS_EACH (record, loop.records)
        if (record->size > 0 && rs_map_get(&c->records, record->name) == RS_NONE)
            loop.records.items[count++] = *record;
    return rs_parallel(count, RS_FILES_AT_ONCE, read_record, &loop, err);
}

rs_status rs_s3_abort_uploads(const rs_commit *commit, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    if (!c->is_finished) {
        RS_TRY(read_new_records(commit, err));
        RS_TRY(for_uploads(commit, 0, abort_step, err));
    }
    c->records = c->by_name = (rs_map){0};
    memset(&c->uploads, 0, sizeof c->uploads);
    return RS_OK;
}

/* ---- Files. ---- */

static rs_status begin_step(const rs_commit *commit, rs_s3_upload *upload, rs_arena *scratch,
                            rs_error *err) {
    rs_s3 *s3 = commit->s3->s3;
    rs_s3_reply reply;
    rs_s3_request request = {.method = "POST",
                             .action = "begin the upload of",
                             .path = upload->path,
                             .query = "uploads=",
                             .mark = upload->mark,
                             .header = "x-amz-checksum-algorithm: CRC32",
                             .answer = "InitiateMultipartUploadResult"};
    RS_TRY(rs_s3_send(&reply, s3, &request, scratch, err));
    RS_TRY(keep(&upload->id, commit, rs_xml_text(reply.xml, "UploadId"), err));
    if (!reply.was_repeated && upload->size > 0)
        return RS_OK;
    /* An empty file needs a part too. For any other, it tells this upload from one that a lost
     * attempt began, and the first real part replaces it. */
    rs_s3_request empty = {.method = "PUT", .action = "write"};
    bool was_repeated = reply.was_repeated;
    RS_TRY(send_about(&reply, s3, upload, empty, "partNumber", 1, scratch, err));
    return was_repeated ? abort_unrecorded(commit->s3, upload, scratch, err) : RS_OK;
}

static rs_status open_files(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    for (rs_new_file *f = files; f < files + count; f++) {
        size_t index = rs_map_get(&c->by_name, f->name);
        rs_s3_upload *upload = index == RS_NONE ? NULL : c->uploads.items[index];
        if (!upload || !upload->id || upload->size != f->size ||
            (commit->is_read_back && !upload->is_staged && !upload->copy))
            return rs_fail(err, RS_ECORRUPT, "%s has no upload of %s with %" PRIu64 " bytes",
                           commit->partial, f->name, f->size);
        RS_TRY(rs_file_new(&f->file, commit->disk, upload->path, err));
        RS_NEW(f->file->state->object, 1, commit->arena, err);
        f->file->state->object->upload = upload;
        f->file->size = f->size;
    }
    return RS_OK;
}

/* The names are recorded first, so that a later run can abort what this one dies in beginning. */
rs_status rs_s3_create(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    rs_s3_commit *c = commit->s3;
    size_t first = c->uploads.count;
    char *mark;
    if (count == 0)
        return RS_OK;
    RS_NEW(mark, RS_S3_MARK_SIZE, commit->arena, err);
    RS_TRY(rs_s3_new_mark(mark, err));
    RS_TRY(rs_map_put(&c->records, mark, 0, commit->arena, err));
    for (const rs_new_file *f = files; f < files + count; f++) {
        bool is_marker = !commit->only && commit->marker_order && commit->marker_order(f->name) > 0;
        rs_s3_upload upload = {
            .is_staged = is_marker && f->size <= LARGEST_STAGED, .size = f->size, .mark = mark};
        if (!rs_is_utf8(f->name))
            return rs_fail(err, RS_EUNSUPPORTED, "the name %s is not UTF-8, as a key must be",
                           f->name);
        RS_TRY(keep(&upload.name, commit, f->name, err));
        RS_TRY(place_upload(&upload, commit, commit->only != NULL, err));
        RS_TRY(add_upload(commit, upload, err));
        if (!commit->is_read_back || upload.is_staged)
            continue;
        upload.is_staged = upload.is_copy = true;
        RS_TRY(place_upload(&upload, commit, false, err));
        RS_TRY(add_upload(commit, upload, err));
    }
    RS_TRY_IN_SCRATCH(scratch, write_record(commit, first, &scratch, err));
    RS_TRY(for_uploads(commit, first, begin_step, err));
    RS_TRY_IN_SCRATCH(scratch, write_record(commit, first, &scratch, err));
    return open_files(commit, files, count, err);
}

rs_status rs_s3_reopen(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    if (count > 0)
        RS_TRY(read_new_records(commit, err));
    return open_files(commit, files, count, err);
}

static rs_status check_step(const rs_commit *commit, rs_s3_upload *upload, rs_arena *scratch,
                            rs_error *err) {
    rs_s3_reply reply = {0};
    if (upload->id)
        RS_TRY(list_parts(&reply, commit->s3->s3, upload, 0, scratch, err));
    if (reply.status != 200)
        RS_TRY(expect_complete(commit->s3->s3, upload, scratch, err));
    upload->is_complete = reply.status != 200;
    return RS_OK;
}

rs_status rs_s3_check_files(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err) {
    RS_TRY(rs_s3_reopen(commit, files, count, err));
    return for_uploads(commit, 0, check_step, err);
}

static rs_status put_part(rs_s3 *s3, const rs_s3_upload *upload, uint64_t number, const void *bytes,
                          uint64_t size, rs_arena *scratch, rs_error *err) {
    rs_s3_reply reply;
    rs_s3_request request = {.method = "PUT", .action = "write", .body = bytes, .size = size};
    RS_TRY(send_about(&reply, s3, upload, request, "partNumber", number + 1, scratch, err));
    return reply.status == 200 ? RS_OK : expect_complete(s3, upload, scratch, err);
}

rs_status rs_s3_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                    uint64_t size, rs_error *err) {
    RS_TRY(rs_file_check_range(file, offset, size, err));
    for (const rs_s3_upload *upload = file->state->object->upload; upload; upload = upload->copy)
        if (!upload->is_complete) /* by the run that this one continues */
            RS_TRY_IN_SCRATCH(scratch,
                              put_part(file->disk->s3, upload, number, bytes, size, &scratch, err));
    return RS_OK;
}

/* ---- Completing. ---- */

rs_status rs_s3_check_written(rs_s3 *s3, const rs_s3_reply *reply, const char *path,
                              const char *mark, rs_arena *scratch, rs_error *err) {
    rs_s3_reply there;
    if (reply->status == 200)
        return RS_OK;
    RS_TRY(rs_s3_head(&there, s3, path, scratch, err));
    if (there.status == 200 && rs_same(there.mark, mark))
        return RS_OK;
    return rs_s3_fail_overwritten(path, err);
}

rs_status rs_s3_complete(const rs_s3_commit *c, rs_s3_upload *upload, const char *replaced,
                         rs_arena *scratch, rs_error *err) {
    rs_s3 *s3 = c->s3;
    rs_s3_reply reply;
    if (upload->is_complete)
        return RS_OK;
    rs_s3_request request = {.method = "POST",
                             .action = "complete",
                             .if_match = replaced,
                             .if_absent = !replaced,
                             .lock = c->lock,
                             .header = "content-type: application/xml",
                             .body = upload->parts,
                             .size = strlen(upload->parts),
                             .answer = "CompleteMultipartUploadResult"};
    RS_TRY(send_about(&reply, s3, upload, request, NULL, 0, scratch, err));
    RS_TRY(reply.status == RS_HTTP_ABSENT
               ? expect_complete(s3, upload, scratch, err)
               : rs_s3_check_written(s3, &reply, upload->path, upload->mark, scratch, err));
    upload->is_complete = true;
    return RS_OK;
}

static void copy_element(rs_text *out, const rs_xml *part, const char *name) {
    const char *text = rs_xml_text(part, name);
    if (*text && !strpbrk(text, "<&"))
        rs_text_printf(out, "<%s>%s</%s>", name, text, name);
}

/* Nothing in DST is touched until every upload is known to have all its bytes. */
static rs_status prepare_step(const rs_commit *commit, rs_s3_upload *upload, rs_arena *scratch,
                              rs_error *err) {
    rs_s3 *s3 = commit->s3->s3;
    rs_text body = {.arena = scratch};
    uint64_t count = 0;
    uint64_t bytes = 0;
    bool has_gap = !upload->id;
    rs_text_printf(&body,
                   "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (bool has_more = true; has_more && !has_gap;) {
        rs_s3_reply reply;
        uint64_t before = count;
        RS_TRY(list_parts(&reply, s3, upload, count, scratch, err));
        if (reply.status != 200) {
            RS_TRY(expect_complete(s3, upload, scratch, err));
            upload->is_complete = true;
            return RS_OK;
        }
        RS_XML_EACH (part, reply.xml, "Part") {
            has_gap |= strtoull(rs_xml_text(part, "PartNumber"), NULL, 10) != ++count;
            bytes += strtoull(rs_xml_text(part, "Size"), NULL, 10);
            rs_text_printf(&body, "<Part>");
            copy_element(&body, part, "ChecksumCRC32");
            copy_element(&body, part, "ETag");
            rs_text_printf(&body, "<PartNumber>%" PRIu64 "</PartNumber></Part>", count);
        }
        has_more = count > before && rs_same(rs_xml_text(reply.xml, "IsTruncated"), "true");
    }
    if (has_gap || bytes != upload->size)
        return rs_fail(err, RS_ECORRUPT,
                       "the upload of %s lacks parts: the server has %" PRIu64 " of %" PRIu64
                       " bytes; run the command again",
                       upload->path, bytes, upload->size);
    rs_text_printf(&body, "</CompleteMultipartUpload>");
    RS_TRY(rs_text_check(&body, err));
    RS_TRY(keep(&upload->parts, commit, body.bytes, err));
    return upload->is_staged ? rs_s3_complete(commit->s3, upload, NULL, scratch, err) : RS_OK;
}

rs_status rs_s3_prepare_uploads(rs_commit *commit, rs_error *err) {
    RS_TRY(read_new_records(commit, err));
    return for_uploads(commit, 0, prepare_step, err);
}
