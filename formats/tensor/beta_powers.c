#include "tensor/beta_powers.h"

#include <math.h>

/* The optimizer multiplies by it in fp32. */
static float beta_of(const rs_run_state *run, int slot) {
    return (float)(slot == RS_BETA1_POW ? run->beta1 : run->beta2);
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

static bool has_other_powers(const rs_param *param, const rs_run_state *run, int64_t steps) {
    for (int slot = RS_BETA1_POW; slot <= RS_BETA2_POW; slot++) {
        double expected = pow(beta_of(run, slot), (double)steps + 1);
        /* The correction is 1 - power, and each factor of the stored power was rounded. */
        double tolerance = 1e-6 * (1 - expected) + 0x1p-23 * ((double)steps + 1) * expected;
        if (rs_param_has(param, slot) && !isnan(expected) &&
            !(fabs(stored_power(param, slot) - expected) <= tolerance))
            return true;
    }
    return false;
}

const rs_param *rs_param_with_other_powers(const rs_model *model, const rs_run_state *run,
                                           int64_t steps) {
    RS_EACH (param, model->params)
        if (has_other_powers(param, run, steps))
            return param;
    return NULL;
}

int64_t rs_param_adam_steps(const rs_param *param, const rs_run_state *run, int64_t usual) {
    if (!has_other_powers(param, run, usual))
        return usual;
    /* The second power is tried first, since it is the last to underflow. */
    for (int slot = RS_BETA2_POW; slot >= RS_BETA1_POW; slot--) {
        double beta = beta_of(run, slot);
        double steps = round(log(stored_power(param, slot)) / log(beta)) - 1;
        if (steps >= 0 && steps <= (double)run->step &&
            !has_other_powers(param, run, (int64_t)steps))
            return (int64_t)steps;
    }
    return RS_UNKNOWN;
}

int64_t rs_adam_steps(const rs_model *model, const rs_run_state *run) {
    int64_t recorded = rs_run_optimizer_step(run);
    const rs_param *param = rs_param_with_other_powers(model, run, recorded);
    int64_t steps = param ? rs_param_adam_steps(param, run, recorded) : RS_UNKNOWN;
    if (steps != RS_UNKNOWN && !rs_param_with_other_powers(model, run, steps))
        return steps;
    return recorded;
}
