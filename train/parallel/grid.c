#include "parallel/grid.h"

#include "base/clock.h"
#include "devices.h"

/* The ranks with one color make a group, unless every group would have one member. */
typedef struct group_spec {
    rs_group **group;
    const char *name;
    bool is_needed;
    int color;
} group_spec;

/* Neighbours along the axis are `stride` ranks apart. */
static group_spec axis(rs_group **group, const char *name, int rank, int stride, int degree) {
    return (group_spec){.group = group,
                        .name = name,
                        .is_needed = degree > 1,
                        .color = rank - rank / stride % degree * stride};
}

static rs_status connect_group(group_spec spec, rs_group *world, rs_device *device, rs_arena *arena,
                               rs_error *err) {
    double start = rs_seconds();
    RS_TRY(rs_group_split(spec.group, spec.is_needed ? world : rs_group_alone(), spec.name,
                          spec.color, arena, err));
    if (spec.is_needed)
        RS_TRY(rs_agree(world, rs_group_for_device(spec.group, device, arena, err), err));
    (*spec.group)->connect_begin = start;
    (*spec.group)->connect_end = rs_seconds();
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
        .cell = {.tp = rank % t->tp, .pp = rank % cells / t->tp, .ep = rank / replica % t->ep},
        .data_rank = rank / cells,
        .data_ranks = t->dp * t->sharding,
    };
    group_spec pp = axis(&grid->pp, "pp", rank, t->tp, t->pp);
    const group_spec specs[] = {
        axis(&grid->tp, "tp", rank, 1, t->tp),
        pp,
        {.group = &grid->ends,
         .name = "ends",
         .is_needed = t->pp > 1,
         .color = grid->cell.pp == t->pp - 1 ? pp.color : rank},
        axis(&grid->sharding, "sharding", rank, cells, t->sharding),
        axis(&grid->dp, "dp", rank, replica, t->dp),
        axis(&grid->ep, "ep", rank, replica, t->ep),
    };
    for (size_t i = 0; i < RS_COUNT(specs); i++)
        RS_TRY(connect_group(specs[i], world, device, arena, err));
    grid->replicas = grid->dp;
    if (t->ep == 1)
        return RS_OK;
    return connect_group(axis(&grid->replicas, "replicas", rank, replica * t->ep, t->dp / t->ep),
                         world, device, arena, err);
}
