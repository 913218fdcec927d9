/* Where a rank stands in the topology, and the groups that follow from that. From the slowest axis
 * to the fastest, ranks go by dp, sharding, pp and tp. */
#ifndef RS_TRAIN_PARALLEL_GRID_H
#define RS_TRAIN_PARALLEL_GRID_H

#include "comm/group.h"
#include "layout/topology.h"

typedef struct rs_grid {
    rs_group *world;
    /* The ranks that differ from this one only along one axis. These carry device memory. */
    rs_group *tp;
    rs_group *sharding;
    rs_group *dp;
    rs_cell cell;
    int data_rank; /* dp and sharding both divide the batch */
    int data_ranks;
} rs_grid;

static inline int64_t rs_topology_ranks(const rs_topology *topology) {
    return (int64_t)topology->tp * topology->pp * topology->dp * topology->sharding;
}

static inline int rs_rank_at(const rs_topology *topology, rs_cell cell, int data_rank) {
    return (data_rank * topology->pp + cell.pp) * topology->tp + cell.tp;
}

/* Collective. */
rs_status rs_grid_init(rs_grid *grid, rs_group *world, const rs_topology *topology, rs_arena *arena,
                       rs_error *err);

#endif
