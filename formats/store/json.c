/* Reading the values of a tree whose types have not been checked. */
#include "store/json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

static void release(void *value) {
    json_object_put(value);
}

rs_status rs_json_own(json_object *value, rs_arena *arena, rs_error *err) {
    return rs_arena_defer(arena, release, value, err);
}

json_object *rs_json_get(const json_object *object, const char *key) {
    json_object *value = NULL;
    if (key && json_object_is_type(object, json_type_object))
        json_object_object_get_ex(object, key, &value);
    return value;
}

const char *rs_json_string(const json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return NULL;
    return json_object_get_string((json_object *)value);
}

size_t rs_json_length(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

json_object *rs_json_at(const json_object *array, size_t index) {
    return index < rs_json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

bool rs_json_has_string(const json_object *array, const char *string) {
    for (size_t i = 0; i < rs_json_length(array); i++)
        if (rs_same(rs_json_string(rs_json_at(array, i)), string))
            return true;
    return false;
}

bool rs_json_is_true(const json_object *value) {
    return json_object_is_type(value, json_type_boolean) && json_object_get_boolean(value);
}

bool rs_json_integer(int64_t *out, const json_object *value) {
    if (json_object_is_type(value, json_type_int)) {
        if (json_object_get_uint64(value) > INT64_MAX)
            return false;
        *out = json_object_get_int64(value);
        return true;
    }
    if (json_object_is_type(value, json_type_double)) {
        /* From 2^53 on, a double may be the rounding of another integer. */
        double real = json_object_get_double(value);
        if (!(fabs(real) < 0x1p53) || real != trunc(real))
            return false;
        *out = (int64_t)real;
        return true;
    }
    const char *text = rs_json_string(value);
    const char *digits = text ? text + (*text == '-') : "";
    if (!*digits || digits[strspn(digits, "0123456789")])
        return false;
    errno = 0;
    int64_t parsed = strtoll(text, NULL, 10);
    if (errno != 0)
        return false;
    *out = parsed;
    return true;
}

rs_status rs_json_size(uint64_t *out, const json_object *object, const char *key, uint64_t most,
                       rs_error *err) {
    int64_t value;
    if (!rs_json_integer(&value, rs_json_get(object, key)) || value < 0 || (uint64_t)value > most)
        return rs_fail(err, RS_ECORRUPT, "\"%s\" is not a whole number from 0 to %" PRIu64, key,
                       most);
    *out = value;
    return RS_OK;
}

bool rs_json_shape(rs_shape *out, const json_object *value) {
    if (!json_object_is_type(value, json_type_array))
        return false;
    rs_shape shape = {0};
    for (size_t axis = 0; axis < rs_json_length(value); axis++) {
        int64_t dim;
        if (!rs_json_integer(&dim, rs_json_at(value, axis)) || dim < 0 ||
            !rs_shape_push(&shape, dim))
            return false;
    }
    *out = shape;
    return true;
}

static rs_json_member member_of(const struct lh_entry *entry) {
    if (!entry)
        return (rs_json_member){0};
    return (rs_json_member){.key = entry->k, .value = (json_object *)entry->v, .entry = entry};
}

rs_json_member rs_json_first(const json_object *object) {
    bool is_object = json_object_is_type(object, json_type_object);
    return member_of(is_object ? json_object_get_object(object)->head : NULL);
}

void rs_json_next(rs_json_member *member) {
    *member = member_of(member->entry->next);
}
