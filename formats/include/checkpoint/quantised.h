/* Quantised models as transformers stores them: block fp8 and MXFP4. */
#ifndef RS_CHECKPOINT_QUANTISED_H
#define RS_CHECKPOINT_QUANTISED_H

#include "checkpoint/plan.h"

/* Metadata whose stored tensors are the parameters of `tensors` that are not dropped, bound afresh
 * to the family of its config or to the rules at `rules_path`, which may be NULL. It has their
 * weights and masters. `shapes` (parameters) may be NULL, or give other shapes for the same
 * elements. Without a `disk` no rules are looked for, and the tensors are taken as they are. */
rs_status rs_metadata_rebind(const rs_metadata **out, const rs_metadata *tensors,
                             const rs_shape *shapes, const char *rules_path, rs_disk *disk,
                             rs_error *err);

/* Replaces a source in block fp8 or MXFP4 by the unquantised model, if the request's type asks for
 * that. Leaves any other source as it is. */
rs_status rs_dequantise_source(const rs_metadata **source, const rs_request *request,
                               const char *rules_path, rs_disk *disk, rs_arena *arena,
                               rs_error *err);

/* After the layout, for --dtype fp8: replaces the target's shards by those of the quantised model,
 * and `source` by metadata with their values. */
rs_status rs_plan_quantise(const rs_metadata **source, rs_plan *target, rs_error *err);

#endif
