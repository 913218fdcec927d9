/* The `verl` format: each rank's own state dicts, as verl's FSDPCheckpointManager saves them.
 *
 *   RUN/latest_checkpointed_iteration.txt
 *   RUN/global_step_N/{data.pt, actor/, critic/}    SFT has the actor's files in the step's folder
 *   actor/{model,optim,extra_state}_world_size_W_rank_R.pt, fsdp_config.json, huggingface/
 *
 * A source may be any of the three folders, and a target is the same kind of folder as the save
 * that it follows. The reader records that save in run.by_format:
 *
 *   "is_run", "has_role"  whether it is a run's folder, and whether the files are in actor/
 *   "global_step"         verl's count, which may have several steps of the optimizer in each
 *   "step"                the optimizer's count then
 *   "config"              fsdp_config.json
 *   "members"             the parameters of each group, in the optimizer's order
 *   "cuts_other_axes"     some tensor is cut on another axis than its first
 *   "places"              by attachment, the rs_verl_place that it was in
 *   "device", "mesh"...   see rs_mesh_to_json
 */
#ifndef RS_PYTORCH_VERL_H
#define RS_PYTORCH_VERL_H

#include "dtensor.h"
#include "tree.h"

#define RS_VERL_POINTER "latest_checkpointed_iteration.txt"
#define RS_VERL_STEP "global_step_"
#define RS_VERL_CONFIG "fsdp_config.json"
#define RS_VERL_VERSION "FSDP_version"
#define RS_VERL_MODEL_FILES "model_world_size_[1-9]*_rank_[0-9]*.pt"
#define RS_VERL_EXTRA_FILES "extra_state_world_size_*_rank_*.pt"
#define RS_VERL_EXTRA_COPY "verl-extra-state.pt" /* rank 0's, without its random states */
#define RS_VERL_CRITIC "critic"

typedef enum rs_verl_place {
    RS_VERL_IN_STEP,
    RS_VERL_IN_ROLE,
    RS_VERL_IN_HUGGINGFACE,
    RS_VERL_PLACES,
} rs_verl_place;

/* By place, the start of the names of its files: "", or a path that ends in a slash. */
typedef struct rs_verl_folders {
    const char *prefixes[RS_VERL_PLACES];
} rs_verl_folders;

/* `step` is NULL unless the checkpoint is a run's folder. */
rs_status rs_verl_name_folders(rs_verl_folders *out, const char *step, bool has_role,
                               rs_arena *arena, rs_error *err);
rs_status rs_verl_find_folders(rs_verl_folders *out, rs_source *source, rs_error *err);
/* `kind` is "model", "optim" or "extra_state". */
rs_label rs_verl_file_name(const char *kind, int ranks, int rank);
/* FSDP1 flattens the parameters of each layer together, and all others in the root. This is the
 * length of the name of a parameter's layer, or 0 for the root. */
size_t rs_verl_unit_length(const char *name);
bool rs_verl_same_unit(const char *a, const char *b);
/* Writes "members" for a list of groups. */
void rs_verl_put_members(rs_json_writer *json, const json_object *groups);

/* ---- verl_read.c and verl_state.c ---- */

typedef struct rs_verl_reader {
    rs_tree_reader tree;
    rs_verl_folders folders;
    rs_names names; /* in the role's folder */
    json_object *config;
    int ranks;
    int sharding;       /* 0 until a DTensor shows it */
    rs_json_writer own; /* inside the object for run.by_format */
} rs_verl_reader;

rs_status rs_verl_read(rs_source *source, rs_error *err);
bool rs_verl_has(const rs_verl_reader *v, const char *name);
/* Reads fsdp_config.json, the model's config and the number of ranks. */
rs_status rs_verl_read_configs(rs_verl_reader *v);
/* Reads, declares and attaches all that is no tensor of the model or its optimizer. */
rs_status rs_verl_read_state(rs_verl_reader *v);

/* ---- verl_write.c ---- */

rs_status rs_verl_plan_layout(rs_plan *target, rs_error *err);
rs_status rs_verl_plan_files(rs_plan *target, rs_error *err);

#endif
