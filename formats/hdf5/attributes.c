/* The root's attributes: the description, and each field of the run state under its own name. */
#include "archive.h"

#define LONGEST_TEXT (16 * RS_MIB)

/* ---- Writing. ---- */

static rs_status put_attribute(rs_h5_call *call, const char *name, hid_t type, const void *value) {
    RS_H5_LET(space, call, H5Screate(H5S_SCALAR));
    RS_H5_LET(attribute, call,
              H5Acreate2(call->h5->id, name, type, space, H5P_DEFAULT, H5P_DEFAULT));
    RS_H5_TRY(call, H5Awrite(attribute, type, value));
    return RS_OK;
}

/* Strings of variable length would lie in a heap that has no checksum. */
static rs_status put_text(rs_h5_call *call, const char *name, const char *text) {
    RS_H5_LET(type, call, H5Tcopy(H5T_C_S1));
    RS_H5_TRY(call, H5Tset_size(type, strlen(text) + 1));
    RS_H5_TRY(call, H5Tset_cset(type, H5T_CSET_UTF8));
    return put_attribute(call, name, type, text);
}

static rs_status put_value(rs_h5_call *call, const char *name, json_object *value) {
    if (json_object_is_type(value, json_type_int))
        return put_attribute(call, name, H5T_STD_I64LE, &(int64_t){json_object_get_int64(value)});
    if (json_object_is_type(value, json_type_double))
        return put_attribute(call, name, H5T_IEEE_F64LE, &(double){json_object_get_double(value)});
    rs_text text = {.arena = &call->arena};
    rs_json_put_value(&(rs_json_writer){.text = &text}, NULL, value);
    RS_TRY(rs_text_check(&text, call->err));
    return put_text(call, name, text.bytes);
}

rs_status rs_h5_write_attributes(rs_h5_call *call, const char *description,
                                 const rs_run_state *run) {
    rs_json_writer json = {.arena = &call->arena};
    json_object *fields;
    rs_run_state_to_json(&json, NULL, run);
    RS_TRY(rs_json_tree(&fields, &json, call->err));
    RS_JSON_EACH (field, fields)
        RS_TRY(put_value(call, field.key, field.value));
    return put_text(call, RS_H5_DESCRIPTION, description);
}

/* ---- Reading. ---- */

typedef struct attribute_reader {
    rs_h5_call *call;
    rs_arena *arena;
    const char *description;
    const char *malformed; /* an attribute that starts like JSON, but does not parse */
    rs_json_writer json;
    rs_status status;
} attribute_reader;

static void free_text(void *text) {
    H5free_memory(text);
}

static rs_status get_text(const char **out, attribute_reader *r, hid_t attribute, hid_t type) {
    rs_h5_call *call = r->call;
    char *text = NULL;
    if (H5Tis_variable_str(type) > 0) {
        RS_H5_TRY(call, H5Aread(attribute, type, &text));
        RS_TRY(rs_arena_defer(&call->arena, free_text, text, call->err));
        return rs_arena_printf(out, r->arena, call->err, "%s", text ? text : "");
    }
    if (H5Tget_size(type) > LONGEST_TEXT)
        return rs_fail(call->err, RS_EUNSUPPORTED, "it is longer than %s",
                       rs_bytes_label(LONGEST_TEXT).text);
    RS_NEW(text, H5Tget_size(type) + 1, r->arena, call->err);
    RS_H5_TRY(call, H5Aread(attribute, type, text));
    *out = text;
    return RS_OK;
}

static rs_status read_json(attribute_reader *r, const char *name, const char *text) {
    rs_h5_call *call = r->call;
    json_object *value;
    rs_status status = rs_json_parse_container(&value, text, strlen(text), &call->arena, call->err);
    if (status == RS_ENOMEM)
        return status;
    if (status != RS_OK)
        return rs_arena_printf(&r->malformed, r->arena, call->err, "%s", name);
    rs_json_put_value(&r->json, name, value);
    return RS_OK;
}

static rs_status read_attribute(attribute_reader *r, hid_t root, const char *name) {
    rs_h5_call *call = r->call;
    RS_H5_LET(attribute, call, H5Aopen(root, name, H5P_DEFAULT));
    RS_H5_LET(type, call, H5Aget_type(attribute));
    RS_H5_LET(space, call, H5Aget_space(attribute));
    H5T_class_t kind = H5Sget_simple_extent_npoints(space) == 1 ? H5Tget_class(type) : H5T_NO_CLASS;
    if (kind == H5T_INTEGER) {
        int64_t count;
        RS_H5_TRY(call, H5Aread(attribute, H5T_NATIVE_INT64, &count));
        rs_json_put_integer(&r->json, name, count);
    } else if (kind == H5T_FLOAT) {
        double real;
        RS_H5_TRY(call, H5Aread(attribute, H5T_NATIVE_DOUBLE, &real));
        rs_json_put_real(&r->json, name, real);
    }
    if (kind != H5T_STRING)
        return RS_OK;
    const char *text;
    RS_TRY(get_text(&text, r, attribute, type));
    if (rs_same(name, RS_H5_DESCRIPTION)) {
        r->description = text;
        return RS_OK;
    }
    return text[0] == '{' || text[0] == '[' ? read_json(r, name, text) : RS_OK;
}

static herr_t visit_attribute(hid_t root, const char *name, const H5A_info_t *info, void *state) {
    (void)info;
    attribute_reader *r = state;
    if (read_attribute(r, root, name) != RS_OK)
        r->status = rs_wrap(r->call->err, "attribute '%s'", name);
    return r->status != RS_OK;
}

rs_status rs_h5_read_attributes(const char **description, json_object **others, rs_h5_call *call,
                                rs_arena *arena) {
    attribute_reader r = {.call = call, .arena = arena, .json = {.arena = arena}};
    RS_H5_LET(root, call, H5Gopen2(call->h5->id, "/", H5P_DEFAULT));
    rs_json_begin_object(&r.json, NULL);
    RS_H5_TRY(call, H5Aiterate2(root, H5_INDEX_NAME, H5_ITER_NATIVE, NULL, visit_attribute, &r));
    RS_TRY(r.status);
    if (r.description && r.malformed)
        return rs_fail(call->err, RS_ECORRUPT, "attribute '%s' is not valid JSON", r.malformed);
    rs_json_end_object(&r.json);
    *description = r.description;
    return rs_json_tree(others, &r.json, call->err);
}
