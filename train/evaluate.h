/* --evaluate: the loss of a checkpoint, in one process that holds one layer at a time. */
#ifndef RS_TRAIN_EVALUATE_H
#define RS_TRAIN_EVALUATE_H

#include "comm/world.h"
#include "options.h"

/* Prints the result. Completes the options. */
rs_status rs_evaluate(rs_train_options *options, const rs_world *world, rs_arena *arena,
                      rs_error *err);

#endif
