/* The threads of a pass, and their buffers. They use blocking calls, and there are more of them
 * than cores, so that I/O and computing overlap. */
#ifndef RS_ENGINE_POOL_H
#define RS_ENGINE_POOL_H

#include "engine/pass.h"

#include <pthread.h>
#include <stdatomic.h>

/* How memory is divided among threads. */
typedef struct rs_budget {
    uint64_t memory;      /* of all threads */
    uint64_t cache_bytes; /* beside that, for the inputs that they share */
    int threads;
    int io_threads;         /* further ones without buffers, for reading and writing whole parts */
    uint64_t staging_bytes; /* of each thread, as are the next */
    uint64_t tile_bytes;    /* the most that a tile may have */
    uint64_t slack_bytes;   /* after the tile, since its write items can take more room */
    uint64_t work_bytes;    /* for derived tensors */
    uint64_t matrix_bytes;  /* of the largest that a derivation transposes */
} rs_budget;

typedef struct rs_pool {
    rs_pass *pass;
    rs_status (*work)(rs_thread *thread, rs_error *err); /* all that one thread does */
    void *state;                                         /* for `work` */
    /* This process's range of the tiles or batches, which may include finished ones. */
    _Atomic uint64_t next;
    uint64_t end;
    uint64_t total_bytes;
    _Atomic uint64_t bytes_done;
    rs_read_log read_log;
    struct rs_input_cache *input_cache;
    atomic_bool has_failed;
    pthread_mutex_t lock; /* guards the fields below, and what `work` chooses */
    pthread_cond_t thread_ended;
    pthread_cond_t changed; /* for `work`; a failure wakes all who wait for it */
    uint64_t turn;          /* the tile whose step is next, in an ordered pass */
    int running;
    rs_error failure; /* the first */
} rs_pool;

/* Whether any of its files is in a bucket. */
bool rs_metadata_is_remote(const rs_metadata *metadata);
/* What was given, or the default. */
uint64_t rs_resources_memory(const rs_resources *resources, bool uses_bucket);
rs_budget rs_budget_divide(const rs_resources *resources, const rs_metadata *source);
/* Derived tensors are computed in up to this many times the memory of their tiles. */
uint64_t rs_work_copies(const rs_metadata *source);
/* The most bytes of one tile, when the budget's are for `copies` tiles and their work memory. */
uint64_t rs_budget_largest_tile(const rs_budget *budget, uint64_t copies, uint64_t work_copies);
/* The work memory beside `copies` tiles of that size. */
uint64_t rs_budget_work(const rs_budget *budget, uint64_t tile_bytes, uint64_t copies,
                        uint64_t work_copies);

/* Memory that the arena owns, and that costs nothing until it is touched. */
rs_status rs_map_buffer(char **out, uint64_t bytes, rs_arena *arena, rs_error *err);

/* Gives the processes of a group consecutive ranges of `count` tiles or batches, with about equal
 * bytes still to do. */
void rs_pool_choose_range(rs_pool *pool, uint64_t count,
                          uint64_t (*bytes_of)(const void *state, uint64_t index));
/* Runs the pool's work on the budget's threads, and reports progress until all have ended. */
rs_status rs_pool_run(rs_pool *pool, const rs_budget *budget, const rs_resources *resources,
                      rs_arena *arena, rs_error *err);

#endif
