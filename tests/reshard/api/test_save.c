/* rs_save_begin, with a thread for each rank. Every value is a function of its position in its
 * whole tensor, which is what the saved checkpoint is judged by. */
#include "support/ranks.h"

#include "base/map.h"
#include "base/size.h"
#include "copy/matrix.h"

#include <sys/stat.h>
#include <unistd.h>

#define MOST_RANKS 4
#define MOST_WORDS 65536
#define SPILLED "from a copy on the disk"
#define ADAM                                                                                       \
    "{\"step\": 7, \"learning_rate\": 0.1, \"beta1\": 0.9, \"beta2\": 0.99, \"epsilon\": 1e-8, "   \
    "\"weight_decay\": 0}"

typedef struct world {
    int ranks;
    RS_ARRAY(rs_local_shard) shards[MOST_RANKS];
    rs_save_contents contents[MOST_RANKS];
    const char *paths[MOST_RANKS]; /* in place of the usual one */
    char report[4096];             /* of the last save */
    thread_job *job;
} world;

static world *new_world(scratch *s, int ranks) {
    world *w = scratch_alloc(s, sizeof *w);
    w->ranks = ranks;
    w->job = new_thread_job(s, ranks, MOST_WORDS);
    for (int rank = 0; rank < ranks; rank++)
        w->contents[rank] = (rs_save_contents){.struct_size = sizeof *w->contents, .run = ADAM};
    return w;
}

/* All ranks must end alike. */
static rs_status save(scratch *s, world *w, const char *path, const char *settings) {
    rs_save *saves[MOST_RANKS];
    rs_error errors[MOST_RANKS] = {{0}};
    rs_options *options = options_of(s, settings);
    for (int rank = 0; rank < w->ranks; rank++) {
        rs_job job = rank_of(w->job, rank);
        w->contents[rank].shards = w->shards[rank].items;
        w->contents[rank].shard_count = w->shards[rank].count;
        assert_ok(rs_save_begin(&saves[rank], w->paths[rank] ? w->paths[rank] : path,
                                &w->contents[rank], &job, options, &s->err),
                  &s->err);
    }
    for (int rank = w->ranks; rank-- > 0;) {
        rs_report *report;
        errors[rank].status = rs_save_wait(&report, saves[rank], &errors[rank]);
        snprintf(w->report, sizeof w->report, "%s", report ? rs_report_json(report) : "");
        rs_report_free(report);
    }
    rs_options_free(options);
    for (int rank = 0; rank < w->ranks; rank++) {
        assert_int_equal(errors[rank].status, errors[0].status);
        if (errors[0].status != RS_OK)
            assert_string_equal(errors[rank].message, errors[0].message);
    }
    s->err = errors[0];
    return errors[0].status;
}

/* ---- Tensors. ---- */

typedef struct tensor {
    const char *name;
    rs_shape shape;
    const char *stored_as; /* a dialect's name, if that stores it transposed or under another */
} tensor;

static const char *const slots[] = {"weight", "moment1", "moment2"};

/* Exact in bf16 too. */
static float value_at(const char *name, const char *slot, uint64_t index) {
    return (float)(rs_mix(rs_hash_name(name) + rs_mix(rs_hash_name(slot) + index)) % 256);
}

typedef enum cut {
    FIRST_AXIS,
    LAST_AXIS,
    REPLICAS,
    FLAT,
    OVERLAPPING, /* flat ranges that reach into each other, and past the end */
} cut;

static bool is_transposed(const tensor *t) {
    return t->stored_as && t->shape.ndim == 2 && !strstr(t->name, "embed");
}

static void fill(scratch *s, rs_local_shard *shard, const tensor *t) {
    uint64_t elements = 1;
    for (int axis = 0; axis < shard->ndim; axis++)
        elements *= shard->count[axis];
    uint64_t length = shard->is_flat ? shard->length : elements;
    float *values = shard->values = scratch_alloc(s, 4 * length + 1);
    for (uint64_t i = 0; i < length && shard->first + i < elements; i++) {
        uint64_t index = 0;
        uint64_t stride = 1;
        uint64_t rest = shard->first + i;
        for (int axis = shard->ndim; axis-- > 0; rest /= shard->count[axis]) {
            index += (shard->start[axis] + rest % shard->count[axis]) * stride;
            stride *= shard->shape[axis];
        }
        if (is_transposed(t))
            index = index % shard->shape[1] * shard->shape[0] + index / shard->shape[1];
        values[i] = value_at(t->name, shard->slot, index);
    }
}

static void declare(scratch *s, world *w, const tensor *t, const char *slot, cut how) {
    uint64_t elements = rs_shape_elements(&t->shape);
    for (int rank = 0; rank < w->ranks; rank++) {
        rs_local_shard shard = {.struct_size = sizeof shard,
                                .name = t->stored_as ? t->stored_as : t->name,
                                .slot = slot,
                                .dtype = "fp32",
                                .ndim = t->shape.ndim,
                                .is_flat = how >= FLAT};
        for (int axis = 0; axis < shard.ndim; axis++)
            shard.shape[axis] = shard.count[axis] = t->shape.dims[axis ^ is_transposed(t)];
        if (how <= LAST_AXIS && shard.ndim > 0) {
            int axis = how == FIRST_AXIS ? 0 : shard.ndim - 1;
            shard.start[axis] = shard.shape[axis] * rank / w->ranks;
            shard.count[axis] = shard.shape[axis] * (rank + 1) / w->ranks - shard.start[axis];
        }
        if (shard.is_flat) {
            shard.first = elements * rank / w->ranks;
            shard.length =
                elements * (rank + 1) / w->ranks - shard.first + (how == OVERLAPPING ? 3U : 0U);
        }
        fill(s, &shard, t);
        w->shards[rank].items =
            rs_arena_grow(&s->arena, w->shards[rank].items, &w->shards[rank].capacity,
                          w->shards[rank].count + 1, sizeof shard);
        w->shards[rank].items[w->shards[rank].count++] = shard;
    }
}

static void declare_all(scratch *s, world *w, const tensor *tensors, cut weights, cut moments) {
    for (const tensor *t = tensors; t->name; t++)
        for (size_t slot = 0; slot < RS_COUNT(slots); slot++)
            declare(s, w, t, slots[slot], slot == 0 ? weights : moments);
}

static void require_values(scratch *s, const char *path, const tensor *tensors) {
    rs_checkpoint *checkpoint = open_checkpoint(s, path);
    assert_int_equal(rs_checkpoint_step(checkpoint), 7);
    for (const tensor *t = tensors; t->name; t++) {
        uint64_t count = rs_shape_elements(&t->shape);
        float *values = scratch_alloc(s, 4 * count + 1);
        for (size_t slot = 0; slot < RS_COUNT(slots); slot++) {
            assert_ok(rs_checkpoint_read(values, 4 * count, checkpoint, t->name, slots[slot], NULL,
                                         NULL, &s->err),
                      &s->err);
            for (uint64_t i = 0; i < count; i++)
                require(values[i] == value_at(t->name, slots[slot], i),
                        "%s: element %" PRIu64 " of the %s of %s", path, i, slots[slot], t->name);
        }
    }
}

static const tensor without_family[] = {
    {"matrix", {2, {7, 5}}, NULL}, {"filter", {3, {4, 3, 5}}, NULL}, {"pair", {1, {2}}, NULL},
    {"number", {0, {0}}, NULL},    {"empty", {2, {0, 3}}, NULL},     {0},
};

static void test_any_shards_are_saved_in_any_format(void **state) {
    static const struct {
        cut weights;
        cut moments;
        const char *settings;
        bool is_direct;
    } cases[] = {
        {FIRST_AXIS, FIRST_AXIS, "", true},
        {LAST_AXIS, LAST_AXIS, "", true},
        {REPLICAS, LAST_AXIS, "", true},
        {REPLICAS, FLAT, "", false},
        {OVERLAPPING, FLAT, "", false},
        {REPLICAS, REPLICAS, "to=native sharding=3 strategy=v2", true},
        {LAST_AXIS, OVERLAPPING, "to=native sharding=2", false},
        {REPLICAS, REPLICAS, "to=safetensors", true},
        {FLAT, FIRST_AXIS, "to=safetensors", false},
    };
    scratch *s = *state;
    for (size_t i = 0; i < RS_COUNT(cases); i++) {
        const char *path = scratch_path(s, (char[]){(char)('a' + i), 0});
        world *w = new_world(s, 3);
        declare_all(s, w, without_family, cases[i].weights, cases[i].moments);
        assert_ok(save(s, w, path, cases[i].settings), &s->err);
        require(!strstr(w->report, SPILLED) == cases[i].is_direct, "case %zu: %s", i, w->report);
        require_values(s, path, without_family);
        assert_int_not_equal(
            access(scratch_path(s, (char[]){(char)('a' + i), '.', 'r', 'a', 'n', 'k', 's', 0}),
                   F_OK),
            0);
    }
}

static void test_replicas_are_written_once_and_spread(void **state) {
    scratch *s = *state;
    world *w = new_world(s, 4);
    static const char *const names[] = {"a", "b", "c", "d", "e", "f", "g", "h"};
    for (size_t i = 0; i < RS_COUNT(names); i++)
        declare(s, w, &(tensor){names[i], {2, {100, 250}}, NULL}, "weight", REPLICAS);
    assert_ok(save(s, w, scratch_path(s, "a"), ""), &s->err);
    for (int rank = 0; rank < w->ranks; rank++) {
        char name[32];
        struct stat status;
        snprintf(name, sizeof name, "a/__%d_0.distcp", rank);
        assert_int_equal(stat(scratch_path(s, name), &status), 0);
        assert_in_range(status.st_size, 200000, 205000);
    }
}

#define LAYER(name, ndim, ...)                                                                     \
    { "model.layers.0." name ".weight", {ndim, {__VA_ARGS__}}, "llama.layers.0." name ".weight" }

static const tensor as_paddle[] = {
    {"model.embed_tokens.weight", {2, {10, 8}}, "llama.embed_tokens.weight"},
    LAYER("self_attn.q_proj", 2, 8, 8),
    LAYER("self_attn.k_proj", 2, 4, 8),
    LAYER("self_attn.v_proj", 2, 4, 8),
    LAYER("self_attn.o_proj", 2, 8, 8),
    LAYER("mlp.gate_proj", 2, 6, 8),
    LAYER("mlp.up_proj", 2, 6, 8),
    LAYER("mlp.down_proj", 2, 8, 6),
    LAYER("input_layernorm", 1, 8),
    LAYER("post_attention_layernorm", 1, 8),
    {"model.norm.weight", {1, {8}}, "llama.norm.weight"},
    {"lm_head.weight", {2, {10, 8}}, "lm_head.weight"},
    {0},
};

static world *paddle_world(scratch *s, cut how, const char *dialect) {
    world *w = new_world(s, 2);
    declare_all(s, w, as_paddle, how, how);
    for (int rank = 0; rank < w->ranks; rank++) {
        w->contents[rank].dialect = dialect;
        w->contents[rank].config =
            "{\"model_type\": \"llama\", \"hidden_size\": 8, \"intermediate_size\": 6, "
            "\"vocab_size\": 10, \"num_hidden_layers\": 1, \"num_attention_heads\": 4, "
            "\"num_key_value_heads\": 2, \"tie_word_embeddings\": false}";
    }
    return w;
}

static void test_a_dialects_shards_are_saved_as_their_parameters(void **state) {
    static const char *const settings[] = {"", "to=native tp=2", "to=paddle sharding=2",
                                           "to=deepspeed sharding=3"};
    scratch *s = *state;
    for (size_t i = 0; i < RS_COUNT(settings); i++) {
        const char *path = scratch_path(s, (char[]){(char)('a' + i), 0});
        assert_ok(save(s, paddle_world(s, (cut)i, "paddlenlp"), path, settings[i]), &s->err);
        require_values(s, path, as_paddle);
    }
    assert_refused(save(s, paddle_world(s, FLAT, "megatron"), scratch_path(s, "z"), ""), &s->err,
                   RS_EUSAGE, "not those of dialect \"megatron\"");
}

static void test_weights_are_cast_and_ties_and_files_kept(void **state) {
    static const char *const aliases[] = {"other", NULL};
    static const rs_save_file file = {.name = "tokenizer.json", .bytes = "{}", .size = 2};
    scratch *s = *state;
    world *w = new_world(s, 2);
    uint16_t values[35];
    declare(s, w, &without_family[0], "weight", LAST_AXIS);
    for (int rank = 0; rank < w->ranks; rank++) {
        w->shards[rank].items[0].aliases = aliases;
        w->contents[rank].files = &file;
        w->contents[rank].file_count = 1;
    }
    assert_ok(save(s, w, scratch_path(s, "a"), "dtype=bf16"), &s->err);
    assert_ok(rs_checkpoint_read(values, sizeof values, open_checkpoint(s, scratch_path(s, "a")),
                                 "other", "weight", NULL, NULL, &s->err),
              &s->err);
    for (size_t i = 0; i < RS_COUNT(values); i++)
        require(rs_element_value(&values[i], RS_BF16) == value_at("matrix", "weight", i), "%zu", i);
    assert_string_equal(scratch_read(s, scratch_path(s, "a/tokenizer.json")).bytes, "{}");
}

/* ---- Failures. ---- */

static rs_status refuse(void *state, rs_error *err) {
    return rs_fail(err, RS_EIO, "%s", (const char *)state);
}

static world *matrix_world(scratch *s) {
    world *w = new_world(s, 3);
    declare_all(s, w, (tensor[]){without_family[0], without_family[1], {0}}, FIRST_AXIS,
                FIRST_AXIS);
    return w;
}

static void test_one_ranks_mistake_fails_all(void **state) {
    scratch *s = *state;
    const char *path = scratch_path(s, "a");
    world *w = matrix_world(s);
    w->shards[2].items[1].count[0]--;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE,
                   "the moment1 of 'matrix': the ranks' shards hold only 30 of its 35");
    w = matrix_world(s);
    w->shards[1].items[0].shape[0]++;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "but fp32 [8, 5] on rank 1");
    w = matrix_world(s);
    w->shards[1].items[2].name = "misspelt";
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "no rank declares its weight");
    w = matrix_world(s);
    for (int rank = 0; rank < w->ranks; rank++)
        w->shards[rank].count--;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "moment2 of 'filter'");
    w = matrix_world(s);
    w->shards[2].items[0].values = NULL;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "rank 2: the weight of 'matrix'");
    w = matrix_world(s);
    w->contents[1].struct_size = 0;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "rank 1: set the contents'");
    w = matrix_world(s);
    w->contents[1].before = refuse;
    w->contents[1].state = "the device is gone";
    assert_refused(save(s, w, path, ""), &s->err, RS_EIO, "rank 1: the device is gone");
    w = matrix_world(s);
    w->contents[0].files = &(rs_save_file){.name = "../escapes"};
    w->contents[0].file_count = 1;
    assert_refused(save(s, w, path, ""), &s->err, RS_EUSAGE, "a name of its own");
    assert_refused(save(s, matrix_world(s), path, "verify"), &s->err, RS_EUSAGE, "no --verify");
    assert_ok(save(s, matrix_world(s), path, "dry-run"), &s->err);
    assert_int_not_equal(access(path, F_OK), 0);

    w = matrix_world(s);
    w->contents[2].after = refuse;
    w->contents[2].state = "cannot prune";
    assert_refused(save(s, w, path, ""), &s->err, RS_EIO, "rank 2: cannot prune");
    assert_refused(save(s, matrix_world(s), path, ""), &s->err, RS_EUSAGE, "--force");
    assert_ok(save(s, matrix_world(s), path, "force"), &s->err);
}

/* As on hosts that each have a disk of their own. */
static void test_ranks_that_see_different_folders_commit_nothing(void **state) {
    scratch *s = *state;
    world *w = matrix_world(s);
    w->paths[1] = scratch_path(s, "elsewhere");
    assert_int_not_equal(save(s, w, scratch_path(s, "a"), ""), RS_OK);
    assert_int_not_equal(access(scratch_path(s, "a"), F_OK), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_any_shards_are_saved_in_any_format),
        scratch_test(test_replicas_are_written_once_and_spread),
        scratch_test(test_a_dialects_shards_are_saved_as_their_parameters),
        scratch_test(test_weights_are_cast_and_ties_and_files_kept),
        scratch_test(test_one_ranks_mistake_fails_all),
        scratch_test(test_ranks_that_see_different_folders_commit_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
