/* One set of calls builds a json-c tree, or prints text. json-c does not do the printing: it has
 * neither Python's spacing, which the frameworks' own files have, nor indentation down to a given
 * depth, and a large header would first have to be a tree of 800 bytes an object. */
#include "store/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define DIGITS "0123456789"

/* ---- Building a tree. ---- */

struct rs_json_container {
    json_object *value;
    struct rs_json_container *parent;
};

/* `string` with U+FFFD for each byte that is not UTF-8. */
static const char *valid_utf8(rs_json_writer *json, const char *string) {
    if (rs_is_utf8(string))
        return string;
    rs_text valid = {.arena = json->arena};
    for (size_t length; *string; string += length ? length : 1) {
        length = rs_utf8_length(string);
        rs_text_append(&valid, length ? string : "\xEF\xBF\xBD", length ? length : 3);
    }
    json->failed |= valid.failed;
    return rs_text_string(&valid);
}

/* Takes over `value`, which is NULL for JSON's null. */
static void attach(rs_json_writer *json, const char *key, json_object *value) {
    rs_error ignored;
    if (json->failed) {
        json_object_put(value);
    } else if (!json->open) {
        json->root = value;
        json->failed = rs_json_own(value, json->arena, &ignored) != RS_OK;
    } else if ((key ? json_object_object_add(json->open->value, valid_utf8(json, key), value)
                    : json_object_array_add(json->open->value, value)) != 0) {
        json_object_put(value);
        json->failed = true;
    }
}

/* The same for the result of one of json-c's constructors, where NULL means no memory. */
static void attach_new(rs_json_writer *json, const char *key, json_object *value) {
    json->failed |= !value;
    attach(json, key, value);
}

rs_status rs_json_tree(json_object **out, const rs_json_writer *json, rs_error *err) {
    *out = json->failed ? NULL : json->root;
    return json->failed ? rs_out_of_memory(err) : RS_OK;
}

/* ---- Printing. ---- */

static void append(rs_json_writer *json, const char *string) {
    rs_text_append(json->text, string, strlen(string));
}

/* Every control character is escaped, even those that JSON allows, since terminals obey them. */
static void append_quoted(rs_json_writer *json, const char *string) {
    static const char raw[] = "\"\\\n\r\t";
    static const char letters[] = "\"\\nrt";
    append(json, "\"");
    for (const char *at = string;; string = at) {
        for (size_t length; *at != '"' && *at != '\\' && (length = rs_printable_length(at));)
            at += length;
        rs_text_append(json->text, string, at - string);
        if (*at == '\0')
            break;
        /* The last byte of a control character is its code point. */
        size_t length = rs_utf8_length(at);
        const char *known = strchr(raw, *at);
        if (known)
            rs_text_printf(json->text, "\\%c", letters[known - raw]);
        else
            rs_text_printf(json->text, "\\u%04x", length ? (unsigned char)at[length - 1] : 0xFFFD);
        at += length ? length : 1;
    }
    append(json, "\"");
}

/* Prints what comes before a value, and then `token`. */
static void print_member(rs_json_writer *json, const char *key, const char *token) {
    bool gets_line = json->depth > 0 && json->depth <= json->indented_depth;
    if (json->needs_comma)
        append(json, gets_line ? "," : ", ");
    if (gets_line)
        rs_text_printf(json->text, "\n%*s", 2 * json->depth, "");
    if (key) {
        append_quoted(json, key);
        append(json, ": ");
    }
    append(json, token);
    json->needs_comma = true;
}

/* ---- Objects and arrays. ---- */

static void begin_container(rs_json_writer *json, const char *key, bool is_object) {
    if (json->text) {
        print_member(json, key, is_object ? "{" : "[");
        json->depth++;
        json->needs_comma = false;
        return;
    }
    struct rs_json_container *container = rs_arena_alloc(json->arena, 1, sizeof *container);
    json_object *value = is_object ? json_object_new_object() : json_object_new_array();
    json->failed |= !container;
    attach_new(json, key, value);
    if (container && !json->failed) {
        *container = (struct rs_json_container){.value = value, .parent = json->open};
        json->open = container;
    }
}

static void end_container(rs_json_writer *json, const char *bracket) {
    if (!json->text) {
        json->open = json->failed ? NULL : json->open->parent;
        return;
    }
    bool has_members = json->needs_comma;
    if (has_members && json->depth <= json->indented_depth)
        rs_text_printf(json->text, "\n%*s", 2 * (json->depth - 1), "");
    append(json, bracket);
    json->depth--;
    json->needs_comma = true;
}

void rs_json_begin_object(rs_json_writer *json, const char *key) {
    begin_container(json, key, true);
}

void rs_json_end_object(rs_json_writer *json) {
    end_container(json, "}");
}

void rs_json_begin_array(rs_json_writer *json, const char *key) {
    begin_container(json, key, false);
}

void rs_json_end_array(rs_json_writer *json) {
    end_container(json, "]");
}

/* ---- Values. ---- */

void rs_json_put_string(rs_json_writer *json, const char *key, const char *value) {
    if (json->text) {
        print_member(json, key, value ? "" : "null");
        if (value)
            append_quoted(json, value);
    } else if (value) {
        attach_new(json, key, json_object_new_string(valid_utf8(json, value)));
    } else {
        attach(json, key, NULL);
    }
}

void rs_json_put_bool(rs_json_writer *json, const char *key, bool value) {
    if (json->text)
        print_member(json, key, value ? "true" : "false");
    else
        attach_new(json, key, json_object_new_boolean(value));
}

void rs_json_put_integer(rs_json_writer *json, const char *key, int64_t value) {
    if (json->text) {
        print_member(json, key, "");
        rs_text_printf(json->text, "%" PRId64, value);
    } else {
        attach_new(json, key, json_object_new_int64(value));
    }
}

static void put_unsigned(rs_json_writer *json, const char *key, uint64_t value) {
    if (json->text) {
        print_member(json, key, "");
        rs_text_printf(json->text, "%" PRIu64, value);
    } else {
        attach_new(json, key, json_object_new_uint64(value));
    }
}

static void put_spelled_real(rs_json_writer *json, const char *key, double value,
                             const char *spelling) {
    if (json->text)
        print_member(json, key, spelling);
    else
        attach_new(json, key, json_object_new_double_s(value, spelling));
}

void rs_json_put_real(rs_json_writer *json, const char *key, double value) {
    if (!isfinite(value)) {
        const char *infinity = value < 0 ? "-Infinity" : "Infinity";
        put_spelled_real(json, key, value, isnan(value) ? "NaN" : infinity);
        return;
    }
    char number[40];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(number, sizeof number, "%.*g", precision, value);
        if (strtod(number, NULL) == value)
            break;
    }
    /* The host program's locale chose the decimal point, so it is replaced. */
    int whole = (int)strspn(number, "-" DIGITS);
    const char *rest = number + whole + strcspn(number + whole, "e" DIGITS);
    char spelling[2 * sizeof number + 2];
    snprintf(spelling, sizeof spelling, "%.*s%s%s", whole, number, *rest == 'e' ? "" : ".",
             *rest ? rest : "0");
    put_spelled_real(json, key, value, spelling);
}

void rs_json_put_shape(rs_json_writer *json, const char *key, const rs_shape *shape) {
    if (json->text) {
        print_member(json, key, rs_shape_label(shape).text);
        return;
    }
    rs_json_begin_array(json, key);
    for (int axis = 0; axis < shape->ndim; axis++)
        rs_json_put_integer(json, NULL, (int64_t)shape->dims[axis]);
    rs_json_end_array(json);
}

/* json-c also reads "1.", "01.5" and "1e", which must not be written back. */
static bool is_json_number(const char *text) {
    text += *text == '-';
    size_t digits = strspn(text, DIGITS);
    if (digits > 1 && *text == '0')
        return false;
    if (digits > 0 && text[digits] == '.') {
        text += digits + 1;
        digits = strspn(text, DIGITS);
    }
    if (digits > 0 && (text[digits] == 'e' || text[digits] == 'E')) {
        text += digits + 1;
        text += *text == '+' || *text == '-';
        digits = strspn(text, DIGITS);
    }
    return digits > 0 && text[digits] == '\0';
}

void rs_json_put_value(rs_json_writer *json, const char *key, const json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        rs_json_put_bool(json, key, rs_json_is_true(value));
        break;
    case json_type_int:
        if (json_object_get_uint64(value) > INT64_MAX)
            put_unsigned(json, key, json_object_get_uint64(value));
        else
            rs_json_put_integer(json, key, json_object_get_int64(value));
        break;
    case json_type_double: {
        /* json-c keeps a double's spelling as its user data. */
        const char *spelling = json_object_get_userdata((json_object *)value);
        if (spelling && is_json_number(spelling))
            put_spelled_real(json, key, json_object_get_double(value), spelling);
        else
            rs_json_put_real(json, key, json_object_get_double(value));
        break;
    }
    case json_type_array:
        rs_json_begin_array(json, key);
        for (size_t i = 0; i < rs_json_length(value); i++)
            rs_json_put_value(json, NULL, rs_json_at(value, i));
        rs_json_end_array(json);
        break;
    case json_type_object:
        rs_json_begin_object(json, key);
        RS_JSON_EACH (member, value)
            rs_json_put_value(json, member.key, member.value);
        rs_json_end_object(json);
        break;
    default: /* a string, or null */
        rs_json_put_string(json, key, rs_json_string(value));
    }
}
