/* A PyTorch optimizer's state_dict: its keys as slots, its groups and its step. */
#ifndef RS_CONTAINER_TORCH_OPTIMIZER_H
#define RS_CONTAINER_TORCH_OPTIMIZER_H

#include "container/torch_save.h"

/* The slot for a key of an optimizer's state, such as "exp_avg". */
rs_status rs_torch_slot(int *slot, rs_metadata *metadata, const char *key, rs_error *err);
/* Takes a step count that must equal the earlier ones. `known` starts as RS_UNKNOWN. */
rs_status rs_torch_agree_on_step(int64_t *known, bool trusts_replicas,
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
/* Makes an array the run's groups, and takes Adam's settings from them. The writer must have built
 * it as a tree in the metadata's arena. */
rs_status rs_torch_adopt_groups(rs_metadata *metadata, const rs_json_writer *groups, rs_error *err);
/* The same for one of a job's several optimizers, in their order from 0. */
rs_status rs_torch_adopt_instance(rs_metadata *metadata, const rs_json_writer *groups,
                                  size_t instance, rs_error *err);

typedef struct rs_torch_step {
    size_t shard;
    int64_t step;
} rs_torch_step;

typedef RS_ARRAY(rs_torch_step) rs_torch_steps;

/* Sets `most` to the highest count, if there is any, and records the parameters that have lower
 * ones. Two counts for one shard are of two saves. */
rs_status rs_torch_adopt_steps(int64_t *most, rs_metadata *metadata, rs_torch_steps *steps,
                               bool trusts_replicas, rs_error *err);
/* Records the box at `origin`, which may be NULL, of a slot whose shape is not its parameter's. */
rs_status rs_torch_place_reduced(rs_metadata *metadata, size_t shard, int slot,
                                 const rs_torch_tensor *tensor, const uint64_t *origin,
                                 const rs_shape *whole, bool trusts_replicas, rs_error *err);
/* Copies the object that a writer built as a tree into run.by_format, under the metadata's format.
 * NULL removes that member. */
rs_status rs_torch_keep_own(rs_metadata *metadata, const rs_json_writer *own, rs_error *err);

/* An optimizer's state_dict numbers its parameters and names none. This finds their shards among
 * `candidates`, which are in the model's order, given that each group keeps that order and that
 * no two groups hold one shape. `shapes` has one for each candidate. */
rs_status rs_torch_number_params(rs_indices *out, const rs_torch_archive *archive,
                                 const rs_py *optimizer, const rs_shape *shapes, size_t candidates,
                                 rs_arena *scratch, rs_error *err);
/* The key of an optimizer's state for a slot, or NULL if the slot is no such state. */
const char *rs_torch_slot_key(const rs_param *param, const rs_model *model, int slot);
/* Whether the state of that key, which may be NULL, comes with a "step". SGD and Muon have none. */
static inline bool rs_torch_is_counted(const char *key) {
    return key && !rs_same(key, "momentum_buffer");
}

#endif
