#include "family/model_class.h"

#include "family/known_names.h"
#include "family/names.h"

/* By the end of a class's name. The first that fits counts. */
static const struct {
    const char *ending;
    rs_head head;
} classes[] = {
    {"LMHeadModel", RS_LANGUAGE_HEAD},
    {"ForSequenceClassification", RS_SEQUENCE_HEAD},
    {"ForTokenClassification", RS_TOKEN_HEAD},
    {"ForQuestionAnswering", RS_ANSWER_HEAD},
    {"HeadsModel", RS_OTHER_HEAD},
    {"MTModel", RS_OTHER_HEAD},
    {"M4TModel", RS_OTHER_HEAD},
    {"M4Tv2Model", RS_OTHER_HEAD},
    {"Model", RS_NO_HEAD},
};

const char *rs_config_class(const json_object *config) {
    return rs_json_string(rs_json_at(rs_json_get(config, "architectures"), 0));
}

rs_head rs_config_head(const json_object *config) {
    const char *name = rs_config_class(config);
    if (!name)
        return RS_UNNAMED_HEAD;
    if (strstr(name, "ForCausalLM") && !strstr(name, "Head"))
        return RS_LANGUAGE_HEAD;
    for (size_t i = 0; i < RS_COUNT(classes); i++)
        if (rs_ends_with(name, classes[i].ending))
            return classes[i].head;
    return RS_OTHER_HEAD;
}

uint64_t rs_label_count(const json_object *config) {
    const json_object *labels = rs_json_get(config, "id2label");
    int64_t count = 2;
    if (json_object_is_type(labels, json_type_object))
        count = json_object_object_length(labels);
    rs_json_integer(&count, rs_json_get(config, "num_labels"));
    return (uint64_t)count;
}

const char *rs_config_quantisation(const json_object *config) {
    return rs_json_string(rs_json_get(rs_json_get(config, "quantization_config"), "quant_method"));
}

bool rs_config_keeps_float_weights(const json_object *config) {
    const json_object *settings = rs_json_get(config, "quantization_config");
    bool is_cache_only = rs_json_get(settings, "kv_cache_scheme") &&
                         !rs_json_first(rs_json_get(settings, "config_groups")).key;
    return is_cache_only ||
           rs_same(rs_json_string(rs_json_get(settings, "quantization_mode")), "online");
}

void rs_config_fusion(rs_variant *variant, const json_object *config) {
    variant->fuse_qkv = rs_json_is_true(rs_json_get(config, rs_known_fuse_qkv_key[0]));
    variant->fuse_ffn = rs_json_is_true(rs_json_get(config, rs_known_fuse_ffn_key[0]));
}

bool rs_is_quantisation_name(const char *name) {
    return rs_name_has_any(name, rs_known_quantised, RS_AT_END);
}

const rs_param *rs_model_quantised(const rs_model *model) {
    RS_EACH (param, model->params) {
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        bool is_byte = dtype == RS_I8 || dtype == RS_U8;
        if (dtype == RS_NO_DTYPE)
            continue;
        if (rs_dtype_is_fp8(dtype) || (is_byte && rs_ends_with(param->name, "weight")) ||
            (param->is_opaque && rs_is_quantisation_name(param->name)))
            return param;
    }
    return NULL;
}
