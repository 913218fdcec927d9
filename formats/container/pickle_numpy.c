/* numpy's values, as it pickles them:
 *   dtype   dtype("f4", False, True), with the state (3, "<", None, None, None, -1, -1, 0)
 *   array   _reconstruct(ndarray, (0,), b"b"), with the state (1, shape, dtype, is_fortran, bytes)
 *           or, in protocol 5, _frombuffer(bytes, dtype, shape, "C")
 *   scalar  scalar(dtype, bytes) */
#include "pickle_internal.h"

#include "copy/matrix.h"

static rs_status parse_dtype(rs_dtype *out, const rs_py *value, rs_error *err) {
    if (rs_py_role_of_call(value) != RS_PY_MAKES_DTYPE)
        return rs_fail(err, RS_ECORRUPT, "the array has no dtype");
    const char *code = rs_py_string(rs_py_at(value->object.arguments, 0));
    const char *order = rs_py_string(rs_py_at(value->object.state, 1));
    if (!code || !order)
        return rs_fail(err, RS_ECORRUPT, "the array's dtype is malformed");
    *out = rs_dtype_parse(code, RS_SPELL_NUMPY);
    if (*out == RS_NO_DTYPE)
        return rs_fail(err, RS_EUNSUPPORTED, "the numpy dtype '%s' is not supported", code);
    if (!rs_same(order, "<") && rs_dtype_size(*out) > 1)
        return rs_fail(err, RS_EUNSUPPORTED, "the array is not little-endian ('%s%s')", order,
                       code);
    return RS_OK;
}

/* False for an unsigned value beyond int64. */
static bool integer_of(int64_t *out, const char *bytes, rs_dtype dtype) {
    size_t size = rs_dtype_size(dtype);
    bool is_signed = rs_dtype_spell(dtype, RS_SPELL_NUMPY)[0] == 'i';
    *out = is_signed && (bytes[size - 1] & 0x80) ? -1 : 0;
    memcpy(out, bytes, size);
    return is_signed || *out >= 0;
}

void rs_py_fold_scalar(rs_py *call) {
    const rs_py *payload = rs_py_at(call->object.arguments, 1);
    rs_dtype dtype;
    rs_error ignored;
    if (parse_dtype(&dtype, rs_py_at(call->object.arguments, 0), &ignored) != RS_OK ||
        !rs_py_is(payload, RS_PY_BYTES) || payload->bytes.size != rs_dtype_size(dtype))
        return;
    const char *bytes = payload->bytes.data;
    int64_t integer;
    if (dtype == RS_BOOL)
        *call = (rs_py){.kind = RS_PY_BOOL, .integer = bytes[0] != 0};
    else if (rs_dtype_spell(dtype, RS_SPELL_NUMPY)[0] == 'f')
        *call = (rs_py){.kind = RS_PY_FLOAT, .real = rs_element_value(bytes, dtype)};
    else if (integer_of(&integer, bytes, dtype))
        *call = (rs_py){.kind = RS_PY_INT, .integer = integer};
}

bool rs_py_is_array(const rs_py *value) {
    rs_py_role role = rs_py_role_of_call(value);
    return role == RS_PY_MAKES_ARRAY || role == RS_PY_MAKES_ARRAY_FROM_BUFFER;
}

/* Each may be NULL, or of the wrong kind. */
typedef struct array_parts {
    const rs_py *shape;
    const rs_py *dtype;
    const rs_py *payload;
    bool is_row_major;
} array_parts;

static array_parts parts_of(const rs_py *value) {
    const rs_py *arguments = value->object.arguments;
    const rs_py *state = value->object.state;
    if (rs_py_role_of_call(value) == RS_PY_MAKES_ARRAY_FROM_BUFFER && !state)
        return (array_parts){rs_py_at(arguments, 2), rs_py_at(arguments, 1), rs_py_at(arguments, 0),
                             rs_same(rs_py_string(rs_py_at(arguments, 3)), "C")};
    const rs_py *is_fortran = rs_py_at(state, 3);
    return (array_parts){rs_py_at(state, 1), rs_py_at(state, 2), rs_py_at(state, 4),
                         rs_py_is(is_fortran, RS_PY_BOOL) && !is_fortran->integer};
}

const rs_py *rs_py_array_payload(const rs_py *value) {
    return parts_of(value).payload;
}

static rs_status describe(rs_array *out, const rs_py *value, rs_error *err) {
    if (!rs_py_is_array(value))
        return rs_fail(err, RS_ECORRUPT, "the value is not a numpy array");
    array_parts parts = parts_of(value);
    *out = (rs_array){0};
    RS_TRY(parse_dtype(&out->dtype, parts.dtype, err));
    if (!rs_py_shape(&out->shape, parts.shape))
        return rs_fail(err, RS_ECORRUPT,
                       "the array's shape is not a tuple of at most %d sizes, with at most %" PRIu64
                       " elements in all",
                       RS_MAX_DIMS, RS_MAX_ELEMENTS);
    if (!parts.is_row_major)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the array is in Fortran order; save it again after ascontiguousarray()");
    return RS_OK;
}

rs_status rs_py_array_in(rs_array *out, rs_file **file, const rs_py *value, rs_arena *arena,
                         rs_error *err) {
    RS_TRY(describe(out, value, err));
    const rs_py *payload = rs_py_array_payload(value);
    const rs_py *text = rs_py_latin1_text(payload);
    if (rs_py_role_of_call(payload) == RS_PY_MAKES_BYTES && rs_array_bytes(out) == 0)
        return RS_OK;
    return text ? rs_py_decode_latin1(file, text, rs_array_bytes(out), arena, err)
                : rs_py_array(out, value, err);
}

rs_status rs_py_array(rs_array *out, const rs_py *value, rs_error *err) {
    RS_TRY(describe(out, value, err));
    array_parts parts = parts_of(value);
    if (!rs_py_is(parts.payload, RS_PY_BYTES))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the array's bytes are re-encoded, as in pickle protocol 2; save it again "
                       "with protocol 4");
    if (parts.payload->bytes.size != rs_array_bytes(out))
        return rs_fail(err, RS_ECORRUPT,
                       "%s %s takes %" PRIu64 " bytes, but the array has %" PRIu64,
                       rs_dtype_name(out->dtype), rs_shape_label(&out->shape).text,
                       rs_array_bytes(out), parts.payload->bytes.size);
    out->offset = parts.payload->bytes.offset;
    return RS_OK;
}
