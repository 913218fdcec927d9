/* Derived tensors: slots whose values are computed, a rectangle at a time, from slots of one or
 * more checkpoints. Metadata that has such slots is a source like any other, so every command and
 * format works with it.
 *
 * A cast needs no rs_derivation: it is a slot whose type differs from its origin's, and the
 * executor does it within the copy that it makes anyway. */
#ifndef RS_TENSOR_DERIVED_H
#define RS_TENSOR_DERIVED_H

#include "tensor/metadata.h"

/* A slot that an operation reads. It may be derived itself. */
typedef struct rs_input {
    const rs_metadata *metadata;
    size_t param;
    int slot;
    /* A pass may load some of its elements more than once, for this derivation or through another.
     * Its reads then go to the pass's read log. */
    bool is_reread;
    bool is_shared; /* most tiles of the result need much of it, so a pass keeps it in memory */
} rs_input;

typedef struct rs_derivation {
    const struct rs_operation *operation;
    const rs_input *inputs;
    size_t input_count;
    double constant;       /* the operation's own, as are the next two */
    const double *factors; /* (inputs), or NULL */
    rs_grain group;        /* the elements that share a scale */
    /* If not 0, a parameter whose weight, one element for each group, the operation gives on the
     * way. A conversion then reads the inputs once for both. */
    size_t by_product;
    /* If not 0, it transposes matrices of this many elements. A smaller tile reads all the inputs
     * of its matrix for a part of it. */
    uint64_t matrix_elements;
    const rs_stored_box *boxes; /* (inputs), without extents; see tensor/rearrange.h */
    bool transposes_product;    /* see rs_merge_operation, as for the next */
    const struct rs_product_part *product_part;
} rs_derivation;

/* One rectangle to compute. */
typedef struct rs_evaluation {
    const rs_derivation *derivation;
    const rs_metadata *metadata; /* that has the derived slot */
    size_t param;
    int slot;
    rs_rect rect;
    rs_matrix values;     /* (rect.rows, rect.cols), in the slot's type, with col_stride 1 */
    rs_matrix by_product; /* its part for `rect`; without data if it is not wanted */
    char *work;           /* the operation's work_bytes; see rs_evaluation_matrix */
    /* Fills `values`, which may be of another castable type, with a rectangle of an input. */
    rs_status (*load)(const struct rs_evaluation *evaluation, const rs_input *input, rs_rect rect,
                      const rs_matrix *values, rs_error *err);
    struct rs_thread *thread; /* for `load` */
} rs_evaluation;

typedef enum rs_moment_effect {
    RS_KEEPS_MOMENTS,       /* gradients are what they were, so the optimizer's state stays true */
    RS_INVALIDATES_MOMENTS, /* the result can only be written without that state */
} rs_moment_effect;

typedef struct rs_operation {
    const char *name;   /* for JSON; NULL if it only moves values, and is not reported */
    const char *phrase; /* completes "3 tensor(s) are ..." */
    bool is_exact;      /* it never rounds */
    rs_moment_effect moments;
    bool needs_whole_groups; /* so rectangles are cut only between the derivation's groups */
    bool transposes;         /* so its reads are long only in large tiles */
    bool ignores_shards;     /* it reads by rows, even if the parameter's shard is transposed */
    bool reads_whole_rows;   /* so fewer columns would save neither reads nor memory */
    bool casts_result;       /* from fp32, so `values` may be of any castable type */
    bool is_by_product;      /* of another, so a conversion does not evaluate it on its own */
    /* The memory that a rectangle needs. The executor halves rectangles until that fits. */
    uint64_t (*work_bytes)(const rs_derivation *derivation, rs_rect rect);
    /* Loads the input rectangles that the output rectangle needs, and computes it. Thread-safe. An
     * element's bits must not depend on the rectangle that it comes in. */
    rs_status (*evaluate)(rs_evaluation *evaluation, rs_error *err);
} rs_operation;

extern const rs_operation rs_cast_operation;   /* only describes casts */
extern const rs_operation rs_round_operation;  /* likewise, of masters to the weights' own type */
extern const rs_operation rs_copy_operation;   /* its one input, bit for bit */
extern const rs_operation rs_offset_operation; /* its one input plus the constant, in fp32 */

/* ---- For operations. ---- */

static inline const rs_param *rs_input_param(const rs_input *input) {
    return &input->metadata->model.params.items[input->param];
}

static inline rs_dtype rs_input_dtype(const rs_input *input) {
    return rs_input_param(input)->slots[input->slot].dtype;
}

/* The columns of the whole result. */
static inline uint64_t rs_evaluation_width(const rs_evaluation *evaluation) {
    return rs_shape_cols(&evaluation->metadata->model.params.items[evaluation->param].shape);
}

/* What rs_evaluation_matrix takes of the work memory. */
static inline uint64_t rs_work_bytes(rs_dtype dtype, uint64_t rows, uint64_t cols) {
    return rs_round_up(rows * cols * rs_dtype_size(dtype), 64);
}

/* The work_bytes of an operation that needs none. */
uint64_t rs_no_work(const rs_derivation *derivation, rs_rect rect);

/* Takes a row-major matrix from the front of the work memory. */
rs_matrix rs_evaluation_matrix(rs_evaluation *evaluation, rs_dtype dtype, uint64_t rows,
                               uint64_t cols);

/* The groups that a rectangle touches. */
static inline rs_rect rs_groups_of(rs_rect rect, rs_grain group) {
    uint64_t row = rect.row / group.rows;
    uint64_t col = rect.col / group.cols;
    return (rs_rect){.row = row,
                     .col = col,
                     .rows = rs_divide_up(rect.row + rect.rows, group.rows) - row,
                     .cols = rs_divide_up(rect.col + rect.cols, group.cols) - col};
}

/* ---- Making derived metadata. ---- */

/* Metadata with the values of `base`, whose slots can then be derived, dropped or added. */
rs_status rs_metadata_derive(rs_metadata **out, const rs_metadata *base, rs_arena *arena,
                             rs_error *err);
/* Lets derived metadata have inputs in another checkpoint. */
rs_status rs_metadata_depend_on(rs_metadata *derived, const rs_metadata *other, rs_error *err);
/* Makes a slot the result of a derivation, which is copied with its inputs. */
rs_status rs_slot_derive(rs_slot *slot, int index, rs_dtype dtype, rs_derivation derivation,
                         rs_arena *arena, rs_error *err);

/* The derivation that gives a slot its values, or NULL if they are stored. */
static inline const rs_derivation *rs_derivation_of(const rs_metadata *metadata, size_t param,
                                                    int slot) {
    const rs_slot *slots = metadata->model.params.items[param].slots;
    return slots[slots[slot].origin].derived;
}

/* What rectangles of a derived slot are cut between. */
static inline rs_grain rs_derivation_grain(const rs_derivation *derivation) {
    return derivation->operation->needs_whole_groups ? derivation->group
                                                     : (rs_grain){.rows = 1, .cols = 1};
}

/* The metadata whose extents hold the slots that are not derived. */
static inline const rs_metadata *rs_metadata_stored(const rs_metadata *metadata) {
    return metadata->checkpoints.count > 0 ? metadata->checkpoints.items[0] : metadata;
}

/* Whether what it is made from has optimizer state. A derived master is none: it may only hold a
 * weight's values before they are rounded. */
bool rs_metadata_was_trained(const rs_metadata *metadata);

/* ---- Offsets: a shard may store a norm's weights plus a constant (rs_shard.value_offset). ---- */

/* For a checked source: takes the offsets off, so that its parameters have their own values. */
rs_status rs_metadata_remove_offsets(rs_metadata *metadata, rs_error *err);
/* Replaces `source` by metadata with the values that the shards of `target` store, if either has
 * offsets. Where the source stores the same offset, its bits are copied. */
rs_status rs_metadata_apply_offsets(const rs_metadata **source, rs_metadata *target, rs_error *err);

#endif
