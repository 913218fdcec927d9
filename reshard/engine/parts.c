/* Deciding whether to write in parts, dividing the memory, and cutting the files. */
#include "parts.h"

#include "pool.h"
#include "store/commit.h"

#include <unistd.h>

/* With more extents than this to a tensor, a tile's writes are short, and go to many files. */
#define MOST_DIRECT_SPREAD 16
/* With more files, the usual limit on descriptors would have them closed, and so synced, often. */
#define MOST_DIRECT_FILES 128
#define LEAST_MEMORY_FOR_FILES (16 * RS_MIB)
#define LEAST_THREAD_BYTES RS_MIB
#define MOST_BATCH_BYTES RS_GIB
#define MOST_BATCHES_AT_ONCE 4
#define FEWEST_PARTS_IN_BATCH 12 /* so many are put at once */
#define USUAL_PART_BYTES (5 * RS_MIB)
#define MOST_PART_BYTES (16 * RS_MIB)
#define LEAST_FILE_PART_BYTES (64 * RS_KIB)
#define MOST_TRANSPOSED_RANKS 256
#define LONGEST_DIRECTORY (64 * RS_KIB)
#define CUT_ALIGNMENT 64 /* from the start of a gap, so no element is cut */

/* ---- The target's shape. ---- */

/* The mean number of extents that hold one slot of a parameter. */
static uint64_t spread_of(const rs_metadata *target) {
    uint64_t tensors = 0;
    RS_EACH (stored_box, target->stored_boxes)
        tensors += stored_box == target->stored_boxes.items ||
                   stored_box->slot != stored_box[-1].slot ||
                   stored_box->box->param != stored_box[-1].box->param;
    return rs_divide_up(rs_metadata_count_extents(target), rs_max(tensors, 1));
}

static bool is_mostly_transposed(const rs_metadata *metadata) {
    uint64_t elements[2] = {0};
    RS_EACH (stored_box, metadata->stored_boxes)
        elements[stored_box->shard->is_transposed] += rs_rect_area(stored_box->box->rect);
    return elements[true] > elements[false];
}

/* ---- Sizes. ---- */

/* Three quarters of the memory go to batches: two, so that one is filled while the other is
 * written. What a batch reads from a bucket takes about as much room as its parts, or twice that
 * where they are cast. */
static void divide_memory(rs_parts *parts, uint64_t memory) {
    const rs_conversion *c = parts->conversion;
    uint64_t each = rs_min(memory / 8 * 3, MOST_BATCH_BYTES);
    if (rs_metadata_is_remote(c->source))
        parts->fetch_bytes = each / 32 * (c->bytes_read / 3 > c->bytes_written / 2 ? 22 : 17);
    parts->batch_bytes = each - parts->fetch_bytes;
}

/* A batch should hold a part of every rank that shares its source rows. That matters most when the
 * source stores the transpose, for then any fewer ranks need only a bit of each source row. */
static uint64_t choose_part_bytes(const rs_parts *parts, uint64_t spread, uint64_t least) {
    const rs_conversion *c = parts->conversion;
    uint64_t bytes = parts->batch_bytes / rs_max(2 * spread, FEWEST_PARTS_IN_BATCH);
    if (parts->is_for_bucket)
        return rs_max(rs_min(bytes, MOST_PART_BYTES), least);
    uint64_t ranks = FEWEST_PARTS_IN_BATCH;
    if (is_mostly_transposed(rs_metadata_stored(c->source)) !=
        is_mostly_transposed(&c->target.metadata))
        ranks = rs_max(ranks, rs_min(spread + spread / 8, MOST_TRANSPOSED_RANKS));
    return rs_max(rs_min(parts->batch_bytes / ranks, USUAL_PART_BYTES), LEAST_FILE_PART_BYTES);
}

/* Gives up the second batch, and then the room for reads, if a part is larger than was allowed. */
static rs_status fit_largest_part(rs_parts *parts, uint64_t memory, rs_error *err) {
    const rs_file_part *largest = &(rs_file_part){0};
    RS_EACH (part, parts->parts)
        largest = part->size > largest->size ? part : largest;
    uint64_t room = rs_round_up(largest->size, sysconf(_SC_PAGESIZE)) + sysconf(_SC_PAGESIZE);
    if (parts->is_for_bucket && room + LEAST_THREAD_BYTES > memory)
        return rs_fail(err, RS_EUSAGE,
                       "a bucket takes whole parts, and one of %s has %s, which does not fit in "
                       "%s; give --memory %" PRIu64 "M or more",
                       parts->conversion->target.file_plans.items[largest->file]->name,
                       rs_bytes_label(largest->size).text, rs_bytes_label(memory).text,
                       rs_divide_up(room + LEAST_THREAD_BYTES, RS_MIB));
    uint64_t all = rs_max(memory / 4 * 3, room);
    parts->batch_bytes = rs_max(parts->batch_bytes, room);
    parts->fetch_bytes = rs_min(parts->fetch_bytes, all - parts->batch_bytes);
    uint64_t each = parts->batch_bytes + parts->fetch_bytes;
    parts->batches_at_once = (int)rs_min(all / each, MOST_BATCHES_AT_ONCE);
    parts->thread_bytes =
        rs_max(memory - rs_min(memory, parts->batches_at_once * each), RS_LEAST_MEMORY);
    return RS_OK;
}

/* ---- Cutting. ---- */

/* The end of a gap, or of its fix-ups before the next gap: DCP has a whole zip for each tensor. */
static uint64_t end_of_entry(const rs_file_plan *file_plan, const rs_gap *gap) {
    uint64_t end = gap->offset + gap->size;
    if (gap + 1 == file_plan->gaps.items + file_plan->gaps.count)
        return end;
    rs_crc_fixups between =
        rs_file_plan_fixups_in(file_plan, end, rs_min(gap[1].offset, end + LONGEST_DIRECTORY));
    RS_EACH (fixup, between)
        if (fixup->gap.offset <= gap->offset)
            end = fixup->offset + sizeof(uint32_t);
    return end;
}

/* Where the part that begins at `start` ends. It has from `least` to about twice `usual` bytes.
 * The end of a gap is best: the next part then begins with a new tensor, or with its zip header.
 * `gap` is the first that ends at or after `start + least`, or NULL. */
static uint64_t end_of_part(const rs_file_plan *file_plan, const rs_gap *gap, uint64_t start,
                            uint64_t least, uint64_t usual) {
    uint64_t size = rs_file_plan_size(file_plan);
    uint64_t end = start + least;
    if (size - start <= 2 * usual && (!gap || file_plan->crc_fixups.count == 0 || start == 0))
        return size;
    if (gap && gap->offset + gap->size <= start + least + usual)
        return end_of_entry(file_plan, gap);
    if (gap && gap->offset < end)
        return gap->offset + rs_round_up(end - gap->offset, CUT_ALIGNMENT);
    rs_crc_fixups cut = rs_file_plan_fixups_in(file_plan, end - rs_min(end, 3), end);
    return cut.count > 0 ? cut.items[0].offset + sizeof(uint32_t) : end;
}

/* A part with a CRC fix-up may be filled twice, so it is kept as short as the store allows. */
static rs_status cut_file(rs_parts *parts, uint32_t file, uint64_t least, uint64_t usual,
                          rs_arena *arena, rs_error *err) {
    const rs_file_plan *file_plan = parts->conversion->target.file_plans.items[file];
    const rs_gap *gaps = file_plan->gaps.items;
    rs_file_part part = {.file = file};
    size_t gap = 0;
    do {
        rs_crc_fixups fixups = rs_file_plan_fixups_in(file_plan, part.offset, part.offset + least);
        uint64_t bytes = fixups.count > 0 ? least : usual;
        while (gap < file_plan->gaps.count &&
               gaps[gap].offset + gaps[gap].size < part.offset + bytes)
            gap++;
        const rs_gap *next = gap < file_plan->gaps.count ? &gaps[gap] : NULL;
        part.size = end_of_part(file_plan, next, part.offset, bytes, usual) - part.offset;
        RS_PUSH(parts->parts, part, arena, err);
        part.offset += part.size;
        part.number++;
    } while (part.offset < rs_file_plan_size(file_plan));
    parts->first_part[file + 1] = parts->parts.count;
    return RS_OK;
}

/* A rank that saves its own files has long writes, however many ranks there are. */
static bool gains_from_parts(const rs_conversion *c, uint64_t spread, uint64_t memory) {
    bool scatters =
        (spread > MOST_DIRECT_SPREAD || c->target.file_plans.count > MOST_DIRECT_FILES) &&
        (!c->group || c->transport);
    return memory >= LEAST_MEMORY_FOR_FILES && (scatters || rs_metadata_is_remote(c->source));
}

rs_status rs_parts_cut(rs_parts **out, const rs_conversion *c, const rs_resources *resources,
                       rs_arena *arena, rs_error *err) {
    rs_part_limits limits = rs_store_parts(c->destination);
    bool is_for_bucket = limits.least > 0;
    uint64_t memory =
        rs_resources_memory(resources, is_for_bucket || rs_metadata_is_remote(c->source));
    uint64_t spread = spread_of(&c->target.metadata);
    *out = NULL;
    if (c->format->encoder ||
        !(is_for_bucket || resources->part_bytes || gains_from_parts(c, spread, memory)))
        return RS_OK;
    rs_parts *parts;
    RS_NEW(parts, 1, arena, err);
    *parts = (rs_parts){.conversion = c, .is_for_bucket = is_for_bucket};
    RS_NEW(parts->first_part, c->target.file_plans.count + 1, arena, err);
    divide_memory(parts, memory);
    uint64_t usual = resources->part_bytes ? resources->part_bytes
                                           : choose_part_bytes(parts, spread, limits.least);
    for (uint32_t file = 0; file < c->target.file_plans.count; file++) {
        uint64_t size = rs_file_plan_size(c->target.file_plans.items[file]);
        uint64_t least =
            is_for_bucket ? rs_max(limits.least, rs_divide_up(size, limits.most)) : usual;
        RS_TRY(cut_file(parts, file, least, rs_max(usual, least), arena, err));
    }
    *out = parts;
    return fit_largest_part(parts, memory, err);
}

rs_file_part *rs_parts_find(const rs_parts *parts, size_t file, uint64_t offset) {
    size_t low = parts->first_part[file];
    size_t high = parts->first_part[file + 1];
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(parts->parts.items[middle].offset <= offset ? &low : &high) = middle;
    }
    return &parts->parts.items[low];
}

uint64_t rs_part_room(const rs_file_part *part) {
    uint64_t page = sysconf(_SC_PAGESIZE);
    return rs_round_up(part->offset % page + part->size, page);
}

rs_extent rs_extent_within(const rs_metadata *target, const rs_extent *extent,
                           const rs_file_part *part) {
    uint64_t size = rs_dtype_size(rs_extent_dtype(target, extent));
    uint64_t begin = rs_max(extent->offset, part->offset);
    uint64_t end = rs_min(extent->offset + extent->count * size, part->offset + part->size);
    rs_extent within = *extent;
    within.begin += (begin - extent->offset) / size;
    within.count = (rs_max(begin, end) - begin) / size;
    within.offset = begin;
    return within;
}

rs_span rs_batch_find(const rs_batch *batch, size_t file, uint64_t begin, uint64_t end) {
    rs_file_part *const *parts = batch->parts.items;
    size_t low = 0;
    for (size_t high = batch->parts.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const rs_file_part *part = parts[middle];
        if (part->file != file ? part->file < file : part->offset + part->size <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    rs_span found = {.begin = low, .end = low};
    while (found.end < batch->parts.count && parts[found.end]->file == file &&
           parts[found.end]->offset < end)
        found.end++;
    return found;
}
