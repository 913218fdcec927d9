/* Read items and write items: the file accesses that one tile needs, with their checksums.
 * A rectangle called `stored` is in the matrix of a shard, as the files hold it. */
#ifndef RS_ENGINE_IO_ITEM_H
#define RS_ENGINE_IO_ITEM_H

#include "engine/pass.h"
#include "store/folder.h"

/* The intersection of a tile's part with a stored box. */
typedef struct rs_overlap {
    const rs_stored_box *stored_box;
    const rs_tile_part *part;
    rs_rect stored;   /* with the gaps of a box that has any */
    rs_matrix values; /* within the part's values: `stored` without those gaps */
} rs_overlap;

/* Both return false if the intersection is empty. */
bool rs_overlap_find(rs_overlap *out, const rs_stored_box *stored_box, const rs_tile_part *part);
bool rs_overlap_clip(rs_overlap *out, const rs_overlap *overlap, rs_rect stored);

/* Overlaps that lie side by side or interleave in one shard, so that their rows are contiguous in
 * its files. */
typedef struct rs_overlaps {
    const rs_overlap *items;
    size_t count;
} rs_overlaps;

/* A rectangle of one extent that fits the staging buffer: a read item of a source, or a write item
 * of a target. */
typedef struct rs_io_item {
    const rs_metadata *metadata;
    rs_extent extent; /* never sliced */
    rs_rect stored;
    /* (stored.rows, stored.cols). For O_DIRECT, each row's address equals its file offset modulo
     * the page size. */
    rs_matrix buffer;
    uint64_t offset;     /* in the file, of the first element */
    uint64_t file_pitch; /* bytes from one row to the next in the file */
    rs_overlaps
        overlaps; /* they cover `stored`, but for a read item's gaps, and may reach beyond */
    bool is_replica;
    bool takes_gaps; /* a read item that has rows or columns of boxes which its tile lacks */
    bool is_cached;  /* a read item that is only copied from memory, and so may go to any address */
    bool sums_on_fill; /* a write item's CRC is taken as it is filled, not when it is written */
} rs_io_item;

/* ---- Planning (io_plan.c). ---- */

/* Replace the thread's `reads` or `writes` by those of a tile, with rows as long as possible. Each
 * item's buffer is the staging buffer. There are no read items for replicas that are trusted. A
 * part is written to every slot of the target that has its origin in the part's slot. A thread that
 * fills a batch gets only the write items in that batch, and their buffers are their places there.
 */
rs_status rs_plan_reads(rs_thread *thread, const rs_metadata *source, const rs_tile *tile,
                        rs_error *err);
rs_status rs_plan_writes(rs_thread *thread, const rs_metadata *target, const rs_tile *tile,
                         rs_error *err);

/* ---- One item (io_item.c). ---- */

/* Bytes of the whole pages that its buffer needs. */
uint64_t rs_io_item_room(const rs_io_item *item);
/* Puts its buffer in the memory that starts at `page`. */
void rs_io_item_place(rs_io_item *item, char *page);
/* A rectangle of it, in the same buffer. */
rs_io_item rs_io_item_slice(const rs_io_item *item, rs_rect stored);
/* Whether it is one range of its file, and so of memory. */
bool rs_io_item_is_contiguous(const rs_io_item *item);

/* Whether all of it is in the page cache, or prefetched. */
rs_status rs_read_item_is_cached(bool *out, const rs_io_item *read, const rs_thread *thread,
                                 rs_error *err);
/* Reads it into its buffer, unchecked. It may overwrite what lies between its rows there. */
rs_status rs_read_item_fetch(const rs_io_item *read, rs_thread *thread, rs_error *err);
/* Adds its buffer to its file's checksums, and checks the blocks that this completes. */
rs_status rs_read_item_check(const rs_io_item *read, rs_thread *thread, rs_error *err);

/* Whether `values` can be copied as `dtype` and checksummed in one sweep over memory. */
bool rs_can_sum_on_fill(rs_dtype dtype, const rs_matrix *values);
/* Whether `values` are transposed, and large enough to be checksummed on the way. That pays only
 * where they come from the cache, in bands. */
bool rs_can_sum_on_transposing(const rs_matrix *values);
/* Copies `values` into a rectangle of its buffer, casting and transposing as needed. Each element
 * must be filled exactly once. */
rs_status rs_write_item_fill(const rs_io_item *write, rs_rect stored, const rs_matrix *values,
                             rs_thread *thread, rs_error *err);
/* Fills it from `place` on by reading a cached read item there, and checks that. Both items must be
 * contiguous; one CRC then serves both files. */
rs_status rs_write_item_fill_from_file(const rs_io_item *write, char *place, const rs_io_item *read,
                                       rs_thread *thread, rs_error *err);
/* Adds bytes for `offset` of the target's file `number` to its checksums. */
rs_status rs_thread_record_bytes(rs_thread *thread, rs_file *file, uint32_t number,
                                 rs_crc_input *bytes, uint64_t offset, rs_error *err);
/* Writes its filled buffer to its file, unless it lies in a part. */
rs_status rs_write_item_write(const rs_io_item *write, rs_thread *thread, rs_error *err);

/* ---- Derived parts (tile_derive.c). ---- */

/* Computes the values of a part whose slot is derived. */
rs_status rs_part_derive(const rs_metadata *source, const rs_tile_part *part, rs_thread *thread,
                         rs_error *err);
/* Appends a part for each by-product. Loading the tile fills them. */
rs_status rs_tile_add_by_products(rs_tile *tile, const rs_metadata *source, rs_thread *thread,
                                  rs_error *err);
bool rs_tile_is_derived(const rs_metadata *source, const rs_tile *tile);

/* ---- A whole tile (tile_copy.c). ---- */

/* Copies a tile from the source to the target's files. Its parts' values are undefined afterwards.
 */
rs_status rs_tile_copy(const rs_metadata *target, const rs_metadata *source, rs_tile *tile,
                       rs_thread *thread, rs_error *err);

#endif
