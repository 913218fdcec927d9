#include "walk.h"

#include "family/names.h"

#define MOST_LAYERS 10000
#define MOST_EXPERTS 10000
#define MOST_TENSORS 2000000

static const char *const stage_names[RS_STAGE_COUNT] = {"embedding", "layer", "norm", "head"};

rs_status rs_walk_choose(int *out, const char *word, const char *const *words, int count,
                         rs_error *err) {
    for (*out = 0; *out < count; ++*out)
        if (rs_same(word, words[*out]))
            return RS_OK;
    rs_error_set(err, RS_EUSAGE, "\"%s\" must be one of:", word ? word : "stage");
    for (int i = 0; i < count; i++)
        rs_error_append(err, " %s", words[i]);
    return RS_EUSAGE;
}

static rs_status fail_in_rule(rs_walk *w, const char *id) {
    return rs_wrap(w->err, "rule \"%s\" of %s", id, w->model->family->name);
}

static rs_status evaluate_count(int64_t *out, rs_walk *w, const json_object *field,
                                const char *name, int64_t most) {
    if (rs_evaluate_integer(out, &w->scope, field, w->err) != RS_OK)
        return fail_in_rule(w, name);
    if (*out < 0 || *out > most)
        return rs_fail(w->err, RS_EUSAGE, "the model has %" PRId64 " %s; the limit is %" PRId64,
                       *out, name, most);
    return RS_OK;
}

/* ---- The stacks and the rules, in order. ---- */

/* A dialect may rename a stack's tensors, and give it another stage or count. */
static rs_status add_stack(rs_walk *w, const char *name, const json_object *rule) {
    const json_object *own = rs_json_get(rs_json_get(w->dialect, "stacks"), name);
    if (w->stack_count == RS_MAX_STACKS)
        return rs_fail(w->err, RS_EUSAGE, "a family has at most %d stacks", RS_MAX_STACKS);
    rs_stack *stack = &w->stacks[w->stack_count++];
    *stack = (rs_stack){.name = name,
                        .renames = {rs_json_get(rule, "rename"), rs_json_get(own, "rename")},
                        .count = 1,
                        .has_layers = rs_json_is_true(rs_json_get(rule, "more_layers")),
                        .is_optional = rs_json_is_true(rs_json_get(rule, "optional"))};
    const char *word = rs_rule_text(rs_json_get(own, "stage") ? own : rule, "stage");
    int stage;
    if (rs_walk_choose(&stage, word, stage_names, RS_STAGE_COUNT, w->err) != RS_OK)
        return fail_in_rule(w, name);
    stage = stack->has_layers && stage == RS_STAGE_LAYER ? RS_STAGE_NORM : stage;
    stack->stage = stage;
    const json_object *count = rs_json_get(rs_json_get(own, "count") ? own : rule, "count");
    return evaluate_count(&stack->count, w, count, name, MOST_LAYERS);
}

static bool has_field(const char *pattern, const char *name) {
    size_t length = strlen(name);
    for (const char *at = strchr(pattern, '{'); at; at = strchr(at + 1, '{'))
        if (strncmp(at + 1, name, length) == 0 && at[length + 1] == '}')
            return true;
    return false;
}

/* A stored tensor is where its first parameter is, unless it names a stage. */
static rs_status place_rule(rs_rule *rule, rs_walk *w) {
    const json_object *first = rule->held.items[0].rule;
    const char *name = rs_rule_text(first, "name");
    const char *named = rs_rule_text(first, "stack");
    for (const rs_stack *stack = w->stacks; stack < w->stacks + w->stack_count; stack++)
        if (named ? rs_same(named, stack->name) : has_field(name, stack->name))
            rule->stack = stack;
    if (named && !rule->stack)
        return rs_fail(w->err, RS_EUSAGE, "\"%s\" is not among the family's \"stacks\"", named);
    int stage = rule->stack ? (int)rule->stack->stage : RS_STAGE_LAYER;
    const char *word;
    RS_TRY(rs_expand(&word, &w->scope, rs_rule_text(rule->tensor, "stage"), w->err));
    if (!rule->stack && !has_field(name, "layer"))
        RS_TRY(rs_walk_choose(&stage, word ? word : rs_rule_text(first, "stage"), stage_names,
                              RS_STAGE_COUNT, w->err));
    rule->stage = stage;
    rule->is_per_expert = has_field(name, "expert");
    return RS_OK;
}

/* `id` is that of a parameter, or that and the name of one of its parts, as in "qkv.query". */
static rs_status add_held(rs_rule *rule, rs_walk *w, const char *id, const json_object *order) {
    rs_held held = {.rule = id ? rs_json_get(w->parameters, id) : NULL, .order = order};
    const char *dot = id && !held.rule ? strrchr(id, '.') : NULL;
    if (dot) {
        const char *owner;
        RS_TRY(rs_arena_printf(&owner, w->scope.arena, w->err, "%.*s", (int)(dot - id), id));
        held.rule = rs_json_get(w->parameters, owner);
        held.part = dot + 1;
    }
    if (!rs_rule_text(held.rule, "name") ||
        (held.part && !rs_json_get(rs_json_get(held.rule, "parts"), held.part)))
        return rs_fail(w->err, RS_EUSAGE,
                       "it holds \"%s\", which is no parameter with a \"name\", nor a part of one",
                       id ? id : "");
    RS_PUSH(rule->held, held, w->scope.arena, w->err);
    return RS_OK;
}

static bool has_others_first(const rs_walk *w) {
    return rs_same(rs_rule_text(w->dialect, "keeps_others"), "first");
}

/* Puts it where it says, or else before a parameter that it holds and that is listed as it is. */
static rs_status move_last_rule(rs_walk *w) {
    rs_rule *last = &w->rules.items[w->rules.count - 1];
    rs_rule moved = *last;
    const json_object *own = moved.tensor ? moved.tensor : moved.held.items[0].rule;
    const char *after = rs_rule_text(own, "after");
    const char *id = after ? after : rs_rule_text(own, "before");
    if (!id && has_others_first(w))
        return RS_OK;
    for (rs_rule *other = w->rules.items; other < last; other++) {
        bool is_replaced = !other->tensor && other->held.items[0].rule == moved.held.items[0].rule;
        if (id ? !rs_same(other->id, id) : !is_replaced)
            continue;
        other += after != NULL;
        memmove(other + 1, other, (last - other) * sizeof *other);
        *other = moved;
        return RS_OK;
    }
    if (!id)
        return RS_OK;
    return rs_fail(w->err, RS_EUSAGE, "it is to come %s \"%s\", which is no earlier rule",
                   after ? "after" : "before", id);
}

static rs_status add_rule(rs_walk *w, const char *id, const json_object *tensor) {
    rs_rule rule = {.id = id, .tensor = tensor};
    const json_object *list = rs_json_get(tensor, "holds");
    for (size_t i = 0; i < rs_max(rs_json_length(list), 1); i++) {
        const json_object *entry = rs_json_at(list, i);
        const char *of = rs_rule_text(entry, "of");
        RS_TRY(of ? add_held(&rule, w, of, entry)
                  : add_held(&rule, w, list ? rs_json_string(entry) : id, NULL));
    }
    RS_TRY(place_rule(&rule, w));
    RS_PUSH(w->rules, rule, w->scope.arena, w->err);
    return move_last_rule(w);
}

static bool is_held_by_tensor(const rs_walk *w, const json_object *parameter) {
    RS_EACH (rule, w->rules)
        RS_EACH (held, rule->held)
            if (rule->tensor && held->rule == parameter)
                return true;
    return false;
}

/* With "keeps_others", each listed tensor takes the place of the parameters that it holds, unless
 * the others are to come "first". */
static rs_status list_rules(rs_walk *w) {
    const json_object *tensors = rs_json_get(w->dialect, "tensors");
    bool keeps_others =
        !tensors || has_others_first(w) || rs_json_is_true(rs_json_get(w->dialect, "keeps_others"));
    RS_JSON_EACH (rule, keeps_others ? w->parameters : NULL)
        if (add_rule(w, rule.key, NULL) != RS_OK)
            return fail_in_rule(w, rule.key);
    RS_JSON_EACH (rule, tensors)
        if (add_rule(w, rule.key, rule.value) != RS_OK)
            return fail_in_rule(w, rule.key);
    size_t kept = 0;
    RS_EACH (rule, w->rules)
        if (rule->tensor || !is_held_by_tensor(w, rule->held.items[0].rule))
            w->rules.items[kept++] = *rule;
    w->rules.count = kept;
    return RS_OK;
}

/* ---- The walk. Neighbouring rules of one stack, or of the experts, repeat together. ---- */

static bool applies_here(const rs_walk *w, const rs_rule *rule) {
    if (rule->stack || !w->stack)
        return rule->stack == w->stack && rule->stage == w->stage;
    return w->stack->has_layers && rule->stage == RS_STAGE_LAYER;
}

static rs_status visit_if_present(rs_walk *w, const rs_rule *rule) {
    const json_object *owners[] = {rule->tensor, rule->held.items[0].rule};
    bool is_present = applies_here(w, rule);
    for (size_t i = 0; i < RS_COUNT(owners) && is_present; i++)
        if (rs_json_get(owners[i], "when"))
            RS_TRY(rs_walk_holds(&is_present, w, owners[i], "when"));
    if (!is_present)
        return RS_OK;
    if (++w->visits > MOST_TENSORS)
        return rs_fail(w->err, RS_EUSAGE, "the model has more than %d tensors", MOST_TENSORS);
    return w->visit(w, rule);
}

static rs_status visit_rules(rs_walk *w, const rs_rule *first, const rs_rule *last) {
    for (const rs_rule *end; first < last; first = end) {
        size_t made_before = w->recipes ? w->recipes->list.count : 0;
        int64_t rounds = first->is_per_expert ? w->experts : 1;
        for (end = first + 1; first->is_per_expert && end < last && end->is_per_expert;)
            end++;
        for (w->scope.expert = 0; w->scope.expert < rounds; w->scope.expert++)
            for (const rs_rule *rule = first; rule < end; rule++)
                if (visit_if_present(w, rule) != RS_OK)
                    return fail_in_rule(w, rule->id);
        for (size_t i = made_before; w->recipes && i < w->recipes->list.count; i++)
            w->recipes->list.items[i].per_rank =
                (w->recipes->list.count - made_before) / w->scope.topology->ep;
    }
    return RS_OK;
}

/* A stack on the layers' stage is spread evenly over them. */
static rs_status visit_stack(rs_walk *w, const rs_stack *stack, const rs_rule *first,
                             const rs_rule *end) {
    int64_t layer = w->scope.layer;
    w->stack = stack;
    w->scope.stack = stack->name;
    for (w->scope.index = 0; w->scope.index < stack->count; w->scope.index++) {
        w->scope.layer = stack->has_layers ? w->layers + w->scope.index : layer;
        if (w->stage != RS_STAGE_LAYER || w->scope.index * w->layers / stack->count == layer)
            RS_TRY(visit_rules(w, first, end));
    }
    w->scope.layer = layer;
    w->scope.stack = NULL;
    w->stack = NULL;
    return RS_OK;
}

/* Stacks of further layers come after the rest of their stage, which their tied copies name. */
static rs_status visit_item(rs_walk *w, rs_stage stage) {
    const rs_rule *last = w->rules.items + w->rules.count;
    w->stage = stage;
    for (const rs_rule *first = w->rules.items, *end; first < last; first = end) {
        const rs_stack *stack = first->stack;
        for (end = first + 1; end < last && end->stack == stack;)
            end++;
        if (!stack)
            RS_TRY(visit_rules(w, first, end));
        else if (stack->stage == stage && !stack->has_layers)
            RS_TRY(visit_stack(w, stack, first, end));
    }
    for (const rs_stack *stack = w->stacks; stack < w->stacks + w->stack_count; stack++)
        if (stack->stage == stage && stack->has_layers)
            RS_TRY(visit_stack(w, stack, w->rules.items, last));
    w->item++;
    return RS_OK;
}

rs_status rs_walk_run(rs_walk *w, const rs_layout *layout, rs_arena *arena) {
    w->scope = rs_family_scope(w->model, layout, arena);
    w->parameters = rs_json_get(w->model->family->rules, "parameters");
    w->dialect = rs_family_dialect(w->model->family, layout->dialect);
    const json_object *defined = w->scope.definitions[1];
    RS_TRY(evaluate_count(&w->layers, w, rs_json_get(defined, "layers"), "layers", MOST_LAYERS));
    RS_TRY(
        evaluate_count(&w->experts, w, rs_json_get(defined, "experts"), "experts", MOST_EXPERTS));
    if (w->layers * w->experts > MOST_TENSORS)
        return rs_fail(w->err, RS_EUSAGE, "the model has more than %d tensors", MOST_TENSORS);
    w->experts_each = (int64_t)rs_max(w->experts / layout->topology.ep, 1);
    RS_JSON_EACH (stack, w->scope.stacks)
        RS_TRY(add_stack(w, stack.key, stack.value));
    RS_TRY(list_rules(w));
    RS_TRY(visit_item(w, RS_STAGE_EMBEDDING));
    for (w->scope.layer = 0; w->scope.layer < w->layers; w->scope.layer++)
        RS_TRY(visit_item(w, RS_STAGE_LAYER));
    RS_TRY(visit_item(w, RS_STAGE_NORM));
    return visit_item(w, RS_STAGE_HEAD);
}

/* ---- Names and shapes. ---- */

/* Replaces how a name starts, by the first member that fits. Both sides are templates. */
static rs_status rename_start(const char **name, rs_walk *w, const json_object *renames) {
    RS_JSON_EACH (rename, renames) {
        const char *start;
        const char *replacement;
        RS_TRY(rs_expand(&start, &w->scope, rename.key, w->err));
        if (!rs_starts_with(*name, start) || !rs_json_string(rename.value))
            continue;
        RS_TRY(rs_expand(&replacement, &w->scope, rs_json_string(rename.value), w->err));
        return rs_arena_printf(name, w->scope.arena, w->err, "%s%s", replacement,
                               *name + strlen(start));
    }
    return RS_OK;
}

rs_status rs_walk_param_name(const char **out, rs_walk *w, const char *pattern) {
    RS_TRY(rs_expand(out, &w->scope, pattern, w->err));
    if (w->stack)
        RS_TRY(rename_start(out, w, w->stack->renames[0]));
    return rename_start(out, w, rs_json_get(w->model->family->rules, "rename"));
}

/* Text that starts a component of some parameter's name is replaced only where it does so:
 * "model." is not the end of "vision_model.". */
static bool find_renamed(rs_name_match *out, const rs_walk *w, const char *name, const char *text) {
    if (rs_name_find(out, name, text, RS_AT_COMPONENT))
        return true;
    if (!rs_name_find(out, name, text, RS_AT_ANY_BYTE))
        return false;
    RS_EACH (rule, w->rules)
        if (rs_name_has(rs_rule_text(rule->held.items[0].rule, "name"), text, RS_AT_COMPONENT))
            return false;
    return true;
}

rs_status rs_walk_stored_name(const char **out, rs_walk *w, const char *pattern) {
    RS_TRY(rs_walk_param_name(out, w, pattern));
    if (w->stack)
        RS_TRY(rename_start(out, w, w->stack->renames[1]));
    RS_JSON_EACH (rename, rs_json_get(w->dialect, "rename")) {
        rs_name_match match;
        const char *replacement;
        RS_TRY(rs_expand(&replacement, &w->scope, rs_json_string(rename.value), w->err));
        if (replacement && find_renamed(&match, w, *out, rename.key))
            RS_TRY(rs_name_replace(out, match, replacement, w->scope.arena, w->err));
    }
    return RS_OK;
}

rs_status rs_walk_bias_name(const char **out, rs_walk *w, const char *weight) {
    if (!rs_ends_with(weight, "weight"))
        return rs_fail(w->err, RS_EUSAGE,
                       "'%s' has a bias, so it must end in \"weight\", or be a stored tensor with "
                       "a \"bias_name\"",
                       weight);
    *out = weight;
    return rs_name_rewrite(out, "weight", RS_AT_END, "bias", w->scope.arena, w->err);
}

rs_status rs_walk_shape(rs_shape *out, rs_walk *w, const json_object *rule, const char *key,
                        bool has_rest) {
    const json_object *dims = rs_json_get(rule, key);
    int rest = -1;
    *out = (rs_shape){0};
    if (!json_object_is_type(dims, json_type_array))
        return rs_fail(w->err, RS_EUSAGE, "it has no \"%s\" list", key);
    for (size_t axis = 0; axis < rs_json_length(dims); axis++) {
        int64_t dim = 0;
        RS_TRY(rs_evaluate_integer(&dim, &w->scope, rs_json_at(dims, axis), w->err));
        if (dim == -1 && has_rest && rest < 0) {
            rest = (int)axis;
            dim = 1;
        }
        if (dim <= 0 || !rs_shape_push(out, dim))
            return rs_fail(w->err, RS_EUSAGE, "axis %zu cannot have %" PRId64 " elements", axis,
                           dim);
    }
    if (rest >= 0)
        out->dims[rest] = 0;
    return RS_OK;
}
