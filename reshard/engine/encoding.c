/* The write path for formats whose library decides where bytes go (HDF5). A tile is loaded and
 * encoded as chunks on any thread; the chunks get their offsets in the order of the tiles. */
#include "encoding.h"

#include "store/folder.h"

/* Large tiles give long reads. Compression is bound by the cores, and more small tiles fit. */
#define TILE_BYTES (16 * RS_MIB)
#define COMPRESSED_TILE_BYTES (4 * RS_MIB)

/* ---- A tile's chunks. ---- */

static rs_status list_chunks(rs_thread *thread, const rs_tile_part *part,
                             const rs_stored_box *stored_box, rs_grain grain, rs_error *err) {
    rs_rect area = rs_rect_overlap(part->rect, stored_box->box->rect);
    for (uint64_t row = area.row; row < area.row + area.rows; row += grain.rows) {
        for (uint64_t col = area.col; col < area.col + area.cols; col += grain.cols) {
            rs_rect rect = rs_rect_overlap(
                area, (rs_rect){.row = row, .col = col, .rows = grain.rows, .cols = grain.cols});
            rs_chunk chunk = {.stored_box = stored_box,
                              .rect = rect,
                              .values = rs_part_of(&part->values, part->rect, rect)};
            RS_PUSH(thread->chunks, chunk, &thread->arena, err);
        }
    }
    return RS_OK;
}

/* Lists the chunks of every target slot that is made from this part: a master gives its weight too.
 */
static rs_status list_slots(rs_thread *thread, const rs_tile_part *part, const rs_metadata *target,
                            rs_error *err) {
    const rs_param *param = &target->model.params.items[part->param];
    for (int slot = 0; slot < target->model.slot_count; slot++) {
        rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(target, part->param, slot);
        if (param->slots[slot].origin != part->slot)
            continue;
        RS_EACH (stored_box, stored_boxes) {
            RS_TRY(rs_check_cast(&part->values, param->slots[slot].dtype, stored_box->shard, err));
            RS_TRY(list_chunks(thread, part, stored_box,
                               *rs_metadata_grain(target, part->param, slot), err));
        }
    }
    return RS_OK;
}

static uint64_t room_for(const rs_chunk *chunk, const rs_metadata *target) {
    rs_grain grain =
        *rs_metadata_grain(target, chunk->stored_box->box->param, chunk->stored_box->slot);
    rs_dtype dtype = rs_extent_dtype(target, chunk->stored_box->extents.items);
    return rs_chunk_room(grain.rows * grain.cols * rs_dtype_size(dtype));
}

static rs_status allocate_chunks(rs_thread *thread, const rs_metadata *target, rs_error *err) {
    uint64_t bytes = 0;
    RS_EACH (chunk, thread->chunks)
        bytes += room_for(chunk, target);
    char *room =
        rs_arena_grow(&thread->arena, thread->encoded.items, &thread->encoded.capacity, bytes, 1);
    if (!room)
        return rs_out_of_memory(err);
    thread->encoded.items = room;
    RS_EACH (chunk, thread->chunks) {
        chunk->bytes = room;
        room += room_for(chunk, target);
    }
    return RS_OK;
}

/* ---- Writing them. Neighbours in the file are gathered into one write. ---- */

typedef struct write_buffer {
    rs_file *file;
    rs_thread *thread;
    uint64_t offset;
    uint64_t size;
} write_buffer;

/* For O_DIRECT, an address must equal its file offset modulo the page size.
 */
static uint64_t offset_in_page(const write_buffer *buffer) {
    return buffer->offset % rs_disk_alignment(buffer->file->disk);
}

static rs_status flush(write_buffer *buffer, rs_error *err) {
    RS_TRY(rs_file_write_bulk(buffer->file, buffer->thread->staging + offset_in_page(buffer),
                              buffer->offset, buffer->size, err));
    buffer->offset += buffer->size;
    buffer->size = 0;
    return RS_OK;
}

static rs_status buffer_chunk(write_buffer *buffer, const rs_chunk *chunk, rs_error *err) {
    if (chunk->offset != buffer->offset + buffer->size) {
        RS_TRY(flush(buffer, err));
        buffer->offset = chunk->offset;
    }
    for (uint64_t done = 0; done < chunk->size;) {
        uint64_t used = offset_in_page(buffer) + buffer->size;
        uint64_t size = rs_min(chunk->size - done, buffer->thread->staging_bytes - used);
        memcpy(buffer->thread->staging + used, chunk->bytes + done, size);
        buffer->size += size;
        done += size;
        if (used + size == buffer->thread->staging_bytes)
            RS_TRY(flush(buffer, err));
    }
    return RS_OK;
}

static rs_status write_chunks(const rs_metadata *target, rs_thread *thread, rs_error *err) {
    write_buffer buffer = {.file = target->files.items[0], .thread = thread};
    RS_EACH (chunk, thread->chunks) {
        bool is_last = chunk + 1 == thread->chunks.items + thread->chunks.count;
        if (buffer_chunk(&buffer, chunk, err) != RS_OK || (is_last && flush(&buffer, err) != RS_OK))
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
    RS_EACH (part, *tile)
        RS_TRY(list_slots(thread, part, target, err));
    RS_TRY(allocate_chunks(thread, target, err));
    RS_TRY(c->format->encoder->encode(&c->target, thread->chunks.items, thread->chunks.count, err));
    RS_TRY(rs_thread_run_in_order(thread, place_chunks, conversion, err));
    return write_chunks(target, thread, err);
}

/* A thread holds a tile, encoded copies of it and its staging. Compressed chunks lie in the order
 * of their tiles, whose size therefore cannot follow the memory. */
static uint64_t tile_bytes(const rs_conversion *c, const rs_resources *resources) {
    if (c->target.is_compressed)
        return COMPRESSED_TILE_BYTES;
    return resources->memory ? rs_min(TILE_BYTES, rs_divide_up(resources->memory, 4)) : TILE_BYTES;
}

rs_pass rs_encoding_pass(const rs_conversion *c, const rs_resources *resources) {
    rs_pass pass = {.source = c->source,
                    .other = &c->target.metadata,
                    .regions = c->regions,
                    .uncounted = c->uncounted,
                    .policy = c->policy,
                    .visit = encode_tile,
                    .state = (void *)c};
    pass.ordered_tile_bytes = tile_bytes(c, resources);
    return pass;
}

rs_status rs_write_encoded(rs_conversion *c, const rs_commit *commit, const rs_resources *resources,
                           rs_arena *arena, rs_error *err) {
    rs_plan *target = &c->target;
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
