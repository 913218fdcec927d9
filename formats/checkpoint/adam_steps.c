#include "checkpoint/adam_steps.h"

#include "checkpoint/losses.h"
#include "tensor/beta_powers.h"

/* Leaves *other at a parameter whose powers are those of no count, or sets it to NULL. */
static rs_status list_own_counts(const rs_param **other, rs_plan *target, int64_t usual,
                                 rs_error *err) {
    rs_run_state *run = &target->metadata.run;
    rs_json_writer json = {.arena = target->metadata.arena};
    rs_json_begin_object(&json, NULL);
    RS_EACH (param, target->source->model.params) {
        int64_t steps = rs_param_adam_steps(param, run, usual);
        *other = param;
        if (steps == RS_UNKNOWN)
            return RS_OK;
        if (steps != usual)
            rs_json_put_integer(&json, param->name, steps);
    }
    rs_json_end_object(&json);
    *other = NULL;
    return rs_json_tree(&run->parameter_steps, &json, err);
}

rs_status rs_plan_adam_steps(int64_t *out, rs_plan *target, bool has_count_for_each,
                             rs_error *err) {
    const rs_model *model = &target->source->model;
    const rs_run_state *run = &target->metadata.run; /* with the betas of --settings */
    *out = rs_adam_steps(model, run);
    const rs_param *other = rs_param_with_other_powers(model, run, *out);
    if (other && has_count_for_each && !rs_request_drops(target->request, RS_STATE_STEP_COUNTS))
        RS_TRY(list_own_counts(&other, target, *out, err));
    if (!other)
        return RS_OK;
    return rs_plan_lose(target, RS_STATE_STEP_COUNTS, err,
                        "Adam's bias correction of '%s', whose beta powers are not those of "
                        "%" PRId64
                        " steps with betas %g and %g; %s gets one count for all parameters",
                        other->name, *out, run->beta1, run->beta2, target->metadata.format);
}
