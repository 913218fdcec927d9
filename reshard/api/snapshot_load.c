/* Loading a snapshot. A rank knows the whole model, so it checks that without the others. */
#include "snapshot.h"

#include "checkpoint.h"
#include "checkpoint/losses.h"

static rs_status check_model(const rs_model *model, const rs_model *found, rs_error *err) {
    RS_EACH (param, model->params) {
        size_t index = rs_map_get(&found->by_name, param->name);
        if (index == RS_NONE)
            return rs_fail(err, RS_EUSAGE, "the checkpoint lacks '%s'", param->name);
        const rs_param *stored = &found->params.items[index];
        if (!rs_shape_equal(&stored->shape, &param->shape))
            return rs_fail(err, RS_EUSAGE, "'%s' has the shape %s, but %s in the checkpoint",
                           param->name, rs_shape_label(&param->shape).text,
                           rs_shape_label(&stored->shape).text);
        if (!rs_same(stored->name, param->name))
            return rs_fail(err, RS_EUSAGE, "the checkpoint ties '%s' to '%s'", param->name,
                           stored->name);
    }
    RS_EACH (stored, found->params) {
        size_t index = rs_map_get(&model->by_name, stored->name);
        if (index == RS_NONE || !rs_same(model->params.items[index].name, stored->name))
            return rs_fail(err, RS_EUSAGE, "the model has no place for '%s'", stored->name);
    }
    return RS_OK;
}

static rs_status check_dropped(const rs_snapshot *s, const rs_metadata *source, const char *name,
                               const char *what, rs_error *err) {
    if (rs_request_drops(&(rs_request){.drops = s->drops}, name))
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "loading %s would lose %s [%s]. To accept that, make the snapshot with the "
                   "option \"drop\" set to \"%s\"",
                   source->path, what, name, name);
}

/* A snapshot of weights alone accepts the loss of training state. */
static rs_status check_losses(const rs_snapshot *s, const rs_metadata *source, rs_error *err) {
    bool is_trained = rs_model_is_trained(&s->whole.model);
    RS_EACH (state, source->extra_states)
        if (is_trained || state->is_of_model)
            RS_TRY(check_dropped(s, source, state->name, state->what, err));
    for (int slot = RS_STANDARD_SLOTS; is_trained && slot < source->model.slot_count; slot++)
        RS_TRY(check_dropped(s, source, source->model.slot_names[slot],
                             "a slot that AdamW does not have", err));
    return RS_OK;
}

static rs_status load_parts(const rs_snapshot *snapshot, const rs_checkpoint *checkpoint,
                            rs_arena *scratch, rs_error *err) {
    const rs_model *model = &snapshot->whole.model;
    RS_ARRAY(rs_local_shard) shards = {0};
    RS_EACH (part, snapshot->parts) {
        const rs_param *param = &model->params.items[rs_map_get(&model->by_name, part->name)];
        rs_local_shard shard = {
            .struct_size = sizeof shard,
            .name = part->name,
            .slot = part->slot,
            .dtype = part->dtype,
            .ndim = 2,
            .shape = {rs_shape_rows(&param->shape), rs_shape_cols(&param->shape)},
            .start = {part->row, part->col},
            .count = {part->rows, part->cols},
            .is_flat = true,
            .first = part->first,
            .length = part->count,
            .values = part->values,
        };
        RS_PUSH(shards, shard, scratch, err);
    }
    return rs_checkpoint_fill(checkpoint, shards.items, shards.count, UINT64_MAX, err);
}

rs_status rs_snapshot_load(rs_snapshot *snapshot, rs_checkpoint *checkpoint, rs_error *err) {
    const rs_metadata *source = checkpoint->metadata;
    RS_TRY(rs_snapshot_check_idle(snapshot, err));
    if (check_model(&snapshot->whole.model, &source->model, err) != RS_OK)
        return rs_wrap(err, "the config %s and the checkpoint %s disagree", snapshot->whole.path,
                       source->path);
    RS_TRY(check_losses(snapshot, source, err));
    RS_TRY_IN_SCRATCH(scratch, load_parts(snapshot, checkpoint, &scratch, err));
    return RS_OK;
}
