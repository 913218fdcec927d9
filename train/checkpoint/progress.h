/* The counters and settings that a checkpoint records beside its tensors. */
#ifndef RS_TRAIN_CHECKPOINT_PROGRESS_H
#define RS_TRAIN_CHECKPOINT_PROGRESS_H

#include "clipping.h"
#include "tensor/metadata.h"

typedef struct rs_counts {
    int64_t steps;
    int64_t adam_steps; /* fewer, after --fresh-optimizer */
    int64_t samples;
    int64_t epoch_samples; /* this and the next are 0 if a checkpoint does not say */
    int64_t data_hash;
} rs_counts;

/* The run state to save. The arena owns its objects. */
rs_status rs_run_state_make(rs_run_state *out, const rs_clipper *clipper, const rs_device *device,
                            rs_counts at, rs_arena *arena, rs_error *err);

#endif
