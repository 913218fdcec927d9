/* Plain Python data as JSON, and back. */
#include "pickle_internal.h"

/* Values can contain themselves, and a few shared ones can stand for very many. */
#define DEEPEST_NESTING 32
#define LONGEST_JSON (4 * RS_MIB)
#define OBJECT_BYTES UINT64_C(12) /* what an object counts for, beside its members */

#define TUPLE_KEY "__tuple__"
#define ARRAY_KEY "__array__"
#define HEX_DIGITS "0123456789abcdef"

/* ---- To JSON. ---- */

static rs_status put_value(rs_json_writer *json, const char *key, const rs_py *value, int depth,
                           rs_error *err);

static rs_status check_text(const char *text, rs_error *err) {
    if (!rs_is_utf8(text))
        return rs_fail(err, RS_EUNSUPPORTED, "the string '%s' is not UTF-8", text);
    return RS_OK;
}

static rs_status put_items(rs_json_writer *json, const char *key, const rs_py *sequence, int depth,
                           rs_error *err) {
    rs_json_begin_array(json, key);
    RS_EACH (item, sequence->children)
        RS_TRY(put_value(json, NULL, *item, depth + 1, err));
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status put_tuple(rs_json_writer *json, const char *key, const rs_py *tuple, int depth,
                           rs_error *err) {
    rs_json_begin_object(json, key);
    RS_TRY(put_items(json, TUPLE_KEY, tuple, depth, err));
    rs_json_end_object(json);
    return RS_OK;
}

static rs_status put_dict(rs_json_writer *json, const char *key, const rs_py *dict, int depth,
                          rs_error *err) {
    rs_json_begin_object(json, key);
    for (size_t i = 0; i < rs_py_length(dict); i++) {
        const char *name = rs_py_string(rs_py_key_at(dict, i));
        if (!name)
            return rs_fail(err, RS_EUNSUPPORTED, "a dict has a key that is not a string");
        if (rs_same(name, TUPLE_KEY) || rs_same(name, ARRAY_KEY))
            return rs_fail(err, RS_EUNSUPPORTED, "a dict has the reserved key '%s'", name);
        RS_TRY(check_text(name, err));
        if (put_value(json, name, rs_py_at(dict, i), depth + 1, err) != RS_OK)
            return depth == 0 ? rs_wrap(err, "'%s'", name) : rs_error_status(err);
    }
    rs_json_end_object(json);
    return RS_OK;
}

static rs_status put_array(rs_json_writer *json, const char *key, const rs_py *value,
                           rs_error *err) {
    rs_array array;
    RS_TRY(rs_py_array(&array, value, err));
    const unsigned char *bytes = (const unsigned char *)rs_py_array_payload(value)->bytes.data;
    if (!bytes)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "an array of %" PRIu64 " bytes is too large to carry; the limit is %d",
                       rs_array_bytes(&array), RS_PY_INLINE_BYTES);
    char hex[2 * RS_PY_INLINE_BYTES + 1] = "";
    for (size_t i = 0; i < rs_array_bytes(&array); i++) {
        hex[2 * i] = HEX_DIGITS[bytes[i] >> 4];
        hex[2 * i + 1] = HEX_DIGITS[bytes[i] & 0xF];
    }
    rs_json_begin_object(json, key);
    rs_json_begin_object(json, ARRAY_KEY);
    rs_json_put_string(json, "dtype", rs_dtype_name(array.dtype));
    rs_json_put_shape(json, "shape", &array.shape);
    rs_json_put_string(json, "hex", hex);
    rs_json_end_object(json);
    rs_json_end_object(json);
    return RS_OK;
}

static rs_status refuse_value(const rs_py *value, rs_error *err) {
    const rs_py *global = value->kind == RS_PY_OBJECT ? value->object.callable : value;
    if (global->kind == RS_PY_GLOBAL)
        return rs_fail(err, RS_EUNSUPPORTED, "a Python object (%s) is not plain data",
                       global->text);
    return rs_fail(err, RS_EUNSUPPORTED, "%s is not plain data",
                   value->kind == RS_PY_BYTES ? "a byte string" : "a Python object");
}

static rs_status put_value(rs_json_writer *json, const char *key, const rs_py *value, int depth,
                           rs_error *err) {
    if (depth > DEEPEST_NESTING)
        return rs_fail(err, RS_EUNSUPPORTED, "values are nested more than %d deep",
                       DEEPEST_NESTING);
    switch (value ? value->kind : RS_PY_NONE) {
    case RS_PY_NONE:
        rs_json_put_string(json, key, NULL);
        return RS_OK;
    case RS_PY_BOOL:
        rs_json_put_bool(json, key, value->integer != 0);
        return RS_OK;
    case RS_PY_INT:
        rs_json_put_integer(json, key, value->integer);
        return RS_OK;
    case RS_PY_FLOAT:
        rs_json_put_real(json, key, value->real);
        return RS_OK;
    case RS_PY_STRING:
        rs_json_put_string(json, key, value->text);
        return check_text(value->text, err);
    case RS_PY_TUPLE:
        return put_tuple(json, key, value, depth, err);
    case RS_PY_LIST:
        return put_items(json, key, value, depth, err);
    case RS_PY_DICT:
        return put_dict(json, key, value, depth, err);
    default:
        return rs_py_is_array(value) ? put_array(json, key, value, err) : refuse_value(value, err);
    }
}

/* Adds about the length of a value's JSON to `size`. Returns false once it passes either limit. */
static bool measure(uint64_t *size, const rs_py *value, int depth) {
    rs_array array;
    rs_error ignored;
    const char *text = rs_py_string(value);
    bool is_dict = rs_py_is(value, RS_PY_DICT);
    bool is_tuple = rs_py_is(value, RS_PY_TUPLE);
    *size += strlen("0, ") + (text ? strlen(text) : 0) + (is_dict || is_tuple ? OBJECT_BYTES : 0);
    if (rs_py_is_array(value) && rs_py_array(&array, value, &ignored) == RS_OK)
        *size += 4 * OBJECT_BYTES + 2 * rs_min(rs_array_bytes(&array), RS_PY_INLINE_BYTES);
    if (depth > DEEPEST_NESTING || *size > LONGEST_JSON)
        return false;
    if (is_dict || is_tuple || rs_py_is(value, RS_PY_LIST))
        RS_EACH (child, value->children)
            if (!measure(size, *child, depth + 1))
                return false;
    return true;
}

/* The size is checked before the far larger tree is allocated. put_value refuses deep nesting. */
rs_status rs_py_to_json(json_object **out, const rs_py *value, rs_arena *arena, rs_error *err) {
    rs_json_writer json = {.arena = arena};
    uint64_t size = 0;
    if (!measure(&size, value, 0) && size > LONGEST_JSON)
        return rs_fail(err, RS_EUNSUPPORTED, "values expand to more than %s",
                       rs_bytes_label(LONGEST_JSON).text);
    RS_TRY(put_value(&json, NULL, value, 0, err));
    return rs_json_tree(out, &json, err);
}

/* ---- From JSON. ---- */

static bool decode_hex(unsigned char *bytes, uint64_t size, const char *hex) {
    static const char digits[] = HEX_DIGITS;
    if (!hex || strlen(hex) != 2 * size || strspn(hex, digits) != 2 * size)
        return false;
    for (size_t i = 0; i < size; i++, hex += 2)
        bytes[i] = (strchr(digits, hex[0]) - digits) << 4 | (strchr(digits, hex[1]) - digits);
    return true;
}

static rs_status pickle_array(rs_text *pickle, const json_object *fields, rs_error *err) {
    const char *dtype = rs_json_string(rs_json_get(fields, "dtype"));
    rs_array array = {.dtype = rs_dtype_parse(dtype, RS_SPELL_SHORT)};
    unsigned char bytes[RS_PY_INLINE_BYTES];
    if (array.dtype == RS_NO_DTYPE || !rs_json_shape(&array.shape, rs_json_get(fields, "shape")) ||
        rs_array_bytes(&array) > sizeof bytes ||
        !decode_hex(bytes, rs_array_bytes(&array), rs_json_string(rs_json_get(fields, "hex"))))
        return rs_fail(err, RS_ECORRUPT, "the dtype, shape and hex of an " ARRAY_KEY " disagree");
    return rs_pickle_inline_array(pickle, &array, bytes, err);
}

static rs_status pickle_items(rs_text *pickle, const json_object *items, rs_error *err) {
    if (!json_object_is_type(items, json_type_array))
        return rs_fail(err, RS_ECORRUPT, "a " TUPLE_KEY " is not a list");
    for (size_t i = 0; i < rs_json_length(items); i++)
        RS_TRY(rs_pickle_json(pickle, rs_json_at(items, i), err));
    return RS_OK;
}

static rs_status pickle_object(rs_text *pickle, const json_object *object, rs_error *err) {
    rs_json_member first = rs_json_first(object);
    const char *only_key = json_object_object_length(object) == 1 ? first.key : NULL;
    if (rs_same(only_key, ARRAY_KEY))
        return pickle_array(pickle, first.value, err);
    if (rs_same(only_key, TUPLE_KEY)) {
        rs_pickle_begin_tuple(pickle);
        RS_TRY(pickle_items(pickle, first.value, err));
        rs_pickle_end_tuple(pickle);
        return RS_OK;
    }
    rs_pickle_begin_dict(pickle);
    RS_JSON_EACH (member, object) {
        rs_pickle_string(pickle, member.key);
        RS_TRY(rs_pickle_json(pickle, member.value, err));
    }
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

rs_status rs_pickle_json(rs_text *pickle, const json_object *value, rs_error *err) {
    int64_t integer;
    switch (json_object_get_type(value)) {
    case json_type_null:
        rs_pickle_none(pickle);
        break;
    case json_type_boolean:
        rs_pickle_bool(pickle, rs_json_is_true(value));
        break;
    case json_type_int:
        if (!rs_json_integer(&integer, value))
            return rs_fail(err, RS_EUNSUPPORTED, "an integer is larger than %" PRId64, INT64_MAX);
        rs_pickle_integer(pickle, integer);
        break;
    case json_type_double:
        rs_pickle_real(pickle, json_object_get_double(value));
        break;
    case json_type_string:
        rs_pickle_string(pickle, rs_json_string(value));
        break;
    case json_type_array:
        rs_pickle_begin_list(pickle);
        RS_TRY(pickle_items(pickle, value, err));
        rs_pickle_end_list(pickle);
        break;
    case json_type_object:
        RS_TRY(pickle_object(pickle, value, err));
        break;
    }
    return rs_text_check(pickle, err);
}
