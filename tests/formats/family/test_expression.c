#include "support/scratch.h"

#include "family/expression.h"

static rs_scope make_scope(scratch *s) {
    static const char text[] =
        "{\"config\": {\"hidden\": 24, \"heads\": \"4\", \"none\": null, \"yes\": true, \"act\": "
        "\"silu\", \"skip\": [1, 3], \"text\": {\"layers\": 7}, \"eps\": 1e-6},"
        "\"family\": {\"size\": \"config.hidden / config.heads\", \"word\": \"'family'\", "
        "\"loop\": \"loop + 1\"},"
        "\"dialect\": {\"word\": \"'dialect'\"}}";
    json_object *json;
    assert_ok(rs_json_parse(&json, text, strlen(text), &s->arena, &s->err), &s->err);
    return (rs_scope){
        .config = rs_json_get(json, "config"),
        .definitions = {rs_json_get(json, "dialect"), rs_json_get(json, "family")},
        .topology = &rs_single_rank,
        .layer = 3,
        .arena = &s->arena,
    };
}

static void test_values(void **state) {
    static const char *const cases[][2] = {
        {"a.{layer}.b", "a.3.b"},
        {"{config.skip[1]} {config.skip[2] ?? 0} {config.act[layer]} {config['text'].layers}",
         "3 0 u 7"},
        {"{primes(20, 3)} {primes(0, 2)} {primes(7, 0)} {primes(1, 9999) ?? -1}", "83 5 0 -1"},
        {"{index(config.skip, config.skip[1])} {index(config.skip, 'x') ?? -1}", "1 -1"},
        {"{count(config.skip, config.skip[1], 1)} {count(config.skip, config.skip[1], 9)}", "0 1"},
        {"{len(config.skip)} {len(config.act)} {min(3, 2)} {max(layer, 2)}", "2 4 2 3"},
        {"{'il' in config.act}{'li' in config.act} {2500000 * config.eps}", "10 2"},
        {"{1 + 2 * 3 - 4} {(1 + 2) * 3} {7 / 2} {7 % 4} {2 - 3 - 4} {-1}", "3 9 3 3 -5 -1"},
        {"{size} {config.text.layers} {config.act} {word}", "6 7 silu dialect"},
        {"{config.absent ?? 5} {config.none ?? 6} {config.hidden ?? 1 / 0}", "5 6 24"},
        {"{config.absent * 2 ?? 9} {!config.absent} {!!config.yes}", "9 1 1"},
        {"{1 < 2}{2 <= 2}{2 > 2}{2 >= 3}{1 == 1}{1 != 1}{config.act == 'silu'}", "1100101"},
        {"{layer in config.skip}{2 in config.skip}{2 in config.absent}", "100"},
        {"{null ?? 4}{config.eps == config.eps}{config.eps == config.skip}", "410"},
        {"{0 || 1 && 0}{tp > 1 ? 'a' : pp > 1 ? 'b' : 'c'}", "0c"},
    };
    scratch *s = *state;
    rs_scope scope = make_scope(s);
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const char *text;
        assert_ok(rs_expand(&text, &scope, cases[i][0], &s->err), &s->err);
        assert_string_equal(text, cases[i][1]);
    }
}

static void test_mistakes(void **state) {
    static const char *const cases[][2] = {
        {"{hidden}", "config.hidden"},
        {"{config.width + 1}", "needs width"},
        {"{config.eps + 2}", "whole number"},
        {"{1 / 0}", "divisor"},
        {"{4611686018427387904 * 2}", "64 bits"},
        {"{99999999999999999999}", "too large"},
        {"{loop}", "defined by itself"},
        {"{(1}", "expected ')'"},
        {"{1 +}", "expected a name"},
        {"{1", "expected '}'"},
        {"{'a}", "expected '''"},
    };
    scratch *s = *state;
    rs_scope scope = make_scope(s);
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const char *text;
        assert_refused(rs_expand(&text, &scope, cases[i][0], &s->err), &s->err, RS_EUSAGE,
                       cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_values), scratch_test(test_mistakes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
