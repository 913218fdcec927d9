/* How evenly a topology spreads a state over its ranks. */
#ifndef RS_ENGINE_BALANCE_H
#define RS_ENGINE_BALANCE_H

#include "tensor/metadata.h"

/* (cells, sharding) */
typedef RS_ARRAY(uint64_t) rs_rank_bytes;

/* The bytes of weights and optimizer state that each rank of the job holds while it trains. Where
 * a layout has no flat ranges, sharding counts as even. */
rs_status rs_count_rank_bytes(rs_rank_bytes *out, const rs_metadata *metadata, rs_arena *arena,
                              rs_error *err);

#endif
