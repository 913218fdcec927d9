#include "encoding.h"

#include "store/folder.h"

/* Large tiles give long reads. Compression is bound by the cores, and more small tiles fit. */
#define TILE_BYTES (16 * RS_MIB)
#define COMPRESSED_TILE_BYTES (4 * RS_MIB)

/* ---- A tile's chunks. ---- */

static rs_status list_chunks(rs_thread *thread, const rs_tile_part *patch,
                             const rs_stored_box *stored_box, rs_grain grain, rs_error *err) {
    rs_rect area = rs_rect_overlap(patch->rect, stored_box->box->rect);
    for (uint64_t row = area.row; row < area.row + area.rows; row += grain.rows) {
        for (uint64_t col = area.col; col < area.col + area.cols; col += grain.cols) {
            rs_rect rect = rs_rect_overlap(area, (rs_rect){row, col, grain.rows, grain.cols});
            rs_chunk chunk = {stored_box, rect,
                              .values = rs_part_of(&patch->values, patch->rect, rect)};
            RS_PUSH(thread->chunks, chunk, &thread->arena, err);
        }
    }
    return RS_OK;
}

/* A patch of a master feeds the weight too. */
static rs_status list_slots(rs_thread *thread, const rs_tile_part *patch, const rs_metadata *target,
                            rs_error *err) {
    const rs_param *param = &target->model.params.items[patch->param];
    for (int slot = 0; slot < target->model.slot_count; slot++) {
        rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(target, patch->param, slot);
        if (param->slots[slot].origin != patch->slot)
            continue;
        RS_EACH (stored_box, stored_boxes) {
            RS_TRY(rs_check_cast(&patch->values, param->slots[slot].dtype, stored_box->shard,
                                 &target->model, err));
            RS_TRY(list_chunks(thread, patch, stored_box, target->grains[patch->param], err));
        }
    }
    return RS_OK;
}

static uint64_t room_for(const rs_chunk *chunk, const rs_metadata *target) {
    rs_grain grain = target->grains[chunk->stored_box->box->param];
    rs_dtype dtype = rs_extent_dtype(target, chunk->stored_box->extents.items);
    return rs_chunk_room(grain.rows * grain.cols * rs_dtype_size(dtype));
}

static rs_status make_room(rs_thread *thread, const rs_metadata *target, rs_error *err) {
    uint64_t bytes = 0;
    RS_EACH (chunk, thread->chunks)
        bytes += room_for(chunk, target);
    char *room =
        rs_arena_grow(&thread->arena, thread->coded.items, &thread->coded.capacity, bytes, 1);
    if (!room)
        return rs_out_of_memory(err);
    thread->coded.items = room;
    RS_EACH (chunk, thread->chunks) {
        chunk->bytes = room;
        room += room_for(chunk, target);
    }
    return RS_OK;
}

/* ---- Writing them. Neighbours in the file are gathered into one write. ---- */

typedef struct gathering {
    rs_file *file;
    rs_thread *thread;
    uint64_t offset;
    uint64_t size;
} gathering;

/* Direct I/O needs the bytes to have the same place in a page of memory as in a page of the file.
 */
static uint64_t lead_of(const gathering *g) {
    return g->offset % rs_disk_alignment(g->file->disk);
}

static rs_status flush(gathering *g, rs_error *err) {
    RS_TRY(rs_file_write_bulk(g->file, g->thread->staging + lead_of(g), g->offset, g->size, err));
    g->offset += g->size;
    g->size = 0;
    return RS_OK;
}

static rs_status gather(gathering *g, const rs_chunk *chunk, rs_error *err) {
    if (chunk->offset != g->offset + g->size) {
        RS_TRY(flush(g, err));
        g->offset = chunk->offset;
    }
    for (uint64_t done = 0; done < chunk->size;) {
        uint64_t used = lead_of(g) + g->size;
        uint64_t size = rs_min(chunk->size - done, g->thread->staging_bytes - used);
        memcpy(g->thread->staging + used, chunk->bytes + done, size);
        g->size += size;
        done += size;
        if (used + size == g->thread->staging_bytes)
            RS_TRY(flush(g, err));
    }
    return RS_OK;
}

static rs_status write_chunks(const rs_metadata *target, rs_thread *thread, rs_error *err) {
    gathering g = {.file = target->files.items[0], .thread = thread};
    RS_EACH (chunk, thread->chunks) {
        bool is_last = chunk + 1 == thread->chunks.items + thread->chunks.count;
        if (gather(&g, chunk, err) != RS_OK || (is_last && flush(&g, err) != RS_OK))
            return rs_wrap(err, "dataset '%s/%s'", chunk->stored_box->shard->name,
                           target->model.slot_names[chunk->stored_box->slot]);
    }
    return RS_OK;
}

/* ---- The pass. ---- */

static rs_status place_chunks(void *conversion, rs_thread *thread, rs_error *err) {
    const rs_conversion *c = conversion;
    return c->format->encoder->place(&c->target, thread->chunks.items, thread->chunks.count, err);
}

static rs_status encode_tile(void *conversion, rs_tile *tile, rs_thread *thread, rs_error *err) {
    const rs_conversion *c = conversion;
    const rs_metadata *target = &c->target.metadata;
    thread->chunks.count = 0;
    RS_EACH (patch, *tile)
        RS_TRY(list_slots(thread, patch, target, err));
    RS_TRY(make_room(thread, target, err));
    RS_TRY(c->format->encoder->encode(&c->target, thread->chunks.items, thread->chunks.count, err));
    RS_TRY(rs_thread_run_in_order(thread, place_chunks, conversion, err));
    return write_chunks(target, thread, err);
}

/* A thread holds a tile, coded copies of it and its staging. Compressed chunks lie in the order of
 * their tiles, whose size therefore cannot follow the memory. */
static uint64_t tile_bytes(const rs_conversion *c, const rs_resources *resources) {
    if (c->request->compresses)
        return COMPRESSED_TILE_BYTES;
    return resources->memory ? rs_min(TILE_BYTES, rs_divide_up(resources->memory, 4)) : TILE_BYTES;
}

rs_pass rs_encoding_pass(const rs_conversion *c, const rs_resources *resources) {
    rs_pass pass = {c->source, &c->target.metadata, c->regions, .visit = encode_tile,
                    .state = (void *)c};
    pass.ordered_tile_bytes = tile_bytes(c, resources);
    return pass;
}

rs_status rs_write_encoded(rs_conversion *c, const rs_commit *commit, const rs_resources *resources,
                           rs_arena *arena, rs_error *err) {
    rs_target *target = &c->target;
    rs_file_plan *file_plan = target->file_plans.items[0];
    const char *path;
    RS_TRY(rs_path_join(&path, commit->folder, file_plan->name, arena, err));
    RS_TRY(c->format->encoder->begin(target, commit->disk, path, arena, err));
    rs_pass pass = rs_encoding_pass(c, resources);
    RS_TRY(rs_pass_run(&pass, resources, err));
    RS_TRY(c->format->encoder->finish(target, err));
    rs_file *file = target->metadata.files.items[0];
    c->bytes_read = pass.bytes_read;
    c->bytes_written = file->size;
    file_plan->gap_bytes = file->size;
    return rs_file_sync(file, err);
}
