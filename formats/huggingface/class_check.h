/* Whether an export will load whole in the class that its config names. */
#ifndef RS_HUGGINGFACE_CLASS_CHECK_H
#define RS_HUGGINGFACE_CLASS_CHECK_H

#include "checkpoint/plan.h"

#define RS_EXTRA_TENSORS "extra-tensors"

/* Refuses a target that lacks a tensor of the class, or has one in another shape. Tensors that the
 * class lacks are dropped, as a loss. */
rs_status rs_check_class(rs_plan *target, rs_arena *scratch, rs_error *err);

/* For a class in family/classes.h: removes the wrappers that its names show to be none of its own,
 * drops the modules that it lacks, and refuses missing modules, misnamed tensors and wrong sizes.
 */
rs_status rs_check_listed_class(rs_plan *target, rs_arena *scratch, rs_error *err);

/* For any model without a family: checks the conventions that all classes share. */
rs_status rs_check_unknown_class(const rs_plan *target, rs_arena *scratch, rs_error *err);

#endif
