/* A trainer of one rank inside a test, which can then replace its device's operations. */
#ifndef RS_TESTS_TRAIN_TRAINERS_H
#define RS_TESTS_TRAIN_TRAINERS_H

#include "support/scratch.h"
#include "trainer.h"

static inline const char *path_in(scratch *s, const char *run, const char *name) {
    const char *path;
    assert_ok(rs_arena_printf(&path, &s->arena, &s->err, "%s/%s%s", s->folder, run, name), &s->err);
    return path;
}

static inline rs_train_context *trainer_of(scratch *s, const char **argv) {
    rs_train_context *trainer = scratch_alloc(s, sizeof *trainer);
    rs_train_options *options = scratch_alloc(s, sizeof *options);
    *trainer = (rs_train_context){.arena = &s->arena,
                                  .options = options,
                                  .world = {.group = rs_group_alone(), .ranks_on_host = 1}};
    assert_ok(rs_train_options_parse(options, (char **)argv, &s->arena, &s->err), &s->err);
    assert_ok(rs_train_prepare(trainer, &s->err), &s->err);
    return trainer;
}

/* A run of three steps that saves each. */
static inline rs_train_context *prepare(scratch *s, const char *run, const char *last_flag) {
    static const char config[] = TEST_DATA "/small-llama.json";
    const char *argv[] = {"reshard-train",  "--model",     config,        "--data",
                          config,           "--steps=3",   "--seq-len=4", "--global-batch=1",
                          "--save-every=1", "--threads=1", "--output",    path_in(s, run, ""),
                          last_flag,        NULL};
    return trainer_of(s, argv);
}

static inline void run_to_the_end(scratch *s, rs_train_context *trainer) {
    static const atomic_bool never;
    assert_ok(rs_train_run(trainer, &never, &s->err), &s->err);
}

static inline const char *contents(scratch *s, const char *run, const char *name) {
    return scratch_read(s, path_in(s, run, name)).bytes;
}

#endif
