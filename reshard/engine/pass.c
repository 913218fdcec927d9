/* The threads and buffers of a pass. Each thread loads a tile and visits it with blocking calls;
 * there are more threads than cores, so that reading, computing and writing overlap. */
#include "tiling.h"

#include "journal.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define THREADS_FOR_EACH_CORE 2
#define FEWEST_DEFAULT_THREADS 4
#define MOST_DEFAULT_THREADS 16
#define LEAST_DEFAULT_SHARE (8 * RS_MIB) /* of memory, for a thread to be worth having */
#define MOST_STAGING_BYTES RS_MAX_RUNS_SPAN
#define FEWEST_STAGING_PAGES 4 /* a run, and a partial page at each end */
#define MOST_SLACK_BYTES (256 * RS_KIB)
#define HUGE_PAGE (2 * RS_MIB)
#define PROGRESS_NANOSECONDS 160000000
#define BILLION 1000000000

typedef struct crew {
    rs_pass *pass;
    rs_tiling tiling;
    uint64_t end_tile; /* of this process's share */
    uint64_t total_bytes;
    _Atomic uint64_t next_tile;
    _Atomic uint64_t bytes_done;
    atomic_bool has_failed;
    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t someone_finished;
    pthread_cond_t turn_changed;
    uint64_t turn; /* the tile whose step is next, in an ordered pass */
    int running;
    rs_error failure; /* the first */
} crew;

typedef struct hand {
    rs_thread thread; /* first, so that a thread leads to its hand */
    crew *crew;
    pthread_t id;
    uint64_t tile_index;
    char *tile_memory;
    char *mapping;
    size_t mapping_bytes;
} hand;

static void record_failure(crew *c, const rs_error *err) {
    pthread_mutex_lock(&c->lock);
    if (!atomic_exchange(&c->has_failed, true))
        c->failure = *err;
    pthread_cond_broadcast(&c->turn_changed);
    pthread_mutex_unlock(&c->lock);
}

rs_status rs_thread_run_in_order(rs_thread *thread,
                                 rs_status (*step)(void *, rs_thread *, rs_error *), void *state,
                                 rs_error *err) {
    hand *h = (hand *)thread;
    crew *c = h->crew;
    pthread_mutex_lock(&c->lock);
    while (c->turn != h->tile_index && !c->has_failed)
        pthread_cond_wait(&c->turn_changed, &c->lock);
    pthread_mutex_unlock(&c->lock);
    if (c->has_failed)
        return rs_fail(err, RS_ECANCELLED, "another thread failed");
    RS_TRY(step(state, thread, err));
    pthread_mutex_lock(&c->lock);
    c->turn++;
    pthread_cond_broadcast(&c->turn_changed);
    pthread_mutex_unlock(&c->lock);
    return RS_OK;
}

static rs_status handle_tile(const rs_pass *pass, rs_tile *tile, rs_thread *thread, rs_error *err) {
    if (!pass->visit)
        return rs_tile_forward(pass->other, pass->source, tile, thread, err);
    RS_TRY(rs_tile_load(pass->source, tile, thread, err));
    return pass->visit(pass->state, tile, thread, err);
}

static rs_status work(hand *h, rs_error *err) {
    crew *c = h->crew;
    rs_journal *journal = c->pass->journal;
    rs_tile tile = {0};
    h->thread.keeps_terms = journal != NULL;
    h->thread.transport = c->pass->transport;
    while (!c->has_failed) {
        uint64_t index = c->next_tile++;
        if (index >= c->end_tile)
            break;
        if (journal && rs_journal_is_done(journal, index))
            continue;
        h->tile_index = index;
        h->thread.terms.count = 0;
        RS_TRY(rs_tiling_get(&tile, &c->tiling, index, h->tile_memory, &h->thread.arena, err));
        uint64_t bytes = rs_tiling_bytes(&c->tiling, index);
        RS_TRY(handle_tile(c->pass, &tile, &h->thread, err));
        if (journal)
            RS_TRY(rs_journal_add(journal, index, bytes, &h->thread, err));
        c->bytes_done += bytes;
    }
    return RS_OK;
}

static void *run_hand(void *argument) {
    hand *h = argument;
    rs_error err;
    if (work(h, &err) != RS_OK)
        record_failure(h->crew, &err);
    pthread_mutex_lock(&h->crew->lock);
    h->crew->running--;
    pthread_cond_signal(&h->crew->someone_finished);
    pthread_mutex_unlock(&h->crew->lock);
    return NULL;
}

/* Returns false once all threads have finished. */
static bool wait_a_little(crew *c) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PROGRESS_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / BILLION;
    deadline.tv_nsec %= BILLION;
    pthread_mutex_lock(&c->lock);
    int timed_out = 0;
    while (c->running > 0 && !timed_out)
        timed_out = pthread_cond_timedwait(&c->someone_finished, &c->lock, &deadline);
    bool is_running = c->running > 0;
    pthread_mutex_unlock(&c->lock);
    return is_running;
}

static void report_progress(crew *c, const rs_resources *resources) {
    const rs_transport *transport = c->pass->transport;
    bool goes_on = !resources->progress ||
                   resources->progress(resources->progress_state, c->bytes_done, c->total_bytes);
    if (!goes_on || (transport && transport->must_stop(transport->group.state)))
        record_failure(c, &(rs_error){RS_ECANCELLED, "interrupted"});
}

static rs_status run_hands(crew *c, hand *hands, int count, const rs_resources *resources,
                           rs_error *err) {
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->someone_finished, NULL);
    pthread_cond_init(&c->turn_changed, NULL);
    report_progress(c, resources);
    int started = 0;
    pthread_mutex_lock(&c->lock);
    while (started < count &&
           !pthread_create(&hands[started].id, NULL, run_hand, &hands[started]))
        c->running = ++started;
    pthread_mutex_unlock(&c->lock);
    if (started == 0)
        record_failure(c, &(rs_error){RS_ENOMEM, "cannot start a thread"});
    while (wait_a_little(c))
        report_progress(c, resources);
    for (int i = 0; i < started; i++) {
        pthread_join(hands[i].id, NULL);
        c->pass->bytes_read += hands[i].thread.bytes_read;
    }
    report_progress(c, resources);
    pthread_cond_destroy(&c->someone_finished);
    pthread_cond_destroy(&c->turn_changed);
    pthread_mutex_destroy(&c->lock);
    if (c->has_failed)
        *err = c->failure;
    return c->has_failed ? rs_error_status(err) : RS_OK;
}

/* ---- Memory. ---- */

/* How memory is divided among threads. */
typedef struct budget {
    uint64_t memory;
    int threads;
    uint64_t staging_bytes; /* of each thread, as are the next */
    uint64_t tile_bytes;
    uint64_t slack_bytes;  /* after the tile, since the target's parcels can take more room */
    uint64_t thread_bytes; /* all that it really needs, once the tiles are cut */
} budget;

static void free_hand(void *resource) {
    hand *h = resource;
    munmap(h->mapping, h->mapping_bytes);
    rs_arena_free(&h->thread.arena);
}

/* Huge pages make the first touch, and pinning for direct I/O, much cheaper. */
static rs_status equip(hand *h, const budget *b, rs_arena *arena, rs_error *err) {
    size_t staging_bytes = b->staging_bytes;
    size_t tile_bytes = h->crew->tiling.largest_tile;
    size_t bytes =
        staging_bytes + tile_bytes * (1 + h->crew->pass->needs_second_tile) + b->slack_bytes;
    h->mapping_bytes = bytes + HUGE_PAGE;
    h->mapping =
        mmap(NULL, h->mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (h->mapping == MAP_FAILED)
        return rs_fail(err, RS_ENOMEM, "out of memory for buffers; lower --memory");
    h->thread.staging = h->mapping + (HUGE_PAGE - (uintptr_t)h->mapping % HUGE_PAGE) % HUGE_PAGE;
    h->thread.staging_bytes = staging_bytes;
    h->tile_memory = h->thread.staging + staging_bytes;
    h->thread.second_tile = h->tile_memory + tile_bytes;
    h->thread.outlet_memory = h->tile_memory;
    h->thread.outlet_bytes = tile_bytes + b->slack_bytes;
    if (tile_bytes >= HUGE_PAGE)
        madvise(h->thread.staging, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return rs_arena_defer(arena, free_hand, h, err);
}

static int choose_threads(const rs_resources *resources, uint64_t memory) {
    if (resources->threads > 0)
        return (int)rs_min(resources->threads, memory / RS_LEAST_MEMORY);
    cpu_set_t cores;
    uint64_t threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    threads = rs_min(rs_max(threads * THREADS_FOR_EACH_CORE, FEWEST_DEFAULT_THREADS),
                     MOST_DEFAULT_THREADS);
    return (int)rs_max(rs_min(threads, memory / LEAST_DEFAULT_SHARE), 1);
}

/* With large pages, staging can take more than its part of a share, and fewer threads then run. */
static budget divide_memory(const rs_resources *resources) {
    uint64_t page = sysconf(_SC_PAGESIZE);
    budget b = {.memory = resources->memory ? resources->memory : RS_DEFAULT_MEMORY};
    b.memory = rs_max(b.memory, RS_LEAST_MEMORY);
    b.threads = choose_threads(resources, b.memory);
    uint64_t share = b.memory / b.threads;
    uint64_t for_staging = rs_min(share / 4, MOST_STAGING_BYTES) / page * page;
    b.staging_bytes = rs_max(for_staging, FEWEST_STAGING_PAGES * page);
    b.slack_bytes = rs_min(share / 32, MOST_SLACK_BYTES) / page * page;
    b.tile_bytes = share - for_staging - b.slack_bytes;
    return b;
}

uint64_t rs_resources_tile_bytes(const rs_resources *resources) {
    return divide_memory(resources).tile_bytes;
}

/* Whole chunks, and the tiles of an ordered pass, can be larger than a thread's share. Such a
 * pass keeps a coded copy of each tile, and of a weight that is rounded from it. */
static rs_status cut_tiles(rs_tiling *tiling, budget *b, const rs_pass *pass, rs_arena *arena,
                           rs_error *err) {
    uint64_t copies = 1 + pass->needs_second_tile;
    uint64_t most = pass->journal ? rs_journal_tile_bytes(pass->journal) : b->tile_bytes / copies;
    RS_TRY(rs_tiling_make(tiling, pass, most, arena, err));
    uint64_t tile = tiling->largest_tile;
    uint64_t coded = pass->ordered_tile_bytes ? tile + tile / 2 : 0;
    /* A target may want a tile twice, as master and as weight, or in a type twice as wide. */
    if (!pass->visit && tile < b->tile_bytes)
        b->slack_bytes += rs_min(tile, b->tile_bytes - tile);
    b->thread_bytes = b->staging_bytes + b->slack_bytes + tile * copies + coded;
    b->threads = (int)rs_min(b->threads, rs_max(b->memory / b->thread_bytes, 1));
    b->threads = (int)rs_min(b->threads, tiling->tile_count);
    return RS_OK;
}

rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err) {
    budget b = divide_memory(resources);
    rs_tiling tiling;
    RS_TRY_IN_SCRATCH(scratch, cut_tiles(&tiling, &b, pass, &scratch, err));
    *out = b.threads * b.thread_bytes;
    return RS_OK;
}

/* ---- Running. ---- */

static uint64_t bytes_to_do(const crew *c, uint64_t tile) {
    bool is_done = c->pass->journal && rs_journal_is_done(c->pass->journal, tile);
    return is_done ? 0 : rs_tiling_bytes(&c->tiling, tile);
}

/* The members of a team take consecutive tiles, with about the same bytes still to do. */
static void take_share(crew *c) {
    const rs_transport *transport = c->pass->transport;
    uint64_t all = 0;
    for (uint64_t tile = 0; tile < c->tiling.tile_count; tile++)
        all += bytes_to_do(c, tile);
    uint64_t share = all / (transport ? transport->size : 1) + 1;
    uint64_t rank = transport ? transport->group.rank : 0;
    uint64_t before = 0;
    for (uint64_t tile = 0; tile < c->tiling.tile_count; tile++) {
        uint64_t bytes = bytes_to_do(c, tile);
        uint64_t taker = (before + bytes / 2) / share;
        c->next_tile += taker < rank;
        c->end_tile += taker <= rank;
        c->total_bytes += taker == rank ? bytes : 0;
        before += bytes;
    }
}

static rs_status run(rs_pass *pass, const rs_resources *resources, rs_arena *arena, rs_error *err) {
    budget b = divide_memory(resources);
    crew *c;
    hand *hands;
    RS_NEW(c, 1, arena, err);
    c->pass = pass;
    RS_TRY(cut_tiles(&c->tiling, &b, pass, arena, err));
    take_share(c);
    RS_NEW(hands, b.threads, arena, err);
    for (int i = 0; i < b.threads; i++) {
        hands[i].crew = c;
        RS_TRY(equip(&hands[i], &b, arena, err));
    }
    return b.threads > 0 ? run_hands(c, hands, b.threads, resources, err) : RS_OK;
}

static rs_status finish_checks(const rs_metadata *source, rs_check_scope scope, rs_arena *scratch,
                               rs_error *err) {
    char *block;
    RS_NEW(block, RS_CHECKSUM_BLOCK, scratch, err);
    RS_TRY(rs_metadata_check_padding(source, block, scratch, err));
    RS_EACH (file, source->files)
        RS_TRY(rs_tolerate(source->faults, rs_checksums_finish(*file, scope, block, err), err));
    RS_EACH (file, source->files)
        RS_TRY(rs_file_check_unchanged(*file, err));
    return RS_OK;
}

rs_status rs_metadata_finish_checks(const rs_metadata *source, bool checks_all, rs_error *err) {
    rs_check_scope scope = checks_all ? RS_CHECK_ALL : RS_CHECK_TOUCHED;
    RS_TRY_IN_SCRATCH(scratch, finish_checks(source, scope, &scratch, err));
    return RS_OK;
}

rs_status rs_pass_run(rs_pass *pass, const rs_resources *resources, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, run(pass, resources, &arena, err));
    return pass->transport ? RS_OK
                           : rs_metadata_finish_checks(pass->source, pass->checks_everything, err);
}
