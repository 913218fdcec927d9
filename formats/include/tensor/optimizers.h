/* A run's optimizers. run.groups lists the groups of all of them, and run.optimizers has an entry
 * {"kind", "groups", "instance"} for each: its algorithm, the indices of its groups, and which of
 * the job's optimizer objects holds it. One object may hold Muon's groups beside Adam's. */
#ifndef RS_TENSOR_OPTIMIZERS_H
#define RS_TENSOR_OPTIMIZERS_H

#include "tensor/model.h"
#include "tensor/run_state.h"

#define RS_ADAM "adam" /* with either kind of weight decay */
#define RS_ADAM_MINI "adamw_mini"
#define RS_MUON "muon"
#define RS_SGD "sgd"
#define RS_ADAFACTOR "adafactor"
#define RS_OTHER_OPTIMIZER "other"

/* Appends an optimizer, and its `groups`: a list as in run.groups, or NULL for a job that records
 * none. With a NULL `kind`, each group's settings tell it. The run's rate, betas, epsilon and
 * decay are taken anew from all its groups. The JSON must outlive the run. */
rs_status rs_run_add_optimizer(rs_run_state *run, const char *kind, size_t instance,
                               const json_object *groups, rs_arena *arena, rs_error *err);

/* Once the slots are known, corrects the kinds that settings do not tell apart: an Adam without
 * "eps" from Lion, and Adamax from RAdam. */
rs_status rs_run_refine_optimizers(rs_run_state *run, const rs_model *model, rs_arena *arena,
                                   rs_error *err);

const char *rs_run_group_kind(const rs_run_state *run, size_t group);
size_t rs_run_group_instance(const rs_run_state *run, size_t group);
bool rs_run_has_optimizer(const rs_run_state *run, const char *kind);

/* The count behind one parameter's bias correction, given that of the others. */
int64_t rs_run_parameter_step(const rs_run_state *run, const char *name, int64_t usual);

#endif
