/* Choosing a checkpoint's model config, among those that it holds and the one that the user gives.
 */
#ifndef RS_CHECKPOINT_MODEL_CONFIG_H
#define RS_CHECKPOINT_MODEL_CONFIG_H

#include "checkpoint/source.h"

/* --config; or else the checkpoint's own; or else the fallback, or NULL. Refuses a config that
 * contradicts the sizes which the checkpoint was saved with. `description` may be NULL. */
rs_status rs_source_find_config(json_object **out, rs_source *source,
                                const json_object *description, rs_error *err);
/* For a format that saves its config in a subfolder: takes that file, unless --config replaces it
 * or the description has the config. */
rs_status rs_source_adopt_inner_config(rs_source *source, const char *name, rs_error *err);
/* Refuses a config with other sizes of layers than the saved one. */
rs_status rs_config_check_sizes(const json_object *config, const json_object *saved, rs_error *err);
/* Refuses a config with another number of heads than the saved one, which no shape need show.
 * Either may be NULL. */
rs_status rs_config_check_heads(const json_object *config, const json_object *saved, rs_error *err);
/* The config at a path relative to the source's folder. Leaves *out as it is if there is none, or
 * if the file is no model's config. */
rs_status rs_source_neighbouring_config(json_object **out, rs_source *source, const char *name,
                                        rs_error *err);

#endif
