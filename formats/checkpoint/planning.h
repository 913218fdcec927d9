/* What plan_shards.c needs of plan_topology.c. */
#ifndef RS_CHECKPOINT_PLANNING_H
#define RS_CHECKPOINT_PLANNING_H

#include "checkpoint/format.h"

/* Makes the layout's recipes, and refuses a topology that they or the format do not allow. */
rs_status rs_check_layout(rs_layout *layout, const rs_model *model, const rs_format *format,
                          rs_arena *arena, rs_error *err);
/* The same for a target, with the degrees that would do. */
rs_status rs_check_or_suggest(rs_plan *target, const rs_format *format, rs_error *err);
/* As rs_plan_check_size, before the recipes are cut into shards. */
rs_status rs_plan_check_recipes(const rs_plan *target, rs_error *err);

#endif
