#include "checkpoint/beta_powers.h"

#include <math.h>

/* The job's, which the options may override for the steps to come. Paddle keeps it in fp32. */
static float beta_of(const rs_run_state *run, const rs_train_options *o, int slot) {
    double recorded = slot == RS_BETA1_POW ? run->beta1 : run->beta2;
    double given = slot == RS_BETA1_POW ? o->beta1 : o->beta2;
    return (float)(isnan(recorded) ? given : recorded);
}

/* NaN for a type that no Adam keeps its powers in. */
static double stored_power(const rs_param *param, int slot) {
    float narrow;
    double wide;
    memcpy(&narrow, &param->slots[slot].bits, sizeof narrow);
    memcpy(&wide, &param->slots[slot].bits, sizeof wide);
    rs_dtype dtype = param->slots[slot].dtype;
    return dtype == RS_F32 ? narrow : dtype == RS_F64 ? wide : NAN;
}

const rs_param *rs_param_with_other_powers(const rs_metadata *checkpoint,
                                           const rs_train_options *options, int64_t steps) {
    for (int slot = RS_BETA1_POW; slot <= RS_BETA2_POW; slot++) {
        double expected = pow(beta_of(&checkpoint->run, options, slot), (double)steps + 1);
        /* The correction is 1 - power, and each factor of the stored power was rounded. */
        double tolerance = 1e-6 * (1 - expected) + 0x1p-23 * ((double)steps + 1) * expected;
        RS_EACH (param, checkpoint->model.params)
            if (rs_param_has(param, slot) &&
                !(fabs(stored_power(param, slot) - expected) <= tolerance))
                return param;
    }
    return NULL;
}

int64_t rs_adam_steps(const rs_metadata *checkpoint, const rs_train_options *options,
                      rs_counts recorded) {
    const rs_param *param = rs_param_with_other_powers(checkpoint, options, recorded.adam_steps);
    /* The second power is tried first, since it is the last to underflow. */
    for (int slot = RS_BETA2_POW; param && slot >= RS_BETA1_POW; slot--) {
        double beta = beta_of(&checkpoint->run, options, slot);
        double steps = round(log(stored_power(param, slot)) / log(beta)) - 1;
        if (steps >= 0 && steps <= (double)recorded.steps &&
            !rs_param_with_other_powers(checkpoint, options, (int64_t)steps))
            return (int64_t)steps;
    }
    return recorded.adam_steps;
}
