/* Finding out what a caller's names stand for. */
#include "engine/load.h"

#include "family/adapters.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

/* In a live model with adapters, the module that a trained copy replaces. */
#define REPLACED_MODULE "original_module."

static const char *asked_dialect(const rs_namer *namer) {
    return namer->request->dialect ? namer->request->dialect : RS_LOGICAL;
}

/* ---- One name. ---- */

/* The caller's names lose their wrappers where the binder has taken the source's off. Otherwise the
 * source's may still have some. */
static rs_status remove_wrappers(rs_namer *namer, rs_error *err) {
    const rs_model *model = &namer->source->model;
    RS_EACH (name, namer->names) {
        const char *kept = *name;
        if (namer->lacks_base && rs_name_has(kept, REPLACED_MODULE, RS_AT_COMPONENT))
            RS_TRY(rs_arena_printf(&kept, namer->arena, err, "%s of the base", kept));
        RS_PUSH(namer->unwrapped, kept, namer->arena, err);
    }
    if (model->config || rs_names_are_tuned(&namer->unwrapped))
        RS_TRY(rs_unwrap(&namer->unwrapped, model, !model->config, namer->arena, err));
    RS_EACH (param, model->params) {
        const char *plain;
        for (size_t i = 0; i <= param->aliases.count && param->is_opaque; i++) {
            const char *name = i == 0 ? param->name : param->aliases.items[i - 1];
            RS_TRY(rs_plain_name(&plain, name, namer->arena, err));
            if (rs_map_get(&namer->by_plain_name, plain) == RS_NONE)
                RS_TRY(rs_map_put(&namer->by_plain_name, plain, param - model->params.items,
                                  namer->arena, err));
        }
    }
    return RS_OK;
}

/* A job may have the rows that the source holds beyond a vocabulary, or any padding if its
 * framework always pads. Gives 0 for the vocabulary's own size. */
static uint64_t padded_rows(const rs_model *model, const rs_layout *layout, const rs_recipe *recipe,
                            const rs_shape *declared) {
    const rs_param *param = &model->params.items[recipe->parts.items[0].param];
    const json_object *rule =
        rs_json_get(rs_json_get(model->family->rules, "vocabulary_padding"), layout->framework);
    uint64_t rows = declared->dims[recipe->is_transposed];
    bool is_padded = recipe->is_vocabulary && rows > rs_shape_rows(&param->shape) &&
                     rows % layout->topology.tp == 0 &&
                     (rs_json_is_true(rule) || (rule && rows == rs_param_held_rows(param)));
    return is_padded ? rows : 0;
}

/* With tensor parallelism, a caller's whole tensor is its ranks' shards in a row, which for a fused
 * one is not the tensor of a single rank. A box that spans ranks is of a layer that is not cut. */
static rs_status name_recipe(rs_named *out, const rs_model *model, const rs_layout *layout,
                             const rs_recipe *recipe, const rs_declared_shard *shard,
                             rs_arena *arena, rs_error *err) {
    int axis = recipe->split >= 0 ? rs_recipe_axis(recipe, recipe->split) : 0;
    int tp = recipe->split >= 0 ? layout->topology.tp : 1;
    uint64_t each = rs_max(shard->whole.dims[axis] / tp, 1);
    uint64_t rank = rs_min(shard->start[axis] / each, tp - 1);
    if (shard->start[axis] + shard->size.dims[axis] > (rank + 1) * each) {
        rank = 0;
        tp = 1;
    }
    RS_TRY(rs_recipe_shard(&out->whole, recipe, model, (int)rank, tp,
                           padded_rows(model, layout, recipe, &shard->whole), arena, err));
    out->is_found = true;
    out->shape = out->whole.shape;
    if (out->whole.is_split) {
        out->axis = axis;
        out->start = rank * out->shape.dims[axis];
        out->shape.dims[axis] *= tp;
    }
    return RS_OK;
}

/* In a dialect, only the parameters that no rule describes keep their own names. */
static rs_status look_up(rs_named *out, const rs_namer *namer, const rs_layout *layout,
                         const char *name, const rs_declared_shard *shard, rs_arena *arena,
                         rs_error *err) {
    const rs_model *model = &namer->source->model;
    const rs_recipe *recipe = rs_layout_recipe(layout, name);
    size_t index = rs_map_get(&model->by_name, name);
    index = index == RS_NONE ? rs_map_get(&namer->by_plain_name, name) : index;
    const rs_param *param = index == RS_NONE ? NULL : &model->params.items[index];
    *out =
        (rs_named){.is_ignored = rs_map_get(&rs_layout_recipes(layout)->dropped, name) != RS_NONE};
    if (recipe)
        return name_recipe(out, model, layout, recipe, shard, arena, err);
    if (!param || (layout->recipes && !param->is_opaque && !param->is_scales))
        return RS_OK;
    *out = (rs_named){.is_found = true, .shape = param->shape};
    return rs_shard_whole(&out->whole, param->name, model, index, arena, err);
}

static rs_status find_in(rs_named *out, rs_namer *namer, const rs_layout *layout, const char *name,
                         const rs_declared_shard *shard, rs_arena *arena, rs_error *err) {
    RS_TRY(look_up(out, namer, layout, name, shard, arena, err));
    if (out->is_found || out->is_ignored)
        return RS_OK;
    if (namer->unwrapped.count == 0)
        RS_TRY(remove_wrappers(namer, err));
    name = namer->unwrapped.items[rs_map_get(&namer->by_name, name)];
    return look_up(out, namer, layout, name, shard, arena, err);
}

/* Frameworks differ in which way round they store a matrix. Without a rule, only the shape can show
 * that, and a square's does not. */
static rs_status check_orientation(const rs_namer *namer, const rs_param *param, rs_error *err) {
    const rs_metadata *source = namer->source;
    const char *own = namer->chosen->framework;
    const char *saved = rs_origin_string(&source->model, RS_ORIGIN_FRAMEWORK);
    saved = saved ? saved : source->layout.framework;
    bool is_square = param->shape.ndim == 2 && param->shape.dims[0] == param->shape.dims[1] &&
                     param->shape.dims[0] > 1;
    if (!param->is_opaque || !is_square || !saved || rs_same(own, saved) ||
        rs_same(own, RS_LOGICAL) || rs_same(saved, RS_LOGICAL))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s was saved by %s, and no rule says whether %s stores '%s' transposed. Give "
                   "the model's \"config\" or \"rules\", or the dialect \"" RS_LOGICAL
                   "\" to take all tensors as they are",
                   source->path, saved, own, param->name);
}

rs_status rs_namer_find(rs_named *out, rs_namer *namer, const char *name,
                        const rs_declared_shard *shard, rs_arena *arena, rs_error *err) {
    const rs_model *model = &namer->source->model;
    RS_TRY(find_in(out, namer, namer->chosen, name, shard, arena, err));
    RS_EACH (box, out->whole.boxes)
        out->is_found &= !rs_param_is_absent(&model->params.items[box->param]);
    if (out->is_found)
        return check_orientation(namer, rs_shard_param(&out->whole, model), err);
    out->is_ignored |= namer->lacks_base && !rs_is_tuning_name(name);
    return RS_OK;
}

/* ---- Choosing a naming. ---- */

static rs_status add_name(rs_namer *namer, const char *name, rs_error *err) {
    if (rs_map_get(&namer->by_name, name) != RS_NONE)
        return RS_OK;
    RS_TRY(rs_map_put(&namer->by_name, name, namer->names.count, namer->arena, err));
    RS_PUSH(namer->names, name, namer->arena, err);
    return RS_OK;
}

static rs_status list_names(rs_namer *namer, const rs_declared_shards *shards, rs_error *err) {
    RS_EACH (shard, *shards) {
        size_t index = rs_map_get(&namer->by_name, shard->name);
        RS_TRY(add_name(namer, shard->name, err));
        if (index == RS_NONE)
            RS_PUSH(namer->tensors, shard, namer->arena, err);
        else if (rs_model_find_slot(&namer->source->model, shard->slot) == RS_WEIGHT)
            namer->tensors.items[index] = shard;
    }
    RS_EACH (shard, *shards)
        for (const char *const *alias = shard->aliases; alias && *alias; alias++)
            RS_TRY(add_name(namer, *alias, err));
    return RS_OK;
}

/* Only a framework with names of its own has a choice of fusions. */
static rs_status add_dialect(rs_namer *namer, const char *dialect, rs_error *err) {
    const rs_model *model = &namer->source->model;
    const rs_request *request = namer->request;
    rs_layout layout = {.topology = rs_single_rank,
                        .variant = namer->source->layout.variant,
                        .framework = rs_family_framework(model->family, dialect),
                        .dialect = dialect};
    layout.topology.tp = (int)rs_max(request->topology.tp, 1);
    bool has_choice = !rs_same(layout.framework, RS_CANONICAL) && request->fuse_qkv == RS_UNSET;
    for (int fusion = 0; fusion < (has_choice ? 4 : 1); fusion++) {
        rs_layout naming = layout;
        naming.variant.fuse_qkv = rs_chosen(request->fuse_qkv, fusion & 1);
        naming.variant.fuse_ffn = rs_chosen(request->fuse_ffn, fusion & 2);
        rs_status status = rs_layout_make_recipes(&naming, model, namer->arena, err);
        if (status == RS_ENOMEM || (status != RS_OK && rs_same(dialect, request->dialect)))
            return status;
        if (status == RS_OK)
            RS_PUSH(namer->namings, naming, namer->arena, err);
    }
    return RS_OK;
}

/* The dialect of the very name that was asked for comes first, and logical names last. */
static rs_status list_namings(rs_namer *namer, rs_error *err) {
    const rs_family *family = namer->source->model.family;
    const char *asked = asked_dialect(namer);
    rs_layout logical = {.framework = asked, .dialect = RS_LOGICAL};
    if (family && rs_family_dialect(family, asked))
        RS_TRY(add_dialect(namer, asked, err));
    RS_JSON_EACH (dialect, family ? rs_json_get(family->rules, "dialects") : NULL)
        if (!rs_same(dialect.key, asked) &&
            rs_same(rs_family_framework(family, dialect.key), asked))
            RS_TRY(add_dialect(namer, dialect.key, err));
    if (!family || rs_same(asked, RS_LOGICAL) || rs_same(asked, RS_CANONICAL))
        RS_PUSH(namer->namings, logical, namer->arena, err);
    if (family && namer->namings.count == 0)
        return rs_fail(
            err, RS_EUSAGE,
            "family %s has no dialect \"%s\" for the model of %s; add one with \"rules\" "
            "(see docs/families.md)",
            family->name, asked, namer->source->path);
    return RS_OK;
}

static rs_status add_fit(rs_naming_fit *fit, rs_namer *namer, const rs_layout *naming,
                         const rs_declared_shard *shard, rs_arena *scratch, rs_error *err) {
    rs_named named;
    rs_status status = find_in(&named, namer, naming, shard->name, shard, scratch, err);
    if (status != RS_OK || !named.is_found) /* a dialect may not allow the tp degree */
        return status == RS_ENOMEM ? status : RS_OK;
    fit->names++;
    fit->shapes += rs_shape_equal(&named.shape, &shard->whole);
    uint64_t hash = rs_hash_name(shard->name) + (named.whole.value_offset != 0);
    hash = rs_mix(hash) + named.whole.is_transposed;
    RS_EACH (box, named.whole.boxes) {
        const uint64_t numbers[] = {box->param,      box->rect.row,   box->rect.col, box->rect.rows,
                                    box->stored_row, box->stored_col, box->gap};
        for (size_t i = 0; i < RS_COUNT(numbers); i++)
            hash = rs_mix(hash) + numbers[i];
    }
    fit->meaning += rs_mix(hash);
    return RS_OK;
}

static rs_status measure(rs_naming_fit *fit, rs_namer *namer, const rs_layout *naming,
                         rs_arena *scratch, rs_error *err) {
    RS_EACH (shard, namer->tensors)
        RS_TRY(add_fit(fit, namer, naming, *shard, scratch, err));
    return RS_OK;
}

rs_status rs_namer_measure(rs_namer *namer, const rs_declared_shards *shards, rs_error *err) {
    namer->lacks_base = rs_model_lacks_base(&namer->source->model);
    RS_TRY(list_names(namer, shards, err));
    RS_TRY(list_namings(namer, err));
    RS_NEW(namer->fits, namer->namings.count, namer->arena, err);
    for (size_t i = 0; i < namer->namings.count && namer->namings.count > 1; i++)
        RS_TRY_IN_SCRATCH(scratch,
                          measure(&namer->fits[i], namer, &namer->namings.items[i], &scratch, err));
    return RS_OK;
}

rs_status rs_namer_choose(rs_namer *namer, rs_error *err) {
    const rs_naming_fit *best = namer->fits;
    const rs_layout *rival = NULL;
    namer->chosen = namer->namings.items;
    for (size_t i = 1; i < namer->namings.count; i++) {
        const rs_naming_fit *fit = &namer->fits[i];
        const rs_layout *naming = &namer->namings.items[i];
        int order = fit->names != best->names ? rs_compare_u64(fit->names, best->names)
                                              : rs_compare_u64(fit->shapes, best->shapes);
        if (order > 0) {
            best = fit;
            namer->chosen = naming;
            rival = NULL;
        } else if (order == 0 && fit->meaning != best->meaning && naming->recipes) {
            rival = naming;
        }
    }
    const char *dialect = namer->chosen->dialect;
    if (!rival || rs_same(dialect, asked_dialect(namer)))
        return RS_OK;
    return rs_fail(
        err, RS_EUSAGE,
        "the tensors fit both dialect %s and dialect %s, which lay them out differently; "
        "give one of them as the \"dialect\"",
        dialect, rival->dialect);
}
