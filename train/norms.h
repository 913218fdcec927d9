/* The norm of each parameter's gradient, over all ranks. */
#ifndef RS_TRAIN_NORMS_H
#define RS_TRAIN_NORMS_H

#include "state.h"

typedef struct rs_norms {
    const rs_state *state;
    const rs_model *model;
    /* (parameters, 1) of fp64, or in exact mode (parameters, RS_SQUARE_DIGITS) */
    rs_matrix squares;
    rs_matrix squares_on_host;
    double *of_params; /* (parameters) */
    double global;
} rs_norms;

rs_status rs_norms_init(rs_norms *norms, rs_state *state, const rs_model *model, rs_error *err);
/* Takes the owners' gradients, and waits for the device. Collective. */
void rs_norms_measure(rs_norms *norms);

#endif
