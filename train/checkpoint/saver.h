/* Saving beside the training loop. One save is under way at a time, on a thread of each rank. All
 * functions but rs_saver_await_snapshot are collective, and fail on all ranks or on none. */
#ifndef RS_TRAIN_CHECKPOINT_SAVER_H
#define RS_TRAIN_CHECKPOINT_SAVER_H

#include "checkpoint/write.h"

typedef struct rs_saver rs_saver;

/* With `has_staging`, allocates the buffer that background saves need. Freeing the state's arena
 * waits for a save that is under way. */
rs_status rs_saver_open(rs_saver **out, const rs_save_config *save_config, rs_state *state,
                        bool has_staging, rs_error *err);

/* Both first wait for the previous save. rs_saver_save returns when the checkpoint is durable.
 * rs_saver_begin returns at once, and the state must not change before rs_saver_await_snapshot. */
rs_status rs_saver_save(rs_saver *saver, rs_counts at, rs_error *err);
rs_status rs_saver_begin(rs_saver *saver, rs_counts at, rs_error *err);
void rs_saver_await_snapshot(rs_saver *saver);

/* Reports a background save that has ended, without waiting for one that has not. */
rs_status rs_saver_check(rs_saver *saver, rs_error *err);

#endif
