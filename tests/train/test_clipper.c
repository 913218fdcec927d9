/* Adaptive clipping on given norms. */
#include "clipping.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static const rs_train_options paddles = {
    .adaptive_clip = true, .clip = 1, .clip_start = 1, .clip_ratio = 1.04, .clip_beta = 0.99};

typedef struct fixture {
    rs_arena arena;
    rs_param param;
    rs_model model;
    rs_clipper clipper;
    rs_error err;
} fixture;

static void set_up(fixture *f) {
    *f = (fixture){.param.name = "w"};
    f->model.params.items = &f->param;
    f->model.params.count = 1;
    assert_int_equal(rs_clipper_init(&f->clipper, &f->model, &paddles, &f->arena, &f->err), RS_OK);
}

static void assert_clips(fixture *f, double norm, double clipped, double mean) {
    rs_clipper_decide(&f->clipper, &(rs_norms){.of_params = &norm, .global = norm});
    assert_true(fabs(f->clipper.factors[0] * norm - clipped) < 1e-6);
    assert_true(fabs(f->clipper.history.means[0] - mean) < 1e-12);
}

static void test_a_spike_is_clipped_to_the_mean(void **state) {
    (void)state;
    fixture f;
    set_up(&f);
    assert_clips(&f, 0.5, 0.5, 0.5);
    assert_clips(&f, 0.4, 0.4, 0.4);
    assert_clips(&f, 10, 0.416, 0.40016);
    assert_int_equal(f.clipper.history.clips[0], 1);
    rs_arena_free(&f.arena);
}

static void test_a_step_without_a_gradient_is_passed_over(void **state) {
    (void)state;
    fixture f;
    set_up(&f);
    assert_clips(&f, 3, 1, 3);
    assert_clips(&f, 0, 0, 3);
    assert_clips(&f, 2, 2, 2.99);
    rs_arena_free(&f.arena);
}

static void test_a_damaged_history_is_refused(void **state) {
    (void)state;
    static const char *const entries[] = {
        "\"v\": {\"norm_value\": 1, \"clip_times\": 0}",
        "\"w\": {\"norm_value\": \"1\", \"clip_times\": 0}",
        "\"w\": {\"norm_value\": -1, \"clip_times\": 0}",
        "\"w\": {\"norm_value\": 1}",
    };
    for (size_t i = 0; i < RS_COUNT(entries); i++) {
        fixture f;
        rs_train_options options = paddles;
        const char *text;
        json_object *run;
        set_up(&f);
        assert_int_equal(rs_arena_printf(&text, &f.arena, &f.err,
                                         "{\"clip-history\": {\"steps\": 2, \"parameters\": {%s}}}",
                                         entries[i]),
                         RS_OK);
        assert_int_equal(rs_json_parse(&run, text, strlen(text), &f.arena, &f.err), RS_OK);
        assert_int_equal(rs_clipper_resume(&f.clipper, &options, run, &f.arena, &f.err),
                         i == 0 ? RS_EUNSUPPORTED : RS_ECORRUPT);
        options.fresh_clip = true;
        assert_int_equal(rs_clipper_resume(&f.clipper, &options, run, &f.arena, &f.err), RS_OK);
        rs_arena_free(&f.arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_spike_is_clipped_to_the_mean),
        cmocka_unit_test(test_a_step_without_a_gradient_is_passed_over),
        cmocka_unit_test(test_a_damaged_history_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
