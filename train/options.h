/* The settings of a run. Each is declared once, in option_table.c, with its flag, PaddleNLP's name
 * for it, its default and its help. */
#ifndef RS_TRAIN_OPTIONS_H
#define RS_TRAIN_OPTIONS_H

#include "base/usage.h"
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

/* The flags of a row of the table. */
enum {
    RS_OPTION_SAVED = 1,       /* is saved in checkpoints, and inherited from them */
    RS_OPTION_NOT_GUESSED = 2, /* a resumed run asks for it, and does not take the default */
    RS_OPTION_NULLABLE = 4,    /* in --args, null, "" and -1 leave it unset */
};

/* A row's `keys` are PaddleNLP's; "key:word" is a word in a list such as sharding_parallel_config.
 * Its `data` is NULL, or a NULL-terminated array of pairs: a value of PaddleNLP's, and ours for it.
 * Ours is NULL to leave the option unset. */
extern const rs_option rs_train_option_table[];

#define RS_MAX_TRAIN_OPTIONS 96
#define RS_EACH_TRAIN_OPTION(option)                                                               \
    for (const rs_option *(option) = rs_train_option_table; (option)->name; (option)++)
/* The value of a "key:word" whose list has the word. Untranslated, it turns a switch on. */
#define RS_LISTED "1"

/* A setting without a default is zero until it is given. Choices are numbers. */
typedef struct rs_train_options {
    const char *model, *data, *output, *resume, *args;
    const char *tokenizer; /* has no flag: one that --args names, if that is not the model's */
    int64_t steps, stop_at;
    rs_names drops; /* lists with commas */
    bool fresh_optimizer, fresh_weights, bytes;

    const char *eval_data, *config, *rules;
    int64_t eval_every;
    bool evaluate;

    int64_t seq_len, global_batch, micro_batch, accumulate, seed;
    int64_t ramp_from, ramp_steps, ramp_unit;
    bool shuffle;

    double lr, min_lr, warmup_ratio, weight_decay, beta1, beta2, epsilon, clip;
    int64_t warmup_steps, decay_steps;
    int schedule;
    bool decay_vectors;
    double dropout, attention_dropout, balance_loss;

    bool adaptive_clip, fresh_clip;
    int64_t clip_start;
    double clip_ratio, clip_beta;

    int64_t tp, pp, vpp, ep, dp, sharding, segment_size;
    int strategy;
    double bucket_mb;
    rs_indices stage_layers;
    bool split_param, expert_parallel;

    bool overlap, batch_p2p, delay_scale, release_grads;

    const char *trace;
    double timeout;
    bool timers, debug_hang;

    int precision, device;
    int64_t threads, grain;
    const char *kernels;
    bool main_grads, recompute, exact, tf32;

    int64_t save_every, keep;
    const char *save_format;
    bool sync_save;

    bool help, version;
    rs_origin origins[RS_MAX_TRAIN_OPTIONS]; /* in the table's order */
    bool are_unknown[RS_MAX_TRAIN_OPTIONS];  /* of a resumed run, and so not saved */
    rs_names notices;                        /* routine remarks for the user */
} rs_train_options;

void rs_train_usage(rs_usage *out);
/* Reads the command line, and the file that --args names. The arena owns the texts. */
rs_status rs_train_options_parse(rs_train_options *out, char **argv, rs_arena *arena,
                                 rs_error *err);
/* The second part of that, in arguments.c. */
rs_status rs_train_options_read_arguments(rs_train_options *options, rs_arena *arena,
                                          rs_error *err);
/* Does nothing if the option has a value from an origin that overrides this one. */
rs_status rs_train_option_set(rs_train_options *options, const rs_option *option, const char *text,
                              rs_origin origin, rs_arena *arena, rs_error *err);
/* Whether `text` spells the value that the option has. Not for lists. */
bool rs_train_option_equals(const rs_train_options *options, const rs_option *option,
                            const char *text);

/* Here and below, `field` points into `options`. */
rs_origin rs_origin_of(const rs_train_options *options, const void *field);
/* For a value that follows from other options. */
void rs_set_origin(rs_train_options *options, const void *field, rs_origin origin);
rs_status rs_add_notice(rs_train_options *options, rs_arena *arena, rs_error *err,
                        const char *format, ...) RS_PRINTF(4);

/* The settings that a resumed run continues with, as members of an open object, keyed by flag. */
void rs_train_options_to_json(rs_json_writer *json, const rs_train_options *options);
/* Takes the checkpoint's value of each such setting that was not given. */
rs_status rs_train_options_inherit(rs_train_options *options, const json_object *saved,
                                   rs_arena *arena, rs_error *err);
/* Marks the settings that a resumed run needs and no origin gave, and appends their flags. */
void rs_train_options_find_unknown(rs_text *flags, rs_train_options *options);
bool rs_is_unknown_option(const rs_train_options *options, const void *field);
/* Whether the checkpoint has a value for the option, and that is not the present one. */
bool rs_differs_from_saved(const rs_train_options *options, const void *field,
                           const json_object *saved);
/* Once the options are resolved: a notice for each that differs, as given or as derived. */
rs_status rs_train_options_note_changes(rs_train_options *options, const json_object *saved,
                                        rs_arena *arena, rs_error *err);

#endif
