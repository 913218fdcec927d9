/* Reading a whole checkpoint: its fingerprint, and whether its values are sane. */
#ifndef RS_ENGINE_FINGERPRINT_H
#define RS_ENGINE_FINGERPRINT_H

#include "engine/pass.h"

/* Gives a hash of the logical tensors, equal for equal state in any format and topology. Checks
 * all checksums and replicas on the way. NaN, infinity, negative
 * second moments and weights that are not their rounded masters go to `findings`, unless that is
 * NULL. `as` is the metadata's model, or that of a target, for the fingerprint which that should
 * have. */
rs_status rs_fingerprint(uint64_t *fingerprint, rs_faults *findings, const rs_metadata *metadata,
                         const rs_model *as, rs_read_policy policy, const rs_resources *resources,
                         rs_error *err);

#endif
