#include "tensor/extent.h"

#include "base/size.h"

rs_status rs_partitions_new(rs_partitions **out, size_t ranks, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    RS_NEW((*out)->items, ranks, arena, err);
    (*out)->count = ranks;
    RS_EACH (partition, **out)
        partition->file = RS_NO_FILE;
    return RS_OK;
}

rs_extent rs_extent_slice(const rs_extent *sliced, size_t rank) {
    const rs_partition *partition = &sliced->partitions->items[rank];
    uint64_t before = rs_min(rank * sliced->slice, sliced->count);
    return (rs_extent){.begin = sliced->begin + before,
                       .count = rs_min(sliced->slice, sliced->count - before),
                       .offset = partition->offset + sliced->offset,
                       .shard = sliced->shard,
                       .file = partition->file,
                       .slot = sliced->slot,
                       .is_replica = sliced->is_replica};
}

uint32_t rs_extent_first_file(const rs_extent *extent) {
    return extent->partitions ? extent->partitions->items[0].file : extent->file;
}

/* Moves to the next slice that is wanted. */
static bool next_slice(rs_extent_cursor *c, const rs_extent *sliced) {
    if (c->rank == 0 && c->begin > sliced->begin)
        c->rank = (c->begin - sliced->begin) / sliced->slice;
    if (c->rank < sliced->partitions->count) {
        c->slice = rs_extent_slice(sliced, c->rank++);
        if (c->slice.count > 0 && c->slice.begin < c->end)
            return true;
    }
    c->rank = 0;
    return false;
}

const rs_extent *rs_extent_next(rs_extent_cursor *c) {
    c->has_begun = true;
    for (; c->index < c->count; c->index++) {
        const rs_extent *extent = &c->items[c->index];
        if (extent->begin >= c->end || (c->begin > 0 && extent->begin + extent->count <= c->begin))
            continue;
        if (!extent->partitions)
            return &c->items[c->index++];
        if (next_slice(c, extent))
            return &c->slice;
    }
    return NULL;
}
