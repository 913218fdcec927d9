/* The unquantised model of a source in block fp8 or MXFP4. */
#include "checkpoint/quantised.h"

#include "family/model_class.h"
#include "family/scales.h"
#include "tensor/quantise.h"

#define USUAL_GROUP 128
#define MXFP4_GROUP 32
#define BLOCKS "_blocks"

typedef struct dequantiser {
    const rs_metadata *source;
    rs_metadata *tensors; /* the source's, with floats in place of codes, and without scales */
    rs_shape *shapes;     /* (parameters): the true ones, as `tensors` has stacks as matrices */
    rs_dtype dtype;
    size_t count;
    rs_error *err;
} dequantiser;

/* The parameter whose name is that of `param` with another ending, or RS_NONE. */
static rs_status find_partner(size_t *out, const dequantiser *d, const rs_param *param,
                              const char *own_ending, const char *ending) {
    const char *name;
    *out = RS_NONE;
    if (!rs_ends_with(param->name, own_ending))
        return RS_OK;
    RS_TRY(rs_arena_printf(&name, d->tensors->arena, d->err, "%.*s%s",
                           (int)(strlen(param->name) - strlen(own_ending)), param->name, ending));
    *out = rs_map_get(&d->source->model.by_name, name);
    return RS_OK;
}

static rs_status fail_scales(const dequantiser *d, const rs_param *codes, const rs_param *scales) {
    return rs_fail(d->err, RS_ECORRUPT,
                   "%s: '%s' is %s %s, which does not fit the blocks of '%s', %s %s; check the "
                   "config's \"quantization_config\"",
                   d->source->path, scales->name, rs_dtype_name(scales->slots[RS_WEIGHT].dtype),
                   rs_shape_label(&scales->shape).text, codes->name,
                   rs_dtype_name(codes->slots[RS_WEIGHT].dtype),
                   rs_shape_label(&codes->shape).text);
}

static rs_status derive(dequantiser *d, size_t index, size_t scales, rs_derivation derivation) {
    const rs_shape *shape = &d->shapes[index];
    rs_param *param = &d->tensors->model.params.items[index];
    rs_input inputs[] = {
        {.metadata = d->source,
         .param = index,
         .is_reread = param->slots[RS_WEIGHT].dtype != RS_F8_E4M3},
        {.metadata = d->source, .param = scales, .is_reread = true},
    };
    uint64_t cols = shape->dims[shape->ndim - 1];
    derivation.inputs = inputs;
    derivation.input_count = RS_COUNT(inputs);
    derivation.constant = (double)shape->dims[shape->ndim - 2];
    param->shape = (rs_shape){.ndim = 2, .dims = {rs_shape_elements(shape) / cols, cols}};
    rs_param_drop(&d->tensors->model.params.items[scales]);
    d->count++;
    return rs_slot_derive(&param->slots[RS_WEIGHT], RS_WEIGHT, d->dtype, derivation,
                          d->tensors->arena, d->err);
}

/* The size of the groups along one axis: the config's, if it gives that many. transformers takes
 * any size that divides the axis. Gives 0 if there is none. */
static uint64_t group_size(const dequantiser *d, int axis, uint64_t size, uint64_t groups) {
    const json_object *sizes = rs_json_get(
        rs_json_get(d->source->model.config, "quantization_config"), "weight_block_size");
    int64_t configured = USUAL_GROUP;
    if (json_object_is_type(sizes, json_type_array))
        rs_json_integer(&configured, json_object_array_get_idx(sizes, axis));
    if (configured > 0 && rs_divide_up(size, configured) == groups)
        return configured;
    return groups > 0 && size % groups == 0 ? size / groups : 0;
}

static rs_status add_block_scaled(dequantiser *d, size_t index, size_t scales_index) {
    const rs_param *codes = &d->source->model.params.items[index];
    const rs_param *scales = &d->source->model.params.items[scales_index];
    rs_dtype scale_type = scales->slots[RS_WEIGHT].dtype;
    rs_shape *shape = &d->shapes[index];
    int rows = shape->ndim - 2;
    int cols = shape->ndim - 1;
    bool is_packed = codes->slots[RS_WEIGHT].dtype != RS_F8_E4M3;
    uint64_t matrices = rs_shape_elements(shape) / (shape->dims[rows] * shape->dims[cols]);
    shape->dims[cols] <<= is_packed;
    rs_grain group = {.rows = shape->dims[rows], .cols = shape->dims[cols]};
    uint64_t each = 1; /* scales of a matrix */
    if (scales->shape.ndim == shape->ndim) {
        group.rows = group_size(d, 0, group.rows, scales->shape.dims[rows]);
        group.cols = group_size(d, 1, group.cols, scales->shape.dims[cols]);
        each = scales->shape.dims[rows] * scales->shape.dims[cols];
    }
    if (group.rows == 0 || group.cols == 0 || (is_packed && group.cols % 2 != 0) ||
        rs_shape_elements(&scales->shape) != matrices * each ||
        !(rs_dtype_is_castable(scale_type) || scale_type == RS_U8 || scale_type == RS_F8_E8M0))
        return fail_scales(d, codes, scales);
    return derive(d, index, scales_index,
                  (rs_derivation){.operation = &rs_dequantise_operation, .group = group});
}

/* Codes (experts, out, in / 32, 16) and scales (experts, out, in / 32) give (experts, in, out). */
static rs_status add_mxfp4(dequantiser *d, size_t index, size_t scales_index) {
    const rs_param *codes = &d->source->model.params.items[index];
    const rs_param *scales = &d->source->model.params.items[scales_index];
    const uint64_t *dims = codes->shape.dims;
    rs_shape expected = {.ndim = 3, .dims = {dims[0], dims[1], dims[2]}};
    rs_dtype scale_type = scales->slots[RS_WEIGHT].dtype;
    if (codes->shape.ndim != 4 || dims[3] != MXFP4_GROUP / 2 ||
        !rs_shape_equal(&scales->shape, &expected) ||
        (scale_type != RS_U8 && scale_type != RS_F8_E8M0))
        return fail_scales(d, codes, scales);
    d->shapes[index] = (rs_shape){.ndim = 3, .dims = {dims[0], dims[2] * MXFP4_GROUP, dims[1]}};
    RS_TRY(rs_arena_printf(&d->tensors->model.params.items[index].name, d->tensors->arena, d->err,
                           "%.*s", (int)(strlen(codes->name) - strlen(BLOCKS)), codes->name));
    return derive(d, index, scales_index,
                  (rs_derivation){.operation = &rs_dequantise_mxfp4_operation,
                                  .group = {.rows = 1, .cols = MXFP4_GROUP},
                                  .matrix_elements = d->shapes[index].dims[1] * dims[1]});
}

/* Does nothing for a parameter that is not codes with scales. */
static rs_status add_codes(dequantiser *d, size_t index) {
    static const char *const scale_endings[][2] = {
        {"", "_scale_inv"}, {".weight", ".scale"}, {".weight", ".qscale_weight"}};
    static const char *const activation_endings[][2] = {{".weight", ".activation_scale"},
                                                        {".weight", ".input_scale"},
                                                        {".weight", ".qscale_act"},
                                                        {"", "_activation_scale"}};
    const rs_param *param = &d->source->model.params.items[index];
    rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
    size_t partner = RS_NONE;
    if (param->shape.ndim < 2 || rs_shape_elements(&param->shape) == 0)
        return RS_OK;
    if (dtype == RS_U8)
        RS_TRY(find_partner(&partner, d, param, BLOCKS, "_scales"));
    if (partner != RS_NONE)
        return add_mxfp4(d, index, partner);
    if (dtype != RS_F8_E4M3 && dtype != RS_I8)
        return RS_OK;
    for (size_t i = 0; i < RS_COUNT(scale_endings) && partner == RS_NONE; i++)
        RS_TRY(find_partner(&partner, d, param, scale_endings[i][0], scale_endings[i][1]));
    if (partner == RS_NONE)
        return RS_OK;
    RS_TRY(add_block_scaled(d, index, partner));
    for (size_t i = 0; i < RS_COUNT(activation_endings); i++) {
        RS_TRY(
            find_partner(&partner, d, param, activation_endings[i][0], activation_endings[i][1]));
        if (partner != RS_NONE)
            rs_param_drop(&d->tensors->model.params.items[partner]);
    }
    return RS_OK;
}

/* Refuses codes or scales that are left when all pairs of them are gone. */
static rs_status check_leftovers(const dequantiser *d) {
    const rs_param *left = rs_model_quantised(&d->tensors->model);
    if (!left)
        return RS_OK;
    bool is_blocks = rs_ends_with(left->name, BLOCKS);
    if (is_blocks || left->slots[RS_WEIGHT].dtype == RS_F8_E4M3)
        return rs_fail(
            d->err, RS_ECORRUPT,
            "%s has no '%.*s%s', so '%s' cannot be dequantised; a file is missing, or is "
            "from another checkpoint",
            d->source->path, (int)(strlen(left->name) - is_blocks * strlen(BLOCKS)), left->name,
            is_blocks ? "_scales" : RS_SCALES_ENDING, left->name);
    return rs_fail(d->err, RS_EUNSUPPORTED,
                   "%s cannot be dequantised, as its %s tensor '%s' is in no pair of codes and "
                   "scales; without --dtype its tensors are carried as they are",
                   d->source->path, rs_dtype_name(left->slots[RS_WEIGHT].dtype), left->name);
}

static void put_unquantised(rs_json_writer *json, const char *key, const json_object *config) {
    rs_json_begin_object(json, key);
    RS_JSON_EACH (member, config) {
        if (rs_json_get(member.value, "quantization_config"))
            put_unquantised(json, member.key, member.value);
        else if (!rs_same(member.key, "quantization_config"))
            rs_json_put_value(json, member.key, member.value);
    }
    rs_json_end_object(json);
}

rs_status rs_dequantise_source(const rs_metadata **source, const rs_request *request,
                               const char *rules_path, rs_disk *disk, rs_arena *arena,
                               rs_error *err) {
    const rs_model *model = &(*source)->model;
    const char *method = rs_config_quantisation(model->config);
    bool wants_fp8 = request->dtype == RS_F8_E4M3;
    if (request->dtype == RS_NO_DTYPE || !rs_model_quantised(model) ||
        !(rs_same(method, "mxfp4") || (!wants_fp8 && rs_same(method, "fp8"))))
        return RS_OK;
    dequantiser d = {.source = *source, .dtype = wants_fp8 ? RS_BF16 : request->dtype, .err = err};
    RS_TRY(rs_metadata_derive(&d.tensors, *source, arena, err));
    RS_NEW(d.shapes, model->params.count, arena, err);
    for (size_t index = 0; index < model->params.count; index++) {
        d.shapes[index] = model->params.items[index].shape;
        RS_TRY(add_codes(&d, index));
    }
    if (d.count == 0)
        return RS_OK;
    RS_TRY(check_leftovers(&d));
    if (rs_model_is_trained(model) && !request->is_weights_only)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s has optimizer state, which dequantising does not carry; give "
                       "--weights-only too",
                       (*source)->path);
    rs_json_writer json = {.arena = arena};
    put_unquantised(&json, NULL, model->config);
    RS_TRY(rs_json_tree(&d.tensors->model.config, &json, err));
    return rs_metadata_rebind(source, d.tensors, d.shapes, rules_path, disk, err);
}
