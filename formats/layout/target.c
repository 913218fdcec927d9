#include "layout/target.h"

#include "layout/family.h"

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

static bool has_file(const rs_target *target, const char *name) {
    RS_EACH (draft, target->drafts)
        if (rs_same((*draft)->name, name))
            return true;
    return false;
}

static rs_status carry(rs_target *target, const rs_attachment *attachment, rs_arena *scratch,
                       rs_error *err) {
    size_t file;
    RS_TRY(rs_target_add_file(&file, target, attachment->name, err));
    const char *bytes;
    RS_TRY(rs_file_read_all(&bytes, attachment->file, scratch, err));
    rs_text_append(&target->drafts.items[file]->literal, bytes, attachment->file->size);
    return RS_OK;
}

rs_status rs_target_carry_attachments(rs_target *target, rs_error *err) {
    const rs_topology *from = &target->source->layout.topology;
    const rs_topology *to = &target->catalog.layout.topology;
    bool has_same_ranks = rs_same(target->source->format, target->catalog.format) &&
                          rs_same_cells(from, to) && from->sharding == to->sharding &&
                          from->dp == to->dp;
    RS_EACH (attachment, target->source->attachments) {
        if (attachment->belonging != RS_OF_MODEL && target->request->is_weights_only)
            continue;
        if (attachment->belonging == RS_OF_RANKS && !has_same_ranks)
            RS_TRY(rs_note(&target->catalog, err,
                           "dropped %s: random states belong to the old ranks, so dropout masks "
                           "restart from the seed",
                           attachment->name));
        else if (!has_file(target, attachment->name))
            RS_TRY_IN_SCRATCH(scratch, carry(target, attachment, &scratch, err));
    }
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

/* ---- config.json ---- */

static rs_status put_padded_vocabulary(rs_json_writer *json, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, &catalog->model, &catalog->layout, catalog->arena, err));
    RS_EACH (view, catalog->layout.views) {
        size_t index = rs_map_get(&recipes.by_name, view->name);
        if (index == RS_NONE || !recipes.list.items[index].is_vocabulary)
            continue;
        uint64_t words = rs_shape_rows(&rs_view_param(view, &catalog->model)->shape);
        uint64_t rows = view->shape.dims[view->is_transposed];
        rows *= view->is_split ? catalog->layout.topology.tp : 1;
        if (rows == words)
            return RS_OK;
        rs_json_put_integer(json, "vocab_size", (int64_t)rows);
        return rs_note(catalog, err,
                       "the vocabulary of %" PRIu64 " is padded to %" PRIu64
                       " rows, as config.json "
                       "says; build the model with that vocab_size",
                       words, rows);
    }
    return RS_OK;
}

static rs_status put_dialect_changes(rs_json_writer *json, rs_target *target, rs_error *err) {
    const rs_catalog *catalog = &target->catalog;
    const json_object *dialect = rs_family_dialect(catalog->model.family, catalog->layout.dialect);
    rs_scope scope = rs_family_scope(&catalog->model, &catalog->layout, catalog->arena);
    RS_JSON_EACH (change, rs_json_get(dialect, "config")) {
        if (json_object_is_type(change.value, json_type_boolean) && !rs_json_is_true(change.value))
            rs_json_put_string(json, change.key, NULL);
        else
            RS_TRY(rs_evaluate_member(json, change.key, &scope, change.value, err));
    }
    return put_padded_vocabulary(json, target, err);
}

static rs_status collect_changes(json_object **out, rs_target *target, const char *own,
                                 rs_error *err) {
    const rs_model *model = &target->catalog.model;
    rs_text text = {.arena = target->catalog.arena};
    rs_json_writer json = {.text = &text};
    const char *dtype = rs_dtype_spell(rs_main_dtype(model), RS_SPELL_LONG);
    json_object *own_changes;
    RS_TRY(rs_json_parse(&own_changes, own, strlen(own), text.arena, err));
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "dtype", dtype);
    if (rs_json_get(model->config, "torch_dtype"))
        rs_json_put_string(&json, "torch_dtype", dtype);
    RS_JSON_EACH (change, own_changes)
        rs_json_put_value(&json, change.key, change.value);
    if (model->family)
        RS_TRY(put_dialect_changes(&json, target, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    return rs_json_parse(out, text.bytes, text.size, text.arena, err);
}

rs_status rs_target_draft_config(rs_target *target, const char *changes, rs_error *err) {
    const json_object *config = target->catalog.model.config;
    if (!config)
        return RS_OK;
    json_object *changed;
    size_t file;
    RS_TRY(collect_changes(&changed, target, changes, err));
    RS_TRY(rs_target_add_file(&file, target, "config.json", err));
    rs_json_writer json = {.text = &target->drafts.items[file]->literal, .indented_depth = 4};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, config)
        if (!json_object_object_get_ex(changed, member.key, NULL))
            rs_json_put_value(&json, member.key, member.value);
    RS_JSON_EACH (member, changed)
        if (member.value)
            rs_json_put_value(&json, member.key, member.value);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}
