/* Whether a target holds a job's adapters. One whose job would ignore them loses them. */
#include "plan.h"

#include "checkpoint/losses.h"
#include "checkpoint/merge.h"
#include "family/adapters.h"
#include "tensor/origin.h"

static bool can_hold(const rs_plan *target, const rs_format *format, const rs_param *first) {
    const rs_metadata *reference = target->reference;
    bool is_wrapped = rs_json_get(target->source->model.origin, RS_ORIGIN_NAMES) ||
                      strstr(first->name, "base_model.") || strstr(first->name, ".default");
    if (rs_format_can(format, RS_HOLDS_ANY_STATE))
        return true;
    if (rs_format_can(format, RS_WEIGHTS_ONLY))
        return rs_format_can(format, RS_HOLDS_WRAPPED_ADAPTERS);
    if (rs_same(reference->format, format->name) && rs_model_first_tuning(&reference->model))
        return true;
    if (reference != target->source && !rs_model_first_tuning(&reference->model))
        return false;
    return rs_format_can(format, is_wrapped ? RS_HOLDS_WRAPPED_ADAPTERS : RS_HOLDS_BARE_ADAPTERS);
}

rs_status rs_plan_adapters(rs_plan *target, rs_error *err) {
    const rs_format *format = target->format;
    rs_model *model = &target->metadata.model;
    const rs_param *first = rs_model_first_tuning(model);
    const rs_attachment *unread = rs_unread_adapters(target->source);
    if (unread && rs_plan_keeps(target, RS_STATE_ADAPTERS))
        RS_TRY(rs_note(&target->report.notes, err,
                       "%s stays a file beside the untuned weights; --to " RS_CANONICAL
                       " merges it",
                       unread->name));
    if (!rs_model_is_tuned(model))
        return RS_OK;
    bool is_alone = rs_model_lacks_base(model);
    bool is_held = can_hold(target, format, first);
    if (is_held && !rs_request_drops(target->request, RS_STATE_ADAPTERS))
        return rs_note(&target->report.notes, err, "the adapters are not folded into the weights%s",
                       is_alone ? ", and the job loads its base model by itself" : "");
    if (is_alone)
        return rs_fail(
            err, RS_EUNSUPPORTED,
            "%s holds adapters such as '%s' without their base model, %s%s; give that as "
            "--base to merge them, or keep them in the source's format, or in "
            "native, safetensors or hdf5",
            target->source->path, first->name,
            is_held ? "so --drop adapters leaves nothing for " : "so they make no model for ",
            format->name);
    RS_TRY(rs_plan_lose(target, RS_STATE_ADAPTERS, err,
                        "adapters such as '%s', which are not merged: the result is the untuned "
                        "model",
                        first->name));
    RS_EACH (param, model->params)
        if (rs_is_tuning_name(param->name) && (param->is_opaque || rs_adapter_named(param->name)))
            rs_param_drop(param);
    model->adapter_config = NULL;
    if (!rs_json_get(model->origin, RS_ORIGIN_NAMES))
        return RS_OK;
    return rs_json_replace(&model->origin, RS_ORIGIN_NAMES, json_object_new_object(),
                           target->metadata.arena, err);
}
