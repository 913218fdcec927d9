/* What a store provides. file.h, folder.h and commit.h say what each call does, and choose the
 * store by the path. */
#ifndef RS_STORE_STORE_H
#define RS_STORE_STORE_H

#include "store/commit.h"
#include "store/folder.h"

#include <pthread.h>
#include <stdatomic.h>

#define RS_FILES_AT_ONCE 32 /* threads that create, complete or remove files */

typedef struct rs_store {
    rs_part_limits parts;

    rs_status (*status)(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                        rs_error *err);
    rs_status (*list)(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                      rs_error *err);
    rs_status (*remove)(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);
    rs_status (*put_whole)(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                           rs_error *err);
    rs_status (*lock)(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                      rs_error *err);

    /* Finds the size and the version of a file that has only its path. */
    rs_status (*open)(rs_file *file, rs_error *err);
    rs_status (*read)(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err);
    rs_status (*put)(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                     uint64_t size, rs_error *err);

    /* Completes a commit that has only its destination, parent, partial and journal. */
    rs_status (*name)(rs_commit *commit, rs_error *err);
    /* `source` is NULL, or in this store. */
    rs_status (*check)(const rs_commit *commit, const char *source, rs_error *err);
    rs_status (*begin)(rs_commit *commit, rs_error *err);
    rs_status (*start_over)(rs_commit *commit, rs_error *err);
    rs_status (*create)(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
    rs_status (*reopen)(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
    rs_status (*check_files)(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
    rs_status (*add)(rs_commit *commit, const char *name, const void *bytes, uint64_t size,
                     rs_error *err);
    rs_status (*log)(rs_commit *commit, uint64_t writer, const void *bytes, uint64_t size,
                     rs_error *err);
    rs_status (*stage)(rs_commit *commit, rs_error *err);
    rs_status (*finish)(rs_commit *commit, rs_error *err);
    rs_status (*clear)(const rs_commit *commit, rs_error *err);
    rs_status (*discard)(rs_commit *commit, bool removes_destination, rs_error *err);
} rs_store;

extern const rs_store rs_posix_store;
extern const rs_store rs_s3_store;

const rs_store *rs_store_of(const char *path);

typedef struct rs_descriptor {
    rs_file *file;
    int fd; /* -1 while closed */
    int users;
    bool is_busy; /* a thread is opening or closing it, without the lock */
    uint64_t last_use;
} rs_descriptor;

typedef struct rs_file_state {
    const rs_store *store; /* NULL for a file in memory */
    uint64_t version;
    uint64_t shared_version; /* what of it all hosts agree on */
    atomic_bool has_changed;

    /* POSIX */
    rs_descriptor descriptors[2]; /* through the page cache, and direct */
    bool writable;
    atomic_bool refuses_direct;
    atomic_bool was_read;
    atomic_bool is_new;     /* not synced since it was created */
    atomic_bool is_dirty;   /* written since its last sync began */
    atomic_int write_error; /* the errno of a write or sync that failed, or 0 */
    struct timespec modified;

    struct rs_s3_object *object;
} rs_file_state;

struct rs_disk {
    const rs_io *io;
    size_t alignment;
    pthread_mutex_t lock; /* guards every descriptor, and the fields below */
    pthread_cond_t is_idle;
    rs_arena arena;
    RS_ARRAY(rs_descriptor *) open;
    size_t open_limit;
    uint64_t clock;
    struct rs_s3 *s3; /* made when the first bucket is used */
};

/* A file that the disk owns, with only its path and store. Thread-safe. */
rs_status rs_file_new(rs_file **out, rs_disk *disk, const char *path, rs_error *err);
rs_status rs_file_fail_cut(const rs_file *file, uint64_t end, rs_error *err);
rs_status rs_file_fail_changed(rs_file *file, rs_error *err);
rs_status rs_commit_fail_overlap(const char *written, const char *source, rs_error *err);
rs_status rs_commit_fail_foreign_work(const rs_commit *commit, rs_error *err);
rs_status rs_commit_fail_locked(const rs_commit *commit, rs_error *err);

#endif
