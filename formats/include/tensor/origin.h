/* What the logical parameters no longer show of the job that saved them. It is a JSON object that
 * travels in a checkpoint's description, and most models have none. */
#ifndef RS_TENSOR_ORIGIN_H
#define RS_TENSOR_ORIGIN_H

#include "tensor/layout.h"

#define RS_ORIGIN_FORMAT "format"       /* that the names and the opaque tensors come from */
#define RS_ORIGIN_FRAMEWORK "framework" /* whose conventions the opaque tensors follow */
#define RS_ORIGIN_NAMES "names"         /* each name that had wrappers, to the name with them */
#define RS_ORIGIN_WORDS "words"         /* the size of a vocabulary that reshard has padded */

static inline const char *rs_origin_string(const rs_model *model, const char *key) {
    return rs_json_string(rs_json_get(model->origin, key));
}

/* Whether the model's own class exported its opaque tensors. */
static inline bool rs_origin_is_export(const rs_model *model) {
    return rs_same(rs_origin_string(model, RS_ORIGIN_FORMAT), RS_CANONICAL);
}

/* Replaces an object, which may be NULL or shared, by a copy that has this member. Takes over
 * `value`, which is NULL if memory ran out. */
rs_status rs_json_replace(json_object **object, const char *key, json_object *value,
                          rs_arena *arena, rs_error *err);

/* Records where tensors come from, and the `stored` names that differ from the `plain` ones. */
rs_status rs_origin_record(rs_model *model, const char *format, const char *framework,
                           const rs_names *plain, const rs_names *stored, rs_arena *arena,
                           rs_error *err);

#endif
