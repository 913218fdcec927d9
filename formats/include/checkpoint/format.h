/* What a checkpoint format provides. A reader and a writer never know of another format. */
#ifndef RS_CHECKPOINT_FORMAT_H
#define RS_CHECKPOINT_FORMAT_H

#include "checkpoint/encoder.h"
#include "checkpoint/file_names.h"
#include "checkpoint/job.h"
#include "checkpoint/plan.h"
#include "checkpoint/source.h"

/* The kinds of parallelism that a format's files express. */
enum {
    RS_HAS_TP = 1 << 0,
    RS_HAS_PP = 1 << 1,
    RS_HAS_EP = 1 << 2,
    RS_HAS_SHARDING = 1 << 3,
    RS_HAS_ALL = (1 << 4) - 1,
};

/* What a format can hold, beside the weights and the optimizer of a whole model. */
enum {
    RS_WEIGHTS_ONLY = 1 << 0,           /* it has no place for optimizer state */
    RS_HOLDS_ANY_STATE = 1 << 1,        /* it is ours, and stores what any reader makes portable */
    RS_HOLDS_WRAPPED_ADAPTERS = 1 << 2, /* those of a module that a tuning library has wrapped */
    RS_HOLDS_BARE_ADAPTERS = 1 << 3,    /* those whose names show no wrapper */
    /* The keys of its framework's state depend on what is frozen and on the weights' types, so a
     * checkpoint given as --like must agree with the source in both. */
    RS_KEYS_FOLLOW_TRAINING = 1 << 4,
    RS_MERGES_ADAPTERS = 1 << 5, /* into the base model that the source holds */
    /* Its headers name all its tensors, so a lost file shows without the model's config. */
    RS_LISTS_ITS_TENSORS = 1 << 6,
    RS_HOLDS_REDUCED_SLOTS = 1 << 10, /* see rs_slot_is_reduced */
    RS_HOLDS_EMA = 1 << 11,
    RS_READS_ONE_FILE = 1 << 14, /* it writes folders, but a source may be one file */
    RS_HOLDS_FP8 = 1 << 15,      /* its loader takes weights in block fp8, so --dtype fp8 applies */
    RS_HAS_FLAT_BUFFERS =
        1 << 20, /* a rank stores its slices of all trained tensors as one array */
};

/* A framework's word for a sharding strategy, which --strategy takes in any case and without
 * dashes. */
typedef struct rs_strategy_word {
    const char *word;
    rs_strategy strategy;
} rs_strategy_word;

/* One of a framework's switches in an rs_variant, with the words that `inspect` has for it. */
typedef struct rs_switch_label {
    const char *key;
    const char *label;
} rs_switch_label;

typedef struct rs_format {
    const char *name;   /* the word that --to takes */
    const char *suffix; /* of a one-file format's usual file name; NULL for a folder */
    const char *other_suffix;
    const char *framework; /* whose dialects it stores; NULL stores the source's as it is */
    unsigned parallelism;
    unsigned cut_by_loader; /* kinds that may be asked for too, though they change no file */
    unsigned capabilities;

    /* Optional tables, each of which ends with a row of zeros. */
    const rs_option *options; /* see checkpoint/options.h */
    size_t options_size;      /* of the struct that they fill */
    const rs_strategy_word *strategy_words;
    const rs_switch_label *switches;

    /* Its framework's names for the files beside the tensors, as patterns with spaces between. */
    const char *file_names[RS_FILE_ROLE_COUNT];
    /* Patterns of what the framework writes at every save, though the reader only carries it.
     * --force may delete these files with the checkpoint. */
    const char *saved_along;

    /* Optional: gives a shard a runtime name of this framework, and all that the name implies. */
    void (*set_runtime_name)(rs_shard *shard, const char *name);
    /* Looks at names and magic bytes only. */
    bool (*probe)(const rs_source *source);
    /* Optional: for a folder that is no checkpoint but keeps one, as a download cache does, sets
     * `path` to that checkpoint. */
    rs_status (*locate)(const char **path, const rs_source *source, rs_error *err);
    /* Optional, for a folder that jobs add steps to: the subfolder that its pointer file names.
     * Leaves `name` as it is without that file. */
    rs_status (*current_step)(const char **name, rs_source *source, rs_error *err);
    /* Optional: whether a job has saved over the files that reshard.json lists, under their names.
     */
    rs_status (*is_saved_over)(bool *out, rs_source *source, rs_error *err);
    /* Fills the source's metadata from headers. A folder is described already. */
    rs_status (*read)(rs_source *source, rs_error *err);
    /* Optional, both or neither: whether the file of --args is one of its framework's, and what
     * that file asks for. The second may choose any format of that framework. */
    bool (*is_job)(const rs_job_reader *reader);
    rs_status (*read_job)(rs_job_reader *reader);
    /* Optional: refuses a topology that the framework cannot run. */
    rs_status (*check)(const rs_topology *topology, rs_error *err);
    /* Optional: plans the topology, the shards, their flat ranges and the slots, all once. The
     * default is rs_plan_topology, then rs_plan_shards; a hook calls them among its own steps. */
    rs_status (*plan_layout)(rs_plan *target, rs_error *err);
    /* Lays out every file. It changes neither the layout nor the slots. */
    rs_status (*plan_files)(rs_plan *target, rs_error *err);
    /* For a one-file format that does not store tensors as plain bytes; else NULL. */
    const rs_encoder *encoder;
    /* Optional: adds members to reshard.json. */
    void (*describe)(rs_json_writer *json, const rs_metadata *metadata);
} rs_format;

static inline bool rs_format_can(const rs_format *format, unsigned capability) {
    return format->capabilities & capability;
}

#endif
