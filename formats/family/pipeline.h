/* The pipeline's chunks, which no file records: they follow from each layer's stage. */
#ifndef RS_FAMILY_PIPELINE_H
#define RS_FAMILY_PIPELINE_H

#include "family/binder.h"

/* Sets the topology's virtual stages, and the chunk of each of the layout's last `items.count`
 * shards. `items` has their places in the pipeline, with the layers from 1, or RS_NONE. Without a
 * family it is filled in from the names. */
rs_status rs_find_chunks(rs_metadata *metadata, rs_indices items, size_t layers, rs_error *err);

#endif
