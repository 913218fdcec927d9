#include "parallel/grid.h"

/* Neighbours along the axis are `stride` ranks apart. */
static rs_status split_axis(rs_group **out, rs_group *world, const char *name, int stride,
                            int degree, rs_arena *arena, rs_error *err) {
    int first = world->rank - world->rank / stride % degree * stride;
    rs_group *parent = degree > 1 ? world : rs_group_alone();
    return parent->split(out, parent, name, first, arena, err);
}

rs_status rs_grid_init(rs_grid *grid, rs_group *world, const rs_topology *topology, rs_arena *arena,
                       rs_error *err) {
    int cells = topology->tp * topology->pp;
    *grid = (rs_grid){
        .world = world,
        .cell = {.tp = world->rank % topology->tp, .pp = world->rank % cells / topology->tp},
        .data_rank = world->rank / cells,
        .data_ranks = topology->dp * topology->sharding,
    };
    RS_TRY(split_axis(&grid->tp, world, "tp", 1, topology->tp, arena, err));
    RS_TRY(split_axis(&grid->sharding, world, "sharding", cells, topology->sharding, arena, err));
    return split_axis(&grid->dp, world, "dp", cells * topology->sharding, topology->dp, arena, err);
}
