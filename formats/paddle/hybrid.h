/* PaddleNLP's hybrid-parallel checkpoints: what the reader and the writer share. */
#ifndef RS_PADDLE_HYBRID_H
#define RS_PADDLE_HYBRID_H

#include "checkpoint/format.h"
#include "container/array.h"
#include "family/binder.h"
#include "saved.h"

#define RS_LORA_CONFIG_NAME "lora_config.json"
#define RS_NAME_TABLE "StructuredToParameterName@@"
#define RS_MASTERS_KEY "master_weights"
#define RS_SCHEDULER_KEY "LR_Scheduler"
#define RS_MASTER_SUFFIX "_fp32_master_0"
#define RS_SLICE_PREFIX "slice@"
#define RS_BUFFER_PREFIX "generated_tensor_"

/* ---- names.c: file names and optimizer keys. ---- */

typedef enum rs_rank_file {
    RS_WEIGHTS_FILE,
    RS_OPTIMIZER_FILE,
    RS_ADAPTERS_FILE,     /* in place of the weights */
    RS_SAFE_WEIGHTS_FILE, /* likewise, from PaddleFormers with save_to_hf */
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

/* An optimizer's key, "<static name>[_fp32_master_0]_<accumulator>_0", taken apart. */
typedef struct rs_accumulator {
    size_t owner; /* what the map gives for the static name; RS_NONE if the key is no such */
    int slot;
    bool names_master; /* as stage 1 keys accumulators */
} rs_accumulator;

/* Adds the slot to the model, if it is new. */
rs_status rs_accumulator_parse(rs_accumulator *out, rs_metadata *metadata, const rs_map *by_static,
                               const char *key, rs_error *err);
/* Paddle numbers its accumulators, so a tensor with such a key is one. */
bool rs_is_accumulator(const char *key, const rs_py *value);

/* ---- pickled.c: the tensors of a dict that paddle.save wrote. ---- */

/* The key of a pair, or NULL if that is no string. The first slice of a large tensor has the
 * tensor's key. All that is only Paddle's bookkeeping has RS_NAME_TABLE. */
rs_status rs_paddle_key_at(const char **out, const rs_py *dict, size_t index, rs_arena *arena,
                           rs_error *err);
/* The tensor that has that key. *file, which holds the dict, becomes the file of its bytes. */
rs_status rs_paddle_array_at(rs_array *out, size_t *file, rs_metadata *metadata, const rs_py *dict,
                             size_t index, const char *key, rs_error *err);

/* The array of a tensor in either form that paddle.save gives it, or NULL. */
static inline const rs_py *rs_py_tensor(const rs_py *value) {
    bool is_pair =
        value->kind == RS_PY_TUPLE && rs_py_length(value) == 2 && rs_py_string(rs_py_at(value, 0));
    const rs_py *array = is_pair ? rs_py_at(value, 1) : value;
    return rs_py_is_array(array) ? array : NULL;
}

/* ---- What a source holds beside its parameters' state. ---- */

/* The entries of one file that belong to no parameter. */
typedef struct rs_entries {
    rs_text pairs;       /* pickled: key, value, key, value... */
    rs_text table;       /* likewise, their rows in the file's table of names */
    const char *example; /* for messages; NULL if there are none */
    bool is_of_rank;
    bool is_too_large;
} rs_entries;

/* A script's own save. Both arrays are by RS_WEIGHTS_FILE and RS_OPTIMIZER_FILE. */
typedef struct rs_script_save {
    const char *files[2]; /* the second is NULL without an optimizer */
    const char *keys[2];  /* under which the first file nests the state dict, or NULL */
    rs_entries outer;     /* beside those keys */
} rs_script_save;

typedef struct rs_fused_member {
    size_t shard;
    uint64_t begin; /* in the buffer's elements */
} rs_fused_member;

/* A flat buffer that a rank's optimizer has in place of some parameters. */
typedef struct rs_fused_buffer {
    const char *name;
    uint64_t length;
    RS_ARRAY(rs_fused_member) members;
} rs_fused_buffer;

typedef RS_ARRAY(rs_fused_buffer) rs_fused_buffers;

typedef struct rs_saved_hybrid {
    rs_script_save *script; /* NULL for a Trainer's save */
    bool has_fused_buffers;
    rs_entries *entries[2]; /* of weights and optimizer files: (cells, sharding) */
    bool is_per_rank[2];
    rs_entries scheduler; /* the copy in the first optimizer file */
    bool has_empty_masters;
    bool has_own_owners; /* parameters are on other ranks than stock PaddleNLP's */
    json_object *meta;   /* NULL in the plain variant */
    json_object **cells;
    const char *unknown_meta; /* describes a member that we do not know, or is NULL */
    bool has_uneven_meta;     /* the cells differ in such members */
} rs_saved_hybrid;

/* ---- The reader. ---- */

typedef struct rs_clip_reader rs_clip_reader;

typedef struct rs_hybrid_reader {
    rs_source *source;
    rs_metadata *metadata;
    rs_arena *scratch; /* lives while reading */
    rs_paddle_job job;
    rs_saved_hybrid *kept;
    rs_fused_buffers buffers;
    rs_clip_reader *clip;  /* NULL until a rank has shown state of adaptive clipping */
    json_object *meta;     /* model_meta.json, or NULL in the plain variant */
    json_object **cells;   /* (cells) the sharded variant's entry for each */
    bool names_shards;     /* optimizer files have a shard in their names */
    bool names_experts;    /* files have an expert rank in their names, even if there is only one */
    bool is_lora;          /* the weights are in files of adapters */
    bool is_joined;        /* one adapter file holds all tensor-parallel ranks */
    bool has_safe_weights; /* the weights are in safetensors files */
    bool has_optimizer;
    bool takes_only_masters; /* the moments are skipped, but the weights need the masters */
    bool is_strategy_known;
    bool is_tp_unknown; /* the adapters may be joined, and no file says from how many ranks */
    rs_error *err;
} rs_hybrid_reader;

/* discover_ranks.c: sets the degrees and the variant, and checks that exactly the right files
 * exist.
 */
rs_status rs_hybrid_discover_ranks(rs_hybrid_reader *r);
rs_label rs_hybrid_file(const rs_hybrid_reader *r, rs_rank_file kind, rs_cell cell, int shard);
/* read_weights.c: makes the shards, and adds the stored weights. */
rs_status rs_hybrid_read_weights(rs_hybrid_reader *r);
/* read_optimizer.c: adds the optimizer state and the flat ranges, and finds the strategy. */
rs_status rs_hybrid_read_optimizer(rs_hybrid_reader *r);
/* Gives shapes to a cell's stored tensors that lack them, from a v1 optimizer's arrays. `by_static`
 * maps static names to stored tensors. */
rs_status rs_hybrid_find_shapes(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                rs_stored_tensors *stored_tensors);
/* Whether any key of the first optimizer file holds a word. */
rs_status rs_hybrid_optimizer_mentions(bool *out, rs_hybrid_reader *r, const char *word);
/* Marks as replicas those of a cell's stored tensors, from `first` on, that have no optimizer
 * state. */
rs_status rs_hybrid_find_replicas(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                  rs_stored_tensors *stored_tensors, size_t first);
/* flat_ranges.c: checks the flat ranges against the strategy, and infers the bucket or segment
 * size that made them. */
rs_status rs_hybrid_check_flat_ranges(rs_hybrid_reader *r);

/* swaps.c: refuses two ranks' optimizer files under each other's names. It needs stored weights. */
rs_status rs_hybrid_check_swaps(rs_hybrid_reader *r);

/* The state dict of a kind in what its file holds. */
static inline rs_py *rs_hybrid_state_dict(const rs_hybrid_reader *r, rs_rank_file kind,
                                          rs_py *top) {
    const char *key = r->kept->script ? r->kept->script->keys[kind] : NULL;
    return key && rs_py_get(top, key) ? rs_py_get(top, key) : top;
}

/* ---- script_save.c ---- */

bool rs_is_script_save(const rs_source *source);
/* Finds the files and their nesting, before anything else is read. */
rs_status rs_script_save_read(rs_script_save **out, rs_source *source, rs_error *err);
/* The files of a target whose reference is such a save; NULL if it gets a Trainer's. */
rs_status rs_script_save_plan(rs_script_save **out, rs_plan *target, rs_error *err);
/* Plans the files beside its tensors. */
rs_status rs_script_save_finish(const rs_script_save *save, rs_plan *target, rs_error *err);

/* ---- tensor_fusion.c ---- */

/* Adds the buffers of one rank's optimizer dict, if it has any, to those that the reader keeps, and
 * maps their names to their indices there. */
rs_status rs_fusion_find_buffers(rs_map *out, rs_hybrid_reader *r, const rs_py *top, rs_file *file,
                                 rs_cell cell, int rank, const rs_map *by_static, rs_arena *arena);

/* ---- entries.c ---- */

rs_entries *rs_entries_of(const rs_hybrid_reader *r, rs_rank_file kind, rs_cell cell, int shard);
/* Keeps a pair of a file's dict. */
rs_status rs_entries_add(rs_entries *entries, const rs_py *dict, size_t index, rs_file *file,
                         rs_arena *arena, rs_error *err);
/* Declares the entries as extra state, once all files are read. */
rs_status rs_entries_declare(rs_hybrid_reader *r);
/* The entries that a file of the target gets. */
const rs_entries *rs_entries_for(const rs_plan *target, rs_rank_file kind, rs_cell cell, int shard);

/* ---- adaptive_clip.c ---- */

/* Takes the dict of one of a cell's ranks, which was parsed from `file`. */
rs_status rs_clip_read_rank(rs_hybrid_reader *r, const rs_py *state, rs_file *file, rs_cell cell,
                            rs_arena *scratch);
/* After the optimizer: reads the ranks' own files, if any, and puts all into the run state. */
rs_status rs_clip_read(rs_hybrid_reader *r);
/* Appends one rank's dict to a pickle. It is empty if the state is dropped. */
rs_status rs_clip_put_rank(rs_plan *target, rs_file_plan *file_plan, rs_cell cell,
                           int sharding_rank, rs_arena *scratch, rs_error *err);

/* ---- meta.c ---- */

rs_status rs_meta_declare_unknown(rs_hybrid_reader *r);
/* Plans model_meta.json for the sharded variant, and reports as lost what it cannot keep. */
rs_status rs_meta_plan(rs_plan *target, bool is_sharded, rs_error *err);

/* ---- lora.c: checkpoints of adapters alone. ---- */

/* Records a shard's part of an array that joins the weights of all tensor-parallel ranks. */
rs_status rs_lora_add_joined(rs_metadata *metadata, const rs_array *array, size_t file,
                             size_t index, rs_error *err);
/* Appends such an array to a pickle, given the first rank's shard. */
rs_status rs_lora_plan_joined(rs_plan *target, size_t file, size_t index, rs_error *err);
/* Sets the static names of the adapters' shards, where lora_config.json shows them. */
rs_status rs_lora_predict_names(const char **names, const rs_metadata *metadata, rs_arena *arena,
                                rs_error *err);
/* Gives a target the only variant that PaddleNLP has for adapters. */
rs_status rs_lora_plan_layout(rs_plan *target, rs_error *err);
/* Plans lora_config.json, if the model has one. */
rs_status rs_lora_plan_config(rs_plan *target, int tp, rs_error *err);

/* ---- The writer. ---- */

/* static_names.c: gives every shard of the target the name that its job will generate. */
rs_status rs_assign_static_names(rs_plan *target, rs_error *err);
/* A shard's runtime name is its static name, which also tells a buffer from a parameter. */
void rs_set_static_name(rs_shard *shard, const char *name);
/* Gives each shard the name that stock PaddleNLP would, or NULL. */
rs_status rs_predict_static_names(rs_metadata *metadata, rs_error *err);
/* Records whether a source's static names are those that would be predicted. */
rs_status rs_judge_static_names(rs_source *source, rs_arena *scratch, rs_error *err);
/* advice.c: the flags and the side files, and what else the job must be told. */
rs_status rs_hybrid_finish(rs_plan *target, bool is_sharded, rs_error *err);
/* write.c */
rs_status rs_hybrid_plan_layout(rs_plan *target, rs_error *err);
rs_status rs_hybrid_plan_files(rs_plan *target, rs_error *err);

#endif
