#include "step.h"

#include "log/profile.h"
#include "optimizer.h"

#include <math.h>

rs_status rs_stepper_init(rs_stepper *stepper, int64_t steps_taken, rs_error *err) {
    stepper->network = stepper->runner.network;
    void *squares;
    RS_TRY(rs_state_allocate(&squares, stepper->network->state, RS_FOR_ACTIVATIONS, sizeof(double),
                             err));
    stepper->squares = squares;
    return rs_runner_init(&stepper->runner, steps_taken, err);
}

/* The step's one wait for the device. */
static rs_outcome total_outcome(const rs_stepper *stepper, rs_batch batch) {
    const rs_state *state = stepper->network->state;
    double sums[2] = {0};
    if (state->grid->tp->rank == 0)
        state->device->download(state->device, &sums[0], stepper->network->loss, sizeof(double));
    state->device->download(state->device, &sums[1], stepper->squares, sizeof(double));
    rs_all_reduce(state->grid->world, rs_dense(sums, RS_F64, 1, RS_COUNT(sums)));
    return (rs_outcome){sums[0] / (double)(batch.samples * stepper->network->sequence_length),
                        sqrt(sums[1]) * state->gradient_scale};
}

rs_status rs_stepper_run(rs_outcome *out, rs_stepper *stepper, rs_batch batch, rs_error *err) {
    const rs_state *state = stepper->network->state;
    rs_device *device = state->device;
    device->zero(device, stepper->network->loss, sizeof(double));
    device->zero(device, stepper->squares, sizeof(double));
    rs_status status = rs_runner_run(&stepper->runner, batch, err);
    rs_sharding_reduce_gradients(state);
    double begin = rs_profile_clock(state->profile);
    rs_optimizer_sum_squares(stepper->squares, state);
    *out = total_outcome(stepper, batch);
    rs_profile_add(state->profile, "broadcast_final_loss", begin);
    RS_TRY(
        rs_agree(state->grid->world, status == RS_OK ? device->finish(device, err) : status, err));
    if (!isfinite(out->loss) || !isfinite(out->gradient_norm))
        return rs_fail(err, RS_EUSAGE,
                       "step %" PRIu64 " has the loss %g and the gradient norm %g, and was not "
                       "applied; resume from an earlier checkpoint with a lower --lr",
                       batch.step + 1, out->loss, out->gradient_norm);
    return RS_OK;
}
