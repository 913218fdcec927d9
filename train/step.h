/* The forward and backward passes of one step, up to the gradient that the optimizer takes. */
#ifndef RS_TRAIN_STEP_H
#define RS_TRAIN_STEP_H

#include "norms.h"
#include "pipeline/runner.h"

typedef struct rs_stepper {
    rs_runner runner; /* the caller sets its first members */
    rs_norms norms;   /* of the last step */
} rs_stepper;

typedef struct rs_step_result {
    double loss; /* the mean over tokens */
    double gradient_norm;
} rs_step_result;

rs_status rs_stepper_init(rs_stepper *stepper, const rs_model *model, int64_t steps_taken,
                          rs_error *err);
/* Leaves the owners with the gradient of the batch's loss. Collective: all ranks get the same
 * outcome, or the same error. */
rs_status rs_stepper_run(rs_step_result *out, rs_stepper *stepper, rs_global_batch batch,
                         rs_error *err);
/* The mean loss over all samples of other data, with no dropout and no balancing loss. It changes
 * nothing that training reads. Collective, in the same way. */
rs_status rs_stepper_evaluate(double *loss, rs_stepper *stepper, const rs_data *data,
                              rs_error *err);

#endif
