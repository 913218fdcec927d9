#include "parallel/grid.h"

#include "base/clock.h"
#include "devices.h"

/* The ranks with one colour make a group, unless every group would have one member. */
typedef struct cut {
    rs_group **group;
    const char *name;
    bool is_needed;
    int colour;
} cut;

/* Neighbours along the axis are `stride` ranks apart. */
static cut axis(rs_group **group, const char *name, int rank, int stride, int degree) {
    return (cut){group, name, degree > 1, rank - rank / stride % degree * stride};
}

static rs_status connect_group(cut c, rs_group *world, rs_device *device, rs_arena *arena,
                               rs_error *err) {
    double start = rs_seconds();
    RS_TRY(rs_group_split(c.group, c.is_needed ? world : rs_group_alone(), c.name, c.colour, arena,
                          err));
    if (c.is_needed)
        RS_TRY(rs_agree(world, rs_group_for_device(c.group, device, arena, err), err));
    (*c.group)->connect_begin = start;
    (*c.group)->connect_end = rs_seconds();
    return RS_OK;
}

rs_status rs_grid_init(rs_grid *grid, rs_group *world, rs_device *device,
                       const rs_topology *topology, rs_arena *arena, rs_error *err) {
    const rs_topology *t = topology;
    int rank = world->rank;
    int cells = t->tp * t->pp;
    int replica = cells * t->sharding;
    *grid = (rs_grid){
        .world = world,
        .cell = {rank % t->tp, rank % cells / t->tp, rank / replica % t->ep},
        .data_rank = rank / cells,
        .data_ranks = t->dp * t->sharding,
    };
    cut pp = axis(&grid->pp, "pp", rank, t->tp, t->pp);
    const cut cuts[] = {
        axis(&grid->tp, "tp", rank, 1, t->tp),
        pp,
        {&grid->ends, "ends", t->pp > 1, grid->cell.pp == t->pp - 1 ? pp.colour : rank},
        axis(&grid->sharding, "sharding", rank, cells, t->sharding),
        axis(&grid->dp, "dp", rank, replica, t->dp),
        axis(&grid->ep, "ep", rank, replica, t->ep),
    };
    for (size_t i = 0; i < RS_COUNT(cuts); i++)
        RS_TRY(connect_group(cuts[i], world, device, arena, err));
    grid->replicas = grid->dp;
    if (t->ep == 1)
        return RS_OK;
    return connect_group(axis(&grid->replicas, "replicas", rank, replica * t->ep, t->dp / t->ep),
                         world, device, arena, err);
}
