#include "base/dtype.h"
#include "base/map.h"
#include "base/size.h"
#include "support/scratch.h"

#include <stdalign.h>

static void test_arena_gives_zeroed_aligned_separate_memory(void **state) {
    enum {
        COUNT = 400
    };
    char *blocks[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        blocks[i] = scratch_alloc(*state, 37 * i);
        assert_int_equal((uintptr_t)blocks[i] % alignof(max_align_t), 0);
        for (size_t at = 0; at < 37 * i; at++)
            require(blocks[i][at] == 0, "block %zu is not zero", i);
        memset(blocks[i], (int)(i % 100 + 1), 37 * i);
    }
    for (size_t i = 0; i < COUNT; i++)
        for (size_t at = 0; at < 37 * i; at++)
            require(blocks[i][at] == (char)(i % 100 + 1), "block %zu was overwritten", i);
}

static void test_arena_refuses_sizes_that_overflow(void **state) {
    scratch *s = *state;
    assert_null(rs_arena_alloc(&s->arena, SIZE_MAX / 4 + 2, 4));
    assert_null(rs_arena_alloc(&s->arena, SIZE_MAX - 4, 1));
}

static void add_one(void *number) {
    *(int *)number += 1;
}

static void times_ten(void *number) {
    *(int *)number *= 10;
}

static void test_arena_cleans_up_newest_first_and_once(void **state) {
    scratch *s = *state;
    rs_arena arena = {0};
    int number = 1;
    assert_ok(rs_arena_defer(&arena, times_ten, &number, &s->err), &s->err);
    assert_ok(rs_arena_defer(&arena, add_one, &number, &s->err), &s->err);
    assert_int_equal(number, 1);
    rs_arena_free(&arena);
    rs_arena_free(&arena);
    assert_int_equal(number, 20);
}

static rs_status push_index(rs_indices *array, size_t value, scratch *s) {
    RS_PUSH(*array, value, &s->arena, &s->err);
    return RS_OK;
}

static int ascending(const void *a, const void *b) {
    return rs_compare_u64(*(const size_t *)a, *(const size_t *)b);
}

static void test_arrays_keep_their_items_as_they_grow(void **state) {
    scratch *s = *state;
    rs_indices up = {0};
    rs_indices down = {0};
    RS_SORT(down, ascending);
    for (size_t i = 0; i < 20000; i++) {
        assert_ok(push_index(&up, i, s), &s->err);
        assert_ok(push_index(&down, 19999 - i, s), &s->err);
    }
    RS_SORT(down, ascending);
    size_t expected = 0;
    RS_EACH (item, down)
        assert_int_equal(*item, expected++);
    assert_int_equal(expected, 20000);
    assert_memory_equal(up.items, down.items, 20000 * sizeof(size_t));
}

static void test_text_grows(void **state) {
    scratch *s = *state;
    rs_text text = {.arena = &s->arena};
    assert_string_equal(rs_text_string(&text), "");
    for (int i = 0; i < 10000; i++)
        rs_text_printf(&text, "%04d,", i);
    rs_text_append(&text, "a\0b", 3);
    assert_ok(rs_text_check(&text, &s->err), &s->err);
    assert_int_equal(text.size, 50003);
    assert_memory_equal(text.bytes, "0000,0001,", 10);
    assert_memory_equal(text.bytes + 49995, "9999,a\0b", 9);
}

static void test_text_remembers_a_failure(void **state) {
    scratch *s = *state;
    static const size_t impossible[] = {SIZE_MAX / 2 + 1, SIZE_MAX - 1};
    for (size_t i = 0; i < RS_COUNT(impossible); i++) {
        rs_text text = {.arena = &s->arena};
        rs_text_printf(&text, "kept");
        rs_text_append(&text, "", impossible[i]);
        rs_text_printf(&text, "lost");
        assert_string_equal(rs_text_string(&text), "kept");
        assert_refused(rs_text_check(&text, &s->err), &s->err, RS_ENOMEM, "out of memory");
    }
}

static void test_utf8(void **state) {
    (void)state;
    static const char *const valid[] = {"a", "\xC2\x80", "\xE0\xA0\x80", "\xF4\x8F\xBF\xBF"};
    static const char *const invalid[] = {
        "\x80",         "\xC1\xBF",         "\xE0\x9F\xBF",     "\xE2\x82",
        "\xED\xA0\x80", "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80", "\xFF",
    };
    for (size_t i = 0; i < RS_COUNT(valid); i++)
        assert_int_equal(rs_utf8_length(valid[i]), i + 1);
    for (size_t i = 0; i < RS_COUNT(invalid); i++)
        assert_int_equal(rs_utf8_length(invalid[i]), 0);
    assert_true(rs_is_utf8("a\xE2\x82\xACz"));
    assert_false(rs_is_utf8("a\xE2\x82z"));
}

static void test_printable_text_cannot_command_a_terminal(void **state) {
    scratch *s = *state;
    rs_text text = {.arena = &s->arena};
    rs_text_printable(&text, "\x1B[2J\n\x7F\xC2\x9B\xFF \xC3\xA9");
    assert_string_equal(rs_text_string(&text), "\\x1b[2J\\x0a\\x7f\\xc2\\x9b\\xff \xC3\xA9");
}

static void test_map(void **state) {
    scratch *s = *state;
    rs_map map = {0};
    const char *names[2048];
    assert_int_equal(rs_map_get(&map, "absent"), RS_NONE);
    for (size_t i = 0; i < RS_COUNT(names); i++) {
        assert_ok(rs_arena_printf(&names[i], &s->arena, &s->err, "layer.%zu", i), &s->err);
        assert_ok(rs_map_put(&map, names[i], i, &s->arena, &s->err), &s->err);
        assert_int_equal(rs_map_get(&map, "absent"), RS_NONE);
    }
    assert_ok(rs_map_put(&map, "layer.0", 7, &s->arena, &s->err), &s->err);
    assert_int_equal(map.count, RS_COUNT(names));
    for (size_t i = 0; i < RS_COUNT(names); i++)
        assert_int_equal(rs_map_get(&map, names[i]), i ? i : 7);
    assert_int_equal(rs_hash_name("foobar"), UINT64_C(0x85944171F73967E8)); /* FNV's own vector */
}

static void test_sizes(void **state) {
    (void)state;
    uint64_t result;
    assert_false(rs_add_u64(&result, UINT64_MAX, 1));
    assert_false(rs_mul_u64(&result, 4 * RS_GIB, 4 * RS_GIB));
    assert_int_equal(rs_divide_up(UINT64_MAX, 2), UINT64_C(1) << 63);
    assert_int_equal(rs_round_up(4097, 4096), 8192);
    assert_int_equal(rs_round_up(4096, 4096), 4096);
    assert_string_equal(rs_bytes_label(1023).text, "1023 B");
    assert_string_equal(rs_bytes_label(3 * RS_GIB / 2).text, "1.5 GiB");
}

static void test_shapes_stay_within_their_limits(void **state) {
    (void)state;
    rs_shape shape = {0};
    assert_int_equal(rs_shape_elements(&shape), 1);
    assert_string_equal(rs_shape_label(&shape).text, "[]");
    assert_true(rs_shape_push(&shape, 0));
    assert_true(rs_shape_push(&shape, RS_MAX_ELEMENTS));
    assert_false(rs_shape_push(&shape, 2));
    assert_false(rs_shape_push(&shape, UINT64_C(1) << 20)); /* the product wraps to 0 */
    assert_int_equal(rs_shape_elements(&shape), 0);
    assert_string_equal(rs_shape_label(&shape).text, "[0, 17592186044416]");
    while (shape.ndim < RS_MAX_DIMS)
        assert_true(rs_shape_push(&shape, 1));
    assert_false(rs_shape_push(&shape, 1));
    assert_true(rs_shape_equal(&(rs_shape){.ndim = 1, .dims = {6, 1}},
                               &(rs_shape){.ndim = 1, .dims = {6, 2}}));
    assert_false(rs_shape_equal(&(rs_shape){.ndim = 1, .dims = {6, 1}},
                                &(rs_shape){.ndim = 2, .dims = {6, 1}}));
}

static void test_each_spelling_names_one_dtype(void **state) {
    (void)state;
    for (rs_spelling spelling = 0; spelling < RS_SPELLING_COUNT; spelling++) {
        for (rs_dtype dtype = RS_BF16; dtype < RS_DTYPE_COUNT; dtype++) {
            const char *word = rs_dtype_spell(dtype, spelling);
            assert_int_equal(rs_dtype_parse(word, spelling), word ? dtype : RS_NO_DTYPE);
        }
    }
    assert_int_equal(rs_dtype_parse("none", RS_SPELL_SHORT), RS_NO_DTYPE);
}

static void test_errors_gather_context(void **state) {
    (void)state;
    rs_error err;
    assert_int_equal(rs_fail(&err, RS_EIO, "byte %d", 7), RS_EIO);
    assert_int_equal(rs_wrap(&err, "file %s", "a"), RS_EIO);
    assert_int_equal(rs_advise(&err, "; retry"), RS_EIO);
    assert_string_equal(err.message, "file a: byte 7; retry");
    assert_int_equal(rs_wrap(&err, "%5000s", "long"), RS_EIO);
    assert_int_equal(strlen(err.message), sizeof err.message - 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_arena_gives_zeroed_aligned_separate_memory),
        scratch_test(test_arena_refuses_sizes_that_overflow),
        scratch_test(test_arena_cleans_up_newest_first_and_once),
        scratch_test(test_arrays_keep_their_items_as_they_grow),
        scratch_test(test_text_grows),
        scratch_test(test_text_remembers_a_failure),
        cmocka_unit_test(test_utf8),
        scratch_test(test_printable_text_cannot_command_a_terminal),
        scratch_test(test_map),
        cmocka_unit_test(test_sizes),
        cmocka_unit_test(test_shapes_stay_within_their_limits),
        cmocka_unit_test(test_each_spelling_names_one_dtype),
        cmocka_unit_test(test_errors_gather_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
