/* What the formats of PyTorch's frameworks share. docs/formats/dcp.md describes them. */
#ifndef RS_CONTAINER_TORCH_STATE_H
#define RS_CONTAINER_TORCH_STATE_H

#include "checkpoint/format.h"
#include "container/stacks.h"

/* DCP and DeepSpeed store a transformers model as it is. */
#define RS_TORCH_FRAMEWORK "hf"

/* ---- folder.c: the folder of one step, which a pointer file beside it names. ---- */

typedef struct rs_step_folder {
    rs_source *source;
    const char *prefix; /* "global_step3/", or "" if the source is that folder */
    rs_names names;
} rs_step_folder;

/* The text of a pointer file, without the white space after it. */
rs_status rs_read_pointer(const char **out, rs_source *source, const char *name, rs_error *err);
/* `name` is NULL for the source's own folder. */
rs_status rs_step_folder_enter(rs_step_folder *out, rs_source *source, const char *name,
                               rs_error *err);
/* The first name that matches a shell pattern, or NULL. */
const char *rs_step_folder_find(const rs_step_folder *folder, const char *pattern);
rs_status rs_step_folder_use(size_t *file, const rs_step_folder *folder, const char *name,
                             rs_error *err);
rs_status rs_step_folder_load(rs_torch_archive *out, const rs_step_folder *folder, const char *name,
                              rs_arena *scratch, rs_error *err);
rs_status rs_plan_text_file(rs_target *target, const char *name, const char *text, rs_error *err);

/* ---- read_state.c ---- */

/* The slot for a key of an optimizer's state, such as "exp_avg". */
rs_status rs_torch_slot(int *slot, rs_metadata *metadata, const char *key, rs_error *err);
/* Takes a step count that must equal the earlier ones. `known` starts as RS_UNKNOWN. */
rs_status rs_torch_agree_on_step(int64_t *known, rs_metadata *metadata,
                                 const rs_torch_archive *archive, const rs_py *value,
                                 rs_error *err);
/* Writes a member if the value is plain data or one number in a tensor. Any other is declared as
 * state that no target holds. */
rs_status rs_torch_put_plain(rs_json_writer *json, const char *key, rs_metadata *metadata,
                             const rs_torch_archive *archive, const rs_py *value, rs_error *err);
/* The same for a setting of a group, which the metadata's own format is taken to keep by itself. */
rs_status rs_torch_put_setting(rs_json_writer *json, const char *key, rs_metadata *metadata,
                               const rs_torch_archive *archive, const rs_py *value, rs_error *err);
/* Writes the settings of a parameter group, but for its parameters and step. */
rs_status rs_torch_put_settings(rs_json_writer *json, rs_metadata *metadata,
                                const rs_torch_archive *archive, const rs_py *group, rs_error *err);
/* Writes the names of a shard's parameters into an open array. */
void rs_torch_put_members(rs_json_writer *json, const rs_metadata *metadata, size_t shard);
/* Makes the JSON text {"groups": [...]} the run's groups, and takes Adam's settings from them. */
rs_status rs_torch_adopt_groups(rs_metadata *metadata, const rs_text *text, rs_error *err);
/* Makes a JSON object the state that only the metadata's own format has a place for.
 * NULL removes it. */
rs_status rs_torch_keep_own(rs_metadata *metadata, const rs_text *text, rs_error *err);

/* An optimizer's state_dict numbers its parameters and names none. This finds their shards among
 * `candidates`, which are in the model's order, given that each group keeps that order and that
 * no two groups hold one shape. `shapes` has one for each candidate. */
rs_status rs_torch_number_params(rs_indices *out, const rs_torch_archive *archive,
                                 const rs_py *optimizer, const rs_shape *shapes, size_t candidates,
                                 rs_arena *scratch, rs_error *err);
/* The value of a dict for an integer key, or NULL. */
const rs_py *rs_py_numbered(const rs_py *dict, int64_t number);

/* ---- write_state.c and write_groups.c ---- */

typedef struct rs_torch_group {
    json_object *settings; /* all that its optimizer needs, without "params" */
    rs_indices shards;     /* may be none; in dcp, some may have no state */
} rs_torch_group;

/* A key of a module's state_dict. */
typedef struct rs_torch_weight {
    const char *name;
    size_t shard;
    bool is_alias; /* a second name for that shard */
} rs_torch_weight;

typedef struct rs_torch_plan {
    RS_ARRAY(rs_torch_weight) weights;
    rs_shape *shapes;                /* by shard: as it is stored */
    RS_ARRAY(rs_torch_group) groups; /* none without optimizer state */
    const json_object *own;          /* of this format, from the source: the state of its run */
    const json_object *job;          /* the same from the pattern: the settings of the job */
    int64_t adam_step;
    bool lacks_fused; /* nothing says whether the job's AdamW is fused */
} rs_torch_plan;

/* Refuses settings that are not known, and records what the groups lose. */
rs_status rs_torch_make_plan(rs_torch_plan *out, rs_target *target, rs_error *err);
/* The same for a job that holds a transformers model as it is. */
rs_status rs_torch_plan_module(rs_torch_plan *out, rs_target *target, rs_error *err);
/* Its two halves. */
rs_status rs_torch_plan_weights(rs_torch_plan *out, rs_target *target, rs_error *err);
rs_status rs_torch_plan_optimizer(rs_torch_plan *plan, rs_target *target, rs_error *err);
/* Gives every trained parameter an fp32 master and fp32 moments. */
rs_status rs_torch_widen_state(rs_target *target, rs_error *err);
/* The key of an optimizer's state for a slot, or NULL if the slot is no such state. */
const char *rs_torch_slot_key(const rs_param *param, const rs_model *model, int slot);
/* Appends the keys and values of a JSON object to an open dict. */
rs_status rs_pickle_members(rs_text *pickle, const json_object *object, rs_error *err);
void rs_pickle_key_integer(rs_text *pickle, const char *key, int64_t value);
void rs_pickle_key_real(rs_text *pickle, const char *key, double value);
void rs_pickle_key_bool(rs_text *pickle, const char *key, bool value);
void rs_pickle_key_string(rs_text *pickle, const char *key, const char *value); /* NULL is None */

/* Whether the state of that key, which may be NULL, comes with a "step". SGD and Muon have none. */
static inline bool rs_torch_is_counted(const char *key) {
    return key && !rs_same(key, "momentum_buffer");
}

static inline const rs_param *rs_target_param(const rs_target *target, size_t shard) {
    return rs_shard_param(&target->metadata.layout.shards.items[shard], &target->metadata.model);
}

#endif
