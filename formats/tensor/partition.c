/* Which sharding rank owns which optimizer state, under each strategy. */
#include "tensor/layout.h"

/* What GPUs, XPUs and NPUs align flat buffers to. */
#define ALIGNMENT_BYTES 256
/* With overlap the pipeline makes the buckets, and ignores the configured size. */
#define OVERLAP_BUCKET_BYTES (128 * RS_MIB)

/* A shard that the optimizer is given. */
typedef struct member {
    size_t shard;
    size_t position; /* in bucket order */
    uint64_t elements;
    rs_dtype dtype; /* of its weight */
    int chunk;
} member;

typedef struct partitioner {
    rs_layout *layout;
    rs_arena *arena;
    RS_ARRAY(member) members; /* of the current cell */
    uint64_t *loads;          /* elements that each sharding rank owns so far */
} partitioner;

static int by_size_descending(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    int order = rs_compare_u64(b->elements, a->elements);
    return order ? order : rs_compare_u64(a->shard, b->shard);
}

/* Gives each member, in order, to the rank that has the fewest elements so far. */
static rs_status assign_whole(partitioner *p, rs_error *err) {
    int ranks = p->layout->topology.sharding;
    memset(p->loads, 0, ranks * sizeof *p->loads);
    RS_EACH (m, p->members) {
        int lightest = 0;
        for (int rank = 1; rank < ranks; rank++)
            if (p->loads[rank] < p->loads[lightest])
                lightest = rank;
        p->loads[lightest] += m->elements;
        rs_flat_range whole = {.shard = m->shard, .rank = lightest, .length = m->elements};
        RS_PUSH(p->layout->flat_ranges, whole, p->arena, err);
    }
    return RS_OK;
}

/* The members lie end to end, each padded, and every rank takes an equal part of the whole. */
static rs_status split_bucket(partitioner *p, const member *first, const member *end,
                              rs_error *err) {
    uint64_t ranks = p->layout->topology.sharding;
    uint64_t multiple = ranks * (ALIGNMENT_BYTES / rs_dtype_size(first->dtype));
    uint64_t total = 0;
    for (const member *m = first; m < end; m++)
        total += rs_round_up(m->elements, multiple);
    uint64_t part = total / ranks;
    uint64_t start = 0;
    for (const member *m = first; m < end && part > 0; m++) {
        uint64_t stop = start + rs_round_up(m->elements, multiple);
        for (uint64_t at = start; at < stop;) {
            uint64_t rank = at / part;
            uint64_t length = rs_min(stop, (rank + 1) * part) - at;
            rs_flat_range range = {
                .shard = m->shard,
                .rank = (int)rank,
                .is_flat = true,
                .begin = at - start,
                .length = length,
            };
            RS_PUSH(p->layout->flat_ranges, range, p->arena, err);
            at += length;
        }
        start = stop;
    }
    return RS_OK;
}

static int by_bucket_order(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    if (a->chunk != b->chunk)
        return a->chunk - b->chunk;
    return a->dtype != b->dtype ? (int)a->dtype - (int)b->dtype
                                : rs_compare_u64(a->position, b->position);
}

/* A bucket ends once it reaches the limit, and where the type or the pipeline chunk changes. */
static rs_status assign_buckets(partitioner *p, rs_error *err) {
    const rs_topology *topology = &p->layout->topology;
    uint64_t limit = topology->bucket_bytes;
    if (topology->overlap)
        limit = topology->vpp > 1 ? UINT64_MAX : OVERLAP_BUCKET_BYTES;
    RS_SORT(p->members, by_bucket_order);
    const member *first = p->members.items;
    uint64_t bytes = 0;
    RS_EACH (m, p->members) {
        const member *next = m + 1;
        bytes += m->elements * rs_dtype_size(m->dtype);
        bool is_last = next == p->members.items + p->members.count;
        if (is_last || bytes >= limit || next->dtype != m->dtype || next->chunk != m->chunk) {
            RS_TRY(split_bucket(p, first, next, err));
            first = next;
            bytes = 0;
        }
    }
    return RS_OK;
}

/* Every rank takes an equal slice of each large member, and a replica of each small one. */
static rs_status assign_slices(partitioner *p, rs_error *err) {
    const rs_topology *topology = &p->layout->topology;
    RS_EACH (m, p->members) {
        uint64_t padded = rs_round_up(m->elements, ALIGNMENT_BYTES / rs_dtype_size(m->dtype));
        uint64_t length = rs_divide_up(padded, topology->sharding);
        for (int rank = 0; rank < topology->sharding; rank++) {
            rs_flat_range slice = {
                .shard = m->shard,
                .rank = rank,
                .is_flat = true,
                .begin = rank * length,
                .length = length,
            };
            rs_flat_range whole = {.shard = m->shard, .rank = rank, .length = m->elements};
            bool is_sliced = m->elements > topology->segment_elements;
            RS_PUSH(p->layout->flat_ranges, is_sliced ? slice : whole, p->arena, err);
        }
    }
    return RS_OK;
}

static rs_status partition_cell(partitioner *p, rs_error *err) {
    const rs_topology *topology = &p->layout->topology;
    if (topology->sharding == 1 || topology->strategy == RS_STAGE2)
        return assign_whole(p, err);
    if (topology->strategy == RS_V2)
        return assign_buckets(p, err);
    if (topology->strategy == RS_STAGE3)
        return assign_slices(p, err);
    RS_SORT(p->members, by_size_descending);
    return assign_whole(p, err);
}

static int by_shard_and_rank(const void *left, const void *right) {
    const rs_flat_range *a = left;
    const rs_flat_range *b = right;
    return a->shard != b->shard ? rs_compare_u64(a->shard, b->shard) : a->rank - b->rank;
}

rs_status rs_layout_partition(rs_layout *layout, const rs_model *model, rs_arena *arena,
                              rs_error *err) {
    const rs_topology *topology = &layout->topology;
    bool includes_frozen = topology->strategy == RS_V1 && !layout->variant.omits_frozen;
    partitioner p = {.layout = layout, .arena = arena};
    RS_NEW(p.loads, topology->sharding, arena, err);
    layout->flat_ranges = (rs_flat_ranges){0};
    for (int index = 0; index < rs_cell_count(topology); index++) {
        rs_span cell = rs_layout_cell(layout, rs_cell_at(topology, index));
        p.members.count = 0;
        for (size_t position = cell.begin; position < cell.end; position++) {
            size_t i = rs_layout_in_bucket_order(layout, cell, position);
            const rs_shard *shard = &layout->shards.items[i];
            const rs_param *param = rs_shard_param(shard, model);
            member m = {
                .shard = i,
                .position = position,
                .elements = rs_shape_elements(&shard->shape),
                .dtype = param->slots[RS_WEIGHT].dtype,
                .chunk = topology->overlap ? shard->chunk : 0,
            };
            if (!shard->is_alias &&
                (rs_param_is_trained(param) || (includes_frozen && !shard->is_buffer)))
                RS_PUSH(p.members, m, arena, err);
        }
        RS_TRY(partition_cell(&p, err));
    }
    RS_SORT(layout->flat_ranges, by_shard_and_rank);
    return RS_OK;
}
