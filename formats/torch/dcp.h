/* The container of PyTorch's distributed checkpoints, which Megatron uses too: .metadata, and
 * files of torch.save archives, one for each chunk of a tensor and for each other item. */
#ifndef RS_TORCH_DCP_H
#define RS_TORCH_DCP_H

#include "torch.h"

#define RS_DCP_METADATA ".metadata"
#define RS_DCP_TIES "tied" /* in reshard.json: the owner of each alias */

typedef struct rs_dcp_chunk {
    uint64_t origin[RS_MAX_DIMS];
    size_t file;
    rs_gap range;
} rs_dcp_chunk;

typedef struct rs_dcp_entry {
    const char *key;
    const rs_py *path; /* in the nested state dict, or NULL */
    bool is_tensor;
    rs_dtype dtype; /* RS_NO_DTYPE if it is not supported */
    rs_shape shape;
    RS_ARRAY(rs_dcp_chunk) chunks; /* one for an item */
} rs_dcp_entry;

typedef struct rs_dcp {
    rs_catalog *catalog;
    const char *path; /* of .metadata */
    RS_ARRAY(rs_dcp_entry) entries;
    rs_map by_key;
} rs_dcp;

rs_status rs_dcp_load(rs_dcp *out, const rs_step_folder *folder, rs_arena *scratch, rs_error *err);
/* NULL if there is none. */
const rs_dcp_entry *rs_dcp_find(const rs_dcp *dcp, const char *key);
/* Opens an item, or a tensor that has one chunk. */
rs_status rs_dcp_open(rs_torch_archive *out, const rs_dcp *dcp, const rs_dcp_entry *entry,
                      rs_arena *scratch, rs_error *err);
/* Reads a chunk's header. */
rs_status rs_dcp_tensor(rs_torch_tensor *out, const rs_dcp *dcp, const rs_dcp_entry *entry,
                        const rs_dcp_chunk *chunk, rs_error *err);

typedef struct rs_dcp_writer {
    rs_target *target;
    const char *prefix; /* of its files' names */
    size_t first_file;
    rs_text entries; /* pickled pairs for three dicts of the metadata */
    rs_text places;
    rs_text paths;
} rs_dcp_writer;

rs_status rs_dcp_begin(rs_dcp_writer *out, rs_target *target, const char *prefix, int files,
                       rs_arena *scratch, rs_error *err);
/* Then each chunk, and the end. */
void rs_dcp_begin_tensor(rs_dcp_writer *w, const char *key, rs_dtype dtype, const rs_shape *shape);
void rs_dcp_end_tensor(rs_dcp_writer *w);

/* A box of a tensor, which holds consecutive elements of a view. */
typedef struct rs_dcp_box {
    int file;
    rs_shape origin;
    rs_shape shape;
    size_t view;
    int slot;
    uint64_t begin;
} rs_dcp_box;

rs_status rs_dcp_put_chunk(rs_dcp_writer *w, const char *key, const rs_dcp_box *box, rs_error *err);
rs_status rs_dcp_put_scalar(rs_dcp_writer *w, const char *key, rs_dtype dtype, uint64_t bits,
                            rs_error *err);
/* An item whose value is already pickled. */
rs_status rs_dcp_put_item(rs_dcp_writer *w, const char *key, const rs_text *value, rs_error *err);
/* A whole archive from another checkpoint: a tensor, or an item if `dtype` is RS_NO_DTYPE. */
void rs_dcp_put_archive(rs_dcp_writer *w, const char *key, rs_dtype dtype, const rs_shape *shape,
                        const rs_text *archive);
rs_status rs_dcp_finish(rs_dcp_writer *w, rs_error *err);

/* The `dcp` format. */
rs_status rs_dcp_read(rs_source *source, rs_error *err);

#endif
