/* A run's folder, in which a trainer keeps its checkpoints as checkpoint-<step>. */
#ifndef RS_REGISTRY_RUN_FOLDER_H
#define RS_REGISTRY_RUN_FOLDER_H

#include "store/file.h"
#include "tensor/notes.h"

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

struct rs_open_options;

/* At least `count` saves of a folder, newest first: its checkpoint-N, or else the folders in which
 * any framework keeps its steps, such as global_step100, or else its named saves. Refuses if the
 * first `count` are in doubt. The entries are in the notes' arena. */
rs_status rs_run_folder_newest(rs_run_entries *out, rs_notes *notes, const char *folder,
                               size_t count, const struct rs_open_options *options, rs_disk *disk,
                               rs_error *err);

/* Removes what a killed save has left, or with `removes_it` the save itself. Without that, work
 * stays that a live run has locked, or that has a journal from which a conversion can go on. */
rs_status rs_run_folder_discard(const char *save, bool removes_it, rs_disk *disk, rs_error *err);

#endif
