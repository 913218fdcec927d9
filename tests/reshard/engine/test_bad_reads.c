/* The files are sound, but one read gives a flipped bit in a tensor. A conversion must then fail,
 * or give the right bytes because it had no use for that bit. */
#include "support/on_disk.h"
#include "tensor/file_index.h"

#define LLAMA                                                                                      \
    "{\"model_type\": \"llama\", \"hidden_size\": 128, \"intermediate_size\": 256,"                \
    "\"vocab_size\": 300, \"num_hidden_layers\": 1, \"num_attention_heads\": 8,"                   \
    "\"num_key_value_heads\": 4, \"tie_word_embeddings\": true}"
#define ERNIE_WITH_MTP                                                                             \
    "{\"model_type\": \"ernie4_5_moe\", \"hidden_size\": 32, \"intermediate_size\": 32,"           \
    "\"vocab_size\": 64, \"num_hidden_layers\": 2, \"num_attention_heads\": 4,"                    \
    "\"num_key_value_heads\": 2, \"moe_num_experts\": 2, \"moe_k\": 1,"                            \
    "\"moe_intermediate_size\": 8, \"num_nextn_predict_layers\": 1}"
#define LAYOUT(name, ...) ((rs_options){.format = (name), .request = {__VA_ARGS__}})
#define ZERO(stage, ranks)                                                                         \
    LAYOUT("deepspeed", .topology.sharding = (ranks), .strategy = (stage) + 1)
#define MOST_TRIALS 150

static struct {
    rs_file_index index; /* of the source */
    rs_arena arena;
    long reads;    /* so far, of those that could be spoiled */
    long bad_read; /* counted from 1 */
} flaky;

static bool lies_in_tensor(memory_disk *disk, int fd, uint64_t offset) {
    const rs_metadata *source = flaky.index.metadata;
    rs_extents found = {0};
    rs_error err;
    for (size_t file = 0; file < source->files.count; file++)
        if (memory_find(disk, source->files.items[file]->path) == disk->opened[fd] - 1)
            assert_ok(rs_file_index_find(&found, &flaky.index, file, offset, offset + 1,
                                         &flaky.arena, &err),
                      &err);
    return found.count > 0;
}

static ssize_t flaky_pread(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    memory_disk *disk = (memory_disk *)io;
    ssize_t count = memory_pread(io, fd, bytes, size, offset);
    ssize_t at = count / 8 | 3; /* the high byte of a float, which no rounding hides */
    pthread_mutex_lock(&disk->lock);
    if (at < count && lies_in_tensor(disk, fd, offset + at) && ++flaky.reads == flaky.bad_read)
        ((char *)bytes)[at] ^= 1;
    pthread_mutex_unlock(&disk->lock);
    return count;
}

/* Gives the digest of the result, or 0 if the conversion was refused. */
static uint64_t convert_with_bad_read(scratch *s, const memory_disk *start, rs_options to,
                                      long bad_read) {
    memory_disk *disk = memory_disk_new(start);
    disk->io.pread = flaky_pread;
    flaky.reads = 0;
    flaky.bad_read = bad_read;
    rs_status status = convert_on(disk, "/source", "/out", to, &s->err);
    uint64_t digest = memory_digest(disk, "/out");
    require(status == RS_OK || (status == RS_ECORRUPT && digest == 0 && bad_read), "%s",
            s->err.message);
    require(memory_digest(disk, "/out.partial") == 0, "work with a bad read is kept");
    memory_disk_free(disk);
    rs_arena_free(&flaky.arena);
    return digest;
}

static void check_route(scratch *s, memory_disk *disk, rs_options to) {
    rs_disk *files;
    rs_metadata *source;
    assert_ok(rs_disk_new(&files, &disk->io, &s->arena, &s->err), &s->err);
    assert_ok(rs_metadata_open(&source, "/source", &to.open, files, &s->arena, &s->err), &s->err);
    assert_ok(rs_file_index_build(&flaky.index, source, source->files.count, &s->arena, &s->err),
              &s->err);
    uint64_t expected = convert_with_bad_read(s, disk, to, 0);
    long reads = flaky.reads;
    long step = reads / MOST_TRIALS + 1;
    long refusals = 0;
    for (long first = 0; first < reads; first += step) {
        long bad_read = first + 1 + (long)(rs_mix(first) % step);
        uint64_t digest = convert_with_bad_read(s, disk, to, bad_read);
        require(digest == 0 || digest == expected, "read %ld of %ld gave a wrong checkpoint",
                bad_read, reads);
        refusals += digest == 0;
    }
    assert_true(refusals > 0);
}

static void test_replicas_in_other_batches(void **state) {
    rs_options to = ZERO(RS_STAGE2, 3);
    to.resources = (rs_resources){.memory = 256 * RS_KIB, .part_bytes = 30000};
    check_route(*state, disk_with_source(*state, LLAMA, ZERO(RS_STAGE3, 1)), to);
}

static void test_scales_that_tiles_share(void **state) {
    rs_options to = LAYOUT("hf", .dtype = RS_BF16);
    to.resources.memory = 128 * RS_KIB;
    check_route(*state, disk_with_source(*state, LLAMA, LAYOUT("hf", .dtype = RS_F8_E4M3)), to);
}

static void test_interleaved_rows(void **state) {
    rs_options to = LAYOUT("native", .topology.tp = 2, .is_weights_only = true);
    rs_options from = LAYOUT("dcp", .dialect = "torchtitan");
    check_route(*state, disk_with_source(*state, LLAMA, from), to);
}

/* The MTP layer stays behind, and shares ZeRO's flat buffers with the other layers. */
static void test_blocks_that_are_used_in_part(void **state) {
    const char *dropped = "mtp";
    check_route(*state, disk_with_source(*state, ERNIE_WITH_MTP, ZERO(RS_STAGE2, 2)),
                LAYOUT("megatron", .drops = {.items = &dropped, .count = 1}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_replicas_in_other_batches),
        scratch_test(test_scales_that_tiles_share),
        scratch_test(test_interleaved_rows),
        scratch_test(test_blocks_that_are_used_in_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
