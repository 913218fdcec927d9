#include "checkpoint/merge.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/quantised.h"
#include "checkpoint/target_parameters.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "merge_files.h"
#include "tensor/combine.h"
#include "tensor/origin.h"

#define TIES "tie_word_embeddings"
#define HEAD "lm_head.weight"
#define SCORE "score."

/* One layer's adapter. */
typedef struct adapter {
    size_t target; /* in the tuned model */
    size_t a;      /* in the source, as is the next */
    size_t b;
    bool is_embedding;
    const rs_shard *shard; /* of "target_parameters", whose boxes are then the targets; or NULL */
} adapter;

typedef struct merger {
    const rs_metadata *source;
    const rs_metadata *base;
    rs_metadata *replaced; /* the base, with the modules that the job has saved whole */
    const rs_merge *merge;
    json_object *config;
    const char **stored_names; /* (source's parameters): of the first shard, without wrappers */
    RS_ARRAY(adapter) adapters;
    rs_names layers; /* (adapters) */
    rs_target_parameters targets;
    bool has_untied;
    rs_arena *arena;
    rs_error *err;
} merger;

/* A model computes with its weights, so those are merged. Another type is made from the masters, as
 * in any cast. */
static rs_input choose_input(const merger *m, const rs_metadata *metadata, size_t param) {
    rs_input weight = {.metadata = metadata, .param = param, .slot = RS_WEIGHT};
    bool is_cast = m->merge->dtype != RS_NO_DTYPE && m->merge->dtype != rs_input_dtype(&weight);
    return is_cast ? rs_exact_input(metadata, param) : weight;
}

/* Values take the weight's own type at once, unless `other` is a type that they have or need. */
static rs_status derive_weight(rs_param *param, rs_derivation derivation, rs_dtype other,
                               const merger *m) {
    rs_dtype own = param->slots[RS_WEIGHT].dtype;
    param->spare_rows = 0;
    if (other != RS_NO_DTYPE && other != own)
        return rs_param_derive_weight(param, derivation, m->arena, m->err);
    memset(param->slots, 0, sizeof param->slots);
    return rs_slot_derive(&param->slots[RS_WEIGHT], RS_WEIGHT, own, derivation, m->arena, m->err);
}

/* A published folder may hold a body alone, whose names lack the first component. */
static rs_status find_target(size_t *out, const merger *m, const char *name,
                             const char *wanted_by) {
    const rs_model *model = &m->replaced->model;
    *out = rs_map_get(&model->by_name, name);
    if (*out == RS_NONE && strchr(name, '.'))
        *out = rs_map_get(&model->by_name, strchr(name, '.') + 1);
    if (*out == RS_NONE || rs_param_is_absent(&model->params.items[*out]))
        return rs_fail(m->err, RS_EUSAGE, "the base has no '%s' for '%s'", name, wanted_by);
    const rs_param *param = &model->params.items[*out];
    int64_t words = 0;
    const json_object *ties = rs_json_get(model->config, TIES);
    rs_json_integer(&words, rs_json_get(model->config, "vocab_size"));
    if (param->is_opaque && param->shape.ndim == 2 && param->shape.dims[0] == (uint64_t)words &&
        (ties ? rs_json_is_true(ties) : rs_map_get(&model->by_name, HEAD) == RS_NONE))
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "'%s' may be tied to a head that no rule describes, and that the job has "
                       "not changed with it",
                       param->name);
    return RS_OK;
}

/* Parameters that the base lacks have no stored boxes. */
static rs_status index_new_params(merger *m) {
    size_t count = m->replaced->model.params.count;
    size_t *first;
    RS_NEW(first, count + 1, m->arena, m->err);
    for (size_t i = 0; m->base->first_stored_box && i <= count; i++)
        first[i] = m->base->first_stored_box[rs_min(i, m->base->model.params.count)];
    m->replaced->first_stored_box = first;
    return RS_OK;
}

/* ---- Ties. A job that adapts or replaces one of two tied layers leaves the other as it was. ----
 */

static rs_status untie(merger *m, size_t index) {
    rs_model *model = &m->replaced->model;
    rs_param original = model->params.items[index];
    rs_input input = {.metadata = m->base, .param = index, .slot = RS_WEIGHT, .is_reread = true};
    rs_derivation copy = {.operation = &rs_copy_operation, .inputs = &input, .input_count = 1};
    rs_names names = original.aliases;
    original.aliases = (rs_names){0};
    memset(original.slots, 0, sizeof original.slots);
    RS_TRY(rs_slot_derive(&original.slots[RS_WEIGHT], RS_WEIGHT, rs_input_dtype(&input), copy,
                          m->arena, m->err));
    model->params.items[index] = original;
    RS_EACH (name, names) {
        original.name = *name;
        RS_TRY(rs_map_put(&model->by_name, *name, model->params.count, m->arena, m->err));
        RS_PUSH(model->params, original, m->arena, m->err);
    }
    RS_TRY(index_new_params(m));
    m->has_untied = true;
    return rs_json_replace(&model->config, TIES, json_object_new_boolean(false), m->arena, m->err);
}

/* The same as find_target, but the parameter has no other name. */
static rs_status find_untied(size_t *out, merger *m, const char *name, const char *wanted_by) {
    RS_TRY(find_target(out, m, name, wanted_by));
    if (m->replaced->model.params.items[*out].aliases.count == 0)
        return RS_OK;
    RS_TRY(untie(m, *out));
    return find_target(out, m, name, wanted_by);
}

/* ---- Classifiers. A job that makes one of a language model trains a new head. ---- */

/* The ending of the tuned model's class, or NULL if it keeps the base's. */
static const char *classifier_class(const merger *m) {
    const char *task = rs_json_string(rs_json_get(m->config, "task_type"));
    if (!m->base->model.family || rs_config_head(m->base->model.config) != RS_LANGUAGE_HEAD)
        return NULL;
    if (rs_same(task, "SEQ_CLS"))
        return "ForSequenceClassification";
    return rs_same(task, "TOKEN_CLS") ? "ForTokenClassification" : NULL;
}

static rs_status configure_classifier(merger *m, uint64_t labels) {
    json_object **config = &m->replaced->model.config;
    const char *name = rs_config_class(*config);
    rs_json_writer json = {.arena = m->arena};
    json_object *changes;
    RS_TRY(rs_arena_printf(&name, m->arena, m->err, "%.*s%s",
                           (int)(strstr(name, "ForCausalLM") - name), name, classifier_class(m)));
    rs_json_begin_object(&json, NULL);
    rs_json_begin_array(&json, "architectures");
    rs_json_put_string(&json, NULL, name);
    rs_json_end_array(&json);
    rs_json_put_integer(&json, "num_labels", (int64_t)labels);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&changes, &json, m->err));
    RS_JSON_EACH (change, changes)
        RS_TRY(
            rs_json_replace(config, change.key, json_object_get(change.value), m->arena, m->err));
    return rs_note(m->merge->notes, m->err,
                   "the result is a %s with %" PRIu64 " label(s), whose names are not recorded",
                   name, labels);
}

/* Puts a tensor of the classifier, still without values, in the place of the base's head. */
static rs_status add_classifier(merger *m, const rs_param *saved, const char *name) {
    rs_model *model = &m->replaced->model;
    size_t head = rs_map_get(&model->by_name, HEAD);
    size_t added;
    if (head != RS_NONE && rs_same(model->params.items[head].name, HEAD))
        rs_param_drop(&model->params.items[head]);
    else if (head != RS_NONE)
        model->params.items[head].aliases = (rs_names){0};
    rs_dtype dtype = rs_main_dtype(&m->base->model);
    RS_TRY(rs_model_add(&added, model, name, &saved->shape, m->arena, m->err));
    model->params.items[added].slots[RS_WEIGHT].dtype = dtype;
    RS_TRY(index_new_params(m));
    return saved->shape.ndim == 2 ? configure_classifier(m, saved->shape.dims[0]) : RS_OK;
}

/* ---- Modules that the job has saved whole. ---- */

static rs_status replace_module(merger *m, size_t index, const char *name) {
    const rs_param *saved = &m->source->model.params.items[index];
    size_t copies = 0;
    size_t target;
    if (classifier_class(m) && rs_starts_with(name, SCORE) &&
        rs_map_get(&m->replaced->model.by_name, name) == RS_NONE)
        RS_TRY(add_classifier(m, saved, name));
    RS_EACH (shard, m->source->layout.shards)
        copies += saved->aliases.count > 0 && shard->boxes.items[0].param == index;
    /* Paddle trains a tied weight itself, where PEFT trains a copy for each name that it saves. */
    if (saved->aliases.count > 0 && (copies > 1 || !rs_adapter_config_is_canonical(m->config)))
        RS_TRY(find_target(&target, m, name, saved->name));
    else
        RS_TRY(find_untied(&target, m, saved->aliases.count ? m->stored_names[index] : name,
                           saved->name));
    rs_param *param = &m->replaced->model.params.items[target];
    if (!rs_shape_equal(&param->shape, &saved->shape))
        return rs_fail(m->err, RS_EUSAGE, "the base's '%s' has shape %s, but the job's has %s",
                       param->name, rs_shape_label(&param->shape).text,
                       rs_shape_label(&saved->shape).text);
    rs_input input = choose_input(m, m->source, index);
    rs_derivation copy = {.operation = &rs_copy_operation, .inputs = &input, .input_count = 1};
    if (!rs_dtype_is_castable(rs_input_dtype(&input)) ||
        !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype))
        param->slots[RS_WEIGHT].dtype = rs_input_dtype(&input);
    return derive_weight(param, copy, rs_input_dtype(&input), m);
}

/* A live model has a saved module beside its original, so those come last. Where --base takes the
 * place of a base that the source holds, only what the job has trained is its own. */
static rs_status replace_modules(merger *m, bool takes_copies) {
    bool saves_only_its_own = rs_model_lacks_base(&m->source->model);
    RS_EACH (param, m->source->model.params) {
        const char *name;
        const char *plain;
        RS_TRY(rs_plain_name(&plain, param->name, m->arena, m->err));
        name = plain;
        RS_TRY(rs_name_rewrite(&name, RS_SAVED_MODULE, RS_AT_COMPONENT, "", m->arena, m->err));
        if (rs_param_is_absent(param) || rs_is_tuning_name(name) || (name != plain) != takes_copies)
            continue;
        if (takes_copies ||
            (m->merge->base && (saves_only_its_own || rs_adapter_job_trains(m->config, param))))
            RS_TRY(replace_module(m, param - m->source->model.params.items, name));
    }
    return RS_OK;
}

/* ---- Adapters. ---- */

static const struct {
    const char *a;
    const char *b;
    bool is_embedding;
} forms[] = {
    {".lora_A.weight", ".lora_B.weight", false},
    {".lora_embedding_A", ".lora_embedding_B", true},
};

/* Takes the adapter that has `b` as its B, if there is one. An A may serve several layers. */
static rs_status add_adapter(bool *is_used, merger *m, const rs_map *by_name, const char *name,
                             size_t b) {
    for (size_t form = 0; form < RS_COUNT(forms); form++) {
        const char *partner = name;
        const char *weight = name;
        const char *layer = m->stored_names[b];
        if (!rs_ends_with(name, forms[form].b))
            continue;
        RS_TRY(
            rs_name_rewrite(&partner, forms[form].b, RS_AT_END, forms[form].a, m->arena, m->err));
        RS_TRY(rs_name_rewrite(&weight, forms[form].b, RS_AT_END, ".weight", m->arena, m->err));
        RS_TRY(rs_name_rewrite(&layer, forms[form].b, RS_AT_END, "", m->arena, m->err));
        adapter found = {
            .a = rs_map_get(by_name, partner), .b = b, .is_embedding = forms[form].is_embedding};
        if (found.a == RS_NONE)
            return RS_OK;
        const rs_param *params = m->source->model.params.items;
        RS_TRY(rs_target_parameters_find(&found.shard, &m->targets, layer, &params[found.a].shape,
                                         &params[b].shape, m->arena, m->err));
        if (found.shard)
            layer = found.shard->name;
        else
            RS_TRY(find_untied(&found.target, m, weight, name));
        is_used[found.a] = is_used[b] = true;
        RS_PUSH(m->adapters, found, m->arena, m->err);
        RS_PUSH(m->layers, layer, m->arena, m->err);
    }
    return RS_OK;
}

static rs_status find_adapters(merger *m) {
    const rs_model *model = &m->source->model;
    rs_map by_name = {0};
    rs_names names = {0};
    bool *is_used;
    RS_NEW(is_used, model->params.count, m->arena, m->err);
    RS_TRY(rs_target_parameters_list(&m->targets, m->config, &m->base->model, m->arena, m->err));
    RS_EACH (param, model->params) {
        const char *name;
        RS_TRY(rs_plain_name(&name, param->name, m->arena, m->err));
        if (rs_map_get(&by_name, name) != RS_NONE)
            return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is of a second adapter of its layer",
                           param->name);
        RS_TRY(rs_map_put(&by_name, name, names.count, m->arena, m->err));
        RS_EACH (alias, param->aliases)
            RS_TRY(rs_map_put(&by_name, *alias, names.count, m->arena, m->err));
        RS_PUSH(names, name, m->arena, m->err);
    }
    for (size_t i = 0; i < names.count; i++)
        RS_TRY(add_adapter(is_used, m, &by_name, names.items[i], i));
    for (size_t i = 0; i < names.count; i++)
        if (!is_used[i] && rs_is_tuning_name(names.items[i]) &&
            (strstr(names.items[i], "lora_") || !strstr(names.items[i], "modules_to_save.")))
            return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is no part of a plain LoRA adapter",
                           model->params.items[i].name);
    return RS_OK;
}

/* An embedding is (in, out), and so is a layer with fan_in_fan_out that no rule has turned. */
static rs_status orient(bool *transposes, const merger *m, const adapter *found) {
    const rs_param *layer = &m->replaced->model.params.items[found->target];
    const rs_shape *a = &m->source->model.params.items[found->a].shape;
    const rs_shape *b = &m->source->model.params.items[found->b].shape;
    uint64_t rows = rs_shape_rows(&layer->shape);
    uint64_t cols = rs_shape_cols(&layer->shape);
    bool fits = rows == rs_shape_rows(b) && cols == rs_shape_cols(a);
    bool fits_transposed = rows == rs_shape_cols(a) && cols == rs_shape_rows(b) && a->ndim == 2;
    bool may_transpose =
        layer->is_opaque && rs_json_is_true(rs_json_get(m->config, "fan_in_fan_out"));
    *transposes = found->is_embedding || (may_transpose && fits_transposed);
    if ((*transposes ? fits_transposed : fits) && rs_shape_rows(a) == rs_shape_cols(b) &&
        rs_shape_rows(a) > 0 && a->ndim == layer->shape.ndim)
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "the base's '%s' has shape %s, but its adapter has B %s and A %s", layer->name,
                   rs_shape_label(&layer->shape).text, rs_shape_label(b).text,
                   rs_shape_label(a).text);
}

/* `box` is one of the adapter's shard, if it has that. */
static rs_status merge_layer(rs_metadata *tuned, const merger *m, const adapter *found,
                             const rs_box *box, double scale) {
    size_t target = box ? box->param : found->target;
    rs_param *param = &tuned->model.params.items[target];
    if (rs_param_is_absent(param))
        return rs_fail(m->err, RS_EUSAGE, "the base has no '%s'", param->name);
    rs_input inputs[RS_MERGE_INPUTS] = {
        [RS_MERGE_BASE] = choose_input(m, m->replaced, target),
        [RS_MERGE_A] = choose_input(m, m->source, found->a),
        [RS_MERGE_B] = choose_input(m, m->source, found->b),
    };
    inputs[RS_MERGE_A].is_reread = inputs[RS_MERGE_B].is_reread = true;
    inputs[RS_MERGE_A].is_shared = inputs[RS_MERGE_B].is_shared = true;
    for (size_t i = 0; i < RS_MERGE_INPUTS; i++)
        if (!rs_dtype_is_castable(rs_input_dtype(&inputs[i])))
            return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is not bf16, fp16 or fp32",
                           rs_input_param(&inputs[i])->name);
    rs_derivation sum = {.operation = &rs_merge_operation,
                         .inputs = inputs,
                         .input_count = RS_MERGE_INPUTS,
                         .constant = scale};
    RS_TRY(box ? rs_target_parameters_place(&sum, &m->targets, found->shard, box, m->arena, m->err)
               : orient(&sum.transposes_product, m, found));
    return derive_weight(param, sum, m->merge->dtype, m);
}

static rs_status merge_layers(rs_metadata *tuned, merger *m) {
    double *scales;
    uint64_t *ranks;
    RS_NEW(scales, m->adapters.count, m->arena, m->err);
    RS_NEW(ranks, m->adapters.count, m->arena, m->err);
    RS_EACH (found, m->adapters)
        ranks[found - m->adapters.items] =
            rs_shape_rows(&m->source->model.params.items[found->a].shape) /
            (found->shard ? rs_target_experts(found->shard) : 1);
    RS_TRY(rs_adapter_scales(scales, m->config, &m->layers, ranks, m->arena, m->err));
    RS_EACH (found, m->adapters) {
        double scale = scales[found - m->adapters.items];
        if (!found->shard) {
            RS_TRY(merge_layer(tuned, m, found, NULL, scale));
            continue;
        }
        RS_EACH (box, found->shard->boxes)
            RS_TRY(merge_layer(tuned, m, found, box, scale));
    }
    return RS_OK;
}

/* ---- The whole model. ---- */

/* A source with a config says what all of its base looked like, and not only the adapted layers. */
static rs_status check_base(const merger *m) {
    const rs_model *job = &m->source->model;
    const rs_model *base = &m->base->model;
    const rs_param *quantised = rs_model_quantised(base);
    if (quantised)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the base is quantised, as '%s' shows; give --dtype bf16 to merge "
                       "into block fp8 or MXFP4, or else the unquantised model as --base",
                       quantised->name);
    if (m->merge->base && rs_model_first_tuning(base))
        return rs_fail(m->err, RS_EUSAGE, "the base has adapters of its own");
    RS_TRY(rs_merge_check_files(m->source, m->base, m->err));
    if (!job->family || !base->family)
        return RS_OK;
    RS_EACH (param, base->params) {
        size_t index = rs_map_get(&job->by_name, param->name);
        bool is_replaced = classifier_class(m) && rs_same(param->name, HEAD);
        if (index == RS_NONE && !param->is_opaque && !is_replaced)
            return rs_fail(m->err, RS_EUSAGE, "only the base has '%s'", param->name);
        if (index != RS_NONE && !rs_shape_equal(&param->shape, &job->params.items[index].shape))
            return rs_fail(m->err, RS_EUSAGE, "the base's '%s' has shape %s, but the job's has %s",
                           param->name, rs_shape_label(&param->shape).text,
                           rs_shape_label(&job->params.items[index].shape).text);
    }
    return RS_OK;
}

static rs_status begin(merger *m) {
    rs_model *model;
    RS_NEW(m->stored_names, m->source->model.params.count, m->arena, m->err);
    RS_EACH (shard, m->source->layout.shards)
        RS_EACH (box, shard->boxes)
            if (!m->stored_names[box->param])
                RS_TRY(rs_plain_name(&m->stored_names[box->param], shard->name, m->arena, m->err));
    RS_TRY(rs_metadata_derive(&m->replaced, m->base, m->arena, m->err));
    if (m->merge->base)
        RS_TRY(rs_metadata_depend_on(m->replaced, m->source, m->err));
    model = &m->replaced->model;
    model->adapter_config = NULL;
    model->by_name = (rs_map){0};
    RS_EACH (param, model->params) {
        size_t index = param - model->params.items;
        if (rs_is_tuning_name(param->name))
            rs_param_drop(param);
        else if (!m->merge->base && param->is_opaque)
            RS_TRY(rs_plain_name(&param->name, param->name, m->arena, m->err));
        RS_TRY(rs_map_put(&model->by_name, param->name, index, m->arena, m->err));
        RS_EACH (alias, param->aliases)
            RS_TRY(rs_map_put(&model->by_name, *alias, index, m->arena, m->err));
    }
    return RS_OK;
}

static rs_status merge_all(const rs_metadata **out, merger *m) {
    const rs_merge *merge = m->merge;
    rs_metadata *tuned;
    RS_TRY(rs_adapter_config_require(&m->config, m->source, m->err));
    RS_TRY(rs_adapter_config_check(m->config, !merge->base, m->err));
    RS_TRY(check_base(m));
    RS_TRY(begin(m));
    RS_TRY(replace_modules(m, false));
    RS_TRY(replace_modules(m, true));
    RS_TRY(find_adapters(m));
    if (m->adapters.count == 0)
        return rs_fail(m->err, RS_EUSAGE, "it has no LoRA adapter");
    RS_TRY(rs_metadata_derive(&tuned, m->replaced, m->arena, m->err));
    RS_TRY(merge_layers(tuned, m));
    RS_TRY(rs_merge_files(tuned, m->source, merge, m->err));
    if (merge->base) {
        tuned->path = m->source->path;
        tuned->subformat = "merged";
    }
    *out = tuned;
    if (m->has_untied)
        RS_TRY(
            rs_note(merge->notes, m->err,
                    "the job tuned the head and the embedding apart, so they are no longer tied"));
    if (merge->base && !m->has_untied && !classifier_class(m))
        return RS_OK;
    if (rs_json_get(tuned->model.origin, RS_ORIGIN_NAMES))
        RS_TRY(rs_json_replace(&tuned->model.origin, RS_ORIGIN_NAMES, json_object_new_object(),
                               m->arena, m->err));
    return rs_metadata_rebind(out, tuned, NULL, merge->rules_path, merge->disk, m->err);
}

rs_status rs_merge_adapters(const rs_metadata **source, const rs_merge *merge, rs_error *err) {
    merger m = {.source = *source,
                .base = merge->base ? merge->base : *source,
                .merge = merge,
                .arena = (*source)->arena,
                .err = err};
    const char *base = merge->base ? merge->base->path : "its own base";
    if (merge_all(source, &m) != RS_OK)
        return rs_wrap(err, "%s cannot be merged into %s", m.source->path, base);
    return rs_note(merge->notes, err, "%zu adapter(s) of %s are merged into %s", m.adapters.count,
                   m.source->path, base);
}
