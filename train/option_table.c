#include "option_table.h"

#include "layout/topology.h"

#define AT(field) offsetof(rs_options, field)
#define TEXT(field, value) RS_OPTION_TEXT, AT(field), 0, 0, value
#define COUNT(field, low, high) RS_OPTION_COUNT, AT(field), low, high, "N"
#define REAL(field, low, high) RS_OPTION_REAL, AT(field), low, high, "X"
#define CHOICE(field, words) RS_OPTION_CHOICE, AT(field), 0, 0, words
#define SWITCH(field) RS_OPTION_SWITCH, AT(field), 0, 0, NULL
#define DEGREE(field) COUNT(field, 1, RS_MAX_DEGREE)
#define PADDLE_SAYS(...) .translations = ((const char *const[]){__VA_ARGS__, NULL})

#define PP "pipeline_parallel_config:"
#define MANY 0x1p31
#define BATCH 0x1p24

const rs_option rs_option_table[] = {
    {"model", "model_name_or_path", TEXT(model, "PATH"), .heading = "The run",
     .help = "a config.json for fresh weights, or any checkpoint for its weights"},
    {"data", NULL, TEXT(data, "FILE"), .help = "tokens (.bin), or text with a byte to a token"},
    {"output", "output_dir", TEXT(output, "DIR"), .help = "the folder for checkpoints and metrics"},
    {"steps", "max_steps", COUNT(steps, 1, MANY), .help = "the length of the schedule",
     .continues = true},
    {"stop-at", NULL, COUNT(stop_at, 1, MANY), .help = "save and exit after this step"},
    {"resume", "resume_from_checkpoint", TEXT(resume, "CKPT"),
     .help = "a checkpoint; auto for the newest in DIR; if-any for that, or else a fresh start",
     PADDLE_SAYS("true", "auto", "false", NULL)},
    {"fresh-optimizer", "ignore_load_lr_and_optim", SWITCH(fresh_optimizer),
     .help = "resume with zero moments, also where the checkpoint lacks them"},
    {"args", NULL, TEXT(args, "FILE"), .help = "PaddleNLP's JSON arguments; flags override them"},

    {"seq-len", "max_seq_length", COUNT(seq_len, 1, BATCH), "256", "tokens in a sample",
     .heading = "Batches", .continues = true},
    {"global-batch", "global_batch_size", COUNT(global_batch, 1, BATCH), "8",
     "samples in a step, over all ranks", .continues = true},
    {"micro-batch", "per_device_train_batch_size", COUNT(micro_batch, 1, BATCH),
     .help = "samples in a pass on one rank (default: about 2048 tokens)"},
    {"accumulate", "gradient_accumulation_steps", COUNT(accumulate, 1, BATCH),
     .help = "passes in a step: another way to give the global batch"},
    {"ramp-from", "init_global_batch_size", COUNT(ramp_from, 0, BATCH), .continues = true,
     .help = "the first step's batch, from which it rises to --global-batch; 0 for no ramp"},
    {"ramp-steps", "batch_size_warmup_steps", COUNT(ramp_steps, 0, MANY),
     .help = "steps in which it rises", .continues = true},
    {"ramp-unit", "batch_size_warmup_increment", COUNT(ramp_unit, 1, BATCH), "1",
     "a rising batch is rounded up to a multiple of this", .continues = true},
    {"seed", "seed", COUNT(seed, 0, 0x1p53), "42", "of fresh weights, sample order and dropout",
     .continues = true},
    {"shuffle", NULL, SWITCH(shuffle), "true", "take each epoch's samples in a random order",
     .continues = true},

    {"lr", "learning_rate", REAL(lr, 0, 1e3), "5e-5", "the peak learning rate", .heading = "AdamW",
     .continues = true},
    {"min-lr", "min_learning_rate", REAL(min_lr, 0, 1e3), "0", "where the decay ends",
     .continues = true},
    {"schedule", "lr_scheduler_type", CHOICE(schedule, "linear|cosine|constant"), "linear",
     "the decay after the warm-up", .continues = true,
     PADDLE_SAYS("constant_with_warmup", "constant")},
    {"warmup-steps", "warmup_steps", COUNT(warmup_steps, 0, MANY), "0",
     "steps in which the rate rises from 0", .continues = true},
    {"warmup-ratio", "warmup_ratio", REAL(warmup_ratio, 0, 1),
     .help = "the same, as a share of --steps"},
    {"weight-decay", "weight_decay", REAL(weight_decay, 0, 1e3), "0",
     "of matrices; norms and biases do not decay", .continues = true},
    {"beta1", "adam_beta1", REAL(beta1, 0, 0.9999999), "0.9", "the memory of the first moment",
     .continues = true},
    {"beta2", "adam_beta2", REAL(beta2, 0, 0.9999999), "0.999", "the memory of the second moment",
     .continues = true},
    {"epsilon", "adam_epsilon", REAL(epsilon, 1e-30, 1e30), "1e-8", "added to the denominator",
     .continues = true},
    {"clip", "max_grad_norm", REAL(clip, 0, 1e30), "1",
     "the largest global gradient norm; 0 for no limit", .continues = true},
    {"dropout", "hidden_dropout_prob", REAL(dropout, 0, 0.99), "0",
     "of what attention and the feed-forward network add", .continues = true},
    {"attention-dropout", "attention_probs_dropout_prob", REAL(attention_dropout, 0, 0.99),
     .help = "of attention probabilities (default: the config's)", .continues = true},
    {"balance-loss", "router_aux_loss_coef", REAL(balance_loss, 0, 1e3),
     .help = "the weight of the experts' balancing loss (default: the config's)",
     .continues = true},

    {"adaptive-clip", "adaptive_norm_clip", SWITCH(adaptive_clip), .heading = "Adaptive clipping",
     .help = "clip each parameter's gradient by the running mean of its own norm",
     .continues = true},
    {"clip-start", "start_clip_steps", COUNT(clip_start, 0, MANY), "100",
     "the last step, counted from 0, that is clipped by the global norm", .continues = true},
    {"clip-ratio", NULL, REAL(clip_ratio, 1, 1e6), "1.04",
     "how far a norm may exceed its running mean", .continues = true},
    {"clip-beta", NULL, REAL(clip_beta, 0, 1), "0.99", "the memory of the running mean",
     .continues = true},
    {"fresh-clip", "adaptive_norm_force_clear_state", SWITCH(fresh_clip),
     .help = "resume without the checkpoint's running means"},

    {"tp", "tensor_parallel_degree", DEGREE(tp), "1", "the tensor-parallel degree",
     .heading = "Topology"},
    {"dp", "data_parallel_degree", DEGREE(dp), "1",
     .help = "replicas; under mpirun or srun, the remaining ranks"},
    {"sharding", "sharding_parallel_degree", DEGREE(sharding), "1",
     .help = "ranks that divide the optimizer state, and the batch"},
    {"strategy", "sharding", CHOICE(strategy, "v1|v2|stage2|stage3"), "v1", "how they divide it",
     PADDLE_SAYS("stage1", "v1")},
    {"split-param", "sharding_parallel_config:split_param", SWITCH(split_param),
     .help = "Paddle's way to say v2"},
    {"bucket-mb", "sharding_comm_buffer_size_MB", REAL(bucket_mb, 1e-6, 1e6), "256",
     .help = "MiB of weights in a collective"},
    {"segment-size", NULL, COUNT(segment_size, 0, 0x1p44), "1048576",
     .help = "stage 3 slices the tensors with more elements"},
    {"pp", "pipeline_parallel_degree", DEGREE(pp), "1", .help = "pipeline stages"},
    {"vpp", "virtual_pp_degree", DEGREE(vpp), "1",
     .help = "chunks in a stage, which are interleaved"},
    {"ep", "expert_parallel_degree", DEGREE(ep), "1",
     .help =
         "data-parallel ranks that divide the experts; dp is a multiple, and by default the same"},
    {"expert-parallel", "use_expert_parallel use_moe", SWITCH(expert_parallel),
     .help = "Paddle's way to say that ep is dp"},
    {"stage-layers", NULL, TEXT(stage_layers, "A,B,..."),
     .help = "layers in each of the pp x vpp chunks, in the model's order"},

    {"overlap",
     PP "enable_sharding_comm_overlap " PP "enable_dp_comm_overlap "
        "sharding_parallel_config:enable_stage1_overlap",
     SWITCH(overlap), .heading = "Gradients and traffic",
     .help = "sum each bucket of gradients over the ranks while the backward passes go on"},
    {"batch-p2p", PP "disable_batch_p2p_comm " PP "enable_overlap_p2p_comm", SWITCH(batch_p2p),
     "true", "a stage's sends and receives between two passes proceed together",
     PADDLE_SAYS(RS_LISTED, "false")},
    {"delay-scale", PP "enable_delay_scale_loss tensor_parallel_config:enable_delay_scale_loss",
     SWITCH(delay_scale), .help = "divide by the number of passes after their gradients are summed",
     .continues = true},
    {"release-grads",
     PP "enable_release_grads release_grads pp_release_grads "
        "sharding_parallel_config:enable_release_grads",
     SWITCH(release_grads), .help = "free the gradients after each update"},

    {"precision", "bf16", CHOICE(precision, "bf16|fp32"), "bf16",
     "of weights and products; masters and moments are fp32", .heading = "Computation",
     .continues = true, PADDLE_SAYS("true", "bf16", "false", "fp32")},
    {"main-grads", "amp_master_grad", SWITCH(main_grads), "true", "add up gradients in fp32",
     .continues = true},
    {"recompute", "recompute", SWITCH(recompute),
     .help = "keep only each layer's input, and run it again for the backward pass"},
    {"device", "device", CHOICE(device, "cpu|cuda"), "cpu", "cuda takes one GPU for each rank",
     PADDLE_SAYS("gpu", "cuda")},
    {"tf32", NULL, SWITCH(tf32), .help = "on a GPU, round the factors of fp32 products to TF32"},
    {"threads", NULL, COUNT(threads, 1, 4096),
     .help = "for each rank (default: OMP_NUM_THREADS, or its share of the cores)"},
    {"kernels", NULL, TEXT(kernels, "SET"),
     .help = "avx512, avx2, portable or reference (default: the fastest)"},
    {"exact", NULL, SWITCH(exact), .help = "the same bits on every topology", .continues = true},
    {"grain", NULL, COUNT(grain, 0, 4096), .continues = true,
     .help = "with --exact, every tp must divide this (default: the model's largest up to 8)"},

    {"save-every", "save_steps", COUNT(save_every, 0, MANY), .heading = "Saving",
     .help = "steps between saves; the last step is always saved"},
    {"save-format", NULL, TEXT(save_format, "FORMAT"), "native",
     .help = "any that `reshard convert` writes"},
    {"keep", "save_total_limit", COUNT(keep, 0, MANY),
     .help = "delete all but this many checkpoints, once a newer one is durable"},
    {"sync-save", "use_async_save", SWITCH(sync_save),
     .help = "wait for each save, and hold no staging buffer",
     PADDLE_SAYS("true", "false", "false", "true")},

    {"timers", "skip_profile_timer " PP "enable_timer", SWITCH(timers), .heading = "Diagnosis",
     .help = "write each rank's milliseconds in each phase to DIR/timers.jsonl",
     PADDLE_SAYS("true", NULL, "false", "true")},
    {"trace", NULL, TEXT(trace, "FILE"), .help = "write a Chrome and Perfetto trace of all ranks"},
    {"timeout", NULL, REAL(timeout, 0, 1e9), "1800",
     .help = "end the run if a rank waits so many seconds for another; 0 for no limit"},
    {"debug-hang", NULL, SWITCH(debug_hang),
     .help = "turn --overlap off, as PADDLE_DEBUG_HANG=1 in the environment does"},

    {"help", NULL, SWITCH(help), .heading = "Other", .help = "show this"},
    {"version", NULL, SWITCH(version), .help = "show the version"},
};

const size_t rs_option_count = RS_COUNT(rs_option_table);

_Static_assert(RS_COUNT(rs_option_table) <= RS_MAX_OPTIONS, "raise RS_MAX_OPTIONS");
