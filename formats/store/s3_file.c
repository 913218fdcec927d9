/* Reading objects, each in the version that it had when it was opened, and writing small ones. */
#include "s3.h"

static rs_status pin(rs_file *file, const rs_s3_object *found, rs_error *err) {
    rs_arena *arena = &file->disk->arena;
    rs_s3_object *object;
    RS_NEW(object, 1, arena, err);
    RS_TRY(rs_arena_printf(&object->path, arena, err, "%s", found->path));
    RS_TRY(rs_arena_printf(&object->etag, arena, err, "%s", found->etag));
    file->size = found->size;
    file->state->object = object;
    file->state->version = file->state->shared_version = rs_hash_name(object->etag);
    return RS_OK;
}

static rs_status open_object(rs_file *file, rs_arena *scratch, rs_error *err) {
    rs_s3_object found;
    RS_TRY(rs_s3_find(&found, file->disk, file->path, scratch, err));
    if (!found.etag)
        return rs_fail(err, RS_ECORRUPT, "%s is %s", file->path,
                       found.path ? "not a regular file" : "missing");
    if (!*found.etag || found.size > INT64_MAX)
        return rs_fail(err, RS_EIO, "cannot open %s: the server gives no ETag or no valid size",
                       file->path);
    pthread_mutex_lock(&file->disk->lock);
    rs_status status = pin(file, &found, err);
    pthread_mutex_unlock(&file->disk->lock);
    return status;
}

rs_status rs_s3_open(rs_file *file, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, open_object(file, &scratch, err));
    return RS_OK;
}

rs_status rs_s3_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    const rs_s3_object *object = file->state->object;
    if (!object->etag)
        return rs_fail(err, RS_EUNSUPPORTED, "cannot read %s while it is uploaded", file->path);
    if (size == 0)
        return RS_OK;
    rs_s3_reply reply;
    rs_s3_request request = {.method = "GET",
                             .action = "read",
                             .path = object->path,
                             .if_match = object->etag,
                             .range =
                                 &(rs_s3_range){.offset = offset, .size = size, .bytes = bytes},
                             .accepts_absent = true};
    RS_TRY_IN_SCRATCH(scratch, rs_s3_send(&reply, file->disk->s3, &request, &scratch, err));
    return reply.status == 200 ? RS_OK : rs_file_fail_changed(file, err);
}

static rs_status put_whole(rs_s3 *s3, rs_s3_request request, rs_arena *scratch, rs_error *err) {
    rs_s3_reply reply;
    RS_TRY(rs_bucket_path_normalise(&request.path, request.path, scratch, err));
    return rs_s3_send(&reply, s3, &request, scratch, err);
}

rs_status rs_s3_put_whole(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                          rs_error *err) {
    rs_s3 *s3;
    rs_s3_request request = {
        .method = "PUT", .action = "write", .path = path, .body = bytes, .size = size};
    RS_TRY(rs_s3_of(&s3, disk, err));
    RS_TRY_IN_SCRATCH(scratch, put_whole(s3, request, &scratch, err));
    rs_s3_forget(s3);
    return RS_OK;
}

rs_status rs_s3_get(rs_s3_reply *out, rs_s3 *s3, const char *path, rs_arena *arena, rs_error *err) {
    rs_s3_request request = {
        .method = "GET", .action = "read", .path = path, .accepts_absent = true};
    return rs_s3_send(out, s3, &request, arena, err);
}

rs_status rs_s3_head(rs_s3_reply *out, rs_s3 *s3, const char *path, rs_arena *arena,
                     rs_error *err) {
    rs_s3_request request = {
        .method = "HEAD", .action = "look at", .path = path, .accepts_absent = true};
    return rs_s3_send(out, s3, &request, arena, err);
}
