/* An Adam may keep no step count, but for each parameter beta1^(n + 1) and beta2^(n + 1) after n
 * updates. n is below the run's step if steps were skipped or the parameter was frozen. A power
 * whose beta the run does not record is passed over. */
#ifndef RS_TENSOR_BETA_POWERS_H
#define RS_TENSOR_BETA_POWERS_H

#include "tensor/model.h"
#include "tensor/run_state.h"

/* The count that the powers of all parameters give, or else the run's optimizer step. */
int64_t rs_adam_steps(const rs_model *model, const rs_run_state *run);
/* The first parameter whose powers give another bias correction than `steps` does, or NULL. */
const rs_param *rs_param_with_other_powers(const rs_model *model, const rs_run_state *run,
                                           int64_t steps);
/* The count that one parameter's powers give: `usual` if that fits, and RS_UNKNOWN if none does. */
int64_t rs_param_adam_steps(const rs_param *param, const rs_run_state *run, int64_t usual);

#endif
