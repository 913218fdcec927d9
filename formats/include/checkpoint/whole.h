/* For formats that hold the whole logical state in one file. */
#ifndef RS_CHECKPOINT_WHOLE_H
#define RS_CHECKPOINT_WHOLE_H

#include "checkpoint/plan.h"
#include "checkpoint/source.h"
#include "family/binder.h"

/* Chooses the attachments, which such a file holds in memory. Those that pass `most_bytes` are
 * lost, the largest first. */
rs_status rs_whole_choose_attachments(rs_plan *target, uint64_t most_bytes, rs_error *err);

/* The description that such a file carries, as JSON text. */
rs_status rs_whole_description(const char **out, rs_plan *target, rs_error *err);

/* Describes the source from that text, which is NULL in a file that we did not write, and binds
 * one stored tensor for each parameter. */
rs_status rs_whole_bind(rs_source *source, const char *description,
                        rs_stored_tensors *stored_tensors, rs_error *err);
/* Records an array that holds a whole slot, in the shard's shape or in one of its own. */
rs_status rs_whole_add(rs_source *source, const rs_stored_array *stored, rs_error *err);

#endif
