/* Unified and flex checkpoints, which key all state by structure name: what their readers and
 * writers share. docs/formats/paddle-unified-flex.md describes them. */
#ifndef RS_PADDLE_STRUCTURED_H
#define RS_PADDLE_STRUCTURED_H

#include "container/items.h"
#include "hybrid.h"

/* ---- trainers.c ---- */

/* Gives the Trainer that saved a source, whose side files are read. Its dialect becomes the one
 * that rs_bind prefers. `is_formers` is what the tensors' files show. */
rs_trainer rs_paddle_find_trainer(rs_source *source, bool is_formers);
/* Plans the shards, sets the variant's fusion to theirs, and completes the run state. */
rs_status rs_structured_plan_layout(rs_plan *target, rs_error *err);
/* Plans the config, and starts the flags that resume from the target. */
rs_status rs_structured_finish(rs_flags *flags, rs_plan *target, rs_error *err);
/* Adds the dialect to reshard.json. */
void rs_structured_describe(rs_json_writer *json, const rs_metadata *metadata);

/* Both formats have these three sets of tensors. */
typedef enum rs_set {
    RS_MODEL_SET,
    RS_OPTIMIZER_SET,
    RS_MASTER_SET,
    RS_SET_COUNT,
    RS_EMA_SET = RS_SET_COUNT, /* only flex has this fourth one */
    RS_FLEX_SET_COUNT,
} rs_set;

/* Records that the source has a key. */
rs_status rs_saved_add_key(rs_metadata *metadata, rs_set set, const char *key, rs_error *err);
/* Whether the target is for the job that saved the source, but for its tp and sharding, and that
 * job saved no such key. Jobs leave out a tied weight's second name, and weights with masters. */
bool rs_job_lacks(const rs_plan *target, rs_set set, const char *key);

/* ---- stored.c: the stored tensors, before any is cut. ---- */

/* Whether tensor parallelism changes the order of a tensor's columns: each rank has its own
 * [gate | up], whereas a rank's part of qkv is a run of whole heads. */
static inline bool rs_recipe_is_in_rank_order(const rs_recipe *recipe) {
    return recipe && recipe->part_count > 1 && recipe->groups == 1;
}

/* PaddleFleet saves its stacks of experts as matrices, of (experts x rows, columns). */
static inline bool rs_is_flat_stack(const char *name) {
    return strstr(name, ".grouped_gemm_experts.weight") != NULL;
}

/* Gives the shard that shape, if it is such a stack. */
void rs_flatten_stack(rs_shard *shard);

/* A part of a stored tensor. */
typedef struct rs_dist_box {
    uint64_t offset[RS_MAX_DIMS];
    rs_shape shape;
} rs_dist_box;

/* Each adds a shard that is made from the metadata's shard `whole`, and gives its index. */

/* The same matrix, transposed. */
rs_status rs_add_transposed_shard(size_t *out, rs_metadata *metadata, size_t whole, rs_error *err);
/* The box must lie inside the shard, and have elements. */
rs_status rs_add_box_shard(size_t *out, rs_metadata *metadata, size_t whole, const rs_dist_box *box,
                           rs_error *err);
/* A fused tensor as `ranks` tensor-parallel ranks hold it, side by side. */
rs_status rs_add_rank_order_shard(size_t *out, rs_metadata *metadata, size_t whole,
                                  const rs_recipe *recipe, int ranks, rs_error *err);

/* The key of an optimizer slot is its tensor's name, a separator, then Paddle's word and "_0". */
rs_status rs_state_key(const char **out, const rs_model *model, const char *name, char separator,
                       int slot, rs_arena *arena, rs_error *err);
/* The reverse. The arena owns the name. */
rs_status rs_state_key_parse(const char **name, int *slot, rs_metadata *metadata, const char *key,
                             char separator, rs_arena *arena, rs_error *err);

/* ---- Unified. ---- */

#define RS_MODEL_STEM "model"
#define RS_ADAPTERS_STEM "peft_model"
#define RS_OPTIMIZER_STEM "optimizer"
#define RS_MASTER_STEM "master_weights"

#define RS_INDEX_SUFFIX ".safetensors.index.json"

typedef struct rs_saved_unified {
    json_object *indexes[RS_SET_COUNT];  /* each may be NULL */
    json_object *metadata[RS_SET_COUNT]; /* of a set's first file */
    bool is_saved_as_hf;
    bool has_only_masters; /* skip_save_model_weight: they are in the model files */
} rs_saved_unified;

/* Whether PaddleFormers transposes a tensor into Hugging Face's layout for the model files.
 * Unset if the dialect does not say. */
rs_choice rs_is_saved_as_hf(const rs_metadata *metadata, const char *name);
/* Under tensor parallelism a LoRAModel joins the ranks' parts of a fused adapter end to end.
 * Replaces *shard with one in that order, where it differs. */
rs_status rs_order_adapter(size_t *shard, rs_metadata *metadata, int tp, rs_error *err);

/* unified_ranks.c: whether a name is that of one rank's file of a set. */
bool rs_unified_rank_of(rs_rank *out, const char *name, const char *stem);
/* Lists those files by tensor-parallel rank, if the set has any, and refuses a missing one. */
rs_status rs_unified_rank_files(rs_names *out, rs_source *source, const char *stem, rs_arena *arena,
                                rs_error *err);
/* Makes the optimizer's files travel as they are, given their index. */
rs_status rs_unified_carry_quantised(rs_source *source, const json_object *index, rs_error *err);

bool rs_unified_probe(const rs_source *source);
rs_status rs_unified_read(rs_source *source, rs_error *err);

/* ---- Flex. ---- */

extern const char *const rs_flex_folders[RS_FLEX_SET_COUNT];
#define RS_FLEX_MASTER_SUFFIX ".w_0"

bool rs_flex_probe(const rs_source *source);
rs_status rs_flex_read(rs_source *source, rs_error *err);

#endif
