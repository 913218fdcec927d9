/* The model as Megatron's arguments describe it, and as a config does. */
#include "megatron.h"

#include "family/model_class.h"

#include <math.h>
#include <stdio.h>

/* Megatron fixes all of Llama 3's scaling but its factor. */
#define LLAMA3_LOW 1
#define LLAMA3_HIGH 4
#define LLAMA3_LENGTH 8192

/* An argument that changes what the tensors mean or what the model computes, and that no built-in
 * family or config expresses. It is off if it is None, false or 0, or has its usual value. */
typedef struct convention {
    const char *argument;
    const char *usual_word;
    double usual_number;
} convention;

static const convention conventions[] = {
    {.argument = "rotary_interleaved"},
    {.argument = "layernorm_zero_centered_gamma"},
    {.argument = "apply_layernorm_1p"},
    {.argument = "attention_output_gate"},
    {.argument = "multi_latent_attention"},
    {.argument = "moe_mlp_glu_interleave_size"},
    {.argument = "normalization", .usual_word = "RMSNorm"},
    {.argument = "position_embedding_type", .usual_word = "rope"},
    {.argument = "rotary_percent", .usual_number = 1},
    {.argument = "no_rope_freq"},
    {.argument = "window_attn_skip_freq"},
    {.argument = "qk_l2_norm"},
    {.argument = "softmax_scale"},
    {.argument = "softmax_type", .usual_word = "vanilla"},
    {.argument = "attn_logit_softcapping"},
    {.argument = "experimental_attention_variant"},
    {.argument = "linear_attention_freq"},
    {.argument = "apply_residual_connection_post_layernorm"},
    {.argument = "enable_mhc_connections"},
    {.argument = "wide_residual_num_streams"},
    {.argument = "use_mup"},
    {.argument = "squared_relu"},
    {.argument = "quick_geglu"},
    {.argument = "glu_linear_offset"},
    {.argument = "activation_func_clamp_value"},
    {.argument = "activation_func_tanh_clamp_scale"},
    {.argument = "activation_func_tanh_clamp_scale_linear"},
    {.argument = "mtp_num_layers"},
    {.argument = "hybrid_layer_pattern"},
    {.argument = "hybrid_override_pattern"},
    {.argument = "heterogeneous_layers_config_path"},
    {.argument = "heterogeneous_layers_config_encoded_json"},
    {.argument = "moe_shared_expert_intermediate_size"},
    {.argument = "moe_router_enable_expert_bias"},
    {.argument = "moe_router_score_function", .usual_word = "softmax"},
    {.argument = "moe_router_topk_scaling_factor", .usual_number = 1},
    {.argument = "moe_router_group_topk"},
    {.argument = "moe_router_topk_limited_devices"},
    {.argument = "moe_router_force_load_balancing"},
    {.argument = "moe_router_force_biased"},
    {.argument = "moe_apply_probs_on_input"},
    {.argument = "moe_latent_size"},
    {.argument = "moe_num_hash_layers"},
    {.argument = "moe_shortcut_connection"},
};

/* What both the arguments and a config can say. Each is a number: 0 or 1 for a switch, 0 for a part
 * that the model lacks, and NaN if nothing is said. */
enum {
    LAYERS,
    HIDDEN,
    HEADS,
    KV_HEADS,
    HEAD_SIZE,
    EXPERTS,
    FFN, /* of an expert, if there are any */
    TOP_K,
    PRE_SOFTMAX,
    UNTIED,
    QKV_BIAS,
    PROJECTION_BIAS,
    MLP_BIAS,
    QK_NORM,
    SWIGLU,
    EPSILON,
    ROPE_BASE,
    LINEAR_ROPE, /* its factor */
    LLAMA3_ROPE, /* its factor, or -1 for a scaling that is neither */
    WINDOW,      /* the positions that a token sees, or -1 if layers differ or see ahead */
    TRAIT_COUNT,
};

typedef struct traits {
    double of[TRAIT_COUNT];
} traits;

static const struct {
    const char *argument;
    const char *what;
} trait_names[TRAIT_COUNT] = {
    [LAYERS] = {"num_layers", "num_hidden_layers"},
    [HIDDEN] = {"hidden_size", "hidden_size"},
    [HEADS] = {"num_attention_heads", "num_attention_heads"},
    [KV_HEADS] = {"num_query_groups", "num_key_value_heads"},
    [HEAD_SIZE] = {"kv_channels", "head_dim"},
    [EXPERTS] = {"num_experts", "the number of experts"},
    [FFN] = {"ffn_hidden_size", "the MLP's intermediate size"},
    [TOP_K] = {"moe_router_topk", "num_experts_per_tok"},
    [PRE_SOFTMAX] = {"moe_router_pre_softmax", "routing without norm_topk_prob"},
    [UNTIED] = {"untie_embeddings_and_output_weights", "a head without tie_word_embeddings"},
    [QKV_BIAS] = {"add_qkv_bias", "a bias of q, k and v"},
    [PROJECTION_BIAS] = {"add_bias_linear", "a bias of the attention's output"},
    [MLP_BIAS] = {"add_bias_linear", "mlp_bias"},
    [QK_NORM] = {"qk_layernorm", "a norm of q and k"},
    [SWIGLU] = {"swiglu", "a gated hidden_act of silu"},
    [EPSILON] = {"layernorm_epsilon", "rms_norm_eps"},
    [ROPE_BASE] = {"rotary_base", "rope_theta"},
    [LINEAR_ROPE] = {"rotary_seq_len_interpolation_factor", "the factor of linear rope scaling"},
    [LLAMA3_ROPE] = {"use_rope_scaling", "the factor of Llama 3's rope scaling"},
    [WINDOW] = {"window_size", "sliding_window"},
};

static bool is_switch(int trait) {
    return trait >= PRE_SOFTMAX && trait <= SWIGLU;
}

static double known_or(double value, double otherwise) {
    return isnan(value) ? otherwise : value;
}

/* ---- From the arguments. ---- */

/* None counts as `if_none`. */
static double argument(const rs_py *args, const char *key, double if_none) {
    const rs_py *value = rs_py_get(args, key);
    if (!value)
        return NAN;
    if (value->kind == RS_PY_BOOL)
        return rs_py_is_true(value);
    rs_py_real(&if_none, value);
    return if_none;
}

static double window_of_arguments(const rs_py *args) {
    const rs_py *window = rs_py_get(args, "window_size");
    double sides[2] = {-1, -1};
    if (rs_py_is_none(window))
        return args ? 0 : NAN;
    rs_py_real(&sides[0], rs_py_at(window, 0));
    rs_py_real(&sides[1], rs_py_at(window, 1));
    return sides[1] != 0 ? -1 : sides[0] + 1;
}

/* An argument that a release lacks is off. */
static traits traits_of_arguments(const rs_py *args) {
    traits t;
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        t.of[trait] = argument(args, trait_names[trait].argument, NAN);
    if (!rs_megatron_flag(args, "group_query_attention") || isnan(t.of[KV_HEADS]))
        t.of[KV_HEADS] = t.of[HEADS];
    t.of[HEAD_SIZE] = known_or(t.of[HEAD_SIZE], floor(t.of[HIDDEN] / t.of[HEADS]));
    t.of[EXPERTS] = known_or(t.of[EXPERTS], 0);
    if (t.of[EXPERTS] > 0)
        t.of[FFN] = known_or(argument(args, "moe_ffn_hidden_size", NAN), t.of[FFN]);
    else
        t.of[TOP_K] = t.of[PRE_SOFTMAX] = NAN;
    t.of[QKV_BIAS] = t.of[MLP_BIAS] == 1 ? 1 : known_or(t.of[QKV_BIAS], t.of[MLP_BIAS]);
    t.of[QK_NORM] = known_or(t.of[QK_NORM], 0);
    t.of[EPSILON] = known_or(t.of[EPSILON], argument(args, "norm_epsilon", NAN));
    t.of[LINEAR_ROPE] = t.of[LINEAR_ROPE] == 1 ? 0 : known_or(t.of[LINEAR_ROPE], 0);
    t.of[LLAMA3_ROPE] =
        t.of[LLAMA3_ROPE] == 1 ? known_or(argument(args, "rope_scaling_factor", NAN), 8) : 0;
    t.of[WINDOW] = window_of_arguments(args);
    return t;
}

/* ---- From a config. ---- */

static double number(const json_object *object, const char *key, double otherwise) {
    const json_object *value = rs_json_get(object, key);
    bool is_number = json_object_is_type(value, json_type_double) ||
                     json_object_is_type(value, json_type_int) ||
                     json_object_is_type(value, json_type_boolean);
    return is_number ? json_object_get_double(value) : otherwise;
}

static const char *word(const json_object *object, const char *key, const char *otherwise) {
    const char *value = rs_json_string(rs_json_get(object, key));
    return value ? value : otherwise;
}

/* A switch that the family defines, or NaN. */
static double definition(const rs_metadata *metadata, const char *name) {
    rs_layout layout = metadata->layout;
    layout.dialect = rs_family_default_dialect(metadata->model.family, RS_MEGATRON, NULL);
    rs_scope scope = rs_family_scope(&metadata->model, &layout, metadata->arena);
    const json_object *field = rs_json_get(scope.definitions[0], name);
    rs_error ignored;
    bool holds;
    field = field ? field : rs_json_get(scope.definitions[1], name);
    if (!field || rs_evaluate_condition(&holds, &scope, field, &ignored) != RS_OK)
        return NAN;
    return holds;
}

static void take_rope(traits *t, const json_object *config, double usual_base) {
    const json_object *rope = rs_json_get(config, "rope_parameters");
    t->of[ROPE_BASE] = number(rope, "rope_theta", number(config, "rope_theta", usual_base));
    rope = rope ? rope : rs_json_get(config, "rope_scaling");
    const char *type =
        word(rope, "rope_type", word(rope, "type", word(config, "rope_scaling_type", "default")));
    double factor = number(rope, "factor", number(config, "rope_scaling_factor", 1));
    bool is_llama3 = rs_same(type, "llama3") && number(rope, "low_freq_factor", 0) == LLAMA3_LOW &&
                     number(rope, "high_freq_factor", 0) == LLAMA3_HIGH &&
                     number(rope, "original_max_position_embeddings", 0) == LLAMA3_LENGTH;
    t->of[LINEAR_ROPE] = rs_same(type, "linear") && factor != 1 ? factor : 0;
    t->of[LLAMA3_ROPE] = is_llama3 ? factor : -1;
    if (rs_same(type, "default") || rs_same(type, "linear"))
        t->of[LLAMA3_ROPE] = 0;
}

/* Qwen's window has a switch, and starts at a layer. Llama has none, whatever its config says. */
static double window_of_config(const json_object *config, const char *type, double layers,
                               bool may_skip) {
    const json_object *kinds = rs_json_get(config, "layer_types");
    bool is_listed = json_object_object_get_ex(config, "sliding_window", NULL);
    double window = number(config, "sliding_window", 0);
    double sliding = layers;
    if (rs_same(type, "mistral") && !is_listed)
        window = 4096;
    if (rs_starts_with(type, "qwen") && !rs_same(type, "qwen3_moe"))
        sliding = fmax(layers - number(config, "max_window_layers", 28), 0);
    if (kinds)
        sliding = 0;
    for (size_t i = 0; i < rs_json_length(kinds); i++)
        sliding += rs_same(rs_json_string(rs_json_at(kinds, i)), "sliding_attention");
    if (rs_same(type, "llama") || window == 0 || sliding == 0 ||
        number(config, "use_sliding_window", !rs_starts_with(type, "qwen")) == 0)
        return 0;
    return sliding == layers || may_skip ? window : -1;
}

/* What a config leaves out has transformers' default, if its model_type is built in. */
static traits traits_of_config(const rs_metadata *metadata) {
    const json_object *config = rs_model_text_config(&metadata->model);
    const char *type = word(config, "model_type", "");
    bool is_mixtral = rs_same(type, "mixtral");
    bool is_known = is_mixtral || rs_same(type, "llama") || rs_same(type, "mistral") ||
                    rs_same(type, "qwen2") || rs_same(type, "qwen3") || rs_same(type, "qwen3_moe");
    const char *activation = word(config, "hidden_act", is_known ? "silu" : NULL);
    traits t = {{
        [LAYERS] = number(config, "num_hidden_layers", NAN),
        [HIDDEN] = number(config, "hidden_size", NAN),
        [HEADS] = number(config, "num_attention_heads", NAN),
        [HEAD_SIZE] = number(config, "head_dim", NAN),
        [EXPERTS] =
            number(config, "num_experts", number(config, "num_local_experts", is_known ? 0 : NAN)),
        [FFN] = number(config, "intermediate_size", NAN),
        [TOP_K] = number(config, "num_experts_per_tok",
                         !is_known    ? NAN
                         : is_mixtral ? 2
                                      : 8),
        [PRE_SOFTMAX] = is_mixtral ? 0 : 1 - number(config, "norm_topk_prob", is_known ? 0 : NAN),
        [UNTIED] = rs_config_lacks_language_head(metadata->model.config)
                       ? NAN
                       : 1 - definition(metadata, "tied"),
        [QKV_BIAS] = definition(metadata, "qkv_bias"),
        [PROJECTION_BIAS] = definition(metadata, "o_bias"),
        [MLP_BIAS] = definition(metadata, "mlp_bias"),
        [QK_NORM] = is_known ? (double)rs_starts_with(type, "qwen3") : NAN,
        [SWIGLU] = activation
                       ? (double)(rs_same(activation, "silu") || rs_same(activation, "swish"))
                       : NAN,
        [EPSILON] = number(config, "rms_norm_eps",
                           !is_known    ? NAN
                           : is_mixtral ? 1e-5
                                        : 1e-6),
    }};
    t.of[KV_HEADS] = number(config, "num_key_value_heads", is_known ? t.of[HEADS] : NAN);
    if (t.of[EXPERTS] != 0)
        t.of[FFN] = number(config, "moe_intermediate_size", t.of[FFN]);
    take_rope(&t, config, !is_known ? NAN : is_mixtral ? 1e6 : 1e4);
    t.of[WINDOW] =
        window_of_config(config, type, t.of[LAYERS],
                         rs_megatron_accounts_for(metadata->model.family, "window_attn_skip_freq"));
    return t;
}

/* ---- Comparing them. ---- */

static bool is_on(const rs_py *args, const convention *c) {
    const rs_py *value = rs_py_get(args, c->argument);
    double real;
    if (value && value->kind != RS_PY_BOOL && rs_py_real(&real, value))
        return real != c->usual_number;
    return rs_megatron_flag(args, c->argument) &&
           !(c->usual_word && rs_same(rs_py_string(value), c->usual_word));
}

/* The first argument that neither the rules nor a config account for, or NULL. Two ways of
 * balancing experts also change which of them a token gets. */
static const char *foreign_argument(const rs_py *args, const rs_family *family) {
    static const char balancing[] = "moe_router_load_balancing_type";
    const rs_py *ways = rs_py_get(args, balancing);
    const char *way = rs_py_string(rs_py_length(ways) ? rs_py_at(ways, 0) : ways);
    for (const convention *c = conventions; c < conventions + RS_COUNT(conventions); c++)
        if (is_on(args, c) && !rs_megatron_accounts_for(family, c->argument))
            return c->argument;
    if (argument(args, "swiglu", NAN) == 0 && !rs_megatron_accounts_for(family, "swiglu"))
        return "swiglu";
    bool reroutes = rs_same(way, "sinkhorn") || rs_same(way, "quantile_balancing");
    return reroutes && rs_megatron_flag(args, "num_experts") &&
                   !rs_megatron_accounts_for(family, balancing)
               ? balancing
               : NULL;
}

static rs_label value_label(int trait, double value) {
    rs_label label;
    const char *text = value < 0 ? "of another kind" : value == 0 ? "off" : "on";
    if (value <= 0 || is_switch(trait))
        snprintf(label.text, sizeof label.text, "%s", text);
    else
        snprintf(label.text, sizeof label.text, "%.10g", value);
    return label;
}

static const char *config_name(const rs_megatron_reader *r) {
    return r->options->config_path ? r->options->config_path : "its config.json";
}

/* A window that covers every sequence of the job is as good as none. */
static rs_status compare_traits(const rs_megatron_reader *r) {
    const rs_family *family = r->metadata->model.family;
    traits job = traits_of_arguments(r->args);
    traits config = traits_of_config(r->metadata);
    if (job.of[WINDOW] == 0 && config.of[WINDOW] >= argument(r->args, "seq_length", NAN))
        config.of[WINDOW] = 0;
    for (int trait = 0; trait < TRAIT_COUNT; trait++) {
        double ours = job.of[trait];
        double theirs = config.of[trait];
        if (isnan(ours + theirs) || rs_megatron_accounts_for(family, trait_names[trait].argument) ||
            (ours >= 0 && fabs(ours - theirs) <= 1e-7 * ours)) /* one may have been fp32 */
            continue;
        return rs_fail(r->err, RS_EUSAGE,
                       "%s was saved by another model than %s describes: %s is %s there, but %s in "
                       "the job (%s). Correct the config%s",
                       r->metadata->path, config_name(r), trait_names[trait].what,
                       value_label(trait, theirs).text, value_label(trait, ours).text,
                       trait_names[trait].argument,
                       ", or leave it out to have one made from the job's args");
    }
    return RS_OK;
}

/* Most tokenizers ignore --vocab-size, so it counts only if it gives the padded size. NullTokenizer
 * added a word of its own in the releases that have no argument for that word. */
static int64_t vocabulary_of_arguments(const rs_megatron_reader *r) {
    int64_t padded = rs_megatron_integer(r->args, "padded_vocab_size", 0);
    int64_t words = (uint32_t)rs_megatron_integer(r->args, "vocab_size", 0);
    int64_t multiple = (uint16_t)rs_megatron_integer(r->args, "make_vocab_size_divisible_by", 0);
    if (words == 0)
        return 0;
    words += (uint32_t)rs_megatron_integer(r->args, "vocab_extra_ids", 0);
    words += words < padded && !rs_py_get(r->args, "null_tokenizer_eod_id") &&
             rs_same(rs_py_string(rs_py_get(r->args, "tokenizer_type")), "NullTokenizer");
    return padded == 0 || (words <= padded && padded - words < multiple * r->job.tp) ? words : 0;
}

/* Rows beyond the config's vocabulary are taken for padding. A job may pad by a rule of its own, so
 * the size that it was given always passes. */
static rs_status check_vocabulary(const rs_megatron_reader *r) {
    double claimed = number(rs_model_text_config(&r->metadata->model), "vocab_size", NAN);
    int64_t words = vocabulary_of_arguments(r);
    int64_t padded = rs_megatron_integer(r->args, "padded_vocab_size", 0);
    int64_t multiple = (uint16_t)rs_megatron_integer(r->args, "make_vocab_size_divisible_by", 0);
    int64_t least =
        words > 0 || padded <= 0 || multiple == 0 ? words : padded - multiple * r->job.tp + 1;
    if (rs_megatron_accounts_for(r->metadata->model.family, "vocab_size") ||
        (claimed == argument(r->args, "vocab_size", NAN) && claimed <= (double)padded) ||
        !(claimed < (double)least || (padded > 0 && claimed > (double)padded)))
        return RS_OK;
    return rs_fail(r->err, RS_EUSAGE,
                   "%s was saved by another model than %s describes: vocab_size is %.0f there, but "
                   "the job had %s%" PRId64 " words in %" PRId64 " rows. Correct the config",
                   r->metadata->path, config_name(r), claimed, words > 0 ? "" : "at least ", least,
                   padded);
}

static rs_status check_config(const rs_megatron_reader *r) {
    const rs_family *family = r->metadata->model.family;
    const char *foreign = foreign_argument(r->args, family);
    if (foreign)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: under the job's %s, the model is not one of family %s. Leave out the "
                       "config and the rules to take the tensors as they are; rules that account "
                       "for it say so with \"conventions\": [\"%s\"] in their dialect",
                       r->metadata->path, foreign, family->name, foreign);
    RS_TRY(compare_traits(r));
    RS_TRY(rs_megatron_check_dialect_arguments(r, config_name(r)));
    return check_vocabulary(r);
}

/* ---- Making a config. ---- */

typedef struct model_type {
    const char *name;
    const char *class;
} model_type;

static model_type type_of(const traits *t) {
    if (t->of[QK_NORM] == 1)
        return t->of[EXPERTS] > 0 ? (model_type){"qwen3_moe", "Qwen3MoeForCausalLM"}
                                  : (model_type){"qwen3", "Qwen3ForCausalLM"};
    if (t->of[EXPERTS] > 0)
        return (model_type){"mixtral", "MixtralForCausalLM"};
    if (t->of[QKV_BIAS] == 1 && t->of[MLP_BIAS] != 1)
        return (model_type){"qwen2", "Qwen2ForCausalLM"};
    return t->of[WINDOW] > 0 ? (model_type){"mistral", "MistralForCausalLM"}
                             : (model_type){"llama", "LlamaForCausalLM"};
}

static void put_size(rs_json_writer *json, const char *key, double size) {
    rs_json_put_integer(json, key, size > 0 && size < INT32_MAX ? (int64_t)size : 0);
}

static void put_sizes(rs_json_writer *json, const traits *t, const rs_megatron_reader *r) {
    int64_t words = vocabulary_of_arguments(r);
    bool is_qwen3 = t->of[QK_NORM] == 1;
    rs_json_put_integer(json, "vocab_size",
                        words ? words : rs_megatron_integer(r->args, "padded_vocab_size", 0));
    put_size(json, "hidden_size", t->of[HIDDEN]);
    put_size(json, "intermediate_size",
             is_qwen3 ? argument(r->args, "ffn_hidden_size", 0) : t->of[FFN]);
    put_size(json, "num_hidden_layers", t->of[LAYERS]);
    put_size(json, "num_attention_heads", t->of[HEADS]);
    put_size(json, "num_key_value_heads", t->of[KV_HEADS]);
    put_size(json, "head_dim", t->of[HEAD_SIZE]);
    put_size(json, "max_position_embeddings", argument(r->args, "max_position_embeddings", 0));
    if (t->of[EXPERTS] == 0)
        return;
    put_size(json, is_qwen3 ? "num_experts" : "num_local_experts", t->of[EXPERTS]);
    put_size(json, "num_experts_per_tok", known_or(t->of[TOP_K], 2));
    if (is_qwen3) {
        put_size(json, "moe_intermediate_size", t->of[FFN]);
        rs_json_put_bool(json, "norm_topk_prob", t->of[PRE_SOFTMAX] != 1);
    }
}

static void put_arithmetic(rs_json_writer *json, const traits *t) {
    rs_json_put_bool(json, "attention_bias", t->of[MLP_BIAS] == 1);
    rs_json_put_bool(json, "mlp_bias", t->of[MLP_BIAS] == 1);
    rs_json_put_string(json, "hidden_act", "silu");
    rs_json_put_real(json, "rms_norm_eps", known_or(t->of[EPSILON], 1e-5));
    rs_json_put_real(json, "rope_theta", known_or(t->of[ROPE_BASE], 10000));
    rs_json_put_bool(json, "tie_word_embeddings", t->of[UNTIED] != 1);
    if (t->of[WINDOW] > 0)
        put_size(json, "sliding_window", t->of[WINDOW]);
    if (t->of[WINDOW] > 0 && rs_starts_with(type_of(t).name, "qwen")) {
        rs_json_put_bool(json, "use_sliding_window", true);
        rs_json_put_integer(json, "max_window_layers", 0);
    }
    if (t->of[LLAMA3_ROPE] == 0 && t->of[LINEAR_ROPE] == 0)
        return;
    rs_json_begin_object(json, "rope_scaling");
    rs_json_put_string(json, "rope_type", t->of[LLAMA3_ROPE] == 0 ? "linear" : "llama3");
    rs_json_put_real(json, "factor", t->of[t->of[LLAMA3_ROPE] == 0 ? LINEAR_ROPE : LLAMA3_ROPE]);
    if (t->of[LLAMA3_ROPE] != 0) {
        rs_json_put_real(json, "low_freq_factor", LLAMA3_LOW);
        rs_json_put_real(json, "high_freq_factor", LLAMA3_HIGH);
        rs_json_put_integer(json, "original_max_position_embeddings", LLAMA3_LENGTH);
    }
    rs_json_end_object(json);
}

static rs_status make_config(rs_megatron_reader *r) {
    traits t = traits_of_arguments(r->args);
    rs_json_writer json = {.arena = r->metadata->arena};
    json_object *config;
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "model_type", type_of(&t).name);
    rs_json_begin_array(&json, "architectures");
    rs_json_put_string(&json, NULL, type_of(&t).class);
    rs_json_end_array(&json);
    put_sizes(&json, &t, r);
    put_arithmetic(&json, &t);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&config, &json, r->err));
    r->has_made_config = true;
    return rs_metadata_adopt_config(r->metadata, config, r->options->rules_path,
                                    r->folder.source->disk, r->err);
}

/* A class of Megatron-Bridge's for one model may compute what none of its settings show. */
static bool has_plain_provider(const rs_py *args) {
    static const char *const plain[] = {".GPTModel",   ".Llama2",  ".Llama3",  ".LlamaModel",
                                        ".CodeLlama",  ".Mistral", ".Mixtral", ".Qwen2",
                                        ".Qwen3Model", ".Qwen3MoE"};
    const char *provider = rs_py_string(rs_py_get(args, "model_provider"));
    const char *class = provider ? strrchr(provider, '.') : NULL;
    for (size_t i = 0; i < RS_COUNT(plain) && class; i++)
        if (rs_starts_with(class, plain[i]))
            return true;
    return !provider;
}

/* The argument that the config just made does not express, or NULL. Those that say what kind of
 * model it is must be there: an old release that lacks them built another. */
static const char *inexpressible_argument(const rs_megatron_reader *r) {
    static const char *const needed[] = {"swiglu", "normalization", "position_embedding_type"};
    const rs_family *family = r->metadata->model.family;
    traits job = traits_of_arguments(r->args);
    traits config = traits_of_config(r->metadata);
    if (foreign_argument(r->args, family))
        return foreign_argument(r->args, family);
    if (!has_plain_provider(r->args))
        return "model_provider";
    for (size_t i = 0; i < RS_COUNT(needed); i++)
        if (!rs_py_get(r->args, needed[i]))
            return needed[i];
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        if (islessgreater(job.of[trait], config.of[trait]) &&
            !rs_megatron_accounts_for(family, trait_names[trait].argument))
            return trait_names[trait].argument;
    return NULL;
}

rs_status rs_megatron_describe_model(rs_megatron_reader *r) {
    rs_model *model = &r->metadata->model;
    bool is_borrowed = model->config == r->options->fallback_config;
    bool has_rules = model->family && rs_family_default_dialect(model->family, RS_MEGATRON, NULL);
    if (model->config && !is_borrowed)
        return has_rules ? check_config(r) : RS_OK;
    if (model->config && has_rules && check_config(r) == RS_OK)
        return RS_OK;
    RS_TRY(make_config(r));
    const char *unusual = inexpressible_argument(r);
    if (!unusual || r->options->rules_path)
        return check_config(r);
    model->config = NULL;
    model->family = NULL;
    RS_TRY(
        rs_note(&r->folder.source->notes, r->err, "no built-in family has the job's %s", unusual));
    /* The state is declared so that a config given to a copy in one of our own formats does not
     * pass for the model's. */
    rs_extra_state state = {
        .name = "conventions", .format = RS_MEGATRON, .is_portable = true, .is_of_model = true};
    return rs_metadata_declare(r->metadata, state, r->err,
                               "the job's %s, without which the tensors are another model's",
                               unusual);
}

/* ---- Critics and classifiers. Their jobs replace output_layer by a plain linear layer, which
 * every rank has whole and which scores every token. No argument records that. ---- */

static const rs_stored_tensor *listed(const rs_megatron_reader *r, const char *name) {
    size_t index = rs_map_get(&r->tensors_by_name, name);
    return index == RS_NONE ? NULL : &r->stored_tensors.items[index];
}

rs_status rs_megatron_describe_head(rs_megatron_reader *r) {
    rs_model *model = &r->metadata->model;
    const rs_stored_tensor *head = listed(r, RS_MEGATRON_HEAD);
    const rs_stored_tensor *embedding = listed(r, RS_MEGATRON_EMBEDDING);
    const char *class = rs_config_class(model->config);
    const char *ending = class ? strstr(class, "ForCausalLM") : NULL;
    if (!model->family || !head || !head->has_shape || !embedding || !ending)
        return RS_OK;
    uint64_t labels = rs_shape_rows(&head->shape);
    if (labels >= rs_shape_rows(&embedding->shape) ||
        !((double)labels < number(model->config, "vocab_size", NAN)))
        return RS_OK;
    RS_TRY(rs_arena_printf(&class, r->scratch, r->err, "%.*sForTokenClassification",
                           (int)(ending - class), class));
    rs_json_writer json = {.arena = r->metadata->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (setting, model->config)
        if (!rs_same(setting.key, "id2label") && !rs_same(setting.key, "label2id"))
            rs_json_put_value(&json, setting.key, setting.value);
    rs_json_begin_array(&json, "architectures");
    rs_json_put_string(&json, NULL, class);
    rs_json_end_array(&json);
    rs_json_put_integer(&json, "num_labels", (int64_t)labels);
    rs_json_put_bool(&json, "token_classification_bias", listed(r, "output_layer.bias") != NULL);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&model->config, &json, r->err));
    return rs_note(
        &r->folder.source->notes, r->err,
        "output_layer has %" PRIu64
        " row(s), so the model is a %s; a --config may name a ForSequenceClassification instead",
        labels, class);
}

/* ---- The flags of a job. ---- */

static const char *inexpressible_trait(const traits *t, const rs_model *model) {
    const json_object *config = rs_model_text_config(model);
    const json_object *rope = rs_json_get(config, "rope_parameters");
    const rs_family *family = model->family;
    if (t->of[SWIGLU] == 0 && !rs_megatron_accounts_for(family, "swiglu"))
        return "a hidden_act other than silu";
    if ((t->of[LLAMA3_ROPE] < 0 || t->of[LINEAR_ROPE] != floor(t->of[LINEAR_ROPE])) &&
        !rs_megatron_accounts_for(family, "use_rope_scaling"))
        return "rope scaling other than Llama 3's own, or linear by a whole factor";
    if (islessgreater(t->of[ROPE_BASE], floor(t->of[ROPE_BASE])))
        return "a rope_theta that is no whole number";
    if (number(rope, "partial_rotary_factor", number(config, "partial_rotary_factor", 1)) != 1 &&
        !rs_megatron_accounts_for(family, "rotary_percent"))
        return "a partial_rotary_factor";
    if (number(config, "alibi", 0) != 0 || number(config, "use_long_sequence_strategies", 0) != 0)
        return "ALiBi or PaddleNLP's long sequence strategies";
    if (t->of[WINDOW] < 0 && !rs_megatron_accounts_for(family, "window_size"))
        return "a sliding window in some layers only";
    if ((islessgreater(t->of[PROJECTION_BIAS], t->of[MLP_BIAS]) ||
         t->of[MLP_BIAS] > t->of[QKV_BIAS]) &&
        !rs_megatron_accounts_for(family, "add_bias_linear"))
        return "biases in some linear layers only, other than in q, k and v";
    return NULL;
}

rs_status rs_megatron_model_flags(rs_text *flags, const rs_metadata *metadata, rs_error *err) {
    traits t = traits_of_config(metadata);
    const char *unusual = inexpressible_trait(&t, &metadata->model);
    if (unusual)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the config has %s, which Megatron's flags cannot express, so its job would "
                       "compute another model",
                       unusual);
    if (t.of[UNTIED] == 1 || rs_config_lacks_language_head(metadata->model.config))
        rs_text_printf(flags, " --untie-embeddings-and-output-weights");
    if (t.of[QKV_BIAS] == 1)
        rs_text_printf(flags, " --add-qkv-bias");
    if (t.of[QK_NORM] == 1)
        rs_text_printf(flags, " --qk-layernorm");
    if (t.of[EPSILON] > 0)
        rs_text_printf(flags, " --norm-epsilon %.10g", t.of[EPSILON]);
    if (t.of[ROPE_BASE] > 0)
        rs_text_printf(flags, " --rotary-base %.0f", t.of[ROPE_BASE]);
    if (t.of[LINEAR_ROPE] > 0)
        rs_text_printf(flags, " --rotary-seq-len-interpolation-factor %.0f", t.of[LINEAR_ROPE]);
    if (t.of[LLAMA3_ROPE] > 0)
        rs_text_printf(flags, " --use-rope-scaling --rope-scaling-factor %.10g", t.of[LLAMA3_ROPE]);
    if (t.of[WINDOW] > 0)
        rs_text_printf(flags, " --window-size %.0f,0", t.of[WINDOW] - 1);
    if (t.of[EXPERTS] > 0 && t.of[TOP_K] > 0)
        rs_text_printf(flags, " --moe-router-topk %.0f%s", t.of[TOP_K],
                       t.of[PRE_SOFTMAX] == 1 ? " --moe-router-pre-softmax" : "");
    return rs_megatron_dialect_flags(flags, metadata, err);
}
