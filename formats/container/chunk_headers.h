/* The headers of a DCP checkpoint's chunks, each of which is a torch.save archive of its own. */
#ifndef RS_CONTAINER_CHUNK_HEADERS_H
#define RS_CONTAINER_CHUNK_HEADERS_H

#include "container/state_tree.h"

/* Gives what the header of a chunk says, and makes its CRC a checksum of its file. The headers of
 * the following entries are read with it. `is_known` stays false for an archive that is damaged or
 * unusual, which the caller must parse itself. */
rs_status rs_chunk_header(rs_torch_tensor *out, bool *is_known, const rs_state_tree *tree,
                          const rs_state_entry *entry, const rs_state_chunk *chunk, rs_error *err);

/* Makes the files hold the small archives of the entries from `first` on, such as each parameter's
 * step and settings, until `scratch` is freed. */
rs_status rs_hold_small_chunks(const rs_state_tree *tree, size_t first, rs_arena *scratch,
                               rs_error *err);

#endif
