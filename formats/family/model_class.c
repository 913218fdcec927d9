#include "family/model_class.h"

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

/* Of fp8, GPTQ, AWQ, bitsandbytes, compressed-tensors, MXFP4, HQQ, quanto and PaddleNLP. */
static const char *const quantisation_endings[] = {
    "weight_scale",   "weight_scale_inv", "_scale_inv",
    "weight_scale_2", ".input_scale",     ".scale_weight",
    ".qweight",       ".qzeros",          ".g_idx",
    ".absmax",        ".quant_map",       ".SCB",
    ".weight_format", ".weight_packed",   ".weight_zero_point",
    "proj_blocks",    "proj_scales",      "proj.scales",
    ".W_q",           "weight._data",     "weight._scale",
    ".quant_weight",  ".quant_scale",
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

const char *rs_config_quantisation(const json_object *config) {
    return rs_json_string(rs_json_get(rs_json_get(config, "quantization_config"), "quant_method"));
}

bool rs_is_quantisation_name(const char *name) {
    for (size_t i = 0; i < RS_COUNT(quantisation_endings); i++)
        if (rs_ends_with(name, quantisation_endings[i]))
            return true;
    return false;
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
