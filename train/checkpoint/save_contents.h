/* What the trainer gives rs_save_begin. */
#ifndef RS_TRAIN_CHECKPOINT_SAVE_CONTENTS_H
#define RS_TRAIN_CHECKPOINT_SAVE_CONTENTS_H

#include "checkpoint/host_state.h"
#include "checkpoint/opened.h"
#include "checkpoint/progress.h"

/* What all checkpoints of a run have in common. */
typedef struct rs_save_config {
    const rs_train_options *options;
    const rs_model *model;
    const rs_topology *topology;
    const rs_device *device;
    rs_clipper *clipper;
    rs_variant fusion;   /* of the job that is resumed, whose framework may go on from a save */
    const char *dialect; /* that job's if the format is its own, or else NULL */
    RS_ARRAY(rs_save_file) model_files; /* a tokenizer, say */
} rs_save_config;

/* Keeps copies of a source's model files, since --keep may delete it. */
rs_status rs_save_config_keep_model_files(rs_save_config *save_config, const rs_opened *source,
                                          bool with_tokenizer, rs_arena *arena, rs_error *err);
/* The same for the files of a tokenizer in `folder`, but for those that it has already. */
rs_status rs_save_config_keep_tokenizer(rs_save_config *save_config, const char *folder,
                                        rs_arena *arena, rs_arena *scratch, rs_error *err);

/* The format and the job's topology. The arena owns them. */
rs_status rs_save_config_options(rs_options **out, const rs_save_config *save_config,
                                 rs_arena *arena, rs_error *err);
/* Fills in all but the functions. `shards` are those of this rank, and the arena owns the rest. */
rs_status rs_save_config_contents(rs_save_contents *out, const rs_save_config *save_config,
                                  rs_local_shards shards, rs_counts at, rs_arena *arena,
                                  rs_error *err);

/* Refuses a format that cannot hold the run. Otherwise gives the notes on loading it, and says
 * whether it has the optimizer's state. Does not communicate. */
rs_status rs_save_config_check(rs_names *notes, bool *has_optimizer,
                               const rs_save_config *save_config, rs_counts at, rs_arena *arena,
                               rs_error *err);

#endif
