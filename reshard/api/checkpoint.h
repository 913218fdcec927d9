/* An open checkpoint of the public API. */
#ifndef RS_API_CHECKPOINT_H
#define RS_API_CHECKPOINT_H

#include "command.h"

#include <pthread.h>

struct rs_checkpoint {
    /* First, so that a command's options can be cast to it. Only `resources` outlasts the opening.
     */
    rs_options options;
    rs_arena arena;
    rs_metadata *metadata;
    rs_report *report;
    pthread_mutex_t lock; /* a pass adds up checksums in the metadata's files */
};

/* An absolute copy, for a path that is used after the caller may have changed folder. */
rs_status rs_anchor_path(const char **out, const char *path, rs_arena *arena, rs_error *err);

/* Runs `work`, one at a time, with checksums that no earlier work has touched. Those of blocks
 * above `largest_block` bytes are left out, as a block is read whole to be checked. */
rs_status rs_checkpoint_use(rs_checkpoint *checkpoint, uint64_t largest_block,
                            rs_status (*work)(rs_checkpoint *, void *state, rs_error *),
                            void *state, rs_error *err);

#endif
