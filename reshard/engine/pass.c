/* A pass over tiles: each thread takes the next tile, and copies it or gives it to the visitor. */
#include "io_item.h"
#include "journal.h"
#include "pool.h"
#include "tiling.h"

#include "base/parallel.h"
#include "store/framing.h"

#define CHECKING_THREADS 16

/* ---- Memory. ---- */

uint64_t rs_resources_tile_bytes(const rs_resources *resources, const rs_metadata *source) {
    return rs_budget_divide(resources, source).tile_bytes / (1 + rs_work_copies(source));
}

/* Cuts the tiles, and lowers the number of threads if those are over budget, as whole chunks and
 * the tiles of an ordered pass can be. Such a pass also keeps an encoded copy of each tile, and of
 * a 16-bit weight that is rounded from it. */
static rs_status cut_tiles(rs_tiling *tiling, uint64_t *thread_bytes, rs_budget *b,
                           const rs_pass *pass, rs_arena *arena, rs_error *err) {
    uint64_t copies = 1 + pass->needs_second_tile;
    uint64_t work =
        rs_max(rs_work_copies(pass->source), pass->visit ? rs_work_copies(pass->other) : 0);
    uint64_t most =
        pass->journal ? rs_journal_tile_bytes(pass->journal) : b->tile_bytes / (copies + work);
    RS_TRY(rs_tiling_make(tiling, pass, most, arena, err));
    uint64_t tile = tiling->largest_tile;
    uint64_t encoded = pass->ordered_tile_bytes ? tile + tile / 2 : 0;
    /* A target may want a tile twice, as master and as weight, or in a type twice as wide. */
    b->work_bytes = work * most;
    if (!pass->visit && tile + b->work_bytes < b->tile_bytes)
        b->slack_bytes += rs_min(tile, b->tile_bytes - tile - b->work_bytes);
    *thread_bytes = b->staging_bytes + b->slack_bytes + tile * copies + encoded + b->work_bytes;
    b->threads = (int)rs_min(b->threads, rs_max(b->memory / *thread_bytes, 1));
    b->threads = (int)rs_min(b->threads, tiling->tile_count);
    b->tile_bytes = tile;
    return RS_OK;
}

rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err) {
    rs_budget budget = rs_budget_divide(resources, pass->source);
    rs_tiling tiling;
    RS_TRY_IN_SCRATCH(scratch, cut_tiles(&tiling, out, &budget, pass, &scratch, err));
    *out *= budget.threads;
    return RS_OK;
}

/* ---- Running. ---- */

static rs_status process_tiles(rs_thread *thread, rs_error *err) {
    rs_pool *pool = thread->pool;
    const rs_pass *pass = pool->pass;
    rs_tile tile = {0};
    while (!pool->has_failed) {
        uint64_t index = pool->next++;
        if (index >= pool->end)
            break;
        if (rs_journal_is_done(pass->journal, index))
            continue;
        thread->tile_index = index;
        thread->terms.count = 0;
        RS_TRY(rs_thread_take_tile(&tile, thread, pool->state, index, &thread->arena, err));
        if (pass->visit) {
            RS_TRY(rs_tile_load(pass->source, &tile, thread, err));
            RS_TRY(pass->visit(pass->state, &tile, thread, err));
        } else {
            RS_TRY(rs_tile_copy(pass->other, pass->source, &tile, thread, err));
        }
        uint64_t bytes = rs_tiling_bytes(pool->state, index);
        if (pass->journal)
            RS_TRY(rs_journal_add(pass->journal, index, bytes, &thread->terms, err));
        pool->bytes_done += bytes;
    }
    return RS_OK;
}

static uint64_t bytes_of_tile(const void *tiling, uint64_t index) {
    return rs_tiling_bytes(tiling, index);
}

static rs_status run_pool(rs_pass *pass, const rs_resources *resources, rs_arena *arena,
                          rs_error *err) {
    rs_budget budget = rs_budget_divide(resources, pass->source);
    rs_tiling tiling;
    uint64_t thread_bytes;
    rs_pool pool = {.pass = pass, .work = process_tiles, .state = &tiling};
    RS_TRY(cut_tiles(&tiling, &thread_bytes, &budget, pass, arena, err));
    rs_pool_choose_range(&pool, tiling.tile_count, bytes_of_tile);
    return rs_pool_run(&pool, &budget, resources, arena, err);
}

static rs_status check_unchanged(void *source, size_t file, rs_error *err) {
    return rs_file_check_unchanged(((const rs_metadata *)source)->files.items[file], err);
}

static rs_status finish_checks(const rs_metadata *source, rs_check_scope scope, rs_faults *faults,
                               rs_arena *scratch, rs_error *err) {
    char *block;
    RS_NEW(block, RS_CHECKSUM_BLOCK, scratch, err);
    if (source->checkpoints.count == 0)
        RS_TRY(rs_metadata_check_padding(source, faults, scratch, err));
    RS_EACH (checkpoint, source->checkpoints)
        RS_TRY(rs_metadata_check_padding(*checkpoint, faults, scratch, err));
    RS_TRY(rs_check_small_blocks(source->files.items, source->files.count, scope, scratch, err));
    RS_EACH (file, source->files)
        RS_TRY(rs_tolerate(faults, rs_checksums_finish(*file, scope, block, err), err));
    size_t threads = rs_min(source->files.count / CHECKING_THREADS + 1, CHECKING_THREADS);
    return rs_parallel(source->files.count, threads, check_unchanged, (void *)source, err);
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
