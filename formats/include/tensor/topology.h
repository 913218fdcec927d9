/* How a job is spread over ranks. The converter and the trainer share this type. */
#ifndef RS_TENSOR_TOPOLOGY_H
#define RS_TENSOR_TOPOLOGY_H

#include "store/json.h"

#define RS_MAX_DEGREE 65536
#define RS_MAX_RANKS (1 << 20)
#define RS_DEFAULT_BUCKET_BYTES (256 * RS_MIB)
#define RS_DEFAULT_SEGMENT (UINT64_C(1) << 20)

typedef enum rs_strategy {
    RS_V1,     /* whole tensors, largest first to the least loaded rank */
    RS_V2,     /* equal flat slices of buckets of tensors */
    RS_STAGE2, /* as v1, in parameter order */
    RS_STAGE3, /* equal flat slices of each large tensor; small ones on every rank */
    RS_STRATEGY_COUNT,
} rs_strategy;

extern const char *const rs_strategy_names[RS_STRATEGY_COUNT];

typedef struct rs_topology {
    int tp;
    int pp;
    int vpp;
    int ep;
    int dp; /* replicas store nothing, so no layout depends on it */
    int sharding;
    rs_strategy strategy;
    uint64_t bucket_bytes;     /* v2: a bucket closes once it reaches this */
    bool overlap;              /* v2: the pipeline makes the buckets, chunk by chunk */
    uint64_t segment_elements; /* stage 3: larger tensors are sliced */
    rs_indices stage_layers;   /* layers in each of the pp * vpp chunks; empty for the usual cut */
} rs_topology;

/* One rank, with the default sizes. */
extern const rs_topology rs_single_rank;

/* The ranks that differ only in sharding and data-parallel position. */
typedef struct rs_cell {
    int tp;
    int pp;
    int ep;
} rs_cell;

static inline int rs_cell_count(const rs_topology *topology) {
    return topology->tp * topology->pp * topology->ep;
}

static inline int rs_cell_index(const rs_topology *topology, rs_cell cell) {
    return (cell.tp * topology->pp + cell.pp) * topology->ep + cell.ep;
}

static inline rs_cell rs_cell_at(const rs_topology *topology, int index) {
    return (rs_cell){index / topology->ep / topology->pp, index / topology->ep % topology->pp,
                     index % topology->ep};
}

/* Checks what does not depend on the model: ranges, and that the parts agree. */
rs_status rs_topology_check(const rs_topology *topology, rs_error *err);
/* Whether the same tensors go to each stage. */
bool rs_same_stages(const rs_topology *a, const rs_topology *b);
/* Whether each cell holds the same tensors. */
bool rs_same_cells(const rs_topology *a, const rs_topology *b);
/* Whether a cell's tensors are partitioned in the same way. */
bool rs_same_sharding(const rs_topology *a, const rs_topology *b);

/* A pipeline sees a model as layers + 3 items: embedding, layers, final norm, head. It cuts them
 * into pp * vpp chunks, and chunk c runs on stage c % pp. */
#define RS_ITEMS_BESIDE_LAYERS 3
rs_status rs_check_stages(const rs_topology *topology, size_t layers, rs_error *err);
int rs_chunk_of_item(const rs_topology *topology, size_t layers, size_t item);

rs_label rs_topology_label(const rs_topology *topology); /* "tp 2, pp 2, sharding 4 (v2)" */
/* The same with a framework's own word for the strategy, if that is not NULL. */
rs_label rs_topology_label_as(const rs_topology *topology, const char *scheme);
void rs_topology_to_json(rs_json_writer *json, const char *key, const rs_topology *topology);
rs_status rs_topology_from_json(rs_topology *out, const json_object *json, rs_arena *arena,
                                rs_error *err);

#endif
