/* What happens in each phase of a step: the life of gradients, and the timers. */
#include "trainers.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define DELAY_SECONDS 1000

static rs_device original;
static uint64_t live_bytes; /* of what comes and goes within a step */
static uint64_t bytes_at_update;
static int forwards;
static _Atomic time_t skipped_seconds;

/* Takes the place of the C library's, so that a delay is far above any noise, and takes no time. */
int skipping_clock(clockid_t clock, struct timespec *now) __asm__("clock_gettime");

int skipping_clock(clockid_t clock, struct timespec *now) {
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    now->tv_sec += clock == CLOCK_MONOTONIC ? skipped_seconds : 0;
    return result;
}

typedef struct block {
    void *memory;
    uint64_t bytes;
} block;

/* All ones are NaN. */
static void poison(void *resource) {
    const block *b = resource;
    memset(b->memory, 0xFF, b->bytes);
    live_bytes -= b->bytes;
}

static rs_status counting_allocate(void **out, rs_device *device, uint64_t bytes, rs_arena *arena,
                                   rs_error *err) {
    block *b;
    RS_NEW(b, 1, arena, err);
    RS_TRY(original.allocate_briefly(out, device, bytes, arena, err));
    *b = (block){.memory = memset(*out, 0xFF, bytes), .bytes = bytes};
    live_bytes += bytes;
    return rs_arena_defer(arena, poison, b, err);
}

static void checking_embed(rs_device *device, rs_matrix out, rs_matrix table, rs_tokens tokens) {
    assert_int_equal(live_bytes, 0);
    forwards++;
    original.embed(device, out, table, tokens);
}

static void noting_adamw(rs_device *device, const rs_adamw *op) {
    bytes_at_update = live_bytes;
    original.adamw(device, op);
}

static void test_released_gradients_live_from_backward_to_update(void **state) {
    scratch *s = *state;
    rs_train_context *keeping = prepare(s, "keeping", NULL);
    run_to_the_end(s, keeping);
    rs_train_context *releasing = prepare(s, "releasing", "--release-grads");
    original = *releasing->device;
    releasing->device->allocate_briefly = counting_allocate;
    releasing->device->embed = checking_embed;
    releasing->device->adamw = noting_adamw;
    run_to_the_end(s, releasing);
    assert_int_equal(forwards, 3);
    assert_int_equal(bytes_at_update, keeping->state.bytes[RS_FOR_GRADIENTS]);
    assert_int_equal(live_bytes, 0);
    assert_string_equal(contents(s, "releasing", "/checkpoint-3/reshard.json"),
                        contents(s, "keeping", "/checkpoint-3/reshard.json"));
}

static void delayed_embed(rs_device *device, rs_matrix out, rs_matrix table, rs_tokens tokens) {
    if (++forwards == 2)
        skipped_seconds += DELAY_SECONDS;
    original.embed(device, out, table, tokens);
}

static void test_a_delay_shows_in_its_timer_and_step_alone(void **state) {
    static const char *const timers[] = {"forward_step", "forward-backward", "backward_step",
                                         "read-data",    "all-reduce",       "optimizer-step"};
    scratch *s = *state;
    rs_train_context *trainer = prepare(s, "timed", "--timers");
    original = *trainer->device;
    trainer->device->embed = delayed_embed;
    forwards = 0;
    run_to_the_end(s, trainer);
    const char *line = contents(s, "timed", "/timers.jsonl");
    for (int step = 1; step <= 3; step++, line += strcspn(line, "\n") + 1) {
        json_object *record;
        assert_ok(rs_json_parse(&record, line, strcspn(line, "\n"), &s->arena, &s->err), &s->err);
        for (size_t i = 0; i < RS_COUNT(timers); i++) {
            require(rs_json_get(record, timers[i]), "%s is missing", timers[i]);
            double milliseconds = json_object_get_double(rs_json_get(record, timers[i]));
            assert_int_equal((int)(milliseconds / 1e3 / DELAY_SECONDS), step == 2 && i < 2);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_released_gradients_live_from_backward_to_update),
        scratch_test(test_a_delay_shows_in_its_timer_and_step_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
