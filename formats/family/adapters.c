#include "family/adapters.h"
#include "family/known_names.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

#include <stdio.h>

#define WEIGHT "weight"

static const char *const suffixes[] = {
    [RS_LORA_A] = "lora_A." WEIGHT,
    [RS_LORA_B] = "lora_B." WEIGHT,
};
static const char *const rule_fields[] = {[RS_LORA_A] = "a", [RS_LORA_B] = "b"};

/* ---- Names. ---- */

static rs_status replace_suffix(const char **out, const char *name, const char *old,
                                const char *new, rs_arena *arena, rs_error *err) {
    *out = name;
    return rs_name_rewrite(out, old, RS_AT_END, new, arena, err);
}

rs_adapter rs_adapter_named(const char *name) {
    for (rs_adapter adapter = RS_LORA_A; adapter <= RS_LORA_B; adapter++)
        if (rs_ends_with(name, suffixes[adapter]))
            return adapter;
    return RS_NO_ADAPTER;
}

bool rs_is_tuning_name(const char *name) {
    return rs_name_has_any(name, rs_known_tuning, RS_AT_COMPONENT);
}

/* The family's rule for the layout's framework, or NULL. */
static const json_object *rule_for(const rs_model *model, const rs_layout *layout) {
    const char *framework = rs_family_framework(model->family, layout->dialect);
    return rs_json_get(rs_json_get(model->family->rules, "adapters"), framework);
}

static const char *stored_suffix(const json_object *rule, rs_adapter adapter) {
    return rs_json_string(rs_json_get(rule, rule_fields[adapter]));
}

rs_status rs_adapter_parse(rs_adapter_name *out, const char *name, const rs_model *model,
                           const rs_layout *layout, rs_arena *arena, rs_error *err) {
    const json_object *rule = rule_for(model, layout);
    *out = (rs_adapter_name){.is_transposed = rs_json_is_true(rs_json_get(rule, "transposed"))};
    for (rs_adapter adapter = RS_LORA_A; adapter <= RS_LORA_B; adapter++) {
        const char *suffix = stored_suffix(rule, adapter);
        const char *other = stored_suffix(rule, adapter == RS_LORA_A ? RS_LORA_B : RS_LORA_A);
        if (suffix && other && rs_name_has(name, suffix, RS_AT_END)) {
            out->adapter = adapter;
            RS_TRY(replace_suffix(&out->partner, name, suffix, other, arena, err));
            return replace_suffix(&out->base, name, suffix, WEIGHT, arena, err);
        }
    }
    return RS_OK;
}

/* The name of one matrix of the adapter of a parameter, or "" if that is no layer's weight. */
static rs_status param_name(const char **out, const rs_model *model, size_t base,
                            rs_adapter adapter, rs_arena *arena, rs_error *err) {
    const char *name = model->params.items[base].name;
    *out = "";
    return rs_ends_with(name, WEIGHT)
               ? replace_suffix(out, name, WEIGHT, suffixes[adapter], arena, err)
               : RS_OK;
}

/* ---- PEFT's names. A live model has the adapter's name in them, and its files do not. ---- */

static const char *const name_endings[][2] = {
    {".lora_A.weight", ".lora_A.default.weight"},
    {".lora_B.weight", ".lora_B.default.weight"},
    {".lora_B.bias", ".lora_B.default.bias"},
    {".lora_embedding_A", ".lora_embedding_A.default"},
    {".lora_embedding_B", ".lora_embedding_B.default"},
    {".lora_magnitude_vector", ".lora_magnitude_vector.default.weight"},
    {"." RS_TOKEN_ROWS, "." RS_TOKEN_ROWS ".default"},
};

rs_status rs_adapter_saved_name(const char **out, const char *name, rs_arena *arena,
                                rs_error *err) {
    const char *prefix = rs_known_tuned_model[0];
    for (size_t i = 0; i < RS_COUNT(name_endings); i++)
        RS_TRY(replace_suffix(&name, name, name_endings[i][1], name_endings[i][0], arena, err));
    RS_TRY(rs_name_rewrite(&name, RS_SAVED_MODULE, RS_AT_COMPONENT, "", arena, err));
    return rs_arena_printf(out, arena, err, "%s%s", strstr(name, prefix) ? "" : prefix, name);
}

rs_status rs_adapter_live_name(const char **out, const char *name, bool is_saved_module,
                               rs_arena *arena, rs_error *err) {
    const char *leaf = strrchr(name, '.');
    if (is_saved_module && leaf && !rs_is_tuning_name(name))
        return rs_arena_printf(out, arena, err, "%.*s.modules_to_save.default%s",
                               (int)(leaf - name), name, leaf);
    for (size_t i = 0; i < RS_COUNT(name_endings); i++)
        RS_TRY(replace_suffix(&name, name, name_endings[i][0], name_endings[i][1], arena, err));
    *out = name;
    return RS_OK;
}

/* ---- Parameters. ---- */

const rs_param *rs_model_first_tuning(const rs_model *model) {
    RS_EACH (param, model->params)
        if (!param->is_dropped && rs_is_tuning_name(param->name) &&
            (param->is_opaque || rs_adapter_named(param->name)))
            return param;
    return NULL;
}

bool rs_model_has_adapters(const rs_model *model) {
    RS_EACH (param, model->params)
        if (rs_adapter_named(param->name) && !param->is_dropped)
            return true;
    return false;
}

bool rs_model_omits_base(const rs_model *model) {
    bool omits_some = false;
    RS_EACH (param, model->params) {
        if (rs_adapter_named(param->name) != RS_LORA_B)
            continue;
        char name[1024];
        int stem = (int)(strlen(param->name) - strlen(suffixes[RS_LORA_B]));
        snprintf(name, sizeof name, "%.*s" WEIGHT, stem, param->name);
        size_t base = rs_map_get(&model->by_name, name);
        if (base != RS_NONE && !rs_param_is_absent(&model->params.items[base]))
            return false;
        omits_some |= base != RS_NONE;
    }
    return omits_some;
}

bool rs_model_is_tuned(const rs_model *model) {
    bool is_of_class = !model->family && rs_json_get(model->config, "auto_map") &&
                       !rs_json_get(model->origin, RS_ORIGIN_NAMES);
    return !is_of_class && rs_model_first_tuning(model);
}

/* Without rules, the weight of an adapted layer tells. PEFT saves those of embeddings and heads
 * with their adapters, so another layer is asked. Experts tell too, since their adapters are named
 * after their stack. */
bool rs_model_lacks_base(const rs_model *model) {
    const rs_param *first = rs_model_first_tuning(model);
    if (!first || rs_model_omits_base(model))
        return first != NULL;
    RS_EACH (param, model->params)
        if (rs_adapter_named(param->name) && !param->is_dropped && !rs_is_head_name(param->name) &&
            !strstr(param->name, RS_NESTED_ADAPTER))
            first = param;
    const char *method = strstr(first->name, ".lora_");
    size_t layer = method ? (size_t)(method + 1 - first->name) : 0;
    RS_EACH (param, model->params)
        if (!rs_is_tuning_name(param->name) && !rs_param_is_absent(param) &&
            (strncmp(param->name, first->name, layer) == 0 ||
             (!param->is_opaque && strstr(param->name, ".experts."))))
            return false;
    return true;
}

size_t rs_param_order(const rs_model *model, size_t index) {
    const char *own = model->params.items[index].name;
    rs_adapter adapter = rs_adapter_named(own);
    char name[1024];
    if (adapter) {
        snprintf(name, sizeof name, "%.*s" WEIGHT, (int)(strlen(own) - strlen(suffixes[adapter])),
                 own);
        size_t base = rs_map_get(&model->by_name, name);
        index = base == RS_NONE ? index : base;
    }
    return index * (RS_LORA_B + 1) + adapter;
}

rs_status rs_adapter_add_params(rs_model *model, const rs_recipe *base, rs_adapter adapter,
                                uint64_t rank, const rs_recipe *tied_to, rs_arena *arena,
                                rs_error *err) {
    const char *name;
    RS_TRY(param_name(&name, model, (tied_to ? tied_to : base)->parts.items[0].param, RS_LORA_A,
                      arena, err));
    size_t shared = adapter == RS_LORA_A ? rs_map_get(&model->by_name, name) : RS_NONE;
    for (int i = 0; i < base->part_count; i++) {
        const rs_shape *layer = &model->params.items[base->parts.items[i].param].shape;
        rs_shape shape = {0};
        size_t index = shared;
        if (!rs_shape_push(&shape, adapter == RS_LORA_A ? rank : layer->dims[0]) ||
            !rs_shape_push(&shape, adapter == RS_LORA_A ? layer->dims[1] : rank) || rank == 0)
            return rs_fail(err, RS_ECORRUPT, "an adapter cannot have rank %" PRIu64, rank);
        RS_TRY(param_name(&name, model, base->parts.items[i].param, adapter, arena, err));
        if (name[0] == '\0' || rs_map_get(&model->by_name, name) != RS_NONE)
            continue;
        RS_TRY(shared != RS_NONE ? rs_model_alias(model, shared, name, arena, err)
                                 : rs_model_add(&index, model, name, &shape, arena, err));
        shared = adapter == RS_LORA_A ? index : RS_NONE;
    }
    return RS_OK;
}

static rs_status find_param(const rs_param **out, const rs_model *model, size_t base,
                            rs_adapter adapter, rs_arena *arena, rs_error *err) {
    const char *name;
    RS_TRY(param_name(&name, model, base, adapter, arena, err));
    size_t index = rs_map_get(&model->by_name, name);
    *out = index == RS_NONE || model->params.items[index].is_opaque ? NULL
                                                                    : &model->params.items[index];
    return RS_OK;
}

rs_status rs_adapters_check_pairs(const rs_model *model, rs_arena *arena, rs_error *err) {
    for (size_t base = 0; base < model->params.count; base++) {
        const rs_param *a;
        const rs_param *b;
        RS_TRY(find_param(&a, model, base, RS_LORA_A, arena, err));
        RS_TRY(find_param(&b, model, base, RS_LORA_B, arena, err));
        if (a && b ? a->shape.dims[0] != b->shape.dims[1] : a || b)
            return rs_fail(err, RS_ECORRUPT,
                           "the adapter of '%s' is not an A and a B of one rank; only plain LoRA "
                           "is supported",
                           model->params.items[base].name);
    }
    return RS_OK;
}

/* ---- Recipes. B is cut and fused as its layer's rows are, and A as its columns are. ---- */

rs_status rs_adapter_recipe(rs_recipe *out, const rs_recipe *base, rs_adapter adapter,
                            const rs_model *model, const rs_layout *layout, rs_arena *arena,
                            rs_error *err) {
    const json_object *rule = rule_for(model, layout);
    bool is_a = adapter == RS_LORA_A;
    *out = *base;
    out->name = NULL;
    out->kind = NULL;
    if (!stored_suffix(rule, adapter) || !rs_ends_with(base->name, WEIGHT))
        return RS_OK;
    RS_NEW(out->parts.items, base->parts.count, arena, err);
    for (int i = 0; i < base->part_count; i++) {
        const rs_param *param;
        rs_held_rows *part = &out->parts.items[i];
        *part = base->parts.items[i];
        RS_TRY(find_param(&param, model, part->param, adapter, arena, err));
        if (!param || (is_a && i > 0 && param != &model->params.items[out->parts.items[0].param]))
            return RS_OK;
        uint64_t rank = param->shape.dims[0];
        if (is_a)
            *part = (rs_held_rows){.rows = rank, .units = part->units, .run = rank, .period = rank};
        part->param = param - model->params.items;
    }
    if (base->expert >= 0 && layout->topology.ep > 1)
        return rs_fail(err, RS_EUNSUPPORTED, "adapters of experts need ep 1");
    out->adapter = adapter;
    out->part_count = is_a ? 1 : base->part_count;
    out->parts.count = out->part_count;
    out->shape = NULL;
    out->value_offset = 0;
    out->groups = is_a ? 1 : base->groups;
    out->split = base->split == (is_a ? 1 : 0) ? base->split : -1;
    out->is_transposed = rs_json_is_true(rs_json_get(rule, "transposed"));
    RS_TRY(
        replace_suffix(&out->name, base->name, WEIGHT, stored_suffix(rule, adapter), arena, err));
    /* A framework's separate layers each have an A of their own, so only the logical dialect ties
     * them. */
    out->is_tied = rs_same(layout->dialect, RS_LOGICAL) &&
                   !rs_same(out->name, model->params.items[out->parts.items[0].param].name);
    return RS_OK;
}

rs_status rs_adapters_check_held(const size_t *holders, const rs_model *model,
                                 const rs_layout *layout, rs_error *err) {
    RS_EACH (param, model->params) {
        size_t count = holders[param - model->params.items];
        if (!rs_adapter_named(param->name) || param->is_opaque || param->is_dropped)
            continue;
        if (count == 0 && !rule_for(model, layout))
            return rs_fail(err, RS_EUNSUPPORTED, "dialect \"%s\" has no place for the adapter '%s'",
                           layout->dialect, param->name);
        if (count == 0)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "'%s' adapts one layer, and a fused layer has a single A for all of "
                           "its parts; keep the source's --fuse",
                           param->name);
        if (count > 1 && rs_param_is_trained(param) && !rs_same(layout->dialect, RS_LOGICAL))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "'%s' is shared by the parts of a fused layer, and its optimizer state "
                           "cannot be divided among them; keep the source's --fuse, or give "
                           "--weights-only to copy it to each",
                           param->name);
    }
    return RS_OK;
}
