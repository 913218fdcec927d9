#include "engine/fingerprint.h"

#include "engine/masters.h"

#include <stdatomic.h>

typedef struct tally {
    _Atomic uint64_t hash;
    _Atomic uint64_t not_finite;
    _Atomic uint64_t negative;
} tally;

typedef struct tallies {
    tally of[RS_MAX_SLOTS];
    _Atomic uint64_t unrounded; /* weights that are not their masters, rounded to nearest */
    _Atomic uint64_t strays;    /* those that no other rounding explains */
} tallies;

typedef struct value_scan {
    const rs_metadata *metadata;
    const rs_model *as;
    tallies *params;
} value_scan;

static bool is_made_from_master(const rs_param *param, int slot) {
    return slot == RS_WEIGHT && rs_param_has(param, RS_MASTER) &&
           param->slots[RS_WEIGHT].origin == param->slots[RS_MASTER].origin;
}

static void count_patch(value_scan *e, const rs_tile_part *patch) {
    const rs_param *param = &e->as->params.items[patch->param];
    uint64_t width = rs_shape_cols(&param->shape);
    rs_position position = {patch->rect.row * width + patch->rect.col, width};
    rs_value_stats value_stats = rs_matrix_value_stats(&patch->values);
    tally *of = e->params[patch->param].of;
    of[patch->slot].not_finite += value_stats.not_finite;
    of[patch->slot].negative += value_stats.negative;
    for (int slot = 0; slot < e->as->slot_count; slot++)
        if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == patch->slot &&
            !is_made_from_master(param, slot))
            of[slot].hash += rs_matrix_hash(&patch->values, position, param->slots[slot].dtype);
}

static rs_status scan_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    value_scan *e = state;
    const rs_model *model = &e->metadata->model;
    ptrdiff_t shift;
    RS_EACH (patch, *tile)
        count_patch(e, patch);
    RS_TRY(rs_tile_load_weights(&shift, e->metadata, tile, thread, err));
    RS_EACH (patch, *tile) {
        rs_matrix master = patch->values;
        master.data -= shift;
        master.dtype = model->params.items[patch->param].slots[RS_MASTER].dtype;
        count_patch(e, patch);
        uint64_t unrounded = rs_matrix_compare(&patch->values, &master).count;
        e->params[patch->param].unrounded += unrounded;
        if (unrounded > 0)
            e->params[patch->param].strays += rs_count_stray_weights(&patch->values, &master);
    }
    return RS_OK;
}

/* ---- The fingerprint. Users store it, so its definition, in docs/architecture.md, is fixed. ----
 */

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
static uint64_t hash_param(const rs_model *model, const rs_param *param, const tallies *counted) {
    uint64_t hash = 0;
    if (rs_shape_elements(&param->shape) == 0) /* which has no state, stored or not */
        return hash_slot(param, model->slot_names[RS_WEIGHT], RS_NO_DTYPE, 0);
    for (int slot = 0; slot < model->slot_count; slot++) {
        const rs_slot *held = &param->slots[slot];
        bool is_redundant =
            is_made_from_master(param, slot) ||
            (slot == RS_WEIGHT && rs_weight_follows_master(param) && counted->unrounded == 0);
        if (!rs_param_has(param, slot) || is_redundant || slot == RS_BETA1_POW ||
            slot == RS_BETA2_POW)
            continue;
        int role = slot == rs_param_master_slot(param) ? RS_MASTER : slot;
        hash += hash_slot(param, model->slot_names[role], held->dtype,
                          held->is_scalar ? held->bits : counted->of[slot].hash);
    }
    return hash;
}

/* ---- Values. ---- */

static rs_status report(rs_faults *findings, const rs_metadata *metadata, size_t param, int slot,
                        uint64_t count, const char *what, rs_error *err) {
    if (count == 0)
        return RS_OK;
    rs_error_set(err, RS_ECORRUPT, "%s of '%s': %" PRIu64 " value(s) %s",
                 metadata->model.slot_names[slot], metadata->model.params.items[param].name, count,
                 what);
    const char *joint = "; it is stored in";
    uint32_t previous = UINT32_MAX;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(metadata, param, slot);
    RS_EACH (stored_box, stored_boxes) {
        RS_EACH (extent, stored_box->extents) {
            if (extent->file != previous)
                rs_error_append(err, "%s %s", joint, metadata->files.items[extent->file]->path);
            joint = ",";
            previous = extent->file;
        }
    }
    return rs_tolerate(findings, RS_ECORRUPT, err);
}

static rs_status judge(rs_faults *findings, const value_scan *e, size_t param, rs_error *err) {
    const tallies *counted = &e->params[param];
    for (int slot = 0; slot < e->metadata->model.slot_count; slot++) {
        /* A buffer may be a mask of infinities. */
        bool may_be_mask = e->metadata->model.params.items[param].is_opaque &&
                           !rs_param_is_trained(&e->metadata->model.params.items[param]);
        RS_TRY(report(findings, e->metadata, param, slot,
                      may_be_mask ? 0 : counted->of[slot].not_finite, "are NaN or infinite", err));
    }
    RS_TRY(report(findings, e->metadata, param, RS_MOMENT2, counted->of[RS_MOMENT2].negative,
                  "are negative", err));
    return report(findings, e->metadata, param, RS_WEIGHT, counted->strays,
                  "are not what their masters round to", err);
}

static rs_status scan(uint64_t *fingerprint, rs_faults *findings, const rs_metadata *metadata,
                      const rs_model *as, const rs_resources *resources, rs_arena *arena,
                      rs_error *err) {
    const rs_model *model = &metadata->model;
    value_scan e = {.metadata = metadata, .as = as};
    rs_pass pass = {metadata, .needs_second_tile = true, .checks_everything = true,
                    .visit = scan_tile, .state = &e};
    RS_NEW(e.params, model->params.count, arena, err);
    for (size_t index = 0; index < model->params.count; index++) {
        const rs_param *param = &model->params.items[index];
        for (int slot = rs_weight_follows_master(param) ? RS_MASTER : RS_WEIGHT;
             slot < model->slot_count; slot++)
            if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == slot)
                RS_PUSH(pass.regions, rs_whole_region(model, index, slot), arena, err);
    }
    RS_TRY(rs_pass_run(&pass, resources, err));
    *fingerprint = 0;
    for (size_t index = 0; index < model->params.count; index++) {
        *fingerprint += hash_param(as, &as->params.items[index], &e.params[index]);
        if (findings)
            RS_TRY(judge(findings, &e, index, err));
    }
    return RS_OK;
}

rs_status rs_fingerprint(uint64_t *fingerprint, rs_faults *findings, const rs_metadata *metadata,
                         const rs_model *as, const rs_resources *resources, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, scan(fingerprint, findings, metadata, as, resources, &arena, err));
    return RS_OK;
}
