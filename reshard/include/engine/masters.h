/* Whether 16-bit weights belong to their fp32 masters. Files of different steps or ranks show here,
 * even where a checkpoint has no checksums. */
#ifndef RS_ENGINE_MASTERS_H
#define RS_ENGINE_MASTERS_H

#include "engine/pass.h"

/* Whether a parameter has a weight that should be its rounded master. */
bool rs_weight_follows_master(const rs_param *param);

/* Replaces a tile of masters by their stored weights, which it loads into the thread's second tile.
 * The masters of each part then lie `shift` bytes before its values. */
rs_status rs_tile_load_weights(ptrdiff_t *shift, const rs_metadata *metadata, rs_tile *tile,
                               rs_thread *thread, rs_error *err);
/* The `second_load` of a pass whose visitor calls that. */
const rs_metadata *rs_second_load_of_weights(const rs_pass *pass, rs_tile *tile);

/* Counts the weights that are neither of the two values beside their masters. Stochastic rounding
 * may choose either. */
uint64_t rs_count_stray_weights(const rs_matrix *weights, const rs_matrix *masters);

/* Refuses a source whose weights are not its masters', from a sample of each parameter and of each
 * file. A small model is compared whole. A source with reshard's own checksums is skipped. A zip's
 * checksums do not count, since they say nothing of the other files. */
rs_status rs_sample_masters(const rs_metadata *source, const rs_resources *resources,
                            rs_error *err);

#endif
