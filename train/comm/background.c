#include "comm/background.h"

#include "base/clock.h"

#include <pthread.h>

#define CAPACITY 4096 /* a rank that has started more than these waits */

typedef struct queued_collective {
    rs_group *group;
    rs_collective kind;
    rs_matrix buffer;
    int root;
} queued_collective;

struct rs_background {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool has_thread;
    bool is_closing;
    uint64_t queued;
    uint64_t done;
    queued_collective queue[CAPACITY]; /* a ring */
};

static void perform(queued_collective collective) {
    const rs_watch *watch = collective.group->watch;
    double begin = rs_seconds();
    collective.group->run(collective.group, collective.kind, collective.buffer, collective.root);
    if (watch && watch->ran)
        watch->ran(watch->listener, collective.group, collective.kind,
                   rs_buffer_bytes(collective.buffer), begin, rs_seconds());
}

static void *work(void *argument) {
    rs_background *b = argument;
    pthread_mutex_lock(&b->lock);
    while (!b->is_closing) {
        if (b->done == b->queued) {
            pthread_cond_wait(&b->changed, &b->lock);
            continue;
        }
        queued_collective next = b->queue[b->done % CAPACITY];
        pthread_mutex_unlock(&b->lock);
        perform(next);
        pthread_mutex_lock(&b->lock);
        b->done++;
        pthread_cond_broadcast(&b->changed);
    }
    pthread_mutex_unlock(&b->lock);
    return NULL;
}

static void close_background(void *resource) {
    rs_background *b = resource;
    pthread_mutex_lock(&b->lock);
    b->is_closing = true;
    pthread_cond_broadcast(&b->changed);
    pthread_mutex_unlock(&b->lock);
    if (b->has_thread)
        pthread_join(b->thread, NULL);
}

rs_status rs_background_new(rs_background **out, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    pthread_mutex_init(&(*out)->lock, NULL);
    pthread_cond_init(&(*out)->changed, NULL);
    return rs_arena_defer(arena, close_background, *out, err);
}

/* If no thread can be started, the collective runs on the calling thread. */
void rs_background_start(rs_background *b, rs_group *group, rs_collective kind, rs_matrix buffer,
                         int root) {
    queued_collective collective = {.group = group, .kind = kind, .buffer = buffer, .root = root};
    if (!b->has_thread)
        b->has_thread = pthread_create(&b->thread, NULL, work, b) == 0;
    if (!b->has_thread) {
        perform(collective);
        return;
    }
    pthread_mutex_lock(&b->lock);
    while (b->queued - b->done == CAPACITY)
        pthread_cond_wait(&b->changed, &b->lock);
    b->queue[b->queued++ % CAPACITY] = collective;
    pthread_cond_broadcast(&b->changed);
    pthread_mutex_unlock(&b->lock);
}

void rs_background_await(rs_background *b) {
    pthread_mutex_lock(&b->lock);
    while (b->done < b->queued)
        pthread_cond_wait(&b->changed, &b->lock);
    pthread_mutex_unlock(&b->lock);
}
