/* The parameters and shards in a native checkpoint's reshard.json. Format version 1 calls a
 * shard a "view" and a box a "block", and so do the messages about it. */
#include "native.h"

#include "family/family.h"

/* A gap follows these, in a box that has one. */
#define BOX_FIELDS 7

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

static void put_shard(rs_json_writer *json, const rs_metadata *metadata, const rs_shard *shard,
                      bool has_dropped) {
    const rs_layout *layout = &metadata->layout;
    rs_json_begin_object(json, NULL);
    rs_json_put_string(json, "name", shard->name);
    if (shard->runtime_name)
        rs_json_put_string(json, "static_name", shard->runtime_name);
    rs_json_put_integer(json, "cell", rs_cell_index(&layout->topology, shard->cell));
    rs_json_put_integer(json, "chunk", shard->chunk);
    rs_json_put_shape(json, "shape", &shard->shape);
    if (shard->value_offset != 0)
        rs_json_put_real(json, "offset", shard->value_offset);
    if (shard->width)
        rs_json_put_integer(json, "width", (int64_t)shard->width);
    if (shard->is_transposed)
        rs_json_put_bool(json, "transposed", true);
    if (shard->is_split)
        rs_json_put_bool(json, "split", true);
    if (shard->is_alias)
        rs_json_put_bool(json, "alias", true);
    if (rs_layout_repeats_dense(layout, shard))
        rs_json_put_bool(json, "replica", true);
    rs_span flat_ranges = rs_layout_flat_ranges(layout, shard - layout->shards.items);
    if (flat_ranges.end - flat_ranges.begin == 1)
        rs_json_put_integer(json, "owner", layout->flat_ranges.items[flat_ranges.begin].rank);
    rs_json_begin_array(json, "blocks");
    RS_EACH (box, shard->boxes) {
        uint64_t fields[] = {listed_position(&metadata->model, box->param, has_dropped),
                             box->rect.row,
                             box->rect.col,
                             box->rect.rows,
                             box->rect.cols,
                             box->stored_row,
                             box->stored_col,
                             box->gap};
        put_numbers(json, NULL, fields, BOX_FIELDS + (box->gap > 0));
    }
    rs_json_end_array(json);
    rs_json_end_object(json);
}

static void put_slot_shapes(rs_json_writer *json, const rs_model *model) {
    static const rs_shape scalar = {.ndim = 1, .dims = {1}};
    bool is_needed = model->slot_count > RS_STANDARD_SLOTS;
    RS_EACH (param, model->params)
        is_needed |= rs_slot_is_reduced(param, RS_MOMENT2);
    if (!is_needed)
        return;
    rs_json_begin_object(json, RS_NATIVE_SLOT_SHAPES);
    RS_EACH (param, model->params) {
        size_t count = 0;
        for (int slot = RS_MOMENT2; slot < model->slot_count; slot++) {
            const rs_slot *held = &param->slots[slot];
            if (slot == RS_BETA1_POW || slot == RS_BETA2_POW || !(held->shape || held->is_scalar))
                continue;
            if (count++ == 0)
                rs_json_begin_object(json, param->name);
            rs_json_put_shape(json, model->slot_names[slot], held->shape ? held->shape : &scalar);
        }
        if (count > 0)
            rs_json_end_object(json);
    }
    rs_json_end_object(json);
}

void rs_native_describe(rs_json_writer *json, const rs_metadata *metadata) {
    rs_json_put_string(json, "framework", metadata->layout.framework);
    rs_json_put_string(json, "dialect", metadata->layout.dialect);
    if (metadata->model.is_base_model)
        rs_json_put_bool(json, "base_model", true);
    rs_json_begin_array(json, "slots");
    for (int slot = 0; slot < metadata->model.slot_count; slot++)
        rs_json_put_string(json, NULL, metadata->model.slot_names[slot]);
    rs_json_end_array(json);
    rs_json_begin_object(json, "parameters");
    bool has_dropped = false;
    RS_EACH (param, metadata->model.params) {
        has_dropped |= param->is_dropped;
        if (!param->is_dropped)
            put_param(json, param);
    }
    rs_json_end_object(json);
    put_slot_shapes(json, &metadata->model);
    rs_json_begin_array(json, "views");
    RS_EACH (shard, metadata->layout.shards)
        put_shard(json, metadata, shard, has_dropped);
    rs_json_end_array(json);
}

static rs_status read_slots(rs_metadata *metadata, const json_object *names, rs_error *err) {
    for (size_t i = 0; rs_json_string(rs_json_at(names, i)); i++) {
        int slot;
        const char *name = rs_json_string(rs_json_at(names, i));
        RS_TRY(rs_model_slot(&slot, &metadata->model, name, metadata->arena, err));
    }
    return RS_OK;
}

static rs_status read_param(rs_metadata *metadata, const char *name, const json_object *json,
                            rs_error *err) {
    rs_model *model = &metadata->model;
    rs_shape shape;
    size_t index;
    if (!rs_json_shape(&shape, rs_json_get(json, "shape")))
        return rs_fail(err, RS_ECORRUPT, "'%s' has no valid shape", name);
    RS_TRY(rs_model_add(&index, model, name, &shape, metadata->arena, err));
    model->params.items[index].is_opaque = rs_json_is_true(rs_json_get(json, "opaque"));
    const json_object *aliases = rs_json_get(json, "aliases");
    for (size_t i = 0; rs_json_string(rs_json_at(aliases, i)); i++)
        RS_TRY(rs_model_alias(model, index, rs_json_string(rs_json_at(aliases, i)), metadata->arena,
                              err));
    return RS_OK;
}

/* Rows past a parameter's shape are its spare rows. */
static rs_status read_box(rs_metadata *metadata, rs_shard *shard, const json_object *json,
                          rs_error *err) {
    int64_t fields[BOX_FIELDS + 1] = {0};
    for (size_t i = 0; i < BOX_FIELDS + (rs_json_length(json) > BOX_FIELDS); i++)
        if (!rs_json_integer(&fields[i], rs_json_at(json, i)) ||
            (uint64_t)fields[i] > RS_MAX_ELEMENTS)
            return rs_fail(err, RS_ECORRUPT, "a block is not a list of %d sizes", BOX_FIELDS);
    rs_box box = {
        .param = fields[0],
        .rect = {.row = fields[1], .col = fields[2], .rows = fields[3], .cols = fields[4]},
        .stored_row = fields[5],
        .stored_col = fields[6],
        .gap = fields[7],
    };
    if (box.param >= metadata->model.params.count)
        return rs_fail(err, RS_ECORRUPT, "a block names no parameter");
    rs_param *param = &metadata->model.params.items[box.param];
    rs_rect stored = rs_box_stored(shard, &box, box.rect);
    rs_shape reach = {0};
    if (box.gap > RS_MAX_ELEMENTS / rs_max(box.rect.rows, 1) ||
        !rs_shape_push(&reach, box.rect.row + box.rect.rows) ||
        !rs_shape_push(&reach, rs_shape_cols(&param->shape)) ||
        box.rect.col + box.rect.cols > reach.dims[1] ||
        stored.row + stored.rows > rs_shard_rows(shard) ||
        stored.col + stored.cols > rs_shard_cols(shard))
        return rs_fail(err, RS_ECORRUPT, "a block lies outside the tensor, or outside '%s'",
                       param->name);
    if (box.rect.rows > 0 && reach.dims[0] > rs_param_held_rows(param))
        param->spare_rows = reach.dims[0] - rs_shape_rows(&param->shape);
    RS_PUSH(shard->boxes, box, metadata->arena, err);
    return RS_OK;
}

static rs_status read_shard(rs_metadata *metadata, const json_object *json, uint64_t *cell,
                            rs_error *err) {
    const rs_topology *topology = &metadata->layout.topology;
    rs_shard shard = {
        .name = rs_json_string(rs_json_get(json, "name")),
        .runtime_name = rs_json_string(rs_json_get(json, "static_name")),
        .value_offset = (float)json_object_get_double(rs_json_get(json, "offset")),
        .is_transposed = rs_json_is_true(rs_json_get(json, "transposed")),
        .is_split = rs_json_is_true(rs_json_get(json, "split")),
        .is_alias = rs_json_is_true(rs_json_get(json, "alias")),
    };
    const json_object *boxes = rs_json_get(json, "blocks");
    uint64_t previous_cell = *cell;
    uint64_t chunk;
    RS_TRY(rs_json_size(cell, json, "cell", rs_cell_count(topology) - 1, err));
    RS_TRY(rs_json_size(&chunk, json, "chunk", topology->pp * topology->vpp - 1, err));
    if (!shard.name || !rs_json_shape(&shard.shape, rs_json_get(json, "shape")) ||
        rs_json_length(boxes) == 0 || *cell < previous_cell)
        return rs_fail(err, RS_ECORRUPT, "it lacks a name, a shape or blocks, or is out of order");
    uint64_t width = rs_shape_cols(&shard.shape);
    if (rs_json_get(json, "width"))
        RS_TRY(rs_json_size(&width, json, "width", RS_MAX_ELEMENTS, err));
    if (!rs_shard_reshape(&shard, &shard.shape, width))
        return rs_fail(err, RS_ECORRUPT, "its width is not that of its last axes");
    /* Version 1 has a view for each slice of a stack, which no job stores like that. */
    metadata->layout.is_reference &= !rs_ends_with(shard.name, "]") || !metadata->model.family;
    shard.cell = rs_cell_at(topology, (int)*cell);
    shard.chunk = (int)chunk;
    for (size_t i = 0; i < rs_json_length(boxes); i++)
        RS_TRY(read_box(metadata, &shard, rs_json_at(boxes, i), err));
    RS_PUSH(metadata->layout.shards, shard, metadata->arena, err);
    return RS_OK;
}

rs_status rs_native_read_description(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const json_object *manifest = source->manifest;
    rs_layout *layout = &metadata->layout;
    layout->framework = rs_json_string(rs_json_get(manifest, "framework"));
    layout->dialect = rs_json_string(rs_json_get(manifest, "dialect"));
    layout->is_reference = true;
    if (!layout->framework)
        return rs_fail(err, RS_ECORRUPT, "it has no \"framework\"");
    if (!layout->dialect)
        metadata->model.family = NULL; /* the family did not fit when this was written */
    metadata->model.is_base_model = rs_json_is_true(rs_json_get(manifest, "base_model"));
    RS_TRY(read_slots(metadata, rs_json_get(manifest, "slots"), err));
    RS_JSON_EACH (param, rs_json_get(manifest, "parameters"))
        RS_TRY(read_param(metadata, param.key, param.value, err));
    const json_object *shards = rs_json_get(manifest, "views");
    uint64_t cell = 0;
    for (size_t i = 0; i < rs_json_length(shards); i++)
        if (read_shard(metadata, rs_json_at(shards, i), &cell, err) != RS_OK)
            return rs_wrap(err, "view %zu", i);
    /* The description has no mark for buffers; the framework tells them by their runtime names. */
    for (const rs_format *const *format = source->formats; *format; format++)
        RS_EACH (shard, layout->shards)
            if (shard->runtime_name && (*format)->set_runtime_name)
                (*format)->set_runtime_name(shard, shard->runtime_name);
    return RS_OK;
}
