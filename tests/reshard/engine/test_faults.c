/* Conversions in which file calls and allocations fail, the power is cut, and the disk is full. */
#include "support/on_disk.h"
#include "support/sweep.h"

#define PADDLE "paddle-hybrid/llama-fp32/sharding2-v1"
#define SMALL "torch/strided"
#define OLD TEST_DATA "/" SMALL

#define SAMPLED_FAULTS 6 /* of each kind, on each route */

typedef enum target_state {
    ABSENT,
    EXCHANGED, /* with an old checkpoint, in one step */
    RENAMED,   /* the same, where that takes two */
} target_state;

/* From a sample, or from what the sample is first converted to. */
typedef struct route {
    const char *sample;
    const char *from;
    rs_options options;
    target_state target;
    unsigned kinds; /* swept completely; without RESHARD_LARGE the others are sampled */
} route;

#define TP2 .request.topology.tp = 2
#define GIVEN(number)                                                                              \
    { .is_given = true, .value = (number) }
#define SETTINGS                                                                                   \
    .request.settings = {.beta1 = GIVEN(0.9),                                                      \
                         .beta2 = GIVEN(0.95),                                                     \
                         .epsilon = GIVEN(1e-8),                                                   \
                         .weight_decay = GIVEN(0.1)}
#define JOURNAL(bytes) .resources = {.memory = RS_LEAST_MEMORY, .journal_interval = (bytes)}
#define IN_PARTS .resources = {.memory = RS_LEAST_MEMORY, .journal_interval = 1, .part_bytes = 4000}

static rs_given_option compress = {.name = "compress"};

/* Every reader and every writer is on some route. */
static const route routes[] = {
    {SMALL, "native", {.format = "native", JOURNAL(256)}, EXCHANGED, SWEEP_ALL},
    {SMALL, NULL, {.format = "safetensors"}, RENAMED, SWEEP_ENOSPC | SWEEP_POWER},
    {SMALL, NULL, {.format = "hdf5"}, EXCHANGED, SWEEP_ENOSPC | SWEEP_POWER},
    {SMALL, "hdf5", {.format = "native", .verifies = true}, ABSENT, SWEEP_EIO},
    {PADDLE, NULL, {.format = "paddle", TP2}, ABSENT, 0},
    {"torch/boxes", NULL, {.format = "deepspeed", SETTINGS}, RENAMED, 0},
    {"torch/zero0-bf16", NULL, {.format = "dcp"}, ABSENT, SWEEP_EIO},
    {PADDLE, "native", {.format = "paddle", TP2, JOURNAL(16 * RS_KIB)}, RENAMED, 0},
    {PADDLE, "safetensors", {.format = "paddle-unified"}, ABSENT, 0},
    {PADDLE, "paddle-unified", {.format = "paddle-flex"}, EXCHANGED, 0},
    {PADDLE,
     "paddle-flex",
     {.format = "hdf5", .request.format_options = {.items = &compress, .count = 1}},
     ABSENT,
     0},
    {PADDLE, "native", {.format = "deepspeed", IN_PARTS}, ABSENT, 0},
    {"huggingface/llama", NULL, {.format = "hf"}, ABSENT, 0},
    {PADDLE, NULL, {.format = "megatron"}, ABSENT, 0},
    {"megatron/tp2-dp2-legacy", NULL, {.format = "safetensors"}, ABSENT, 0},
    {"megatron/tp2-dp2-buckets", NULL, {.format = "safetensors"}, ABSENT, 0},
    {"deepspeed/tied-frozen/zero3-dp4", NULL, {.format = "dcp"}, ABSENT, 0},
};

/* For LeakSanitizer: the HDF5 library leaks when one of its own reads fails. */
const char *__lsan_default_suppressions(void) {
    return "leak:libhdf5";
}

static rs_status convert(memory_disk *disk, void *state, rs_error *err) {
    rs_options options = ((const route *)state)->options;
    const char *dropped = "dataloader,client-state,scheduler,scaler";
    options.replaces = true;
    options.request.drops = (rs_names){.items = &dropped, .count = 1};
    return convert_on(disk, "/in/source", "/out/target", options, err);
}

static memory_disk *disk_for(scratch *s, const route *r) {
    const char *sample;
    assert_ok(rs_arena_printf(&sample, &s->arena, &s->err, TEST_DATA "/%s", r->sample), &s->err);
    memory_disk *disk = scratch_disk_with(s, r->from ? "/sample" : "/in/source", sample);
    if (r->from)
        assert_ok(
            convert_on(disk, "/sample", "/in/source", (rs_options){.format = r->from}, &s->err),
            &s->err);
    if (r->target != ABSENT)
        memory_disk_import(disk, "/out/target", OLD);
    disk->cannot_exchange = r->target == RENAMED;
    return disk;
}

static bool has_hdf5(scratch *s) {
    memory_disk *disk = scratch_disk_with(s, "/source", OLD);
    rs_options options = {.format = "hdf5"};
    return convert_on(disk, "/source", "/target", options, &s->err) != RS_EUNSUPPORTED;
}

static void test_sweeps(void **state) {
    scratch *s = *state;
    bool lacks_hdf5 = !has_hdf5(s);
    for (const route *r = routes; r < routes + RS_COUNT(routes); r++) {
        bool needs_hdf5 =
            rs_same(r->options.format, "hdf5") || (r->from && rs_same(r->from, "hdf5"));
        if (needs_hdf5 && lacks_hdf5) {
            print_message("this build has no HDF5, so a route is left out\n");
            continue;
        }
        sweep w = {.name = NULL,
                   .start = disk_for(s, r),
                   .job = convert,
                   .state = (void *)r,
                   .source = "/in/source",
                   .target = "/out/target",
                   .samples = SAMPLED_FAULTS};
        assert_ok(rs_arena_printf(&w.name, &s->arena, &s->err, "%s as %s to %s", r->sample,
                                  r->from ? r->from : "it is", r->options.format),
                  &s->err);
        memory_disk *end = scratch_disk(s, sweep_begin(&w));
        assert_int_equal(fingerprint_on(end, w.target), fingerprint_on(end, w.source));
        sweep_through(&w, r->kinds);
    }
}

static void test_free_space_is_checked_first(void **state) {
    scratch *s = *state;
    route r = {.sample = PADDLE, .options.format = "native", .target = EXCHANGED};
    memory_disk *disk = disk_for(s, &r);
    uint64_t before = memory_digest(disk, "/");
    disk->capacity -= memory_free_bytes(disk) - 10 * RS_KIB;
    assert_refused(convert(disk, &r, &s->err), &s->err, RS_EIO, "10.0 KiB free (the old one stays");
    assert_int_equal(memory_digest(disk, "/"), before);
}

static void test_the_result_is_read_back_from_the_disk_and_not_the_cache(void **state) {
    scratch *s = *state;
    memory_disk *disk = scratch_disk_with(s, "/source", OLD);
    rs_options options = {.verifies = true};
    disk->spoils_files = true;
    assert_refused(convert_on(disk, "/source", "/a.safetensors", options, &s->err), &s->err,
                   RS_ECORRUPT, "fingerprint");
    options.format = "native";
    assert_refused(convert_on(disk, "/source", "/b", options, &s->err), &s->err, RS_ECORRUPT,
                   "checksum");
}

static void test_a_bucket_mount_is_refused_before_any_work(void **state) {
    scratch *s = *state;
    memory_disk *disk = scratch_disk_with(s, "/source", OLD);
    uint64_t before = memory_digest(disk, "/");
    rs_options options = {.format = "native"};
    for (int i = 0; i < 2; i++) {
        disk->only_appends = i == 0;
        disk->cannot_rename_folders = i == 1;
        assert_refused(convert_on(disk, "/source", "/out", options, &s->err), &s->err, RS_EIO,
                       "bucket mount");
        assert_non_null(strstr(s->err.message, "/out.partial/probe"));
        assert_int_equal(memory_digest(disk, "/"), before);
    }
    assert_ok(convert_on(disk, "/source", "/a.safetensors", (rs_options){0}, &s->err), &s->err);
}

/* The sweeps rely on this. */
static void test_the_disk_keeps_a_removed_file_until_it_is_closed(void **state) {
    memory_disk *disk = scratch_disk(*state, memory_disk_new(NULL));
    const rs_io *io = &disk->io;
    memory_disk_put(disk, "/folder/file", "", 0);
    int fd = io->open(io, "/folder/file", O_RDONLY);
    assert_int_equal(io->remove(io, "/folder/file"), 0);
    assert_int_equal(io->remove(io, "/folder"), -1);
    assert_int_equal(errno, ENOTEMPTY);
    io->close(io, fd);
    assert_int_equal(io->remove(io, "/folder"), 0);
}

/* NFS reports lost bytes to whichever call comes next, and only once. */
static void test_no_flush_succeeds_after_a_failed_write(void **state) {
    scratch *s = *state;
    memory_disk *memory = scratch_disk(s, memory_disk_new(NULL));
    rs_disk *disk;
    rs_file *file;
    assert_ok(rs_disk_new(&disk, &memory->io, &s->arena, &s->err), &s->err);
    assert_ok(rs_file_create(&file, disk, "/file", 1, &s->err), &s->err);
    memory->fault = (memory_fault){.call = memory->calls + 1, .error = EDQUOT, .persists = false};
    assert_refused(rs_file_write(file, "1", 0, 1, &s->err), &s->err, RS_EIO, "quota");
    assert_refused(rs_file_flush(file, &s->err), &s->err, RS_EIO, "quota");
}

/* Were a failed look taken for an absent file, the source would be replaced. */
static void test_the_source_is_guarded_on_a_failing_disk(void **state) {
    scratch *s = *state;
    memory_disk *start = scratch_disk_with(s, "/source", OLD);
    rs_options options = {.format = "native", .replaces = true};
    for (long call = 1, calls = 1; call <= calls; call++) {
        memory_disk *disk = scratch_disk(s, memory_disk_new(start));
        disk->fault = (memory_fault){.call = call, .error = EIO, .persists = false};
        assert_int_not_equal(convert_on(disk, "/source", "/source/inside", options, &s->err),
                             RS_OK);
        assert_int_equal(memory_digest(disk, "/"), memory_digest(start, "/"));
        calls = disk->calls + (disk->calls >= call);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_sweeps),
        scratch_test(test_free_space_is_checked_first),
        scratch_test(test_the_result_is_read_back_from_the_disk_and_not_the_cache),
        scratch_test(test_a_bucket_mount_is_refused_before_any_work),
        scratch_test(test_the_disk_keeps_a_removed_file_until_it_is_closed),
        scratch_test(test_no_flush_succeeds_after_a_failed_write),
        scratch_test(test_the_source_is_guarded_on_a_failing_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
