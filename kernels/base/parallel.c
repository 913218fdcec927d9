#include "base/parallel.h"

#include "base/size.h"

#include <pthread.h>

#define MOST_THREADS 64
#define STACK_BYTES RS_MIB /* so that they all fit under a limit on address space */

typedef struct loop {
    rs_parallel_step *step;
    void *state;
    pthread_mutex_t lock; /* guards the fields below */
    size_t next;
    size_t end; /* the count, or the lowest index that failed */
    rs_error *err;
    rs_status status;
} loop;

static void *run_steps(void *argument) {
    loop *l = argument;
    pthread_mutex_lock(&l->lock);
    while (l->next < l->end) {
        size_t index = l->next++;
        rs_error failure = {0};
        pthread_mutex_unlock(&l->lock);
        rs_status status = l->step(l->state, index, &failure);
        pthread_mutex_lock(&l->lock);
        if (status != RS_OK && index < l->end) {
            l->end = index;
            l->status = status;
            *l->err = failure;
        }
    }
    pthread_mutex_unlock(&l->lock);
    return NULL;
}

rs_status rs_parallel(size_t count, size_t threads, rs_parallel_step *step, void *state,
                      rs_error *err) {
    loop l = {
        .step = step, .state = state, .lock = PTHREAD_MUTEX_INITIALIZER, .end = count, .err = err};
    pthread_t others[MOST_THREADS];
    pthread_attr_t attributes;
    size_t started = 0;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (started + 1 < rs_min(rs_min(threads, count), MOST_THREADS) &&
           pthread_create(&others[started], &attributes, run_steps, &l) == 0)
        started++;
    pthread_attr_destroy(&attributes);
    run_steps(&l);
    while (started > 0)
        pthread_join(others[--started], NULL);
    pthread_mutex_destroy(&l.lock);
    return l.status;
}
