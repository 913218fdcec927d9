/* One bit of a checkpoint that we wrote flips. A conversion may succeed only if it has no use for
 * that bit, as for a weight that it makes from the master. */
#include "support/on_disk.h"

/* In a file that users edit, a flip passes for an edit. It is reported, or refused as bad JSON. */
static void assert_edit_is_named(scratch *s, memory_disk *disk, const char *name) {
    rs_report *report;
    rs_options options = {.io = &disk->io, .resources.threads = 1};
    rs_status status = rs_verify(&report, "/ours", &options, &s->err);
    const char *text = status == RS_OK ? rs_report_text(report) : s->err.message;
    require(strstr(text, name), "%s: %s", name, text);
    rs_report_free(report);
}

static void assert_flips_are_caught(scratch *s, const char *format, uint64_t tries) {
    memory_disk *disk =
        scratch_disk_with(s, "/sample", TEST_DATA "/paddle-hybrid/llama-fp32/sharding2-v1");
    rs_options options = {.format = format};
    RS_ARRAY(memory_node *) files = {0};
    int first = disk->node_count;
    assert_ok(convert_on(disk, "/sample", "/ours", options, &s->err), &s->err);
    files.items = scratch_alloc(s, disk->node_count * sizeof(memory_node *));
    for (int i = first; i < disk->node_count; i++)
        if (disk->nodes[i]->content.size > 0 && disk->nodes[i]->place.parent != MEMORY_DISK_NOWHERE)
            files.items[files.count++] = disk->nodes[i];
    require(files.count > 1, "%s has no files", format);
    memory_disk *sound = scratch_disk(s, memory_disk_new(disk));
    assert_ok(convert_on(sound, "/ours", "/out", options, &s->err), &s->err);
    uint64_t expected = memory_digest(sound, "/out");
    for (uint64_t attempt = 0; attempt < tries; attempt++) {
        memory_node *file = files.items[attempt % files.count];
        uint64_t bit = rs_mix(rs_hash_name(format) + attempt) % (8 * file->content.size);
        unsigned char *byte = (unsigned char *)file->content.bytes + bit / 8;
        *byte ^= 1U << bit % 8;
        memory_disk *flipped = memory_disk_new(disk);
        *byte ^= 1U << bit % 8;
        if (rs_ends_with(file->place.name, "config.json") ||
            rs_same(file->place.name, "trainer_state.json")) {
            assert_edit_is_named(s, scratch_disk(s, flipped), file->place.name);
            continue;
        }
        rs_report *report = verify_on(flipped, "/ours");
        require(!rs_report_is_clean(report) && strstr(rs_report_text(report), file->place.name),
                "%s: bit %" PRIu64 " of %s: %s", format, bit, file->place.name,
                rs_report_text(report));
        rs_report_free(report);
        rs_status status = convert_on(flipped, "/ours", "/out", options, &s->err);
        if (status != RS_OK)
            assert_refused(status, &s->err, RS_ECORRUPT, file->place.name);
        assert_int_equal(memory_digest(flipped, "/out"), status == RS_OK ? expected : 0);
        memory_disk_free(flipped);
    }
}

static void test_any_flipped_bit_is_caught(void **state) {
    static const char *const formats[] = {"native", "paddle", "paddle-unified", "paddle-flex",
                                          "hf",     "dcp",    "deepspeed",      "megatron"};
    for (size_t i = 0; i < RS_COUNT(formats); i++)
        assert_flips_are_caught(*state, formats[i], getenv("RESHARD_LARGE") ? 1000 : 125);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_any_flipped_bit_is_caught)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
