/* One folder of paddle.distributed.save_state_dict: ID.metadata, which lists the parts of each
 * tensor, and the RANK_ID.distcp files that hold them. */
#ifndef RS_PADDLE_DISTCP_H
#define RS_PADDLE_DISTCP_H

#include "structured.h"

/* A box of a tensor, or a flat range of a box, and the array that holds it. */
typedef struct rs_dist_part {
    rs_dist_box box;
    bool is_flat;
    uint64_t begin; /* in the box's elements */
    uint64_t count;
    size_t file; /* in the metadata's files */
    rs_array array;
    const char *static_name; /* by its file's table, or NULL */
} rs_dist_part;

typedef struct rs_dist_tensor {
    const char *key;
    const char *path;        /* of the metadata */
    const char *static_name; /* or NULL */
    size_t path_length;      /* of the key's start that names the dicts it was nested in */
    rs_shape shape;
    RS_ARRAY(rs_dist_part) parts; /* at least one */
} rs_dist_tensor;

typedef RS_ARRAY(rs_dist_tensor) rs_dist_tensors;

/* How a Paddle version writes a folder. */
typedef struct rs_dist_style {
    const char *module; /* of the metadata's classes */
    bool has_dtypes;    /* and a flat_mapping: from 3.0 on */
    bool has_ranges;    /* and global shapes: from 3.2 on */
    bool is_safetensors;
    bool has_names;          /* its data files list the static names */
    rs_map by_key;           /* to paths */
    RS_ARRAY(rs_text) paths; /* pickled: where a key was in a nested dict that was saved */
} rs_dist_style;

typedef struct rs_saved_flex {
    rs_dist_style style; /* of the weights' folder */
    bool is_bare;
    bool has_nested_optimizer; /* that matches no weights, so all tensors are read as weights */
    const char *model_prefix;  /* of the weights' keys; NULL unless an optimizer matches them */
    rs_names keys;             /* of all its tensors */
    rs_map by_slot;            /* to those */
    rs_file *meta; /* model_meta.json, which describes the job that saved the EMA; or NULL */
} rs_saved_flex;

/* ---- flex_nested.c: a bare folder that holds an optimizer's state_dict() beside the model's. ----
 */

bool rs_nested_is_state(const char *key);
/* Gives each tensor's slot and the index of its weight, or NULL if the files do not show them all.
 */
rs_status rs_nested_match(rs_accumulator **out, rs_saved_flex *flex, rs_metadata *metadata,
                          const rs_dist_tensors *all, rs_arena *scratch, rs_error *err);
/* The source's key for a slot of a stored tensor, or NULL if it has no such state. */
rs_status rs_nested_key(const char **out, const rs_saved_flex *flex, const char *name, int slot,
                        rs_arena *scratch, rs_error *err);

/* ---- Reading and writing a folder. ---- */

/* The metadata file with the highest id among some names, or NULL. */
const char *rs_distcp_find_metadata(const rs_names *names);

/* Reads the headers of a folder of the source, or with NULL of the source itself, and checks that
 * the files hold what the metadata says. The arena owns the result, and the metadata the style,
 * which may be NULL. */
rs_status rs_distcp_load(rs_dist_tensors *out, rs_dist_style *style, rs_source *source,
                         const char *folder, rs_arena *arena, rs_error *err);

/* One tensor-parallel rank's part of a tensor that is to be written. */
typedef struct rs_dist_item {
    rs_write_item item;
    int rank;
    rs_dist_box box;
    rs_shape whole;
} rs_dist_item;

typedef RS_ARRAY(rs_dist_item) rs_dist_items;

/* Plans a folder, or with NULL the target itself. The parts of one tensor must follow each other.
 * Without a style it is that of Paddle 3.3. */
rs_status rs_distcp_plan(rs_plan *target, const char *folder, const rs_dist_style *style,
                         const rs_dist_items *items, rs_arena *scratch, rs_error *err);

#endif
