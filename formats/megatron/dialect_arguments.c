/* The "arguments" of a family's dialect: what a job must set, beyond what Llama's does, to build
 * the model that a config describes. */
#include "megatron.h"

#include <math.h>

#define MOST_LAYERS 4096

static const json_object *dialect_of(const rs_family *family) {
    return family ? rs_family_dialect(family, rs_family_default_dialect(family, RS_MEGATRON, NULL))
                  : NULL;
}

bool rs_megatron_accounts_for(const rs_family *family, const char *name) {
    const json_object *dialect = dialect_of(family);
    return rs_json_has_string(rs_json_get(dialect, "conventions"), name) ||
           rs_json_get(rs_json_get(dialect, "arguments"), name);
}

bool rs_megatron_is_frozen(const rs_megatron_reader *r, const char *name) {
    RS_JSON_EACH (rule, rs_json_get(dialect_of(r->metadata->model.family), "frozen_by")) {
        for (size_t i = 0; i < rs_json_length(rule.value); i++) {
            const char *start = rs_json_string(rs_json_at(rule.value, i));
            if (start && rs_starts_with(name, start) && rs_megatron_flag(r->args, rule.key))
                return true;
        }
    }
    return false;
}

static rs_scope scope_of(const rs_metadata *metadata, rs_layout *layout) {
    *layout = metadata->layout;
    layout->dialect = rs_family_default_dialect(metadata->model.family, RS_MEGATRON, NULL);
    return rs_family_scope(&metadata->model, layout, metadata->arena);
}

rs_status rs_megatron_needs_bridge(bool *out, const rs_metadata *metadata, rs_error *err) {
    const json_object *rule = rs_json_get(dialect_of(metadata->model.family), "needs_bridge");
    rs_layout layout;
    *out = false;
    if (!rule)
        return RS_OK;
    rs_scope scope = scope_of(metadata, &layout);
    return rs_evaluate_condition(out, &scope, rule, err);
}

/* A rule is an expression, or an object. If its "when" holds, that has a "value", is a list of 0
 * or 1 for "each_layer", or is a switch. If not, it is off, or what "otherwise" gives. */
static rs_status put_argument(rs_json_writer *json, rs_json_member rule, rs_scope scope,
                              rs_error *err) {
    const json_object *when = rs_json_get(rule.value, "when");
    const json_object *value = rs_json_get(rule.value, "value");
    const json_object *each = rs_json_get(rule.value, "each_layer");
    const json_object *otherwise = rs_json_get(rule.value, "otherwise");
    bool holds = true;
    int64_t layers = 0;
    if (!json_object_is_type(rule.value, json_type_object))
        return rs_evaluate_member(json, rule.key, &scope, rule.value, err);
    if (when)
        RS_TRY(rs_evaluate_condition(&holds, &scope, when, err));
    if (holds && value)
        return rs_evaluate_member(json, rule.key, &scope, value, err);
    if (!holds && otherwise)
        return rs_evaluate_member(json, rule.key, &scope, otherwise, err);
    if (!holds || !each) {
        rs_json_put_bool(json, rule.key, holds);
        return RS_OK;
    }
    RS_TRY(rs_evaluate_integer(&layers, &scope, rs_json_get(scope.definitions[1], "layers"), err));
    if (layers > MOST_LAYERS)
        return rs_fail(err, RS_EUSAGE, "the config has %" PRId64 " layers", layers);
    rs_json_begin_array(json, rule.key);
    for (scope.layer = 0; scope.layer < layers; scope.layer++) {
        RS_TRY(rs_evaluate_condition(&holds, &scope, each, err));
        rs_json_put_integer(json, NULL, holds);
    }
    rs_json_end_array(json);
    return RS_OK;
}

/* Gives their values by name, without those that need something that the config lacks. */
static rs_status evaluate_arguments(json_object **out, const rs_metadata *metadata, rs_error *err) {
    const rs_family *family = metadata->model.family;
    rs_layout layout;
    rs_scope scope = scope_of(metadata, &layout);
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (rule, rs_json_get(dialect_of(family), "arguments"))
        if (put_argument(&json, rule, scope, err) != RS_OK)
            return rs_wrap(err, "the rules of %s for %s", family->name, rule.key);
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, err);
}

static void put_value(rs_text *text, const json_object *value) {
    if (rs_json_string(value)) {
        rs_text_shell_word(text, rs_json_string(value));
    } else if (json_object_is_type(value, json_type_array)) {
        for (size_t i = 0; i < rs_json_length(value); i++)
            rs_text_printf(text, "%s%.10g", i ? "," : "'[",
                           json_object_get_double(rs_json_at(value, i)));
        rs_text_printf(text, "]'");
    } else if (json_object_is_type(value, json_type_boolean)) {
        rs_text_printf(text, rs_json_is_true(value) ? "on" : "off");
    } else {
        rs_text_printf(text, "%.10g", json_object_get_double(value));
    }
}

rs_status rs_megatron_dialect_flags(rs_text *flags, const rs_metadata *metadata, rs_error *err) {
    const json_object *rules = rs_json_get(dialect_of(metadata->model.family), "arguments");
    json_object *values;
    RS_TRY(evaluate_arguments(&values, metadata, err));
    RS_JSON_EACH (argument, values) {
        const json_object *own = rs_json_get(rs_json_get(rules, argument.key), "flag");
        bool is_switch = json_object_is_type(argument.value, json_type_boolean);
        rs_text flag = {.arena = flags->arena};
        if ((is_switch && !rs_json_is_true(argument.value)) || (own && !rs_json_string(own)))
            continue;
        rs_text_printf(&flag, "--");
        for (const char *c = own ? rs_json_string(own) : argument.key; *c; c++)
            rs_text_printf(&flag, "%c", *c == '_' ? '-' : *c);
        RS_TRY(rs_text_check(&flag, err));
        rs_text_printf(flags, " ");
        rs_text_shell_word(flags, rs_text_string(&flag));
        if (!is_switch) {
            rs_text_printf(flags, " ");
            put_value(flags, argument.value);
        }
    }
    return RS_OK;
}

/* A job may give a pattern of layers by its period, in which one layer is unlike the others. */
static bool has_period(const json_object *list, double period) {
    size_t count = rs_json_length(list);
    size_t ones = 0;
    if (!(period >= 1))
        return false;
    size_t span = (size_t)fmin(period, (double)count);
    for (size_t i = 0; i < count; i++) {
        if (!json_object_equal(rs_json_at(list, i), rs_json_at(list, i % span)))
            return false;
        ones += i < span && json_object_get_int64(rs_json_at(list, i)) != 0;
    }
    return period > (double)count || ones == 1 || ones + 1 == span;
}

static bool agrees(const rs_py *args, const char *name, const json_object *expected) {
    const rs_py *value = rs_py_get(args, name);
    double real;
    if (json_object_is_type(expected, json_type_boolean))
        return rs_megatron_flag(args, name) == rs_json_is_true(expected);
    if (rs_json_string(expected))
        return rs_same(rs_py_string(value), rs_json_string(expected));
    if (!json_object_is_type(expected, json_type_array)) /* one may have been fp32 */
        return rs_py_real(&real, value)
                   ? fabs(real - json_object_get_double(expected)) <= 1e-7 * fabs(real)
                   : !rs_megatron_flag(args, name) == (json_object_get_double(expected) == 0);
    if (rs_py_real(&real, value))
        return has_period(expected, real);
    bool is_same = rs_py_length(value) == rs_json_length(expected);
    for (size_t i = 0; i < rs_json_length(expected) && is_same; i++)
        is_same = rs_py_real(&real, rs_py_at(value, i)) &&
                  real == json_object_get_double(rs_json_at(expected, i));
    return is_same;
}

/* An argument that the job does not record is not compared: its name may be Megatron-LM's or
 * Megatron-Bridge's alone. A rule's "unset" is the value that None stands for. */
static bool contradicts(const rs_megatron_reader *r, rs_json_member argument) {
    const json_object *rules = rs_json_get(dialect_of(r->metadata->model.family), "arguments");
    const json_object *unset = rs_json_get(rs_json_get(rules, argument.key), "unset");
    const rs_py *value = rs_py_get(r->args, argument.key);
    if (!value)
        return false;
    if (unset && rs_py_is_none(value))
        return rs_json_string(unset)
                   ? !rs_same(rs_json_string(unset), rs_json_string(argument.value))
                   : json_object_get_double(unset) != json_object_get_double(argument.value);
    return !agrees(r->args, argument.key, argument.value);
}

const char *rs_megatron_contradiction(const rs_megatron_reader *r) {
    json_object *values;
    rs_error ignored; /* rs_megatron_check_dialect_arguments reports it */
    if (evaluate_arguments(&values, r->metadata, &ignored) != RS_OK)
        return NULL;
    RS_JSON_EACH (argument, values)
        if (contradicts(r, argument))
            return argument.key;
    return NULL;
}

rs_status rs_megatron_check_dialect_arguments(const rs_megatron_reader *r, const char *config) {
    json_object *values;
    RS_TRY(evaluate_arguments(&values, r->metadata, r->err));
    RS_JSON_EACH (argument, values) {
        if (!contradicts(r, argument))
            continue;
        rs_text value = {.arena = r->scratch};
        put_value(&value, argument.value);
        RS_TRY(rs_text_check(&value, r->err));
        return rs_fail(r->err, RS_EUSAGE,
                       "%s was saved by another model than %s describes: that needs %s to be %s, "
                       "and the job's is not. Correct the config",
                       r->metadata->path, config, argument.key, rs_text_string(&value));
    }
    return RS_OK;
}
