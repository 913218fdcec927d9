/* The traits of a model, as a job's arguments give them and as a config does. */
#include "traits.h"

#include "family/model_class.h"

const trait_name rs_megatron_trait_names[TRAIT_COUNT] = {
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

/* ---- From the arguments. ---- */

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
traits rs_megatron_traits_of_arguments(const rs_py *args) {
    traits t;
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        t.of[trait] = argument(args, rs_megatron_trait_names[trait].argument, NAN);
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

/* Most tokenizers ignore --vocab-size, so it counts only if it gives the padded size. NullTokenizer
 * added a word of its own in the releases that have no argument for that word. */
int64_t rs_megatron_vocabulary_of_arguments(const rs_megatron_reader *r) {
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

/* ---- From a config. ---- */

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
    if (rs_json_first(rs_json_get(config, "rope_scaling")).key) /* it wins in transformers too */
        rope = rs_json_get(config, "rope_scaling");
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
traits rs_megatron_traits_of_config(const rs_metadata *metadata) {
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
