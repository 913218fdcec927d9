/* The write path: plan a tile's write items, fill them, and write them.
 *
 * They are filled straight from the read items where possible, which saves a copy of every byte;
 * the tile buffer then holds the write items. Otherwise the tile is loaded first, and the write
 * items pass through the staging buffer one by one. When a batch is filled, the write items are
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
                rs_rect_copy copy = {
                    .write = write, .stored = clipped.stored, .values = clipped.values};
                RS_PUSH(thread->copies, copy, &thread->arena, err);
            }
        }
    }
    return RS_OK;
}

/* How a read item is read. A read from a disk must be long and aligned. One from the page cache is
 * only a copy, so it may be short, and go to any address. */
typedef struct read_method {
    bool is_cached;        /* it is read slice by slice, and not at once */
    uint64_t band_rows;    /* if it is transposed, slices have a multiple of these; else 0 */
    uint64_t lacking_rows; /* from the first slice, so that the others fill whole cache lines */
    rs_io_item *in_place;  /* the write item that it can be read straight into, or NULL */
    ptrdiff_t shift;       /* from its own buffer to its place in that item's */
} read_method;

/* A read item is read in place if it is cached, and its copies amount to one memcpy. */
static rs_status choose_method(read_method *out, const rs_io_item *read, rs_thread *thread,
                               rs_error *err) {
    *out = (read_method){0};
    RS_TRY(list_copies(thread, read, err));
    RS_TRY(rs_read_item_is_cached(&out->is_cached, read, thread, err));
    if (thread->copies.count == 0)
        return RS_OK;
    rs_io_item *write = thread->copies.items[0].write;
    bool is_memcpy = rs_io_item_is_contiguous(read) && rs_io_item_is_contiguous(write);
    uint64_t elements = 0;
    uint64_t widest = 0;
    RS_EACH (copy, thread->copies) {
        rs_matrix place = rs_part_of(&copy->write->buffer, copy->write->stored, copy->stored);
        ptrdiff_t shift = place.data - copy->values.data;
        if (copy == thread->copies.items)
            out->shift = shift;
        if (copy->values.col_stride != 1 && rs_dtype_size(place.dtype) > widest) {
            widest = rs_dtype_size(place.dtype);
            out->band_rows = RS_TRANSPOSED_BYTES / rs_dtype_size(read->buffer.dtype);
            out->lacking_rows = (uintptr_t)place.data % RS_TRANSPOSED_ALIGNMENT / widest;
        }
        is_memcpy &= copy->write == write && shift == out->shift &&
                     copy->values.dtype == place.dtype && copy->values.col_stride == 1 &&
                     (place.rows == 1 || copy->values.row_stride == place.row_stride);
        elements += rs_rect_area(copy->stored);
    }
    if (!out->is_cached || !is_memcpy || elements != rs_rect_area(read->stored))
        return RS_OK;
    out->in_place = write;
    /* The source's CRC is the target's too, if nothing else fills the write item. */
    write->sums_on_fill |= !thread->filling && elements == rs_rect_area(write->stored);
    return RS_OK;
}

/* Reads an item, checks it, and fills what it covers of the tile's write items. */
static rs_status copy_read_item(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    read_method method;
    RS_TRY(choose_method(&method, read, thread, err));
    if (!method.is_cached)
        RS_TRY(rs_read_item_fetch(read, thread, err));
    rs_rect all = read->stored;
    uint64_t slice_elements = SLICE_BYTES / rs_dtype_size(read->buffer.dtype);
    rs_rect rect = {.cols = method.band_rows ? all.cols : rs_min(all.cols, slice_elements)};
    uint64_t rows = slice_elements / rect.cols;
    if (method.band_rows && method.band_rows > rows * MOST_SLICES_IN_BAND)
        rows = method.band_rows / 2;
    else if (method.band_rows)
        rows = rs_max(rows / method.band_rows, 1) * method.band_rows;
    for (rect.row = all.row; rect.row < all.row + all.rows; rect.row += rect.rows) {
        rect.rows = rect.row == all.row ? rows - method.lacking_rows : rows;
        for (rect.col = all.col; rect.col < all.col + all.cols; rect.col += rect.cols) {
            rs_io_item slice = rs_io_item_slice(read, rs_rect_overlap(all, rect));
            if (method.in_place) {
                char *place = slice.buffer.data + method.shift;
                RS_TRY(rs_write_item_fill_from_file(method.in_place, place, &slice, thread, err));
                continue;
            }
            if (method.is_cached) {
                rs_io_item_place(&slice, thread->staging);
                RS_TRY(rs_read_item_fetch(&slice, thread, err));
            }
            /* A plain copy goes before the check, so that the cache misses of both buffers overlap.
             * A transposition goes after it, and so finds the slice in the cache. */
            if (method.band_rows)
                RS_TRY(rs_read_item_check(&slice, thread, err));
            RS_TRY(list_copies(thread, &slice, err));
            RS_EACH (copy, thread->copies)
                RS_TRY(rs_write_item_fill(copy->write, copy->stored, &copy->values, thread, err));
            if (!method.band_rows)
                RS_TRY(rs_read_item_check(&slice, thread, err));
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
        RS_TRY(rs_tile_load(source, tile, thread, err));
        return write_loaded_tile(thread, err);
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
    RS_EACH (read, thread->reads.items)
        RS_TRY(copy_read_item(read, thread, err));
    RS_EACH (write, thread->writes.items)
        RS_TRY(rs_write_item_write(write, thread, err));
    return RS_OK;
}
