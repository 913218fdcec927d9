/* A rank's coordinates in the topology, and its process groups. From the slowest axis
 * to the fastest, ranks go by dp, sharding, pp and tp. Each run of ep neighbours along dp divides
 * the experts, so ep adds no ranks. */
#ifndef RS_TRAIN_PARALLEL_GRID_H
#define RS_TRAIN_PARALLEL_GRID_H

#include "comm/group.h"
#include "tensor/topology.h"

typedef struct rs_grid {
    rs_group *world; /* for host memory; all others carry device memory */
    /* The ranks that differ from this one only along one axis. */
    rs_group *tp;
    rs_group *pp;
    rs_group *sharding;
    rs_group *dp;
    rs_group *ep;       /* of those in dp, the ones that have each expert once between them */
    rs_group *replicas; /* of those in dp, the ones with the same experts; dp itself if ep is 1 */
    rs_group *ends;     /* the first and the last of pp; on other stages, a group of one */
    rs_cell cell;
    int data_rank; /* dp and sharding both divide the batch */
    int data_ranks;
} rs_grid;

static inline int64_t rs_topology_ranks(const rs_topology *topology) {
    return (int64_t)topology->tp * topology->pp * topology->dp * topology->sharding;
}

/* Collective. */
rs_status rs_grid_init(rs_grid *grid, rs_group *world, rs_device *device,
                       const rs_topology *topology, rs_arena *arena, rs_error *err);

#endif
