#include "tensor/origin.h"

static rs_status add_member(json_object *object, const char *key, json_object *value,
                            rs_error *err) {
    if (value && json_object_object_add(object, key, value) == 0)
        return RS_OK;
    json_object_put(value);
    return rs_out_of_memory(err);
}

static rs_status copy_object(json_object **out, const json_object *object, rs_arena *arena,
                             rs_error *err) {
    *out = json_object_new_object();
    if (!*out)
        return rs_out_of_memory(err);
    RS_TRY(rs_json_own(*out, arena, err));
    RS_JSON_EACH (member, object) {
        if (json_object_object_add(*out, member.key, member.value) != 0)
            return rs_out_of_memory(err);
        json_object_get(member.value);
    }
    return RS_OK;
}

rs_status rs_json_replace(json_object **object, const char *key, json_object *value,
                          rs_arena *arena, rs_error *err) {
    json_object *copy;
    if (copy_object(&copy, *object, arena, err) != RS_OK) {
        json_object_put(value);
        return rs_error_status(err);
    }
    *object = copy;
    return add_member(copy, key, value, err);
}

rs_status rs_origin_record(rs_model *model, const char *format, const char *framework,
                           const rs_names *plain, const rs_names *stored, rs_arena *arena,
                           rs_error *err) {
    json_object *names;
    RS_TRY(copy_object(&model->origin, NULL, arena, err));
    RS_TRY(copy_object(&names, NULL, arena, err));
    RS_TRY(add_member(model->origin, RS_ORIGIN_FORMAT, json_object_new_string(format), err));
    RS_TRY(add_member(model->origin, RS_ORIGIN_FRAMEWORK, json_object_new_string(framework), err));
    for (size_t i = 0; i < plain->count; i++)
        if (!rs_same(plain->items[i], stored->items[i]))
            RS_TRY(
                add_member(names, plain->items[i], json_object_new_string(stored->items[i]), err));
    if (!rs_json_first(names).key)
        return RS_OK;
    return add_member(model->origin, RS_ORIGIN_NAMES, json_object_get(names), err);
}
