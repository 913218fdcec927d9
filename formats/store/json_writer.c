#include "store/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define DIGITS "0123456789"

static void append(rs_json_writer *json, const char *string) {
    rs_text_append(json->text, string, strlen(string));
}

/* The length of the longest prefix that stands for itself inside quotes. */
/* U+0080 to U+009F, some of which terminals obey. */
static bool is_c1_control(const char *at) {
    return at[0] == '\xC2' && ((unsigned char)at[1] & 0xE0) == 0x80;
}

static size_t plain_length(const char *string) {
    const char *at = string;
    while ((unsigned char)*at >= 0x20 && *at != '"' && *at != '\\' && *at != 0x7F) {
        size_t length = rs_utf8_length(at);
        if (length == 0 || is_c1_control(at))
            break;
        at += length;
    }
    return at - string;
}

static void append_escape(rs_json_writer *json, unsigned char byte) {
    static const char raw[] = "\"\\\n\r\t";
    static const char letters[] = "\"\\nrt";
    const char *known = strchr(raw, byte);
    if (known)
        rs_text_printf(json->text, "\\%c", letters[known - raw]);
    else
        rs_text_printf(json->text, "\\u%04x", byte < 0x80 ? byte : 0xFFFD);
}

static void append_quoted(rs_json_writer *json, const char *string) {
    append(json, "\"");
    while (*string) {
        size_t length = plain_length(string);
        rs_text_append(json->text, string, length);
        string += length;
        if (is_c1_control(string)) {
            rs_text_printf(json->text, "\\u%04x", (unsigned char)string[1]);
            string += 2;
        } else if (*string) {
            append_escape(json, *string++);
        }
    }
    append(json, "\"");
}

static void start_line(rs_json_writer *json, int depth) {
    rs_text_printf(json->text, "\n%*s", 2 * depth, "");
}

static void begin_member(rs_json_writer *json, const char *key) {
    bool gets_line = json->depth > 0 && json->depth <= json->indented_depth;
    if (json->needs_comma)
        append(json, gets_line ? "," : ", ");
    if (gets_line)
        start_line(json, json->depth);
    if (key) {
        append_quoted(json, key);
        append(json, ": ");
    }
    json->needs_comma = true;
}

static void put_token(rs_json_writer *json, const char *key, const char *token) {
    begin_member(json, key);
    append(json, token);
}

static void open_bracket(rs_json_writer *json, const char *key, const char *bracket) {
    put_token(json, key, bracket);
    json->depth++;
    json->needs_comma = false;
}

static void close_bracket(rs_json_writer *json, const char *bracket) {
    bool has_members = json->needs_comma;
    if (has_members && json->depth <= json->indented_depth)
        start_line(json, json->depth - 1);
    append(json, bracket);
    json->depth--;
    json->needs_comma = true;
}

void rs_json_begin_object(rs_json_writer *json, const char *key) {
    open_bracket(json, key, "{");
}

void rs_json_end_object(rs_json_writer *json) {
    close_bracket(json, "}");
}

void rs_json_begin_array(rs_json_writer *json, const char *key) {
    open_bracket(json, key, "[");
}

void rs_json_end_array(rs_json_writer *json) {
    close_bracket(json, "]");
}

void rs_json_put_string(rs_json_writer *json, const char *key, const char *value) {
    begin_member(json, key);
    if (value)
        append_quoted(json, value);
    else
        append(json, "null");
}

void rs_json_put_integer(rs_json_writer *json, const char *key, int64_t value) {
    begin_member(json, key);
    rs_text_printf(json->text, "%" PRId64, value);
}

static void append_finite(rs_json_writer *json, double value) {
    char number[40];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(number, sizeof number, "%.*g", precision, value);
        if (strtod(number, NULL) == value)
            break;
    }
    /* The host program's locale chose the decimal point. */
    size_t whole = strspn(number, "-" DIGITS);
    const char *rest = number + whole + strcspn(number + whole, "e" DIGITS);
    rs_text_append(json->text, number, whole);
    if (*rest != 'e')
        append(json, *rest ? "." : ".0");
    append(json, rest);
}

void rs_json_put_real(rs_json_writer *json, const char *key, double value) {
    begin_member(json, key);
    if (isnan(value))
        append(json, "NaN");
    else if (isinf(value))
        append(json, value < 0 ? "-Infinity" : "Infinity");
    else
        append_finite(json, value);
}

void rs_json_put_bool(rs_json_writer *json, const char *key, bool value) {
    put_token(json, key, value ? "true" : "false");
}

void rs_json_put_shape(rs_json_writer *json, const char *key, const rs_shape *shape) {
    put_token(json, key, rs_shape_label(shape).text);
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

/* json-c keeps a parsed double's spelling as its user data. */
static void put_double(rs_json_writer *json, const char *key, const json_object *value) {
    const char *spelling = json_object_get_userdata((json_object *)value);
    if (spelling && is_json_number(spelling))
        put_token(json, key, spelling);
    else
        rs_json_put_real(json, key, json_object_get_double(value));
}

static void put_whole(rs_json_writer *json, const char *key, const json_object *value) {
#if JSON_C_VERSION_NUM >= (14 << 8)
    if (json_object_get_int64(value) == INT64_MAX) {
        begin_member(json, key);
        rs_text_printf(json->text, "%" PRIu64, json_object_get_uint64(value));
        return;
    }
#endif
    rs_json_put_integer(json, key, json_object_get_int64(value));
}

void rs_json_put_value(rs_json_writer *json, const char *key, const json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        rs_json_put_bool(json, key, rs_json_is_true(value));
        break;
    case json_type_int:
        put_whole(json, key, value);
        break;
    case json_type_double:
        put_double(json, key, value);
        break;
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
