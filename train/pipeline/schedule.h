/* What each stage of a pipeline does in one step, as data. One stage is a pipeline too.
 *
 * With P stages of V chunks, chunk c of stage s is virtual stage c P + s of the model. So the last
 * stage feeds the first, except after the last virtual stage. */
#ifndef RS_TRAIN_PIPELINE_SCHEDULE_H
#define RS_TRAIN_PIPELINE_SCHEDULE_H

#include "base/arena.h"

typedef struct rs_pipeline {
    int stages;
    int chunks; /* of a stage */
    int micro_batches;
} rs_pipeline;

/* In the order that one micro-batch has them in one virtual stage. */
typedef enum rs_action {
    RS_RECEIVE_FORWARD,
    RS_FORWARD,
    RS_SEND_FORWARD,
    RS_RECEIVE_BACKWARD,
    RS_BACKWARD,
    RS_SEND_BACKWARD,
    RS_ACTIONS,
} rs_action;

/* As Paddle's timers have them. */
extern const char *const rs_action_names[RS_ACTIONS];

#define RS_MAX_JOINED 4

typedef struct rs_op {
    rs_action action;
    int chunk;
    int micro_batch;
    bool joins_next; /* the next one is a transfer of the same exchange */
    int activations; /* which of the chunk's sets of them it uses */
    int gradient;    /* from RS_RECEIVE_BACKWARD on: which of the stage's buffers holds it */
} rs_op;

typedef struct rs_schedule {
    RS_ARRAY(rs_op) ops;
    int *activations; /* (chunks): how many sets each needs */
    int gradients;
} rs_schedule;

static inline bool rs_is_transfer(rs_action action) {
    return action != RS_FORWARD && action != RS_BACKWARD;
}

static inline bool rs_is_send(rs_action action) {
    return action == RS_SEND_FORWARD || action == RS_SEND_BACKWARD;
}

/* The stage at the other end of a transfer. */
static inline int rs_peer_stage(rs_pipeline p, int stage, rs_action action) {
    bool is_next = action == RS_SEND_FORWARD || action == RS_RECEIVE_BACKWARD;
    return (stage + (is_next ? 1 : p.stages - 1)) % p.stages;
}

/* False for a transfer beyond either end of the model. */
static inline bool rs_virtual_stage_has(rs_pipeline p, int virtual_stage, rs_action action) {
    if (action == RS_RECEIVE_FORWARD || action == RS_SEND_BACKWARD)
        return virtual_stage > 0;
    return !rs_is_transfer(action) || virtual_stage < p.stages * p.chunks - 1;
}

const char *rs_schedule_name(rs_pipeline p);
/* Refuses too few micro-batches, and too many. */
rs_status rs_schedule_build(rs_schedule *out, rs_pipeline p, int stage, rs_arena *arena,
                            rs_error *err);
/* Simulates the schedules of all stages, with sends that last until they are received. Fails if
 * they deadlock, if a message meets the wrong receive, or if a pass is missing or comes too early.
 */
rs_status rs_schedule_check(const rs_schedule *stages, rs_pipeline p, bool is_batched,
                            rs_arena *scratch, rs_error *err);

#endif
