/* What the files of the DeepSpeed writer share. */
#ifndef RS_DEEPSPEED_WRITE_H
#define RS_DEEPSPEED_WRITE_H

#include "deepspeed.h"

#include "checkpoint/losses.h"

/* Without ZeRO, each parameter is a buffer. */
typedef struct rs_zero_flat {
    size_t group;
    rs_zero_buffer members;
    uint64_t total; /* over all ranks below stage 3, and on each rank in it */
} rs_zero_flat;

typedef struct rs_zero_batch {
    int64_t global; /* 0 if it is not known */
    int64_t micro;  /* the same */
    int64_t accumulation;
} rs_zero_batch;

typedef struct rs_zero_writer {
    rs_plan *target;
    rs_torch_plan plan;
    const rs_zero_tree *tree; /* of the source, or NULL */
    const rs_py *model;       /* the root of its first model file, or NULL */
    const json_object *own;   /* what was recorded of the job that saved it, or NULL */
    int old_stage;            /* of that job, if there is a tree; else -1 */
    int old_ranks;            /* the same, or else 0 */
    rs_dtype old_dtype;       /* the same, or else RS_NO_DTYPE */
    int stage;
    int ranks;
    rs_dtype dtype;
    bool is_round_robin;
    bool is_aligned;
    bool is_bf16_optimizer;    /* in place of ZeRO-1's own, as the source has it */
    bool keeps_scaler;         /* of the tree */
    const json_object *scaler; /* else the fields of a dynamic one, or NULL */
    int64_t sub_group_size;
    int64_t global_steps;
    rs_zero_batch batch;
    const char *tag;
    RS_ARRAY(rs_zero_flat) buffers;
    rs_arena *arena;
    rs_error *err;
} rs_zero_writer;

/* The room that a member takes in its buffer, and what a rank has of one that starts at `start`. */
uint64_t rs_zero_room(const rs_zero_writer *w, const rs_zero_member *member);
rs_zero_piece rs_zero_piece_of(const rs_zero_writer *w, const rs_zero_flat *f,
                               const rs_zero_member *member, uint64_t start, int rank);

/* ---- deepspeed_edit.c: writing a dict of the tree again, with changes. ---- */

/* One rank's file. */
typedef struct rs_zero_file {
    const rs_zero_writer *w;
    rs_torch_writer out;
    const rs_torch_archive *source; /* of the values that are being copied */
    int rank;
    size_t index;     /* of the group or buffer that is being written */
    size_t *storages; /* by shard, the storage of its weight plus 1 */
    rs_error *err;
} rs_zero_file;

typedef enum rs_zero_change {
    RS_ZERO_KEEP,
    RS_ZERO_ADD,    /* where the dict lacks the key */
    RS_ZERO_UPDATE, /* where it has it */
    RS_ZERO_SET,    /* in either case */
    RS_ZERO_REMOVE,
} rs_zero_change;

typedef struct rs_zero_edit {
    const char *key;
    rs_zero_change change;
    rs_status (*put)(rs_zero_file *file, const rs_py *old); /* `old` may be NULL */
    rs_py value; /* written if there is no such function; zero is None */
} rs_zero_edit;

static inline rs_py rs_zero_integer(int64_t value) {
    return (rs_py){.kind = RS_PY_INT, .integer = value};
}

static inline rs_py rs_zero_bool(bool value) {
    return (rs_py){.kind = RS_PY_BOOL, .integer = value};
}

/* `source` may be NULL. */
rs_zero_file rs_zero_begin_file(const rs_zero_writer *w, size_t file, int rank,
                                const rs_torch_archive *source, rs_arena *scratch);
rs_status rs_zero_copy(rs_zero_file *file, const rs_py *value);
/* The brackets of a dict like `old`; of a plain one if that is none. */
rs_status rs_zero_open(rs_zero_file *file, const rs_py *old);
rs_status rs_zero_close(rs_zero_file *file, const rs_py *old);
/* The entries of `old` in their order, then those that are added. `is_wanted` may be NULL. */
rs_status rs_zero_put_entries(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                              size_t count, bool (*is_wanted)(const char *key));
/* All three. */
rs_status rs_zero_put_dict(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                           size_t count);
/* The source's version, and its config with the target's layout and batch. */
rs_status rs_zero_put_version(rs_zero_file *file, const rs_py *old);
rs_status rs_zero_put_config(rs_zero_file *file, const rs_py *old);

/* ---- deepspeed_write_model.c and deepspeed_write_optimizer.c ---- */

rs_status rs_zero_fill_model_file(const rs_zero_writer *w, size_t index, int rank,
                                  rs_arena *scratch);
rs_status rs_zero_fill_optimizer_file(const rs_zero_writer *w, size_t index, int rank,
                                      rs_arena *scratch);
/* The entry "optimizer" of a model file of stage 0. */
rs_status rs_zero_put_unsharded(rs_zero_file *file, const rs_py *old);

#define RS_ZERO_DEFAULT_SUB_GROUP_SIZE 1000000000

#endif
