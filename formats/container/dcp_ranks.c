#include "container/dcp_ranks.h"

#include "checkpoint/rank_boxes.h"

int rs_dcp_file_count(const rs_plan *target) {
    const rs_job_boxes *job = rs_plan_job_boxes(target);
    return job ? job->ranks : target->metadata.layout.topology.sharding;
}

static bool share_columns(const rs_rank_box *a, const rs_rank_box *b) {
    for (int axis = 1; axis < a->size.ndim; axis++)
        if (a->start[axis] != b->start[axis] || a->size.dims[axis] != b->size.dims[axis])
            return false;
    return true;
}

/* Our reader needs chunks that stack to the tensor's full height, as those of any DTensor do. They
 * do if the stacks on the boxes of the first row take in all the others. */
static bool form_stacks(const rs_rank_boxes *boxes) {
    size_t stacked = 0;
    RS_EACH (top, *boxes) {
        if (top->start[0] > 0)
            continue;
        RS_EACH (box, *boxes)
            stacked += share_columns(top, box);
    }
    return stacked == boxes->count;
}

rs_status rs_dcp_put_rank_chunks(bool *is_written, rs_dcp_writer *w, const char *key, size_t shard,
                                 int slot, rs_shape shape, rs_error *err) {
    const rs_rank_boxes *boxes = rs_plan_rank_boxes(w->target, shard, slot);
    *is_written = boxes && form_stacks(boxes);
    if (!*is_written)
        return RS_OK;
    bool are_flat = rs_rank_boxes_are_flat(boxes, &shape);
    rs_dcp_begin_tensor(w, key, rs_plan_param(w->target, shard)->slots[slot].dtype, &shape);
    RS_EACH (box, *boxes) {
        rs_dcp_box chunk = {
            .file = box->rank, .origin = {.ndim = shape.ndim}, .shape = box->size, .slot = slot};
        memcpy(chunk.origin.dims, box->start, sizeof box->start);
        RS_TRY(rs_plan_box_shard(&chunk.shard, &chunk.begin, w->target, shard, slot, box, are_flat,
                                 err));
        RS_TRY(rs_dcp_put_chunk(w, key, &chunk, err));
    }
    rs_dcp_end_tensor(w);
    return RS_OK;
}
