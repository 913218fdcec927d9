/* Making a checkpoint appear all at once. It is written in DST.partial/new, and renamed to DST
 * when it is durable, so a killed run leaves DST absent or as it was. Where DST is a link, all of
 * this happens where the link leads. */
#ifndef RS_STORE_COMMIT_H
#define RS_STORE_COMMIT_H

#include "store/file.h"

typedef struct rs_commit rs_commit;

/* Refuses a destination whose contents must not be deleted. The store knows no checkpoint format,
 * so the caller decides. It is asked when the commit begins, and again just before the rename. */
typedef rs_status rs_commit_guard(const rs_commit *commit, rs_error *err);

struct rs_commit {
    rs_disk *disk;
    rs_arena *arena;
    const char *destination; /* never a link */
    const char *parent;      /* of the destination */
    const char *partial;
    const char *folder;  /* where to write */
    const char *only;    /* the folder's one file, if that becomes the destination; else NULL */
    const char *old;     /* where a replaced checkpoint waits for its removal */
    const char *journal; /* says what the folder holds that a later run can use */
    const char *probe;   /* for trial writes */
    const char *lock_path;
    int lock;
    rs_commit_guard *guard;
    bool replaces;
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

/* Moves the checkpoint, whose files are synced, into place. */
rs_status rs_commit_finish(rs_commit *commit, rs_error *err);

/* Whether the folder and its journal will outlive the arena, for a later run to go on from. */
bool rs_commit_keeps_work(const rs_commit *commit);

#endif
