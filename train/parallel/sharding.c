#include "parallel/sharding.h"

static void zero(rs_device *device, rs_matrix flat) {
    device->zero(device, flat.data, flat.cols * rs_dtype_size(flat.dtype));
}

static void sum_onto_owners(const rs_state *state, const rs_bucket *bucket) {
    rs_collective kind = bucket->owner == RS_EQUAL_SLICES ? RS_REDUCE_SCATTER
                         : bucket->owner == RS_EVERY_RANK ? RS_ALL_REDUCE
                                                          : RS_REDUCE;
    rs_communicate(state->grid->sharding, kind, bucket->gradients.whole, bucket->owner);
}

static void spread_from_owners(const rs_state *state, const rs_bucket *bucket) {
    rs_collective kind = bucket->owner == RS_EQUAL_SLICES ? RS_ALL_GATHER : RS_BROADCAST;
    if (bucket->owner != RS_EVERY_RANK)
        rs_communicate(state->grid->sharding, kind, bucket->weights.whole, bucket->owner);
}

/* Where the owned part belongs in the whole. */
static rs_matrix place_of_owned(const rs_bucket *bucket, const rs_flat *flat) {
    return rs_matrix_cols(flat->whole, bucket->first_owned, flat->owned.cols);
}

static void carve(rs_flat *flat, rs_carver *carver) {
    if (flat->is_transient)
        flat->whole = rs_carve(carver, flat->whole.dtype, 1, flat->whole.cols);
}

/* A transient bucket holds one tensor. */
void rs_sharding_carve(const rs_tensor_list *tensors, rs_carver *weights, rs_carver *gradients) {
    RS_EACH (tensor, *tensors) {
        carve(&(*tensor)->bucket->weights, weights);
        carve(&(*tensor)->bucket->gradients, gradients);
    }
}

void rs_sharding_enlist(const rs_tensor_list *tensors) {
    RS_EACH (tensor, *tensors)
        (*tensor)->bucket->uses++;
}

void rs_sharding_before_use(const rs_state *state, const rs_tensor_list *tensors,
                            bool is_backward) {
    rs_device *device = state->device;
    RS_EACH (tensor, *tensors) {
        const rs_bucket *bucket = (*tensor)->bucket;
        if (bucket->weights.is_transient) {
            device->add(device, place_of_owned(bucket, &bucket->weights), RS_NO_MATRIX,
                        bucket->weights.owned, RS_NO_DROPOUT);
            spread_from_owners(state, bucket);
        }
        if (is_backward && bucket->gradients.is_transient)
            zero(device, bucket->gradients.whole);
    }
}

void rs_sharding_after_backward(const rs_state *state, const rs_tensor_list *tensors) {
    rs_device *device = state->device;
    RS_EACH (tensor, *tensors) {
        const rs_bucket *bucket = (*tensor)->bucket;
        if (!bucket->gradients.is_transient)
            continue;
        sum_onto_owners(state, bucket);
        device->add(device, bucket->gradients.owned, bucket->gradients.owned,
                    place_of_owned(bucket, &bucket->gradients), RS_NO_DROPOUT);
    }
}

/* Of the bucket's elements [begin, end), sums those that this rank owns. */
static void sum_range(rs_group *replicas, const rs_bucket *bucket, uint64_t begin, uint64_t end) {
    rs_matrix owned = bucket->gradients.owned;
    begin = rs_max(begin, bucket->first_owned);
    end = rs_min(end, bucket->first_owned + owned.cols);
    if (begin < end)
        rs_all_reduce(replicas, rs_matrix_cols(owned, begin - bucket->first_owned, end - begin));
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

void rs_sharding_reduce_gradients(const rs_state *state) {
    RS_EACH (bucket, state->buckets) {
        if (!bucket->gradients.is_transient)
            sum_onto_owners(state, bucket);
        sum_over_replicas(state, bucket);
    }
}

void rs_sharding_clear_gradients(const rs_state *state) {
    RS_EACH (bucket, state->buckets) {
        const rs_flat *gradients = &bucket->gradients;
        zero(state->device, gradients->is_transient ? gradients->owned : gradients->whole);
    }
}

void rs_sharding_spread_weights(const rs_state *state) {
    RS_EACH (bucket, state->buckets)
        if (!bucket->weights.is_transient)
            spread_from_owners(state, bucket);
}
