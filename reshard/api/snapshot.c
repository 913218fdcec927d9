/* What one rank of a topology owns. snapshot_save.c saves it, and snapshot_load.c loads it. */
#include "snapshot.h"

#include "blank.h"

#include <stdlib.h>

#define PART_ALIGNMENT 64

/* The layout is the one that a conversion with the same options would write. */
static rs_status plan_layout(rs_snapshot *s, const char *config, const rs_options *options,
                             rs_error *err) {
    rs_disk *disk;
    rs_request request = options->request;
    rs_conversion trial = {.source = &s->whole, .request = &request, .destination = "checkpoint"};
    if (options->like || request.dialect ||
        (options->format && !rs_same(options->format, "native")))
        return rs_fail(err, RS_EUSAGE,
                       "a snapshot takes no --to, --like or --dialect: it is saved as native, and "
                       "rs_convert makes any other format of that");
    request.drops = (rs_names){0};
    request.topology.stage_layers = (rs_indices){0};
    RS_EACH (layers, options->request.topology.stage_layers)
        RS_PUSH(request.topology.stage_layers, *layers, &s->arena, err);
    RS_TRY(rs_disk_new(&disk, s->options.io, &s->arena, err));
    RS_TRY(rs_blank_state(&s->whole, config, options->open.rules_path, disk, &s->arena, err));
    RS_TRY(rs_format_named(&trial.format, "native", err));
    RS_TRY(rs_conversion_plan(&trial, &s->arena, err));
    s->whole.model = trial.target.metadata.model;
    s->whole.layout = trial.target.metadata.layout;
    RS_EACH (param, s->whole.model.params)
        for (int slot = 0; slot < s->whole.model.slot_count; slot++)
            param->slots[slot].origin = slot;
    return RS_OK;
}

static rs_status fit_job(rs_snapshot *s, int asked_dp, rs_error *err) {
    rs_topology *topology = &s->whole.layout.topology;
    const rs_job *job = &s->job;
    s->writers = rs_cell_count(topology) * topology->sharding;
    int dp = job->ranks / (s->writers / topology->ep);
    RS_TRY(rs_job_check(job, err));
    if (job->ranks % s->writers != 0 || (asked_dp && asked_dp != dp))
        return rs_fail(err, RS_EUSAGE,
                       "%d rank(s) do not fit %s; leave out dp, and give degrees whose product "
                       "divides the number of ranks",
                       job->ranks, rs_topology_label(topology).text);
    topology->dp = dp;
    return rs_topology_check(topology, err);
}

/* A part's columns are whole indices of its tensor's second axis. */
static rs_local_shard shard_of(const rs_part *part, const rs_shape *shape) {
    rs_local_shard shard = {.struct_size = sizeof shard,
                            .name = part->name,
                            .slot = part->slot,
                            .dtype = part->dtype,
                            .ndim = shape->ndim,
                            .start = {part->row},
                            .is_flat = true,
                            .first = part->first,
                            .length = part->count,
                            .values = part->values};
    memcpy(shard.shape, shape->dims, sizeof shard.shape);
    memcpy(shard.count, shape->dims, sizeof shard.count);
    shard.count[0] = part->rows;
    if (shape->ndim > 1) {
        uint64_t inner = rs_shape_cols(shape) / shape->dims[1];
        shard.start[1] = part->col / inner;
        shard.count[1] = part->cols / inner;
    }
    return shard;
}

/* `has_parts` (parameters) says which have theirs already. */
static rs_status add_parts(rs_snapshot *s, const rs_flat_range *flat_range, bool *has_parts,
                           rs_error *err) {
    const rs_model *model = &s->whole.model;
    const rs_shard *shard = &s->whole.layout.shards.items[flat_range->shard];
    const rs_box *box = shard->boxes.items;
    const rs_param *param = rs_shard_param(shard, model);
    uint64_t area = rs_rect_area(box->rect);
    if (flat_range->begin >= area)
        return RS_OK;
    if (shard->boxes.count != 1 || shard->is_transposed || box->gap || has_parts[box->param] ||
        box->rect.cols != rs_shard_cols(shard))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "a snapshot cannot hold '%s', of which a rank has no plain rectangle; "
                       "choose a tp that divides it",
                       shard->name);
    has_parts[box->param] = true;
    uint64_t count = rs_min(flat_range->length, area - flat_range->begin);
    for (int slot = 0; slot < model->slot_count; slot++) {
        if (!rs_param_has_tensor(param, slot))
            continue;
        rs_dtype dtype = param->slots[slot].dtype;
        uint64_t bytes = count * rs_dtype_size(dtype);
        char *values;
        RS_NEW(values, bytes + PART_ALIGNMENT, &s->arena, err);
        values += -(uintptr_t)values % PART_ALIGNMENT;
        rs_part part = {
            .name = param->name,
            .slot = model->slot_names[slot],
            .dtype = rs_dtype_name(dtype),
            .row = box->rect.row,
            .col = box->rect.col,
            .rows = box->rect.rows,
            .cols = box->rect.cols,
            .first = flat_range->begin,
            .count = count,
            .values = values,
            .bytes = bytes,
        };
        RS_PUSH(s->parts, part, &s->arena, err);
        RS_PUSH(s->shards, shard_of(&part, &param->shape), &s->arena, err);
    }
    return RS_OK;
}

/* The lowest global rank with this cell and sharding rank. Ranks are ordered by ep, sharding, pp
 * and tp, from the slowest axis to the fastest. */
static int rank_at(const rs_topology *topology, rs_cell cell, int sharding_rank) {
    int data_rank = cell.ep * topology->sharding + sharding_rank;
    return (data_rank * topology->pp + cell.pp) * topology->tp + cell.tp;
}

static rs_status set_up(rs_snapshot *s, const char *config, const rs_options *options,
                        rs_error *err) {
    const rs_layout *layout = &s->whole.layout;
    s->options = (rs_options){
        .io = options->io ? options->io : &rs_posix_io,
        .resources = {.memory = options->resources.memory, .threads = options->resources.threads},
        .format = "native",
        .replaces = options->replaces,
    };
    if (options->is_dry_run || options->verifies)
        return rs_fail(err, RS_EUSAGE,
                       "a snapshot takes neither --dry-run nor --verify; rs_verify checks a save");
    RS_EACH (list, options->request.drops) {
        const char *copy;
        RS_TRY(rs_arena_printf(&copy, &s->arena, err, "%s", *list));
        RS_PUSH(s->drops, copy, &s->arena, err);
    }
    RS_TRY(plan_layout(s, config, options, err));
    RS_TRY(fit_job(s, options->request.topology.dp, err));
    bool *has_parts;
    RS_NEW(has_parts, s->whole.model.params.count, &s->arena, err);
    RS_EACH (shard, layout->shards) {
        size_t index = shard - layout->shards.items;
        rs_span ranges = rs_layout_flat_ranges(layout, index);
        /* A shard that the optimizer is not given is the first sharding rank's. */
        rs_flat_range whole = {.shard = index, .length = rs_shape_elements(&shard->shape)};
        rs_flat_ranges owners = {.items = &whole, .count = !shard->is_alias};
        if (ranges.begin < ranges.end)
            owners = (rs_flat_ranges){.items = &layout->flat_ranges.items[ranges.begin],
                                      .count = ranges.end - ranges.begin};
        RS_EACH (range, owners)
            if (rank_at(&layout->topology, shard->cell, range->rank) == s->job.rank % s->writers)
                RS_TRY(add_parts(s, range, has_parts, err));
    }
    return RS_OK;
}

rs_status rs_snapshot_new(rs_snapshot **out, const char *config, const rs_job *job,
                          const rs_options *options, rs_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out)
        return rs_out_of_memory(err);
    (*out)->job = *job;
    rs_status status = set_up(*out, config, options ? options : &(rs_options){0}, err);
    if (status != RS_OK) {
        rs_snapshot_free(*out);
        *out = NULL;
    }
    return status;
}

void rs_snapshot_free(rs_snapshot *snapshot) {
    rs_error ignored;
    if (!snapshot)
        return;
    rs_snapshot_wait(snapshot, &ignored);
    rs_arena_free(&snapshot->arena);
    free(snapshot);
}

const rs_part *rs_snapshot_part(const rs_snapshot *snapshot, size_t index) {
    return index < snapshot->parts.count ? &snapshot->parts.items[index] : NULL;
}
