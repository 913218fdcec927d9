/* A DCP checkpoint that a job writes from memory: each rank's boxes are the chunks of its file. */
#ifndef RS_CONTAINER_DCP_RANKS_H
#define RS_CONTAINER_DCP_RANKS_H

#include "container/dcp.h"

/* One for each rank: of the job, or else of the target's topology. */
int rs_dcp_file_count(const rs_plan *target);
/* Writes a slot as the ranks hold it, if the source is a job whose boxes can be chunks. */
rs_status rs_dcp_put_rank_chunks(bool *is_written, rs_dcp_writer *w, const char *key, size_t shard,
                                 int slot, rs_shape shape, rs_error *err);

#endif
