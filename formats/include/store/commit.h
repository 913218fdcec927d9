/* Making a checkpoint appear all at once.
 *
 * In a file system it is written in DST.partial/new, and renamed to DST when it is durable, so a
 * killed run leaves DST absent or as it was. Where DST is a link, all of this happens where the
 * link leads.
 *
 * In a bucket each file is a multipart upload to its final key, which nobody sees until the commit
 * completes it. The markers come last. DST.partial holds the lock and the records of the work. */
#ifndef RS_STORE_COMMIT_H
#define RS_STORE_COMMIT_H

#include "store/file.h"

typedef struct rs_commit rs_commit;

/* How a store takes a file; see rs_file_put. All are 0 where it takes any write. */
typedef struct rs_part_limits {
    uint64_t least; /* bytes, in each part but the last */
    uint64_t largest;
    uint64_t most; /* parts in a file */
} rs_part_limits;

rs_part_limits rs_store_parts(const char *path);

/* Refuses a destination whose contents must not be deleted. The store knows no checkpoint format,
 * so the caller decides. It is asked when the commit begins, and again just before the rename. */
typedef rs_status rs_commit_guard(const rs_commit *commit, rs_error *err);

struct rs_commit {
    const struct rs_store *store;
    rs_disk *disk;
    rs_arena *arena;
    const char *destination; /* never a link */
    const char *parent;      /* of the destination */
    const char *partial;
    const char *folder;  /* where the files are until the commit finishes */
    const char *only;    /* the folder's one file, if that becomes the destination; else NULL */
    const char *journal; /* a folder of records, which say what a later run can use */
    /* A marker is a file by which a framework takes a checkpoint for whole. This gives 0 for other
     * files, and the most for the marker that must come last. Every process sets it, or none. */
    int (*marker_order)(const char *name);
    struct rs_posix_commit *posix;
    struct rs_s3_commit *s3;
    rs_commit_guard *guard;
    bool replaces;
    bool is_read_back;  /* rs_commit_stage will be called. Every process sets it, or none. */
    bool discards_work; /* even if it has a journal */
};

/* Refuses a destination that is, holds or lies inside `source` (which may be NULL), a mount point,
 * and one whose DST.partial is not ours. Refuses one that exists, unless it is an empty folder or
 * `replaces` is set. Changes nothing. */
rs_status rs_commit_check(const char *destination, const char *source, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err);

/* Only makes the names, which is all that a process needs to write into another's commit. */
rs_status rs_commit_name(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                         rs_arena *arena, rs_error *err);

/* Refuses a destination that holds a file to which one of `sources` links. Changes nothing. */
rs_status rs_commit_check_links(const rs_commit *commit, rs_file *const *sources, size_t count,
                                rs_error *err);

/* A bucket's DST holds this file while a commit changes it. */
#define RS_UNFINISHED_NAME "reshard.unfinished"

/* Whether `path` is a folder in a bucket that holds that file. */
rs_status rs_commit_is_unfinished(bool *out, const char *path, rs_disk *disk, rs_error *err);

/* Whether the destination is absent, or an empty folder. */
rs_status rs_commit_is_vacant(bool *out, const rs_commit *commit, rs_error *err);

/* Locks the destination. Freeing the commit's arena unlocks it, and removes DST.partial unless its
 * work is kept. */
rs_status rs_commit_begin(rs_commit *commit, rs_commit_guard *guard, rs_error *err);

/* Says that the checkpoint is the one file `only`, or with NULL a folder. */
rs_status rs_commit_expect(rs_commit *commit, const char *only, rs_error *err);

/* Removes all work, and a checkpoint that was replaced. */
rs_status rs_commit_clear(const rs_commit *commit, rs_error *err);

/* Clears, refuses a file system that cannot take our writes, and makes the folder, empty. */
rs_status rs_commit_start_over(rs_commit *commit, rs_error *err);

/* Refuses to begin on `bytes` of new files that the folder has no room for. */
rs_status rs_commit_check_space(const rs_commit *commit, uint64_t bytes, rs_error *err);

typedef struct rs_new_file {
    const char *name; /* relative to the checkpoint's folder */
    uint64_t size;
    rs_file *file; /* the result, which the disk owns */
} rs_new_file;

/* Creates files and their folders, after rs_commit_start_over. Any process may create some. */
rs_status rs_commit_create(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
/* Opens files that an earlier run or another process created, to write more of them. */
rs_status rs_commit_reopen(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);
/* Fails with RS_ECORRUPT unless such files are still there, with their sizes. */
rs_status rs_commit_check_files(rs_commit *commit, rs_new_file *files, size_t count, rs_error *err);

/* Adds a small file that is known only at the end, in the process that has begun the commit. */
rs_status rs_commit_add(rs_commit *commit, const char *name, const void *bytes, uint64_t size,
                        rs_error *err);

/* Adds a durable record to the journal, in a file whose name begins with `writer`, a number that no
 * other process or earlier run has used. One thread at a time. */
rs_status rs_commit_log(rs_commit *commit, uint64_t writer, const void *bytes, uint64_t size,
                        rs_error *err);

/* Gives a path at which the commit's disk reads the synced files back, from storage. The
 * destination does not change. A bucket can neither read an open upload nor rename an object, so
 * there each part is also put into a copy of its file, and the copies are read. */
rs_status rs_commit_stage(const char **path, rs_commit *commit, rs_error *err);

/* Moves the checkpoint, whose files are synced, into place. */
rs_status rs_commit_finish(rs_commit *commit, rs_error *err);

/* Whether the folder and its journal will outlive the arena, for a later run to go on from. */
bool rs_commit_keeps_work(const rs_commit *commit);

/* In place of beginning: removes what an abandoned commit has left, and if asked, the destination.
 * A kill leaves that whole, or known to be unfinished. Fails with RS_EUSAGE if the commit's run
 * lives, or DST.partial is not ours. */
rs_status rs_commit_discard(rs_commit *commit, bool removes_destination, rs_error *err);

#endif
