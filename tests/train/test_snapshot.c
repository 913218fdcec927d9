/* Saves from a device whose copies are slower than a step, and loads into one that is not the host.
 */
#include "checkpoint/load.h"
#include "support/scratch.h"
#include "trainer.h"

#include <unistd.h>

static void slow_snapshot(rs_device *device, void *host, const void *src, uint64_t bytes) {
    (void)device;
    usleep(1000);
    memcpy(host, src, bytes);
}

static const char *path_in(scratch *s, const char *run, const char *name) {
    const char *path;
    assert_ok(rs_arena_printf(&path, &s->arena, &s->err, "%s/%s%s", s->folder, run, name), &s->err);
    return path;
}

/* A run of three steps that saves each. */
static rs_trainer *prepare(scratch *s, const char *run, const char *last_flag) {
    static const char config[] = TEST_DATA "/small-llama.json";
    const char *argv[] = {"reshard-train",  "--model",     config,        "--data",
                          config,           "--steps=3",   "--seq-len=4", "--global-batch=1",
                          "--save-every=1", "--threads=1", "--output",    path_in(s, run, ""),
                          last_flag,        NULL};
    rs_trainer *trainer = rs_arena_alloc(&s->arena, 1, sizeof *trainer);
    rs_options *options = rs_arena_alloc(&s->arena, 1, sizeof *options);
    require(trainer && options, "out of memory");
    *trainer = (rs_trainer){&s->arena, options, .world = {rs_group_alone(), 1, 0}};
    assert_ok(rs_options_parse(options, (char **)argv, &s->arena, &s->err), &s->err);
    assert_ok(rs_trainer_prepare(trainer, &s->err), &s->err);
    return trainer;
}

static void run_to_the_end(scratch *s, rs_trainer *trainer) {
    static const atomic_bool never;
    assert_ok(rs_trainer_run(trainer, &never, &s->err), &s->err);
}

static const char *contents(scratch *s, const char *run, const char *name) {
    rs_disk *disk;
    rs_file *file;
    const char *text;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_file_open(&file, disk, path_in(s, run, name), &s->err), &s->err);
    assert_ok(rs_file_read_all(&text, file, &s->arena, &s->err), &s->err);
    return text;
}

/* A manifest holds the run state, and a checksum of every byte. */
static void test_the_update_waits_for_a_slow_snapshot(void **state) {
    static const char *const manifests[] = {"/checkpoint-1/reshard.json",
                                            "/checkpoint-2/reshard.json"};
    scratch *s = *state;
    run_to_the_end(s, prepare(s, "waiting", "--sync-save"));
    rs_trainer *trainer = prepare(s, "slow", NULL);
    trainer->state.device->snapshot = slow_snapshot;
    run_to_the_end(s, trainer);
    for (size_t i = 0; i < RS_COUNT(manifests); i++)
        require(rs_same(contents(s, "slow", manifests[i]), contents(s, "waiting", manifests[i])),
                "%s differs", manifests[i]);
}

static void test_a_load_can_go_through_pinned_memory(void **state) {
    scratch *s = *state;
    rs_trainer *saved = prepare(s, "saved", NULL);
    rs_trainer *fresh = prepare(s, "fresh", NULL);
    rs_start start;
    uint64_t bytes;
    run_to_the_end(s, saved);
    fresh->state.device->is_host = false;
    fresh->options->resume = saved->options->output;
    assert_ok(rs_start_find(&start, fresh->options, -1, rs_group_alone(), &s->arena, &s->err),
              &s->err);
    assert_ok(rs_start_load(&bytes, &start, &fresh->state, &fresh->model, true, &s->err), &s->err);
    RS_EACH (tensor, fresh->state.tensors) {
        const rs_tensor *expected = rs_state_find(&saved->state, tensor->param->name);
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
