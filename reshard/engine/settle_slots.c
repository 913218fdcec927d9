#include "settle.h"

/* A weight in a new type is made from the master, if there is one, so that it is rounded once. */
static bool cast_weight(rs_param *param, rs_dtype dtype) {
    rs_slot *weight = &param->slots[RS_WEIGHT];
    rs_slot *master = &param->slots[RS_MASTER];
    if (weight->dtype == dtype || !rs_dtype_is_castable(weight->dtype))
        return false;
    if (rs_dtype_is_castable(master->dtype))
        weight->origin = master->origin;
    else if (weight->dtype == RS_F32 && rs_param_is_trained(param))
        *master = *weight;
    weight->dtype = dtype;
    if (dtype == master->dtype)
        *master = (rs_slot){0};
    return true;
}

static rs_status cast_weights(rs_catalog *catalog, rs_dtype dtype, rs_error *err) {
    size_t count = 0;
    RS_EACH (param, catalog->model.params)
        count += cast_weight(param, dtype);
    if (count == 0)
        return RS_OK;
    return rs_note(catalog, err,
                   "%zu weight(s) are cast to %s, from their masters where they have one", count,
                   rs_dtype_name(dtype));
}

static rs_status drop_optimizer(rs_catalog *catalog, rs_error *err) {
    if (rs_model_is_trained(&catalog->model))
        RS_TRY(rs_note(catalog, err, "dropped the optimizer state, the schedule and the step"));
    RS_EACH (param, catalog->model.params)
        for (int slot = RS_MASTER; slot < RS_MAX_SLOTS; slot++)
            param->slots[slot] = (rs_slot){0};
    rs_run_state_init(&catalog->run);
    return RS_OK;
}

rs_status rs_settle_slots(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    RS_TRY(rs_model_copy(&catalog->model, &target->source->model, catalog->arena, err));
    catalog->run = target->source->run;
    if (target->request->dtype != RS_NO_DTYPE)
        RS_TRY(cast_weights(catalog, target->request->dtype, err));
    return target->request->is_weights_only ? drop_optimizer(catalog, err) : RS_OK;
}
