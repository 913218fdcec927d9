/* How parameters become stored tensors. Views say what tensor, pipeline and expert parallelism do
 * to them; shares say what sharding does. */
#ifndef RS_TENSOR_LAYOUT_H
#define RS_TENSOR_LAYOUT_H

#include "copy/matrix.h"
#include "tensor/model.h"
#include "tensor/topology.h"

typedef struct rs_rect {
    uint64_t row;
    uint64_t col;
    uint64_t rows;
    uint64_t cols;
} rs_rect;

static inline uint64_t rs_rect_area(rs_rect rect) {
    return rect.rows * rect.cols;
}

static inline rs_rect rs_rect_transposed(rs_rect rect) {
    return (rs_rect){rect.col, rect.row, rect.cols, rect.rows};
}

/* Has no area if they do not meet. */
static inline rs_rect rs_rect_overlap(rs_rect a, rs_rect b) {
    uint64_t row = rs_max(a.row, b.row);
    uint64_t col = rs_max(a.col, b.col);
    uint64_t end_row = rs_max(row, rs_min(a.row + a.rows, b.row + b.rows));
    uint64_t end_col = rs_max(col, rs_min(a.col + a.cols, b.col + b.cols));
    return (rs_rect){row, col, end_row - row, end_col - col};
}

/* A flat range of a matrix is the end of a row, whole rows, and the start of a row. Gives the first
 * of those, for the elements [begin, end). */
static inline rs_rect rs_rect_of_range(uint64_t begin, uint64_t end, uint64_t width) {
    rs_rect rect = {begin / width, begin % width, 1, rs_min(width - begin % width, end - begin)};
    if (rect.cols == width)
        rect.rows = (end - begin) / width;
    return rect;
}

/* A rectangle of a parameter, and where its first element lies in the stored tensor's matrix. */
typedef struct rs_block {
    size_t param;
    rs_rect rect;
    uint64_t stored_row;
    uint64_t stored_col;
} rs_block;

/* One stored tensor of one cell. What its blocks leave uncovered is padding. */
typedef struct rs_view {
    const char *name;
    const char *static_name; /* what keys Paddle's optimizer, or NULL */
    rs_cell cell;
    int chunk; /* of the pipeline */
    rs_shape shape;
    bool is_transposed; /* its rows are the parameters' columns */
    bool is_split;      /* by tensor parallelism */
    bool is_alias;      /* a second name for another view of its cell; has no optimizer state */
    RS_ARRAY(rs_block) blocks; /* never empty */
} rs_view;

/* Where part of a block lies in its view's matrix. */
static inline rs_rect rs_block_stored(const rs_view *view, const rs_block *block, rs_rect part) {
    rs_rect inside = {part.row - block->rect.row, part.col - block->rect.col, part.rows, part.cols};
    rs_rect stored = view->is_transposed ? rs_rect_transposed(inside) : inside;
    stored.row += block->stored_row;
    stored.col += block->stored_col;
    return stored;
}

/* The reverse: the rectangle of the parameter that part of a block's stored matrix holds. */
static inline rs_rect rs_block_logical(const rs_view *view, const rs_block *block, rs_rect stored) {
    rs_rect inside = {stored.row - block->stored_row, stored.col - block->stored_col, stored.rows,
                      stored.cols};
    rs_rect part = view->is_transposed ? rs_rect_transposed(inside) : inside;
    part.row += block->rect.row;
    part.col += block->rect.col;
    return part;
}

/* False for a buffer, which Paddle's static names tell from a parameter. */
static inline bool rs_view_is_parameter(const rs_view *view) {
    const char *name = view->static_name;
    return !name || strstr(name, ".w_") || strstr(name, ".b_");
}

/* The parameter that speaks for a view's types: all that it holds have the same slots. */
static inline const rs_param *rs_view_param(const rs_view *view, const rs_model *model) {
    return &model->params.items[view->blocks.items[0].param];
}

/* What one sharding rank owns of a view's optimizer state. */
typedef struct rs_share {
    size_t view;
    int rank;
    bool is_flat;    /* a 1-D slice, not the whole tensor in its own shape */
    uint64_t begin;  /* in elements of the flattened tensor */
    uint64_t length; /* with padding, so it may reach or even start past the tensor's end */
} rs_share;

/* Elements of a share that are not padding. */
static inline uint64_t rs_share_elements(const rs_share *share, const rs_view *view) {
    uint64_t elements = rs_shape_elements(&view->shape);
    return rs_min(share->begin + share->length, elements) - rs_min(share->begin, elements);
}

typedef RS_ARRAY(rs_share) rs_shares;

/* Settings of a job, beside its topology, that change how its tensors are stored. */
typedef struct rs_variant {
    bool fuse_qkv;
    bool fuse_ffn;
    bool sequence_parallel;
    bool is_paddle2;    /* Paddle 2.x with PaddleNLP 2.x */
    bool local_experts; /* each rank numbers its experts from 0 */
    bool omits_frozen;  /* the optimizer is not given frozen parameters */
    bool custom_names;  /* its static names are not those that the rules predict */
} rs_variant;

static inline bool rs_same_fusion(rs_variant a, rs_variant b) {
    return a.fuse_qkv == b.fuse_qkv && a.fuse_ffn == b.fuse_ffn;
}

void rs_variant_to_json(rs_json_writer *json, const char *key, const rs_variant *variant);
rs_variant rs_variant_from_json(const json_object *json);

/* The framework and dialect of the parameters' own names and shapes. */
#define RS_LOGICAL "logical"

typedef struct rs_layout {
    rs_topology topology;
    rs_variant variant;
    const char *framework; /* whose conventions the views follow: RS_LOGICAL, "paddle"... */
    const char *dialect;   /* which of the family's dialects; NULL without a family */
    bool is_pattern; /* the views are a job's own, complete and in order, so a target may copy them
                      */
    bool keeps_spare_rows;   /* when views are built: a vocabulary stays as padded as it is */
    RS_ARRAY(rs_view) views; /* cell after cell, each in its optimizer's parameter order */
    rs_shares shares;        /* by view, then rank; for the views that the optimizer is given */
} rs_layout;

/* The views [begin, end) of a cell. */
typedef struct rs_span {
    size_t begin;
    size_t end;
} rs_span;

rs_span rs_layout_cell(const rs_layout *layout, rs_cell cell);
/* The shares [begin, end) of a view. */
rs_span rs_layout_shares(const rs_layout *layout, size_t view);
/* The view at a position in the order that v2 fills buckets in. That is the views' own order,
 * except that with overlap a tied copy, though first on its stage, is last in its chunk. */
size_t rs_layout_in_bucket_order(const rs_layout *layout, rs_span cell, size_t position);
/* The view that an alias names again: the first of its cell with the same parameter. */
const rs_view *rs_layout_original(const rs_layout *layout, const rs_view *alias);
/* The view of the first expert rank that a view of another one repeats, or NULL. */
const rs_view *rs_layout_dense_original(const rs_layout *layout, const rs_view *view);

/* A view that holds one parameter whole, under the given name. */
rs_status rs_view_whole(rs_view *out, const char *name, const rs_model *model, size_t param,
                        rs_arena *arena, rs_error *err);
/* A view of one rectangle of another's matrix, stored on its own by rows or by columns. It has no
 * blocks if the rectangle is all padding. */
rs_status rs_view_part(rs_view *out, const rs_view *view, rs_rect rect, bool is_column_major,
                       rs_arena *arena, rs_error *err);

/* Refuses a cast of some of a view's values that would make finite ones infinite. */
rs_status rs_check_cast(const rs_matrix *values, rs_dtype to, const rs_view *view,
                        const rs_model *model, rs_error *err);

/* Gives `layout` the views of `pattern`, whose parameters all are in `model`, by name. Static
 * names come along unless the variant changes them. */
rs_status rs_layout_copy_views(rs_layout *layout, const rs_model *model, const rs_layout *pattern,
                               const rs_model *pattern_model, rs_arena *arena, rs_error *err);

/* Deals the views of every cell out to the sharding ranks, as Paddle does. */
rs_status rs_layout_partition(rs_layout *layout, const rs_model *model, rs_arena *arena,
                              rs_error *err);

#endif
