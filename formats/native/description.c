/* The parameters and views in a native checkpoint's reshard.json. */
#include "native.h"

#include "family/family.h"

#define BLOCK_FIELDS 7

static void put_param(rs_json_writer *json, const rs_param *param) {
    rs_json_begin_object(json, param->name);
    rs_json_put_shape(json, "shape", &param->shape);
    if (param->aliases.count > 0) {
        rs_json_begin_array(json, "aliases");
        RS_EACH (alias, param->aliases)
            rs_json_put_string(json, NULL, *alias);
        rs_json_end_array(json);
    }
    if (param->is_opaque)
        rs_json_put_bool(json, "opaque", true);
    rs_json_end_object(json);
}

static void put_numbers(rs_json_writer *json, const char *key, const uint64_t *numbers,
                        size_t count) {
    rs_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++)
        rs_json_put_integer(json, NULL, (int64_t)numbers[i]);
    rs_json_end_array(json);
}

/* A parameter's position among those that the description lists. */
static size_t listed_position(const rs_model *model, size_t param, bool has_dropped) {
    size_t position = param;
    for (size_t i = 0; i < param && has_dropped; i++)
        position -= model->params.items[i].is_dropped;
    return position;
}

static void put_view(rs_json_writer *json, const rs_catalog *catalog, const rs_view *view,
                     bool has_dropped) {
    const rs_layout *layout = &catalog->layout;
    rs_json_begin_object(json, NULL);
    rs_json_put_string(json, "name", view->name);
    if (view->static_name)
        rs_json_put_string(json, "static_name", view->static_name);
    rs_json_put_integer(json, "cell", rs_cell_index(&layout->topology, view->cell));
    rs_json_put_integer(json, "chunk", view->chunk);
    rs_json_put_shape(json, "shape", &view->shape);
    if (view->is_transposed)
        rs_json_put_bool(json, "transposed", true);
    if (view->is_split)
        rs_json_put_bool(json, "split", true);
    if (view->is_alias)
        rs_json_put_bool(json, "alias", true);
    rs_span shares = rs_layout_shares(layout, view - layout->views.items);
    if (shares.end - shares.begin == 1)
        rs_json_put_integer(json, "owner", layout->shares.items[shares.begin].rank);
    rs_json_begin_array(json, "blocks");
    RS_EACH (b, view->blocks) {
        uint64_t fields[BLOCK_FIELDS] = {listed_position(&catalog->model, b->param, has_dropped),
                                         b->rect.row,
                                         b->rect.col,
                                         b->rect.rows,
                                         b->rect.cols,
                                         b->stored_row,
                                         b->stored_col};
        put_numbers(json, NULL, fields, BLOCK_FIELDS);
    }
    rs_json_end_array(json);
    rs_json_end_object(json);
}

void rs_native_describe(rs_json_writer *json, const rs_catalog *catalog) {
    rs_json_put_string(json, "framework", catalog->layout.framework);
    rs_json_put_string(json, "dialect", catalog->layout.dialect);
    rs_json_begin_array(json, "slots");
    for (int slot = 0; slot < catalog->model.slot_count; slot++)
        rs_json_put_string(json, NULL, catalog->model.slot_names[slot]);
    rs_json_end_array(json);
    rs_json_begin_object(json, "parameters");
    bool has_dropped = false;
    RS_EACH (param, catalog->model.params) {
        has_dropped |= param->is_dropped;
        if (!param->is_dropped)
            put_param(json, param);
    }
    rs_json_end_object(json);
    rs_json_begin_array(json, "views");
    RS_EACH (view, catalog->layout.views)
        put_view(json, catalog, view, has_dropped);
    rs_json_end_array(json);
}

static rs_status read_slots(rs_catalog *catalog, const json_object *names, rs_error *err) {
    for (size_t i = 0; rs_json_string(rs_json_at(names, i)); i++) {
        int slot;
        const char *name = rs_json_string(rs_json_at(names, i));
        RS_TRY(rs_model_slot(&slot, &catalog->model, name, catalog->arena, err));
    }
    return RS_OK;
}

static rs_status read_param(rs_catalog *catalog, const char *name, const json_object *json,
                            rs_error *err) {
    rs_model *model = &catalog->model;
    rs_shape shape;
    size_t index;
    if (!rs_json_shape(&shape, rs_json_get(json, "shape")))
        return rs_fail(err, RS_ECORRUPT, "'%s' has no valid shape", name);
    RS_TRY(rs_model_add(&index, model, name, &shape, catalog->arena, err));
    model->params.items[index].is_opaque = rs_json_is_true(rs_json_get(json, "opaque"));
    const json_object *aliases = rs_json_get(json, "aliases");
    for (size_t i = 0; rs_json_string(rs_json_at(aliases, i)); i++)
        RS_TRY(rs_model_alias(model, index, rs_json_string(rs_json_at(aliases, i)), catalog->arena,
                              err));
    return RS_OK;
}

/* Rows past a parameter's shape are its spare rows. */
static rs_status read_block(rs_catalog *catalog, rs_view *view, const json_object *json,
                            rs_error *err) {
    int64_t fields[BLOCK_FIELDS];
    for (size_t i = 0; i < BLOCK_FIELDS; i++)
        if (!rs_json_integer(&fields[i], rs_json_at(json, i)) ||
            (uint64_t)fields[i] > RS_MAX_ELEMENTS)
            return rs_fail(err, RS_ECORRUPT, "a block is not a list of %d sizes", BLOCK_FIELDS);
    rs_block block = {
        fields[0], {fields[1], fields[2], fields[3], fields[4]}, fields[5], fields[6]};
    if (block.param >= catalog->model.params.count)
        return rs_fail(err, RS_ECORRUPT, "a block names no parameter");
    rs_param *param = &catalog->model.params.items[block.param];
    rs_rect stored = rs_block_stored(view, &block, block.rect);
    rs_shape reach = {0};
    if (!rs_shape_push(&reach, block.rect.row + block.rect.rows) ||
        !rs_shape_push(&reach, rs_shape_cols(&param->shape)) ||
        block.rect.col + block.rect.cols > reach.dims[1] ||
        stored.row + stored.rows > rs_shape_rows(&view->shape) ||
        stored.col + stored.cols > rs_shape_cols(&view->shape))
        return rs_fail(err, RS_ECORRUPT, "a block lies outside the tensor, or outside '%s'",
                       param->name);
    if (block.rect.rows > 0 && reach.dims[0] > rs_param_held_rows(param))
        param->spare_rows = reach.dims[0] - rs_shape_rows(&param->shape);
    RS_PUSH(view->blocks, block, catalog->arena, err);
    return RS_OK;
}

static rs_status read_view(rs_catalog *catalog, const json_object *json, uint64_t *cell,
                           rs_error *err) {
    const rs_topology *topology = &catalog->layout.topology;
    rs_view view = {
        .name = rs_json_string(rs_json_get(json, "name")),
        .static_name = rs_json_string(rs_json_get(json, "static_name")),
        .is_transposed = rs_json_is_true(rs_json_get(json, "transposed")),
        .is_split = rs_json_is_true(rs_json_get(json, "split")),
        .is_alias = rs_json_is_true(rs_json_get(json, "alias")),
    };
    const json_object *blocks = rs_json_get(json, "blocks");
    uint64_t previous_cell = *cell;
    uint64_t chunk;
    RS_TRY(rs_json_size(cell, json, "cell", rs_cell_count(topology) - 1, err));
    RS_TRY(rs_json_size(&chunk, json, "chunk", topology->pp * topology->vpp - 1, err));
    if (!view.name || !rs_json_shape(&view.shape, rs_json_get(json, "shape")) ||
        rs_json_length(blocks) == 0 || *cell < previous_cell)
        return rs_fail(err, RS_ECORRUPT, "it lacks a name, a shape or blocks, or is out of order");
    view.cell = rs_cell_at(topology, (int)*cell);
    view.chunk = (int)chunk;
    for (size_t i = 0; i < rs_json_length(blocks); i++)
        RS_TRY(read_block(catalog, &view, rs_json_at(blocks, i), err));
    RS_PUSH(catalog->layout.views, view, catalog->arena, err);
    return RS_OK;
}

rs_status rs_native_read_description(rs_catalog *catalog, const json_object *manifest,
                                     rs_error *err) {
    rs_layout *layout = &catalog->layout;
    layout->framework = rs_json_string(rs_json_get(manifest, "framework"));
    layout->dialect = rs_json_string(rs_json_get(manifest, "dialect"));
    layout->is_pattern = true;
    if (!layout->framework)
        return rs_fail(err, RS_ECORRUPT, "it has no \"framework\"");
    if (!layout->dialect)
        catalog->model.family = NULL; /* the family did not fit when this was written */
    RS_TRY(read_slots(catalog, rs_json_get(manifest, "slots"), err));
    RS_JSON_EACH (param, rs_json_get(manifest, "parameters"))
        RS_TRY(read_param(catalog, param.key, param.value, err));
    const json_object *views = rs_json_get(manifest, "views");
    uint64_t cell = 0;
    for (size_t i = 0; i < rs_json_length(views); i++)
        if (read_view(catalog, rs_json_at(views, i), &cell, err) != RS_OK)
            return rs_wrap(err, "view %zu", i);
    return RS_OK;
}
