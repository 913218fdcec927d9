/* Filling a write item gives the same bytes and checksum, however the values lie in memory. */
#include "support/scratch.h"

#include "reshard/engine/io_item.h"

#define ROWS ((size_t)3)
#define COLS ((size_t)128)
#define BYTES (ROWS * COLS * sizeof(float))

static void check_fill(scratch *s, const rs_matrix *values) {
    rs_checksums sums = {0};
    rs_file file = {.checksums = &sums};
    rs_file *files[] = {&file};
    rs_metadata metadata = {.files = {.items = files, .count = 1}};
    rs_thread thread = {0};
    rs_io_item write = {.metadata = &metadata,
                        .stored = {.row = 7, .col = 0, .rows = ROWS, .cols = COLS},
                        .offset = 0};
    write.buffer = (rs_matrix){.data = scratch_alloc(s, BYTES),
                               .dtype = RS_F32,
                               .rows = ROWS,
                               .cols = COLS,
                               .row_stride = COLS,
                               .col_stride = 1};
    write.file_pitch = COLS * sizeof(float);
    assert_ok(rs_checksums_extend(&sums, BYTES, true, &s->arena, &s->err), &s->err);
    write.sums_on_fill = true;
    const rs_rect halves[] = {{7, COLS / 2, ROWS, COLS / 2}, {7, 0, ROWS, COLS / 2}};
    for (size_t i = 0; i < RS_COUNT(halves); i++) {
        rs_matrix half = rs_part_of(values, write.stored, halves[i]);
        assert_ok(rs_write_item_fill(&write, halves[i], &half, &thread, &s->err), &s->err);
    }
    assert_int_equal(rs_matrix_compare(&write.buffer, values).count, 0);
    assert_int_equal(rs_checksums_join(&sums, 0, BYTES), rs_crc32(write.buffer.data, BYTES));
}

static void test_filling_from_rows_columns_and_another_type(void **state) {
    char *bytes = scratch_noise(*state, 2 * BYTES, 1);
    check_fill(*state, &(rs_matrix){.data = bytes,
                                    .dtype = RS_F32,
                                    .rows = ROWS,
                                    .cols = COLS,
                                    .row_stride = COLS + 5,
                                    .col_stride = 1});
    check_fill(*state, &(rs_matrix){.data = bytes,
                                    .dtype = RS_F32,
                                    .rows = ROWS,
                                    .cols = COLS,
                                    .row_stride = 1,
                                    .col_stride = ROWS + 1});
    check_fill(*state, &(rs_matrix){.data = bytes,
                                    .dtype = RS_BF16,
                                    .rows = ROWS,
                                    .cols = COLS,
                                    .row_stride = COLS,
                                    .col_stride = 1});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_filling_from_rows_columns_and_another_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
