/* Gradient clipping, as a factor for each parameter. All ranks know the norm of every parameter, so
 * adaptive clipping has the same state on all of them. */
#ifndef RS_TRAIN_CLIPPING_H
#define RS_TRAIN_CLIPPING_H

#include "norms.h"
#include "options.h"

/* The state of adaptive clipping. */
typedef struct rs_clip_history {
    int64_t steps;
    double *means; /* (parameters): running means of the norms; 0 until there has been a gradient */
    int64_t *clips; /* (parameters): how often each was clipped */
} rs_clip_history;

typedef struct rs_clipper {
    const rs_model *model;
    const rs_train_options *options;
    double *factors; /* (parameters) */
    rs_clip_history history;
    rs_clip_history snapshot; /* for a save that goes on beside later steps */
} rs_clipper;

rs_status rs_clipper_init(rs_clipper *clipper, const rs_model *model,
                          const rs_train_options *options, rs_arena *arena, rs_error *err);
/* Sets the factors, and enters a step into the history. */
void rs_clipper_decide(rs_clipper *clipper, const rs_norms *norms);

void rs_clipper_take_snapshot(rs_clipper *clipper);
/* Both keep the history as one member of the run's object, keyed by the parameters' names. */
void rs_clipper_snapshot_to_json(rs_json_writer *json, const rs_clipper *clipper);
rs_status rs_clipper_resume(rs_clipper *clipper, rs_train_options *options, const json_object *run,
                            rs_arena *arena, rs_error *err);

#endif
