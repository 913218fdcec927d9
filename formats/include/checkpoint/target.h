/* A checkpoint that is about to be written: what was asked for, and the drafts of its files. */
#ifndef RS_CHECKPOINT_TARGET_H
#define RS_CHECKPOINT_TARGET_H

#include "store/file_plan.h"
#include "tensor/metadata.h"

typedef enum rs_choice {
    RS_UNSET,
    RS_NO,
    RS_YES
} rs_choice;

static inline bool rs_chosen(rs_choice choice, bool otherwise) {
    return choice == RS_UNSET ? otherwise : choice == RS_YES;
}

typedef struct rs_setting {
    bool is_given;
    double value;
} rs_setting;

typedef struct rs_settings {
    rs_setting lr;
    rs_setting beta1;
    rs_setting beta2;
    rs_setting epsilon;
    rs_setting weight_decay;
    rs_choice fused; /* which of PyTorch's kernels the job uses */
} rs_settings;

/* What the user asked of a target. Zero means "as in the source". */
typedef struct rs_request {
    rs_topology topology; /* its strategy and overlap are the next two fields */
    int strategy;         /* an rs_strategy plus 1 */
    rs_choice overlap;
    rs_choice fuse_qkv;
    rs_choice fuse_ffn;
    rs_choice sequence_parallel;
    rs_choice is_paddle2;
    const char *dialect;
    rs_dtype dtype;       /* of the weights */
    uint64_t shard_bytes; /* of tensors in one file, where a format fills files in turn */
    const char *roots;    /* of a model and its optimizer in a nested state dict, with a comma */
    rs_names drops;       /* lists of the state whose loss is accepted, each with commas */
    rs_settings settings; /* for the optimizer, where the source lacks them */
    bool names_format;    /* with --to */
    bool is_weights_only; /* the plan also sets it where the target gets no optimizer */
    bool is_export;       /* set by the plan: the loss of all training state is accepted */
    bool drops_training;  /* set by the plan: for an export, or with the optimizer dropped */
    bool is_plain;
    bool compresses;
    bool predicts_names; /* even where the source shows that the prediction does not hold */
} rs_request;

/* State of the source that a target goes without. */
typedef struct rs_loss {
    const char *name; /* the word for --drop */
    const char *what;
    bool is_accepted;
} rs_loss;

typedef struct rs_target {
    rs_metadata metadata; /* has the source's parameters, in the same order */
    const rs_metadata *source;
    const rs_metadata *reference; /* what settings are inherited from: --like, or the source */
    const rs_request *request;
    RS_ARRAY(rs_file_plan *) file_plans; /* each becomes the metadata's file of the same index */
    rs_text resume_with;                 /* how a job resumes from it, in the framework's words */
    RS_ARRAY(rs_loss) losses;            /* see checkpoint/losses.h */
    bool holds_any_state;                /* as its format says */
    void *encoder_state;
} rs_target;

rs_status rs_target_add_file(size_t *file, rs_target *target, const char *name, rs_error *err);

/* An array to be stored: one slot of a shard, or of a flat share of it. */
typedef struct rs_write_item {
    const char *key;
    size_t shard;
    int slot;
    const rs_flat_range *flat_range; /* NULL for the whole tensor */
    bool is_padded;                  /* the share's padding is stored too */
    bool is_numpy;                   /* bf16 is labelled as numpy holds it: uint16 */
} rs_write_item;

typedef RS_ARRAY(rs_write_item) rs_write_items;

const rs_slot *rs_write_item_slot(const rs_target *target, const rs_write_item *item);
rs_shape rs_write_item_shape(const rs_target *target, const rs_write_item *item);
/* Records that an item's bytes go to `offset` of a file. Does nothing for a scalar. */
rs_status rs_target_place(rs_target *target, const rs_write_item *item, size_t file,
                          uint64_t offset, rs_error *err);

/* Makes the source's attachments that travel the target's own, but for those that it has files for.
 * The second also drafts copies of them. */
rs_status rs_target_choose_attachments(rs_target *target, rs_error *err);
rs_status rs_target_carry_attachments(rs_target *target, rs_error *err);
/* Drafts config.json, if the model has one: its config with the weights' type, `changes` (JSON
 * text, where null removes a key), the dialect's changes and any padded vocabulary, in that order.
 */
rs_status rs_target_plan_config(rs_target *target, const char *changes, rs_error *err);

/* The type that most of the weights' elements have. */
rs_dtype rs_main_dtype(const rs_model *model);

#endif
