#include "container/pickle.h"
#include "container/safetensors.h"
#include "files.h"

#include <unistd.h>

#define LLAMA TEST_DATA "/paddle-hybrid/llama"

/* The next five are what Python's pickle.dumps gives, with numpy 1.26. */

/* {'a': [1, -2, 300, 70000, -2**40, 2**63 - 1, 1.5, None, True], 't': ((), (1,), (1, 2, 3, 4)),
 *  's': {7}, 'o': OrderedDict(k='\xe9')} */
static const char plain_protocol_2[] =
    "\200\002}q\000(X\001\000\000\000aq\001]q\002(K\001J\376\377\377\377M,\001Jp\021\001\000\212"
    "\006\000\000\000\000\000\377\212\010\377\377\377\377\377\377\377\177G\077\370\000\000\000\000"
    "\000\000N\210eX\001\000\000\000tq\003)K\001\205q\004(K\001K\002K\003K\004tq\005\207q\006X\001"
    "\000\000\000sq\007c__builtin__\012set\012q\010]q\011K\007a\205q\012Rq\013X\001\000\000\000oq"
    "\014ccollections\012OrderedDict\012q\015)Rq\016X\001\000\000\000kq\017X\002\000\000\000\303"
    "\251q\020su.";
static const char plain_protocol_4[] =
    "\200\004\225\210\000\000\000\000\000\000\000}\224(\214\001a\224]\224(K\001J\376\377\377\377M,"
    "\001Jp\021\001\000\212\006\000\000\000\000\000\377\212\010\377\377\377\377\377\377\377\177G"
    "\077\370\000\000\000\000\000\000N\210e\214\001t\224)K\001\205\224(K\001K\002K\003K\004t\224"
    "\207\224\214\001s\224\217\224(K\007\220\214\001o\224\214\013collections\224\214\013OrderedDic"
    "t\224\223\224)R\224\214\001k\224\214\002\303\251\224su.";

/* {Key(name='w', offset=(np.int64(-3), np.float32(0.5), np.bool_(True))): 'f'} */
static const char object_as_key[] =
    "\200\004\225\002\001\000\000\000\000\000\000}\224\214\010__main__\224\214\003Key\224\223\224)"
    "\201\224}\224(\214\004name\224\214\001w\224\214\006offset\224\214\025numpy.core.multiarray"
    "\224\214\006scalar\224\223\224\214\005numpy\224\214\005dtype\224\223\224\214\002i8\224\211"
    "\210\207\224R\224(K\003\214\001<\224NNNJ\377\377\377\377J\377\377\377\377K\000t\224bC\010\375"
    "\377\377\377\377\377\377\377\224\206\224R\224h\013h\016\214\002f4\224\211\210\207\224R\224(K"
    "\003h\022NNNJ\377\377\377\377J\377\377\377\377K\000t\224bC\004\000\000\000\077\224\206\224R"
    "\224h\013h\016\214\002b1\224\211\210\207\224R\224(K\003\214\001|\224NNNJ\377\377\377\377J\377"
    "\377\377\377K\000t\224bC\001\001\224\206\224R\224\207\224ub\214\001f\224s.";

/* np.array([[1, 2, 3]], np.int16) */
static const char array_protocol_5[] =
    "\200\005\225{\000\000\000\000\000\000\000\214\022numpy.core.numeric\224\214\013_frombuffer"
    "\224\223\224(\226\006\000\000\000\000\000\000\000\001\000\002\000\003\000\224\214\005numpy"
    "\224\214\005dtype\224\223\224\214\002i2\224\211\210\207\224R\224(K\003\214\001<\224NNNJ\377"
    "\377\377\377J\377\377\377\377K\000t\224bK\001K\003\206\224\214\001C\224t\224R\224.";
static const char array_protocol_2[] =
    "\200\002cnumpy.core.multiarray\012_reconstruct\012q\000cnumpy\012ndarray\012q\001K\000\205q"
    "\002c_codecs\012encode\012q\003X\001\000\000\000bq\004X\006\000\000\000latin1q\005\206q\006Rq"
    "\007\207q\010Rq\011(K\001K\001K\003\206q\012cnumpy\012dtype\012q\013X\002\000\000\000i2q\014"
    "\211\210\207q\015Rq\016(K\003X\001\000\000\000<q\017NNNJ\377\377\377\377J\377\377\377\377K"
    "\000tq\020b\211h\003X\006\000\000\000\001\000\002\000\003\000q\021h\005\206q\022Rq\023tq\024b"
    ".";

/* An array with the given opcodes in its places, under numpy 2's module name. */
#define ARRAY(shape, code, order, is_fortran, payload)                                             \
    "\200\004cnumpy._core.multiarray\n_reconstruct\n)R(K\001(" shape                               \
    "tcnumpy\ndtype\n\214\002" code "\205RK\003\214\001" order "\206b" is_fortran payload "tb."

static const char *const nothing_more[] = {NULL};

static rs_py *load_file(scratch *s, rs_file *file, const char *const *allowed) {
    rs_py *value;
    assert_ok(rs_pickle_load(&value, file, allowed, &s->arena, &s->err), &s->err);
    return value;
}

static rs_py *load(scratch *s, const char *bytes, size_t size) {
    return load_file(s, file_of(s, bytes, size), NULL);
}

static rs_status try_load(scratch *s, const char *bytes, size_t size, const char *const *allowed) {
    rs_py *value;
    return rs_pickle_load(&value, file_of(s, bytes, size), allowed, &s->arena, &s->err);
}

static const char *as_json(scratch *s, const rs_py *value) {
    json_object *tree;
    assert_ok(rs_py_to_json(&tree, value, &s->arena, &s->err), &s->err);
    rs_text text = {.arena = &s->arena};
    rs_json_put_value(&(rs_json_writer){.text = &text}, NULL, tree);
    return rs_text_string(&text);
}

static void test_plain_data_in_each_protocol(void **state) {
    scratch *s = *state;
    const char *expected =
        "{\"a\": [1, -2, 300, 70000, -1099511627776, 9223372036854775807, 1.5, null, true], "
        "\"t\": {\"__tuple__\": [{\"__tuple__\": []}, {\"__tuple__\": [1]}, "
        "{\"__tuple__\": [1, 2, 3, 4]}]}, \"s\": [7], \"o\": {\"k\": \"\xC3\xA9\"}}";
    assert_string_equal(as_json(s, load_file(s, file_of(s, BYTES(plain_protocol_2)), nothing_more)),
                        expected);
    assert_string_equal(as_json(s, load(s, BYTES(plain_protocol_4))), expected);
    assert_string_equal(as_json(s, load(s, BYTES(array_protocol_5))),
                        "{\"__array__\": {\"dtype\": \"int16\", \"shape\": [1, 3], "
                        "\"hex\": \"010002000300\"}}");
}

static void test_objects_and_numpy_scalars(void **state) {
    scratch *s = *state;
    const char *const allowed[] = {"__main__ Key", NULL};
    const rs_py *dict = load_file(s, file_of(s, BYTES(object_as_key)), allowed);
    const rs_py *key = rs_py_key_at(dict, 0);
    assert_string_equal(key->object.callable->text, "__main__ Key");
    assert_string_equal(rs_py_string(rs_py_get(key, "name")), "w");
    assert_string_equal(as_json(s, rs_py_get(key, "offset")), "{\"__tuple__\": [-3, 0.5, true]}");
    assert_string_equal(rs_py_string(rs_py_at(dict, 0)), "f");
    assert_null(rs_py_get(dict, "name"));
    assert_null(rs_py_at(dict, 1));
    assert_null(rs_py_get(NULL, "name"));
}

static void test_what_is_not_understood_stays_inert(void **state) {
    /* (2**64, an unknown container with items, an object with slots) */
    const rs_py *tuple = load(*state, BYTES("\200\004\212\011\0\0\0\0\0\0\0\0\001"
                                            "cm\nC\n)RK\001aK\001K\002s"
                                            "cm\nD\n)}\222N}\214\001xK\005s\206b\207."));
    int64_t integer;
    assert_int_equal(rs_py_at(tuple, 0)->kind, RS_PY_OBJECT);
    assert_false(rs_py_integer(&integer, rs_py_at(tuple, 0)));
    assert_string_equal(rs_py_at(tuple, 1)->object.callable->text, "m C");
    assert_true(rs_py_integer(&integer, rs_py_get(rs_py_at(tuple, 2), "x")));
    assert_int_equal(integer, 5);
}

static void assert_holds_expected(scratch *s, const char *path, const rs_py *value,
                                  const char *key) {
    rs_array array;
    assert_ok(rs_py_array(&array, value, &s->err), &s->err);
    rs_file *file = open_file(s, &rs_posix_io, LLAMA "/expected.safetensors");
    rs_safetensors whole;
    assert_ok(rs_safetensors_load(&whole, file, &s->arena, &s->err), &s->err);
    RS_EACH (expected, whole.arrays) {
        if (!rs_same(expected->key, key))
            continue;
        assert_int_equal(array.dtype, expected->dtype);
        assert_string_equal(rs_shape_label(&array.shape).text, "[42, 24]");
        assert_memory_equal(scratch_read(s, path).bytes + array.offset,
                            scratch_read(s, file->path).bytes + expected->offset,
                            rs_array_bytes(expected));
        return;
    }
    fail_msg("%s is missing", key);
}

static void test_files_that_paddle_saved(void **state) {
    scratch *s = *state;
    const char *path = LLAMA "/single/model_state.pdparams";
    const rs_py *table = load_file(s, open_file(s, &rs_posix_io, path), nothing_more);
    assert_int_equal(rs_py_length(table), 40);
    assert_holds_expected(s, path, rs_py_get(table, "llama.embed_tokens.weight"),
                          "llama.embed_tokens.weight");

    path = LLAMA "/single/optimizer.pdopt";
    const rs_py *pairs = load_file(s, open_file(s, &rs_posix_io, path), nothing_more);
    const rs_py *pair = rs_py_get(rs_py_get(pairs, "master_weights"), "embedding_0.w_0");
    assert_holds_expected(s, path, rs_py_at(pair, 1), "llama.embed_tokens.weight/master");
    assert_string_equal(as_json(s, rs_py_get(pairs, "LR_Scheduler")),
                        "{\"last_epoch\": 2, \"last_lr\": 0.0098}");

    path = LLAMA "/single/training_args.bin";
    const rs_py *arguments = load_file(s, open_file(s, &rs_posix_io, path), NULL);
    double beta;
    assert_true(rs_py_real(&beta, rs_py_get(arguments, "adam_beta1")));
    assert_true(beta == 0.9);
}

static void test_unlisted_globals_are_refused(void **state) {
    scratch *s = *state;
    static const struct {
        const char *bytes;
        size_t size;
        const char *words;
    } cases[] = {
        {BYTES("\200\002cmath\nsqrt\nK\004\205R."), "'math.sqrt'"},
        {BYTES("\200\004\214\004math\214\004sqrt\223."), "'math.sqrt'"},
        {BYTES("\200\004cnumpy\ndtype.mro\n."), "'numpy.dtype.mro'"},
        {BYTES("\200\004cnumpy\nzeros\n."), "'numpy.zeros'"},
        {BYTES("\200\004cm\nListed.inner\n."), "'m.Listed.inner'"},
        {BYTES("\200\004cmath\nsqrt\n0N."), "'math.sqrt'"},
    };
    const char *const allowed[] = {"m Listed", NULL};
    for (size_t i = 0; i < RS_COUNT(cases); i++)
        assert_refused(try_load(s, cases[i].bytes, cases[i].size, allowed), &s->err,
                       RS_EUNSUPPORTED, cases[i].words);
}

typedef struct refusal {
    const char *bytes;
    size_t size;
    rs_status status;
    const char *words;
} refusal;

static void test_malformed_pickles_are_refused(void **state) {
    scratch *s = *state;
    static const refusal cases[] = {
        {BYTES(LFS_POINTER), RS_ECORRUPT, "Git LFS pointer"},
        {BYTES("PK\003\004"), RS_ECORRUPT, "not a pickle"},
        {BYTES("\200\006N."), RS_EUNSUPPORTED, "protocol is 6"},
        {BYTES("\200\004N.N."), RS_ECORRUPT, "2 trailing bytes"},
        {BYTES("\200\004NN."), RS_ECORRUPT, "exactly one"},
        {BYTES("\200\004(N."), RS_ECORRUPT, "exactly one"},
        {BYTES("\200\004N\377."), RS_ECORRUPT, "byte 3: opcode 0xff"},
        {BYTES("\200\004\216\377\377\377\377\377\377\377\377."), RS_ECORRUPT, "cut short"},
        {BYTES("\200\004\215\377\377\377\377\377\377\377\377."), RS_ECORRUPT, "cut short"},
        {BYTES("\200\004cnumpy\ndtype\0x\n."), RS_ECORRUPT, "name of a global"},
        {BYTES("\200\004NN\223."), RS_ECORRUPT, "name of a global"},
        {BYTES("\200\004Nq\002h\001."), RS_ECORRUPT, "memo entry 1"},
        {BYTES("\200\004Nr\0\0\0\001."), RS_EUNSUPPORTED, "memo index"},
        {BYTES("\200\004N(N\206."), RS_ECORRUPT, "lacks its operands"},
        {BYTES("\200\004Nt."), RS_ECORRUPT, "lacks its mark"},
        {BYTES("\200\004}(Nu."), RS_ECORRUPT, "lacks its value"},
        {BYTES("\200\004)Na."), RS_ECORRUPT, "cannot take them"},
        {BYTES("\200\004cnumpy.core.multiarray\n_reconstruct\n)RNNs."), RS_ECORRUPT, "take them"},
        {BYTES("\200\004NNb."), RS_ECORRUPT, "cannot take it"},
        {BYTES("\200\004cm\nC\nNR."), RS_ECORRUPT, "not a tuple"},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++)
        assert_refused(try_load(s, cases[i].bytes, cases[i].size, NULL), &s->err, cases[i].status,
                       cases[i].words);
}

static void test_arrays_that_cannot_be_copied_as_they_lie(void **state) {
    scratch *s = *state;
    static const refusal cases[] = {
        {BYTES(ARRAY("K\002", "u2", ">", "\211", "C\004wxyz")), RS_EUNSUPPORTED, "little-endian"},
        {BYTES(ARRAY("K\002K\002", "u1", "|", "\210", "C\004wxyz")), RS_EUNSUPPORTED, "Fortran"},
        {BYTES(ARRAY("K\001", "c8", "<", "\211", "C\004wxyz")), RS_EUNSUPPORTED, "'c8'"},
        {BYTES(ARRAY("K\002", "u2", "<", "\211", "\214\004wxyz")), RS_EUNSUPPORTED, "re-encoded"},
        {BYTES(ARRAY("K\003", "u2", "<", "\211", "C\004wxyz")), RS_ECORRUPT, "[3] takes 6 bytes"},
        {BYTES(ARRAY("\212\001\377", "u2", "<", "\211", "C\004wxyz")), RS_ECORRUPT, "shape"},
        {BYTES(ARRAY("K\1K\1K\1K\1K\1K\1K\1K\1K\1", "u1", "|", "\211", "C\001w")), RS_ECORRUPT,
         "at most 8"},
        {BYTES("\200\004cnumpy.core.multiarray\n_reconstruct\n)R."), RS_ECORRUPT, "no dtype"},
        {BYTES("\200\004N."), RS_ECORRUPT, "not a numpy array"},
    };
    rs_array array;
    for (size_t i = 0; i < RS_COUNT(cases); i++)
        assert_refused(rs_py_array(&array, load(s, cases[i].bytes, cases[i].size), &s->err),
                       &s->err, cases[i].status, cases[i].words);
}

/* The head, then `count` times the body, then STOP. */
static rs_text repeated(scratch *s, const char *head, const char *body, size_t count) {
    rs_text text = {.arena = &s->arena};
    rs_text_printf(&text, "\200\004%s", head);
    for (size_t i = 0; i < count; i++)
        rs_text_append(&text, body, strlen(body));
    rs_text_printf(&text, ".");
    return text;
}

static void test_depth_and_expansion_are_limited(void **state) {
    scratch *s = *state;
    json_object *json;
    rs_text marks = repeated(s, "", "(", 5000);
    assert_refused(try_load(s, marks.bytes, marks.size, NULL), &s->err, RS_EUNSUPPORTED, "nested");
    rs_text deep = repeated(s, "N", "\205", 200000);
    assert_refused(rs_py_to_json(&json, load(s, deep.bytes, deep.size), &s->arena, &s->err),
                   &s->err, RS_EUNSUPPORTED, "nested");
    rs_text doubling = repeated(s, "N", "q\001h\001\206", 30);
    assert_refused(rs_py_to_json(&json, load(s, doubling.bytes, doubling.size), &s->arena, &s->err),
                   &s->err, RS_EUNSUPPORTED, "expand");
}

static void test_json_refuses_what_it_would_lose(void **state) {
    scratch *s = *state;
    static const refusal cases[] = {
        {BYTES("\200\004]q\001h\001a."), RS_EUNSUPPORTED, "nested"},
        {BYTES("\200\004}K\001Ns."), RS_EUNSUPPORTED, "not a string"},
        {BYTES("\200\004}\214\011__tuple__]s."), RS_EUNSUPPORTED, "reserved"},
        {BYTES("\200\004}\214\002lrcm\nC\n)Rs."), RS_EUNSUPPORTED, "'lr': a Python object (m C)"},
        {BYTES("\200\004C\001x."), RS_EUNSUPPORTED, "byte string"},
        {BYTES("\200\004\214\003\355\240\200."), RS_EUNSUPPORTED, "UTF-8"},
    };
    json_object *json;
    for (size_t i = 0; i < RS_COUNT(cases); i++)
        assert_refused(
            rs_py_to_json(&json, load(s, cases[i].bytes, cases[i].size), &s->arena, &s->err),
            &s->err, cases[i].status, cases[i].words);
}

static rs_status pickle_json(rs_text *pickle, const char *text, scratch *s) {
    json_object *json;
    RS_TRY(rs_json_parse(&json, text, strlen(text), &s->arena, &s->err));
    *pickle = (rs_text){.arena = &s->arena};
    rs_pickle_begin(pickle);
    RS_TRY(rs_pickle_json(pickle, json, &s->err));
    rs_pickle_end(pickle);
    return RS_OK;
}

static void test_json_survives_a_pickle(void **state) {
    scratch *s = *state;
    const char *text =
        "{\"i\": [0, 255, 256, -1, 2147483648, -2147483649, -9223372036854775808], "
        "\"f\": [1.0, -0.0, 1e-08, NaN, -Infinity], \"t\": {\"__tuple__\": [null, false, {}]}, "
        "\"scale\": {\"__array__\": {\"dtype\": \"fp32\", \"shape\": [1], \"hex\": \"0000803f\"}}}";
    rs_text pickle;
    assert_ok(pickle_json(&pickle, text, s), &s->err);
    assert_string_equal(as_json(s, load(s, pickle.bytes, pickle.size)), text);
    text = "{\"__array__\": {\"dtype\": \"fp32\", \"shape\": [2], \"hex\": \"0000803f\"}}";
    assert_refused(pickle_json(&pickle, text, s), &s->err, RS_ECORRUPT, "disagree");
    assert_refused(pickle_json(&pickle, "{\"__tuple__\": 1}", s), &s->err, RS_ECORRUPT, "list");
}

/* Python loads the expected bytes as C with the attribute w = np.array([0x7877], np.uint16). */
static void test_the_writer_gives_known_bytes(void **state) {
    scratch *s = *state;
    static const char expected[] =
        "\200\004cm\nC\n)\201}(X\001\0\0\0wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        "(K\0tC\001b\207R(K\001(K\001tcnumpy\ndtype\nX\002\0\0\0u2\211\210\207R(K\003X\001\0\0\0<"
        "NNN"
        "J\377\377\377\377J\377\377\377\377K\0tb\211\216\002\0\0\0\0\0\0\0wxtbub.";
    rs_file_plan file_plan = new_file_plan(s);
    rs_array array = {.dtype = RS_BF16, .shape = {1, {1}}};
    rs_pickle_begin(&file_plan.literal);
    rs_pickle_begin_object(&file_plan.literal, "m", "C");
    rs_pickle_string(&file_plan.literal, "w");
    assert_ok(rs_pickle_array(&file_plan, &array, "wx", &s->err), &s->err);
    rs_pickle_end_object(&file_plan.literal);
    rs_pickle_end(&file_plan.literal);
    assert_int_equal(file_plan.literal.size, sizeof expected - 1);
    assert_memory_equal(file_plan.literal.bytes, expected, sizeof expected);
    assert_memory_equal(expected + array.offset, "wx", 2);
    array.dtype = RS_F8_E4M3;
    assert_refused(rs_pickle_array(&file_plan, &array, NULL, &s->err), &s->err, RS_EUNSUPPORTED,
                   "fp8");
}

static uint64_t bytes_read;

static ssize_t counting_read(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    bytes_read += size;
    return rs_posix_io.pread(io, fd, bytes, size, offset);
}

static int allocate_sparsely(const rs_io *io, int fd, uint64_t size) {
    (void)io;
    return ftruncate(fd, (off_t)size);
}

static void test_payloads_beyond_4_gib_are_skipped(void **state) {
    scratch *s = *state;
    static rs_io io; /* the disk closes its files after this function returns */
    io = rs_posix_io;
    io.pread = counting_read;
    io.allocate = allocate_sparsely;
    rs_file_plan file_plan = new_file_plan(s);
    rs_array written = {.dtype = RS_F32, .shape = {2, {5, RS_GIB / 4}}};
    const char *long_string = repeated(s, "", "x", 9000).bytes + 2;
    rs_pickle_begin(&file_plan.literal);
    rs_pickle_begin_list(&file_plan.literal);
    assert_ok(rs_pickle_array(&file_plan, &written, NULL, &s->err), &s->err);
    rs_pickle_string(&file_plan.literal, long_string);
    rs_pickle_end_list(&file_plan.literal);
    rs_pickle_end(&file_plan.literal);
    rs_file *file = create_planned_on(s, &io, &file_plan);

    const rs_py *list = load_file(s, file, nothing_more);
    rs_array array;
    assert_ok(rs_py_array(&array, rs_py_at(list, 0), &s->err), &s->err);
    assert_int_equal(array.offset, written.offset);
    assert_int_equal(rs_array_bytes(&array), 5 * RS_GIB);
    assert_string_equal(rs_py_string(rs_py_at(list, 1)), long_string);
    assert_in_range(bytes_read, 9000, 32 * RS_KIB);
    json_object *json;
    assert_refused(rs_py_to_json(&json, list, &s->arena, &s->err), &s->err, RS_EUNSUPPORTED,
                   "too large");
}

static rs_status load_and_convert(rs_file *file, rs_arena *arena, rs_error *err) {
    rs_py *value;
    RS_TRY(rs_pickle_load(&value, file, NULL, arena, err));
    json_object *json;
    return rs_py_to_json(&json, value, arena, err) == RS_OK ? RS_OK : rs_wrap(err, "input");
}

static void assert_copy_is(scratch *s, rs_file *file, const rs_py *value, const char *bytes,
                           size_t size) {
    rs_text pickle = {.arena = &s->arena};
    rs_pickle_copier copier = {.pickle = &pickle, .file = file, .arena = &s->arena};
    rs_pickle_begin(&pickle);
    assert_ok(rs_pickle_copy(&copier, value, &s->err), &s->err);
    rs_pickle_end(&pickle);
    assert_int_equal(pickle.size, size);
    assert_memory_equal(pickle.bytes, bytes, size);
}

/* Each is spelled as the copier spells, so the copy has the very same bytes. */
static void test_values_are_copied_as_they_were_made(void **state) {
    static const struct {
        const char *bytes;
        size_t size;
    } cases[] = {
        {BYTES("\200\004\217(K\001\220.")},                          /* {1} */
        {BYTES("\200\004(K\001\221.")},                              /* frozenset({1}) */
        {BYTES("\200\004\212\011\0\0\0\0\0\0\0\0\001.")},            /* 2**64 */
        {BYTES("\200\004X\003\0\0\0a\0b.")},                         /* 'a\0b' */
        {BYTES("\200\004\226\001\0\0\0\0\0\0\0a.")},                 /* bytearray(b'a') */
        {BYTES("\200\004]r\0\0\0\0(j\0\0\0\0e.")},                   /* a list in itself */
        {BYTES("\200\004cm\nC\n(t}(NNu\222(K\001e(K\002K\003uNb.")}, /* keywords, items, state */
        {BYTES("\200\004ccollections\nOrderedDict\n(tR(K\001K\002u}b.")},
        {BYTES("\200\004\200\002c__builtin__\nset\n\200\004](K\007e\205R.")},
        {BYTES("\200\004cm\nC\n(t\201r\0\0\0\0cm\nsetter\n(j\0\0\0\0NtR0.")},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        rs_file *file = file_of(*state, cases[i].bytes, cases[i].size);
        assert_copy_is(*state, file, load_file(*state, file, NULL), cases[i].bytes, cases[i].size);
    }
}

static void test_entries_are_replaced_added_and_removed(void **state) {
    scratch *s = *state;
    rs_py *object = load(s, BYTES("\200\004cm\nC\n)\201}(\214\001aK\001\214\001bK\002ub."));
    assert_ok(rs_py_set(object, "b", (rs_py){RS_PY_INT, .integer = 5}, &s->arena, &s->err),
              &s->err);
    assert_ok(rs_py_set(object, "c", (rs_py){.kind = RS_PY_NONE}, &s->arena, &s->err), &s->err);
    rs_py_remove(object, "a");
    assert_copy_is(s, NULL, object,
                   BYTES("\200\004cm\nC\n(t\201}(X\001\0\0\0bK\005X\001\0\0\0cNub."));
}

static void test_damage(void **state) {
    assert_survives_damage(*state, BYTES(plain_protocol_2), load_and_convert);
    assert_survives_damage(*state, BYTES(object_as_key), load_and_convert);
    assert_survives_damage(*state, BYTES(array_protocol_2), load_and_convert);
    assert_survives_damage(*state, BYTES(array_protocol_5), load_and_convert);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_plain_data_in_each_protocol),
        scratch_test(test_objects_and_numpy_scalars),
        scratch_test(test_what_is_not_understood_stays_inert),
        scratch_test(test_files_that_paddle_saved),
        scratch_test(test_unlisted_globals_are_refused),
        scratch_test(test_malformed_pickles_are_refused),
        scratch_test(test_arrays_that_cannot_be_copied_as_they_lie),
        scratch_test(test_depth_and_expansion_are_limited),
        scratch_test(test_json_refuses_what_it_would_lose),
        scratch_test(test_json_survives_a_pickle),
        scratch_test(test_the_writer_gives_known_bytes),
        scratch_test(test_payloads_beyond_4_gib_are_skipped),
        scratch_test(test_values_are_copied_as_they_were_made),
        scratch_test(test_entries_are_replaced_added_and_removed),
        scratch_test(test_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
