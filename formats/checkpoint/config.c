/* The config.json of a target. */
#include "checkpoint/config.h"

#include "family/family.h"
#include "family/model_class.h"
#include "tensor/origin.h"

#define CONFIG_NAME "config.json"

/* ---- A config that is translated for the target. ---- */

/* The names in a job's module may have wrappers, so the logical recipes tell what is a vocabulary.
 */
static rs_status put_padded_vocabulary(rs_json_writer *json, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, &metadata->model, &logical, metadata->arena, err));
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *param = rs_shard_param(shard, &metadata->model);
        size_t index = rs_map_get(&recipes.by_name, param->name);
        if (index == RS_NONE || !recipes.list.items[index].is_vocabulary)
            continue;
        uint64_t words = rs_shape_rows(&param->shape);
        uint64_t rows = shard->shape.dims[shard->is_transposed];
        rows *= shard->is_split ? metadata->layout.topology.tp : 1;
        if (rows == words)
            return RS_OK;
        const rs_model *model = &metadata->model;
        const char *key = rs_model_text_config(model) == model->config
                              ? "vocab_size"
                              : rs_family_config_key(model->family);
        json_object *padded;
        RS_TRY(rs_config_with_vocabulary(&padded, model, rows, metadata->arena, err));
        rs_json_put_value(json, key, rs_json_get(padded, key));
        return rs_note_action(&target->report.notes, err,
                              "build the model with the vocab_size of config.json: the vocabulary "
                              "of %" PRIu64 " is padded to %" PRIu64 " rows",
                              words, rows);
    }
    return RS_OK;
}

const char *rs_config_dtype(const rs_model *model) {
    rs_dtype dtype = rs_main_dtype(model);
    bool is_float = rs_dtype_is_castable(dtype) || dtype == RS_F64;
    return is_float && !rs_model_quantised(model) ? rs_dtype_spell(dtype, RS_SPELL_LONG) : NULL;
}

static rs_status put_dialect_changes(rs_json_writer *json, rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const json_object *dialect =
        rs_family_dialect(metadata->model.family, metadata->layout.dialect);
    rs_scope scope = rs_family_scope(&metadata->model, &metadata->layout, metadata->arena);
    RS_JSON_EACH (change, rs_json_get(dialect, "config")) {
        if (rs_same(change.key, "quantization_config") && rs_model_quantised(&metadata->model))
            continue;
        if (json_object_is_type(change.value, json_type_boolean) && !rs_json_is_true(change.value))
            rs_json_put_string(json, change.key, NULL);
        else
            RS_TRY(rs_evaluate_member(json, change.key, &scope, change.value, err));
    }
    return put_padded_vocabulary(json, target, err);
}

static rs_status collect_changes(json_object **out, rs_plan *target, const json_object *own,
                                 rs_error *err) {
    const rs_model *model = &target->metadata.model;
    rs_json_writer json = {.arena = target->metadata.arena};
    const char *dtype = rs_config_dtype(model);
    rs_json_begin_object(&json, NULL);
    if (dtype)
        rs_json_put_string(&json, "dtype", dtype);
    if (dtype && rs_json_get(model->config, "torch_dtype"))
        rs_json_put_string(&json, "torch_dtype", dtype);
    RS_JSON_EACH (change, own)
        rs_json_put_value(&json, change.key, change.value);
    if (model->family)
        RS_TRY(put_dialect_changes(&json, target, err));
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, err);
}

static rs_status put_translated(rs_json_writer *json, rs_plan *target, const json_object *changes,
                                rs_error *err) {
    json_object *changed;
    RS_TRY(collect_changes(&changed, target, changes, err));
    rs_json_begin_object(json, NULL);
    RS_JSON_EACH (member, target->metadata.model.config)
        if (!json_object_object_get_ex(changed, member.key, NULL))
            rs_json_put_value(json, member.key, member.value);
    RS_JSON_EACH (member, changed)
        if (member.value)
            rs_json_put_value(json, member.key, member.value);
    rs_json_end_object(json);
    return RS_OK;
}

/* ---- A config that stays the source's own. ---- */

static bool is_attached(const rs_metadata *metadata, const rs_file *file) {
    RS_EACH (attachment, metadata->attachments)
        if (attachment->file == file)
            return true;
    return false;
}

rs_status rs_plan_own_config(rs_file **out, const rs_plan *target, rs_error *err) {
    const rs_metadata *source = target->source;
    const rs_metadata *metadata = &target->metadata;
    *out = NULL;
    if (!rs_same(source->format, metadata->format) ||
        !rs_same(metadata->layout.framework, RS_CANONICAL) || target->request->dialect)
        return RS_OK;
    RS_EACH (file, source->files) {
        json_object *stored;
        if (!rs_ends_with((*file)->path, "/" CONFIG_NAME) || is_attached(source, *file))
            continue;
        RS_TRY(rs_json_load(&stored, *file, metadata->arena, err));
        /* The next reader finds untied weights as this one did. */
        const json_object *untied = rs_json_get(metadata->model.config, RS_UNTIED_WEIGHTS);
        if (untied && !rs_json_get(stored, RS_UNTIED_WEIGHTS) && source->model.has_found_untied)
            RS_TRY(rs_json_replace(&stored, RS_UNTIED_WEIGHTS,
                                   json_object_get((json_object *)untied), metadata->arena, err));
        if (json_object_equal(stored, metadata->model.config))
            *out = *file;
    }
    return RS_OK;
}

/* A model of several parts has a config for each, and any of them may name a type. */
static void put_retyped(rs_json_writer *json, const char *key, const json_object *config,
                        const char *dtype) {
    bool has_type = false;
    rs_json_begin_object(json, key);
    RS_JSON_EACH (member, config) {
        bool is_type = rs_same(member.key, "dtype") || rs_same(member.key, "torch_dtype");
        has_type |= is_type;
        if (is_type && (member.value || !key))
            rs_json_put_string(json, member.key, dtype);
        else if (rs_json_get(member.value, "model_type"))
            put_retyped(json, member.key, member.value, dtype);
        else
            rs_json_put_value(json, member.key, member.value);
    }
    if (!has_type && !key) {
        rs_json_put_string(json, "dtype", dtype);
        rs_json_put_string(json, "torch_dtype", dtype);
    }
    rs_json_end_object(json);
}

static bool has_same_rows(const rs_plan *target) {
    const rs_model *job = &target->reference->model;
    RS_EACH (param, target->metadata.model.params) {
        size_t theirs = rs_map_get(&job->by_name, param->name);
        if (theirs != RS_NONE &&
            rs_param_held_rows(&job->params.items[theirs]) != rs_shape_rows(&param->shape))
            return false;
    }
    return true;
}

rs_status rs_plan_config(rs_plan *target, const json_object *changes, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    rs_file *own = NULL;
    size_t file;
    if (!model->config)
        return RS_OK;
    if (has_same_rows(target))
        RS_TRY(rs_plan_own_config(&own, target, err));
    RS_TRY(rs_plan_add_file(&file, target, CONFIG_NAME, err));
    rs_file_plan *file_plan = target->file_plans.items[file];
    const char *dtype = target->request->dtype != RS_NO_DTYPE ? rs_config_dtype(model) : NULL;
    if (own && !dtype)
        return rs_file_plan_copy(file_plan, own, 0, own->size, err);
    rs_json_writer json = {.text = &file_plan->literal, .indented_depth = 4};
    if (own)
        put_retyped(&json, NULL, model->config, dtype);
    else
        RS_TRY(put_translated(&json, target, changes, err));
    rs_text_printf(json.text, "\n");
    return RS_OK;
}
