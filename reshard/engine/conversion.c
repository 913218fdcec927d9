/* Planning a conversion. output.c writes it. */
#include "engine/conversion.h"

#include "layout/adapters.h"
#include "settle.h"

/* One stored tensor has one type, and one set of scalars, for all the parameters in it. */
static rs_status check_fusable(const rs_catalog *catalog, rs_error *err) {
    const rs_model *model = &catalog->model;
    RS_EACH (view, catalog->layout.views) {
        const rs_param *first = rs_view_param(view, model);
        RS_EACH (block, view->blocks) {
            const rs_param *param = &model->params.items[block->param];
            for (int slot = 0; slot < model->slot_count; slot++)
                if (param->slots[slot].dtype != first->slots[slot].dtype ||
                    param->slots[slot].bits != first->slots[slot].bits)
                    return rs_fail(err, RS_EUSAGE,
                                   "'%s' and '%s' differ in their %s, so they cannot be fused into "
                                   "'%s'; use --fuse none where the format allows it, or else "
                                   "freeze both or neither",
                                   first->name, param->name, model->slot_names[slot], view->name);
        }
    }
    return RS_OK;
}

static rs_status check_adapters(rs_conversion *c, rs_error *err) {
    const rs_model *model = &c->source->model;
    bool omits_base = rs_model_omits_base(model);
    if (omits_base && !c->format->holds_adapters_alone)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s holds LoRA adapters without their base model, which format %s cannot "
                       "express; use paddle, native, safetensors or hdf5",
                       c->source->path, c->format->name);
    if (!rs_model_has_adapters(model))
        return RS_OK;
    return rs_note(&c->target.catalog, err, "LoRA adapters are not folded into the weights: %s",
                   omits_base ? "the source has no base model, and the job loads that by itself"
                              : "they stay tensors of their own, which a plain model ignores");
}

static rs_status note_spare_rows(rs_catalog *catalog, rs_error *err) {
    RS_EACH (param, catalog->model.params) {
        uint64_t reach = 0;
        if (param->spare_rows == 0)
            continue;
        RS_EACH (view, catalog->layout.views)
            RS_EACH (block, view->blocks)
                if (&catalog->model.params.items[block->param] == param && block->rect.rows > 0)
                    reach = rs_max(reach, block->rect.row + block->rect.rows);
        if (reach < rs_param_held_rows(param))
            RS_TRY(rs_note(catalog, err,
                           "dropped %" PRIu64 " spare row(s) of '%s' beyond row %" PRIu64,
                           rs_param_held_rows(param) - reach, param->name, reach));
    }
    return RS_OK;
}

static bool is_placed(const rs_catalog *target, size_t param, int slot) {
    uint64_t elements = 0;
    rs_pieces pieces = rs_catalog_pieces(target, param, slot);
    RS_EACH (piece, pieces)
        elements += piece->is_copy ? 0 : rs_rect_area(piece->block->rect);
    return elements >= rs_shape_elements(&target->model.params.items[param].shape);
}

/* The last guard against rules or a writer that leave something out. Only a weight may be left
 * to its master. */
static rs_status check_placed(const rs_catalog *target, size_t index, rs_error *err) {
    const rs_param *param = &target->model.params.items[index];
    for (int slot = 0; slot < target->model.slot_count; slot++)
        if (rs_param_has_tensor(param, slot) && !is_placed(target, index, slot) &&
            !(slot == RS_WEIGHT && rs_param_has(param, RS_MASTER)))
            return rs_fail(err, RS_EUNSUPPORTED, "format %s has no place for all of the %s of '%s'",
                           target->format, target->model.slot_names[slot], param->name);
    return RS_OK;
}

static bool has_copies(const rs_catalog *source, size_t param, int slot) {
    rs_pieces pieces = rs_catalog_pieces(source, param, slot);
    RS_EACH (piece, pieces)
        if (piece->is_copy)
            return !source->trusts_replicas;
    return false;
}

/* One task for each slot of the source that the target takes values from. A weight that the target
 * leaves to its master is still read if it has copies: a difference shows files that do not belong
 * together. */
static rs_status add_tasks(rs_conversion *c, size_t index, rs_error *err) {
    const rs_catalog *target = &c->target.catalog;
    const rs_param *param = &target->model.params.items[index];
    bool is_wanted[RS_MAX_SLOTS] = {false};
    for (int slot = 0; slot < target->model.slot_count; slot++) {
        int origin = param->slots[slot].origin;
        bool is_stored = rs_catalog_pieces(target, index, slot).count > 0;
        if (!rs_param_has_tensor(param, slot) || is_wanted[origin] ||
            !(is_stored || has_copies(c->source, index, origin)))
            continue;
        is_wanted[origin] = true;
        rs_task task = rs_whole_task(&target->model, index, origin);
        task.rect.rows = rs_param_held_rows(param);
        task.other_slot = slot;
        RS_PUSH(c->tasks, task, target->arena, err);
    }
    return RS_OK;
}

static void count_bytes(rs_conversion *c) {
    const rs_catalog *source = c->source;
    RS_EACH (draft, c->target.drafts)
        c->bytes_written += rs_draft_size(*draft);
    RS_EACH (task, c->tasks) {
        rs_pieces pieces = rs_catalog_pieces(source, task->param, task->slot);
        size_t size =
            rs_dtype_size(source->model.params.items[task->param].slots[task->slot].dtype);
        RS_EACH (piece, pieces) {
            if (piece->is_copy && source->trusts_replicas)
                continue;
            uint64_t copies = 1;
            RS_EACH (extent, piece->extents)
                copies += extent->is_copy && extent->begin == 0 && !source->trusts_replicas;
            c->bytes_read += copies * rs_rect_area(piece->block->rect) * size;
        }
    }
}

rs_status rs_conversion_plan(rs_conversion *c, rs_arena *arena, rs_error *err) {
    rs_target *target = &c->target;
    rs_request *request;
    RS_NEW(request, 1, arena, err);
    *request = *c->request;
    request->is_weights_only |= c->format->is_weights_only;
    *target = (rs_target){
        .source = c->source,
        .pattern = c->like ? c->like : c->source,
        .request = request,
        .resume_with = {.arena = arena},
    };
    rs_catalog *catalog = &target->catalog;
    rs_catalog_init(catalog, arena);
    catalog->path = c->destination;
    catalog->format = c->format->name;
    if (c->request->compresses && !c->format->encoder)
        return rs_fail(err, RS_EUSAGE, "--compress does not apply to format %s", c->format->name);
    RS_TRY(check_adapters(c, err));
    RS_TRY(rs_settle_slots(target, err));
    RS_TRY(rs_settle_like(target, err));
    RS_TRY(rs_settle_layout(target, c->format, err));
    RS_TRY(check_fusable(catalog, err));
    RS_TRY(c->format->draft(target, err));
    RS_TRY(note_spare_rows(catalog, err));
    RS_TRY(rs_text_check(&target->resume_with, err));
    RS_TRY(rs_catalog_index(catalog, err));
    for (size_t param = 0; param < catalog->model.params.count; param++) {
        RS_TRY(check_placed(catalog, param, err));
        RS_TRY(add_tasks(c, param, err));
    }
    count_bytes(c);
    return RS_OK;
}
