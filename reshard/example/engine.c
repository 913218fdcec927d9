/* A toy training engine that saves in the background, and resumes on any other topology:
 *
 *     mpirun -n 2 ./engine config.json - run/checkpoint-3 3 tp 2
 *     mpirun -n 3 ./engine config.json run/checkpoint-3 run/checkpoint-5 5 sharding 3 strategy v2
 *
 * The arguments are the model, what to resume from, where to save, the step at which to save, and
 * options in pairs. */
#include <reshard.h>

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_OPTION 5

typedef struct engine {
    rs_snapshot *snapshot;
    size_t part_count;
    float **state; /* (part_count): the engine's own memory, which would be on a GPU */
    int64_t step;
} engine;

static rs_error err;

static void check(rs_status status) {
    if (status == RS_OK)
        return;
    fprintf(stderr, "engine: %s\n", err.message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        abort();
    return memory;
}

/* All that reshard needs of the engine's communication. */
static bool sum(void *communicator, uint64_t *values, size_t count) {
    return MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_UINT64_T, MPI_SUM,
                         *(MPI_Comm *)communicator) == MPI_SUCCESS;
}

/* The snapshot says which parts of which tensors this rank owns. */
static void set_up(engine *e, const char *config, char **settings, MPI_Comm *for_saving) {
    rs_job job = {.sum = sum, .state = for_saving};
    rs_options *options;
    MPI_Comm_rank(*for_saving, &job.rank);
    MPI_Comm_size(*for_saving, &job.ranks);
    check(rs_options_new(&options, &err));
    check(rs_options_set(options, "dtype", "fp32", &err));
    for (; settings[0] && settings[1]; settings += 2)
        check(rs_options_set(options, settings[0], settings[1], &err));
    check(rs_snapshot_new(&e->snapshot, config, &job, options, &err));
    rs_options_free(options);
    while (rs_snapshot_part(e->snapshot, e->part_count))
        e->part_count++;
    e->state = zeros(e->part_count, sizeof *e->state);
    for (size_t p = 0; p < e->part_count; p++)
        e->state[p] = zeros(rs_snapshot_part(e->snapshot, p)->count, sizeof(float));
}

/* Stands in for training. What it adds depends on where a value lies in its whole tensor. */
static void take_step(engine *e) {
    e->step++;
    for (size_t p = 0; p < e->part_count; p++) {
        const rs_part *part = rs_snapshot_part(e->snapshot, p);
        for (uint64_t i = 0; i < part->count; i++) {
            uint64_t row = part->row + (part->first + i) / part->cols;
            uint64_t col = part->col + (part->first + i) % part->cols;
            e->state[p][i] += (float)(e->step * (1000 * row + col + strlen(part->slot)));
        }
    }
}

static void resume(engine *e, const char *path) {
    rs_checkpoint *checkpoint;
    check(rs_checkpoint_open(&checkpoint, path, NULL, &err));
    check(rs_snapshot_load(e->snapshot, checkpoint, &err));
    e->step = rs_checkpoint_step(checkpoint);
    rs_checkpoint_free(checkpoint);
    for (size_t p = 0; p < e->part_count; p++) {
        const rs_part *part = rs_snapshot_part(e->snapshot, p);
        memcpy(e->state[p], part->values, part->bytes);
    }
}

/* Training stalls only for the copy, and for an earlier save that has not ended. The save records
 * the optimizer's settings, without which no other framework's job could resume from it. */
static void begin_save(const engine *e, const char *path) {
    char run[256];
    check(rs_snapshot_wait(e->snapshot, &err));
    for (size_t p = 0; p < e->part_count; p++) {
        const rs_part *part = rs_snapshot_part(e->snapshot, p);
        memcpy(part->values, e->state[p], part->bytes);
    }
    snprintf(run, sizeof run,
             "{\"step\": %" PRId64 ", \"learning_rate\": 3e-4, \"beta1\": 0.9, \"beta2\": 0.999, "
             "\"epsilon\": 1e-8, \"weight_decay\": 0.1}",
             e->step);
    check(rs_snapshot_save(e->snapshot, path, run, &err));
}

static void train(char **argv, MPI_Comm *for_saving) {
    engine e = {0};
    set_up(&e, argv[1], argv + FIRST_OPTION, for_saving);
    if (strcmp(argv[2], "-") != 0)
        resume(&e, argv[2]);
    while (e.step < strtoll(argv[4], NULL, 10))
        take_step(&e);
    begin_save(&e, argv[3]);
    take_step(&e); /* while the files are written */
    check(rs_snapshot_wait(e.snapshot, &err));
    for (size_t p = 0; p < e.part_count; p++)
        free(e.state[p]);
    free(e.state);
    rs_snapshot_free(e.snapshot);
}

int main(int argc, char **argv) {
    int threading;
    MPI_Comm for_saving;
    if (argc < FIRST_OPTION || (argc - FIRST_OPTION) % 2 != 0) {
        fputs("Usage: engine CONFIG FROM|- TO STEP [OPTION VALUE]...\n", stderr);
        return 2;
    }
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
    if (threading != MPI_THREAD_MULTIPLE) {
        fputs("engine: saving in the background needs an MPI with MPI_THREAD_MULTIPLE\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &for_saving);
    train(argv, &for_saving);
    MPI_Finalize();
    return 0;
}
