/* What the files of the DeepSpeed writer share. */
#ifndef RS_DEEPSPEED_WRITE_H
#define RS_DEEPSPEED_WRITE_H

#include "deepspeed.h"

#include "checkpoint/losses.h"

/* One flat buffer of the target. Without ZeRO, each parameter counts as a buffer. */
typedef struct rs_zero_buffer_plan {
    size_t group;
    rs_zero_buffer members;
    uint64_t total;             /* elements: of all ranks below stage 3, and else of each rank */
    rs_partitions **partitions; /* stage 3: by slot, from the first file that has it on */
} rs_zero_buffer_plan;

typedef struct rs_zero_batch {
    int64_t global; /* each is 0 if it is not known */
    int64_t micro;
    int64_t accumulation;
    bool is_indivisible; /* by the ranks, so no config of the new job can have it */
} rs_zero_batch;

typedef struct rs_zero_writer {
    rs_plan *target;
    rs_torch_plan plan;
    const rs_zero_tree *tree; /* of the source, or NULL */
    const rs_py *model;       /* the root of its first model file, or NULL */
    const json_object *own;   /* what was recorded of the job that saved it, or NULL */
    int old_stage;            /* of that job, if there is a tree; else -1 */
    int old_ranks;            /* of that job, or 0 */
    rs_dtype old_dtype;       /* of that job, or RS_NO_DTYPE */
    int stage;
    int ranks;
    rs_dtype dtype;
    bool is_round_robin;
    bool is_aligned;
    bool has_muon;
    bool offloads_optimizer;   /* which decides how Muon's momentum is cut below stage 3 */
    bool is_bf16_optimizer;    /* the files are BF16_Optimizer's, as the source's are */
    bool keeps_scaler;         /* the tree's loss scaler is copied */
    const json_object *scaler; /* else the fields of a dynamic one, or NULL */
    int64_t sub_group_size;
    int64_t global_steps;
    rs_zero_batch batch;
    const char *tag;
    const rs_tool *tool; /* that will resume from the target, or NULL */
    bool changes_tool;   /* so the tree's tag and client state are another job's */
    RS_ARRAY(rs_zero_buffer_plan) buffers;
    rs_arena *arena;
    rs_error *err;
} rs_zero_writer;

/* The elements that a member takes up: in the whole buffer below stage 3, and else on each rank. */
uint64_t rs_zero_padded_size(const rs_zero_writer *w, const rs_zero_member *member);
/* Below stage 3: a rank's flat range of the member that lies at `start` of its buffer. */
rs_zero_range rs_zero_member_range(const rs_zero_writer *w, const rs_zero_buffer_plan *buffer,
                                   const rs_zero_member *member, uint64_t start, int rank);

/* ---- edit.c: writing a dict of the tree again, with changes. ---- */

/* One rank's file, while it is being planned. */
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

/* Begins the plan's file of that index. `source` is NULL without a tree. */
rs_zero_file rs_zero_begin_file(const rs_zero_writer *w, size_t file, int rank,
                                const rs_torch_archive *source, rs_arena *scratch);
rs_status rs_zero_copy(rs_zero_file *file, const rs_py *value);
/* These begin and end a dict of the class of `old`, or a plain one if `old` is no dict. */
rs_status rs_zero_open(rs_zero_file *file, const rs_py *old);
rs_status rs_zero_close(rs_zero_file *file, const rs_py *old);
/* Writes the entries of `old` in their order, then those that are added. `is_wanted` may be NULL.
 */
rs_status rs_zero_put_entries(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                              size_t count, bool (*is_wanted)(const char *key));
/* Writes a whole dict: rs_zero_open, rs_zero_put_entries and rs_zero_close. */
rs_status rs_zero_put_dict(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                           size_t count);
/* These write the source's version, and its config with the target's layout and batch. */
rs_status rs_zero_put_version(rs_zero_file *file, const rs_py *old);
rs_status rs_zero_put_config(rs_zero_file *file, const rs_py *old);

/* muon.c: puts the members of Muon's groups in the job's order, and refuses what it cannot load. */
rs_status rs_zero_plan_muon(rs_zero_writer *w);

/* ---- write_model.c and write_optimizer.c ---- */

rs_status rs_zero_fill_model_file(const rs_zero_writer *w, size_t index, int rank,
                                  rs_arena *scratch);
/* Stage 3: makes the extents from `first_extent` on, which are those of rank 0's model file, the
 * extents of all ranks' model files. Those follow it, and have the same literal bytes. */
rs_status rs_zero_repeat_model_extents(const rs_zero_writer *w, size_t first_file,
                                       size_t first_extent, rs_arena *scratch);
rs_status rs_zero_fill_optimizer_file(const rs_zero_writer *w, size_t index, int rank,
                                      rs_arena *scratch);
/* Tells the user to freeze the parameters that ZeRO-3 would otherwise not load. */
rs_status rs_zero_note_unlisted(const rs_zero_writer *w);
/* The entry "optimizer" of a model file of stage 0. */
rs_status rs_zero_put_unsharded(rs_zero_file *file, const rs_py *old);

#define RS_ZERO_DEFAULT_SUB_GROUP_SIZE 1000000000

/* job.c: takes the settings that shape the flat buffers from the config of --args, if any. */
rs_status rs_zero_follow_job(rs_zero_writer *w);

#endif
