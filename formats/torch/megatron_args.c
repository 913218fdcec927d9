/* What Megatron's common state says of the model, the job and the run. */
#include "megatron.h"

#define TRAIN_STATE "train_state.pt"

/* Arguments under which the tensors are not those of the built-in families, or mean otherwise. */
static const char *const foreign_conventions[] = {
    "rotary_interleaved",    "layernorm_zero_centered_gamma", "apply_layernorm_1p",
    "attention_output_gate", "multi_latent_attention",        "moe_mlp_glu_interleave_size",
};

/* Those that change what the model computes, in ways that are not translated into a config. */
static const char *const untranslated[] = {
    "window_size",
    "rotary_seq_len_interpolation_factor",
    "no_rope_freq",
    "qk_l2_norm",
    "mtp_num_layers",
    "apply_residual_connection_post_layernorm",
    "use_mup",
    "moe_shared_expert_intermediate_size",
    "moe_router_enable_expert_bias",
    "moe_router_topk_scaling_factor",
    "moe_router_group_topk",
    "activation_func_clamp_value",
    "softmax_scale",
};

int64_t rs_megatron_integer(const rs_megatron_reader *r, const char *key, int64_t otherwise) {
    rs_py_integer(&otherwise, rs_py_get(r->args, key));
    return otherwise;
}

bool rs_megatron_flag(const rs_megatron_reader *r, const char *key) {
    const rs_py *value = rs_py_get(r->args, key);
    bool is_number = value && (value->kind == RS_PY_BOOL || value->kind == RS_PY_INT);
    return is_number ? rs_py_is_true(value) : !rs_py_is_none(value);
}

static double real_argument(const rs_megatron_reader *r, const char *key, double otherwise) {
    rs_py_real(&otherwise, rs_py_get(r->args, key));
    return otherwise;
}

static bool says(const rs_megatron_reader *r, const char *key, const char *word) {
    return rs_same(rs_py_string(rs_py_get(r->args, key)), word);
}

static const char *first_flag(const rs_megatron_reader *r, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (rs_megatron_flag(r, keys[i]))
            return keys[i];
    return NULL;
}

/* The argument that keeps the model from being of the Llama shape, or NULL. */
static const char *unusual_argument(const rs_megatron_reader *r) {
    if (!rs_megatron_flag(r, "swiglu"))
        return "swiglu";
    if (!says(r, "normalization", "RMSNorm"))
        return "normalization";
    if (!says(r, "position_embedding_type", "rope"))
        return "position_embedding_type";
    if (real_argument(r, "rotary_percent", 1) != 1)
        return "rotary_percent";
    if (rs_megatron_flag(r, "num_experts") && says(r, "moe_router_score_function", "sigmoid"))
        return "moe_router_score_function";
    if (rs_megatron_flag(r, "num_experts") && !rs_megatron_flag(r, "qk_layernorm") &&
        rs_megatron_flag(r, "moe_router_pre_softmax")) /* Mixtral always normalises its top k */
        return "moe_router_pre_softmax";
    return first_flag(r, untranslated, RS_COUNT(untranslated));
}

static void put_type(rs_json_writer *json, const rs_megatron_reader *r) {
    bool has_experts = rs_megatron_flag(r, "num_experts");
    bool has_bias = rs_megatron_flag(r, "add_bias_linear");
    const char *type[2] = {"llama", "LlamaForCausalLM"};
    if (rs_megatron_flag(r, "qk_layernorm")) {
        type[0] = has_experts ? "qwen3_moe" : "qwen3";
        type[1] = has_experts ? "Qwen3MoeForCausalLM" : "Qwen3ForCausalLM";
    } else if (has_experts) {
        type[0] = "mixtral";
        type[1] = "MixtralForCausalLM";
    } else if (rs_megatron_flag(r, "add_qkv_bias") && !has_bias) {
        type[0] = "qwen2";
        type[1] = "Qwen2ForCausalLM";
    }
    rs_json_put_string(json, "model_type", type[0]);
    rs_json_begin_array(json, "architectures");
    rs_json_put_string(json, NULL, type[1]);
    rs_json_end_array(json);
    rs_json_put_bool(json, "attention_bias", has_bias);
    rs_json_put_bool(json, "mlp_bias", has_bias);
}

static void put_sizes(rs_json_writer *json, const rs_megatron_reader *r) {
    int64_t hidden = rs_megatron_integer(r, "hidden_size", 0);
    int64_t heads = rs_megatron_integer(r, "num_attention_heads", 0);
    int64_t ffn = rs_megatron_integer(r, "ffn_hidden_size", 0);
    int64_t experts = rs_megatron_integer(r, "num_experts", 0);
    int64_t expert_ffn = rs_megatron_integer(r, "moe_ffn_hidden_size", ffn);
    bool is_qwen3 = rs_megatron_flag(r, "qk_layernorm");
    rs_json_put_integer(
        json, "vocab_size",
        rs_megatron_integer(r, "vocab_size", rs_megatron_integer(r, "padded_vocab_size", 0)));
    rs_json_put_integer(json, "hidden_size", hidden);
    rs_json_put_integer(json, "intermediate_size", experts && !is_qwen3 ? expert_ffn : ffn);
    rs_json_put_integer(json, "num_hidden_layers", rs_megatron_integer(r, "num_layers", 0));
    rs_json_put_integer(json, "num_attention_heads", heads);
    rs_json_put_integer(json, "num_key_value_heads",
                        rs_megatron_flag(r, "group_query_attention")
                            ? rs_megatron_integer(r, "num_query_groups", heads)
                            : heads);
    rs_json_put_integer(json, "head_dim",
                        rs_megatron_integer(r, "kv_channels", heads > 0 ? hidden / heads : 0));
    rs_json_put_integer(json, "max_position_embeddings",
                        rs_megatron_integer(r, "max_position_embeddings", 0));
    if (experts == 0)
        return;
    rs_json_put_integer(json, is_qwen3 ? "num_experts" : "num_local_experts", experts);
    rs_json_put_integer(json, "num_experts_per_tok", rs_megatron_integer(r, "moe_router_topk", 2));
    if (is_qwen3) {
        rs_json_put_integer(json, "moe_intermediate_size", expert_ffn);
        rs_json_put_bool(json, "norm_topk_prob", !rs_megatron_flag(r, "moe_router_pre_softmax"));
    }
}

/* Megatron fixes all of Llama 3's scaling but its factor. */
static void put_arithmetic(rs_json_writer *json, const rs_megatron_reader *r) {
    rs_json_put_string(json, "hidden_act", "silu");
    rs_json_put_real(json, "rms_norm_eps",
                     real_argument(r, "layernorm_epsilon", real_argument(r, "norm_epsilon", 1e-5)));
    rs_json_put_real(json, "rope_theta", real_argument(r, "rotary_base", 10000));
    rs_json_put_bool(json, "tie_word_embeddings",
                     !rs_megatron_flag(r, "untie_embeddings_and_output_weights"));
    if (!rs_megatron_flag(r, "use_rope_scaling"))
        return;
    rs_json_begin_object(json, "rope_scaling");
    rs_json_put_string(json, "rope_type", "llama3");
    rs_json_put_real(json, "factor", real_argument(r, "rope_scaling_factor", 8));
    rs_json_put_real(json, "low_freq_factor", 1);
    rs_json_put_real(json, "high_freq_factor", 4);
    rs_json_put_integer(json, "original_max_position_embeddings", 8192);
    rs_json_end_object(json);
}

static rs_status make_config(rs_megatron_reader *r) {
    const rs_source *source = r->folder.source;
    rs_catalog *catalog = r->catalog;
    rs_text text = {.arena = r->scratch};
    rs_json_writer json = {.text = &text};
    json_object *config;
    rs_json_begin_object(&json, NULL);
    put_type(&json, r);
    put_sizes(&json, r);
    put_arithmetic(&json, r);
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, r->err));
    RS_TRY(rs_json_parse(&config, text.bytes, text.size, catalog->arena, r->err));
    if (!rs_megatron_flag(r, "vocab_size"))
        RS_TRY(
            rs_note(catalog, r->err,
                    "the arguments give only the padded vocabulary; --config gives the true one"));
    return rs_catalog_adopt_config(catalog, config, source->options->rules_path, source->disk,
                                   r->err);
}

static rs_status describe_model(rs_megatron_reader *r) {
    const char *foreign = first_flag(r, foreign_conventions, RS_COUNT(foreign_conventions));
    const char *unusual = foreign ? foreign : unusual_argument(r);
    if (foreign && r->catalog->model.family && !r->folder.source->options->rules_path)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: the job had %s, so its tensors do not mean what those of family %s do",
                       r->catalog->path, foreign, r->catalog->model.family->name);
    if (r->catalog->model.config)
        return RS_OK;
    if (!unusual)
        return make_config(r);
    return rs_note(
        r->catalog, r->err,
        "the job's %s is not that of a built-in family, so the tensors are taken as they "
        "are; --config and --rules describe the model",
        unusual);
}

static int degree(const rs_megatron_reader *r, const char *key) {
    return (int)rs_min(rs_megatron_integer(r, key, 1), RS_MAX_DEGREE + 1);
}

rs_status rs_megatron_read_args(rs_megatron_reader *r) {
    double version = 0;
    rs_py_real(&version, rs_py_get(r->state, "checkpoint_version"));
    if (version < 2)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has checkpoint_version %g, and those below 2.0 order attention heads "
                       "differently",
                       r->common.file->path, version);
    r->args = rs_py_get(r->state, "args");
    r->job = r->catalog->layout.topology;
    r->catalog->layout.topology = rs_single_rank;
    if (rs_py_is_none(r->args))
        return RS_OK;
    r->job = rs_single_rank;
    r->job.tp = degree(r, "tensor_model_parallel_size");
    r->job.pp = degree(r, "pipeline_model_parallel_size");
    r->job.vpp = degree(r, "virtual_pipeline_model_parallel_size");
    r->job.ep = degree(r, "expert_model_parallel_size");
    r->job.dp = degree(r, "data_parallel_size");
    if (rs_topology_check(&r->job, r->err) != RS_OK) {
        r->err->status = RS_ECORRUPT;
        return rs_wrap(r->err, "%s", r->common.file->path);
    }
    return describe_model(r);
}

/* ---- Views. ---- */

rs_status rs_megatron_sight(rs_megatron_reader *r, const char *name, const rs_shape *shape,
                            const char *path) {
    if (rs_map_get(&r->sighted, name) != RS_NONE)
        return RS_OK;
    rs_sighting seen = {name, .has_shape = shape != NULL, .path = path};
    if (shape)
        seen.shape = *shape;
    RS_TRY(rs_map_put(&r->sighted, name, r->sightings.count, r->scratch, r->err));
    RS_PUSH(r->sightings, seen, r->scratch, r->err);
    return RS_OK;
}

rs_status rs_megatron_bind(rs_megatron_reader *r) {
    rs_catalog *catalog = r->catalog;
    RS_TRY(rs_bind(catalog, RS_MEGATRON, &r->sightings, r->err));
    if (!catalog->model.family)
        return RS_OK;
    return rs_recipes_make(&r->recipes, &catalog->model, &catalog->layout, r->scratch, r->err);
}

rs_status rs_megatron_view(size_t *view, const rs_megatron_reader *r, const char *name) {
    size_t index = rs_map_get(&r->sighted, name);
    *view = index == RS_NONE ? RS_NONE : r->sightings.items[index].view;
    if (*view != RS_NONE)
        return RS_OK;
    return rs_fail(r->err, RS_ECORRUPT, "%s has state for '%s', but no such weight",
                   r->catalog->path, name);
}

/* ---- The run. ---- */

static bool has_decay(const rs_py *group) {
    double factor = 1;
    rs_py_real(&factor, rs_py_get(group, "wd_mult"));
    return factor != 0;
}

static rs_status put_group(rs_json_writer *json, rs_megatron_reader *r,
                           const rs_torch_archive *archive, const rs_py *group, bool decays) {
    const rs_model *model = &r->catalog->model;
    rs_json_begin_object(json, NULL);
    RS_TRY(rs_torch_put_settings(json, r->catalog, archive, group, r->err));
    rs_json_begin_array(json, "params");
    RS_EACH (param, model->params)
        if (rs_param_is_trained(param) && (param->shape.ndim > 1) == decays)
            rs_json_put_string(json, NULL, param->name);
    rs_json_end_array(json);
    rs_json_end_object(json);
    return RS_OK;
}

static bool differ_in(const rs_py *a, const rs_py *b, const char *key) {
    double values[2] = {0, 0};
    rs_py_real(&values[0], rs_py_get(a, key));
    rs_py_real(&values[1], rs_py_get(b, key));
    return values[0] != values[1];
}

/* The groups list no parameters, so they get them by Megatron's rule, in the model's order. */
rs_status rs_megatron_read_groups(rs_megatron_reader *r, const rs_torch_archive *archive,
                                  const rs_py *optimizer) {
    const rs_py *groups = rs_py_get(optimizer, "param_groups");
    const rs_py *by_decay[2] = {NULL, NULL};
    const rs_py *step = rs_py_get(rs_py_get(optimizer, "state"), "common_step");
    bool has_more = false;
    for (size_t i = 0; i < rs_py_length(groups); i++) {
        const rs_py *group = rs_py_at(groups, i);
        const rs_py **first = &by_decay[has_decay(group)];
        *first = *first ? *first : group;
        has_more |= differ_in(*first, group, "lr") || differ_in(*first, group, "weight_decay");
        step = rs_py_is_none(step) ? rs_py_get(group, "step") : step;
    }
    if (!rs_py_is_none(step) && r->step == RS_UNKNOWN) /* each parameter's own count comes first */
        RS_TRY(rs_torch_agree_on_step(&r->step, r->catalog, archive, step, r->err));
    if (!by_decay[true] || r->has_groups)
        return RS_OK;
    r->has_groups = true;
    if (has_more)
        RS_TRY(rs_note(r->catalog, r->err,
                       "the job has more parameter groups than the usual two; all parameters get "
                       "the settings of the first with, or the first without, weight decay"));
    rs_text text = {.arena = r->scratch};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_json_begin_array(&json, "groups");
    RS_TRY(put_group(&json, r, archive, by_decay[true], true));
    RS_TRY(put_group(&json, r, archive, by_decay[by_decay[false] == NULL], false));
    rs_json_end_array(&json);
    rs_json_end_object(&json);
    return rs_torch_adopt_groups(r->catalog, &text, r->err);
}

static rs_status read_train_state(rs_json_writer *own, rs_megatron_reader *r) {
    static const char *const counts[] = {"skipped_train_samples", "consumed_valid_samples"};
    rs_torch_archive archive = r->common;
    const rs_py *holder = r->args;
    if (rs_step_folder_find(&r->folder, TRAIN_STATE)) {
        RS_TRY(rs_step_folder_load(&archive, &r->folder, TRAIN_STATE, r->scratch, r->err));
        holder = archive.root;
    }
    const char *key = "consumed_train_samples";
    if (rs_py_get(holder, key))
        RS_TRY(rs_torch_count(&r->catalog->run.consumed_samples, &archive, rs_py_get(holder, key),
                              key, r->err));
    for (size_t i = 0; i < RS_COUNT(counts); i++) {
        int64_t count = 0;
        if (rs_py_get(holder, counts[i]))
            RS_TRY(
                rs_torch_count(&count, &archive, rs_py_get(holder, counts[i]), counts[i], r->err));
        rs_json_put_integer(own, counts[i], count);
    }
    return RS_OK;
}

static rs_status keep_plain(rs_json_writer *own, rs_megatron_reader *r, const rs_py *holder,
                            const char *key) {
    if (rs_py_is_none(rs_py_get(holder, key)))
        return RS_OK;
    return rs_torch_put_plain(own, key, r->catalog, &r->common, rs_py_get(holder, key), r->err);
}

rs_status rs_megatron_read_run(rs_megatron_reader *r) {
    rs_run_state *run = &r->catalog->run;
    rs_text text = {.arena = r->scratch};
    rs_json_writer own = {.text = &text};
    const json_object *recorded = rs_json_get(run->by_format, RS_MEGATRON);
    int64_t iteration = RS_UNKNOWN;
    int64_t multiple = 0;
    rs_py_integer(&iteration, rs_py_get(r->state, "iteration"));
    rs_json_integer(&multiple, rs_json_get(recorded, "vocabulary_multiple"));
    if (r->step != RS_UNKNOWN || iteration > 0)
        run->step = r->step != RS_UNKNOWN ? r->step : iteration;
    run->seed = rs_megatron_integer(r, "seed", run->seed);
    rs_json_begin_object(&own, NULL);
    rs_json_put_integer(&own, "uncounted_steps",
                        run->step >= 0 && iteration > run->step ? iteration - run->step : 0);
    rs_json_put_integer(&own, "vocabulary_multiple",
                        rs_megatron_integer(r, "make_vocab_size_divisible_by", multiple));
    RS_TRY(read_train_state(&own, r));
    RS_TRY(keep_plain(&own, r, r->state, "opt_param_scheduler"));
    RS_TRY(keep_plain(&own, r, r->state, "num_floating_point_operations_so_far"));
    rs_json_end_object(&own);
    if (!rs_py_is_none(r->args))
        RS_TRY(rs_note(r->catalog, r->err,
                       "dropped the job's arguments, its random states and any loss scale"));
    return rs_torch_keep_own(r->catalog, &text, r->err);
}
