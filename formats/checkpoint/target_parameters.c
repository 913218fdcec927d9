#include "checkpoint/target_parameters.h"

#include "family/family.h"

#define NESTED ".base_layer"

static bool is_targeted(const json_object *config, const char *name) {
    const json_object *targets = rs_json_get(config, "target_parameters");
    for (size_t i = 0; i < rs_json_length(targets); i++) {
        const char *target = rs_json_string(rs_json_at(targets, i));
        if (target && rs_ends_with(name, target) &&
            (rs_same(name, target) || name[strlen(name) - strlen(target) - 1] == '.'))
            return true;
    }
    return false;
}

rs_status rs_target_parameters_list(rs_target_parameters *out, const json_object *config,
                                    const rs_model *base, rs_arena *arena, rs_error *err) {
    const json_object *targets = rs_json_get(config, "target_parameters");
    *out = (rs_target_parameters){.config = config};
    if (targets && !json_object_is_type(targets, json_type_array))
        return rs_fail(err, RS_EUSAGE, "the adapters' \"target_parameters\" is not a list");
    if (rs_json_length(targets) == 0)
        return RS_OK;
    rs_layout live = {.topology = rs_single_rank, .framework = RS_CANONICAL};
    live.dialect = base->family ? rs_family_live_dialect(base->family, NULL) : NULL;
    if (!live.dialect)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the adapters' config sets \"target_parameters\", which needs rules for the "
                       "base's model type");
    RS_TRY(rs_layout_make_recipes(&live, base, arena, err));
    RS_EACH (recipe, rs_layout_recipes(&live)->list) {
        rs_shard shard;
        if (recipe->adapter || !is_targeted(config, recipe->name))
            continue;
        RS_TRY(rs_recipe_shard(&shard, recipe, base, 0, 1, 0, arena, err));
        bool is_plain = (shard.shape.ndim == 2 || shard.shape.ndim == 3) &&
                        rs_shard_cols(&shard) == shard.shape.dims[shard.shape.ndim - 1];
        RS_EACH (box, shard.boxes) {
            const rs_param *param = &base->params.items[box->param];
            is_plain &= param->shape.ndim == 2 && param->aliases.count == 0 &&
                        rs_rect_area(box->rect) == rs_shape_elements(&param->shape);
        }
        if (!is_plain)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "\"target_parameters\" names '%s', which is neither an untied matrix "
                           "nor a stack of matrices",
                           recipe->name);
        RS_PUSH(out->shards, shard, arena, err);
    }
    return RS_OK;
}

static bool fits(const rs_shard *shard, uint64_t rows, uint64_t cols) {
    return rows == shard->shape.dims[shard->shape.ndim - 2] && cols == rs_shard_cols(shard);
}

static rs_status check_shapes(rs_target_parameters *targets, const rs_shard *shard,
                              const rs_shape *a, const rs_shape *b, rs_error *err) {
    bool is_stack = shard->shape.ndim == 3;
    bool along_rows = fits(shard, rs_shape_rows(b), rs_shape_cols(a));
    bool along_cols = is_stack && fits(shard, rs_shape_cols(a), rs_shape_rows(b));
    uint64_t ranks = rs_shape_rows(a); /* of all experts */
    if (!(along_rows || along_cols) || a->ndim != 2 || b->ndim != 2 || ranks != rs_shape_cols(b) ||
        ranks == 0 || ranks % rs_target_experts(shard) != 0)
        return rs_fail(err, RS_EUSAGE,
                       "the base's '%s' has shape %s, but its adapter has B %s and A %s",
                       shard->name, rs_shape_label(&shard->shape).text, rs_shape_label(b).text,
                       rs_shape_label(a).text);
    targets->has_b_along_rows |= is_stack && !along_cols;
    targets->has_b_along_cols |= is_stack && !along_rows;
    return RS_OK;
}

rs_status rs_target_parameters_find(const rs_shard **out, rs_target_parameters *targets,
                                    const char *layer, const rs_shape *a, const rs_shape *b,
                                    rs_arena *arena, rs_error *err) {
    const char *module = layer;
    const char *weight;
    size_t depth = 0;
    for (; rs_ends_with(module, NESTED); depth++)
        RS_TRY(rs_arena_printf(&module, arena, err, "%.*s", (int)(strlen(module) - strlen(NESTED)),
                               module));
    size_t later = 0;
    *out = NULL;
    for (size_t i = targets->shards.count; i-- > 0 && !*out;) {
        const rs_shard *shard = &targets->shards.items[i];
        if (rs_starts_with(shard->name, module) &&
            strrchr(shard->name, '.') == shard->name + strlen(module) && later++ == depth)
            *out = shard;
    }
    if (*out)
        return check_shapes(targets, *out, a, b, err);
    RS_TRY(rs_arena_printf(&weight, arena, err, "%s.weight", module));
    if (depth > 0 || is_targeted(targets->config, weight))
        return rs_fail(err, RS_EUSAGE,
                       "the adapter '%s' is of no tensor that both \"target_parameters\" and the "
                       "base's rules name",
                       layer);
    return RS_OK;
}

rs_status rs_target_parameters_place(rs_derivation *sum, const rs_target_parameters *targets,
                                     const rs_shard *shard, const rs_box *box, rs_arena *arena,
                                     rs_error *err) {
    uint64_t rows = shard->shape.dims[shard->shape.ndim - 2];
    bool is_stack = shard->shape.ndim == 3;
    bool along_cols = rs_shape_rows(&rs_input_param(&sum->inputs[RS_MERGE_B])->shape) != rows;
    if (is_stack && rows == rs_shard_cols(shard)) {
        along_cols = targets->has_b_along_cols;
        if (targets->has_b_along_rows == targets->has_b_along_cols)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "the matrices of '%s' are square, and no other adapter shows which way "
                           "round its adapter's product goes",
                           shard->name);
    }
    rs_product_part *part;
    RS_NEW(part, 1, arena, err);
    *part = (rs_product_part){
        .experts = rs_target_experts(shard),
        .expert = box->stored_row / rows,
        .first_row = shard->is_transposed ? box->stored_col : box->stored_row % rows,
        .first_col = shard->is_transposed ? box->stored_row % rows : box->stored_col,
        .row_step = box->gap + 1};
    sum->operation = &rs_merge_parameter_operation;
    sum->product_part = part;
    sum->transposes_product = along_cols != shard->is_transposed;
    return RS_OK;
}
