/* Runs a stage's schedule on its part of the model. */
#ifndef RS_TRAIN_PIPELINE_RUNNER_H
#define RS_TRAIN_PIPELINE_RUNNER_H

#include "batch.h"
#include "data.h"
#include "model/network.h"
#include "pipeline/schedule.h"

typedef RS_ARRAY(rs_micro_batch) rs_micro_batches;

typedef struct rs_runner {
    /* Set by the caller. */
    const rs_network *network;
    const rs_data *data;
    const rs_train_options *options;

    rs_batch_split split;
    rs_micro_batches *activations; /* (chunks) */
    RS_ARRAY(void *) gradients;    /* messages */
    uint32_t *inputs;              /* on the host: one pass's tokens */
    uint32_t *targets;

    rs_pipeline pipeline; /* of the present schedule */
    rs_schedule schedule;
    rs_arena schedule_arena;
} rs_runner;

/* Allocates what all steps after `steps_taken` need, and refuses a batch that has no schedule. The
 * runner must last as long as the state's arena. */
rs_status rs_runner_init(rs_runner *runner, int64_t steps_taken, rs_error *err);
rs_pipeline rs_runner_pipeline(const rs_runner *runner, uint64_t samples);
/* Makes the forward and backward passes of a batch, and sets the state's gradient_scale.
 * Collective. After a failure it has still done all that the other ranks count on. */
rs_status rs_runner_run(rs_runner *runner, rs_global_batch batch, rs_error *err);
/* Makes only the forward passes, of all samples of other data, and so adds to the network's loss.
 * Collective, in the same way. */
rs_status rs_runner_evaluate(rs_runner *runner, const rs_data *data, rs_error *err);

#endif
