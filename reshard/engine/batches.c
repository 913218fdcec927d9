/* Grouping parts into batches. Parts are sorted by the place in the logical tensors that they hold,
 * which brings together those that share source rows: the same rows on the tensor-parallel ranks,
 * the following rows on the sharding ranks, replicas, and a weight with its master. */
#include "parts.h"

#define SAMPLED_PARTS 64

/* A part, with the place of the element in its middle. */
typedef struct placed_part {
    rs_file_part *part;
    uint64_t tensor; /* numbers the parameter and the source's slot; UINT64_MAX if it holds none */
    uint64_t row;    /* or the column, if the target stores the transpose */
} placed_part;

typedef RS_ARRAY(placed_part) placed_parts;

/* Whether the files keep a parameter's slots together. Batches then follow the parameters, and
 * otherwise one slot at a time, which gives longer reads from a source of flat buffers. */
static rs_status mixes_slots(bool *out, const rs_parts *parts, rs_extents *found, rs_arena *scratch,
                             rs_error *err) {
    size_t mixed = 0;
    size_t sampled = 0;
    for (size_t i = 0; i < parts->parts.count; i += parts->parts.count / SAMPLED_PARTS + 1) {
        const rs_file_part *part = &parts->parts.items[i];
        size_t changes = 0;
        RS_TRY(rs_file_index_find(found, &parts->index, part->file, part->offset,
                                  part->offset + part->size, scratch, err));
        for (size_t e = 1; e < found->count; e++)
            changes += found->items[e].slot != found->items[e - 1].slot;
        sampled += found->count > 0;
        mixed += changes > 0;
    }
    *out = mixed > sampled / 4;
    return RS_OK;
}

static rs_status place_part(placed_part *out, const rs_parts *parts, bool by_parameter,
                            rs_extents *found, rs_arena *scratch, rs_error *err) {
    const rs_metadata *target = &parts->conversion->target.metadata;
    const rs_file_part *part = out->part;
    uint64_t middle = part->offset + part->size / 2;
    /* The head of a zip entry goes with the rest, so that its CRC is known when it is written. */
    uint64_t end = part->offset + part->size;
    rs_crc_fixups fixups =
        rs_file_plan_fixups_in(parts->conversion->target.file_plans.items[part->file], middle, end);
    RS_EACH (fixup, fixups)
        if (fixup->gap.offset < end && end < fixup->gap.offset + fixup->gap.size)
            middle = fixup->gap.offset;
    RS_TRY(rs_file_index_find(found, &parts->index, part->file, middle, middle + 1, scratch, err));
    if (found->count == 0)
        RS_TRY(
            rs_file_index_find(found, &parts->index, part->file, part->offset, end, scratch, err));
    out->tensor = UINT64_MAX;
    if (found->count == 0)
        return RS_OK;
    const rs_extent *extent = &found->items[found->count / 2];
    const rs_shard *shard = &target->layout.shards.items[extent->shard];
    const rs_box *box = shard->boxes.items;
    uint64_t before = (rs_max(middle, extent->offset) - extent->offset) /
                      rs_dtype_size(rs_extent_dtype(target, extent));
    uint64_t origin = target->model.params.items[box->param].slots[extent->slot].origin;
    out->tensor = by_parameter ? box->param * RS_MAX_SLOTS + origin
                               : origin * target->model.params.count + box->param;
    out->row = (shard->is_transposed ? box->rect.col : box->rect.row) +
               (extent->begin + rs_min(before, extent->count)) / rs_max(rs_shard_cols(shard), 1);
    return RS_OK;
}

static int by_place(const void *left, const void *right) {
    const placed_part *a = left;
    const placed_part *b = right;
    if (a->tensor != b->tensor)
        return rs_compare_u64(a->tensor, b->tensor);
    return a->row != b->row ? rs_compare_u64(a->row, b->row)
                            : (a->part > b->part) - (a->part < b->part);
}

static int by_address(const void *left, const void *right) {
    const rs_file_part *a = *(rs_file_part *const *)left;
    const rs_file_part *b = *(rs_file_part *const *)right;
    return (a > b) - (a < b);
}

static int by_first_part(const void *a, const void *b) {
    return by_address(((const rs_batch *)a)->parts.items, ((const rs_batch *)b)->parts.items);
}

/* Where the batch that begins at `first` ends. It gives up a third of its room to end between two
 * tensors, or else between parts that share no rows. */
static size_t end_of_batch(const placed_parts *sorted, size_t first, uint64_t room) {
    size_t end = first;
    int best = 0;
    uint64_t used = 0;
    for (size_t i = first; i < sorted->count; i++) {
        const placed_part *p = &sorted->items[i];
        used += rs_part_room(p->part);
        if (used > room)
            break;
        if (i + 1 == sorted->count)
            return sorted->count;
        int merit = used < room / 3 * 2 ? 0 : p[1].tensor != p->tensor ? 2 : p[1].row != p->row;
        if (merit >= best) {
            best = merit;
            end = i + 1;
        }
    }
    return end;
}

/* The batches end up in the order of their files, so that few files are unfinished at a time. */
static rs_status group(rs_batches *out, const rs_parts *parts, bool only_late, rs_arena *arena,
                       rs_arena *scratch, rs_error *err) {
    const rs_conversion *c = parts->conversion;
    bool only_own = only_late || !c->transport;
    placed_parts sorted = {0};
    rs_extents found = {0};
    bool by_parameter;
    RS_TRY(mixes_slots(&by_parameter, parts, &found, scratch, err));
    RS_EACH (part, parts->parts) {
        if ((only_late && !part->is_late) ||
            (only_own && !rs_process_group_owns_file(c->group, part->file)))
            continue;
        placed_part placed = {.part = part};
        RS_TRY(place_part(&placed, parts, by_parameter, &found, scratch, err));
        RS_PUSH(sorted, placed, scratch, err);
    }
    RS_SORT(sorted, by_place);
    for (size_t at = 0; at < sorted.count;) {
        rs_batch batch = {0};
        size_t end = end_of_batch(&sorted, at, parts->batch_bytes);
        RS_NEW(batch.parts.items, end - at, arena, err);
        for (; at < end; at++) {
            batch.parts.items[batch.parts.count++] = sorted.items[at].part;
            batch.bytes += sorted.items[at].part->size;
        }
        RS_SORT(batch.parts, by_address);
        RS_PUSH(*out, batch, arena, err);
    }
    RS_SORT(*out, by_first_part);
    return RS_OK;
}

static rs_status group_unstored(rs_parts *parts, rs_arena *arena, rs_error *err) {
    const rs_conversion *c = parts->conversion;
    rs_batch *batch = NULL;
    RS_EACH (region, c->regions) {
        if (rs_checked_slot(&c->target.metadata, region->param, region->slot) >= 0)
            continue;
        if (!batch || batch->bytes >= parts->batch_bytes) {
            RS_PUSH(parts->batches, (rs_batch){0}, arena, err);
            batch = &parts->batches.items[parts->batches.count - 1];
        }
        RS_PUSH(batch->unstored, region, arena, err);
        batch->bytes +=
            rs_rect_area(region->rect) *
            rs_dtype_size(c->source->model.params.items[region->param].slots[region->slot].dtype);
    }
    return RS_OK;
}

static void mark_late_parts(const rs_parts *parts, size_t file) {
    RS_EACH (fixup, parts->conversion->target.file_plans.items[file]->crc_fixups) {
        rs_file_part *part = rs_parts_find(parts, file, fixup->offset);
        const rs_file_part *last =
            rs_parts_find(parts, file, fixup->gap.offset + rs_max(fixup->gap.size, 1) - 1);
        for (const rs_file_part *p = rs_parts_find(parts, file, fixup->gap.offset); p <= last; p++)
            part->is_late |= p->batch != part->batch;
    }
}

static int by_tensor(const void *left, const void *right) {
    const rs_region *a = *(const rs_region *const *)left;
    const rs_region *b = *(const rs_region *const *)right;
    if (a->param != b->param)
        return rs_compare_u64(a->param, b->param);
    return a->slot != b->slot ? a->slot - b->slot : (a > b) - (a < b);
}

rs_status rs_parts_group(rs_parts *parts, rs_arena *arena, rs_error *err) {
    const rs_conversion *c = parts->conversion;
    size_t files = c->target.file_plans.count;
    RS_NEW(parts->progress, files, arena, err);
    RS_TRY(rs_file_index_build(&parts->index, &c->target.metadata, files, arena, err));
    RS_EACH (region, c->regions)
        RS_PUSH(parts->regions, region, arena, err);
    RS_SORT(parts->regions, by_tensor);
    RS_TRY_IN_SCRATCH(scratch, group(&parts->batches, parts, false, arena, &scratch, err));
    RS_EACH (batch, parts->batches)
        RS_EACH (part, batch->parts)
            (*part)->batch = batch - parts->batches.items;
    for (size_t file = 0; file < files; file++)
        mark_late_parts(parts, file);
    return group_unstored(parts, arena, err);
}

rs_status rs_parts_group_late(rs_batches *out, const rs_parts *parts, rs_arena *arena,
                              rs_error *err) {
    *out = (rs_batches){0};
    RS_TRY_IN_SCRATCH(scratch, group(out, parts, true, arena, &scratch, err));
    return RS_OK;
}

uint64_t rs_parts_hash(const rs_parts *parts) {
    uint64_t hash = 0;
    RS_EACH (part, parts->parts)
        hash = rs_mix(rs_mix(hash + part->size) + part->batch);
    RS_EACH (batch, parts->batches)
        hash = rs_mix(hash + batch->bytes);
    return hash | 1;
}
