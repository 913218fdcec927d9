/* The weights that transformers saved before safetensors: pytorch_model.bin, or its shards. */
#ifndef RS_HUGGINGFACE_PICKLED_H
#define RS_HUGGINGFACE_PICKLED_H

#include "checkpoint/source.h"

bool rs_pickled_weights_exist(const rs_source *source);
/* Reads the file of that name, or with NULL those of the model. */
rs_status rs_pickled_weights_read(rs_source *source, const char *name, rs_arena *scratch,
                                  rs_error *err);

#endif
