/* Every way in which a tile can reach the target, with tensors of many slices and two checksum
 * blocks. The expected files are synthesized in the target's layout, which reads no file. */
#include "support/on_disk.h"

#define LLAMA(hidden)                                                                              \
    "{\"model_type\": \"llama\", \"hidden_size\": " #hidden ", \"intermediate_size\": 328,"        \
    "\"vocab_size\": 2100, \"num_hidden_layers\": 1, \"num_attention_heads\": 8,"                  \
    "\"num_key_value_heads\": 4, \"tie_word_embeddings\": true}"

static const char even_rows[] = LLAMA(512);
static const char odd_rows[] = LLAMA(528); /* which no loop copies and checksums in one pass */

#define LAYOUT(name, ...) ((rs_options){.format = (name), .request.topology = {__VA_ARGS__}})

typedef bool cache_model(const rs_io *io, int fd, uint64_t offset, uint64_t size);

static bool holds_everything(const rs_io *io, int fd, uint64_t offset, uint64_t size) {
    (void)io;
    (void)fd;
    (void)offset;
    (void)size;
    return true;
}

/* Its answers for a read item and for its slices differ, as when pages are evicted. */
static bool holds_some(const rs_io *io, int fd, uint64_t offset, uint64_t size) {
    (void)io;
    (void)fd;
    return rs_mix(offset + size) % 2 == 0;
}

static cache_model *const caches[] = {NULL, holds_everything, holds_some};

static void synthesize(scratch *s, memory_disk *disk, const char *path, rs_options options) {
    rs_report *report;
    options.io = &disk->io;
    assert_ok(rs_synth(&report, "/config.json", path, &options, &s->err), &s->err);
    rs_report_free(report);
}

/* A lone safetensors file has what was carried along in its header, which is left out. */
static uint64_t digest_of(const memory_disk *disk, const char *path) {
    const memory_node *node = disk->nodes[memory_find(disk, path)];
    uint64_t start;
    if (node->is_folder)
        return memory_digest(disk, path);
    memcpy(&start, node->content.bytes, sizeof start);
    start += sizeof start;
    return rs_crc32(node->content.bytes + start, node->content.size - start);
}

static void check_route(scratch *s, const char *config, rs_options from, rs_options to) {
    memory_disk *disk = disk_with_source(s, config, from);
    synthesize(s, disk, "/expected", to);
    uint64_t expected = digest_of(disk, "/expected");
    for (size_t i = 0; i < RS_COUNT(caches); i++) {
        char target[] = {'/', (char)('0' + i), 0};
        disk->io.is_cached = caches[i];
        assert_ok(convert_on(disk, "/source", target, to, &s->err), &s->err);
        require(digest_of(disk, target) == expected, "cache %zu gives other files", i);
    }
}

/* Stage 3 cuts the embedding in mid-row, so a write item is filled from several read items.
 */
static void test_other_flat_ranges(void **state) {
    rs_options whole = LAYOUT("native", .tp = 1, .sharding = 5);
    rs_options sliced = LAYOUT("native", .tp = 1, .sharding = 8);
    whole.request.strategy = RS_V1 + 1;
    sliced.request.strategy = RS_STAGE3 + 1;
    check_route(*state, even_rows, sliced, whole);
    check_route(*state, odd_rows, sliced, whole);
    check_route(*state, even_rows, whole, sliced);
}

static void test_splitting_and_merging(void **state) {
    rs_options whole = LAYOUT("native", .tp = 1, .sharding = 1);
    rs_options split = LAYOUT("native", .tp = 4, .sharding = 1);
    check_route(*state, even_rows, whole, split);
    check_route(*state, even_rows, split, whole);
}

static void test_transposing(void **state) {
    check_route(*state, even_rows, LAYOUT("paddle", .tp = 2, .sharding = 2),
                LAYOUT("safetensors", .tp = 0));
}

/* A small staging buffer cuts a tensor into several read items, which are joined where cached. */
static void test_transposing_several_read_items(void **state) {
    rs_options to = LAYOUT("safetensors", .tp = 0);
    to.resources.threads = 1;
    to.resources.memory = 3 * RS_MIB;
    check_route(*state, even_rows, LAYOUT("paddle", .tp = 1, .sharding = 2), to);
    check_route(*state, odd_rows, LAYOUT("paddle", .tp = 1, .sharding = 2), to);
}

static void test_damage_is_caught_on_each_way(void **state) {
    scratch *s = *state;
    memory_disk *disk = disk_with_source(s, even_rows, LAYOUT("native", .tp = 1));
    memory_node *largest = disk->nodes[0];
    for (int i = 0; i < disk->node_count; i++)
        if (disk->nodes[i]->content.size > largest->content.size)
            largest = disk->nodes[i];
    largest->content.bytes[largest->content.size / 2] ^= 1;
    for (size_t i = 0; i < RS_COUNT(caches); i++) {
        disk->io.is_cached = caches[i];
        for (int tp = 1; tp <= 2; tp++) {
            rs_options to = LAYOUT("native", .tp = tp, .sharding = 2);
            assert_refused(convert_on(disk, "/source", "/target", to, &s->err), &s->err,
                           RS_ECORRUPT, "do not match their checksum");
        }
    }
}

/* A tile of 4 MiB that goes to four files touches at most ten blocks, though it has 16 slices. */
static void test_the_journal_has_one_term_for_each_block_of_a_tile(void **state) {
    const uint64_t most_tiles = 33; /* three slots of ten tensors, one of them cut in two */
    const uint64_t most_bytes_for_each = 40 + 32 * (10 + 1);
    scratch *s = *state;
    memory_disk *disk = disk_with_source(s, even_rows, LAYOUT("paddle", .tp = 1, .sharding = 2));
    rs_options to = LAYOUT("paddle", .tp = 4);
    int first_new = disk->node_count;
    to.resources.journal_interval = 1;
    assert_ok(convert_on(disk, "/source", "/target", to, &s->err), &s->err);
    uint64_t journal_bytes = 0;
    for (int i = first_new; i < disk->node_count; i++)
        if (rs_same(disk->nodes[i]->place.name, "0")) /* a removed file keeps its node */
            journal_bytes += disk->nodes[i]->content.size;
    assert_in_range(journal_bytes, 1, most_tiles * most_bytes_for_each);
}

static uint64_t bytes_read_out_of_step;

/* A read into the staging buffer lands at its offset's place in a page. */
static ssize_t count_reads_out_of_step(const rs_io *io, int fd, void *bytes, size_t size,
                                       uint64_t offset) {
    if (((uintptr_t)bytes - offset) % 4096 != 0)
        bytes_read_out_of_step += size;
    return memory_pread(io, fd, bytes, size, offset);
}

static uint64_t percent_read_in_place(scratch *s, cache_model *cache) {
    memory_disk *disk = disk_with_source(s, even_rows, LAYOUT("native", .tp = 1, .sharding = 1));
    rs_options to = LAYOUT("native", .sharding = 2);
    disk->io.is_cached = cache;
    disk->io.pread = count_reads_out_of_step;
    disk->bytes_read = 0;
    bytes_read_out_of_step = 0;
    assert_ok(convert_on(disk, "/source", "/target", to, &s->err), &s->err);
    return 100 * bytes_read_out_of_step / disk->bytes_read;
}

static void test_only_cached_bytes_are_read_in_place(void **state) {
    assert_in_range(percent_read_in_place(*state, holds_everything), 50, 100);
    assert_int_equal(percent_read_in_place(*state, NULL), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_other_flat_ranges),
        scratch_test(test_splitting_and_merging),
        scratch_test(test_transposing),
        scratch_test(test_transposing_several_read_items),
        scratch_test(test_damage_is_caught_on_each_way),
        scratch_test(test_the_journal_has_one_term_for_each_block_of_a_tile),
        scratch_test(test_only_cached_bytes_are_read_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
