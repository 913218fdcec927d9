/* Saves in which file calls and allocations fail, and the power is cut. Each is of step 3, with
 * --keep 1, into a run folder that holds steps 1 and 2. */
#include "engine/fingerprint.h"
#include "registry/registry.h"
#include "reshard/api/command.h"
#include "support/sweep.h"
#include "trainers.h"

typedef struct saving {
    rs_saves *saves;
    int64_t step;
} saving;

static rs_status save(memory_disk *disk, void *state, rs_error *err) {
    saving *s = state;
    s->saves->io = s->saves->options->io = &disk->io;
    rs_counts at = {.steps = s->step, .adam_steps = s->step, .samples = s->step};
    return rs_saves_write(s->saves, at, err);
}

static rs_train_context *prepare_saves(scratch *s, const char *format) {
    static const char text[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 8, \"intermediate_size\": 8,"
        "\"vocab_size\": 256, \"num_hidden_layers\": 1, \"num_attention_heads\": 1}";
    const char *config = scratch_write(s, "config.json", text, strlen(text));
    const char *argv[] = {"reshard-train", "--model",     config,        "--data",
                          config,          "--steps=3",   "--seq-len=4", "--global-batch=1",
                          "--keep=1",      "--threads=1", "--output",    scratch_path(s, format),
                          "--save-format", format,        NULL};
    rs_train_context *trainer = trainer_of(s, argv);
    ((rs_train_options *)trainer->options)->output = "/run";
    trainer->saves->world = scratch_alloc(s, sizeof(rs_group)); /* only rank 0 prints */
    *trainer->saves->world = (rs_group){.rank = 1, .size = 1};
    return trainer;
}

/* Fails on a damaged checkpoint. */
static uint64_t fingerprint(scratch *s, memory_disk *disk, const char *path) {
    rs_arena arena = {0};
    rs_disk *files;
    rs_metadata *metadata;
    uint64_t found;
    assert_ok(rs_disk_new(&files, &disk->io, &arena, &s->err), &s->err);
    assert_ok(rs_metadata_open(&metadata, path, &(rs_open_options){0}, files, &arena, &s->err),
              &s->err);
    assert_ok(rs_fingerprint(&found, NULL, metadata, &metadata->model, (rs_read_policy){0},
                             &(rs_resources){0}, &s->err),
              &s->err);
    rs_arena_free(&arena);
    return found;
}

static void sweep_saves(scratch *s, const char *format, unsigned kinds) {
    rs_train_context *trainer = prepare_saves(s, format);
    saving job = {.saves = trainer->saves, .step = 1};
    sweep w = {.name = format,
               .start = memory_disk_new(NULL),
               .job = save,
               .state = &job,
               .source = "/run/checkpoint-1",
               .target = "/run/checkpoint-3",
               .prunes_source = true};
    assert_ok(save(w.start, &job, &s->err), &s->err);
    job.step = 2;
    assert_ok(save(w.start, &job, &s->err), &s->err);
    job.step = 3;
    memory_disk *end = sweep_begin(&w);
    assert_int_equal(memory_digest(end, w.source), 0);
    assert_int_not_equal(memory_digest(end, "/run/checkpoint-2"), 0);
    assert_int_equal(fingerprint(s, end, w.target), fingerprint(s, w.start, w.source));
    sweep_through(&w, kinds);
    memory_disk_free(end);
    memory_disk_free(w.start);
}

static void test_a_native_save(void **state) {
    sweep_saves(*state, "native", SWEEP_ALL);
}

static void test_a_save_that_is_converted(void **state) {
    sweep_saves(*state, "paddle", SWEEP_ENOSPC | SWEEP_POWER);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_native_save),
        scratch_test(test_a_save_that_is_converted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
