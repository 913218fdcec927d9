/* Where the elements of stored tensors lie in files. */
#ifndef RS_TENSOR_EXTENT_H
#define RS_TENSOR_EXTENT_H

#include "base/arena.h"

#define RS_NO_FILE UINT32_MAX

/* Where one rank's partition of a flat buffer begins. */
typedef struct rs_partition {
    uint64_t offset;
    uint32_t file;
} rs_partition;

/* The partitions of one flat buffer, by rank. All ranks arrange theirs alike. */
typedef struct rs_partitions {
    rs_partition *items;
    size_t count;
} rs_partitions;

/* A flat range of one slot of a stored tensor, and where its bytes lie.
 *
 * Where every rank has a slice of every tensor, as in ZeRO-3, one sliced extent stands for all the
 * slices of a tensor. Rank r has the r-th `slice` elements, at `offset` of its partition. Such an
 * extent has no file, so code that needs files walks extents with RS_EACH_EXTENT. */
typedef struct rs_extent {
    uint64_t begin; /* in elements */
    uint64_t count;
    uint64_t offset;                 /* in bytes, of element `begin` */
    const rs_partitions *partitions; /* NULL unless it is sliced */
    uint64_t slice;
    uint32_t shard;
    uint32_t file;
    uint8_t slot;
    bool is_replica; /* repeats an earlier extent; set by rs_metadata_index */
} rs_extent;

typedef RS_ARRAY(rs_extent) rs_extents;

/* Makes partitions that are in no file yet. All must have one before the metadata is indexed. */
rs_status rs_partitions_new(rs_partitions **out, size_t ranks, rs_arena *arena, rs_error *err);

/* One rank's slice of a sliced extent. It has no elements if it is all padding. */
rs_extent rs_extent_slice(const rs_extent *sliced, size_t rank);
/* The file of an extent's first element. */
uint32_t rs_extent_first_file(const rs_extent *extent);

typedef struct rs_extent_cursor {
    const rs_extent *items;
    size_t count;
    uint64_t begin;
    uint64_t end;
    size_t index;
    size_t rank; /* the next of a sliced extent */
    rs_extent slice;
    bool has_begun;
} rs_extent_cursor;

/* NULL at the end. */
const rs_extent *rs_extent_next(rs_extent_cursor *cursor);

/* Loops over the extents of a list that hold any of the elements [from, to), and over each slice of
 * those that are sliced. `extent` is never sliced, and is valid only until the next round. */
#define RS_EACH_EXTENT_IN(extent, list, from, to)                                                  \
    for (rs_extent_cursor extent##_cursor = {.items = (list).items,                                \
                                            .count = (list).count,                                 \
                                            .begin = (from),                                       \
                                            .end = (to)};                                          \
         !extent##_cursor.has_begun;)                                                              \
        for (const rs_extent *(extent); ((extent) = rs_extent_next(&extent##_cursor));)

#define RS_EACH_EXTENT(extent, list) RS_EACH_EXTENT_IN (extent, list, 0, UINT64_MAX)

#endif
