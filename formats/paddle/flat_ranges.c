/* Checks the stored flat ranges against the sharding strategy, and infers the sizes that made them.
 * Rank files do not record their rank, so these checks also find two that were swapped. */
#include "hybrid.h"

static rs_label optimizer_file(const rs_hybrid_reader *r, const rs_flat_range *flat_range) {
    rs_cell cell = r->metadata->layout.shards.items[flat_range->shard].cell;
    return rs_hybrid_file(r, RS_OPTIMIZER_FILE, cell, flat_range->rank);
}

static rs_status fail_misplaced(const rs_hybrid_reader *r, const rs_flat_range *flat_range,
                                int proper_rank) {
    rs_flat_range proper = {.shard = flat_range->shard, .rank = proper_rank};
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s/%s holds state of '%s' where %s should; one of them is misnamed, or is from "
                   "another checkpoint (if the job orders its parameters in a way of its own, give "
                   "--trust-file-names)",
                   r->metadata->path, optimizer_file(r, flat_range).text,
                   r->metadata->layout.shards.items[flat_range->shard].name,
                   optimizer_file(r, &proper).text);
}

/* ---- v1 and stage 2: owners. ---- */

/* The sharded variant records the owners, those of frozen parameters too if it gave them any. */
static rs_status adopt_recorded_owners(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    rs_flat_ranges all = {0};
    RS_EACH (shard, layout->shards) {
        const json_object *meta = r->cells[rs_cell_index(&layout->topology, shard->cell)];
        const json_object *owners = rs_json_get(meta, "param2rank");
        rs_span stored = rs_layout_flat_ranges(layout, shard - layout->shards.items);
        rs_flat_range flat_range = {.shard = shard - layout->shards.items,
                                    .length = rs_shape_elements(&shard->shape)};
        int64_t owner = -1;
        if (!shard->is_alias)
            rs_json_integer(&owner, rs_json_get(owners, shard->runtime_name));
        flat_range.rank = owner >= 0 && owner < layout->topology.sharding ? (int)owner : -1;
        if (stored.begin < stored.end && flat_range.rank < 0)
            flat_range.rank = layout->flat_ranges.items[stored.begin].rank;
        if (stored.begin < stored.end &&
            layout->flat_ranges.items[stored.begin].rank != flat_range.rank)
            return fail_misplaced(r, &layout->flat_ranges.items[stored.begin], flat_range.rank);
        bool is_lost = !rs_param_has(rs_shard_param(shard, &r->metadata->model), RS_WEIGHT);
        if (flat_range.rank >= 0 && is_lost)
            return rs_fail(
                r->err, RS_ECORRUPT,
                "%s/%s lacks the master of %s ('%s'), which it owns; it is from another checkpoint",
                r->metadata->path, optimizer_file(r, &flat_range).text, shard->runtime_name,
                shard->name);
        if (flat_range.rank >= 0)
            RS_PUSH(all, flat_range, r->metadata->arena, r->err);
        else if (!shard->is_alias && !shard->is_buffer)
            layout->variant.omits_frozen = true;
    }
    layout->flat_ranges = all;
    return RS_OK;
}

typedef enum owner_match {
    UNLIKE,
    RENAMED, /* equal after a permutation of the ranks */
    EQUAL,
} owner_match;

/* How the stored owners compare with those of a trial layout. RENAMED sets *misplaced. */
static owner_match compare_owners(const rs_flat_range **misplaced, const rs_layout *stored,
                                  const rs_layout *trial, int *renaming) {
    int ranks = trial->topology.sharding;
    int cell = -1;
    *misplaced = NULL;
    RS_EACH (flat_range, stored->flat_ranges) {
        int its_cell =
            rs_cell_index(&stored->topology, stored->shards.items[flat_range->shard].cell);
        if (its_cell != cell)
            memset(renaming, -1, ranks * sizeof *renaming);
        cell = its_cell;
        int proper =
            trial->flat_ranges.items[rs_layout_flat_ranges(trial, flat_range->shard).begin].rank;
        if (renaming[proper] >= 0 && renaming[proper] != flat_range->rank)
            return UNLIKE;
        renaming[proper] = flat_range->rank;
        if (proper != flat_range->rank && !*misplaced)
            *misplaced = flat_range;
    }
    return *misplaced ? RENAMED : EQUAL;
}

/* The plain variant records no owners. In fp32 they are all that tells v1 from stage 2. */
static rs_status infer_plain_owners(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    bool could_be_stage2 = rs_main_dtype(&r->metadata->model) == RS_F32 && layout->topology.pp == 1;
    rs_layout trials[3] = {*layout, *layout, *layout};
    trials[1].variant.omits_frozen = true;
    trials[2].topology.strategy = could_be_stage2 ? RS_STAGE2 : layout->topology.strategy;
    int *renaming;
    RS_NEW(renaming, layout->topology.sharding, r->scratch, r->err);
    const rs_flat_range *misplaced = NULL;
    int proper_rank = 0;
    for (rs_layout *trial = trials; trial < trials + RS_COUNT(trials); trial++) {
        const rs_flat_range *first;
        RS_TRY(rs_layout_partition(trial, &r->metadata->model, r->metadata->arena, r->err));
        owner_match found = compare_owners(&first, layout, trial, renaming);
        if (found == EQUAL) {
            *layout = *trial;
            return RS_OK;
        }
        if (found == RENAMED) {
            misplaced = first;
            proper_rank =
                trial->flat_ranges.items[rs_layout_flat_ranges(trial, first->shard).begin].rank;
        }
    }
    if (misplaced)
        return fail_misplaced(r, misplaced, proper_rank);
    r->kept->has_own_owners = true;
    return RS_OK;
}

/* ---- v2: buckets. ---- */

/* Every bucket runs from rank 0 to the last rank in equal parts, which shows where it ends. */
typedef struct bucket_walk {
    const rs_flat_range *last; /* of the open bucket; NULL between buckets */
    uint64_t part;             /* elements on rank 0 */
    uint64_t on_rank;          /* elements on the rank of `last` so far */
    uint64_t bytes;            /* of its parameters, unpadded */
    uint64_t closed_bytes;     /* of the bucket before it, if that closed for its size */
} bucket_walk;

/* The limit lies in (above, at_most]. */
typedef struct limit_range {
    uint64_t above;
    uint64_t at_most;
} limit_range;

static rs_status step_flat_range(rs_hybrid_reader *r, bucket_walk *walk,
                                 const rs_flat_range *flat_range) {
    bool is_rank_full = walk->last && walk->last->rank > 0 && walk->on_rank == walk->part;
    int previous = walk->last ? walk->last->rank : 0;
    bool moves_on =
        flat_range->rank == previous + 1 && walk->last && (previous == 0 || is_rank_full);
    if (!moves_on && (flat_range->rank != previous || is_rank_full))
        return fail_misplaced(r, flat_range, previous + is_rank_full);
    walk->on_rank = (moves_on ? 0 : walk->on_rank) + flat_range->length;
    walk->part = flat_range->rank == 0 ? walk->on_rank : walk->part;
    walk->last = flat_range;
    return RS_OK;
}

static rs_status step_shard(rs_hybrid_reader *r, bucket_walk *walk, limit_range *range,
                            size_t index, rs_dtype dtype) {
    const rs_layout *layout = &r->metadata->layout;
    rs_span flat_ranges = rs_layout_flat_ranges(layout, index);
    if (walk->closed_bytes > 0)
        range->at_most = rs_min(range->at_most, walk->closed_bytes);
    range->above = rs_max(range->above, walk->bytes);
    walk->bytes += rs_shape_elements(&layout->shards.items[index].shape) * rs_dtype_size(dtype);
    for (size_t i = flat_ranges.begin; i < flat_ranges.end; i++)
        RS_TRY(step_flat_range(r, walk, &layout->flat_ranges.items[i]));
    if (walk->last && walk->last->rank == layout->topology.sharding - 1 &&
        walk->on_rank == walk->part)
        *walk = (bucket_walk){.closed_bytes = walk->bytes};
    return RS_OK;
}

/* Walks the buckets of one type, and of one chunk if the pipeline made them. */
static rs_status walk_buckets(rs_hybrid_reader *r, limit_range *range, rs_span shards,
                              rs_dtype dtype, int chunk) {
    const rs_layout *layout = &r->metadata->layout;
    bucket_walk walk = {0};
    for (size_t position = shards.begin; position < shards.end; position++) {
        size_t i = rs_layout_in_bucket_order(layout, shards, position);
        const rs_shard *shard = &layout->shards.items[i];
        rs_span flat_ranges = rs_layout_flat_ranges(layout, i);
        bool is_in_chunk = !layout->topology.overlap || shard->chunk == chunk;
        if (flat_ranges.begin < flat_ranges.end && is_in_chunk &&
            rs_shard_param(shard, &r->metadata->model)->slots[RS_WEIGHT].dtype == dtype)
            RS_TRY(step_shard(r, &walk, range, i, dtype));
    }
    if (!walk.last)
        return RS_OK;
    rs_flat_range next = {.shard = walk.last->shard,
                          .rank = walk.last->rank + (walk.on_rank == walk.part)};
    return rs_fail(
        r->err, RS_ECORRUPT,
        "%s/%s is missing, or is from another checkpoint: the bucket that holds '%s' does "
        "not divide evenly among the ranks",
        r->metadata->path, optimizer_file(r, &next).text, layout->shards.items[next.shard].name);
}

static rs_status infer_bucket_size(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    rs_topology *topology = &layout->topology;
    limit_range range = {.at_most = UINT64_MAX};
    for (int index = 0; index < rs_cell_count(topology); index++) {
        rs_cell cell = rs_cell_at(topology, index);
        int chunks = topology->overlap ? topology->vpp : 1;
        for (int i = 0; i < chunks * RS_DTYPE_COUNT; i++)
            RS_TRY(walk_buckets(r, &range, rs_layout_cell(layout, cell), i % RS_DTYPE_COUNT,
                                cell.pp + i / RS_DTYPE_COUNT * topology->pp));
    }
    layout->variant.omits_frozen = true;
    uint64_t candidates[] = {r->job.bucket_bytes, topology->bucket_bytes,
                             rs_round_up(range.above + 1, RS_MIB), range.at_most};
    for (size_t i = 0; i < RS_COUNT(candidates) && !topology->overlap; i++) {
        if (candidates[i] > range.above && candidates[i] <= range.at_most) {
            topology->bucket_bytes = candidates[i];
            break;
        }
    }
    return RS_OK;
}

/* ---- Stage 3: the segment size. ---- */

static rs_status infer_segment_size(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    uint64_t largest_whole = 0;
    uint64_t smallest_sliced = UINT64_MAX;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        rs_span span = rs_layout_flat_ranges(layout, shard);
        const rs_flat_range *flat_ranges = layout->flat_ranges.items + span.begin;
        uint64_t elements = rs_shape_elements(&layout->shards.items[shard].shape);
        for (int rank = 0; rank < layout->topology.sharding && span.begin < span.end; rank++) {
            rs_flat_range absent = {.shard = shard, .rank = rank};
            if (span.begin + rank == span.end || flat_ranges[rank].rank != rank ||
                flat_ranges[rank].length != flat_ranges[0].length)
                return rs_fail(r->err, RS_ECORRUPT,
                               "%s/%s lacks its equal part of '%s'; it is from another checkpoint",
                               r->metadata->path, optimizer_file(r, &absent).text,
                               layout->shards.items[shard].name);
            if (flat_ranges[rank].is_flat)
                smallest_sliced = rs_min(smallest_sliced, elements);
            else
                largest_whole = rs_max(largest_whole, elements);
        }
    }
    uint64_t *segment = &layout->topology.segment_elements;
    if (*segment < largest_whole || *segment >= smallest_sliced)
        *segment = rs_max(largest_whole, 1);
    return RS_OK;
}

/* ---- The last ranks of a plain checkpoint, whose absence no file name shows. ---- */

#define MOST_MISSING_RANKS 8

static bool is_start_of(const rs_layout *stored, const rs_layout *trial) {
    const rs_flat_range *next = stored->flat_ranges.items;
    const rs_flat_range *end = next + stored->flat_ranges.count;
    bool is_any_lost = false;
    RS_EACH (flat_range, trial->flat_ranges) {
        if (flat_range->rank >= stored->topology.sharding) {
            rs_span held = rs_layout_flat_ranges(stored, flat_range->shard);
            bool is_replica = !flat_range->is_flat && held.begin < held.end;
            is_any_lost |=
                !is_replica &&
                rs_flat_range_elements(flat_range, &stored->shards.items[flat_range->shard]) > 0;
            continue;
        }
        if (next == end || next->shard != flat_range->shard || next->rank != flat_range->rank ||
            next->length != flat_range->length)
            return false;
        next++;
    }
    return next == end && is_any_lost;
}

/* What looks frozen, or cut short, may be exactly what further ranks would own. */
static rs_status check_last_ranks(rs_hybrid_reader *r, rs_strategy strategy, rs_arena *scratch) {
    const rs_layout *layout = &r->metadata->layout;
    rs_layout trial = *layout;
    rs_model model;
    RS_TRY(rs_model_copy(&model, &r->metadata->model, scratch, r->err));
    RS_EACH (shard, layout->shards)
        if (!shard->is_buffer)
            model.params.items[shard->boxes.items[0].param].slots[RS_MOMENT1].dtype = RS_F32;
    trial.topology.strategy = strategy;
    for (int missing = 1; missing <= MOST_MISSING_RANKS; missing++) {
        trial.topology.sharding = layout->topology.sharding + missing;
        RS_TRY(rs_layout_partition(&trial, &model, scratch, r->err));
        if (is_start_of(layout, &trial))
            return rs_fail(
                r->err, RS_ECORRUPT,
                "%s/%s is missing: the other files are those of sharding %d (if the "
                "rest of the model is frozen, give --trust-file-names)",
                r->metadata->path,
                optimizer_file(r, &(rs_flat_range){.rank = layout->topology.sharding}).text,
                trial.topology.sharding);
    }
    return RS_OK;
}

static rs_status check_complete(rs_hybrid_reader *r) {
    rs_strategy strategy = r->metadata->layout.topology.strategy;
    if (r->meta || r->source->manifest || r->job.degrees[RS_AXIS_SHARD] > 0)
        return RS_OK;
    RS_TRY_IN_SCRATCH(scratch, check_last_ranks(r, strategy, &scratch));
    if (strategy == RS_V1) /* which in fp32 may yet turn out to be stage 2 */
        RS_TRY_IN_SCRATCH(scratch, check_last_ranks(r, RS_STAGE2, &scratch));
    return RS_OK;
}

rs_status rs_hybrid_check_flat_ranges(rs_hybrid_reader *r) {
    const rs_topology *topology = &r->metadata->layout.topology;
    /* The checksums of a folder that we wrote have tied each file to its name already. */
    bool is_trusted = rs_paddle_trusts_file_names(r->source) ||
                      (r->source->manifest && topology->strategy == RS_V2);
    bool is_plain = !r->meta && topology->sharding > 1 && topology->strategy <= RS_V2;
    r->metadata->subformat = is_plain ? RS_PLAIN : NULL;
    if (topology->sharding == 1)
        return RS_OK;
    if (!rs_model_is_trained(&r->metadata->model)) { /* before the first step, nothing is sharded */
        if (r->job.bucket_bytes)
            r->metadata->layout.topology.bucket_bytes = r->job.bucket_bytes;
        return RS_OK;
    }
    if (topology->strategy == RS_STAGE3)
        RS_TRY(infer_segment_size(r));
    if (!is_trusted && r->buffers.count == 0)
        RS_TRY(check_complete(r));
    if (topology->strategy == RS_V2 && !is_trusted)
        RS_TRY(infer_bucket_size(r));
    if (topology->strategy == RS_V1 || topology->strategy == RS_STAGE2) {
        const rs_flat_ranges *all = &r->metadata->layout.flat_ranges;
        for (size_t i = 1; i < all->count; i++) /* each shard has one owner */
            if (all->items[i].shard == all->items[i - 1].shard)
                return fail_misplaced(r, &all->items[i], all->items[i - 1].rank);
        if (r->meta || !is_trusted)
            RS_TRY(r->meta ? adopt_recorded_owners(r) : infer_plain_owners(r));
    }
    return RS_OK;
}
