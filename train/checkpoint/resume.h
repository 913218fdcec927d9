/* Checks that a resumed run continues as the original would have, and takes its settings. */
#ifndef RS_TRAIN_CHECKPOINT_RESUME_H
#define RS_TRAIN_CHECKPOINT_RESUME_H

#include "checkpoint/load.h"
#include "checkpoint/progress.h"
#include "data.h"

/* Takes the options that were not given from the checkpoint, resolves them, and gives the counts
 * to continue from. Refuses what would have to be guessed, and adds a notice for what was changed.
 */
rs_status rs_resume_plan(rs_counts *out, rs_train_options *options, const rs_topology *topology,
                         const rs_start *start, rs_arena *arena, rs_error *err);

/* Refuses a start that loses state which --drop does not name, all in one message. `done` describes
 * the checkpoint's data. */
rs_status rs_start_check_losses(const rs_start *start, rs_train_options *options, rs_counts done,
                                const rs_data *data, rs_arena *arena, rs_error *err);

#endif
