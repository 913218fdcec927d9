/* A second run on the destination of one that was killed, was interrupted, or is still under way.
 */
#include "support/on_disk.h"

#include "copy/crc.h"
#include "engine/replace.h"

#define SAMPLE TEST_DATA "/paddle-hybrid/llama-fp32/sharding2-v1"

/* A record after every few tiles, of which there are some fifty. */
static const rs_options journalled = {
    .format = "native",
    .request.topology.tp = 2,
    .resources = {.memory = RS_LEAST_MEMORY, .journal_interval = 4 * RS_KIB},
};

/* The source has checksums, whose terms the journal must keep too. */
static memory_disk *disk_with_native_source(scratch *s) {
    memory_disk *disk = scratch_disk_with(s, "/sample", SAMPLE);
    assert_ok(convert_on(disk, "/sample", "/source", (rs_options){0}, &s->err), &s->err);
    return scratch_disk(s, memory_disk_new(disk));
}

static void assert_work_is_kept(scratch *s, rs_options options, memory_loss loss) {
    memory_disk *start = disk_with_native_source(s);
    memory_disk *whole = scratch_disk(s, memory_disk_new(start));
    assert_ok(convert_on(whole, "/source", "/out", options, &s->err), &s->err);
    long shortened = 0;
    for (long call = 1; call < whole->calls; call += 11) {
        memory_disk *disk = memory_disk_new(start);
        disk->fault = (memory_fault){.call = call, .error = EIO, .persists = true};
        convert_on(disk, "/source", "/out", options, &s->err);
        memory_disk_cut_power(disk, loss);
        disk->fault = (memory_fault){0};
        disk->bytes_read = 0;
        if (memory_find(disk, "/out") < 0) {
            assert_ok(convert_on(disk, "/source", "/out", options, &s->err), &s->err);
            shortened += disk->bytes_read < whole->bytes_read - 10 * RS_KIB;
        }
        assert_int_equal(memory_digest(disk, "/out"), memory_digest(whole, "/out"));
        memory_disk_free(disk);
    }
    require(shortened > 5, "only %ld runs skipped any work", shortened);
}

static void test_a_killed_run_goes_on(void **state) {
    assert_work_is_kept(*state, journalled, LOSES_NOTHING);
}

static void test_the_journal_claims_only_what_is_durable(void **state) {
    assert_work_is_kept(*state, journalled, LOSES_CONTENTS);
}

/* Its CRCs are written last, from the terms of both runs. */
static void test_a_killed_zip_goes_on(void **state) {
    rs_options options = {.format = "deepspeed", .resources = journalled.resources};
    options.resources.threads = 3;
    options.resources.memory = 8 * RS_MIB;
    assert_work_is_kept(*state, options, LOSES_CONTENTS);
}

/* A batch is recorded with its parts' terms, and a fix-up may need those of both runs. */
static void test_a_killed_run_in_parts_goes_on(void **state) {
    rs_options options = {.format = "deepspeed", .resources = journalled.resources};
    options.resources.part_bytes = 3000;
    assert_work_is_kept(*state, options, LOSES_CONTENTS);
}

/* One failed call, in a run that has taken up the work of another, must cost neither's. */
static void test_an_error_keeps_the_finished_work(void **state) {
    scratch *s = *state;
    memory_disk *start = disk_with_native_source(s);
    memory_disk *whole = scratch_disk(s, memory_disk_new(start));
    assert_ok(convert_on(whole, "/source", "/out", journalled, &s->err), &s->err);
    start->fault = (memory_fault){.call = whole->calls * 3 / 4, .error = ESTALE, .persists = false};
    assert_refused(convert_on(start, "/source", "/out", journalled, &s->err), &s->err, RS_EIO,
                   "the finished work is kept");
    for (long call = 1; call < whole->calls / 2; call += 3) {
        memory_disk *disk = memory_disk_new(start);
        disk->fault = (memory_fault){.call = call, .error = ESTALE, .persists = false};
        if (convert_on(disk, "/source", "/out", journalled, &s->err) != RS_OK &&
            memory_find(disk, "/out") < 0) {
            disk->bytes_read = 0;
            assert_ok(convert_on(disk, "/source", "/out", journalled, &s->err), &s->err);
        }
        require(disk->bytes_read < whole->bytes_read - 10 * RS_KIB, "call %ld lost work", call);
        assert_int_equal(memory_digest(disk, "/out"), memory_digest(whole, "/out"));
        memory_disk_free(disk);
    }
}

static void test_work_from_a_damaged_source_is_not_kept(void **state) {
    scratch *s = *state;
    memory_disk *disk = disk_with_native_source(s);
    memory_bytes *file =
        &disk->nodes[memory_find(disk, "/source/optimizer.shard01.pdopt")]->content;
    file->bytes[file->size / 2] ^= 1;
    assert_refused(convert_on(disk, "/source", "/out", journalled, &s->err), &s->err, RS_ECORRUPT,
                   "checksum");
    assert_int_equal(memory_digest(disk, "/out.partial"), 0);
}

static bool add_notes(void *disk, uint64_t bytes_done, uint64_t bytes_total) {
    if (bytes_done == 1 && bytes_total == 1) /* the last report, when no thread is running */
        memory_disk_put(disk, "/out/notes.txt", "mine", 4);
    return true;
}

static void test_a_file_that_appears_in_the_destination_meanwhile_is_spared(void **state) {
    scratch *s = *state;
    memory_disk *disk = disk_with_native_source(s);
    rs_options options = journalled;
    options.replaces = true;
    assert_ok(convert_on(disk, "/sample", "/out", (rs_options){0}, &s->err), &s->err);
    options.resources.progress = add_notes;
    options.resources.progress_state = disk;
    assert_refused(convert_on(disk, "/source", "/out", options, &s->err), &s->err, RS_EUSAGE,
                   "notes.txt");
    assert_non_null(strstr(s->err.message, "the finished work is kept"));
    assert_true(memory_find(disk, "/out/notes.txt") >= 0);
}

static bool cancel_at_the_end(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    (void)state;
    return bytes_done < bytes_total;
}

static memory_disk *interrupted_disk(scratch *s) {
    memory_disk *disk = scratch_disk_with(s, "/source", SAMPLE);
    rs_options options = journalled;
    options.resources.progress = cancel_at_the_end;
    assert_refused(convert_on(disk, "/source", "/out", options, &s->err), &s->err, RS_ECANCELLED,
                   "run the same command again");
    assert_int_equal(memory_digest(disk, "/out"), 0);
    return disk;
}

static void test_work_with_other_options_is_not_taken_up(void **state) {
    scratch *s = *state;
    memory_disk *disk = interrupted_disk(s);
    rs_options other = journalled;
    other.request.topology.tp = 1;
    assert_ok(convert_on(disk, "/source", "/out", other, &s->err), &s->err);
    assert_int_equal(fingerprint_on(disk, "/out"), fingerprint_on(disk, "/source"));
}

static void test_work_from_a_changed_source_is_not_taken_up(void **state) {
    scratch *s = *state;
    memory_disk *disk = interrupted_disk(s);
    uint64_t before = fingerprint_on(disk, "/source");
    memory_node *file = disk->nodes[memory_find(disk, "/source/model_state.shard00.pdparams")];
    file->content.bytes[1000] ^= 1;
    file->changes++;
    assert_ok(convert_on(disk, "/source", "/out", journalled, &s->err), &s->err);
    assert_int_equal(fingerprint_on(disk, "/out"), fingerprint_on(disk, "/source"));
    assert_int_not_equal(fingerprint_on(disk, "/out"), before);
}

/* Makes a journal's first record that of a build which needed less room for the same tiles. */
static void shrink_recorded_tile_bytes(char *record) {
    struct {
        uint64_t crc, identity, tile_bytes, cuts, entry_count;
    } header;
    const size_t entry_bytes = 32;
    memcpy(&header, record, sizeof header);
    size_t checked = sizeof header - sizeof header.crc + header.entry_count * entry_bytes;
    assert_int_equal(header.crc, rs_crc32_term(record + sizeof header.crc, checked, 0));
    header.tile_bytes = RS_KIB; /* less than the tensors, which this build then cuts */
    memcpy(record, &header, sizeof header);
    header.crc = rs_crc32_term(record + sizeof header.crc, checked, 0);
    memcpy(record, &header, sizeof header);
}

static void test_tiles_that_were_cut_otherwise_are_not_taken_up(void **state) {
    scratch *s = *state;
    memory_disk *disk = interrupted_disk(s);
    shrink_recorded_tile_bytes(
        disk->nodes[memory_find(disk, "/out.partial/journal/0")]->content.bytes);
    assert_ok(convert_on(disk, "/source", "/out", journalled, &s->err), &s->err);
    assert_int_equal(fingerprint_on(disk, "/out"), fingerprint_on(disk, "/source"));
}

static bool touch_the_source(void *file, uint64_t bytes_done, uint64_t bytes_total) {
    ((memory_node *)file)->changes += bytes_done < bytes_total;
    return true;
}

static void test_a_source_that_changes_meanwhile_is_refused(void **state) {
    scratch *s = *state;
    memory_disk *disk = scratch_disk_with(s, "/source", SAMPLE);
    rs_options options = journalled;
    options.resources.progress = touch_the_source;
    options.resources.progress_state =
        disk->nodes[memory_find(disk, "/source/optimizer.shard01.pdopt")];
    assert_refused(convert_on(disk, "/source", "/out", options, &s->err), &s->err, RS_EIO,
                   "shard01.pdopt changed while");
    assert_int_equal(memory_digest(disk, "/out.partial"), 0);
    assert_int_equal(memory_digest(disk, "/out"), 0);
}

static void test_unfinished_work_is_no_checkpoint(void **state) {
    scratch *s = *state;
    memory_disk *disk = scratch_disk_with(s, "/source", SAMPLE);
    rs_options options = {.format = "safetensors", .resources = journalled.resources};
    options.resources.progress = cancel_at_the_end;
    assert_refused(convert_on(disk, "/source", "/out", options, &s->err), &s->err, RS_ECANCELLED,
                   "again");
    const char *unfinished[] = {"/out.partial/new", "/out.partial/new/state.safetensors"};
    for (size_t i = 0; i < RS_COUNT(unfinished); i++)
        assert_refused(convert_on(disk, unfinished[i], "/other", (rs_options){0}, &s->err), &s->err,
                       RS_ECORRUPT, "unfinished");
}

static void test_a_second_run_leaves_the_first_alone(void **state) {
    scratch *s = *state;
    const char *target = scratch_path(s, "out");
    rs_disk *disk;
    rs_commit *first;
    rs_report *report;
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_commit_name(&first, target, false, disk, &s->arena, &s->err), &s->err);
    assert_ok(rs_commit_begin(first, rs_guard_foreign_files, &s->err), &s->err);
    assert_ok(rs_commit_start_over(first, &s->err), &s->err);
    const char *file = scratch_write(s, "out.partial/new/file", "first", 5);
    assert_refused(rs_convert(&report, SAMPLE, target, NULL, &s->err), &s->err, RS_EUSAGE,
                   "another run is writing");
    assert_string_equal(scratch_read(s, file).bytes, "first");
}

/* The second run opens the lock, the first removes it as it ends, and a third makes a new one. */
static void test_a_removed_lock_cannot_be_taken(void **state) {
    const rs_io *io = &rs_posix_io;
    const char *path = scratch_write(*state, "lock", "", 0);
    int second = io->open(io, path, O_RDWR);
    scratch_write(*state, "lock", "", 0);
    int third = io->open(io, path, O_RDWR);
    assert_int_equal(io->lock(io, third, path), 0);
    assert_int_equal(io->lock(io, second, path), -1);
    assert_int_equal(errno, EWOULDBLOCK);
    io->close(io, second);
    io->close(io, third);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_killed_run_goes_on),
        scratch_test(test_the_journal_claims_only_what_is_durable),
        scratch_test(test_a_killed_zip_goes_on),
        scratch_test(test_a_killed_run_in_parts_goes_on),
        scratch_test(test_an_error_keeps_the_finished_work),
        scratch_test(test_work_from_a_damaged_source_is_not_kept),
        scratch_test(test_a_file_that_appears_in_the_destination_meanwhile_is_spared),
        scratch_test(test_work_with_other_options_is_not_taken_up),
        scratch_test(test_work_from_a_changed_source_is_not_taken_up),
        scratch_test(test_tiles_that_were_cut_otherwise_are_not_taken_up),
        scratch_test(test_a_source_that_changes_meanwhile_is_refused),
        scratch_test(test_unfinished_work_is_no_checkpoint),
        scratch_test(test_a_second_run_leaves_the_first_alone),
        scratch_test(test_a_removed_lock_cannot_be_taken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
