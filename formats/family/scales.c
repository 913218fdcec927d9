#include "family/scales.h"

#include "family/model_class.h"

#include <stdio.h>

/* The config's block size along one axis, or 0 if it gives none. */
static uint64_t block_side(const rs_model *model, size_t axis) {
    const json_object *sizes =
        rs_json_get(rs_json_get(model->config, "quantization_config"), "weight_block_size");
    int64_t side = 0;
    bool is_given = json_object_is_type(sizes, json_type_array) &&
                    rs_json_integer(&side, json_object_array_get_idx(sizes, axis));
    return is_given && side > 0 ? (uint64_t)side : 0;
}

static bool is_block_fp8(const rs_model *model) {
    return rs_same(rs_config_quantisation(model->config), "fp8") && block_side(model, 0) > 0 &&
           block_side(model, 1) > 0;
}

/* One element, unless the model is in block fp8. */
static rs_grain block_of(const rs_model *model) {
    return (rs_grain){.rows = rs_max(block_side(model, 0), 1),
                      .cols = rs_max(block_side(model, 1), 1)};
}

/* Along one axis: whether a box starts between blocks, in its parameter and in its shard, and ends
 * there too or at the end of both. */
static bool is_aligned(uint64_t first, uint64_t count, uint64_t size, uint64_t stored_first,
                       uint64_t stored_size, uint64_t block) {
    return first % block == 0 && stored_first % block == 0 &&
           (count % block == 0 || (first + count == size && stored_first + count == stored_size));
}

static rs_status check_shard(const rs_shard *shard, const rs_model *model, rs_error *err) {
    rs_grain block = block_of(model);
    const rs_shape *stored = &shard->shape;
    RS_EACH (box, shard->boxes) {
        const rs_param *param = &model->params.items[box->param];
        const rs_rect *rect = &box->rect;
        if (param->scales == 0 || shard->is_transposed || box->gap > 0 || stored->ndim < 2 ||
            rs_shard_cols(shard) != stored->dims[stored->ndim - 1] || param->spare_rows > 0 ||
            (stored->ndim > 2 && stored->dims[stored->ndim - 2] % block.rows != 0) ||
            !is_aligned(rect->row, rect->rows, rs_shape_rows(&param->shape), box->stored_row,
                        rs_shard_rows(shard), block.rows) ||
            !is_aligned(rect->col, rect->cols, rs_shape_cols(&param->shape), box->stored_col,
                        rs_shard_cols(shard), block.cols))
            return rs_fail(
                err, RS_EUSAGE,
                "'%s' of shape %s would cut or join '%s' inside its fp8 blocks of %" PRIu64
                " x %" PRIu64 ", unless --dtype bf16 dequantises it",
                shard->name, rs_shape_label(stored).text, param->name, block.rows, block.cols);
    }
    return RS_OK;
}

static bool has_scales(const rs_shard *shard, const rs_model *model) {
    RS_EACH (box, shard->boxes)
        if (model->params.items[box->param].scales != 0)
            return true;
    return false;
}

static rs_status check_recipe(const rs_recipe *recipe, const rs_model *model, int tp,
                              rs_arena *scratch, rs_error *err) {
    for (int rank = 0; rank < tp; rank++) {
        rs_shard shard;
        RS_TRY(rs_recipe_shard(&shard, recipe, model, rank, tp, 0, scratch, err));
        if (has_scales(&shard, model))
            RS_TRY(check_shard(&shard, model, err));
    }
    return RS_OK;
}

rs_status rs_layout_check_blocks(const rs_layout *layout, const rs_model *model, rs_error *err) {
    if (!is_block_fp8(model))
        return RS_OK;
    RS_EACH (recipe, rs_layout_recipes(layout)->list)
        RS_TRY_IN_SCRATCH(scratch, check_recipe(recipe, model, layout->topology.tp, &scratch, err));
    return RS_OK;
}

static rs_shape in_blocks(rs_shape shape, rs_grain block) {
    shape.dims[shape.ndim - 2] = rs_divide_up(shape.dims[shape.ndim - 2], block.rows);
    shape.dims[shape.ndim - 1] = rs_divide_up(shape.dims[shape.ndim - 1], block.cols);
    return shape;
}

rs_status rs_layout_add_scales(rs_layout *layout, const rs_model *model, rs_arena *arena,
                               rs_error *err) {
    const rs_shard *codes = &layout->shards.items[layout->shards.count - 1];
    if (!has_scales(codes, model))
        return RS_OK;
    RS_TRY(check_shard(codes, model, err));
    rs_grain block = block_of(model);
    rs_shard scales = *codes;
    scales.shape = in_blocks(codes->shape, block);
    scales.width = rs_divide_up(codes->width, block.cols);
    memset(&scales.boxes, 0, sizeof scales.boxes);
    RS_TRY(rs_arena_printf(&scales.name, arena, err, "%s" RS_SCALES_ENDING, codes->name));
    RS_EACH (box, codes->boxes) {
        rs_box scaled = {.param = model->params.items[box->param].scales,
                         .rect = {.row = box->rect.row / block.rows,
                                  .col = box->rect.col / block.cols,
                                  .rows = rs_divide_up(box->rect.rows, block.rows),
                                  .cols = rs_divide_up(box->rect.cols, block.cols)},
                         .stored_row = box->stored_row / block.rows,
                         .stored_col = box->stored_col / block.cols};
        RS_PUSH(scales.boxes, scaled, arena, err);
    }
    RS_PUSH(layout->shards, scales, arena, err);
    return RS_OK;
}

/* ---- Binding. ---- */

static rs_status add_companions(rs_model *model, const rs_shard *shard, rs_arena *arena,
                                rs_error *err) {
    RS_EACH (box, shard->boxes) {
        const rs_param *param = &model->params.items[box->param];
        const char *name;
        size_t index;
        if (param->scales != 0)
            continue;
        if (param->is_opaque || param->shape.ndim != 2 || param->aliases.count > 0)
            return rs_fail(err, RS_EUSAGE, "'%s' is no matrix of the family", param->name);
        rs_shape shape = in_blocks(param->shape, block_of(model));
        RS_TRY(rs_arena_printf(&name, arena, err, "%s" RS_SCALES_ENDING, param->name));
        RS_TRY(rs_model_add(&index, model, name, &shape, arena, err));
        model->params.items[index].is_scales = true;
        model->params.items[box->param].scales = index;
    }
    return RS_OK;
}

void rs_model_link_scales(rs_model *model) {
    if (!is_block_fp8(model))
        return;
    RS_EACH (scales, model->params) {
        char name[1024];
        if (scales->is_opaque || !rs_ends_with(scales->name, RS_SCALES_ENDING))
            continue;
        snprintf(name, sizeof name, "%.*s", (int)(strlen(scales->name) - strlen(RS_SCALES_ENDING)),
                 scales->name);
        size_t codes = rs_map_get(&model->by_name, name);
        if (codes == RS_NONE || model->params.items[codes].shape.ndim != 2)
            continue;
        rs_shape shape = in_blocks(model->params.items[codes].shape, block_of(model));
        scales->is_scales = rs_shape_equal(&shape, &scales->shape);
        if (scales->is_scales)
            model->params.items[codes].scales = scales - model->params.items;
    }
}

static rs_status key_of(const char **out, const rs_stored_tensor *tensor, const char *ending,
                        rs_arena *scratch, rs_error *err) {
    return rs_arena_printf(out, scratch, err, "%d %d %d %s%s", tensor->cell.tp, tensor->cell.pp,
                           tensor->cell.ep, tensor->name, ending);
}

/* Binds all other tensors, and puts the shard of each one's scales after its own. */
static rs_status bind_both(rs_binding binding, rs_stored_tensors *stored, rs_arena *scratch,
                           rs_error *err) {
    rs_metadata *metadata = binding.metadata;
    rs_layout *layout = &metadata->layout;
    rs_stored_tensors others = {0};
    rs_map by_key = {0};
    const char *key;
    RS_EACH (tensor, *stored) {
        RS_TRY(key_of(&key, tensor, "", scratch, err));
        RS_TRY(rs_map_put(&by_key, key, tensor - stored->items, scratch, err));
        if (!rs_ends_with(tensor->name, RS_SCALES_ENDING))
            RS_PUSH(others, *tensor, scratch, err);
    }
    size_t unbound = stored->count - others.count;
    if (unbound == 0)
        return rs_fail(err, RS_EUSAGE, "there are no scales");
    RS_TRY(rs_bind(binding, &others, err));
    const rs_shard *shards = layout->shards.items;
    memset(&layout->shards, 0, sizeof layout->shards);
    RS_EACH (tensor, others) {
        RS_TRY(key_of(&key, tensor, "", scratch, err));
        stored->items[rs_map_get(&by_key, key)].shard =
            tensor->shard == RS_NONE ? RS_NONE : layout->shards.count;
        if (tensor->shard == RS_NONE)
            continue;
        RS_PUSH(layout->shards, shards[tensor->shard], metadata->arena, err);
        RS_TRY(key_of(&key, tensor, RS_SCALES_ENDING, scratch, err));
        size_t scales = rs_map_get(&by_key, key);
        if (scales == RS_NONE)
            continue;
        RS_TRY(add_companions(&metadata->model, &shards[tensor->shard], metadata->arena, err));
        RS_TRY(rs_layout_add_scales(layout, &metadata->model, metadata->arena, err));
        stored->items[scales].shard = layout->shards.count - 1;
        unbound -= rs_shape_equal(&stored->items[scales].shape,
                                  &layout->shards.items[layout->shards.count - 1].shape);
    }
    return unbound == 0 ? RS_OK : rs_fail(err, RS_EUSAGE, "some scales fit no parameter");
}

rs_status rs_bind_with_scales(bool *is_bound, rs_binding binding, rs_stored_tensors *stored,
                              rs_error *err) {
    rs_metadata *metadata = binding.metadata;
    rs_notes *notes = binding.notes;
    *is_bound = false;
    if (!metadata->model.family || metadata->model.params.count > 0 ||
        !is_block_fp8(&metadata->model))
        return RS_OK;
    rs_metadata trial = *metadata;
    rs_notes trial_notes = *notes;
    rs_arena scratch = {0};
    binding.metadata = &trial;
    binding.notes = &trial_notes;
    rs_status status = bind_both(binding, stored, &scratch, err);
    rs_arena_free(&scratch);
    if (status != RS_OK)
        return status == RS_ENOMEM ? status : RS_OK;
    *is_bound = true;
    *metadata = trial;
    *notes = trial_notes;
    return RS_OK;
}
