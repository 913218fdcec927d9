/* The order in which samples are taken. */
#include "data.h"
#include "support/scratch.h"

enum {
    MOST = 70
};

static void test_each_epoch_takes_every_sample_once(void **state) {
    (void)state;
    for (uint64_t samples = 1; samples <= MOST; samples++) {
        rs_data data = {.seed = 3, .shuffles = true, .samples = samples};
        for (uint64_t epoch = 0; epoch < 3; epoch++) {
            bool is_taken[MOST] = {false};
            for (uint64_t i = 0; i < samples; i++) {
                uint64_t sample = rs_data_sample_at(&data, epoch * samples + i);
                require(sample < samples && !is_taken[sample], "sample %d", (int)sample);
                is_taken[sample] = true;
            }
        }
    }
}

static void test_the_order_depends_on_seed_and_epoch(void **state) {
    (void)state;
    rs_data data = {.seed = 3, .shuffles = true, .samples = 1000};
    rs_data other_seed = {.seed = 4, .shuffles = true, .samples = 1000};
    rs_data unshuffled = {.samples = 1000};
    int coincidences = 0;
    for (uint64_t i = 0; i < 1000; i++) {
        uint64_t sample = rs_data_sample_at(&data, i);
        coincidences += (sample == i) + (sample == rs_data_sample_at(&data, 1000 + i)) +
                        (sample == rs_data_sample_at(&other_seed, i));
        assert_int_equal(rs_data_sample_at(&unshuffled, 2000 + i), i);
    }
    assert_in_range(coincidences, 0, 12);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_epoch_takes_every_sample_once),
        cmocka_unit_test(test_the_order_depends_on_seed_and_epoch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
