/* The description of a training state that has no values yet. */
#ifndef RS_API_BLANK_H
#define RS_API_BLANK_H

#include "tensor/metadata.h"

/* The parameters of a config.json on one rank, with bf16 weights, masters and AdamW's moments.
 * `rules_path` may be NULL. The caller gives the metadata a provider and a run state. */
rs_status rs_blank_state(rs_metadata *out, const char *config_path, const char *rules_path,
                         rs_disk *disk, rs_arena *arena, rs_error *err);

#endif
