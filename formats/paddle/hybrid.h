/* PaddleNLP's hybrid-parallel checkpoints: what the reader and the writer share. */
#ifndef RS_PADDLE_HYBRID_H
#define RS_PADDLE_HYBRID_H

#include "codec/array.h"
#include "layout/binder.h"
#include "layout/format.h"

#define RS_PADDLE "paddle"
#define RS_META_NAME "model_meta.json"
#define RS_STATE_NAME "trainer_state.json"
#define RS_PICKLED_STATE_NAME "trainer_state.bin"
#define RS_ARGUMENTS_NAME "training_args.bin"
#define RS_LORA_CONFIG_NAME "lora_config.json"
#define RS_NAME_TABLE "StructuredToParameterName@@"
#define RS_MASTERS_KEY "master_weights"
#define RS_SCHEDULER_KEY "LR_Scheduler"
#define RS_MASTER_SUFFIX "_fp32_master_0"
#define RS_SLICE_PREFIX "slice@"

/* ---- names.c: file names and optimizer keys. ---- */

typedef enum rs_axis {
    RS_AXIS_TP,
    RS_AXIS_PP,
    RS_AXIS_SHARD,
    RS_AXIS_MOE,
    RS_AXIS_COUNT
} rs_axis;
typedef enum rs_rank_file {
    RS_WEIGHTS_FILE,
    RS_OPTIMIZER_FILE,
    RS_ADAPTERS_FILE /* in place of the weights */
} rs_rank_file;

/* A rank's position. -1 stands for an axis that its file names leave out. */
typedef struct rs_rank {
    int at[RS_AXIS_COUNT];
} rs_rank;

/* Leaves out the axes whose degree is 1, and the shard if it is -1. */
rs_rank rs_rank_in(const rs_topology *topology, rs_cell cell, int shard);
rs_label rs_rank_file_name(rs_rank_file kind, rs_rank rank);
/* False if the name is no rank file's. */
bool rs_rank_file_parse(rs_rank_file *kind, rs_rank *rank, const char *name);
rs_label rs_meta_cell_key(rs_cell cell);

/* The number for a type in model_meta.json. Builds with the older numbering write 22 for bf16. */
int64_t rs_paddle_dtype_code(rs_dtype dtype);
#define RS_OLD_BF16_CODE 22

/* Paddle's word for a slot in optimizer keys, and back. Other words stand for themselves. */
const char *rs_accumulator_of_slot(const char *slot);
const char *rs_slot_of_accumulator(const char *accumulator);

/* ---- side_files.c: the scheduler, loss scaler, trainer state and training arguments. ---- */

/* What training_args.bin says of the job. Zero is unknown. */
typedef struct rs_job {
    int degrees[RS_AXIS_COUNT];
    uint64_t bucket_bytes;
    bool overlap;
    bool omits_optimizer; /* ignore_save_lr_and_optim */
    bool is_fp16;
    bool is_known; /* the file was understood */
} rs_job;

/* arguments.c: also keeps the scalar arguments in the run state, as "training_args" of "paddle". */
rs_status rs_paddle_read_arguments(rs_job *job, rs_source *source, rs_arena *scratch,
                                   rs_error *err);
rs_status rs_paddle_read_side_files(rs_job *job, rs_source *source, rs_error *err);
/* PaddleFormers 1.x reads the trainer's state from a pickle, and all others from JSON. */
rs_status rs_paddle_draft_side_files(rs_target *target, bool pickles_state, rs_error *err);
/* NULL if the catalog has no such attachment. */
const rs_attachment *rs_paddle_attachment(const rs_catalog *catalog, const char *name);
/* Reports the parameters that a trained source has no optimizer state for. */
rs_status rs_paddle_note_frozen(rs_catalog *catalog, rs_error *err);
/* Completes the run state and the beta powers of a target, and reports what it assumes. */
rs_status rs_paddle_complete_state(rs_target *target, rs_error *err);

/* ---- The reader. ---- */

typedef struct rs_hybrid_reader {
    rs_source *source;
    rs_catalog *catalog;
    rs_arena *scratch; /* lives while reading */
    rs_job job;
    json_object *meta;   /* model_meta.json, or NULL in the plain variant */
    json_object **cells; /* (cells) the sharded variant's entry for each */
    bool names_shards;   /* optimizer files have a shard in their names */
    bool names_experts;  /* files have an expert rank in their names, even if there is only one */
    bool is_lora;        /* the weights are in files of adapters */
    bool is_joined;      /* one of those for all tensor-parallel ranks */
    bool has_optimizer;
    bool is_strategy_known;
    rs_error *err;
} rs_hybrid_reader;

/* survey.c: sets the degrees and the variant, and checks that exactly the right files exist. */
rs_status rs_hybrid_survey(rs_hybrid_reader *r);
rs_label rs_hybrid_file(const rs_hybrid_reader *r, rs_rank_file kind, rs_cell cell, int shard);
/* read_weights.c: makes the views, and adds the stored weights. */
rs_status rs_hybrid_read_weights(rs_hybrid_reader *r);
/* read_optimizer.c: adds the optimizer state and the shares, and tells the strategy. */
rs_status rs_hybrid_read_optimizer(rs_hybrid_reader *r);
/* Gives shapes to a cell's sightings that lack them, from a v1 optimizer's arrays. `by_static`
 * maps static names to sightings. */
rs_status rs_hybrid_find_shapes(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                rs_sightings *sightings);
/* Whether any key of the first optimizer file holds a word. */
rs_status rs_hybrid_mentions(bool *out, rs_hybrid_reader *r, const char *word);
/* Marks as replicas those of a cell's sightings, from `first` on, that have no optimizer state. */
rs_status rs_hybrid_find_replicas(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                  rs_sightings *sightings, size_t first);
/* shares.c: checks the shares against the strategy, and works out the sizes that made them. */
rs_status rs_hybrid_explain_shares(rs_hybrid_reader *r);

/* swaps.c: exposes optimizer files under each other's names, where weights are stored too. */
rs_status rs_hybrid_check_swaps(rs_hybrid_reader *r);

/* ---- lora.c: checkpoints of adapters alone. ---- */

/* Records a view's part of an array that joins the weights of all tensor-parallel ranks. */
rs_status rs_lora_add_joined(rs_catalog *catalog, const rs_array *array, size_t file, size_t index,
                             rs_error *err);
/* Appends such an array to a pickle, given the first rank's view. */
rs_status rs_lora_draft_joined(rs_target *target, size_t file, size_t index, rs_error *err);
/* Sets the static names of the adapters' views, where lora_config.json shows them. */
rs_status rs_lora_predict_names(const char **names, const rs_catalog *catalog, rs_arena *arena,
                                rs_error *err);
/* Gives a target the only variant that PaddleNLP has for adapters. */
rs_status rs_lora_settle(rs_target *target, rs_error *err);
/* Drafts lora_config.json, if the model has one. */
rs_status rs_lora_draft_config(rs_target *target, int tp, rs_error *err);

/* ---- The writer. ---- */

/* static_names.c: gives every view of the target the name that its job will generate. */
rs_status rs_assign_static_names(rs_target *target, rs_error *err);
/* Gives each view the name that stock PaddleNLP would, or NULL. */
rs_status rs_predict_static_names(rs_catalog *catalog, rs_error *err);
/* Records whether a source's static names are those that would be predicted. */
rs_status rs_judge_static_names(rs_catalog *catalog, rs_arena *scratch, rs_error *err);
/* resume.c: the flags that resume from the target. */
rs_status rs_hybrid_resume_flags(rs_target *target, bool is_sharded, rs_error *err);
/* Those of them that describe the model: its type and fusion. */
void rs_paddle_add_model_flags(rs_text *flags, const rs_catalog *catalog);
/* write.c */
rs_status rs_hybrid_draft(rs_target *target, rs_error *err);

#endif
