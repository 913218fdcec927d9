/* Unrolling a family's rules over layers and experts, into parameters and into recipes. */
#include "family/adapters.h"
#include "family/names.h"

#define MOST_LAYERS 10000
#define MOST_EXPERTS 10000
#define MOST_TENSORS 2000000

typedef enum stage {
    EMBEDDING,
    LAYER,
    NORM,
    HEAD,
    STAGE_COUNT
} stage;

static const char *const stage_names[STAGE_COUNT] = {"embedding", "layer", "norm", "head"};
static const char *const indivisible_names[] = {"refuse", "copy", "pad"};

/* A rule for a stored tensor, with the rules of the parameters that it holds. */
typedef struct rule_entry {
    const char *id;
    const json_object *tensor; /* NULL for a parameter stored as it is */
    const json_object *parts[RS_MAX_PARTS];
    int part_count;
    stage stage;
    bool is_per_expert;
} rule_entry;

typedef struct walk walk;
struct walk {
    rs_scope scope;
    const json_object *parameters;
    const json_object *dialect;
    RS_ARRAY(rule_entry) entries;
    int64_t layers;
    int64_t experts;
    size_t item;
    size_t visits;
    rs_status (*visit)(walk *, const rule_entry *);
    const rs_model *model;
    rs_model *growing;        /* the model, when adding parameters */
    rs_recipes *recipes;      /* when making recipes */
    const rs_layout *adapted; /* the layout, when making recipes of a model with adapters */
    rs_error *err;
};

static const char *field(const json_object *rule, const char *key) {
    return rs_json_string(rs_json_get(rule, key));
}

static rs_status holds(bool *out, walk *w, const json_object *rule, const char *key) {
    return rs_evaluate_condition(out, &w->scope, rs_json_get(rule, key), w->err);
}

static rs_status choose(int *out, const char *word, const char *const *words, int count,
                        rs_error *err) {
    for (*out = 0; *out < count; ++*out)
        if (rs_same(word, words[*out]))
            return RS_OK;
    rs_error_set(err, RS_EUSAGE, "\"%s\" must be one of:", word ? word : "stage");
    for (int i = 0; i < count; i++)
        rs_error_append(err, " %s", words[i]);
    return RS_EUSAGE;
}

/* ---- The entries, in order. ---- */

static rs_status move_after(walk *w, const char *id) {
    rule_entry *last = &w->entries.items[w->entries.count - 1];
    rule_entry moved = *last;
    RS_EACH (e, w->entries) {
        if (e == last || !rs_same(e->id, id))
            continue;
        memmove(e + 2, e + 1, (last - e - 1) * sizeof *e);
        e[1] = moved;
        return RS_OK;
    }
    return rs_fail(w->err, RS_EUSAGE, "it is to come after \"%s\", which is no earlier rule", id);
}

static rs_status add_entry(walk *w, const char *id, const json_object *tensor) {
    rule_entry e = {.id = id, .tensor = tensor};
    const json_object *held = rs_json_get(tensor, "holds");
    for (size_t i = 0; i < rs_max(rs_json_length(held), 1); i++) {
        const char *part_id = held ? rs_json_string(rs_json_at(held, i)) : id;
        const json_object *part = part_id ? rs_json_get(w->parameters, part_id) : NULL;
        if (!field(part, "name") || e.part_count == RS_MAX_PARTS)
            return rs_fail(w->err, RS_EUSAGE,
                           "it must hold 1 to %d parameters that have a \"name\"", RS_MAX_PARTS);
        e.parts[e.part_count++] = part;
    }
    const char *name = field(e.parts[0], "name");
    int place = LAYER;
    if (!strstr(name, "{layer}"))
        RS_TRY(choose(&place, field(e.parts[0], "stage"), stage_names, STAGE_COUNT, w->err));
    e.stage = place;
    e.is_per_expert = strstr(name, "{expert}") != NULL;
    RS_PUSH(w->entries, e, w->scope.arena, w->err);
    const char *after = field(tensor ? tensor : e.parts[0], "after");
    return after ? move_after(w, after) : RS_OK;
}

static rs_status fail_in_rule(walk *w, const char *id) {
    return rs_wrap(w->err, "rule \"%s\" of %s", id, w->model->family->name);
}

static rs_status evaluate_count(int64_t *out, walk *w, const char *name, int64_t most) {
    const json_object *definition = rs_json_get(w->scope.definitions[1], name);
    if (rs_evaluate_integer(out, &w->scope, definition, w->err) != RS_OK)
        return fail_in_rule(w, name);
    if (*out < 0 || *out > most)
        return rs_fail(w->err, RS_EUSAGE, "the model has %" PRId64 " %s; the limit is %" PRId64,
                       *out, name, most);
    return RS_OK;
}

/* ---- The walk: items in order, and within a run of expert rules, expert after expert. ---- */

static rs_status visit_if_present(walk *w, const rule_entry *e) {
    const json_object *rules[] = {e->tensor, e->parts[0]};
    for (size_t i = 0; i < RS_COUNT(rules); i++) {
        bool is_present = true;
        if (rs_json_get(rules[i], "when"))
            RS_TRY(holds(&is_present, w, rules[i], "when"));
        if (!is_present)
            return RS_OK;
    }
    if (++w->visits > MOST_TENSORS || w->layers * w->experts > MOST_TENSORS)
        return rs_fail(w->err, RS_EUSAGE, "the model has more than %d tensors", MOST_TENSORS);
    return w->visit(w, e);
}

static rs_status visit_run(walk *w, const rule_entry *first, const rule_entry *end) {
    size_t made_before = w->recipes ? w->recipes->list.count : 0;
    int64_t rounds = first->is_per_expert ? w->experts : 1;
    for (w->scope.expert = 0; w->scope.expert < rounds; w->scope.expert++)
        for (const rule_entry *e = first; e < end; e++)
            if (visit_if_present(w, e) != RS_OK)
                return fail_in_rule(w, e->id);
    for (size_t i = made_before; w->recipes && i < w->recipes->list.count; i++)
        w->recipes->list.items[i].per_expert = (w->recipes->list.count - made_before) / rounds;
    return RS_OK;
}

static rs_status visit_item(walk *w, stage place) {
    const rule_entry *last = w->entries.items + w->entries.count;
    for (const rule_entry *first = w->entries.items, *end; first < last; first = end) {
        end = first + 1;
        while (first->is_per_expert && end < last && end->is_per_expert)
            end++;
        if (first->stage == place)
            RS_TRY(visit_run(w, first, end));
    }
    w->item++;
    return RS_OK;
}

static rs_status run_walk(walk *w, const rs_layout *layout, rs_arena *arena) {
    w->scope = rs_family_scope(w->model, layout, arena);
    w->parameters = rs_json_get(w->model->family->rules, "parameters");
    w->dialect = rs_family_dialect(w->model->family, layout->dialect);
    const json_object *tensors = rs_json_get(w->dialect, "tensors");
    RS_JSON_EACH (rule, tensors ? tensors : w->parameters)
        if (add_entry(w, rule.key, tensors ? rule.value : NULL) != RS_OK)
            return fail_in_rule(w, rule.key);
    RS_TRY(evaluate_count(&w->layers, w, "layers", MOST_LAYERS));
    RS_TRY(evaluate_count(&w->experts, w, "experts", MOST_EXPERTS));
    RS_TRY(visit_item(w, EMBEDDING));
    for (w->scope.layer = 0; w->scope.layer < w->layers; w->scope.layer++)
        RS_TRY(visit_item(w, LAYER));
    RS_TRY(visit_item(w, NORM));
    return visit_item(w, HEAD);
}

static rs_status bias_name(const char **out, walk *w, const char *weight) {
    if (!rs_ends_with(weight, "weight"))
        return rs_fail(w->err, RS_EUSAGE, "'%s' has a bias, so it must end in \"weight\"", weight);
    *out = weight;
    return rs_name_rewrite(out, "weight", RS_AT_END, "bias", w->scope.arena, w->err);
}

/* ---- Parameters. ---- */

static rs_status evaluate_shape(rs_shape *out, walk *w, const json_object *rule) {
    const json_object *dims = rs_json_get(rule, "shape");
    *out = (rs_shape){0};
    if (!json_object_is_type(dims, json_type_array))
        return rs_fail(w->err, RS_EUSAGE, "it has no \"shape\" list");
    for (size_t axis = 0; axis < rs_json_length(dims); axis++) {
        int64_t dim = 0;
        RS_TRY(rs_evaluate_integer(&dim, &w->scope, rs_json_at(dims, axis), w->err));
        if (dim <= 0 || !rs_shape_push(out, dim))
            return rs_fail(w->err, RS_EUSAGE, "axis %zu cannot have %" PRId64 " elements", axis,
                           dim);
    }
    return RS_OK;
}

static rs_status add_alias(walk *w, const json_object *rule, const char *name) {
    const char *id = field(rule, "tied_to");
    const char *owner;
    RS_TRY(rs_expand(&owner, &w->scope, id ? field(rs_json_get(w->parameters, id), "name") : NULL,
                     w->err));
    size_t index = owner ? rs_map_get(&w->model->by_name, owner) : RS_NONE;
    if (index == RS_NONE)
        return rs_fail(w->err, RS_EUSAGE, "\"tied_to\" must name an earlier parameter");
    return rs_model_alias(w->growing, index, name, w->scope.arena, w->err);
}

static rs_status visit_param(walk *w, const rule_entry *e) {
    const json_object *rule = e->parts[0];
    const char *name;
    rs_shape shape;
    size_t index;
    bool is_tied;
    bool has_bias;
    RS_TRY(rs_expand(&name, &w->scope, field(rule, "name"), w->err));
    RS_TRY(evaluate_shape(&shape, w, rule));
    RS_TRY(holds(&is_tied, w, rule, "tied"));
    RS_TRY(holds(&has_bias, w, rule, "bias"));
    RS_TRY(is_tied ? add_alias(w, rule, name)
                   : rs_model_add(&index, w->growing, name, &shape, w->scope.arena, w->err));
    if (!has_bias)
        return RS_OK;
    RS_TRY(bias_name(&name, w, name));
    shape = (rs_shape){.ndim = 1, .dims = {rs_shape_rows(&shape)}};
    return rs_model_add(&index, w->growing, name, &shape, w->scope.arena, w->err);
}

rs_status rs_family_add_params(rs_model *model, rs_arena *arena, rs_error *err) {
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    walk w = {.visit = visit_param, .model = model, .growing = model, .err = err};
    return run_walk(&w, &logical, arena);
}

/* ---- Recipes. ---- */

/* Text that starts a component of some parameter's name is replaced only where it does so:
 * "model." is not the end of "vision_model.". */
static bool find_renamed(rs_name_match *out, const walk *w, const char *name, const char *text) {
    if (rs_name_find(out, name, text, RS_AT_COMPONENT))
        return true;
    if (!rs_name_find(out, name, text, RS_AT_ANY_BYTE))
        return false;
    RS_EACH (e, w->entries)
        if (rs_name_has(field(e->parts[0], "name"), text, RS_AT_COMPONENT))
            return false;
    return true;
}

static rs_status stored_name(const char **out, walk *w, const char *pattern) {
    RS_TRY(rs_expand(out, &w->scope, pattern, w->err));
    RS_JSON_EACH (rename, rs_json_get(w->dialect, "rename")) {
        rs_name_match match;
        const char *replacement;
        RS_TRY(rs_expand(&replacement, &w->scope, rs_json_string(rename.value), w->err));
        if (replacement && find_renamed(&match, w, *out, rename.key))
            RS_TRY(rs_name_replace(out, match, replacement, w->scope.arena, w->err));
    }
    return RS_OK;
}

static rs_status find_parts(rs_recipe *recipe, walk *w, const rule_entry *e) {
    for (int i = 0; i < e->part_count; i++) {
        const char *name;
        RS_TRY(rs_expand(&name, &w->scope, field(e->parts[i], "name"), w->err));
        if (recipe->is_bias)
            RS_TRY(bias_name(&name, w, name));
        recipe->parts[i] = rs_map_get(&w->model->by_name, name);
        if (recipe->parts[i] == RS_NONE)
            return rs_fail(w->err, RS_EUSAGE, "the checkpoint has no '%s'", name);
        const rs_param *param = &w->model->params.items[recipe->parts[i]];
        const rs_param *first = &w->model->params.items[recipe->parts[0]];
        if (recipe->split >= param->shape.ndim ||
            (recipe->is_transposed && param->shape.ndim != 2) ||
            rs_shape_cols(&param->shape) != rs_shape_cols(&first->shape) ||
            rs_shape_rows(&param->shape) % recipe->groups != 0)
            return rs_fail(w->err, RS_EUSAGE, "'%s' has shape %s, which cannot be stored that way",
                           name, rs_shape_label(&param->shape).text);
        int64_t units = recipe->split >= 0 ? (int64_t)param->shape.dims[recipe->split] : 1;
        RS_TRY(rs_evaluate_integer(&units, &w->scope, rs_json_get(e->parts[i], "units"), w->err));
        recipe->units[i] = units;
        recipe->is_tied = !rs_same(param->name, name);
    }
    return RS_OK;
}

static rs_status add_recipe(walk *w, rs_recipe recipe) {
    rs_recipes *recipes = w->recipes;
    if (rs_map_get(&recipes->by_name, recipe.name) == RS_NONE)
        RS_TRY(rs_map_put(&recipes->by_name, recipe.name, recipes->list.count, w->scope.arena,
                          w->err));
    RS_PUSH(recipes->list, recipe, w->scope.arena, w->err);
    return RS_OK;
}

static rs_status evaluate_cut(rs_recipe *recipe, walk *w, const rule_entry *e) {
    const json_object *rule = e->parts[0];
    int64_t split = -1;
    int64_t groups = 1;
    const char *word;
    int indivisible = RS_REFUSE;
    RS_TRY(rs_evaluate_integer(&split, &w->scope, rs_json_get(rule, "split"), w->err));
    RS_TRY(rs_evaluate_integer(&groups, &w->scope, rs_json_get(e->tensor, "groups"), w->err));
    if (split < -1 || split > 1 || groups < 1 || groups > RS_MAX_DEGREE)
        return rs_fail(w->err, RS_EUSAGE, "\"split\" must be -1, 0 or 1, and \"groups\" 1 to %d",
                       RS_MAX_DEGREE);
    RS_TRY(rs_expand(&word, &w->scope, field(rule, "indivisible"), w->err));
    if (word)
        RS_TRY(choose(&indivisible, word, indivisible_names, RS_COUNT(indivisible_names), w->err));
    recipe->split = (int)split;
    recipe->groups = groups;
    recipe->indivisible = e->part_count == 1 ? indivisible : RS_REFUSE;
    RS_TRY(holds(&recipe->is_vocabulary, w, rule, "vocabulary"));
    if (recipe->indivisible == RS_PAD && !(recipe->is_vocabulary && split == 0))
        return rs_fail(w->err, RS_EUSAGE, "only a \"vocabulary\" split on axis 0 can be padded");
    return holds(&recipe->is_transposed, w, e->tensor, "transposed");
}

static rs_status visit_tensor(walk *w, const rule_entry *e) {
    rs_recipe recipe = {
        .part_count = e->part_count,
        .item = w->item,
        .expert = e->is_per_expert ? (int)w->scope.expert : -1,
    };
    const char *own_name = field(e->tensor, "name");
    bool has_bias;
    RS_TRY(stored_name(&recipe.name, w, own_name ? own_name : field(e->parts[0], "name")));
    RS_TRY(rs_expand(&recipe.kind, &w->scope, field(e->tensor, "kind"), w->err));
    RS_TRY(evaluate_cut(&recipe, w, e));
    RS_TRY(holds(&recipe.keeps_fp32, w, e->parts[0], "fp32"));
    RS_TRY(find_parts(&recipe, w, e));
    RS_TRY(add_recipe(w, recipe));
    RS_TRY(holds(&has_bias, w, e->parts[0], "bias"));
    if (has_bias) {
        rs_recipe bias = recipe;
        bias.is_bias = true;
        bias.is_transposed = false;
        bias.split = recipe.split == 0 ? 0 : -1;
        RS_TRY(bias_name(&bias.name, w, recipe.name));
        RS_TRY(find_parts(&bias, w, e));
        RS_TRY(add_recipe(w, bias));
    }

    if (!w->adapted || !rs_recipe_is_linear(&recipe, w->model))
        return RS_OK;
    for (rs_adapter adapter = RS_LORA_A; adapter <= RS_LORA_B; adapter++) {
        rs_recipe matrix;
        RS_TRY(rs_adapter_recipe(&matrix, &recipe, adapter, w->model, w->adapted, w->scope.arena,
                                 w->err));
        if (matrix.name)
            RS_TRY(add_recipe(w, matrix));
    }
    return RS_OK;
}

rs_status rs_recipes_make(rs_recipes *out, const rs_model *model, const rs_layout *layout,
                          rs_arena *arena, rs_error *err) {
    *out = (rs_recipes){0};
    walk w = {.visit = visit_tensor, .model = model, .recipes = out, .err = err};
    w.adapted = rs_model_has_adapters(model) ? layout : NULL;
    RS_TRY(run_walk(&w, layout, arena));
    out->layers = w.layers;
    out->experts = (int)w.experts;

    const json_object *patterns = rs_json_get(w.dialect, "drop");
    for (size_t i = 0; i < rs_json_length(patterns); i++) {
        const char *pattern = rs_json_string(rs_json_at(patterns, i));
        for (w.scope.layer = 0; pattern && w.scope.layer < w.layers; w.scope.layer++) {
            const char *name;
            RS_TRY(stored_name(&name, &w, pattern));
            RS_TRY(rs_map_put(&out->dropped, name, i, arena, err));
        }
    }
    return RS_OK;
}

rs_status rs_layout_make_recipes(rs_layout *layout, const rs_model *model, rs_arena *arena,
                                 rs_error *err) {
    rs_recipes *recipes;
    layout->recipes = NULL;
    if (!model->family)
        return RS_OK;
    RS_NEW(recipes, 1, arena, err);
    layout->recipes = recipes;
    return rs_recipes_make(recipes, model, layout, arena, err);
}

const rs_recipes *rs_layout_recipes(const rs_layout *layout) {
    static const rs_recipes none;
    return layout->recipes ? layout->recipes : &none;
}

const rs_recipe *rs_layout_recipe(const rs_layout *layout, const char *name) {
    const rs_recipes *recipes = rs_layout_recipes(layout);
    size_t index = rs_map_get(&recipes->by_name, name);
    return index < recipes->list.count ? &recipes->list.items[index] : NULL;
}
