/* Adam's step count, for a format that stores it in place of beta powers. */
#ifndef RS_CHECKPOINT_ADAM_STEPS_H
#define RS_CHECKPOINT_ADAM_STEPS_H

#include "checkpoint/plan.h"

/* Gives the one count of all parameters, and records a loss if the source's powers differ. */
rs_status rs_plan_adam_steps(int64_t *out, rs_plan *target, rs_error *err);

#endif
