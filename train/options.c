/* The table of the trainer's options, and where each value came from. */
#include "options.h"

#include "paddle/job_file.h"
#include "registry/strategy_option.h"
#include "tensor/topology.h"

#include <stdarg.h>
#include <stdio.h>

#define FIELD(field, parser) .parse = (parser), .offset = offsetof(rs_train_options, field)
#define TEXT(field, name) FIELD(field, rs_parse_text), .value = (name)
#define TEXTS(field, name) FIELD(field, rs_parse_texts), .value = (name)
#define COUNT(field, min, max)                                                                     \
    FIELD(field, rs_parse_int64), .value = "N", .low = (min), .high = (max)
#define REAL(field, min, max) FIELD(field, rs_parse_real), .value = "X", .low = (min), .high = (max)
#define CHOICE(field, words) FIELD(field, rs_parse_word), .value = (words)
#define SWITCH(field) FIELD(field, rs_parse_switch), .is_negatable = true
#define DEGREE(field) COUNT(field, 1, RS_MAX_DEGREE)
#define PADDLE_VALUES(...) .data = ((const char *const[]){__VA_ARGS__, NULL})
#define PADDLE_IS_OPPOSITE                                                                         \
    PADDLE_VALUES("true", "false", "1", "false", "false", "true", "0", "true")

#define PP "pipeline_parallel_config:"
#define MAX_STEPS 0x1p31
#define MAX_BATCH 0x1p24

const rs_option rs_train_option_table[] = {
    {.section = "The run",
     .name = "model",
     TEXT(model, "PATH"),
     .help = "a config.json for fresh weights, or any checkpoint for its weights",
     .keys = "model_name_or_path",
     .flags = RS_OPTION_NULLABLE},
    {.name = "data", TEXT(data, "FILE"), .help = "tokens (.bin), or text with a byte to a token"},
    {.name = "bytes",
     SWITCH(bytes),
     .help = "read --data as a byte to a token, whatever it is and whatever the model's tokenizer",
     .flags = RS_OPTION_SAVED},
    {.name = "output",
     TEXT(output, "DIR"),
     .help = "the folder for checkpoints and metrics",
     .keys = "output_dir",
     .flags = RS_OPTION_NULLABLE},
    {.name = "steps",
     COUNT(steps, 1, MAX_STEPS),
     .help = "the length of the schedule",
     .keys = "max_steps",
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED | RS_OPTION_NULLABLE},
    {.name = "stop-at", COUNT(stop_at, 1, MAX_STEPS), .help = "save and exit after this step"},
    {.name = "resume",
     TEXT(resume, "CKPT"),
     .help = "a checkpoint; auto for the newest in DIR; if-any for that, or else a fresh start",
     .keys = "resume_from_checkpoint",
     PADDLE_VALUES("true", "auto", "false", NULL),
     .flags = RS_OPTION_NULLABLE},
    {.name = "fresh-optimizer",
     SWITCH(fresh_optimizer),
     .help = "resume with zero moments, also where the checkpoint lacks them"},
    {.name = "fresh-weights",
     SWITCH(fresh_weights),
     .help = "take only the config of --model",
     .keys = "continue_training",
     PADDLE_IS_OPPOSITE},
    {.name = "drop",
     TEXTS(drops, "NAME,..."),
     .help = "accept the loss of this state of the checkpoint; a refusal gives the names"},
    {.name = "args",
     TEXT(args, "FILE"),
     .help = "Paddle's JSON or YAML arguments; flags override them"},

    {.section = "Evaluation",
     .name = "evaluate",
     FIELD(evaluate, rs_parse_switch),
     .help = "only print the loss of the checkpoint --model on --data; in fp32 unless --precision "
             "is given"},
    {.name = "config",
     TEXT(config, "FILE"),
     .help = "with --evaluate, a config.json in place of the checkpoint's"},
    {.name = "rules",
     TEXT(rules, "FILE"),
     .help = "with --evaluate, the family's rules to read the checkpoint by"},
    {.name = "eval-data",
     TEXT(eval_data, "FILE"),
     .help = "held-out data, whose loss training logs after its last step"},
    {.name = "eval-every",
     COUNT(eval_every, 0, MAX_STEPS),
     .help = "steps between further losses of --eval-data",
     .keys = "eval_steps",
     .flags = RS_OPTION_NULLABLE},

    {.section = "Batches",
     .name = "seq-len",
     COUNT(seq_len, 1, MAX_BATCH),
     .default_value = "256",
     .help = "tokens in a sample",
     .keys = "max_seq_length max_seq_len max_length",
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "global-batch",
     COUNT(global_batch, 1, MAX_BATCH),
     .default_value = "8",
     .help = "samples in a step, over all ranks",
     .keys = RS_KEYS_GLOBAL_BATCH,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED | RS_OPTION_NULLABLE},
    {.name = "micro-batch",
     COUNT(micro_batch, 1, MAX_BATCH),
     .help = "samples in a pass on one rank (default: about 2048 tokens)",
     .keys = RS_KEYS_MICRO_BATCH},
    {.name = "accumulate",
     COUNT(accumulate, 1, MAX_BATCH),
     .help = "passes in a step: another way to give the global batch",
     .keys = RS_KEYS_ACCUMULATION,
     .flags = RS_OPTION_NULLABLE},
    {.name = "ramp-from",
     COUNT(ramp_from, 0, MAX_BATCH),
     .help = "the first step's batch, from which it rises to --global-batch; 0 for no ramp",
     .keys = "init_global_batch_size",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "ramp-steps",
     COUNT(ramp_steps, 0, MAX_STEPS),
     .help = "steps in which it rises",
     .keys = "batch_size_warmup_steps",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "ramp-unit",
     COUNT(ramp_unit, 1, MAX_BATCH),
     .default_value = "1",
     .help = "a rising batch is rounded up to a multiple of this",
     .keys = "batch_size_warmup_increment",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "seed",
     COUNT(seed, 0, 0x1p53),
     .default_value = "42",
     .help = "of fresh weights, sample order and dropout",
     .keys = "seed",
     .flags = RS_OPTION_SAVED},
    {.name = "shuffle",
     SWITCH(shuffle),
     .default_value = "true",
     .help = "take each epoch's samples in a random order",
     .keys = "dataloader_shuffle random_shuffle",
     .flags = RS_OPTION_SAVED},

    {.section = "AdamW",
     .name = "lr",
     REAL(lr, 0, 1e3),
     .default_value = "5e-5",
     .help = "the peak learning rate",
     .keys = RS_KEYS_LR,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "min-lr",
     REAL(min_lr, 0, 1e3),
     .default_value = "0",
     .help = "where the decay ends",
     .keys = "min_learning_rate min_lr",
     .flags = RS_OPTION_SAVED},
    {.name = "schedule",
     CHOICE(schedule, "linear|cosine|constant"),
     .default_value = "linear",
     .help = "the decay after the warm-up",
     .keys = "lr_scheduler_type lr_scheduler",
     PADDLE_VALUES("constant_with_warmup", "constant"),
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "warmup-steps",
     COUNT(warmup_steps, 0, MAX_STEPS),
     .default_value = "0",
     .help = "steps in which the rate rises from 0",
     .keys = "warmup_steps",
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED | RS_OPTION_NULLABLE},
    {.name = "warmup-ratio",
     REAL(warmup_ratio, 0, 1),
     .help = "the same, as a share of --steps",
     .keys = "warmup_ratio",
     .flags = RS_OPTION_NULLABLE},
    {.name = "decay-steps",
     COUNT(decay_steps, 0, MAX_STEPS),
     .help = "the step at which the decay ends (default: --steps)",
     .keys = "decay_steps",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "weight-decay",
     REAL(weight_decay, 0, 1e3),
     .default_value = "0",
     .help = "of matrices; norms and biases do not decay",
     .keys = RS_KEYS_WEIGHT_DECAY,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "decay-vectors",
     SWITCH(decay_vectors),
     .help = "let norms and biases decay too",
     .flags = RS_OPTION_SAVED},
    {.name = "beta1",
     REAL(beta1, 0, 0.9999999),
     .default_value = "0.9",
     .help = "the memory of the first moment",
     .keys = RS_KEYS_BETA1,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "beta2",
     REAL(beta2, 0, 0.9999999),
     .default_value = "0.999",
     .help = "the memory of the second moment",
     .keys = RS_KEYS_BETA2,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "epsilon",
     REAL(epsilon, 1e-30, 1e30),
     .default_value = "1e-8",
     .help = "added to the denominator",
     .keys = RS_KEYS_EPSILON,
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "clip",
     REAL(clip, 0, 1e30),
     .default_value = "1",
     .help = "the largest global gradient norm; 0 for no limit",
     .keys = "max_grad_norm",
     PADDLE_VALUES("-1", "0", "-1.0", "0"),
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "dropout",
     REAL(dropout, 0, 0.99),
     .default_value = "0",
     .help = "of what attention and the feed-forward network add",
     .keys = "hidden_dropout_prob",
     .flags = RS_OPTION_SAVED},
    {.name = "attention-dropout",
     REAL(attention_dropout, 0, 0.99),
     .help = "of attention probabilities (default: the config's)",
     .keys = "attention_probs_dropout_prob",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "balance-loss",
     REAL(balance_loss, 0, 1e3),
     .help = "the weight of the experts' balancing loss (default: the config's)",
     .keys = "router_aux_loss_coef",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},

    {.section = "Adaptive clipping",
     .name = "adaptive-clip",
     SWITCH(adaptive_clip),
     .help = "clip each parameter's gradient by the running mean of its own norm",
     .keys = "adaptive_norm_clip",
     .flags = RS_OPTION_SAVED},
    {.name = "clip-start",
     COUNT(clip_start, 0, MAX_STEPS),
     .default_value = "100",
     .help = "the last step, counted from 0, that is clipped by the global norm",
     .keys = "start_clip_steps adaptive_norm_start_clip_steps",
     .flags = RS_OPTION_SAVED},
    {.name = "clip-ratio",
     REAL(clip_ratio, 1, 1e6),
     .default_value = "1.04",
     .help = "how far a norm may exceed its running mean",
     .keys = "adaptive_norm_clip_ratio",
     .flags = RS_OPTION_SAVED},
    {.name = "clip-beta",
     REAL(clip_beta, 0, 1),
     .default_value = "0.99",
     .help = "the memory of the running mean",
     .flags = RS_OPTION_SAVED},
    {.name = "fresh-clip",
     SWITCH(fresh_clip),
     .help = "resume without the checkpoint's running means",
     .keys = "adaptive_norm_force_clear_state"},

    {.section = "Topology",
     .name = "tp",
     DEGREE(tp),
     .default_value = "1",
     .help = "the tensor-parallel degree",
     .keys = RS_KEYS_TP,
     .flags = RS_OPTION_NULLABLE},
    {.name = "dp",
     DEGREE(dp),
     .default_value = "1",
     .help = "replicas; under mpirun or srun, the remaining ranks",
     .keys = RS_KEYS_DP,
     .flags = RS_OPTION_NULLABLE},
    {.name = "sharding",
     DEGREE(sharding),
     .default_value = "1",
     .help = "ranks that divide the optimizer state, and the batch",
     .keys = RS_KEYS_SHARDING,
     .flags = RS_OPTION_NULLABLE},
    {.name = "strategy",
     FIELD(strategy, rs_parse_strategy),
     .value = "v1|v2|stage2|stage3",
     .default_value = "v1",
     .help = "how they divide it; a framework's own word, such as ZeRO-1, is taken too",
     .keys = RS_KEYS_STAGE,
     PADDLE_VALUES("stage1", "v1"),
     .flags = RS_OPTION_NULLABLE},
    {.name = "split-param",
     SWITCH(split_param),
     .help = "Paddle's way to say v2",
     .keys = RS_KEYS_SPLIT_PARAM},
    {.name = "bucket-mb",
     REAL(bucket_mb, 1e-6, 1e6),
     .default_value = "256",
     .help = "MiB of weights in a collective",
     .keys = RS_KEYS_BUCKET_MB,
     .flags = RS_OPTION_NULLABLE},
    {.name = "segment-size",
     COUNT(segment_size, 0, 0x1p44),
     .default_value = "1048576",
     .help = "stage 3 slices the tensors with more elements"},
    {.name = "pp",
     DEGREE(pp),
     .default_value = "1",
     .help = "pipeline stages",
     .keys = RS_KEYS_PP,
     .flags = RS_OPTION_NULLABLE},
    {.name = "vpp",
     DEGREE(vpp),
     .default_value = "1",
     .help = "chunks in a stage, which are interleaved",
     .keys = RS_KEYS_VPP,
     .flags = RS_OPTION_NULLABLE},
    {.name = "ep",
     DEGREE(ep),
     .default_value = "1",
     .help =
         "data-parallel ranks that divide the experts; dp is a multiple, and by default the same",
     .keys = RS_KEYS_EP,
     .flags = RS_OPTION_NULLABLE},
    {.name = "expert-parallel",
     SWITCH(expert_parallel),
     .help = "Paddle's way to say that ep is dp",
     .keys = RS_KEYS_EXPERT_PARALLEL},
    {.name = "stage-layers",
     FIELD(stage_layers, rs_parse_indices),
     .value = "A,B,...",
     .help = "layers in each of the pp x vpp chunks, in the model's order"},

    {.section = "Gradients and traffic",
     .name = "overlap",
     SWITCH(overlap),
     .help = "sum each bucket of gradients over the ranks while the backward passes go on",
     .keys = RS_KEYS_PIPELINE_OVERLAP " sharding_parallel_config:enable_stage1_overlap "
                                      "stage1_overlap sd_sharding_comm_overlap"},
    {.name = "batch-p2p",
     SWITCH(batch_p2p),
     .default_value = "true",
     .help = "a stage's sends and receives between two passes proceed together",
     .keys = PP "disable_batch_p2p_comm " PP "enable_overlap_p2p_comm",
     PADDLE_VALUES(RS_LISTED, "false")},
    {.name = "delay-scale",
     SWITCH(delay_scale),
     .help = "divide by the number of passes after their gradients are summed",
     .keys = PP "enable_delay_scale_loss tensor_parallel_config:enable_delay_scale_loss "
                "pp_delay_scale_loss",
     .flags = RS_OPTION_SAVED},
    {.name = "release-grads",
     SWITCH(release_grads),
     .help = "let gradients take the memory of activations; lowers the peak of a step with one "
             "micro-batch",
     .keys = PP "enable_release_grads release_grads pp_release_grads sd_release_grads "
                "sharding_parallel_config:enable_release_grads"},

    {.section = "Computation",
     .name = "precision",
     CHOICE(precision, "bf16|fp32"),
     .default_value = "bf16",
     .help = "of weights and products; masters and moments are fp32",
     .keys = "bf16 compute_type",
     PADDLE_VALUES("true", "bf16", "false", "fp32", "1", "bf16", "0", "fp32", "float32", "fp32"),
     .flags = RS_OPTION_SAVED | RS_OPTION_NOT_GUESSED},
    {.name = "main-grads",
     SWITCH(main_grads),
     .default_value = "true",
     .help = "add up gradients in fp32",
     .keys = "amp_master_grad",
     .flags = RS_OPTION_SAVED},
    {.name = "recompute",
     SWITCH(recompute),
     .help = "keep only each layer's input, and run it again for the backward pass",
     .keys = "recompute"},
    {.name = "device",
     CHOICE(device, "cpu|cuda"),
     .default_value = "cpu",
     .help = "cuda takes one GPU for each rank",
     .keys = "device",
     PADDLE_VALUES("gpu", "cuda")},
    {.name = "tf32", SWITCH(tf32), .help = "on a GPU, round the factors of fp32 products to TF32"},
    {.name = "threads",
     COUNT(threads, 1, 4096),
     .help = "for each rank (default: OMP_NUM_THREADS, or its share of the cores)"},
    {.name = "kernels",
     TEXT(kernels, "SET"),
     .help = "avx512, avx2, portable or reference (default: the fastest)"},
    {.name = "exact",
     SWITCH(exact),
     .help = "the same bits on every topology",
     .flags = RS_OPTION_SAVED},
    {.name = "grain",
     COUNT(grain, 0, 4096),
     .help = "with --exact, every tp must divide this (default: the model's largest up to 8)",
     .flags = RS_OPTION_SAVED},

    {.section = "Saving",
     .name = "save-every",
     COUNT(save_every, 0, MAX_STEPS),
     .help = "steps between saves; the last step is always saved",
     .keys = "save_steps",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "save-format",
     TEXT(save_format, "FORMAT"),
     .default_value = "native",
     .help = "any that `reshard convert` writes",
     .flags = RS_OPTION_SAVED},
    {.name = "keep",
     COUNT(keep, 0, MAX_STEPS),
     .help = "beside the newest save, keep only so many whole ones that training has gone on from",
     .keys = "save_total_limit",
     .flags = RS_OPTION_SAVED | RS_OPTION_NULLABLE},
    {.name = "sync-save",
     SWITCH(sync_save),
     .help = "wait for each save, and hold no staging buffer",
     .keys = "use_async_save",
     PADDLE_IS_OPPOSITE,
     .flags = RS_OPTION_SAVED},

    {.section = "Diagnosis",
     .name = "timers",
     SWITCH(timers),
     .help = "write each rank's milliseconds in each phase to DIR/timers.jsonl",
     .keys = "skip_profile_timer " PP "enable_timer",
     PADDLE_VALUES("true", NULL, "false", "true")},
    {.name = "trace",
     TEXT(trace, "FILE"),
     .help = "write a Chrome and Perfetto trace of all ranks"},
    {.name = "timeout",
     REAL(timeout, 0, 1e9),
     .default_value = "1800",
     .help = "end the run if a rank waits so many seconds for another; 0 for no limit"},
    {.name = "debug-hang",
     SWITCH(debug_hang),
     .help = "turn --overlap off, as PADDLE_DEBUG_HANG=1 in the environment does"},

    {.section = "Other", .name = "help", FIELD(help, rs_parse_switch), .help = "show this"},
    {.name = "version", FIELD(version, rs_parse_switch), .help = "show the version"},
    {0},
};

_Static_assert(RS_COUNT(rs_train_option_table) <= RS_MAX_TRAIN_OPTIONS,
               "raise RS_MAX_TRAIN_OPTIONS");

void rs_train_usage(rs_usage *out) {
    *out = (rs_usage){
        .name = "reshard-train",
        .operands = "--model CONFIG_OR_CKPT --data FILE --output DIR --steps N",
        .summary = "Train a Llama-shaped model on tp x pp x dp x sharding ranks, or evaluate one",
        .description =
            "The trainer starts its ranks itself, unless mpirun or srun did. SIGTERM makes it save "
            "and exit. In brackets are an option's keys in the file of --args. A resumed run "
            "takes the options marked * from its checkpoint, unless they are given.",
        .example = "--model config.json --data text.txt --output run --steps 100 --pp 2",
        .starred = RS_OPTION_SAVED,
    };
    rs_option_list_add(&out->options, rs_train_option_table, 0, NULL);
}

/* ---- Values and their origins. ---- */

static const void *field_of(const rs_train_options *options, const rs_option *option) {
    return (const char *)options + option->offset;
}

static size_t index_of(const rs_train_options *options, const void *field) {
    size_t index = 0;
    while (rs_train_option_table[index].name &&
           field_of(options, &rs_train_option_table[index]) != field)
        index++;
    return index;
}

rs_origin rs_origin_of(const rs_train_options *options, const void *field) {
    return options->origins[index_of(options, field)];
}

void rs_set_origin(rs_train_options *options, const void *field, rs_origin origin) {
    options->origins[index_of(options, field)] = origin;
}

rs_status rs_train_option_set(rs_train_options *options, const rs_option *option, const char *text,
                              rs_origin origin, rs_arena *arena, rs_error *err) {
    if (options->origins[option - rs_train_option_table] > origin)
        return RS_OK;
    options->origins[option - rs_train_option_table] = origin;
    return rs_option_store(options, option, text, arena, err);
}

bool rs_train_option_equals(const rs_train_options *options, const rs_option *option,
                            const char *text) {
    if (option->parse == rs_parse_text)
        return rs_same(*(const char *const *)field_of(options, option), text);
    rs_train_options other = *options;
    rs_error ignored;
    if (rs_option_store(&other, option, text, NULL, &ignored) != RS_OK) /* numbers need no arena */
        return false;
    size_t size = !option->value            ? sizeof(bool)
                  : rs_option_words(option) ? sizeof(int)
                                            : sizeof(int64_t);
    return memcmp(field_of(&other, option), field_of(options, option), size) == 0;
}

rs_status rs_add_notice(rs_train_options *options, rs_arena *arena, rs_error *err,
                        const char *format, ...) {
    char line[2048];
    const char *copy;
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    RS_TRY(rs_arena_printf(&copy, arena, err, "%s", line));
    RS_PUSH(options->notices, copy, arena, err);
    return RS_OK;
}

rs_status rs_train_options_parse(rs_train_options *out, char **argv, rs_arena *arena,
                                 rs_error *err) {
    rs_usage usage;
    rs_arguments arguments;
    int argc = 0;
    while (argv[argc])
        argc++;
    rs_train_usage(&usage);
    *out = (rs_train_options){0};
    RS_TRY(rs_option_store_defaults(out, rs_train_option_table, arena, err));
    RS_TRY(rs_option_scan(&arguments, &usage.options, usage.name, argc, argv, arena, err));
    RS_EACH (argument, arguments) {
        if (!argument->option)
            return rs_fail(err, RS_EUSAGE, "unknown option '%s'; see reshard-train --help",
                           argument->text);
        if (field_of(out, argument->option) == &out->data && out->data &&
            !rs_same(out->data, argument->text))
            return rs_fail(
                err, RS_EUSAGE,
                "--data is given twice, but a run reads one file; join %s and %s with cat",
                out->data, argument->text);
        RS_TRY(
            rs_train_option_set(out, argument->option, argument->text, RS_FROM_FLAG, arena, err));
    }
    return out->args ? rs_train_options_read_arguments(out, arena, err) : RS_OK;
}

/* ---- In checkpoints. ---- */

static rs_label chosen_word(const rs_option *option, int index) {
    const char *at = rs_option_words(option);
    for (; index > 0; index--)
        at += strcspn(at, "|") + 1;
    rs_label word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(at, "|"), at);
    return word;
}

/* --sync-save is kept in the run's list of saves, so that it changes no byte of a checkpoint. */
void rs_train_options_to_json(rs_json_writer *json, const rs_train_options *options) {
    RS_EACH_TRAIN_OPTION (option) {
        const void *field = field_of(options, option);
        if (!(option->flags & RS_OPTION_SAVED) ||
            options->are_unknown[option - rs_train_option_table] || field == &options->sync_save)
            continue;
        if (option->parse == rs_parse_text)
            rs_json_put_string(json, option->name, *(const char *const *)field);
        else if (option->parse == rs_parse_word)
            rs_json_put_string(json, option->name, chosen_word(option, *(const int *)field).text);
        else if (option->parse == rs_parse_switch)
            rs_json_put_bool(json, option->name, *(const bool *)field);
        else if (option->parse == rs_parse_int64)
            rs_json_put_integer(json, option->name, *(const int64_t *)field);
        else
            rs_json_put_real(json, option->name, *(const double *)field);
    }
}

/* The checkpoint's value of an option that is saved, or NULL. */
static const char *saved_text(const json_object *saved, const rs_option *option) {
    return option->flags & RS_OPTION_SAVED
               ? json_object_get_string(rs_json_get(saved, option->name))
               : NULL;
}

rs_status rs_train_options_inherit(rs_train_options *options, const json_object *saved,
                                   rs_arena *arena, rs_error *err) {
    RS_EACH_TRAIN_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (text &&
            rs_train_option_set(options, option, text, RS_FROM_CHECKPOINT, arena, err) != RS_OK)
            return rs_wrap(err, "the checkpoint's --%s", option->name);
    }
    return RS_OK;
}

bool rs_differs_from_saved(const rs_train_options *options, const void *field,
                           const json_object *saved) {
    const rs_option *option = &rs_train_option_table[index_of(options, field)];
    const char *text = saved_text(saved, option);
    return text && !rs_train_option_equals(options, option, text);
}

/* A constant schedule needs no known warm-up: an unfinished one shows in the saved learning rate.
 */
void rs_train_options_find_unknown(rs_text *flags, rs_train_options *options) {
    RS_EACH_TRAIN_OPTION (option) {
        size_t index = (size_t)(option - rs_train_option_table);
        bool is_unused =
            field_of(options, option) == &options->warmup_steps && options->schedule == RS_CONSTANT;
        options->are_unknown[index] = (option->flags & RS_OPTION_NOT_GUESSED) &&
                                      options->origins[index] == RS_FROM_DEFAULT && !is_unused;
        if (options->are_unknown[index])
            rs_text_printf(flags, " --%s %s", option->name, option->value);
    }
}

bool rs_is_unknown_option(const rs_train_options *options, const void *field) {
    return options->are_unknown[index_of(options, field)];
}

rs_status rs_train_options_note_changes(rs_train_options *options, const json_object *saved,
                                        rs_arena *arena, rs_error *err) {
    RS_EACH_TRAIN_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (!text || rs_train_option_equals(options, option, text))
            continue;
        if (options->origins[option - rs_train_option_table] > RS_FROM_CHECKPOINT)
            RS_TRY(rs_add_notice(options, arena, err, "--%s overrides the checkpoint's %s",
                                 option->name, text));
        else
            RS_TRY(rs_add_notice(
                options, arena, err,
                "other options change the checkpoint's --%s %s; give that flag to keep it",
                option->name, text));
    }
    return RS_OK;
}
