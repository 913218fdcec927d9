/* The planner: how a pass's regions are cut into tiles. */
#ifndef RS_ENGINE_TILING_H
#define RS_ENGINE_TILING_H

#include "engine/pass.h"

/* Regions that are cut together, into a grid of tiles. */
typedef struct rs_tile_grid {
    const rs_region **regions;
    size_t region_count;
    uint64_t row_cuts;
    uint64_t col_cuts;
    bool is_column_major; /* how its tiles lie in memory: as the source stores them */
    uint64_t tile_bytes;  /* of the largest */
    uint64_t first_tile;
} rs_tile_grid;

typedef struct rs_tiling {
    const rs_pass *pass;
    RS_ARRAY(rs_tile_grid) batches;
    uint64_t tile_count;
    uint64_t largest_tile; /* in bytes */

} rs_tiling;

rs_status rs_tiling_make(rs_tiling *out, const rs_pass *pass, uint64_t most_tile_bytes,
                         rs_arena *arena, rs_error *err);
/* Bytes of the elements of tile `index`. */
uint64_t rs_tiling_bytes(const rs_tiling *tiling, uint64_t index);
/* Replaces the patches of `tile` by those of tile `index`, laid out in `memory`. */
rs_status rs_tiling_get(rs_tile *tile, const rs_tiling *tiling, uint64_t index, char *memory,
                        rs_arena *arena, rs_error *err);

#endif
