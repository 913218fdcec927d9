#include "copy/crc.h"
#include "kernels/copy/crc_copy.h"
#include "kernels/copy/loops.h"
#include "support/scratch.h"

/* The definition, a bit at a time. */
static uint32_t slow_crc(const char *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned char)bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? crc >> 1 ^ 0xEDB88320 : crc >> 1;
    }
    return ~crc;
}

static void test_crc_follows_the_definition(void **state) {
    const char *bytes = scratch_noise(*state, 700, 1);
    assert_int_equal(rs_crc32("123456789", 9), 0xCBF43926);
    assert_int_equal(rs_crc32(NULL, 0), 0);
    for (size_t size = 0; size < 600; size++)
        assert_int_equal(rs_crc32(bytes + size % 7, size), slow_crc(bytes + size % 7, size));
}

static void test_crc_of_zeros(void **state) {
    static const size_t sizes[] = {0, 1, 255, 256, 257, 65535, 65536, 200001};
    const char *zeros = scratch_alloc(*state, 200001);
    for (size_t i = 0; i < RS_COUNT(sizes); i++)
        assert_int_equal(rs_crc32_of_zeros(sizes[i]), slow_crc(zeros, sizes[i]));
    assert_int_equal(rs_crc32_of_zeros(UINT64_C(5) << 30), 0x193838C3); /* from Python's zlib */
}

/* The polynomial is primitive, so shifting by 2^32 - 1 bytes changes nothing. */
static void test_terms_shift_by_any_distance(void **state) {
    (void)state;
    for (int shift = 0; shift < 32; shift++)
        assert_int_equal(rs_crc32_term("abc", 3, ((uint64_t)UINT32_MAX << shift) + 5),
                         rs_crc32_term("abc\0\0\0\0", 8, 0));
}

static void test_terms_combine_and_zeros_can_be_left_out(void **state) {
    static const size_t cuts[] = {0, 0, 1, 300, 4096, 70001, 70002, 150000};
    const size_t size = 150000;
    char *bytes = scratch_noise(*state, size, 2);
    memset(bytes + 300, 0, 4096 - 300);
    uint32_t crc = rs_crc32_of_zeros(size);
    for (size_t i = RS_COUNT(cuts) - 1; i > 0; i--)
        if (cuts[i - 1] != 300)
            crc ^= rs_crc32_term(bytes + cuts[i - 1], cuts[i] - cuts[i - 1], size - cuts[i]);
    assert_int_equal(crc, slow_crc(bytes, size));
}

static void test_every_table_folds_to_the_same_term(void **state) {
    char *bytes = scratch_noise(*state, 4 * RS_FOLD_BYTES + 1, 3);
    char folded[RS_FOLD_BYTES];
    memset(bytes + 1 + 3 * RS_FOLD_BYTES, 0, RS_FOLD_BYTES);
    uint32_t term = slow_crc(bytes + 1, 4 * RS_FOLD_BYTES) ^ rs_crc32_of_zeros(4 * RS_FOLD_BYTES);
    for (const rs_loops *const *loops = rs_all_loops; *loops; loops++) {
        if ((*loops)->is_usable && !(*loops)->is_usable())
            continue;
        (*loops)->fold(folded, bytes + 1, 3);
        assert_int_equal(slow_crc(folded, RS_FOLD_BYTES) ^ rs_crc32_of_zeros(RS_FOLD_BYTES), term);
    }
}

static void test_terms_of_lengths_around_a_fold(void **state) {
    const char *bytes = scratch_noise(*state, 9 * RS_FOLD_BYTES, 4);
    for (size_t rounds = 5; rounds <= 8; rounds++)
        for (size_t size = rounds * RS_FOLD_BYTES - 1; size <= rounds * RS_FOLD_BYTES + 1; size++)
            assert_int_equal(rs_crc32_term(bytes + rounds, size, 0) ^ rs_crc32_of_zeros(size),
                             slow_crc(bytes + rounds, size));
}

static void check_copy(scratch *s, const rs_crc_copier *copier, size_t count, size_t bytes,
                       size_t gap) {
    const size_t following = 11;
    size_t size = (count - 1) * (bytes + gap) + bytes + following;
    char *message = scratch_alloc(s, size);
    char *expected = scratch_alloc(s, count * (bytes + 3) + 1);
    char *copy = scratch_alloc(s, count * (bytes + 3) + 1);
    const char *src = scratch_noise(s, count * (bytes + 5), bytes + count);
    for (size_t row = 0; row < count; row++) {
        memcpy(message + row * (bytes + gap), src + 5 + row * (bytes + 5), bytes);
        memcpy(expected + 1 + row * (bytes + 3), src + 5 + row * (bytes + 5), bytes);
    }
    rs_rows rows = {.count = count,
                    .bytes = bytes,
                    .dst = copy + 1,
                    .dst_pitch = bytes + 3,
                    .src = src + 5,
                    .src_pitch = bytes + 5,
                    .message_pitch = bytes + gap};
    uint32_t term = rs_crc32_copy_with(copier, &rows, following);
    assert_int_equal(term ^ rs_crc32_of_zeros(size), slow_crc(message, size));
    assert_int_equal(memcmp(copy, expected, count * (bytes + 3) + 1), 0);
}

static void test_every_copier_copies_rows_and_gives_their_term(void **state) {
    static const size_t lengths[] = {1, 128, 255, 256, 257, 512, 1000, 2048};
    static const size_t gaps[] = {0, 1, 256, 70001};
    for (const rs_crc_copier *copier = rs_crc_copiers;; copier++) {
        if (copier->is_usable && !copier->is_usable()) {
            print_message("left out: copier %td, which this CPU lacks\n", copier - rs_crc_copiers);
            continue;
        }
        for (size_t i = 0; i < RS_COUNT(lengths); i++)
            for (size_t j = 0; j < RS_COUNT(gaps); j++)
                for (size_t count = 1; count <= 3; count++)
                    check_copy(*state, copier, count, lengths[i], gaps[j]);
        if (!copier->loop)
            return;
    }
}

/* The source is (cols, count), with a spare element after each of its rows. The copy starts
 * `before` bytes into a cache line. */
static void check_transposing(scratch *s, const rs_crc_copier *copier, const rs_dtype types[2],
                              const size_t shape[2], size_t gap, size_t before) {
    size_t count = shape[0];
    size_t cols = shape[1];
    size_t from = rs_dtype_size(types[0]);
    size_t to = rs_dtype_size(types[1]);
    size_t pitch = (cols + gap) * to;
    size_t size = count * pitch;
    char *message = scratch_alloc(s, size);
    char *room = scratch_alloc(s, size + 128);
    char *copy = room + -(uintptr_t)room % 64 + before;
    char *src = (char *)scratch_noise(s, cols * (count + 1) * from, count + cols);
    for (size_t i = 0; i < count * cols; i++) {
        rs_matrix element =
            rs_dense(src + (i % cols * (count + 1) + i / cols) * from, types[0], 1, 1);
        rs_matrix place = rs_dense(message + i / cols * pitch + i % cols * to, types[1], 1, 1);
        rs_matrix_copy(&place, &element);
    }
    rs_rows rows = {.count = count,
                    .bytes = cols * to,
                    .dst = copy,
                    .dst_pitch = pitch,
                    .src = src,
                    .src_pitch = from,
                    .message_pitch = pitch,
                    .src_step = (count + 1) * from,
                    .src_dtype = types[0],
                    .dst_dtype = types[1]};
    uint32_t term = rs_crc32_copy_with(copier, &rows, gap * to);
    assert_int_equal(term ^ rs_crc32_of_zeros(size), rs_crc32(message, size));
    assert_int_equal(memcmp(copy, message, size), 0);
}

static void test_every_copier_transposes_and_casts_rows(void **state) {
    static const rs_dtype types[][2] = {{RS_F32, RS_F32}, {RS_F32, RS_BF16}, {RS_BF16, RS_BF16},
                                        {RS_F16, RS_F32}, {RS_U8, RS_U8},    {RS_F64, RS_F64}};
    static const size_t shapes[][2] = {{1, 1},   {3, 17},  {16, 32}, {50, 32},
                                       {35, 64}, {70, 15}, {33, 150}};
    /* The elements from one row to the next, or 0 for no gap, and the bytes before the first. */
    static const size_t places[][2] = {{0, 0},    {0, 8},    {320, 0},  {320, 2},  {320, 4},
                                       {320, 24}, {320, 45}, {320, 60}, {320, 62}, {301, 45}};
    for (const rs_crc_copier *copier = rs_crc_copiers;; copier++) {
        if (copier->is_usable && !copier->is_usable())
            continue;
        for (size_t i = 0; i < RS_COUNT(types); i++)
            for (size_t j = 0; j < RS_COUNT(shapes); j++)
                for (size_t k = 0; k < RS_COUNT(places); k++)
                    check_transposing(*state, copier, types[i], shapes[j],
                                      places[k][0] ? places[k][0] - shapes[j][1] : 0, places[k][1]);
        if (!copier->loop)
            return;
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_crc_follows_the_definition),
        scratch_test(test_crc_of_zeros),
        scratch_test(test_every_table_folds_to_the_same_term),
        scratch_test(test_terms_of_lengths_around_a_fold),
        scratch_test(test_every_copier_copies_rows_and_gives_their_term),
        scratch_test(test_every_copier_transposes_and_casts_rows),
        cmocka_unit_test(test_terms_shift_by_any_distance),
        scratch_test(test_terms_combine_and_zeros_can_be_left_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
