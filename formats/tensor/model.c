#include "tensor/model.h"

static const char *const standard_slots[RS_STANDARD_SLOTS] = {
    "weight", "master", "moment1", "moment2", "beta1_pow", "beta2_pow",
};

bool rs_param_is_trained(const rs_param *param) {
    for (int slot = RS_MASTER; slot < RS_MAX_SLOTS; slot++)
        if (rs_param_has(param, slot) && !param->slots[slot].is_average)
            return true;
    return false;
}

int rs_param_master_slot(const rs_param *param) {
    if (rs_param_has(param, RS_MASTER))
        return RS_MASTER;
    return param->slots[RS_WEIGHT].dtype == RS_F32 ? RS_WEIGHT : -1;
}

void rs_model_init(rs_model *model) {
    *model = (rs_model){.slot_count = RS_STANDARD_SLOTS};
    memcpy((void *)model->slot_names, (const void *)standard_slots, sizeof standard_slots);
}

static rs_status claim_name(rs_model *model, const char *name, size_t index, rs_arena *arena,
                            rs_error *err) {
    if (rs_map_get(&model->by_name, name) != RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "two parameters are called '%s'", name);
    return rs_map_put(&model->by_name, name, index, arena, err);
}

rs_status rs_model_add(size_t *index, rs_model *model, const char *name, const rs_shape *shape,
                       rs_arena *arena, rs_error *err) {
    *index = model->params.count;
    RS_TRY(claim_name(model, name, *index, arena, err));
    RS_PUSH(model->params, ((rs_param){.name = name, .shape = *shape}), arena, err);
    return RS_OK;
}

rs_status rs_model_alias(rs_model *model, size_t index, const char *alias, rs_arena *arena,
                         rs_error *err) {
    RS_TRY(claim_name(model, alias, index, arena, err));
    RS_PUSH(model->params.items[index].aliases, alias, arena, err);
    return RS_OK;
}

int rs_model_find_slot(const rs_model *model, const char *name) {
    for (int slot = 0; slot < model->slot_count; slot++)
        if (rs_same(model->slot_names[slot], name))
            return slot;
    return -1;
}

rs_status rs_model_slot(int *slot, rs_model *model, const char *name, rs_arena *arena,
                        rs_error *err) {
    *slot = rs_model_find_slot(model, name);
    if (*slot >= 0)
        return RS_OK;
    if (model->slot_count == RS_MAX_SLOTS)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "'%s' is one kind of state too many: the limit is %d for a parameter", name,
                       RS_MAX_SLOTS);
    *slot = model->slot_count++;
    return rs_arena_printf(&model->slot_names[*slot], arena, err, "%s", name);
}

bool rs_model_is_trained(const rs_model *model) {
    RS_EACH (param, model->params)
        if (rs_param_is_trained(param))
            return true;
    return false;
}

rs_status rs_model_copy(rs_model *out, const rs_model *model, rs_arena *arena, rs_error *err) {
    *out = *model;
    out->params.capacity = model->params.count;
    RS_NEW(out->params.items, model->params.count, arena, err);
    for (size_t i = 0; i < model->params.count; i++)
        out->params.items[i] = model->params.items[i];
    return RS_OK;
}

bool rs_slot_is_scalar(int slot, const rs_shape *stored, const rs_shape *whole) {
    if (slot < RS_STANDARD_SLOTS)
        return slot == RS_BETA1_POW || slot == RS_BETA2_POW;
    return stored->ndim <= 1 && rs_shape_elements(stored) == 1 &&
           (rs_shape_elements(whole) != 1 || (stored->ndim == 0 && whole->ndim > 0));
}

static rs_slot beta_power(int slot, float beta, int64_t step) {
    float power = beta;
    for (int64_t i = 0; i < step && power * beta != power; i++)
        power *= beta;
    rs_slot result = {.dtype = RS_F32, .origin = slot, .is_scalar = true};
    memcpy(&result.bits, &power, sizeof power);
    return result;
}

size_t rs_model_make_beta_powers(rs_model *model, int64_t step, double beta1, double beta2) {
    rs_slot first = beta_power(RS_BETA1_POW, (float)beta1, step);
    rs_slot second = beta_power(RS_BETA2_POW, (float)beta2, step);
    size_t made = 0;
    RS_EACH (param, model->params) {
        if (!rs_param_has(param, RS_MOMENT2) || rs_param_has(param, RS_BETA1_POW))
            continue;
        param->slots[RS_BETA1_POW] = first;
        param->slots[RS_BETA2_POW] = second;
        made++;
    }
    return made;
}

bool rs_model_unties(const rs_model *model, const char *name) {
    return rs_json_has_string(rs_json_get(model->config, RS_UNTIED_WEIGHTS), name);
}

rs_dtype rs_main_dtype(const rs_model *model) {
    uint64_t elements[RS_DTYPE_COUNT] = {0};
    rs_dtype most = RS_F32;
    RS_EACH (param, model->params) {
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        elements[dtype] += dtype == RS_NO_DTYPE ? 0 : rs_shape_elements(&param->shape);
        most = elements[dtype] > elements[most] ? dtype : most;
    }
    return most;
}

rs_status rs_model_check_same(const rs_model *model, const rs_model *found, rs_error *err) {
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
