/* A pass over batches. A batch goes through stages, whose tasks all threads share. Several batches
 * are under way, and a thread takes its next task from the oldest that has one. */
#include "io_item.h"
#include "journal.h"
#include "parts.h"
#include "pool.h"
#include "prefetch.h"

#define THREADS_FOR_FILES 16
#define LEAST_MEMORY_FOR_IO_THREADS (8 * RS_MIB)
#define MOST_USUAL_TILE_BYTES (4 * RS_MIB)

typedef enum stage {
    PLANNING,  /* one task: the regions, tiles and requests */
    PREPARING, /* a task for each request, and for the literal bytes of each part */
    FILLING,   /* for each tile */
    SUMMING,   /* for each part */
    PUTTING,   /* for each part */
    RECORDING, /* one task: the journal */
    VACANT,
} stage;

/* The memory for one batch, and the state of the batch that is in it. */
typedef struct active_batch {
    char *memory;
    uint64_t index;
    stage stage; /* the pool's lock guards this, the counts and the terms */
    uint64_t task_count;
    uint64_t tasks_begun;
    uint64_t tasks_ended;
    rs_file_terms terms;
    rs_arena arena;
    rs_filling filling;
    rs_pass pass; /* with the batch's regions */
    rs_tiling tiling;
    rs_prefetch prefetch;
} active_batch;

typedef struct batch_pass {
    rs_parts *parts;
    const rs_batches *batches;
    bool is_second_time; /* for late parts, which add nothing to any checksum */
    const size_t *groups;
    uint64_t tile_bytes;
    RS_ARRAY(active_batch) active;
} batch_pass;

static const rs_file_plan *plan_of(const rs_parts *parts, size_t file) {
    return parts->conversion->target.file_plans.items[file];
}

static rs_file *file_of(const rs_parts *parts, size_t file) {
    return parts->conversion->target.metadata.files.items[file];
}

/* ---- The tasks. ---- */

static rs_status plan_batch(active_batch *a, const batch_pass *run, rs_thread *thread,
                            rs_error *err) {
    const rs_batch *batch = &run->batches->items[a->index];
    char *next = a->memory;
    a->filling.batch = batch;
    RS_NEW(a->filling.bytes, batch->parts.count, &a->arena, err);
    for (size_t i = 0; i < batch->parts.count; i++) {
        const rs_file_part *part = batch->parts.items[i];
        a->filling.bytes[i] =
            next + part->offset % rs_disk_alignment(file_of(run->parts, part->file)->disk);
        next += rs_part_room(part);
    }
    a->pass = (rs_pass){
        .source = thread->source, .other = thread->pool->pass->other, .fills_parts = true};
    RS_TRY(rs_batch_regions(&a->pass.regions, run->parts, batch, &a->pass, run->is_second_time,
                            &a->arena, err));
    RS_TRY(rs_tiling_cut(&a->tiling, &a->pass, run->groups, run->tile_bytes, &a->arena, err));
    uint64_t left = run->parts->batch_bytes + run->parts->fetch_bytes - (next - a->memory);
    return rs_prefetch_plan(&a->prefetch, &a->tiling, next, run->parts->fetch_bytes ? left : 0,
                            thread, &a->arena, err);
}

static rs_status prepare(const active_batch *a, const rs_parts *parts, size_t task, rs_error *err) {
    if (task < a->prefetch.requests.count) {
        const rs_fetch *request = &a->prefetch.requests.items[task];
        return rs_file_read(request->bytes, request->file, request->offset, request->size, err);
    }
    task -= a->prefetch.requests.count;
    const rs_file_part *part = a->filling.batch->parts.items[task];
    return rs_file_plan_read(a->filling.bytes[task], plan_of(parts, part->file), part->offset,
                             part->size, err);
}

static rs_status fill(const active_batch *a, uint64_t index, rs_tile *tile, rs_thread *thread,
                      rs_error *err) {
    thread->filling = &a->filling;
    thread->prefetch = &a->prefetch;
    RS_TRY(rs_thread_take_tile(tile, thread, &a->tiling, index, &thread->arena, err));
    return rs_tile_copy(a->pass.other, a->pass.source, tile, thread, err);
}

rs_status rs_parts_fix_crcs(const rs_parts *parts, size_t file, rs_error *err) {
    if (parts->progress[file].has_crcs)
        return RS_OK;
    parts->progress[file].has_crcs = true;
    RS_EACH (fixup, plan_of(parts, file)->crc_fixups) {
        bool is_missing =
            !parts->is_for_bucket && rs_parts_find(parts, file, fixup->offset)->is_late;
        RS_TRY(rs_crc_fixup_apply(fixup, file_of(parts, file), is_missing, err));
    }
    return RS_OK;
}

/* A file is synced as soon as it has all its parts, and so only once. With other processes, its
 * writer has the terms for its fix-ups only at the end. */
static rs_status write_to_file(const rs_parts *parts, const rs_file_part *part, const char *bytes,
                               rs_error *err) {
    const rs_conversion *c = parts->conversion;
    rs_file_runs run = {
        .file = part->file, .offset = part->offset, .count = 1, .run_bytes = part->size};
    RS_TRY(rs_write_runs(c->transport, &c->target.metadata, run, bytes, err));
    if (--parts->progress[part->file].parts_left > 0)
        return RS_OK;
    if (!c->transport)
        RS_TRY(rs_parts_fix_crcs(parts, part->file, err));
    RS_TRY(rs_write_runs(c->transport, &c->target.metadata, (rs_file_runs){.file = part->file},
                         NULL, err));
    parts->progress[part->file].is_synced = true;
    return RS_OK;
}

static rs_status put(const active_batch *a, const batch_pass *run, size_t task, rs_pool *pool,
                     rs_error *err) {
    const rs_parts *parts = run->parts;
    const rs_file_part *part = a->filling.batch->parts.items[task];
    char *bytes = a->filling.bytes[task];
    rs_file *file = file_of(parts, part->file);
    bool has_crcs = !part->is_late || run->is_second_time;
    if (has_crcs)
        rs_file_plan_put_crcs(bytes, plan_of(parts, part->file), file, part->offset, part->size);
    if (!parts->is_for_bucket)
        RS_TRY(write_to_file(parts, part, bytes, err));
    else if (has_crcs)
        RS_TRY(rs_file_put(file, part->number, bytes, part->offset, part->size, err));
    pool->bytes_done += has_crcs || !parts->is_for_bucket ? part->size : 0;
    return RS_OK;
}

static rs_status record(active_batch *a, rs_pool *pool, rs_error *err) {
    const rs_batch *batch = a->filling.batch;
    pool->bytes_done += batch->parts.count == 0 ? batch->bytes : 0;
    if (!pool->pass->journal)
        return RS_OK;
    return rs_journal_add(pool->pass->journal, a->index, batch->bytes, &a->terms, err);
}

static rs_status run_task(active_batch *a, uint64_t task, rs_tile *tile, rs_thread *thread,
                          rs_error *err) {
    const batch_pass *run = thread->pool->state;
    thread->terms.count = 0;
    switch (a->stage) {
    case PLANNING:
        return plan_batch(a, run, thread, err);
    case PREPARING:
        return prepare(a, run->parts, task, err);
    case FILLING:
        return fill(a, task, tile, thread, err);
    case SUMMING: {
        const rs_file_part *part = a->filling.batch->parts.items[task];
        rs_crc_input bytes = {.bytes = a->filling.bytes[task], .size = part->size};
        return rs_thread_record_bytes(thread, file_of(run->parts, part->file), part->file, &bytes,
                                      part->offset, err);
    }
    case PUTTING:
        return put(a, run, task, thread->pool, err);
    default:
        return record(a, thread->pool, err);
    }
}

/* ---- Scheduling. The caller holds the pool's lock. ---- */

static uint64_t count_tasks(const active_batch *a, const batch_pass *run) {
    uint64_t parts = a->filling.batch->parts.count;
    const uint64_t counts[] = {[PREPARING] = a->prefetch.requests.count + parts,
                               [FILLING] = a->tiling.tile_count,
                               [SUMMING] = run->is_second_time ? 0 : parts,
                               [PUTTING] = parts,
                               [RECORDING] = 1,
                               [VACANT] = 0};
    return counts[a->stage];
}

static void take_next_batch(active_batch *a, rs_pool *pool) {
    rs_arena_free(&a->arena);
    while (pool->next < pool->end && rs_journal_is_done(pool->pass->journal, pool->next))
        pool->next++;
    *a = (active_batch){.memory = a->memory, .stage = VACANT};
    if (pool->next < pool->end)
        *a = (active_batch){.memory = a->memory, .index = pool->next++, .task_count = 1};
}

static rs_status end_task(active_batch *a, const rs_thread *thread, rs_error *err) {
    RS_EACH (term, thread->terms)
        RS_PUSH(a->terms, *term, &a->arena, err);
    if (++a->tasks_ended < a->task_count)
        return RS_OK;
    a->tasks_begun = a->tasks_ended = a->task_count = 0;
    while (a->task_count == 0 && a->stage != VACANT) {
        a->stage++;
        a->task_count = count_tasks(a, thread->pool->state);
    }
    if (a->stage == VACANT)
        take_next_batch(a, thread->pool);
    pthread_cond_broadcast(&thread->pool->changed);
    return RS_OK;
}

/* The batch with the thread's next task, or NULL once there will be none. */
static active_batch *wait_for_task(const rs_thread *thread) {
    rs_pool *pool = thread->pool;
    const batch_pass *run = pool->state;
    while (!pool->has_failed) {
        active_batch *oldest = NULL;
        bool is_over = true;
        RS_EACH (a, run->active) {
            bool needs_buffers = a->stage == PLANNING || a->stage == FILLING;
            is_over &= a->stage == VACANT;
            if (a->tasks_begun < a->task_count && (thread->staging || !needs_buffers) &&
                (!oldest || a->index < oldest->index))
                oldest = a;
        }
        if (oldest || is_over)
            return oldest;
        pthread_cond_wait(&pool->changed, &pool->lock);
    }
    return NULL;
}

static rs_status process_tasks(rs_thread *thread, rs_error *err) {
    rs_pool *pool = thread->pool;
    rs_tile tile = {0};
    rs_status status = RS_OK;
    pthread_mutex_lock(&pool->lock);
    for (active_batch *a; status == RS_OK && (a = wait_for_task(thread));) {
        uint64_t task = a->tasks_begun++;
        pthread_mutex_unlock(&pool->lock);
        status = run_task(a, task, &tile, thread, err);
        pthread_mutex_lock(&pool->lock);
        if (status == RS_OK)
            status = end_task(a, thread, err);
    }
    pthread_mutex_unlock(&pool->lock);
    return status;
}

/* ---- The pass. ---- */

static rs_budget budget_for(const rs_parts *parts, const rs_resources *resources) {
    const rs_metadata *source = parts->conversion->source;
    rs_resources own = {.memory = parts->thread_bytes, .threads = resources->threads};
    rs_budget budget = rs_budget_divide(&own, source);
    uint64_t tile_bytes = rs_budget_largest_tile(&budget, 1, rs_work_copies(source));
    budget.work_bytes = rs_budget_work(&budget, tile_bytes, 1, rs_work_copies(source));
    budget.tile_bytes = tile_bytes;
    int all =
        parts->is_for_bucket || parts->fetch_bytes ? RS_THREADS_FOR_BUCKETS : THREADS_FOR_FILES;
    if (resources->threads == 0 && parts->batch_bytes >= LEAST_MEMORY_FOR_IO_THREADS)
        budget.io_threads = all - (int)rs_min(budget.threads, all);
    return budget;
}

uint64_t rs_parts_memory(const rs_parts *parts, const rs_resources *resources) {
    rs_budget b = budget_for(parts, resources);
    uint64_t rooms = 0;
    RS_EACH (part, parts->parts)
        rooms += rs_part_room(part);
    uint64_t reads = parts->fetch_bytes ? parts->conversion->bytes_read : 0;
    uint64_t batches = parts->batches_at_once * (parts->batch_bytes + parts->fetch_bytes);
    uint64_t tile = rs_min(b.tile_bytes, MOST_USUAL_TILE_BYTES);
    return rs_min(batches, rooms + reads) + b.cache_bytes +
           rs_min(b.threads * (b.staging_bytes + tile + b.work_bytes), rooms) +
           parts->parts.capacity * sizeof(rs_file_part);
}

static void free_batches(void *resource) {
    RS_EACH (a, ((batch_pass *)resource)->active)
        rs_arena_free(&a->arena);
}

static uint64_t bytes_of_batch(const void *run, uint64_t index) {
    return ((const batch_pass *)run)->batches->items[index].bytes;
}

static rs_status run_batches(batch_pass start, rs_pass *pass, const rs_resources *resources,
                             rs_arena *arena, rs_error *err) {
    rs_parts *parts = start.parts;
    rs_budget budget = budget_for(parts, resources);
    batch_pass *run;
    RS_NEW(run, 1, arena, err);
    *run = start;
    run->tile_bytes = budget.tile_bytes;
    RS_TRY(rs_tiling_group(&run->groups, pass, arena, err));
    rs_pool pool = {.pass = pass, .work = process_tasks, .state = run};
    rs_pool_choose_range(&pool, run->batches->count, bytes_of_batch);
    /* The second time takes up the progress where the first left it. */
    parts->own_bytes = rs_max(parts->own_bytes, pool.total_bytes);
    pool.bytes_done = parts->own_bytes - pool.total_bytes;
    pool.total_bytes = parts->own_bytes;
    RS_NEW(run->active.items, parts->batches_at_once, arena, err);
    run->active.count = parts->batches_at_once;
    RS_TRY(rs_arena_defer(arena, free_batches, run, err));
    RS_EACH (a, run->active) {
        take_next_batch(a, &pool);
        if (a->stage != VACANT)
            RS_TRY(rs_map_buffer(&a->memory, parts->batch_bytes + parts->fetch_bytes, arena, err));
    }
    return rs_pool_run(&pool, &budget, resources, arena, err);
}

rs_status rs_parts_write(rs_parts *parts, rs_pass *pass, const rs_resources *resources,
                         rs_error *err) {
    RS_EACH (part, parts->parts)
        parts->progress[part->file].parts_left += !rs_journal_is_done(pass->journal, part->batch);
    batch_pass run = {.parts = parts, .batches = &parts->batches};
    RS_TRY_IN_SCRATCH(arena, run_batches(run, pass, resources, &arena, err));
    return pass->transport ? RS_OK : rs_pass_finish_checks(pass, err);
}

static rs_status write_late(rs_parts *parts, rs_pass *pass, const rs_resources *resources,
                            rs_arena *arena, rs_error *err) {
    rs_batches late;
    RS_TRY(rs_parts_group_late(&late, parts, arena, err));
    batch_pass run = {.parts = parts, .batches = &late, .is_second_time = true};
    if (late.count == 0)
        return RS_OK;
    RS_TRY(run_batches(run, pass, resources, arena, err));
    return rs_pass_finish_checks(pass, err);
}

rs_status rs_parts_write_late(rs_parts *parts, rs_pass *pass, const rs_resources *resources,
                              rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, write_late(parts, pass, resources, &arena, err));
    return RS_OK;
}
