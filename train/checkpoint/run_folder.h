/* Changes to the folder of a run. Only the first rank calls these. */
#ifndef RS_TRAIN_CHECKPOINT_RUN_FOLDER_H
#define RS_TRAIN_CHECKPOINT_RUN_FOLDER_H

#include "registry/run_folder.h"
#include "store/folder.h"

/* The list of saves that checkpoint/retention.h describes. */
#define RS_SAVE_LIST_NAME "reshard-saves.json"

typedef struct rs_run_folder {
    const char *path;
    rs_disk *disk;
    rs_arena *arena; /* owns what the functions below give */
} rs_run_folder;

/* Makes the folder, checks that it is writable, and locks it until the arena is freed. */
rs_status rs_run_folder_lock(const rs_run_folder *folder, rs_error *err);
/* Gives the entries without a suffix, newest first. */
rs_status rs_run_folder_list(rs_run_entries *out, const rs_run_folder *folder, rs_error *err);
rs_status rs_checkpoint_path(const char **out, const rs_run_folder *folder, int64_t step,
                             rs_error *err);
/* Where that checkpoint is written, until rs_retention_publish. In a bucket, which has no renames,
 * that is its final path. Does not use the disk. */
rs_status rs_unpublished_path(const char **out, const rs_run_folder *folder, int64_t step,
                              rs_error *err);
/* The run's folder, or for one in a bucket, reshard-logs/BUCKET/KEY, which it makes. */
rs_status rs_run_folder_of_logs(const char **out, const char *folder, rs_arena *arena,
                                rs_error *err);

/* Removes what a killed run left unfinished, unless it is `source`, which may be NULL. */
rs_status rs_run_folder_tidy(const rs_run_folder *folder, const char *source, rs_error *err);
/* Moves the checkpoints from `first_step` to `last_step` into a new subfolder, with a copy of the
 * metrics. Gives that folder, or NULL if there are none. */
rs_status rs_run_folder_set_aside(const char **aside, const rs_run_folder *folder,
                                  int64_t first_step, int64_t last_step, rs_error *err);
rs_status rs_run_folder_delete(const rs_run_folder *folder, const char *checkpoint, rs_error *err);
/* Writes a small file whole or not at all. */
rs_status rs_run_folder_write(const rs_run_folder *folder, const char *name, const char *bytes,
                              uint64_t size, rs_error *err);

#endif
