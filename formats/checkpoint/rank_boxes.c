#include "checkpoint/rank_boxes.h"

static uint64_t end_on(const rs_rank_box *box, int axis) {
    return box->start[axis] + box->size.dims[axis];
}

static bool meet(const rs_rank_box *a, const rs_rank_box *b) {
    for (int axis = 0; axis < a->size.ndim; axis++)
        if (end_on(a, axis) <= b->start[axis] || end_on(b, axis) <= a->start[axis])
            return false;
    return true;
}

/* Appends what `box` has beyond the boxes [first, end). At the first that it meets, it sheds what
 * lies before and after that one on each axis. */
static rs_status add_rest(rs_rank_boxes *boxes, size_t first, size_t end, rs_rank_box box,
                          rs_arena *arena, rs_error *err) {
    while (first < end && !meet(&box, &boxes->items[first]))
        first++;
    if (first == end) {
        RS_PUSH(*boxes, box, arena, err);
        return RS_OK;
    }
    rs_rank_box other = boxes->items[first];
    for (int axis = 0; axis < box.size.ndim; axis++) {
        uint64_t cuts[] = {box.start[axis], rs_max(box.start[axis], other.start[axis]),
                           rs_min(end_on(&box, axis), end_on(&other, axis)), end_on(&box, axis)};
        for (int side = 0; side <= 2; side += 2) {
            box.start[axis] = cuts[side];
            box.size.dims[axis] = cuts[side + 1] - cuts[side];
            if (box.size.dims[axis] > 0)
                RS_TRY(add_rest(boxes, first + 1, end, box, arena, err));
        }
        box.start[axis] = cuts[1];
        box.size.dims[axis] = cuts[2] - cuts[1];
    }
    return RS_OK;
}

/* The largest box at the start of the elements [begin, end) of the flattened `whole`. */
static rs_rank_box box_of_range(const rs_rank_box *whole, uint64_t begin, uint64_t end) {
    rs_rank_box box = *whole;
    uint64_t inner = 1; /* the elements of one index of the axis */
    bool is_full = true;
    for (int axis = whole->size.ndim; axis-- > 0; inner *= whole->size.dims[axis]) {
        uint64_t size = whole->size.dims[axis];
        uint64_t index = begin / inner % size;
        box.start[axis] += index;
        box.size.dims[axis] = is_full ? rs_min(size - index, (end - begin) / inner) : 1;
        is_full &= box.size.dims[axis] == size;
    }
    return box;
}

rs_status rs_rank_boxes_add(rs_rank_boxes *boxes, size_t first, const rs_rank_box *box,
                            uint64_t begin, uint64_t end, rs_arena *arena, rs_error *err) {
    size_t earlier = boxes->count;
    while (begin < end) {
        rs_rank_box part = box_of_range(box, begin, end);
        RS_TRY(add_rest(boxes, first, earlier, part, arena, err));
        begin += rs_shape_elements(&part.size);
    }
    return RS_OK;
}

bool rs_rank_boxes_are_flat(const rs_rank_boxes *boxes, const rs_shape *whole) {
    RS_EACH (box, *boxes) {
        uint64_t outer = 1;
        for (int axis = 0; axis < whole->ndim; outer *= box->size.dims[axis++])
            if (outer > 1 && box->size.dims[axis] != whole->dims[axis])
                return false;
    }
    return true;
}

/* ---- In a plan. ---- */

const rs_job_boxes *rs_plan_job_boxes(const rs_plan *target) {
    return rs_same(target->source->format, RS_MEMORY_FORMAT) ? target->source->format_state : NULL;
}

const rs_rank_boxes *rs_plan_rank_boxes(const rs_plan *target, size_t shard, int slot) {
    const rs_job_boxes *job = rs_plan_job_boxes(target);
    const rs_shard *stored = &target->metadata.layout.shards.items[shard];
    size_t held = job ? job->shards[stored->boxes.items[0].param] : RS_NONE;
    if (held == RS_NONE ||
        !rs_shape_equal(&target->source->layout.shards.items[held].shape, &stored->shape))
        return NULL;
    const rs_rank_boxes *boxes =
        &job->boxes[held * RS_MAX_SLOTS + rs_plan_param(target, shard)->slots[slot].origin];
    return boxes->count > 0 ? boxes : NULL;
}

rs_status rs_plan_box_shard(size_t *shard, uint64_t *begin, rs_plan *target, size_t whole, int slot,
                            const rs_rank_box *box, bool are_flat, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_shard *stored = &metadata->layout.shards.items[whole];
    const rs_shape *own = rs_plan_param(target, whole)->slots[slot].shape;
    *shard = are_flat ? whole : metadata->layout.shards.count;
    *begin = 0;
    for (int axis = 0; are_flat && axis < box->size.ndim; axis++)
        *begin = *begin * (own ? own : &stored->shape)->dims[axis] + box->start[axis];
    if (are_flat)
        return RS_OK;
    rs_shard window;
    RS_TRY(rs_shard_window(&window, stored, box->start, &box->size, RS_MOST_STORED_RUNS,
                           metadata->arena, err));
    if (window.boxes.count == 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "rank %d declares a box of '%s' that is all padding; join it to another",
                       box->rank, stored->name);
    RS_PUSH(metadata->layout.shards, window, metadata->arena, err);
    return RS_OK;
}
