/* What a checkpoint holds beside tensors. */
#ifndef RS_TENSOR_RUN_STATE_H
#define RS_TENSOR_RUN_STATE_H

#include "store/json.h"

#define RS_UNKNOWN (-1)

/* An unknown count is RS_UNKNOWN, an unknown real is NaN, and an unknown object is NULL. */
typedef struct rs_run_state {
    int64_t step; /* training steps that updated the weights */
    /* The count behind Adam's bias correction, where the optimizer was started afresh in the midst
     * of the run; else unknown. Read it with rs_run_optimizer_step. */
    int64_t optimizer_step;
    int64_t consumed_samples;
    int64_t seed;
    double learning_rate; /* the schedule's peak */
    /* Those of the run's Adam, and unknown if it has none. The decay is that of its first group
     * that decays. */
    double beta1;
    double beta2;
    double epsilon;
    double weight_decay;
    json_object *scheduler; /* a schedule's state dict; see rs_run_make_scheduler */
    json_object *scaler;    /* the state dict of an fp16 loss scaler */
    json_object *trainer;   /* the options of reshard-train that a resumed run continues with */
    /* The optimizer's parameter groups: a list of their settings, as PyTorch names them, each with
     * the names of its parameters in the optimizer's order as "params". */
    json_object *groups;
    json_object *optimizers; /* which optimizer has which groups; see tensor/optimizers.h */
    /* By name, the counts of those parameters that missed steps of their optimizer. */
    json_object *parameter_steps;
    json_object *by_format; /* by a format's name, state that only that format has a place for */
} rs_run_state;

void rs_run_state_init(rs_run_state *run);

/* ---- The step. Every format derives its own spelling from these. ---- */

static inline int64_t rs_run_optimizer_step(const rs_run_state *run) {
    return run->optimizer_step != RS_UNKNOWN ? run->optimizer_step : run->step;
}

/* The count of a format's own training loop, which includes the steps that fp16 overflows made it
 * skip. That is the step, or 0 if it is unknown, unless a job of that format saved the run. */
int64_t rs_run_loop_step(const rs_run_state *run, const char *format);
/* Records that count, in the open object that becomes the format's member of `by_format`. */
void rs_run_put_loop_step(rs_json_writer *own, const rs_run_state *run, int64_t loop_step);
/* Gives the run the state dict of a schedule that is at its step, with this rate. */
rs_status rs_run_make_scheduler(rs_run_state *run, double rate, rs_arena *arena, rs_error *err);

/* ---- The rest. ---- */

/* The rate that the schedule has got to; failing that its peak, or NaN. */
double rs_run_state_current_rate(const rs_run_state *run);
/* Whether its JSON needs the member "optimizer_step", which format version 1 does not have. */
bool rs_run_lists_optimizer_step(const rs_run_state *run);
/* Leaves out what is unknown. */
void rs_run_state_to_json(rs_json_writer *json, const char *key, const rs_run_state *run);
/* Sets the fields that `json` has, and borrows its objects. */
void rs_run_state_from_json(rs_run_state *run, const json_object *json);

#endif
