/* The forward and backward passes of one step, up to the gradient that the optimizer takes. */
#ifndef RS_TRAIN_STEP_H
#define RS_TRAIN_STEP_H

#include "data.h"
#include "model/network.h"

/* The samples of one step. Data ranks take consecutive shares that differ by at most one sample.
 * All make the same number of passes, since passes communicate; a last one may be short or empty.
 */
typedef struct rs_batch {
    uint64_t step;     /* steps taken before it */
    uint64_t position; /* samples consumed before it */
    uint64_t samples;
} rs_batch;

typedef struct rs_stepper {
    const rs_network *network;
    const rs_data *data;
    rs_micro_batch pass;
    uint32_t *inputs; /* on the host: one pass's tokens */
    uint32_t *targets;
    double *squares; /* on the device */
} rs_stepper;

typedef struct rs_outcome {
    double loss; /* the mean over tokens */
    double gradient_norm;
} rs_outcome;

rs_status rs_stepper_init(rs_stepper *stepper, const rs_network *network, const rs_data *data,
                          rs_error *err);
/* Leaves the owners with the gradient of the batch's loss. Collective: all ranks get the same
 * outcome, or the same error. */
rs_status rs_stepper_run(rs_outcome *out, rs_stepper *stepper, rs_batch batch, rs_error *err);

#endif
