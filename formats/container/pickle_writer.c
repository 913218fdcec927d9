#include "pickle_internal.h"

void rs_pickle_opcode(rs_text *pickle, rs_opcode opcode) {
    uint8_t byte = opcode;
    rs_text_append(pickle, &byte, 1);
}

void rs_pickle_operand(rs_text *pickle, rs_opcode opcode, uint64_t operand, size_t size) {
    rs_pickle_opcode(pickle, opcode);
    rs_text_append(pickle, &operand, size);
}

void rs_pickle_global(rs_text *pickle, const char *module, const char *name) {
    rs_pickle_opcode(pickle, OP_GLOBAL);
    rs_text_printf(pickle, "%s\n%s\n", module, name);
}

void rs_pickle_begin(rs_text *pickle) {
    rs_pickle_operand(pickle, OP_PROTO, 4, 1);
}

void rs_pickle_begin_protocol2(rs_text *pickle) {
    rs_pickle_operand(pickle, OP_PROTO, 2, 1);
}

void rs_pickle_end(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_STOP);
}

void rs_pickle_none(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_NONE);
}

void rs_pickle_bool(rs_text *pickle, bool value) {
    rs_pickle_opcode(pickle, value ? OP_NEWTRUE : OP_NEWFALSE);
}

void rs_pickle_integer(rs_text *pickle, int64_t value) {
    if (value >= 0 && value <= UINT8_MAX) {
        rs_pickle_operand(pickle, OP_BININT1, value, 1);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        rs_pickle_operand(pickle, OP_BININT, value, 4);
    } else {
        rs_pickle_operand(pickle, OP_LONG1, sizeof value, 1);
        rs_text_append(pickle, &value, sizeof value);
    }
}

void rs_pickle_real(rs_text *pickle, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    rs_pickle_operand(pickle, OP_BINFLOAT, __builtin_bswap64(bits), sizeof bits);
}

void rs_pickle_string(rs_text *pickle, const char *value) {
    size_t size = strlen(value);
    if (size <= UINT32_MAX)
        rs_pickle_operand(pickle, OP_BINUNICODE, size, 4);
    else
        rs_pickle_operand(pickle, OP_BINUNICODE8, size, 8);
    rs_text_append(pickle, value, size);
}

void rs_pickle_shape(rs_text *pickle, const rs_shape *shape) {
    rs_pickle_begin_tuple(pickle);
    for (int axis = 0; axis < shape->ndim; axis++)
        rs_pickle_integer(pickle, (int64_t)shape->dims[axis]);
    rs_pickle_end_tuple(pickle);
}

void rs_pickle_begin_tuple(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_MARK);
}

void rs_pickle_end_tuple(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_TUPLE);
}

void rs_pickle_begin_list(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_EMPTY_LIST);
    rs_pickle_opcode(pickle, OP_MARK);
}

void rs_pickle_end_list(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_APPENDS);
}

void rs_pickle_begin_dict(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_EMPTY_DICT);
    rs_pickle_opcode(pickle, OP_MARK);
}

void rs_pickle_end_dict(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_SETITEMS);
}

void rs_pickle_instance(rs_text *pickle, const char *module, const char *name) {
    rs_pickle_global(pickle, module, name);
    rs_pickle_opcode(pickle, OP_EMPTY_TUPLE);
    rs_pickle_opcode(pickle, OP_NEWOBJ);
}

void rs_pickle_end_state(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_BUILD);
}

void rs_pickle_begin_object(rs_text *pickle, const char *module, const char *name) {
    rs_pickle_instance(pickle, module, name);
    rs_pickle_begin_dict(pickle);
}

void rs_pickle_end_object(rs_text *pickle) {
    rs_pickle_end_dict(pickle);
    rs_pickle_end_state(pickle);
}

void rs_pickle_begin_call(rs_text *pickle, const char *module, const char *name) {
    rs_pickle_global(pickle, module, name);
    rs_pickle_begin_tuple(pickle);
}

void rs_pickle_end_call(rs_text *pickle) {
    rs_pickle_end_tuple(pickle);
    rs_pickle_opcode(pickle, OP_REDUCE);
}

void rs_pickle_remember(rs_text *pickle, uint8_t place) {
    rs_pickle_opcode(pickle, OP_BINPUT);
    rs_text_append(pickle, &place, 1);
}

void rs_pickle_recall(rs_text *pickle, uint8_t place) {
    rs_pickle_opcode(pickle, OP_BINGET);
    rs_text_append(pickle, &place, 1);
}

void rs_pickle_persistent(rs_text *pickle) {
    rs_pickle_opcode(pickle, OP_BINPERSID);
}

/* ---- numpy arrays, in the forms that pickle_numpy.c describes. ---- */

static void put_dtype(rs_text *pickle, rs_dtype dtype) {
    rs_pickle_global(pickle, "numpy", "dtype");
    rs_pickle_string(pickle, rs_dtype_spell(dtype, RS_SPELL_NUMPY));
    rs_pickle_bool(pickle, false);
    rs_pickle_bool(pickle, true);
    rs_pickle_opcode(pickle, OP_TUPLE3);
    rs_pickle_opcode(pickle, OP_REDUCE);

    rs_pickle_begin_tuple(pickle);
    rs_pickle_integer(pickle, 3);
    rs_pickle_string(pickle, rs_dtype_size(dtype) == 1 ? "|" : "<");
    for (int i = 0; i < 3; i++)
        rs_pickle_none(pickle);
    rs_pickle_integer(pickle, -1);
    rs_pickle_integer(pickle, -1);
    rs_pickle_integer(pickle, 0);
    rs_pickle_end_tuple(pickle);
    rs_pickle_opcode(pickle, OP_BUILD);
}

/* All that comes before the array's bytes. numpy 1 and 2 both resolve the module's old name. */
static rs_status begin_array(rs_text *pickle, const rs_array *array, rs_error *err) {
    if (!rs_dtype_spell(array->dtype, RS_SPELL_NUMPY))
        return rs_fail(err, RS_EUNSUPPORTED, "a pickled numpy array cannot hold %s",
                       rs_dtype_name(array->dtype));
    rs_pickle_global(pickle, "numpy.core.multiarray", "_reconstruct");
    rs_pickle_global(pickle, "numpy", "ndarray");
    rs_pickle_shape(pickle, &(rs_shape){.ndim = 1});
    rs_pickle_operand(pickle, OP_SHORT_BINBYTES, 1, 1);
    rs_text_append(pickle, "b", 1);
    rs_pickle_opcode(pickle, OP_TUPLE3);
    rs_pickle_opcode(pickle, OP_REDUCE);

    rs_pickle_begin_tuple(pickle);
    rs_pickle_integer(pickle, 1);
    rs_pickle_shape(pickle, &array->shape);
    put_dtype(pickle, array->dtype);
    rs_pickle_bool(pickle, false);
    rs_pickle_operand(pickle, OP_BINBYTES8, rs_array_bytes(array), 8);
    return RS_OK;
}

static rs_status end_array(rs_text *pickle, rs_error *err) {
    rs_pickle_end_tuple(pickle);
    rs_pickle_opcode(pickle, OP_BUILD);
    return rs_text_check(pickle, err);
}

rs_status rs_pickle_array(rs_file_plan *file_plan, rs_array *array, const void *data,
                          rs_error *err) {
    RS_TRY(begin_array(&file_plan->literal, array, err));
    RS_TRY(rs_array_plan(file_plan, array, data, err));
    return end_array(&file_plan->literal, err);
}

rs_status rs_pickle_inline_array(rs_text *pickle, const rs_array *array, const void *data,
                                 rs_error *err) {
    RS_TRY(begin_array(pickle, array, err));
    rs_text_append(pickle, data, rs_array_bytes(array));
    return end_array(pickle, err);
}

rs_status rs_pickle_members(rs_text *pickle, const json_object *object, rs_error *err) {
    RS_JSON_EACH (member, object) {
        rs_pickle_string(pickle, member.key);
        RS_TRY(rs_pickle_json(pickle, member.value, err));
    }
    return RS_OK;
}

void rs_pickle_key_integer(rs_text *pickle, const char *key, int64_t value) {
    rs_pickle_string(pickle, key);
    rs_pickle_integer(pickle, value);
}

void rs_pickle_key_real(rs_text *pickle, const char *key, double value) {
    rs_pickle_string(pickle, key);
    rs_pickle_real(pickle, value);
}

void rs_pickle_key_bool(rs_text *pickle, const char *key, bool value) {
    rs_pickle_string(pickle, key);
    rs_pickle_bool(pickle, value);
}

void rs_pickle_key_string(rs_text *pickle, const char *key, const char *value) {
    rs_pickle_string(pickle, key);
    if (value)
        rs_pickle_string(pickle, value);
    else
        rs_pickle_none(pickle);
}
