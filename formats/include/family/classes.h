/* What is known of the classes of models that have no family.
 *
 * tests/interop/transformers_classes.py derives data/classes.json from transformers. The file has
 * an entry for common folders of transformers/models. Lists are strings with spaces between the
 * items.
 *
 *   types               the model_types that the folder defines
 *   components          every component that its tensors' names may have, without digits
 *   has_computed_names  its code also makes components from the config, so that list is not whole
 *   prefixes            of the body in a class with a head
 *   fp32, fp32_in_fp16  modules that stay fp32 in any 16-bit model, or only in an fp16 one
 *   rows, cols          {config keys: tensors}: the keys' product is that size of those matrices
 *   classes             {class: [modules that it always has, matrix with a row for each label]}
 *
 * tests/interop/transformers_fp8_layers.py derives data/fp8_layers.json from transformers' fp8
 * loader, for families too. Its names are the last components of stored ones, without ".weight" and
 * with "{n}" for a number. Those of an expert's tensor start no later than "experts".
 *
 *   types               the model_types that have these facts
 *   converts            matrices that it loads as codes and scales, unless the config names them
 *   keeps               matrices in numbered layers that it takes only as floats
 *   lists               what modules_to_not_convert must have, as no stored name finds the module
 */
#ifndef RS_FAMILY_CLASSES_H
#define RS_FAMILY_CLASSES_H

#include "base/dtype.h"
#include "store/json.h"

typedef struct rs_class_facts {
    const json_object *own;              /* the entry of the config's model_type, or NULL */
    RS_ARRAY(const json_object *) parts; /* that one, and those of the configs inside it */
    const char *unknown_type;            /* the first of those model_types without an entry */
} rs_class_facts;

rs_status rs_class_facts_find(rs_class_facts *out, const json_object *config, rs_arena *arena,
                              rs_error *err);
/* Whether one of the file's lists has the first `length` bytes of `item`. */
bool rs_class_list_has(const json_object *list, const char *item, size_t length);
/* Whether the model's class keeps a parameter in fp32 when it is loaded as `dtype`. */
bool rs_class_keeps_fp32(const rs_class_facts *facts, const char *name, rs_dtype dtype);

/* As rs_class_facts_find, from the table of the fp8 loader. */
rs_status rs_fp8_facts_find(rs_class_facts *out, const json_object *config, rs_arena *arena,
                            rs_error *err);
/* Whether the loader is known to take a stored matrix as codes and scales. */
bool rs_fp8_converts(const rs_class_facts *facts, const char *name);

#endif
