/* Which rank each file of a checkpoint belongs to. */
#ifndef RS_PAGE_HOLDERS_H
#define RS_PAGE_HOLDERS_H

#include "tensor/metadata.h"

/* Holders are the ranks, as (cells, sharding). Where the files do not show which rank wrote them,
 * holders are the files with tensors, in the order of their names. */
typedef struct rs_holders {
    bool are_ranks;
    size_t count;
    size_t *of_file; /* (the metadata's files); RS_NONE for one without tensors */
} rs_holders;

rs_status rs_holders_find(rs_holders *out, const rs_metadata *metadata, rs_arena *arena,
                          rs_error *err);
/* Without the checkpoint's folder. */
const char *rs_short_file_name(const rs_metadata *metadata, size_t file);

#endif
