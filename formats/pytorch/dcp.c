/* The `dcp` format: what torch.distributed.checkpoint saves of a model, its optimizer and more. */
#include "tree.h"

#include <stdlib.h>

#define STEP_FOLDERS "step-[0-9]*"

/* Paddle's distributed checkpoints have files such as 0_0.distcp. */
static bool probe(const rs_source *source) {
    RS_EACH (name, source->names)
        if (rs_starts_with(*name, "__") && rs_ends_with(*name, ".distcp"))
            return true;
    const rs_profile *profile;
    return rs_source_has(source, RS_DCP_METADATA) ||
           (rs_profile_find(&profile, source, RS_DCP_FORMAT, NULL, source->probe_failure) ==
                RS_OK &&
            profile->parts[0].name);
}

/* A run's folder has step-N folders. As in torchtitan, the highest number counts. */
static rs_status locate_step(const char **path, const rs_source *source, rs_error *err) {
    const char *newest = NULL;
    long long most = -1;
    RS_EACH (name, source->names) {
        char *end = NULL;
        long long step =
            rs_matches_any(STEP_FOLDERS, *name, 0) ? strtoll(strchr(*name, '-') + 1, &end, 10) : -1;
        if (end && !*end && step > most) {
            most = step;
            newest = *name;
        }
    }
    return newest ? rs_path_join(path, source->folder, newest, source->metadata->arena, err)
                  : RS_OK;
}

/* PyTorch pickles its metadata in frames, of protocol 4 or later. We write protocol 2. */
static rs_status is_saved_over(bool *out, rs_source *source, rs_error *err) {
    const rs_profile *profile;
    const char *name = RS_DCP_METADATA;
    const char *path;
    rs_path_kind kind;
    size_t index;
    unsigned char start[3] = {0};
    RS_TRY(rs_profile_find(&profile, source, RS_DCP_FORMAT, NULL, err));
    if (profile->parts[0].name)
        RS_TRY(rs_path_join(&name, profile->parts[0].name, name, source->metadata->arena, err));
    RS_TRY(rs_source_locate(&path, &kind, source, name, err));
    if (kind == RS_PATH_FILE) {
        RS_TRY(rs_source_open(&index, source, name, err));
        rs_file *file = source->metadata->files.items[index];
        RS_TRY(rs_file_read(start, file, 0, rs_min(sizeof start, file->size), err));
    }
    *out = memcmp(start, "\x80\x04\x95", sizeof start) == 0 ||
           memcmp(start, "\x80\x05\x95", sizeof start) == 0;
    return RS_OK;
}

/* Nothing in DCP's own files says that two names are one weight. */
static void describe(rs_json_writer *json, const rs_metadata *metadata) {
    rs_json_begin_object(json, RS_TREE_TIES);
    RS_EACH (shard, metadata->layout.shards)
        if (shard->is_alias)
            rs_json_put_string(json, shard->name,
                               rs_layout_original(&metadata->layout, shard)->name);
    rs_json_end_object(json);
}

const rs_option rs_tree_root_options[] = {
    {.name = "roots",
     .value = "MODEL,OPTIMIZER",
     .help = "dcp, torch-file: where the job keeps them (default model,optimizer)",
     .parse = rs_parse_text,
     .offset = offsetof(rs_tree_options, roots),
     .flags = RS_WRITE_OPTION},
    {.name = "model-root",
     .value = "KEY",
     .help = "dcp, torch-file: which of several models to read, such as student",
     .parse = rs_parse_text,
     .offset = offsetof(rs_tree_options, model_root),
     .flags = RS_READ_OPTION},
    {0},
};

static const rs_strategy_word strategy_words[] = {{RS_FSDP_SCHEME, RS_STAGE3}, {0}};

const rs_format rs_format_dcp = {
    .name = RS_DCP_FORMAT,
    .framework = RS_CANONICAL,
    .parallelism = RS_HAS_SHARDING,
    .capabilities = RS_TREE_CAPABILITIES,
    .options = rs_tree_root_options,
    .options_size = sizeof(rs_tree_options),
    .strategy_words = strategy_words,
    .file_names =
        {
            [RS_FILE_DATALOADER] = "data.pt",
            [RS_FILE_LOOP_STATE] = "meta.pt",
            [RS_FILE_STEP_FOLDER] = STEP_FOLDERS,
            [RS_FILE_TENSORS] = "*.distcp *.metadata *.pt",
        },
    .saved_along = RS_TRAINER_FILES,
    .probe = probe,
    .locate = locate_step,
    .is_saved_over = is_saved_over,
    .read = rs_tree_read,
    .plan_layout = rs_tree_plan_layout,
    .plan_files = rs_tree_plan_files,
    .describe = describe,
};
