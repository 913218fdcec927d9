/* Choosing a target's dialect, and making its views. */
#include "settle.h"

#include "layout/adapters.h"
#include "layout/family.h"

static bool lacks_rule(const rs_model *model, const rs_param *param) {
    return param->is_opaque || !model->family;
}

static rs_status fail_without_rules(const rs_target *target, rs_error *err) {
    const rs_model *model = &target->catalog.model;
    const rs_view *example = NULL;
    size_t count = 0;
    const char *type = rs_json_string(rs_json_get(model->config, "model_type"));
    rs_error_set(err, RS_EUSAGE, "no rule says how to split, fuse, place or transpose");
    if (model->config && !model->family)
        rs_error_prefix(err, "no family is built in for the config's model_type \"%s\"",
                        type ? type : "");
    RS_EACH (view, target->source->layout.views) {
        if (view->cell.tp > 0 || !lacks_rule(model, rs_view_param(view, model)))
            continue;
        example = example ? example : view;
        if (count++ < 4)
            rs_error_append(err, "%s '%s'", count > 1 ? "," : "", view->name);
    }
    if (count > 4)
        rs_error_append(err, " and %zu more", count - 4);
    rs_error_append(
        err, ", so only the sharding degree and strategy can change. %s",
        model->config ? "Give" : "Give the model's --config, and unless its family is built in,");
    rs_error_append(err, " --rules FILE (see docs/families.md), with for each tensor a rule like");
    return rs_advise(err,
                     " {\"parameters\": {\"x\": {\"name\": \"%s\", \"shape\": %s, \"stage\": "
                     "\"embedding\", \"split\": 0}}, \"dialects\": {\"paddlenlp\": {\"framework\": "
                     "\"paddle\", \"tensors\": {\"x\": {\"kind\": \"linear\"}}}}}",
                     example ? example->name : "",
                     example ? rs_shape_label(&example->shape).text : "");
}

static rs_status add_whole_views(rs_catalog *catalog, size_t index, rs_error *err) {
    const rs_param *param = &catalog->model.params.items[index];
    rs_view view;
    RS_TRY(rs_view_whole(&view, param->name, &catalog->model, index, catalog->arena, err));
    RS_PUSH(catalog->layout.views, view, catalog->arena, err);
    view.is_alias = true;
    RS_EACH (alias, param->aliases) {
        view.name = *alias;
        RS_PUSH(catalog->layout.views, view, catalog->arena, err);
    }
    return RS_OK;
}

/* A tensor without a rule can be stored whole and as it is, if it is whole in the source and
 * no other framework will take it for one of its own. */
static rs_status add_unruled_views(rs_target *target, const rs_format *format,
                                   const char *framework, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_layout *from = &target->source->layout;
    bool is_whole = from->topology.tp == 1 && from->topology.ep == 1;
    bool is_neutral = rs_same(framework, RS_LOGICAL) || rs_same(from->framework, RS_LOGICAL);
    bool keeps_names = !from->is_pattern || format->parallelism == 0 ||
                       (format->cut_by_loader && from->topology.pp == 1 &&
                        rs_same_fusion(catalog->layout.variant, from->variant));
    bool is_storable = rs_cell_count(&catalog->layout.topology) == 1 &&
                       (is_neutral || (rs_same(framework, from->framework) && keeps_names &&
                                       rs_same(from->dialect, catalog->layout.dialect)));
    size_t opaque = 0;
    for (size_t index = 0; index < catalog->model.params.count; index++) {
        const rs_param *param = &catalog->model.params.items[index];
        if (!lacks_rule(&catalog->model, param))
            continue;
        if (!is_storable || (param->is_opaque && !is_whole) ||
            (!param->is_opaque && !rs_same(framework, RS_LOGICAL)))
            return fail_without_rules(target, err);
        RS_TRY(add_whole_views(catalog, index, err));
        opaque += param->is_opaque;
    }
    if (opaque == 0)
        return RS_OK;
    return rs_note(catalog, err,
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

/* The dialect that was asked for; or the pattern's, if its jobs use the format; or else the
 * family's first whose jobs do. */
static rs_status choose_dialect(rs_target *target, const rs_format *format, const char *framework,
                                rs_error *err) {
    const rs_family *family = target->catalog.model.family;
    const rs_catalog *pattern = target->pattern;
    const char *asked = target->request->dialect;
    const char *name = format->framework ? format->name : NULL;
    rs_layout *layout = &target->catalog.layout;
    layout->framework = framework;
    if (!family)
        return RS_OK;
    if (asked)
        layout->dialect = rs_family_dialect_fits(family, asked, framework, name) ? asked : NULL;
    else if (rs_family_dialect_fits(family, pattern->layout.dialect, framework,
                                    rs_same(name, pattern->format) ? NULL : name))
        layout->dialect = pattern->layout.dialect;
    else
        layout->dialect = rs_family_default_dialect(family, framework, name);
    return layout->dialect ? RS_OK : fail_dialect(family, asked, framework, name, err);
}

/* A model that a job of the same dialect has built is not refused: the job has its own class. */
static rs_status heed_dialect(rs_target *target, const rs_format *format, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_layout *layout = &catalog->layout;
    if (!catalog->model.family || !format->framework)
        return RS_OK;
    if (!rs_same(layout->dialect, target->pattern->layout.dialect))
        RS_TRY(rs_family_check_refusals(&catalog->model, layout, catalog->arena, err));
    return rs_family_add_warnings(&catalog->notes, &catalog->model, layout, catalog->arena, err);
}

static bool can_copy_views(const rs_layout *layout, const rs_layout *pattern, const char *framework,
                           const rs_format *format) {
    return pattern->is_pattern && format->parallelism != 0 &&
           rs_same(framework, pattern->framework) &&
           (!layout->dialect || !pattern->dialect || rs_same(layout->dialect, pattern->dialect)) &&
           rs_same_cells(&layout->topology, &pattern->topology) &&
           rs_same_fusion(layout->variant, pattern->variant);
}

rs_status rs_settle_layout(rs_target *target, const rs_format *format, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_layout *layout = &catalog->layout;
    const rs_catalog *pattern = target->pattern;
    const char *framework = format->framework ? format->framework : pattern->layout.framework;
    RS_TRY(rs_merge_request(target, format, err));
    RS_TRY(choose_dialect(target, format, framework, err));
    if (can_copy_views(layout, &pattern->layout, framework, format)) {
        RS_TRY(rs_check_layout(layout, &catalog->model, format, err));
        return rs_layout_copy_views(layout, &catalog->model, &pattern->layout, &pattern->model,
                                    catalog->arena, err);
    }
    RS_TRY(heed_dialect(target, format, err));
    RS_TRY(rs_check_or_suggest(target, format, err));
    layout->keeps_spare_rows = format->parallelism & RS_HAS_TP &&
                               layout->topology.tp == target->source->layout.topology.tp;
    if (catalog->model.family)
        RS_TRY(rs_layout_build(layout, &catalog->model, catalog->arena, err));
    return add_unruled_views(target, format, framework, err);
}

rs_status rs_check_adapters(rs_target *target, const rs_format *format, rs_error *err) {
    const rs_model *model = &target->source->model;
    bool omits_base = rs_model_omits_base(model);
    if (omits_base && !format->holds_adapters_alone)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s holds LoRA adapters without their base model, which format %s cannot "
                       "express; use paddle, native, safetensors or hdf5",
                       target->source->path, format->name);
    if (!rs_model_has_adapters(model))
        return RS_OK;
    return rs_note(&target->catalog, err, "LoRA adapters are not folded into the weights: %s",
                   omits_base ? "the source has no base model, and the job loads that by itself"
                              : "they stay tensors of their own, which a plain model ignores");
}

rs_status rs_check_spare_rows(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    RS_EACH (param, catalog->model.params) {
        uint64_t reach = 0;
        if (param->spare_rows == 0)
            continue;
        RS_EACH (view, catalog->layout.views)
            RS_EACH (block, view->blocks)
                if (&catalog->model.params.items[block->param] == param && block->rect.rows > 0)
                    reach = rs_max(reach, block->rect.row + block->rect.rows);
        if (reach < rs_param_held_rows(param))
            RS_TRY(rs_note(catalog, err,
                           "dropped %" PRIu64 " spare row(s) of '%s' beyond row %" PRIu64,
                           rs_param_held_rows(param) - reach, param->name, reach));
    }
    return RS_OK;
}
