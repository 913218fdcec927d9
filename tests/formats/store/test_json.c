#include "files.h"
#include "store/json.h"

#include <math.h>

static json_object *parse(scratch *s, const char *text) {
    json_object *root;
    assert_ok(rs_json_parse(&root, text, strlen(text), &s->arena, &s->err), &s->err);
    return root;
}

/* Parses, copies into a new tree, and prints that. */
static const char *rewrite(scratch *s, const char *text, int indented_depth) {
    json_object *copy;
    rs_json_writer tree = {.arena = &s->arena};
    rs_json_put_value(&tree, NULL, parse(s, text));
    assert_ok(rs_json_tree(&copy, &tree, &s->err), &s->err);
    rs_text out = {.arena = &s->arena};
    rs_json_writer json = {.text = &out, .indented_depth = indented_depth};
    rs_json_put_value(&json, NULL, copy);
    return rs_text_string(&out);
}

static void test_bad_text_is_refused_with_its_place(void **state) {
    scratch *s = *state;
    static const struct {
        const char *text;
        size_t size;
        const char *words;
    } cases[] = {
        {BYTES(""), "empty"},
        {BYTES(" [1]"), "line 1, column 2: expected an object"},
        {BYTES("{\n  \"\xC3\xA9\": ?}"), "line 2, column 8"},
        {BYTES("{\"a\": [1, 2"), "cut short"},
        {BYTES("{\"a\": 1,}"), "line 1, column 9: no comma may follow"},
        {BYTES("{}\n{}"), "line 2, column 1"},
        {BYTES("{}\0{}"), "column 3: the text holds a NUL"},
        {BYTES("{\"a\": 'b'}"), "double quotes"},
        {BYTES("{/* no */}"), "no comments"},
        {BYTES("# no\n{}"), "no comments"},
        {BYTES("{\"a\\u0000b\": 1}"), "NUL character"},
        {BYTES("{\"a\": \"\xE9\"}"), "column 8: the text is not UTF-8"},
        {BYTES("{\"a\": 18446744073709551616}"), "invalid JSON"},
        {BYTES("{\"a\": [18446744073709551615, 184467440737095516150]}"), "invalid JSON"},
        {BYTES("{\"a\": -9223372036854775809}"), "invalid JSON"},
        {BYTES("\xFF\xFE{\0}\0"), "column 1: the text is not UTF-8"},
        {BYTES("{\"a\": \"\xED\xA0\x80\"}"), "not UTF-8"},
        {BYTES(LFS_POINTER), "git lfs pull"},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        json_object *root;
        rs_file *file = file_of(s, cases[i].text, cases[i].size);
        assert_refused(rs_json_load(&root, file, &s->arena, &s->err), &s->err, RS_ECORRUPT,
                       cases[i].words);
        assert_non_null(strstr(s->err.message, file->path));
    }
}

static void test_nesting_is_limited(void **state) {
    scratch *s = *state;
    for (int depth = 120; depth < 140; depth++) {
        rs_text text = {.arena = &s->arena};
        for (int i = 0; i < 2 * depth; i++)
            rs_text_printf(&text, "%s", i < depth - 1 ? "{\"a\":" : i < depth ? "{" : "}");
        json_object *root;
        rs_status status = rs_json_parse_unique(&root, text.bytes, text.size, &s->arena, &s->err);
        assert_int_equal(status, depth <= 128 ? RS_OK : RS_ECORRUPT);
    }
}

static void test_what_python_writes_is_read(void **state) {
    const char *text = "\xEF\xBB\xBF{\"a\": [NaN, Infinity, -Infinity], \"b\": \"\\\\u0000\"}\r\n";
    assert_string_equal(rewrite(*state, text, 0),
                        "{\"a\": [NaN, Infinity, -Infinity], \"b\": \"\\\\u0000\"}");
}

static void test_repeated_keys(void **state) {
    scratch *s = *state;
    json_object *root;
    assert_string_equal(rewrite(s, "{\"a\": 1, \"a\": 2}", 0), "{\"a\": 2}");
    assert_ok(rs_json_parse_unique(&root,
                                   BYTES("{\"a\": [{\"a\": \"a\"}, {\"a:\": \":\\u003a}\"}]}"),
                                   &s->arena, &s->err),
              &s->err);
    assert_refused(rs_json_parse_unique(&root, BYTES("{\"a\": {\"b\": 1}, \"\\u0061\" : 2}"),
                                        &s->arena, &s->err),
                   &s->err, RS_ECORRUPT, "a key appears twice");
}

static void test_integers(void **state) {
    json_object *root = parse(*state, "{\"good\": [-8, 8.0, \"8\", 8e0, 9223372036854775807],"
                                      " \"bad\": [8.5, \"8 \", \"\", \"-\", true, null, NaN, 1e300,"
                                      " [8], \"9223372036854775808\"]}");
    static const int64_t expected[] = {-8, 8, 8, 8, INT64_MAX};
    int64_t value;
    for (size_t i = 0; i < RS_COUNT(expected); i++) {
        assert_true(rs_json_integer(&value, rs_json_at(rs_json_get(root, "good"), i)));
        assert_int_equal(value, expected[i]);
    }
    assert_int_equal(rs_json_length(rs_json_get(root, "bad")), 10);
    for (size_t i = 0; i < 10; i++)
        assert_false(rs_json_integer(&value, rs_json_at(rs_json_get(root, "bad"), i)));
    const char *huge = "{\"a\": 18446744073709551615, \"b\": -9223372036854775808}";
    assert_false(rs_json_integer(&value, rs_json_get(parse(*state, huge), "a")));
    assert_string_equal(rewrite(*state, huge, 0), huge);
}

static void test_shapes(void **state) {
    json_object *root = parse(*state, "{\"good\": [3, 0], \"negative\": [-1], \"number\": 3,"
                                      " \"large\": [4294967296, 4294967296],"
                                      " \"long\": [1, 1, 1, 1, 1, 1, 1, 1, 1]}");
    rs_shape shape = {.ndim = 5};
    RS_JSON_EACH (member, root)
        assert_int_equal(rs_json_shape(&shape, member.value), rs_same(member.key, "good"));
    assert_string_equal(rs_shape_label(&shape).text, "[3, 0]");
}

static void test_accessors_take_anything(void **state) {
    json_object *root = parse(*state, "{\"n\": 1, \"list\": [\"x\", true], \"null\": null}");
    json_object *list = rs_json_get(root, "list");
    assert_string_equal(rs_json_string(rs_json_at(list, 0)), "x");
    assert_true(rs_json_is_true(rs_json_at(list, 1)));
    assert_null(rs_json_at(list, 2));
    assert_null(rs_json_get(list, "n"));
    json_object *others[] = {NULL, rs_json_get(root, "n")};
    for (size_t i = 0; i < RS_COUNT(others); i++) {
        assert_null(rs_json_get(others[i], "n"));
        assert_null(rs_json_string(others[i]));
        assert_null(rs_json_at(others[i], 0));
        assert_null(rs_json_first(others[i]).key);
        assert_false(rs_json_is_true(others[i]));
    }
}

static void test_indentation(void **state) {
    const char *text = "{\"a\": [1, {\"b\": null}], \"c\": {}, \"d\": false}";
    assert_string_equal(rewrite(*state, text, 0), text);
    assert_string_equal(rewrite(*state, text, 1),
                        "{\n  \"a\": [1, {\"b\": null}],\n  \"c\": {},\n  \"d\": false\n}");
    assert_string_equal(rewrite(*state, text, 2), "{\n  \"a\": [\n    1,\n    {\"b\": null}\n  ],\n"
                                                  "  \"c\": {},\n  \"d\": false\n}");
}

static void test_numbers_keep_their_spelling(void **state) {
    const char *text = "{\"a\": [1e-05, 0.10, 1.0, 1E+3, -0.0, 10000, 0.12345678901234567890123]}";
    assert_string_equal(rewrite(*state, text, 0), text);
    scratch *s = *state;
    json_object *sloppy = json_object_new_double_s(1, "1.");
    assert_ok(rs_json_own(sloppy, &s->arena, &s->err), &s->err);
    rs_text out = {.arena = &s->arena};
    rs_json_put_value(&(rs_json_writer){.text = &out}, NULL, sloppy);
    assert_string_equal(rs_text_string(&out), "1.0");
}

static void test_strings_stay_text(void **state) {
    scratch *s = *state;
    rs_text out = {.arena = &s->arena};
    rs_json_put_string(&(rs_json_writer){.text = &out}, "\"",
                       "\\\n\t\x01\x7F\xC2\x9B/\xC3\xA9\xFF\xC3");
    assert_string_equal(rs_text_string(&out),
                        "\"\\\"\": \"\\\\\\n\\t\\u0001\\u007f\\u009b/\xC3\xA9\\ufffd\\ufffd\"");
}

static void test_a_tree_is_built_without_text(void **state) {
    scratch *s = *state;
    rs_json_writer json = {.arena = &s->arena};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "step", 1);
    rs_json_begin_array(&json, "list");
    rs_json_put_real(&json, NULL, 0.1);
    rs_json_put_string(&json, NULL, NULL);
    rs_json_put_shape(&json, NULL, &(rs_shape){.ndim = 2, .dims = {3, 4}});
    rs_json_end_array(&json);
    rs_json_put_string(&json, "name", "a\xFF");
    rs_json_put_bool(&json, "step", true);
    rs_json_end_object(&json);
    json_object *root;
    assert_ok(rs_json_tree(&root, &json, &s->err), &s->err);
    assert_string_equal(json_object_to_json_string_ext(root, JSON_C_TO_STRING_PLAIN),
                        "{\"step\":true,\"list\":[0.1,null,[3,4]],\"name\":\"a\xEF\xBF\xBD\"}");
}

static const char *spell_real(scratch *s, double value) {
    rs_text out = {.arena = &s->arena};
    rs_json_put_real(&(rs_json_writer){.text = &out}, NULL, value);
    return rs_text_string(&out);
}

static void test_reals_read_back_as_the_same_float(void **state) {
    assert_string_equal(spell_real(*state, 0.1), "0.1");
    assert_string_equal(spell_real(*state, 100), "100.0");
    assert_string_equal(spell_real(*state, -0.0), "-0.0");
    assert_string_equal(spell_real(*state, 1e-8), "1e-08");
    assert_string_equal(spell_real(*state, 0.1 + 0.2), "0.30000000000000004");
    for (uint64_t seed = 0; seed < 2000; seed++) {
        double value;
        memcpy(&value, scratch_noise(*state, sizeof value, seed), sizeof value);
        assert_true(isnan(value) || strtod(spell_real(*state, value), NULL) == value);
    }
}

static rs_status load(rs_file *file, rs_arena *arena, rs_error *err) {
    json_object *root;
    return rs_json_load(&root, file, arena, err);
}

static void test_damage(void **state) {
    assert_survives_damage(
        *state, BYTES("{\"a\\\"\": [1.5e3, -2, NaN, \"\\u00e9\xC3\xA9\"], \"b\": {\"c\": null}}"),
        load);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_bad_text_is_refused_with_its_place),
        scratch_test(test_nesting_is_limited),
        scratch_test(test_what_python_writes_is_read),
        scratch_test(test_repeated_keys),
        scratch_test(test_integers),
        scratch_test(test_shapes),
        scratch_test(test_accessors_take_anything),
        scratch_test(test_indentation),
        scratch_test(test_numbers_keep_their_spelling),
        scratch_test(test_strings_stay_text),
        scratch_test(test_reals_read_back_as_the_same_float),
        scratch_test(test_a_tree_is_built_without_text),
        scratch_test(test_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
