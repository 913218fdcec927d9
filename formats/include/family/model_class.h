/* What a config and the tensors' names say of a model that rules need not describe. */
#ifndef RS_FAMILY_MODEL_CLASS_H
#define RS_FAMILY_MODEL_CLASS_H

#include "tensor/layout.h"

/* What a class of transformers puts on top of its body. */
typedef enum rs_head {
    RS_UNNAMED_HEAD, /* the config names no class */
    RS_LANGUAGE_HEAD,
    RS_NO_HEAD,
    RS_SEQUENCE_HEAD,
    RS_TOKEN_HEAD,
    RS_ANSWER_HEAD,
    RS_OTHER_HEAD,
} rs_head;

/* The first of the config's "architectures", or NULL. */
const char *rs_config_class(const json_object *config);
rs_head rs_config_head(const json_object *config);
/* The rows of a classifier's head. */
uint64_t rs_label_count(const json_object *config);

/* Whether the config's class is known to have no head over the vocabulary. */
static inline bool rs_config_lacks_language_head(const json_object *config) {
    rs_head head = rs_config_head(config);
    return head != RS_UNNAMED_HEAD && head != RS_LANGUAGE_HEAD && head != RS_OTHER_HEAD;
}

/* The config's "quant_method", or NULL. */
const char *rs_config_quantisation(const json_object *config);
/* Whether that method quantises only as the model runs, so that the stored weights are floats. */
bool rs_config_keeps_float_weights(const json_object *config);
/* Sets the fusion that a config asks for. */
void rs_config_fusion(rs_variant *variant, const json_object *config);
/* Whether a tensor is named as the packed values, scales or offsets of a quantised weight are. */
bool rs_is_quantisation_name(const char *name);
/* The first parameter that is such a tensor, or is a weight in 8 bits; or NULL. */
const rs_param *rs_model_quantised(const rs_model *model);

#endif
