/* Adam's step count, for a format that stores it in place of beta powers. */
#ifndef RS_CHECKPOINT_ADAM_STEPS_H
#define RS_CHECKPOINT_ADAM_STEPS_H

#include "checkpoint/plan.h"

/* Gives the usual count. Parameters whose powers give another get it in run.parameter_steps, if the
 * target has a count for each; otherwise that is a loss. */
rs_status rs_plan_adam_steps(int64_t *out, rs_plan *target, bool has_count_for_each, rs_error *err);

#endif
