/* How much of its source a conversion reads. */
#include "support/on_disk.h"

static uint64_t bytes_read_by(scratch *s, const memory_disk *start, const char *source,
                              rs_options options) {
    memory_disk *disk = memory_disk_new(start);
    assert_ok(convert_on(disk, source, "/out", options, &s->err), &s->err);
    uint64_t bytes = disk->bytes_read;
    memory_disk_free(disk);
    return bytes;
}

/* 8 shards of a master and two moments, with 3.1 million elements each. */
static void test_reads_only_what_is_needed_once(void **state) {
    static const char config[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 512, \"intermediate_size\": 1024,"
        "\"vocab_size\": 512, \"num_hidden_layers\": 1, \"num_attention_heads\": 8}";
    const double slot_bytes = 4.0 * (2 * 512 * 512 + 4 * 512 * 512 + 3 * 512 * 1024);
    scratch *s = *state;
    memory_disk *disk = scratch_disk(s, memory_disk_new(NULL));
    rs_options options = {.io = &disk->io, .format = "paddle", .request = {.topology.sharding = 8}};
    rs_report *report;
    disk->capacity = RS_GIB;
    memory_disk_put(disk, "/config.json", config, strlen(config));
    assert_ok(rs_synth(&report, "/config.json", "/source", &options, &s->err), &s->err);
    rs_report_free(report);
    rs_options split = {.request.topology.tp = 8, .resources.memory = 8 * RS_MIB};
    rs_options weights = {.format = "safetensors", .request.is_weights_only = true};
    assert_in_range(100 * bytes_read_by(s, disk, "/source", split) / (3 * slot_bytes), 100, 105);
    assert_in_range(100 * bytes_read_by(s, disk, "/source", weights) / slot_bytes, 100, 110);

    /* On 7 ranks each zip entry has padding, which its CRC covers. */
    options = (rs_options){.format = "deepspeed",
                           .request = {.topology.sharding = 7, .strategy = RS_STAGE3 + 1}};
    assert_ok(convert_on(disk, "/source", "/zero", options, &s->err), &s->err);
    assert_int_equal(disk->io.remove(&disk->io, "/zero/reshard.json"), 0);
    assert_in_range(100 * bytes_read_by(s, disk, "/zero", weights) / slot_bytes, 100, 110);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_reads_only_what_is_needed_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
