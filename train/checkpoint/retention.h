/* What --keep may delete. A run's folder has a list of the saves that lead to its newest, each with
 * a hash of its files. Nothing is deleted that is not on that list, or no longer has that hash.
 * Only the first rank changes it. */
#ifndef RS_TRAIN_CHECKPOINT_RETENTION_H
#define RS_TRAIN_CHECKPOINT_RETENTION_H

#include "checkpoint/run_folder.h"
#include "options.h"

/* For a run that starts from the folder's checkpoint of `step`, or from none of them if that is -1.
 * Forgets the saves that do not lead to it. */
rs_status rs_retention_start(const rs_run_folder *folder, int64_t step, rs_error *err);
/* Adds the finished save at `path` to the list, and renames it to checkpoint-<step>. */
rs_status rs_retention_publish(const rs_run_folder *folder, const char *path, int64_t step,
                               const rs_train_options *options, rs_error *err);
/* Whether the list has the save of `step` as made with --sync-save. The save itself does not say,
 * since its bytes must not depend on that. */
rs_status rs_retention_is_sync(bool *out, const rs_run_folder *folder, int64_t step, rs_error *err);
/* Of the saves in `format` before `step`, keeps the newest `keep` that are undamaged and deletes
 * the older ones. Adds a remark for each save that it skips because it has changed. */
rs_status rs_retention_prune(rs_names *remarks, const rs_run_folder *folder, int64_t step,
                             const char *format, int64_t keep, rs_error *err);

#endif
