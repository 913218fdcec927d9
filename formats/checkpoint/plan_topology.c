/* A target's topology: what was asked for, and otherwise the reference's, where that can stand. */
#include "checkpoint/format.h"
#include "planning.h"

#include "family/family.h"

#define HIGHEST_SUGGESTION 128
#define MOST_SUGGESTIONS 24

typedef struct degree {
    const char *name;
    size_t offset;
    unsigned needs; /* of the format */
} degree;

static const degree degrees[] = {
    {.name = "tp", .offset = offsetof(rs_topology, tp), .needs = RS_HAS_TP},
    {.name = "pp", .offset = offsetof(rs_topology, pp), .needs = RS_HAS_PP},
    {.name = "vpp", .offset = offsetof(rs_topology, vpp), .needs = RS_HAS_PP},
    {.name = "ep", .offset = offsetof(rs_topology, ep), .needs = RS_HAS_EP},
    {.name = "sharding", .offset = offsetof(rs_topology, sharding), .needs = RS_HAS_SHARDING},
    {.name = "dp", .offset = offsetof(rs_topology, dp), .needs = RS_HAS_SHARDING},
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

static rs_status merge_sharding(rs_plan *target, rs_error *err) {
    const rs_request *request = target->request;
    const rs_topology *before = &target->reference->layout.topology;
    rs_topology *topology = &target->metadata.layout.topology;
    if (request->strategy)
        topology->strategy = request->strategy - 1;
    if (topology->sharding == 1)
        topology->strategy = RS_V1;
    if (request->topology.segment_elements)
        topology->segment_elements = request->topology.segment_elements;
    /* Less than a whole MiB is no setting that a job could be given. */
    if (topology->bucket_bytes % RS_MIB != 0 && topology->sharding != before->sharding)
        topology->bucket_bytes = RS_DEFAULT_BUCKET_BYTES;
    if (request->topology.bucket_bytes)
        topology->bucket_bytes = request->topology.bucket_bytes;
    bool can_overlap = topology->pp > 1 && topology->strategy == RS_V2;
    if (request->overlap == RS_YES && !can_overlap)
        return rs_fail(err, RS_EUSAGE,
                       "--overlap changes files only with a pipeline and sharding v2");
    topology->overlap = can_overlap && rs_chosen(request->overlap, topology->overlap);
    return RS_OK;
}

rs_status rs_plan_topology(rs_plan *target, bool has_rank_files, rs_error *err) {
    const rs_format *format = target->format;
    const rs_request *request = target->request;
    const rs_layout *reference = &target->reference->layout;
    rs_layout *layout = &target->metadata.layout;
    rs_topology *topology = &layout->topology;
    *topology = reference->topology;
    RS_TRY(merge_degrees(topology, &request->topology, format, err));
    if (!has_rank_files && !rs_model_is_trained(&target->metadata.model))
        topology->sharding = 1;
    size_t listed = request->topology.stage_layers.count;
    if (listed > 1 && !(format->parallelism & RS_HAS_PP))
        return rs_fail(err, RS_EUSAGE, "--stage-layers does not apply to format %s", format->name);
    if (listed > 0 && !request->topology.pp)
        topology->pp = (int)rs_max(listed / topology->vpp, 1);
    if (listed > 0 && !request->topology.vpp)
        topology->vpp = (int)rs_max(listed / topology->pp, 1);
    if (listed > 0 || topology->pp != reference->topology.pp ||
        topology->vpp != reference->topology.vpp)
        topology->stage_layers = request->topology.stage_layers;
    rs_variant *variant = &layout->variant;
    *variant = reference->variant;
    variant->fuse_qkv = rs_chosen(request->fuse_qkv, variant->fuse_qkv);
    variant->fuse_ffn = rs_chosen(request->fuse_ffn, variant->fuse_ffn);
    return merge_sharding(target, err);
}

/* ---- Whether it is possible, and if not, what would be. ---- */

rs_status rs_check_layout(rs_layout *layout, const rs_model *model, const rs_format *format,
                          rs_arena *arena, rs_error *err) {
    RS_TRY(rs_topology_check(&layout->topology, err));
    if (format->check)
        RS_TRY(format->check(&layout->topology, err));
    RS_TRY(rs_layout_make_recipes(layout, model, arena, err));
    return model->family ? rs_layout_check(layout, model, arena, err) : RS_OK;
}

static bool allows(const rs_plan *target, const rs_format *format, const degree *d, int value) {
    const rs_model *model = &target->metadata.model;
    rs_layout trial = target->metadata.layout;
    rs_error ignored;
    trial.topology = rs_single_rank;
    if (rs_same(d->name, "vpp"))
        trial.topology.pp = target->metadata.layout.topology.pp;
    *value_of(&trial.topology, d) = value;
    if (rs_topology_check(&trial.topology, &ignored) != RS_OK ||
        (format->check && format->check(&trial.topology, &ignored) != RS_OK))
        return false;
    /* Making recipes is slow for a large model, and those at hand show what every degree divides.
     */
    if (value > 1 && trial.recipes)
        return rs_layout_check_degrees(&trial, model, &ignored) == RS_OK;
    rs_arena scratch = {0};
    rs_status status = trial.recipes ? rs_layout_check(&trial, model, &scratch, &ignored)
                                     : rs_check_layout(&trial, model, format, &scratch, &ignored);
    rs_arena_free(&scratch);
    return status == RS_OK;
}

static void suggest_degrees(const rs_plan *target, const rs_format *format, rs_error *err) {
    for (const degree *d = degrees; d < degrees + RS_COUNT(degrees); d++) {
        int asked = *value_of(&target->metadata.layout.topology, d);
        if (asked == 1 || allows(target, format, d, asked) || !allows(target, format, d, 1))
            continue;
        rs_error_append(err, "; %s can be 1", d->name);
        int listed = 1;
        for (int value = 2; value <= HIGHEST_SUGGESTION && listed <= MOST_SUGGESTIONS; value++)
            if (allows(target, format, d, value))
                rs_error_append(err, ++listed <= MOST_SUGGESTIONS ? ", %d" : ", %d...", value);
    }
}

rs_status rs_check_or_suggest(rs_plan *target, const rs_format *format, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_topology *topology = &metadata->layout.topology;
    rs_status status =
        rs_check_layout(&metadata->layout, &metadata->model, format, metadata->arena, err);
    const rs_topology *asked = &target->request->topology;
    if (status == RS_EUSAGE && topology->vpp > 1 && !asked->vpp && !asked->stage_layers.count) {
        if (topology->pp > 1)
            RS_TRY(rs_note(&target->report.notes, err,
                           "vpp is 1: the source's %d does not fit pp %d", topology->vpp,
                           topology->pp));
        topology->vpp = 1;
        topology->stage_layers = asked->stage_layers;
        status = rs_check_layout(&metadata->layout, &metadata->model, format, metadata->arena, err);
    }
    if (status == RS_EUSAGE)
        suggest_degrees(target, format, err);
    return status;
}
