#include "step.h"

#include "optimizer.h"

#include <math.h>

rs_status rs_stepper_init(rs_stepper *stepper, const rs_network *network, const rs_data *data,
                          rs_error *err) {
    rs_state *state = network->state;
    uint64_t rows = network->max_sequences * network->sequence_length;
    void *squares;
    RS_TRY(rs_state_allocate(&squares, state, RS_FOR_ACTIVATIONS, sizeof(double), err));
    *stepper = (rs_stepper){network, data, .squares = squares};
    RS_NEW(stepper->inputs, rows, state->arena, err);
    RS_NEW(stepper->targets, rows, state->arena, err);
    RS_TRY(rs_micro_batch_init(&stepper->pass, network, 0, err));
    return rs_state_allocate(&stepper->pass.d_stream, state, RS_FOR_ACTIVATIONS,
                             rs_message_bytes(network, rows), err);
}

/* The first sample of a data rank's share of the batch. */
static uint64_t share_start(const rs_grid *grid, rs_batch batch, int data_rank) {
    return batch.samples * data_rank / grid->data_ranks;
}

/* Makes the pass ready for this rank's micro-batch `index`. After a failure it can still be run,
 * which the other ranks count on. */
static rs_status load_pass(rs_micro_batch *pass, const rs_stepper *stepper, rs_batch batch,
                           uint64_t index, rs_error *err) {
    const rs_network *network = stepper->network;
    const rs_grid *grid = network->state->grid;
    rs_device *device = network->state->device;
    uint64_t end = share_start(grid, batch, grid->data_rank + 1);
    uint64_t first =
        rs_min(share_start(grid, batch, grid->data_rank) + index * network->max_sequences, end);
    uint64_t count = rs_min(network->max_sequences, end - first);
    pass->rows = count * network->sequence_length;
    pass->first_row = first * network->sequence_length;
    pass->step = batch.step;
    pass->loss_scale = (float)(1 / (double)(batch.samples * network->sequence_length));
    RS_TRY(rs_data_read(stepper->inputs, stepper->targets, stepper->data, batch.position + first,
                        count, err));
    device->upload(device, pass->inputs, stepper->inputs, pass->rows * sizeof *pass->inputs);
    device->upload(device, pass->targets, stepper->targets, pass->rows * sizeof *pass->targets);
    return RS_OK;
}

static rs_status run_passes(rs_stepper *stepper, rs_batch batch, rs_error *err) {
    const rs_network *network = stepper->network;
    uint64_t largest_share = rs_divide_up(batch.samples, network->state->grid->data_ranks);
    rs_status status = RS_OK;
    for (uint64_t i = 0; i < rs_divide_up(largest_share, network->max_sequences); i++) {
        if (status == RS_OK)
            status = load_pass(&stepper->pass, stepper, batch, i, err);
        if (status != RS_OK)
            stepper->pass.rows = 0;
        rs_network_forward(network, &stepper->pass);
        rs_network_backward(network, &stepper->pass);
    }
    return status;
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
                        sqrt(sums[1])};
}

rs_status rs_stepper_run(rs_outcome *out, rs_stepper *stepper, rs_batch batch, rs_error *err) {
    const rs_state *state = stepper->network->state;
    rs_device *device = state->device;
    device->zero(device, stepper->network->loss, sizeof(double));
    device->zero(device, stepper->squares, sizeof(double));
    rs_sharding_clear_gradients(state);
    rs_status status = run_passes(stepper, batch, err);
    rs_sharding_reduce_gradients(state);
    rs_optimizer_sum_squares(stepper->squares, state);
    *out = total_outcome(stepper, batch);
    RS_TRY(
        rs_agree(state->grid->world, status == RS_OK ? device->finish(device, err) : status, err));
    if (!isfinite(out->loss) || !isfinite(out->gradient_norm))
        return rs_fail(err, RS_EUSAGE,
                       "step %" PRIu64 " has the loss %g and the gradient norm %g, and was not "
                       "applied; resume from an earlier checkpoint with a lower --lr",
                       batch.step + 1, out->loss, out->gradient_norm);
    return RS_OK;
}
