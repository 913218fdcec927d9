/* QKV and gate/up are one product each, in both passes. */
#include "trainers.h"

/* Of small-llama.json. */
enum {
    STEPS = 3,
    LAYERS = 4,
    KV_ROWS = 64,
    QKV_ROWS = 128 + 2 * KV_ROWS, /* as many as the head has */
    GATE_UP_ROWS = 2 * 384
};

static rs_device original;
/* Products by their size along a weight's rows: forwards, for the input's gradient, and for the
 * weight's. */
static int counts[3][GATE_UP_ROWS + 1];

static void counting_matmul(rs_device *device, rs_matrix c, rs_matrix a, rs_matrix b,
                            bool accumulate) {
    const uint64_t sizes[] = {c.cols, a.cols, c.rows};
    for (size_t i = 0; i < RS_COUNT(sizes); i++) {
        assert_in_range(sizes[i], 1, GATE_UP_ROWS);
        counts[i][sizes[i]]++;
    }
    original.matmul(device, c, a, b, accumulate);
}

static void assert_joined(scratch *s, const char *run, const char *flag) {
    rs_train_context *trainer = prepare(s, run, flag);
    original = *trainer->device;
    trainer->device->matmul = counting_matmul;
    memset(counts, 0, sizeof counts);
    run_to_the_end(s, trainer);
    for (size_t i = 0; i < RS_COUNT(counts); i++) {
        assert_int_equal(counts[i][GATE_UP_ROWS], STEPS * LAYERS);
        assert_int_equal(counts[i][QKV_ROWS], STEPS * (LAYERS + 1));
        assert_int_equal(counts[i][KV_ROWS], 0);
    }
}

static void test_projections_of_one_input_are_one_product(void **state) {
    assert_joined(*state, "bf16", NULL);
    assert_joined(*state, "fp32", "--precision=fp32");
    assert_joined(*state, "releasing", "--release-grads");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_projections_of_one_input_are_one_product),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
