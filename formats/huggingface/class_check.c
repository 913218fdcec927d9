#include "class_check.h"

#include "checkpoint/config.h"
#include "checkpoint/losses.h"
#include "family/binder.h"
#include "family/family.h"
#include "family/model_class.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

#define LANGUAGE_HEAD "lm_head.weight"

/* A tensor of the class. Those of the body go by their names inside it, as transformers adds or
 * removes the body's prefix while it loads. */
typedef struct wanted {
    const char *name;
    rs_shape shape;
    bool is_optional;
    bool is_unread; /* the class skips it, whatever its shape: an MTP layer's embedding, say */
    bool is_found;
} wanted;

typedef struct checker {
    rs_plan *target;
    const json_object *config;
    const char *class_name; /* for messages */
    rs_head head;
    const char *prefix; /* of the body in a class with a head: "model." */
    RS_ARRAY(wanted) tensors;
    rs_map by_name;
    rs_arena *scratch;
    rs_error *err;
} checker;

/* ---- The tensors that the class has. ---- */

static const char *inside_body(const checker *c, const char *name) {
    if (c->head == RS_ANSWER_HEAD && rs_starts_with(name, "transformer."))
        return name + strlen("transformer.");
    return rs_starts_with(name, c->prefix) ? name + strlen(c->prefix) : name;
}

static rs_status want(checker *c, const char *name, rs_shape shape, bool is_optional) {
    RS_TRY(rs_map_put(&c->by_name, inside_body(c, name), c->tensors.count, c->scratch, c->err));
    wanted tensor = {.name = name, .shape = shape, .is_optional = is_optional};
    RS_PUSH(c->tensors, tensor, c->scratch, c->err);
    return RS_OK;
}

static rs_status want_head(checker *c, uint64_t width) {
    bool is_gpt2 = rs_same(c->prefix, "transformer.");
    uint64_t rows = c->head == RS_ANSWER_HEAD ? 2 : rs_label_count(c->config);
    rs_shape weight = {.ndim = 2, .dims = {rows, width}};
    rs_shape bias = {.ndim = 1, .dims = {rows}};
    const json_object *has_bias = rs_json_get(c->config, "token_classification_bias");
    if (rs_map_get(&c->by_name, "score.weight") != RS_NONE ||
        rs_map_get(&c->by_name, "classifier.weight") != RS_NONE)
        return RS_OK; /* the rules have it */
    switch (c->head) {
    case RS_SEQUENCE_HEAD:
        return want(c, "score.weight", weight, false);
    case RS_TOKEN_HEAD:
        RS_TRY(want(c, is_gpt2 ? "classifier.weight" : "score.weight", weight, false));
        if (has_bias && !rs_json_is_true(has_bias))
            return RS_OK;
        return want(c, is_gpt2 ? "classifier.bias" : "score.bias", bias, false);
    case RS_ANSWER_HEAD:
        RS_TRY(want(c, "qa_outputs.weight", weight, false));
        return want(c, "qa_outputs.bias", bias, false);
    default:
        return RS_OK;
    }
}

/* Lists what a dialect of the family stores, with the head that the class has. */
static rs_status list_wanted(checker *c, const rs_family *family, const char *dialect) {
    rs_metadata class;
    rs_metadata_init(&class, c->scratch);
    class.model.config = c->target->metadata.model.config;
    class.model.family = family;
    class.model.is_base_model = c->target->metadata.model.is_base_model;
    class.layout = (rs_layout){.topology = rs_single_rank, .dialect = dialect};
    RS_TRY(rs_family_add_params(&class.model, c->scratch, c->err));
    RS_TRY(rs_layout_build(&class.layout, &class.model, c->scratch, c->err));
    if (!class.model.params.items)
        return RS_OK;
    const rs_param *embedding = class.model.params.items;
    RS_EACH (recipe, rs_layout_recipes(&class.layout)->list) {
        if (recipe->is_vocabulary) {
            embedding += recipe->parts.items[0].param;
            break;
        }
    }
    RS_TRY(rs_arena_printf(&c->prefix, c->scratch, c->err, "%.*s.",
                           (int)strcspn(embedding->name, "."), embedding->name));
    RS_EACH (shard, class.layout.shards) {
        const rs_recipe *recipe = rs_layout_recipe(&class.layout, shard->name);
        bool is_head = rs_same(shard->name, LANGUAGE_HEAD) ||
                       (recipe->is_vocabulary && recipe->item > class.layout.recipes->layers);
        bool is_optional =
            shard->is_alias || recipe->is_optional || (is_head && c->head == RS_OTHER_HEAD);
        if (is_head && !shard->is_alias && rs_config_lacks_language_head(c->config))
            continue;
        RS_TRY(want(c, shard->name, shard->shape, is_optional));
        c->tensors.items[c->tensors.count - 1].is_unread = recipe->is_optional && recipe->is_tied;
    }
    return want_head(c, rs_shape_cols(&embedding->shape));
}

/* ---- Those that the target has. ---- */

static rs_status match_shards(rs_indices *extras, checker *c) {
    const rs_metadata *metadata = &c->target->metadata;
    RS_EACH (shard, metadata->layout.shards) {
        size_t index = rs_map_get(&c->by_name, inside_body(c, shard->name));
        if (rs_shard_param(shard, &metadata->model)->is_dropped)
            continue;
        if (index >= c->tensors.count || c->tensors.items[index].is_found) {
            RS_PUSH(*extras, shard - metadata->layout.shards.items, c->scratch, c->err);
            continue;
        }
        wanted *tensor = &c->tensors.items[index];
        tensor->is_found = true;
        if (!tensor->is_unread && !rs_shape_equal(&tensor->shape, &shard->shape))
            return rs_fail(c->err, RS_EUSAGE,
                           "'%s' has shape %s, but in %s the config gives it %s; give the trained "
                           "model's own --config",
                           shard->name, rs_shape_label(&shard->shape).text, c->class_name,
                           rs_shape_label(&tensor->shape).text);
    }
    return RS_OK;
}

static rs_status check_found(const checker *c, const rs_indices *extras) {
    const rs_shard *shards = c->target->metadata.layout.shards.items;
    const char *first = NULL;
    size_t count = 0;
    RS_EACH (tensor, c->tensors)
        if (!tensor->is_found && !tensor->is_optional && count++ == 0)
            first = tensor->name;
    if (count == 0)
        return RS_OK;
    rs_error_set(c->err, RS_EUSAGE, "%s would not load whole in %s: it has no '%s'",
                 c->target->source->path, c->class_name, first);
    if (count > 1)
        rs_error_append(c->err, ", nor %zu more", count - 1);
    if (extras->count > 0)
        rs_error_append(c->err, ", and has '%s', which that class lacks",
                        shards[extras->items[0]].name);
    return rs_advise(c->err,
                     "; give a --config whose \"architectures\" names the trained class, or "
                     "--rules that describe these names (see docs/families.md)");
}

/* A class with code of its own may have any tensor. What save_pretrained wrote beside the class's
 * tensors stays there, unless it is the head of another class. */
static rs_status drop_extras(checker *c, const rs_indices *extras) {
    rs_metadata *metadata = &c->target->metadata;
    const char *first = NULL;
    size_t count = 0;
    if (c->head == RS_OTHER_HEAD || rs_json_get(c->config, "auto_map"))
        return RS_OK;
    RS_EACH (index, *extras) {
        const rs_shard *shard = &metadata->layout.shards.items[*index];
        bool stays = rs_origin_is_export(&metadata->model) && !rs_is_head_name(shard->name) &&
                     !rs_request_drops(c->target->request, RS_EXTRA_TENSORS);
        if (stays)
            continue;
        if (shard->is_alias)
            return rs_fail(c->err, RS_EUSAGE, "%s has no '%s', which is tied to '%s'",
                           c->class_name, shard->name,
                           rs_shard_param(shard, &metadata->model)->name);
        rs_param_drop(&metadata->model.params.items[shard->boxes.items[0].param]);
        first = count++ == 0 ? shard->name : first;
    }
    if (count == 0)
        return RS_OK;
    return rs_plan_lose(c->target, RS_EXTRA_TENSORS, c->err,
                        "%zu tensor(s) such as '%s', which the config's class, %s, does not have",
                        count, first, c->class_name);
}

/* ---- Choosing the check. ---- */

static bool has_stacks(const rs_layout *layout) {
    RS_EACH (shard, layout->shards)
        if (shard->shape.ndim == 3 && strstr(shard->name, ".experts."))
            return true;
    return false;
}

/* Only a config can say how quantised tensors are to be read. */
static rs_status check_quantisation(const rs_plan *target, const rs_param *quantised,
                                    rs_error *err) {
    const char *method = rs_config_quantisation(target->metadata.model.config);
    if (quantised && !rs_json_get(target->metadata.model.config, "quantization_config"))
        return rs_fail(err, RS_EUSAGE,
                       "%s is quantised, as '%s' shows, but its config has no "
                       "\"quantization_config\"; give the quantised model's own --config",
                       target->source->path, quantised->name);
    if (method && !quantised && !rs_config_keeps_float_weights(target->metadata.model.config))
        return rs_fail(err, RS_EUSAGE,
                       "the config says that the model is quantised (%s), but no tensor of %s is; "
                       "give a --config without \"quantization_config\"",
                       method, target->source->path);
    return RS_OK;
}

rs_status rs_check_class(rs_plan *target, rs_arena *scratch, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_model *model = &metadata->model;
    const rs_param *quantised = rs_model_quantised(model);
    const rs_family *family = model->family;
    rs_file *own_config;
    if (!model->config && rs_same(target->source->format, metadata->format))
        return RS_OK;
    if (!model->config)
        return rs_fail(err, RS_EUSAGE,
                       "%s has no config.json, and transformers cannot load a model without one; "
                       "give the model's --config",
                       target->source->path);
    RS_TRY(rs_plan_own_config(&own_config, target, err));
    if (!own_config || (family && !quantised))
        RS_TRY(check_quantisation(target, quantised, err));
    if (quantised || rs_config_quantisation(model->config))
        return RS_OK;
    if (!family)
        RS_TRY(rs_family_find(&family, model->config, scratch, err));
    if (!family && own_config)
        return RS_OK;
    if (!family) {
        RS_TRY(rs_check_listed_class(target, scratch, err));
        return rs_check_unknown_class(target, scratch, err);
    }
    const char *dialect = metadata->layout.dialect;
    if (!dialect)
        dialect = has_stacks(&metadata->layout) && rs_family_dialect(family, RS_STACKED_DIALECT)
                      ? RS_STACKED_DIALECT
                      : rs_family_default_dialect(family, metadata->layout.framework, "hf");
    checker c = {.target = target,
                 .config = model->config,
                 .class_name = rs_config_class(model->config),
                 .head = rs_config_head(model->config),
                 .prefix = "",
                 .scratch = scratch,
                 .err = err};
    c.class_name = c.class_name ? c.class_name : "a causal language model";
    rs_indices extras = {0};
    RS_TRY(list_wanted(&c, family, dialect));
    RS_TRY(match_shards(&extras, &c));
    RS_TRY(check_found(&c, &extras));
    return drop_extras(&c, &extras);
}
