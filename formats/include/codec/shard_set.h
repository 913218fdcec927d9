/* Tensors in one safetensors file, STEM.safetensors, or in the several files that
 * STEM.safetensors.index.json lists. No tensor is cut between files. */
#ifndef RS_CODEC_SHARD_SET_H
#define RS_CODEC_SHARD_SET_H

#include "codec/items.h"
#include "layout/source.h"

typedef struct rs_filed_array {
    rs_array array;
    size_t file; /* in the catalog's files */
} rs_filed_array;

typedef struct rs_shard_set {
    RS_ARRAY(rs_filed_array) arrays; /* file after file, with no key twice */
    json_object *index;              /* NULL for one file */
    json_object *metadata;           /* the first file's, or NULL */
} rs_shard_set;

bool rs_shard_set_exists(const rs_source *source, const char *stem);

/* Reads every header, and checks that the index and the files agree on where each tensor is. Where
 * both forms exist the single file counts, as in transformers. The arena owns the result. */
rs_status rs_shard_set_load(rs_shard_set *out, rs_source *source, const char *stem, rs_arena *arena,
                            rs_error *err);

/* Drafts files that take the items in order, up to `most_bytes` of tensors each; a larger tensor
 * has a file to itself. `metadata` is as for rs_draft_safetensors. */
rs_status rs_shard_set_draft(rs_target *target, const char *stem, const rs_items *items,
                             uint64_t most_bytes, const char *const *metadata, rs_error *err);

#endif
