#include "family/expression.h"

#include "family/model_class.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#define DEEPEST_NESTING 64
#define MOST_STEPS 100000
#define MOST_PRIMES 512

typedef enum value_kind {
    MISSING,
    INTEGER,
    STRING,
    OTHER
} value_kind;

typedef struct value {
    value_kind kind;
    int64_t integer;
    const char *text;        /* a STRING; for MISSING, what is missing */
    const json_object *json; /* where it came from, if that was JSON */
} value;

typedef struct expression_parser {
    const rs_scope *scope;
    const char *at;
    int depth;
    int steps;
    rs_error *err;
} expression_parser;

static rs_status parse_expression(value *out, expression_parser *p);
static rs_status parse_field(value *out, expression_parser *p, const json_object *field);

static value integer(int64_t number) {
    return (value){.kind = INTEGER, .integer = number};
}

static value missing(const char *what) {
    return (value){.kind = MISSING, .text = what};
}

static value from_json(const json_object *json, const char *name) {
    value result = {.kind = INTEGER, .json = json};
    if (json_object_is_type(json, json_type_boolean))
        result.integer = rs_json_is_true(json);
    else if (!rs_json_integer(&result.integer, json))
        result.kind = rs_json_string(json) ? STRING : OTHER;
    result.text = rs_json_string(json);
    return json ? result : missing(name);
}

static bool is_true(value v) {
    if (v.kind == INTEGER)
        return v.integer != 0;
    return v.kind == STRING ? v.text[0] != '\0' : v.kind == OTHER;
}

static bool are_equal(value a, value b) {
    if (a.kind != b.kind)
        return false;
    if (a.kind == OTHER)
        return json_object_equal((json_object *)a.json, (json_object *)b.json);
    return a.kind == STRING ? rs_same(a.text, b.text) : a.integer == b.integer;
}

static bool accept(expression_parser *p, const char *token) {
    while (isspace((unsigned char)*p->at))
        p->at++;
    if (!rs_starts_with(p->at, token))
        return false;
    p->at += strlen(token);
    return true;
}

static rs_status expect(expression_parser *p, const char *token) {
    if (accept(p, token))
        return RS_OK;
    return rs_fail(p->err, RS_EUSAGE, "expected '%s' at \"%s\"", token, p->at);
}

static rs_status take(const char **out, expression_parser *p, size_t length) {
    p->at += length;
    return rs_arena_printf(out, p->scope->arena, p->err, "%.*s", (int)length, p->at - length);
}

static rs_status take_word(const char **out, expression_parser *p) {
    size_t length = 0;
    while (isalnum((unsigned char)p->at[length]) || p->at[length] == '_')
        length++;
    if (length == 0)
        return rs_fail(p->err, RS_EUSAGE, "expected a name or a number at \"%s\"", p->at);
    return take(out, p, length);
}

static bool find_variable(value *out, const rs_scope *scope, const char *name) {
    const struct {
        const char *name;
        int64_t value;
    } variables[] = {
        {"true", 1},
        {"false", 0},
        {"layer", scope->layer},
        {"expert", scope->expert},
        {"tp", scope->topology->tp},
        {"pp", scope->topology->pp},
        {"ep", scope->topology->ep},
        {"fuse_qkv", scope->variant.fuse_qkv},
        {"fuse_ffn", scope->variant.fuse_ffn},
        {"base_model", scope->is_base_model},
    };
    for (size_t i = 0; i < RS_COUNT(variables); i++) {
        *out = integer(variables[i].value);
        if (rs_same(variables[i].name, name))
            return true;
    }
    if (rs_same(name, "class_labels")) {
        rs_head head = rs_config_head(scope->config);
        bool classifies = head == RS_SEQUENCE_HEAD || head == RS_TOKEN_HEAD;
        *out = integer(classifies ? (int64_t)rs_label_count(scope->config) : 0);
        return true;
    }
    *out =
        integer(rs_same(name, "labels_tokens") && rs_config_head(scope->config) == RS_TOKEN_HEAD);
    return rs_same(name, "labels_tokens");
}

/* An object's members may go by numbers too, with or without leading zeros. */
static value element(value of, value key) {
    if (key.kind == STRING)
        return from_json(rs_json_get(of.json, key.text), key.text);
    if (of.kind == MISSING || key.kind == MISSING)
        return of.kind == MISSING ? of : key;
    const json_object *found = NULL;
    if (key.kind == INTEGER && key.integer >= 0)
        found = rs_json_at(of.json, key.integer);
    RS_JSON_EACH (member, of.json) {
        char *end;
        if (key.kind == INTEGER && isdigit((unsigned char)member.key[0]) &&
            strtoll(member.key, &end, 10) == key.integer && *end == '\0')
            found = member.value;
    }
    return from_json(found, "an element at that index");
}

/* Any number of `.key` and `[index]`. */
static rs_status parse_selectors(value *out, expression_parser *p) {
    for (;;) {
        value key = {.kind = STRING};
        if (accept(p, ".")) {
            RS_TRY(take_word(&key.text, p));
        } else if (accept(p, "[")) {
            RS_TRY(parse_expression(&key, p));
            RS_TRY(expect(p, "]"));
        } else {
            return RS_OK;
        }
        if (out->kind == STRING && key.kind == INTEGER &&
            (uint64_t)key.integer < strlen(out->text)) {
            out->json = NULL;
            RS_TRY(
                rs_arena_printf(&out->text, p->scope->arena, p->err, "%c", out->text[key.integer]));
            continue;
        }
        const json_object *inner = out->json == p->scope->config ? p->scope->inner_config : NULL;
        value own = element(from_json(inner, NULL), key);
        *out = own.kind != MISSING ? own : element(*out, key);
    }
}

static value length_of(const value *of) {
    value v = of[0];
    if (v.kind == STRING)
        return integer((int64_t)strlen(v.text));
    if (json_object_is_type(v.json, json_type_object))
        return integer(json_object_object_length(v.json));
    return v.kind == MISSING ? v : integer((int64_t)rs_json_length(v.json));
}

static value lesser(const value *of) {
    return of[0].kind == INTEGER && (of[1].kind != INTEGER || of[1].integer < of[0].integer)
               ? of[1]
               : of[0];
}

static value greater(const value *of) {
    return of[0].kind == INTEGER && (of[1].kind != INTEGER || of[1].integer > of[0].integer)
               ? of[1]
               : of[0];
}

/* count(list, element, end): how often the list has it before that position. */
static value count_in(const value *of) {
    int64_t count = 0;
    if (of[0].kind == MISSING || of[2].kind != INTEGER)
        return of[0].kind == MISSING ? of[0] : missing("a whole number");
    for (int64_t i = 0; i < of[2].integer && (size_t)i < rs_json_length(of[0].json); i++)
        count += are_equal(of[1], from_json(rs_json_at(of[0].json, i), NULL));
    return integer(count);
}

/* index(list, element): its first position. */
static value index_in(const value *of) {
    for (size_t i = 0; i < rs_json_length(of[0].json); i++)
        if (are_equal(of[1], from_json(rs_json_at(of[0].json, i), NULL)))
            return integer((int64_t)i);
    return missing("that element");
}

/* primes(least, count): the sum of so many primes from `least` on, which size hash tables. */
static value sum_of_primes(const value *of) {
    int64_t sum = 0;
    if (of[0].kind != INTEGER || of[1].kind != INTEGER || of[0].integer > INT32_MAX ||
        of[1].integer > MOST_PRIMES)
        return missing("a hash table of a usual size");
    for (int64_t left = of[1].integer, number = of[0].integer < 2 ? 2 : of[0].integer; left > 0;
         number++) {
        int64_t divisor = 2;
        while (divisor * divisor <= number && number % divisor != 0)
            divisor++;
        if (divisor * divisor > number) {
            sum += number;
            left--;
        }
    }
    return integer(sum);
}

/* After the opening parenthesis. */
static rs_status parse_call(value *out, expression_parser *p, const char *name) {
    static const struct {
        const char *name;
        int arguments;
        value (*call)(const value *);
    } functions[] = {
        {"len", 1, length_of},  {"min", 2, lesser},     {"max", 2, greater},
        {"count", 3, count_in}, {"index", 2, index_in}, {"primes", 2, sum_of_primes},
    };
    for (size_t i = 0; i < RS_COUNT(functions); i++) {
        value arguments[3];
        if (!rs_same(functions[i].name, name))
            continue;
        for (int j = 0; j < functions[i].arguments; j++) {
            RS_TRY(parse_expression(&arguments[j], p));
            RS_TRY(expect(p, j + 1 < functions[i].arguments ? "," : ")"));
        }
        *out = functions[i].call(arguments);
        return RS_OK;
    }
    return rs_fail(p->err, RS_EUSAGE,
                   "'%s' is no function; there are len, min, max, count, index and primes", name);
}

static rs_status parse_name(value *out, expression_parser *p) {
    const rs_scope *scope = p->scope;
    const char *name;
    RS_TRY(take_word(&name, p));
    if (accept(p, "("))
        return parse_call(out, p, name);
    if (rs_same(name, "config")) {
        *out = from_json(scope->config, name);
        return RS_OK;
    }
    if (rs_same(name, "variant") && accept(p, ".")) {
        RS_TRY(take_word(&name, p));
        *out = integer(rs_variant_has(&scope->variant, name));
        return RS_OK;
    }
    if (find_variable(out, scope, name))
        return RS_OK;
    *out = rs_same(name, scope->stack) ? integer(scope->index) : missing("a value");
    if (rs_same(name, "null") || rs_json_get(scope->stacks, name))
        return RS_OK;
    for (size_t i = 0; i < RS_COUNT(scope->definitions); i++) {
        const json_object *definition = rs_json_get(scope->definitions[i], name);
        if (definition)
            return parse_field(out, p, definition);
    }
    if (!rs_same(name, "outer") || !accept(p, "."))
        return rs_fail(p->err, RS_EUSAGE,
                       "'%s' is not defined; for a key of config.json write config.%s", name, name);
    RS_TRY(take_word(&name, p));
    *out = from_json(rs_json_get(scope->config, name), name);
    return RS_OK;
}

static rs_status parse_simple(value *out, expression_parser *p) {
    if (accept(p, "(")) {
        RS_TRY(parse_expression(out, p));
        return expect(p, ")");
    }
    if (accept(p, "'")) {
        *out = (value){.kind = STRING};
        RS_TRY(take(&out->text, p, strcspn(p->at, "'")));
        return expect(p, "'");
    }
    if (!isdigit((unsigned char)p->at[p->at[0] == '-']))
        return parse_name(out, p);
    char *end;
    errno = 0;
    *out = integer(strtoll(p->at, &end, 10));
    if (errno != 0)
        return rs_fail(p->err, RS_EUSAGE, "the number at \"%s\" is too large", p->at);
    p->at = end;
    return RS_OK;
}

static rs_status parse_operand(value *out, expression_parser *p) {
    int negations = 0;
    while (accept(p, "!"))
        negations++;
    RS_TRY(parse_simple(out, p));
    RS_TRY(parse_selectors(out, p));
    if (negations > 0)
        *out = integer(is_true(*out) ^ (negations & 1));
    return RS_OK;
}

static value arithmetic(const char *token, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows = false;
    if (token[0] == '<' || token[0] == '>')
        result = (token[0] == '<' ? a < b : a > b) || (token[1] == '=' && a == b);
    else if (token[0] == '+')
        overflows = __builtin_add_overflow(a, b, &result);
    else if (token[0] == '-')
        overflows = __builtin_sub_overflow(a, b, &result);
    else if (token[0] == '*')
        overflows = __builtin_mul_overflow(a, b, &result);
    else if (b > 0)
        result = token[0] == '/' ? a / b : a % b;
    else
        return missing("a positive divisor");
    return overflows ? missing("sizes that fit 64 bits") : integer(result);
}

/* As Python's int(number * factor), which is how models use a ratio in their configs. */
static value scaled(int64_t number, const json_object *factor) {
    double product = (double)number * json_object_get_double(factor);
    bool fits = json_object_is_type(factor, json_type_double) && product > -9e18 && product < 9e18;
    return fits ? integer((int64_t)product) : missing("a whole number");
}

static value apply(const char *token, value a, value b) {
    if (rs_same(token, "??"))
        return a.kind == MISSING ? b : a;
    if (rs_same(token, "||") || rs_same(token, "&&"))
        return integer(token[0] == '|' ? is_true(a) || is_true(b) : is_true(a) && is_true(b));
    if (rs_same(token, "==") || rs_same(token, "!="))
        return integer(are_equal(a, b) == (token[0] == '='));
    if (rs_same(token, "in ")) {
        bool is_found = a.kind == STRING && json_object_is_type(b.json, json_type_object) &&
                        json_object_object_get_ex(b.json, a.text, NULL);
        for (size_t i = 0; i < rs_json_length(b.json); i++)
            is_found |= are_equal(a, from_json(rs_json_at(b.json, i), NULL));
        return integer(is_found ||
                       (a.kind == STRING && b.kind == STRING && strstr(b.text, a.text)));
    }
    if (token[0] == '*' && a.kind == INTEGER && b.kind == OTHER)
        return scaled(a.integer, b.json);
    if (token[0] == '*' && b.kind == INTEGER && a.kind == OTHER)
        return scaled(b.integer, a.json);
    if (a.kind == INTEGER && b.kind == INTEGER)
        return arithmetic(token, a.integer, b.integer);
    if (a.kind == MISSING || b.kind == MISSING)
        return a.kind == MISSING ? a : b;
    return missing("a whole number");
}

/* From the loosest binding to the tightest. */
static const char *const operators[][8] = {
    {"??"}, {"||"}, {"&&"}, {"==", "!=", "<=", ">=", "<", ">", "in "}, {"+", "-"}, {"*", "/", "%"},
};

static const char *accept_operator(expression_parser *p, size_t level) {
    for (const char *const *token = operators[level]; *token; token++)
        if (accept(p, *token))
            return *token;
    return NULL;
}

static rs_status parse_binary(value *out, expression_parser *p, size_t level) {
    if (level == RS_COUNT(operators))
        return parse_operand(out, p);
    RS_TRY(parse_binary(out, p, level + 1));
    for (const char *token; (token = accept_operator(p, level));) {
        value right;
        RS_TRY(parse_binary(&right, p, level + 1));
        bool is_in_inner = token[0] == 'i' && right.json == p->scope->config &&
                           is_true(apply(token, *out, from_json(p->scope->inner_config, NULL)));
        *out = is_in_inner ? integer(true) : apply(token, *out, right);
    }
    return RS_OK;
}

static rs_status parse_expression(value *out, expression_parser *p) {
    if (++p->depth > DEEPEST_NESTING || ++p->steps > MOST_STEPS)
        return rs_fail(p->err, RS_EUSAGE, "it is nested too deeply, or is defined by itself");
    RS_TRY(parse_binary(out, p, 0));
    if (accept(p, "?")) {
        value chosen[2];
        RS_TRY(parse_expression(&chosen[true], p));
        RS_TRY(expect(p, ":"));
        RS_TRY(parse_expression(&chosen[false], p));
        *out = chosen[is_true(*out)];
    }
    p->depth--;
    return RS_OK;
}

static rs_status parse_field(value *out, expression_parser *p, const json_object *field) {
    const char *resume = p->at;
    *out = from_json(field, "a value");
    if (!rs_json_string(field))
        return RS_OK;
    p->at = rs_json_string(field);
    RS_TRY(parse_expression(out, p));
    if (*p->at != '\0')
        return rs_fail(p->err, RS_EUSAGE, "expected an operator at \"%s\"", p->at);
    p->at = resume;
    return RS_OK;
}

static rs_status evaluate(value *out, const rs_scope *scope, const json_object *field,
                          rs_error *err) {
    expression_parser p = {.scope = scope, .err = err};
    if (parse_field(out, &p, field) != RS_OK)
        return rs_wrap(err, "in \"%s\"", rs_json_string(field));
    return RS_OK;
}

static rs_status fail_unusable(value v, const char *source, rs_error *err) {
    if (v.kind == MISSING)
        return rs_fail(err, RS_EUSAGE, "\"%s\" needs %s, which config.json does not give", source,
                       v.text);
    return rs_fail(err, RS_EUSAGE, "\"%s\" is not a whole number", source);
}

rs_status rs_evaluate_condition(bool *out, const rs_scope *scope, const json_object *field,
                                rs_error *err) {
    value v;
    RS_TRY(evaluate(&v, scope, field, err));
    *out = is_true(v);
    return RS_OK;
}

rs_status rs_evaluate_integer(int64_t *out, const rs_scope *scope, const json_object *field,
                              rs_error *err) {
    if (!field)
        return RS_OK;
    value v;
    RS_TRY(evaluate(&v, scope, field, err));
    if (v.kind != INTEGER)
        return fail_unusable(v, json_object_get_string((json_object *)field), err);
    *out = v.integer;
    return RS_OK;
}

static rs_status evaluate_object(rs_json_writer *json, const char *key, const rs_scope *scope,
                                 const json_object *field, rs_error *err) {
    bool is_present = true;
    if (rs_json_get(field, "when"))
        RS_TRY(rs_evaluate_condition(&is_present, scope, rs_json_get(field, "when"), err));
    if (!is_present)
        return RS_OK;
    rs_json_begin_object(json, key);
    RS_JSON_EACH (member, field)
        if (!rs_same(member.key, "when"))
            RS_TRY(rs_evaluate_member(json, member.key, scope, member.value, err));
    rs_json_end_object(json);
    return RS_OK;
}

rs_status rs_evaluate_member(rs_json_writer *json, const char *key, const rs_scope *scope,
                             const json_object *field, rs_error *err) {
    if (json_object_is_type(field, json_type_object))
        return evaluate_object(json, key, scope, field, err);
    value v;
    RS_TRY(evaluate(&v, scope, field, err));
    if (v.json)
        rs_json_put_value(json, key, v.json);
    else if (v.kind == INTEGER)
        rs_json_put_integer(json, key, v.integer);
    else if (v.kind == STRING)
        rs_json_put_string(json, key, v.text);
    return RS_OK;
}

static rs_status expand_one(rs_text *text, expression_parser *p, const char *pattern) {
    value v;
    if (parse_expression(&v, p) != RS_OK || expect(p, "}") != RS_OK)
        return rs_wrap(p->err, "in \"%s\"", pattern);
    if (v.kind == INTEGER)
        rs_text_printf(text, "%" PRId64, v.integer);
    else if (v.kind == STRING)
        rs_text_printf(text, "%s", v.text);
    else
        return fail_unusable(v, pattern, p->err);
    return RS_OK;
}

rs_status rs_expand(const char **out, const rs_scope *scope, const char *pattern, rs_error *err) {
    *out = pattern;
    if (!pattern || !strchr(pattern, '{'))
        return RS_OK;
    rs_text text = {.arena = scope->arena};
    expression_parser p = {.scope = scope, .at = pattern, .err = err};
    while (*p.at) {
        size_t length = strcspn(p.at, "{");
        rs_text_append(&text, p.at, length);
        p.at += length;
        if (accept(&p, "{"))
            RS_TRY(expand_one(&text, &p, pattern));
    }
    *out = rs_text_string(&text);
    return rs_text_check(&text, err);
}
