/* The `megatron` format: what Megatron-LM's save_checkpoint writes.
 *
 * Shards are whole tensors under one name for each layer and expert, which the family's dialect
 * gives. Stacking, local numbers and the cuts of tensor parallelism belong to the files. */
#ifndef RS_MEGATRON_MEGATRON_H
#define RS_MEGATRON_MEGATRON_H

#include "checkpoint/losses.h"
#include "container/dcp.h"
#include "family/family.h"
#include "family/names.h"

#define RS_MEGATRON "megatron"
#define RS_MEGATRON_POINTER "latest_checkpointed_iteration.txt"
#define RS_MEGATRON_RELEASE "release"
#define RS_MEGATRON_COMMON "common.pt"
#define RS_MEGATRON_COMMON_ITEM "common_state/shard_0_1"
#define RS_MEGATRON_BACKENDS "metadata.json"
#define RS_MEGATRON_INTEGRITY "integrity.json"
#define RS_MEGATRON_RUN_CONFIG "run_config.yaml"
#define RS_MEGATRON_TRAIN_STATE "train_state.pt"
#define RS_MEGATRON_LATEST_TRAIN_STATE "latest_train_state.pt"
#define RS_MEGATRON_RANDOM "rng_state"
#define RS_MEGATRON_RERUN "rerun_state_machine"
#define RS_MEGATRON_RERUN_OBJECT "rerun_state_machine_state/shard_"
#define RS_MEGATRON_SCHEDULER "opt_param_scheduler"
#define RS_MEGATRON_RESHARDABLE "fully_reshardable"
#define RS_MEGATRON_MODEL_SPACE "fully_sharded_model_space"
#define RS_MEGATRON_FSDP "fsdp_dtensor"
#define RS_MEGATRON_FSDP_GROUPS "param_to_group_meta"
#define RS_MEGATRON_LAYERS "decoder.layers."
#define RS_MEGATRON_EXPERTS ".experts.local_experts."
#define RS_MEGATRON_STACKED_EXPERTS ".experts.experts."
/* The norm before experts has the second name under Transformer Engine, and the first without. */
#define RS_MEGATRON_MLP_NORM "mlp.linear_fc1.layer_norm_"
#define RS_MEGATRON_OWN_MLP_NORM "pre_mlp_layernorm."
/* Only a layer with multi-latent attention has this tensor. */
#define RS_MEGATRON_LATENT "self_attention.linear_kv_up_proj.weight"
#define RS_MEGATRON_MTP "mtp.layers."
#define RS_MEGATRON_EMBEDDING "embedding.word_embeddings.weight"
#define RS_MEGATRON_HEAD "output_layer.weight"

/* What a reader keeps for the writer is in attachments under this name: the files above that the
 * checkpoint has, and the two below. */
#define RS_MEGATRON_KEPT "megatron/"
/* The archives of the sharded objects, end to end. */
#define RS_MEGATRON_OBJECTS "objects"
/* "objects" gives the offset, size and state's name of each; "weights" has the keys of the model's
 * tensors; "files" has the attachments that lay in the iteration's "folder"; "fsdp_dtensor"
 * has an rs_megatron_fsdp_keys. */
#define RS_MEGATRON_INDEX "index.json"

/* Names for --drop. */
#define RS_MEGATRON_FP8 "fp8-scales"
#define RS_MEGATRON_GROUPS "parameter-groups"
#define RS_MEGATRON_CLIENT "client-state"
#define RS_MEGATRON_PENDING "rerun"
#define RS_MEGATRON_BATCH "global-batch"

/* An optimizer that is one of a chain may put "chained_<number>." before its keys. */
static inline const char *rs_megatron_unchained(const char *key) {
    return rs_starts_with(key, "chained_") && strchr(key, '.') ? strchr(key, '.') + 1 : key;
}

static inline bool rs_megatron_is_random(const char *key) {
    return strstr(key, RS_MEGATRON_RANDOM "/shard_") != NULL;
}

/* The keys of the master and the moments, which are three slots in a row. */
#define RS_MEGATRON_STATE_KEYS 3
static const char *const rs_megatron_state_keys[RS_MEGATRON_STATE_KEYS] = {"param", "exp_avg",
                                                                           "exp_avg_sq"};

/* Megatron's rule for weight decay, which makes its two parameter groups. */
static inline bool rs_megatron_decays(const rs_shard *shard) {
    return shard->shape.ndim > 1;
}

/* Whether Muon trains the parameter, in a run that has Muon. */
static inline bool rs_megatron_takes_muon(const rs_param *param) {
    return rs_param_is_trained(param) && !rs_param_has(param, RS_MOMENT1);
}

/* How tensor parallelism cuts a shard. */
typedef struct rs_megatron_split {
    int axis;   /* or -1 */
    int halves; /* 2 where each rank has its part of the gate, then of the up projection */
} rs_megatron_split;

static inline rs_megatron_split rs_megatron_split_of(const rs_recipes *recipes,
                                                     const rs_shard *shard) {
    size_t index = rs_map_get(&recipes->by_name, shard->name);
    if (index == RS_NONE)
        return (rs_megatron_split){-1, 1};
    const rs_recipe *recipe = &recipes->list.items[index];
    return (rs_megatron_split){recipe->split < 0 ? -1 : rs_recipe_axis(recipe, recipe->split),
                               strstr(shard->name, "linear_fc1") ? recipe->part_count : 1};
}

/* A sharded object, such as a module's _extra_state or a rank's random state. */
typedef struct rs_megatron_object {
    const char *key;
    rs_gap range;      /* in the collected bytes */
    const char *state; /* that it is part of, or NULL */
} rs_megatron_object;

/* Where the source's files have the random states, if they are too many to hold in memory. It
 * is then the source's format_state. */
typedef struct rs_megatron_random_states {
    rs_map by_key;
    RS_ARRAY(rs_state_chunk) chunks;
} rs_megatron_random_states;

/* Experts that lie on the ranks otherwise than the other layers have a second optimizer. */
#define RS_MEGATRON_MOST_OPTIMIZERS 2

/* A member of an optimizer's state_dict that dp_reshardable saves as an object. */
typedef struct rs_megatron_member {
    int optimizer;
    const char *key;
    rs_torch_archive archive;
} rs_megatron_member;

#define RS_MEGATRON_SCHEME "distributed optimizer"

typedef struct rs_megatron_options {
    bool trusts_file_names;
    bool is_fully_reshardable;
} rs_megatron_options;

/* What a job of Megatron-FSDP asks for, on any number of ranks. */
typedef struct rs_megatron_fsdp_keys {
    rs_names weights;     /* under "model" */
    rs_names states;      /* under the optimizer's "state" */
    rs_names members;     /* under its "param_to_group_meta" */
    rs_indices groups;    /* of each of those, among the kept param_groups */
    bool has_state_steps; /* as PyTorch's Adam has */
    bool has_group_steps; /* as Transformer Engine's has */
    bool is_chained;
} rs_megatron_fsdp_keys;

typedef struct rs_megatron_reader {
    rs_metadata *metadata;
    const rs_open_options *options;
    rs_step_folder folder;
    rs_torch_archive common;
    rs_py *state;      /* in `common`: the arguments, the iteration and the optimizer's settings */
    const rs_py *args; /* the job's, or those that run_config.yaml implies, or NULL */
    bool has_args;     /* the job saved its own */
    bool has_made_config;    /* from those arguments */
    bool is_legacy;          /* rank files, from --ckpt-format torch */
    bool has_common_item;    /* in place of common.pt */
    bool has_old_classes;    /* in .metadata */
    bool has_buckets;        /* the optimizer's state is in flat buffers that name no parameters */
    bool has_expert_buckets; /* in a second optimizer, though the job has no expert parallelism */
    bool has_frozen_experts; /* so they have no optimizer, even under expert parallelism */
    bool is_distributed;     /* the optimizer, where its state shows that */
    bool is_recast;      /* the state is in another form than the one that is kept and written */
    bool has_local_spec; /* its layers are not Transformer Engine's */
    rs_topology job;     /* from the arguments */
    rs_stored_tensors stored_tensors;
    rs_map tensors_by_name;
    rs_map expected_names; /* that the dialect gives for the config, before binding */
    rs_recipes recipes;    /* the layout's; empty without a family */
    rs_torch_placer placer;
    int64_t step;
    /* By whether it is Muon's, the first parameter group without weight decay, and with it. */
    const rs_py *by_decay[2][2];
    bool has_groups; /* they are in the run state */
    RS_ARRAY(rs_megatron_member) members;
    rs_names weight_keys; /* in torch_dist */
    rs_megatron_fsdp_keys fsdp;
    RS_ARRAY(rs_megatron_object) objects;
    rs_text object_bytes;
    bool omits_random; /* from object_bytes */
    rs_arena *scratch;
    rs_error *err;
} rs_megatron_reader;

/* ---- args.c ---- */

/* An argument, or `otherwise` if it is absent or None. */
int64_t rs_megatron_integer(const rs_py *args, const char *key, int64_t otherwise);
bool rs_megatron_flag(const rs_py *args, const char *key);
rs_topology rs_megatron_topology(const rs_py *args);
/* Whether the job's layers differ, so that its keys keep their numbers. */
bool rs_megatron_numbers_layers(const rs_py *args);
/* Sets the job's topology, and makes or checks the model's config. */
rs_status rs_megatron_read_args(rs_megatron_reader *r);
/* Lists a stored tensor for the binder, unless it is listed already. `shape` is NULL if it is
 * unknown. */
rs_status rs_megatron_list_tensor(rs_megatron_reader *r, const char *name, const rs_shape *shape,
                                  const char *path);
/* Makes the parameters and shards of the listed tensors. */
rs_status rs_megatron_bind(rs_megatron_reader *r);
/* The shard that a listed name was bound to. */
rs_status rs_megatron_shard(size_t *shard, const rs_megatron_reader *r, const char *name);

/* The state of one optimizer of a chain, or NULL. A single optimizer counts as a chain. */
rs_py *rs_megatron_optimizer_at(const rs_py *chain, int index);
/* What holds "param_groups" in such a state. */
rs_py *rs_megatron_inner(const rs_py *state);
bool rs_megatron_group_decays(const rs_py *group);
/* Megatron's Muon has a momentum and nothing of Adam's or SGD's in its groups. */
bool rs_megatron_is_muons(const rs_py *group);
bool rs_megatron_groups_differ(const rs_py *a, const rs_py *b);
/* Takes the step and the settings from an optimizer's state_dict, once its state is recorded. */
rs_status rs_megatron_read_groups(rs_megatron_reader *r, const rs_torch_archive *archive,
                                  const rs_py *optimizer);
/* Whether the common state has the schedule that we write for a job to override. */
bool rs_megatron_has_placeholder(const rs_py *state);
rs_status rs_megatron_read_run(rs_megatron_reader *r);

/* ---- model.c and config.c: the model as the arguments describe it, and as a config does. ---- */

/* Refuses a config that contradicts the arguments, and makes one from them if there is none. */
rs_status rs_megatron_describe_model(rs_megatron_reader *r);
/* Makes the config a classifier's if the listed head has fewer rows than the vocabulary. */
rs_status rs_megatron_describe_head(rs_megatron_reader *r);
/* Appends the flags without which a job would load the model and compute another. Refuses a model
 * that no flags describe. */
rs_status rs_megatron_model_flags(rs_text *flags, const rs_metadata *metadata, rs_error *err);

/* ---- dialect_arguments.c ---- */

/* Whether the family's dialect names the argument among its "arguments" or "conventions". */
bool rs_megatron_accounts_for(const rs_family *family, const char *name);
/* Whether the dialect says that only Megatron-Bridge builds the model. */
rs_status rs_megatron_needs_bridge(bool *out, const rs_metadata *metadata, rs_error *err);
/* Whether one of the job's switches freezes a stored tensor, by the dialect's "frozen_by". */
bool rs_megatron_is_frozen(const rs_megatron_reader *r, const char *name);
/* Appends the flags that the dialect's "arguments" give for the model's config. */
rs_status rs_megatron_dialect_flags(rs_text *flags, const rs_metadata *metadata, rs_error *err);
/* The first of them that the job contradicts, or NULL. */
const char *rs_megatron_contradiction(const rs_megatron_reader *r);
/* Refuses a job that contradicts them. `config` is how to name the config. */
rs_status rs_megatron_check_dialect_arguments(const rs_megatron_reader *r, const char *config);

/* ---- norms.c ---- */

/* The names of a norm's tensor. All are NULL for any other tensor. */
typedef struct rs_megatron_norm {
    const char *own;    /* as a module of its own */
    const char *fused;  /* as part of a linear layer */
    const char *other;  /* the one of those two that was not given */
    const char *linear; /* that layer's weight, which the model may lack */
} rs_megatron_norm;

rs_status rs_megatron_find_norm(rs_megatron_norm *out, const char *name, rs_arena *arena,
                                rs_error *err);
/* Sets r->expected_names, once the config is known. */
void rs_megatron_expect_names(rs_megatron_reader *r);
/* Changes a norm's stored name to its other one, if that is the dialect's. */
rs_status rs_megatron_name_in_dialect(const char **name, const rs_megatron_reader *r);

/* ---- run_config.c ---- */

/* The settings in run_config.yaml under their arguments' names, or NULL if it has no model. */
rs_status rs_megatron_parse_run_config(const rs_py **args, const char *text, rs_arena *arena,
                                       rs_error *err);

/* A new value for a setting: None, a boolean, an integer or a word. */
typedef struct rs_megatron_change {
    const char *argument; /* its name in args, or NULL */
    const char *section;  /* of run_config.yaml, or NULL */
    const char *setting;  /* its name there, if that is another */
    rs_py value;
} rs_megatron_change;

typedef RS_ARRAY(rs_megatron_change) rs_megatron_changes;

/* Appends the text, with those of the settings changed that it has. */
void rs_megatron_edit_run_config(rs_text *out, const char *text,
                                 const rs_megatron_changes *changes);

/* ---- keep.c: what is neither a parameter nor a slot. ---- */

/* Attaches the files that Megatron saves beside its state, which the writer edits. */
rs_status rs_megatron_keep_side_files(rs_megatron_reader *r);
rs_status rs_megatron_keep_objects(rs_megatron_reader *r, const rs_state_tree *dcp);
/* Makes the bytes of the object that torch_dist would have for a value of a rank's file. */
rs_status rs_megatron_make_object(rs_text *out, const rs_torch_archive *archive, const rs_py *value,
                                  rs_error *err);
/* The name of the state in a module's _extra_state, given its object's bytes too; or NULL if the
 * job rebuilds all of it. */
const char *rs_megatron_extra_state(const rs_py *value, const rs_text *bytes);
/* Keeps an object, and declares its state if it has any. The key must outlive the reader. */
rs_status rs_megatron_keep_object(rs_megatron_reader *r, const char *key, const char *state,
                                  const rs_text *bytes);
/* Declares state that only Megatron resumes from, unless the name is declared already. */
rs_status rs_megatron_declare(rs_megatron_reader *r, const char *name, const char *what);
/* Whether the rerun state machine is in the midst of checking a result. */
bool rs_megatron_is_rerunning(const rs_py *state);
/* Whether Megatron's own code saves this entry of the common state. */
bool rs_megatron_is_usual_entry(const char *key);
/* Attaches the common state, the objects and the files of the iteration's folder. */
rs_status rs_megatron_keep(rs_megatron_reader *r);

/* ---- buckets.c and rank_order.c: state that is flat, and cut as one rank has it. ---- */

typedef struct rs_megatron_rank {
    int tp;
    int pp;
    RS_ARRAY(rs_indices) chunks; /* of the pipeline: each one's shards, in order of registration */
} rs_megatron_rank;

static inline int rs_megatron_optimizers(const rs_megatron_reader *r) {
    return (r->job.ep > 1 && !r->has_frozen_experts) || r->has_expert_buckets
               ? RS_MEGATRON_MOST_OPTIMIZERS
               : 1;
}

/* Those of a rank's shards that one of its optimizers has. */
rs_status rs_megatron_select(rs_indices *out, const rs_megatron_reader *r, const rs_indices *shards,
                             int optimizer, rs_arena *arena);
/* The shape of one tensor-parallel rank's part of a shard. */
rs_status rs_megatron_local_shape(rs_shape *out, const rs_megatron_reader *r, size_t shard);
/* Records `count` elements of a dense tensor, from `at` on, as elements `begin` and up of a
 * tensor-parallel rank's part of a shard. */
rs_status rs_megatron_place_local(rs_megatron_reader *r, int tp_rank, size_t shard, int slot,
                                  const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                                  uint64_t count);
rs_status rs_megatron_read_buckets(rs_megatron_reader *r, const rs_state_tree *dcp);
/* For a job that recorded no settings: takes its degrees from the keys and chunks. */
rs_status rs_megatron_infer_job(rs_megatron_reader *r, const rs_state_tree *dcp);
/* Reads what distrib_optim.pt has of one optimizer. */
rs_status rs_megatron_read_coalesced(rs_megatron_reader *r, const rs_megatron_rank *rank,
                                     const rs_torch_archive *archive, const rs_py *buffers);

/* ---- masters.c ---- */

/* The precision-aware optimizer saves 16-bit state or fp32, never its scales, and may save int16
 * remainders for masters. */
rs_status rs_megatron_check_state_type(const rs_megatron_reader *r, const char *key, int slot,
                                       rs_dtype dtype);

/* Finds out whether the masters' places hold remainders, and otherwise compares a few elements of
 * each weight with its rounded master. */
rs_status rs_megatron_check_masters(rs_megatron_reader *r);

/* ---- read.c, fsdp.c, legacy.c and write.c ---- */

/* The number in a name such as "iter_0001000"; 0 for "release", and -1 for any other. */
int64_t rs_megatron_iteration_in(const char *name);
/* Refuses an optimizer that the arguments name, and whose state we do not read. */
rs_status rs_megatron_check_optimizer(const rs_megatron_reader *r);
/* The name of a shard, given a key of a module's own state_dict and the numbers of its rank's first
 * layer and first expert. */
rs_status rs_megatron_global_name(const char **out, const char *key, uint64_t first_layer,
                                  uint64_t first_expert, rs_arena *arena, rs_error *err);

/* The shard that a key of fsdp_dtensor names, and which of its halves. */
typedef struct rs_megatron_fsdp_name {
    const char *name;
    int halves; /* 2 for a gate or an up projection, and otherwise 1 */
    int half;
} rs_megatron_fsdp_name;

rs_status rs_megatron_parse_fsdp_key(rs_megatron_fsdp_name *out, const char *key, rs_arena *arena,
                                     rs_error *err);
/* Adds r->fsdp to the index, if the writer can follow it. */
void rs_megatron_keep_fsdp_keys(rs_json_writer *index, const rs_megatron_reader *r);
bool rs_megatron_is_fsdp(const rs_state_tree *dcp);
rs_status rs_megatron_read_fsdp(rs_megatron_reader *r, const rs_state_tree *dcp);
rs_status rs_megatron_read_legacy(rs_megatron_reader *r);
rs_status rs_megatron_plan_layout(rs_plan *target, rs_error *err);
rs_status rs_megatron_plan_files(rs_plan *target, rs_error *err);

#endif
