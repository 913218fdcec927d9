/* Loading rules: finding them, resolving "extends", and catching mistyped fields. */
#include "family/family.h"

#include "base/suggestion.h"
#include "builtin.h"
#include "family/known_names.h"
#include "tensor/origin.h"

#define DEEPEST_INHERITANCE 16
#define ROOT_FAMILY "common"

static const char *const family_fields[] = {
    "name",   "extends", "inherits",   "model_types", "config",   "define",
    "rename", "stacks",  "parameters", "dialects",    "adapters", "vocabulary_padding",
    "when",   NULL};
static const char *const stack_fields[] = {"count",    "stage",  "more_layers",
                                           "optional", "rename", NULL};
static const char *const parameter_fields[] = {
    "name",        "shape",  "stage",  "stack",      "when", "split", "units",
    "indivisible", "parts",  "groups", "vocabulary", "bias", "tied",  "tied_to",
    "fp32",        "buffer", "after",  "before",     NULL};
static const char *const tensor_fields[] = {
    "name", "bias_name", "holds", "groups", "transposed", "shape", "split",      "offset",
    "kind", "when",      "after", "before", "stage",      "fp32",  "row_ranges", NULL};
static const char *const held_fields[] = {"of", "view", "permute", "unused", NULL};
static const char *const adapter_fields[] = {"a", "b", "transposed", NULL};
static const char *const caveat_fields[] = {"when", "in_some_layer", "why", "silent", NULL};

static rs_status check_fields(const json_object *rule, const char *const *known, rs_error *err) {
    if (!json_object_is_type(rule, json_type_object))
        return rs_fail(err, RS_EUSAGE, "it is not a JSON object");
    RS_JSON_EACH (member, rule) {
        const char *const *field = known;
        while (*field && !rs_same(*field, member.key))
            field++;
        if (*field || rs_same(member.key, "comment"))
            continue;
        rs_suggestion meant = {.typed = member.key};
        for (field = known; *field; field++)
            rs_suggestion_consider(&meant, *field);
        if (meant.best)
            return rs_fail(err, RS_EUSAGE, "\"%s\" is not a field; did you mean \"%s\"?",
                           member.key, meant.best);
        rs_error_set(err, RS_EUSAGE, "\"%s\" is not a field; these are:", member.key);
        for (field = known; *field; field++)
            rs_error_append(err, " %s", *field);
        return RS_EUSAGE;
    }
    return RS_OK;
}

static rs_status check_each(const json_object *rules, const char *const *known, rs_error *err) {
    RS_JSON_EACH (rule, rules)
        if (check_fields(rule.value, known, err) != RS_OK)
            return rs_wrap(err, "\"%s\"", rule.key);
    return RS_OK;
}

static rs_status check_tensors(const json_object *tensors, rs_error *err) {
    RS_TRY(check_each(tensors, tensor_fields, err));
    RS_JSON_EACH (tensor, tensors) {
        const json_object *held = rs_json_get(tensor.value, "holds");
        for (size_t i = 0; i < rs_json_length(held); i++)
            if (!rs_json_string(rs_json_at(held, i)) &&
                check_fields(rs_json_at(held, i), held_fields, err) != RS_OK)
                return rs_wrap(err, "what \"%s\" holds", tensor.key);
    }
    return RS_OK;
}

static rs_status check_family(const json_object *rules, rs_error *err) {
    RS_TRY(check_fields(rules, family_fields, err));
    if (!rs_json_first(rs_json_get(rules, "parameters")).key)
        return rs_fail(err, RS_EUSAGE, "it has no \"parameters\", and \"extends\" no family");
    RS_TRY(check_each(rs_json_get(rules, "parameters"), parameter_fields, err));
    RS_TRY(check_each(rs_json_get(rules, "stacks"), stack_fields, err));
    RS_TRY(check_each(rs_json_get(rules, "dialects"), rs_known_dialect_fields, err));
    RS_TRY(check_each(rs_json_get(rules, "adapters"), adapter_fields, err));
    RS_JSON_EACH (dialect, rs_json_get(rules, "dialects")) {
        RS_TRY(check_tensors(rs_json_get(dialect.value, "tensors"), err));
        RS_TRY(check_each(rs_json_get(dialect.value, "stacks"), stack_fields, err));
        RS_TRY(check_each(rs_json_get(dialect.value, "refuse"), caveat_fields, err));
        RS_TRY(check_each(rs_json_get(dialect.value, "warn"), caveat_fields, err));
        if (!rs_json_string(rs_json_get(dialect.value, "framework")))
            return rs_fail(err, RS_EUSAGE, "dialect \"%s\" has no \"framework\"", dialect.key);
    }
    return RS_OK;
}

/* Lays `changes` over `base`: objects merge, null removes, and anything else replaces. */
static rs_status merge(json_object *base, const json_object *changes, rs_error *err) {
    RS_JSON_EACH (change, changes) {
        json_object *old = rs_json_get(base, change.key);
        json_object *copy = NULL;
        if (!change.value) {
            json_object_object_del(base, change.key);
        } else if (json_object_is_type(old, json_type_object) &&
                   json_object_is_type(change.value, json_type_object)) {
            RS_TRY(merge(old, change.value, err));
        } else if (json_object_deep_copy(change.value, &copy, NULL) != 0 ||
                   json_object_object_add(base, change.key, copy) != 0) {
            json_object_put(copy);
            return rs_out_of_memory(err);
        }
    }
    return RS_OK;
}

static rs_status parse_builtin(json_object **out, const char *name, rs_arena *arena,
                               rs_error *err) {
    rs_suggestion meant = {.typed = name ? name : ""};
    for (const rs_builtin_family *builtin = rs_builtin_families; builtin->name; builtin++) {
        if (rs_same(builtin->name, name))
            return rs_json_parse(out, builtin->text, strlen(builtin->text), arena, err);
        rs_suggestion_consider(&meant, builtin->name);
    }
    rs_error_set(err, RS_EUSAGE, "no built-in family is named \"%s\"; ", meant.typed);
    return meant.best ? rs_advise(err, "did you mean \"%s\"?", meant.best)
                      : rs_advise(err, "`reshard families` lists them");
}

/* A parent's dialects need not suit its relative, which lists those that do. */
static void keep_dialects(json_object *dialects, const json_object *kept) {
    for (rs_json_member next = rs_json_first(dialects); next.key;) {
        const char *name = next.key;
        rs_json_next(&next);
        if (!rs_same(name, RS_CANONICAL) && !rs_json_has_string(kept, name))
            json_object_object_del(dialects, name);
    }
}

/* Of several parents, those after the first add only what their own files say. */
static rs_status inherit_family(json_object **rules, int depth, rs_arena *arena, rs_error *err) {
    const json_object *parents = rs_json_get(*rules, "extends");
    const json_object *first = rs_json_length(parents) > 0 ? rs_json_at(parents, 0) : parents;
    const char *parent_name = first ? rs_json_string(first) : ROOT_FAMILY;
    json_object *parent;
    if (depth > DEEPEST_INHERITANCE)
        return rs_fail(err, RS_EUSAGE, "it has more than %d ancestors", DEEPEST_INHERITANCE);
    RS_TRY(parse_builtin(&parent, parent_name, arena, err));
    if (!rs_same(parent_name, ROOT_FAMILY))
        RS_TRY(inherit_family(&parent, depth + 1, arena, err));
    for (size_t i = 1; i < rs_json_length(parents); i++) {
        json_object *added;
        RS_TRY(parse_builtin(&added, rs_json_string(rs_json_at(parents, i)), arena, err));
        RS_TRY(merge(parent, added, err));
    }
    if (rs_json_get(*rules, "inherits"))
        keep_dialects(rs_json_get(parent, "dialects"), rs_json_get(*rules, "inherits"));
    RS_TRY(merge(parent, *rules, err));
    json_object_object_del(parent, "inherits");
    *rules = parent;
    return RS_OK;
}

/* Replaces a dialect by its parent's rules with its own laid over them. */
static rs_status inherit_dialect(json_object *dialects, const char *name, int depth,
                                 rs_error *err) {
    const json_object *own = rs_json_get(dialects, name);
    const char *parent = rs_json_string(rs_json_get(own, "extends"));
    if (!parent)
        return RS_OK;
    if (!json_object_is_type(rs_json_get(dialects, parent), json_type_object) ||
        depth > DEEPEST_INHERITANCE)
        return rs_fail(err, RS_EUSAGE, "dialect \"%s\" cannot extend \"%s\"", name, parent);
    RS_TRY(inherit_dialect(dialects, parent, depth + 1, err));
    json_object *merged = NULL;
    if (json_object_deep_copy(rs_json_get(dialects, parent), &merged, NULL) != 0)
        return rs_out_of_memory(err);
    rs_status status = merge(merged, own, err);
    json_object_object_del(merged, "extends");
    if (status == RS_OK && json_object_object_add(dialects, name, merged) == 0)
        return RS_OK;
    json_object_put(merged);
    return rs_out_of_memory(err);
}

/* A dialect that lists its "families" passes to no other. */
static void drop_foreign_dialects(json_object *dialects, const char *family) {
    for (rs_json_member next = rs_json_first(dialects); next.key;) {
        const char *name = next.key;
        const json_object *families = rs_json_get(next.value, "families");
        rs_json_next(&next);
        if (families && !rs_json_has_string(families, family))
            json_object_object_del(dialects, name);
    }
}

static rs_status resolve(const rs_family **out, json_object *rules, const char *name,
                         rs_arena *arena, rs_error *err) {
    rs_family *family;
    RS_NEW(family, 1, arena, err);
    const char *own_name = rs_json_string(rs_json_get(rules, "name"));
    family->name = own_name ? own_name : name;
    family->rules = rules;
    RS_TRY(inherit_family(&family->rules, 0, arena, err));
    json_object *dialects = rs_json_get(family->rules, "dialects");
    RS_JSON_EACH (dialect, dialects)
        RS_TRY(inherit_dialect(dialects, dialect.key, 0, err));
    drop_foreign_dialects(dialects, family->name);
    *out = family;
    return check_family(family->rules, err);
}

/* A family's "when" leaves out the variants of its model that it cannot describe. */
static rs_status keep_if_it_serves(const rs_family **family, const json_object *config,
                                   rs_arena *arena, rs_error *err) {
    const json_object *condition = rs_json_get((*family)->rules, "when");
    rs_model model = {.config = (json_object *)config, .family = *family};
    rs_layout layout = {.topology = rs_single_rank};
    rs_scope scope = rs_family_scope(&model, &layout, arena);
    bool serves = true;
    if (condition)
        RS_TRY(rs_evaluate_condition(&serves, &scope, condition, err));
    *family = serves ? *family : NULL;
    return RS_OK;
}

rs_status rs_family_find(const rs_family **out, const json_object *config, rs_arena *arena,
                         rs_error *err) {
    const char *model_type = rs_json_string(rs_json_get(config, "model_type"));
    *out = NULL;
    for (const rs_builtin_family *builtin = rs_builtin_families; builtin->name; builtin++) {
        if (!model_type || !strstr(builtin->text, model_type))
            continue;
        json_object *rules;
        RS_TRY(rs_json_parse(&rules, builtin->text, strlen(builtin->text), arena, err));
        if (rs_json_has_string(rs_json_get(rules, "model_types"), model_type)) {
            RS_TRY(resolve(out, rules, builtin->name, arena, err));
            return keep_if_it_serves(out, config, arena, err);
        }
    }
    return RS_OK;
}

rs_status rs_family_named(const rs_family **out, const char *name, rs_arena *arena, rs_error *err) {
    json_object *rules;
    RS_TRY(parse_builtin(&rules, name, arena, err));
    return resolve(out, rules, name, arena, err);
}

bool rs_family_builtin(const char **name, const char **text, size_t index) {
    const rs_builtin_family *builtin = rs_builtin_families;
    for (; builtin->name && index > 0; index--)
        builtin++;
    *name = builtin->name;
    *text = builtin->text;
    return builtin->name != NULL;
}

rs_status rs_family_load(const rs_family **out, rs_file *rules, rs_arena *arena, rs_error *err) {
    json_object *json;
    RS_TRY(rs_json_load(&json, rules, arena, err));
    if (resolve(out, json, rules->path, arena, err) != RS_OK)
        return rs_wrap(err, "%s", rules->path);
    return RS_OK;
}

const json_object *rs_family_dialect(const rs_family *family, const char *dialect) {
    return family && dialect ? rs_json_get(rs_json_get(family->rules, "dialects"), dialect) : NULL;
}

const char *rs_family_live_dialect(const rs_family *family, const char *format) {
    if (rs_family_dialect(family, RS_STACKED_DIALECT))
        return RS_STACKED_DIALECT;
    return rs_family_dialect(family, RS_LIVE_DIALECT)
               ? RS_LIVE_DIALECT
               : rs_family_default_dialect(family, RS_CANONICAL, format);
}

const char *rs_family_framework(const rs_family *family, const char *dialect) {
    const json_object *rules = rs_family_dialect(family, dialect);
    return rules ? rs_json_string(rs_json_get(rules, "framework")) : RS_LOGICAL;
}

bool rs_family_dialect_fits(const rs_family *family, const char *dialect, const char *framework,
                            const char *format) {
    const json_object *rules = rs_family_dialect(family, dialect);
    const json_object *formats = rs_json_get(rules, "formats");
    bool has_format = !format || !formats || rs_json_has_string(formats, format);
    return rules && has_format && rs_same(rs_family_framework(family, dialect), framework);
}

const char *rs_family_default_dialect(const rs_family *family, const char *framework,
                                      const char *format) {
    if (rs_same(framework, RS_LOGICAL))
        return RS_LOGICAL;
    RS_JSON_EACH (dialect, rs_json_get(family->rules, "dialects"))
        if (rs_family_dialect_fits(family, dialect.key, framework, format))
            return dialect.key;
    return NULL;
}

const char *rs_family_config_key(const rs_family *family) {
    return family ? rs_json_string(rs_json_get(family->rules, "config")) : NULL;
}

const json_object *rs_model_text_config(const rs_model *model) {
    const char *key = rs_family_config_key(model->family);
    const json_object *inner = key ? rs_json_get(model->config, key) : NULL;
    return inner ? inner : model->config;
}

rs_status rs_config_with_vocabulary(json_object **out, const rs_model *model, uint64_t words,
                                    rs_arena *arena, rs_error *err) {
    json_object *changed = (json_object *)rs_model_text_config(model);
    bool is_inner = changed != model->config;
    RS_TRY(
        rs_json_replace(&changed, "vocab_size", json_object_new_int64((int64_t)words), arena, err));
    *out = is_inner ? model->config : changed;
    if (!is_inner)
        return RS_OK;
    return rs_json_replace(out, rs_family_config_key(model->family), json_object_get(changed),
                           arena, err);
}

rs_scope rs_family_scope(const rs_model *model, const rs_layout *layout, rs_arena *arena) {
    const json_object *dialect = rs_family_dialect(model->family, layout->dialect);
    return (rs_scope){
        .config = model->config,
        .inner_config = rs_family_config_key(model->family) ? rs_model_text_config(model) : NULL,
        .stacks = rs_json_get(model->family->rules, "stacks"),
        .definitions = {rs_json_get(dialect, "define"),
                        rs_json_get(model->family->rules, "define")},
        .topology = &layout->topology,
        .variant = layout->variant,
        .is_base_model = model->is_base_model,
        .arena = arena,
    };
}

/* The reason that a "refuse" or "warn" rule gives, or NULL if it does not apply. */
static rs_status find_reason(const char **out, const rs_scope *scope, rs_json_member caveat,
                             rs_error *err) {
    const char *why = rs_json_string(rs_json_get(caveat.value, "why"));
    bool applies;
    const json_object *when = rs_json_get(caveat.value, "when");
    rs_scope here = *scope;
    int64_t layers = 1;
    if (rs_json_is_true(rs_json_get(caveat.value, "in_some_layer")))
        RS_TRY(
            rs_evaluate_integer(&layers, scope, rs_json_get(scope->definitions[1], "layers"), err));
    RS_TRY(rs_evaluate_condition(&applies, &here, when, err));
    while (!applies && ++here.layer < layers)
        RS_TRY(rs_evaluate_condition(&applies, &here, when, err));
    *out = NULL;
    return applies ? rs_expand(out, &here, why ? why : caveat.key, err) : RS_OK;
}

rs_status rs_family_check_refusals(const rs_model *model, const rs_layout *layout, bool has_job,
                                   rs_arena *arena, rs_error *err) {
    const json_object *dialect = rs_family_dialect(model->family, layout->dialect);
    rs_scope scope = rs_family_scope(model, layout, arena);
    if (model->is_base_model && !rs_same(layout->framework, RS_CANONICAL))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the model cannot be written for %s: it is a base model, without a head",
                       layout->dialect);
    bool has_scales = false; /* which the rules then lay out beside their fp8 codes */
    RS_EACH (param, model->params)
        has_scales |= param->is_scales && rs_same(layout->framework, RS_CANONICAL);
    RS_JSON_EACH (refusal, rs_json_get(dialect, "refuse")) {
        const char *why;
        if (has_scales && rs_same(refusal.key, "quantised"))
            continue;
        if (has_job && !rs_json_is_true(rs_json_get(refusal.value, "silent")))
            continue;
        RS_TRY(find_reason(&why, &scope, refusal, err));
        if (why)
            return rs_fail(
                err, RS_EUNSUPPORTED,
                "the model cannot be written for %s: %s. If your own model class supports "
                "that, give --rules with {\"extends\": \"%s\", \"dialects\": {\"%s\": "
                "{\"refuse\": {\"%s\": {\"when\": false}}}}}",
                layout->dialect, why, model->family->name, layout->dialect, refusal.key);
    }
    return RS_OK;
}

rs_status rs_family_add_warnings(rs_names *notes, const rs_model *model, const rs_layout *layout,
                                 rs_arena *arena, rs_error *err) {
    const json_object *dialect = rs_family_dialect(model->family, layout->dialect);
    rs_scope scope = rs_family_scope(model, layout, arena);
    RS_JSON_EACH (warning, rs_json_get(dialect, "warn")) {
        const char *why;
        RS_TRY(find_reason(&why, &scope, warning, err));
        if (why)
            RS_PUSH(*notes, why, arena, err);
    }
    return RS_OK;
}
