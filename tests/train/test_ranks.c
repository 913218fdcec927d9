/* Collectives and gradient accumulation on real ranks. The program launches itself. */
#include "comm/world.h"
#include "cpu/cpu.h"
#include "parallel/linear.h"
#include "parallel/sharding.h"
#include "support/scratch.h"

#include <stdatomic.h>
#include <unistd.h>

enum {
    RANKS = 3
};

static rs_arena arena;
static rs_world world;
static rs_error err;

/* Small whole numbers, whose sums are exact in bf16 too. */
static float term(int rank, uint64_t index) {
    return (float)(rs_mix(index * RANKS + rank) % 64);
}

static rs_matrix terms(rs_dtype dtype, uint64_t count, rs_arena *buffers) {
    rs_matrix buffer = rs_dense(rs_arena_alloc(buffers, count, 4), dtype, 1, count);
    float *values = rs_arena_alloc(buffers, count, sizeof *values);
    require(buffer.data && values, "out of memory");
    for (uint64_t i = 0; i < count; i++)
        values[i] = term(world.group->rank, i);
    rs_matrix wide = rs_dense(values, RS_F32, 1, count);
    rs_matrix_copy(&buffer, &wide);
    return buffer;
}

static void check_collective(rs_collective kind, rs_dtype dtype, uint64_t count) {
    const int root = 1;
    rs_arena buffers = {0};
    rs_matrix buffer = terms(dtype, count, &buffers);
    rs_communicate(world.group, kind, buffer, root);
    for (uint64_t i = 0; i < count; i++) {
        bool is_sliced = kind == RS_REDUCE_SCATTER || kind == RS_ALL_GATHER;
        int owner = is_sliced ? (int)(i * RANKS / count) : root;
        bool is_sum = kind != RS_BROADCAST && kind != RS_ALL_GATHER;
        float expected = is_sum ? term(0, i) + term(1, i) + term(2, i) : term(owner, i);
        if (!is_sum || kind == RS_ALL_REDUCE || owner == world.group->rank)
            require(rs_element_value(rs_matrix_at(&buffer, 0, i), dtype) == expected,
                    "collective %d, element %d of %d", kind, (int)i, (int)count);
    }
    rs_arena_free(&buffers);
}

/* The large buffers take several rounds. */
static void test_collectives(void **state) {
    (void)state;
    for (rs_collective kind = RS_ALL_REDUCE; kind <= RS_ALL_GATHER; kind++) {
        check_collective(kind, RS_F32, 6);
        check_collective(kind, RS_F32, 600003);
        check_collective(kind, RS_BF16, 1200003);
    }
    check_collective(RS_ALL_REDUCE, RS_F32, 1);
    check_collective(RS_ALL_REDUCE, RS_BF16, 100001);
}

static void test_all_learn_the_first_failure(void **state) {
    (void)state;
    int rank = world.group->rank;
    assert_ok(rs_agree(world.group, RS_OK, &err), &err);
    rs_status own = rank == 0 ? RS_OK : rs_fail(&err, RS_EIO, "disk %d is full", rank);
    assert_int_equal(rs_agree(world.group, own, &err), RS_EIO);
    assert_string_equal(err.message, "rank 1: disk 1 is full");
}

static void test_all_to_all_with_unequal_runs(void **state) {
    (void)state;
    int rank = world.group->rank;
    rs_group *group;
    uint64_t sent_rows[RANKS];
    uint64_t received_rows[RANKS];
    float sent[RANKS * RANKS];
    float received[RANKS * RANKS];
    int count = 0;
    assert_ok(rs_group_split(&group, world.group, "all", 0, &arena, &err), &err);
    for (int peer = 0; peer < RANKS; peer++) { /* rank r gets r rows from each */
        sent_rows[peer] = peer;
        received_rows[peer] = rank;
        for (int row = 0; row < peer; row++)
            sent[count++] = (float)(100 * rank + 10 * peer + row);
    }
    rs_all_to_all(group, rs_dense(received, RS_F32, (uint64_t)RANKS * rank, 1), received_rows,
                  rs_dense(sent, RS_F32, count, 1), sent_rows);
    for (int peer = 0; peer < RANKS; peer++)
        for (int row = 0; row < rank; row++)
            assert_int_equal((int)received[peer * rank + row], 100 * peer + 10 * rank + row);
}

static void note_end(void *has_ended, const rs_group *group, rs_collective kind, uint64_t bytes,
                     double begin, double end) {
    (void)group;
    (void)kind;
    (void)bytes;
    *(atomic_bool *)has_ended = end >= begin;
}

/* The buffer takes many messages, each of which needs an answer. */
static void test_a_started_collective_ends_with_no_further_call(void **state) {
    (void)state;
    static atomic_bool has_ended;
    rs_watch watch = {.ran = note_end, .listener = &has_ended};
    rs_matrix buffer = terms(RS_F32, 1000000, &arena);
    world.group->watch = &watch;
    rs_start_collective(world.group, RS_ALL_REDUCE, buffer, 0);
    for (int naps = 0; !has_ended && naps < 100000; naps++)
        usleep(1000);
    assert_true(has_ended);
    rs_await_collectives(world.group);
    world.group->watch = NULL;
    assert_true(((float *)buffer.data)[7] == term(0, 7) + term(1, 7) + term(2, 7));
}

static rs_group prompt_world;

static rs_status late_split(rs_group **out, rs_group *parent, const char *name, int color,
                            rs_arena *memory, rs_error *failure) {
    if (parent->rank == 1)
        usleep(50000);
    return prompt_world.split(out, parent, name, color, memory, failure);
}

static void test_a_late_rank_shows_in_the_connection_time(void **state) {
    (void)state;
    rs_grid grid;
    rs_device *device;
    rs_topology topology = rs_single_rank;
    topology.pp = RANKS;
    prompt_world = *world.group;
    assert_ok(rs_cpu_open(&device, NULL, 1, &arena, &err), &err);
    world.group->split = late_split;
    assert_ok(rs_grid_init(&grid, world.group, device, &topology, &arena, &err), &err);
    world.group->split = prompt_world.split;
    double seconds = grid.pp->connect_end - grid.pp->connect_begin;
    assert_true(seconds < 50 && (seconds >= 0.05 || world.group->rank != 1));
}

/* A rank's bf16 state for a model of one matrix (1, cols). */
static rs_tensor *make_state(rs_state *state, rs_topology topology, uint64_t cols) {
    static rs_model model;
    static rs_grid grid;
    static rs_shard shard;
    size_t index;
    rs_model_init(&model);
    assert_ok(
        rs_model_add(&index, &model, "w", &(rs_shape){.ndim = 2, .dims = {1, cols}}, &arena, &err),
        &err);
    model.params.items[0].slots[RS_WEIGHT].dtype = RS_BF16;
    model.params.items[0].slots[RS_MOMENT1].dtype = RS_F32;
    assert_ok(rs_shard_whole(&shard, "w", &model, index, &arena, &err), &err);
    rs_layout layout = {.topology = topology, .shards = {&shard, 1, 1}};
    assert_ok(rs_layout_partition(&layout, &model, &arena, &err), &err);
    assert_ok(rs_cpu_open(&state->device, NULL, 1, &arena, &err), &err);
    assert_ok(rs_grid_init(&grid, world.group, state->device, &topology, &arena, &err), &err);
    state->grid = &grid;
    assert_ok(rs_state_init(state, &model, &layout, &err), &err);
    return state->tensors.items;
}

/* Rank 1 has the gradient 1, then 256 of 2^-9; the others have none. */
static void check_accumulation(rs_topology topology, rs_dtype gradient_dtype, double expected) {
    enum {
        COLS = 300,
        ONE = 0x3F80,
        SMALL = 0x3B00
    };
    static _Alignas(64) char blocks[2][4096];
    rs_state state = {.arena = &arena, .dtype = RS_BF16, .gradient_dtype = gradient_dtype};
    rs_tensor *tensor = make_state(&state, topology, COLS);
    rs_tensor_list used = {&tensor, 1, 1};
    uint16_t ones[COLS];
    for (int i = 0; i < COLS; i++)
        ones[i] = ONE;
    rs_sharding_alloc(&used, &(rs_bump){.base = blocks[0]}, &(rs_bump){.base = blocks[1]});
    rs_linear linear = {.weight = tensor};
    assert_ok(rs_linear_partition(&linear, &state, RS_COLUMN_PARALLEL, 1, &err), &err);
    rs_sharding_count_uses(&used);
    rs_sharding_begin_step(&state, 257);
    for (int pass = 0; pass <= 256; pass++) {
        uint16_t d_y = world.group->rank != 1 ? 0 : pass == 0 ? ONE : SMALL;
        rs_sharding_before_use(&state, &used, true);
        rs_linear_weight_gradient(&(rs_linear_pass){.state = &state, .sequence_length = 1}, &linear,
                                  1, rs_dense(&d_y, RS_BF16, 1, 1),
                                  rs_dense(ones, RS_BF16, 1, COLS));
        rs_sharding_after_backward(&state, &used);
    }
    rs_sharding_reduce_gradients(&state);
    rs_matrix owned = rs_owned(tensor, &tensor->bucket->gradients);
    assert_true(rs_count_members(world.group, owned.cols > 0) > 0);
    for (uint64_t i = 0; i < owned.cols; i++)
        assert_true(rs_element_value(rs_matrix_at(&owned, 0, i), owned.dtype) == expected);
}

static void test_main_gradients_keep_what_bf16_loses(void **state) {
    (void)state;
    for (int strategy = 0; strategy <= RS_STRATEGY_COUNT; strategy++) {
        rs_topology topology = rs_single_rank;
        bool is_plain_dp = strategy == RS_STRATEGY_COUNT;
        *(is_plain_dp ? &topology.dp : &topology.sharding) = RANKS;
        topology.strategy = is_plain_dp ? RS_V1 : (rs_strategy)strategy;
        topology.segment_elements = 10;
        check_accumulation(topology, RS_F32, 1.5);
        check_accumulation(topology, RS_BF16, 1);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_collectives),
        cmocka_unit_test(test_all_learn_the_first_failure),
        cmocka_unit_test(test_all_to_all_with_unequal_runs),
        cmocka_unit_test(test_a_started_collective_ends_with_no_further_call),
        cmocka_unit_test(test_a_late_rank_shows_in_the_connection_time),
        cmocka_unit_test(test_main_gradients_keep_what_bf16_loses),
    };
    int status = argc;
    if (rs_launched_itself()) {
        rs_follow_launcher();
        assert_ok(rs_mpi_join(&world, &arena, &err), &err);
        status = cmocka_run_group_tests(tests, NULL, NULL);
    } else {
        setenv("ASAN_OPTIONS", "detect_leaks=0", true); /* Open MPI leaks */
        setenv("CMOCKA_TEST_ABORT", "1", true);         /* a rank that fails must end the others */
        if (rs_launch(&status, RANKS, argv, &arena, &err) != RS_OK)
            puts(err.message);
    }
    rs_arena_free(&arena);
    return status;
}
