/* What one rank of a job holds in host memory: the side of a save or a load that is not a file. */
#ifndef RS_ENGINE_LOCAL_STATE_H
#define RS_ENGINE_LOCAL_STATE_H

#include "engine/conversion.h"

/* A flat range of a rectangle of one parameter. */
typedef struct rs_local_range {
    rs_rect rect;
    uint64_t first; /* in the rectangle's elements, row after row */
    uint64_t count; /* 0 if the rank holds none; what reaches past the rectangle is ignored */
    char *values[RS_MAX_SLOTS]; /* (count), in the model's types; NULL leaves a slot out */
} rs_local_range;

typedef struct rs_local_state {
    const rs_model *model;
    rs_local_range *params; /* (the model's parameters) */
} rs_local_state;

/* The lowest global rank with this cell and sharding rank. Ranks are ordered by ep, sharding, pp
 * and tp, from the slowest axis to the fastest. */
static inline int rs_rank_at(const rs_topology *topology, rs_cell cell, int sharding_rank) {
    int data_rank = cell.ep * topology->sharding + sharding_rank;
    return (data_rank * topology->pp + cell.pp) * topology->tp + cell.tp;
}

/* Refuses a checkpoint whose parameters, shapes or ties are not the model's. */
rs_status rs_local_state_check(const rs_model *model, const rs_model *found, rs_error *err);
/* Fills the local state from a source that passed that check. A master that the source lacks comes
 * from its weight, and a weight of another type from its master. */
rs_status rs_local_state_load(uint64_t *bytes_read, const rs_local_state *local,
                              const rs_metadata *source, const rs_resources *resources,
                              rs_error *err);

#endif
