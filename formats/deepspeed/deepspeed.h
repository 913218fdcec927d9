/* The `deepspeed` format: what DeepSpeedEngine.save_checkpoint writes. */
#ifndef RS_DEEPSPEED_DEEPSPEED_H
#define RS_DEEPSPEED_DEEPSPEED_H

#include "container/step_folder.h"
#include "container/tools.h"

#include <stdio.h>

#define RS_ZERO_POINTER "latest"
#define RS_ZERO_UNIVERSAL_POINTER "latest_universal"
#define RS_ZERO_EXPERT_FILES "layer_*_expert_*_model_states.pt"
#define RS_ZERO_USUAL_TAGS "global_step[0-9]*"

/* Only stage 3 has a model file for each rank. */
static inline rs_label rs_zero_model_name(bool is_stage3, int rank) {
    rs_label name = {"mp_rank_00_model_states.pt"};
    if (is_stage3)
        snprintf(name.text, sizeof name.text, "zero_pp_rank_%d_mp_rank_00_model_states.pt", rank);
    return name;
}

static inline rs_label rs_zero_optimizer_name(bool is_bf16, int rank) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "%szero_pp_rank_%d_mp_rank_00_optim_states.pt",
             is_bf16 ? "bf16_" : "", rank);
    return name;
}

/* Stages 1 and 2: the length of each rank's partition of a group's flat buffer. */
static inline uint64_t rs_zero_partition(uint64_t elements, int ranks) {
    return rs_round_up(elements, 2 * (uint64_t)ranks) / ranks;
}

/* Where round_robin_gradients puts a group's parameter: all of index 0 modulo ranks come first. */
static inline size_t rs_zero_round_robin(size_t index, size_t count, int ranks) {
    size_t lane = index % ranks;
    return lane * (count / ranks) + rs_min(lane, count % ranks) + index / ranks;
}

/* The flat range of a shard that one rank holds. All three count elements. */
typedef struct rs_zero_range {
    uint64_t offset; /* in the rank's partition */
    uint64_t begin;  /* in the shard */
    uint64_t count;
} rs_zero_range;

/* Stages 1 and 2 cut a group's whole buffer evenly. The tensor lies at `start` of that buffer. */
static inline rs_zero_range rs_zero_group_range(uint64_t start, uint64_t elements,
                                                uint64_t partition, int rank) {
    uint64_t from = rs_max(start, rank * partition);
    uint64_t to = rs_min(start + elements, (rank + 1) * partition);
    return from < to ? (rs_zero_range){.offset = from - rank * partition,
                                       .begin = from - start,
                                       .count = to - from}
                     : (rs_zero_range){0};
}

/* Stage 3 cuts each tensor evenly. Its slice lies at `offset` of every rank's partition. */
static inline rs_zero_range rs_zero_tensor_range(uint64_t offset, uint64_t elements, int ranks,
                                                 int rank) {
    uint64_t slice = rs_divide_up(elements, ranks);
    uint64_t begin = rs_min(rank * slice, elements);
    return (rs_zero_range){
        .offset = offset, .begin = begin, .count = rs_min(slice, elements - begin)};
}

/* One shard in a flat buffer. */
typedef struct rs_zero_member {
    const char *name;
    size_t shard;
    uint64_t elements;
    bool is_last; /* of its group; set when writing */
} rs_zero_member;

/* A flat buffer holds a parameter group below stage 3, and one of its sub-groups in stage 3. */
typedef RS_ARRAY(rs_zero_member) rs_zero_buffer;

/* The keys of a rank's state that hold its optimizer's own state_dict, and its masters. */
static inline const char *rs_zero_inner_key(bool is_stage3) {
    return is_stage3 ? "optimizer_state_dict" : "base_optimizer_state";
}

static inline const char *rs_zero_masters_key(bool is_stage3) {
    return is_stage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
}

/* ---- The source's tree (tree.c). ---- */

/* Names for --drop. */
#define RS_ZERO_CLIENT_STATE "client-state"
#define RS_ZERO_RANK_STATE "rank-state"
#define RS_ZERO_EXTRA_STATE "extra-state"
#define RS_ZERO_SCHEDULER "scheduler"
#define RS_ZERO_SAMPLER "dataloader"
#define RS_ZERO_SCALER "scaler"
#define RS_ZERO_FROZEN "frozen-weights"

/* What a job's files hold, with a blank in place of each tensor that the metadata has. The writer
 * follows it, and changes only what the topology requires. */
typedef struct rs_zero_tree {
    /* Every rank's model file if their client state differs, and else only rank 0's. */
    RS_ARRAY(rs_torch_archive) models;
    rs_torch_archive optimizer; /* rank 0's; without a root if it has no such file */
} rs_zero_tree;

/* The blank is Python's Ellipsis, which no job stores. */
extern const rs_py rs_zero_blank;
bool rs_zero_is_blank(const rs_py *value);
/* Whether a key of a model file is the training script's and not the engine's. `key` may be NULL.
 */
bool rs_zero_is_client_key(const char *key);
/* The metadata's tree, if it was read from DeepSpeed's files or stores their tree; else NULL. */
rs_status rs_zero_find_tree(const rs_zero_tree **out, const rs_metadata *metadata, rs_arena *arena,
                            rs_error *err);

/* ---- Reading. ---- */

/* One slot of a flat buffer of stage 3, as the first file that has it shows it. */
typedef struct rs_zero_slices {
    rs_partitions *partitions; /* NULL until then */
    uint64_t length;           /* of each partition */
} rs_zero_slices;

typedef struct rs_zero_reader {
    rs_metadata *metadata;
    rs_step_folder folder;
    const char *tag;
    rs_zero_tree *tree;
    rs_torch_archive model; /* rank 0's model file */
    rs_torch_placer placer;
    bool skips_optimizer;
    bool is_stage3;
    bool is_bf16;     /* as the names of its optimizer files say */
    bool has_masters; /* optimizer files hold masters, and are read */
    int stage;
    int ranks;
    rs_dtype dtype;  /* of the trained weights */
    int master_slot; /* an fp32 weight is its own master */
    int64_t step;
    int64_t masters_step; /* of stage 3's rank files, if the optimizer in them is skipped */
    RS_ARRAY(rs_zero_buffer) buffers;
    rs_zero_slices *slices; /* stage 3: (buffers, RS_MAX_SLOTS) */
    rs_indices trainable;   /* stage 0: the shards that may be the optimizer's, in order */
    RS_ARRAY(rs_shape) trainable_shapes;
    const char *rank_key;  /* client state that differs between ranks, other than random states */
    const char *extra_key; /* a module's extra state that is not empty */
    bool has_scaler;       /* the loss scale is dynamic */
    rs_json_writer own;    /* an open object: what only this format has a place for */
    rs_arena *scratch;
    rs_error *err;
} rs_zero_reader;

/* tag.c: the tag that a pointer file names, if there is one. */
rs_status rs_zero_current_tag(const char **tag, rs_source *source, rs_error *err);
/* Whether a job has saved under the tag that we wrote. */
rs_status rs_zero_is_saved_over(bool *out, rs_source *source, rs_error *err);
/* Finds the step's folder and its tag. */
rs_status rs_zero_enter_tag(rs_zero_reader *r, rs_source *source);
/* Refuses a run folder that has a newer save. The model file must be loaded. */
rs_status rs_zero_check_tag(const rs_zero_reader *r);

/* module.c: binds the module's tensors, and places those that model files hold. */
rs_status rs_zero_read_module(rs_zero_reader *r);
/* Refuses stage 3's model files if they are of different steps. */
rs_status rs_zero_check_model_steps(rs_zero_reader *r);

/* muon.c: ZeRO-3 saves Muon's momentum in the gradients' type, but gives it out and loads it as
 * fp32. This makes such slots fp32 ones that are stored in that type. */
void rs_zero_widen_momentum(rs_model *model);

/* read_partitions.c: sets `has_masters`. */
rs_status rs_zero_find_masters(rs_zero_reader *r);
/* Each reads one kind of optimizer state, with its groups and step. Stage 0's is in optimizer.c. */
rs_status rs_zero_read_partitions(rs_zero_reader *r);
rs_status rs_zero_read_universal(rs_zero_reader *r);
rs_status rs_zero_read_unsharded(rs_zero_reader *r);

/* tree.c: whether the other ranks' model files may hold something of their own. */
bool rs_zero_has_client_state(const rs_py *model);
/* Sets `differs` if another rank's client state is not rank 0's, and records `rank_key`. */
rs_status rs_zero_compare_client_state(bool *differs, rs_zero_reader *r,
                                       const rs_torch_archive *other);
/* Gives the metadata its tree, and declares the state in that. */
rs_status rs_zero_keep_tree(rs_zero_reader *r);

/* The stages from 1 to 3, in order. */
extern const rs_strategy_word rs_zero_stages[];

/* The stage's name, or NULL for a job without ZeRO. */
static inline const char *rs_zero_scheme(int stage) {
    return stage >= 1 && stage <= 3 ? rs_zero_stages[stage - 1].word : NULL;
}

bool rs_zero_is_job(const rs_job_reader *reader);
rs_status rs_zero_read_job(rs_job_reader *reader);
rs_status rs_zero_plan_layout(rs_plan *target, rs_error *err);
rs_status rs_zero_plan_files(rs_plan *target, rs_error *err);

#endif
