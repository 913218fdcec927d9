/* What a user asks of a target, and the plan that answers it. docs/architecture.md has the steps.
 */
#ifndef RS_CHECKPOINT_PLAN_H
#define RS_CHECKPOINT_PLAN_H

#include "checkpoint/options.h"
#include "store/file_plan.h"
#include "tensor/metadata.h"
#include "tensor/notes.h"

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
    rs_choice fused; /* whether the job's optimizer has a fused kernel */
} rs_settings;

/* The new job's own file, from --args, and what it says beside the layout. Zero is unknown. */
typedef struct rs_job_file {
    const char *path;
    const json_object *file;
    int64_t global_batch;
    int64_t micro_batch;
    int64_t accumulation;
    bool leaves_ranks_open; /* it does not give the number of data ranks, and no file needs it */
    rs_settings settings;
} rs_job_file;

/* What the user asked of a target. Zero means "as in the source". Planning never changes it. */
typedef struct rs_request {
    rs_topology topology; /* its strategy and overlap are the next two fields */
    int strategy;         /* an rs_strategy plus 1 */
    rs_choice overlap;
    rs_choice fuse_qkv;
    rs_choice fuse_ffn;
    const char *dialect;
    rs_dtype dtype;       /* of the weights */
    rs_names drops;       /* lists of the state whose loss is accepted, each with commas */
    rs_settings settings; /* for the optimizer, where the source lacks them */
    rs_given_options format_options;
    rs_job_file job;
    bool names_format; /* with --to */
    bool is_weights_only;
} rs_request;

/* State of the source that a target goes without. */
typedef struct rs_loss {
    const char *name; /* the word for --drop */
    const char *what;
    bool is_accepted;
} rs_loss;

/* What planning has to tell the user. No file depends on it. */
typedef struct rs_plan_report {
    rs_notes notes;
    rs_text resume_with;      /* how a job resumes from the target, in the framework's words */
    RS_ARRAY(rs_loss) losses; /* see checkpoint/losses.h */
} rs_plan_report;

/* A checkpoint that is about to be written. */
typedef struct rs_plan {
    /* What it is made from. */
    const struct rs_format *format;
    const rs_metadata *source;
    const rs_metadata *reference; /* what settings are inherited from: --like, or the source */
    const rs_request *request;
    const void *options;  /* the format's own, as its table fills them */
    bool is_export;       /* the loss of all training state is accepted */
    bool drops_training;  /* for an export, or with the optimizer dropped */
    bool is_weights_only; /* for those reasons, or as the format has no place for an optimizer */

    /* What the written checkpoint's headers will say. It has the source's parameters, in the same
     * order. Its layout and slots are final once the format's plan_layout has run; plan_files adds
     * the extents and the attachments. */
    rs_metadata metadata;
    RS_ARRAY(rs_file_plan *) file_plans; /* each becomes the metadata's file of the same index */
    bool is_compressed;                  /* so the files' sizes are only estimates */

    rs_plan_report report;

    const char *job_dialect; /* a format may set it, where the reference has it on record only */
    void *format_state;      /* what a format's hooks and its encoder hand on to one another */
    rs_arena *scratch;       /* lives from the start of plan_layout to the end of plan_files */
} rs_plan;

/* ---- For plan_layout. The default is these two, in this order. ---- */

/* Sets the topology and the variant: as requested, or else as the reference has them. Without
 * optimizer tensors there is one sharding rank, unless the job's ranks have files even so. */
rs_status rs_plan_topology(rs_plan *target, bool has_rank_files, rs_error *err);
/* Chooses the dialect, refuses degrees that the format or the model does not allow, and makes the
 * recipes and the shards. */
rs_status rs_plan_shards(rs_plan *target, rs_error *err);
/* Refuses shards that would be stored as more arrays than the limit, before memory is spent on
 * them.
 */
rs_status rs_plan_check_size(const rs_plan *target, rs_error *err);

static inline const rs_param *rs_plan_param(const rs_plan *target, size_t shard) {
    return rs_shard_param(&target->metadata.layout.shards.items[shard], &target->metadata.model);
}

/* ---- For plan_files. ---- */

rs_status rs_plan_text_file(rs_plan *target, const char *name, const char *text, rs_error *err);
rs_status rs_plan_add_file(size_t *file, rs_plan *target, const char *name, rs_error *err);

/* An array to be stored: one slot of a shard, or of a flat range of it. */
typedef struct rs_write_item {
    const char *key;
    size_t shard;
    int slot;
    const rs_flat_range *flat_range; /* NULL for the whole tensor */
    bool is_padded;                  /* the flat range's padding is stored too */
    bool is_numpy;                   /* bf16 is labelled as numpy holds it: uint16 */
} rs_write_item;

typedef RS_ARRAY(rs_write_item) rs_write_items;

const rs_slot *rs_write_item_slot(const rs_plan *target, const rs_write_item *item);
rs_shape rs_write_item_shape(const rs_plan *target, const rs_write_item *item);
/* Records that an item's bytes go to `offset` of a file. Does nothing for a scalar. */
rs_status rs_plan_place(rs_plan *target, const rs_write_item *item, size_t file, uint64_t offset,
                        rs_error *err);

/* Records that each rank's equal slice of a slot of a shard goes to `offset` of its partition. */
rs_status rs_plan_place_sliced(rs_plan *target, size_t shard, int slot,
                               const rs_partitions *partitions, uint64_t offset, rs_error *err);

/* Makes the source's attachments that travel the target's own, but for those that it has files for.
 * The second also plans copies of them. */
rs_status rs_plan_choose_attachments(rs_plan *target, rs_error *err);
rs_status rs_plan_carry_attachments(rs_plan *target, rs_error *err);
/* Reports the random states that stay behind. Choosing attachments does this too. */
rs_status rs_plan_note_random_states(rs_plan *target, rs_error *err);
/* Plans config.json, if the model has one: its config with the weights' type, `changes` (NULL, or
 * an object where null removes a key), the dialect's changes and any padded vocabulary, in that
 * order.
 */
rs_status rs_plan_config(rs_plan *target, const json_object *changes, rs_error *err);

#endif
