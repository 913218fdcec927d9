/* The steps of planning that are the same for every format. */
#ifndef RS_ENGINE_PLAN_H
#define RS_ENGINE_PLAN_H

#include "checkpoint/format.h"

/* Before the layout. */

/* Gives the target the source's parameters and run state, less or cast as requested. */
rs_status rs_plan_slots(rs_plan *target, rs_error *err);
/* Drops the adapters from a target that cannot hold them, as a loss. */
rs_status rs_plan_adapters(rs_plan *target, rs_error *err);
/* Refuses a --like that is not of the target's model. */
rs_status rs_plan_like(const rs_plan *target, rs_error *err);

/* Runs the format's plan_layout, and says what the layout makes of the request and the source. */
rs_status rs_plan_layout(rs_plan *target, rs_error *err);
/* Takes away an average that the format cannot hold, and refuses reduced slots that it cannot. */
rs_status rs_plan_optional_slots(rs_plan *target, rs_error *err);
/* Refuses a layout in which reduced slots would not be exact. */
rs_status rs_plan_check_reduced_slots(const rs_plan *target, rs_error *err);

/* After the files: lists the operations that give the stored values, and refuses optimizer state
 * that one of them makes untrue. */
struct rs_conversion;
rs_status rs_plan_list_computed(struct rs_conversion *conversion, rs_error *err);

#endif
