/* The container of PyTorch's distributed checkpoints, which Megatron uses too: .metadata, and
 * files of torch.save archives, one for each chunk of a tensor and for each other item. */
#ifndef RS_CONTAINER_DCP_H
#define RS_CONTAINER_DCP_H

#include "container/state_tree.h"
#include "container/step_folder.h"
#include "container/torch_module.h"

#define RS_DCP_METADATA ".metadata"

rs_status rs_dcp_load(rs_state_tree *out, const rs_step_folder *folder, rs_arena *scratch,
                      rs_error *err);
/* The same for a tree that has been begun, and may have the entries of other containers. */
rs_status rs_dcp_add(rs_state_tree *out, const rs_step_folder *folder, rs_arena *scratch,
                     rs_error *err);

typedef struct rs_dcp_writer {
    rs_plan *target;
    const char *prefix; /* of its files' names */
    size_t first_file;
    int files;
    bool has_old_classes; /* may be set after rs_dcp_begin */
    rs_text entries;      /* pickled pairs for three dicts of the metadata */
    rs_text places;
    rs_text paths;
    rs_text mcore_data; /* pairs for the dict that Megatron-Core added before 0.14 */
} rs_dcp_writer;

rs_status rs_dcp_begin(rs_dcp_writer *out, rs_plan *target, const char *prefix, int files,
                       rs_arena *scratch, rs_error *err);
/* A tensor is rs_dcp_begin_tensor, rs_dcp_put_chunk for each chunk, and rs_dcp_end_tensor. */
void rs_dcp_begin_tensor(rs_dcp_writer *w, const char *key, rs_dtype dtype, const rs_shape *shape);
void rs_dcp_end_tensor(rs_dcp_writer *w);

/* A chunk to be written. It holds a shard's elements from `begin` on. */
typedef struct rs_dcp_box {
    int file;
    rs_shape origin;
    rs_shape shape;
    size_t shard;
    int slot;
    uint64_t begin;
} rs_dcp_box;

rs_status rs_dcp_put_chunk(rs_dcp_writer *w, const char *key, const rs_dcp_box *box, rs_error *err);
rs_status rs_dcp_put_scalar(rs_dcp_writer *w, const char *key, rs_dtype dtype, uint64_t bits,
                            rs_error *err);
/* An item whose value is already pickled. */
rs_status rs_dcp_put_item(rs_dcp_writer *w, const char *key, const rs_text *value, rs_error *err);
/* For archives from elsewhere. `type` is PyTorch's name, such as "complex64". */
void rs_dcp_begin_typed(rs_dcp_writer *w, const char *key, const char *type, const rs_shape *shape);
rs_file_plan *rs_dcp_file_plan(const rs_dcp_writer *w, int file);
/* Records the archive from `start` to the end of its file: a box, or else an item in file 0. */
void rs_dcp_record(rs_dcp_writer *w, const char *key, const rs_dcp_box *box, uint64_t start);
rs_status rs_dcp_finish(rs_dcp_writer *w, rs_error *err);

/* ---- dcp_kept.c: entries that go from a reader to a writer as opaque bytes. ---- */

/* Those that are too large for the run state, and so stay in the source's files. */
typedef struct rs_dcp_large {
    RS_ARRAY(struct rs_dcp_large_entry) entries;
    rs_map by_key;
} rs_dcp_large;

typedef struct rs_dcp_keeper {
    const rs_state_tree *dcp;
    rs_json_writer *json; /* inside an object, which gets a member for each entry */
    rs_dcp_large *large;  /* starts zeroed; must live as long as the metadata */
    rs_arena *scratch;
    rs_map archives; /* in hexadecimal, to the first entry that has each */
    uint64_t bytes;  /* of those */
} rs_dcp_keeper;

/* Writes an entry's type into an open member, and its bytes too if they are few.
 * `is_portable` says whether the bytes are wanted there, and becomes false if they are not put. */
rs_status rs_dcp_keep(bool *is_portable, rs_dcp_keeper *k, const rs_state_entry *entry,
                      rs_error *err);
/* Writes the kept entry `name` of `members` as `key`. `large` is NULL unless the target's source is
 * the checkpoint that the entries were kept from. */
rs_status rs_dcp_put_kept(rs_dcp_writer *w, const char *key, const json_object *members,
                          const char *name, const rs_dcp_large *large, rs_error *err);

#endif
