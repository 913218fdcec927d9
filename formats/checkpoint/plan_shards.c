/* Choosing a target's dialect, and making its shards. */
#include "planning.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "family/family.h"
#include "family/model_class.h"

#include "tensor/origin.h"

#define BODY_DIALECT RS_CANONICAL "_base_model"

static bool lacks_rule(const rs_model *model, const rs_param *param) {
    return !param->is_dropped && (param->is_opaque || !model->family);
}

/* A native checkpoint does not record why its family was set aside. */
static void explain_missing_family(const rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    const char *type = rs_json_string(rs_json_get(model->config, "model_type"));
    const rs_family *family;
    rs_error ignored;
    if (!model->config || model->family)
        return;
    if (model->misfit)
        rs_error_prefix(err, "%s", model->misfit);
    else if (rs_family_find(&family, model->config, target->metadata.arena, &ignored) == RS_OK &&
             family)
        rs_error_prefix(err, "the tensors are not those of family %s", family->name);
    else
        rs_error_prefix(err, "no family is built in for the config's model_type \"%s\"",
                        type ? type : "");
}

/* Whether a framework needs a dialect, as it does not store parameters as they are named. */
static bool has_own_names(const char *framework) {
    return !rs_same(framework, RS_LOGICAL) && !rs_same(framework, RS_CANONICAL);
}

static rs_status fail_without_rules(const rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    const rs_shard *example = NULL;
    size_t count = 0;
    if (model->misfit && !model->config)
        return rs_fail(err, RS_EUNSUPPORTED, "%s cannot be written as %s: %s", target->source->path,
                       target->metadata.format, model->misfit);
    RS_EACH (state, target->source->extra_states)
        if (state->is_of_model && state->is_portable && state->format && !model->family &&
            !rs_same(state->name, RS_STATE_ADAPTERS) && !rs_plan_keeps(target, state->name))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s cannot be written as %s, which has no place for %s. Rules that "
                           "account for it (see docs/families.md) can convert the original",
                           target->source->path, target->metadata.format, state->what);
    const char *method = rs_config_quantisation(model->config);
    if (model->misfit && (rs_same(method, "fp8") || rs_same(method, "mxfp4")) &&
        rs_model_quantised(model))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s is quantised (%s) in a way that cannot be split, fused or transposed; "
                       "--dtype bf16 dequantises it",
                       target->source->path, method);
    rs_error_set(err, RS_EUSAGE, "no rule says how to split, fuse, place or transpose");
    explain_missing_family(target, err);
    RS_EACH (shard, target->source->layout.shards) {
        if (shard->cell.tp > 0 || !lacks_rule(model, rs_shard_param(shard, model)))
            continue;
        example = example ? example : shard;
        if (count++ < 4)
            rs_error_append(err, "%s '%s'", count > 1 ? "," : "", shard->name);
    }
    if (count > 4)
        rs_error_append(err, " and %zu more", count - 4);
    rs_error_append(
        err, ", so only the sharding degree and strategy can change. %s",
        model->config ? "Give" : "Give the model's --config, and unless its family is built in,");
    rs_error_append(err, " --rules FILE (see docs/families.md), with for each tensor a rule like");
    rs_error_append(err,
                    " {\"parameters\": {\"x\": {\"name\": \"%s\", \"shape\": %s, \"stage\": "
                    "\"embedding\", \"split\": 0}}",
                    example ? example->name : "",
                    example ? rs_shape_label(&example->shape).text : "");
    const char *framework = target->metadata.layout.framework;
    if (!has_own_names(framework))
        framework = target->source->layout.framework;
    if (has_own_names(framework))
        rs_error_append(err,
                        ", \"dialects\": {\"%s\": {\"framework\": \"%s\", \"tensors\": {\"x\": "
                        "{\"kind\": \"linear\"}}}}",
                        framework, framework);
    return rs_advise(err, "}");
}

static rs_status add_whole_shards(rs_metadata *metadata, size_t index, bool is_buffer,
                                  rs_error *err) {
    const rs_param *param = &metadata->model.params.items[index];
    rs_shard shard;
    RS_TRY(rs_shard_whole(&shard, param->name, &metadata->model, index, metadata->arena, err));
    shard.is_buffer = is_buffer;
    RS_PUSH(metadata->layout.shards, shard, metadata->arena, err);
    shard.is_alias = true;
    RS_EACH (alias, param->aliases) {
        shard.name = *alias;
        RS_PUSH(metadata->layout.shards, shard, metadata->arena, err);
    }
    return RS_OK;
}

/* A tensor without a rule can be stored whole and as it is, if it is whole in the source and
 * no other framework will take it for one of its own. */
static rs_status add_opaque_shards(rs_plan *target, const rs_format *format, const char *framework,
                                   rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_layout *from = &target->source->layout;
    bool is_whole = from->topology.tp == 1 && from->topology.ep == 1;
    const char *first = rs_origin_string(&metadata->model, RS_ORIGIN_FRAMEWORK);
    bool is_neutral = rs_same(framework, RS_LOGICAL) ||
                      (rs_same(from->framework, RS_LOGICAL) &&
                       (!first || rs_same(first, RS_LOGICAL) || rs_same(first, framework)));
    bool keeps_names = !from->is_reference || format->parallelism == 0 ||
                       (format->cut_by_loader && from->topology.pp == 1 &&
                        rs_same_fusion(metadata->layout.variant, from->variant));
    bool is_storable = rs_cell_count(&metadata->layout.topology) == 1 &&
                       (is_neutral || (rs_same(framework, from->framework) && keeps_names &&
                                       rs_same(from->dialect, metadata->layout.dialect)));
    size_t opaque = 0;
    bool *is_buffer; /* (parameters); without a rule, only the source's files tell */
    RS_NEW(is_buffer, metadata->model.params.count, target->scratch, err);
    RS_EACH (shard, from->shards)
        if (shard->is_buffer && rs_same(target->source->format, metadata->format))
            is_buffer[shard->boxes.items[0].param] = true;
    for (size_t index = 0; index < metadata->model.params.count; index++) {
        const rs_param *param = &metadata->model.params.items[index];
        if (!lacks_rule(&metadata->model, param))
            continue;
        if (!is_storable || (param->is_opaque && !is_whole) ||
            (!param->is_opaque && !rs_same(framework, RS_LOGICAL)))
            return fail_without_rules(target, err);
        RS_TRY(add_whole_shards(metadata, index, is_buffer[index], err));
        opaque += param->is_opaque;
    }
    if (opaque == 0)
        return RS_OK;
    return rs_note(&target->report.notes, err,
                   "%zu tensor(s) have no rule, and keep their stored names and shapes", opaque);
}

static rs_status fail_dialect(const rs_family *family, const char *asked, const char *framework,
                              const char *format, rs_error *err) {
    const char *separator = "; it has";
    rs_error_set(err, RS_EUSAGE, "family %s has no dialect%s%s for %s", family->name,
                 asked ? " " : "", asked ? asked : "", format ? format : framework);
    RS_JSON_EACH (dialect, rs_json_get(family->rules, "dialects")) {
        if (!rs_family_dialect_fits(family, dialect.key, framework, format))
            continue;
        rs_error_append(err, "%s %s", separator, dialect.key);
        separator = ",";
    }
    return rs_advise(err, "; add one with --rules (see docs/families.md)");
}

/* The dialect that was asked for; or the reference's, if its jobs use the format; or else the
 * family's first whose jobs do. */
static rs_status choose_dialect(rs_plan *target, const rs_format *format, const char *framework,
                                rs_error *err) {
    const rs_family *family = target->metadata.model.family;
    const rs_metadata *reference = target->reference;
    const char *asked = target->request->dialect;
    const char *name = format->framework ? format->name : NULL;
    rs_layout *layout = &target->metadata.layout;
    layout->framework = framework;
    if (!family)
        return RS_OK;
    /* A published folder may hold a body alone, though a job's class has a head and a prefix. */
    bool lacks_jobs_prefix = format->framework && !rs_same(format->name, reference->format) &&
                             rs_same(reference->layout.dialect, BODY_DIALECT) &&
                             rs_config_head(target->metadata.model.config) != RS_NO_HEAD;
    if (asked)
        layout->dialect = rs_family_dialect_fits(family, asked, framework, name) ? asked : NULL;
    else if (!rs_same(reference->format, name) &&
             rs_family_dialect_fits(family, target->job_dialect, framework, name))
        layout->dialect = target->job_dialect;
    else if (!lacks_jobs_prefix &&
             rs_family_dialect_fits(family, reference->layout.dialect, framework,
                                    rs_same(name, reference->format) ? NULL : name))
        layout->dialect = reference->layout.dialect;
    else
        layout->dialect = rs_family_default_dialect(family, framework, name);
    /* Experts in fp8 load on every device only one by one, as plan_quantise.c explains. */
    if (!asked && target->request->dtype == RS_F8_E4M3 &&
        !rs_model_quantised(&target->source->model) &&
        rs_family_dialect(family, RS_STACKED_FOLDER) &&
        rs_matches_any(RS_STACKED_FOLDER " " RS_CANONICAL "_published",
                       layout->dialect ? layout->dialect : "", 0))
        layout->dialect = RS_CANONICAL;
    return layout->dialect ? RS_OK : fail_dialect(family, asked, framework, name, err);
}

/* A model that is in the dialect already is not refused: its job goes on as it was. */
static rs_status check_dialect(rs_plan *target, const rs_format *format, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_layout *layout = &metadata->layout;
    const rs_layout *reference = &target->reference->layout;
    const char *method = rs_config_quantisation(metadata->model.config);
    if (!format->framework || rs_same(format->framework, RS_LOGICAL))
        return RS_OK;
    if (method && !rs_same(format->framework, RS_CANONICAL) &&
        !rs_same(format->framework, reference->framework))
        return rs_fail(
            err, RS_EUNSUPPORTED, "%s is quantised (%s), which format %s cannot express; %s",
            target->source->path, method, format->name,
            rs_same(method, "fp8") || rs_same(method, "mxfp4") ? "--dtype bf16 dequantises it"
                                                               : "convert the unquantised model");
    if (!metadata->model.family || rs_same(layout->dialect, target->source->layout.dialect))
        return RS_OK;
    return rs_family_check_refusals(&metadata->model, layout,
                                    rs_same(layout->dialect, reference->dialect), metadata->arena,
                                    err);
}

/* A dialect's model lacks an optional stack, such as MTP's, to which it gives a count of 0. */
static rs_status drop_absent_stacks(rs_plan *target, rs_error *err) {
    rs_model *model = &target->metadata.model;
    const char *dialect = target->metadata.layout.dialect;
    const json_object *own = rs_json_get(rs_family_dialect(model->family, dialect), "stacks");
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    int index = -1;
    RS_JSON_EACH (stack, own ? rs_json_get(model->family->rules, "stacks") : NULL) {
        int64_t count = 1;
        size_t dropped = 0;
        rs_recipes all;
        index++;
        if (!rs_json_integer(&count, rs_json_get(rs_json_get(own, stack.key), "count")) || count)
            continue;
        RS_TRY(rs_recipes_make(&all, model, &logical, target->scratch, err));
        RS_EACH (recipe, all.list) {
            if (recipe->stack != index || !recipe->is_optional || recipe->is_tied)
                continue;
            rs_param_drop(&model->params.items[recipe->parts.items[0].param]);
            dropped++;
        }
        if (dropped > 0)
            RS_TRY(rs_plan_lose(target, stack.key, err,
                                "the %zu parameters of stack %s, which dialect %s lacks", dropped,
                                stack.key, dialect));
    }
    return RS_OK;
}

/* Megatron's MTP layers use the model's own embedding and head, so it has no place for others. */
static rs_status drop_untied_copies(rs_plan *target, rs_error *err) {
    rs_model *model = &target->metadata.model;
    rs_layout whole = target->metadata.layout;
    const char *dropped = NULL;
    rs_recipes recipes;
    bool *is_held;
    if (!model->family || !rs_json_get(model->config, RS_UNTIED_WEIGHTS))
        return RS_OK;
    whole.topology = rs_single_rank;
    RS_TRY(rs_recipes_make(&recipes, model, &whole, target->scratch, err));
    RS_NEW(is_held, model->params.count, target->scratch, err);
    RS_EACH (recipe, recipes.list)
        RS_EACH (part, recipe->parts)
            is_held[part->param] = true;
    RS_EACH (param, model->params) {
        if (is_held[param - model->params.items] || !rs_model_unties(model, param->name))
            continue;
        dropped = param->name;
        rs_param_drop(param);
    }
    if (!dropped)
        return RS_OK;
    /* Replacing makes the config the target's own copy. */
    RS_TRY(rs_json_replace(&model->config, RS_UNTIED_WEIGHTS, json_object_new_array(),
                           target->metadata.arena, err));
    json_object_object_del(model->config, RS_UNTIED_WEIGHTS);
    return rs_plan_lose(target, "untied-copies", err,
                        "untied copies such as '%s', in whose place dialect %s uses the model's "
                        "main embedding and head",
                        dropped, whole.dialect);
}

/* ---- Copying the reference's shards, or building new ones. ---- */

static bool can_copy_shards(const rs_layout *layout, const rs_layout *reference,
                            const char *framework, const rs_format *format) {
    return reference->is_reference && format->parallelism != 0 &&
           rs_same(framework, reference->framework) &&
           (!layout->dialect || !reference->dialect ||
            rs_same(layout->dialect, reference->dialect)) &&
           rs_same_cells(&layout->topology, &reference->topology) &&
           rs_same_fusion(layout->variant, reference->variant);
}

static rs_status build_shards(rs_plan *target, const rs_format *format, const char *framework,
                              rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_layout *layout = &metadata->layout;
    if (metadata->model.family && format->framework)
        RS_TRY(rs_family_add_warnings(&target->report.notes.actions, &metadata->model, layout,
                                      metadata->arena, err));
    RS_TRY(rs_check_or_suggest(target, format, err));
    RS_TRY(rs_plan_check_recipes(target, err));
    layout->keeps_spare_rows = format->parallelism & RS_HAS_TP &&
                               layout->topology.tp == target->source->layout.topology.tp;
    if (metadata->model.family)
        RS_TRY(rs_layout_cut(layout, &metadata->model, metadata->arena, err));
    return add_opaque_shards(target, format, framework, err);
}

/* One stored tensor has one type, and one set of scalars, for all the parameters in it. */
static rs_status check_fusable(const rs_metadata *metadata, rs_error *err) {
    const rs_model *model = &metadata->model;
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *first = rs_shard_param(shard, model);
        RS_EACH (box, shard->boxes) {
            const rs_param *param = &model->params.items[box->param];
            for (int slot = 0; slot < model->slot_count; slot++)
                if (param->slots[slot].dtype != first->slots[slot].dtype ||
                    param->slots[slot].bits != first->slots[slot].bits)
                    return rs_fail(err, RS_EUSAGE,
                                   "'%s' and '%s' differ in their %s, so they cannot be fused into "
                                   "'%s'; use --fuse none where the format allows it, or else "
                                   "freeze both or neither",
                                   first->name, param->name, model->slot_names[slot], shard->name);
        }
    }
    return RS_OK;
}

rs_status rs_plan_shards(rs_plan *target, rs_error *err) {
    const rs_format *format = target->format;
    const rs_metadata *reference = target->reference;
    rs_metadata *metadata = &target->metadata;
    const char *framework = format->framework ? format->framework : reference->layout.framework;
    RS_TRY(choose_dialect(target, format, framework, err));
    RS_TRY(check_dialect(target, format, err));
    RS_TRY(drop_untied_copies(target, err));
    RS_TRY(drop_absent_stacks(target, err));
    bool drops_adapters =
        rs_model_first_tuning(&reference->model) && !rs_model_first_tuning(&metadata->model);
    if (!drops_adapters &&
        can_copy_shards(&metadata->layout, &reference->layout, framework, format)) {
        RS_TRY(rs_check_layout(&metadata->layout, &metadata->model, format, metadata->arena, err));
        RS_TRY(rs_layout_copy_shards(&metadata->layout, &metadata->model, &reference->layout,
                                     &reference->model, metadata->arena, err));
    } else {
        RS_TRY(build_shards(target, format, framework, err));
    }
    RS_TRY(rs_plan_check_size(target, err));
    return check_fusable(metadata, err);
}
