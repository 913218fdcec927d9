/* The public API in tests: a job whose ranks are threads, options and open checkpoints. */
#ifndef RS_TESTS_RANKS_H
#define RS_TESTS_RANKS_H

#include "support/scratch.h"

#include "reshard.h"

#include <pthread.h>

typedef struct thread_job {
    int ranks;
    pthread_mutex_t lock;
    pthread_barrier_t barrier;
    uint64_t *total;       /* zeros between sums */
    size_t most_words;     /* a longer sum fails */
    _Atomic int sums_left; /* over all ranks, before the connection breaks */
} thread_job;

static inline bool sum_among_threads(void *state, uint64_t *values, size_t count) {
    thread_job *job = state;
    if (count > job->most_words || job->sums_left-- <= 0)
        return false;
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < count; i++)
        job->total[i] += values[i];
    pthread_mutex_unlock(&job->lock);
    pthread_barrier_wait(&job->barrier);
    memcpy(values, job->total, count * sizeof *values);
    if (pthread_barrier_wait(&job->barrier) != 0)
        memset(job->total, 0, count * sizeof *values);
    pthread_barrier_wait(&job->barrier);
    return true;
}

static inline void end_thread_job(void *job) {
    pthread_barrier_destroy(&((thread_job *)job)->barrier);
}

static inline thread_job *new_thread_job(scratch *s, int ranks, size_t most_words) {
    thread_job *job = scratch_alloc(s, sizeof *job);
    *job = (thread_job){.ranks = ranks,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .total = scratch_alloc(s, most_words * sizeof *job->total),
                        .most_words = most_words,
                        .sums_left = INT32_MAX};
    pthread_barrier_init(&job->barrier, NULL, ranks);
    assert_ok(rs_arena_defer(&s->arena, end_thread_job, job, &s->err), &s->err);
    return job;
}

static inline rs_job rank_of(thread_job *job, int rank) {
    return (rs_job){.rank = rank, .ranks = job->ranks, .sum = sum_among_threads, .state = job};
}

/* `settings` is "name=value switch". The caller frees the options. */
static inline rs_options *options_of(scratch *s, const char *settings) {
    rs_options *options;
    char name[64];
    assert_ok(rs_options_new(&options, &s->err), &s->err);
    for (int used; sscanf(settings, "%63s%n", name, &used) == 1; settings += used) {
        char *value = strchr(name, '=');
        if (value)
            *value++ = '\0';
        assert_ok(rs_options_set(options, name, value, &s->err), &s->err);
    }
    return options;
}

static inline void free_checkpoint(void *checkpoint) {
    rs_checkpoint_free(checkpoint);
}

/* It stays open until the test ends. */
static inline rs_checkpoint *open_checkpoint(scratch *s, const char *path) {
    rs_checkpoint *checkpoint;
    assert_ok(rs_checkpoint_open(&checkpoint, path, NULL, &s->err), &s->err);
    assert_ok(rs_arena_defer(&s->arena, free_checkpoint, checkpoint, &s->err), &s->err);
    return checkpoint;
}

#endif
