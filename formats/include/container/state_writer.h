/* Writing the entries of a state tree into one container. Each entry is rs_state_name, and then one
 * of the calls that put a value. */
#ifndef RS_CONTAINER_STATE_WRITER_H
#define RS_CONTAINER_STATE_WRITER_H

#include "container/dcp.h"
#include "container/tools.h"

typedef enum rs_container {
    RS_NO_CONTAINER,
    RS_IN_DCP,
    RS_IN_ARCHIVE, /* one torch.save file */
    RS_IN_SAFETENSORS,
} rs_container;

typedef struct rs_state_writer {
    /* Set by the caller, before rs_state_begin. */
    rs_plan *target; /* NULL for an archive in memory, whose slots are None */
    rs_container container;
    const char *name; /* of the file, the safetensors' stem, or DCP's subfolder (NULL for none) */
    bool is_mounted;  /* the first part of each path names the file, and is not in it */
    const rs_torch_archive *old; /* whose order and classes of containers are kept; may be NULL */
    const rs_tool *tool;         /* whose entries go at the top of the archive; may be NULL */
    const rs_torch_plan *plan;   /* for that tool */
    uint64_t shard_bytes;        /* of tensors in one safetensors file */
    rs_arena *scratch;

    const char *key; /* of the entry that is being written */
    rs_dcp_writer dcp;
    RS_ARRAY(struct rs_state_node) nodes; /* of the other containers; the first is the root */
    rs_map children;                      /* by the parent's index and the child's own name */
    size_t leaf;                          /* the node of `key` */
} rs_state_writer;

rs_status rs_state_begin(rs_state_writer *w, rs_error *err);
/* `path` is a tuple as rs_py_to_json gives it. Only in DCP may it be NULL. */
rs_status rs_state_name(rs_state_writer *w, const char *key, const json_object *path,
                        rs_error *err);
rs_status rs_state_put_slot(rs_state_writer *w, size_t shard, int slot, const rs_shape *shape,
                            rs_error *err);
/* A tensor without axes. */
rs_status rs_state_put_scalar(rs_state_writer *w, rs_dtype dtype, uint64_t bits, rs_error *err);
/* A value that is pickled already. */
rs_status rs_state_put_pickled(rs_state_writer *w, const rs_text *value, rs_error *err);
/* A value of another archive, into an archive. */
void rs_state_put_copy(rs_state_writer *w, const rs_torch_archive *archive, const rs_py *value);
rs_status rs_state_finish(rs_state_writer *w, rs_error *err);
/* For a writer without a target. */
rs_status rs_state_finish_in_memory(rs_text *out, rs_state_writer *w, rs_error *err);

/* Finds values by their paths. Each search starts where the last one ended, so a whole tree takes
 * linear time. Starts zeroed. */
typedef struct rs_state_cursor {
    size_t at[RS_DEEPEST_PATH];
} rs_state_cursor;

/* NULL if there is no such value. */
const rs_py *rs_state_seek(rs_state_cursor *cursor, const rs_py *root, const json_object *path,
                           bool is_mounted);

#endif
