#include "parallel/sharding.h"

#include "log/profile.h"

static void zero(rs_device *device, rs_matrix flat) {
    device->zero(device, flat.data, flat.cols * rs_dtype_size(flat.dtype));
}

/* The two copies of a tied tensor lie in different places of different groups, and must stay equal.
 */
static void sum(rs_group *group, const rs_bucket *bucket, rs_collective kind, rs_matrix gradients) {
    if (group->unordered && !bucket->is_tied)
        group = group->unordered;
    if (bucket->is_started)
        rs_start_collective(group, kind, gradients, bucket->owner);
    else
        rs_communicate(group, kind, gradients, bucket->owner);
}

static void sum_onto_owners(const rs_state *state, const rs_bucket *bucket) {
    rs_collective kind = bucket->owner == RS_EQUAL_SLICES ? RS_REDUCE_SCATTER
                         : bucket->owner == RS_EVERY_RANK ? RS_ALL_REDUCE
                                                          : RS_REDUCE;
    sum(state->grid->sharding, bucket, kind, bucket->gradients.whole);
}

static void gather_from_owners(const rs_state *state, const rs_bucket *bucket) {
    rs_collective kind = bucket->owner == RS_EQUAL_SLICES ? RS_ALL_GATHER : RS_BROADCAST;
    if (bucket->owner != RS_EVERY_RANK)
        rs_communicate(state->grid->sharding, kind, bucket->weights.whole, bucket->owner);
}

/* Where the owned part belongs in the whole. */
static rs_matrix place_of_owned(const rs_bucket *bucket, const rs_flat_buffer *flat) {
    return rs_matrix_cols(flat->whole, bucket->first_owned, flat->owned.cols);
}

static void alloc_buffers(rs_flat_buffer *flat, rs_bump *bump) {
    if (flat->is_transient)
        flat->whole = rs_bump_alloc(bump, flat->whole.dtype, 1, flat->whole.cols);
}

/* A transient bucket holds one tensor. */
void rs_sharding_alloc(const rs_tensor_list *tensors, rs_bump *weights, rs_bump *gradients) {
    RS_EACH (tensor, *tensors) {
        alloc_buffers(&(*tensor)->bucket->weights, weights);
        alloc_buffers(&(*tensor)->bucket->gradients, gradients);
    }
}

void rs_sharding_count_uses(const rs_tensor_list *tensors) {
    RS_EACH (tensor, *tensors)
        (*tensor)->bucket->uses++;
}

void rs_sharding_before_use(const rs_state *state, const rs_tensor_list *tensors,
                            bool is_backward) {
    rs_device *device = state->device;
    RS_EACH (tensor, *tensors) {
        rs_bucket *bucket = (*tensor)->bucket;
        if (is_backward)
            rs_state_provide_gradients(state, bucket);
        if (bucket->weights.is_transient) {
            device->add(device, place_of_owned(bucket, &bucket->weights), RS_NO_MATRIX,
                        bucket->weights.owned, RS_NO_DROPOUT);
            gather_from_owners(state, bucket);
        }
        if (is_backward && bucket->gradients.is_transient)
            zero(device, bucket->gradients.whole);
    }
}

/* Of the bucket's elements [begin, end), sums those that this rank owns. */
static void sum_range(rs_group *replicas, const rs_bucket *bucket, uint64_t begin, uint64_t end) {
    rs_matrix owned = bucket->gradients.owned;
    begin = rs_max(begin, bucket->first_owned);
    end = rs_min(end, bucket->first_owned + owned.cols);
    if (begin < end)
        sum(replicas, bucket, RS_ALL_REDUCE,
            rs_matrix_cols(owned, begin - bucket->first_owned, end - begin));
}

/* One collective for each run of members with the same replicas: experts have fewer. */
static void sum_over_replicas(const rs_state *state, const rs_bucket *bucket) {
    rs_group *replicas = state->grid->dp;
    uint64_t begin = 0;
    for (size_t i = bucket->tensors.begin; i < bucket->tensors.end; i++) {
        const rs_tensor *tensor = &state->tensors.items[i];
        if (tensor->bucket != bucket || rs_replicas_of(state, tensor) == replicas)
            continue;
        sum_range(replicas, bucket, begin, tensor->offset);
        replicas = rs_replicas_of(state, tensor);
        begin = tensor->offset;
    }
    sum_range(replicas, bucket, begin, bucket->elements);
}

static void sum_over_data_ranks(const rs_state *state, const rs_bucket *bucket) {
    if (!bucket->gradients.is_transient)
        sum_onto_owners(state, bucket);
    sum_over_replicas(state, bucket);
}

/* Transient buckets keep the sharding group busy in every pass. */
static bool can_reduce_early(const rs_state *state, const rs_bucket *bucket) {
    return state->overlaps && !bucket->is_tied &&
           (bucket->gradients.is_transient || !state->has_transient_buckets);
}

void rs_sharding_after_backward(const rs_state *state, const rs_tensor_list *tensors) {
    rs_device *device = state->device;
    RS_EACH (tensor, *tensors) {
        rs_bucket *bucket = (*tensor)->bucket;
        if (bucket->gradients.is_transient) {
            sum_onto_owners(state, bucket);
            device->add(device, bucket->gradients.owned, bucket->gradients.owned,
                        place_of_owned(bucket, &bucket->gradients), RS_NO_DROPOUT);
        }
        bucket->is_started = --bucket->awaited == 0 && can_reduce_early(state, bucket);
        if (bucket->is_started)
            sum_over_data_ranks(state, bucket);
    }
}

/* Each tensor-parallel rank sums a tensor that is not split in groups of its own. Unordered sums
 * may round otherwise there, so all take the first rank's. Their buckets and owners are alike. */
static void equalise_copies(const rs_state *state) {
    const rs_grid *grid = state->grid;
    if (!grid->sharding->unordered && !grid->dp->unordered)
        return;
    RS_EACH (tensor, state->tensors)
        if (!tensor->is_split)
            rs_communicate(grid->tp, RS_BROADCAST, rs_owned(tensor, &tensor->bucket->gradients), 0);
}

void rs_sharding_reduce_gradients(const rs_state *state) {
    double begin = rs_profile_clock(state->profile);
    rs_await_collectives(state->grid->sharding);
    rs_await_collectives(state->grid->dp);
    rs_await_collectives(state->grid->replicas);
    /* Tied gradients are summed first, and whole: the two stages may shard them differently. */
    RS_EACH (tensor, state->tensors) {
        if (!tensor->is_tied)
            continue;
        double tied_begin = rs_profile_clock(state->profile);
        rs_all_reduce(state->grid->ends, rs_gradient(tensor));
        rs_profile_add(state->profile, "allreduce_shared_weight_gradients", tied_begin);
    }
    RS_EACH (bucket, state->buckets)
        if (!bucket->is_started)
            sum_over_data_ranks(state, bucket);
    equalise_copies(state);
    rs_profile_add(state->profile, "all-reduce", begin);
}

void rs_sharding_begin_step(const rs_state *state, uint64_t passes) {
    RS_EACH (bucket, state->buckets) {
        const rs_flat_buffer *gradients = &bucket->gradients;
        bucket->awaited = passes * bucket->uses;
        bucket->is_started = false;
        if (!state->releases_gradients)
            zero(state->device, gradients->is_transient ? gradients->owned : gradients->whole);
    }
}

void rs_sharding_gather_weights(const rs_state *state) {
    RS_EACH (bucket, state->buckets)
        if (!bucket->weights.is_transient)
            gather_from_owners(state, bucket);
}
