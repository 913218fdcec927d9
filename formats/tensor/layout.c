#include "tensor/layout.h"

#include "family/adapters.h"

#define SETTING(name)                                                                              \
    { #name, offsetof(rs_variant, name) }

static const struct {
    const char *name;
    size_t offset;
} settings[] = {
    SETTING(fuse_qkv),      SETTING(fuse_ffn),     SETTING(sequence_parallel), SETTING(is_paddle2),
    SETTING(local_experts), SETTING(omits_frozen), SETTING(custom_names),
};

void rs_variant_to_json(rs_json_writer *json, const char *key, const rs_variant *variant) {
    rs_json_begin_object(json, key);
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        rs_json_put_bool(json, settings[i].name, *((const bool *)variant + settings[i].offset));
    rs_json_end_object(json);
}

rs_variant rs_variant_from_json(const json_object *json) {
    rs_variant variant = {0};
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        *((bool *)&variant + settings[i].offset) =
            rs_json_is_true(rs_json_get(json, settings[i].name));
    return variant;
}

static size_t first_view_from(const rs_layout *layout, int cell_index) {
    size_t low = 0;
    size_t high = layout->views.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (rs_cell_index(&layout->topology, layout->views.items[middle].cell) < cell_index)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

rs_span rs_layout_cell(const rs_layout *layout, rs_cell cell) {
    int index = rs_cell_index(&layout->topology, cell);
    return (rs_span){first_view_from(layout, index), first_view_from(layout, index + 1)};
}

static size_t first_share_from(const rs_layout *layout, size_t view) {
    size_t low = 0;
    size_t high = layout->shares.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (layout->shares.items[middle].view < view)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

rs_span rs_layout_shares(const rs_layout *layout, size_t view) {
    return (rs_span){first_share_from(layout, view), first_share_from(layout, view + 1)};
}

size_t rs_layout_in_bucket_order(const rs_layout *layout, rs_span cell, size_t position) {
    const rs_view *first = &layout->views.items[cell.begin];
    if (!layout->topology.overlap || cell.end - cell.begin < 2 || first[0].chunk <= first[1].chunk)
        return position;
    return position + 1 < cell.end ? position + 1 : cell.begin;
}

const rs_view *rs_layout_original(const rs_layout *layout, const rs_view *alias) {
    rs_span cell = rs_layout_cell(layout, alias->cell);
    for (size_t i = cell.begin; i < cell.end; i++) {
        const rs_view *view = &layout->views.items[i];
        if (!view->is_alias && view->blocks.items[0].param == alias->blocks.items[0].param)
            return view;
    }
    return alias;
}

const rs_view *rs_layout_dense_original(const rs_layout *layout, const rs_view *view) {
    if (view->cell.ep == 0)
        return NULL;
    rs_span first = rs_layout_cell(layout, (rs_cell){view->cell.tp, view->cell.pp, 0});
    size_t position = view - layout->views.items - rs_layout_cell(layout, view->cell).begin;
    if (position >= first.end - first.begin)
        return NULL;
    const rs_view *twin = &layout->views.items[first.begin + position];
    return twin->blocks.items[0].param == view->blocks.items[0].param ? twin : NULL;
}

rs_status rs_view_whole(rs_view *out, const char *name, const rs_model *model, size_t param,
                        rs_arena *arena, rs_error *err) {
    const rs_shape *shape = &model->params.items[param].shape;
    rs_block whole = {.param = param, .rect = {0, 0, rs_shape_rows(shape), rs_shape_cols(shape)}};
    *out = (rs_view){.name = name, .shape = *shape};
    RS_PUSH(out->blocks, whole, arena, err);
    return RS_OK;
}

rs_status rs_view_part(rs_view *out, const rs_view *view, rs_rect rect, bool is_column_major,
                       rs_arena *arena, rs_error *err) {
    rs_rect size = is_column_major ? rs_rect_transposed(rect) : rect;
    *out = *view;
    out->shape = (rs_shape){2, {size.rows, size.cols}};
    out->is_transposed = view->is_transposed != is_column_major;
    memset(&out->blocks, 0, sizeof out->blocks);
    RS_EACH (block, view->blocks) {
        rs_rect met = rs_rect_overlap(rs_block_stored(view, block, block->rect), rect);
        if (rs_rect_area(met) == 0)
            continue;
        rs_rect held = {met.row - block->stored_row, met.col - block->stored_col, met.rows,
                        met.cols};
        rs_rect place = {met.row - rect.row, met.col - rect.col, met.rows, met.cols};
        held = view->is_transposed ? rs_rect_transposed(held) : held;
        place = is_column_major ? rs_rect_transposed(place) : place;
        held.row += block->rect.row;
        held.col += block->rect.col;
        RS_PUSH(out->blocks, ((rs_block){block->param, held, place.row, place.col}), arena, err);
    }
    return RS_OK;
}

rs_status rs_check_cast(const rs_matrix *values, rs_dtype to, const rs_view *view,
                        const rs_model *model, rs_error *err) {
    if (model->allows_overflow || !rs_matrix_overflows(values, to))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "'%s' has values beyond the range of %s, which would become infinite; %s",
                   view->name, rs_dtype_name(to),
                   to == RS_F16 ? "give --dtype bf16 or fp32" : "leave out --dtype");
}

static rs_status copy_block(rs_view *view, rs_block block, const rs_model *model,
                            const rs_model *pattern_model, rs_arena *arena, rs_error *err) {
    const rs_param *theirs = &pattern_model->params.items[block.param];
    block.param = rs_map_get(&model->by_name, theirs->name);
    const rs_param *ours = &model->params.items[block.param];
    rs_rect held = {0, 0, rs_param_held_rows(ours), rs_shape_cols(&ours->shape)};
    block.rect = rs_rect_overlap(block.rect, held);
    RS_PUSH(view->blocks, block, arena, err);
    return RS_OK;
}

rs_status rs_layout_copy_views(rs_layout *layout, const rs_model *model, const rs_layout *pattern,
                               const rs_model *pattern_model, rs_arena *arena, rs_error *err) {
    RS_EACH (original, pattern->views) {
        rs_view view = *original;
        if (layout->variant.sequence_parallel != pattern->variant.sequence_parallel ||
            layout->variant.is_paddle2 != pattern->variant.is_paddle2)
            view.static_name = NULL;
        memset(&view.blocks, 0, sizeof view.blocks);
        RS_EACH (block, original->blocks)
            RS_TRY(copy_block(&view, *block, model, pattern_model, arena, err));
        RS_PUSH(layout->views, view, arena, err);
    }
    layout->framework = pattern->framework;
    layout->dialect = pattern->dialect;
    return RS_OK;
}
