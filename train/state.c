#include "state.h"

#define ALIGNMENT 64    /* elements, for tensors that the layout does not pad */
#define SMALL_BUCKETS 8 /* for each owner */

rs_status rs_state_allocate(void **out, rs_state *state, rs_purpose purpose, uint64_t bytes,
                            rs_error *err) {
    state->bytes[purpose] += bytes;
    return state->device->allocate(out, state->device, bytes, state->arena, err);
}

static rs_bucket *new_bucket(rs_state *state, int owner) {
    rs_bucket *bucket = &state->buckets.items[state->buckets.count++];
    bucket->owner = owner;
    return bucket;
}

/* Stage 2 and stage 3 reduce a tensor's gradient as soon as it is made, unless all own it. */
static bool reduces_at_once(const rs_topology *topology, int owner) {
    return owner != RS_EVERY_RANK &&
           (topology->strategy == RS_STAGE2 || topology->strategy == RS_STAGE3);
}

/* Of weights that are multiplied as one matrix where they lie end to end, the ending of the name of
 * the one before this; or NULL. */
static const char *predecessor_of(const rs_tensor *tensor) {
    static const char *const pairs[][2] = {{".q_proj.weight", ".k_proj.weight"},
                                           {".k_proj.weight", ".v_proj.weight"},
                                           {".gate_proj.weight", ".up_proj.weight"},
                                           {".w1.weight", ".w3.weight"}};
    for (size_t i = 0; i < RS_COUNT(pairs); i++)
        if (rs_ends_with(tensor->param->name, pairs[i][1]))
            return pairs[i][0];
    return NULL;
}

/* Moves the newest tensor back to just after its predecessor, unless the layout fixes its place. */
static void join_predecessor(rs_state *state, const rs_layout *layout) {
    rs_tensor *items = state->tensors.items;
    size_t last = state->tensors.count - 1;
    rs_tensor newest = items[last];
    const char *ending = predecessor_of(&newest);
    if (!ending ||
        layout->flat_ranges.items[rs_layout_flat_ranges(layout, newest.shard).begin].is_flat)
        return;
    for (; last > 0 && !rs_ends_with(items[last - 1].param->name, ending); last--)
        items[last] = items[last - 1];
    items[last] = newest;
}

/* The owner's newest bucket, or a new one if that is full. A tied tensor is alone in its bucket,
 * since its gradient is complete only after the last pass of all stages. */
static rs_bucket *bucket_of_owner(rs_state *state, const rs_topology *topology, int owner,
                                  bool may_overfill) {
    for (size_t i = state->buckets.count; i-- > 0 && !reduces_at_once(topology, owner);) {
        rs_bucket *bucket = &state->buckets.items[i];
        if (bucket->owner == owner)
            return (may_overfill || bucket->elements < state->bucket_elements) && !bucket->is_tied
                       ? bucket
                       : new_bucket(state, owner);
    }
    return new_bucket(state, owner);
}

/* Assigns a tensor to a bucket. Within a bucket of flat ranges the ranks ascend, so a new bucket
 * starts where they go down. `last_rank` is the rank of the previous tensor's last flat range. */
static void place(rs_state *state, rs_tensor *tensor, const rs_layout *layout, int *last_rank) {
    rs_span span = rs_layout_flat_ranges(layout, tensor->shard);
    const rs_flat_range *first = &layout->flat_ranges.items[span.begin];
    const rs_flat_range *last = &layout->flat_ranges.items[span.end - 1];
    uint64_t length = last->begin + last->length;
    if (first->is_flat) {
        tensor->bucket = first->rank < *last_rank ? new_bucket(state, RS_EQUAL_SLICES)
                                                  : &state->buckets.items[state->buckets.count - 1];
        *last_rank = last->rank;
    } else {
        bool is_everywhere = span.end - span.begin == (size_t)layout->topology.sharding;
        tensor->bucket =
            bucket_of_owner(state, &layout->topology, is_everywhere ? RS_EVERY_RANK : first->rank,
                            predecessor_of(tensor) != NULL);
        length = rs_round_up(length, ALIGNMENT);
    }
    size_t index = tensor - state->tensors.items;
    if (tensor->bucket->elements == 0)
        tensor->bucket->tensors.begin = index;
    tensor->bucket->tensors.end = index + 1;
    tensor->bucket->is_tied |= tensor->is_tied;
    tensor->offset = tensor->bucket->elements;
    tensor->bucket->elements += length;
    for (const rs_flat_range *flat_range = first; flat_range <= last; flat_range++) {
        if (flat_range->rank == state->grid->sharding->rank) {
            tensor->first_owned = flat_range->begin;
            tensor->owned =
                rs_flat_range_elements(flat_range, &layout->shards.items[tensor->shard]);
        }
    }
}

/* The elements at which a bucket of whole tensors is full. Each owner gets several buckets if the
 * first is to be reduced early, or the last to get its memory late. Unlike v2's, these do not
 * affect the files. */
static uint64_t bucket_limit(const rs_state *state, const rs_layout *layout, rs_span cell) {
    uint64_t limit = layout->topology.bucket_bytes / rs_dtype_size(state->dtype);
    uint64_t elements = 0;
    for (size_t i = cell.begin; i < cell.end; i++)
        elements += rs_shape_elements(&layout->shards.items[i].shape);
    uint64_t small = elements / layout->topology.sharding / SMALL_BUCKETS;
    return state->overlaps || state->releases_gradients ? rs_min(limit, small) : limit;
}

static rs_status add_tensors(rs_state *state, const rs_model *model, const rs_layout *layout,
                             rs_error *err) {
    rs_span cell = rs_layout_cell(layout, state->grid->cell);
    RS_NEW(state->tensors.items, cell.end - cell.begin, state->arena, err);
    RS_NEW(state->buckets.items, cell.end - cell.begin, state->arena, err);
    state->bucket_elements = bucket_limit(state, layout, cell);
    int last_rank = layout->topology.sharding;
    for (size_t i = cell.begin; i < cell.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        const rs_param *param = rs_shard_param(shard, model);
        if (shard->is_alias)
            continue;
        if (shard->boxes.count != 1 || shard->is_transposed)
            return rs_fail(err, RS_EUNSUPPORTED, "cannot train '%s': it is fused or transposed",
                           shard->name);
        rs_tensor *tensor = &state->tensors.items[state->tensors.count++];
        *tensor = (rs_tensor){.shard = i,
                              .param = param,
                              .rect = shard->boxes.items[0].rect,
                              .is_split = shard->is_split};
        tensor->is_expert = strstr(param->name, ".experts.") != NULL;
        tensor->is_tied = param->aliases.count > 0 && layout->topology.pp > 1;
        join_predecessor(state, layout);
    }
    RS_EACH (tensor, state->tensors) {
        RS_TRY(rs_map_put(&state->by_name, tensor->param->name, tensor - state->tensors.items,
                          state->arena, err));
        place(state, tensor, layout, &last_rank);
    }
    return RS_OK;
}

static uint64_t resident_bytes(const rs_flat_buffer *flat) {
    return rs_buffer_bytes(flat->is_transient ? flat->owned : flat->whole);
}

static void set_memory(rs_flat_buffer *flat, const rs_bucket *bucket, char *memory) {
    if (!flat->is_transient)
        flat->whole.data = memory;
    flat->owned.data = memory;
    if (memory && !flat->is_transient)
        flat->owned.data = rs_matrix_at(&flat->whole, 0, bucket->first_owned);
}

static rs_status allocate_flat(rs_flat_buffer *flat, rs_state *state, rs_purpose purpose,
                               const rs_bucket *bucket, uint64_t owned, rs_error *err) {
    rs_dtype dtype = purpose == RS_FOR_WEIGHTS ? state->dtype : state->gradient_dtype;
    void *memory = NULL;
    flat->whole = rs_dense(NULL, dtype, 1, bucket->elements);
    flat->owned = rs_dense(NULL, dtype, 1, owned);
    if (purpose == RS_FOR_GRADIENTS && state->releases_gradients)
        state->bytes[purpose] += resident_bytes(flat);
    else
        RS_TRY(rs_state_allocate(&memory, state, purpose, resident_bytes(flat), err));
    set_memory(flat, bucket, memory);
    return RS_OK;
}

static void free_arena(void *arena) {
    rs_arena_free(arena);
}

rs_status rs_state_new_arena(rs_arena **out, const rs_state *state, rs_error *err) {
    RS_NEW(*out, 1, state->arena, err);
    return rs_arena_defer(state->arena, free_arena, *out, err);
}

void *rs_state_allocate_briefly(const rs_state *state, uint64_t bytes, rs_arena *arena) {
    rs_error err;
    void *memory;
    if (state->device->allocate_briefly(&memory, state->device, bytes, arena, &err) != RS_OK)
        rs_abort_job(state->grid->world, "%s", err.message);
    return memory;
}

void rs_state_provide_gradients(const rs_state *state, rs_bucket *bucket) {
    rs_flat_buffer *flat = &bucket->gradients;
    if (!state->releases_gradients || flat->owned.data)
        return;
    void *memory = rs_state_allocate_briefly(state, resident_bytes(flat), state->gradient_arena);
    state->device->zero(state->device, memory, resident_bytes(flat));
    set_memory(flat, bucket, memory);
}

void rs_state_release_gradients(const rs_state *state) {
    if (!state->releases_gradients)
        return;
    rs_arena_free(state->gradient_arena);
    RS_EACH (bucket, state->buckets)
        set_memory(&bucket->gradients, bucket, NULL);
}

static rs_status allocate_bucket(rs_bucket *bucket, rs_state *state, const rs_topology *topology,
                                 rs_error *err) {
    int rank = state->grid->sharding->rank;
    uint64_t owned = bucket->owner == RS_EVERY_RANK || bucket->owner == rank ? bucket->elements : 0;
    if (bucket->owner == RS_EQUAL_SLICES) {
        owned = bucket->elements / topology->sharding;
        bucket->first_owned = rank * owned;
    }
    bucket->gradients.is_transient = reduces_at_once(topology, bucket->owner);
    state->has_transient_buckets |= bucket->gradients.is_transient;
    bucket->weights.is_transient =
        bucket->gradients.is_transient && topology->strategy == RS_STAGE3;
    RS_TRY(allocate_flat(&bucket->weights, state, RS_FOR_WEIGHTS, bucket, owned, err));
    return allocate_flat(&bucket->gradients, state, RS_FOR_GRADIENTS, bucket, owned, err);
}

static rs_status allocate_optimizer(rs_state *state, rs_error *err) {
    uint64_t elements = 0;
    RS_EACH (tensor, state->tensors)
        elements += rs_round_up(tensor->owned, ALIGNMENT);
    uint64_t slots = state->dtype == RS_F32 ? 2 : 3;
    void *memory;
    RS_TRY(rs_state_allocate(&memory, state, RS_FOR_OPTIMIZER, slots * elements * 4, err));
    float *next = memory;
    RS_EACH (tensor, state->tensors) {
        tensor->moment1 = next;
        tensor->moment2 = next + elements;
        tensor->master = state->dtype == RS_F32
                             ? (float *)rs_owned(tensor, &tensor->bucket->weights).data
                             : next + 2 * elements;
        next += rs_round_up(tensor->owned, ALIGNMENT);
    }
    return RS_OK;
}

rs_status rs_state_init(rs_state *state, const rs_model *model, const rs_layout *layout,
                        rs_error *err) {
    state->gradient_scale = 1;
    RS_TRY(rs_state_new_arena(&state->gradient_arena, state, err));
    RS_TRY(add_tensors(state, model, layout, err));
    RS_EACH (bucket, state->buckets)
        RS_TRY(allocate_bucket(bucket, state, &layout->topology, err));
    return allocate_optimizer(state, err);
}

rs_tensor *rs_find_tensor(const rs_state *state, const char *name) {
    size_t index = rs_map_get(&state->by_name, name);
    return index == RS_NONE ? NULL : &state->tensors.items[index];
}

rs_group *rs_replicas_of(const rs_state *state, const rs_tensor *tensor) {
    return tensor->is_expert ? state->grid->replicas : state->grid->dp;
}

bool rs_is_main_replica(const rs_state *state, const rs_tensor *tensor) {
    const rs_grid *grid = state->grid;
    return rs_replicas_of(state, tensor)->rank == 0 && (tensor->is_split || grid->tp->rank == 0) &&
           (!tensor->is_tied || grid->pp->rank == 0) &&
           (tensor->bucket->owner != RS_EVERY_RANK || grid->sharding->rank == 0);
}

static rs_matrix shaped(const rs_tensor *tensor, const rs_flat_buffer *flat) {
    char *data = rs_matrix_at(&flat->whole, 0, tensor->offset);
    rs_rect rect = tensor->param->shape.ndim == 1 ? rs_rect_transposed(tensor->rect) : tensor->rect;
    return rs_dense(data, flat->whole.dtype, rect.rows, rect.cols);
}

rs_matrix rs_weight(const rs_tensor *tensor) {
    return shaped(tensor, &tensor->bucket->weights);
}

rs_matrix rs_gradient(const rs_tensor *tensor) {
    return shaped(tensor, &tensor->bucket->gradients);
}

rs_matrix rs_owned(const rs_tensor *tensor, const rs_flat_buffer *flat) {
    uint64_t first = tensor->offset + tensor->first_owned - tensor->bucket->first_owned;
    return rs_matrix_cols(flat->owned, tensor->owned > 0 ? first : 0, tensor->owned);
}
