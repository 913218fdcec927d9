/* A family is the rules for one kind of model: its parameters, and how each framework's dialect
 * names, fuses, transposes and splits them. docs/families.md describes the files. */
#ifndef RS_FAMILY_FAMILY_H
#define RS_FAMILY_FAMILY_H

#include "family/expression.h"

/* The dialect of models that transformers 5 holds with their experts stacked. */
#define RS_STACKED_DIALECT RS_CANONICAL "_stacked"
/* A family has this one if it is published with stacks, though its loader takes experts apart too.
 */
#define RS_STACKED_FOLDER RS_STACKED_DIALECT "_folder"
/* That of other models that it holds under other names than it saves. */
#define RS_LIVE_DIALECT RS_CANONICAL "_live"

typedef struct rs_family {
    const char *name;
    json_object *rules; /* with every "extends" resolved */
} rs_family;

/* The built-in family for a config's "model_type", or NULL. */
rs_status rs_family_find(const rs_family **out, const json_object *config, rs_arena *arena,
                         rs_error *err);
/* The built-in family of that name. */
rs_status rs_family_named(const rs_family **out, const char *name, rs_arena *arena, rs_error *err);
/* The name and the text of each built-in file in turn; false after the last. */
bool rs_family_builtin(const char **name, const char **text, size_t index);
rs_status rs_family_load(const rs_family **out, rs_file *rules, rs_arena *arena, rs_error *err);

/* A dialect's rules, or NULL for RS_LOGICAL and unknown names. */
const json_object *rs_family_dialect(const rs_family *family, const char *dialect);
/* Whether a dialect is the framework's, and its jobs use the format. NULL is any format. */
bool rs_family_dialect_fits(const rs_family *family, const char *dialect, const char *framework,
                            const char *format);
/* The first dialect that fits, or NULL. */
const char *rs_family_default_dialect(const rs_family *family, const char *framework,
                                      const char *format);
/* The dialect of the running model, which save_pretrained may store in another; or NULL. */
const char *rs_family_live_dialect(const rs_family *family, const char *format);
const char *rs_family_framework(const rs_family *family, const char *dialect);

/* The scope in which the model's rules are evaluated for a layout. */
rs_scope rs_family_scope(const rs_model *model, const rs_layout *layout, rs_arena *arena);

/* Fails if the layout's dialect says that its framework cannot express the model. `has_job` says
 * that a job has built it, which leaves only the refusals of what that job would ignore. */
rs_status rs_family_check_refusals(const rs_model *model, const rs_layout *layout, bool has_job,
                                   rs_arena *arena, rs_error *err);
/* Adds the dialect's warnings about what its framework will do differently. */
rs_status rs_family_add_warnings(rs_names *notes, const rs_model *model, const rs_layout *layout,
                                 rs_arena *arena, rs_error *err);

/* The part of a config that describes the language model: "text_config", say, or all of it. */
const char *rs_family_config_key(const rs_family *family);
const json_object *rs_model_text_config(const rs_model *model);
/* A copy of the model's config with another "vocab_size" there. */
rs_status rs_config_with_vocabulary(json_object **out, const rs_model *model, uint64_t words,
                                    rs_arena *arena, rs_error *err);

#define RS_MAX_STACKS 16

/* Adds the parameters that the model's family and config describe, with no slots. */
rs_status rs_family_add_params(rs_model *model, rs_arena *arena, rs_error *err);
/* The same, but of the family's optional stack number i only the first `stored[i]` members. */
rs_status rs_family_add_stored_params(rs_model *model, const size_t stored[RS_MAX_STACKS],
                                      rs_arena *arena, rs_error *err);

typedef enum rs_indivisible {
    RS_REFUSE,
    RS_COPY,
    RS_PAD
} rs_indivisible;

typedef enum rs_adapter {
    RS_NO_ADAPTER,
    RS_LORA_A,
    RS_LORA_B
} rs_adapter;

/* An order of rows: they are viewed in `shape`, and its axes are put in `order`, as by
 * numpy.transpose. */
typedef struct rs_permutation {
    rs_shape shape;
    int order[RS_MAX_DIMS];
} rs_permutation;

/* The rows of a parameter that a stored tensor takes: all, or those of one of its named parts. */
typedef struct rs_held_rows {
    size_t param;
    uint64_t rows;
    uint64_t units; /* which the tp degree must divide: heads, say */
    /* They are the `run` rows from `first` on, of every `period` rows. */
    uint64_t first;
    uint64_t run;
    uint64_t period;
    const rs_permutation *permutation; /* or NULL */
    bool is_unused; /* the rows are padding that the job never reads, as wide as the parameter's */
} rs_held_rows;

/* One stored tensor of a dialect, before tensor parallelism cuts it. Its index map is these steps,
 * in order: take parts, permute each, cut each, join them in groups, transpose, reshape, stack. */
typedef struct rs_recipe {
    const char *name;
    const char *kind;             /* the class of layer that builds it, as the rules say, or NULL */
    RS_ARRAY(rs_held_rows) parts; /* joined along their first axis; in a stack, slice after slice */
    int part_count;               /* of one slice */
    uint64_t groups;              /* the parts take turns this many times */
    int split;                    /* the parameters' axis that tensor parallelism cuts, or -1 */
    rs_indivisible indivisible;
    const rs_shape *shape; /* that a slice is given, with 0 for the size that is left; or NULL */
    rs_shape leading;      /* the axes of a stack; none for any other tensor */
    float value_offset;    /* as in a shard */
    rs_adapter adapter;    /* family/adapters.h */
    bool is_transposed;
    bool is_vocabulary; /* may have spare rows */
    bool is_bias;
    bool is_buffer;
    bool is_tied;            /* its parameter is an alias */
    bool keeps_fp32;         /* in a bf16 model: a router, say */
    bool keeps_layer_number; /* in a format that would stack it over the layers */
    bool is_optional; /* a checkpoint may lack its member of its stack, such as an MTP layer */
    int stack;        /* its number among the family's named stacks, or -1 */
    size_t member;    /* its index in that stack */
    size_t item;      /* its place in a pipeline */
    int expert;       /* or -1; in a stack of experts the first, as each expert rank has its own */
    size_t per_rank;  /* the next expert rank's recipe comes this many later */
} rs_recipe;

/* The axis of the stored tensor that has an axis of its parameters. */
int rs_recipe_axis(const rs_recipe *recipe, int axis);

typedef struct rs_recipes {
    RS_ARRAY(rs_recipe) list; /* in construction order */
    rs_map by_name;
    rs_map dropped; /* names of stored tensors that hold no state */
    size_t layers;
    int experts;
} rs_recipes;

/* The recipes of the layout's dialect, topology and variant. */
rs_status rs_recipes_make(rs_recipes *out, const rs_model *model, const rs_layout *layout,
                          rs_arena *arena, rs_error *err);

/* Makes them the layout's own. The binder and the planner do this once for a layout; a reader does
 * it again only if it learns of a switch after binding. */
rs_status rs_layout_make_recipes(rs_layout *layout, const rs_model *model, rs_arena *arena,
                                 rs_error *err);
/* Never NULL, and empty without a family. */
const rs_recipes *rs_layout_recipes(const rs_layout *layout);
/* The recipe of a stored name, or NULL. */
const rs_recipe *rs_layout_recipe(const rs_layout *layout, const char *name);

/* What rank `tp_rank` of `tp` stores of a recipe. `padded_rows` is a vocabulary's size over all
 * ranks where a checkpoint shows it, or else 0. */
rs_status rs_recipe_shard(rs_shard *out, const rs_recipe *recipe, const rs_model *model,
                          int tp_rank, int tp, uint64_t padded_rows, rs_arena *arena,
                          rs_error *err);

/* Refuses a tp that does not divide a recipe's counts, unless the rules say what happens then. */
rs_status rs_recipe_check(const rs_recipe *recipe, const rs_model *model, int tp, rs_error *err);

/* Refuses degrees that the layout's recipes do not allow. */
rs_status rs_layout_check_degrees(const rs_layout *layout, const rs_model *model, rs_error *err);
/* The same, and recipes that leave out a parameter. */
rs_status rs_layout_check(const rs_layout *layout, const rs_model *model, rs_arena *arena,
                          rs_error *err);
/* Cuts the recipes of a checked layout into the shards of every cell. */
rs_status rs_layout_cut(rs_layout *layout, const rs_model *model, rs_arena *arena, rs_error *err);
/* Makes recipes, checks and cuts, given the layout's dialect, topology and variant. */
rs_status rs_layout_build(rs_layout *layout, const rs_model *model, rs_arena *arena, rs_error *err);

#endif
