#include "engine/fingerprint.h"

#include "engine/masters.h"

#include <stdatomic.h>

typedef struct slot_stats {
    _Atomic uint64_t hash;
    _Atomic uint64_t not_finite;
    _Atomic uint64_t negative;
} slot_stats;

typedef struct param_stats {
    slot_stats of[RS_MAX_SLOTS];
    _Atomic uint64_t unrounded; /* weights that are not their masters, rounded to nearest */
    _Atomic uint64_t strays;    /* those that no other rounding explains */
} param_stats;

typedef struct value_scan {
    const rs_metadata *metadata;
    const rs_model *as;
    param_stats *params;
} value_scan;

static bool is_made_from_master(const rs_param *param, int slot) {
    return slot == RS_WEIGHT && rs_param_has(param, RS_MASTER) &&
           param->slots[RS_WEIGHT].origin == param->slots[RS_MASTER].origin;
}

static void count_values(value_scan *scan, const rs_tile_part *part) {
    const rs_param *param = &scan->as->params.items[part->param];
    uint64_t width = rs_shape_cols(rs_slot_shape(param, part->slot));
    rs_position position = {.first = part->rect.row * width + part->rect.col, .width = width};
    rs_value_stats stats = rs_matrix_value_stats(&part->values);
    slot_stats *of = scan->params[part->param].of;
    of[part->slot].not_finite += stats.not_finite;
    of[part->slot].negative += stats.negative;
    for (int slot = 0; slot < scan->as->slot_count; slot++)
        if (rs_param_has_tensor(param, slot) && param->slots[slot].origin == part->slot &&
            !is_made_from_master(param, slot))
            of[slot].hash += rs_matrix_hash(&part->values, position, param->slots[slot].dtype);
}

static rs_status scan_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    value_scan *scan = state;
    const rs_model *model = &scan->metadata->model;
    ptrdiff_t shift;
    RS_EACH (part, *tile)
        count_values(scan, part);
    RS_TRY(rs_tile_load_weights(&shift, scan->metadata, tile, thread, err));
    RS_EACH (part, *tile) {
        rs_matrix master = part->values;
        master.data -= shift;
        master.dtype = model->params.items[part->param].slots[RS_MASTER].dtype;
        count_values(scan, part);
        uint64_t unrounded = rs_matrix_compare(&part->values, &master).count;
        scan->params[part->param].unrounded += unrounded;
        if (unrounded > 0)
            scan->params[part->param].strays += rs_count_stray_weights(&part->values, &master);
    }
    return RS_OK;
}

/* ---- The fingerprint. Users store it, so its definition must not change. ---- */

/* `sum` is that of rs_mix(rs_mix(index) + bits) over the slot's elements, without spare rows. The
 * fingerprint is the sum of these hashes modulo 2^64, so no cut or order changes it. It leaves out
 * what formats store differently for equal state, such as beta powers and the step. */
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
static uint64_t hash_param(const rs_model *model, const rs_param *param,
                           const param_stats *counted) {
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
        RS_EACH_EXTENT (extent, stored_box->extents) {
            if (extent->file != previous)
                rs_error_append(err, "%s %s", joint, metadata->files.items[extent->file]->path);
            joint = ",";
            previous = extent->file;
        }
    }
    return rs_tolerate(findings, RS_ECORRUPT, err);
}

static rs_status report_bad_values(rs_faults *findings, const value_scan *scan, size_t param,
                                   rs_error *err) {
    const param_stats *counted = &scan->params[param];
    for (int slot = 0; slot < scan->metadata->model.slot_count; slot++) {
        /* A buffer may be a mask of infinities. */
        bool may_be_mask = scan->metadata->model.params.items[param].is_opaque &&
                           !rs_param_is_trained(&scan->metadata->model.params.items[param]);
        RS_TRY(report(findings, scan->metadata, param, slot,
                      may_be_mask ? 0 : counted->of[slot].not_finite, "are NaN or infinite", err));
    }
    RS_TRY(report(findings, scan->metadata, param, RS_MOMENT2, counted->of[RS_MOMENT2].negative,
                  "are negative", err));
    return report(findings, scan->metadata, param, RS_WEIGHT, counted->strays,
                  "are not what their masters round to", err);
}

static rs_status compute_fingerprint(uint64_t *fingerprint, rs_faults *findings,
                                     const rs_metadata *metadata, const rs_model *as,
                                     rs_read_policy policy, const rs_resources *resources,
                                     rs_arena *arena, rs_error *err) {
    const rs_model *model = &metadata->model;
    value_scan scan = {.metadata = metadata, .as = as};
    rs_pass pass = {.source = metadata,
                    .policy = policy,
                    .needs_second_tile = true,
                    .checks_everything = true,
                    .visit = scan_tile,
                    .second_load = rs_second_load_of_weights,
                    .state = &scan};
    RS_NEW(scan.params, model->params.count, arena, err);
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
        *fingerprint += hash_param(as, &as->params.items[index], &scan.params[index]);
        if (findings)
            RS_TRY(report_bad_values(findings, &scan, index, err));
    }
    return RS_OK;
}

rs_status rs_fingerprint(uint64_t *fingerprint, rs_faults *findings, const rs_metadata *metadata,
                         const rs_model *as, rs_read_policy policy, const rs_resources *resources,
                         rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, compute_fingerprint(fingerprint, findings, metadata, as, policy,
                                                 resources, &arena, err));
    return RS_OK;
}
