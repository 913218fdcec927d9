/* Tensors in one safetensors file, STEM.safetensors, or in the several files that
 * STEM.safetensors.index.json lists. */
#ifndef RS_CONTAINER_SHARD_SET_H
#define RS_CONTAINER_SHARD_SET_H

#include "checkpoint/source.h"
#include "container/items.h"

typedef struct rs_filed_array {
    rs_array array;
    size_t file; /* in the metadata's files */
} rs_filed_array;

typedef struct rs_shard_set {
    RS_ARRAY(rs_filed_array) arrays; /* file after file */
    json_object *index;              /* NULL for one file */
    json_object *metadata;           /* the first file's, or NULL */
    size_t numbered_files;           /* of ranks: the N of STEM-00001-of-N.safetensors, or 0 */
    const char *absent;              /* of ranks: such a file that does not exist, or NULL */
} rs_shard_set;

bool rs_shard_set_exists(const rs_source *source, const char *stem);

/* Reads every header, and checks that the index and the files agree on where each tensor is. Where
 * both forms exist the single file counts, as in transformers. The arena owns the result. */
rs_status rs_shard_set_load(rs_shard_set *out, rs_source *source, const char *stem, rs_arena *arena,
                            rs_error *err);

/* The same for files that the ranks of a job wrote side by side. A key may then be in several, of
 * which the index names one, so all numbered files are read, in order. */
rs_status rs_shard_set_load_ranks(rs_shard_set *out, rs_source *source, const char *stem,
                                  rs_arena *arena, rs_error *err);

/* The help of --max-shard-size, for the formats that declare it. */
#define RS_SHARD_SIZE_HELP                                                                         \
    "hf, torch, paddle-unified: tensors in one file, such as 500MB or 2GiB (hf's default is 5GB)"

typedef struct rs_shard_style {
    uint64_t most_bytes;         /* of tensors in a file; a larger tensor has a file to itself */
    const char *const *metadata; /* as for rs_plan_safetensors */
    bool is_always_indexed;      /* a single file is numbered and listed too */
    const json_object *index;    /* an earlier one, whose further members are kept; or NULL */
} rs_shard_style;

/* Plans the files, which take the write items in order. */
rs_status rs_shard_set_plan(rs_plan *target, const char *stem, const rs_write_items *items,
                            const rs_shard_style *style, rs_error *err);

#endif
