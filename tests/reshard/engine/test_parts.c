/* Targets that are written in whole parts: their bytes, what they read, and their file calls. The
 * expected bytes are those of tiles that are written as they are. */
#include "support/on_disk.h"

#include <stdatomic.h>
#include <sys/resource.h>

#define LLAMA(hidden, layers)                                                                      \
    "{\"model_type\": \"llama\", \"hidden_size\": " #hidden ", \"intermediate_size\": 200,"        \
    "\"vocab_size\": 300, \"num_hidden_layers\": " #layers ", \"num_attention_heads\": 8,"         \
    "\"num_key_value_heads\": 4, \"tie_word_embeddings\": true}"

#define LAYOUT(name, ...) ((rs_options){.format = (name), .request = {__VA_ARGS__}})
#define ZERO(stage, ranks)                                                                         \
    LAYOUT("deepspeed", .topology.sharding = (ranks), .strategy = (stage) + 1)
#define FUSED .fuse_qkv = RS_YES, .fuse_ffn = RS_YES

/* From batches of one part, which cut rows and heads, to one batch for all. */
static const rs_resources sizes[] = {
    {.memory = RS_LEAST_MEMORY, .part_bytes = 7000},
    {.memory = RS_MIB, .part_bytes = 20000, .threads = 3},
    {.memory = 16 * RS_MIB, .part_bytes = 50000, .threads = 2},
};

/* Returns what the batches of middle size read, in percent of what tiles read. */
static uint64_t check_route(scratch *s, rs_options from, rs_options to) {
    memory_disk *disk = disk_with_source(s, LLAMA(128, 2), from);
    disk->bytes_read = 0;
    assert_ok(convert_on(disk, "/source", "/expected", to, &s->err), &s->err);
    uint64_t read_by_tiles = disk->bytes_read;
    uint64_t percent = 0;
    for (size_t i = 0; i < RS_COUNT(sizes); i++) {
        char target[] = {'/', (char)('0' + i), 0};
        to.resources = sizes[i];
        disk->bytes_read = 0;
        assert_ok(convert_on(disk, "/source", target, to, &s->err), &s->err);
        require(memory_digest(disk, target) == memory_digest(disk, "/expected"),
                "%s to %s: sizes %zu give other files", from.format, to.format, i);
        percent = i == 1 ? 100 * disk->bytes_read / read_by_tiles : percent;
    }
    return percent;
}

static void test_what_is_stored_once_is_read_once(void **state) {
    rs_options fused = LAYOUT("paddle", .topology = {.tp = 2, .sharding = 3}, FUSED);
    assert_in_range(check_route(*state, fused, ZERO(RS_STAGE3, 7)), 95, 100);
    assert_in_range(check_route(*state, ZERO(RS_STAGE3, 7), LAYOUT("dcp", .topology.sharding = 5)),
                    95, 100);
}

/* A weight lies in other files than its master, and here on each of the ranks. */
static void test_replicas_share_most_of_their_reads(void **state) {
    rs_options replicated =
        LAYOUT("paddle", .topology = {.tp = 2, .sharding = 3}, .strategy = RS_V2 + 1, FUSED);
    assert_in_range(check_route(*state, ZERO(RS_STAGE3, 3), replicated), 100, 125);
    assert_in_range(check_route(*state, ZERO(RS_STAGE3, 3), ZERO(RS_STAGE2, 5)), 100, 125);
}

static void test_interleaved_and_computed_tensors(void **state) {
    rs_options megatron = LAYOUT("megatron", .topology.tp = 2);
    rs_options quantised = LAYOUT("hf", .dtype = RS_F8_E4M3);
    check_route(*state, LAYOUT("paddle", .topology.tp = 4), megatron);
    check_route(*state, megatron, LAYOUT("safetensors", .topology.tp = 0));
    check_route(*state, LAYOUT("native", .topology.tp = 2), quantised);
    check_route(*state, quantised, LAYOUT("hf", .dtype = RS_BF16));
}

/* Every element is read for its master, and again for weights in other batches. */
static void test_damage_is_caught_wherever_it_lies(void **state) {
    scratch *s = *state;
    memory_disk *disk = disk_with_source(s, LLAMA(64, 1), ZERO(RS_STAGE3, 1));
    rs_options to = LAYOUT("paddle", .topology = {.tp = 2, .sharding = 2}, .strategy = RS_V1 + 1);
    memory_bytes *largest = &disk->nodes[0]->content;
    for (int i = 0; i < disk->node_count; i++)
        if (disk->nodes[i]->content.size > largest->size)
            largest = &disk->nodes[i]->content;
    to.resources = sizes[0];
    for (uint64_t tenth = 1; tenth < 10; tenth++) {
        largest->bytes[largest->size / 10 * tenth] ^= 1;
        assert_refused(convert_on(disk, "/source", "/out", to, &s->err), &s->err, RS_ECORRUPT,
                       "do not match their checksum");
        largest->bytes[largest->size / 10 * tenth] ^= 1;
    }
}

/* The target leaves the weights to their masters, so no part holds those of the source. */
static void test_replicas_that_no_part_holds_are_compared(void **state) {
    scratch *s = *state;
    memory_disk *disk = scratch_disk_with(s, "/source", TEST_DATA "/paddle-hybrid/llama/tp2");
    rs_options to = LAYOUT("native", .topology.sharding = 3);
    rs_disk *files;
    rs_metadata *source;
    rs_arena arena = {0};
    assert_ok(rs_disk_new(&files, &disk->io, &arena, &s->err), &s->err);
    assert_ok(rs_metadata_open(&source, "/source", &to.open, files, &arena, &s->err), &s->err);
    RS_EACH (stored_box, source->stored_boxes) {
        const rs_extent *extent = stored_box->extents.items;
        int file = memory_find(disk, source->files.items[extent->file]->path);
        if (stored_box->is_replica && stored_box->slot == RS_WEIGHT)
            disk->nodes[file]->content.bytes[extent->offset] ^= 1;
    }
    rs_arena_free(&arena);
    to.resources = sizes[1];
    assert_refused(convert_on(disk, "/source", "/out", to, &s->err), &s->err, RS_ECORRUPT,
                   "copies of the weight");
}

static atomic_long syncs;
static atomic_long writes;

static int count_sync(const rs_io *io, int fd) {
    syncs++;
    return memory_fsync(io, fd);
}

static ssize_t count_write(const rs_io *io, int fd, const void *bytes, size_t size,
                           uint64_t offset) {
    writes++;
    return memory_pwrite(io, fd, bytes, size, offset);
}

/* 200 files, of which 16 can be open, get slices of 114 tensors. */
static void test_many_ranks_get_a_write_and_a_sync_for_each_file(void **state) {
    const long files = 200;
    scratch *s = *state;
    memory_disk *disk = disk_with_source(s, LLAMA(128, 4), LAYOUT("native", .topology.tp = 1));
    rs_options to = ZERO(RS_STAGE3, files / 2);
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    to.resources = (rs_resources){.memory = 16 * RS_MIB, .journal_interval = 256 * RS_KIB};
    disk->io.fsync = count_sync;
    disk->io.pwrite = count_write;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 64, .rlim_max = usual.rlim_max});
    rs_status status = convert_on(disk, "/source", "/out", to, &s->err);
    setrlimit(RLIMIT_NOFILE, &usual);
    assert_ok(status, &s->err);
    assert_in_range(syncs, files, files + 40);
    assert_in_range(writes, files, files + 40);
    assert_int_equal(fingerprint_on(disk, "/out"), fingerprint_on(disk, "/source"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_what_is_stored_once_is_read_once),
        scratch_test(test_replicas_share_most_of_their_reads),
        scratch_test(test_interleaved_and_computed_tensors),
        scratch_test(test_damage_is_caught_wherever_it_lies),
        scratch_test(test_replicas_that_no_part_holds_are_compared),
        scratch_test(test_many_ranks_get_a_write_and_a_sync_for_each_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
