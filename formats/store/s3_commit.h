/* The commit in a bucket. DST.partial holds:
 *
 *     lock        who is writing; it also shows that the folder is ours
 *     uploads/    a record of the uploads that each process has begun
 *     journal/    the caller's records
 *     new/        the markers until DST gets them, and copies of the files that are read back
 *
 * DST changes only at the end, and holds RS_UNFINISHED_NAME for that time. */
#ifndef RS_STORE_S3_COMMIT_H
#define RS_STORE_S3_COMMIT_H

#include "s3.h"

/* ---- s3_lock.c ---- */

#define RS_S3_MARK_SIZE 33

/* A random name. */
rs_status rs_s3_new_mark(char mark[RS_S3_MARK_SIZE], rs_error *err);
/* Whether the object at `path` is a lock of ours, held or not, or is gone. */
rs_status rs_s3_is_lock(bool *out, rs_s3 *s3, const char *path, rs_arena *arena, rs_error *err);
/* Takes the lock, from a dead writer too, and renews it until it is released. Gives NULL if a live
 * writer has it. */
rs_status rs_s3_lock_take(rs_s3_lock **out, rs_s3 *s3, const char *path, rs_arena *arena,
                          rs_error *err);
/* Errors are ignored, as the lock expires by itself. */
void rs_s3_lock_release(rs_s3_lock *lock, bool removes);
rs_status rs_s3_lock_folder(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                            rs_error *err);

/* ---- s3_upload.c ---- */

typedef struct rs_s3_upload {
    const char *name;
    const char *path; /* in DST, or if it is staged in DST.partial/new */
    bool is_staged;
    bool is_copy;              /* staged only to be read back */
    struct rs_s3_upload *copy; /* which gets the same parts, or NULL */
    uint64_t size;
    const char *mark;  /* of its record */
    const char *id;    /* NULL if the writer died before it recorded that */
    const char *parts; /* the request that completes it, once its parts are checked */
    bool is_complete;
} rs_s3_upload;

typedef struct rs_s3_addition {
    const char *name;
    rs_text bytes;
} rs_s3_addition;

typedef struct rs_s3_commit {
    rs_s3 *s3;
    const char *root; /* the destination, normalised */
    const char *work; /* its DST.partial */
    rs_s3_lock *lock;
    char mark[RS_S3_MARK_SIZE]; /* of this run's additions */
    pthread_mutex_t arena_lock; /* for the commit's arena, in parallel steps */
    rs_map records;             /* the marks of those that are read */
    rs_map by_name;
    RS_ARRAY(rs_s3_upload *) uploads;
    RS_ARRAY(rs_s3_addition) additions;
    uint64_t logged; /* records */
    bool is_finished;
    bool is_clear; /* and nothing more will be written */
} rs_s3_commit;

/* Writes an object in DST.partial. */
rs_status rs_s3_put_work(const rs_commit *commit, const char *path, const void *bytes,
                         uint64_t size, rs_error *err);
rs_status rs_s3_create(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
rs_status rs_s3_reopen(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
rs_status rs_s3_check_files(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
rs_status rs_s3_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                    uint64_t size, rs_error *err);
/* Finds the uploads of all processes, checks that their parts are there, and completes the staged.
 */
rs_status rs_s3_prepare_uploads(rs_commit *commit, rs_error *err);
/* Makes a prepared upload an object. `replaced` is the ETag of the one in its place, or NULL. */
rs_status rs_s3_complete(const rs_s3_commit *c, rs_s3_upload *upload, const char *replaced,
                         rs_arena *scratch, rs_error *err);
/* Aborts the uploads of all records, and forgets them. */
rs_status rs_s3_abort_uploads(const rs_commit *commit, rs_error *err);
/* Accepts a conditional write that succeeded, now or in an attempt whose answer was lost. */
rs_status rs_s3_check_written(rs_s3 *s3, const rs_s3_reply *reply, const char *path,
                              const char *mark, rs_arena *scratch, rs_error *err);

/* ---- s3_publish.c ---- */

/* Refuses a destination that must not be replaced. The guard is asked only if the commit has one.
 */
rs_status rs_s3_check_destination(const rs_commit *commit, rs_error *err);
rs_status rs_s3_stage(rs_commit *commit, rs_error *err);
rs_status rs_s3_finish(rs_commit *commit, rs_error *err);
/* Removes from DST what an unfinished commit has put there, and the rest of what it replaced. */
rs_status rs_s3_withdraw(const rs_commit *commit, rs_error *err);
rs_status rs_s3_remove_destination(const rs_commit *commit, rs_error *err);

#endif
