/* Loading a snapshot. A rank knows the whole model, so it checks that without the others. */
#include "snapshot.h"

#include "checkpoint.h"
#include "checkpoint/losses.h"
#include "checkpoint/model_config.h"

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

rs_status rs_snapshot_load(rs_snapshot *snapshot, rs_checkpoint *checkpoint, rs_error *err) {
    const rs_metadata *source = checkpoint->metadata;
    RS_TRY(rs_snapshot_check_idle(snapshot, err));
    const rs_model *model = &snapshot->whole.model;
    if (rs_model_check_same(model, &source->model, err) != RS_OK ||
        (!rs_request_drops(&(rs_request){.drops = snapshot->drops}, RS_STATE_HEADS) &&
         rs_config_check_heads(model->config, source->model.config, err) != RS_OK))
        return rs_wrap(err, "the config %s and the checkpoint %s disagree", snapshot->whole.path,
                       source->path);
    RS_TRY(check_losses(snapshot, source, err));
    return rs_checkpoint_fill(checkpoint, snapshot->shards.items, snapshot->shards.count,
                              UINT64_MAX, err);
}
