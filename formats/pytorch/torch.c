/* The formats `torch` and `torch-file`: a state tree in torch.save files. */
#include "tree.h"

#include "container/shard_set.h"

/* The name of the first entry in a file of the folder; empty if that is absent or no zip archive.
 */
static rs_status first_entry(rs_label *out, const rs_source *source, const char *name,
                             rs_error *err) {
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    *out = (rs_label){""};
    RS_TRY(rs_source_locate(&path, &kind, source, name, err));
    if (kind != RS_PATH_FILE)
        return RS_OK;
    RS_TRY(rs_file_open(&file, source->disk, path, err));
    return rs_zip_first_name(out, file, err);
}

/* An export needs only the model that save_pretrained put in the folder, which `hf` reads. That
 * format also carries an optimizer.pt that is no archive, as before PyTorch 1.6. */
static bool probe_folder(const rs_source *source) {
    const rs_profile *profile;
    if ((source->options->prefers_final_weights || source->options->skips_optimizer) &&
        (rs_shard_set_exists(source, "model") || rs_source_has(source, "pytorch_model.bin")))
        return false;
    rs_label entry;
    const char *optimizer =
        rs_source_has(source, "optimizer.pt") ? "optimizer.pt" : "optimizer.bin";
    if (rs_source_has(source, optimizer) && !rs_source_has(source, "pytorch_model_fsdp.bin") &&
        (first_entry(&entry, source, optimizer, source->probe_failure) != RS_OK || !entry.text[0]))
        return false;
    return rs_profile_find(&profile, source, RS_TORCH_FORMAT, NULL, source->probe_failure) ==
               RS_OK &&
           profile;
}

/* A zip archive, or the pickled magic number that torch.save began with before PyTorch 1.6. */
static bool probe_file(const rs_source *source) {
    rs_label first = {""};
    if (memcmp(source->head, "PK\3\4", 4) != 0)
        return memcmp(source->head, "\x80\x02\x8A\x0A", 4) == 0;
    rs_zip_first_name(&first, source->file, source->probe_failure);
    return rs_ends_with(first.text, "/data.pkl") ||
           rs_matches_any("*.pt *.pth *.ckpt *.bin", source->file->path, 0);
}

/* torch.save records a file's name inside it, where ours have a stream's. */
static rs_status is_saved_over(bool *out, rs_source *source, rs_error *err) {
    static const char *const names[] = {"optimizer.pt", "optimizer.bin"};
    for (size_t i = 0; i < RS_COUNT(names); i++) {
        rs_label entry;
        RS_TRY(first_entry(&entry, source, names[i], err));
        *out |= rs_starts_with(entry.text, "optimizer/");
    }
    return RS_OK;
}

static const rs_option folder_options[] = {
    {.name = "max-shard-size",
     .value = "SIZE",
     .help = RS_SHARD_SIZE_HELP,
     .parse = rs_parse_size,
     .offset = offsetof(rs_tree_options, shard_bytes),
     .flags = RS_WRITE_OPTION},
    {0},
};

const rs_format rs_format_torch = {
    .name = RS_TORCH_FORMAT,
    .framework = RS_CANONICAL,
    .cut_by_loader = RS_HAS_SHARDING,
    .capabilities = RS_TREE_CAPABILITIES,
    .options = folder_options,
    .options_size = sizeof(rs_tree_options),
    .saved_along = RS_TRAINER_FILES
    "config.json model.safetensors model.safetensors.index.json model-[0-9]*-of-[0-9]*.safetensors",
    .probe = probe_folder,
    .is_saved_over = is_saved_over,
    .read = rs_tree_read,
    .plan_layout = rs_tree_plan_layout,
    .plan_files = rs_tree_plan_files,
};

/* Lightning calls its folders *.ckpt too, so that suffix does not choose this format. */
const rs_format rs_format_torch_file = {
    .name = RS_TORCH_FILE_FORMAT,
    .suffix = ".pt",
    .other_suffix = ".pth",
    .framework = RS_CANONICAL,
    .cut_by_loader = RS_HAS_SHARDING,
    .capabilities = RS_TREE_CAPABILITIES,
    .options = rs_tree_root_options,
    .options_size = sizeof(rs_tree_options),
    .probe = probe_file,
    .read = rs_tree_read,
    .plan_layout = rs_tree_plan_layout,
    .plan_files = rs_tree_plan_files,
};
