/* Finding a job's LoRA adapters, and adding each one's product to its layer. */
#include "merger.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/target_parameters.h"
#include "family/adapters.h"
#include "family/names.h"
#include "family/wrappers.h"

#define LAYER_NUMBER ".{layer}."
#define MOST_LAYERS_BETWEEN 16 /* two of one kind, in a hybrid model */

/* One layer's adapter. */
typedef struct adapter {
    size_t target; /* in the tuned model */
    size_t a;      /* in the source, as is the next */
    size_t b;
    bool is_embedding;
    const rs_shard *shard; /* of "target_parameters", whose boxes are then the targets; or NULL */
} adapter;

typedef struct adapters {
    RS_ARRAY(adapter) list;
    rs_names layers; /* (list): the modules' names in the job */
    rs_target_parameters targets;
} adapters;

/* ---- Finding them. ---- */

static const struct {
    const char *a;
    const char *b;
    bool is_embedding;
} forms[] = {
    {".lora_A.weight", ".lora_B.weight", false},
    {".lora_embedding_A", ".lora_embedding_B", true},
};

/* Takes the adapter that has `b` as its B, if there is one. An A may serve several layers. */
static rs_status add_adapter(adapters *all, bool *is_used, rs_merger *m, const rs_map *by_name,
                             const char *name, size_t b) {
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
        RS_TRY(rs_target_parameters_find(&found.shard, &all->targets, layer, &params[found.a].shape,
                                         &params[b].shape, m->arena, m->err));
        if (found.shard)
            layer = found.shard->name;
        else
            RS_TRY(rs_merger_find_untied(&found.target, m, weight));
        is_used[found.a] = is_used[b] = true;
        RS_PUSH(all->list, found, m->arena, m->err);
        RS_PUSH(all->layers, layer, m->arena, m->err);
    }
    return RS_OK;
}

static rs_status find_adapters(adapters *all, rs_merger *m) {
    const rs_model *model = &m->source->model;
    rs_map by_name = {0};
    rs_names names = {0};
    bool *is_used;
    RS_NEW(is_used, model->params.count, m->arena, m->err);
    RS_TRY(rs_target_parameters_list(&all->targets, m->config, &m->base->model, m->arena, m->err));
    RS_EACH (param, model->params) {
        const char *name;
        RS_TRY(rs_plain_name(&name, param->name, m->arena, m->err));
        if (rs_is_tuning_name(name) && rs_map_get(&by_name, name) != RS_NONE)
            return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is of a second adapter of its layer",
                           param->name);
        RS_TRY(rs_map_put(&by_name, name, names.count, m->arena, m->err));
        RS_EACH (alias, param->aliases)
            RS_TRY(rs_map_put(&by_name, *alias, names.count, m->arena, m->err));
        RS_PUSH(names, name, m->arena, m->err);
    }
    for (size_t i = 0; i < names.count; i++)
        RS_TRY(add_adapter(all, is_used, m, &by_name, names.items[i], i));
    for (size_t i = 0; i < names.count; i++)
        if (!is_used[i] && rs_is_tuning_name(names.items[i]) &&
            !strstr(names.items[i], RS_TOKEN_ROWS) &&
            (strstr(names.items[i], "lora_") || !strstr(names.items[i], "modules_to_save.")))
            return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is no part of a plain LoRA adapter",
                           model->params.items[i].name);
    return RS_OK;
}

/* ---- A base with more layers than the job's has a tensor for every adapter too. ---- */

/* Refuses a base that has an adapter's layer again after `last`, where the job would have adapted
 * it. Layers beyond the config's number are for MTP, and transformers does not load them. */
static rs_status check_later_layers(const rs_merger *m, const adapter *found, const char *layer,
                                    rs_name_match last) {
    const rs_model *base = &m->replaced->model;
    size_t target = found->shard ? found->shard->boxes.items[0].param : found->target;
    int64_t count = UINT32_MAX;
    rs_name_match own;
    rs_json_integer(&count, rs_json_get(rs_merger_text_config(base), "num_hidden_layers"));
    if (!rs_name_find(&own, base->params.items[target].name, LAYER_NUMBER, RS_AT_ANY_BYTE))
        return RS_OK;
    for (int step = 0; step < MOST_LAYERS_BETWEEN && (int64_t)own.number + 1 < count; step++) {
        const char *weight = base->params.items[target].name;
        const char *later = layer;
        bool is_targeted = false;
        last.number = ++own.number;
        RS_TRY(rs_name_replace(&weight, own, LAYER_NUMBER, m->arena, m->err));
        RS_TRY(rs_name_replace(&later, last, LAYER_NUMBER, m->arena, m->err));
        if (rs_map_get(&base->by_name, weight) != RS_NONE)
            RS_TRY(rs_adapter_config_targets(&is_targeted, m->config, later, m->arena, m->err));
        if (is_targeted)
            return rs_fail(m->err, RS_EUSAGE,
                           "the base has more layers than the job's: the adapters' config also "
                           "targets its '%s', which has no adapter. If adapters were removed on "
                           "purpose, give an --adapter-config with \"layers_to_transform\"",
                           later);
    }
    return RS_OK;
}

static rs_status check_depth(const adapters *all, const rs_merger *m) {
    rs_map last_layers = {0}; /* of each stack, by the name before the number */
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < all->list.count; i++) {
            const char *layer = all->layers.items[i];
            const char *stack;
            rs_name_match match;
            if (!rs_name_find(&match, layer, LAYER_NUMBER, RS_AT_ANY_BYTE))
                continue;
            RS_TRY(rs_arena_printf(&stack, m->arena, m->err, "%.*s", (int)match.begin, layer));
            size_t last = rs_map_get(&last_layers, stack);
            if (last == RS_NONE || last < match.number)
                RS_TRY(rs_map_put(&last_layers, stack, match.number, m->arena, m->err));
            if (pass == 1 && last == match.number)
                RS_TRY(check_later_layers(m, &all->list.items[i], layer, match));
        }
    }
    return RS_OK;
}

/* ---- Merging them. ---- */

/* An embedding is (in, out), and so is a layer with fan_in_fan_out that no rule has turned. */
static rs_status orient(bool *transposes, const rs_merger *m, const adapter *found) {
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
static rs_status merge_layer(rs_metadata *tuned, const rs_merger *m, const adapters *all,
                             const adapter *found, const rs_box *box, double scale) {
    size_t target = box ? box->param : found->target;
    rs_param *param = &tuned->model.params.items[target];
    if (rs_param_is_absent(param))
        return rs_fail(m->err, RS_EUSAGE, "the base has no '%s'", param->name);
    if (rs_derivation_of(tuned, target, RS_WEIGHT) !=
        rs_derivation_of(m->replaced, target, RS_WEIGHT))
        return rs_fail(m->err, RS_EUSAGE, "two of the job's adapters fit the base's '%s'",
                       param->name);
    rs_input inputs[RS_MERGE_INPUTS] = {
        [RS_MERGE_BASE] = rs_merger_input(m, m->replaced, target),
        [RS_MERGE_A] = rs_merger_input(m, m->source, found->a),
        [RS_MERGE_B] = rs_merger_input(m, m->source, found->b),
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
    RS_TRY(
        box ? rs_target_parameters_place(&sum, &all->targets, found->shard, box, m->arena, m->err)
            : orient(&sum.transposes_product, m, found));
    return rs_merger_derive(param, sum, m->merge->dtype, m);
}

rs_status rs_merge_layers(rs_metadata **tuned, rs_merger *m) {
    adapters *all = &(adapters){0};
    double *scales;
    uint64_t *ranks;
    RS_TRY(find_adapters(all, m));
    RS_TRY(rs_merger_untie_bias(m));
    m->adapter_count = all->list.count;
    if (all->list.count == 0)
        return rs_fail(m->err, RS_EUSAGE, "it has no LoRA adapter");
    if (m->merge->base && rs_adapter_config_is_canonical(m->config))
        RS_TRY(check_depth(all, m));
    RS_TRY(rs_metadata_derive(tuned, m->replaced, m->arena, m->err));
    RS_NEW(scales, all->list.count, m->arena, m->err);
    RS_NEW(ranks, all->list.count, m->arena, m->err);
    RS_EACH (found, all->list)
        ranks[found - all->list.items] =
            rs_shape_rows(&m->source->model.params.items[found->a].shape) /
            (found->shard ? rs_target_experts(found->shard) : 1);
    RS_TRY(rs_adapter_scales(scales, m->config, &all->layers, ranks, m->arena, m->err));
    RS_EACH (found, all->list) {
        double scale = scales[found - all->list.items];
        if (!found->shard) {
            RS_TRY(merge_layer(*tuned, m, all, found, NULL, scale));
            continue;
        }
        RS_EACH (box, found->shard->boxes)
            RS_TRY(merge_layer(*tuned, m, all, found, box, scale));
    }
    return RS_OK;
}
