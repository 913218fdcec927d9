#include "store/framing.h"

#include "base/parallel.h"
#include "store/held.h"

/* What one thread takes at a time. A larger block goes alone, and is streamed. */
#define MOST_BLOCKS 256
#define MOST_BYTES (256 * RS_KIB)

typedef struct block_run {
    rs_framing *framing;
    rs_checksum *items;
    size_t count;
    rs_check_scope scope;
    size_t threads; /* for its reads, where there are fewer runs than threads */
} block_run;

/* After a pass, large blocks are left to rs_checksums_finish, which reads each with one call. */
static bool is_wanted(const rs_checksum *block, rs_check_scope scope) {
    return rs_checksum_is_due(block, scope) &&
           (scope == RS_CHECK_FRAMING || block->size <= MOST_BYTES);
}

static rs_status hold_small_blocks(rs_file *view, rs_blocks blocks, rs_check_scope scope,
                                   rs_arena *scratch, rs_error *err) {
    RS_ARRAY(rs_gap) ranges = {0};
    RS_EACH (block, blocks)
        if (is_wanted(block, scope) && block->size <= MOST_BYTES)
            RS_PUSH(ranges, ((rs_gap){.offset = block->offset, .size = block->size}), scratch, err);
    return rs_file_hold(view, ranges.items, ranges.count, err);
}

rs_status rs_hold_framing(rs_file *view, rs_arena *scratch, rs_error *err) {
    rs_blocks all = rs_checksums_touched(view, 0, view->size);
    return hold_small_blocks(view, all, RS_CHECK_FRAMING, scratch, err);
}

static rs_status compare_run(const block_run *run, rs_arena *scratch, rs_error *err) {
    rs_file *view;
    rs_hold_limits limits = {.threads = run->threads};
    rs_blocks blocks = {.items = run->items, .count = run->count};
    RS_TRY(rs_file_view(&view, run->framing->file, limits, scratch, err));
    RS_TRY(hold_small_blocks(view, blocks, run->scope, scratch, err));
    RS_EACH (block, *run) {
        if (!is_wanted(block, run->scope))
            continue;
        RS_TRY(rs_checksums_compare(view, block->offset, block->size, block->expected, err));
        if (run->scope != RS_CHECK_FRAMING)
            block->seen = block->size;
    }
    return RS_OK;
}

static rs_status check_run(void *state, size_t index, rs_error *err) {
    const block_run *run = (const block_run *)state + index;
    rs_arena scratch = {0};
    if (run->framing->is_sound && compare_run(run, &scratch, err) != RS_OK)
        run->framing->is_sound = false;
    rs_arena_free(&scratch);
    return RS_OK;
}

static rs_status check_all(rs_framing *files, size_t count, rs_check_scope scope, rs_arena *scratch,
                           rs_error *err) {
    RS_ARRAY(block_run) runs = {0};
    for (rs_framing *framing = files; framing < files + count; framing++) {
        block_run *run = NULL;
        uint64_t bytes = 0;
        size_t blocks = 0;
        framing->is_sound = framing->sums != NULL;
        for (size_t i = 0; framing->sums && i < framing->sums->blocks.count; i++) {
            rs_checksum *block = &framing->sums->blocks.items[i];
            if (!is_wanted(block, scope))
                continue;
            if (!run || blocks == MOST_BLOCKS || bytes + block->size > MOST_BYTES) {
                RS_PUSH(runs, ((block_run){.framing = framing, .items = block, .scope = scope}),
                        scratch, err);
                run = &runs.items[runs.count - 1];
                bytes = blocks = 0;
            }
            run->count = block + 1 - run->items;
            bytes += block->size;
            blocks++;
        }
    }
    size_t threads = runs.count > 0 ? rs_header_threads(runs.items[0].framing->file->disk) : 1;
    RS_EACH (run, runs)
        run->threads = rs_max(threads / runs.count, 1);
    return rs_parallel(runs.count, threads, check_run, runs.items, err);
}

rs_status rs_check_framing(rs_framing *files, size_t count, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, check_all(files, count, RS_CHECK_FRAMING, &scratch, err));
    return RS_OK;
}

rs_status rs_check_small_blocks(rs_file *const *files, size_t count, rs_check_scope scope,
                                rs_arena *scratch, rs_error *err) {
    rs_framing *framings;
    RS_NEW(framings, count + 1, scratch, err);
    for (size_t i = 0; i < count; i++) {
        framings[i].file = files[i];
        framings[i].sums = files[i]->checksums;
    }
    return check_all(framings, count, scope, scratch, err);
}
