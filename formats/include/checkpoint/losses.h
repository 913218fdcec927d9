/* Carry it, or refuse. State beside the parameters and their slots is declared by its reader, and
 * a target that cannot hold it is refused unless --drop names it. */
#ifndef RS_CHECKPOINT_LOSSES_H
#define RS_CHECKPOINT_LOSSES_H

#include "checkpoint/format.h"

/* Names for --drop that several formats share. */
#define RS_STATE_OPTIMIZER "optimizer"
#define RS_STATE_ADAPTERS "adapters"
#define RS_STATE_FILES "files"
#define RS_STATE_HEADS "heads" /* in a load: the number of attention heads */
#define RS_STATE_OTHER_WEIGHTS "other-weights"
/* These are parts of the optimizer, so dropping it drops them. */
#define RS_STATE_STEP_COUNTS "step-counts"
#define RS_STATE_ALGORITHM "algorithm"
#define RS_STATE_QUANTISED_MOMENTS "quantised-moments"

/* Declares state of a source, and describes it in a phrase such as "the data loader's position in
 * data.pt". A name may be declared several times; it is then kept only where all of it is. */
rs_status rs_metadata_declare(rs_metadata *metadata, rs_extra_state state, rs_error *err,
                              const char *what, ...) RS_PRINTF(4);
/* The first state of that name, or NULL. */
const rs_extra_state *rs_metadata_state(const rs_metadata *metadata, const char *name);

/* Whether --drop names it. */
bool rs_request_drops(const rs_request *request, const char *name);

/* Whether a writer is to store the state of that name. For state that is per rank, the target's
 * degrees must be final. A name that the source does not declare is kept, unless it is dropped or
 * only weights are wanted. */
bool rs_plan_keeps(const rs_plan *target, const char *name);
/* Whether the source's format and degrees are the target's. */
bool rs_plan_has_same_ranks(const rs_plan *target);

/* Records that the target goes without some state, described in a phrase. The writer goes on, and
 * the plan is refused at its end unless --drop has the name. Asking for weights only does not
 * accept this loss, so call it for training state only if the target has any. */
rs_status rs_plan_lose(rs_plan *target, const char *name, rs_error *err, const char *what, ...)
    RS_PRINTF(4);
/* In a format that holds any state, declares again what is kept, for the conversion after this. */
rs_status rs_plan_pass_on_state(rs_plan *target, rs_error *err);
/* Ends a plan: adds the declared state that is not kept to the losses, and refuses those that were
 * not accepted, all in one message. */
rs_status rs_plan_check_losses(rs_plan *target, rs_error *err);
/* Only the second step, for losses that are found after the plan has ended. */
rs_status rs_plan_refuse_losses(rs_plan *target, rs_error *err);

enum {
    RS_SETTING_LR = 1 << 0, /* the current rate, or the peak */
    RS_SETTING_BETAS = 1 << 1,
    RS_SETTING_EPSILON = 1 << 2,
    RS_SETTING_WEIGHT_DECAY = 1 << 3,
};

/* Refuses a target whose run state lacks any of these, and says how to give them. */
rs_status rs_plan_require_settings(const rs_plan *target, unsigned settings, rs_error *err);

/* The declared state as a member of a description, and back. */
void rs_extra_states_to_json(rs_json_writer *json, const char *key, const rs_metadata *metadata);
rs_status rs_extra_states_from_json(rs_metadata *metadata, const json_object *json, rs_error *err);

#endif
