/* Which rank of a running job writes which box of each tensor. A format whose files can hold any
 * boxes follows this, so that no rank needs another's memory. */
#ifndef RS_CHECKPOINT_RANK_BOXES_H
#define RS_CHECKPOINT_RANK_BOXES_H

#include "checkpoint/plan.h"

/* The format of a source that is a job's memory. Its format_state is an rs_job_boxes. */
#define RS_MEMORY_FORMAT "memory"

typedef struct rs_rank_box {
    int rank;
    uint64_t start[RS_MAX_DIMS];
    rs_shape size;
} rs_rank_box;

/* They do not overlap, and none is empty. */
typedef RS_ARRAY(rs_rank_box) rs_rank_boxes;

typedef struct rs_job_boxes {
    int ranks;
    rs_rank_boxes *boxes; /* (the source's shards, RS_MAX_SLOTS) */
    size_t *shards;       /* (parameters): the first shard that starts with each, or RS_NONE */
} rs_job_boxes;

/* Appends what the elements [begin, end) of the flattened `box` have beyond the boxes from number
 * `first` on. The caller knows that the earlier ones do not meet it. */
rs_status rs_rank_boxes_add(rs_rank_boxes *boxes, size_t first, const rs_rank_box *box,
                            uint64_t begin, uint64_t end, rs_arena *arena, rs_error *err);
/* Whether each box is a flat range of a tensor of that shape. */
bool rs_rank_boxes_are_flat(const rs_rank_boxes *boxes, const rs_shape *whole);

/* NULL unless the target's source is a job's memory. */
const rs_job_boxes *rs_plan_job_boxes(const rs_plan *target);
/* The boxes of a slot of a target's shard, or NULL unless the job holds that very tensor. */
const rs_rank_boxes *rs_plan_rank_boxes(const rs_plan *target, size_t shard, int slot);
/* Gives the shard whose elements, from `begin` on, are those of a box of the target's shard
 * `whole`. That is `whole` itself if all the slot's boxes `are_flat`, and otherwise a new one. */
rs_status rs_plan_box_shard(size_t *shard, uint64_t *begin, rs_plan *target, size_t whole, int slot,
                            const rs_rank_box *box, bool are_flat, rs_error *err);

#endif
