#include "container/safetensors.h"
#include "files.h"

#define TENSOR(key, dtype, shape, offsets)                                                         \
    "\"" key "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"
#define FIRST TENSOR("a", "F32", "2", "0,8")

static rs_text framed(scratch *s, const char *header, size_t data_size) {
    rs_text bytes = {.arena = &s->arena};
    uint64_t length = strlen(header);
    rs_text_append(&bytes, &length, sizeof length);
    rs_text_printf(&bytes, "%s%*s", header, (int)data_size, "");
    return bytes;
}

static rs_status load(rs_file *file, rs_arena *arena, rs_error *err) {
    rs_safetensors contents;
    return rs_safetensors_load(&contents, file, arena, err);
}

static void assert_array(const rs_array *array, const char *key, rs_dtype dtype, const char *shape,
                         uint64_t offset) {
    assert_string_equal(array->key, key);
    assert_int_equal(array->dtype, dtype);
    assert_string_equal(rs_shape_label(&array->shape).text, shape);
    assert_int_equal(array->offset, offset);
}

static void test_tensors_come_in_the_order_of_their_bytes(void **state) {
    scratch *s = *state;
    /* clang-format off */
    const char *header = "{" TENSOR("scalar", "BF16", "", "8,10") ","
                         "\"__metadata__\":{\"format\":\"pt\"},"
                         TENSOR("void", "I64", "3,0", "8,8") "," FIRST "}  ";
    /* clang-format on */
    rs_text bytes = framed(s, header, 10);
    rs_file *file = file_of(s, bytes.bytes, bytes.size);
    rs_safetensors contents;
    assert_true(rs_safetensors_probe(bytes.bytes));
    assert_ok(rs_safetensors_load(&contents, file, &s->arena, &s->err), &s->err);
    assert_int_equal(contents.arrays.count, 3);
    assert_array(&contents.arrays.items[0], "a", RS_F32, "[2]", bytes.size - 10);
    assert_array(&contents.arrays.items[1], "void", RS_I64, "[3, 0]", bytes.size - 2);
    assert_array(&contents.arrays.items[2], "scalar", RS_BF16, "[]", bytes.size - 2);
    assert_string_equal(rs_json_string(rs_json_get(contents.metadata, "format")), "pt");
    assert_survives_damage(s, bytes.bytes, bytes.size, load);
}

static void test_each_broken_rule_is_named(void **state) {
    scratch *s = *state;
    static const struct {
        const char *header;
        size_t data_size;
        const char *words;
    } cases[] = {
        {"{" FIRST "," FIRST "}", 8, "a key appears twice"},
        {"{" FIRST "," TENSOR("b", "U8", "1", "9,10") "}", 10, "1 bytes comes before tensor 'b'"},
        {"{" TENSOR("b", "U8", "1", "2,3") "}", 3, "2 bytes comes before tensor 'b'"},
        {"{" FIRST "," TENSOR("b", "U8", "2", "7,9") "}", 9, "overlaps 'a'"},
        {"{" FIRST "," TENSOR("b", "F32", "2", "0,8") "}", 8, "tensor 'b' starts at byte"},
        {"{" FIRST "}", 11, "3 trailing bytes"},
        {"{" FIRST "}", 7, "cut short"},
        {"{" FIRST "}", 7, "tensor 'a'"},
        {"{" TENSOR("a", "F32", "3", "0,8") "}", 8, "'a': fp32 [3] takes 12 bytes, but its"},
        {"{" TENSOR("a", "F32", "2", "8,0") "}", 8, "'a': its data_offsets"},
        {"{" TENSOR("a", "F32", "2", "-8,0") "}", 8, "'a': its data_offsets"},
        {"{" TENSOR("a", "F32", "-2", "0,8") "}", 8, "'a': its shape"},
        {"{" TENSOR("a", "U8", "4294967296,4294967296", "0,0") "}", 0, "'a': its shape"},
        {"{\"a\":3}", 0, "'a': it has no dtype"},
        {"{\"__metadata__\":{\"step\":3}}", 0, "'step' in __metadata__ is not a string"},
        {"{\"__metadata__\":[]}", 0, "not an object"},
        {"[]", 0, "expected an object"},
        {"", 0, "empty"},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        rs_text bytes = framed(s, cases[i].header, cases[i].data_size);
        assert_refused(load(file_of(s, bytes.bytes, bytes.size), &s->arena, &s->err), &s->err,
                       RS_ECORRUPT, cases[i].words);
    }
    rs_text bytes = framed(s, "{" TENSOR("z", "F4", "1", "0,8") "}", 8);
    assert_refused(load(file_of(s, bytes.bytes, bytes.size), &s->arena, &s->err), &s->err,
                   RS_EUNSUPPORTED, "tensor 'z': its dtype 'F4'");
}

static void test_other_files_are_told_apart(void **state) {
    scratch *s = *state;
    assert_false(rs_safetensors_probe((char[16]){"{}"}));
    assert_false(rs_safetensors_probe("{\"key\": {}}"));
    assert_false(rs_safetensors_probe(LFS_POINTER));
    assert_refused(load(file_of(s, BYTES(LFS_POINTER)), &s->arena, &s->err), &s->err, RS_ECORRUPT,
                   "Git LFS pointer");
    assert_refused(load(file_of(s, BYTES("\x01\xE1\xF5\x05\0\0\0\0{}")), &s->arena, &s->err),
                   &s->err, RS_ECORRUPT, "100000001 bytes long");
}

static void test_a_plan_has_the_bytes_that_the_format_prescribes(void **state) {
    scratch *s = *state;
    rs_safetensors_entry entries[] = {
        {{"z\"", RS_BF16, {1, {1}}, 0}, "zz"},
        {{"gap", RS_F32, {2, {1, 2}}, 0}, NULL},
        {{"y", RS_F16, {0}, 0}, "yy"},
    };
    const char *header =
        "{\"__metadata__\": {\"format\": \"pt\"}, "
        "\"gap\": {\"dtype\": \"F32\", \"shape\": [1, 2], \"data_offsets\": [0, 8]}, "
        "\"z\\\"\": {\"dtype\": \"BF16\", \"shape\": [1], \"data_offsets\": [8, 10]}, "
        "\"y\": {\"dtype\": \"F16\", \"shape\": [], \"data_offsets\": [10, 12]}}";
    uint64_t length = rs_round_up(strlen(header), 8);
    rs_text expected = {.arena = &s->arena};
    rs_text_append(&expected, &length, sizeof length);
    rs_text_printf(&expected, "%-*s", (int)length, header);
    rs_text_append(&expected, BYTES("\0\0\0\0\0\0\0\0zzyy"));

    rs_file_plan file_plan = new_file_plan(s);
    const char *const metadata[] = {"format", "pt", NULL};
    assert_ok(rs_safetensors_plan(&file_plan, entries, 3, metadata, &s->err), &s->err);
    rs_text actual = scratch_read(s, create_planned(s, &file_plan)->path);
    assert_int_equal(actual.size, expected.size);
    assert_memory_equal(actual.bytes, expected.bytes, expected.size);
    assert_int_equal(entries[0].array.offset, 8 + length + 8);
    assert_int_equal(entries[1].array.offset, 8 + length);
    assert_int_equal(entries[2].array.offset, 8 + length + 10);
}

static void test_a_plan_refuses_names_that_would_not_read_back(void **state) {
    scratch *s = *state;
    static const char *const names[] = {"a", "__metadata__", "\xFF"};
    for (size_t i = 0; i < RS_COUNT(names); i++) {
        rs_safetensors_entry entries[] = {{{"a", RS_U8, {0}, 0}, NULL},
                                          {{names[i], RS_F32, {0}, 0}, NULL}};
        rs_file_plan file_plan = new_file_plan(s);
        assert_refused(rs_safetensors_plan(&file_plan, entries, 2, NULL, &s->err), &s->err,
                       RS_EUNSUPPORTED, names[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_tensors_come_in_the_order_of_their_bytes),
        scratch_test(test_each_broken_rule_is_named),
        scratch_test(test_other_files_are_told_apart),
        scratch_test(test_a_plan_has_the_bytes_that_the_format_prescribes),
        scratch_test(test_a_plan_refuses_names_that_would_not_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
