/* The reader and the writer of a state tree, which the formats dcp, torch and torch-file share. The
 * reader records the source's tree for the writer in run.by_format, under the format's name:
 *
 *   "model", "optimizer"  the roots, as the starts of their keys: "app.model.", or ""
 *   "optimizers"          the root of each optimizer, if there are several
 *   "average"             the root of a moving average of the weights, if it is read as a slot
 *   "rival"             another root that is as likely to be the model's, if there is one
 *   "chosen_root"         the model's root, if --model-root named it; reshard.json keeps this one
 *   "profile"             the name of its profile
 *   "dialect"             that of its tensors, if the model has a family
 *   "by_position"         whether the optimizer numbers its parameters
 *   "ranks"               how many saved it
 *   "flat", "listed"      settings are stored for each parameter; or all groups in one item
 *   "old_classes"         PyTorch 2.2 or earlier saved it
 *   "tensors"             by key, those that are slots: their "param", "slot" and "path"
 *   "others"              by key, all other entries as dcp_kept.c keeps them, with their "path",
 *                         the "root" that they are under, and the "state" they are declared as;
 *                         "part" is their container if not the first, and "counts" marks the step
 */
#ifndef RS_PYTORCH_TREE_H
#define RS_PYTORCH_TREE_H

#include "profiles.h"

#define RS_TREE_CAPABILITIES                                                                       \
    (RS_HOLDS_WRAPPED_ADAPTERS | RS_HOLDS_REDUCED_SLOTS | RS_HOLDS_EMA | RS_LISTS_ITS_TENSORS)
#define RS_TREE_TIES "tied" /* in reshard.json: the owner of each alias */
#define RS_TREE_STEP_COUNTS "step-counts"
#define RS_TREE_AVERAGE_WORDS "ema swa"
/* Where Lightning's WeightAveraging keeps the trained weights. "state_dict" is then the average. */
#define RS_LIGHTNING_TRAINED "current_model_state"

/* What the writer needs of the source's files, as its metadata's format_state. */
typedef struct rs_kept_tree {
    rs_dcp_large large;
    rs_torch_archive archives[RS_MOST_PARTS]; /* without a root for other containers */
} rs_kept_tree;

/* The shard and slot that an entry of the tree was read into. */
typedef struct rs_tree_use {
    bool is_slot;
    size_t shard;
    int slot;
} rs_tree_use;

typedef struct rs_tree_reader {
    rs_source *source;
    rs_metadata *metadata;
    const rs_profile *profile;
    rs_kept_tree *kept;
    size_t ranks; /* that saved it, where its containers tell; else 0 */
    rs_state_tree tree;
    const char *model;   /* the root, as the prefix of its keys: "model.", or "" */
    rs_names rivals;     /* other roots that are as likely to be the model's */
    bool is_root_chosen; /* by --model-root, now or in the conversion that wrote the folder */
    rs_names optimizers; /* the root of each optimizer, in the same form */
    const char *average; /* the root of the slot RS_EMA, or NULL */
    rs_stored_tensors stored_tensors;
    rs_map weights; /* names, with and without wrappers, to indices in stored_tensors */
    rs_torch_placer placer;
    rs_tree_use *uses;        /* by entry */
    const char *live_dialect; /* the optimizer's, if it is not that of the weights' files */
    const rs_recipes *live_recipes;
    const char *unread;  /* why the optimizer is only carried, or NULL */
    bool is_flat;        /* each parameter has its own settings (flatten_optimizer_state_dict) */
    bool is_listed;      /* one entry holds the whole list of groups */
    bool is_by_position; /* its files number the parameters, though the keys now name them */
    bool steps_differ;   /* between groups that count them */
    rs_arena *scratch;
    rs_error *err;
} rs_tree_reader;

/* ---- parts.c ---- */

/* Chooses the profile, and reads its parts into the tree. */
rs_status rs_tree_open_parts(rs_tree_reader *r);
/* After the optimizer: reads what the profile's tool saves beside the tree. */
rs_status rs_tree_read_tool(rs_tree_reader *r);

/* ---- positions.c ---- */

/* Puts names into the keys and groups of optimizers that number their parameters. Where those are
 * in doubt, it only sets `unread`. */
rs_status rs_tree_name_positions(rs_tree_reader *r);

/* ---- kept.c ---- */

/* The small copies of a source's archives, while they are made. Starts zeroed. */
typedef struct rs_kept_copies {
    rs_state_writer writers[RS_MOST_PARTS];
    rs_state_cursor cursor;
    uint64_t bytes;
} rs_kept_copies;

/* `is_portable` is as for rs_dcp_keep, or NULL for a slot, of which only the place is kept. */
rs_status rs_kept_add(bool *is_portable, rs_kept_copies *copies, rs_tree_reader *r,
                      const rs_state_entry *entry);
rs_status rs_kept_attach(rs_kept_copies *copies, rs_tree_reader *r);
/* What the source has of a tree in the target's format, or NULL. */
rs_status rs_kept_find(const rs_kept_tree **out, const rs_plan *target, rs_error *err);

/* ---- roots.c ---- */

rs_status rs_tree_find_roots(rs_tree_reader *r);
/* What follows an optimizer's root in a key, from "state" or "param_groups" on; or NULL. */
const char *rs_tree_within_optimizer(const rs_tree_reader *r, const char *key);
bool rs_tree_is_of_model(const rs_tree_reader *r, const rs_state_entry *entry);
/* Whether a key, split at dots and underscores, contains a word of a space-separated list. */
bool rs_tree_has_word(const char *key, const char *words);

/* ---- read.c ---- */

rs_status rs_tree_read(rs_source *source, rs_error *err);
/* Binds and places the tensors under the model's root. */
rs_status rs_tree_read_model(rs_tree_reader *r);
/* NULL if the model has no tensor of that name, with or without wrappers. */
rs_status rs_tree_find_weight(const rs_stored_tensor **out, rs_tree_reader *r, const char *name);
rs_status rs_tree_place(rs_tree_reader *r, const rs_state_entry *entry,
                        const rs_stored_tensor *weight, int slot);

/* ---- optimizer.c ---- */

/* Reads the optimizer's slots, step and groups. If they do not fit, it only sets `unread`. */
rs_status rs_tree_read_optimizer(rs_tree_reader *r);

/* ---- average.c ---- */

/* Narrows or moves the root of a Lightning module that is saved with its average. */
rs_status rs_tree_find_lightning_average(rs_tree_reader *r);
/* Reads an average of the weights as a slot. Several averages are left to be carried. */
rs_status rs_tree_read_average(rs_tree_reader *r);

/* ---- record.c ---- */

/* Records the tree, and declares the state that is in no slot. */
rs_status rs_tree_record(rs_tree_reader *r);
/* Whether a key names a rank, as "dataloader.dp_rank_1" does. */
bool rs_tree_is_per_rank(const char *key);

/* ---- write.c ---- */

#define RS_FSDP_SCHEME "FSDP"

typedef struct rs_tree_options {
    const char *roots;      /* of the model and its optimizer in the state dict, with a comma */
    const char *model_root; /* of a source */
    uint64_t shard_bytes;   /* of tensors in one safetensors file, or 0 */
} rs_tree_options;

extern const rs_option rs_tree_root_options[];

rs_status rs_tree_plan_layout(rs_plan *target, rs_error *err);
rs_status rs_tree_plan_files(rs_plan *target, rs_error *err);
/* For a format that stores a trained weight as its master: refuses a cast, and notes the rest. */
rs_status rs_tree_check_masters(rs_plan *target, rs_error *err);

/* ---- torchtitan.c ---- */

/* Pickles the value of an entry that follows from the step and the groups' rates. */
rs_status rs_torchtitan_make_entry(bool *is_made, rs_text *value, const char *key, rs_plan *target,
                                   const rs_torch_plan *plan, rs_error *err);
/* Says how a job with the tree `job` resumes from the keys that were written. */
rs_status rs_torchtitan_report(rs_plan *target, const json_object *job, const rs_map *written,
                               rs_error *err);

#endif
