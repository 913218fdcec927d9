/* The counters and settings that a checkpoint records beside its tensors. */
#ifndef RS_TRAIN_CHECKPOINT_PROGRESS_H
#define RS_TRAIN_CHECKPOINT_PROGRESS_H

#include "clipping.h"
#include "tensor/run_state.h"

typedef struct rs_counts {
    int64_t steps;
    int64_t adam_steps; /* fewer, after --fresh-optimizer */
    /* How far the schedule is behind the step. A Paddle job's stands still in a step that an fp16
     * overflow skips, and that of its pre-training scripts starts one ahead. */
    int64_t schedule_lag;
    int64_t samples;
    int64_t epoch_samples; /* this and the next are 0 if a checkpoint does not say */
    int64_t data_hash;
} rs_counts;

static inline int64_t rs_schedule_step(rs_counts counts) {
    return counts.steps - counts.schedule_lag;
}

/* The run state to save. The arena owns its objects. */
rs_status rs_run_state_make(rs_run_state *out, const rs_clipper *clipper, const rs_device *device,
                            rs_counts at, rs_arena *arena, rs_error *err);

#endif
