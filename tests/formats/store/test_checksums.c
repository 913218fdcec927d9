/* Checksums, and the drafts that lay them out. */
#include "store/checksums.h"

#include "copy/crc.h"
#include "files.h"

/* The sample is "head", a gap of two blocks that ends in zeros, and "tail". */
#define GAP_START 4
#define GAP_BYTES (RS_CHECKSUM_BLOCK + 1000)
#define SECOND_BLOCK (GAP_START + RS_CHECKSUM_BLOCK)
#define TAIL_START (GAP_START + GAP_BYTES)
#define SAMPLE_BYTES (TAIL_START + 4)

static char *sample_bytes(scratch *s) {
    char *bytes = scratch_noise(s, SAMPLE_BYTES + 1, 1);
    memcpy(bytes, "head", sizeof "head");
    memset(bytes + TAIL_START - 100, 0, 100);
    memcpy(bytes + TAIL_START, "tail", sizeof "tail");
    return bytes;
}

static const char *sample_checksums(scratch *s, const char *bytes) {
    rs_text text = {.arena = &s->arena};
    rs_text_printf(&text, "4=a7f3f69c 4194304:%08x 1000:%08x 4=7c37b45d", /* from Python's zlib */
                   rs_crc32(bytes + GAP_START, RS_CHECKSUM_BLOCK),
                   rs_crc32(bytes + SECOND_BLOCK, 1000));
    return rs_text_string(&text);
}

static void test_a_plan_becomes_a_file_with_checksums(void **state) {
    scratch *s = *state;
    rs_file_plan file_plan = new_file_plan(s);
    uint64_t offset;
    rs_text_printf(&file_plan.literal, "head");
    assert_ok(rs_file_plan_reserve(&offset, &file_plan, 0, &s->err), &s->err);
    assert_ok(rs_file_plan_reserve(&offset, &file_plan, GAP_BYTES, &s->err), &s->err);
    assert_int_equal(offset, GAP_START);
    rs_text_printf(&file_plan.literal, "tail");
    rs_file *file = create_planned(s, &file_plan);

    const char *bytes = sample_bytes(s);
    static const uint64_t cuts[] = {GAP_START, 77, SECOND_BLOCK - 5, TAIL_START - 100};
    for (size_t i = RS_COUNT(cuts) - 1; i-- > 0;) {
        uint64_t size = cuts[i + 1] - cuts[i];
        rs_checksums_record(file->checksums,
                            &(rs_crc_input){.bytes = bytes + cuts[i], .size = size}, cuts[i], NULL);
        assert_ok(rs_file_write(file, bytes + cuts[i], cuts[i], size, &s->err), &s->err);
    }
    rs_text stored = scratch_read(s, file->path);
    assert_int_equal(stored.size, SAMPLE_BYTES);
    assert_int_equal(memcmp(stored.bytes, bytes, SAMPLE_BYTES), 0);
    rs_text text = {.arena = &s->arena};
    rs_checksums_format(&text, file->checksums);
    assert_string_equal(rs_text_string(&text), sample_checksums(s, bytes));
}

/* Rows of 768 bytes in two stripes. A row of the first straddles the two blocks. */
static void test_stripes_are_recorded_as_they_are_copied(void **state) {
    scratch *s = *state;
    const size_t pitch = 768;
    const size_t size = RS_CHECKSUM_BLOCK / pitch * pitch + 3 * pitch;
    const char *bytes = scratch_noise(s, size, 5);
    char *copy = scratch_alloc(s, size);
    rs_checksums sums = {0};
    assert_ok(rs_checksums_extend(&sums, size, true, &s->arena, &s->err), &s->err);
    rs_rows left = {.count = size / pitch,
                    .bytes = 512,
                    .dst = copy,
                    .dst_pitch = pitch,
                    .src = bytes,
                    .src_pitch = pitch,
                    .message_pitch = pitch};
    rs_rows right = {.count = size / pitch,
                     .bytes = 256,
                     .dst = copy + 512,
                     .dst_pitch = pitch,
                     .src = bytes + 512,
                     .src_pitch = pitch,
                     .message_pitch = pitch};
    rs_checksums_record_copy(&sums, right, 512, NULL);
    rs_checksums_record_copy(&sums, left, 0, NULL);
    assert_int_equal(memcmp(copy, bytes, size), 0);
    RS_EACH (block, sums.blocks) {
        assert_int_equal(block->seen, block->size);
        assert_int_equal(rs_checksums_join(&sums, block->offset, block->size),
                         rs_crc32(bytes + block->offset, block->size));
    }
}

static void test_file_plans_at_the_extremes(void **state) {
    scratch *s = *state;
    rs_file_plan file_plan = new_file_plan(s);
    rs_file *empty = create_planned(s, &file_plan);
    assert_int_equal(scratch_read(s, empty->path).size, 0);
    assert_int_equal(empty->checksums->blocks.count, 0);
    uint64_t offset;
    assert_ok(rs_file_plan_reserve(&offset, &file_plan, INT64_MAX, &s->err), &s->err);
    assert_refused(rs_file_plan_reserve(&offset, &file_plan, 1, &s->err), &s->err, RS_EUNSUPPORTED,
                   "planned would be too large");
    assert_refused(rs_file_plan_reserve(&offset, &file_plan, UINT64_MAX, &s->err), &s->err,
                   RS_EUNSUPPORTED, "too large");
}

static void test_malformed_checksums_are_refused(void **state) {
    scratch *s = *state;
    static const char *const texts[] = {
        "",   "3:00000000", "5:00000000",  "4:00000000 x", "0:00000000 4:00000000", "4",
        "4:", "4:-0000001", "4:100000000", "4:0x000001",   "4294967300:00000000",
    };
    rs_checksums *sums;
    assert_ok(rs_checksums_parse(&sums, "", 0, &s->arena, &s->err), &s->err);
    for (size_t i = 0; i < RS_COUNT(texts); i++)
        assert_refused(rs_checksums_parse(&sums, texts[i], 4, &s->arena, &s->err), &s->err,
                       RS_ECORRUPT, "do not cover its 4 bytes");
}

/* The sample with its checksums, after the byte at `damaged` was changed, if it is inside. */
static rs_file *open_sample(const char **contents, scratch *s, uint64_t damaged) {
    char *bytes = sample_bytes(s);
    const char *text = sample_checksums(s, bytes);
    bytes[damaged] ^= 1;
    rs_file *file = file_of(s, bytes, SAMPLE_BYTES);
    assert_ok(rs_checksums_parse(&file->checksums, text, file->size, &s->arena, &s->err), &s->err);
    *contents = bytes;
    return file;
}

static rs_status check_range(scratch *s, rs_file *file, const char *bytes, uint64_t start,
                             uint64_t end) {
    return rs_checksums_check(file, &(rs_crc_input){.bytes = bytes + start, .size = end - start},
                              start, NULL, &s->err);
}

static void test_a_sound_file_passes_again_and_again(void **state) {
    scratch *s = *state;
    const char *bytes;
    rs_file *file = open_sample(&bytes, s, SAMPLE_BYTES);
    void *buffer = scratch_alloc(s, RS_CHECKSUM_BLOCK);
    for (int pass = 0; pass < 2; pass++) {
        assert_ok(check_range(s, file, bytes, 100, TAIL_START + 1), &s->err);
        assert_ok(check_range(s, file, bytes, 0, 100), &s->err);
        assert_ok(rs_checksums_finish(file, RS_CHECK_ALL, buffer, &s->err), &s->err);
    }
}

static void test_damage_shows_when_its_block_is_complete(void **state) {
    scratch *s = *state;
    const char *bytes;
    rs_file *file = open_sample(&bytes, s, SECOND_BLOCK + 900);
    assert_ok(check_range(s, file, bytes, SECOND_BLOCK + 1, SAMPLE_BYTES), &s->err);
    assert_refused(check_range(s, file, bytes, 0, SECOND_BLOCK + 1), &s->err, RS_ECORRUPT,
                   "bytes 4194308 to 4195307 do not match");
}

static void test_each_scope_checks_its_blocks(void **state) {
    scratch *s = *state;
    static const struct {
        uint64_t damaged;
        rs_status by_scope[3]; /* framing, touched, all */
    } cases[] = {
        {TAIL_START, {RS_ECORRUPT, RS_OK, RS_ECORRUPT}},
        {SECOND_BLOCK - 1, {RS_OK, RS_OK, RS_ECORRUPT}},
        {TAIL_START - 1, {RS_OK, RS_ECORRUPT, RS_ECORRUPT}},
    };
    void *buffer = scratch_alloc(s, RS_CHECKSUM_BLOCK);
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        for (rs_check_scope scope = RS_CHECK_FRAMING; scope <= RS_CHECK_ALL; scope++) {
            const char *bytes;
            rs_file *file = open_sample(&bytes, s, cases[i].damaged);
            assert_ok(check_range(s, file, bytes, SECOND_BLOCK, SECOND_BLOCK + 10), &s->err);
            assert_int_equal(rs_checksums_finish(file, scope, buffer, &s->err),
                             cases[i].by_scope[scope]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_plan_becomes_a_file_with_checksums),
        scratch_test(test_stripes_are_recorded_as_they_are_copied),
        scratch_test(test_file_plans_at_the_extremes),
        scratch_test(test_malformed_checksums_are_refused),
        scratch_test(test_a_sound_file_passes_again_and_again),
        scratch_test(test_damage_shows_when_its_block_is_complete),
        scratch_test(test_each_scope_checks_its_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
