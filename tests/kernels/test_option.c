#include "base/usage.h"
#include "support/scratch.h"

typedef struct first_values {
    int degree;
    bool shuffles;
    uint64_t bytes;
    rs_indices layers;
} first_values;

typedef struct second_values {
    int64_t degree;
    int mode;
} second_values;

static const rs_option first_table[] = {
    // clang-format off
    {.section = "A", .name = "degree", .value = "N", .help = "ranks", .keys = "n_ranks world_size",
     .parse = rs_parse_int, .offset = offsetof(first_values, degree), .low = 1, .high = 8},
    {.section = "B", .name = "shuffle", .help = "mix", .is_negatable = true, .default_value = "true",
     .parse = rs_parse_switch, .offset = offsetof(first_values, shuffles)},
    {.name = "size", .value = "SIZE", .help = "bytes",
     .parse = rs_parse_size, .offset = offsetof(first_values, bytes)},
    {.name = "layers", .value = "A,B", .help = "counts",
     .parse = rs_parse_indices, .offset = offsetof(first_values, layers)},
    {0},
};

static const rs_option second_table[] = {
    {.section = "A", .name = "degree", .value = "N", .help = "ranks",
     .parse = rs_parse_int64, .offset = offsetof(second_values, degree)},
    {.name = "mode", .value = "fast|faster", .help = "pace",
     .parse = rs_parse_word, .offset = offsetof(second_values, mode)},
    {0},
    // clang-format on
};

static rs_option_list joined(first_values *first, second_values *second) {
    rs_option_list list = {0};
    rs_option_list_add(&list, first_table, 0, first);
    rs_option_list_add(&list, second_table, 0, second);
    return list;
}

static void test_each_table_fills_its_own_struct(void **state) {
    scratch *s = *state;
    first_values first = {0};
    second_values second = {0};
    rs_option_list list = joined(&first, &second);
    static const char *const good[][2] = {
        {"degree", "8"}, {"mode", "faster"}, {"size", "1.5KB"}, {"layers", "4,0,3"}};
    static const char *const bad[][2] = {{"degree", "9"},  {"degree", "0"},   {"degree", "-1"},
                                         {"degree", "2x"}, {"mode", "fas"},   {"mode", ""},
                                         {"size", "nan"},  {"size", "1KiBs"}, {"layers", "4,"},
                                         {"layers", "4;"}, {"shuffle", "y"},  {"absent", "1"}};
    for (size_t i = 0; i < RS_COUNT(good); i++)
        assert_ok(rs_option_list_set(&list, good[i][0], good[i][1], &s->arena, &s->err), &s->err);
    for (size_t i = 0; i < RS_COUNT(bad); i++)
        assert_refused(rs_option_list_set(&list, bad[i][0], bad[i][1], &s->arena, &s->err), &s->err,
                       RS_EUSAGE, bad[i][0]);
    assert_int_equal(first.degree, 8);
    assert_int_equal(second.degree, 8);
    assert_int_equal(second.mode, 1);
    assert_int_equal(first.bytes, 1500);
    assert_int_equal(first.layers.count, 3);
    assert_int_equal(first.layers.items[2], 3);
}

/* The arguments as "name=text", or the error. */
static const char *scan(scratch *s, const char *line) {
    char *argv[16] = {"program"};
    int argc = 1;
    rs_text words = {.arena = &s->arena};
    rs_text_printf(&words, "%s", line);
    while (words.bytes)
        argv[argc++] = strsep(&words.bytes, " ");
    rs_option_list list = joined(NULL, NULL);
    rs_arguments arguments;
    if (rs_option_scan(&arguments, &list, "program", argc, argv, &s->arena, &s->err) != RS_OK)
        return s->err.message;
    rs_text text = {.arena = &s->arena};
    RS_EACH (argument, arguments)
        rs_text_printf(&text, "%s=%s ", argument->option ? argument->option->name : "",
                       argument->text ? argument->text : "");
    return rs_text_string(&text);
}

static void test_command_lines(void **state) {
    static const char *const cases[][2] = {
        {"a --degree -1 --shuffle b --size=--x", "=a degree=-1 shuffle= =b size=--x "},
        {"--no-shuffle --shuffle=0 -- --mode", "shuffle=false shuffle=0 =--mode "},
        {"--deg 2", "unknown option '--deg'; did you mean --degree?"},
        {"--no-shuf", "unknown option '--no-shuf'; see program --help"},
        {"--world_size=2", "unknown option '--world_size=2'; did you mean --degree?"},
        {"a -size 2", "unknown option '-size'; did you mean --size?"},
        {"--size", "--size needs a value: SIZE"},
        {"--size --shuffle", "--size needs a value: SIZE"},
    };
    for (size_t i = 0; i < RS_COUNT(cases); i++)
        assert_string_equal(scan(*state, cases[i][0]), cases[i][1]);
}

static void test_joined_tables_are_printed_by_section(void **state) {
    scratch *s = *state;
    rs_usage program = {.name = "p", .operands = "", .summary = "", .options = joined(NULL, NULL)};
    rs_text text = {.arena = &s->arena};
    assert_ok(rs_usage_generate(&text, &program, "markdown", "1", &s->err), &s->err);
    assert_non_null(strstr(text.bytes, "## A\n\n- `--degree N`: ranks [`n_ranks`, `world_size`]\n"
                                       "- `--mode fast|faster`: pace\n\n## B\n"));
    assert_non_null(strstr(text.bytes, "- `--[no-]shuffle`: mix (default: on)\n"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_each_table_fills_its_own_struct),
        scratch_test(test_command_lines),
        scratch_test(test_joined_tables_are_printed_by_section),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
