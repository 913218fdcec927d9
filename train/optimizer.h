/* AdamW on the elements that a rank owns, and the schedule of its learning rate. */
#ifndef RS_TRAIN_OPTIMIZER_H
#define RS_TRAIN_OPTIMIZER_H

#include "clipping.h"

/* The rate of the step that follows `steps_taken`, as transformers and PaddleNLP have it. */
double rs_learning_rate(const rs_train_options *options, int64_t steps_taken);

/* Clips as the clipper has decided, and updates the owned masters, moments and weights. */
void rs_optimizer_update(const rs_state *state, const rs_clipper *clipper, double lr,
                         int64_t updates_made);
/* Sets the owned weights from their masters. */
void rs_optimizer_round_masters(const rs_state *state);

#endif
