/* Who holds what, as the JSON that page.js draws. */
#ifndef RS_PAGE_PLACEMENT_H
#define RS_PAGE_PLACEMENT_H

#include "tensor/metadata.h"

/* Writes these members into an open object:
 *   are_ranks, slot_names
 *   holders  for each, its "files", the bytes "stored" of each slot, and those "in_job"
 *   tensors  for each, its "name", "shape", and by slot its type and an index into `shared`
 *   shared   lists that many tensors have in common, of boxes or of runs
 * A box is [row, col, rows, cols, stored row, stored col, is transposed, stored width, index of
 * its runs]. A run is [holder, begin, count, repeats, step]: so many flat ranges of the stored
 * tensor, each in the next holder and `step` elements further on. */
rs_status rs_placement_to_json(rs_json_writer *json, const rs_metadata *metadata, rs_arena *arena,
                               rs_error *err);

#endif
