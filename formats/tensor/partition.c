/* Which sharding rank owns which optimizer state, under each strategy. */
#include "tensor/layout.h"

/* What GPUs, XPUs and NPUs align flat buffers to. */
#define ALIGNMENT_BYTES 256
/* With overlap the pipeline makes the buckets, and ignores the configured size. */
#define OVERLAP_BUCKET_BYTES (128 * RS_MIB)

/* A shard that takes part. */
typedef struct member {
    size_t shard;
    size_t position; /* in bucket order */
    uint64_t elements;
    rs_dtype dtype; /* of its weight */
    int chunk;
} member;

typedef struct dealer {
    rs_layout *layout;
    rs_arena *arena;
    RS_ARRAY(member) members; /* of the current cell */
    uint64_t *loads;          /* (sharding) */
} dealer;

static rs_status give(dealer *d, rs_flat_range flat_range, rs_error *err) {
    RS_PUSH(d->layout->flat_ranges, flat_range, d->arena, err);
    return RS_OK;
}

static int by_size_descending(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    int order = rs_compare_u64(b->elements, a->elements);
    return order ? order : rs_compare_u64(a->shard, b->shard);
}

static rs_status deal_whole(dealer *d, rs_error *err) {
    int ranks = d->layout->topology.sharding;
    memset(d->loads, 0, ranks * sizeof *d->loads);
    RS_EACH (m, d->members) {
        int lightest = 0;
        for (int rank = 1; rank < ranks; rank++)
            if (d->loads[rank] < d->loads[lightest])
                lightest = rank;
        d->loads[lightest] += m->elements;
        RS_TRY(give(d, (rs_flat_range){m->shard, lightest, false, 0, m->elements}, err));
    }
    return RS_OK;
}

static uint64_t aligned_elements(const member *m) {
    return ALIGNMENT_BYTES / rs_dtype_size(m->dtype);
}

/* The members lie end to end, each padded, and every rank takes an equal part of the whole. */
static rs_status deal_bucket(dealer *d, const member *first, const member *end, rs_error *err) {
    uint64_t ranks = d->layout->topology.sharding;
    uint64_t multiple = ranks * aligned_elements(first);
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
            RS_TRY(give(d, (rs_flat_range){m->shard, (int)rank, true, at - start, length}, err));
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

static uint64_t bucket_limit(const rs_topology *topology) {
    if (!topology->overlap)
        return topology->bucket_bytes;
    return topology->vpp > 1 ? UINT64_MAX : OVERLAP_BUCKET_BYTES;
}

static rs_status deal_buckets(dealer *d, rs_error *err) {
    RS_SORT(d->members, by_bucket_order);
    const member *first = d->members.items;
    uint64_t bytes = 0;
    RS_EACH (m, d->members) {
        const member *next = m + 1;
        bytes += m->elements * rs_dtype_size(m->dtype);
        bool is_last = next == d->members.items + d->members.count;
        if (is_last || bytes >= bucket_limit(&d->layout->topology) || next->dtype != m->dtype ||
            next->chunk != m->chunk) {
            RS_TRY(deal_bucket(d, first, next, err));
            first = next;
            bytes = 0;
        }
    }
    return RS_OK;
}

static rs_status deal_slices(dealer *d, rs_error *err) {
    const rs_topology *topology = &d->layout->topology;
    RS_EACH (m, d->members) {
        uint64_t padded = rs_round_up(m->elements, aligned_elements(m));
        uint64_t length = rs_divide_up(padded, topology->sharding);
        for (int rank = 0; rank < topology->sharding; rank++) {
            rs_flat_range slice = {m->shard, rank, true, rank * length, length};
            rs_flat_range whole = {m->shard, rank, false, 0, m->elements};
            RS_TRY(give(d, m->elements > topology->segment_elements ? slice : whole, err));
        }
    }
    return RS_OK;
}

static rs_status deal(dealer *d, rs_error *err) {
    const rs_topology *topology = &d->layout->topology;
    if (topology->sharding == 1 || topology->strategy == RS_STAGE2)
        return deal_whole(d, err);
    if (topology->strategy == RS_V2)
        return deal_buckets(d, err);
    if (topology->strategy == RS_STAGE3)
        return deal_slices(d, err);
    RS_SORT(d->members, by_size_descending);
    return deal_whole(d, err);
}

static int by_shard_and_rank(const void *left, const void *right) {
    const rs_flat_range *a = left;
    const rs_flat_range *b = right;
    return a->shard != b->shard ? rs_compare_u64(a->shard, b->shard) : a->rank - b->rank;
}

/* Only v1 gives frozen parameters owners. */
static bool takes_part(const rs_layout *layout, const rs_shard *shard, const rs_param *param) {
    if (shard->is_alias || rs_param_is_trained(param))
        return !shard->is_alias;
    return layout->topology.strategy == RS_V1 && !layout->variant.omits_frozen && !shard->is_buffer;
}

rs_status rs_layout_partition(rs_layout *layout, const rs_model *model, rs_arena *arena,
                              rs_error *err) {
    const rs_topology *topology = &layout->topology;
    dealer d = {.layout = layout, .arena = arena};
    RS_NEW(d.loads, topology->sharding, arena, err);
    layout->flat_ranges = (rs_flat_ranges){0};
    for (int index = 0; index < rs_cell_count(topology); index++) {
        rs_span cell = rs_layout_cell(layout, rs_cell_at(topology, index));
        d.members.count = 0;
        for (size_t position = cell.begin; position < cell.end; position++) {
            size_t i = rs_layout_in_bucket_order(layout, cell, position);
            const rs_shard *shard = &layout->shards.items[i];
            const rs_param *param = rs_shard_param(shard, model);
            member m = {i, position, rs_shape_elements(&shard->shape),
                        param->slots[RS_WEIGHT].dtype, topology->overlap ? shard->chunk : 0};
            if (takes_part(layout, shard, param))
                RS_PUSH(d.members, m, arena, err);
        }
        RS_TRY(deal(&d, err));
    }
    RS_SORT(layout->flat_ranges, by_shard_and_rank);
    return RS_OK;
}
