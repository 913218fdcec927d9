/* Saving and loading through the public API, with a thread for each rank. Every value is a function
 * of its logical position, which is what loading and reading are judged by. */
#include "support/ranks.h"

#include "base/map.h"
#include "base/size.h"
#include "copy/matrix.h"

#include <unistd.h>

#define MOST_RANKS 12
#define MOST_WORDS 512
#define LLAMA TEST_DATA "/paddle-hybrid/llama/single/config.json"
#define TIED TEST_DATA "/paddle-hybrid/llama-tied/single/config.json"
#define MIXTRAL TEST_DATA "/paddle-hybrid/mixtral/single/config.json"

typedef struct world {
    int ranks;
    rs_snapshot *snapshots[MOST_RANKS];
    thread_job *job;
} world;

static rs_status new_snapshot(rs_snapshot **out, scratch *s, const char *config, rs_job job,
                              const char *settings) {
    rs_options *options = options_of(s, settings);
    rs_status status = rs_snapshot_new(out, config, &job, options, &s->err);
    rs_options_free(options);
    return status;
}

static void free_world(void *resource) {
    world *w = resource;
    for (int rank = 0; rank < w->ranks; rank++)
        rs_snapshot_free(w->snapshots[rank]);
}

static world *new_world(scratch *s, const char *config, int ranks, const char *settings) {
    world *w = scratch_alloc(s, sizeof *w);
    *w = (world){.ranks = ranks, .job = new_thread_job(s, ranks, MOST_WORDS)};
    assert_ok(rs_arena_defer(&s->arena, free_world, w, &s->err), &s->err);
    for (int rank = 0; rank < ranks; rank++)
        assert_ok(new_snapshot(&w->snapshots[rank], s, config, rank_of(w->job, rank), settings),
                  &s->err);
    return w;
}

static uint64_t bits_at(const char *name, const char *slot, uint64_t row, uint64_t col) {
    return rs_mix(rs_mix(rs_hash_name(name) + row) + rs_hash_name(slot) + col);
}

/* Sets all values of all ranks, or checks them. */
static void visit_values(const world *w, bool sets) {
    const rs_part *part;
    for (int rank = 0; rank < w->ranks; rank++) {
        require(rs_snapshot_part(w->snapshots[rank], 0), "rank %d has no parts", rank);
        for (size_t p = 0; (part = rs_snapshot_part(w->snapshots[rank], p)); p++) {
            size_t size = part->bytes / part->count;
            for (uint64_t i = 0; i < part->count; i++) {
                uint64_t at = part->first + i;
                uint64_t bits = bits_at(part->name, part->slot, part->row + at / part->cols,
                                        part->col + at % part->cols);
                if (sets)
                    memcpy((char *)part->values + i * size, &bits, size);
                require(memcmp((char *)part->values + i * size, &bits, size) == 0,
                        "rank %d: value %" PRIu64 " of the %s of %s", rank, i, part->slot,
                        part->name);
            }
        }
    }
}

/* The last rank has a run of its own. All must end alike. */
static rs_status save(scratch *s, const world *w, const char *path, const char *last_run) {
    rs_status statuses[MOST_RANKS] = {RS_OK};
    for (int rank = 0; rank < w->ranks; rank++)
        assert_ok(rs_snapshot_save(w->snapshots[rank], path,
                                   rank == w->ranks - 1 ? last_run : "{\"step\": 7}", &s->err),
                  &s->err);
    for (int rank = w->ranks - 1; rank >= 0; rank--)
        statuses[rank] = rs_snapshot_wait(w->snapshots[rank], &s->err);
    for (int rank = 0; rank < w->ranks; rank++)
        assert_int_equal(statuses[rank], statuses[0]);
    return statuses[0];
}

static rs_checkpoint *saved_by(scratch *s, const world *w, const char *name) {
    visit_values(w, true);
    assert_ok(save(s, w, scratch_path(s, name), "{\"step\": 7}"), &s->err);
    return open_checkpoint(s, scratch_path(s, name));
}

static void test_another_topology_loads_what_one_saved(void **state) {
    static const struct {
        const char *config;
        int ranks[2];
        const char *settings[2];
    } cases[] = {
        {LLAMA, {1, 8}, {"", "tp=2 pp=2 sharding=2 strategy=v2"}},
        {LLAMA, {12, 3}, {"tp=2 sharding=3 strategy=v2", "sharding=3"}},
        {LLAMA, {2, 4}, {"sharding=2 strategy=stage3 segment-size=100", "stage-layers=1,3 tp=2"}},
        {TIED, {4, 2}, {"pp=2 sharding=2", "tp=2"}},
        {TIED, {4, 2}, {"tp=2 weights-only", "pp=2 weights-only"}},
        {MIXTRAL, {8, 2}, {"ep=2 sharding=2 strategy=v2", "tp=2"}},
    };
    scratch *s = *state;
    for (size_t i = 0; i < 2 * RS_COUNT(cases); i++) {
        const char *config = cases[i / 2].config;
        world *from = new_world(s, config, cases[i / 2].ranks[i % 2], cases[i / 2].settings[i % 2]);
        world *to =
            new_world(s, config, cases[i / 2].ranks[1 - i % 2], cases[i / 2].settings[1 - i % 2]);
        rs_checkpoint *checkpoint = saved_by(s, from, (char[]){(char)('a' + i), 0});
        assert_int_equal(rs_checkpoint_step(checkpoint), 7);
        for (int rank = 0; rank < to->ranks; rank++)
            assert_ok(rs_snapshot_load(to->snapshots[rank], checkpoint, &s->err), &s->err);
        visit_values(to, false);
    }
}

/* Each rank takes its parts of what Paddle saved, and together they save all of it again. */
static void test_loads_a_frameworks_checkpoint(void **state) {
    static const char source[] = TEST_DATA "/paddle-hybrid/llama/tp2-pp2-sharding2-v2";
    scratch *s = *state;
    world *w = new_world(s, LLAMA, 3, "sharding=3 strategy=stage3 segment-size=100");
    rs_report *report;
    for (int rank = 0; rank < w->ranks; rank++) {
        assert_ok(rs_snapshot_load(w->snapshots[rank], open_checkpoint(s, source), &s->err),
                  &s->err);
        assert_ok(
            rs_snapshot_save(w->snapshots[rank], scratch_path(s, "a"), "{\"step\": 2}", &s->err),
            &s->err);
    }
    for (int rank = 0; rank < w->ranks; rank++)
        assert_ok(rs_snapshot_wait(w->snapshots[rank], &s->err), &s->err);
    assert_ok(rs_diff(&report, scratch_path(s, "a"), TEST_DATA "/paddle-hybrid/llama/single", NULL,
                      &s->err),
              &s->err);
    require(rs_report_is_clean(report), "%s", rs_report_text(report));
    rs_report_free(report);
}

static void test_state_without_a_place_is_not_passed_over(void **state) {
    scratch *s = *state;
    saved_by(s, new_world(s, LLAMA, 1, ""), "a");
    scratch_write(s, "a/ema.pt", "average", 7);
    rs_checkpoint *checkpoint = open_checkpoint(s, scratch_path(s, "a"));
    assert_refused(rs_snapshot_load(new_world(s, LLAMA, 1, "")->snapshots[0], checkpoint, &s->err),
                   &s->err, RS_EUNSUPPORTED, "\"drop\" set to \"ema\"");
    const char *accepting[] = {"drop=ema", "weights-only"};
    for (size_t i = 0; i < RS_COUNT(accepting); i++) {
        world *w = new_world(s, LLAMA, 1, accepting[i]);
        assert_ok(rs_snapshot_load(w->snapshots[0], checkpoint, &s->err), &s->err);
        visit_values(w, false);
    }
}

static void test_reads_a_box(void **state) {
    static const char name[] = "model.layers.1.mlp.down_proj.weight";
    static const uint64_t start[] = {3, 5};
    scratch *s = *state;
    rs_checkpoint *c = saved_by(s, new_world(s, LLAMA, 4, "tp=2 sharding=2 strategy=v2"), "a");
    rs_tensor_info info;
    assert_ok(rs_checkpoint_find(&info, c, name, "moment2", &s->err), &s->err);
    assert_string_equal(info.dtype, "fp32");
    uint64_t cols = info.shape[1] - start[1];
    uint64_t count = (info.shape[0] - start[0]) * cols;
    uint32_t *values = scratch_alloc(s, 4 * count);
    assert_ok(rs_checkpoint_read(values, 4 * count, c, name, "moment2", start, NULL, &s->err),
              &s->err);
    for (uint64_t i = 0; i < count; i++)
        assert_int_equal(values[i], (uint32_t)bits_at(name, "moment2", 3 + i / cols, 5 + i % cols));
    assert_refused(rs_checkpoint_read(values, 4, c, name, "moment2", start, NULL, &s->err), &s->err,
                   RS_EUSAGE, "give a buffer of that size");
    assert_refused(rs_checkpoint_read(values, 4, c, name, "master", start, info.shape, &s->err),
                   &s->err, RS_EUSAGE, "lie outside the shape");
    assert_refused(rs_checkpoint_find(&info, c, name, "ema", &s->err), &s->err, RS_EUSAGE,
                   "it has weight, master, moment1, moment2");
}

static void test_one_ranks_mistake_fails_all(void **state) {
    scratch *s = *state;
    const char *path = scratch_path(s, "a");
    world *w = new_world(s, LLAMA, 3, "sharding=3");
    assert_refused(save(s, w, path, "{\"step\": 8}"), &s->err, RS_EUSAGE,
                   "rank 2: its model, topology or step");
    assert_refused(save(s, w, path, "{\"steps\": 7}"), &s->err, RS_EUSAGE,
                   "\"steps\" is no member");
    assert_refused(save(s, w, path, "{\"step\": 7, \"beta1\": \"x\"}"), &s->err, RS_EUSAGE,
                   "\"beta1\"");
    assert_int_not_equal(access(path, F_OK), 0);
    saved_by(s, w, "a");
    assert_refused(save(s, w, path, "{\"step\": 7}"), &s->err, RS_EUSAGE, "--force");
}

/* Wherever the connection breaks, the checkpoint is whole or absent. */
static void test_a_lost_connection_commits_nothing_wrong(void **state) {
    scratch *s = *state;
    world *w = new_world(s, TIED, 2, "sharding=2");
    visit_values(w, true);
    rs_status status = RS_EIO;
    for (int sums = 0; status != RS_OK; sums++) {
        const char *path = scratch_path(s, rs_bytes_label(sums).text);
        w->job->sums_left = sums * w->ranks;
        status = save(s, w, path, "{\"step\": 7}");
        require(status == RS_OK ? sums > 4 : status == RS_EIO, "%s", s->err.message);
        for (int rank = 0; rank < w->ranks && (status == RS_OK || !access(path, F_OK)); rank++)
            assert_ok(rs_snapshot_load(w->snapshots[rank], open_checkpoint(s, path), &s->err),
                      &s->err);
    }
    visit_values(w, false);
}

/* Half as many heads, of twice the size, give the same shapes. */
static void test_other_heads_are_refused(void **state) {
    static const char text[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 24, \"intermediate_size\": 26, "
        "\"num_hidden_layers\": 4, \"vocab_size\": 42, \"tie_word_embeddings\": false, "
        "\"num_attention_heads\": 2, \"num_key_value_heads\": 1}";
    scratch *s = *state;
    const char *config = scratch_write(s, "config.json", text, strlen(text));
    rs_checkpoint *saved = saved_by(s, new_world(s, LLAMA, 1, ""), "saved");
    assert_refused(rs_snapshot_load(new_world(s, config, 1, "")->snapshots[0], saved, &s->err),
                   &s->err, RS_EUSAGE, "num_attention_heads is 2");
    assert_ok(rs_snapshot_load(new_world(s, config, 1, "drop=heads")->snapshots[0], saved, &s->err),
              &s->err);
}

static void test_refusals(void **state) {
    scratch *s = *state;
    rs_snapshot *snapshot;
    assert_refused(new_snapshot(&snapshot, s, LLAMA,
                                (rs_job){.rank = 0, .ranks = 3, .sum = sum_among_threads}, "tp=2"),
                   &s->err, RS_EUSAGE, "3 rank(s) do not fit tp 2");
    assert_refused(new_snapshot(&snapshot, s, LLAMA,
                                (rs_job){.rank = 2, .ranks = 2, .sum = sum_among_threads}, ""),
                   &s->err, RS_EUSAGE, "no rank 2");
    assert_refused(new_snapshot(&snapshot, s, LLAMA, (rs_job){.ranks = 2}, ""), &s->err, RS_EUSAGE,
                   "`sum`");
    assert_refused(new_snapshot(&snapshot, s, LLAMA, (rs_job){.ranks = 1}, "to=hf"), &s->err,
                   RS_EUSAGE, "saved as native");
    rs_checkpoint *tied = saved_by(s, new_world(s, TIED, 1, ""), "tied");
    snapshot = new_world(s, LLAMA, 1, "")->snapshots[0];
    assert_refused(rs_snapshot_load(snapshot, tied, &s->err), &s->err, RS_EUSAGE, "disagree");
    assert_ok(rs_snapshot_save(snapshot, scratch_path(s, "a"), NULL, &s->err), &s->err);
    assert_refused(rs_snapshot_save(snapshot, scratch_path(s, "b"), NULL, &s->err), &s->err,
                   RS_EUSAGE, "rs_snapshot_wait");
    assert_ok(rs_snapshot_wait(snapshot, &s->err), &s->err);
    assert_false(rs_snapshot_is_saving(snapshot));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_another_topology_loads_what_one_saved),
        scratch_test(test_loads_a_frameworks_checkpoint),
        scratch_test(test_state_without_a_place_is_not_passed_over),
        scratch_test(test_reads_a_box),
        scratch_test(test_one_ranks_mistake_fails_all),
        scratch_test(test_a_lost_connection_commits_nothing_wrong),
        scratch_test(test_other_heads_are_refused),
        scratch_test(test_refusals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
