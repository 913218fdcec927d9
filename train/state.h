/* The weights, gradients and optimizer state that one rank holds. They are divided as in the
 * layout of its checkpoints. */
#ifndef RS_TRAIN_STATE_H
#define RS_TRAIN_STATE_H

#include "parallel/grid.h"
#include "tensor/layout.h"

enum {
    RS_EVERY_RANK = -1,   /* each sharding rank owns all of a bucket */
    RS_EQUAL_SLICES = -2, /* each owns one of equal parts */
};

/* The weights or the gradients of a bucket. */
typedef struct rs_flat_buffer {
    rs_matrix whole; /* (1, the bucket's elements) */
    rs_matrix owned; /* this rank's part, which may be empty */
    /* `whole` has memory only while a pass uses it, and `owned` lies elsewhere. */
    bool is_transient;
} rs_flat_buffer;

/* Tensors that lie end to end, and travel in one collective. */
typedef struct rs_bucket {
    int owner; /* a sharding rank, RS_EVERY_RANK or RS_EQUAL_SLICES */
    uint64_t elements;
    uint64_t first_owned;
    rs_flat_buffer weights;
    rs_flat_buffer gradients;
    rs_span tensors;  /* the range of the state's tensors that holds its members */
    bool is_tied;     /* a member has a copy on another stage */
    uint64_t uses;    /* how often one micro-batch's backward passes add to its members */
    uint64_t awaited; /* how many such additions the step still has to make */
    bool is_started;  /* its sum over the ranks runs beside the passes */
} rs_bucket;

/* This rank's tensor-parallel part of a parameter. */
typedef struct rs_tensor {
    size_t shard;
    const rs_param *param;
    rs_rect rect; /* of the parameter; a vector is one column */
    bool is_split;
    bool is_expert;
    bool is_tied; /* the other end of the pipeline has it too */
    rs_bucket *bucket;
    uint64_t offset; /* in the bucket */
    /* The elements that this rank updates, from `first_owned` on, without padding. */
    uint64_t first_owned;
    uint64_t owned;
    float *master; /* in fp32, the weight itself */
    float *moment1;
    float *moment2;
} rs_tensor;

typedef enum rs_purpose {
    RS_FOR_WEIGHTS,
    RS_FOR_GRADIENTS,
    RS_FOR_OPTIMIZER,
    RS_FOR_ACTIVATIONS,
    RS_FOR_STAGING,
    RS_PURPOSES,
} rs_purpose;

typedef struct rs_state {
    rs_arena *arena;
    rs_device *device;
    const rs_grid *grid;
    rs_dtype dtype; /* of weights and activations */
    rs_dtype gradient_dtype;
    uint64_t grain; /* in exact mode, the tp degree that it computes as; otherwise 0 */
    /* The gradient is what is stored, times this: 1, unless the loss is scaled late. */
    double gradient_scale;
    bool overlaps;
    /* Gradients get their memory in the backward passes, as those free the activations. */
    bool releases_gradients;
    struct rs_profiler *profile; /* or NULL */
    rs_arena *gradient_arena;    /* if they are released */
    bool has_transient_buckets;
    uint64_t bucket_elements;    /* at which a bucket of whole tensors is full */
    RS_ARRAY(rs_tensor) tensors; /* in the order that they lie in their buckets */
    RS_ARRAY(rs_bucket) buckets;
    rs_map by_name;              /* of the parameters */
    uint64_t bytes[RS_PURPOSES]; /* allocated so far */
} rs_state;

/* Allocates zeroed tensors. The caller sets the members up to `releases_gradients`, except
 * `gradient_scale`. Borrows the model. */
rs_status rs_state_init(rs_state *state, const rs_model *model, const rs_layout *layout,
                        rs_error *err);
/* Zeroed device memory, which is counted. */
rs_status rs_state_allocate(void **out, rs_state *state, rs_purpose purpose, uint64_t bytes,
                            rs_error *err);
/* An arena for rs_state_allocate_briefly, which is freed with the state's at the latest. */
rs_status rs_state_new_arena(rs_arena **out, const rs_state *state, rs_error *err);
/* Device memory in the midst of a step, not zeroed. If there is none, this ends all ranks. */
void *rs_state_allocate_briefly(const rs_state *state, uint64_t bytes, rs_arena *arena);
/* With `releases_gradients`, a bucket has memory for them only between these two. The first gives
 * zeros, or nothing new if it has some. */
void rs_state_provide_gradients(const rs_state *state, rs_bucket *bucket);
void rs_state_release_gradients(const rs_state *state);
/* NULL if this rank has no part of the parameter. */
rs_tensor *rs_find_tensor(const rs_state *state, const char *name);

/* True on exactly one of the ranks that own the same elements, so that a sum counts them once. */
bool rs_is_main_replica(const rs_state *state, const rs_tensor *tensor);
/* The ranks along dp that have the same tensor. */
rs_group *rs_replicas_of(const rs_state *state, const rs_tensor *tensor);

/* (out, in), or (1, size) for a vector. */
rs_matrix rs_weight(const rs_tensor *tensor);
rs_matrix rs_gradient(const rs_tensor *tensor);
/* (1, owned) of the weights or the gradients of the tensor's bucket. */
rs_matrix rs_owned(const rs_tensor *tensor, const rs_flat_buffer *flat);

#endif
