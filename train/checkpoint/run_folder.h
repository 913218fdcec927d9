/* The folder of a run. Only the first rank calls these. */
#ifndef RS_TRAIN_CHECKPOINT_RUN_FOLDER_H
#define RS_TRAIN_CHECKPOINT_RUN_FOLDER_H

#include "io/file.h"

/* Of the native checkpoint from which a save in another format is made. */
#define RS_SAVING_SUFFIX ".saving"

/* Makes the folder, keeps other runs out for as long as the arena lasts, and removes what a killed
 * run left unfinished. Gives the highest step that a checkpoint there is named for, or -1. */
rs_status rs_run_folder_claim(int64_t *highest_step, const char *folder, rs_arena *arena,
                              rs_error *err);
rs_status rs_checkpoint_path(const char **out, const char *folder, int64_t step, rs_arena *arena,
                             rs_error *err);
/* Deletes all but the newest `keep` of the checkpoints up to `step`. */
rs_status rs_run_folder_prune(const char *folder, int64_t step, int64_t keep, rs_disk *disk,
                              rs_arena *arena, rs_error *err);

#endif
