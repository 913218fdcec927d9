#include "tensor/file_index.h"

/* The bytes of one extent, or of one rank's partition with all the slices in it. */
typedef struct rs_file_span {
    uint64_t offset;
    uint64_t reach;                  /* the furthest end, of it and the file's earlier spans */
    const rs_extent *const *members; /* by offset */
    size_t count;
    uint32_t file;
    uint32_t rank;
} file_span;

/* The members of one flat buffer become neighbours. */
static int by_buffer_and_offset(const void *left, const void *right) {
    const rs_extent *a = *(const rs_extent *const *)left;
    const rs_extent *b = *(const rs_extent *const *)right;
    int order = rs_compare_u64((uintptr_t)a->partitions, (uintptr_t)b->partitions);
    return order ? order : rs_compare_u64(a->offset, b->offset);
}

static int by_file_and_offset(const void *left, const void *right) {
    const file_span *a = left;
    const file_span *b = right;
    return a->file != b->file ? rs_compare_u64(a->file, b->file)
                              : rs_compare_u64(a->offset, b->offset);
}

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const rs_extent *)a)->offset, ((const rs_extent *)b)->offset);
}

/* Where an extent ends in its file, or a sliced one with its padding in each partition. */
static uint64_t end_of(const rs_metadata *metadata, const rs_extent *extent) {
    uint64_t count = extent->partitions ? extent->slice : extent->count;
    return extent->offset + count * rs_dtype_size(rs_extent_dtype(metadata, extent));
}

static rs_status add_spans(rs_file_index *index, const rs_extent *const *members, size_t count,
                           rs_arena *arena, rs_error *err) {
    const rs_partition whole_file = {.file = members[0]->file};
    const rs_partitions *partitions = members[0]->partitions;
    for (size_t rank = 0; rank < (partitions ? partitions->count : 1); rank++) {
        rs_partition partition = partitions ? partitions->items[rank] : whole_file;
        file_span added = {.offset = partition.offset + members[0]->offset,
                           .reach = partition.offset + end_of(index->metadata, members[count - 1]),
                           .members = members,
                           .count = count,
                           .file = partition.file,
                           .rank = rank};
        RS_PUSH(index->spans, added, arena, err);
    }
    return RS_OK;
}

rs_status rs_file_index_build(rs_file_index *out, const rs_metadata *metadata, size_t files,
                              rs_arena *arena, rs_error *err) {
    size_t total = metadata->extents.count;
    const rs_extent **sorted;
    *out = (rs_file_index){.metadata = metadata};
    RS_NEW(sorted, total + 1, arena, err);
    RS_NEW(out->first_span, files + 1, arena, err);
    for (size_t i = 0; i < total; i++)
        sorted[i] = &metadata->extents.items[i];
    rs_sort((void *)sorted, total, sizeof(rs_extent *), by_buffer_and_offset);
    for (size_t at = 0, end = 0; at < total; at = end) {
        const rs_partitions *partitions = sorted[end++]->partitions;
        while (partitions && end < total && sorted[end]->partitions == partitions)
            end++;
        RS_TRY(add_spans(out, sorted + at, end - at, arena, err));
    }
    RS_SORT(out->spans, by_file_and_offset);
    size_t at = 0;
    for (size_t file = 0; file < files; file++) {
        for (uint64_t reach = 0; at < out->spans.count && out->spans.items[at].file == file; at++)
            out->spans.items[at].reach = reach = rs_max(reach, out->spans.items[at].reach);
        out->first_span[file + 1] = at;
    }
    return RS_OK;
}

static rs_status find_in_span(rs_extents *out, const rs_metadata *metadata, const file_span *s,
                              uint64_t begin, uint64_t end, rs_arena *arena, rs_error *err) {
    uint64_t base = s->offset - s->members[0]->offset;
    size_t low = 0;
    for (size_t high = s->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (base + end_of(metadata, s->members[middle]) <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < s->count && base + s->members[low]->offset < end; low++) {
        const rs_extent *member = s->members[low];
        rs_extent found = member->partitions ? rs_extent_slice(member, s->rank) : *member;
        if (found.count > 0 && (found.offset >= begin || end_of(metadata, &found) > begin))
            RS_PUSH(*out, found, arena, err);
    }
    return RS_OK;
}

rs_status rs_file_index_find(rs_extents *out, const rs_file_index *index, size_t file,
                             uint64_t begin, uint64_t end, rs_arena *arena, rs_error *err) {
    const file_span *spans = index->spans.items;
    size_t low = index->first_span[file];
    size_t last = index->first_span[file + 1];
    for (size_t high = last; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (spans[middle].reach <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    out->count = 0;
    for (; low < last && spans[low].offset < end; low++)
        RS_TRY(find_in_span(out, index->metadata, &spans[low], begin, end, arena, err));
    /* Other extents may lie between the slices of a partition. */
    bool is_sorted = true;
    for (size_t i = 1; i < out->count; i++)
        is_sorted &= out->items[i - 1].offset <= out->items[i].offset;
    if (!is_sorted)
        RS_SORT(*out, by_offset);
    return RS_OK;
}

bool rs_file_index_has_overlaps(const rs_file_index *index, size_t file) {
    for (size_t i = index->first_span[file] + 1; i < index->first_span[file + 1]; i++)
        if (index->spans.items[i].offset < index->spans.items[i - 1].reach)
            return true;
    return false;
}
