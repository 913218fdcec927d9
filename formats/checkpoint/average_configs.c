/* Whether the configs of a mean's sources describe one computation. Each is first brought to a flat
 * form that is the same for transformers 4 and 5, Paddle and Megatron. A setting that two configs
 * give differently then counts unless it is known not to, as every model has settings of its own.
 */
#include "averaging.h"

#include "checkpoint/adapter_config.h"
#include "family/adapters.h"
#include "family/model_class.h"

#include <math.h>

#define MOST_NAMED 4
#define SLIDING "sliding_attention."
#define SCALING "rope_scaling."

/* NOLINTBEGIN(bugprone-suspicious-missing-comma) */
static const char bookkeeping[] =
    /* Who saved it, and how. */
    "_* *version* *dtype* *name_or_path model_name run_* *_dir *_path step global_step epoch "
    "auto_map custom_pipelines architectures unsloth_* quantization_config tokenizer_* "
    "processor_class finetuning_task "
    /* What the tensors' names and shapes show better. */
    "*vocab_size tie_word_embeddings untied_weights num_nextn_predict_layers num_labels label2id "
    /* Training. */
    "*dropout* *pdrop *layerdrop drop_path* *init* *loss* *_coef *jitter* *_noise* mask_time_* "
    "mask_feature_* apply_spec_augment ignore_index label_smoothing problem_type freeze_* "
    "gradient_checkpointing *recompute* dpo_config *seq_length max_sequence_length *update_rate "
    /* Kernels and parallelism. */
    "*parallel_degree *parallel_size *parallel_rank *parallel_output sequence_parallel *pp_degree "
    "pretraining_tp ep_size moe_group* moe_rank moe_world_size moe_*dispatch* moe_*fusion* "
    "use_dualpipev num_empty_layers_* fuse_* fused_* use_fused_* *_fusion use_fast_* *flash* "
    "*_kernels *attn_implementation fa_version "
    /* What a call returns, and how text is generated. */
    "use_cache cache_implementation return_dict* output_attentions output_hidden_states "
    "output_router_logits output_scores *script *logits_to_keep task_specific_params do_sample "
    "temperature top_[kp] typical_p *_penalty num_beam* early_stopping m??_length *_new_tokens "
    "*no_repeat_ngram_size num_return_sequences *suppress_tokens bad_words_ids";
/* NOLINTEND(bugprone-suspicious-missing-comma) */

/* A tuned model often changes these, which leave the layers' arithmetic as it is. */
#define HARMLESS "*token_id *token_ids *token_index *max_position_embeddings"
/* If only one config gives one of these, the other's default may differ from it. */
#define ARITHMETIC                                                                                 \
    "*rope* *rotary* *eps *epsilon *window* *softcap* *multiplier *scal* *_act *activation* "      \
    "*topk* *experts_per_tok *attention_heads"

static const struct {
    const char *other;
    const char *usual;
} spellings[] = {
    {"rotary_emb_base", "rope_theta"},          {"global_rope_theta", "rope_theta"},
    {"local_rope_theta", SLIDING "rope_theta"}, {"rope_local_base_freq", SLIDING "rope_theta"},
    {"rotary_pct", "partial_rotary_factor"},    {"rope_scaling_type", "rope_type"},
    {"rope_scaling_factor", SCALING "factor"},  {"layer_norm_epsilon", "layer_norm_eps"},
    {"n_head", "num_attention_heads"},
};

/* The same for the words that are values. */
static const char *const synonyms[] = {"silu swish", "default mrope axial", "dynamic dynamic_ntk",
                                       "longrope su"};

#define LIKE_LLAMA "llama mistral qwen[23] qwen[23]_moe deepseek_v[23]"

/* What transformers takes for a setting that is left out. The first row that fits counts. */
static const struct {
    const char *model_types;
    const char *keys;
    const char *value; /* as JSON */
} defaults[] = {
    {LIKE_LLAMA " gemma gemma2 phi3 gpt_neox falcon", "rope_theta", "10000"},
    {"mixtral gemma3_text", "rope_theta", "1000000"},
    {"gemma3_text", SLIDING "rope_theta", "10000"},
    {LIKE_LLAMA " gemma gemma2 gemma3_text", "rms_norm_eps", "1e-06"},
    {"mixtral phi3", "rms_norm_eps", "1e-05"},
    {LIKE_LLAMA " mixtral phi3", "hidden_act", "\"silu\""},
    {"mistral gemma2 gemma3_text qwen[23] qwen[23]_moe", "sliding_window", "4096"},
    {"mixtral phi3", "sliding_window", "null"},
    {"qwen[23] qwen[23]_moe", "use_sliding_window", "false"},
    {"phi3", "partial_rotary_factor", "1"},
    {"gemma3_text", "attn_logit_softcapping final_logit_softcapping", "null"},
    {"qwen2_vl* qwen2_5_vl* qwen3_vl*", "vision_config.rope_theta", "10000"},
    {"*", "rope_type *.rope_type", "\"default\""},
    {"*", SCALING "beta_fast", "32"},
    {"*", SCALING "beta_slow", "1"},
    {"*", SCALING "truncate", "true"},
    {"*", "alibi use_long_sequence_strategies use_bidirectional_attention", "false"},
};

/* ---- The flat form: one object, with dots in the keys of what was nested. ---- */

/* transformers 5 has all of RoPE in one object, or one for each kind of layer. */
static rs_status flatten_rope(rs_json_writer *flat, const json_object *rope, const char *prefix,
                              rs_error *err) {
    RS_JSON_EACH (member, rope) {
        const char *key = rs_same(member.key, "type") ? "rope_type" : member.key;
        bool is_nested = json_object_is_type(member.value, json_type_object);
        bool is_general = rs_matches_any("rope_type rope_theta partial_rotary_factor", key, 0);
        if (!member.value || (key != member.key && rs_json_get(rope, "rope_type")))
            continue;
        if (rs_same(key, "full_attention"))
            key = prefix;
        else
            RS_TRY(rs_arena_printf(&key, flat->arena, err, "%s%s%s%s", prefix,
                                   is_nested || is_general ? "" : SCALING, key,
                                   is_nested ? "." : ""));
        if (is_nested)
            RS_TRY(flatten_rope(flat, member.value, key, err));
        else
            rs_json_put_value(flat, key, member.value);
    }
    return RS_OK;
}

static bool says_nothing(const json_object *config, rs_json_member member, const char *prefix) {
    const char *word = rs_json_string(member.value);
    if (!member.value)
        return !rs_matches_any(RS_NULLABLE_SETTINGS, member.key, 0);
    if (rs_same(member.key, "rope_scaling_factor"))
        return !rs_json_get(config, "rope_scaling_type");
    return rs_matches_any(bookkeeping, member.key, 0) || (word && rs_starts_with(word, "LABEL_")) ||
           (prefix[0] && rs_same(member.key, "model_type"));
}

/* A later member replaces an earlier one, so these come in transformers' order of precedence. The
 * language model's settings are at the top in one version, and in text_config in the next. */
static rs_status flatten(rs_json_writer *flat, const json_object *config, const char *prefix,
                         rs_error *err) {
    RS_JSON_EACH (member, config) {
        const char *key = member.key;
        bool is_nested = json_object_is_type(member.value, json_type_object);
        if (says_nothing(config, member, prefix) ||
            (is_nested && rs_matches_any("rope_parameters rope_scaling text_config", key, 0)))
            continue;
        for (size_t i = 0; i < RS_COUNT(spellings); i++)
            key = rs_same(key, spellings[i].other) ? spellings[i].usual : key;
        RS_TRY(
            rs_arena_printf(&key, flat->arena, err, "%s%s%s", prefix, key, is_nested ? "." : ""));
        if (is_nested)
            RS_TRY(flatten(flat, member.value, key, err));
        else
            rs_json_put_value(flat, key, member.value);
    }
    const json_object *scaling = rs_json_get(config, "rope_scaling");
    const json_object *text = rs_json_get(config, "text_config");
    RS_TRY(flatten_rope(flat, rs_json_get(config, "rope_parameters"), prefix, err));
    RS_TRY(flatten_rope(flat, scaling, prefix, err));
    return text ? flatten(flat, text, prefix, err) : RS_OK;
}

typedef struct settings {
    const rs_metadata *source;
    const char *type; /* of the language model */
    json_object *flat;
} settings;

/* NULL if it is not known. */
static const char *default_of(const settings *own, const char *key) {
    for (size_t i = 0; i < RS_COUNT(defaults); i++)
        if (rs_matches_any(defaults[i].keys, key, 0) &&
            rs_matches_any(defaults[i].model_types, own->type, 0))
            return defaults[i].value;
    return NULL;
}

static bool has_sliding_layers(const settings *own) {
    const json_object *kinds = rs_json_get(own->flat, "layer_types");
    const json_object *is_used = rs_json_get(own->flat, "use_sliding_window");
    bool are_all_full = rs_json_length(kinds) > 0;
    for (size_t i = 0; i < rs_json_length(kinds); i++)
        are_all_full &= rs_same(rs_json_string(rs_json_at(kinds, i)), "full_attention");
    return !are_all_full &&
           (is_used ? rs_json_is_true(is_used) : !default_of(own, "use_sliding_window"));
}

static rs_status read_settings(settings *out, const rs_metadata *source, rs_arena *scratch,
                               rs_error *err) {
    const json_object *config = source->model.config;
    rs_json_writer flat = {.arena = scratch};
    *out = (settings){.source = source};
    rs_json_begin_object(&flat, NULL);
    RS_TRY(flatten(&flat, config, "", err));
    RS_TRY(rs_json_tree(&out->flat, &flat, err));
    out->type = rs_json_string(rs_json_get(out->flat, "model_type"));
    RS_TRY(rs_arena_printf(&out->type, scratch, err, "%s", out->type ? out->type : ""));
    if (rs_json_get(config, "model_type"))
        rs_json_put_value(&flat, "model_type", rs_json_get(config, "model_type"));
    if (!has_sliding_layers(out)) {
        rs_json_put_value(&flat, "sliding_window", NULL);
        json_object_object_del(out->flat, "max_window_layers");
    }
    json_object_object_del(out->flat, "use_sliding_window");
    rs_json_end_object(&flat);
    return rs_json_tree(&out->flat, &flat, err);
}

/* ---- Comparing. ---- */

static bool is_number(const json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

/* Numbers may have passed through fp32. */
static bool are_equal(const json_object *a, const json_object *b) {
    if (is_number(a) && is_number(b)) {
        double ours = json_object_get_double(a);
        double theirs = json_object_get_double(b);
        return ours == theirs || fabs(ours - theirs) < 1e-7 * fmin(fabs(ours), fabs(theirs));
    }
    for (size_t i = 0; i < RS_COUNT(synonyms) && rs_json_string(a) && rs_json_string(b); i++)
        if (rs_list_has(synonyms[i], ' ', rs_json_string(a)) &&
            rs_list_has(synonyms[i], ' ', rs_json_string(b)))
            return true;
    bool are_alike = rs_json_length(a) > 0 && rs_json_length(a) == rs_json_length(b);
    for (size_t i = 0; are_alike && i < rs_json_length(a); i++)
        are_alike = are_equal(rs_json_at(a, i), rs_json_at(b, i));
    RS_JSON_EACH (member, a) {
        are_alike = json_object_is_type(b, json_type_object) &&
                    json_object_object_length(a) == json_object_object_length(b) &&
                    are_equal(member.value, rs_json_get(b, member.key));
        if (!are_alike)
            break;
    }
    return are_alike || json_object_equal((json_object *)a, (json_object *)b);
}

typedef struct differences {
    rs_names harmless; /* keys, as is the next */
    rs_names unknown;
    rs_arena *scratch;
    rs_error *err;
} differences;

static rs_status add_key(rs_names *keys, const char *key, differences *c) {
    RS_EACH (known, *keys)
        if (rs_same(*known, key))
            return RS_OK;
    RS_PUSH(*keys, key, c->scratch, c->err);
    return RS_OK;
}

static rs_status refuse(const char *key, const rs_metadata *a, const json_object *ours,
                        const rs_metadata *b, const json_object *theirs, differences *c) {
    rs_text values[2] = {{.arena = c->scratch}, {.arena = c->scratch}};
    rs_json_put_value(&(rs_json_writer){.text = &values[0]}, NULL, ours);
    rs_json_put_value(&(rs_json_writer){.text = &values[1]}, NULL, theirs);
    return rs_fail(c->err, RS_EUSAGE,
                   "%s and %s are of different models, and so have no mean: their \"%s\" is %.200s "
                   "and %.200s",
                   a->path, b->path, key, rs_text_string(&values[0]), rs_text_string(&values[1]));
}

/* These kinds of RoPE take their frequencies from the longest sequence. */
static bool is_harmless(const char *key, const settings *own) {
    const char *rope = rs_json_string(rs_json_get(own->flat, "rope_type"));
    bool scales_by_length =
        rope && (rs_matches_any("dynamic* longrope su", rope, 0) ||
                 (rs_same(rope, "yarn") &&
                  !rs_json_get(own->flat, SCALING "original_max_position_embeddings")));
    return rs_matches_any(HARMLESS, key, 0) && !strstr(key, "original_") &&
           !(scales_by_length && rs_same(key, "max_position_embeddings"));
}

/* Compares what `a` states with what `b` states or implies. */
static rs_status compare(const settings *a, const settings *b, differences *c) {
    RS_JSON_EACH (member, a->flat) {
        json_object *theirs;
        if (!json_object_object_get_ex(b->flat, member.key, &theirs)) {
            const char *text = default_of(b, member.key);
            if (!text && member.value && rs_matches_any(ARITHMETIC, member.key, 0))
                RS_TRY(add_key(&c->unknown, member.key, c));
            if (!text)
                continue;
            RS_TRY(rs_arena_printf(&text, c->scratch, c->err, "[%s]", text));
            RS_TRY(rs_json_parse_container(&theirs, text, strlen(text), c->scratch, c->err));
            theirs = rs_json_at(theirs, 0);
        }
        if (are_equal(member.value, theirs))
            continue;
        if (!is_harmless(member.key, a))
            return refuse(member.key, a->source, member.value, b->source, theirs, c);
        RS_TRY(add_key(&c->harmless, member.key, c));
    }
    return RS_OK;
}

/* Classifiers of sequences and of tokens have the same tensors. */
static rs_status compare_models(const settings *a, const settings *b, differences *c) {
    const json_object *ours = a->source->model.config;
    const json_object *theirs = b->source->model.config;
    rs_status status = compare(a, b, c);
    if (status == RS_OK)
        status = compare(b, a, c);
    if (status == RS_OK && rs_config_lacks_language_head(ours) &&
        rs_config_lacks_language_head(theirs) && rs_config_head(ours) != rs_config_head(theirs))
        status = refuse("architectures", a->source, rs_json_get(ours, "architectures"), b->source,
                        rs_json_get(theirs, "architectures"), c);
    if (status == RS_EUSAGE)
        return rs_advise(c->err, ". To average them all the same, give the config.json that the "
                                 "mean is to have as --config");
    return status;
}

rs_status rs_configs_compute_alike(bool *out, const rs_metadata *a, const rs_metadata *b,
                                   rs_arena *scratch, rs_error *err) {
    differences c = {.scratch = scratch, .err = err};
    settings ours;
    settings theirs;
    RS_TRY(read_settings(&ours, a, scratch, err));
    RS_TRY(read_settings(&theirs, b, scratch, err));
    rs_status status = compare_models(&ours, &theirs, &c);
    *out = status == RS_OK && c.unknown.count == 0;
    return status == RS_EUSAGE ? RS_OK : status;
}

/* ---- Adapters. Their ranks and layers show in the tensors. ---- */

/* NULL for one that is off. Paddle calls use_rslora rslora, and says "pissa": true. */
static const json_object *adapter_setting(const json_object *config, const char *key) {
    const json_object *value = rs_json_get(config, key);
    const char *word = rs_json_string(value);
    if (!value && rs_same(key, "use_rslora"))
        value = rs_json_get(config, "rslora");
    if (rs_same(key, "init_lora_weights")) /* these change the base model */
        return word && rs_matches_any("pissa* olora loftq corda lora_ga", word, 0) ? value : NULL;
    return is_number(value) || rs_json_is_true(value) || rs_json_length(value) > 0 ||
                   rs_json_first(value).key
               ? value
               : NULL;
}

static rs_status compare_adapters(const rs_checkpoints *sources, rs_notes *notes, differences *c) {
    static const char *const keys[] = {"lora_alpha",
                                       "alpha_pattern",
                                       "use_rslora",
                                       "init_lora_weights",
                                       "pissa",
                                       "layer_replication",
                                       "trainable_token_indices",
                                       "alora_invocation_tokens"};
    const rs_metadata *first = NULL;
    json_object *ours = NULL;
    const char *base = NULL;
    bool are_all_known = true;
    RS_EACH (source, *sources) {
        json_object *theirs;
        RS_TRY(rs_adapter_config_find(&theirs, *source, c->err));
        are_all_known &= theirs != NULL;
        if (!theirs)
            continue;
        first = first ? first : *source;
        ours = ours ? ours : theirs;
        for (size_t i = 0; i < RS_COUNT(keys); i++) {
            const json_object *values[] = {adapter_setting(ours, keys[i]),
                                           adapter_setting(theirs, keys[i])};
            if (!are_equal(values[0], values[1]) &&
                refuse(keys[i], first, values[0], *source, values[1], c) != RS_OK)
                return rs_advise(c->err, ". Give --base, which merges each with its own settings");
        }
        const char *own = rs_json_string(rs_json_get(theirs, "base_model_name_or_path"));
        if (base && own && !rs_same(base, own))
            RS_TRY(rs_note_action(notes, c->err, "check that %s, which %s tunes, is the model %s",
                                  own, (*source)->path, base));
        base = base ? base : own;
    }
    return first && !are_all_known ? add_key(&c->unknown, "lora_alpha", c) : RS_OK;
}

static rs_status list_keys(const char **out, const rs_names *keys, differences *c) {
    rs_text text = {.arena = c->scratch};
    for (size_t i = 0; i < rs_min(keys->count, MOST_NAMED); i++)
        rs_text_printf(&text, "%s\"%s\"", i > 0 ? ", " : "", keys->items[i]);
    if (keys->count > MOST_NAMED)
        rs_text_printf(&text, " and %zu more", keys->count - MOST_NAMED);
    *out = text.bytes;
    return rs_text_check(&text, c->err);
}

rs_status rs_average_check_configs(const rs_checkpoints *sources, rs_notes *notes,
                                   rs_arena *scratch, rs_error *err) {
    const rs_metadata *first = sources->items[0];
    differences c = {.scratch = scratch, .err = err};
    RS_ARRAY(settings) distinct = {0};
    const char *list;
    /* In pairs, since the first may leave out a setting in which two others differ. */
    RS_EACH (source, *sources) {
        settings own;
        bool is_new = (*source)->model.config != NULL;
        RS_EACH (other, distinct)
            is_new &= !json_object_equal(other->source->model.config, (*source)->model.config);
        if (!is_new)
            continue;
        RS_TRY(read_settings(&own, *source, scratch, err));
        RS_EACH (other, distinct)
            RS_TRY(compare_models(other, &own, &c));
        RS_PUSH(distinct, own, scratch, err);
    }
    if (rs_model_first_tuning(&first->model))
        RS_TRY(compare_adapters(sources, notes, &c));
    RS_TRY(list_keys(&list, &c.harmless, &c));
    if (list)
        RS_TRY(rs_note(notes, err, "the configs differ in %s, and the mean has that of %s", list,
                       first->path));
    RS_TRY(list_keys(&list, &c.unknown, &c));
    if (!list)
        return RS_OK;
    return rs_note_action(notes, err,
                          "check that the sources agree in %s, which only some of their configs "
                          "state; the mean has the config of %s",
                          list, first->path);
}
