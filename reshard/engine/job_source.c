/* From the shards that all ranks declare to the metadata of a source. */
#include "engine/job_source.h"

#include "checkpoint/rank_boxes.h"
#include "family/adapters.h"
#include "family/binder.h"
#include "family/scales.h"

/* One shard of one rank. */
typedef struct declaration {
    const rs_declared_shard *shard;
    int rank;
    size_t tensor;
    int slot;
} declaration;

typedef struct declarations {
    const declaration *items;
    size_t count;
} declarations;

typedef struct source_builder {
    rs_metadata *source;
    const rs_job_shards *job;
    rs_stored_tensors tensors; /* in the order of their weights' first declarations */
    rs_map by_name;
    RS_ARRAY(declaration) declared;
    rs_job_boxes *boxes;
    rs_local_boxes *held; /* (parameters, RS_MAX_SLOTS) */
    uint64_t *loads;      /* (ranks): the bytes that each has been given to write */
    rs_arena *scratch;
    rs_error *err;
} source_builder;

/* ---- Tensors. ---- */

static rs_status add_tensor(source_builder *d, const char *name, const rs_shape *shape,
                            const char *same_as) {
    rs_stored_tensor tensor = {.name = name,
                               .shape = *shape,
                               .has_shape = true,
                               .same_as = same_as,
                               .path = d->source->path};
    RS_TRY(rs_map_put(&d->by_name, name, d->tensors.count, d->scratch, d->err));
    RS_PUSH(d->tensors, tensor, d->scratch, d->err);
    return RS_OK;
}

static rs_status list_declarations(source_builder *d) {
    const rs_job_shards *job = d->job;
    for (int rank = 0; rank < job->ranks; rank++) {
        RS_EACH (shard, job->by_rank[rank]) {
            declaration next = {.shard = shard, .rank = rank};
            RS_TRY(rs_model_slot(&next.slot, &d->source->model, shard->slot, d->source->arena,
                                 d->err));
            if (next.slot == RS_WEIGHT && rs_map_get(&d->by_name, shard->name) == RS_NONE)
                RS_TRY(add_tensor(d, shard->name, &shard->whole, NULL));
            RS_PUSH(d->declared, next, d->scratch, d->err);
        }
    }
    RS_EACH (each, d->declared) {
        each->tensor = rs_map_get(&d->by_name, each->shard->name);
        if (each->tensor == RS_NONE)
            return rs_fail(d->err, RS_EUSAGE,
                           "rank %d declares the %s of '%s', but no rank declares its weight",
                           each->rank, each->shard->slot, each->shard->name);
    }
    if (d->declared.count == 0)
        return rs_fail(d->err, RS_EUSAGE, "no rank declares a shard, so there is nothing to save");
    return RS_OK;
}

static rs_status add_aliases(source_builder *d, const rs_declared_shard *shard) {
    for (const char *const *alias = shard->aliases; alias && *alias; alias++) {
        size_t known = rs_map_get(&d->by_name, *alias);
        if (known == RS_NONE)
            RS_TRY(add_tensor(d, *alias, &shard->whole, shard->name));
        else if (!rs_same(d->tensors.items[known].same_as, shard->name))
            return rs_fail(d->err, RS_EUSAGE,
                           "'%s' is an alias of '%s', but also another tensor; all ranks must "
                           "declare a tied tensor under the same name",
                           *alias, shard->name);
    }
    return RS_OK;
}

/* Without a config no name is interpreted, so each comes back as it was declared. */
static rs_status take_as_declared(source_builder *d) {
    rs_metadata *source = d->source;
    RS_EACH (tensor, d->tensors) {
        rs_shard shard;
        size_t param;
        if (tensor->same_as) {
            param = rs_map_get(&source->model.by_name, tensor->same_as);
            RS_TRY(rs_model_alias(&source->model, param, tensor->name, source->arena, d->err));
        } else {
            RS_TRY(rs_model_add(&param, &source->model, tensor->name, &tensor->shape, source->arena,
                                d->err));
        }
        source->model.params.items[param].is_opaque = true;
        RS_TRY(rs_shard_whole(&shard, tensor->name, &source->model, param, source->arena, d->err));
        shard.is_alias = tensor->same_as != NULL;
        tensor->shard = source->layout.shards.count;
        RS_PUSH(source->layout.shards, shard, source->arena, d->err);
    }
    return RS_OK;
}

static rs_status bind_tensors(source_builder *d, rs_notes *notes) {
    rs_metadata *source = d->source;
    const rs_family *family = source->model.family;
    const char *dialect = rs_same(d->job->dialect, RS_LOGICAL) ? NULL : d->job->dialect;
    if (dialect && !(family && rs_family_dialect(family, dialect)))
        return rs_fail(d->err, RS_EUSAGE,
                       "the shards are in dialect \"%s\", which needs the config of a family that "
                       "has it",
                       dialect);
    if (!source->model.config)
        return take_as_declared(d);
    rs_binding binding = {.metadata = source,
                          .notes = notes,
                          .framework = dialect ? rs_family_framework(family, dialect) : RS_LOGICAL};
    source->layout.dialect = dialect;
    if (rs_bind(binding, &d->tensors, d->err) != RS_OK)
        return d->err->status = d->err->status == RS_ECORRUPT ? RS_EUSAGE : d->err->status;
    if (dialect && !rs_same(source->layout.dialect, dialect))
        return rs_fail(d->err, RS_EUSAGE, "the shards' names are not those of dialect \"%s\"%s%s",
                       dialect, source->model.misfit ? ": " : "",
                       source->model.misfit ? source->model.misfit : "");
    return RS_OK;
}

/* ---- One slot of one tensor. ---- */

static int compare_places(const rs_declared_shard *a, const rs_declared_shard *b) {
    for (int axis = 0; axis < RS_MAX_DIMS; axis++) {
        if (a->start[axis] != b->start[axis])
            return rs_compare_u64(a->start[axis], b->start[axis]);
        if (a->size.dims[axis] != b->size.dims[axis])
            return rs_compare_u64(a->size.dims[axis], b->size.dims[axis]);
    }
    return a->begin != b->begin ? rs_compare_u64(a->begin, b->begin)
                                : rs_compare_u64(a->end, b->end);
}

static int by_slot_and_place(const void *left, const void *right) {
    const declaration *a = left;
    const declaration *b = right;
    if (a->tensor != b->tensor)
        return rs_compare_u64(a->tensor, b->tensor);
    int order = a->slot != b->slot ? a->slot - b->slot : compare_places(a->shard, b->shard);
    return order ? order : a->rank - b->rank;
}

static rs_status check_alike(const source_builder *d, declarations all) {
    const rs_declared_shard *first = all.items->shard;
    RS_EACH (other, all)
        if (other->shard->dtype != first->dtype ||
            !rs_shape_equal(&other->shard->whole, &first->whole))
            return rs_fail(d->err, RS_EUSAGE, "it is %s %s on rank %d, but %s %s on rank %d",
                           rs_dtype_name(first->dtype), rs_shape_label(&first->whole).text,
                           all.items->rank, rs_dtype_name(other->shard->dtype),
                           rs_shape_label(&other->shard->whole).text, other->rank);
    return RS_OK;
}

/* Of the ranks that declare the same elements, the one with least to write gets them. Shards come
 * by their first row, so boxes that end above it need no further look. */
static rs_status assign_boxes(rs_rank_boxes *boxes, source_builder *d, declarations all) {
    const declaration *end = all.items + all.count;
    uint64_t covered = 0;
    size_t above = 0;
    for (const declaration *next = all.items; next < end;) {
        const rs_declared_shard *shard = next->shard;
        rs_rank_box box = {.rank = next->rank, .size = shard->size};
        memcpy(box.start, shard->start, sizeof box.start);
        for (; next < end && compare_places(next->shard, shard) == 0; next++)
            box.rank = d->loads[next->rank] < d->loads[box.rank] ? next->rank : box.rank;
        while (above < boxes->count && box.size.ndim > 0 &&
               boxes->items[above].start[0] + boxes->items[above].size.dims[0] <= box.start[0])
            above++;
        size_t added = boxes->count;
        RS_TRY(rs_rank_boxes_add(boxes, above, &box, shard->begin, shard->end, d->source->arena,
                                 d->err));
        for (; added < boxes->count; added++) {
            uint64_t elements = rs_shape_elements(&boxes->items[added].size);
            d->loads[box.rank] += elements * rs_dtype_size(shard->dtype);
            covered += elements;
        }
    }
    const rs_shape *whole = &all.items->shard->whole;
    if (covered == rs_shape_elements(whole))
        return RS_OK;
    return rs_fail(d->err, RS_EUSAGE,
                   "the ranks' shards hold only %" PRIu64 " of its %" PRIu64
                   " elements, of shape %s; every element needs a rank",
                   covered, rs_shape_elements(whole), rs_shape_label(whole).text);
}

/* A slot that has not its weight's shape is one number, or state such as Adafactor's factors. */
static rs_status describe_slot(rs_slot *out, const source_builder *d, declarations all,
                               const rs_shard *tensor, const rs_rank_boxes *boxes) {
    const rs_declared_shard *first = all.items->shard;
    int slot = all.items->slot;
    bool is_reduced = !rs_shape_equal(&first->whole, &tensor->shape);
    bool is_number = first->whole.ndim <= 1 && rs_shape_elements(&first->whole) == 1;
    *out = (rs_slot){.dtype = first->dtype,
                     .origin = slot,
                     .is_average = rs_same(first->slot, RS_EMA),
                     .is_scalar = rs_slot_is_scalar(slot, &first->whole, &tensor->shape) ||
                                  (is_reduced && is_number && slot >= RS_MOMENT2)};
    if (out->is_scalar ? !is_number : is_reduced && (slot < RS_STANDARD_SLOTS || out->is_average))
        return rs_fail(d->err, RS_EUSAGE, "it has the shape %s, where %s is expected",
                       rs_shape_label(&first->whole).text,
                       out->is_scalar ? "one number" : rs_shape_label(&tensor->shape).text);
    RS_EACH (each, all)
        if (out->is_scalar && each->shard->begin < each->shard->end && each->shard->values)
            memcpy(&out->bits, each->shard->values, rs_dtype_size(out->dtype));
    if (out->is_scalar || !is_reduced)
        return RS_OK;
    if (!rs_shard_keeps_order(tensor) || !rs_rank_boxes_are_flat(boxes, &first->whole))
        return rs_fail(d->err, RS_EUNSUPPORTED,
                       "it has a shape of its own, %s, which is supported only in flat ranges, and "
                       "for a parameter that is not fused or reordered",
                       rs_shape_label(&first->whole).text);
    out->shape = &first->whole;
    return RS_OK;
}

/* Appends what `box` has beyond the boxes [first, end). */
static rs_status hold_rest(rs_local_boxes *held, size_t first, size_t end, const rs_local_box *box,
                           rs_rect rect, const source_builder *d) {
    rs_rect met = {0};
    while (first < end && rs_rect_area(met) == 0)
        met = rs_rect_overlap(rect, held->items[first++].rect);
    if (rs_rect_area(met) == 0) {
        rs_local_box part = *box;
        part.first = rs_local_box_index(box, rect);
        part.rect = rect;
        RS_PUSH(*held, part, d->source->arena, d->err);
        return RS_OK;
    }
    uint64_t below = met.row + met.rows;
    uint64_t right = met.col + met.cols;
    const rs_rect around[] = {
        {.row = rect.row, .col = rect.col, .rows = met.row - rect.row, .cols = rect.cols},
        {.row = below, .col = rect.col, .rows = rect.row + rect.rows - below, .cols = rect.cols},
        {.row = met.row, .col = rect.col, .rows = met.rows, .cols = met.col - rect.col},
        {.row = met.row, .col = right, .rows = met.rows, .cols = rect.col + rect.cols - right},
    };
    for (size_t i = 0; i < RS_COUNT(around); i++)
        if (rs_rect_area(around[i]) > 0)
            RS_TRY(hold_rest(held, first, end, box, around[i], d));
    return RS_OK;
}

static rs_status hold(source_builder *d, const declaration *own, const rs_shard *tensor,
                      rs_arena *scratch) {
    rs_shard whole = *tensor;
    rs_local_boxes boxes = {0};
    if (!rs_shape_equal(&own->shard->whole, &tensor->shape))
        RS_TRY(rs_shard_reduced(&whole, tensor, &own->shard->whole, scratch, d->err));
    RS_TRY(rs_add_local_boxes(&boxes, own->shard, &whole, scratch, d->err));
    RS_EACH (box, boxes) {
        rs_local_boxes *held = &d->held[box->param * RS_MAX_SLOTS + own->slot];
        size_t earlier = held->count; /* the boxes of one shard do not meet each other */
        while (earlier > 0 && held->items[earlier - 1].shard == own->shard)
            earlier = held->items[0].shard == own->shard ? 0 : earlier - 1;
        RS_TRY(hold_rest(held, 0, earlier, box, box->rect, d));
    }
    return RS_OK;
}

static rs_status add_slot(source_builder *d, declarations all) {
    size_t index = d->tensors.items[all.items->tensor].shard;
    int number = all.items->slot;
    if (index == RS_NONE) /* a buffer that the model rebuilds */
        return RS_OK;
    const rs_shard *tensor = &d->source->layout.shards.items[index];
    rs_rank_boxes *boxes = &d->boxes->boxes[index * RS_MAX_SLOTS + number];
    rs_slot slot;
    RS_TRY(check_alike(d, all));
    RS_TRY(assign_boxes(boxes, d, all));
    RS_TRY(describe_slot(&slot, d, all, tensor, boxes));
    RS_EACH (box, tensor->boxes) {
        rs_param *param = &d->source->model.params.items[box->param];
        if (rs_param_has(param, number) && param->slots[number].dtype != slot.dtype)
            return rs_fail(d->err, RS_EUSAGE, "it is %s, but another tensor has '%s' in %s",
                           rs_dtype_name(slot.dtype), param->name,
                           rs_dtype_name(param->slots[number].dtype));
        param->slots[number] = slot;
    }
    if (slot.is_scalar)
        boxes->count = 0;
    RS_EACH (each, all)
        if (each->rank == d->job->rank && !slot.is_scalar)
            RS_TRY_IN_SCRATCH(scratch, hold(d, each, tensor, &scratch));
    return RS_OK;
}

/* ---- The source. ---- */

const rs_local_boxes *rs_job_source_held(const rs_metadata *source, size_t param, int slot) {
    const rs_local_boxes *held = rs_metadata_stored(source)->provider_state;
    return &held[param * RS_MAX_SLOTS + slot];
}

static rs_status provide(const rs_metadata *source, const rs_matrix *values, size_t param, int slot,
                         rs_rect rect, rs_error *err) {
    uint64_t filled = 0;
    RS_EACH (box, *rs_job_source_held(source, param, slot)) {
        rs_rect part = rs_rect_overlap(box->rect, rect);
        if (rs_rect_area(part) == 0)
            continue;
        rs_matrix from = rs_local_box_values(box, part);
        rs_matrix to = rs_part_of(values, rect, part);
        rs_matrix_copy(&to, &from);
        filled += rs_rect_area(part);
    }
    if (filled == rs_rect_area(rect))
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "the target needs more of the %s of '%s' than this rank holds; save in another "
                   "format, and convert that",
                   source->model.slot_names[slot], source->model.params.items[param].name);
}

static rs_status allocate_tables(source_builder *d) {
    rs_metadata *source = d->source;
    size_t params = source->model.params.count;
    RS_NEW(d->loads, d->job->ranks, d->scratch, d->err);
    RS_NEW(d->held, params * RS_MAX_SLOTS, source->arena, d->err);
    RS_NEW(d->boxes, 1, source->arena, d->err);
    RS_NEW(d->boxes->boxes, source->layout.shards.count * RS_MAX_SLOTS, source->arena, d->err);
    RS_NEW(d->boxes->shards, params, source->arena, d->err);
    d->boxes->ranks = d->job->ranks;
    for (size_t param = 0; param < params; param++)
        d->boxes->shards[param] = RS_NONE;
    for (size_t shard = source->layout.shards.count; shard-- > 0;)
        d->boxes->shards[source->layout.shards.items[shard].boxes.items[0].param] = shard;
    source->format_state = d->boxes;
    source->provide = provide;
    source->provider_state = d->held;
    return RS_OK;
}

static rs_status describe(source_builder d, rs_notes *notes, rs_arena *scratch) {
    rs_metadata *source = d.source;
    d.scratch = scratch;
    source->format = RS_MEMORY_FORMAT;
    RS_TRY(list_declarations(&d));
    RS_EACH (each, d.declared)
        if (each->slot == RS_WEIGHT)
            RS_TRY(add_aliases(&d, each->shard));
    RS_TRY(bind_tensors(&d, notes));
    RS_TRY(allocate_tables(&d));
    RS_SORT(d.declared, by_slot_and_place);
    const declaration *end = d.declared.items + d.declared.count;
    for (declarations all = {.items = d.declared.items}; all.items < end; all.items += all.count) {
        all.count = 1;
        while (all.items + all.count < end && all.items[all.count].tensor == all.items->tensor &&
               all.items[all.count].slot == all.items->slot)
            all.count++;
        if (add_slot(&d, all) != RS_OK)
            return rs_wrap(d.err, "the %s of '%s'", all.items->shard->slot, all.items->shard->name);
    }
    rs_model_link_scales(&source->model);
    RS_TRY(rs_metadata_index(source, d.err));
    bool omits_base = rs_model_omits_base(&source->model);
    if (rs_metadata_check(source, omits_base ? rs_param_is_absent_base : NULL, NULL, d.err) ==
        RS_OK)
        return RS_OK;
    d.err->status = RS_EUSAGE;
    return rs_wrap(d.err, "the shards lack state, so their checkpoint could not be read");
}

rs_status rs_job_source_make(rs_metadata *source, const rs_job_shards *shards, rs_notes *notes,
                             rs_error *err) {
    RS_TRY_IN_SCRATCH(
        scratch,
        describe((source_builder){.source = source, .job = shards, .err = err}, notes, &scratch));
    return RS_OK;
}
