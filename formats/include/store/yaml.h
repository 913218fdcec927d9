/* YAML, read into the same trees as JSON. */
#ifndef RS_STORE_YAML_H
#define RS_STORE_YAML_H

#include "store/json.h"

/* Parses one document, which must be a mapping and which the arena owns. Plain scalars get the
 * types that OmegaConf gives them: those of YAML 1.1 (yes, off, ~, 010, 1_000), and floats without
 * a point, such as 1e-4. Dates and base-60 numbers stay text. Keys become text, and of two equal
 * ones the last counts. Tags but !!str are ignored. An alias shares its anchor's value, so copy a
 * tree before changing it. */
rs_status rs_yaml_parse(json_object **out, const char *text, size_t size, rs_arena *arena,
                        rs_error *err);
/* The same for a whole file, which errors name. */
rs_status rs_yaml_load(json_object **out, rs_file *file, rs_arena *arena, rs_error *err);

#endif
