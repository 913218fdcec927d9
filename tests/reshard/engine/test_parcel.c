/* Filling a parcel gives the same bytes and checksum, however the values lie in memory. */
#include "support/scratch.h"

#include "reshard/engine/parcel.h"

#define ROWS ((size_t)3)
#define COLS ((size_t)128)
#define BYTES (ROWS * COLS * sizeof(float))

static void check_fill(scratch *s, const rs_matrix *values) {
    rs_checksums sums = {0};
    rs_file file = {.checksums = &sums};
    rs_file *files[] = {&file};
    rs_metadata metadata = {.files = {files, 1}};
    rs_thread worker = {0};
    rs_parcel parcel = {&metadata, &(rs_extent){0}, {7, 0, ROWS, COLS}, .offset = 0};
    parcel.staged = (rs_matrix){scratch_alloc(s, BYTES), RS_F32, ROWS, COLS, COLS, 1};
    parcel.file_pitch = COLS * sizeof(float);
    assert_ok(rs_checksums_extend(&sums, BYTES, true, &s->arena, &s->err), &s->err);
    rs_filling filling = {parcel, .records_each_part = true};
    const rs_rect halves[] = {{7, COLS / 2, ROWS, COLS / 2}, {7, 0, ROWS, COLS / 2}};
    for (size_t i = 0; i < RS_COUNT(halves); i++) {
        rs_matrix half = rs_part_of(values, parcel.stored, halves[i]);
        assert_ok(rs_filling_put(&filling, halves[i], &half, &worker, &s->err), &s->err);
    }
    assert_int_equal(rs_matrix_compare(&parcel.staged, values).count, 0);
    assert_int_equal(rs_checksums_join(&sums, 0, BYTES), rs_crc32(parcel.staged.data, BYTES));
}

static void test_filling_from_rows_columns_and_another_type(void **state) {
    char *bytes = scratch_noise(*state, 2 * BYTES, 1);
    check_fill(*state, &(rs_matrix){bytes, RS_F32, ROWS, COLS, COLS + 5, 1});
    check_fill(*state, &(rs_matrix){bytes, RS_F32, ROWS, COLS, 1, ROWS + 1});
    check_fill(*state, &(rs_matrix){bytes, RS_BF16, ROWS, COLS, COLS, 1});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_filling_from_rows_columns_and_another_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
