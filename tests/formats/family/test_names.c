#include "support/scratch.h"

#include "family/names.h"

static void test_finding(void **state) {
    static const struct {
        const char *name;
        const char *pattern;
        rs_anchor anchor;
        const char *matched_on; /* the name from the match's start, or NULL for no match */
        size_t length;
        uint32_t number;
    } cases[] = {
        {"vision_model.model.w", "model.", RS_AT_COMPONENT, "model.w", 6, 0},
        {"vision_model.w", "model.", RS_AT_COMPONENT, NULL, 0, 0},
        {"vision_model.w", "model.", RS_AT_ANY_BYTE, "model.w", 6, 0},
        {"a.model.w", "model.", RS_AT_START, NULL, 0, 0},
        {"weight.norm_weight", "weight", RS_AT_END, "weight", 6, 0},
        {"a.weight_scale", "weight", RS_AT_END, NULL, 0, 0},
        {"layers.x.layers.12.w", "layers.{layer}.", RS_AT_COMPONENT, "layers.12.w", 10, 12},
        {"layers..w", "layers.{layer}.", RS_AT_START, NULL, 0, 0},
        {"a[1].b[23]", "[{expert}]", RS_AT_END, "[23]", 4, 23},
        {"l.99999999999999999999999", "l.{layer}", RS_AT_START, "l.99999999999999999999999", 25,
         UINT32_MAX},
        {"q.lora_A.default.weight", "lora_A.{*}.", RS_AT_COMPONENT, "lora_A.default.weight", 15, 0},
        {"q.lora_A.weight", "lora_A.{*}.", RS_AT_COMPONENT, NULL, 0, 0},
        {"a{b", "a{", RS_AT_START, "a{b", 2, 0},
        {"", "a", RS_AT_ANY_BYTE, NULL, 0, 0},
    };
    (void)state;
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        rs_name_match match;
        bool is_found = rs_name_find(&match, cases[i].name, cases[i].pattern, cases[i].anchor);
        require(is_found == (cases[i].matched_on != NULL), "case %zu", i);
        if (!is_found)
            continue;
        assert_string_equal(cases[i].name + match.begin, cases[i].matched_on);
        assert_int_equal(match.end - match.begin, cases[i].length);
        assert_int_equal(match.number, cases[i].number);
    }
}

static void test_rewriting(void **state) {
    static const char *const cases[][4] = {
        {"model.layers.7.w", "layers.{layer}.", "h{layer}.", "model.h7.w"},
        {"model.layers.7.w", "layers.{layer}.", "layers.", "model.layers.w"},
        {"m.m.w", "m.", "", "m.w"},
        {"model.w", "other.", "x.", "model.w"},
    };
    scratch *s = *state;
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const char *name = cases[i][0];
        assert_ok(
            rs_name_rewrite(&name, cases[i][1], RS_AT_COMPONENT, cases[i][2], &s->arena, &s->err),
            &s->err);
        assert_string_equal(name, cases[i][3]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_finding),
        scratch_test(test_rewriting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
