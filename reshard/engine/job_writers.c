/* Which rank of a job writes which file of a save, and what it takes from its memory for that. */
#include "engine/job_source.h"

/* A rectangle of a slot of the source, and the file of the target that it goes to. */
typedef struct need {
    size_t param;
    int slot;
    rs_rect rect;
    size_t file;
} need;

static void visit_needs(const rs_conversion *save, void (*visit)(void *, const need *),
                        void *state) {
    const rs_metadata *target = &save->target.metadata;
    RS_EACH (stored, target->stored_boxes) {
        size_t param = stored->box->param;
        uint64_t width = rs_shard_cols(stored->shard);
        RS_EACH_EXTENT (extent, stored->extents) {
            for (uint64_t at = extent->begin; at < extent->begin + extent->count;) {
                rs_rect run = rs_rect_of_range(at, extent->begin + extent->count, width);
                need next = {.param = param,
                             .slot = target->model.params.items[param].slots[stored->slot].origin,
                             .rect = rs_box_logical(stored->shard, stored->box, run),
                             .file = extent->file};
                if (rs_rect_area(next.rect) > 0)
                    visit(state, &next);
                at += rs_rect_area(run);
            }
        }
    }
}

/* ---- Writers. ---- */

static bool has_bit(const uint64_t *bits, size_t index) {
    return bits[index / 64] >> index % 64 & 1;
}

typedef struct marker {
    const rs_metadata *source;
    uint64_t *bits;
} marker;

static void mark_if_foreign(void *state, const need *wanted) {
    const marker *m = state;
    const rs_param *param = &m->source->model.params.items[wanted->param];
    rs_rect rect = wanted->rect;
    uint64_t held = 0;
    if (has_bit(m->bits, wanted->file))
        return;
    if (!param->slots[wanted->slot].shape) /* further rows are the target's own padding */
        rect.rows = rs_min(rect.rows,
                           rs_param_held_rows(param) - rs_min(rect.row, rs_param_held_rows(param)));
    RS_EACH (box, *rs_job_source_held(m->source, wanted->param, wanted->slot))
        held += rs_rect_area(rs_rect_overlap(box->rect, rect));
    if (held < rs_rect_area(rect))
        m->bits[wanted->file / 64] |= UINT64_C(1) << wanted->file % 64;
}

void rs_mark_foreign_files(uint64_t *bits, const rs_conversion *save) {
    visit_needs(save, mark_if_foreign, &(marker){.source = save->source, .bits = bits});
}

/* A file without tensors goes to rank 0, so that all such files tell of the same rank. */
rs_status rs_choose_writers(const int **out, const rs_plan *target, const uint64_t *const *bits,
                            int ranks, rs_arena *arena, rs_error *err) {
    int *writers;
    uint64_t *loads;
    RS_NEW(writers, target->file_plans.count, arena, err);
    RS_NEW(loads, ranks, arena, err);
    *out = NULL;
    for (size_t file = 0; file < target->file_plans.count; file++) {
        const rs_file_plan *file_plan = target->file_plans.items[file];
        bool has_tensors = file_plan->gaps.count > file_plan->copies.count;
        int least = -1;
        for (int rank = 0; rank < (has_tensors ? ranks : 1); rank++)
            if (!has_bit(bits[rank], file) && (least < 0 || loads[rank] < loads[least]))
                least = rank;
        if (least < 0)
            return RS_OK;
        writers[file] = least;
        loads[least] += rs_file_plan_size(file_plan);
    }
    *out = writers;
    return RS_OK;
}

/* ---- Regions. ---- */

typedef struct bounder {
    const rs_conversion *save;
    rs_rect **bounds; /* (parameters, RS_MAX_SLOTS): for each held box, what is needed of it */
} bounder;

static rs_rect enclosing(rs_rect a, rs_rect b) {
    if (rs_rect_area(a) == 0 || rs_rect_area(b) == 0)
        return rs_rect_area(a) > 0 ? a : b;
    rs_rect both = {.row = rs_min(a.row, b.row), .col = rs_min(a.col, b.col)};
    both.rows = rs_max(a.row + a.rows, b.row + b.rows) - both.row;
    both.cols = rs_max(a.col + a.cols, b.col + b.cols) - both.col;
    return both;
}

static void widen_bounds(void *state, const need *wanted) {
    const bounder *b = state;
    const rs_local_boxes *held = rs_job_source_held(b->save->source, wanted->param, wanted->slot);
    rs_rect *bounds = b->bounds[wanted->param * RS_MAX_SLOTS + wanted->slot];
    if (!bounds || !rs_process_group_owns_file(b->save->group, wanted->file))
        return;
    for (size_t i = 0; i < held->count; i++)
        bounds[i] = enclosing(bounds[i], rs_rect_overlap(held->items[i].rect, wanted->rect));
}

/* A tile is written wherever the target has it, so regions must not overlap. They are therefore
 * cut from the held boxes, and not from the target's. */
rs_status rs_keep_own_regions(rs_conversion *save, rs_arena *arena, rs_error *err) {
    bounder b = {.save = save};
    rs_regions own = {0};
    RS_NEW(b.bounds, save->source->model.params.count * RS_MAX_SLOTS, arena, err);
    RS_EACH (region, save->regions)
        RS_NEW(b.bounds[region->param * RS_MAX_SLOTS + region->slot],
               rs_job_source_held(save->source, region->param, region->slot)->count, arena, err);
    visit_needs(save, widen_bounds, &b);
    RS_EACH (region, save->regions) {
        size_t count = rs_job_source_held(save->source, region->param, region->slot)->count;
        for (size_t i = 0; i < count; i++) {
            rs_region part = *region;
            part.rect = b.bounds[region->param * RS_MAX_SLOTS + region->slot][i];
            if (rs_rect_area(part.rect) > 0)
                RS_PUSH(own, part, arena, err);
        }
    }
    save->regions = own;
    return RS_OK;
}
