#include "store.h"

#include "base/text.h"

bool rs_path_is_bucket(const char *path) {
    return rs_starts_with(path, RS_BUCKET_SCHEME);
}

rs_status rs_path_refuse_url(const char *path, rs_error *err) {
    size_t scheme = strspn(path, "abcdefghijklmnopqrstuvwxyzS0123456789");
    if (rs_path_is_bucket(path) ||
        !(rs_starts_with(path, "s3:/") || (scheme > 0 && rs_starts_with(path + scheme, "://"))))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s is neither a local path nor s3://BUCKET/KEY; for another provider's bucket, "
                   "write that, and set AWS_ENDPOINT_URL",
                   path);
}

const rs_store *rs_store_of(const char *path) {
    return rs_path_is_bucket(path) ? &rs_s3_store : &rs_posix_store;
}

rs_status rs_path_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                         rs_error *err) {
    return rs_store_of(path)->status(out, disk, path, follows_links, err);
}

rs_status rs_path_kind_of(rs_path_kind *out, rs_disk *disk, const char *path, rs_error *err) {
    struct stat status;
    *out = RS_PATH_ABSENT;
    RS_TRY(rs_path_status(&status, disk, path, true, err));
    if (status.st_mode == 0 && !rs_path_is_bucket(path))
        RS_TRY(rs_path_status(&status, disk, path, false, err));
    if (status.st_mode != 0)
        *out = S_ISDIR(status.st_mode) ? RS_PATH_FOLDER : RS_PATH_FILE;
    return RS_OK;
}

rs_status rs_path_join(const char **out, const char *folder, const char *name, rs_arena *arena,
                       rs_error *err) {
    return rs_arena_printf(out, arena, err, "%s%s%s", folder, rs_ends_with(folder, "/") ? "" : "/",
                           name);
}

static int trimmed_length(const char *path, size_t length) {
    size_t root = rs_path_is_bucket(path) ? strlen(RS_BUCKET_SCHEME) : 1;
    while (length > root && path[length - 1] == '/')
        length--;
    return (int)length;
}

rs_status rs_path_trim(const char **out, const char *path, rs_arena *arena, rs_error *err) {
    return rs_arena_printf(out, arena, err, "%.*s", trimmed_length(path, strlen(path)), path);
}

rs_status rs_path_parent(const char **out, const char *path, rs_arena *arena, rs_error *err) {
    size_t length = trimmed_length(path, strlen(path));
    while (length > 0 && path[length - 1] != '/')
        length--;
    if (rs_path_is_bucket(path) && length <= strlen(RS_BUCKET_SCHEME))
        return rs_path_trim(out, path, arena, err); /* a bucket is a root */
    *out = ".";
    return length == 0
               ? RS_OK
               : rs_arena_printf(out, arena, err, "%.*s", trimmed_length(path, length), path);
}

rs_status rs_bucket_path_normalise(const char **out, const char *path, rs_arena *arena,
                                   rs_error *err) {
    char *text;
    size_t root = strlen(RS_BUCKET_SCHEME) + strcspn(path + strlen(RS_BUCKET_SCHEME), "/");
    size_t size = root;
    RS_NEW(text, strlen(path) + 1, arena, err);
    memcpy(text, path, root);
    for (const char *at = path + root; *at;) {
        size_t length = 1 + strcspn(at + 1, "/");
        if (length == 3 && rs_starts_with(at, "/..")) {
            while (size > root && text[--size] != '/')
                continue;
        } else if (length != 2 || at[1] != '.') {
            memcpy(text + size, at, length);
            size += length;
        }
        at += length;
    }
    while (size > root && text[size - 1] == '/')
        size--;
    text[size] = '\0';
    *out = text;
    return RS_OK;
}

bool rs_path_is_same(rs_disk *disk, const char *a, const char *b) {
    struct stat x;
    struct stat y;
    if (!rs_path_is_bucket(a) && !rs_path_is_bucket(b))
        return rs_call(disk->io, stat, a, true, &x) == 0 &&
               rs_call(disk->io, stat, b, true, &y) == 0 && x.st_dev == y.st_dev &&
               x.st_ino == y.st_ino;
    rs_arena scratch = {0};
    rs_error ignored;
    bool is_same = rs_path_is_bucket(a) && rs_path_is_bucket(b) &&
                   rs_bucket_path_normalise(&a, a, &scratch, &ignored) == RS_OK &&
                   rs_bucket_path_normalise(&b, b, &scratch, &ignored) == RS_OK && rs_same(a, b);
    rs_arena_free(&scratch);
    return is_same;
}

bool rs_path_is_confined(const char *name) {
    return name[0] != '\0' && name[0] != '/' && !rs_same(name, "..") &&
           !rs_starts_with(name, "../") && !rs_ends_with(name, "/..") && !strstr(name, "/../");
}

int rs_compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

rs_status rs_folder_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err) {
    RS_TRY(rs_store_of(path)->list(out, disk, path, arena, err));
    RS_SORT(*out, rs_compare_names);
    return RS_OK;
}

rs_status rs_folder_lock(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err) {
    return rs_store_of(path)->lock(is_locked, disk, path, arena, err);
}

rs_status rs_path_put(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                      rs_error *err) {
    return rs_store_of(path)->put_whole(disk, path, bytes, size, err);
}

rs_status rs_path_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    return rs_store_of(path)->remove(disk, path, arena, err);
}
