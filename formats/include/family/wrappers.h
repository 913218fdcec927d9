/* What wraps a PyTorch model shows in its names: torch.compile, activation checkpointing, DDP,
 * FSDP, Lightning and PEFT each add components. A parameter's own name has none of them. */
#ifndef RS_FAMILY_WRAPPERS_H
#define RS_FAMILY_WRAPPERS_H

#include "tensor/model.h"

/* A name without the wrappers that it shows by itself. Two keys of one checkpoint that give the
 * same are of one parameter. */
rs_status rs_plain_name(const char **out, const char *name, rs_arena *arena, rs_error *err);

/* Takes off the wrappers that leave the module the same, as get_state_dict does. */
rs_status rs_unwrap_runtime(rs_names *names, rs_arena *arena, rs_error *err);

/* Whether the names show PEFT's wrappers, which no model has as its own. */
bool rs_names_are_tuned(const rs_names *names);

/* Replaces all the stored names of a model by their parameters' own. The model has its config and
 * its family's parameters, if any. `is_exported` says that the model's own class saved the names.
 * A step that would give two tensors one name is left out. */
rs_status rs_unwrap(rs_names *names, const rs_model *model, bool is_exported, rs_arena *arena,
                    rs_error *err);

/* The length of the whole components that all the names start with. */
size_t rs_common_prefix(const rs_names *names);
/* Whether a name starts with what transformers' classes call their heads. */
bool rs_is_head_name(const char *name);

#endif
