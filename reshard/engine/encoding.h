/* Writing a target whose format has an encoder. */
#ifndef RS_ENGINE_ENCODING_H
#define RS_ENGINE_ENCODING_H

#include "engine/conversion.h"
#include "store/commit.h"

/* Writes and syncs the one file, and replaces the planned sizes by the real ones. */
rs_status rs_write_encoded(rs_conversion *conversion, const rs_commit *commit,
                           const rs_resources *resources, rs_arena *arena, rs_error *err);
rs_pass rs_encoding_pass(const rs_conversion *conversion, const rs_resources *resources);

#endif
