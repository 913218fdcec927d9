/* Inputs that every tile of a derived tensor needs, such as an adapter's factors. The threads of a
 * pass share one copy of each, and the least recently used make room for the next. */
#ifndef RS_ENGINE_INPUT_CACHE_H
#define RS_ENGINE_INPUT_CACHE_H

#include "engine/pass.h"

#include <pthread.h>

#define RS_CACHED_INPUTS 64

typedef struct rs_cached_input {
    rs_input input; /* without metadata if the place is free */
    rs_arena arena;
    rs_matrix values; /* all of them; without data while they are loaded */
    int users;
    uint64_t last_use;
} rs_cached_input;

typedef struct rs_input_cache {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t room; /* bytes, as is the next */
    uint64_t used;
    uint64_t clock;
    rs_cached_input items[RS_CACHED_INPUTS];
} rs_input_cache;

/* The part of `memory` that a cache should have for a source; 0 if it has no such inputs. */
uint64_t rs_input_cache_room(const rs_metadata *source, uint64_t memory);
/* The arena owns the cache. */
rs_status rs_input_cache_new(rs_input_cache **out, uint64_t room, rs_arena *arena, rs_error *err);
/* Fills `values` with a rectangle of an input, through the thread's cache if it belongs there. */
rs_status rs_input_load(const rs_input *input, rs_rect rect, const rs_matrix *values,
                        rs_thread *thread, rs_error *err);

#endif
