/* The safetensors files of a model or of its adapters. */
#ifndef RS_HUGGINGFACE_WEIGHTS_H
#define RS_HUGGINGFACE_WEIGHTS_H

#include "container/shard_set.h"

/* Loads the set of that stem, and makes its tensors the source's weights. */
rs_status rs_weights_read(rs_shard_set *set, rs_source *source, const char *stem, rs_arena *scratch,
                          rs_error *err);

#endif
