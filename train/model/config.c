#include "model/config.h"

#include "family/family.h"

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

/* What transformers' class of a "model_type" computes, and the defaults of its config. */
typedef struct model_traits {
    const char *name;
    double epsilon;
    double theta;
    uint64_t kv_heads;  /* or 0 for as many as there are heads */
    uint64_t head_size; /* or 0 for an equal share of the width */
    double window;      /* or 0 */
    bool may_slide;     /* it reads "sliding_window" */
    bool has_window_switch;
    bool slides_by_layer;
    bool norms_heads;
    bool interleaves_rope;
    bool pads_with_zero;
    bool lacks_dropout;
    const rs_expert_names *experts;
    double chosen_experts;
    bool is_sparse_by_layer; /* it may have dense layers, and need not normalise its weights */
    const char *own_code;    /* in "auto_map": the model that transformers took over */
} model_traits;

static const model_traits model_types[] = {
    {.name = "llama", .epsilon = 1e-6, .theta = 1e4},
    {.name = "mistral",
     .epsilon = 1e-6,
     .theta = 1e4,
     .kv_heads = 8,
     .window = 4096,
     .may_slide = true},
    {.name = "mixtral",
     .epsilon = 1e-5,
     .theta = 1e6,
     .kv_heads = 8,
     .may_slide = true,
     .chosen_experts = 2,
     .experts = &(const rs_expert_names){"block_sparse_moe", {"w1", "w3", "w2"}}},
    {.name = "qwen2",
     .epsilon = 1e-6,
     .theta = 1e4,
     .kv_heads = 32,
     .window = 4096,
     .may_slide = true,
     .has_window_switch = true,
     .slides_by_layer = true},
    {.name = "qwen3",
     .epsilon = 1e-6,
     .theta = 1e4,
     .kv_heads = 32,
     .head_size = 128,
     .window = 4096,
     .may_slide = true,
     .has_window_switch = true,
     .slides_by_layer = true,
     .norms_heads = true},
    {.name = "qwen3_moe",
     .epsilon = 1e-6,
     .theta = 1e4,
     .kv_heads = 4,
     .window = 4096,
     .may_slide = true,
     .has_window_switch = true,
     .norms_heads = true,
     .chosen_experts = 8,
     .is_sparse_by_layer = true,
     .experts = &(const rs_expert_names){"mlp", {"gate_proj", "up_proj", "down_proj"}}},
    {.name = "ernie4_5",
     .epsilon = 1e-5,
     .theta = 5e5,
     .kv_heads = 2,
     .head_size = 128,
     .interleaves_rope = true,
     .pads_with_zero = true,
     .lacks_dropout = true,
     .own_code = "modeling_ernie4_5.Ernie4_5_ForCausalLM"},
};

static rs_status find_type(const model_traits **out, const json_object *json, rs_error *err) {
    const json_object *name = rs_json_get(json, "model_type");
    for (*out = model_types; *out < model_types + RS_COUNT(model_types); ++*out)
        if (rs_same(rs_json_string(name), (*out)->name))
            return RS_OK;
    if (!name)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"model_type\" names no built-in family, such as llama");
    refuse("model_type", name, "", err);
    for (size_t i = 0; i < RS_COUNT(model_types); i++)
        rs_error_append(err, "%s\"%s\"", i ? ", " : "", model_types[i].name);
    return RS_EUNSUPPORTED;
}

/* To transformers, a key that is null is not one that is absent. */
static bool has_key(const json_object *json, const char *key) {
    return json_object_object_get_ex(json, key, NULL);
}

static rs_status read_sizes(rs_config *c, const json_object *json, const model_traits *type,
                            rs_error *err) {
    RS_TRY(read_size(&c->vocabulary, json, "vocab_size", REQUIRED, err));
    RS_TRY(read_size(&c->width, json, "hidden_size", REQUIRED, err));
    RS_TRY(read_size(&c->hidden_units, json, "intermediate_size", REQUIRED, err));
    RS_TRY(read_size(&c->layers, json, "num_hidden_layers", REQUIRED, err));
    RS_TRY(read_size(&c->heads, json, "num_attention_heads", REQUIRED, err));
    /* Without the key, transformers gives most types a fixed number, whatever their heads. */
    bool is_clear =
        !type->kv_heads || type->kv_heads == c->heads || has_key(json, "num_key_value_heads");
    RS_TRY(read_size(&c->kv_heads, json, "num_key_value_heads",
                     is_clear ? (double)c->heads : REQUIRED, err));
    uint64_t share = c->width / c->heads;
    is_clear = !type->head_size || type->head_size == share || !has_key(json, "head_dim");
    RS_TRY(read_size(&c->head_size, json, "head_dim",
                     is_clear ? (double)(type->head_size ? type->head_size : share) : REQUIRED,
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
    {"hidden_act", "\"silu\", \"swish\""},
    {"rope_interleaved", "false"},
    {"partial_rotary_factor", "1, 1.0"},
    {"alibi", "false"},
    {"use_long_sequence_strategies", "false"},
    {"rope_scaling_type", "null"},
    {"is_causal", "true"},
    {"is_encoder_decoder", "false"},
    {"add_cross_attention", "false"},
    {"clip_qkv", "null"},
    {"attn_logit_softcapping", "null"},
    {"final_logit_softcapping", "null"},
    {"quantization_config", "null"},
    {"use_bidirectional_attention", "false"},
    {"num_nextn_predict_layers", "0"},
    {"dual_chunk_attention_config", "null"},
    {"compression_ratio", "1, 1.0"},
    {"use_rmsnorm", "true"},
    {"rope_3d", "false"},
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
static rs_status check_class(const json_object *json, const model_traits *type, rs_error *err) {
    const json_object *code = rs_json_get(rs_json_get(json, "auto_map"), "AutoModelForCausalLM");
    const json_object *class = rs_json_at(rs_json_get(json, "architectures"), 0);
    const json_object *layers = rs_json_get(json, "layer_types");
    const char *head = rs_json_string(class) ? strstr(rs_json_string(class), "For") : NULL;
    if (code && !(type->own_code && rs_same(rs_json_string(code), type->own_code)))
        return refuse("auto_map", code, "transformers' own classes", err);
    if (head && !strstr(head, "ForCausalLM"))
        return refuse("architectures", class, "causal language models", err);
    for (size_t i = 0; i < rs_json_length(layers); i++)
        if (!is_listed(spelled(rs_json_at(layers, i)), "\"full_attention\", \"sliding_attention\""))
            return refuse("layer_types", rs_json_at(layers, i), "\"full_attention\"", err);
    return RS_OK;
}

static rs_status has_sliding_layer(bool *out, const json_object *json, const model_traits *type,
                                   uint64_t layers, rs_error *err) {
    const json_object *types = rs_json_get(json, "layer_types");
    *out = type->may_slide &&
           (!type->has_window_switch || rs_json_is_true(rs_json_get(json, "use_sliding_window")));
    if (!*out || !type->slides_by_layer)
        return RS_OK;
    double full_layers;
    RS_TRY(read_real(&full_layers, json, "max_window_layers", 28, 0, MAX_SIZE, err));
    *out = !types && full_layers < (double)layers;
    for (size_t i = 0; i < rs_json_length(types); i++)
        *out |= rs_same(rs_json_string(rs_json_at(types, i)), "sliding_attention");
    return RS_OK;
}

/* A window that covers the whole sequence changes nothing. */
static rs_status read_window(rs_config *c, const json_object *json, const model_traits *type,
                             uint64_t sequence_length, rs_error *err) {
    bool slides;
    RS_TRY(has_sliding_layer(&slides, json, type, c->layers, err));
    bool has_default = type->window > 0 && !has_key(json, "sliding_window");
    c->window = UINT64_MAX;
    if (slides)
        RS_TRY(read_size(&c->window, json, "sliding_window", has_default ? type->window : MAX_SIZE,
                         err));
    if (c->window < sequence_length)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"sliding_window\" is %" PRIu64 ", but the trainer has only full "
                       "attention; use a --seq-len of at most that",
                       c->window);
    return RS_OK;
}

static const char *const scalings[] = {[RS_ROPE_DEFAULT] = "default",
                                       [RS_ROPE_LINEAR] = "linear",
                                       [RS_ROPE_DYNAMIC] = "dynamic",
                                       [RS_ROPE_LLAMA3] = "llama3",
                                       [RS_ROPE_YARN] = "yarn"};

static rs_status find_scaling(rs_rope_scaling *out, const json_object *scaling, rs_error *err) {
    const json_object *type = rs_json_get(scaling, "rope_type");
    type = type ? type : rs_json_get(scaling, "type");
    *out = RS_ROPE_DEFAULT;
    if (!type && rs_json_get(scaling, "rope_theta") && !rs_json_get(scaling, "factor"))
        return RS_OK;
    for (size_t i = 0; i < RS_COUNT(scalings); i++) {
        *out = (rs_rope_scaling)i;
        if (rs_same(rs_json_string(type), scalings[i]))
            return RS_OK;
    }
    refuse("rope_type", type, "", err);
    for (size_t i = 0; i < RS_COUNT(scalings); i++)
        rs_error_append(err, "%s\"%s\"", i ? ", " : "", scalings[i]);
    return RS_EUNSUPPORTED;
}

static rs_status read_yarn(rs_rope *rope, const json_object *scaling, rs_error *err) {
    double above;
    double below;
    RS_TRY(read_real(&rope->low_turns, scaling, "beta_slow", 1, 1e-6, 1e6, err));
    RS_TRY(read_real(&rope->high_turns, scaling, "beta_fast", 32, 1e-6, 1e6, err));
    RS_TRY(read_real(&above, scaling, "mscale", 0, 0, 1e3, err));
    RS_TRY(read_real(&below, scaling, "mscale_all_dim", 0, 0, 1e3, err));
    rope->truncates =
        !has_key(scaling, "truncate") || rs_json_is_true(rs_json_get(scaling, "truncate"));
    double growth = 0.1 * log(fmax(rope->factor, 1));
    double usual =
        above > 0 && below > 0 ? (1 + above * growth) / (1 + below * growth) : 1 + growth;
    return read_real(&rope->attention_factor, scaling, "attention_factor", usual, 1e-6, 1e6, err);
}

static rs_status read_scaling(rs_rope *rope, const json_object *scaling, const json_object *json,
                              rs_error *err) {
    static const char original[] = "original_max_position_embeddings";
    static const char longest[] = "max_position_embeddings";
    RS_TRY(check_fixed_settings(scaling, err));
    RS_TRY(read_real(&rope->theta, scaling, "rope_theta", rope->theta, 1, 1e30, err));
    RS_TRY(find_scaling(&rope->scaling, scaling, err));
    if (rope->scaling == RS_ROPE_DEFAULT)
        return RS_OK;
    RS_TRY(read_real(&rope->factor, scaling, "factor", REQUIRED, 1e-6, 1e6, err));
    if (rope->scaling == RS_ROPE_LINEAR)
        return RS_OK;
    /* In transformers, the config's own original context overrides the one among the parameters. */
    const json_object *holder = rs_json_get(json, original) ? json : scaling;
    bool has_original = rope->scaling != RS_ROPE_DYNAMIC && rs_json_get(holder, original);
    RS_TRY(read_real(&rope->original_context, has_original ? holder : json,
                     has_original ? original : longest, REQUIRED, 1, MAX_SIZE, err));
    if (rope->scaling != RS_ROPE_LLAMA3)
        return rope->scaling == RS_ROPE_YARN ? read_yarn(rope, scaling, err) : RS_OK;
    RS_TRY(read_real(&rope->low_turns, scaling, "low_freq_factor", REQUIRED, 1e-6, 1e6, err));
    return read_real(&rope->high_turns, scaling, "high_freq_factor", REQUIRED,
                     rope->low_turns + 1e-6, 1e6, err);
}

static bool is_given(const json_object *parameters) {
    return parameters && !rs_same(spelled(parameters), "{}");
}

/* In transformers, the older "rope_scaling" replaces all of "rope_parameters", theta included. */
static rs_status read_rope(rs_rope *rope, const json_object *json, const model_traits *type,
                           rs_error *err) {
    const char *key =
        is_given(rs_json_get(json, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const json_object *scaling = rs_json_get(json, key);
    const json_object *theta = rs_json_get(rs_json_get(json, "rope_parameters"), "rope_theta");
    *rope = (rs_rope){.factor = 1, .attention_factor = 1, .is_interleaved = type->interleaves_rope};
    RS_TRY(read_real(&rope->theta, json, "rope_theta", type->theta, 1, 1e30, err));
    if (is_given(scaling) && read_scaling(rope, scaling, json, err) != RS_OK)
        return rs_wrap(err, "in \"%s\"", key);
    bool is_stated = rs_json_get(json, "rope_theta") || rs_json_get(scaling, "rope_theta");
    if (theta && !is_stated && json_object_get_double(theta) != rope->theta)
        return rs_fail(err, RS_EUSAGE,
                       "\"rope_scaling\" hides \"rope_parameters\", so transformers would take a "
                       "\"rope_theta\" of %g and not %s; move the scaling into \"rope_parameters\"",
                       rope->theta, spelled(theta));
    return RS_OK;
}

/* Every "decoder_sparse_step"-th layer has experts, unless "mlp_only_layers" lists it. */
static rs_status read_sparse_layers(rs_config *c, const json_object *json, rs_error *err) {
    const json_object *dense = rs_json_get(json, "mlp_only_layers");
    uint64_t step;
    RS_TRY(read_size(&step, json, "decoder_sparse_step", 1, err));
    RS_TRY(read_size(&c->expert_units, json, "moe_intermediate_size", REQUIRED, err));
    c->keeps_probabilities = !rs_json_is_true(rs_json_get(json, "norm_topk_prob"));
    c->expert_layers = 0;
    for (uint64_t layer = step - 1; layer < c->layers; layer += step) {
        bool is_dense = false;
        for (size_t i = 0; i < rs_json_length(dense); i++)
            is_dense |= json_object_get_double(rs_json_at(dense, i)) == (double)layer;
        c->expert_layers += !is_dense;
    }
    return RS_OK;
}

/* transformers adds the balancing loss only where it is asked for the router's logits. */
static rs_status read_experts(rs_config *c, const json_object *json, const model_traits *type,
                              rs_error *err) {
    static const char *const keys[] = {"num_local_experts", "num_experts"};
    const json_object *counts[] = {rs_json_get(json, keys[0]), rs_json_get(json, keys[1])};
    size_t used = type->is_sparse_by_layer && (counts[1] || !counts[0]);
    for (size_t i = 0; i < RS_COUNT(keys); i++)
        if (counts[i] && !rs_same(spelled(counts[i]), type->experts ? spelled(counts[used]) : "0"))
            return refuse(keys[i], counts[i],
                          type->experts ? "one number of experts" : "0 for this \"model_type\"",
                          err);
    if (!type->experts || (type->is_sparse_by_layer && rs_same(spelled(counts[used]), "0")))
        return RS_OK;
    RS_TRY(read_size(&c->experts, json, keys[used], REQUIRED, err));
    RS_TRY(read_size(&c->chosen_experts, json, "num_experts_per_tok", type->chosen_experts, err));
    if (c->chosen_experts > c->experts)
        return rs_fail(err, RS_EUSAGE, "a token cannot choose %" PRIu64 " of %" PRIu64 " experts",
                       c->chosen_experts, c->experts);
    c->expert_names = type->experts;
    c->expert_units = c->hidden_units;
    c->expert_layers = c->layers;
    if (type->is_sparse_by_layer)
        RS_TRY(read_sparse_layers(c, json, err));
    if (c->expert_layers == c->layers)
        c->hidden_units = 0;
    if (!rs_json_is_true(rs_json_get(json, "output_router_logits")))
        return RS_OK;
    return read_real(&c->balance_weight, json, "router_aux_loss_coef", 0.001, 0, 1e3, err);
}

rs_status rs_config_read(rs_config *out, const json_object *json, uint64_t sequence_length,
                         rs_error *err) {
    const model_traits *type;
    RS_TRY(find_type(&type, json, err));
    bool pads_with_zero = type->pads_with_zero && !has_key(json, "pad_token_id");
    *out = (rs_config){.norms_heads = type->norms_heads,
                       .padding_token = pads_with_zero ? 0 : UINT64_MAX};
    RS_TRY(check_fixed_settings(json, err));
    RS_TRY(check_class(json, type, err));
    RS_TRY(read_sizes(out, json, type, err));
    RS_TRY(read_window(out, json, type, sequence_length, err));
    RS_TRY(read_real(&out->router_jitter, json, "router_jitter_noise", 0, 0, 1e3, err));
    RS_TRY(read_experts(out, json, type, err));
    RS_TRY(read_real(&out->norm_epsilon, json, "rms_norm_eps", type->epsilon, 1e-30, 1, err));
    RS_TRY(read_real(&out->initial_deviation, json, "initializer_range", 0.02, 0, 100, err));
    if (!type->lacks_dropout)
        RS_TRY(read_real(&out->attention_dropout, json, "attention_dropout", 0, 0, 0.99, err));
    int64_t padding;
    if (rs_json_integer(&padding, rs_json_get(json, "pad_token_id")))
        out->padding_token = padding < 0 ? out->vocabulary + padding : (uint64_t)padding;
    return read_rope(&out->rope, json, type, err);
}

rs_status rs_config_describe(rs_model *model, json_object *json, rs_arena *arena, rs_error *err) {
    rs_model_init(model);
    model->config = json_object_get(json);
    RS_TRY(rs_json_own(json, arena, err));
    RS_TRY(rs_family_find(&model->family, json, arena, err));
    if (!model->family)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "\"model_type\" names no built-in family, such as llama");
    return rs_family_add_params(model, arena, err);
}

rs_status rs_config_check_same(const json_object *a, const json_object *b, rs_error *err) {
    rs_config x;
    rs_config y;
    RS_TRY(rs_config_read(&x, a, 1, err));
    RS_TRY(rs_config_read(&y, b, 1, err));
    bool is_yarn = x.rope.scaling == RS_ROPE_YARN;
    const struct {
        const char *name;
        double x, y;
    } settings[] = {
        {"head_dim", (double)x.head_size, (double)y.head_size},
        {"num_experts_per_tok", (double)x.chosen_experts, (double)y.chosen_experts},
        {"norm_topk_prob", !x.keeps_probabilities, !y.keeps_probabilities},
        {"rope_interleaved", x.rope.is_interleaved, y.rope.is_interleaved},
        {"rms_norm_eps", x.norm_epsilon, y.norm_epsilon},
        {"rope_theta", x.rope.theta, y.rope.theta},
        {"factor", x.rope.factor, y.rope.factor},
        {"original_max_position_embeddings", x.rope.original_context, y.rope.original_context},
        {is_yarn ? "beta_slow" : "low_freq_factor", x.rope.low_turns, y.rope.low_turns},
        {is_yarn ? "beta_fast" : "high_freq_factor", x.rope.high_turns, y.rope.high_turns},
        {"attention_factor", x.rope.attention_factor, y.rope.attention_factor},
        {"truncate", x.rope.truncates, y.rope.truncates},
    };
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        if ((float)settings[i].x != (float)settings[i].y)
            return rs_fail(err, RS_EUSAGE, "\"%s\" is %g in one and %g in the other",
                           settings[i].name, settings[i].x, settings[i].y);
    if (x.rope.scaling != y.rope.scaling && x.rope.factor != 1)
        return rs_fail(err, RS_EUSAGE, "\"rope_type\" is %s in one and %s in the other",
                       scalings[x.rope.scaling], scalings[y.rope.scaling]);
    return RS_OK;
}

/* Where the pair lies that turns so often in the original context. */
static double pair_with_turns(const rs_rope *rope, double turns, uint64_t head_size) {
    return (double)head_size / 2 * log(rope->original_context / (2 * M_PI * turns)) /
           log(rope->theta);
}

/* Between 0 and 1, Llama 3's is linear in the turns, and YaRN's in the pair's number. */
static double unscaled_fraction(const rs_rope *rope, float frequency, uint64_t pair,
                                uint64_t head_size) {
    if (rope->scaling == RS_ROPE_LLAMA3)
        return (rope->original_context * frequency / (2 * M_PI) - rope->low_turns) /
               (rope->high_turns - rope->low_turns);
    if (rope->scaling != RS_ROPE_YARN)
        return rope->scaling == RS_ROPE_DYNAMIC;
    double first = pair_with_turns(rope, rope->high_turns, head_size);
    double last = pair_with_turns(rope, rope->low_turns, head_size);
    first = fmax(rope->truncates ? floor(first) : first, 0);
    last = fmin(rope->truncates ? ceil(last) : last, (double)head_size - 1);
    return 1 - ((double)pair - first) / (last == first ? 0.001 : last - first);
}

/* In fp32, as transformers makes it: the model was trained with those roundings. */
static float frequency_of(const rs_rope *rope, uint64_t pair, uint64_t head_size,
                          uint64_t sequence_length) {
    double theta = rope->theta;
    if (rope->scaling == RS_ROPE_DYNAMIC && (double)sequence_length > rope->original_context)
        theta *= pow(1 + rope->factor * ((double)sequence_length / rope->original_context - 1),
                     (double)head_size / (double)(head_size - 2));
    float plain = 1 / powf((float)theta, (float)(2 * pair) / (float)head_size);
    double unscaled = fmin(fmax(unscaled_fraction(rope, plain, pair, head_size), 0), 1);
    return (float)(plain * (unscaled + (1 - unscaled) / rope->factor));
}

void rs_rope_angles(float *angles, const rs_config *config, uint64_t sequence_length) {
    uint64_t pairs = config->head_size / 2;
    bool is_interleaved = config->rope.is_interleaved;
    float factor = (float)config->rope.attention_factor;
    for (uint64_t pair = 0; pair < pairs; pair++) {
        float frequency = frequency_of(&config->rope, pair, config->head_size, sequence_length);
        for (uint64_t position = 0; position < sequence_length; position++) {
            float angle = (float)position * frequency;
            float *cosine = angles + position * config->head_size + (pair << is_interleaved);
            cosine[0] = factor * cosf(angle);
            cosine[is_interleaved ? 1 : pairs] = factor * sinf(angle);
        }
    }
}
