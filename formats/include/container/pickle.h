/* Python pickles, as inert data. Nothing that a pickle names is ever imported or called. */
#ifndef RS_CONTAINER_PICKLE_H
#define RS_CONTAINER_PICKLE_H

#include "base/map.h"
#include "container/array.h"
#include "store/file_plan.h"
#include "store/json.h"

typedef enum rs_py_kind {
    RS_PY_NONE,
    RS_PY_BOOL,
    RS_PY_INT,
    RS_PY_FLOAT,
    RS_PY_STRING,
    RS_PY_BYTES,
    RS_PY_TUPLE,
    RS_PY_LIST, /* sets too */
    RS_PY_DICT, /* OrderedDict too */
    RS_PY_GLOBAL,
    RS_PY_OBJECT, /* a call that was not made */
} rs_py_kind;

/* Byte strings up to this size are kept in memory. Longer ones are skipped, not read. */
#define RS_PY_INLINE_BYTES 256

/* Values can be shared, and can contain themselves. */
typedef struct rs_py rs_py;
struct rs_py {
    rs_py_kind kind;
    union {
        int64_t integer; /* BOOL, INT */
        double real;
        const char *text; /* STRING; GLOBAL, as "module name" */
        struct {
            uint64_t offset; /* in the file */
            uint64_t size;
            const char *data; /* NULL beyond RS_PY_INLINE_BYTES */
        } bytes;
        RS_ARRAY(rs_py *) children; /* TUPLE, LIST; DICT as key, value, key, value... */
        struct {
            rs_py *callable;
            rs_py *arguments; /* a TUPLE */
            rs_py *state;     /* from BUILD, or NULL */
        } object;
    };
    /* What only rs_pickle_copy needs. All may be zero. */
    struct rs_py_making *making;
    uint8_t opcode;   /* that made it, where several make its kind */
    uint8_t protocol; /* of a GLOBAL's pickle */
    bool is_shared;
};

/* Parses a file that holds one pickle of protocol 2 to 5. The arena owns the result. Errors name
 * the file. `allowed` is a NULL-terminated list of the globals that it may name beyond numpy's
 * arrays and scalars, tuple, set and OrderedDict; NULL allows any.
 * Calls of tuple, set and OrderedDict, and numpy scalars, become the plain values they stand for.
 * An integer beyond int64 is an OBJECT. A string above 64 MiB, or with a NUL, which is how protocol
 * 2 stores bytes, is BYTES without data. Limits: 2^24 values on the stack, 4096 open brackets, and
 * 2^27 memo entries. */
rs_status rs_pickle_load(rs_py **out, rs_file *file, const char *const *allowed, rs_arena *arena,
                         rs_error *err);
/* The same for a pickle in a range of a container. It may name any global. A persistent id, which
 * refers to the container, becomes a call of RS_PY_PERSISTENT. */
#define RS_PY_PERSISTENT "pickle persistent_load"
rs_status rs_pickle_load_embedded(rs_py **out, rs_file *file, uint64_t offset, uint64_t size,
                                  rs_arena *arena, rs_error *err);

/* The rs_header_scan of a file that holds one pickle. */
rs_status rs_pickle_scan(rs_file *view, rs_arena *scratch, rs_error *err);

/* These accept NULL and values of any kind, and give NULL, 0 or false where they do not apply. */
const char *rs_py_string(const rs_py *value);
bool rs_py_integer(int64_t *out, const rs_py *value);
bool rs_py_real(double *out, const rs_py *value);  /* an INT too */
bool rs_py_is_true(const rs_py *value);            /* a BOOL or an INT */
bool rs_py_is_none(const rs_py *value);            /* NULL too */
const char *rs_py_callee(const rs_py *value);      /* an OBJECT's global, as "module name" */
size_t rs_py_length(const rs_py *value);           /* items of a TUPLE or LIST, pairs of a DICT */
rs_py *rs_py_at(const rs_py *value, size_t index); /* an item, or the value of a DICT's pair */
rs_py *rs_py_key_at(const rs_py *dict, size_t index);
/* A DICT's value, or an OBJECT's item or attribute. Takes linear time. */
rs_py *rs_py_get(const rs_py *value, const char *key);
/* A TUPLE, LIST or torch.Size of sizes, within the limits of rs_shape_push. */
bool rs_py_shape(rs_shape *out, const rs_py *value);

/* Gives a DICT's key or an OBJECT's attribute a new value, at the end if the key is new. */
rs_status rs_py_set(rs_py *container, const char *key, rs_py value, rs_arena *arena, rs_error *err);
void rs_py_remove(rs_py *container, const char *key);

bool rs_py_is_array(const rs_py *value);
/* Describes a numpy array, leaving `key` NULL. Refuses what is not dense, row-major and
 * little-endian with its bytes as they are in the file (protocol 2 re-encodes them). */
rs_status rs_py_array(rs_array *out, const rs_py *value, rs_error *err);
/* The same, but for re-encoded bytes it replaces *file, which the value was parsed from, with a
 * file that decodes them. That reads them all once, and keeps 8 bytes for every 16 KiB. */
rs_status rs_py_array_in(rs_array *out, rs_file **file, const rs_py *value, rs_arena *arena,
                         rs_error *err);

/* Plain data as JSON, and back, without loss: for schedulers and loss scalers. What JSON lacks is
 * an object with one member: {"__tuple__": [...]}, and for arrays of at most RS_PY_INLINE_BYTES
 * {"__array__": {"dtype": "fp32", "shape": [1], "hex": "0000803f"}}. Refuses anything else,
 * and more than 32 levels or 4 MiB of JSON. None becomes NULL, and a set becomes a list. */
rs_status rs_py_to_json(json_object **out, const rs_py *value, rs_arena *arena, rs_error *err);
rs_status rs_pickle_json(rs_text *pickle, const json_object *value, rs_error *err);

/* Writing: protocol 4, with no frames and no memo. Each call appends one value, or one bracket. */
void rs_pickle_begin(rs_text *pickle);
/* All that PyTorch's restricted loader takes. It cannot hold a numpy array. */
void rs_pickle_begin_protocol2(rs_text *pickle);
void rs_pickle_end(rs_text *pickle);
void rs_pickle_none(rs_text *pickle);
void rs_pickle_bool(rs_text *pickle, bool value);
void rs_pickle_integer(rs_text *pickle, int64_t value);
void rs_pickle_real(rs_text *pickle, double value);
void rs_pickle_string(rs_text *pickle, const char *value);
void rs_pickle_shape(rs_text *pickle, const rs_shape *shape); /* as a tuple */
void rs_pickle_begin_tuple(rs_text *pickle);
void rs_pickle_end_tuple(rs_text *pickle);
void rs_pickle_begin_list(rs_text *pickle);
void rs_pickle_end_list(rs_text *pickle);
void rs_pickle_begin_dict(rs_text *pickle); /* then key, value, key, value... */
void rs_pickle_end_dict(rs_text *pickle);
/* An instance of a class; then attribute name, value, name, value... */
void rs_pickle_begin_object(rs_text *pickle, const char *module, const char *name);
void rs_pickle_end_object(rs_text *pickle);
/* An instance whose state is the next value, and the end of that; or one with no state. */
void rs_pickle_instance(rs_text *pickle, const char *module, const char *name);
void rs_pickle_end_state(rs_text *pickle);
void rs_pickle_global(rs_text *pickle, const char *module, const char *name);
/* A call of a global; then its arguments. */
void rs_pickle_begin_call(rs_text *pickle, const char *module, const char *name);
void rs_pickle_end_call(rs_text *pickle);
/* Puts the value before it into the memo; and appends that value again. Not beside a copier. */
void rs_pickle_remember(rs_text *pickle, uint8_t place);
void rs_pickle_recall(rs_text *pickle, uint8_t place);
/* Makes the tuple before it a persistent id. */
void rs_pickle_persistent(rs_text *pickle);
/* Appends a numpy array, and sets its offset. Its bytes are `data`, or a gap if that is NULL. */
rs_status rs_pickle_array(rs_file_plan *file_plan, rs_array *array, const void *data,
                          rs_error *err);

/* Writes parsed values back, so that Python loads what it would have loaded from their own pickle:
 * the same classes, calls and state, with what was shared still shared. To change entries, use
 * rs_py_set first, or open the container and write its members in turn. One pickle takes one
 * copier: `rs_pickle_copier copier = {.pickle = text, .file = source, .arena = scratch}`. */
typedef struct rs_pickle_copier rs_pickle_copier;
struct rs_pickle_copier {
    rs_text *pickle; /* begun already */
    rs_file *file;   /* that the next value was parsed from, for its long byte strings */
    rs_arena *arena;
    /* Optional. Is offered each value first, at any depth, and may write another in its place. */
    rs_status (*replace)(bool *is_written, rs_pickle_copier *copier, const rs_py *value,
                         rs_error *err);
    void *state; /* for `replace` */
    rs_map memo; /* by a shared value's address */
    int depth;
};

/* NULL is written as None. Refuses more than 1000 levels. */
rs_status rs_pickle_copy(rs_pickle_copier *copier, const rs_py *value, rs_error *err);
/* The brackets of a container of the same class as a TUPLE, LIST or DICT, with its attributes; or
 * of an OBJECT like this one, around attribute name, value, name, value... NULL is a dict. */
rs_status rs_pickle_open_like(rs_pickle_copier *copier, const rs_py *container, rs_error *err);
rs_status rs_pickle_close_like(rs_pickle_copier *copier, const rs_py *container, rs_error *err);

/* The value of a dict for an integer key, or NULL. */
const rs_py *rs_py_numbered(const rs_py *dict, int64_t number);

/* Appends the keys and values of a JSON object to an open dict. */
rs_status rs_pickle_members(rs_text *pickle, const json_object *object, rs_error *err);
void rs_pickle_key_integer(rs_text *pickle, const char *key, int64_t value);
void rs_pickle_key_real(rs_text *pickle, const char *key, double value);
void rs_pickle_key_bool(rs_text *pickle, const char *key, bool value);
void rs_pickle_key_string(rs_text *pickle, const char *key, const char *value); /* NULL is None */

#endif
