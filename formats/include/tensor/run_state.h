/* What a checkpoint holds beside tensors. */
#ifndef RS_TENSOR_RUN_STATE_H
#define RS_TENSOR_RUN_STATE_H

#include "store/json.h"

#define RS_UNKNOWN (-1)

/* An unknown count is RS_UNKNOWN, an unknown real is NaN, and an unknown object is NULL. */
typedef struct rs_run_state {
    int64_t step; /* optimizer steps taken */
    int64_t consumed_samples;
    int64_t seed;
    double learning_rate; /* the schedule's peak */
    double beta1;
    double beta2;
    double epsilon;
    double weight_decay;
    json_object *scheduler; /* as Paddle keeps it: "last_epoch", "last_lr"... */
    json_object *scaler;    /* Paddle's fp16 loss scaler */
    json_object *trainer;   /* the options of reshard-train that a resumed run continues with */
    /* The optimizer's parameter groups: a list of their settings, as PyTorch names them, each with
     * the names of its parameters in the optimizer's order as "params". */
    json_object *groups;
    json_object *by_format; /* by a format's name, state that only that format has a place for */
} rs_run_state;

void rs_run_state_init(rs_run_state *run);
/* The rate that the schedule has got to; failing that its peak, or NaN. */
double rs_run_state_current_rate(const rs_run_state *run);
/* Leaves out what is unknown. */
void rs_run_state_to_json(rs_json_writer *json, const char *key, const rs_run_state *run);
/* Sets the fields that `json` has, and borrows its objects. */
void rs_run_state_from_json(rs_run_state *run, const json_object *json);

#endif
