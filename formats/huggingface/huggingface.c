/* The `hf` format: what transformers' save_pretrained writes. It holds weights only. */
#include "checkpoint/config.h"
#include "checkpoint/format.h"
#include "class_check.h"
#include "container/shard_set.h"
#include "container/zip.h"
#include "family/binder.h"
#include "family/family.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "pickled.h"
#include "store/folder.h"
#include "tensor/origin.h"
#include "weights.h"

#include <errno.h>

#define FRAMEWORK RS_CANONICAL
#define STEM "model"
#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)
#define PIPELINE_SUFFIX "Pipe"
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

/* What the source's files say beside their tensors, for a target of this format. */
typedef struct headers {
    json_object *header_entries;
    json_object *index;
} headers;

typedef struct hf_options {
    uint64_t shard_bytes; /* of tensors in one file, or 0 */
} hf_options;

static const rs_option option_table[] = {
    {.name = "max-shard-size",
     .value = "SIZE",
     .help = RS_SHARD_SIZE_HELP,
     .parse = rs_parse_size,
     .offset = offsetof(hf_options, shard_bytes),
     .flags = RS_WRITE_OPTION},
    {0},
};

static bool probe(const rs_source *source) {
    return rs_shard_set_exists(source, STEM) || rs_pickled_weights_exist(source);
}

/* The hub's cache keeps a model as snapshots/<commit>, and refs/main names the current commit. */
static rs_status locate(const char **path, const rs_source *source, rs_error *err) {
    if (!rs_source_has(source, "snapshots"))
        return RS_OK;
    rs_arena *arena = source->metadata->arena;
    const char *ref_path;
    const char *commit;
    rs_file *ref;
    RS_TRY(rs_path_join(&ref_path, source->folder, "refs/main", arena, err));
    if (rs_file_open(&ref, source->disk, ref_path, err) != RS_OK)
        return rs_advise(err, "; give one of the folders in %s/snapshots", source->folder);
    RS_TRY(rs_file_read_all(&commit, ref, arena, err));
    size_t length = strspn(commit, "0123456789abcdef");
    if (length == 0 || length + strspn(commit + length, "\r\n") != ref->size)
        return rs_fail(err, RS_ECORRUPT,
                       "%s does not hold a commit's hash; give one of the folders in %s/snapshots",
                       ref_path, source->folder);
    return rs_arena_printf(path, arena, err, "%s/snapshots/%.*s", source->folder, (int)length,
                           commit);
}

/* ---- Reading. ---- */

static rs_status read_weights(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_shard_set set;
    if (!rs_shard_set_exists(source, STEM) && rs_pickled_weights_exist(source))
        return rs_pickled_weights_read(source, NULL, scratch, err);
    RS_TRY(rs_weights_read(&set, source, STEM, scratch, err));

    headers *kept;
    RS_NEW(kept, 1, metadata->arena, err);
    metadata->format_state = kept;
    kept->header_entries = json_object_get(set.metadata);
    RS_TRY(rs_json_own(kept->header_entries, metadata->arena, err));
    kept->index = json_object_get(set.index);
    return rs_json_own(kept->index, metadata->arena, err);
}

/* The Trainer's state is carried unread, but a job that was killed while saving leaves a file
 * empty, or a zip archive without its directory. */
static rs_status check_trainer_files(rs_source *source, rs_arena *scratch, rs_error *err) {
    static const char *const starts[] = {"optimizer", "scheduler", "scaler", "rng_state", NULL};
    static const char *const endings[] = {".pt", ".pth", ".bin", NULL};
    RS_EACH (name, source->names) {
        if (!rs_name_has_any(*name, starts, RS_AT_START) ||
            !rs_name_has_any(*name, endings, RS_AT_END))
            continue;
        const char *path;
        rs_path_kind kind;
        rs_file *file;
        rs_label first_entry;
        rs_zip zip;
        RS_TRY(rs_source_locate(&path, &kind, source, *name, err));
        rs_status status =
            kind == RS_PATH_FILE ? rs_file_open(&file, source->disk, path, err) : RS_OK;
        if (kind != RS_PATH_FILE || (status == RS_EIO && errno == EACCES))
            continue; /* it is reported as an attachment */
        RS_TRY(status);
        if (file->size == 0)
            return rs_fail(err, RS_ECORRUPT, "%s is empty; the job did not finish saving", path);
        RS_TRY(rs_zip_first_name(&first_entry, file, err));
        if (first_entry.text[0] != '\0')
            RS_TRY(rs_zip_load(&zip, file, (rs_gap){.size = file->size}, scratch, err));
    }
    return RS_OK;
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    if (!source->options->wants_weights_only)
        RS_TRY_IN_SCRATCH(scratch, check_trainer_files(source, &scratch, err));
    RS_TRY_IN_SCRATCH(scratch, read_weights(source, &scratch, err));
    /* Folders are written with a tensor for each expert, which every transformers reads, unless the
     * family is published with stacked ones. */
    rs_layout *layout = &source->metadata->layout;
    const rs_family *family = source->metadata->model.family;
    if (rs_same(layout->dialect, RS_STACKED_DIALECT))
        layout->dialect = rs_family_dialect(family, RS_STACKED_FOLDER)
                              ? RS_STACKED_FOLDER
                              : rs_family_default_dialect(family, FRAMEWORK, "hf");
    return RS_OK;
}

/* ---- Writing. ---- */

/* transformers ties a head to its embedding again as it loads. No other tie is known to be made
 * again, so any other second name gets a copy. That includes those of an MTP layer, and a head
 * that the source's files repeat. */
static bool is_stored(const rs_plan *target, const rs_shard *shard) {
    const rs_metadata *source = target->source;
    const rs_model *model = &target->metadata.model;
    const rs_param *param = rs_shard_param(shard, model);
    if (param->is_dropped || !shard->is_alias)
        return !param->is_dropped;
    if (param->is_opaque)
        return !rs_same(shard->name, "lm_head.weight") ||
               !rs_json_is_true(rs_json_get(model->config, "tie_word_embeddings"));
    const rs_recipe *recipe = rs_layout_recipe(&target->metadata.layout, shard->name);
    if (recipe && recipe->stack >= 0 && !rs_same(source->format, target->metadata.format))
        return true;
    RS_EACH (stored, source->layout.shards)
        if (rs_same(source->format, target->metadata.format) && !stored->is_alias &&
            rs_same(stored->name, shard->name))
            return true;
    return false;
}

static rs_status plan_weights(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_layout *layout = &metadata->layout;
    bool is_same_format = rs_same(target->source->format, metadata->format);
    const headers *kept = is_same_format ? target->source->format_state : NULL;
    rs_write_items items = {0};
    rs_names header_entries = {0}; /* key, value, key, value..., then NULL */
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        rs_write_item item = {
            .key = layout->shards.items[shard].name, .shard = shard, .slot = RS_WEIGHT};
        if (is_stored(target, &layout->shards.items[shard]))
            RS_PUSH(items, item, metadata->arena, err);
    }
    const json_object *entries = kept ? kept->header_entries : NULL;
    RS_JSON_EACH (member, entries) {
        RS_PUSH(header_entries, member.key, metadata->arena, err);
        RS_PUSH(header_entries, rs_json_string(member.value), metadata->arena, err);
    }
    if (!rs_json_get(entries, "format")) {
        RS_PUSH(header_entries, "format", metadata->arena, err);
        RS_PUSH(header_entries, "pt", metadata->arena, err);
    }
    RS_PUSH(header_entries, NULL, metadata->arena, err);

    uint64_t asked = ((const hf_options *)target->options)->shard_bytes;
    rs_shard_style style = {.most_bytes = asked ? asked : DEFAULT_SHARD_BYTES,
                            .metadata = header_entries.items,
                            .index = kept ? kept->index : NULL};
    return rs_shard_set_plan(target, STEM, &items, &style, err);
}

/* Paddle's pipelined and other forms of a class have its weights, and no class in transformers. */
static rs_status put_architecture(rs_json_writer *json, const rs_metadata *metadata,
                                  rs_error *err) {
    static const char *const forms[] = {PIPELINE_SUFFIX, "Deprecated"};
    const char *own = rs_config_class(metadata->model.config);
    const char *name = own;
    for (size_t i = 0; name && i < 2 * RS_COUNT(forms); i++) {
        const char *form = forms[i % RS_COUNT(forms)];
        if (rs_ends_with(name, form))
            RS_TRY(rs_arena_printf(&name, metadata->arena, err, "%.*s",
                                   (int)(strlen(name) - strlen(form)), name));
    }
    if (name == own)
        return RS_OK;
    rs_json_begin_array(json, "architectures");
    rs_json_put_string(json, NULL, name);
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status plan_config(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const char *dtype = rs_config_dtype(&metadata->model);
    json_object *changes;
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    if (dtype)
        rs_json_put_string(&json, "torch_dtype", dtype); /* what transformers 4 reads */
    RS_TRY(put_architecture(&json, metadata, err));
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&changes, &json, err));
    return rs_plan_config(target, changes, err);
}

/* The class that loads all of the model. */
static const char *loader_of(const rs_model *model) {
    static const char *const loaders[] = {
        [RS_UNNAMED_HEAD] = "AutoModel",
        [RS_LANGUAGE_HEAD] = "AutoModelForCausalLM",
        [RS_NO_HEAD] = "AutoModel",
        [RS_SEQUENCE_HEAD] = "AutoModelForSequenceClassification",
        [RS_TOKEN_HEAD] = "AutoModelForTokenClassification",
        [RS_ANSWER_HEAD] = "AutoModelForQuestionAnswering",
    };
    rs_head head = rs_config_head(model->config);
    if (model->family && (head == RS_UNNAMED_HEAD || head == RS_OTHER_HEAD))
        return loaders[RS_LANGUAGE_HEAD];
    if (head != RS_OTHER_HEAD)
        return loaders[head];
    const char *name = rs_config_class(model->config);
    bool is_word = name[strspn(name, LETTERS "0123456789_")] == '\0';
    return is_word && !rs_json_get(model->config, "auto_map") ? name : "AutoModel";
}

/* A native checkpoint that was made without a config still has its wrappers. */
static rs_status unwrap_shards(rs_metadata *metadata, rs_error *err) {
    rs_model without_family = {.config = metadata->model.config};
    rs_names names = {0};
    RS_EACH (shard, metadata->layout.shards)
        RS_PUSH(names, shard->name, metadata->arena, err);
    RS_TRY(rs_unwrap(&names, &without_family, rs_origin_is_export(&metadata->model),
                     metadata->arena, err));
    for (size_t i = 0; i < names.count; i++)
        metadata->layout.shards.items[i].name = names.items[i];
    return RS_OK;
}

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(rs_plan_topology(target, false, err));
    RS_TRY(rs_plan_shards(target, err));
    if (metadata->model.config && !metadata->model.family && target->source->layout.is_reference)
        RS_TRY(unwrap_shards(metadata, err));
    RS_TRY_IN_SCRATCH(scratch, rs_check_class(target, &scratch, err));
    metadata->model.origin = NULL;
    return RS_OK;
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    RS_TRY(plan_weights(target, err));
    RS_TRY(plan_config(target, err));
    RS_TRY(rs_plan_carry_attachments(target, err));
    /* A JSON string is a Python literal too. */
    rs_json_writer literal = {.text = &target->report.resume_with};
    rs_text_printf(literal.text, "transformers.%s.from_pretrained(", loader_of(&metadata->model));
    rs_json_put_string(&literal, NULL, metadata->path);
    rs_text_printf(literal.text, ")");
    return RS_OK;
}

const rs_format rs_format_hf = {
    .name = "hf",
    .framework = FRAMEWORK,
    .capabilities = RS_WEIGHTS_ONLY | RS_MERGES_ADAPTERS | RS_HOLDS_FP8 | RS_LISTS_ITS_TENSORS,
    .options = option_table,
    .options_size = sizeof(hf_options),
    .file_names =
        {
            /* NOLINTBEGIN(bugprone-suspicious-missing-comma) */
            [RS_FILE_LOG] = "*_results.json",
            [RS_FILE_JOB_STATE] = "trainer_state.* training_args.*",
            [RS_FILE_MODEL] =
                "generation_config.json special_tokens_map.json added_tokens.json normalizer.json "
                "chat_template* additional_chat_templates *processor_config.json "
                "feature_extractor_config.json modules.json sentence_*_config.json "
                "config_sentence_transformers.json [0-9]_[A-Z]* quantize_config.json "
                "quant_config.json hf_quant_config.json modeling*.py configuration*.py "
                "tokenization*.py *processing*.py feature_extraction*.py",
            [RS_FILE_RANDOM_STATE] = "rng_state* random_states_*",
            [RS_FILE_ADAPTER_CONFIG] = "adapter_config.json",
            [RS_FILE_ADAPTERS] = "adapter_model.*",
            [RS_FILE_SCHEDULER] = "scheduler*.pt scheduler*.bin",
            [RS_FILE_SCALER] = "scaler*.pt",
            [RS_FILE_DATALOADER] = "dl_state* sampler*.bin",
            [RS_FILE_LOOP_STATE] = "custom_checkpoint_*.pkl",
            [RS_FILE_WEIGHTS] = "model.safetensors* model-[0-9]*-of-*.safetensors pytorch_model "
                                "pytorch_model.* pytorch_model-[0-9]*-of-* pytorch_model_fsdp.bin "
                                "pytorch_model_fsdp_0 tf_model.* tf_model-[0-9]*-of-* flax_model.* "
                                "flax_model-[0-9]*-of-* rust_model.ot",
            [RS_FILE_STEP_FOLDER] = "tmp-checkpoint-*",
            [RS_FILE_MARK_OF_SAVE] = "trainer_state.json",
            /* NOLINTEND(bugprone-suspicious-missing-comma) */
        },
    .saved_along = RS_TRAINER_FILES "config.json optimizer.pt",
    .probe = probe,
    .locate = locate,
    .read = read_folder,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
};
