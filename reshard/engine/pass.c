/* The thread pool of a pass, and its buffers. Each thread takes the next tile and handles it with
 * blocking calls. There are more threads than cores, so that I/O and computing overlap. */
#include "io_item.h"
#include "journal.h"
#include "tiling.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define THREADS_FOR_EACH_CORE 2
#define FEWEST_DEFAULT_THREADS 4
#define MOST_DEFAULT_THREADS 16
#define LEAST_DEFAULT_THREAD_BYTES (8 * RS_MIB)
#define MOST_STAGING_BYTES RS_MAX_RUNS_SPAN
#define FEWEST_STAGING_PAGES 4 /* a run, and a partial page at each end */
#define MOST_SLACK_BYTES (256 * RS_KIB)
#define HUGE_PAGE (2 * RS_MIB)
#define PROGRESS_NANOSECONDS 160000000
#define BILLION 1000000000

typedef struct rs_pool {
    rs_pass *pass;
    rs_tiling tiling;
    uint64_t end_tile; /* of this process's range */
    uint64_t total_bytes;
    _Atomic uint64_t next_tile;
    _Atomic uint64_t bytes_done;
    atomic_bool has_failed;
    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t thread_ended;
    pthread_cond_t turn_changed;
    uint64_t turn; /* the tile whose step is next, in an ordered pass */
    int running;
    rs_error failure; /* the first */
} rs_pool;

/* ---- Threads. ---- */

static void record_failure(rs_pool *pool, const rs_error *err) {
    pthread_mutex_lock(&pool->lock);
    if (!atomic_exchange(&pool->has_failed, true))
        pool->failure = *err;
    pthread_cond_broadcast(&pool->turn_changed);
    pthread_mutex_unlock(&pool->lock);
}

rs_status rs_thread_run_in_order(rs_thread *thread,
                                 rs_status (*step)(void *, rs_thread *, rs_error *), void *state,
                                 rs_error *err) {
    rs_pool *pool = thread->pool;
    pthread_mutex_lock(&pool->lock);
    while (pool->turn != thread->tile_index && !pool->has_failed)
        pthread_cond_wait(&pool->turn_changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    if (pool->has_failed)
        return rs_fail(err, RS_ECANCELLED, "another thread failed");
    RS_TRY(step(state, thread, err));
    pthread_mutex_lock(&pool->lock);
    pool->turn++;
    pthread_cond_broadcast(&pool->turn_changed);
    pthread_mutex_unlock(&pool->lock);
    return RS_OK;
}

static rs_status process_tiles(rs_thread *thread, rs_error *err) {
    rs_pool *pool = thread->pool;
    const rs_pass *pass = pool->pass;
    rs_tile tile = {0};
    while (!pool->has_failed) {
        uint64_t index = pool->next_tile++;
        if (index >= pool->end_tile)
            break;
        if (pass->journal && rs_journal_is_done(pass->journal, index))
            continue;
        thread->tile_index = index;
        thread->terms.count = 0;
        RS_TRY(
            rs_tiling_get(&tile, &pool->tiling, index, thread->tile_buffer, &thread->arena, err));
        if (pass->visit) {
            RS_TRY(rs_tile_load(pass->source, &tile, thread, err));
            RS_TRY(pass->visit(pass->state, &tile, thread, err));
        } else {
            RS_TRY(rs_tile_copy(pass->other, pass->source, &tile, thread, err));
        }
        uint64_t bytes = rs_tiling_bytes(&pool->tiling, index);
        if (pass->journal)
            RS_TRY(rs_journal_add(pass->journal, index, bytes, thread, err));
        pool->bytes_done += bytes;
    }
    return RS_OK;
}

static void *thread_main(void *thread) {
    rs_pool *pool = ((rs_thread *)thread)->pool;
    rs_error err;
    if (process_tiles(thread, &err) != RS_OK)
        record_failure(pool, &err);
    pthread_mutex_lock(&pool->lock);
    pool->running--;
    pthread_cond_signal(&pool->thread_ended);
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* Waits until the next progress report is due. Returns false once all threads have ended. */
static bool wait_for_threads(rs_pool *pool) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PROGRESS_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / BILLION;
    deadline.tv_nsec %= BILLION;
    pthread_mutex_lock(&pool->lock);
    int timed_out = 0;
    while (pool->running > 0 && !timed_out)
        timed_out = pthread_cond_timedwait(&pool->thread_ended, &pool->lock, &deadline);
    bool is_running = pool->running > 0;
    pthread_mutex_unlock(&pool->lock);
    return is_running;
}

static void report_progress(rs_pool *pool, const rs_resources *resources) {
    const rs_transport *transport = pool->pass->transport;
    bool goes_on = !resources->progress || resources->progress(resources->progress_state,
                                                               pool->bytes_done, pool->total_bytes);
    if (!goes_on || (transport && transport->must_stop(transport->group.state)))
        record_failure(pool, &(rs_error){.status = RS_ECANCELLED, .message = "interrupted"});
}

/* Works with as many of the threads as the system will start. `ids` has room for all. */
static rs_status run_threads(rs_pool *pool, rs_thread *threads, pthread_t *ids, int count,
                             const rs_resources *resources, rs_error *err) {
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->thread_ended, NULL);
    pthread_cond_init(&pool->turn_changed, NULL);
    report_progress(pool, resources);
    int started = 0;
    pthread_mutex_lock(&pool->lock);
    while (started < count &&
           pthread_create(&ids[started], NULL, thread_main, &threads[started]) == 0)
        pool->running = ++started;
    pthread_mutex_unlock(&pool->lock);
    if (started == 0)
        record_failure(pool, &(rs_error){.status = RS_ENOMEM, .message = "cannot start a thread"});
    while (wait_for_threads(pool))
        report_progress(pool, resources);
    for (int i = 0; i < started; i++) {
        pthread_join(ids[i], NULL);
        pool->pass->bytes_read += threads[i].bytes_read;
    }
    report_progress(pool, resources);
    pthread_cond_destroy(&pool->thread_ended);
    pthread_cond_destroy(&pool->turn_changed);
    pthread_mutex_destroy(&pool->lock);
    if (pool->has_failed)
        *err = pool->failure;
    return pool->has_failed ? rs_error_status(err) : RS_OK;
}

/* ---- Memory. ---- */

/* How memory is divided among threads. */
typedef struct memory_budget {
    uint64_t memory;
    int threads;
    uint64_t staging_bytes; /* of each thread, as are the next */
    uint64_t tile_bytes;    /* the most that a tile may have */
    uint64_t slack_bytes;   /* after the tile, since its write items can take more room */
    uint64_t work_bytes;    /* for derived tensors */
    uint64_t thread_bytes;  /* what a thread really needs, once the tiles are cut */
} memory_budget;

/* With large pages, staging can exceed its quarter of a thread's memory; fewer threads then run. */
static memory_budget divide_memory(const rs_resources *resources) {
    uint64_t page = sysconf(_SC_PAGESIZE);
    uint64_t memory =
        rs_max(resources->memory ? resources->memory : RS_DEFAULT_MEMORY, RS_LEAST_MEMORY);
    uint64_t threads;
    if (resources->threads > 0) {
        threads = rs_min(resources->threads, memory / RS_LEAST_MEMORY);
    } else {
        cpu_set_t set;
        uint64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
        threads = rs_min(rs_max(cores * THREADS_FOR_EACH_CORE, FEWEST_DEFAULT_THREADS),
                         MOST_DEFAULT_THREADS);
        threads = rs_max(rs_min(threads, memory / LEAST_DEFAULT_THREAD_BYTES), 1);
    }
    uint64_t each = memory / threads;
    uint64_t staging = rs_min(each / 4, MOST_STAGING_BYTES) / page * page;
    uint64_t slack = rs_min(each / 32, MOST_SLACK_BYTES) / page * page;
    return (memory_budget){.memory = memory,
                           .threads = (int)threads,
                           .staging_bytes = rs_max(staging, FEWEST_STAGING_PAGES * page),
                           .tile_bytes = each - staging - slack,
                           .slack_bytes = slack};
}

/* Derived tensors are computed in up to this many times the memory of their tiles. */
static uint64_t work_copies(const rs_metadata *source) {
    return source && source->checkpoints.count > 0 ? 2 : 0;
}

uint64_t rs_resources_tile_bytes(const rs_resources *resources, const rs_metadata *source) {
    return divide_memory(resources).tile_bytes / (1 + work_copies(source));
}

/* Cuts the tiles, and lowers the number of threads if those are over budget, as whole chunks and
 * the tiles of an ordered pass can be. Such a pass also keeps an encoded copy of each tile, and of
 * a 16-bit weight that is rounded from it. */
static rs_status cut_tiles(rs_tiling *tiling, memory_budget *b, const rs_pass *pass,
                           rs_arena *arena, rs_error *err) {
    uint64_t copies = 1 + pass->needs_second_tile;
    uint64_t work = rs_max(work_copies(pass->source), pass->visit ? work_copies(pass->other) : 0);
    uint64_t most =
        pass->journal ? rs_journal_tile_bytes(pass->journal) : b->tile_bytes / (copies + work);
    RS_TRY(rs_tiling_make(tiling, pass, most, arena, err));
    uint64_t tile = tiling->largest_tile;
    uint64_t encoded = pass->ordered_tile_bytes ? tile + tile / 2 : 0;
    /* A target may want a tile twice, as master and as weight, or in a type twice as wide. */
    b->work_bytes = work * most;
    if (!pass->visit && tile + b->work_bytes < b->tile_bytes)
        b->slack_bytes += rs_min(tile, b->tile_bytes - tile - b->work_bytes);
    b->thread_bytes = b->staging_bytes + b->slack_bytes + tile * copies + encoded + b->work_bytes;
    b->threads = (int)rs_min(b->threads, rs_max(b->memory / b->thread_bytes, 1));
    b->threads = (int)rs_min(b->threads, tiling->tile_count);
    return RS_OK;
}

rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err) {
    memory_budget budget = divide_memory(resources);
    rs_tiling tiling;
    RS_TRY_IN_SCRATCH(scratch, cut_tiles(&tiling, &budget, pass, &scratch, err));
    *out = budget.threads * budget.thread_bytes;
    return RS_OK;
}

/* What is freed when a thread's pass ends. */
typedef struct thread_memory {
    char *mapping;
    size_t bytes;
    rs_arena *arena;
} thread_memory;

static void free_thread_memory(void *resource) {
    thread_memory *memory = resource;
    munmap(memory->mapping, memory->bytes);
    rs_arena_free(memory->arena);
}

/* One mapping holds staging, the tile, the second tile and the slack, in that order. It is aligned
 * to huge pages, which make the first touch, and pinning for direct I/O, much cheaper. */
static rs_status set_up_thread(rs_thread *thread, rs_pool *pool, const memory_budget *b,
                               rs_arena *arena, rs_error *err) {
    const rs_pass *pass = pool->pass;
    size_t tile_bytes = pool->tiling.largest_tile;
    size_t bytes = b->staging_bytes + tile_bytes * (1 + pass->needs_second_tile) + b->slack_bytes;
    thread_memory *memory;
    RS_NEW(memory, 1, arena, err);
    *memory = (thread_memory){.bytes = bytes + HUGE_PAGE, .arena = &thread->arena};
    memory->mapping =
        mmap(NULL, memory->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory->mapping == MAP_FAILED)
        return rs_fail(err, RS_ENOMEM, "out of memory for buffers; lower --memory");
    char *start = memory->mapping + -(uintptr_t)memory->mapping % HUGE_PAGE;
    if (tile_bytes >= HUGE_PAGE)
        madvise(start, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    *thread = (rs_thread){.pool = pool,
                          .staging = start,
                          .staging_bytes = b->staging_bytes,
                          .tile_buffer = start + b->staging_bytes,
                          .tile_buffer_bytes = tile_bytes + b->slack_bytes,
                          .second_tile = start + b->staging_bytes + tile_bytes,
                          .keeps_terms = pass->journal != NULL,
                          .work_bytes = b->work_bytes,
                          .source = pass->source,
                          .transport = pass->transport,
                          .read_terms = pass->read_terms,
                          .policy = pass->policy};
    return rs_arena_defer(arena, free_thread_memory, memory, err);
}

/* ---- Running. ---- */

static uint64_t bytes_to_do(const rs_pool *pool, uint64_t tile) {
    bool is_done = pool->pass->journal && rs_journal_is_done(pool->pass->journal, tile);
    return is_done ? 0 : rs_tiling_bytes(&pool->tiling, tile);
}

/* The processes of a group take consecutive ranges of tiles, with about equal bytes still to do. */
static void choose_tile_range(rs_pool *pool) {
    const rs_transport *transport = pool->pass->transport;
    uint64_t all = 0;
    for (uint64_t tile = 0; tile < pool->tiling.tile_count; tile++)
        all += bytes_to_do(pool, tile);
    uint64_t each = all / (transport ? transport->size : 1) + 1;
    uint64_t rank = transport ? transport->group.rank : 0;
    uint64_t before = 0;
    for (uint64_t tile = 0; tile < pool->tiling.tile_count; tile++) {
        uint64_t bytes = bytes_to_do(pool, tile);
        uint64_t owner = (before + bytes / 2) / each;
        pool->next_tile += owner < rank;
        pool->end_tile += owner <= rank;
        pool->total_bytes += owner == rank ? bytes : 0;
        before += bytes;
    }
}

static rs_status run_pool(rs_pass *pass, const rs_resources *resources, rs_arena *arena,
                          rs_error *err) {
    memory_budget budget = divide_memory(resources);
    rs_pool *pool;
    rs_thread *threads;
    pthread_t *ids;
    RS_NEW(pool, 1, arena, err);
    pool->pass = pass;
    RS_TRY(cut_tiles(&pool->tiling, &budget, pass, arena, err));
    choose_tile_range(pool);
    RS_NEW(threads, budget.threads, arena, err);
    RS_NEW(ids, budget.threads, arena, err);
    for (int i = 0; i < budget.threads; i++)
        RS_TRY(set_up_thread(&threads[i], pool, &budget, arena, err));
    if (budget.threads == 0)
        return RS_OK;
    return run_threads(pool, threads, ids, budget.threads, resources, err);
}

static rs_status finish_checks(const rs_metadata *source, rs_check_scope scope, rs_faults *faults,
                               rs_arena *scratch, rs_error *err) {
    char *block;
    RS_NEW(block, RS_CHECKSUM_BLOCK, scratch, err);
    if (source->checkpoints.count == 0)
        RS_TRY(rs_metadata_check_padding(source, faults, block, scratch, err));
    RS_EACH (checkpoint, source->checkpoints)
        RS_TRY(rs_metadata_check_padding(*checkpoint, faults, block, scratch, err));
    RS_EACH (file, source->files)
        RS_TRY(rs_tolerate(faults, rs_checksums_finish(*file, scope, block, err), err));
    RS_EACH (file, source->files)
        RS_TRY(rs_file_check_unchanged(*file, err));
    return RS_OK;
}

rs_status rs_metadata_finish_checks(const rs_metadata *source, bool checks_all, rs_faults *faults,
                                    rs_error *err) {
    rs_check_scope scope = checks_all ? RS_CHECK_ALL : RS_CHECK_TOUCHED;
    RS_TRY_IN_SCRATCH(scratch, finish_checks(source, scope, faults, &scratch, err));
    return RS_OK;
}

rs_status rs_pass_run(rs_pass *pass, const rs_resources *resources, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, run_pool(pass, resources, &arena, err));
    return pass->transport || pass->read_terms
               ? RS_OK
               : rs_metadata_finish_checks(pass->source, pass->checks_everything,
                                           pass->policy.faults, err);
}
