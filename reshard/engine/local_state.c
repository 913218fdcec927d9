#include "engine/local_state.h"

/* Adds the flat range as up to three rectangles. */
static rs_status add_regions(rs_regions *regions, const rs_local_range *range, rs_region region,
                             rs_arena *arena, rs_error *err) {
    uint64_t width = range->rect.cols;
    uint64_t end = rs_min(range->first + range->count, rs_rect_area(range->rect));
    for (uint64_t at = range->first; at < end; at += rs_rect_area(region.rect)) {
        region.rect = rs_rect_of_range(at, end, width);
        region.rect.row += range->rect.row;
        region.rect.col += range->rect.col;
        RS_PUSH(*regions, region, arena, err);
    }
    return RS_OK;
}

/* Where a rectangle of such a region lies in the rank's memory. */
static rs_matrix part_in_memory(const rs_local_state *local, size_t param, int slot, rs_rect rect) {
    const rs_local_range *range = &local->params[param];
    rs_dtype dtype = local->model->params.items[param].slots[slot].dtype;
    uint64_t width = range->rect.cols;
    uint64_t at =
        (rect.row - range->rect.row) * width + (rect.col - range->rect.col) - range->first;
    char *data = range->values[slot] + at * rs_dtype_size(dtype);
    return (rs_matrix){.data = data,
                       .dtype = dtype,
                       .rows = rect.rows,
                       .cols = rect.cols,
                       .row_stride = width,
                       .col_stride = 1};
}

rs_status rs_local_state_check(const rs_model *model, const rs_model *found, rs_error *err) {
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

/* The stored slot that gives one of ours its values, or -1. */
static int origin_of(const rs_param *param, int slot, const rs_param *stored) {
    bool has_master = rs_param_has_tensor(stored, RS_MASTER);
    if (slot == RS_MASTER && !has_master)
        slot = RS_WEIGHT;
    else if (slot == RS_WEIGHT && has_master &&
             param->slots[slot].dtype != stored->slots[slot].dtype)
        slot = RS_MASTER;
    return slot < RS_STANDARD_SLOTS && rs_param_has_tensor(stored, slot)
               ? stored->slots[slot].origin
               : -1;
}

typedef struct load_context {
    const rs_local_state *local;
    const rs_model *found;
} load_context;

static rs_status copy_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    const load_context *load = state;
    const rs_local_state *local = load->local;
    (void)thread;
    (void)err;
    RS_EACH (part, *tile) {
        size_t index = part->region->other_param;
        const rs_param *param = &local->model->params.items[index];
        const rs_param *stored = &load->found->params.items[part->param];
        for (int slot = 0; slot < local->model->slot_count; slot++) {
            if (!local->params[index].values[slot] || origin_of(param, slot, stored) != part->slot)
                continue;
            rs_matrix in_memory = part_in_memory(local, index, slot, part->rect);
            rs_matrix_copy(&in_memory, &part->values);
        }
    }
    return RS_OK;
}

/* Each stored slot is read once, however many of ours it fills. */
static rs_status add_loading_regions(rs_pass *pass, const rs_local_state *local, size_t index,
                                     rs_arena *arena, rs_error *err) {
    const rs_model *found = &pass->source->model;
    const rs_param *param = &local->model->params.items[index];
    rs_region region = {.param = rs_map_get(&found->by_name, param->name), .other_param = index};
    const rs_param *stored = &found->params.items[region.param];
    bool is_read[RS_MAX_SLOTS] = {false};
    for (int slot = 0; slot < local->model->slot_count; slot++) {
        if (!local->params[index].values[slot])
            continue;
        region.slot = origin_of(param, slot, stored);
        if (region.slot < 0)
            return rs_fail(err, RS_EUSAGE, "%s has no %s of '%s'", pass->source->path,
                           local->model->slot_names[slot], param->name);
        if (!rs_dtype_is_castable(stored->slots[region.slot].dtype))
            return rs_fail(err, RS_EUNSUPPORTED, "%s: cannot train '%s', whose %s is %s",
                           pass->source->path, stored->name, found->slot_names[region.slot],
                           rs_dtype_name(stored->slots[region.slot].dtype));
        if (!is_read[region.slot])
            RS_TRY(add_regions(&pass->regions, &local->params[index], region, arena, err));
        is_read[region.slot] = true;
    }
    return RS_OK;
}

static rs_status load(rs_pass *pass, const rs_local_state *local, const rs_resources *resources,
                      rs_arena *scratch, rs_error *err) {
    for (size_t index = 0; index < local->model->params.count; index++)
        RS_TRY(add_loading_regions(pass, local, index, scratch, err));
    return rs_pass_run(pass, resources, err);
}

rs_status rs_local_state_load(uint64_t *bytes_read, const rs_local_state *local,
                              const rs_metadata *source, const rs_resources *resources,
                              rs_error *err) {
    load_context state = {.local = local, .found = &source->model};
    rs_pass pass = {.source = source, .visit = copy_tile, .state = &state};
    RS_TRY_IN_SCRATCH(scratch, load(&pass, local, resources, &scratch, err));
    *bytes_read = pass.bytes_read;
    return RS_OK;
}
