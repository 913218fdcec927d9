/* What the files of the pickle reader and writer share. */
#ifndef RS_CONTAINER_PICKLE_INTERNAL_H
#define RS_CONTAINER_PICKLE_INTERNAL_H

#include "container/pickle.h"

/* The opcodes of protocols 2 to 5 that are understood, under Python's names. */
typedef enum rs_opcode {
    OP_MARK = 0x28,
    OP_EMPTY_TUPLE = 0x29,
    OP_STOP = 0x2E,
    OP_POP = 0x30,
    OP_POP_MARK = 0x31,
    OP_BINBYTES = 0x42,
    OP_SHORT_BINBYTES = 0x43,
    OP_BINFLOAT = 0x47,
    OP_BININT = 0x4A,
    OP_BININT1 = 0x4B,
    OP_BININT2 = 0x4D,
    OP_NONE = 0x4E,
    OP_BINPERSID = 0x51,
    OP_REDUCE = 0x52,
    OP_BINSTRING = 0x54,
    OP_SHORT_BINSTRING = 0x55,
    OP_BINUNICODE = 0x58,
    OP_EMPTY_LIST = 0x5D,
    OP_APPEND = 0x61,
    OP_BUILD = 0x62,
    OP_GLOBAL = 0x63,
    OP_APPENDS = 0x65,
    OP_BINGET = 0x68,
    OP_LONG_BINGET = 0x6A,
    OP_BINPUT = 0x71,
    OP_LONG_BINPUT = 0x72,
    OP_SETITEM = 0x73,
    OP_TUPLE = 0x74,
    OP_SETITEMS = 0x75,
    OP_EMPTY_DICT = 0x7D,
    OP_PROTO = 0x80,
    OP_NEWOBJ = 0x81,
    OP_TUPLE1 = 0x85,
    OP_TUPLE2 = 0x86,
    OP_TUPLE3 = 0x87,
    OP_NEWTRUE = 0x88,
    OP_NEWFALSE = 0x89,
    OP_LONG1 = 0x8A,
    OP_LONG4 = 0x8B,
    OP_SHORT_BINUNICODE = 0x8C,
    OP_BINUNICODE8 = 0x8D,
    OP_BINBYTES8 = 0x8E,
    OP_EMPTY_SET = 0x8F,
    OP_ADDITEMS = 0x90,
    OP_FROZENSET = 0x91,
    OP_NEWOBJ_EX = 0x92,
    OP_STACK_GLOBAL = 0x93,
    OP_MEMOIZE = 0x94,
    OP_FRAME = 0x95,
    OP_BYTEARRAY8 = 0x96,
} rs_opcode;

/* How a value was made, beyond what its kind shows. Each may be NULL. */
typedef struct rs_py_making {
    rs_py *call;     /* the OBJECT that a plain value stands for */
    rs_py *keywords; /* of an OBJECT's call */
    rs_py *items;    /* a LIST of what was appended to an OBJECT */
    rs_py *pairs;    /* a DICT of what was set in an OBJECT */
    rs_py *state;    /* of a DICT */
    rs_py *setter;   /* the call that gave an OBJECT its state, in place of BUILD */
} rs_py_making;

static inline bool rs_py_is(const rs_py *value, rs_py_kind kind) {
    return value && value->kind == kind;
}

/* ---- pickle_globals.c ---- */

/* What the globals that any pickle may name stand for. */
typedef enum rs_py_role {
    RS_PY_UNKNOWN,
    RS_PY_MAKES_TUPLE,
    RS_PY_MAKES_SET,
    RS_PY_MAKES_DICT,
    RS_PY_MAKES_ARRAY,
    RS_PY_MAKES_ARRAY_FROM_BUFFER,
    RS_PY_MAKES_SCALAR,
    RS_PY_MAKES_DTYPE,
    RS_PY_ARRAY_CLASS,
    RS_PY_ENCODES,     /* protocol 2's bytes */
    RS_PY_MAKES_BYTES, /* its empty ones */
} rs_py_role;

/* Of a GLOBAL, and of an OBJECT's callable. Anything else is unknown. */
rs_py_role rs_py_role_of(const rs_py *global);
rs_py_role rs_py_role_of_call(const rs_py *object);
rs_status rs_py_check_global(const rs_py *global, const char *const *allowed, rs_error *err);

/* ---- pickle_numpy.c ---- */

/* Replaces a call of numpy's scalar constructor with its value, where a plain value can hold it. */
void rs_py_fold_scalar(rs_py *call);
/* The BYTES of an array that rs_py_array accepts. */
const rs_py *rs_py_array_payload(const rs_py *value);

/* ---- pickle_text.c ---- */

/* For protocol 2's form of bytes, BYTES that say where the text lies; else NULL. */
const rs_py *rs_py_latin1_text(const rs_py *value);
/* Checks that a text holds `size` bytes, and replaces *file with a file of just those. */
rs_status rs_py_decode_latin1(rs_file **file, const rs_py *text, uint64_t size, rs_arena *arena,
                              rs_error *err);

/* ---- pickle_writer.c ---- */

void rs_pickle_opcode(rs_text *pickle, rs_opcode opcode);
/* An opcode, then the low `size` bytes of its operand. */
void rs_pickle_operand(rs_text *pickle, rs_opcode opcode, uint64_t operand, size_t size);

/* rs_pickle_array, for bytes that are in memory. */
rs_status rs_pickle_inline_array(rs_text *pickle, const rs_array *array, const void *data,
                                 rs_error *err);

#endif
