/* The write path: plan a tile's write items, fill them, and write them.
 *
 * They are filled straight from the read items where possible, which saves a copy of every byte;
 * the tile buffer then holds the write items. Otherwise the tile is loaded first, and the write
 * items pass through the staging buffer one by one, unless the tile is one range of a file and can
 * be written where it is loaded. When a batch is filled, the write items are
 * already in their places in its parts, which are checksummed and written whole. */
#include "io_item.h"

/* A read item is handled in slices that stay in a core's own cache, beside their copies. */
#define SLICE_BYTES (256 * RS_KIB)
/* A band that is transposed may be this many times as large, or else has half the rows. */
#define MOST_SLICES_IN_BAND 3
/* Every slice searches all overlaps of the write items, so a tile with more is loaded first. */
#define MOST_OVERLAPS 128

/* Values in a read item's buffer, and the rectangle of a write item that they fill. */
typedef struct rs_rect_copy {
    rs_io_item *write;
    rs_rect stored;
    rs_matrix values;
    rs_rect from; /* of the read item */
    bool transposes;
} rs_rect_copy;

/* Replaces the thread's `copies` by those that take a read item to the tile's write items. */
static rs_status list_copies(rs_thread *thread, const rs_io_item *read, rs_error *err) {
    thread->copies.count = 0;
    RS_EACH (from, read->overlaps) {
        rs_rect stored = rs_rect_overlap(from->stored, read->stored);
        if (rs_rect_area(stored) == 0)
            continue;
        rs_tile_part part = *from->part; /* narrowed to the item, with its values in the item */
        part.rect = rs_box_logical(from->stored_box->shard, from->stored_box->box, stored);
        part.values = rs_part_of(&read->buffer, read->stored, stored);
        if (from->stored_box->shard->is_transposed)
            part.values = rs_matrix_transposed(part.values);
        RS_EACH (write, thread->writes.items) {
            RS_EACH (to, write->overlaps) {
                rs_overlap whole;
                rs_overlap clipped;
                if (to->part != from->part || !rs_overlap_find(&whole, to->stored_box, &part) ||
                    !rs_overlap_clip(&clipped, &whole, write->stored))
                    continue;
                const rs_stored_box *source = from->stored_box;
                const rs_stored_box *target = to->stored_box;
                rs_rect logical = rs_box_logical(target->shard, target->box, clipped.stored);
                rs_rect_copy copy = {.write = write,
                                     .stored = clipped.stored,
                                     .values = clipped.values,
                                     .from = rs_box_stored(source->shard, source->box, logical),
                                     .transposes = source->shard->is_transposed !=
                                                   target->shard->is_transposed};
                RS_PUSH(thread->copies, copy, &thread->arena, err);
            }
        }
    }
    return RS_OK;
}

static rs_matrix place_of(const rs_rect_copy *copy) {
    return rs_part_of(&copy->write->buffer, copy->write->stored, copy->stored);
}

/* ---- Plain copies. A read from a disk must be long and aligned. One from the page cache is only
 * a copy, so it is made slice by slice. ---- */

/* The write item that a read item's `copies` fill as one memcpy would, or NULL. `shift` leads from
 * the read item's buffer to its place there. */
static rs_io_item *find_single_target(ptrdiff_t *shift, const rs_io_item *read,
                                      const rs_thread *thread) {
    if (thread->copies.count == 0)
        return NULL;
    const rs_rect_copy *first = thread->copies.items;
    bool is_memcpy = rs_io_item_is_contiguous(read) && rs_io_item_is_contiguous(first->write);
    uint64_t elements = 0;
    *shift = place_of(first).data - first->values.data;
    RS_EACH (copy, thread->copies) {
        rs_matrix place = place_of(copy);
        is_memcpy &= copy->write == first->write && place.data - copy->values.data == *shift &&
                     copy->values.dtype == place.dtype && copy->values.col_stride == 1 &&
                     (place.rows == 1 || copy->values.row_stride == place.row_stride);
        elements += rs_rect_area(copy->stored);
    }
    return is_memcpy && elements == rs_rect_area(read->stored) ? first->write : NULL;
}

/* A cached item that amounts to one memcpy is read straight into its write item. */
static rs_status copy_in_slices(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    rs_rect all = read->stored;
    ptrdiff_t shift = 0;
    rs_io_item *in_place = read->is_cached ? find_single_target(&shift, read, thread) : NULL;
    /* The source's CRC is the target's too, if nothing else fills the write item. */
    if (in_place && !thread->filling && rs_rect_area(all) == rs_rect_area(in_place->stored))
        in_place->sums_on_fill = true;
    uint64_t slice_elements = SLICE_BYTES / rs_dtype_size(read->buffer.dtype);
    rs_rect rect = {.cols = rs_min(all.cols, slice_elements)};
    rect.rows = slice_elements / rect.cols;
    for (rect.row = all.row; rect.row < all.row + all.rows; rect.row += rect.rows) {
        for (rect.col = all.col; rect.col < all.col + all.cols; rect.col += rect.cols) {
            rs_io_item slice = rs_io_item_slice(read, rs_rect_overlap(all, rect));
            if (in_place) {
                char *place = slice.buffer.data + shift;
                RS_TRY(rs_write_item_fill_from_file(in_place, place, &slice, thread, err));
                continue;
            }
            if (read->is_cached) {
                rs_io_item_place(&slice, thread->staging);
                RS_TRY(rs_read_item_fetch(&slice, thread, err));
            }
            /* The copy goes before the check, so that the cache misses of both buffers overlap. */
            RS_TRY(list_copies(thread, &slice, err));
            RS_EACH (copy, thread->copies)
                RS_TRY(rs_write_item_fill(copy->write, copy->stored, &copy->values, thread, err));
            RS_TRY(rs_read_item_check(&slice, thread, err));
        }
    }
    return RS_OK;
}

/* ---- Transposing. A band of a read item's rows fills a few columns of the write items. Only
 * whole cache lines can be stored without reading them first, so each copy stops at the end of a
 * line, and leaves its other rows for the next band. ---- */

static uint64_t band_rows(const rs_io_item *read) {
    uint64_t size = rs_dtype_size(read->buffer.dtype);
    uint64_t in_slice = SLICE_BYTES / size / read->stored.cols;
    uint64_t best = RS_TRANSPOSED_BYTES / size;
    return best > in_slice * MOST_SLICES_IN_BAND ? best / 2 : rs_max(in_slice / best, 1) * best;
}

/* By how many elements a copy's column lies past the start of a cache line. */
static uint64_t past_line(const rs_rect_copy *copy, uint64_t col) {
    rs_matrix place = place_of(copy);
    return (uintptr_t)rs_matrix_at(&place, 0, col) % RS_TRANSPOSED_ALIGNMENT /
           rs_dtype_size(place.dtype);
}

/* The transposing copy to the widest type, or NULL. */
static const rs_rect_copy *widest_transposing(const rs_thread *thread) {
    const rs_rect_copy *widest = NULL;
    RS_EACH (copy, thread->copies)
        if (copy->values.col_stride != 1 &&
            (!widest ||
             rs_dtype_size(copy->write->buffer.dtype) > rs_dtype_size(widest->write->buffer.dtype)))
            widest = copy;
    return widest;
}

/* Makes the part of a copy whose rows are in `held`, and takes that part off the copy. */
static rs_status advance_copy(rs_rect_copy *copy, const rs_io_item *held, rs_thread *thread,
                              rs_error *err) {
    rs_rect from = rs_rect_overlap(copy->from, held->stored);
    if (copy->transposes && from.rows < copy->from.rows)
        from.rows -= rs_min(from.rows, past_line(copy, from.rows));
    if (rs_rect_area(from) == 0)
        return RS_OK;
    rs_matrix values = rs_part_of(&held->buffer, held->stored, from);
    rs_rect stored = copy->stored;
    if (copy->transposes) {
        values = rs_matrix_transposed(values);
        stored.cols = from.rows;
        copy->stored.col += from.rows;
        copy->stored.cols -= from.rows;
    } else {
        stored.rows = from.rows;
        copy->stored.row += from.rows;
        copy->stored.rows -= from.rows;
    }
    copy->from.row += from.rows;
    copy->from.rows -= from.rows;
    return rs_write_item_fill(copy->write, stored, &values, thread, err);
}

/* The first band is shorter, so that the widest copy leaves no rows. A cached item is read band by
 * band, behind the rows that were left, which move to the start of the staging buffer. */
static rs_status copy_in_bands(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    uint64_t pitch = read->buffer.row_stride * rs_dtype_size(read->buffer.dtype);
    uint64_t rows = band_rows(read);
    uint64_t end = read->stored.row + read->stored.rows;
    rs_rect band = read->stored;
    rs_rect needed = read->stored; /* the band, and the rows before it that were left */
    band.rows = rs_min(rows - past_line(widest_transposing(thread), 0) % rows, band.rows);
    for (; band.rows > 0; band.row += band.rows, band.rows = rs_min(rows, end - band.row)) {
        needed.rows = band.row + band.rows - needed.row;
        rs_io_item held = rs_io_item_slice(read, needed);
        if (read->is_cached)
            held.buffer.data = thread->staging;
        rs_io_item slice = rs_io_item_slice(&held, band);
        if (read->is_cached)
            RS_TRY(rs_read_item_fetch(&slice, thread, err));
        /* The check goes first, so that the copies find the band in the cache. */
        RS_TRY(rs_read_item_check(&slice, thread, err));
        uint64_t done = needed.rows;
        RS_EACH (copy, thread->copies) {
            RS_TRY(advance_copy(copy, &held, thread, err));
            if (copy->from.rows > 0)
                done = rs_min(done, copy->from.row - needed.row);
        }
        if (read->is_cached)
            memmove(thread->staging, thread->staging + done * pitch, (needed.rows - done) * pitch);
        needed.row += done;
    }
    return RS_OK;
}

/* A cached item needs room only for a band and the rows left before it, so it takes in the cached
 * items below it, from number `*next` on. That spares the partial cache lines between them. */
static rs_status join_cached(rs_io_item *read, size_t *next, rs_thread *thread, rs_error *err) {
    uint64_t pitch = read->buffer.row_stride * rs_dtype_size(read->buffer.dtype);
    if (!read->is_cached || rs_file_is_remote(read->metadata->files.items[read->extent.file]) ||
        (band_rows(read) + RS_TRANSPOSED_ALIGNMENT) * pitch > thread->staging_bytes)
        return RS_OK;
    for (; *next < thread->reads.items.count; ++*next) {
        const rs_io_item *below = &thread->reads.items.items[*next];
        bool joins = below->overlaps.items == read->overlaps.items &&
                     below->extent.file == read->extent.file &&
                     below->extent.offset == read->extent.offset &&
                     below->stored.row == read->stored.row + read->stored.rows &&
                     below->stored.col == read->stored.col &&
                     below->stored.cols == read->stored.cols;
        if (joins)
            RS_TRY(rs_read_item_is_cached(&joins, below, thread, err));
        if (!joins)
            break;
        read->stored.rows += below->stored.rows;
        read->buffer.rows = read->stored.rows;
    }
    return list_copies(thread, read, err);
}

/* ---- A tile. ---- */

/* Reads the tile's read items, checks them, and fills its write items. */
static rs_status copy_read_items(rs_thread *thread, rs_error *err) {
    for (size_t next = 0; next < thread->reads.items.count;) {
        rs_io_item read = thread->reads.items.items[next++];
        RS_TRY(rs_read_item_is_cached(&read.is_cached, &read, thread, err));
        if (!read.is_cached)
            RS_TRY(rs_read_item_fetch(&read, thread, err));
        RS_TRY(list_copies(thread, &read, err));
        if (widest_transposing(thread)) {
            RS_TRY(join_cached(&read, &next, thread, err));
            RS_TRY(copy_in_bands(&read, thread, err));
        } else {
            RS_TRY(copy_in_slices(&read, thread, err));
        }
    }
    return RS_OK;
}

/* The tile must be loaded if replicas are to be compared with it, if boxes interleave, or if its
 * write items are too many or too large for the tile buffer. */
static bool must_load_tile(const rs_thread *thread) {
    uint64_t bytes = 0;
    uint64_t overlaps = 0;
    RS_EACH (read, thread->reads.items)
        if (read->is_replica)
            return true;
    RS_EACH (overlap, thread->reads.overlaps)
        if (overlap->stored_box->box->gap > 0)
            return true;
    RS_EACH (overlap, thread->writes.overlaps)
        if (overlap->stored_box->box->gap > 0)
            return true;
    RS_EACH (write, thread->writes.items) {
        bytes += thread->filling ? 0 : rs_io_item_room(write);
        overlaps += write->overlaps.count;
    }
    return bytes > thread->tile_buffer_bytes || overlaps > MOST_OVERLAPS;
}

static rs_status write_loaded_tile(rs_thread *thread, rs_error *err) {
    RS_EACH (write, thread->writes.items) {
        rs_overlap overlap;
        RS_EACH (whole, write->overlaps)
            if (rs_overlap_clip(&overlap, whole, write->stored))
                RS_TRY(rs_write_item_fill(write, overlap.stored, &overlap.values, thread, err));
        RS_TRY(rs_write_item_write(write, thread, err));
    }
    return RS_OK;
}

/* Whether the tile's write items hold all of it, once, and in one extent. */
static bool is_in_one_extent(const rs_tile *tile, const rs_io_plan *writes) {
    uint64_t elements = 0;
    if (tile->count != 1 || writes->overlaps.count != 1 ||
        writes->overlaps.items[0].stored_box->box->gap > 0)
        return false;
    RS_EACH (write, writes->items) {
        const rs_extent *first = &writes->items.items[0].extent;
        if (write->extent.file != first->file || write->extent.offset != first->offset)
            return false;
        elements += rs_rect_area(write->stored);
    }
    return elements == rs_rect_area(tile->items[0].rect);
}

/* If the tile will lie in memory as in one range of a file: joins its write items, and moves it to
 * their place in the tile buffer. */
static bool place_for_writing(rs_io_item *joined, rs_tile *tile, const rs_thread *thread) {
    if (thread->filling || !is_in_one_extent(tile, &thread->writes))
        return false;
    const rs_matrix *values = &thread->writes.overlaps.items[0].values;
    *joined = thread->writes.items.items[0];
    bool is_as_stored = values->dtype == joined->buffer.dtype && values->col_stride == 1 &&
                        joined->offset % rs_dtype_size(values->dtype) == 0;
    joined->stored = thread->writes.overlaps.items[0].stored;
    joined->buffer = *values;
    joined->sums_on_fill = false;
    if (!is_as_stored || !rs_io_item_is_contiguous(joined) ||
        rs_io_item_room(joined) > thread->tile_buffer_bytes)
        return false;
    rs_io_item_place(joined, thread->tile_buffer);
    tile->items[0].values.data = joined->buffer.data;
    return true;
}

rs_status rs_tile_copy(const rs_metadata *target, const rs_metadata *source, rs_tile *tile,
                       rs_thread *thread, rs_error *err) {
    bool is_derived = rs_tile_is_derived(source, tile);
    if (is_derived && !thread->filling)
        RS_TRY(rs_tile_add_by_products(tile, source, thread, err));
    if (!is_derived)
        source = rs_metadata_stored(source);
    bool is_in_files = !is_derived && !source->provide;
    RS_TRY(rs_plan_writes(thread, target, tile, err));
    RS_EACH (write, thread->writes.items) {
        write->sums_on_fill = !thread->filling;
        RS_EACH (overlap, write->overlaps)
            write->sums_on_fill &= overlap->stored_box->box->gap == 0 &&
                                   rs_can_sum_on_fill(write->buffer.dtype, &overlap->values);
    }
    if (is_in_files)
        RS_TRY(rs_plan_reads(thread, source, tile, err));
    if (!is_in_files || must_load_tile(thread)) {
        rs_io_item whole;
        bool is_in_place = place_for_writing(&whole, tile, thread);
        RS_TRY(rs_tile_load(source, tile, thread, err));
        return is_in_place ? rs_write_item_write(&whole, thread, err)
                           : write_loaded_tile(thread, err);
    }
    bool source_rows_suit = true;
    RS_EACH (overlap, thread->reads.overlaps)
        source_rows_suit &= rs_can_sum_on_fill(overlap->values.dtype, &overlap->values);
    char *page = thread->tile_buffer;
    RS_EACH (write, thread->writes.items) {
        write->sums_on_fill &= source_rows_suit;
        if (thread->filling)
            continue;
        rs_io_item_place(write, page);
        page += rs_io_item_room(write);
        write->sums_on_fill |= rs_can_sum_on_transposing(&write->overlaps.items[0].values);
    }
    RS_TRY(copy_read_items(thread, err));
    RS_EACH (write, thread->writes.items)
        RS_TRY(rs_write_item_write(write, thread, err));
    return RS_OK;
}
