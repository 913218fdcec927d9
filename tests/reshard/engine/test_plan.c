/* The planner alone: from a made-up state and some options to a plan. No tensor is touched. */
#include "support/scratch.h"

#include "engine/conversion.h"
#include "reshard/api/blank.h"
#include "reshard/api/command.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* A Llama of four layers, with four heads of which two are for keys and values. */
static rs_metadata *make_source(scratch *s) {
    rs_metadata *source = scratch_alloc(s, sizeof *source);
    rs_disk *disk;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_blank_state(source, TEST_DATA "/small-llama.json", NULL, disk, &s->arena, &s->err),
              &s->err);
    rs_run_state *run = &source->run;
    run->step = 10;
    run->learning_rate = run->epsilon = run->weight_decay = 0.125;
    run->beta1 = run->beta2 = 0.5;
    return source;
}

static void free_options(void *options) {
    rs_options_free(options);
}

/* `words` are names and values in turn, with "" as the value of a switch. */
static rs_conversion *prepare(scratch *s, const rs_metadata *source, const char *format,
                              const char *const *words) {
    rs_conversion *c = scratch_alloc(s, sizeof *c);
    rs_options *options;
    assert_ok(rs_options_new(&options, &s->err), &s->err);
    assert_ok(rs_arena_defer(&s->arena, free_options, options, &s->err), &s->err);
    for (; words && *words; words += 2)
        assert_ok(rs_options_set(options, words[0], words[1][0] ? words[1] : NULL, &s->err),
                  &s->err);
    *c = (rs_conversion){.source = source, .request = &options->request, .destination = "out"};
    assert_ok(rs_format_named(&c->format, format, &s->err), &s->err);
    return c;
}

static const rs_metadata *plan(scratch *s, const rs_metadata *source, const char *format,
                               const char *const *words) {
    rs_conversion *c = prepare(s, source, format, words);
    assert_ok(rs_conversion_plan(c, &s->arena, &s->err), &s->err);
    return &c->target.metadata;
}

static rs_status try_plan(scratch *s, const char *format, const char *const *words) {
    return rs_conversion_plan(prepare(s, make_source(s), format, words), &s->arena, &s->err);
}

/* ---- Data goes one way. ---- */

static rs_text snapshot_of(const rs_plan *target) {
    const rs_metadata *metadata = &target->metadata;
    const rs_layout *layout = &metadata->layout;
    rs_text bytes = {.arena = metadata->arena};
    rs_text_append(&bytes, layout, sizeof *layout);
    rs_text_append(&bytes, &metadata->model, sizeof metadata->model);
    rs_text_append(&bytes, &metadata->run, sizeof metadata->run);
    rs_text_append(&bytes, target->request, sizeof *target->request);
    RS_EACH (shard, layout->shards)
        rs_text_append(&bytes, shard, sizeof *shard);
    RS_EACH (range, layout->flat_ranges)
        rs_text_append(&bytes, range, sizeof *range);
    RS_EACH (param, metadata->model.params)
        rs_text_append(&bytes, param, sizeof *param);
    return bytes;
}

static rs_status plan_files_watched(rs_plan *target, rs_error *err) {
    const rs_format *real;
    RS_TRY(rs_format_named(&real, target->format->name, err));
    rs_text before = snapshot_of(target);
    RS_TRY(real->plan_files(target, err));
    rs_text after = snapshot_of(target);
    if (before.size != after.size || memcmp(before.bytes, after.bytes, before.size) != 0)
        return rs_fail(err, RS_EUSAGE, "%s changes its layout as it plans its files", real->name);
    return RS_OK;
}

static void test_no_format_changes_its_layout_for_its_files(void **state) {
    scratch *s = *state;
    for (const rs_format *const *format = rs_formats; *format; format++) {
        unsigned kinds = (*format)->parallelism | (*format)->cut_by_loader;
        rs_format watched = **format;
        watched.plan_files = plan_files_watched;
        if (watched.encoder && !watched.encoder->begin)
            continue; /* built without its library */
        if (rs_same(watched.name, "verl") || rs_same(watched.name, "peft"))
            continue; /* they need a save of the job, and adapters */
        rs_conversion *c = prepare(s, make_source(s), watched.name,
                                   WORDS("tp", kinds & RS_HAS_TP ? "2" : "1", "sharding",
                                         kinds & RS_HAS_SHARDING ? "3" : "1"));
        c->format = &watched;
        assert_ok(rs_conversion_plan(c, &s->arena, &s->err), &s->err);
        assert_true(c->target.file_plans.count > 0);
    }
}

/* ---- The topology. ---- */

static void test_degrees_are_asked_for_or_inherited(void **state) {
    scratch *s = *state;
    const rs_metadata *first =
        plan(s, make_source(s), "native",
             WORDS("tp", "2", "pp", "2", "vpp", "2", "sharding", "3", "strategy", "v2"));
    const rs_topology *t = &plan(s, first, "native", WORDS("pp", "4"))->layout.topology;
    assert_int_equal(t->tp, 2);
    assert_int_equal(t->pp, 4);
    assert_int_equal(t->vpp, 1); /* four layers make no eight chunks */
    assert_int_equal(t->sharding, 3);
    assert_int_equal(t->strategy, RS_V2);
    t = &plan(s, first, "native", WORDS("weights-only", ""))->layout.topology;
    assert_int_equal(t->vpp, 2);
    assert_int_equal(t->sharding, 1);
}

static void test_impossible_degrees_are_refused(void **state) {
    scratch *s = *state;
    assert_refused(try_plan(s, "native", WORDS("tp", "3")), &s->err, RS_EUSAGE, "tp can be 1, 2");
    assert_refused(try_plan(s, "dcp", WORDS("tp", "2")), &s->err, RS_EUSAGE, "--tp does not apply");
}

static void test_each_framework_has_its_own_words(void **state) {
    static const char *const cases[][3] = {
        {"deepspeed", "zero1", "deepspeed, sharding 2 (ZeRO-1)"},
        {"deepspeed", "zero-2", "deepspeed, sharding 2 (ZeRO-2)"},
        {"deepspeed", "ZeRO-3", "deepspeed, sharding 2 (ZeRO-3)"},
        {"deepspeed", "stage3", "deepspeed, sharding 2 (ZeRO-3)"},
        {"dcp", "fsdp", "dcp, sharding 2 (FSDP)"},
        {"paddle", "FSDP", "paddle, sharding 2 (stage3)"},
        {"megatron", "v1", "megatron, one rank (distributed optimizer)"},
    };
    scratch *s = *state;
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const rs_metadata *target =
            plan(s, make_source(s), cases[i][0], WORDS("sharding", "2", "strategy", cases[i][1]));
        assert_string_equal(rs_metadata_label(target).text, cases[i][2]);
    }
}

/* ---- What belongs to a format. ---- */

static void test_option_of_another_format_is_refused(void **state) {
    scratch *s = *state;
    assert_refused(try_plan(s, "hf", WORDS("roots", "a,b")), &s->err, RS_EUSAGE,
                   "--roots does not apply to format hf; it is an option of dcp");
    assert_refused(try_plan(s, "native", WORDS("plain", "")), &s->err, RS_EUSAGE,
                   "--plain does not");
    assert_refused(try_plan(s, "dcp", WORDS("max-shard-size", "1MB")), &s->err, RS_EUSAGE,
                   "an option of paddle-unified, torch, hf");
    assert_ok(try_plan(s, "paddle-unified", WORDS("max-shard-size", "1MB")), &s->err);
}

static void test_native_carries_a_frameworks_switches(void **state) {
    scratch *s = *state;
    const rs_metadata *job =
        plan(s, make_source(s), "paddle", WORDS("tp", "2", "sequence-parallel", ""));
    const rs_metadata *back = plan(s, plan(s, job, "native", NULL), "paddle", NULL);
    assert_true(rs_variant_has(&back->layout.variant, "sequence_parallel"));
    assert_string_equal(back->layout.shards.items[1].runtime_name,
                        "column_sequence_parallel_linear_0.w_0");
}

static void test_beta_powers_follow_the_optimizers_step(void **state) {
    scratch *s = *state;
    rs_metadata *source = make_source(s);
    source->run.optimizer_step = 2;
    const rs_metadata *target = plan(s, source, "paddle", NULL);
    float power;
    memcpy(&power, &target->model.params.items[0].slots[RS_BETA1_POW].bits, sizeof power);
    assert_true(power == 0.125F);
    assert_int_equal(json_object_get_int(rs_json_get(target->run.scheduler, "last_epoch")), 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_no_format_changes_its_layout_for_its_files),
        scratch_test(test_degrees_are_asked_for_or_inherited),
        scratch_test(test_impossible_degrees_are_refused),
        scratch_test(test_each_framework_has_its_own_words),
        scratch_test(test_option_of_another_format_is_refused),
        scratch_test(test_native_carries_a_frameworks_switches),
        scratch_test(test_beta_powers_follow_the_optimizers_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
