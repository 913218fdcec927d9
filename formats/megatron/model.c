/* Whether a job's arguments and a config describe one model, and the flags that make them. */
#include "traits.h"

#include "family/model_class.h"

#include <stdio.h>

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
    traits job = rs_megatron_traits_of_arguments(r->args);
    traits config = rs_megatron_traits_of_config(r->metadata);
    if (job.of[WINDOW] == 0 && config.of[WINDOW] >= argument(r->args, "seq_length", NAN))
        config.of[WINDOW] = 0;
    for (int trait = 0; trait < TRAIT_COUNT; trait++) {
        double ours = job.of[trait];
        double theirs = config.of[trait];
        if (isnan(ours + theirs) ||
            rs_megatron_accounts_for(family, rs_megatron_trait_names[trait].argument) ||
            (ours >= 0 && fabs(ours - theirs) <= 1e-7 * ours)) /* one may have been fp32 */
            continue;
        return rs_fail(r->err, RS_EUSAGE,
                       "%s was saved by another model than %s describes: %s is %s there, but %s in "
                       "the job (%s). Correct the config%s",
                       r->metadata->path, config_name(r), rs_megatron_trait_names[trait].what,
                       value_label(trait, theirs).text, value_label(trait, ours).text,
                       rs_megatron_trait_names[trait].argument,
                       ", or leave it out to have one made from the job's args");
    }
    return RS_OK;
}

/* Rows beyond the config's vocabulary are taken for padding. A job may pad by a rule of its own, so
 * the size that it was given always passes. */
static rs_status check_vocabulary(const rs_megatron_reader *r) {
    double claimed = number(rs_model_text_config(&r->metadata->model), "vocab_size", NAN);
    int64_t words = rs_megatron_vocabulary_of_arguments(r);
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

/* ---- A config that we make. ---- */

/* A class of Megatron-Bridge's for one model may compute what none of its settings show. */
static bool has_plain_provider(const rs_py *args) {
    static const char *const plain[] = {".GPTModel",   ".Llama2",   ".Llama3",   ".LlamaModel",
                                        ".CodeLlama",  ".Mistral",  ".Mixtral",  ".Qwen2",
                                        ".Qwen3Model", ".Qwen3MoE", ".MLAModel", ".DeepSeekV2",
                                        ".DeepSeekV3", ".KimiK2",   ".GLM45"};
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
    traits job = rs_megatron_traits_of_arguments(r->args);
    traits config = rs_megatron_traits_of_config(r->metadata);
    if (foreign_argument(r->args, family))
        return foreign_argument(r->args, family);
    if (!has_plain_provider(r->args))
        return "model_provider";
    for (size_t i = 0; i < RS_COUNT(needed); i++)
        if (!rs_py_get(r->args, needed[i]))
            return needed[i];
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        if (islessgreater(job.of[trait], config.of[trait]) &&
            !rs_megatron_accounts_for(family, rs_megatron_trait_names[trait].argument))
            return rs_megatron_trait_names[trait].argument;
    return rs_megatron_contradiction(r);
}

rs_status rs_megatron_describe_model(rs_megatron_reader *r) {
    rs_model *model = &r->metadata->model;
    bool is_borrowed = model->config == r->options->fallback_config;
    bool has_rules = model->family && rs_family_default_dialect(model->family, RS_MEGATRON, NULL);
    if (model->config && !is_borrowed)
        return has_rules ? check_config(r) : RS_OK;
    if (model->config && has_rules && check_config(r) == RS_OK)
        return RS_OK;
    RS_TRY(rs_megatron_make_config(r));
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
    traits t = rs_megatron_traits_of_config(metadata);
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
    size_t predicted = 0;
    RS_EACH (shard, metadata->layout.shards) /* a model may lack the layers that its config has */
        predicted +=
            rs_name_has(shard->name, RS_MEGATRON_MTP "{layer}.enorm.weight", RS_AT_COMPONENT);
    if (predicted > 0)
        rs_text_printf(flags, " --mtp-num-layers %zu", predicted);
    return rs_megatron_dialect_flags(flags, metadata, err);
}
