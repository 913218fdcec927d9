/* What is recorded of each step: a line in metrics.jsonl, and TensorBoard scalars. */
#ifndef RS_TRAIN_LOG_METRICS_H
#define RS_TRAIN_LOG_METRICS_H

#include "base/arena.h"

typedef struct rs_metrics {
    int64_t step;     /* counted from 1 */
    double loss;      /* the mean over tokens, before the update */
    double grad_norm; /* before clipping */
    double lr;
    double tokens_per_s;
    double step_ms;
    double save_stall_ms; /* the part of step_ms that went to saves */
    bool is_evaluated;
    double eval_loss; /* of the held-out data, after the update */
} rs_metrics;

typedef struct rs_log rs_log;

/* Opens the files in a run's folder, and drops what they say of steps after `last_step`, which a
 * resumed run takes again. The arena closes them. */
rs_status rs_log_open(rs_log **out, const char *folder, int64_t last_step, rs_arena *arena,
                      rs_error *err);
rs_status rs_log_write(rs_log *log, const rs_metrics *metrics, rs_error *err);

#endif
