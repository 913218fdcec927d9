/* Pipeline schedules, their checker, and the ramp of the batch. */
#include "batch.h"
#include "pipeline/schedule.h"
#include "support/scratch.h"

static rs_schedule *build(scratch *s, rs_pipeline p) {
    rs_schedule *stages = scratch_alloc(s, p.stages * sizeof *stages);
    for (int stage = 0; stage < p.stages; stage++)
        assert_ok(rs_schedule_build(&stages[stage], p, stage, &s->arena, &s->err), &s->err);
    return stages;
}

static rs_status check(scratch *s, const rs_schedule *stages, rs_pipeline p, bool is_batched) {
    return rs_schedule_check(stages, p, is_batched, &s->arena, &s->err);
}

static const char *passes(scratch *s, rs_pipeline p, int stage) {
    rs_text text = {.arena = &s->arena};
    const rs_schedule *schedule = &build(s, p)[stage];
    RS_EACH (op, schedule->ops)
        if (!rs_is_transfer(op->action))
            rs_text_printf(&text, "%s%c%d%c", text.size ? " " : "",
                           op->action == RS_FORWARD ? 'F' : 'B', op->micro_batch, 'a' + op->chunk);
    return rs_text_string(&text);
}

static void test_the_order_of_passes_is_paddles(void **state) {
    assert_string_equal(
        passes(*state, (rs_pipeline){.stages = 3, .chunks = 2, .micro_batches = 7}, 0),
        "F0a F1a F2a F3a F0b F1b F2b F3b F4a B0b F5a B1b F6a B2b F4b B3b F5b B0a "
        "F6b B1a B2a B3a B4b B5b B6b B4a B5a B6a");
    assert_string_equal(
        passes(*state, (rs_pipeline){.stages = 2, .chunks = 2, .micro_batches = 3}, 1),
        "F0a F1a F2a F0b F1b F2b B0b B1b B2b B0a B1a B2a");
    assert_string_equal(
        passes(*state, (rs_pipeline){.stages = 4, .chunks = 1, .micro_batches = 4}, 1),
        "F0a F1a F2a B0a F3a B1a B2a B3a");
    assert_string_equal(
        passes(*state, (rs_pipeline){.stages = 1, .chunks = 1, .micro_batches = 2}, 0),
        "F0a B0a F1a B1a");
}

/* Paddle's number of forwards before a stage begins to alternate. */
static int warm_up(rs_pipeline p, int stage) {
    int all = p.micro_batches * p.chunks;
    int group = p.stages + p.micro_batches % p.stages;
    if (p.chunks == 1)
        return (int)rs_min(p.stages - stage - 1, all);
    if (p.micro_batches < 2 * p.stages)
        return all;
    return (int)rs_min(2 * (p.stages - stage - 1) + (p.chunks - 1) * group, all);
}

static void check_alternation(const rs_schedule *schedule, rs_pipeline p, int stage) {
    int all = p.micro_batches * p.chunks;
    int forwards = 0;
    int backwards = 0;
    RS_EACH (op, schedule->ops) {
        forwards += op->action == RS_FORWARD;
        if (op->action == RS_BACKWARD)
            assert_int_equal(forwards, rs_min(warm_up(p, stage) + ++backwards, all));
    }
    if (p.chunks == 1)
        assert_int_equal(schedule->activations[0], rs_min(p.stages - stage, p.micro_batches));
}

/* A buffer is in use from the exchange that first names it through the one that last does. */
static bool is_shared(const rs_schedule *schedule, const rs_op *op, bool of_gradient) {
    const rs_op *begin = op;
    const rs_op *end = schedule->ops.items + schedule->ops.count;
    while (begin > schedule->ops.items && begin[-1].joins_next)
        begin--;
    bool has_seen_other = false;
    for (const rs_op *at = begin; at < end; at++) {
        bool uses = of_gradient ? at->action >= RS_RECEIVE_BACKWARD && at->gradient == op->gradient
                                : at->action <= RS_BACKWARD && at->chunk == op->chunk &&
                                      at->activations == op->activations;
        bool is_own = at->chunk == op->chunk && at->micro_batch == op->micro_batch;
        if (uses && is_own && has_seen_other)
            return true;
        has_seen_other |= uses && !is_own;
    }
    return false;
}

static void check_buffers(const rs_schedule *schedule) {
    RS_EACH (op, schedule->ops) {
        assert_true(op->activations < schedule->activations[op->chunk]);
        assert_true(op->gradient < schedule->gradients);
        assert_false(op->action <= RS_BACKWARD && is_shared(schedule, op, false));
        assert_false(op->action >= RS_RECEIVE_BACKWARD && is_shared(schedule, op, true));
    }
}

static void check_pipeline(scratch *s, rs_pipeline p) {
    rs_schedule refused;
    if (p.chunks > 1 && p.micro_batches < p.stages) {
        assert_refused(rs_schedule_build(&refused, p, 0, &s->arena, &s->err), &s->err, RS_EUSAGE,
                       "needs at least");
        return;
    }
    const rs_schedule *stages = build(s, p);
    assert_ok(check(s, stages, p, true), &s->err);
    assert_ok(check(s, stages, p, false), &s->err);
    for (int stage = 0; stage < p.stages; stage++)
        check_alternation(&stages[stage], p, stage);
    check_buffers(&stages[0]);
    check_buffers(&stages[1]);
    check_buffers(&stages[p.stages - 1]);
}

static void test_every_schedule_completes(void **state) {
    (void)state;
    for (int stages = 2; stages <= 8; stages++) {
        for (int chunks = 1; chunks <= 4; chunks++) {
            for (int count = 1; count <= 4 * stages + 1; count++) {
                scratch s = {0};
                check_pipeline(
                    &s, (rs_pipeline){.stages = stages, .chunks = chunks, .micro_batches = count});
                rs_arena_free(&s.arena);
            }
        }
    }
}

static void swap(rs_op *a, rs_op *b) {
    rs_op first = *a;
    *a = *b;
    *b = first;
    b->joins_next = a->joins_next;
    a->joins_next = first.joins_next;
}

static void test_one_order_for_all_stages_deadlocks_unless_batched(void **state) {
    scratch *s = *state;
    for (int count = 2; count <= 5; count++) {
        rs_pipeline p = {.stages = count, .chunks = 2, .micro_batches = 2 * count + 1};
        rs_schedule *stages = build(s, p);
        for (int stage = 1; stage < p.stages; stage += 2)
            RS_EACH (op, stages[stage].ops)
                if (op->joins_next && !rs_is_send(op->action) && op[1].action == op->action + 2)
                    swap(op, op + 1);
        assert_ok(check(s, stages, p, true), &s->err);
        assert_refused(check(s, stages, p, false), &s->err, RS_EUNSUPPORTED, "wait for ever");
    }
}

static rs_op *find(const rs_schedule *schedule, rs_action action, int micro_batch) {
    rs_op *op = schedule->ops.items;
    while (op->action != action || op->micro_batch != micro_batch)
        op++;
    return op;
}

static void test_the_checker_finds_wrong_schedules(void **state) {
    scratch *s = *state;
    rs_pipeline p = {.stages = 3, .chunks = 1, .micro_batches = 4};
    rs_schedule *stages = build(s, p);
    find(&stages[1], RS_RECEIVE_FORWARD, 1)->micro_batch = 2;
    assert_refused(check(s, stages, p, true), &s->err, RS_EUNSUPPORTED, "meets another receive");
    stages = build(s, p);
    swap(find(&stages[2], RS_FORWARD, 1), find(&stages[2], RS_BACKWARD, 1));
    assert_refused(check(s, stages, p, true), &s->err, RS_EUNSUPPORTED, "is out of turn");
    stages = build(s, p);
    stages[0].ops.count--;
    assert_refused(check(s, stages, p, true), &s->err, RS_EUNSUPPORTED,
                   "backward_step of micro-batch 3 in chunk 0 of stage 0 is missing");
}

static void check_ramp(const rs_train_options *o) {
    int64_t samples = 0;
    for (int64_t step = 0; step < o->ramp_steps + 3; step++) {
        int64_t size = rs_batch_size(o, step);
        int64_t next = step;
        while (next <= o->ramp_steps && rs_batch_size(o, next) == size)
            next++;
        assert_int_equal(rs_next_larger_batch(o, step), next > o->ramp_steps ? INT64_MAX : next);
        assert_int_equal(rs_samples_before(o, step), samples);
        samples += size;
    }
}

static void test_the_batch_rises_by_units(void **state) {
    (void)state;
    static const int64_t sizes[] = {8, 12, 12, 16, 20, 20, 22, 22};
    rs_train_options o = {.ramp_from = 8, .global_batch = 22, .ramp_steps = 6, .ramp_unit = 4};
    for (size_t step = 0; step < RS_COUNT(sizes); step++)
        assert_int_equal(rs_batch_size(&o, (int64_t)step), sizes[step]);
    for (o.ramp_from = 1; o.ramp_from <= o.global_batch; o.ramp_from += 3)
        for (o.ramp_steps = 1; o.ramp_steps < 40; o.ramp_steps += 3)
            for (o.ramp_unit = 1; o.ramp_unit < 30; o.ramp_unit *= 3)
                check_ramp(&o);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_the_order_of_passes_is_paddles),
        cmocka_unit_test(test_every_schedule_completes),
        scratch_test(test_one_order_for_all_stages_deadlocks_unless_batched),
        scratch_test(test_the_checker_finds_wrong_schedules),
        cmocka_unit_test(test_the_batch_rises_by_units),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
