#include "settle.h"

#include "layout/family.h"

#define HIGHEST_SUGGESTION 128
#define MOST_SUGGESTIONS 24

/* ---- The topology: what was asked for, and otherwise the pattern's, where that can stand. ---- */

typedef struct degree {
    const char *name;
    size_t offset;
    unsigned needs; /* of the format */
} degree;

static const degree degrees[] = {
    {"tp", offsetof(rs_topology, tp), RS_HAS_TP},
    {"pp", offsetof(rs_topology, pp), RS_HAS_PP},
    {"vpp", offsetof(rs_topology, vpp), RS_HAS_PP},
    {"ep", offsetof(rs_topology, ep), RS_HAS_EP},
    {"sharding", offsetof(rs_topology, sharding), RS_HAS_SHARDING},
    {"dp", offsetof(rs_topology, dp), RS_HAS_SHARDING},
};

static int *value_of(const rs_topology *topology, const degree *d) {
    return (int *)((char *)topology + d->offset);
}

static rs_status merge_degrees(rs_topology *topology, const rs_topology *asked,
                               const rs_format *format, rs_error *err) {
    for (const degree *d = degrees; d < degrees + RS_COUNT(degrees); d++) {
        int wanted = *value_of(asked, d);
        bool is_expressible = format->parallelism & d->needs;
        if (wanted > 1 && !is_expressible && !(format->cut_by_loader & d->needs))
            return rs_fail(err, RS_EUSAGE,
                           "--%s does not apply to format %s, whose files are the same for any %s",
                           d->name, format->name, d->name);
        if (wanted > 0 || !is_expressible)
            *value_of(topology, d) = is_expressible ? wanted : 1;
    }
    return RS_OK;
}

static rs_status note_idle_options(rs_target *target, rs_error *err) {
    const rs_request *request = target->request;
    const rs_topology *topology = &target->catalog.layout.topology;
    if (request->strategy && request->strategy - 1 != (int)topology->strategy)
        RS_TRY(rs_note(&target->catalog, err, "--strategy has no effect without --sharding"));
    if (request->topology.bucket_bytes && (topology->strategy != RS_V2 || topology->overlap))
        RS_TRY(
            rs_note(&target->catalog, err, "--bucket-mb has an effect only in v2 without overlap"));
    if (request->topology.segment_elements && topology->strategy != RS_STAGE3)
        RS_TRY(rs_note(&target->catalog, err, "--segment-size has an effect only in stage3"));
    return RS_OK;
}

static rs_status merge_sharding(rs_target *target, rs_error *err) {
    const rs_request *request = target->request;
    const rs_topology *before = &target->pattern->layout.topology;
    rs_topology *topology = &target->catalog.layout.topology;
    if (request->strategy)
        topology->strategy = request->strategy - 1;
    if (topology->sharding == 1)
        topology->strategy = RS_V1;
    if (request->topology.segment_elements)
        topology->segment_elements = request->topology.segment_elements;
    /* Less than a whole MiB is no setting that a job could be given. */
    if (topology->bucket_bytes % RS_MIB != 0 && topology->sharding != before->sharding)
        topology->bucket_bytes = RS_DEFAULT_BUCKET_BYTES;
    bool is_paddle2 = target->catalog.layout.variant.is_paddle2;
    if (is_paddle2 && !target->pattern->layout.variant.is_paddle2)
        topology->bucket_bytes = RS_DEFAULT_BUCKET_BYTES;
    if (request->topology.bucket_bytes)
        topology->bucket_bytes = request->topology.bucket_bytes;
    if (is_paddle2 && request->topology.bucket_bytes &&
        topology->bucket_bytes != RS_DEFAULT_BUCKET_BYTES)
        return rs_fail(err, RS_EUSAGE, "PaddleNLP 2.x has no buffer size but 256 MiB");
    bool can_overlap = topology->pp > 1 && topology->strategy == RS_V2;
    if (request->overlap == RS_YES && !can_overlap)
        return rs_fail(err, RS_EUSAGE,
                       "--overlap changes files only with a pipeline and sharding v2");
    topology->overlap = can_overlap && rs_chosen(request->overlap, topology->overlap);
    return note_idle_options(target, err);
}

static rs_status merge_request(rs_target *target, const rs_format *format, rs_error *err) {
    const rs_request *request = target->request;
    const rs_layout *pattern = &target->pattern->layout;
    rs_layout *layout = &target->catalog.layout;
    rs_topology *topology = &layout->topology;
    *topology = pattern->topology;
    RS_TRY(merge_degrees(topology, &request->topology, format, err));
    if (!rs_model_is_trained(&target->catalog.model) && topology->sharding > 1) {
        if (request->topology.sharding > 1)
            RS_TRY(rs_note(&target->catalog, err,
                           "there is no optimizer state for --sharding to cut"));
        topology->sharding = 1;
    }
    size_t listed = request->topology.stage_layers.count;
    if (listed > 1 && !(format->parallelism & RS_HAS_PP))
        return rs_fail(err, RS_EUSAGE, "--stage-layers does not apply to format %s", format->name);
    if (listed > 0 && !request->topology.pp)
        topology->pp = (int)rs_max(listed / topology->vpp, 1);
    if (listed > 0 && !request->topology.vpp)
        topology->vpp = (int)rs_max(listed / topology->pp, 1);
    if (listed > 0 || topology->pp != pattern->topology.pp ||
        topology->vpp != pattern->topology.vpp)
        topology->stage_layers = request->topology.stage_layers;
    rs_variant *variant = &layout->variant;
    *variant = pattern->variant;
    variant->fuse_qkv = rs_chosen(request->fuse_qkv, variant->fuse_qkv);
    variant->fuse_ffn = rs_chosen(request->fuse_ffn, variant->fuse_ffn);
    variant->sequence_parallel = rs_chosen(request->sequence_parallel, variant->sequence_parallel);
    variant->is_paddle2 = rs_chosen(request->is_paddle2, variant->is_paddle2);
    target->catalog.is_plain =
        request->is_plain || (target->pattern != target->source && target->pattern->is_plain);
    return merge_sharding(target, err);
}

/* ---- Whether it is possible, and if not, what would be. ---- */

static rs_status check_layout(const rs_layout *layout, const rs_model *model,
                              const rs_format *format, rs_error *err) {
    RS_TRY(rs_topology_check(&layout->topology, err));
    if (format->check)
        RS_TRY(format->check(&layout->topology, err));
    if (layout->dialect && model->family)
        RS_TRY_IN_SCRATCH(scratch, rs_layout_check(layout, model, &scratch, err));
    return RS_OK;
}

static bool allows(const rs_target *target, const rs_format *format, const degree *d, int value) {
    rs_layout trial = target->catalog.layout;
    rs_error ignored;
    trial.topology = rs_single_rank;
    if (rs_same(d->name, "vpp"))
        trial.topology.pp = target->catalog.layout.topology.pp;
    *value_of(&trial.topology, d) = value;
    return check_layout(&trial, &target->catalog.model, format, &ignored) == RS_OK;
}

static void suggest_degrees(const rs_target *target, const rs_format *format, rs_error *err) {
    for (const degree *d = degrees; d < degrees + RS_COUNT(degrees); d++) {
        if (allows(target, format, d, *value_of(&target->catalog.layout.topology, d)) ||
            !allows(target, format, d, 1))
            continue;
        rs_error_append(err, "; %s can be 1", d->name);
        int listed = 1;
        for (int value = 2; value <= HIGHEST_SUGGESTION && listed <= MOST_SUGGESTIONS; value++)
            if (allows(target, format, d, value))
                rs_error_append(err, ++listed <= MOST_SUGGESTIONS ? ", %d" : ", %d...", value);
    }
}

static rs_status check_or_suggest(rs_target *target, const rs_format *format, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_topology *topology = &catalog->layout.topology;
    rs_status status = check_layout(&catalog->layout, &catalog->model, format, err);
    const rs_topology *asked = &target->request->topology;
    if (status == RS_EUSAGE && topology->vpp > 1 && !asked->vpp && !asked->stage_layers.count) {
        if (topology->pp > 1)
            RS_TRY(rs_note(catalog, err, "vpp is 1: the source's %d does not fit pp %d",
                           topology->vpp, topology->pp));
        topology->vpp = 1;
        topology->stage_layers = asked->stage_layers;
        status = check_layout(&catalog->layout, &catalog->model, format, err);
    }
    if (status == RS_EUSAGE)
        suggest_degrees(target, format, err);
    return status;
}

/* ---- The views. ---- */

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
    RS_TRY(merge_request(target, format, err));
    RS_TRY(choose_dialect(target, format, framework, err));
    if (can_copy_views(layout, &pattern->layout, framework, format)) {
        RS_TRY(check_layout(layout, &catalog->model, format, err));
        return rs_layout_copy_views(layout, &catalog->model, &pattern->layout, &pattern->model,
                                    catalog->arena, err);
    }
    RS_TRY(heed_dialect(target, format, err));
    RS_TRY(check_or_suggest(target, format, err));
    layout->keeps_spare_rows = format->parallelism & RS_HAS_TP &&
                               layout->topology.tp == target->source->layout.topology.tp;
    if (catalog->model.family)
        RS_TRY(rs_layout_build(layout, &catalog->model, catalog->arena, err));
    return add_unruled_views(target, format, framework, err);
}
