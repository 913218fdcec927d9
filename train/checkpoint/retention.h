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
/* Lists the finished save at `path`, and then gives it its name. */
rs_status rs_retention_publish(const rs_run_folder *folder, const char *path, int64_t step,
                               const rs_train_options *options, rs_error *err);
/* Whether the list has the save of `step` as made with --sync-save. The save itself does not say,
 * since its bytes must not depend on that. */
rs_status rs_retention_is_sync(bool *out, const rs_run_folder *folder, int64_t step, rs_error *err);
/* Among the saves in that format before `step`, which training has gone on from, deletes those that
 * are older than `keep` whole ones. Gives a line for each that it leaves to the user. */
rs_status rs_retention_prune(rs_names *remarks, const rs_run_folder *folder, int64_t step,
                             const char *format, int64_t keep, rs_error *err);

#endif
