/* The list of formats, detection, and reading the metadata of one checkpoint. */
#include "registry/registry.h"

#include "checkpoint/losses.h"
#include "checkpoint/read_ahead.h"
#include "family/adapters.h"
#include "family/scales.h"
#include "open.h"
#include "registry/manifest.h"
#include "store/commit.h"
#include "store/folder.h"
#include "tensor/beta_powers.h"
#include "tensor/derived.h"
#include "tensor/optimizers.h"
#include "tensor/remainders.h"

#include <ctype.h>
#include <fnmatch.h>

#define MOST_PROBED_NAMES 64
/* These would pass for checkpoints, but are only parts of the one around them. */
#define FILES_OF_A_SAVE                                                                            \
    ".* *.partial optimizer* scheduler* scaler* rng_state* training_args* meta.pt *-of-* "         \
    "*_rank_* adapter_model.* *.pdopt"

#define FORMAT(name) extern const rs_format rs_format_##name;
#include "formats.def"
#undef FORMAT

const rs_format *const rs_formats[] = {
#define FORMAT(name) &rs_format_##name,
#include "formats.def"
#undef FORMAT
    NULL,
};

static void list_formats(rs_error *err) {
    for (const rs_format *const *format = rs_formats; *format; format++)
        rs_error_append(err, "%s %s", format == rs_formats ? "" : ",", (*format)->name);
}

rs_status rs_format_named(const rs_format **out, const char *name, rs_error *err) {
    for (const rs_format *const *format = rs_formats; *format; format++) {
        *out = *format;
        if (rs_same((*format)->name, name))
            return RS_OK;
    }
    rs_error_set(err, RS_EUSAGE, "there is no format \"%s\"; ", name);
    if (rs_matches_any("fsdp* pytorch", name, FNM_CASEFOLD))
        rs_error_append(err, "PyTorch's and FSDP's sharded checkpoints are dcp, and ");
    rs_error_append(err, "the formats are");
    list_formats(err);
    return RS_EUSAGE;
}

/* Whether `text` is `word`, in any case and with or without the word's dashes. */
static bool spells(const char *text, const char *word) {
    for (; *word; word++) {
        if (tolower((unsigned char)*text) == tolower((unsigned char)*word))
            text++;
        else if (*word != '-')
            return false;
    }
    return *text == '\0';
}

rs_status rs_parse_strategy(void *field, const rs_option_input *in) {
    for (const rs_format *const *format = rs_formats; *format; format++) {
        for (const rs_strategy_word *each = (*format)->strategy_words; each && each->word; each++) {
            if (spells(in->text, each->word)) {
                *(int *)field = in->option->constant + (int)each->strategy;
                return RS_OK;
            }
        }
    }
    return rs_parse_word(field, in);
}

static bool is_declared_by(const char *option, const char *name) {
    for (const rs_format *const *format = rs_formats; *format; format++)
        if (rs_same((*format)->name, name))
            return rs_format_option(*format, option) != NULL;
    return false;
}

rs_status rs_refuse_foreign_options(const rs_given_options *given, const char *name,
                                    const char *other_name, rs_error *err) {
    RS_EACH (option, *given) {
        if (is_declared_by(option->name, name) || is_declared_by(option->name, other_name))
            continue;
        const char *separator = "; it is an option of";
        rs_error_set(err, RS_EUSAGE, "--%s does not apply to format %s", option->name, name);
        for (const rs_format *const *format = rs_formats; *format; format++) {
            if (!rs_format_option(*format, option->name))
                continue;
            rs_error_append(err, "%s %s", separator, (*format)->name);
            separator = ",";
        }
        return RS_EUSAGE;
    }
    return RS_OK;
}

rs_status rs_source_begin(rs_source *source, const char *path, rs_arena *arena, rs_error *err) {
    rs_metadata *metadata;
    RS_NEW(metadata, 1, arena, err);
    rs_metadata_init(metadata, arena);
    source->metadata = metadata;
    source->formats = rs_formats;
    source->notes = (rs_notes){.arena = arena};
    rs_path_kind kind;
    RS_TRY(rs_path_trim(&metadata->path, path, arena, err));
    RS_TRY(rs_path_kind_of(&kind, source->disk, metadata->path, err));
    if (kind == RS_PATH_ABSENT)
        RS_TRY(rs_path_refuse_url(path, err));
    if (kind == RS_PATH_ABSENT)
        return rs_fail(err, RS_EUSAGE, "%s does not exist; check the path", *path ? path : "\"\"");
    source->folder = metadata->path;
    if (kind == RS_PATH_FOLDER)
        return rs_source_list(&source->names, source, NULL, err);
    RS_TRY(rs_file_open(&source->file, source->disk, metadata->path, err));
    RS_PUSH(metadata->files, source->file, arena, err);
    RS_TRY(rs_file_read(source->head, source->file, 0,
                        rs_min(source->file->size, sizeof source->head), err));
    return rs_path_parent(&source->folder, metadata->path, arena, err);
}

/* Gives NULL for an unknown format. Damage that a probe meets is left for the reader to report. */
static rs_status detect(const rs_format **out, rs_source *source, rs_error *err) {
    *out = NULL;
    source->probe_failure = err;
    for (const rs_format *const *format = rs_formats; *format && !*out; format++) {
        err->status = RS_OK;
        bool may_be = ((*format)->suffix != NULL) == (source->file != NULL) ||
                      rs_format_can(*format, RS_READS_ONE_FILE);
        if (may_be && (*format)->probe(source))
            *out = *format;
        if (err->status == RS_EIO || err->status == RS_ENOMEM)
            return err->status;
    }
    return RS_OK;
}

rs_status rs_is_checkpoint(bool *out, const char *path, rs_disk *disk, rs_arena *arena,
                           rs_error *err) {
    rs_source source = {.disk = disk, .options = &(rs_open_options){0}};
    const rs_format *format;
    RS_TRY(rs_source_begin(&source, path, arena, err));
    RS_TRY(detect(&format, &source, err));
    *out = format || rs_source_has(&source, RS_MANIFEST_NAME);
    return RS_OK;
}

/* A reader that skips the optimizer may leave what came with the weights. */
static void forget_moments(rs_metadata *metadata) {
    size_t kept = 0;
    RS_EACH (param, metadata->model.params)
        for (int slot = RS_MOMENT1; slot < RS_MAX_SLOTS; slot++)
            param->slots[slot] = (rs_slot){0};
    RS_EACH (extent, metadata->extents)
        if (extent->slot <= RS_MASTER)
            metadata->extents.items[kept++] = *extent;
    metadata->extents.count = kept;
}

static rs_status read_metadata(rs_source *source, const rs_format *format, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const rs_given_options *given = &source->options->format_options;
    metadata->format = format->name;
    if (!source->options->shares_options)
        RS_TRY(rs_refuse_foreign_options(given, format->name, NULL, err));
    RS_TRY(rs_format_parse_options(&source->format_options, format, given, metadata->arena, err));
    metadata->has_checksums = source->manifest != NULL;
    if (!source->file)
        RS_TRY(rs_source_describe(source, source->manifest, err));
    RS_TRY(format->read(source, err));
    if (source->options->skips_optimizer)
        forget_moments(metadata);
    RS_TRY(rs_run_refine_optimizers(&metadata->run, &metadata->model, metadata->arena, err));
    int64_t adam_steps = rs_adam_steps(&metadata->model, &metadata->run);
    if (adam_steps != rs_run_optimizer_step(&metadata->run))
        metadata->run.optimizer_step = adam_steps;
    RS_TRY(rs_source_attach_rest(source, err));
    rs_model_link_scales(&metadata->model);
    RS_TRY(rs_metadata_index(metadata, err));
    RS_TRY_IN_SCRATCH(scratch, rs_metadata_find_overlaps(metadata, &scratch, err));
    bool omits_base = source->options->lacks_base || rs_model_omits_base(&metadata->model);
    RS_TRY(rs_metadata_check(metadata, omits_base ? rs_param_is_absent_base : NULL,
                             source->options->faults, err));
    RS_TRY(rs_metadata_join_remainders(metadata, err));
    return rs_metadata_remove_offsets(metadata, err);
}

/* What a folder that no format reads looks like. The first row that a name matches counts. */
static const struct sign {
    const char *patterns;
    const char *likeness;
    const char *needs; /* patterns, of which its kind has at least one; or NULL */
} signs[] = {
    {"adapter_config.json", "a PEFT adapter", "adapter_model.safetensors adapter_model.bin"},
    {"adapter_model.*", "a PEFT adapter", "adapter_config.json"},
    {"*_world_size_*_rank_*.pt fsdp_config.json", "a checkpoint of verl", "model_world_size_*.pt"},
    {"latest_checkpointed_iteration.txt", "a run of Megatron or verl",
     "iter_* release global_step_*"},
    {"actor global_step_[0-9]*", "a run of verl", NULL},
    {"model-*-of-*.safetensors", "a Hugging Face model in several files",
     "model.safetensors.index.json"},
    {"pytorch_model-*-of-*.bin", "a Hugging Face model in several files",
     "pytorch_model.bin.index.json"},
    {"optimizer_[0-9]*", "a checkpoint of the Trainer or accelerate with FSDP",
     "pytorch_model_fsdp_0"},
    {"optimizer.bin", "a checkpoint of the Trainer or accelerate",
     "pytorch_model_fsdp.bin model.safetensors"},
    {"*.pdopt *.pdparams", "a checkpoint of Paddle", "*.pdparams"},
    {"trainer_state.json optimizer.pt scheduler.pt training_args.bin", "a Trainer's checkpoint",
     "model.safetensors pytorch_model_fsdp* global_step* model_state*.pdparams"},
    {"meta.pt", "a distributed checkpoint of Lightning", ".metadata"},
    {"*.gguf *.onnx flax_model* tf_model* _CHECKPOINT_METADATA", "a model for another runtime",
     NULL},
    {"config.json", "a Hugging Face model", "model.safetensors pytorch_model.bin"},
};

static rs_status explain_sign(const struct sign *sign, const rs_source *source, rs_error *err) {
    rs_error_append(err, ". With %s it looks like %s",
                    rs_names_find(&source->names, sign->patterns), sign->likeness);
    if (!sign->needs || rs_names_find(&source->names, sign->needs)) {
        err->status = RS_EUNSUPPORTED;
        return rs_advise(err, ", in a layout that reshard does not read");
    }
    rs_error_append(err, ", but it lacks ");
    for (const char *at = sign->needs; *at; at += strspn(at, " ")) {
        rs_error_append(err, "%s%.*s", at == sign->needs ? "" : " or ", (int)strcspn(at, " "), at);
        at += strcspn(at, " ");
    }
    return rs_advise(err, ". If each node saved to its own disk, give all their folders");
}

/* Names the checkpoints directly inside a folder. Only a few entries are probed. */
static rs_status list_inner(rs_text *out, const rs_source *source, rs_arena *scratch,
                            rs_error *err) {
    size_t found = 0;
    for (size_t i = 0; i < rs_min(source->names.count, MOST_PROBED_NAMES) && found < 4; i++) {
        const char *name = source->names.items[i];
        const char *path;
        bool is_checkpoint = false;
        if (rs_matches_any(FILES_OF_A_SAVE, name, 0))
            continue;
        RS_TRY(rs_path_join(&path, source->folder, name, scratch, err));
        if (rs_is_checkpoint(&is_checkpoint, path, source->disk, scratch, err) == RS_OK &&
            is_checkpoint)
            rs_text_printf(out, "%s%s", found++ ? ", " : "", name);
    }
    return rs_text_check(out, err);
}

bool rs_source_point_inside(const rs_source *source, rs_error *err) {
    const char *below = rs_source_has(source, "checkpoints")              ? ""
                        : rs_names_find(&source->names, "version_[0-9]*") ? "version_<N>/"
                        : rs_source_has(source, "lightning_logs") ? "lightning_logs/version_<N>/"
                                                                  : NULL;
    if (below)
        rs_error_append(err, "; for the run's saves, give %s/%scheckpoints", source->folder, below);
    return below != NULL;
}

rs_status rs_source_fail_unknown(const rs_source *source, rs_status status, rs_error *err) {
    rs_text inner = {.arena = source->metadata->arena};
    RS_TRY_IN_SCRATCH(scratch, list_inner(&inner, source, &scratch, err));
    rs_error_set(err, status, "%s is not a checkpoint in a known format", source->metadata->path);
    if (inner.size > 0)
        return rs_advise(err, ", but it holds %s; give that path", inner.bytes);
    for (const struct sign *sign = signs; sign < signs + RS_COUNT(signs); sign++)
        if (rs_names_find(&source->names, sign->patterns))
            return explain_sign(sign, source, err);
    if (rs_source_point_inside(source, err))
        return status;
    if (!source->file && source->names.count == 0)
        return rs_advise(err, ": the folder is empty");
    rs_error_append(err, ":");
    list_formats(err);
    return rs_advise(err, "; give the folder that holds %s",
                     source->file ? "it" : "the ranks' files, or its run folder");
}

rs_status rs_source_stat(bool *out, struct stat *status, const rs_source *source, const char *name,
                         rs_error *err) {
    const rs_io *io = rs_disk_io(source->disk);
    const char *path;
    RS_TRY(rs_path_join(&path, source->folder, name, source->metadata->arena, err));
    if (rs_path_is_bucket(path)) {
        RS_TRY(rs_path_status(status, source->disk, path, true, err));
        *out = status->st_mode != 0;
        return RS_OK;
    }
    *out = rs_call(io, stat, path, true, status) == 0;
    if (*out || errno == ENOENT || errno == ENOTDIR || errno == EACCES)
        return RS_OK;
    return rs_fail(err, RS_EIO, "cannot look at %s: %s", path, strerror(errno));
}

/* The files in a killed run's DST.partial/new have their sizes and headers, and zeros for what is
 * still to come. The folder is known by its neighbours, whatever path leads to it. */
static rs_status refuse_unfinished(const rs_source *source, rs_error *err) {
    struct stat own;
    struct stat other;
    bool found;
    if (rs_path_is_bucket(source->folder))
        return RS_OK;
    RS_TRY(rs_source_stat(&found, &other, source, "../new", err));
    if (found)
        RS_TRY(rs_source_stat(&found, &own, source, ".", err));
    if (!found || own.st_ino != other.st_ino)
        return RS_OK;
    RS_TRY(rs_source_stat(&found, &other, source, "../lock", err));
    if (!found)
        RS_TRY(rs_source_stat(&found, &other, source, "../journal", err));
    if (!found)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s is an unfinished conversion; run that command again to finish it",
                   source->metadata->path);
}

static rs_status detect_and_read(rs_source *source, const char *path, rs_error *err) {
    if (rs_source_has(source, RS_UNFINISHED_NAME))
        return rs_fail(err, RS_ECORRUPT,
                       "%s is unfinished; wait for the run that writes it, or if that was killed, "
                       "run its command again",
                       source->metadata->path);
    RS_TRY(rs_manifest_load(source, err));
    if (!source->manifest && !source->options->is_own_output)
        RS_TRY(refuse_unfinished(source, err));
    const rs_format *format;
    RS_TRY(detect(&format, source, err));
    const char *recorded = rs_json_string(rs_json_get(source->manifest, "format"));
    if (recorded && rs_format_named(&format, recorded, err) != RS_OK)
        return rs_wrap(err, "%s", path);
    return format ? read_metadata(source, format, err) : RS_OK;
}

static rs_status read_once(rs_source *source, const char *path, rs_arena *arena, rs_error *err) {
    *source = (rs_source){.disk = source->disk, .options = source->options};
    RS_TRY(rs_source_begin(source, path, arena, err));
    RS_TRY(rs_read_ahead_begin(source, err));
    rs_status status = detect_and_read(source, path, err);
    rs_read_ahead_end(source);
    return status;
}

rs_status rs_metadata_open_alone(rs_metadata **out, const char *file_path,
                                 const rs_open_options *options, rs_disk *disk, rs_arena *arena,
                                 rs_error *err) {
    rs_source source = {.disk = disk, .options = options};
    const char *slash = strrchr(file_path, '/');
    const char *folder;
    const rs_format *format;
    size_t kept = 0;
    RS_TRY(rs_path_parent(&folder, file_path, arena, err));
    RS_TRY(rs_source_begin(&source, folder, arena, err));
    bool is_of_adapters = rs_file_has_role(rs_formats, file_path, RS_FILE_ADAPTERS);
    RS_EACH (name, source.names)
        if (rs_same(*name, slash ? slash + 1 : file_path) ||
            (is_of_adapters && rs_file_has_role(rs_formats, *name, RS_FILE_ADAPTER_CONFIG)))
            source.names.items[kept++] = *name;
    source.names.count = kept;
    RS_TRY(detect(&format, &source, err));
    *out = format ? source.metadata : NULL;
    return format ? read_metadata(&source, format, err) : RS_OK;
}

/* A script may replace a head or remove layers, and leave the config as it was. If files that list
 * all their tensors are sound without the config's family, then only the config is wrong. Gives
 * `status` otherwise. */
static rs_status blame_config(rs_source *source, const char *path, rs_status status,
                              rs_error *err) {
    const rs_open_options *options = source->options;
    const rs_metadata *metadata = source->metadata;
    const rs_format *format;
    rs_error failure;
    if (status != RS_ECORRUPT || !metadata || !metadata->model.family || options->config_path ||
        options->rules_path || metadata->model.config == options->fallback_config ||
        rs_format_named(&format, metadata->format, &failure) != RS_OK ||
        !rs_format_can(format, RS_LISTS_ITS_TENSORS))
        return status;
    rs_open_options as_stored = *options;
    as_stored.ignores_family = true;
    as_stored.faults = NULL;
    rs_source second = {.disk = source->disk, .options = &as_stored};
    rs_arena scratch = {0};
    source->has_unfit_config = read_once(&second, path, &scratch, &failure) == RS_OK;
    rs_arena_free(&scratch);
    if (!source->has_unfit_config)
        return status;
    /* A reader's advice, after the semicolon, is for damage. */
    failure = *err;
    const char *cause = failure.message;
    if (rs_starts_with(cause, metadata->path) &&
        rs_starts_with(cause + strlen(metadata->path), ": "))
        cause += strlen(metadata->path) + strlen(": ");
    return rs_fail(err, RS_EUSAGE,
                   "%s is not the model that its config describes (%.*s), as when a script changes "
                   "a model after building it. Give the saved model's --config; with a "
                   "\"model_type\" of no built-in family, tensors are taken as they are stored",
                   metadata->path, (int)strcspn(cause, ";"), cause);
}

/* What stops the first reading may lie in the optimizer alone. A second one without it tells. */
rs_status rs_source_read(rs_source *source, const char *path, rs_arena *arena, rs_error *err) {
    const rs_open_options *options = source->options;
    rs_status status = blame_config(source, path, read_once(source, path, arena, err), err);
    bool may_skip =
        options->wants_weights_only || (options->may_skip_optimizer && status == RS_EUNSUPPORTED);
    if (!may_skip || (status != RS_EUNSUPPORTED && status != RS_ECORRUPT))
        return status;
    rs_open_options *skipping;
    RS_NEW(skipping, 1, arena, err);
    *skipping = *options;
    skipping->skips_optimizer = skipping->wants_weights_only = true;
    skipping->faults = NULL;
    rs_error first = *err;
    rs_source second = {.disk = source->disk, .options = skipping};
    rs_status retried = blame_config(&second, path, read_once(&second, path, arena, err), err);
    source->has_unfit_config = second.has_unfit_config;
    if (retried != RS_OK || !second.metadata->format)
        return retried == RS_OK || retried == status ? (*err = first).status : retried;
    *source = second;
    const char *why = first.message;
    if (rs_starts_with(why, source->metadata->path) &&
        rs_starts_with(why + strlen(source->metadata->path), ": "))
        why += strlen(source->metadata->path) + strlen(": ");
    return rs_metadata_declare(source->metadata, (rs_extra_state){.name = RS_STATE_OPTIMIZER}, err,
                               "the optimizer state, which %s (%s)",
                               status == RS_ECORRUPT ? "is damaged" : "reshard cannot read", why);
}
