/* How parameters become stored tensors. Shards say what tensor, pipeline and expert parallelism do
 * to them; flat ranges say what data-parallel sharding does. */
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

static inline rs_rect rs_shape_rect(const rs_shape *shape) {
    return (rs_rect){.rows = rs_shape_rows(shape), .cols = rs_shape_cols(shape)};
}

static inline uint64_t rs_rect_area(rs_rect rect) {
    return rect.rows * rect.cols;
}

static inline rs_rect rs_rect_transposed(rs_rect rect) {
    return (rs_rect){.row = rect.col, .col = rect.row, .rows = rect.cols, .cols = rect.rows};
}

/* Has no area if they do not meet. */
static inline rs_rect rs_rect_overlap(rs_rect a, rs_rect b) {
    uint64_t row = rs_max(a.row, b.row);
    uint64_t col = rs_max(a.col, b.col);
    uint64_t end_row = rs_max(row, rs_min(a.row + a.rows, b.row + b.rows));
    uint64_t end_col = rs_max(col, rs_min(a.col + a.cols, b.col + b.cols));
    return (rs_rect){.row = row, .col = col, .rows = end_row - row, .cols = end_col - col};
}

/* A flat range of a matrix is the end of a row, whole rows, and the start of a row. Gives the first
 * of those, for the elements [begin, end). */
static inline rs_rect rs_rect_of_range(uint64_t begin, uint64_t end, uint64_t width) {
    rs_rect rect = {.row = begin / width,
                    .col = begin % width,
                    .rows = 1,
                    .cols = rs_min(width - begin % width, end - begin)};
    if (rect.cols == width)
        rect.rows = (end - begin) / width;
    return rect;
}

/* A rectangle of a parameter, and where its first element lies in the stored tensor's matrix. */
typedef struct rs_box {
    size_t param;
    rs_rect rect;
    uint64_t stored_row;
    uint64_t stored_col;
    /* Stored rows that lie between two of its rows, where boxes interleave. In a transposed shard
     * these are stored columns. */
    uint64_t gap;
} rs_box;

/* One stored tensor of one cell. What its boxes leave uncovered is padding. */
typedef struct rs_shard {
    const char *name;
    const char *runtime_name; /* what its framework calls it inside a job, or NULL; only carried */
    rs_cell cell;
    int chunk; /* of the pipeline */
    rs_shape shape;
    /* Of its matrix, if that is not the first axis by all others: a stack of shape (experts, rows,
     * cols) is the matrix (experts * rows, cols). Always the product of some last axes. */
    uint64_t width;
    bool is_transposed; /* its rows are the parameters' columns */
    bool is_split;      /* by tensor parallelism */
    bool is_alias;      /* a second name for another shard of its cell; has no optimizer state */
    bool is_buffer;     /* known to be no parameter, so no optimizer is ever given it */
    float value_offset; /* it stores its weights and masters plus this, as some norms do */
    RS_ARRAY(rs_box) boxes; /* never empty */
} rs_shard;

static inline uint64_t rs_shard_cols(const rs_shard *shard) {
    return shard->width ? shard->width : rs_shape_cols(&shard->shape);
}

static inline uint64_t rs_shard_rows(const rs_shard *shard) {
    return shard->width ? rs_shape_elements(&shard->shape) / shard->width
                        : rs_shape_rows(&shard->shape);
}

/* The smallest rectangle of a shard's matrix that has all of `part`, which lies within the box. */
rs_rect rs_box_stored(const rs_shard *shard, const rs_box *box, rs_rect part);
/* The reverse: what a box has of its parameter in a rectangle of the shard's matrix. */
rs_rect rs_box_logical(const rs_shard *shard, const rs_box *box, rs_rect stored);

/* Of a matrix that spans a box's stored rectangle, the elements that are the box's own. They have
 * the shape of `values`. */
rs_matrix rs_without_gaps(rs_matrix spanned, const rs_matrix *values);

/* A shard's first parameter. All its parameters have the same slots and types. */
static inline const rs_param *rs_shard_param(const rs_shard *shard, const rs_model *model) {
    return &model->params.items[shard->boxes.items[0].param];
}

/* What one sharding rank owns of a shard's optimizer state. */
typedef struct rs_flat_range {
    size_t shard;
    int rank;
    bool is_flat;    /* a 1-D slice, not the whole tensor in its own shape */
    uint64_t begin;  /* in elements of the flattened tensor */
    uint64_t length; /* with padding, so it may reach or even start past the tensor's end */
} rs_flat_range;

/* Elements of a flat range that are not padding. */
static inline uint64_t rs_flat_range_elements(const rs_flat_range *flat_range,
                                              const rs_shard *shard) {
    uint64_t elements = rs_shape_elements(&shard->shape);
    return rs_min(flat_range->begin + flat_range->length, elements) -
           rs_min(flat_range->begin, elements);
}

typedef RS_ARRAY(rs_flat_range) rs_flat_ranges;

#define RS_MAX_SWITCHES 16

/* Settings of a job, beside its topology, that change how its tensors are stored. */
typedef struct rs_variant {
    bool fuse_qkv;
    bool fuse_ffn;
    bool local_experts; /* each rank numbers its experts from 0 */
    bool omits_frozen;  /* the partition leaves out frozen parameters */
    /* The keys of those of a framework's own switches that are on; NULL in unused places. Only its
     * formats and its dialects' rules know what they mean. Every other format carries them. */
    const char *switches[RS_MAX_SWITCHES];
} rs_variant;

bool rs_variant_has(const rs_variant *variant, const char *key);
/* The key must outlive the variant. */
void rs_variant_set(rs_variant *variant, const char *key, bool is_on);

static inline bool rs_same_fusion(rs_variant a, rs_variant b) {
    return a.fuse_qkv == b.fuse_qkv && a.fuse_ffn == b.fuse_ffn;
}

void rs_variant_to_json(rs_json_writer *json, const char *key, const rs_variant *variant);
rs_variant rs_variant_from_json(const json_object *json);

/* The framework and dialect of the parameters' own names and shapes. */
#define RS_LOGICAL "logical"
/* Parameters take their names and shapes from the modules of one framework. This is its name in
 * rules and descriptions, and the name of the format that it exports. */
#define RS_CANONICAL "hf"

typedef struct rs_layout {
    rs_topology topology;
    rs_variant variant;
    const char *framework; /* whose conventions the shards follow: RS_LOGICAL, or a format's */
    const char *dialect;   /* which of the family's dialects; NULL without a family */
    /* The shards are a job's own, complete and in order, so a target may copy them. */
    bool is_reference;
    bool keeps_spare_rows; /* when shards are built: a vocabulary stays as padded as it is */
    const char *scheme;    /* the framework's word for its sharding, if not the strategy's name */
    const struct rs_recipes *recipes; /* that the shards come from; see rs_layout_recipes */
    RS_ARRAY(rs_shard) shards;        /* cell after cell, each in its optimizer's parameter order */
    /* By shard, then rank, for the shards that the optimizer is given. */
    rs_flat_ranges flat_ranges;
} rs_layout;

/* The shards [begin, end) of a cell. */
typedef struct rs_span {
    size_t begin;
    size_t end;
} rs_span;

rs_span rs_layout_cell(const rs_layout *layout, rs_cell cell);
/* The flat ranges [begin, end) of a shard. */
rs_span rs_layout_flat_ranges(const rs_layout *layout, size_t shard);
/* The shard at a position in the order that v2 fills buckets in. That is the shards' own order,
 * except that with overlap a tied copy, though first on its stage, is last in its chunk. */
size_t rs_layout_in_bucket_order(const rs_layout *layout, rs_span cell, size_t position);
/* The shard that an alias names again: the first of its cell with the same parameter. */
const rs_shard *rs_layout_original(const rs_layout *layout, const rs_shard *alias);
/* The shard of the first expert rank that a shard of another one repeats, or NULL. */
const rs_shard *rs_layout_dense_original(const rs_layout *layout, const rs_shard *shard);
/* Whether it has exactly the elements of that shard, in the same places. */
bool rs_layout_repeats_dense(const rs_layout *layout, const rs_shard *shard);

/* A shard that holds one parameter whole, under the given name. */
rs_status rs_shard_whole(rs_shard *out, const char *name, const rs_model *model, size_t param,
                         rs_arena *arena, rs_error *err);
/* What stands in for a shard in a slot that has a shape of its own: all of that shape, as one box.
 */
rs_status rs_shard_reduced(rs_shard *out, const rs_shard *shard, const rs_shape *shape,
                           rs_arena *arena, rs_error *err);
/* A shard of one rectangle of another's matrix, stored on its own by rows or by columns. It has no
 * boxes if the rectangle is all padding. */
rs_status rs_shard_part(rs_shard *out, const rs_shard *shard, rs_rect rect, bool is_column_major,
                        rs_arena *arena, rs_error *err);
/* For a window that a file describes. */
#define RS_MOST_STORED_RUNS 65536
/* A shard of any box of another, which must lie within its shape. It takes a pass over the boxes
 * for each run of its rows and columns, and refuses more than `most_runs`. */
rs_status rs_shard_window(rs_shard *out, const rs_shard *shard, const uint64_t *origin,
                          const rs_shape *shape, uint64_t most_runs, rs_arena *arena,
                          rs_error *err);
/* Adds to `shard` what `from` has in a window of its matrix, with the window's corner at that of
 * `to`. */
rs_status rs_shard_take(rs_shard *shard, rs_rect to, const rs_shard *from, rs_rect window,
                        rs_arena *arena, rs_error *err);
/* Gives a shard the shape, and a matrix of that width. False if no last axes have that product. */
bool rs_shard_reshape(rs_shard *shard, const rs_shape *shape, uint64_t width);

/* Refuses a cast of some of a shard's values that would make finite ones infinite. */
rs_status rs_check_cast(const rs_matrix *values, rs_dtype to, const rs_shard *shard, rs_error *err);

/* Gives `layout` the shards of `reference`, whose parameters all are in `model`, by name. Runtime
 * names come along if the two have the same switches. */
rs_status rs_layout_copy_shards(rs_layout *layout, const rs_model *model,
                                const rs_layout *reference, const rs_model *reference_model,
                                rs_arena *arena, rs_error *err);

/* Partitions the shards of every cell among the sharding ranks, by the topology's strategy. */
rs_status rs_layout_partition(rs_layout *layout, const rs_model *model, rs_arena *arena,
                              rs_error *err);

/* The framework's word for how its ranks share the optimizer state, or NULL if they do not. */
static inline const char *rs_layout_scheme(const rs_layout *layout) {
    if (layout->scheme || layout->topology.sharding == 1)
        return layout->scheme;
    return rs_strategy_names[layout->topology.strategy];
}

#endif
