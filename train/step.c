#include "step.h"

#include "exact.h"
#include "log/profile.h"

#include <math.h>

rs_status rs_stepper_init(rs_stepper *stepper, const rs_model *model, int64_t steps_taken,
                          rs_error *err) {
    RS_TRY(rs_norms_init(&stepper->norms, stepper->runner.network->state, model, err));
    return rs_runner_init(&stepper->runner, steps_taken, err);
}

/* Every tensor-parallel rank has the same loss, so only the first adds it. */
static double summed_loss(const rs_network *network) {
    const rs_state *state = network->state;
    double loss = 0;
    if (state->grid->tp->rank == 0)
        state->device->download(state->device, &loss, network->loss, sizeof loss);
    rs_all_reduce(state->grid->world, rs_dense(&loss, RS_F64, 1, 1));
    return loss;
}

rs_status rs_stepper_evaluate(double *loss, rs_stepper *stepper, const rs_data *data,
                              rs_error *err) {
    const rs_network *network = stepper->runner.network;
    rs_device *device = network->state->device;
    device->zero(device, network->loss, sizeof(double));
    rs_profiler *profile = network->state->profile;
    network->state->profile = NULL; /* its timers are those of steps */
    rs_status status = rs_runner_evaluate(&stepper->runner, data, err);
    network->state->profile = profile;
    *loss = summed_loss(network) / (double)(data->samples * data->sequence_length);
    return rs_agree(network->state->grid->world,
                    status == RS_OK ? device->finish(device, err) : status, err);
}

rs_status rs_stepper_run(rs_step_result *out, rs_stepper *stepper, rs_global_batch batch,
                         rs_error *err) {
    const rs_network *network = stepper->runner.network;
    const rs_state *state = network->state;
    rs_device *device = state->device;
    uint64_t tokens = batch.samples * network->sequence_length;
    device->zero(device, network->loss, sizeof(double));
    rs_exact_begin_step(state, tokens);
    rs_status status = rs_runner_run(&stepper->runner, batch, err);
    rs_sharding_reduce_gradients(state);
    double begin = rs_profile_clock(state->profile);
    rs_norms_measure(&stepper->norms);
    double loss = summed_loss(network);
    *out = (rs_step_result){.loss = loss / (double)tokens, .gradient_norm = stepper->norms.global};
    rs_profile_add(state->profile, "broadcast_final_loss", begin);
    RS_TRY(
        rs_agree(state->grid->world, status == RS_OK ? device->finish(device, err) : status, err));
    if (!isfinite(out->loss) || !isfinite(out->gradient_norm))
        return rs_fail(err, RS_EUSAGE,
                       "step %" PRIu64 " has the loss %g and the gradient norm %g, and was not "
                       "applied; resume from an earlier checkpoint with a lower --lr",
                       batch.step + 1, out->loss, out->gradient_norm);
    return rs_exact_check_loss(state, loss, err);
}
