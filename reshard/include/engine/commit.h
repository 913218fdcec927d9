/* Making a checkpoint appear all at once. It is written in DST.partial/new, and renamed to DST
 * when it is durable, so a killed run leaves DST absent or as it was. */
#ifndef RS_ENGINE_COMMIT_H
#define RS_ENGINE_COMMIT_H

#include "io/file.h"
#include "layout/catalog.h"

typedef struct rs_commit {
    rs_disk *disk;
    rs_arena *arena;
    const char *destination;
    const char *parent; /* of the destination */
    const char *partial;
    const char *folder;  /* where to write */
    const char *old;     /* where a replaced checkpoint waits for its removal */
    const char *journal; /* says what the folder holds that a later run can use */
    const char *lock_path;
    int lock;
    bool replaces;
    bool keeps_work; /* the folder and the journal outlive the arena */
} rs_commit;

/* Refuses a destination that is, holds or lies inside `source` (which may be NULL), and one that
 * exists, unless `replaces` is set and it is a checkpoint. Changes nothing. */
rs_status rs_commit_check(const char *destination, const char *source, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err);

/* Only makes the names, which is all that a process needs to write into another's commit. */
rs_status rs_commit_name(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                         rs_arena *arena, rs_error *err);

/* Claims the destination. Freeing the arena removes whatever is left of DST.partial. */
rs_status rs_commit_begin(rs_commit **out, const char *destination, bool replaces, rs_disk *disk,
                          rs_arena *arena, rs_error *err);

/* Discards what an earlier run wrote, and makes the folder, empty. */
rs_status rs_commit_start_over(rs_commit *commit, rs_error *err);

/* Refuses a destination with files that the source reaches through links. Changes nothing. */
rs_status rs_commit_check_links(const char *destination, const rs_catalog *source, rs_disk *disk,
                                rs_arena *arena, rs_error *err);

/* Refuses to begin on `bytes` of new files that the folder has no room for. */
rs_status rs_commit_check_space(const rs_commit *commit, uint64_t bytes, rs_error *err);

/* Moves the folder, whose files are synced, into place; or only its file `only`, if not NULL. */
rs_status rs_commit_finish(rs_commit *commit, const char *only, rs_error *err);

#endif
