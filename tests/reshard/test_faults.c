/* Conversions in which file calls and allocations fail, and bits flip. */
#include "support/scratch.h"

#include "io/folder.h"
#include "reshard/commands/command.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

#define SOURCE TEST_DATA "/paddle-hybrid/llama-fp32/sharding2-v1"
#define OTHER TEST_DATA "/paddle-hybrid/gpt/single"

typedef struct faulty_io {
    rs_io io;
    atomic_long calls;
    long failing_call; /* counted from 1 */
    int error;
    bool persists; /* every later call fails too, as if the process had died */
    bool can_exchange;
    atomic_ullong bytes_read;
} faulty_io;

static bool fails(const rs_io *io) {
    faulty_io *faulty = (faulty_io *)io;
    long call = ++faulty->calls;
    errno = faulty->error;
    return faulty->failing_call > 0 &&
           (call == faulty->failing_call || (faulty->persists && call > faulty->failing_call));
}

static int faulty_open(const rs_io *io, const char *path, int flags) {
    return fails(io) ? -1 : rs_posix_io.open(io, path, flags);
}

static ssize_t faulty_pread(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    ((faulty_io *)io)->bytes_read += size;
    return fails(io) ? -1 : rs_posix_io.pread(io, fd, bytes, size, offset);
}

static ssize_t faulty_pwrite(const rs_io *io, int fd, const void *bytes, size_t size,
                             uint64_t offset) {
    return fails(io) ? -1 : rs_posix_io.pwrite(io, fd, bytes, size, offset);
}

/* Nothing here outlives the test, and real syncs would take most of its time. */
static int faulty_fsync(const rs_io *io, int fd) {
    (void)fd;
    return fails(io) ? -1 : 0;
}

static int faulty_allocate(const rs_io *io, int fd, uint64_t size) {
    return fails(io) ? -1 : rs_posix_io.allocate(io, fd, size);
}

static int faulty_mkdir(const rs_io *io, const char *path) {
    return fails(io) ? -1 : rs_posix_io.mkdir(io, path);
}

static int faulty_rename(const rs_io *io, const char *from, const char *to) {
    return fails(io) ? -1 : rs_posix_io.rename(io, from, to);
}

static int faulty_exchange(const rs_io *io, const char *a, const char *b) {
    return fails(io) || !((faulty_io *)io)->can_exchange ? -1 : rs_posix_io.exchange(io, a, b);
}

static int faulty_remove(const rs_io *io, const char *path) {
    return fails(io) ? -1 : rs_posix_io.remove(io, path);
}

static void make_faulty(faulty_io *faulty) {
    faulty->io = rs_posix_io;
    faulty->io.open = faulty_open;
    faulty->io.pread = faulty_pread;
    faulty->io.pwrite = faulty_pwrite;
    faulty->io.fsync = faulty_fsync;
    faulty->io.allocate = faulty_allocate;
    faulty->io.mkdir = faulty_mkdir;
    faulty->io.rename = faulty_rename;
    faulty->io.exchange = faulty_exchange;
    faulty->io.remove = faulty_remove;
}

static rs_status convert(scratch *s, const char *source, const char *target, faulty_io *faulty,
                         rs_options options) {
    make_faulty(faulty);
    options.io = &faulty->io;
    options.resources.threads = 1;
    rs_report *report;
    rs_status status = rs_convert(&report, source, target, &options, &s->err);
    rs_report_free(report);
    return status;
}

/* The line of verify's report that has it. Fails on a damaged checkpoint. */
static const char *fingerprint(scratch *s, const char *path) {
    rs_report *report;
    const char *line;
    assert_ok(rs_verify(&report, path, &(rs_options){.resources.threads = 1}, &s->err), &s->err);
    const char *start = strstr(rs_report_text(report), "fingerprint");
    require(start, "%s", rs_report_text(report));
    assert_ok(rs_arena_printf(&line, &s->arena, &s->err, "%.28s", start), &s->err);
    rs_report_free(report);
    return line;
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

/* Fails call 1, 2, 3... of a conversion over an old checkpoint, until one sees no fault. */
static void sweep_from(scratch *s, const char *source, const char *other, faulty_io settings,
                       const char *format) {
    const char *target = scratch_path(s, "out");
    const char *partial = scratch_path(s, "out.partial");
    rs_options options = {.format = format, .replaces = true};
    const char *old = fingerprint(s, other);
    const char *new = fingerprint(s, source);
    long failures = 0;
    bool is_old = false;
    for (long call = 1;; call++) {
        if (!is_old || exists(partial))
            assert_ok(convert(s, other, target, &(faulty_io){0}, options), &s->err);
        require(!exists(partial), "call %ld: a rerun left %s", call - 1, partial);
        faulty_io faulty = settings;
        faulty.failing_call = call;
        rs_status status = convert(s, source, target, &faulty, options);
        if (faulty.calls < call)
            break;
        failures += status != RS_OK;
        require(status == RS_OK || strstr(s->err.message, strerror(settings.error)),
                "call %ld: unclear: %s", call, s->err.message);
        /* Only a death between two renames leaves the old checkpoint out of place. */
        const char *kept = exists(target) ? target : scratch_path(s, "out.partial/old");
        require(exists(target) || (settings.persists && !settings.can_exchange),
                "call %ld: the target is gone", call);
        is_old = status != RS_OK && rs_same(fingerprint(s, kept), old);
        require(is_old || rs_same(fingerprint(s, kept), new),
                "call %ld: the target is neither the old checkpoint nor the new one", call);
    }
    require(failures > 20, "only %ld faults took effect", failures);
}

static void sweep(scratch *s, faulty_io settings, const char *format) {
    sweep_from(s, SOURCE, OTHER, settings, format);
}

/* Reads of zips and of DCP's metadata, and the writes of CRCs after the data. */
static void test_each_call_fails_once_between_torch_formats(void **state) {
    sweep_from(*state, TEST_DATA "/torch/boxes", TEST_DATA "/torch/strided",
               (faulty_io){.error = EIO, .can_exchange = true}, "deepspeed");
}

static void test_each_call_fails_once(void **state) {
    sweep(*state, (faulty_io){.error = EIO, .can_exchange = true}, "paddle");
    sweep(*state, (faulty_io){.error = ENOSPC}, "safetensors");
}

static void test_death_at_each_call(void **state) {
    sweep(*state, (faulty_io){.error = EIO, .persists = true, .can_exchange = true}, "native");
    sweep(*state, (faulty_io){.error = EIO, .persists = true}, "native");
}

/* The linker sends the library's calls of calloc here. */
static atomic_long allocations_left = -1;

void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    return allocations_left-- == 0 ? NULL : __real_calloc(count, size);
}

/* Under AddressSanitizer every request of an arena is an allocation, and leaks are found too. There
 * are thousands then, so the steps grow unless RESHARD_EXHAUSTIVE is set. */
static void test_each_allocation_fails(void **state) {
    scratch *s = *state;
    const char *target = scratch_path(s, "out");
    rs_options options = {.request = {.topology = {.tp = 2}, .strategy = RS_V2 + 1},
                          .replaces = true};
    bool is_exhaustive = getenv("RESHARD_EXHAUSTIVE") != NULL;
    long failures = 0;
    const char *expected = fingerprint(s, SOURCE);
    for (long allowed = 0, left = -1; left < 0; allowed += 1 + (is_exhaustive ? 0 : allowed / 40)) {
        allocations_left = allowed;
        rs_status status = convert(s, SOURCE, target, &(faulty_io){0}, options);
        left = atomic_exchange(&allocations_left, -1);
        require(status == RS_OK || (status == RS_ENOMEM && strstr(s->err.message, "out of memory")),
                "allocation %ld: %s", allowed, s->err.message);
        failures += status != RS_OK;
        if (exists(target))
            assert_string_equal(fingerprint(s, target), expected);
    }
    require(failures > 10, "only %ld faults took effect", failures);
}

static void flip_bit(const char *path, uint64_t bit) {
    int fd = open(path, O_RDWR);
    unsigned char byte = 0;
    assert_int_equal(pread(fd, &byte, 1, (off_t)(bit / 8)), 1);
    byte ^= 1U << bit % 8;
    assert_int_equal(pwrite(fd, &byte, 1, (off_t)(bit / 8)), 1);
    close(fd);
}

static void assert_flips_are_caught(scratch *s, const char *format, uint64_t seed) {
    const char *folder = scratch_path(s, format);
    rs_options options = {.format = format};
    rs_disk *disk;
    rs_names names;
    assert_ok(convert(s, SOURCE, folder, &(faulty_io){0}, options), &s->err);
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_folder_list(&names, disk, folder, &s->arena, &s->err), &s->err);
    for (uint64_t attempt = 0; attempt < 500; attempt++) {
        const char *name = names.items[attempt % names.count];
        const char *path;
        struct stat status;
        rs_report *report;
        assert_ok(rs_path_join(&path, folder, name, &s->arena, &s->err), &s->err);
        assert_int_equal(stat(path, &status), 0);
        uint64_t bit = rs_mix(seed + attempt) % (8 * (uint64_t)status.st_size);
        flip_bit(path, bit);
        assert_ok(rs_verify(&report, folder, &(rs_options){.resources.threads = 1}, &s->err),
                  &s->err);
        require(!rs_report_is_clean(report) && strstr(rs_report_text(report), name),
                "bit %" PRIu64 " of %s: %s", bit, name, rs_report_text(report));
        rs_report_free(report);
        assert_refused(convert(s, folder, scratch_path(s, "out"), &(faulty_io){0}, options),
                       &s->err, RS_ECORRUPT, name);
        flip_bit(path, bit);
    }
}

static void test_any_flipped_bit_is_caught(void **state) {
    assert_flips_are_caught(*state, "native", 1000);
    assert_flips_are_caught(*state, "paddle", 2000);
}

/* A record after every few tiles, of which there are some fifty. */
static const rs_options journalled = {
    .format = "native",
    .request.topology.tp = 2,
    .resources = {.memory = RS_LEAST_MEMORY, .journal_interval = 4 * RS_KIB},
};

static void assert_same_files(scratch *s, const char *a, const char *b) {
    const char *paths[2];
    assert_ok(rs_path_join(&paths[0], a, "reshard.json", &s->arena, &s->err), &s->err);
    assert_ok(rs_path_join(&paths[1], b, "reshard.json", &s->arena, &s->err), &s->err);
    assert_string_equal(scratch_read(s, paths[0]).bytes, scratch_read(s, paths[1]).bytes);
    fingerprint(s, a); /* so the files are what the checksums say */
}

static void remove_all(scratch *s, const char *path) {
    rs_disk *disk;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_path_remove(disk, path, &s->arena, &s->err), &s->err);
}

static void test_killed_run_goes_on(void **state) {
    scratch *s = *state;
    const char *source = scratch_path(s, "source");
    const char *target = scratch_path(s, "out");
    faulty_io unbroken = {0};
    assert_ok(convert(s, SOURCE, source, &(faulty_io){0}, (rs_options){0}), &s->err);
    assert_ok(convert(s, source, scratch_path(s, "whole"), &unbroken, journalled), &s->err);
    long shortened = 0;
    for (long call = 1; call < unbroken.calls; call += 3) {
        faulty_io dying = {.failing_call = call, .error = EIO, .persists = true};
        faulty_io again = {0};
        convert(s, source, target, &dying, journalled);
        if (!exists(target))
            assert_ok(convert(s, source, target, &again, journalled), &s->err);
        shortened += again.calls > 0 && again.bytes_read < unbroken.bytes_read - 10 * RS_KIB;
        assert_same_files(s, target, scratch_path(s, "whole"));
        remove_all(s, target);
        remove_all(s, scratch_path(s, "out.partial"));
    }
    require(shortened > 20, "only %ld runs skipped any work", shortened);
}

static bool cancel_at_the_end(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    (void)state;
    return bytes_done < bytes_total;
}

static void interrupt(scratch *s, const char *source) {
    rs_options options = journalled;
    options.resources.progress = cancel_at_the_end;
    assert_refused(convert(s, source, scratch_path(s, "out"), &(faulty_io){0}, options), &s->err,
                   RS_ECANCELLED, "run the same command again");
    assert_false(exists(scratch_path(s, "out")));
}

static void test_other_work_is_not_taken_up(void **state) {
    scratch *s = *state;
    const char *source = scratch_path(s, "source");
    const char *target = scratch_path(s, "out");
    rs_options other = journalled;
    other.request.topology.tp = 1;
    assert_ok(convert(s, SOURCE, source, &(faulty_io){0}, (rs_options){0}), &s->err);
    remove(scratch_path(s, "source/reshard.json"));
    interrupt(s, source);
    assert_ok(convert(s, source, target, &(faulty_io){0}, other), &s->err);
    assert_string_equal(fingerprint(s, target), fingerprint(s, SOURCE));
    remove_all(s, target);
    interrupt(s, source);
    flip_bit(scratch_path(s, "source/model_state.shard00.pdparams"), 8 * UINT64_C(1000));
    assert_ok(convert(s, source, target, &(faulty_io){0}, journalled), &s->err);
    assert_string_equal(fingerprint(s, target), fingerprint(s, source));
    assert_string_not_equal(fingerprint(s, target), fingerprint(s, SOURCE));
}

static uint64_t bytes_read_by(scratch *s, const char *source, rs_options options) {
    faulty_io counter = {0};
    options.replaces = true;
    assert_ok(convert(s, source, scratch_path(s, "out"), &counter, options), &s->err);
    return counter.bytes_read;
}

/* 8 shards of a master and two moments, with 3.1 million elements each. */
static void test_reads_only_what_is_needed_once(void **state) {
    static const char config[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 512, \"intermediate_size\": 1024,"
        "\"vocab_size\": 512, \"num_hidden_layers\": 1, \"num_attention_heads\": 8}";
    const double slot_bytes = 4.0 * (2 * 512 * 512 + 4 * 512 * 512 + 3 * 512 * 1024);
    scratch *s = *state;
    const char *source = scratch_path(s, "source");
    rs_options options = {.format = "paddle", .request = {.topology.sharding = 8}};
    rs_report *report;
    assert_ok(rs_synth(&report, scratch_write(s, "config.json", config, strlen(config)), source,
                       &options, &s->err),
              &s->err);
    rs_report_free(report);
    rs_options split = {.request.topology.tp = 8, .resources.memory = 8 * RS_MIB};
    rs_options weights = {.format = "safetensors", .request.is_weights_only = true};
    assert_in_range(100 * bytes_read_by(s, source, split) / (3 * slot_bytes), 100, 105);
    assert_in_range(100 * bytes_read_by(s, source, weights) / slot_bytes, 100, 110);

    /* On 7 ranks each zip entry has padding, which its CRC covers. */
    const char *zero = scratch_path(s, "zero");
    options = (rs_options){.format = "deepspeed",
                           .request = {.topology.sharding = 7, .strategy = RS_STAGE3 + 1}};
    assert_ok(convert(s, source, zero, &(faulty_io){0}, options), &s->err);
    assert_int_equal(unlink(scratch_path(s, "zero/reshard.json")), 0);
    assert_in_range(100 * bytes_read_by(s, zero, weights) / slot_bytes, 100, 110);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_each_call_fails_once),
        scratch_test(test_each_call_fails_once_between_torch_formats),
        scratch_test(test_death_at_each_call),
        scratch_test(test_each_allocation_fails),
        scratch_test(test_any_flipped_bit_is_caught),
        scratch_test(test_killed_run_goes_on),
        scratch_test(test_other_work_is_not_taken_up),
        scratch_test(test_reads_only_what_is_needed_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
