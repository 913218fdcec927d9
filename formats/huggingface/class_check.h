/* Whether an export will load whole in the class that its config names. */
#ifndef RS_HUGGINGFACE_CLASS_CHECK_H
#define RS_HUGGINGFACE_CLASS_CHECK_H

#include "checkpoint/plan.h"

/* Refuses a target that lacks a tensor of the class, or has one in another shape. Tensors that the
 * class lacks are dropped, as a loss. */
rs_status rs_check_class(rs_plan *target, rs_arena *scratch, rs_error *err);

/* The same for a model_type without a family, as far as names and the config's sizes tell. */
rs_status rs_check_unknown_class(const rs_plan *target, rs_arena *scratch, rs_error *err);

/* The rows of a classifier's head. */
uint64_t rs_label_count(const json_object *config);

#endif
