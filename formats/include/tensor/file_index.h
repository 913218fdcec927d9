/* A checkpoint's extents by file and offset. Its size does not grow with the slices of sliced
 * extents. */
#ifndef RS_TENSOR_FILE_INDEX_H
#define RS_TENSOR_FILE_INDEX_H

#include "tensor/metadata.h"

typedef struct rs_file_index {
    const rs_metadata *metadata;
    RS_ARRAY(struct rs_file_span) spans; /* by file, then offset */
    size_t *first_span;                  /* (files + 1) */
} rs_file_index;

/* `files` is their number, which a target knows before it has them. The index points into the
 * metadata's extents, which must not change afterwards. */
rs_status rs_file_index_build(rs_file_index *out, const rs_metadata *metadata, size_t files,
                              rs_arena *arena, rs_error *err);
/* Replaces the items of `out` by the extents that meet the bytes [begin, end) of a file, in the
 * order of their offsets. None is sliced. Thread-safe. */
rs_status rs_file_index_find(rs_extents *out, const rs_file_index *index, size_t file,
                             uint64_t begin, uint64_t end, rs_arena *arena, rs_error *err);
/* Whether extents may share bytes of a file. */
bool rs_file_index_has_overlaps(const rs_file_index *index, size_t file);

#endif
