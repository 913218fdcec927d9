/* The store of a file system. */
#ifndef RS_STORE_POSIX_H
#define RS_STORE_POSIX_H

#include "store.h"

typedef struct rs_posix_commit {
    const char *old;   /* where a replaced checkpoint waits for its removal */
    const char *probe; /* for trial writes */
    const char *lock_path;
    int lock;
    rs_file *log; /* this process's file in the journal */
    uint64_t log_end;
} rs_posix_commit;

rs_status rs_posix_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                          rs_error *err);
rs_status rs_posix_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                        rs_error *err);
rs_status rs_posix_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);
rs_status rs_posix_put_whole(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                             rs_error *err);
rs_status rs_posix_lock(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                        rs_error *err);
rs_status rs_posix_open(rs_file *file, rs_error *err);
rs_status rs_posix_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err);
rs_status rs_posix_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                       uint64_t size, rs_error *err);
rs_status rs_posix_check(const rs_commit *commit, const char *source, rs_error *err);

/* Refuses a DST.partial that reshard did not make. */
rs_status rs_destination_check_partial(const rs_commit *commit, rs_error *err);

/* Refuses a destination that cannot be renamed, that exists though `replaces` is not set, or
 * that the commit's guard protects. */
rs_status rs_destination_check(const rs_commit *commit, rs_error *err);

#endif
