/* One rank's whole run. */
#ifndef RS_TRAIN_TRAINER_H
#define RS_TRAIN_TRAINER_H

#include "checkpoint/saves.h"
#include "comm/world.h"
#include "log/metrics.h"
#include "step.h"

#include <stdatomic.h>

typedef struct rs_train_context {
    rs_arena *arena;
    rs_train_options *options;
    rs_world world;
    rs_watch watch;
    rs_device *device;
    rs_grid grid;
    rs_model model;
    rs_layout layout;
    rs_counts done;
    rs_state state;
    rs_network network;
    rs_data data;
    rs_data held_out; /* if its path is set */
    rs_stepper stepper;
    rs_clipper clipper;
    rs_save_config save_config;
    rs_saves *saves;
    rs_log *log; /* on the first rank */
    uint64_t bytes_loaded;
    /* The output folder needs a checkpoint of the state that the run starts from. */
    bool needs_initial_save;
} rs_train_context;

/* All are collective, and fail on all ranks or on none. */

/* The caller sets `arena`, `options` and `world`. The context must not move until the arena is
 * freed. */
rs_status rs_train_prepare(rs_train_context *trainer, rs_error *err);
/* Prints the model, the batch and each rank's memory; the last part of preparing. */
void rs_train_report(const rs_train_context *trainer);
/* Trains up to the last step, or until `wants_stop` is set on any rank, and saves. */
rs_status rs_train_run(rs_train_context *trainer, const atomic_bool *wants_stop, rs_error *err);

#endif
