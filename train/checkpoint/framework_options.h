/* The trainer's options, as far as another framework's checkpoint records them. */
#ifndef RS_TRAIN_CHECKPOINT_FRAMEWORK_OPTIONS_H
#define RS_TRAIN_CHECKPOINT_FRAMEWORK_OPTIONS_H

#include "checkpoint/opened.h"

/* Writes them into an open object, keyed by flag. A later member overrides an earlier one. */
void rs_framework_options(rs_json_writer *json, const rs_opened *checkpoint);
/* Describes a setting of the parameter groups that the trainer's AdamW lacks, or gives NULL. */
const char *rs_unsupported_param_groups(const rs_opened *checkpoint);
/* Whether the job saved after each epoch, which no option of the trainer expresses. */
bool rs_saves_by_epoch(const rs_run_state *run);

#endif
