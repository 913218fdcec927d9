#include "checkpoint/target.h"

rs_status rs_target_add_file(size_t *file, rs_target *target, const char *name, rs_error *err) {
    rs_arena *arena = target->catalog.arena;
    rs_draft *draft;
    RS_NEW(draft, 1, arena, err);
    draft->literal.arena = arena;
    *file = target->drafts.count;
    RS_PUSH(target->drafts, draft, arena, err);
    return rs_arena_printf(&draft->name, arena, err, "%s", name);
}

const rs_slot *rs_item_slot(const rs_target *target, const rs_item *item) {
    const rs_catalog *catalog = &target->catalog;
    return &rs_view_param(&catalog->layout.views.items[item->view], &catalog->model)
                ->slots[item->slot];
}

rs_shape rs_item_shape(const rs_target *target, const rs_item *item) {
    const rs_view *view = &target->catalog.layout.views.items[item->view];
    if (rs_item_slot(target, item)->is_scalar)
        return (rs_shape){1, {1}};
    if (!item->share || !item->share->is_flat)
        return view->shape;
    return (rs_shape){
        1, {item->is_padded ? item->share->length : rs_share_elements(item->share, view)}};
}

rs_status rs_target_place(rs_target *target, const rs_item *item, size_t file, uint64_t offset,
                          rs_error *err) {
    const rs_view *view = &target->catalog.layout.views.items[item->view];
    rs_extent extent = {
        .begin = item->share ? item->share->begin : 0,
        .count =
            item->share ? rs_share_elements(item->share, view) : rs_shape_elements(&view->shape),
        .offset = offset,
        .view = item->view,
        .file = file,
        .slot = item->slot,
    };
    if (extent.count > 0 && !rs_item_slot(target, item)->is_scalar)
        RS_PUSH(target->catalog.extents, extent, target->catalog.arena, err);
    return RS_OK;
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
