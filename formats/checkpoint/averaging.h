/* A mean has one config and one set of files, which are its first source's. These compare them with
 * the other sources'. */
#ifndef RS_CHECKPOINT_AVERAGING_H
#define RS_CHECKPOINT_AVERAGING_H

#include "checkpoint/average.h"

/* Here null turns something off. Elsewhere in a config it asks for the default. */
#define RS_NULLABLE_SETTINGS "sliding_window *softcapping clip_qkv attention_chunk_size"

/* Refuses sources whose configs, or whose adapters' configs, make equal weights compute
 * differently. Notes what differs harmlessly, or cannot be compared. */
rs_status rs_average_check_configs(const rs_checkpoints *sources, rs_notes *notes,
                                   rs_arena *scratch, rs_error *err);

/* The same comparison of two models' configs. False also where they cannot be compared. */
rs_status rs_configs_compute_alike(bool *out, const rs_metadata *a, const rs_metadata *b,
                                   rs_arena *scratch, rs_error *err);

/* Declares as losses of the mean the other sources' vocabularies and files of weights, where they
 * are not the first one's. Notes any other file that differs. */
rs_status rs_average_check_files(rs_metadata *mean, const rs_checkpoints *sources, rs_notes *notes,
                                 rs_arena *scratch, rs_error *err);

#endif
