/* Looking at parsed values, and changing their entries. */
#include "pickle_internal.h"

static bool is_sequence(const rs_py *value) {
    return rs_py_is(value, RS_PY_TUPLE) || rs_py_is(value, RS_PY_LIST);
}

const char *rs_py_string(const rs_py *value) {
    return rs_py_is(value, RS_PY_STRING) ? value->text : NULL;
}

bool rs_py_integer(int64_t *out, const rs_py *value) {
    if (!rs_py_is(value, RS_PY_INT))
        return false;
    *out = value->integer;
    return true;
}

bool rs_py_real(double *out, const rs_py *value) {
    if (!rs_py_is(value, RS_PY_FLOAT) && !rs_py_is(value, RS_PY_INT))
        return false;
    *out = value->kind == RS_PY_FLOAT ? value->real : (double)value->integer;
    return true;
}

bool rs_py_is_true(const rs_py *value) {
    return (rs_py_is(value, RS_PY_BOOL) || rs_py_is(value, RS_PY_INT)) && value->integer != 0;
}

bool rs_py_is_none(const rs_py *value) {
    return !value || value->kind == RS_PY_NONE;
}

const char *rs_py_callee(const rs_py *value) {
    bool is_named = rs_py_is(value, RS_PY_OBJECT) && rs_py_is(value->object.callable, RS_PY_GLOBAL);
    return is_named ? value->object.callable->text : NULL;
}

size_t rs_py_length(const rs_py *value) {
    if (rs_py_is(value, RS_PY_DICT))
        return value->children.count / 2;
    return is_sequence(value) ? value->children.count : 0;
}

rs_py *rs_py_at(const rs_py *value, size_t index) {
    if (index >= rs_py_length(value))
        return NULL;
    return value->children.items[value->kind == RS_PY_DICT ? 2 * index + 1 : index];
}

rs_py *rs_py_key_at(const rs_py *dict, size_t index) {
    if (!rs_py_is(dict, RS_PY_DICT) || index >= rs_py_length(dict))
        return NULL;
    return dict->children.items[2 * index];
}

/* Of two equal keys the last counts, as in Python. */
static rs_py *look_up(const rs_py *dict, const char *key) {
    for (size_t i = rs_py_length(dict); key && i-- > 0;)
        if (rs_same(rs_py_string(rs_py_key_at(dict, i)), key))
            return rs_py_at(dict, i);
    return NULL;
}

rs_py *rs_py_get(const rs_py *value, const char *key) {
    if (!rs_py_is(value, RS_PY_OBJECT))
        return look_up(value, key);
    const rs_py *state = value->object.state;
    rs_py *item = value->making ? look_up(value->making->pairs, key) : NULL;
    if (item)
        return item;
    if (!rs_py_is(state, RS_PY_TUPLE) || rs_py_length(state) != 2)
        return look_up(state, key);
    /* A class with __slots__ saves (attributes, slots). */
    rs_py *slot = look_up(rs_py_at(state, 1), key);
    return slot ? slot : look_up(rs_py_at(state, 0), key);
}

/* The DICT that has a key, or that would get it. */
static rs_py *entries_of(rs_py *container, const char *key) {
    rs_py *state = rs_py_is(container, RS_PY_OBJECT) ? container->object.state : container;
    if (state != container && rs_py_is(state, RS_PY_TUPLE))
        state = rs_py_at(state, look_up(rs_py_at(state, 1), key) != NULL);
    return rs_py_is(state, RS_PY_DICT) ? state : NULL;
}

rs_status rs_py_set(rs_py *container, const char *key, rs_py value, rs_arena *arena,
                    rs_error *err) {
    rs_py *dict = entries_of(container, key);
    if (!dict)
        return rs_fail(err, RS_EUNSUPPORTED, "a pickled value that should hold '%s' is no dict",
                       key);
    rs_py *pair;
    RS_NEW(pair, 2, arena, err);
    pair[0] = (rs_py){.kind = RS_PY_STRING, .text = key};
    pair[1] = value;
    for (size_t i = rs_py_length(dict); i-- > 0;) {
        if (rs_same(rs_py_string(rs_py_key_at(dict, i)), key)) {
            dict->children.items[2 * i + 1] = &pair[1];
            return RS_OK;
        }
    }
    RS_PUSH(dict->children, &pair[0], arena, err);
    RS_PUSH(dict->children, &pair[1], arena, err);
    return RS_OK;
}

void rs_py_remove(rs_py *container, const char *key) {
    rs_py *dict = entries_of(container, key);
    for (size_t i = rs_py_length(dict); dict && i-- > 0;) {
        if (!rs_same(rs_py_string(rs_py_key_at(dict, i)), key))
            continue;
        rs_py **pair = dict->children.items + 2 * i;
        dict->children.count -= 2;
        memmove(pair, pair + 2, (dict->children.count - 2 * i) * sizeof(rs_py *));
    }
}

bool rs_py_shape(rs_shape *out, const rs_py *value) {
    if (rs_same(rs_py_callee(value), "torch Size"))
        value = rs_py_at(value->object.arguments, 0);
    if (!is_sequence(value))
        return false;
    rs_shape shape = {0};
    RS_EACH (item, value->children) {
        int64_t dim;
        if (!rs_py_integer(&dim, *item) || dim < 0 || !rs_shape_push(&shape, dim))
            return false;
    }
    *out = shape;
    return true;
}

static bool has_number(const rs_py *dict, size_t index, int64_t number) {
    int64_t key;
    return rs_py_integer(&key, rs_py_key_at(dict, index)) && key == number;
}

const rs_py *rs_py_numbered(const rs_py *dict, int64_t number) {
    if (has_number(dict, number, number))
        return rs_py_at(dict, number);
    for (size_t i = 0; i < rs_py_length(dict); i++)
        if (has_number(dict, i, number))
            return rs_py_at(dict, i);
    return NULL;
}
