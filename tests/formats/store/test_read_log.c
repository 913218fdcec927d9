/* The log of reads that may repeat, on a zip entry that is larger than our own blocks. */
#include "store/read_log.h"

#include "files.h"

#define ENTRY_BYTES (2 * RS_CHECKSUM_BLOCK + 1000)
#define RUN_BYTES 50
#define RUN_PITCH 120 /* which gives more runs than the log keeps */

typedef struct sample {
    char *bytes;
    rs_file *file;
    rs_read_log log;
} sample;

static void free_log(void *log) {
    rs_arena_free(&((rs_read_log *)log)->arena);
}

static sample *new_sample(scratch *s) {
    sample *e = scratch_alloc(s, sizeof *e);
    *e = (sample){.bytes = scratch_noise(s, ENTRY_BYTES, 1), .log.lock = PTHREAD_MUTEX_INITIALIZER};
    e->file = file_of(s, e->bytes, ENTRY_BYTES);
    assert_ok(rs_checksums_expect(e->file, 0, ENTRY_BYTES, rs_crc32(e->bytes, ENTRY_BYTES),
                                  &s->arena, &s->err),
              &s->err);
    assert_ok(rs_arena_defer(&s->arena, free_log, &e->log, &s->err), &s->err);
    return e;
}

static rs_status add(scratch *s, sample *e, uint64_t begin, uint64_t end) {
    RS_TRY(rs_read_log_add(&e->log, e->file, e->bytes + begin, begin, end - begin, &s->err));
    return rs_read_log_trim(&e->log, &s->err);
}

/* The file is emptied, so reading it again would fail. */
static void test_reads_that_make_up_a_block_need_no_other(void **state) {
    scratch *s = *state;
    sample *e = new_sample(s);
    const uint64_t runs = 1000;
    scratch_write(s, "input", "", 0);
    for (uint64_t i = 0; i < 2 * runs; i++) {
        uint64_t run = i * 367 % runs;
        assert_ok(add(s, e, run * ENTRY_BYTES / runs, (run + 1) * ENTRY_BYTES / runs), &s->err);
    }
    assert_ok(rs_read_log_check(&e->log, &s->err), &s->err);
    assert_false(rs_checksum_is_due(e->file->checksums->blocks.items, RS_CHECK_ALL));
}

static void test_a_bad_read_that_completes_a_block_fails_at_once(void **state) {
    scratch *s = *state;
    sample *e = new_sample(s);
    assert_ok(add(s, e, 0, ENTRY_BYTES), &s->err);
    e->bytes[5] ^= 1;
    assert_ok(add(s, e, 100, ENTRY_BYTES), &s->err);
    assert_refused(add(s, e, 0, 100), &s->err, RS_ECORRUPT, "do not match their checksum");
}

static void test_a_long_read_is_compared_to_its_end(void **state) {
    scratch *s = *state;
    sample *e = new_sample(s);
    assert_ok(add(s, e, 10, ENTRY_BYTES), &s->err);
    assert_ok(add(s, e, 20, 30), &s->err);
    assert_ok(rs_read_log_check(&e->log, &s->err), &s->err);
    e->bytes[ENTRY_BYTES - 1] ^= 1;
    assert_ok(add(s, e, 10, ENTRY_BYTES), &s->err);
    assert_refused(rs_read_log_check(&e->log, &s->err), &s->err, RS_ECORRUPT,
                   "two reads of bytes 10 to 8389607 gave different values");
}

/* The file has lost the bytes that were read, so only its first 10 can have been read again. */
static void test_most_of_a_block_is_checked_by_reading_the_rest(void **state) {
    scratch *s = *state;
    sample *e = new_sample(s);
    scratch_write(s, "input", e->bytes, 10);
    assert_ok(add(s, e, 10, ENTRY_BYTES), &s->err);
    assert_ok(rs_read_log_check(&e->log, &s->err), &s->err);
    assert_false(rs_checksum_is_due(e->file->checksums->blocks.items, RS_CHECK_ALL));
}

static rs_status add_strided(scratch *s, sample *e) {
    for (uint64_t at = 0; at + RUN_BYTES <= ENTRY_BYTES; at += RUN_PITCH)
        RS_TRY(add(s, e, at, at + RUN_BYTES));
    return RS_OK;
}

static void test_a_full_log_is_checked_early(void **state) {
    scratch *s = *state;
    sample *e = new_sample(s);
    assert_ok(add_strided(s, e), &s->err);
    assert_in_range(e->log.reads.count, 1, ENTRY_BYTES / RUN_PITCH / 2);
    assert_ok(rs_read_log_check(&e->log, &s->err), &s->err);
    e->bytes[RUN_PITCH + 1] ^= 1;
    assert_refused(add_strided(s, e), &s->err, RS_ECORRUPT, "bytes 120 to 169");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_reads_that_make_up_a_block_need_no_other),
        scratch_test(test_a_bad_read_that_completes_a_block_fails_at_once),
        scratch_test(test_a_long_read_is_compared_to_its_end),
        scratch_test(test_most_of_a_block_is_checked_by_reading_the_rest),
        scratch_test(test_a_full_log_is_checked_early),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
