/* What a checkpoint format provides. A reader and a writer never know of another format. */
#ifndef RS_CHECKPOINT_FORMAT_H
#define RS_CHECKPOINT_FORMAT_H

#include "checkpoint/encoder.h"
#include "checkpoint/source.h"
#include "checkpoint/target.h"

/* The kinds of parallelism that a format's files express. */
enum {
    RS_HAS_TP = 1 << 0,
    RS_HAS_PP = 1 << 1,
    RS_HAS_EP = 1 << 2,
    RS_HAS_SHARDING = 1 << 3,
    RS_HAS_ALL = (1 << 4) - 1,
};

typedef struct rs_format {
    const char *name;   /* the word that --to takes */
    const char *suffix; /* of a one-file format's usual file name; NULL for a folder */
    const char *other_suffix;
    const char *framework; /* whose dialects it stores; NULL stores the source's as it is */
    unsigned parallelism;
    bool holds_adapters_alone; /* without the weights that they adapt */
    unsigned cut_by_loader;    /* kinds that may be asked for too, though they change no file */
    bool is_weights_only;      /* it has no place for optimizer state */
    bool holds_any_state;      /* it is ours, and stores what any reader makes portable */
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
    /* Optional: refuses a topology that the framework cannot run. */
    rs_status (*check)(const rs_topology *topology, rs_error *err);
    /* Lays out every file of a target whose model and shards are settled. */
    rs_status (*file_plan)(rs_target *target, rs_error *err);
    /* For a one-file format that does not store tensors as plain bytes; else NULL. */
    const rs_encoder *encoder;
    /* Optional: adds members to reshard.json. */
    void (*describe)(rs_json_writer *json, const rs_metadata *metadata);
} rs_format;

#endif
