/* Seeing that every tensor byte which a pass uses is under a checksum.
 *
 * Most bytes are read once, and are counted in their block's running CRC. The others go to the
 * pass's read log. A block that lacks some bytes at the end is completed by reading just those,
 * because reading it all again would prove nothing about the bytes that were used. */
#include "engine/pass.h"

#include "base/parallel.h"
#include "store/framing.h"
#include "tensor/file_index.h"

#define FILLING_THREADS 8
#define CHECKING_THREADS 16

_Static_assert(RS_MAX_SLOTS <= 16, "rs_uncounted_shards has a bit for each slot");

/* ---- Before a pass. ---- */

/* What a pass reads, once, of one stored checkpoint. */
typedef struct rows_read {
    const rs_metadata *checkpoint;
    uint64_t *rows; /* (parameters, slots), counted from the first */
} rows_read;

typedef RS_ARRAY(rows_read) all_rows_read;

static uint64_t *rows_of(const rows_read *read, size_t param, int slot) {
    return &read->rows[param * read->checkpoint->model.slot_count + slot];
}

/* Follows rs_tile_load. An input of another shape counts as read whole. */
static void mark_rows(const all_rows_read *all, const rs_metadata *metadata, size_t param, int slot,
                      uint64_t rows) {
    const rs_param *own = &metadata->model.params.items[param];
    const rs_derivation *derivation = rs_derivation_of(metadata, param, slot);
    const rs_metadata *stored = rs_metadata_stored(metadata);
    RS_EACH (read, *all) {
        if (derivation || read->checkpoint != stored)
            continue;
        int origin = stored->model.params.items[param].slots[slot].origin;
        *rows_of(read, param, origin) = rs_max(*rows_of(read, param, origin), rows);
    }
    for (size_t i = 0; derivation && i < derivation->input_count; i++) {
        const rs_input *input = &derivation->inputs[i];
        bool is_alike = !derivation->boxes && !derivation->operation->transposes &&
                        rs_shape_equal(rs_slot_shape(own, slot),
                                       rs_slot_shape(rs_input_param(input), input->slot));
        if (!input->is_reread)
            mark_rows(all, input->metadata, input->param, input->slot,
                      is_alike ? rows : UINT64_MAX);
    }
}

static rs_status add_checkpoint(all_rows_read *all, const rs_metadata *checkpoint,
                                rs_arena *scratch, rs_error *err) {
    rows_read added = {.checkpoint = rs_metadata_stored(checkpoint)};
    const rs_model *model = &added.checkpoint->model;
    RS_EACH (read, *all)
        if (read->checkpoint == added.checkpoint)
            return RS_OK;
    RS_NEW(added.rows, model->params.count * model->slot_count, scratch, err);
    RS_PUSH(*all, added, scratch, err);
    return RS_OK;
}

static rs_status find_uncounted(rs_uncounted *out, const rs_metadata *source, rs_regions regions,
                                rs_arena *arena, rs_arena *scratch, rs_error *err) {
    all_rows_read all = {0};
    RS_TRY(add_checkpoint(&all, source, scratch, err));
    RS_EACH (checkpoint, source->checkpoints)
        RS_TRY(add_checkpoint(&all, *checkpoint, scratch, err));
    RS_EACH (region, regions)
        mark_rows(&all, source, region->param, region->slot, region->rect.row + region->rect.rows);
    RS_EACH (read, all) {
        rs_uncounted_shards shards = {.checkpoint = read->checkpoint};
        RS_NEW(shards.slots, read->checkpoint->layout.shards.count, arena, err);
        RS_EACH (stored_box, read->checkpoint->stored_boxes) {
            const rs_box *box = stored_box->box;
            const rs_extent *extent = stored_box->extents.items;
            if (*rows_of(read, box->param, stored_box->slot) < box->rect.row + box->rect.rows)
                shards.slots[extent->shard] |= 1U << extent->slot;
        }
        RS_PUSH(*out, shards, arena, err);
    }
    return RS_OK;
}

rs_status rs_find_uncounted(rs_uncounted *out, const rs_metadata *source, rs_regions regions,
                            rs_arena *arena, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, find_uncounted(out, source, regions, arena, &scratch, err));
    return RS_OK;
}

bool rs_extent_is_counted(const rs_extent *extent, const rs_metadata *checkpoint,
                          rs_uncounted uncounted) {
    RS_EACH (shards, uncounted)
        if (shards->checkpoint == checkpoint)
            return !(shards->slots[extent->shard] >> extent->slot & 1);
    return true;
}

/* ---- After it. ---- */

typedef struct completion {
    rs_file_index index;
    rs_indices files; /* that have blocks which were counted in part */
    rs_uncounted uncounted;
    rs_faults *faults; /* not thread-safe */
} completion;

/* Counts what lies between the counted extents: padding, and shards that were not read whole. */
static rs_status complete_blocks(const completion *c, size_t file, rs_arena *scratch,
                                 rs_error *err) {
    const rs_metadata *checkpoint = c->index.metadata;
    rs_file *stored = checkpoint->files.items[file];
    rs_extents held = {0};
    uint64_t reach = 0;
    char *block;
    RS_NEW(block, rs_min(stored->size, RS_CHECKSUM_BLOCK), scratch, err);
    RS_TRY(rs_file_index_find(&held, &c->index, file, 0, stored->size, scratch, err));
    RS_EACH (extent, held) {
        if (!rs_extent_is_counted(extent, checkpoint, c->uncounted))
            continue;
        RS_TRY(rs_checksums_fill(stored, reach, extent->offset, block, err));
        reach = rs_max(reach, extent->offset + rs_extent_bytes(checkpoint, extent));
    }
    return rs_checksums_fill(stored, reach, stored->size, block, err);
}

static rs_status complete_file(void *state, size_t index, rs_error *err) {
    const completion *c = state;
    RS_TRY_IN_SCRATCH(
        scratch,
        rs_tolerate(c->faults, complete_blocks(c, c->files.items[index], &scratch, err), err));
    return RS_OK;
}

static rs_status complete_checkpoint(const rs_metadata *checkpoint, const rs_pass *pass,
                                     rs_arena *scratch, rs_error *err) {
    completion c = {.uncounted = pass->uncounted, .faults = pass->policy.faults};
    for (size_t file = 0; file < checkpoint->files.count; file++)
        if (rs_checksums_are_partly_read(checkpoint->files.items[file]))
            RS_PUSH(c.files, file, scratch, err);
    if (c.files.count == 0)
        return RS_OK;
    RS_TRY(rs_file_index_build(&c.index, checkpoint, checkpoint->files.count, scratch, err));
    size_t threads = c.faults ? 1 : rs_min(c.files.count / FILLING_THREADS + 1, FILLING_THREADS);
    return rs_parallel(c.files.count, threads, complete_file, &c, err);
}

static rs_status check_unchanged(void *source, size_t file, rs_error *err) {
    return rs_file_check_unchanged(((const rs_metadata *)source)->files.items[file], err);
}

/* Whether one of a derived source's checkpoints was listed before. */
static bool is_listed_twice(const rs_metadata *source, size_t index) {
    const rs_metadata *stored = rs_metadata_stored(source->checkpoints.items[index]);
    for (size_t i = 0; i < index; i++)
        if (rs_metadata_stored(source->checkpoints.items[i]) == stored)
            return true;
    return false;
}

static rs_status finish_checks(const rs_pass *pass, rs_arena *scratch, rs_error *err) {
    const rs_metadata *source = pass->source;
    rs_check_scope scope = pass->checks_everything ? RS_CHECK_ALL : RS_CHECK_TOUCHED;
    char *block;
    RS_NEW(block, RS_CHECKSUM_BLOCK, scratch, err);
    if (source->checkpoints.count == 0)
        RS_TRY(complete_checkpoint(source, pass, scratch, err));
    for (size_t i = 0; i < source->checkpoints.count; i++)
        if (!is_listed_twice(source, i))
            RS_TRY(complete_checkpoint(source->checkpoints.items[i], pass, scratch, err));
    RS_TRY(rs_check_small_blocks(source->files.items, source->files.count, scope, scratch, err));
    RS_EACH (file, source->files)
        RS_TRY(
            rs_tolerate(pass->policy.faults, rs_checksums_finish(*file, scope, block, err), err));
    size_t threads = rs_min(source->files.count / CHECKING_THREADS + 1, CHECKING_THREADS);
    return rs_parallel(source->files.count, threads, check_unchanged, (void *)source, err);
}

rs_status rs_pass_finish_checks(const rs_pass *pass, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, finish_checks(pass, &scratch, err));
    return RS_OK;
}
