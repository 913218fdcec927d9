/* A pass over tiles: each thread takes the next tile, and copies it or gives it to the visitor. */
#include "io_item.h"
#include "journal.h"
#include "pool.h"
#include "prefetch.h"

#include "base/parallel.h"

#define MOST_ROOM_BYTES RS_GIB

/* From a bucket, a visitor's tiles go in rounds: one thread has the short reads of as many tiles as
 * fit fetched, and then all work through those tiles. */
typedef struct tile_pass {
    rs_tiling tiling;
    uint64_t thread_bytes;
    uint64_t room_bytes; /* for a round's reads; 0 if there are no rounds */
    char *room;
    size_t fetching_threads;
    rs_arena arena; /* of the round */
    rs_prefetch prefetch;
    uint64_t round_end; /* the pool's lock guards this and the next */
    int users;          /* threads that fill the room, or have a tile of the round */
} tile_pass;

/* ---- Memory. ---- */

uint64_t rs_resources_tile_bytes(const rs_resources *resources, const rs_metadata *source) {
    rs_budget budget = rs_budget_divide(resources, source);
    return rs_budget_largest_tile(&budget, 1, rs_work_copies(source));
}

/* Cuts the tiles, and lowers the number of threads if those are over budget, as whole chunks and
 * the tiles of an ordered pass can be. Such a pass also keeps an encoded copy of each tile, and of
 * a 16-bit weight that is rounded from it. */
static rs_status cut_tiles(rs_tiling *tiling, uint64_t *thread_bytes, rs_budget *b,
                           const rs_pass *pass, rs_arena *arena, rs_error *err) {
    uint64_t copies = 1 + pass->needs_second_tile;
    uint64_t work =
        rs_max(rs_work_copies(pass->source), pass->visit ? rs_work_copies(pass->other) : 0);
    uint64_t most = pass->journal ? rs_journal_tile_bytes(pass->journal)
                                  : rs_budget_largest_tile(b, copies, work);
    RS_TRY(rs_tiling_make(tiling, pass, most, arena, err));
    uint64_t tile = tiling->largest_tile;
    uint64_t encoded = pass->ordered_tile_bytes ? tile + tile / 2 : 0;
    b->work_bytes = rs_budget_work(b, most, copies, work);
    /* A target may want a tile twice, as master and as weight, or in a type twice as wide. */
    if (!pass->visit && tile + b->work_bytes < b->tile_bytes)
        b->slack_bytes += rs_min(tile, b->tile_bytes - tile - b->work_bytes);
    *thread_bytes = b->staging_bytes + b->slack_bytes + tile * copies + encoded + b->work_bytes;
    b->threads = (int)rs_min(b->threads, rs_max(b->memory / *thread_bytes, 1));
    b->threads = (int)rs_min(b->threads, tiling->tile_count);
    b->tile_bytes = tile;
    return RS_OK;
}

/* With rounds, the threads get at most three quarters of the memory, and the room what they leave.
 */
static rs_status plan_pass(tile_pass *run, rs_budget *budget, const rs_pass *pass,
                           const rs_resources *resources, rs_arena *arena, rs_error *err) {
    bool is_other_remote = pass->second_load && pass->other && rs_metadata_is_remote(pass->other);
    bool has_rounds =
        pass->visit && !pass->journal && (is_other_remote || rs_metadata_is_remote(pass->source));
    uint64_t memory = rs_resources_memory(resources, true);
    rs_resources own = *resources;
    if (has_rounds)
        own.memory = memory / 4 * 3;
    *budget = rs_budget_divide(&own, is_other_remote ? pass->other : pass->source);
    RS_TRY(cut_tiles(&run->tiling, &run->thread_bytes, budget, pass, arena, err));
    uint64_t taken = budget->threads * run->thread_bytes + budget->cache_bytes;
    run->room_bytes = has_rounds ? memory - rs_min(memory, taken) : 0;
    run->room_bytes = rs_min(run->room_bytes, MOST_ROOM_BYTES);
    run->fetching_threads = resources->threads > 0 ? resources->threads : RS_THREADS_FOR_BUCKETS;
    return RS_OK;
}

static rs_status count_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                              rs_arena *scratch, rs_error *err) {
    tile_pass run = {0};
    rs_budget budget;
    uint64_t reads = 0;
    RS_TRY(plan_pass(&run, &budget, pass, resources, scratch, err));
    for (uint64_t index = 0; index < run.tiling.tile_count && reads < run.room_bytes; index++)
        reads += rs_tiling_bytes(&run.tiling, index);
    *out = budget.threads * run.thread_bytes + budget.cache_bytes + rs_min(reads, run.room_bytes);
    return RS_OK;
}

rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, count_memory(out, pass, resources, &scratch, err));
    return RS_OK;
}

/* ---- Rounds. ---- */

static rs_status fetch_request(void *state, size_t index, rs_error *err) {
    const rs_pool *pool = state;
    const rs_fetch *request = &((tile_pass *)pool->state)->prefetch.requests.items[index];
    if (pool->has_failed)
        return rs_fail(err, RS_ECANCELLED, "interrupted");
    return rs_file_read(request->bytes, request->file, request->offset, request->size, err);
}

static rs_status fetch_round(uint64_t *end, rs_thread *thread, rs_error *err) {
    tile_pass *run = thread->pool->state;
    rs_arena_free(&run->arena);
    RS_TRY(rs_prefetch_plan_next(&run->prefetch, end, &run->tiling, run->room, run->room_bytes,
                                 thread, &run->arena, err));
    return rs_parallel(run->prefetch.requests.count, run->fetching_threads, fetch_request,
                       thread->pool, err);
}

/* Gives up the thread's last tile, if it had one, and takes the next once its round is fetched.
 * After the last tile, or a failure, that is the pool's end. A thread that fails stays a user. */
static rs_status take_from_round(uint64_t *index, rs_thread *thread, rs_error *err) {
    rs_pool *pool = thread->pool;
    tile_pass *run = pool->state;
    pthread_mutex_lock(&pool->lock);
    run->users -= thread->prefetch != NULL;
    while (!pool->has_failed && pool->next == run->round_end && pool->next < pool->end) {
        if (run->users > 0) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        uint64_t end = run->round_end;
        run->users++;
        pthread_mutex_unlock(&pool->lock);
        RS_TRY(fetch_round(&end, thread, err));
        pthread_mutex_lock(&pool->lock);
        run->users--;
        run->round_end = end;
        pthread_cond_broadcast(&pool->changed);
    }
    *index = pool->has_failed || pool->next == pool->end ? pool->end : pool->next++;
    run->users += *index < pool->end;
    thread->prefetch = &run->prefetch;
    pthread_mutex_unlock(&pool->lock);
    return RS_OK;
}

/* ---- Running. ---- */

static rs_status process_tiles(rs_thread *thread, rs_error *err) {
    rs_pool *pool = thread->pool;
    const rs_pass *pass = pool->pass;
    const tile_pass *run = pool->state;
    rs_tile tile = {0};
    while (!pool->has_failed) {
        uint64_t index;
        if (run->room)
            RS_TRY(take_from_round(&index, thread, err));
        else
            index = pool->next++;
        if (index >= pool->end)
            break;
        if (rs_journal_is_done(pass->journal, index))
            continue;
        thread->tile_index = index;
        thread->terms.count = 0;
        RS_TRY(rs_thread_take_tile(&tile, thread, &run->tiling, index, &thread->arena, err));
        if (pass->visit) {
            RS_TRY(rs_tile_load(pass->source, &tile, thread, err));
            RS_TRY(pass->visit(pass->state, &tile, thread, err));
        } else {
            RS_TRY(rs_tile_copy(pass->other, pass->source, &tile, thread, err));
        }
        uint64_t bytes = rs_tiling_bytes(&run->tiling, index);
        if (pass->journal)
            RS_TRY(rs_journal_add(pass->journal, index, bytes, &thread->terms, err));
        pool->bytes_done += bytes;
    }
    return RS_OK;
}

static uint64_t bytes_of_tile(const void *run, uint64_t index) {
    return rs_tiling_bytes(&((const tile_pass *)run)->tiling, index);
}

static rs_status run_pool(rs_pass *pass, const rs_resources *resources, rs_arena *arena,
                          rs_error *err) {
    tile_pass run = {0};
    rs_budget budget;
    rs_pool pool = {.pass = pass, .work = process_tiles, .state = &run};
    RS_TRY(plan_pass(&run, &budget, pass, resources, arena, err));
    if (run.room_bytes > 0)
        RS_TRY(rs_map_buffer(&run.room, run.room_bytes, arena, err));
    rs_pool_choose_range(&pool, run.tiling.tile_count, bytes_of_tile);
    rs_status status = rs_pool_run(&pool, &budget, resources, arena, err);
    rs_arena_free(&run.arena);
    return status;
}

rs_status rs_pass_run(rs_pass *pass, const rs_resources *resources, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, run_pool(pass, resources, &arena, err));
    return pass->transport || pass->read_terms ? RS_OK : rs_pass_finish_checks(pass, err);
}
