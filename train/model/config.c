#include "model/config.h"

#include <math.h>

#define REQUIRED NAN
#define MAX_SIZE 0x1p30

static const char *spelled(const json_object *value) {
    return json_object_to_json_string_ext((json_object *)value, JSON_C_TO_STRING_PLAIN);
}

static rs_status refuse(const char *key, const json_object *value, const char *supported,
                        rs_error *err) {
    return rs_fail(err, RS_EUNSUPPORTED, "\"%s\" is %s, but the trainer supports only %s", key,
                   spelled(value), supported);
}

static rs_status read_real(double *out, const json_object *json, const char *key, double otherwise,
                           double low, double high, rs_error *err) {
    json_object *value = rs_json_get(json, key);
    if (!value && isnan(otherwise))
        return rs_fail(err, RS_EUSAGE, "\"%s\" is missing", key);
    bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    *out = value ? json_object_get_double(value) : otherwise;
    if (value && !(is_number && *out >= low && *out <= high))
        return rs_fail(err, RS_EUSAGE, "\"%s\" is %s, not a number from %g to %g", key,
                       spelled(value), low, high);
    return RS_OK;
}

static rs_status read_size(uint64_t *out, const json_object *json, const char *key,
                           double otherwise, rs_error *err) {
    double size;
    RS_TRY(read_real(&size, json, key, otherwise, 1, MAX_SIZE, err));
    if (size != floor(size))
        return rs_fail(err, RS_EUSAGE, "\"%s\" is %g, not a whole number", key, size);
    *out = (uint64_t)size;
    return RS_OK;
}

static bool is_of_type(const json_object *json, const char *type) {
    return rs_same(rs_json_string(rs_json_get(json, "model_type")), type);
}

static rs_status read_sizes(rs_config *c, const json_object *json, rs_error *err) {
    RS_TRY(read_size(&c->vocabulary, json, "vocab_size", REQUIRED, err));
    RS_TRY(read_size(&c->width, json, "hidden_size", REQUIRED, err));
    RS_TRY(read_size(&c->hidden_units, json, "intermediate_size", REQUIRED, err));
    RS_TRY(read_size(&c->layers, json, "num_hidden_layers", REQUIRED, err));
    RS_TRY(read_size(&c->heads, json, "num_attention_heads", REQUIRED, err));
    /* Without the key, transformers gives these types a fixed number, whatever their heads. */
    uint64_t usual = is_of_type(json, "qwen2") ? 32 : is_of_type(json, "llama") ? c->heads : 8;
    bool is_clear =
        usual == c->heads || json_object_object_get_ex(json, "num_key_value_heads", NULL);
    RS_TRY(read_size(&c->kv_heads, json, "num_key_value_heads",
                     is_clear ? (double)c->heads : REQUIRED, err));
    RS_TRY(read_size(&c->head_size, json, "head_dim", floor((double)c->width / (double)c->heads),
                     err));
    if (c->heads % c->kv_heads != 0)
        return rs_fail(err, RS_EUSAGE,
                       "%" PRIu64 " attention heads cannot share %" PRIu64 " key-value heads",
                       c->heads, c->kv_heads);
    if (c->head_size == 0 || c->head_size % 2 != 0)
        return rs_fail(err, RS_EUSAGE, "heads have %" PRIu64 " elements, but RoPE needs pairs",
                       c->head_size);
    return RS_OK;
}

/* Settings that change the computation, with the values under which they do not. Absent and null
 * are always fine. */
static const struct {
    const char *key;
    const char *harmless;
} fixed_settings[] = {
    {"model_type", "\"llama\", \"mistral\", \"mixtral\", \"qwen2\""},
    {"hidden_act", "\"silu\", \"swish\""},
    {"rope_interleaved", "false"},
    {"partial_rotary_factor", "1, 1.0"},
    {"alibi", "false"},
    {"use_long_sequence_strategies", "false"},
    {"rope_scaling_type", "null"},
    {"router_jitter_noise", "0, 0.0"},
    {"num_experts", "0"},
    {"is_causal", "true"},
    {"is_encoder_decoder", "false"},
    {"add_cross_attention", "false"},
    {"clip_qkv", "null"},
    {"attn_logit_softcapping", "null"},
    {"final_logit_softcapping", "null"},
    {"quantization_config", "null"},
    {"use_bidirectional_attention", "false"},
    {"num_nextn_predict_layers", "0"},
};

/* Whether a value is one of a list that ", " separates. */
static bool is_listed(const char *value, const char *list) {
    size_t length = strlen(value);
    for (const char *at = list; at; at = strchr(at, ' ') ? strchr(at, ' ') + 1 : NULL)
        if (strncmp(at, value, length) == 0 && (at[length] == ',' || at[length] == '\0'))
            return true;
    return false;
}

static rs_status check_fixed_settings(const json_object *json, rs_error *err) {
    for (size_t i = 0; i < RS_COUNT(fixed_settings); i++) {
        const json_object *value = rs_json_get(json, fixed_settings[i].key);
        if (value && !is_listed(spelled(value), fixed_settings[i].harmless))
            return refuse(fixed_settings[i].key, value, fixed_settings[i].harmless, err);
    }
    return RS_OK;
}

/* Another class, or code of the model's own, may compute anything. */
static rs_status check_class(const json_object *json, rs_error *err) {
    const json_object *code = rs_json_get(rs_json_get(json, "auto_map"), "AutoModelForCausalLM");
    const json_object *class = rs_json_at(rs_json_get(json, "architectures"), 0);
    const json_object *layers = rs_json_get(json, "layer_types");
    const char *head = rs_json_string(class) ? strstr(rs_json_string(class), "For") : NULL;
    if (code)
        return refuse("auto_map", code, "transformers' own classes", err);
    if (head && !strstr(head, "ForCausalLM"))
        return refuse("architectures", class, "causal language models", err);
    for (size_t i = 0; i < rs_json_length(layers); i++)
        if (!is_listed(spelled(rs_json_at(layers, i)), "\"full_attention\", \"sliding_attention\""))
            return refuse("layer_types", rs_json_at(layers, i), "\"full_attention\"", err);
    return RS_OK;
}

/* A window that covers the whole sequence changes nothing. */
static rs_status check_window(const json_object *json, uint64_t sequence_length, rs_error *err) {
    if (is_of_type(json, "qwen2") && !rs_json_is_true(rs_json_get(json, "use_sliding_window")))
        return RS_OK;
    bool has_default = (is_of_type(json, "mistral") || is_of_type(json, "qwen2")) &&
                       !json_object_object_get_ex(json, "sliding_window", NULL);
    uint64_t window;
    RS_TRY(read_size(&window, json, "sliding_window", has_default ? 4096 : MAX_SIZE, err));
    if (window < sequence_length)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"sliding_window\" is %" PRIu64 ", but the trainer has only full "
                       "attention; use a --seq-len of at most that",
                       window);
    return RS_OK;
}

static rs_status read_scaling(rs_rope *rope, const json_object *scaling, rs_error *err) {
    const json_object *type = rs_json_get(scaling, "rope_type");
    type = type ? type : rs_json_get(scaling, "type");
    RS_TRY(check_fixed_settings(scaling, err));
    RS_TRY(read_real(&rope->theta, scaling, "rope_theta", rope->theta, 1, 1e30, err));
    if (rs_same(rs_json_string(type), "default") ||
        (!type && rs_json_get(scaling, "rope_theta") && !rs_json_get(scaling, "factor")))
        return RS_OK;
    if (!is_listed(spelled(type), "\"linear\", \"llama3\""))
        return refuse("rope_type", type, "\"default\", \"linear\", \"llama3\"", err);
    RS_TRY(read_real(&rope->factor, scaling, "factor", REQUIRED, 1e-6, 1e6, err));
    if (rs_same(rs_json_string(type), "linear"))
        return RS_OK;
    RS_TRY(read_real(&rope->low_turns, scaling, "low_freq_factor", REQUIRED, 1e-6, 1e6, err));
    RS_TRY(read_real(&rope->high_turns, scaling, "high_freq_factor", REQUIRED,
                     rope->low_turns + 1e-6, 1e6, err));
    return read_real(&rope->original_context, scaling, "original_max_position_embeddings", REQUIRED,
                     1, MAX_SIZE, err);
}

static rs_status read_rope(rs_rope *rope, const json_object *json, rs_error *err) {
    static const char *const keys[] = {"rope_parameters", "rope_scaling"}; /* new, old */
    rope->factor = 1;
    double usual_theta = is_of_type(json, "mixtral") ? 1e6 : 1e4;
    RS_TRY(read_real(&rope->theta, json, "rope_theta", usual_theta, 1, 1e30, err));
    for (size_t i = 0; i < RS_COUNT(keys); i++) {
        const json_object *scaling = rs_json_get(json, keys[i]);
        if (scaling && read_scaling(rope, scaling, err) != RS_OK)
            return rs_wrap(err, "in \"%s\"", keys[i]);
    }
    if (rope->original_context == 0)
        return RS_OK;
    /* In transformers, this overrides the one among the parameters. */
    return read_real(&rope->original_context, json, "original_max_position_embeddings",
                     rope->original_context, 1, MAX_SIZE, err);
}

/* transformers adds the balancing loss only where it is asked for the router's logits. */
static rs_status read_experts(rs_config *c, const json_object *json, rs_error *err) {
    const json_object *count = rs_json_get(json, "num_local_experts");
    if (!is_of_type(json, "mixtral"))
        return count && !is_listed(spelled(count), "0")
                   ? refuse("num_local_experts", count, "0, unless \"model_type\" is \"mixtral\"",
                            err)
                   : RS_OK;
    RS_TRY(read_size(&c->experts, json, "num_local_experts", REQUIRED, err));
    RS_TRY(read_size(&c->chosen_experts, json, "num_experts_per_tok", 2, err));
    if (c->chosen_experts > c->experts)
        return rs_fail(err, RS_EUSAGE, "a token cannot choose %" PRIu64 " of %" PRIu64 " experts",
                       c->chosen_experts, c->experts);
    if (!rs_json_is_true(rs_json_get(json, "output_router_logits")))
        return RS_OK;
    return read_real(&c->balance_weight, json, "router_aux_loss_coef", 0.001, 0, 1e3, err);
}

rs_status rs_config_read(rs_config *out, const json_object *json, uint64_t sequence_length,
                         rs_error *err) {
    *out = (rs_config){.padding_token = UINT64_MAX};
    RS_TRY(check_fixed_settings(json, err));
    RS_TRY(check_class(json, err));
    RS_TRY(check_window(json, sequence_length, err));
    RS_TRY(read_sizes(out, json, err));
    RS_TRY(read_experts(out, json, err));
    double usual_epsilon = out->experts ? 1e-5 : 1e-6;
    RS_TRY(read_real(&out->norm_epsilon, json, "rms_norm_eps", usual_epsilon, 1e-30, 1, err));
    RS_TRY(read_real(&out->initial_deviation, json, "initializer_range", 0.02, 0, 100, err));
    RS_TRY(read_real(&out->attention_dropout, json, "attention_dropout", 0, 0, 0.99, err));
    int64_t padding;
    if (rs_json_integer(&padding, rs_json_get(json, "pad_token_id")))
        out->padding_token = padding < 0 ? out->vocabulary + padding : (uint64_t)padding;
    return read_rope(&out->rope, json, err);
}

rs_status rs_config_check_same(const json_object *a, const json_object *b, rs_error *err) {
    rs_config x;
    rs_config y;
    RS_TRY(rs_config_read(&x, a, 1, err));
    RS_TRY(rs_config_read(&y, b, 1, err));
    const struct {
        const char *name;
        double x, y;
    } settings[] = {
        {"head_dim", (double)x.head_size, (double)y.head_size},
        {"num_experts_per_tok", (double)x.chosen_experts, (double)y.chosen_experts},
        {"rms_norm_eps", x.norm_epsilon, y.norm_epsilon},
        {"rope_theta", x.rope.theta, y.rope.theta},
        {"factor", x.rope.factor, y.rope.factor},
        {"original_max_position_embeddings", x.rope.original_context, y.rope.original_context},
        {"low_freq_factor", x.rope.low_turns, y.rope.low_turns},
        {"high_freq_factor", x.rope.high_turns, y.rope.high_turns},
    };
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        if ((float)settings[i].x != (float)settings[i].y)
            return rs_fail(err, RS_EUSAGE, "\"%s\" is %g in one and %g in the other",
                           settings[i].name, settings[i].x, settings[i].y);
    return RS_OK;
}

/* In fp32, as transformers makes it: the model was trained with those roundings. */
static float frequency_of(const rs_rope *rope, uint64_t pair, uint64_t head_size) {
    float plain = 1 / powf((float)rope->theta, (float)(2 * pair) / (float)head_size);
    double unscaled_fraction = 0;
    if (rope->original_context > 0) {
        double turns = rope->original_context * plain / (2 * M_PI);
        unscaled_fraction = (turns - rope->low_turns) / (rope->high_turns - rope->low_turns);
        unscaled_fraction = fmin(fmax(unscaled_fraction, 0), 1);
    }
    return (float)(plain * (unscaled_fraction + (1 - unscaled_fraction) / rope->factor));
}

void rs_rope_angles(float *angles, const rs_config *config, uint64_t sequence_length) {
    uint64_t sublayer = config->head_size / 2;
    for (uint64_t pair = 0; pair < sublayer; pair++) {
        float frequency = frequency_of(&config->rope, pair, config->head_size);
        for (uint64_t position = 0; position < sequence_length; position++) {
            float angle = (float)position * frequency;
            angles[position * config->head_size + pair] = cosf(angle);
            angles[position * config->head_size + sublayer + pair] = sinf(angle);
        }
    }
}
