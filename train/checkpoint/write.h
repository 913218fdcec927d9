/* Writing one checkpoint from the ranks' images, and committing it. */
#ifndef RS_TRAIN_CHECKPOINT_WRITE_H
#define RS_TRAIN_CHECKPOINT_WRITE_H

#include "checkpoint/format.h"
#include "checkpoint/image.h"
#include "checkpoint/progress.h"

/* A small file that goes into every checkpoint: a tokenizer, say. */
typedef struct rs_companion {
    const char *name;
    rs_text bytes;
} rs_companion;

/* What all checkpoints of a run have in common. */
typedef struct rs_series {
    const rs_options *options;
    const rs_model *model;
    const rs_layout *layout;
    const rs_device *device;
    rs_clipper *clipper;
    const rs_format *format;
    RS_ARRAY(rs_companion) companions;
    const rs_io *io; /* NULL for the operating system's; tests put faults in here */
} rs_series;

/* Keeps copies of a source's companions, since --keep may delete it. */
rs_status rs_series_adopt_companions(rs_series *series, const rs_metadata *source, rs_arena *arena,
                                     rs_error *err);
/* Refuses a format that cannot hold the run, and otherwise gives what its framework needs. */
rs_status rs_series_check(rs_names *notes, const rs_series *series, rs_counts at, rs_arena *arena,
                          rs_error *err);

/* Collective over a group of all ranks. Only the first of each group of replicas needs an image. */
rs_status rs_series_write(const rs_series *series, const rs_image *image, rs_counts at,
                          rs_group *group, rs_error *err);

#endif
