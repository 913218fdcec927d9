/* Making a config from what a job saved. */
#include "traits.h"

#include "family/model_class.h"

typedef struct model_type {
    const char *name;
    const char *class;
} model_type;

static bool is_set_to(const rs_py *args, const char *key, const char *word) {
    return rs_same(rs_py_string(rs_py_get(args, key)), word);
}

/* Whether it is of DeepSeek's kind, with shared experts and dense first layers. */
static bool is_like_deepseek(const rs_py *args) {
    return rs_megatron_flag(args, "num_experts") &&
           (rs_megatron_flag(args, "multi_latent_attention") ||
            (rs_megatron_flag(args, "moe_shared_expert_intermediate_size") &&
             is_set_to(args, "moe_router_score_function", "sigmoid")));
}

static model_type type_of(const traits *t, const rs_py *args) {
    if (is_like_deepseek(args) && !rs_megatron_flag(args, "multi_latent_attention"))
        return (model_type){"glm4_moe", "Glm4MoeForCausalLM"};
    if (is_like_deepseek(args))
        return is_set_to(args, "moe_router_score_function", "sigmoid")
                   ? (model_type){"deepseek_v3", "DeepseekV3ForCausalLM"}
                   : (model_type){"deepseek_v2", "DeepseekV2ForCausalLM"};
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
    int64_t words = rs_megatron_vocabulary_of_arguments(r);
    bool is_deepseek = is_like_deepseek(r->args);
    bool is_qwen3 = t->of[QK_NORM] == 1 && !is_deepseek;
    rs_json_put_integer(json, "vocab_size",
                        words ? words : rs_megatron_integer(r->args, "padded_vocab_size", 0));
    put_size(json, "hidden_size", t->of[HIDDEN]);
    put_size(json, "intermediate_size",
             is_qwen3 || is_deepseek ? argument(r->args, "ffn_hidden_size", 0) : t->of[FFN]);
    put_size(json, "num_hidden_layers", t->of[LAYERS]);
    put_size(json, "num_attention_heads", t->of[HEADS]);
    put_size(json, "num_key_value_heads", t->of[KV_HEADS]);
    if (!rs_megatron_flag(r->args, "multi_latent_attention"))
        put_size(json, "head_dim", t->of[HEAD_SIZE]);
    put_size(json, "max_position_embeddings", argument(r->args, "max_position_embeddings", 0));
    if (t->of[EXPERTS] == 0 || is_deepseek)
        return;
    put_size(json, is_qwen3 ? "num_experts" : "num_local_experts", t->of[EXPERTS]);
    put_size(json, "num_experts_per_tok", known_or(t->of[TOP_K], 2));
    if (is_qwen3) {
        put_size(json, "moe_intermediate_size", t->of[FFN]);
        rs_json_put_bool(json, "norm_topk_prob", t->of[PRE_SOFTMAX] != 1);
    }
}

static double argument_or(const rs_py *args, const char *key, double otherwise) {
    return known_or(argument(args, key, otherwise), otherwise);
}

static void put_routing(rs_json_writer *json, const traits *t, const rs_py *args) {
    const rs_py *kinds = rs_py_get(args, "moe_layer_freq");
    bool is_sigmoid = is_set_to(args, "moe_router_score_function", "sigmoid");
    double groups = argument_or(args, "moe_router_num_groups", 1);
    size_t dense = 0;
    while (dense < rs_py_length(kinds) && !rs_py_is_true(rs_py_at(kinds, dense)))
        dense++;
    put_size(json, "first_k_dense_replace", (double)dense);
    put_size(json, "n_routed_experts", t->of[EXPERTS]);
    put_size(json, "moe_intermediate_size", t->of[FFN]);
    put_size(json, "n_shared_experts",
             argument_or(args, "moe_shared_expert_intermediate_size", 0) / t->of[FFN]);
    put_size(json, "num_experts_per_tok", known_or(t->of[TOP_K], 2));
    put_size(json, "n_group", groups);
    put_size(json, "topk_group", argument_or(args, "moe_router_group_topk", 1));
    put_size(json, "num_nextn_predict_layers", argument_or(args, "mtp_num_layers", 0));
    rs_json_put_bool(json, "norm_topk_prob", is_sigmoid);
    rs_json_put_real(json, "routed_scaling_factor",
                     argument_or(args, "moe_router_topk_scaling_factor", 1));
    if (!is_sigmoid)
        rs_json_put_string(json, "topk_method", groups > 1 ? "group_limited_greedy" : "greedy");
}

/* What a job leaves unset has the default of Megatron's MLATransformerConfig, which is YaRN. */
static void put_latent_attention(rs_json_writer *json, const rs_py *args) {
    double factor = argument_or(args, "rotary_scaling_factor", 1);
    if (rs_megatron_flag(args, "q_lora_rank"))
        put_size(json, "q_lora_rank", argument(args, "q_lora_rank", 0));
    else
        rs_json_put_value(json, "q_lora_rank", NULL);
    put_size(json, "kv_lora_rank", argument(args, "kv_lora_rank", 0));
    put_size(json, "qk_nope_head_dim", argument(args, "qk_head_dim", 0));
    put_size(json, "qk_rope_head_dim", argument(args, "qk_pos_emb_head_dim", 0));
    put_size(json, "v_head_dim", argument(args, "v_head_dim", 0));
    if (factor == 1 || is_set_to(args, "rope_type", "rope"))
        return;
    rs_json_begin_object(json, "rope_scaling");
    rs_json_put_string(json, "type", "yarn");
    rs_json_put_real(json, "factor", factor);
    put_size(json, "original_max_position_embeddings",
             argument_or(args, "original_max_position_embeddings", 4096));
    rs_json_put_real(json, "beta_fast", argument_or(args, "beta_fast", 32));
    rs_json_put_real(json, "beta_slow", argument_or(args, "beta_slow", 1));
    rs_json_put_real(json, "mscale", argument_or(args, "mscale", 1));
    rs_json_put_real(json, "mscale_all_dim", argument_or(args, "mscale_all_dim", 0));
    rs_json_end_object(json);
}

static void put_deepseek(rs_json_writer *json, const traits *t, const rs_py *args) {
    put_routing(json, t, args);
    if (rs_megatron_flag(args, "multi_latent_attention")) {
        put_latent_attention(json, args);
        return;
    }
    rs_json_put_bool(json, "use_qk_norm", t->of[QK_NORM] == 1);
    rs_json_put_real(json, "partial_rotary_factor", argument_or(args, "rotary_percent", 1));
}

static void put_arithmetic(rs_json_writer *json, const traits *t, const rs_py *args) {
    rs_json_put_bool(json, "attention_bias",
                     t->of[is_like_deepseek(args) ? QKV_BIAS : MLP_BIAS] == 1);
    rs_json_put_bool(json, "mlp_bias", t->of[MLP_BIAS] == 1);
    rs_json_put_string(json, "hidden_act", "silu");
    rs_json_put_real(json, "rms_norm_eps", known_or(t->of[EPSILON], 1e-5));
    rs_json_put_real(json, "rope_theta", known_or(t->of[ROPE_BASE], 10000));
    rs_json_put_bool(json, "tie_word_embeddings", t->of[UNTIED] != 1);
    if (t->of[WINDOW] > 0)
        put_size(json, "sliding_window", t->of[WINDOW]);
    if (t->of[WINDOW] > 0 && rs_starts_with(type_of(t, args).name, "qwen")) {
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

rs_status rs_megatron_make_config(rs_megatron_reader *r) {
    traits t = rs_megatron_traits_of_arguments(r->args);
    rs_json_writer json = {.arena = r->metadata->arena};
    json_object *config;
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "model_type", type_of(&t, r->args).name);
    rs_json_begin_array(&json, "architectures");
    rs_json_put_string(&json, NULL, type_of(&t, r->args).class);
    rs_json_end_array(&json);
    put_sizes(&json, &t, r);
    put_arithmetic(&json, &t, r->args);
    if (is_like_deepseek(r->args))
        put_deepseek(&json, &t, r->args);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&config, &json, r->err));
    r->has_made_config = true;
    return rs_metadata_adopt_config(r->metadata, config, r->options->rules_path,
                                    r->folder.source->disk, r->err);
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
