/* The slots that not every target can hold: an average of the weights, and reduced state. */
#include "plan.h"

#include "checkpoint/losses.h"

rs_status rs_plan_optional_slots(rs_plan *target, rs_error *err) {
    rs_model *model = &target->metadata.model;
    bool holds_any = rs_format_can(target->format, RS_HOLDS_ANY_STATE);
    bool keeps_ema = (holds_any || rs_format_can(target->format, RS_HOLDS_EMA)) &&
                     !rs_request_drops(target->request, RS_EMA);
    size_t averages = 0;
    if (rs_request_drops(target->request, RS_STATE_STEP_COUNTS))
        target->metadata.run.parameter_steps = NULL;
    RS_EACH (param, model->params) {
        for (int slot = RS_MOMENT1; slot < model->slot_count; slot++) {
            param->slots[slot].stored_as = RS_NO_DTYPE; /* which is the source's affair */
            if (param->slots[slot].is_average && !keeps_ema) {
                param->slots[slot] = (rs_slot){0};
                averages++;
            }
            if (rs_slot_is_reduced(param, slot) && !holds_any &&
                !rs_format_can(target->format, RS_HOLDS_REDUCED_SLOTS))
                return rs_fail(err, RS_EUNSUPPORTED,
                               "%s cannot be written as %s, which has no place for the %s of '%s', "
                               "as that is not elementwise; to convert without it, give "
                               "--drop " RS_STATE_OPTIMIZER,
                               target->source->path, target->metadata.format,
                               model->slot_names[slot], param->name);
        }
    }
    if (averages == 0)
        return RS_OK;
    return rs_plan_lose(target, RS_EMA, err, "the moving average of %zu weight(s)", averages);
}

/* Why a shard cannot have a reduced slot of its first parameter, or NULL. Our own formats store it
 * whole beside the parameter's first part; a job would compute another for each part. */
static const char *reduced_misfit(const rs_plan *target, const rs_shard *shard, int slot) {
    const rs_model *model = &target->metadata.model;
    const rs_param *first = rs_shard_param(shard, model);
    bool is_job = !rs_format_can(target->format, RS_HOLDS_ANY_STATE);
    RS_EACH (box, shard->boxes) {
        const rs_param *param = &model->params.items[box->param];
        if (!rs_slot_is_reduced(param, slot) && !rs_slot_is_reduced(first, slot))
            continue;
        if (param != first && (!param->slots[slot].is_scalar || !first->slots[slot].is_scalar ||
                               param->slots[slot].bits != first->slots[slot].bits))
            return "fuses it with others";
        if (is_job && shard->is_split && target->metadata.layout.topology.tp > 1)
            return "splits it";
        if (is_job && param->slots[slot].shape && !rs_shard_keeps_order(shard))
            return "stores it in another order";
        uint64_t held = rs_param_held_rows(param) * rs_shape_cols(&param->shape);
        if (is_job && param->slots[slot].shape && rs_shape_elements(&shard->shape) != held)
            return "pads or trims it";
    }
    return NULL;
}

rs_status rs_plan_check_reduced_slots(const rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    RS_EACH (shard, target->metadata.layout.shards) {
        for (int slot = RS_MOMENT2; slot < model->slot_count; slot++) {
            const char *misfit = reduced_misfit(target, shard, slot);
            if (misfit)
                return rs_fail(err, RS_EUNSUPPORTED,
                               "the %s of '%s' is reduced over the whole parameter, but the target "
                               "%s, in '%s'. Choose a layout that keeps it whole, or give "
                               "--drop " RS_STATE_OPTIMIZER,
                               model->slot_names[slot], rs_shard_param(shard, model)->name, misfit,
                               shard->name);
        }
    }
    return RS_OK;
}
