/* Real checkpoints with a few bytes changed as they are read. Whatever the result, nothing may
 * crash, hang or leak, which the sanitizers watch. RESHARD_MUTATIONS sets the tries for each. */
#include "support/scratch.h"

#include "reshard/api/command.h"

#include <stdatomic.h>

typedef struct mutating_io {
    rs_io io;
    atomic_ullong reads;
    uint64_t mutated_read; /* counted from 1 */
    uint64_t seed;
} mutating_io;

/* Digits and small numbers change sizes and counts, where a random byte would break the syntax. */
static void mutate(unsigned char *byte, uint64_t random) {
    static const unsigned char extremes[] = {0, 1, 0x7F, 0x80, 0xFF};
    if (*byte >= '0' && *byte <= '9')
        *byte = '0' + random % 10;
    else if (random % 3 == 0)
        *byte = extremes[random / 3 % sizeof extremes];
    else
        *byte += random % 3 == 1 ? 1 : random >> 8;
}

static ssize_t mutating_pread(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    mutating_io *m = (mutating_io *)io;
    ssize_t got = rs_posix_io.pread(io, fd, bytes, size, offset);
    if (++m->reads != m->mutated_read || got <= 0)
        return got;
    for (uint64_t i = 0; i <= m->seed % 3; i++)
        mutate((unsigned char *)bytes + rs_mix(m->seed + i) % got, rs_mix(~m->seed + i));
    return got;
}

static rs_status plan(scratch *s, const char *source, mutating_io *m) {
    m->io = rs_posix_io;
    m->io.pread = mutating_pread;
    rs_options options = {.io = &m->io, .format = "native", .is_dry_run = true};
    rs_report *report;
    rs_status status = rs_convert(&report, source, scratch_path(s, "out"), &options, &s->err);
    rs_report_free(report);
    return status;
}

static void test_mutated_samples(void **state) {
    static const char *const samples[] = {
        TEST_DATA "/paddle-hybrid/llama-tied/pp2-sharding2-v1",
        TEST_DATA "/paddle-hybrid/llama/sharding2-v2-plain",
        TEST_DATA "/paddle-hybrid/llama/sharding2-stage3",
        TEST_DATA "/paddle-hybrid/gpt/tp2",
        TEST_DATA "/paddle-unified/llama/sharding2-v2",
        TEST_DATA "/paddle-flex/ernie-tied/tp2-sharding2-v2",
        TEST_DATA "/paddle-flex/llama/expected.safetensors",
        TEST_DATA "/dcp/dp2",
        TEST_DATA "/deepspeed/zero2-dp2",
        TEST_DATA "/deepspeed/zero3-dp2",
        TEST_DATA "/huggingface/gpt2",
        TEST_DATA "/megatron/tp2-dp2-buckets",
        TEST_DATA "/megatron/tp2-pp2-legacy",
    };
    scratch *s = *state;
    const char *setting = getenv("RESHARD_MUTATIONS");
    uint64_t tries = setting ? strtoull(setting, NULL, 10) : 30;
    uint64_t refusals = 0;
    for (size_t i = 0; i < RS_COUNT(samples); i++) {
        mutating_io sound = {0};
        assert_ok(plan(s, samples[i], &sound), &s->err);
        for (uint64_t attempt = 0; attempt < tries; attempt++) {
            uint64_t seed = rs_mix(i * tries + attempt);
            mutating_io m = {.mutated_read = 1 + rs_mix(seed) % sound.reads, .seed = seed};
            rs_status status = plan(s, samples[i], &m);
            require(status != RS_ENOMEM, "%s, try %" PRIu64 ": %s", samples[i], attempt,
                    s->err.message);
            refusals += status != RS_OK;
        }
    }
    require(refusals > tries, "only %" PRIu64 " mutations were noticed", refusals);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_mutated_samples)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
