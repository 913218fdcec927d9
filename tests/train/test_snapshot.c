/* Saves from a device whose copies are slower than a step, and loads into one that is not the host.
 */
#include "checkpoint/load.h"
#include "trainers.h"

#include <unistd.h>

static rs_status slow_snapshot(rs_device *device, void *host, const void *src, uint64_t bytes,
                               rs_error *err) {
    (void)err;
    (void)device;
    usleep(1000);
    memcpy(host, src, bytes);
    return RS_OK;
}

/* A manifest holds the run state, and a checksum of every byte. */
static void test_the_update_waits_for_a_slow_snapshot(void **state) {
    static const char *const manifests[] = {"/checkpoint-1/reshard.json",
                                            "/checkpoint-2/reshard.json"};
    scratch *s = *state;
    run_to_the_end(s, prepare(s, "waiting", "--sync-save"));
    rs_train_context *trainer = prepare(s, "slow", NULL);
    trainer->state.device->snapshot = slow_snapshot;
    run_to_the_end(s, trainer);
    for (size_t i = 0; i < RS_COUNT(manifests); i++)
        require(rs_same(contents(s, "slow", manifests[i]), contents(s, "waiting", manifests[i])),
                "%s differs", manifests[i]);
}

static void test_a_load_can_go_through_pinned_memory(void **state) {
    scratch *s = *state;
    rs_train_context *saved = prepare(s, "saved", NULL);
    rs_train_context *fresh = prepare(s, "fresh", NULL);
    rs_start start;
    uint64_t bytes;
    rs_disk *disk;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    run_to_the_end(s, saved);
    fresh->state.device->is_host = false;
    fresh->options->resume = saved->options->output;
    assert_ok(rs_start_find(&start, fresh->options, rs_group_alone(), disk, &s->arena, &s->err),
              &s->err);
    assert_ok(rs_start_load(&bytes, &start, &fresh->state, &fresh->model, true, rs_group_alone(),
                            &s->arena, &s->err),
              &s->err);
    RS_EACH (tensor, fresh->state.tensors) {
        const rs_tensor *expected = rs_find_tensor(&saved->state, tensor->param->name);
        assert_memory_equal(tensor->master, expected->master, tensor->owned * sizeof(float));
        assert_memory_equal(tensor->moment2, expected->moment2, tensor->owned * sizeof(float));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_the_update_waits_for_a_slow_snapshot),
        scratch_test(test_a_load_can_go_through_pinned_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
