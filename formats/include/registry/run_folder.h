/* A run's folder, in which a trainer keeps its checkpoints as checkpoint-<step>. */
#ifndef RS_REGISTRY_RUN_FOLDER_H
#define RS_REGISTRY_RUN_FOLDER_H

#include "store/file.h"

#define RS_CHECKPOINT_PREFIX "checkpoint-"
#define RS_MAX_STEP_DIGITS 18 /* fits an int64_t */

/* A file or folder named checkpoint-<step><suffix>. */
typedef struct rs_run_entry {
    int64_t step;
    const char *name;
    const char *path;
    const char *suffix; /* "" for a finished checkpoint */
} rs_run_entry;

typedef RS_ARRAY(rs_run_entry) rs_run_entries;

/* Selects from `names`, the listing of `folder`, either the entries with a suffix or those without,
 * highest step first. The entries borrow the names. */
rs_status rs_run_folder_scan(rs_run_entries *out, const char *folder, const rs_names *names,
                             bool with_suffix, rs_arena *arena, rs_error *err);
/* Those without a suffix, less any that a commit in a bucket has not finished. */
rs_status rs_run_folder_scan_finished(rs_run_entries *out, const char *folder,
                                      const rs_names *names, rs_disk *disk, rs_arena *arena,
                                      rs_error *err);
/* For RS_SORT on entries. */
int rs_by_step_descending(const void *left, const void *right);

typedef struct rs_run_query {
    const char *folder;
    size_t count; /* how many of the newest saves are wanted; their order must be beyond doubt */
    const struct rs_open_options *options; /* for a save whose name does not tell its step */
    rs_disk *disk;
} rs_run_query;

/* The saves in a folder, highest step first: its checkpoint-N, or else the folders in which any
 * framework keeps its steps, such as global_step100, or else its named saves. */
rs_status rs_run_folder_saves(rs_run_entries *out, const rs_run_query *query, rs_arena *arena,
                              rs_error *err);
/* The saves that a job has named in its own way, such as epoch=1-step=20.ckpt. A bare number, as in
 * model_20.pt, may be a rank, so it counts only in what the user has said to be a run folder. */
rs_status rs_run_folder_named_saves(rs_run_entries *out, const rs_run_query *query,
                                    const rs_names *names, bool takes_bare_numbers, rs_arena *arena,
                                    rs_error *err);

/* Removes what a killed save has left, or with `removes_it` the save itself. Without that, work
 * stays that a live run has locked, or that has a journal from which a conversion can go on. */
rs_status rs_run_folder_discard(const char *save, bool removes_it, rs_disk *disk, rs_error *err);

#endif
