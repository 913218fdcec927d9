/* Users store fingerprints, so this definition cannot change. docs/architecture.md states it. */
#include "engine/fingerprint.h"

#include <stdatomic.h>

typedef struct sums {
    _Atomic uint64_t of[RS_MAX_SLOTS];
    _Atomic uint64_t of_rounded_master;
} sums;

typedef struct hasher {
    const rs_model *model;
    sums *params;
} hasher;

static bool can_round_master(const rs_param *param) {
    return rs_dtype_is_castable(param->slots[RS_MASTER].dtype) &&
           rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype);
}

static rs_status hash_tile(void *state, rs_tile *tile, rs_worker *worker, rs_error *err) {
    (void)worker;
    (void)err;
    hasher *h = state;
    RS_EACH (patch, *tile) {
        const rs_param *param = &h->model->params.items[patch->param];
        sums *sum = &h->params[patch->param];
        uint64_t width = rs_shape_cols(&param->shape);
        rs_position position = {patch->rect.row * width + patch->rect.col, width};
        sum->of[patch->slot] += rs_matrix_hash(&patch->values, position, patch->values.dtype);
        if (patch->slot == RS_MASTER && can_round_master(param))
            sum->of_rounded_master +=
                rs_matrix_hash(&patch->values, position, param->slots[RS_WEIGHT].dtype);
    }
    return RS_OK;
}

static uint64_t hash_slot(const rs_param *param, const char *slot_name, rs_dtype dtype,
                          uint64_t sum) {
    uint64_t hash = rs_mix(rs_hash_name(param->name));
    hash = rs_mix(hash + rs_hash_name(slot_name));
    hash = rs_mix(hash + rs_hash_name(rs_dtype_name(dtype)));
    for (int axis = 0; axis < param->shape.ndim; axis++)
        hash = rs_mix(hash + param->shape.dims[axis]);
    return rs_mix(hash + sum);
}

/* A weight that is its rounded master adds nothing, and an fp32 weight counts as a master, so that
 * it does not matter which of the two a format stores. */
static uint64_t hash_param(const rs_model *model, const rs_param *param, const sums *sum) {
    uint64_t hash = 0;
    for (int slot = 0; slot < model->slot_count; slot++) {
        const rs_slot *held = &param->slots[slot];
        bool is_redundant = slot == RS_WEIGHT && can_round_master(param) &&
                            (held->origin == RS_MASTER || sum->of[slot] == sum->of_rounded_master);
        if (!rs_param_has(param, slot) || is_redundant || slot == RS_BETA1_POW ||
            slot == RS_BETA2_POW)
            continue;
        int role = slot == rs_param_master_slot(param) ? RS_MASTER : slot;
        hash += hash_slot(param, model->slot_names[role], held->dtype,
                          held->is_scalar ? held->bits : sum->of[slot]);
    }
    return hash;
}

static rs_status compute(uint64_t *out, const rs_catalog *catalog, const rs_resources *resources,
                         rs_arena *arena, rs_error *err) {
    const rs_model *model = &catalog->model;
    hasher h = {.model = model};
    rs_pass pass = {catalog, .checks_everything = true, .visit = hash_tile, .state = &h};
    RS_NEW(h.params, model->params.count, arena, err);
    for (size_t index = 0; index < model->params.count; index++) {
        const rs_param *param = &model->params.items[index];
        for (int slot = 0; slot < model->slot_count; slot++)
            if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == slot)
                RS_PUSH(pass.tasks, rs_whole_task(model, index, slot), arena, err);
    }
    RS_TRY(rs_pass_run(&pass, resources, err));
    *out = 0;
    for (size_t index = 0; index < model->params.count; index++)
        *out += hash_param(model, &model->params.items[index], &h.params[index]);
    return RS_OK;
}

rs_status rs_fingerprint(uint64_t *out, const rs_catalog *catalog, const rs_resources *resources,
                         rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, compute(out, catalog, resources, &arena, err));
    return RS_OK;
}
