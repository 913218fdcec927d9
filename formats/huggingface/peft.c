/* The `peft` format: the folder of adapters that a PeftModel's save_pretrained writes. */
#include "checkpoint/adapter_config.h"
#include "checkpoint/format.h"
#include "checkpoint/losses.h"
#include "container/shard_set.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "pickled.h"
#include "store/folder.h"
#include "weights.h"

#define NAME "peft"
#define STEM "adapter_model"
#define PICKLED STEM ".bin"
#define SAVED_A ".lora_A.weight"

static bool probe(const rs_source *source) {
    return rs_shard_set_exists(source, STEM) || rs_source_has(source, PICKLED);
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    rs_shard_set set;
    RS_TRY(rs_adapter_config_untie(source, err));
    if (rs_shard_set_exists(source, STEM))
        RS_TRY_IN_SCRATCH(scratch, rs_weights_read(&set, source, STEM, &scratch, err));
    else
        RS_TRY_IN_SCRATCH(scratch, rs_pickled_weights_read(source, PICKLED, &scratch, err));
    return RS_OK;
}

/* ---- The tensors. ---- */

static uint64_t configured_words(const json_object *config) {
    const json_object *text = rs_json_get(config, "text_config");
    int64_t words = 0;
    rs_json_integer(&words, rs_json_get(text ? text : config, "vocab_size"));
    return words > 0 ? (uint64_t)words : 0;
}

/* The tensors know better than the config, which may be the base's. */
static uint64_t jobs_words(const rs_model *job) {
    RS_EACH (param, job->params)
        if (!rs_param_is_absent(param) && !rs_is_tuning_name(param->name) &&
            (param->is_vocabulary || rs_matches_any("*embed_tokens*.weight", param->name, 0)))
            return rs_shape_rows(&param->shape);
    return configured_words(job->config);
}

/* The vocabulary of the base that the adapters name, or 0 unless that is a folder here. */
static rs_status read_bases_words(uint64_t *out, const rs_plan *target, const json_object *config,
                                  rs_error *err) {
    const char *path = rs_json_string(rs_json_get(config, "base_model_name_or_path"));
    json_object *bases;
    rs_file *file;
    *out = 0;
    if (!path || !path[0] || rs_path_is_bucket(path) || target->source->files.count == 0)
        return RS_OK;
    RS_TRY(rs_path_join(&path, path, "config.json", target->scratch, err));
    if (rs_file_open(&file, target->source->files.items[0]->disk, path, err) == RS_OK &&
        rs_json_load(&bases, file, target->scratch, err) == RS_OK)
        *out = configured_words(bases);
    return RS_OK;
}

/* Of a checkpoint that holds its base model, only what the job has trained is written; and as PEFT
 * does, a resized embedding and head, whose new rows the base lacks. */
static rs_status leave_out_base(rs_plan *target, const json_object *config, rs_error *err) {
    const rs_model *source = &target->source->model;
    uint64_t words = jobs_words(source);
    uint64_t bases_words;
    if (rs_model_lacks_base(source))
        return RS_OK;
    RS_TRY(read_bases_words(&bases_words, target, config, err));
    bool is_resized = words > 0 && bases_words > 0 && words != bases_words;
    RS_EACH (param, source->params) {
        bool has_new_rows = is_resized && (param->is_vocabulary || param->is_opaque) &&
                            rs_shape_rows(&param->shape) == words;
        if (!has_new_rows && !rs_is_tuning_name(param->name) &&
            !rs_adapter_job_trains(config, param))
            rs_param_drop(&target->metadata.model.params.items[param - source->params.items]);
    }
    if (is_resized)
        return rs_note_action(&target->report.notes, err,
                              "resize the base from %" PRIu64 " to %" PRIu64
                              " tokens before loading the adapters, which bring the job's rows",
                              bases_words, words);
    if (words > 0 && bases_words == 0)
        return rs_note(&target->report.notes, err,
                       "the base model stays behind, and is taken to have the job's %" PRIu64
                       " tokens; if the job resized it, \"base_model_name_or_path\" must name its "
                       "folder",
                       words);
    return rs_note(&target->report.notes, err, "the base model stays behind");
}

/* How a name shows that PEFT has wrapped its layer, and where the layer's own tensors then are. */
static const struct {
    const char *sign;
    const char *holder;
    bool keeps_outer; /* a tensor that is not yet in the holder stays where it is */
} wrappers[] = {
    {".lora_", "base_layer", false},
    {"." RS_TOKEN_ROWS, RS_TOKEN_ADAPTER "base_layer", false},
    {".modules_to_save.", "original_module", false},
    /* Without an adapter's name, as in PEFT's file after a resize. That also has the trained copy
     * under the layer's own name, and loads it from there. */
    {".modules_to_save.weight", "original_module", true},
    {".modules_to_save.bias", "original_module", true},
};

static rs_status note_wrapper(rs_map *wrapped, const char *name, rs_arena *arena, rs_error *err) {
    for (size_t i = 0; i < RS_COUNT(wrappers); i++) {
        const char *sign = strstr(name, wrappers[i].sign);
        const char *layer;
        if (!sign)
            continue;
        RS_TRY(rs_arena_printf(&layer, arena, err, "%.*s", (int)(sign - name), name));
        RS_TRY(rs_map_put(wrapped, layer, i, arena, err));
    }
    return RS_OK;
}

static rs_status name_shard(rs_shard *shard, const rs_map *wrapped, rs_arena *arena,
                            rs_error *err) {
    const char *name;
    const char *layer;
    RS_TRY(rs_plain_name(&name, shard->name, arena, err));
    const char *leaf = strrchr(name, '.');
    RS_TRY(rs_arena_printf(&layer, arena, err, "%.*s", leaf ? (int)(leaf - name) : 0, name));
    size_t wrapper = rs_map_get(wrapped, layer);
    if (!rs_is_tuning_name(name) && wrapper != RS_NONE &&
        (!wrappers[wrapper].keeps_outer || strstr(shard->name, wrappers[wrapper].holder)))
        RS_TRY(
            rs_arena_printf(&name, arena, err, "%s.%s%s", layer, wrappers[wrapper].holder, leaf));
    return rs_adapter_saved_name(&shard->name, name, arena, err);
}

static rs_status name_shards(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_layout *layout = &metadata->layout;
    rs_map wrapped = {0};
    rs_map taken = {0};
    size_t kept = 0;
    RS_EACH (shard, layout->shards) {
        if (rs_param_is_absent(rs_shard_param(shard, &metadata->model)))
            continue;
        const char *name;
        RS_TRY(rs_plain_name(&name, shard->name, target->scratch, err));
        RS_TRY(note_wrapper(&wrapped, name, target->scratch, err));
        layout->shards.items[kept++] = *shard;
    }
    layout->shards.count = kept;
    RS_EACH (shard, layout->shards) {
        RS_TRY(name_shard(shard, &wrapped, metadata->arena, err));
        if (rs_map_get(&taken, shard->name) != RS_NONE)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s has several adapters for '%s', and a folder holds one",
                           target->source->path, shard->name);
        RS_TRY(rs_map_put(&taken, shard->name, 0, target->scratch, err));
    }
    return RS_OK;
}

/* Stores the tensors under the names that they have. */
static rs_status keep_shards(rs_plan *target, rs_error *err) {
    const rs_metadata *source = target->source;
    rs_metadata *metadata = &target->metadata;
    metadata->layout.framework = RS_CANONICAL;
    metadata->layout.dialect = source->layout.dialect;
    return rs_layout_copy_shards(&metadata->layout, &metadata->model, &source->layout,
                                 &source->model, metadata->arena, err);
}

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    const rs_metadata *source = target->source;
    rs_metadata *metadata = &target->metadata;
    json_object *config;
    RS_TRY(rs_plan_topology(target, false, err));
    if (!rs_same(source->format, NAME) && !rs_model_has_adapters(&metadata->model))
        return rs_fail(err, RS_EUSAGE, "%s has no LoRA adapters to write as " NAME, source->path);
    RS_TRY(rs_adapter_config_require(&config, source, err));
    if (rs_same(source->format, NAME)) /* of any method */
        return keep_shards(target, err);
    if (!rs_adapter_config_is_canonical(config) &&
        rs_adapter_config_check(config, false, err) != RS_OK)
        return rs_wrap(err, "%s", source->path);
    RS_TRY(leave_out_base(target, config, err));
    /* No rule describes the adapters of stacked experts, and PEFT wants the running model's names.
     */
    bool keeps_names = rs_json_length(rs_json_get(config, "target_parameters")) > 0 &&
                       rs_cell_count(&source->layout.topology) == 1 &&
                       !rs_same(source->layout.framework, RS_LOGICAL);
    RS_TRY(keeps_names ? keep_shards(target, err) : rs_plan_shards(target, err));
    metadata->model.origin = NULL;
    return name_shards(target, err);
}

/* ---- PEFT's config, for adapters that another library has trained. ---- */

/* Lists the modules whose tensors end in `suffix`, by their whole names. */
static rs_status put_modules(rs_json_writer *json, const char *key, const rs_plan *target,
                             const char *suffix, bool are_adapters, rs_error *err) {
    rs_json_begin_array(json, key);
    RS_EACH (shard, target->metadata.layout.shards) {
        const char *name;
        if (!rs_ends_with(shard->name, suffix) || rs_is_tuning_name(shard->name) != are_adapters)
            continue;
        RS_TRY(rs_plain_name(&name, shard->name, target->scratch, err));
        RS_TRY(rs_name_rewrite(&name, suffix, RS_AT_END, "", target->scratch, err));
        rs_json_put_string(json, NULL, name);
    }
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status translate_config(rs_plan *target, const json_object *config, rs_error *err) {
    static const char *const shared[] = {"r", "lora_alpha", "lora_dropout",
                                         "base_model_name_or_path"};
    const rs_model *model = &target->metadata.model;
    bool has_biases = false;
    size_t file;
    RS_EACH (shard, target->metadata.layout.shards)
        has_biases |= rs_ends_with(shard->name, ".bias");
    RS_TRY(rs_plan_add_file(&file, target, RS_ADAPTER_CONFIG_NAME, err));
    rs_json_writer json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "peft_type", "LORA");
    rs_json_put_string(&json, "task_type",
                       rs_config_head(model->config) == RS_LANGUAGE_HEAD ? "CAUSAL_LM" : NULL);
    for (size_t i = 0; i < RS_COUNT(shared); i++)
        if (rs_json_get(config, shared[i]))
            rs_json_put_value(&json, shared[i], rs_json_get(config, shared[i]));
    rs_json_put_bool(&json, "use_rslora", rs_json_is_true(rs_json_get(config, "rslora")));
    rs_json_put_string(&json, "bias", has_biases ? "all" : "none");
    RS_TRY(put_modules(&json, "target_modules", target, SAVED_A, true, err));
    RS_TRY(put_modules(&json, "modules_to_save", target, ".weight", false, err));
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    static const char *const header[] = {"format", "pt", NULL};
    rs_metadata *metadata = &target->metadata;
    rs_write_items items = {0};
    for (size_t shard = 0; shard < metadata->layout.shards.count; shard++) {
        rs_write_item item = {
            .key = metadata->layout.shards.items[shard].name, .shard = shard, .slot = RS_WEIGHT};
        RS_PUSH(items, item, metadata->arena, err);
    }
    rs_shard_style one_file = {.most_bytes = UINT64_MAX, .metadata = header};
    RS_TRY(rs_shard_set_plan(target, STEM, &items, &one_file, err));
    if (metadata->model.adapter_config)
        RS_TRY(translate_config(target, metadata->model.adapter_config, err));
    metadata->model.adapter_config = NULL;
    RS_TRY(rs_plan_carry_attachments(target, err));
    /* A JSON string is a Python literal too. */
    rs_json_writer literal = {.text = &target->report.resume_with};
    rs_text_printf(literal.text, "peft.PeftModel.from_pretrained(base_model, ");
    rs_json_put_string(&literal, NULL, metadata->path);
    rs_text_printf(literal.text, ")");
    return RS_OK;
}

const rs_format rs_format_peft = {
    .name = NAME,
    .framework = RS_CANONICAL,
    .capabilities = RS_WEIGHTS_ONLY | RS_HOLDS_WRAPPED_ADAPTERS | RS_HOLDS_BARE_ADAPTERS,
    .saved_along = RS_TRAINER_FILES RS_ADAPTER_CONFIG_NAME " optimizer.pt",
    .probe = probe,
    .read = read_folder,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
};
