/* What writers need of a target's config.json, beside rs_plan_config. */
#ifndef RS_CHECKPOINT_CONFIG_H
#define RS_CHECKPOINT_CONFIG_H

#include "checkpoint/plan.h"

/* The word for the weights' type, or NULL if they are quantised and the config's word stands. */
const char *rs_config_dtype(const rs_model *model);

/* The source's config.json, if it is the model's config and the target is of the same PyTorch
 * format. Such a file is copied, not translated. Gives NULL otherwise. */
rs_status rs_plan_own_config(rs_file **out, const rs_plan *target, rs_error *err);

#endif
