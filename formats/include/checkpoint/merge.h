/* Merging LoRA adapters into their base model. */
#ifndef RS_CHECKPOINT_MERGE_H
#define RS_CHECKPOINT_MERGE_H

#include "tensor/metadata.h"
#include "tensor/notes.h"

typedef struct rs_merge {
    const rs_metadata *base; /* NULL if the source holds its own */
    /* With --base: the job as first opened, with its own config or --config if it has either. */
    const rs_metadata *configured;
    bool lends_config;      /* the source has no config, and was read with the base's */
    rs_dtype dtype;         /* that the weights will be cast to, or RS_NO_DTYPE */
    const char *rules_path; /* or NULL */
    rs_disk *disk;
    rs_notes *notes;
} rs_merge;

/* Replaces a source with adapters by the tuned model: the base, with the adapters merged in and
 * with whatever else the job has saved, such as PEFT's modules_to_save. */
rs_status rs_merge_adapters(const rs_metadata **source, const rs_merge *merge, rs_error *err);

/* The config to read a job with that has none: its base's, which tells how fused layers divide. It
 * has the job's vocabulary, and is of a body alone or of a language model. A head that the job has
 * saved is untied, unless its files tie it. */
rs_status rs_merge_lend_config(json_object **out, const rs_model *job, const rs_model *base,
                               bool is_body, rs_arena *arena, rs_error *err);

/* PEFT's file in a folder that was read for other files, or NULL. */
const rs_attachment *rs_adapters_file(const rs_metadata *metadata);
/* A job's state has only what it trains, where that `file` also has a frozen embedding or head that
 * the job has resized. Names one that the job lacks, and `base` too unless NULL; or gives NULL. */
rs_status rs_find_frozen_layer(const char **out, const rs_metadata *file, const rs_metadata *job,
                               const rs_metadata *base, rs_error *err);
/* That file if the folder was read for a model without those adapters, or NULL.
 * transformers applies them as it loads that model. */
const rs_attachment *rs_unread_adapters(const rs_metadata *metadata);
/* Refuses such a folder unless its model is the one that those adapters were trained on. Tools
 * also save a merged model beside its adapters, and the files look the same. */
rs_status rs_merge_check_unread(const rs_metadata *folder, rs_disk *disk, rs_error *err);

/* Removes a README.md that PEFT has written, which would label a whole model as adapters. */
rs_status rs_drop_adapter_card(rs_metadata *metadata, rs_notes *notes, rs_error *err);

#endif
