/* Conversions on a machine with pages of 64 KiB, as many Arm hosts have. */
#include "support/on_disk.h"

#define SAMPLE TEST_DATA "/paddle-hybrid/llama-fp32/sharding2-v1"

static long page_bytes; /* 0 for this machine's */

long __sysconf(int name);

/* Stands in for the C library's. The sanitizers call it before they are ready. */
__attribute__((no_sanitize("address", "thread", "undefined"))) long sysconf(int name) {
    return name == _SC_PAGESIZE && page_bytes ? page_bytes : __sysconf(name);
}

static void test_small_budgets_give_the_same_bytes(void **state) {
    static const rs_resources budgets[] = {
        {.memory = RS_LEAST_MEMORY, .threads = 1},
        {.memory = 256 * RS_KIB, .threads = 4},
        {.memory = RS_MIB, .threads = 16},
        {.memory = RS_MIB, .threads = 2},
    };
    scratch *s = *state;
    memory_disk *start = scratch_disk_with(s, "/source", SAMPLE);
    rs_options options = {.format = "native", .request.topology.tp = 2, .verifies = true};
    assert_ok(convert_on(start, "/source", "/expected", options, &s->err), &s->err);
    for (size_t i = 0; i < RS_COUNT(budgets); i++) {
        memory_disk *disk = scratch_disk(s, memory_disk_new(start));
        options.resources = budgets[i];
        page_bytes = 64 * RS_KIB;
        rs_status status = convert_on(disk, "/source", "/out", options, &s->err);
        page_bytes = 0;
        assert_ok(status, &s->err);
        assert_int_equal(memory_digest(disk, "/out"), memory_digest(start, "/expected"));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_small_budgets_give_the_same_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
