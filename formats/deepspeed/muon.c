/* DeepSpeed's Muon chooses its own parameters, and sorts them by shape. */
#include "write.h"

#include "tensor/optimizers.h"

#define MOMENTUM "momentum_buffer"

void rs_zero_widen_momentum(rs_model *model) {
    int slot = rs_model_find_slot(model, MOMENTUM);
    for (size_t i = 0; slot >= 0 && i < model->params.count; i++) {
        rs_slot *momentum = &model->params.items[i].slots[slot];
        if (momentum->dtype == RS_BF16 || momentum->dtype == RS_F16) {
            momentum->stored_as = momentum->dtype;
            momentum->dtype = RS_F32;
        }
    }
}

/* In stage 3 the momentum is stored in the type that the source's files have. */
static void plan_momentum(rs_plan *target) {
    rs_model *model = &target->metadata.model;
    int slot = rs_model_find_slot(model, MOMENTUM);
    for (size_t i = 0; slot >= 0 && i < model->params.count; i++)
        model->params.items[i].slots[slot].stored_as =
            target->source->model.params.items[i].slots[slot].stored_as;
    rs_zero_widen_momentum(model);
}

typedef struct matrix {
    const rs_shape *shape;
    size_t shard;
    size_t position;
} matrix;

/* Python's stable sort of torch.Size, reversed. */
static int by_falling_shape(const void *left, const void *right) {
    const matrix *a = left;
    const matrix *b = right;
    for (int axis = 0; axis < a->shape->ndim && axis < b->shape->ndim; axis++)
        if (a->shape->dims[axis] != b->shape->dims[axis])
            return rs_compare_u64(b->shape->dims[axis], a->shape->dims[axis]);
    if (a->shape->ndim != b->shape->ndim)
        return b->shape->ndim - a->shape->ndim;
    return rs_compare_u64(a->position, b->position);
}

static rs_status sort_members(rs_zero_writer *w, rs_torch_group *group) {
    RS_ARRAY(matrix) sorted = {0};
    RS_EACH (shard, group->shards) {
        matrix next = {.shape = &w->target->metadata.layout.shards.items[*shard].shape,
                       .shard = *shard,
                       .position = sorted.count};
        RS_PUSH(sorted, next, w->target->scratch, w->err);
    }
    RS_SORT(sorted, by_falling_shape);
    for (size_t i = 0; i < sorted.count; i++)
        group->shards.items[i] = sorted.items[i].shard;
    return RS_OK;
}

static rs_status check_members(const rs_zero_writer *w, const rs_torch_group *group) {
    RS_EACH (shard, group->shards) {
        const char *name = w->target->metadata.layout.shards.items[*shard].name;
        bool takes_muon = w->target->metadata.layout.shards.items[*shard].shape.ndim >= 2 &&
                          !strcasestr(name, "embed") && !strcasestr(name, "lm_head");
        if (!rs_same(group->kind, takes_muon ? RS_MUON : RS_ADAM))
            return rs_fail(w->err, RS_EUNSUPPORTED,
                           "DeepSpeed's Muon trains '%s' with %s, but %s has other state for it; "
                           "to convert without it, give --drop " RS_STATE_OPTIMIZER,
                           name, takes_muon ? "Muon" : "Adam", w->target->source->path);
    }
    return RS_OK;
}

rs_status rs_zero_plan_muon(rs_zero_writer *w) {
    RS_EACH (group, w->plan.groups)
        w->has_muon |= rs_same(group->kind, RS_MUON);
    if (!w->has_muon)
        return RS_OK;
    w->offloads_optimizer = rs_json_is_true(rs_json_get(w->plan.job, "offload_optimizer"));
    /* Under zero.Init every parameter is empty when it is sorted, so it keeps its place. */
    if (w->stage == 3 && json_object_get_int(rs_json_get(w->plan.job, "stage")) != 3)
        return rs_fail(w->err, RS_EUSAGE,
                       "in ZeRO-3 the order of Muon's matrices depends on whether the job builds "
                       "its model under zero.Init, and %s does not tell. Give a checkpoint of the "
                       "job as --like, or choose --strategy ZeRO-2",
                       w->target->reference->path);
    if (w->stage == 3)
        plan_momentum(w->target);
    RS_EACH (group, w->plan.groups) {
        if (!w->plan.job)
            RS_TRY(check_members(w, group));
        if (rs_same(group->kind, RS_MUON) && w->stage < 3)
            RS_TRY(sort_members(w, group));
    }
    return RS_OK;
}
