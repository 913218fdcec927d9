/* What a build without libcurl has in place of s3_*.c. Every use of a path begins with one of
 * these calls. */
#include "store.h"

static rs_status refuse(const char *path, rs_error *err) {
    return rs_fail(err, RS_EUNSUPPORTED,
                   "cannot use %s: this reshard was built without libcurl and expat; install "
                   "libcurl4-openssl-dev and libexpat1-dev, and build it again",
                   path);
}

static rs_status status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                        rs_error *err) {
    (void)out, (void)disk, (void)follows_links;
    return refuse(path, err);
}

static rs_status list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                      rs_error *err) {
    (void)out, (void)disk, (void)arena;
    return refuse(path, err);
}

static rs_status remove_path(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    (void)disk, (void)arena;
    return refuse(path, err);
}

static rs_status put_whole(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                           rs_error *err) {
    (void)disk, (void)bytes, (void)size;
    return refuse(path, err);
}

static rs_status lock(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                      rs_error *err) {
    (void)disk, (void)arena;
    *is_locked = false;
    return refuse(path, err);
}

static rs_status open_file(rs_file *file, rs_error *err) {
    return refuse(file->path, err);
}

static rs_status name(rs_commit *commit, rs_error *err) {
    return refuse(commit->destination, err);
}

const rs_store rs_s3_store = {.status = status,
                              .list = list,
                              .remove = remove_path,
                              .put_whole = put_whole,
                              .lock = lock,
                              .open = open_file,
                              .name = name};
