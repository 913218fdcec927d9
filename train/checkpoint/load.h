/* What a run starts from: a config, a checkpoint's weights, or a checkpoint's whole state. */
#ifndef RS_TRAIN_CHECKPOINT_LOAD_H
#define RS_TRAIN_CHECKPOINT_LOAD_H

#include "checkpoint/opened.h"
#include "options.h"
#include "state.h"
#include "tokenizer.h"

typedef struct rs_start {
    json_object *config;
    const char *config_path; /* for messages */
    rs_opened *source;       /* NULL for fresh weights */
    rs_tokenizer tokenizer;
    bool is_resume;
    int64_t own_step;     /* N if the source is the output's checkpoint-N, or else -1 */
    int64_t highest_step; /* the highest N of the output's checkpoint-N, or -1 */
    rs_names warnings;    /* on the first rank: the newer checkpoints that were passed over */
} rs_start;

/* Reads headers only, and changes nothing. Collective: all ranks get the same checkpoint. */
rs_status rs_start_find(rs_start *out, const rs_train_options *options, rs_group *world,
                        rs_disk *disk, rs_arena *arena, rs_error *err);
/* Checks that the source, if any, holds the model. */
rs_status rs_start_check(const rs_start *start, const rs_model *model, rs_error *err);

/* Reads the masters that this rank owns, and with `has_moments` any moments. Collective. */
rs_status rs_start_load(uint64_t *bytes_read, const rs_start *start, const rs_state *state,
                        const rs_model *model, bool has_moments, rs_group *world, rs_arena *arena,
                        rs_error *err);

#endif
