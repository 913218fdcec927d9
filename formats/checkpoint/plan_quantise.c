/* Quantising a target to block fp8, as transformers' FineGrainedFP8Config does. That works on
 * stored tensors, so each shard becomes a parameter of its own, and the model's are dropped.
 *
 * Its loader reads codes as plain values where it makes no fp8 module, and makes one wherever the
 * config does not say otherwise. So only what it is known to convert is quantised, and the config
 * names all other matrices. */
#include "checkpoint/quantised.h"

#include "family/classes.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"
#include "tensor/origin.h"
#include "tensor/quantise.h"
#include "tensor/rearrange.h"

#define GROUP 128
#define WEIGHT ".weight"
#define EXPERTS ".experts."

typedef struct quantiser {
    rs_plan *target;
    const rs_metadata *source;
    rs_metadata *values; /* has the target's new parameters */
    rs_metadata *steps;  /* has what those are made from */
    rs_class_facts facts;
    rs_map kept_modules; /* that stay unquantised */
    rs_names kept_names;
    bool has_stacks; /* among the quantised tensors */
    rs_arena *arena;
    rs_error *err;
} quantiser;

/* ---- Which tensors. ---- */

/* The module that transformers replaces: all the experts of a layer are one. */
static rs_status module_of(const char **out, const quantiser *q, const char *name) {
    const char *experts = strstr(name, EXPERTS);
    const char *end = experts ? experts + strlen(EXPERTS) - 1 : strrchr(name, '.');
    return rs_arena_printf(out, q->arena, q->err, "%.*s", (int)(end ? end - name : 0), name);
}

static bool is_matrix(const rs_shard *shard) {
    return shard->shape.ndim == 2 ? rs_ends_with(shard->name, WEIGHT)
                                  : shard->shape.ndim == 3 && strstr(shard->name, EXPERTS);
}

/* Whether a tensor is the weight of a linear layer in the model's body, or a stack of experts as
 * (experts, out, in), that the loader takes as codes. */
static bool is_convertible(const quantiser *q, const rs_shard *shard) {
    const rs_model *model = &q->target->metadata.model;
    const rs_param *param = rs_shard_param(shard, model);
    const json_object *text = rs_json_get(model->config, "text_config");
    const rs_shape *shape = &shard->shape;
    int64_t hidden = 0;
    rs_json_integer(&hidden, rs_json_get(text ? text : model->config, "hidden_size"));
    if (!is_matrix(shard) || param->is_dropped || param->is_vocabulary ||
        param->aliases.count > 0 || !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype))
        return false;
    if (shape->ndim == 3 &&
        shape->dims[rs_ends_with(shard->name, "down_proj") ? 1 : 2] != (uint64_t)hidden)
        return false;
    return strpbrk(shard->name, "0123456789") && rs_fp8_converts(&q->facts, shard->name) &&
           !rs_name_has_any(shard->name, rs_known_routers, RS_AT_END);
}

/* transformers leaves a matrix that is not a whole number of groups as it is. */
static bool has_whole_groups(const rs_shape *shape) {
    return rs_shape_elements(shape) > 0 && shape->dims[shape->ndim - 1] % GROUP == 0 &&
           shape->dims[shape->ndim - 2] % GROUP == 0;
}

static rs_status keep(quantiser *q, const char *module) {
    if (!*module || rs_map_get(&q->kept_modules, module) != RS_NONE)
        return RS_OK;
    RS_PUSH(q->kept_names, module, q->arena, q->err);
    return rs_map_put(&q->kept_modules, module, 0, q->arena, q->err);
}

/* To the loader, a listed name stands for every module that ends with it or lies inside it. */
static rs_status find_listed(bool *is_listed, const quantiser *q, const char *module) {
    *is_listed = false;
    for (const char *at = module; *at && !*is_listed; at++) {
        const char *part = at;
        if (*at == '.')
            RS_TRY(rs_arena_printf(&part, q->target->scratch, q->err, "%.*s", (int)(at - module),
                                   module));
        *is_listed = rs_map_get(&q->kept_modules, part) != RS_NONE;
    }
    return RS_OK;
}

static rs_status list_kept(quantiser *q) {
    const rs_layout *layout = &q->target->metadata.layout;
    const char *module;
    RS_TRY(keep(q, "lm_head"));
    RS_EACH (part, q->facts.parts) {
        const char *at = rs_json_string(rs_json_get(*part, "lists"));
        for (; at && *at; at += strcspn(at, " "), at += *at == ' ') {
            RS_TRY(rs_arena_printf(&module, q->arena, q->err, "%.*s", (int)strcspn(at, " "), at));
            RS_TRY(keep(q, module));
        }
    }
    /* A name that one pass adds may stand for a module that came before it. */
    for (size_t known = 0; known < q->kept_names.count;) {
        known = q->kept_names.count;
        RS_EACH (shard, layout->shards) {
            bool is_kept = true;
            if (!is_matrix(shard))
                continue;
            RS_TRY(module_of(&module, q, shard->name));
            if (is_convertible(q, shard) && has_whole_groups(&shard->shape))
                RS_TRY(find_listed(&is_kept, q, module));
            if (is_kept)
                RS_TRY(keep(q, module));
        }
    }
    return RS_OK;
}

static rs_status fail_nothing(const quantiser *q, const rs_layout *layout) {
    const json_object *config = q->target->metadata.model.config;
    RS_EACH (shard, layout->shards)
        if (is_convertible(q, shard) && !has_whole_groups(&shard->shape))
            return rs_fail(q->err, RS_EUSAGE,
                           "--dtype fp8 would quantise nothing in %s: a linear layer's sizes must "
                           "be multiples of %d, and '%s' has shape %s",
                           q->source->path, GROUP, shard->name, rs_shape_label(&shard->shape).text);
    return rs_fail(
        q->err, RS_EUNSUPPORTED,
        "--dtype fp8 would quantise nothing in %s: from_pretrained replaces "
        "only plain linear layers and experts, and model_type \"%s\" has none to replace",
        q->source->path, rs_json_string(rs_json_get(config, "model_type")));
}

static rs_status add_config(quantiser *q, rs_dtype dtype) {
    rs_model *model = &q->target->metadata.model;
    rs_json_writer json = {.arena = q->arena};
    json_object *settings;
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "quant_method", "fp8");
    rs_json_put_string(&json, "fmt", "e4m3");
    rs_json_put_string(&json, "activation_scheme", "dynamic");
    rs_json_put_shape(&json, "weight_block_size", &(rs_shape){.ndim = 2, .dims = {GROUP, GROUP}});
    rs_json_begin_array(&json, "modules_to_not_convert");
    RS_EACH (name, q->kept_names)
        rs_json_put_string(&json, NULL, *name);
    rs_json_end_array(&json);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&settings, &json, q->err));
    for (int i = 0; i < 2; i++)
        RS_TRY(rs_json_replace(&model->config, i ? "torch_dtype" : "dtype",
                               json_object_new_string(rs_dtype_spell(dtype, RS_SPELL_LONG)),
                               q->arena, q->err));
    return rs_json_replace(&model->config, "quantization_config", json_object_get(settings),
                           q->arena, q->err);
}

/* ---- Their values. ---- */

/* Adds a derived parameter to `metadata`, and gives it as an input. */
static rs_status add_param(rs_input *out, quantiser *q, rs_metadata *metadata, rs_param param,
                           rs_dtype dtype, rs_derivation derivation) {
    *out = (rs_input){.metadata = metadata, .param = metadata->model.params.count};
    RS_TRY(rs_slot_derive(&param.slots[RS_WEIGHT], RS_WEIGHT, dtype, derivation, q->arena, q->err));
    RS_PUSH(metadata->model.params, param, q->arena, q->err);
    return RS_OK;
}

/* Adds a tensor that the target stores whole. */
static rs_status add_stored(quantiser *q, const char *name, rs_shape shape, rs_dtype dtype,
                            rs_derivation derivation) {
    rs_metadata *target = &q->target->metadata;
    rs_param param = {.name = name, .shape = shape, .is_opaque = true};
    rs_input added;
    rs_shard shard;
    RS_TRY(add_param(&added, q, q->values, param, dtype, derivation));
    param.slots[RS_WEIGHT].dtype = dtype;
    RS_PUSH(target->model.params, param, q->arena, q->err);
    RS_TRY(rs_shard_whole(&shard, name, &target->model, added.param, q->arena, q->err));
    RS_PUSH(target->layout.shards, shard, q->arena, q->err);
    return RS_OK;
}

/* The derivation of a shard's weights, or of its masters where `is_precise`. A second name for
 * a tensor reads it again. */
static rs_status gather(rs_derivation *out, quantiser *q, const rs_shard *shard, bool is_precise) {
    rs_input *inputs;
    rs_stored_box *boxes;
    RS_NEW(inputs, shard->boxes.count, q->arena, q->err);
    RS_NEW(boxes, shard->boxes.count, q->arena, q->err);
    for (size_t i = 0; i < shard->boxes.count; i++) {
        size_t param = shard->boxes.items[i].param;
        bool has_master = rs_param_has_tensor(&q->source->model.params.items[param], RS_MASTER);
        inputs[i] = (rs_input){.metadata = q->source,
                               .param = param,
                               .slot = is_precise && has_master ? RS_MASTER : RS_WEIGHT,
                               .is_reread = shard->is_alias};
        boxes[i] = (rs_stored_box){.shard = shard, .box = &shard->boxes.items[i]};
    }
    *out = (rs_derivation){.operation = &rs_shard_operation,
                           .inputs = inputs,
                           .input_count = shard->boxes.count,
                           .boxes = boxes};
    return RS_OK;
}

/* A stack is quantised as one matrix with the rows of all, and then gets its own shape. */
static rs_status add_stack(quantiser *q, const char *name, rs_shape shape, rs_dtype dtype,
                           rs_derivation derivation, uint64_t grain_rows) {
    rs_param matrix = {
        .name = name, .shape = {.ndim = 2, .dims = {shape.dims[0] * shape.dims[1], shape.dims[2]}}};
    rs_input input;
    RS_TRY(add_param(&input, q, q->steps, matrix, dtype, derivation));
    return add_stored(q, name, shape, dtype,
                      (rs_derivation){.operation = &rs_reshape_operation,
                                      .inputs = &input,
                                      .input_count = 1,
                                      .group = {.rows = 1, .cols = grain_rows * shape.dims[2]}});
}

static rs_status add_quantised(quantiser *q, const rs_shard *shard) {
    rs_shape groups = shard->shape;
    uint64_t cols = groups.dims[groups.ndim - 1];
    rs_param floats = {.name = shard->name,
                       .shape = {.ndim = 2, .dims = {rs_shape_elements(&groups) / cols, cols}}};
    rs_derivation gathered;
    rs_input input;
    const char *scales_name;
    RS_TRY(gather(&gathered, q, shard, true));
    RS_TRY(add_param(&input, q, q->steps, floats, rs_input_dtype(gathered.inputs), gathered));
    RS_TRY(rs_arena_printf(&scales_name, q->arena, q->err, "%s_scale_inv", shard->name));
    groups.dims[groups.ndim - 2] /= GROUP;
    groups.dims[groups.ndim - 1] /= GROUP;

    rs_input again = input;
    again.is_reread = true;
    rs_derivation codes = {.operation = &rs_quantise_operation,
                           .inputs = &input,
                           .input_count = 1,
                           .group = {.rows = GROUP, .cols = GROUP}};
    rs_derivation scales = codes;
    scales.operation = &rs_scales_operation;
    scales.inputs = &again;
    if (groups.ndim == 3) {
        q->has_stacks = true;
        RS_TRY(add_stack(q, shard->name, shard->shape, RS_F8_E4M3, codes, GROUP));
        return add_stack(q, scales_name, groups, RS_F32, scales, 1);
    }
    codes.by_product = q->values->model.params.count + 1;
    RS_TRY(add_stored(q, shard->name, shard->shape, RS_F8_E4M3, codes));
    return add_stored(q, scales_name, groups, RS_F32, scales);
}

/* transformers ties a head again as it loads, so a second name is not stored. */
static rs_status add_shard(size_t *quantised, quantiser *q, const rs_shard *shard) {
    const rs_param *param = rs_shard_param(shard, &q->target->metadata.model);
    const char *module;
    if (param->is_dropped || (shard->is_alias && rs_same(shard->name, "lm_head.weight")))
        return RS_OK;
    RS_TRY(module_of(&module, q, shard->name));
    if (is_matrix(shard) && *module && rs_map_get(&q->kept_modules, module) == RS_NONE) {
        ++*quantised;
        return add_quantised(q, shard);
    }
    rs_derivation gathered;
    RS_TRY(gather(&gathered, q, shard, false));
    return add_stored(q, shard->name, shard->shape, param->slots[RS_WEIGHT].dtype, gathered);
}

/* Metadata for new parameters, which no stored box or grain of the source is of. */
static rs_status extend_source(rs_metadata **out, const quantiser *q) {
    RS_TRY(rs_metadata_derive(out, q->source, q->arena, q->err));
    (*out)->first_stored_box = NULL;
    (*out)->grains = NULL;
    return RS_OK;
}

rs_status rs_plan_quantise(const rs_metadata **source, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_model *model = &metadata->model;
    quantiser q = {.target = target, .source = *source, .arena = metadata->arena, .err = err};
    if (!model->config)
        return rs_fail(err, RS_EUSAGE, "--dtype fp8 needs the model's --config");
    RS_TRY(rs_fp8_facts_find(&q.facts, model->config, q.arena, err));
    if (!q.facts.own || q.facts.unknown_type)
        return rs_fail(
            err, RS_EUNSUPPORTED,
            "it is not known which layers of model_type \"%s\", if any, from_pretrained "
            "can load as fp8, and a wrong guess would spoil the model; give --dtype bf16",
            q.facts.unknown_type ? q.facts.unknown_type : "");
    RS_TRY(extend_source(&q.steps, &q));
    RS_TRY(extend_source(&q.values, &q));
    RS_TRY(list_kept(&q));
    RS_TRY(add_config(&q, rs_main_dtype(model)));

    rs_layout planned = metadata->layout;
    size_t own = model->params.count;
    size_t quantised = 0;
    memset(&metadata->layout.shards, 0, sizeof metadata->layout.shards);
    RS_EACH (shard, planned.shards)
        RS_TRY(add_shard(&quantised, &q, shard));
    if (quantised == 0)
        return fail_nothing(&q, &planned);
    for (size_t param = 0; param < own; param++) {
        rs_param_drop(&model->params.items[param]);
        rs_param_drop(&q.values->model.params.items[param]);
    }
    *source = q.values;
    if (!q.has_stacks)
        return RS_OK;
    /* Without such a GPU, transformers dequantises as it loads, and pairs scales only with names
     * that end in "weight". A stack's codes then become its values. Its own exports fare alike. */
    return rs_note_action(
        &target->report.notes, err,
        "%s loads this model's stacked experts in fp8 rightly only on a GPU of compute capability "
        "8.9 or more. On a CPU or an older GPU, or with dequantize=True, it ignores their scales "
        "and the model computes garbage; there, load a conversion with --dtype bf16",
        rs_known_model_library[0]);
}
