#include "pool.h"

#include "input_cache.h"
#include "journal.h"
#include "store/folder.h"

#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define THREADS_FOR_EACH_CORE 2
#define FEWEST_DEFAULT_THREADS 4
#define MOST_DEFAULT_THREADS 16
#define LEAST_DEFAULT_THREAD_BYTES (8 * RS_MIB)
#define LEAST_SIDE 256
#define MOST_STAGING_BYTES RS_MAX_RUNS_SPAN
#define FEWEST_STAGING_PAGES 4 /* a run, and a partial page at each end */
#define MOST_SLACK_BYTES (256 * RS_KIB)
#define HUGE_PAGE (2 * RS_MIB)
#define PROGRESS_NANOSECONDS 160000000
#define BILLION 1000000000

/* ---- Memory. ---- */

bool rs_metadata_is_remote(const rs_metadata *metadata) {
    RS_EACH (file, metadata->files)
        if (rs_file_is_remote(*file))
            return true;
    return false;
}

uint64_t rs_resources_memory(const rs_resources *resources, bool uses_bucket) {
    if (resources->memory)
        return rs_max(resources->memory, RS_LEAST_MEMORY);
    return uses_bucket ? RS_DEFAULT_BUCKET_MEMORY : RS_DEFAULT_MEMORY;
}

/* What the derivations of a source ask of each thread's memory. */
typedef struct derivation_needs {
    uint64_t matrix_bytes; /* of the largest matrix that one transposes */
    uint64_t work_bytes;   /* the most for a row and a column of LEAST_SIDE: an adapter's factors */
} derivation_needs;

/* `element_bytes` is that of the result, and each level of inputs gets half the work memory. */
static void add_needs(derivation_needs *needs, const rs_input *slot, uint64_t element_bytes,
                      int depth) {
    const rs_derivation *derivation = rs_derivation_of(slot->metadata, slot->param, slot->slot);
    rs_rect all = rs_shape_rect(rs_slot_shape(rs_input_param(slot), slot->slot));
    if (!derivation || rs_rect_area(all) == 0)
        return;
    rs_rect row = {.rows = 1, .cols = rs_min(all.cols, LEAST_SIDE)};
    rs_rect column = {.rows = rs_min(all.rows, LEAST_SIDE), .cols = 1};
    uint64_t work = derivation->operation->work_bytes(derivation, row) +
                    derivation->operation->work_bytes(derivation, column);
    needs->work_bytes = rs_max(needs->work_bytes, work << depth);
    needs->matrix_bytes = rs_max(needs->matrix_bytes, derivation->matrix_elements * element_bytes);
    for (size_t i = 0; i < derivation->input_count; i++)
        add_needs(needs, &derivation->inputs[i], element_bytes, depth + 1);
}

static derivation_needs needs_of(const rs_metadata *source) {
    derivation_needs needs = {0};
    for (size_t i = 0; rs_work_copies(source) > 0 && i < source->model.params.count; i++) {
        rs_input weight = {.metadata = source, .param = i, .slot = RS_WEIGHT};
        add_needs(&needs, &weight, rs_dtype_size(rs_input_dtype(&weight)), 0);
    }
    needs.matrix_bytes = rs_round_up(needs.matrix_bytes, RS_KIB);
    return needs;
}

/* With less, a thread would load the same factors or codes for every few values, so more threads
 * would make the pass many times slower. Work and tile each get about a quarter of this: room for
 * those factors twice, and for an eighth of such a matrix. */
static uint64_t least_thread_bytes(derivation_needs needs) {
    return rs_max(RS_LEAST_MEMORY, rs_max(8 * needs.work_bytes, needs.matrix_bytes / 2));
}

/* A tile may take most of a thread's memory in order to hold such a matrix, which is transposed in
 * small bands. */
static uint64_t with_least_work(uint64_t tile_bytes) {
    return tile_bytes + tile_bytes / 4;
}

/* With large pages, staging can exceed its quarter of a thread's memory; fewer threads then run. */
rs_budget rs_budget_divide(const rs_resources *resources, const rs_metadata *source) {
    bool is_remote = source && rs_metadata_is_remote(source);
    uint64_t page = sysconf(_SC_PAGESIZE);
    uint64_t memory = rs_resources_memory(resources, is_remote);
    uint64_t cache = rs_input_cache_room(source, memory - RS_LEAST_MEMORY);
    memory -= cache;
    derivation_needs needs = needs_of(source);
    uint64_t threads = resources->threads;
    if (threads == 0) {
        cpu_set_t set;
        uint64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
        threads = rs_min(rs_max(cores * THREADS_FOR_EACH_CORE, FEWEST_DEFAULT_THREADS),
                         MOST_DEFAULT_THREADS);
        if (is_remote) /* they mostly wait */
            threads = MOST_DEFAULT_THREADS;
        uint64_t for_matrix =
            with_least_work(needs.matrix_bytes) + MOST_STAGING_BYTES + MOST_SLACK_BYTES;
        threads = rs_min(threads, rs_max(memory / for_matrix, FEWEST_DEFAULT_THREADS));
        threads = rs_min(threads, memory / LEAST_DEFAULT_THREAD_BYTES);
    }
    threads = rs_max(rs_min(threads, memory / least_thread_bytes(needs)), 1);
    uint64_t each = memory / threads;
    uint64_t staging = rs_min(each / 4, MOST_STAGING_BYTES) / page * page;
    uint64_t slack = rs_min(each / 32, MOST_SLACK_BYTES) / page * page;
    return (rs_budget){.memory = memory,
                       .cache_bytes = cache,
                       .threads = (int)threads,
                       .staging_bytes = rs_max(staging, FEWEST_STAGING_PAGES * page),
                       .tile_bytes = each - staging - slack,
                       .slack_bytes = slack,
                       .matrix_bytes = needs.matrix_bytes};
}

uint64_t rs_work_copies(const rs_metadata *source) {
    return source && source->checkpoints.count > 0 ? 2 : 0;
}

uint64_t rs_budget_largest_tile(const rs_budget *b, uint64_t copies, uint64_t work_copies) {
    bool has_room = with_least_work(b->matrix_bytes * copies) <= b->tile_bytes;
    return rs_max(b->tile_bytes / (copies + work_copies), has_room ? b->matrix_bytes : 0);
}

uint64_t rs_budget_work(const rs_budget *b, uint64_t tile_bytes, uint64_t copies,
                        uint64_t work_copies) {
    uint64_t tiles = tile_bytes * copies;
    uint64_t left = rs_max(b->tile_bytes, with_least_work(tiles)) - tiles;
    return rs_min(tile_bytes * work_copies, left);
}

typedef struct mapped_buffer {
    char *start;
    size_t bytes;
} mapped_buffer;

static void unmap(void *resource) {
    munmap(((mapped_buffer *)resource)->start, ((mapped_buffer *)resource)->bytes);
}

/* Huge pages make the first touch, and pinning for direct I/O, much cheaper. */
rs_status rs_map_buffer(char **out, uint64_t bytes, rs_arena *arena, rs_error *err) {
    mapped_buffer *m;
    RS_NEW(m, 1, arena, err);
    m->bytes = bytes + HUGE_PAGE;
    m->start = mmap(NULL, m->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (m->start == MAP_FAILED)
        return rs_fail(err, RS_ENOMEM, "out of memory for buffers; lower --memory");
    *out = m->start + -(uintptr_t)m->start % HUGE_PAGE;
    if (bytes >= MOST_STAGING_BYTES + HUGE_PAGE)
        madvise(*out, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return rs_arena_defer(arena, unmap, m, err);
}

static void free_arena(void *arena) {
    rs_arena_free(arena);
}

/* One mapping holds staging, the tile, the second tile and the slack, in that order. */
static rs_status set_up_thread(rs_thread *thread, rs_pool *pool, const rs_budget *b,
                               bool has_buffers, rs_arena *arena, rs_error *err) {
    const rs_pass *pass = pool->pass;
    *thread = (rs_thread){.pool = pool,
                          .keeps_terms = pass->journal != NULL,
                          .work_bytes = b->work_bytes,
                          .source = pass->source,
                          .transport = pass->transport,
                          .read_terms = pass->read_terms,
                          .uncounted = pass->uncounted,
                          .read_log = &pool->read_log,
                          .input_cache = pool->input_cache,
                          .policy = pass->policy};
    RS_TRY(rs_arena_defer(arena, free_arena, &thread->arena, err));
    if (!has_buffers)
        return RS_OK;
    uint64_t tiles = b->tile_bytes * (1 + pass->needs_second_tile);
    RS_TRY(rs_map_buffer(&thread->staging, b->staging_bytes + tiles + b->slack_bytes, arena, err));
    thread->staging_bytes = b->staging_bytes;
    thread->tile_buffer = thread->staging + b->staging_bytes;
    thread->tile_buffer_bytes = b->tile_bytes + b->slack_bytes;
    thread->second_tile = thread->tile_buffer + b->tile_bytes;
    return RS_OK;
}

/* ---- Threads. ---- */

static void record_failure(rs_pool *pool, const rs_error *err) {
    pthread_mutex_lock(&pool->lock);
    if (!atomic_exchange(&pool->has_failed, true))
        pool->failure = *err;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

rs_status rs_thread_run_in_order(rs_thread *thread,
                                 rs_status (*step)(void *, rs_thread *, rs_error *), void *state,
                                 rs_error *err) {
    rs_pool *pool = thread->pool;
    pthread_mutex_lock(&pool->lock);
    while (pool->turn != thread->tile_index && !pool->has_failed)
        pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    if (pool->has_failed)
        return rs_fail(err, RS_ECANCELLED, "another thread failed");
    RS_TRY(step(state, thread, err));
    pthread_mutex_lock(&pool->lock);
    pool->turn++;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    return RS_OK;
}

static void *thread_main(void *thread) {
    rs_pool *pool = ((rs_thread *)thread)->pool;
    rs_error err;
    if (pool->work(thread, &err) != RS_OK)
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
    pthread_cond_init(&pool->changed, NULL);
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
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    if (pool->has_failed)
        *err = pool->failure;
    return pool->has_failed ? rs_error_status(err) : RS_OK;
}

rs_status rs_pool_run(rs_pool *pool, const rs_budget *budget, const rs_resources *resources,
                      rs_arena *arena, rs_error *err) {
    int count = budget->threads + budget->io_threads;
    rs_thread *threads;
    pthread_t *ids;
    if (count == 0)
        return RS_OK;
    RS_NEW(threads, count, arena, err);
    RS_NEW(ids, count, arena, err);
    RS_TRY(rs_input_cache_new(&pool->input_cache, budget->cache_bytes, arena, err));
    for (int i = 0; i < count; i++)
        RS_TRY(set_up_thread(&threads[i], pool, budget, i < budget->threads, arena, err));
    pool->read_log = (rs_read_log){.lock = PTHREAD_MUTEX_INITIALIZER};
    rs_status status = run_threads(pool, threads, ids, count, resources, err);
    if (status == RS_OK)
        status = rs_read_log_check(&pool->read_log, err);
    rs_arena_free(&pool->read_log.arena);
    return status;
}

void rs_pool_choose_range(rs_pool *pool, uint64_t count,
                          uint64_t (*bytes_of)(const void *state, uint64_t index)) {
    const rs_transport *transport = pool->pass->transport;
    uint64_t all = 0;
    for (uint64_t i = 0; i < count; i++)
        all += rs_journal_is_done(pool->pass->journal, i) ? 0 : bytes_of(pool->state, i);
    uint64_t each = all / (transport ? transport->size : 1) + 1;
    uint64_t rank = transport ? transport->group.rank : 0;
    uint64_t before = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bytes = rs_journal_is_done(pool->pass->journal, i) ? 0 : bytes_of(pool->state, i);
        uint64_t owner = (before + bytes / 2) / each;
        pool->next += owner < rank;
        pool->end += owner <= rank;
        pool->total_bytes += owner == rank ? bytes : 0;
        before += bytes;
    }
}
