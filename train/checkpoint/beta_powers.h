/* Paddle's Adam has no step count. Each parameter has beta1^(n + 1) and beta2^(n + 1) after n
 * updates, and n is below the job's step if steps were skipped or the parameter was frozen. */
#ifndef RS_TRAIN_CHECKPOINT_BETA_POWERS_H
#define RS_TRAIN_CHECKPOINT_BETA_POWERS_H

#include "checkpoint/progress.h"

/* The count that the powers of all parameters give, or else the one that `recorded` has. */
int64_t rs_adam_steps(const rs_metadata *checkpoint, const rs_train_options *options,
                      rs_counts recorded);
/* The first parameter whose powers give another bias correction than `steps` does, or NULL. */
const rs_param *rs_param_with_other_powers(const rs_metadata *checkpoint,
                                           const rs_train_options *options, int64_t steps);

#endif
