/* Which globals a pickle may name. Names are matched whole: Python resolves a dotted name through
 * attributes, so allowing a module would allow all that the module imports. */
#include "pickle_internal.h"

static const struct {
    const char *name;
    rs_py_role role;
} known_globals[] = {
    {"numpy.core.multiarray _reconstruct", RS_PY_MAKES_ARRAY},
    {"numpy._core.multiarray _reconstruct", RS_PY_MAKES_ARRAY},
    {"numpy dtype", RS_PY_MAKES_DTYPE},
    {"numpy ndarray", RS_PY_ARRAY_CLASS},
    {"numpy.core.multiarray scalar", RS_PY_MAKES_SCALAR},
    {"numpy._core.multiarray scalar", RS_PY_MAKES_SCALAR},
    {"numpy.core.numeric _frombuffer", RS_PY_MAKES_ARRAY_FROM_BUFFER},
    {"numpy._core.numeric _frombuffer", RS_PY_MAKES_ARRAY_FROM_BUFFER},
    {"builtins tuple", RS_PY_MAKES_TUPLE},
    {"__builtin__ tuple", RS_PY_MAKES_TUPLE},
    {"builtins set", RS_PY_MAKES_SET},
    {"__builtin__ set", RS_PY_MAKES_SET},
    {"builtins frozenset", RS_PY_MAKES_SET},
    {"__builtin__ frozenset", RS_PY_MAKES_SET},
    {"_codecs encode", RS_PY_ENCODES},
    {"__builtin__ bytes", RS_PY_MAKES_BYTES},
    {"collections OrderedDict", RS_PY_MAKES_DICT},
};

rs_py_role rs_py_role_of(const rs_py *global) {
    if (!rs_py_is(global, RS_PY_GLOBAL))
        return RS_PY_UNKNOWN;
    for (size_t i = 0; i < RS_COUNT(known_globals); i++)
        if (rs_same(global->text, known_globals[i].name))
            return known_globals[i].role;
    return RS_PY_UNKNOWN;
}

rs_py_role rs_py_role_of_call(const rs_py *object) {
    return rs_py_is(object, RS_PY_OBJECT) ? rs_py_role_of(object->object.callable) : RS_PY_UNKNOWN;
}

rs_status rs_py_check_global(const rs_py *global, const char *const *allowed, rs_error *err) {
    if (!allowed || rs_py_role_of(global) != RS_PY_UNKNOWN)
        return RS_OK;
    for (; *allowed; allowed++)
        if (rs_same(global->text, *allowed))
            return RS_OK;
    int module_length = (int)strcspn(global->text, " ");
    return rs_fail(err, RS_EUNSUPPORTED,
                   "it names the Python global '%.*s.%s', which is not allowed in such a file "
                   "(nothing was run)",
                   module_length, global->text, global->text + module_length + 1);
}
