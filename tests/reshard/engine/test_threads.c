/* Each use of the executor with several threads, for ThreadSanitizer to watch. The files are real:
 * the lock of a disk in memory would put the threads in order, and hide their races. */
#include "support/scratch.h"

#include "reshard/api/command.h"

#include <fcntl.h>
#include <sys/resource.h>

static const rs_resources threaded = {
    .memory = 8 * RS_MIB, .threads = 4, .journal_interval = 64 * RS_KIB};

static const char *synthesize(scratch *s) {
    const char *path = scratch_path(s, "source");
    rs_options options = {.format = "paddle", .resources = threaded};
    rs_report *report;
    options.request.topology = (rs_topology){.tp = 2, .sharding = 3};
    assert_ok(rs_synth(&report, TEST_DATA "/small-llama.json", path, &options, &s->err), &s->err);
    rs_report_free(report);
    return path;
}

static rs_status convert(scratch *s, const char *source, const char *name, rs_options options) {
    rs_report *report;
    rs_status status = rs_convert(&report, source, scratch_path(s, name), &options, &s->err);
    rs_report_free(report);
    return status;
}

static void assert_equal_state(scratch *s, const char *source, const char *name) {
    rs_report *report;
    rs_options options = {.resources = threaded};
    assert_ok(rs_diff(&report, source, scratch_path(s, name), &options, &s->err), &s->err);
    require(rs_report_is_clean(report), "%s", rs_report_text(report));
    rs_report_free(report);
}

static void test_plain_sealed_and_encoded_targets(void **state) {
    static const char *const formats[] = {"native", "deepspeed", "hdf5"};
    scratch *s = *state;
    const char *source = synthesize(s);
    for (size_t i = 0; i < RS_COUNT(formats); i++) {
        rs_options options = {.format = formats[i], .resources = threaded, .verifies = true};
        rs_status status = convert(s, source, formats[i], options);
        if (status == RS_EUNSUPPORTED && rs_same(formats[i], "hdf5")) {
            print_message("left out: %s\n", s->err.message);
            continue;
        }
        assert_ok(status, &s->err);
        assert_equal_state(s, source, formats[i]);
    }
}

static void test_a_target_in_parts(void **state) {
    scratch *s = *state;
    const char *source = synthesize(s);
    rs_options options = {.format = "deepspeed", .resources = threaded};
    options.resources.memory = RS_MIB;
    options.resources.part_bytes = 16 * RS_KIB;
    assert_ok(convert(s, source, "out", options), &s->err);
    assert_equal_state(s, source, "out");
}

static bool cancel_halfway(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    (void)state;
    return 2 * bytes_done < bytes_total;
}

static void test_interrupting_and_going_on(void **state) {
    scratch *s = *state;
    const char *source = synthesize(s);
    rs_options options = {.format = "native", .resources = threaded};
    options.resources.progress = cancel_halfway;
    assert_refused(convert(s, source, "out", options), &s->err, RS_ECANCELLED, "again");
    options.resources.progress = NULL;
    assert_ok(convert(s, source, "out", options), &s->err);
    assert_equal_state(s, source, "out");
}

static void test_faults_in_several_threads(void **state) {
    scratch *s = *state;
    const char *source = synthesize(s);
    rs_options options = {.format = "native", .resources = threaded};
    rs_report *report;
    rs_arena arena = {0};
    rs_disk *disk;
    rs_metadata *metadata;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &arena, &s->err), &s->err);
    assert_ok(rs_metadata_open(&metadata, source, &options.open, disk, &arena, &s->err), &s->err);
    RS_EACH_EXTENT (extent, metadata->extents) {
        int fd = open(metadata->files.items[extent->file]->path, O_WRONLY);
        assert_int_equal(pwrite(fd, "!!", 2, (off_t)extent->offset), 2);
        close(fd);
    }
    rs_arena_free(&arena);
    assert_ok(rs_verify(&report, source, &options, &s->err), &s->err);
    assert_false(rs_report_is_clean(report));
    rs_report_free(report);
    assert_refused(convert(s, source, "out", options), &s->err, RS_ECORRUPT, source);
}

/* So few descriptors make the threads contend for the cache. */
int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_plain_sealed_and_encoded_targets),
        scratch_test(test_a_target_in_parts),
        scratch_test(test_interrupting_and_going_on),
        scratch_test(test_faults_in_several_threads),
    };
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 32, .rlim_max = 32}) != 0)
        return 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
