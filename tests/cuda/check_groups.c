/* NCCL groups against MPI groups, which must give the same bits. The program launches itself on as
 * many ranks as its argument says, each with a GPU. */
#include "devices.h"
#include "support/kernel_cases.h"

#include <stdlib.h>

static rs_arena arena;
static rs_world world;
static rs_device *gpu;
static rs_group *group;
static rs_error err;

static void check(rs_status status) {
    if (status != RS_OK)
        fail_msg("%s", err.message);
}

static rs_matrix random_terms(side *s, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    rs_matrix terms = on_host(s, dtype, rows, cols);
    uint64_t key = rs_mix(group->rank + 1000 * s->random++);
    if (rs_dtype_is_castable(dtype))
        rs_matrix_randomize(&terms, (rs_position){0, cols}, key, -1, 1);
    for (uint64_t i = 0; i < rows * cols && dtype == RS_F64; i++)
        ((double *)terms.data)[i] = (double)(int64_t)rs_mix(key + i);
    for (uint64_t i = 0; i < rows * cols && dtype == RS_I64; i++)
        ((uint64_t *)terms.data)[i] = rs_mix(key + i);
    return terms;
}

static rs_matrix on_gpu(side *s, rs_matrix m) {
    m.data = uploaded(s, m.data, bytes_in(m));
    return m;
}

static void check_collective(rs_collective kind, rs_dtype dtype, uint64_t part, bool is_started) {
    const int root = 1;
    bool is_sliced = kind == RS_REDUCE_SCATTER || kind == RS_ALL_GATHER;
    side s = {.device = gpu, .random = part};
    rs_matrix expected = random_terms(&s, dtype, 1, is_sliced ? part * group->size : part);
    rs_matrix buffer = on_gpu(&s, expected);
    (is_started ? rs_start_collective : rs_communicate)(group, kind, buffer, root);
    if (is_started)
        rs_await_collectives(group);
    rs_communicate(world.group, kind, expected, root);
    rs_matrix got = downloaded(&s, buffer);
    if (kind == RS_REDUCE_SCATTER) {
        got = rs_matrix_cols(got, group->rank * part, part);
        expected = rs_matrix_cols(expected, group->rank * part, part);
    }
    if ((kind != RS_REDUCE || group->rank == root) && rs_matrix_compare(&got, &expected).count > 0)
        fail_msg("%s of %d %s differs", rs_collective_names[kind], (int)part, rs_dtype_name(dtype));
    rs_arena_free(&s.arena);
}

static void test_collectives(void **state) {
    (void)state;
    static const rs_dtype dtypes[] = {RS_BF16, RS_F32, RS_F64, RS_I64};
    for (rs_collective kind = RS_ALL_REDUCE; kind < RS_COLLECTIVES; kind++) {
        for (size_t i = 0; i < RS_COUNT(dtypes); i++) {
            check_collective(kind, dtypes[i], 1, false);
            check_collective(kind, dtypes[i], 1003, true);
        }
    }
}

static void test_a_sum_larger_than_the_inbox(void **state) {
    (void)state;
    check_collective(RS_ALL_REDUCE, RS_F32, 17 * RS_MIB + 5, true);
}

/* Round a ring, where even ranks send first; then between all. */
static void test_exchanges(void **state) {
    (void)state;
    int rank = group->rank;
    int size = group->size;
    for (int form = 0; form < 3; form++) {
        side s = {.device = gpu};
        rs_group *groups[] = {world.group, group};
        rs_matrix sent[2] = {random_terms(&s, RS_F32, size, 5)};
        rs_matrix received[2] = {on_host(&s, RS_F32, size, 5)};
        sent[1] = on_gpu(&s, sent[0]);
        received[1] = on_gpu(&s, received[0]);
        for (int i = 0; i < 2; i++) {
            rs_transfer ring[2];
            ring[rank % 2] = (rs_transfer){true, (rank + 1) % size, sent[i]};
            ring[!(rank % 2)] = (rs_transfer){false, (rank + size - 1) % size, received[i]};
            if (form < 2)
                groups[i]->exchange(groups[i], ring, 2, form == 1);
            else
                rs_all_to_all(groups[i], received[i], NULL, sent[i], NULL);
        }
        assert_memory_equal(downloaded(&s, received[1]).data, received[0].data, bytes_in(sent[0]));
        rs_arena_free(&s.arena);
    }
}

static rs_status join(void) {
    RS_TRY(rs_mpi_join(&world, &arena, &err));
    RS_TRY(
        rs_device_open(&gpu, &(rs_train_options){.device = RS_DEVICE_CUDA}, &world, &arena, &err));
    RS_TRY(rs_group_split(&world.group, world.group, "test", 0, &arena, &err));
    group = world.group;
    return rs_group_for_device(&group, gpu, &arena, &err);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_collectives),
        cmocka_unit_test(test_a_sum_larger_than_the_inbox),
        cmocka_unit_test(test_exchanges),
    };
    int status = 0;
    if (rs_launched_itself()) {
        rs_follow_launcher();
        check(join());
        status = cmocka_run_group_tests(tests, NULL, NULL);
    } else {
        setenv("ASAN_OPTIONS", "detect_leaks=0", true); /* Open MPI leaks */
        setenv("CMOCKA_TEST_ABORT", "1", true);         /* a rank that fails must end the others */
        check(
            rs_launch(&status, argc > 1 ? (int)strtol(argv[1], NULL, 10) : 2, argv, &arena, &err));
    }
    rs_arena_free(&arena);
    return status;
}
