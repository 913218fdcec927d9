/* Writing one checkpoint from the ranks' host states, and committing it. */
#ifndef RS_TRAIN_CHECKPOINT_WRITE_H
#define RS_TRAIN_CHECKPOINT_WRITE_H

#include "checkpoint/format.h"
#include "checkpoint/host_state.h"
#include "checkpoint/progress.h"

/* A small file that goes into every checkpoint: a tokenizer, say. */
typedef struct rs_model_file {
    const char *name;
    rs_text bytes;
} rs_model_file;

/* What all checkpoints of a run have in common. */
typedef struct rs_save_config {
    const rs_train_options *options;
    const rs_model *model;
    const rs_layout *layout;
    const rs_device *device;
    rs_clipper *clipper;
    const rs_format *format;
    rs_variant fusion;   /* of the job that is resumed, whose framework may go on from a save */
    const char *dialect; /* that job's if the format is its own, or else NULL */
    RS_ARRAY(rs_model_file) model_files;
    const rs_io *io; /* NULL for the operating system's; tests put faults in here */
} rs_save_config;

/* Keeps copies of a source's model files, since --keep may delete it. */
rs_status rs_save_config_keep_model_files(rs_save_config *save_config, const rs_metadata *source,
                                          rs_arena *arena, rs_error *err);
/* The same for the files of a tokenizer in `folder`, but for those that it has already. */
rs_status rs_save_config_keep_tokenizer(rs_save_config *save_config, const char *folder,
                                        rs_arena *arena, rs_arena *scratch, rs_error *err);
/* Refuses a format that cannot hold the run, and otherwise gives the notes on loading it. */
rs_status rs_save_config_check(rs_names *notes, const rs_save_config *save_config, rs_counts at,
                               rs_arena *arena, rs_error *err);

/* Collective over a group of all ranks. Only the first of each group of replicas needs `host`. */
rs_status rs_write_checkpoint(const rs_save_config *save_config, const rs_host_state *host,
                              rs_counts at, rs_group *group, rs_error *err);

#endif
