/* rs_load, with a thread for each rank. */
#include "support/ranks.h"

#include "store/json.h"

#define MOST_RANKS 5
#define MOST_WORDS 65536
#define FUSED TEST_DATA "/paddle-hybrid/llama-fused"
#define GATE_UP "llama.layers.1.mlp.gate_up_fused_proj.weight"
#define ROWS 1201 /* so the tensor has two of reshard's checksum blocks */
#define COLS 1001

typedef struct rank_state {
    struct world *world;
    int rank;
    rs_local_shard shards[2];
    size_t count;
    rs_status status;
    rs_error err;
    uint64_t bytes_read;
} rank_state;

typedef struct world {
    int ranks;
    rs_checkpoint *checkpoint;
    rs_options *options;
    thread_job *job;
    rank_state each[MOST_RANKS];
} world;

static void *run_rank(void *state) {
    rank_state *own = state;
    const world *w = own->world;
    rs_job job = rank_of(w->job, own->rank);
    rs_report *report;
    own->status =
        rs_load(&report, w->checkpoint, own->shards, own->count, &job, w->options, &own->err);
    if (own->status == RS_OK)
        own->bytes_read = strtoull(strstr(rs_report_json(report), "_read\":") + 7, NULL, 10);
    rs_report_free(report);
    return NULL;
}

/* All ranks share one open checkpoint. Gives the bytes that they read. */
static uint64_t load(scratch *s, world *w, const char *path, const char *settings) {
    pthread_t threads[MOST_RANKS];
    uint64_t bytes_read = 0;
    w->options = options_of(s, settings);
    assert_ok(rs_checkpoint_open(&w->checkpoint, path, NULL, &s->err), &s->err);
    w->job = new_thread_job(s, w->ranks, MOST_WORDS);
    for (int rank = 0; rank < w->ranks; rank++) {
        w->each[rank].world = w;
        w->each[rank].rank = rank;
        assert_int_equal(pthread_create(&threads[rank], NULL, run_rank, &w->each[rank]), 0);
    }
    for (int rank = 0; rank < w->ranks; rank++) {
        pthread_join(threads[rank], NULL);
        bytes_read += w->each[rank].bytes_read;
    }
    rs_checkpoint_free(w->checkpoint);
    rs_options_free(w->options);
    return bytes_read;
}

static void assert_all(const world *w, rs_status status, const char *words) {
    for (const rank_state *own = w->each; own < w->each + w->ranks; own++)
        require(own->status == status && (status == RS_OK || strstr(own->err.message, words)),
                "rank %d has status %d, '%s'", own->rank, own->status, own->err.message);
}

static rs_local_shard matrix(const char *name, const char *slot, uint64_t rows, uint64_t cols) {
    return (rs_local_shard){.struct_size = sizeof(rs_local_shard),
                            .name = name,
                            .slot = slot,
                            .dtype = "fp32",
                            .ndim = 2,
                            .shape = {rows, cols},
                            .count = {rows, cols}};
}

static bool copy_strided(void *values, uint64_t first, uint64_t row_stride, uint64_t col_stride,
                         const void *host, uint64_t rows, uint64_t cols) {
    for (uint64_t i = 0; i < rows * cols && values; i++)
        ((uint32_t *)values)[first + i / cols * row_stride + i % cols * col_stride] =
            ((const uint32_t *)host)[i];
    return values != NULL;
}

/* ---- Dialects. ---- */

/* A tensor of the state that Paddle's single rank held. */
static const char *expected(scratch *s, const char *key) {
    rs_text file = scratch_read(s, FUSED "/expected.safetensors");
    uint64_t size;
    json_object *header;
    memcpy(&size, file.bytes, sizeof size);
    assert_ok(rs_json_parse(&header, file.bytes + 8, size, &s->arena, &s->err), &s->err);
    const json_object *offsets = rs_json_get(rs_json_get(header, key), "data_offsets");
    require(offsets, "no %s", key);
    return file.bytes + 8 + size + json_object_get_uint64(rs_json_at(offsets, 0));
}

/* The single rank has [gate | up], (24, 52). Each of two has [its half of gate | its half of up],
 * and two ranks share that as flat ranges, of which the second ends in padding. */
static void test_flat_ranges_of_a_fused_and_transposed_shard(void **state) {
    scratch *s = *state;
    const char *whole = expected(s, GATE_UP "/master");
    world w = {.ranks = 4};
    uint32_t values[4][320];
    memset(values, 0xAB, sizeof values);
    for (int rank = 0; rank < 4; rank++) {
        rs_local_shard *shard = w.each[rank].shards;
        *shard = matrix(GATE_UP, "weight", 24, 52);
        shard->count[1] = 26;
        shard->start[1] = rank % 2 * UINT64_C(26);
        shard->is_flat = true;
        shard->first = rank / 2 * UINT64_C(320);
        shard->length = 320;
        shard->values = values[rank];
        shard->copy = rank == 3 ? copy_strided : NULL;
        w.each[rank].count = 1;
    }
    load(s, &w, FUSED "/tp2", "dialect=paddle tp=2 drop=*");
    assert_all(&w, RS_OK, NULL);
    for (size_t rank = 0; rank < 4; rank++) {
        for (size_t i = 0, at = rank / 2 * 320; i < 320; i++, at++) {
            size_t col = at % 26 / 13 * 26 + rank % 2 * 13 + at % 13;
            uint32_t wanted = 0xABABABAB;
            if (at / 26 < 24)
                memcpy(&wanted, whole + 4 * (at / 26 * 52 + col), sizeof wanted);
            assert_int_equal(values[rank][i], wanted);
        }
    }
    load(s, &w, FUSED "/tp2", "drop=*");
    assert_all(&w, RS_EUSAGE, "lacks '" GATE_UP "'");
    load(s, &w, FUSED "/tp2", "dialect=paddle");
    assert_all(&w, RS_EUSAGE, "no place for 'model.embed_tokens.weight'");
}

/* ---- Checksums. ---- */

/* Element i of "w" is the number i. */
static const char *write_counting(scratch *s, const char *format) {
    char header[128];
    uint64_t size = sizeof header;
    size_t count = (size_t)ROWS * COLS;
    char *file = scratch_alloc(s, 8 + size + 4 * count);
    memset(header, ' ', sizeof header);
    header[sprintf(header, "{\"w\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[0,%zu]}}",
                   ROWS, COLS, 4 * count)] = ' ';
    memcpy(file, &size, 8);
    memcpy(file + 8, header, size);
    for (size_t i = 0; i < count; i++)
        memcpy(file + 8 + size + 4 * i, &(float){(float)i}, 4);
    const char *source = scratch_write(s, "w.safetensors", file, 8 + size + 4 * count);
    rs_options *options = options_of(s, "");
    assert_ok(rs_options_set(options, "to", format, &s->err), &s->err);
    rs_report *report;
    assert_ok(rs_convert(&report, source, scratch_path(s, "out"), options, &s->err), &s->err);
    rs_report_free(report);
    rs_options_free(options);
    return scratch_path(s, "out");
}

static void flip_element(scratch *s, const char *name, size_t index) {
    rs_text file = scratch_read(s, scratch_path(s, name));
    float run[] = {(float)index - 1, (float)index, (float)index + 1};
    char *found = memmem(file.bytes, file.size, run, sizeof run);
    require(found, "no element %zu", index);
    found[sizeof *run] ^= 1;
    scratch_write(s, name, file.bytes, file.size);
}

typedef struct division {
    int ranks;
    uint64_t boxes[MOST_RANKS][4]; /* row, rows, column, columns */
    bool reads_only_its_own;
} division;

static const division divisions[] = {
    {3, {{0, 400, 0, COLS}, {400, 400, 0, COLS}, {800, 401, 0, COLS}}, true},
    {3, {{0, ROWS, 0, 1}, {0, ROWS, 1, 1000}, {0, 0, 0, 0}}, true},
    /* Two replicas. */
    {4, {{0, ROWS, 0, 9}, {0, ROWS, 9, 992}, {0, ROWS, 0, 9}, {0, ROWS, 9, 992}}, true},
    /* Replicas that are cut differently, parts that overlap, and a gap. */
    {4, {{0, ROWS, 0, 9}, {0, ROWS, 9, 992}, {0, ROWS, 0, 500}, {0, ROWS, 500, 501}}, false},
    {2, {{0, ROWS, 0, 600}, {0, ROWS, 400, 601}}, false},
    {2, {{0, ROWS, 0, 300}, {0, ROWS, 400, 601}}, false},
};

static uint64_t divide(scratch *s, world *w, const division *d) {
    uint64_t bytes = 0;
    *w = (world){.ranks = d->ranks};
    for (int rank = 0; rank < d->ranks; rank++) {
        rs_local_shard *shard = w->each[rank].shards;
        *shard = matrix("w", "weight", ROWS, COLS);
        for (size_t axis = 0; axis < 2; axis++) {
            shard->start[axis] = d->boxes[rank][2 * axis];
            shard->count[axis] = d->boxes[rank][2 * axis + 1];
        }
        bytes += 4 * shard->count[0] * shard->count[1];
        shard->values = scratch_alloc(s, 4 * shard->count[0] * shard->count[1] + 1);
        w->each[rank].count = 1;
    }
    return bytes;
}

static void check_divisions(scratch *s, const char *format, const char *file) {
    const char *path = write_counting(s, format);
    world w;
    for (const division *d = divisions; d < divisions + RS_COUNT(divisions); d++) {
        uint64_t needed = divide(s, &w, d);
        uint64_t bytes_read = load(s, &w, path, "");
        assert_all(&w, RS_OK, NULL);
        assert_int_equal(bytes_read == needed, d->reads_only_its_own);
        for (const rank_state *own = w.each; own < w.each + w.ranks; own++) {
            const rs_local_shard *box = own->shards;
            for (uint64_t i = 0; i < box->count[0] * box->count[1]; i++) {
                uint64_t index =
                    (box->start[0] + i / box->count[1]) * COLS + box->start[1] + i % box->count[1];
                require(((float *)box->values)[i] == (float)index, "element %" PRIu64, index);
            }
        }
    }
    flip_element(s, file, 500 * COLS + 700);
    for (const division *d = divisions; d < divisions + RS_COUNT(divisions); d++) {
        divide(s, &w, d);
        load(s, &w, path, "");
        assert_all(&w, RS_ECORRUPT, "do not match their checksum");
    }
}

static void test_ranks_check_our_blocks_together(void **state) {
    check_divisions(*state, "native", "out/rank.tp00_pp00_ep00_shard00.safetensors");
}

static void test_ranks_check_a_zip_entry_together(void **state) {
    check_divisions(*state, "torch-file", "out");
}

/* ---- Refusals. ---- */

static void test_one_ranks_fault_is_that_of_all(void **state) {
    scratch *s = *state;
    const char *path = write_counting(s, "native");
    static const char *const words[] = {"struct_size",           "no dtype",
                                        "lie outside the shape", "`values` is NULL",
                                        "lacks the moment1 of",  "beyond the range of fp16",
                                        "is not cast to int32",  "`copy`"};
    for (size_t fault = 0; fault < RS_COUNT(words); fault++) {
        world w;
        divide(s, &w, divisions);
        rs_local_shard *last = w.each[2].shards;
        last->struct_size = fault == 0 ? 0 : last->struct_size;
        last->dtype = fault == 1 ? "real" : fault == 5 ? "fp16" : fault == 6 ? "int32" : "fp32";
        last->count[0] += fault == 2;
        last->values = fault == 3 || fault == 7 ? NULL : last->values;
        last->slot = fault == 4 ? "moment1" : "weight";
        last->copy = fault == 7 ? copy_strided : NULL;
        load(s, &w, path, "");
        assert_all(&w,
                   fault == 6   ? RS_EUNSUPPORTED
                   : fault == 7 ? RS_EIO
                                : RS_EUSAGE,
                   words[fault]);
        assert_non_null(strstr(w.each[0].err.message, "rank 2"));
        if (fault != 5 && fault != 7) /* those show only as the values are copied */
            assert_true(((float *)w.each[0].shards[0].values)[1] == 0);
    }
}

static void test_struct_of_a_later_version(void **state) {
    scratch *s = *state;
    rs_checkpoint *checkpoint;
    float values[2] = {0};
    struct {
        rs_local_shard known;
        uint64_t later;
    } shards[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        shards[i].known = matrix("w", "master", ROWS, COLS);
        shards[i].known.struct_size = sizeof shards[i];
        shards[i].known.is_flat = true;
        shards[i].known.first = 7 + i * COLS;
        shards[i].known.length = 1;
        shards[i].known.values = &values[i];
    }
    assert_ok(rs_checkpoint_open(&checkpoint, write_counting(s, "native"), NULL, &s->err), &s->err);
    assert_ok(rs_load(NULL, checkpoint, &shards[0].known, 2, NULL, NULL, &s->err), &s->err);
    assert_true(values[0] == 7 && values[1] == 7 + COLS);
    shards[1].later = 1;
    assert_refused(rs_load(NULL, checkpoint, &shards[0].known, 2, NULL, NULL, &s->err), &s->err,
                   RS_EUNSUPPORTED, "members that this version");
    rs_checkpoint_free(checkpoint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_flat_ranges_of_a_fused_and_transposed_shard),
        scratch_test(test_ranks_check_our_blocks_together),
        scratch_test(test_ranks_check_a_zip_entry_together),
        scratch_test(test_one_ranks_fault_is_that_of_all),
        scratch_test(test_struct_of_a_later_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
