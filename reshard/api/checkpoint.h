/* An open checkpoint of the public API. Nothing in it changes once it is open. */
#ifndef RS_API_CHECKPOINT_H
#define RS_API_CHECKPOINT_H

#include "command.h"
#include "engine/local_shards.h"

struct rs_checkpoint {
    /* First, so that a command's options can be cast to it. Only `resources` outlasts the opening.
     */
    rs_options options;
    rs_arena arena;
    rs_metadata *metadata;
    rs_report *report;
    const char *config; /* as text, or NULL */
};

/* An absolute copy, for a path that is used after the caller may have changed folder. */
rs_status rs_anchor_path(const char **out, const char *path, rs_arena *arena, rs_error *err);

/* Fills shards that have the names and shapes of parameters. It checks neither, and does not
 * communicate. A checksum block that is read in part is read again
 * whole to be checked, unless it has more than `largest_block` bytes. */
rs_status rs_checkpoint_fill(const rs_checkpoint *checkpoint, const rs_local_shard *shards,
                             size_t count, uint64_t largest_block, rs_error *err);

#endif
