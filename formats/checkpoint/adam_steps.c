#include "checkpoint/adam_steps.h"

#include "checkpoint/losses.h"
#include "tensor/beta_powers.h"

rs_status rs_plan_adam_steps(int64_t *out, rs_plan *target, rs_error *err) {
    const rs_model *model = &target->source->model;
    const rs_run_state *run = &target->metadata.run; /* with the betas of --settings */
    *out = rs_adam_steps(model, run);
    const rs_param *other = rs_param_with_other_powers(model, run, *out);
    if (!other)
        return RS_OK;
    return rs_plan_lose(target, RS_STATE_ADAM_STEPS, err,
                        "Adam's bias correction of '%s', whose beta powers are not those of "
                        "%" PRId64
                        " steps with betas %g and %g; %s gets one count for all parameters",
                        other->name, *out, run->beta1, run->beta2, target->metadata.format);
}
