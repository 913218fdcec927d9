/* The slots of a target: those of the source, less the optimizer or with the weights cast. */
#include "plan.h"

#include "checkpoint/average.h"
#include "checkpoint/losses.h"
#include "family/classes.h"
#include "family/family.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"
#include "tensor/derived.h"

/* Rules, names and classes tell which parameters must stay fp32. So does a source that keeps a
 * router, or a tensor without a rule, in fp32 beside 16-bit weights. */
static rs_status find_fp32(bool **out, const rs_model *model, rs_dtype dtype, rs_arena *arena,
                           rs_error *err) {
    rs_class_facts facts;
    RS_TRY(rs_class_facts_find(&facts, model->config, arena, err));
    bool is_mixed = rs_dtype_size(rs_main_dtype(model)) == 2;
    RS_NEW(*out, model->params.count, arena, err);
    RS_EACH (param, model->params) {
        bool is_router = rs_name_has_any(param->name, rs_known_routers, RS_AT_END);
        (*out)[param - model->params.items] =
            rs_name_has_any(param->name, rs_known_fp32, RS_AT_END) ||
            (param->is_opaque && rs_class_keeps_fp32(&facts, param->name, dtype)) ||
            (is_mixed && (param->is_opaque || is_router));
    }
    if (!model->family)
        return RS_OK;
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, model, &logical, arena, err));
    RS_EACH (recipe, recipes.list)
        (*out)[recipe->parts.items[0].param] |= recipe->keeps_fp32 && !recipe->adapter;
    return RS_OK;
}

/* A weight in a new type is made from the master, if there is one, so that it is rounded once. */
static bool cast_weight(rs_param *param, rs_dtype dtype) {
    rs_slot *weight = &param->slots[RS_WEIGHT];
    rs_slot *master = &param->slots[RS_MASTER];
    if (weight->dtype == dtype || !(rs_dtype_is_castable(weight->dtype) || weight->dtype == RS_F64))
        return false;
    if (rs_dtype_is_castable(master->dtype))
        weight->origin = master->origin;
    else if (rs_dtype_size(weight->dtype) > 2 && rs_param_is_trained(param))
        *master = *weight;
    weight->dtype = dtype;
    if (dtype == master->dtype)
        *master = (rs_slot){0};
    return true;
}

static rs_status check_castable(const rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    const rs_param *quantised = rs_model_quantised(model);
    const char *method = rs_config_quantisation(model->config);
    if (target->request->dtype == RS_F8_E4M3 && !rs_format_can(target->format, RS_HOLDS_FP8))
        return rs_fail(err, RS_EUSAGE, "--dtype fp8 is not for format %s; give --to " RS_CANONICAL,
                       target->format->name);
    if (quantised && !(target->request->dtype == RS_F8_E4M3 && rs_same(method, "fp8")))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s is quantised (%s), as its %s tensor '%s' shows, and --dtype can "
                       "dequantise only block fp8 and MXFP4; without --dtype its tensors are "
                       "carried as they are",
                       target->source->path, method ? method : "no config says how",
                       rs_dtype_name(quantised->slots[RS_WEIGHT].dtype), quantised->name);
    RS_EACH (param, model->params)
        if (param->slots[RS_WEIGHT].dtype == RS_F64 && rs_param_is_trained(param) &&
            !target->is_weights_only)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "'%s' is trained in fp64, and --dtype casts no optimizer state; give "
                           "--weights-only too",
                           param->name);
    return RS_OK;
}

static rs_status cast_weights(rs_plan *target, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_dtype dtype = target->request->dtype;
    const char *first_kept = NULL;
    size_t cast = 0;
    size_t kept = 0;
    bool *needs_fp32;
    RS_TRY(check_castable(target, err));
    if (dtype == RS_F8_E4M3) /* which is no cast, and follows the layout */
        return RS_OK;
    RS_TRY(find_fp32(&needs_fp32, &metadata->model, dtype, scratch, err));
    RS_EACH (param, metadata->model.params) {
        rs_dtype own = param->slots[RS_WEIGHT].dtype;
        bool is_kept = needs_fp32[param - metadata->model.params.items] && dtype != RS_F32 &&
                       (own == RS_F32 || own == RS_F64);
        cast += cast_weight(param, is_kept ? RS_F32 : dtype) && !is_kept;
        if (is_kept && kept++ == 0)
            first_kept = param->name;
    }
    if (cast > 0)
        RS_TRY(rs_note(&target->report.notes, err,
                       "%zu weight(s) are cast to %s, from their masters where they have one", cast,
                       rs_dtype_name(dtype)));
    if (kept == 0)
        return RS_OK;
    return rs_note(&target->report.notes, err,
                   "%zu tensor(s) that the model keeps in fp32 stay so, such as '%s'", kept,
                   first_kept);
}

rs_status rs_plan_slots(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(rs_model_copy(&metadata->model, &target->source->model, metadata->arena, err));
    metadata->run = target->source->run;
    if (target->request->dtype != RS_NO_DTYPE)
        RS_TRY_IN_SCRATCH(scratch, cast_weights(target, &scratch, err));
    if (!target->is_weights_only)
        return RS_OK;

    if (rs_metadata_was_trained(target->source))
        RS_TRY(rs_note(&target->report.notes, err,
                       "dropped the optimizer state, the schedule and the step"));
    if (!rs_request_drops(target->request, RS_EMA))
        RS_TRY(rs_note_ema_left(target->source, &target->report.notes, err));
    RS_EACH (param, metadata->model.params)
        for (int slot = RS_MASTER; slot < RS_MAX_SLOTS; slot++)
            param->slots[slot] = (rs_slot){0};
    rs_run_state_init(&metadata->run);
    return RS_OK;
}
