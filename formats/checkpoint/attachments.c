/* Finding the files that no reader accounts for, and telling what they are from their names. */
#include "checkpoint/attachments.h"

#include "checkpoint/losses.h"
#include "checkpoint/source.h"
#include "store/checksums.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>

static const char *const belonging_names[RS_BELONGING_COUNT] = {
    "model", "run", "ranks", "user", "weights", "reader",
};

typedef struct file_kind {
    const char *patterns; /* with spaces between them; a folder's covers all that is in it */
    rs_belonging belonging;
    const char *state; /* that it holds, or NULL */
    const char *what;
    bool is_per_rank; /* even if its name shows no rank */
    bool is_portable;
} file_kind;

/* The first that matches counts. */
static const file_kind kinds[] = {
    {.patterns = ".* *.log log.txt logs log runs wandb tensorboard vdl *tfevents* vdlrecords.* "
                 "nohup.out slurm-* trainer_state.* training_args.* *_results.json args.json "
                 "zero_to_fp32.py __pycache__ metrics.jsonl timers.jsonl",
     .belonging = RS_OF_RUN},
    {.patterns = "README.md LICEN[CS]E* NOTICE* USE_POLICY* generation_config.json tokenizer* "
                 "*_tokenizer *.model *.model.v[0-9]* *.tiktoken *.spm *.bpe bpe.codes tekken.json "
                 "*.jinja special_tokens_map.json added_tokens.json *vocab*.json vocab*.txt "
                 "dict.txt merges.txt normalizer.json chat_template* additional_chat_templates "
                 "*processor_config.json feature_extractor_config.json modules.json "
                 "sentence_*_config.json config_sentence_transformers.json [0-9]_[A-Z]* "
                 "quantize_config.json quant_config.json hf_quant_config.json modeling*.py "
                 "configuration*.py tokenization*.py *processing*.py feature_extraction*.py",
     .belonging = RS_OF_MODEL},
    {.patterns = "rng_state* random_states_*", .belonging = RS_OF_RANKS},
    {.patterns = "adapter_config.json", .belonging = RS_OF_MODEL, .state = RS_STATE_ADAPTERS},
    {.patterns = "*.py *.md *.sh *.txt *.yaml *.yml *.toml *config.json", .belonging = RS_OF_USER},
    {.patterns = "adapter_model.*",
     .belonging = RS_OF_MODEL,
     .state = RS_STATE_ADAPTERS,
     .what = "the adapters"},
    {.patterns = "ema ema[._-]* *[._-]ema *[._-]ema[._-]*",
     .belonging = RS_OF_RUN,
     .state = "ema",
     .what = "the average of the weights (EMA)"},
    {.patterns = "optimizer optimizer[._-]* optim optim[._-]* *.pdopt *optim_states.pt "
                 "distrib_optim.pt master_weights*",
     .belonging = RS_OF_RUN,
     .state = RS_STATE_OPTIMIZER,
     .what = "the unread optimizer state"},
    {.patterns = "scheduler*.pt scheduler*.bin lr_scheduler*",
     .belonging = RS_OF_RUN,
     .state = "scheduler",
     .what = "the learning rate's schedule",
     .is_portable = true},
    {.patterns = "scaler*.pt",
     .belonging = RS_OF_RUN,
     .state = "scaler",
     .what = "the loss scaler",
     .is_portable = true},
    {.patterns = "*dataloader* *data_loader* dl_state* sampler*.bin data.pt",
     .belonging = RS_OF_RUN,
     .state = "dataloader",
     .what = "the data loader's position",
     .is_per_rank = true,
     .is_portable = true},
    {.patterns = "meta.pt custom_checkpoint_*.pkl",
     .belonging = RS_OF_RUN,
     .state = "client-state",
     .what = "the training loop's state",
     .is_portable = true},
    {.patterns = "model.safetensors* model-*.safetensors pytorch_model* tf_model* flax_model* "
                 "rust_model.ot consolidated* model_state*.pdparams* *.gguf *.onnx *.tflite onnx "
                 "openvino coreml original",
     .belonging = RS_OF_WEIGHTS},
};

static const file_kind unknown = {.belonging = RS_OF_USER};

/* Folders that are no part of this checkpoint: other steps, and the records of other tools. */
#define OTHER_FOLDERS                                                                              \
    "checkpoint-[0-9]* tmp-checkpoint-* global_step[0-9_]* iter_[0-9]* step-[0-9]* *.partial "     \
    "abandoned-[0-9]* .git .cache"
/* What a reader that skips the optimizer may leave unopened. */
#define TENSOR_FILES "*.distcp *.metadata *.pdparams *.pt *.safetensors *model_meta.json"
/* Files that show their folder to be another save, whatever its name. */
#define MARKS_OF_SAVES "reshard.json trainer_state.json *_model_states.pt"

static bool matches(const char *patterns, const char *name) {
    for (const char *at = patterns; *at; at += strspn(at, " ")) {
        char pattern[64];
        int length = (int)strcspn(at, " ");
        snprintf(pattern, sizeof pattern, "%.*s", length, at);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
        at += length;
    }
    return false;
}

static const char *last_part(const char *name) {
    return strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
}

/* `folder` is the kind of the folder that holds the name, or NULL for one of the checkpoint's own.
 * Inside any other, only hidden files and logs are of another kind, and state if it is unknown. */
static const file_kind *kind_of(const char *name, const file_kind *folder) {
    const file_kind *kind = kinds;
    while (kind < kinds + RS_COUNT(kinds) && !matches(kind->patterns, last_part(name)))
        kind++;
    if (kind == kinds + RS_COUNT(kinds))
        return folder ? folder : &unknown;
    if (!folder || (kind == kinds && !folder->state))
        return kind;
    return folder->belonging == RS_OF_USER && kind->belonging == RS_OF_RUN ? kind : folder;
}

void rs_attachments_to_json(rs_json_writer *json, const char *key, const rs_metadata *metadata) {
    if (metadata->attachments.count == 0)
        return;
    rs_json_begin_object(json, key);
    RS_EACH (attachment, metadata->attachments) {
        rs_json_begin_object(json, attachment->name);
        rs_json_put_string(json, "of", belonging_names[attachment->belonging]);
        if (attachment->state)
            rs_json_put_string(json, "state", attachment->state);
        rs_json_end_object(json);
    }
    rs_json_end_object(json);
}

bool rs_attachment_from_json(rs_attachment *attachment, const json_object *described) {
    const json_object *entry = rs_json_get(described, attachment->name);
    for (int belonging = 0; belonging < RS_BELONGING_COUNT; belonging++) {
        if (!rs_same(belonging_names[belonging], rs_json_string(rs_json_get(entry, "of"))))
            continue;
        attachment->belonging = belonging;
        attachment->state = rs_json_string(rs_json_get(entry, "state"));
        return true;
    }
    return false;
}

rs_status rs_attachment_read(const char **out, const rs_attachment *attachment, rs_arena *arena,
                             rs_error *err) {
    rs_file *file = attachment->file;
    char *bytes;
    RS_NEW(bytes, file->size + 1, arena, err);
    *out = bytes;
    RS_TRY(rs_checksums_compare_range(file, 0, file->size, err));
    return rs_file_read(bytes, file, 0, file->size, err);
}

bool rs_is_editable(const char *name, const json_object *described) {
    const file_kind *kind = kind_of(name, NULL);
    rs_attachment attachment = {.name = name};
    if (!rs_attachment_from_json(&attachment, described))
        return rs_same(name, "config.json") || (kind->belonging == RS_OF_MODEL && !kind->what);
    if (attachment.state)
        return attachment.belonging == RS_OF_MODEL && !kind->what;
    return attachment.belonging == RS_OF_MODEL || attachment.belonging == RS_OF_USER ||
           attachment.belonging == RS_OF_WEIGHTS ||
           (kind == kinds && !matches("trainer_state.* training_args.*", name));
}

/* ---- Attaching. ---- */

static rs_status attach(rs_source *source, rs_attachment attachment, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    size_t file;
    RS_TRY(rs_source_open(&file, source, attachment.name, err));
    RS_TRY(rs_source_ignore(source, attachment.name, err));
    RS_TRY(rs_arena_printf(&attachment.name, metadata->arena, err, "%s", attachment.name));
    attachment.file = metadata->files.items[file];
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

rs_status rs_source_attach(rs_source *source, const char *name, rs_belonging belonging,
                           rs_error *err) {
    if (rs_metadata_attachment(source->metadata, name) || !rs_source_has(source, name))
        return RS_OK;
    return attach(source, (rs_attachment){.name = name, .belonging = belonging}, err);
}

/* A file that nothing depends on is taken as it is: it may be a pointer of Git LFS, or differ from
 * node to node. One that cannot be read is a loss, and no reason to refuse the rest. */
static rs_status attach_loosely(rs_source *source, rs_attachment attachment, const char *path,
                                rs_error *err) {
    rs_metadata *metadata = source->metadata;
    if (rs_map_get(&source->opened, attachment.name) != RS_NONE)
        return attach(source, attachment, err);
    rs_status status = rs_file_open(&attachment.file, source->disk, path, err);
    if (status == RS_EIO && errno == EACCES)
        return rs_metadata_declare(metadata, (rs_extra_state){.name = RS_STATE_FILES}, err,
                                   "%s, which you may not read", attachment.name);
    RS_TRY(status);
    RS_PUSH(metadata->files, attachment.file, metadata->arena, err);
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

static bool has_adapters(const rs_model *model) {
    RS_EACH (param, model->params)
        if (strstr(param->name, "lora_"))
            return true;
    return false;
}

/* Declares the state that a file or folder holds by its name, and gives the kind of its files. */
static rs_status declare(file_kind *kind, rs_source *source, const char *name, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const char *what = kind->what;
    kind->what = NULL;
    if (source->attachments && rs_metadata_state(metadata, kind->state) &&
        rs_metadata_state(metadata, kind->state)->is_portable)
        return RS_OK; /* the description has declared it */
    if (rs_same(kind->state, RS_STATE_ADAPTERS) && has_adapters(&metadata->model)) {
        kind->belonging = RS_OF_WEIGHTS;
        return RS_OK;
    }
    if (rs_same(kind->state, RS_STATE_OPTIMIZER) && rs_model_is_trained(&metadata->model))
        kind->state = "other-optimizer";
    rs_extra_state state = {
        .name = kind->state,
        .format = metadata->format,
        .is_per_rank = kind->is_per_rank || matches("*rank* *shard[0-9]* *[tp]p[0-9]*", name),
        .is_portable = kind->is_portable,
        .is_of_model = kind->belonging == RS_OF_MODEL,
    };
    return rs_metadata_declare(metadata, state, err, "%s in %s", what, name);
}

static bool has_used_files(const rs_source *source, const char *folder) {
    return rs_map_get(&source->entered, folder) != RS_NONE;
}

/* Whether the checkpoint's description has attachments in a folder. */
static bool is_listed(const rs_source *source, const char *folder) {
    RS_JSON_EACH (entry, source->attachments)
        if (rs_starts_with(entry.key, folder) && entry.key[strlen(folder)] == '/')
            return true;
    return false;
}

static rs_status attach_entry(rs_source *source, const char *name, const file_kind *folder,
                              rs_error *err);

/* An unknown folder with a config of its own is a part of the model, such as a projector. */
static rs_status attach_folder(rs_source *source, const char *name, file_kind kind, rs_error *err) {
    rs_names names;
    bool is_own = has_used_files(source, name);
    bool is_unknown = kind.belonging == RS_OF_USER && !is_own && !is_listed(source, name);
    if (!is_own && !is_listed(source, name) && matches(OTHER_FOLDERS, last_part(name)))
        return RS_OK;
    RS_TRY(rs_source_list(&names, source, name, err));
    RS_EACH (inner, names) {
        if (is_unknown && matches(MARKS_OF_SAVES, *inner))
            return RS_OK;
        if (is_unknown && rs_same(*inner, "config.json"))
            kind.belonging = RS_OF_MODEL;
    }
    if (kind.what && !is_own && names.count > 0)
        RS_TRY(declare(&kind, source, name, err));
    RS_EACH (inner, names) {
        const char *inner_name;
        RS_TRY(rs_path_join(&inner_name, name, *inner, source->metadata->arena, err));
        RS_TRY(attach_entry(source, inner_name, is_own ? NULL : &kind, err));
    }
    return RS_OK;
}

/* Links to files are followed, as a download cache has nothing else. A link to a folder may lead to
 * a whole data set or back here, and is followed only by readers. */
static rs_status attach_entry(rs_source *source, const char *name, const file_kind *folder,
                              rs_error *err) {
    const rs_io *io = rs_disk_io(source->disk);
    const char *path;
    rs_path_kind found;
    struct stat status;
    if (rs_map_get(&source->used, name) != RS_NONE ||
        matches(".nfs* reshard-saves.json", last_part(name)))
        return RS_OK;
    RS_TRY(rs_source_locate(&path, &found, source, name, err));
    bool follows = found != RS_PATH_FOLDER || has_used_files(source, name);
    bool exists = rs_call(io, stat, path, follows, &status) == 0;
    if (!exists && errno != ENOENT && errno != ELOOP)
        return rs_fail(err, RS_EIO, "cannot look at %s: %s", path, strerror(errno));
    const file_kind *known = kind_of(name, folder);
    file_kind kind = *known;
    if (source->options->skips_optimizer &&
        (rs_same(kind.state, RS_STATE_OPTIMIZER) ||
         (known == &unknown && found == RS_PATH_FILE && matches(TENSOR_FILES, name))))
        return RS_OK;
    if (exists && S_ISDIR(status.st_mode))
        return attach_folder(source, name, kind, err);
    if (!folder && matches("*.py", name) && kind.belonging == RS_OF_USER &&
        rs_json_get(source->metadata->model.config, "auto_map"))
        kind.belonging = RS_OF_MODEL;
    bool is_needed = kind.belonging == RS_OF_MODEL || kind.state;
    if (!rs_is_utf8(name))
        return rs_metadata_declare(source->metadata, (rs_extra_state){.name = RS_STATE_FILES}, err,
                                   "%s, whose name is not UTF-8", name);
    if (!exists || !S_ISREG(status.st_mode)) {
        rs_extra_state state = {.name = RS_STATE_FILES,
                                .is_of_model = kind.belonging == RS_OF_MODEL};
        if (is_needed)
            return rs_metadata_declare(source->metadata, state, err, "%s, which is no file", name);
        return rs_note(&source->notes, err, "%s is no file, and stays behind", name);
    }
    rs_attachment attachment = {.name = name};
    if (rs_attachment_from_json(&attachment, source->attachments) &&
        (!kind.what || !attachment.state))
        return attach_loosely(source, attachment, path, err);
    if (kind.what)
        RS_TRY(declare(&kind, source, name, err));
    attachment.belonging = kind.belonging;
    attachment.state = kind.state;
    return is_needed ? attach(source, attachment, err)
                     : attach_loosely(source, attachment, path, err);
}

rs_status rs_source_attach_state(rs_source *source, const char *name, const char *state,
                                 rs_error *err) {
    const char *path;
    rs_path_kind found;
    file_kind kind = {.belonging = RS_OF_RUN, .state = state};
    RS_TRY(rs_source_locate(&path, &found, source, name, err));
    if (found == RS_PATH_FILE && !rs_metadata_attachment(source->metadata, name))
        return attach(source, (rs_attachment){.name = name, .belonging = RS_OF_RUN, .state = state},
                      err);
    if (found != RS_PATH_FOLDER)
        return RS_OK;
    RS_TRY(attach_folder(source, name, kind, err));
    return rs_source_ignore(source, name, err);
}

rs_status rs_source_attach_rest(rs_source *source, rs_error *err) {
    RS_TRY(rs_source_attach(source, "trainer_state.json", RS_OF_RUN, err));
    RS_TRY(rs_source_attach(source, "trainer_state.bin", RS_OF_RUN, err));
    RS_EACH (name, source->names)
        RS_TRY(attach_entry(source, *name, NULL, err));
    return RS_OK;
}
