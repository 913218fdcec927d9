#include "files.h"
#include "store/yaml.h"

static const char *as_json(scratch *s, const char *yaml) {
    json_object *root;
    rs_text out = {.arena = &s->arena};
    assert_ok(rs_yaml_parse(&root, yaml, strlen(yaml), &s->arena, &s->err), &s->err);
    rs_json_put_value(&(rs_json_writer){.text = &out}, NULL, root);
    return rs_text_string(&out);
}

static void assert_bad_yaml(scratch *s, const char *yaml, size_t size, const char *words) {
    json_object *root;
    require(rs_yaml_load(&root, file_of(s, yaml, size), &s->arena, &s->err) != RS_OK, "%s", yaml);
    require(strstr(s->err.message, "input") && strstr(s->err.message, words), "%s", s->err.message);
}

static void test_scalars_have_their_types(void **state) {
    assert_string_equal(
        as_json(*state, "a: [1e-4, 1.0e-05, -.5, +2., 1_000, 010, 0x1F, -0b11, -1, -.inf]"),
        "{\"a\": [0.0001, 1e-05, -0.5, 2.0, 1000, 8, 31, -3, -1, -Infinity]}");
    assert_string_equal(as_json(*state, "a: [True, no, ON, ~, null]\nb:\n3: 4\n"),
                        "{\"a\": [true, false, true, null, null], \"b\": null, \"3\": 4}");
    assert_string_equal(
        as_json(*state, "a: ['1', \"no\", !!str 2, None, n, 08, 1.2.3, e5, 1e, -, ., yes yes]"),
        "{\"a\": [\"1\", \"no\", \"2\", \"None\", \"n\", \"08\", \"1.2.3\", \"e5\", \"1e\", \"-\", "
        "\".\", \"yes yes\"]}");
}

static void test_anchors_merges_and_tags(void **state) {
    assert_string_equal(
        as_json(*state, "\xEF\xBB\xBF# base\r\nb: &b {x: 1, y: &two 2}\r\n"
                        "c: !!python/object:job.Config\r\n  x: 3\r\n  <<: *b\r\n  z: *two\r\n"),
        "{\"b\": {\"x\": 1, \"y\": 2}, \"c\": {\"x\": 3, \"y\": 2, \"z\": 2}}");
}

static void test_bad_text_is_refused_with_its_place(void **state) {
    assert_bad_yaml(*state, BYTES("# nothing\n"), "empty");
    assert_bad_yaml(*state, BYTES("- a\n"), "line 1, column 1: expected lines");
    assert_bad_yaml(*state, BYTES("a:\n\tb: 1\n"), "line 2, column 1");
    assert_bad_yaml(*state, BYTES("a: 1\nb: \xFF\n"), "line 2, column 4");
    assert_bad_yaml(*state, BYTES("a: 1\n---\na: 2\n"), "line 2, column 1: a second document");
    assert_bad_yaml(*state, BYTES("a: &a [*a]\n"), "line 1, column 8: no value before");
    assert_bad_yaml(*state, BYTES("[a]: 1\n"), "a key must be text");
    assert_bad_yaml(*state, BYTES("a: \"\\0\"\n"), "NUL");
    assert_bad_yaml(*state, BYTES("<<: 1\n"), "only mappings");
}

static void test_expansion_is_bounded(void **state) {
    scratch *s = *state;
    rs_text wide = {.arena = &s->arena};
    rs_text deep = {.arena = &s->arena};
    rs_text nested = {.arena = &s->arena};
    rs_text_printf(&wide, "a0: &a0 x\n");
    rs_text_printf(&deep, "a0: &a0 x\n");
    rs_text_printf(&nested, "a: ");
    for (int i = 1; i < 200; i++) {
        rs_text_printf(&wide, "a%d: &a%d [*a%d, *a%d]\n", i, i, i - 1, i - 1);
        rs_text_printf(&deep, "a%d: &a%d [*a%d]\n", i, i, i - 1);
        rs_text_printf(&nested, "[[[[[");
    }
    assert_bad_yaml(s, wide.bytes, wide.size, "at line 18,");
    assert_bad_yaml(s, deep.bytes, deep.size, "at line 101,");
    assert_bad_yaml(s, nested.bytes, nested.size, "100 levels");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_scalars_have_their_types),
        scratch_test(test_anchors_merges_and_tags),
        scratch_test(test_bad_text_is_refused_with_its_place),
        scratch_test(test_expansion_is_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
