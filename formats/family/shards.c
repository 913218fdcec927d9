/* Cutting recipes into the shards of each tensor-parallel rank, pipeline stage and expert rank. */
#include "family/adapters.h"

/* The first count of a recipe that `tp` does not divide, or 0. */
static uint64_t indivisible_count(const rs_recipe *recipe, const rs_model *model, int tp) {
    for (int i = 0; i < recipe->part_count && recipe->split >= 0; i++) {
        uint64_t dim = model->params.items[recipe->parts[i]].shape.dims[recipe->split];
        if (recipe->units[i] % tp != 0)
            return recipe->units[i];
        if (dim % tp != 0)
            return dim;
    }
    bool cuts_groups = recipe->split == 0 && recipe->groups > 1;
    return cuts_groups && recipe->groups % tp != 0 ? recipe->groups : 0;
}

static rs_status check_divisible(const rs_recipe *recipe, const rs_model *model, int tp,
                                 rs_error *err) {
    uint64_t count = indivisible_count(recipe, model, tp);
    if (count == 0 || recipe->indivisible != RS_REFUSE)
        return RS_OK;
    const rs_param *first = &model->params.items[recipe->parts[0]];
    bool is_heads = count != first->shape.dims[recipe->split];
    return rs_fail(err, RS_EUSAGE, "tp %d does not divide the %" PRIu64 " %s of '%s'", tp, count,
                   is_heads ? "heads" : "features", recipe->name);
}

/* One rank's part of one axis. */
typedef struct cut {
    uint64_t rank;
    uint64_t ranks;
} cut;

/* Adds a box for each part of each group that the rank holds, and sets the shard's shape. */
static rs_status add_boxes(rs_shard *shard, const rs_recipe *recipe, const rs_model *model,
                           cut rows, cut cols, uint64_t padded_rows, rs_arena *arena,
                           rs_error *err) {
    uint64_t groups = rs_max(recipe->groups / rows.ranks, 1);
    uint64_t stored_rows = 0;
    for (uint64_t group = 0; group < groups; group++) {
        for (int i = 0; i < recipe->part_count; i++) {
            const rs_param *param = &model->params.items[recipe->parts[i]];
            uint64_t all_rows = padded_rows ? padded_rows : rs_shape_rows(&param->shape);
            uint64_t height = all_rows / rows.ranks / groups;
            uint64_t width = rs_shape_cols(&param->shape) / cols.ranks;
            rs_rect rect = {.row = (rows.rank * groups + group) * height,
                            .col = cols.rank * width,
                            .rows = height,
                            .cols = width};
            rs_rect held = {.rows = rs_param_held_rows(param),
                            .cols = rs_shape_cols(&param->shape)};
            rs_box box = {.param = recipe->parts[i], .rect = rs_rect_overlap(rect, held)};
            *(shard->is_transposed ? &box.stored_col : &box.stored_row) = stored_rows;
            RS_PUSH(shard->boxes, box, arena, err);
            stored_rows += height;
        }
    }
    shard->shape.dims[0] = stored_rows;
    shard->shape.dims[1] /= cols.ranks;
    if (shard->is_transposed)
        shard->shape = (rs_shape){.ndim = 2, .dims = {shard->shape.dims[1], shard->shape.dims[0]}};
    return RS_OK;
}

rs_status rs_recipe_shard(rs_shard *out, const rs_recipe *recipe, const rs_model *model,
                          int tp_rank, int tp, uint64_t padded_rows, rs_arena *arena,
                          rs_error *err) {
    const rs_shape *shape = &model->params.items[recipe->parts[0]].shape;
    bool divides = padded_rows != 0 || indivisible_count(recipe, model, tp) == 0;
    if (!divides)
        RS_TRY(check_divisible(recipe, model, tp, err));
    if (!divides && recipe->indivisible == RS_PAD)
        padded_rows = rs_round_up(rs_shape_rows(shape), tp);
    *out = (rs_shard){
        .name = recipe->name,
        .shape = *shape,
        .is_transposed = recipe->is_transposed,
        .is_split = tp > 1 && recipe->split >= 0 && (divides || recipe->indivisible == RS_PAD),
    };
    cut cuts[2] = {{.ranks = 1}, {.ranks = 1}};
    if (out->is_split)
        cuts[recipe->split] = (cut){.rank = tp_rank, .ranks = tp};
    return add_boxes(out, recipe, model, cuts[0], cuts[1], padded_rows, arena, err);
}

rs_status rs_layout_check(const rs_layout *layout, const rs_model *model, rs_arena *arena,
                          rs_error *err) {
    const rs_topology *topology = &layout->topology;
    const rs_recipes *recipes = rs_layout_recipes(layout);
    size_t *holders; /* (parameters): how many recipes store each */
    RS_NEW(holders, model->params.count, arena, err);
    RS_EACH (recipe, recipes->list)
        for (int i = 0; i < recipe->part_count; i++)
            holders[recipe->parts[i]]++;
    RS_TRY(rs_adapters_check_held(holders, model, layout, err));
    RS_EACH (param, model->params)
        if (holders[param - model->params.items] == 0 && !param->is_opaque && !param->is_dropped)
            return rs_fail(err, RS_EUSAGE, "dialect \"%s\" of %s has no tensor that holds '%s'",
                           layout->dialect, model->family->name, param->name);

    RS_TRY(rs_check_stages(topology, recipes->layers, err));
    if (topology->ep > 1 && (recipes->experts == 0 || recipes->experts % topology->ep != 0))
        return rs_fail(err, RS_EUSAGE, "ep %d does not divide the model's %d experts", topology->ep,
                       recipes->experts);
    RS_EACH (recipe, recipes->list)
        RS_TRY(check_divisible(recipe, model, topology->tp, err));
    return RS_OK;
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
            (omits_base && rs_param_is_absent(&model->params.items[recipe->parts[0]])) ||
            (is_expert && recipe->expert / experts_each != cell.ep))
            continue;
        const rs_param *param = &model->params.items[recipe->parts[0]];
        bool stays_padded = layout->keeps_spare_rows && param->spare_rows > 0 &&
                            rs_param_held_rows(param) % topology->tp == 0;
        rs_shard shard;
        RS_TRY(rs_recipe_shard(&shard, recipe, model, cell.tp, topology->tp,
                               stays_padded ? rs_param_held_rows(param) : 0, arena, err));
        shard.cell = cell;
        shard.chunk = chunk;
        if (is_expert && layout->variant.local_experts)
            shard.name = (recipe - (size_t)cell.ep * experts_each * recipe->per_expert)->name;
        RS_PUSH(layout->shards, shard, arena, err);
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
