/* How the regions of a pass are cut into tiles. The tiles cover each region exactly once, and are
 * cut only between grains. They keep to the budget, unless one grain of each part exceeds it. */
#ifndef RS_ENGINE_TILING_H
#define RS_ENGINE_TILING_H

#include "engine/pass.h"

/* One slot of parameters that are stored fused. All its regions are cut into the same grid. */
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
    RS_ARRAY(rs_tile_grid) grids;
    uint64_t tile_count;
    uint64_t largest_tile; /* in bytes */
} rs_tiling;

rs_status rs_tiling_make(rs_tiling *out, const rs_pass *pass, uint64_t most_tile_bytes,
                         rs_arena *arena, rs_error *err);
/* The same in two steps, for passes over other regions of the same parameters. The first finds the
 * parameters that must share tiles. */
rs_status rs_tiling_group(const size_t **out, const rs_pass *pass, rs_arena *arena, rs_error *err);
rs_status rs_tiling_cut(rs_tiling *out, const rs_pass *pass, const size_t *groups,
                        uint64_t most_tile_bytes, rs_arena *arena, rs_error *err);
/* What a region is cut between, counted from its corner. */
rs_grain rs_region_grain(const rs_pass *pass, const rs_region *region);
/* Whether its tiles lie in memory column by column. */
bool rs_region_is_column_major(const rs_pass *pass, const rs_region *region);
/* Bytes of the elements of tile `index`. */
uint64_t rs_tiling_bytes(const rs_tiling *tiling, uint64_t index);
/* Replaces the parts of `tile` by those of tile `index`. Their values lie in `memory`, which has
 * room for the largest tile. */
rs_status rs_tiling_get(rs_tile *tile, const rs_tiling *tiling, uint64_t index, char *memory,
                        rs_arena *arena, rs_error *err);
/* The same in the thread's tile buffer, which grows if one grain of each part exceeds it. */
rs_status rs_thread_take_tile(rs_tile *tile, rs_thread *thread, const rs_tiling *tiling,
                              uint64_t index, rs_arena *arena, rs_error *err);

#endif
