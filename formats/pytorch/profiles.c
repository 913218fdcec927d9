#include "profiles.h"

#include <fnmatch.h>
#include <stdio.h>

/* The weights in a file of any container, beside the optimizer's torch.save file. */
#define TWO_FILES(weights_container, weights, optimizer)                                           \
    .parts = {{.container = (weights_container),                                                   \
               .name = (weights),                                                                  \
               .mount = "model",                                                                   \
               .holds = RS_PART_MODEL},                                                            \
              {.container = RS_IN_ARCHIVE,                                                         \
               .name = (optimizer),                                                                \
               .mount = "optimizer",                                                               \
               .holds = RS_PART_OPTIMIZER}},                                                       \
    .model = "model."

static const rs_profile profiles[] = {
    /* transformers' Trainer. accelerate's save_state has the same containers under FSDP. */
    {.name = "trainer-fsdp-sharded",
     .format = RS_DCP_FORMAT,
     .marks = "pytorch_model_fsdp_0",
     .parts = {{.container = RS_IN_DCP, .name = "pytorch_model_fsdp_0", .holds = RS_PART_MODEL},
               {.container = RS_IN_DCP, .name = "optimizer_0", .holds = RS_PART_OPTIMIZER}},
     .tool = &rs_tool_trainer},
    {.name = "trainer-fsdp-full",
     .format = RS_TORCH_FORMAT,
     .marks = "pytorch_model_fsdp.bin",
     TWO_FILES(RS_IN_ARCHIVE, "pytorch_model_fsdp.bin", "optimizer.bin"),
     .tool = &rs_tool_trainer},
    {.name = "trainer",
     .format = RS_TORCH_FORMAT,
     .marks = RS_TRAINER_STATE " optimizer.pt model.safetensors*",
     TWO_FILES(RS_IN_SAFETENSORS, "model", "optimizer.pt"),
     .is_by_position = true,
     .is_default = true,
     .tool = &rs_tool_trainer},
    {.name = RS_PEFT_PROFILE,
     .format = RS_TORCH_FORMAT,
     .marks = RS_TRAINER_STATE " optimizer.pt adapter_model.safetensors",
     TWO_FILES(RS_IN_SAFETENSORS, "adapter_model", "optimizer.pt"),
     .is_by_position = true,
     .tool = &rs_tool_trainer},
    {.name = "trainer-pickled",
     .format = RS_TORCH_FORMAT,
     .marks = RS_TRAINER_STATE " optimizer.pt pytorch_model.bin",
     TWO_FILES(RS_IN_ARCHIVE, "pytorch_model.bin", "optimizer.pt"),
     .is_by_position = true,
     .tool = &rs_tool_trainer},

    /* accelerate's save_state without FSDP. */
    {.name = "accelerate",
     .format = RS_TORCH_FORMAT,
     .marks = "optimizer.bin model.safetensors*",
     TWO_FILES(RS_IN_SAFETENSORS, "model", "optimizer.bin"),
     .is_by_position = true,
     .tool = &rs_tool_trainer},
    {.name = "accelerate-pickled",
     .format = RS_TORCH_FORMAT,
     .marks = "optimizer.bin pytorch_model.bin",
     TWO_FILES(RS_IN_ARCHIVE, "pytorch_model.bin", "optimizer.bin"),
     .is_by_position = true,
     .tool = &rs_tool_trainer},

    /* Lightning. */
    {.name = "lightning-distributed",
     .format = RS_DCP_FORMAT,
     .marks = "meta.pt",
     .loop_key = RS_LIGHTNING_VERSION,
     .parts = {{.container = RS_IN_DCP, .holds = RS_PART_TREE},
               {.container = RS_IN_ARCHIVE, .name = "meta.pt", .holds = RS_PART_LOOP}},
     .optimizer = "optimizer_0.",
     .tool = &rs_tool_lightning},
    {.name = "lightning",
     .format = RS_TORCH_FILE_FORMAT,
     .loop_key = RS_LIGHTNING_VERSION,
     .parts = {{.container = RS_IN_ARCHIVE,
                .holds = RS_PART_MODEL | RS_PART_OPTIMIZER | RS_PART_LOOP}},
     .model = "state_dict.",
     .optimizer = "optimizer_states.0.",
     .is_by_position = true,
     .tool = &rs_tool_lightning},

    /* torchtitan has its weights at the top, and each parameter has its own settings. */
    {.name = "torchtitan",
     .format = RS_DCP_FORMAT,
     .keys = "train_state.step lr_scheduler.last_epoch",
     .parts = {{.container = RS_IN_DCP, .holds = RS_PART_TREE}},
     .tool = &rs_tool_torchtitan},

    /* verl. Its reader makes the tree from rank 0's files. */
    {.name = "verl",
     .format = RS_VERL_FORMAT,
     .parts = {{.container = RS_IN_ARCHIVE, .holds = RS_PART_MODEL | RS_PART_OPTIMIZER}},
     .is_default = true},

    /* A job's own script. These fit anything, and so come last. */
    {.name = "dcp",
     .format = RS_DCP_FORMAT,
     .parts = {{.container = RS_IN_DCP, .holds = RS_PART_TREE}},
     .is_default = true},
    {.name = "file",
     .format = RS_TORCH_FILE_FORMAT,
     .parts = {{.container = RS_IN_ARCHIVE, .holds = RS_PART_TREE}},
     .is_by_position = true,
     .is_default = true},
};

size_t rs_profile_part(const rs_profile *profile, unsigned holds) {
    for (size_t i = 0; i < RS_MOST_PARTS; i++)
        if (profile->parts[i].holds & holds)
            return i;
    return RS_NONE;
}

const rs_profile *rs_profile_named(const char *format, const char *name) {
    const rs_profile *usual = NULL;
    for (const rs_profile *each = profiles; each < profiles + RS_COUNT(profiles); each++) {
        if (!rs_same(each->format, format))
            continue;
        if (rs_same(each->name, name))
            return each;
        usual = each->is_default ? each : usual;
    }
    return usual;
}

/* Whether each pattern matches a key of the tree, or without a tree a name in the folder. */
static bool all_match(const char *patterns, const rs_source *source, const rs_state_tree *tree) {
    for (const char *at = patterns; at && *at; at += strspn(at, " ")) {
        rs_label pattern;
        bool is_found = false;
        snprintf(pattern.text, sizeof pattern.text, "%.*s", (int)strcspn(at, " "), at);
        size_t count = tree ? tree->entries.count : source->names.count;
        for (size_t i = 0; i < count && !is_found; i++)
            is_found = fnmatch(pattern.text,
                               tree ? tree->entries.items[i].key : source->names.items[i], 0) == 0;
        if (!is_found)
            return false;
        at += strcspn(at, " ");
    }
    return true;
}

/* A file that cannot be parsed has no such key, and is left to whoever reads or carries it. */
static rs_status has_loop_key(bool *out, const rs_profile *profile, const rs_source *source,
                              rs_arena *scratch, rs_error *err) {
    const char *name = profile->parts[rs_profile_part(profile, RS_PART_LOOP)].name;
    rs_file *file = source->file;
    rs_torch_archive archive;
    const char *path;
    rs_path_kind kind;
    *out = false;
    if (name) {
        RS_TRY(rs_source_locate(&path, &kind, source, name, err));
        if (kind != RS_PATH_FILE)
            return RS_OK;
        RS_TRY(rs_file_open(&file, source->disk, path, err));
    }
    rs_status status = rs_torch_load_file(&archive, file, scratch, err);
    *out = status == RS_OK && rs_py_get(archive.root, profile->loop_key);
    return status == RS_ECORRUPT || status == RS_EUNSUPPORTED ? RS_OK : status;
}

rs_status rs_profile_find(const rs_profile **out, const rs_source *source, const char *format,
                          const rs_state_tree *tree, rs_error *err) {
    *out = NULL;
    for (const rs_profile *each = profiles; each < profiles + RS_COUNT(profiles) && !*out; each++) {
        bool fits = rs_same(each->format, format) && all_match(each->marks, source, NULL) &&
                    (!each->keys || (tree && all_match(each->keys, source, tree)));
        if (fits && each->loop_key)
            RS_TRY_IN_SCRATCH(scratch, has_loop_key(&fits, each, source, &scratch, err));
        *out = fits ? each : NULL;
    }
    return RS_OK;
}
