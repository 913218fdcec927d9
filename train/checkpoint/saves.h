/* A run's saves, of which one is under way at a time. The library writes them; the trainer stages
 * its state and keeps the run's folder. All functions but rs_saves_await_snapshot are collective,
 * and fail on all ranks or on none. */
#ifndef RS_TRAIN_CHECKPOINT_SAVES_H
#define RS_TRAIN_CHECKPOINT_SAVES_H

#include "checkpoint/save_contents.h"

#include <semaphore.h>

typedef struct rs_saves {
    const rs_save_config *save_config;
    rs_options *options;
    const rs_io *io;     /* for the run's folder; tests put faults in here */
    rs_group *world;     /* for the training thread */
    rs_group *group;     /* the same ranks, for the library's */
    rs_host_state *live; /* NULL on a replica, which declares nothing */
    rs_host_state *staged;
    sem_t snapshot_taken;

    /* The save that is under way. */
    rs_save *save; /* or NULL */
    rs_arena arena;
    rs_save_contents contents;
    const rs_host_state *host; /* `live` or `staged` */
    const char *path;
    rs_counts at;
    bool is_snapshot_pending;
} rs_saves;

/* With `has_staging`, allocates the buffer that background saves need. Freeing the state's arena
 * waits for a save that is under way. */
rs_status rs_saves_open(rs_saves **out, const rs_save_config *save_config, rs_state *state,
                        bool has_staging, rs_error *err);

/* Both first wait for the previous save. rs_saves_write returns when the checkpoint is durable.
 * rs_saves_begin returns at once, and the state must not change before rs_saves_await_snapshot. */
rs_status rs_saves_write(rs_saves *saves, rs_counts at, rs_error *err);
rs_status rs_saves_begin(rs_saves *saves, rs_counts at, rs_error *err);
void rs_saves_await_snapshot(rs_saves *saves);

/* Reports a background save that has ended, without waiting for one that has not. */
rs_status rs_saves_check(rs_saves *saves, rs_error *err);

#endif
