/* AdamW on the elements that a rank owns, and the schedule of its learning rate. */
#ifndef RS_TRAIN_OPTIMIZER_H
#define RS_TRAIN_OPTIMIZER_H

#include "options.h"
#include "state.h"

/* The rate of the step that follows `steps_taken`, as transformers and PaddleNLP have it. */
double rs_learning_rate(const rs_options *options, int64_t steps_taken);

/* Adds this rank's term of the gradient's squared norm to a total on the device. Over all ranks,
 * each element of the model counts once. */
void rs_optimizer_sum_squares(double *total, const rs_state *state);
/* Clips by the global norm, and updates the owned masters, moments and weights. */
void rs_optimizer_update(const rs_state *state, const rs_options *options, double lr,
                         int64_t updates_made, double gradient_norm);
/* Sets the owned weights from their masters. */
void rs_optimizer_round_masters(const rs_state *state);

#endif
