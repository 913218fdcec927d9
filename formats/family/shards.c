/* Cutting recipes into the shards of each tensor-parallel rank, pipeline stage and expert rank. */
#include "family/adapters.h"
#include "family/scales.h"

rs_status rs_layout_check_degrees(const rs_layout *layout, const rs_model *model, rs_error *err) {
    const rs_topology *topology = &layout->topology;
    const rs_recipes *recipes = rs_layout_recipes(layout);
    RS_TRY(rs_check_stages(topology, recipes->layers, err));
    if (topology->ep > 1 && (recipes->experts == 0 || recipes->experts % topology->ep != 0))
        return rs_fail(err, RS_EUSAGE, "ep %d does not divide the model's %d experts", topology->ep,
                       recipes->experts);
    RS_EACH (recipe, recipes->list)
        RS_TRY(rs_recipe_check(recipe, model, topology->tp, err));
    return rs_layout_check_blocks(layout, model, err);
}

rs_status rs_layout_check(const rs_layout *layout, const rs_model *model, rs_arena *arena,
                          rs_error *err) {
    size_t *holders; /* (parameters): how many times over the recipes store each */
    RS_NEW(holders, model->params.count, arena, err);
    RS_EACH (recipe, rs_layout_recipes(layout)->list)
        RS_EACH (part, recipe->parts)
            holders[part->param] += part->is_unused ? 0 : part->rows;
    for (size_t i = 0; i < model->params.count; i++)
        holders[i] /= rs_max(rs_shape_rows(&model->params.items[i].shape), 1);
    RS_TRY(rs_adapters_check_held(holders, model, layout, err));
    RS_EACH (param, model->params)
        if (holders[param - model->params.items] == 0 && !param->is_opaque && !param->is_dropped &&
            !param->is_scales)
            return rs_fail(err, RS_EUSAGE, "dialect \"%s\" of %s has no tensor that holds '%s'",
                           layout->dialect, model->family->name, param->name);
    return rs_layout_check_degrees(layout, model, err);
}

/* A tied weight is an alias where its cell has the original. Elsewhere it is a copy with its own
 * optimizer state, which is built before the rest of the stage. */
static void place_tied(rs_layout *layout, size_t cell_begin) {
    rs_shard *first = &layout->shards.items[cell_begin];
    rs_shard *last = &layout->shards.items[layout->shards.count - 1];
    for (const rs_shard *shard = first; shard < last; shard++)
        last->is_alias |= shard->boxes.items[0].param == last->boxes.items[0].param;
    if (last->is_alias)
        return;
    rs_shard copy = *last;
    memmove(first + 1, first, (last - first) * sizeof *first);
    *first = copy;
}

static rs_status build_cell(rs_layout *layout, rs_cell cell, const rs_recipes *recipes,
                            const rs_model *model, rs_arena *arena, rs_error *err) {
    const rs_topology *topology = &layout->topology;
    int experts_each = recipes->experts / topology->ep;
    size_t cell_begin = layout->shards.count;
    bool omits_base = rs_model_omits_base(model);
    RS_EACH (recipe, recipes->list) {
        int chunk = rs_chunk_of_item(topology, recipes->layers, recipe->item);
        bool is_expert = recipe->expert >= 0;
        if (chunk % topology->pp != cell.pp ||
            (omits_base &&
             rs_param_is_absent(&model->params.items[recipe->parts.items[0].param])) ||
            (is_expert && recipe->expert / experts_each != cell.ep))
            continue;
        const rs_param *param = &model->params.items[recipe->parts.items[0].param];
        bool stays_padded = layout->keeps_spare_rows && param->spare_rows > 0 &&
                            rs_param_held_rows(param) % topology->tp == 0;
        rs_shard shard;
        RS_TRY(rs_recipe_shard(&shard, recipe, model, cell.tp, topology->tp,
                               stays_padded ? rs_param_held_rows(param) : 0, arena, err));
        shard.cell = cell;
        shard.chunk = chunk;
        if (is_expert && layout->variant.local_experts)
            shard.name = (recipe - (size_t)cell.ep * recipe->per_rank)->name;
        RS_PUSH(layout->shards, shard, arena, err);
        RS_TRY(rs_layout_add_scales(layout, model, arena, err));
        if (recipe->is_tied)
            place_tied(layout, cell_begin);
    }
    return RS_OK;
}

rs_status rs_layout_cut(rs_layout *layout, const rs_model *model, rs_arena *arena, rs_error *err) {
    layout->framework = rs_family_framework(model->family, layout->dialect);
    for (int index = 0; index < rs_cell_count(&layout->topology); index++)
        RS_TRY(build_cell(layout, rs_cell_at(&layout->topology, index), layout->recipes, model,
                          arena, err));
    return RS_OK;
}

rs_status rs_layout_build(rs_layout *layout, const rs_model *model, rs_arena *arena,
                          rs_error *err) {
    RS_TRY(rs_layout_make_recipes(layout, model, arena, err));
    RS_TRY(rs_layout_check(layout, model, arena, err));
    return rs_layout_cut(layout, model, arena, err);
}
