/* The settings of a run. Each is declared once, in option_table.c, with its flag, PaddleNLP's name
 * for it, its default and its help. */
#ifndef RS_TRAIN_OPTIONS_H
#define RS_TRAIN_OPTIONS_H

#include "store/json.h"

/* Where a value came from. A later source in this list overrides an earlier one. */
typedef enum rs_origin {
    RS_FROM_DEFAULT,
    RS_FROM_CHECKPOINT,
    RS_FROM_ARGS_FILE,
    RS_FROM_FLAG,
} rs_origin;

/* In the order of their words in the table. */
enum {
    RS_LINEAR,
    RS_COSINE,
    RS_CONSTANT
};
enum {
    RS_PRECISION_BF16,
    RS_PRECISION_FP32
};
enum {
    RS_DEVICE_CPU,
    RS_DEVICE_CUDA
};

#define RS_MAX_OPTIONS 96

/* A setting without a default is zero until it is given. Choices are numbers. */
typedef struct rs_train_options {
    const char *model, *data, *output, *resume, *args;
    int64_t steps, stop_at;
    rs_names drops; /* lists with commas */
    bool fresh_optimizer, fresh_weights, bytes;

    int64_t seq_len, global_batch, micro_batch, accumulate, seed;
    int64_t ramp_from, ramp_steps, ramp_unit;
    bool shuffle;

    double lr, min_lr, warmup_ratio, weight_decay, beta1, beta2, epsilon, clip;
    int64_t warmup_steps, decay_steps, schedule;
    bool decay_vectors;
    double dropout, attention_dropout, balance_loss;

    bool adaptive_clip, fresh_clip;
    int64_t clip_start;
    double clip_ratio, clip_beta;

    int64_t tp, pp, vpp, ep, dp, sharding, strategy, segment_size;
    double bucket_mb;
    const char *stage_layers;
    bool split_param, expert_parallel;

    bool overlap, batch_p2p, delay_scale, release_grads;

    const char *trace;
    double timeout;
    bool timers, debug_hang;

    int64_t precision, device, threads, grain;
    const char *kernels;
    bool main_grads, recompute, exact, tf32;

    int64_t save_every, keep;
    const char *save_format;
    bool sync_save;

    bool help, version;
    rs_origin origins[RS_MAX_OPTIONS]; /* in the table's order */
    bool are_unknown[RS_MAX_OPTIONS];  /* of a resumed run, and so not saved */
    rs_names notices;                  /* routine remarks for the user */
} rs_train_options;

/* Reads the command line, and the file that --args names. */
rs_status rs_train_options_parse(rs_train_options *out, char **argv, rs_arena *arena,
                                 rs_error *err);
/* `field` points into `options`. */
rs_origin rs_origin_of(const rs_train_options *options, const void *field);
/* For a value that follows from other options. */
void rs_set_origin(rs_train_options *options, const void *field, rs_origin origin);
rs_status rs_add_notice(rs_train_options *options, rs_arena *arena, rs_error *err,
                        const char *format, ...) RS_PRINTF(4);
void rs_train_options_help(rs_text *text);

/* The settings that a resumed run continues with, as members of an open object, keyed by flag. */
void rs_train_options_to_json(rs_json_writer *json, const rs_train_options *options);
/* Takes those that were not given. */
rs_status rs_train_options_inherit(rs_train_options *options, const json_object *saved,
                                   rs_error *err);
/* Marks those that a resumed run needs and nothing gave, and lists their flags. */
void rs_train_options_find_unknown(rs_text *flags, rs_train_options *options);
bool rs_is_unknown_option(const rs_train_options *options, const void *field);
/* Whether the checkpoint has another value for it. */
bool rs_differs_from_saved(const rs_train_options *options, const void *field,
                           const json_object *saved);
/* Once the options are settled: a notice for each that differs, as given or as derived. */
rs_status rs_train_options_note_changes(rs_train_options *options, const json_object *saved,
                                        rs_arena *arena, rs_error *err);

#endif
