/* A hash of a checkpoint's logical tensors, equal for equal state in any format and topology. */
#ifndef RS_ENGINE_FINGERPRINT_H
#define RS_ENGINE_FINGERPRINT_H

#include "engine/pass.h"

/* Reads the whole catalog, and so checks all its checksums and replicas. */
rs_status rs_fingerprint(uint64_t *out, const rs_catalog *catalog, const rs_resources *resources,
                         rs_error *err);

#endif
