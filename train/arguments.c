/* What the trainer makes of PaddleNLP's and PaddleFormers' arguments. A key sets an option, or is
 * replaced by --data, or is known not to change what is trained, or is refused. */
#include "options.h"

#include "base/suggestion.h"
#include "checkpoint/job.h"
#include "paddle/job_file.h"

/* Patterns, with spaces between them. */
static const char *const ignored_keys[] = {
    /* Comments, logs and evaluation. */
    "_*comment* comment* log_* logging_* *_logging_interval moe_logging report_to run_name wandb_* "
    "disable_tqdm skip_memory_metrics metrics_output_path count_trained_tokens profile* benchmark "
    "internal_medicine_* do_eval do_predict do_export eval_* evaluation_strategy *_full_eval "
    "per_device_eval_batch_size prediction_loss_only minimum_eval_times max_evaluate_steps "
    "test_iters metric_for_best_model greater_is_better save_generation_output label_names "
    "timer estimation_output_file max_estimate_samples",
    /* How the same tokens are fetched and padded. --steps overrides the epochs, as in Paddle. */
    "data_impl data_cache share_folder skip_warmup lazy lazy_data_processing "
    "dataloader_num_workers prefetch_factor distributed_dataloader remove_unused_columns "
    "padding_free pad_to_* pp_need_data* num_train_epochs *_token_id",
    /* How Paddle stores and fetches. */
    "overwrite_output_dir output_signal_dir *_sharded_model unified_checkpoint* "
    "*_checkpoint_format ckpt_quant_stage ignore_save_lr_and_optim save_on_each_node "
    "save_tokenizer save_rng_states save_last_step save_to_hf save_hf_total_limit "
    "save_hf_memory_* convert_from_hf "
    "load_via_cpu force_reshard_pp ordered_save_group_size optim_shard_num "
    "enable_zero_cost_checkpoint zcc_workers_num zcc_pipeline_* zcc_ema_interval online_merge_ema "
    "load_from_hf pdc_* download_hub *aistudio* save_sharding_stage1_*",
    /* Kernels and memory. */
    "use_flash_att* use_fused_* use_fast_* use_mem_eff_attn use_sparse_* use_attn_mask_* "
    "flash_mask fa_version *attn_impl* fuse_* enable_linear_fused_grad_add use_recompute* "
    "recompute_* refined_recompute no_recompute_layers pp_recompute_interval offload_* "
    "tensorwise_offload_* sharding_offload_* flatten_param_grads pre_alloc_memory gc_interval "
    "use_cache to_static amp_custom_*_list scale_loss deterministic_mode loss_subbatch_seq*",
    /* How ranks exchange the same sums. */
    "local_rank ddp_* hybrid_parallel_topo_order sequence_parallel tensor_parallel_output "
    "sharding_parallel_mesh_dimension split_inputs_sequence_dim cp_* enable_auto_parallel "
    "use_intermediate_api pp_seg_method *overlap* *p2p* *tensor_fusion *_async_* *_sync_param "
    "*_sync_moment sync_grad mp_* *allreduce_avg* stage1_reduce_avg partial_send_recv "
    "clear_every_step_cache variable_seq_lengths split_backward split_norm_comm nccl_* moe_group "
    "use_dualpipev best_unbalanced_scheduler replace_with_* reorder_pipeline_priority "
    "gradient_sync_after_accumulate sharding_comm_group_call_opt",
    /* Settings of what is refused once it is switched on. */
    "lr_end power decay_function lora_rank lora_alpha vera_rank lokr_dim num_prefix_tokens muon_* "
    "neftune_noise_alpha ssa_group_size_ratio weight_blocksize weight_double_quant_block_size "
    "binpacking greedy_intokens buffer_size packing_interval truncation_strategy",
};

/* Which files Paddle reads, and how it mixes them. --data, which every run must give, is the
 * user's own answer to both. */
#define DATA_SET_KEYS                                                                              \
    "input_dir dataset_* train_dataset_* task_name mix_strategy num_samples_each_epoch"
#define TOKENIZER_KEYS "tokenizer_name*"

/* --data does not say how tokens become samples. The trainer does what Paddle does with these on:
 * it joins all documents, cuts them into whole samples, and takes the loss of every token. */
#define PACKING_KEYS "packing truncate_packing autoregressive"
/* These make samples of prompts and answers, and leave the prompts out of the loss. */
#define PROMPT_KEYS "src_length max_prompt_len *template* encode_one_turn *zero_padding"

/* What the trainer does not have, and so may be off. */
static const char *const off_keys[] = {
    /* Adapters, and other ways to train less than all weights. */
    "lora lora_path lora_use_mixer use_quick_lora use_mora rslora rslora_plus pissa vera lokr "
    "lokr_path reft prefix_tuning prefix_path freeze_config freeze_training train_moe_only "
    "train_mtp_only",
    /* Other number types. */
    "fp16 fp8 use_fp8* use_lowprecision_moment do_ptq do_qat do_gptq do_awq do_compress "
    "load_quant_model weight_quantize_algo weight_double_quant quantization smooth shift auto_clip",
    /* Other losses and models. */
    "neftune label_smoothing use_ssa use_long_sequence_strategies use_pose_convert "
    "num_nextn_predict_layers mtp_num_layers mtp_distillation_loss moe_use_aux_free "
    "moe_router_bias_update_rate moe_router_force_load_balancing moe_expert_capacity_factor "
    "moe_dropout_prob moe_orthogonal_loss_lambda moe_gate_lr_ratio moe_use_hard_gate "
    "moe_group_experts router_z_loss_coef token_balance_loss use_ortho_loss_callback "
    "hybrid_parallel_expert_grad_scale new_special_tokens_path",
    /* Other data, and other ways to start and to end. */
    "dataloader_drop_last ignore_data_skip skip_data_intervals sortish_sampler "
    "global_shuffle_num_examples "
    "shuffle_consecutive split_multi_turn make_offline_data load_best_model_at_end "
    "predict_with_generate autotuner_benchmark zcc_save_ema_coef zcc_ema_loss_threshold "
    "sharded_model_from_ema aoa_config resume_from_huggingface_ckpt replicate_saved_into_local "
    "load_sharded_model_remap_parameter_name auto_parallel_* custom_register_path "
    "copy_custom_file_list",
    /* Saves beside those of save_steps. */
    "save_hf_steps flash_device_save_steps",
    /* Kernels and ranks. */
    "no_cuda *_parallel_config tensor_parallel_rank fused_linear* apply_rope_fusion "
    "eliminate_transpose moe_expert_fusion moe_subbatch_* num_empty_layers_add_in_* "
    "refined_ops_patterns job_schedule_profiler_* enable_optimizer_timer "
    "enable_global_training_logs flex_ckpt_comm_method",
};

/* These replace the config's value with any but null. */
#define CONFIG_KEYS                                                                                \
    "tie_word_embeddings use_qk_norm num_hidden_layers num_attention_heads num_key_value_heads "   \
    "intermediate_size n_routed_experts num_experts_per_tok softmax_scale *init_method"

/* PaddleFormers' Trainer gives these to the cosine schedule alone. */
#define COSINE_KEYS "min_lr num_cycles"

/* Keys with patterns of the only values that describe what the trainer does. */
static const char *const fixed_keys[][2] = {
    {"do_train", "true 1"},
    {"stage", "PT pt"},
    {"fine_tuning", "full Full"},
    {"optim", "adamw adamw_custom"},
    {"num_cycles", "0.5"},
    {"save_strategy", "steps no"},
    {"fp16_opt_level", "O1 O2"},
    {"lora_plus_scale", "1 1.0"},
    {"rope_scaling_factor", "1 1.0"},
    {"split", "*,0,0"},
    {"same_data", "true 1"},
    {"use_global_causal_attn", "true 1"},
    {"past_index", "-1"},
    {"expert_max_capacity", "4294967296"},
    {"expert_min_capacity", "1"},
    {RS_KEYS_SEQUENCE_RANKS, "-1 0 1"},
    {"expert_tensor_*", "-1 0 1"},
};

typedef struct args_reader {
    rs_train_options *options;
    const char *keys[RS_MAX_TRAIN_OPTIONS]; /* that set each option, and to what */
    const char *texts[RS_MAX_TRAIN_OPTIONS];
    const json_object *arguments;
    rs_text ignored; /* keys with commas between them */
    rs_text replaced;
    rs_arena *arena;
    rs_error *err;
} args_reader;

static bool matches_any(const char *const *lists, size_t count, const char *word) {
    for (size_t i = 0; i < count; i++)
        if (rs_matches_any(lists[i], word, 0))
            return true;
    return false;
}

/* The option that one of Paddle's keys sets, or NULL. */
static const rs_option *option_of_key(const char *key) {
    RS_EACH_TRAIN_OPTION (option)
        if (rs_matches_any(option->keys, key, 0))
            return option;
    return NULL;
}

static rs_status list_key(rs_text *list, const char *key, rs_error *err) {
    rs_text_printf(list, "%s%s", list->size ? ", " : "", key);
    return rs_text_check(list, err);
}

static bool has_value(const args_reader *r, const char *key, const char *patterns) {
    const char *text = rs_json_string(rs_json_get(r->arguments, key));
    return text && rs_matches_any(patterns, text, 0);
}

/* Of several keys for one switch, any can turn it from its default. Other keys must agree. */
static rs_status take_option(args_reader *r, const rs_option *option, const char *key,
                             const char *text) {
    size_t index = (size_t)(option - rs_train_option_table);
    bool is_unset = !text || !*text || rs_same(text, "-1");
    if (r->options->origins[index] > RS_FROM_ARGS_FILE ||
        (is_unset && (option->flags & RS_OPTION_NULLABLE)))
        return RS_OK;
    if (!text)
        return rs_fail(r->err, RS_EUSAGE, "null is no value for --%s; give one, or remove the key",
                       option->name);
    const char *const *pair = option->data;
    while (pair && *pair && !rs_same(*pair, text))
        pair += 2;
    text = pair && *pair ? pair[1] : text;
    if (!text)
        return RS_OK;
    bool differs = r->keys[index] && !rs_train_option_equals(r->options, option, text);
    if (differs && option->value)
        return rs_fail(r->err, RS_EUSAGE, "it is %s, but \"%s\" is %s; remove one, or give --%s",
                       text, r->keys[index], r->texts[index], option->name);
    if (differs &&
        !rs_train_option_equals(r->options, option, option->default_value ? "true" : "false"))
        return RS_OK;
    r->keys[index] = key;
    r->texts[index] = text;
    return rs_train_option_set(r->options, option, text, RS_FROM_ARGS_FILE, r->arena, r->err);
}

static bool is_off(json_object *value) {
    const char *text = json_object_get_string(value);
    return !text || !*text || rs_matches_any("false 0 0.0 -1", text, 0) || rs_same(text, "[ ]") ||
           rs_same(text, "{ }");
}

static rs_status refuse_key(const args_reader *r, const char *key, const char *text) {
    rs_suggestion suggestion = {.typed = key};
    const char *of_flag = NULL; /* the key to use, if a flag's name was taken for one */
    RS_EACH_TRAIN_OPTION (option) {
        const char *first;
        if (!option->keys)
            continue;
        RS_TRY(rs_arena_printf(&first, r->arena, r->err, "%.*s", (int)strcspn(option->keys, " "),
                               option->keys));
        rs_suggestion_consider(&suggestion, first);
        of_flag = rs_same(option->name, key) ? first : of_flag;
    }
    rs_error_set(r->err, RS_EUNSUPPORTED,
                 "the trainer cannot do what %.80s asks for; remove the key to train without it",
                 text ? text : "null");
    if (of_flag || suggestion.best)
        rs_error_append(r->err, ", or did you mean \"%s\"?", of_flag ? of_flag : suggestion.best);
    return RS_EUNSUPPORTED;
}

/* Paddle reads none of these keys for a data set of tokens, and none about prompts in pretraining.
 */
static rs_status take_sample_key(args_reader *r, const char *key, json_object *value) {
    bool is_of_prompts = rs_matches_any(PROMPT_KEYS, key, 0);
    if (!value || is_off(value) == is_of_prompts)
        return RS_OK;
    if (has_value(r, "dataset_type", "pretrain") ||
        (is_of_prompts && has_value(r, "stage", "PT pt")))
        return list_key(&r->ignored, key, r->err);
    return rs_fail(
        r->err, RS_EUNSUPPORTED,
        "%.80s asks for samples that are %s, but the trainer cuts --data into samples of "
        "--seq-len tokens and takes the loss of them all; remove the key to train so",
        json_object_get_string(value), is_of_prompts ? "prompts and answers" : "whole documents");
}

/* Most files repeat the model's name here, and --model then replaces both. */
static rs_status take_tokenizer(const args_reader *r, json_object *value) {
    const char *name = json_object_get_string(value);
    if (is_off(value) ||
        rs_same(name, rs_json_string(rs_json_get(r->arguments, "model_name_or_path"))))
        return RS_OK;
    return rs_arena_printf(&r->options->tokenizer, r->arena, r->err, "%s", name);
}

static rs_status take_argument(args_reader *r, const char *key, json_object *value) {
    const rs_option *option = option_of_key(key);
    const char *text = json_object_get_string(value);
    if (option)
        return take_option(r, option, key, text);
    if (strstr(key, "_parallel_config:")) /* its words choose among ways to communicate */
        return list_key(&r->ignored, key, r->err);
    if (rs_matches_any(DATA_SET_KEYS, key, 0))
        return is_off(value) ? RS_OK : list_key(&r->replaced, key, r->err);
    if (rs_matches_any(PACKING_KEYS " " PROMPT_KEYS, key, 0))
        return take_sample_key(r, key, value);
    if (rs_matches_any(TOKENIZER_KEYS, key, 0))
        return take_tokenizer(r, value);
    if (rs_same(key, "save_strategy") && rs_same(text, "epoch"))
        return rs_origin_of(r->options, &r->options->save_every) == RS_FROM_FLAG
                   ? RS_OK
                   : rs_fail(r->err, RS_EUNSUPPORTED,
                             "the trainer saves by steps and not by epochs; give --save-every");
    for (size_t i = 0; i < RS_COUNT(fixed_keys); i++)
        if (rs_matches_any(fixed_keys[i][0], key, 0))
            return !text || rs_matches_any(fixed_keys[i][1], text, 0) ? RS_OK
                                                                      : refuse_key(r, key, text);
    bool is_ignored = matches_any(ignored_keys, RS_COUNT(ignored_keys), key);
    if (is_off(value) && (is_ignored || matches_any(off_keys, RS_COUNT(off_keys), key)))
        return RS_OK;
    if (!text && rs_matches_any(CONFIG_KEYS, key, 0))
        return RS_OK;
    if (rs_same(key, "fp16"))
        return rs_origin_of(r->options, &r->options->precision) == RS_FROM_FLAG
                   ? RS_OK
                   : rs_fail(r->err, RS_EUNSUPPORTED,
                             "the trainer has no fp16; give --precision bf16");
    return is_ignored ? list_key(&r->ignored, key, r->err) : refuse_key(r, key, text);
}

static bool depends_on_others(const char *key) {
    return rs_same(key, "ignore_load_lr_and_optim") || rs_matches_any(COSINE_KEYS, key, 0);
}

/* For those keys, once the schedule and the checkpoint to resume are known. */
static rs_status take_dependent_argument(args_reader *r, const char *key, json_object *value) {
    const rs_train_options *o = r->options;
    if (!rs_matches_any(COSINE_KEYS, key, 0)) {
        if (is_off(value) || !o->resume || o->fresh_optimizer)
            return RS_OK;
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "Paddle then takes only the weights, and starts again at step 0. For that, "
                       "give the checkpoint as --model, with --no-fresh-weights and nothing to "
                       "resume. To keep its step, schedule and data, give --fresh-optimizer");
    }
    bool inherits_schedule = o->resume && rs_origin_of(o, &o->schedule) == RS_FROM_DEFAULT;
    if (inherits_schedule && rs_same(key, "min_lr") && rs_origin_of(o, &o->min_lr) != RS_FROM_FLAG)
        return rs_fail(r->err, RS_EUSAGE,
                       "it counts only with the cosine schedule, and the file names none; give "
                       "--schedule or --min-lr");
    if (inherits_schedule || o->schedule == RS_COSINE)
        return take_argument(r, key, value);
    return is_off(value) ? RS_OK : list_key(&r->ignored, key, r->err);
}

/* Keys that change what others mean. Paddle's "constant" has no warm-up, whatever its length. */
static rs_status reconcile(const args_reader *r) {
    const json_object *arguments = r->arguments;
    rs_train_options *o = r->options;
    if (has_value(r, "lr_scheduler_type", "constant") &&
        rs_origin_of(o, &o->schedule) == RS_FROM_ARGS_FILE) {
        RS_TRY(rs_train_option_set(o, option_of_key("warmup_steps"), "0", RS_FROM_ARGS_FILE,
                                   r->arena, r->err));
        RS_TRY(rs_train_option_set(o, option_of_key("warmup_ratio"), "0", RS_FROM_ARGS_FILE,
                                   r->arena, r->err));
    }
    if (!is_off(rs_json_get(arguments, "num_train_epochs")) && !o->steps && !o->evaluate)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: \"num_train_epochs\" counts epochs of Paddle's data set, which the "
                       "trainer does not read; give the run's length as --steps",
                       o->args);
    if (has_value(r, "save_strategy", "no"))
        RS_TRY(rs_train_option_set(o, option_of_key("save_steps"), "0", RS_FROM_ARGS_FILE, r->arena,
                                   r->err));
    if (rs_json_get(arguments, "lora_rank") && !rs_json_get(arguments, "lora") &&
        !rs_json_get(arguments, "fine_tuning"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: \"lora_rank\" means LoRA to PaddleFormers, and the trainer has none; "
                       "remove the key to train all weights",
                       o->args);
    if (has_value(r, "fp16_opt_level", "O1") && o->precision == RS_PRECISION_BF16 &&
        rs_origin_of(o, &o->precision) == RS_FROM_ARGS_FILE)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: \"fp16_opt_level\" is O1, but the trainer's bf16 is O2; give "
                       "--precision bf16 or fp32",
                       o->args);
    return RS_OK;
}

rs_status rs_train_options_read_arguments(rs_train_options *options, rs_arena *arena,
                                          rs_error *err) {
    args_reader r = {.options = options,
                     .ignored = {.arena = arena},
                     .replaced = {.arena = arena},
                     .arena = arena,
                     .err = err};
    rs_disk *disk;
    json_object *file;
    json_object *arguments;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    RS_TRY(rs_job_load(&file, options->args, disk, arena, err));
    RS_TRY(rs_paddle_flatten_job(&arguments, file, arena, err));
    r.arguments = arguments;
    RS_JSON_EACH (member, arguments)
        if (!depends_on_others(member.key) && take_argument(&r, member.key, member.value) != RS_OK)
            return rs_wrap(err, "%s: \"%s\"", options->args, member.key);
    RS_JSON_EACH (member, arguments)
        if (depends_on_others(member.key) &&
            take_dependent_argument(&r, member.key, member.value) != RS_OK)
            return rs_wrap(err, "%s: \"%s\"", options->args, member.key);
    RS_TRY(reconcile(&r));
    if (r.replaced.size > 0 && !options->data)
        return rs_fail(err, RS_EUSAGE,
                       "%s: the trainer does not read Paddle's data set (%s); give its tokens as "
                       "--data",
                       options->args, r.replaced.bytes);
    if (r.replaced.size > 0)
        RS_TRY(rs_add_notice(options, arena, err, "--data replaces these keys of --args: %s",
                             r.replaced.bytes));
    if (r.ignored.size == 0)
        return RS_OK;
    return rs_add_notice(options, arena, err, "keys of --args that have no effect: %s",
                         r.ignored.bytes);
}
