/* Finding the stored boxes of each slot, and checking that they cover it exactly. */
#include "tensor/metadata.h"

#include "store/checksums.h"
#include "tensor/file_index.h"

static int by_position(const void *left, const void *right) {
    const rs_extent *a = left;
    const rs_extent *b = right;
    if (a->shard != b->shard)
        return rs_compare_u64(a->shard, b->shard);
    if (a->slot != b->slot)
        return a->slot - b->slot;
    return a->begin != b->begin ? rs_compare_u64(a->begin, b->begin)
                                : rs_compare_u64(rs_extent_first_file(a), rs_extent_first_file(b));
}

static int by_parameter(const void *left, const void *right) {
    const rs_stored_box *a = left;
    const rs_stored_box *b = right;
    if (a->box->param != b->box->param)
        return rs_compare_u64(a->box->param, b->box->param);
    if (a->slot != b->slot)
        return a->slot - b->slot;
    if (a->extents.items != b->extents.items)
        return a->extents.items < b->extents.items ? -1 : 1;
    return (a->box > b->box) - (a->box < b->box);
}

/* A slot with a shape of its own is stored as a tensor of that shape, whatever its shard is. */
static rs_status reshape_shard(const rs_shard **shard, const rs_shape *shape, rs_arena *arena,
                               rs_error *err) {
    rs_shard *own;
    RS_NEW(own, 1, arena, err);
    RS_TRY(rs_shard_reduced(own, *shard, shape, arena, err));
    *shard = own;
    return RS_OK;
}

/* Adds the stored boxes of the shard and slot whose extents start at `first`, and counts those. */
static rs_status add_stored_boxes(size_t *count, rs_metadata *metadata, rs_extent *first,
                                  rs_error *err) {
    const rs_extent *end = metadata->extents.items + metadata->extents.count;
    rs_extent *next = first + 1;
    for (; next < end && next->shard == first->shard && next->slot == first->slot; next++)
        next->is_replica = next->begin == next[-1].begin && next->count == next[-1].count;
    *count = next - first;
    const rs_shard *shard = &metadata->layout.shards.items[first->shard];
    const rs_shape *own = rs_shard_param(shard, &metadata->model)->slots[first->slot].shape;
    if (own)
        RS_TRY(reshape_shard(&shard, own, metadata->arena, err));
    RS_EACH (box, shard->boxes) {
        rs_stored_box stored_box = {
            .shard = shard,
            .box = box,
            .slot = first->slot,
            .extents = {.items = first, .count = *count},
        };
        if (rs_rect_area(box->rect) > 0)
            RS_PUSH(metadata->stored_boxes, stored_box, metadata->arena, err);
    }
    return RS_OK;
}

static bool repeats_earlier(const rs_stored_box *stored_box, const rs_stored_box *first_of_param) {
    for (const rs_stored_box *other = first_of_param; other < stored_box; other++)
        if (other->slot == stored_box->slot && !other->is_replica &&
            rs_rect_area(rs_rect_overlap(other->box->rect, stored_box->box->rect)) > 0)
            return true;
    return false;
}

rs_status rs_metadata_index(rs_metadata *metadata, rs_error *err) {
    RS_EACH (file, metadata->files)
        rs_checksums_sort(*file);
    RS_SORT(metadata->extents, by_position);
    metadata->stored_boxes.count = 0;
    for (size_t i = 0, count = 0; i < metadata->extents.count; i += count)
        RS_TRY(add_stored_boxes(&count, metadata, &metadata->extents.items[i], err));
    RS_SORT(metadata->stored_boxes, by_parameter);
    RS_NEW(metadata->first_stored_box, metadata->model.params.count + 1, metadata->arena, err);
    rs_stored_box *stored_boxes = metadata->stored_boxes.items;
    size_t at = 0;
    for (size_t param = 0; param < metadata->model.params.count; param++) {
        for (; at < metadata->stored_boxes.count && stored_boxes[at].box->param == param; at++)
            stored_boxes[at].is_replica = repeats_earlier(
                &stored_boxes[at], &stored_boxes[metadata->first_stored_box[param]]);
        metadata->first_stored_box[param + 1] = at;
    }
    return RS_OK;
}

rs_stored_boxes rs_metadata_stored_boxes(const rs_metadata *metadata, size_t param, int slot) {
    rs_stored_boxes found = {0};
    if (!metadata->first_stored_box)
        return found;
    for (size_t i = metadata->first_stored_box[param]; i < metadata->first_stored_box[param + 1];
         i++)
        if (metadata->stored_boxes.items[i].slot == slot && found.count++ == 0)
            found.items = &metadata->stored_boxes.items[i];
    return found;
}

static rs_status check_extents(const rs_metadata *metadata, const rs_stored_box *stored_box,
                               rs_error *err) {
    uint64_t elements = rs_shape_elements(&stored_box->shard->shape);
    uint64_t covered = 0;
    const char *path = metadata->path;
    RS_EACH (extent, stored_box->extents) {
        path = metadata->files.items[rs_extent_first_file(extent)]->path;
        if (extent->is_replica)
            continue;
        if (extent->begin != covered)
            return rs_fail(err, RS_ECORRUPT,
                           "%s holds it from element %" PRIu64 ", but the files before it reach "
                           "element %" PRIu64,
                           path, extent->begin, covered);
        covered += extent->count;
    }
    if (covered != elements)
        return rs_fail(err, RS_ECORRUPT,
                       "only %" PRIu64 " of its %" PRIu64 " elements are stored, the last of them "
                       "in %s; a rank's file is missing, or is from another checkpoint",
                       covered, elements, path);
    return RS_OK;
}

static rs_status check_slot(const rs_metadata *metadata, size_t index, int slot, rs_error *err) {
    const rs_param *param = &metadata->model.params.items[index];
    uint64_t elements = rs_param_held_rows(param) * rs_shape_cols(&param->shape);
    if (param->slots[slot].shape)
        elements = rs_shape_elements(param->slots[slot].shape);
    uint64_t covered = 0;
    const rs_extent *checked = NULL;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(metadata, index, slot);
    RS_EACH (stored_box, stored_boxes) {
        if (stored_box->extents.items != checked)
            RS_TRY(check_extents(metadata, stored_box, err));
        checked = stored_box->extents.items;
        covered += stored_box->is_replica ? 0 : rs_rect_area(stored_box->box->rect);
    }
    if (covered != elements)
        return rs_fail(err, RS_ECORRUPT,
                       "only %" PRIu64 " of its %" PRIu64 " elements are stored; a rank's file is "
                       "missing, or is from another checkpoint",
                       covered, elements);
    return RS_OK;
}

/* A frozen parameter has no optimizer state at all, and one of another optimizer has that one's
 * slots. Any other that has only some of Adam's has lost the rest. */
static bool lacks_slot(const rs_param *param, int slot, const bool *others_have) {
    if (rs_param_has(param, slot) || slot >= RS_STANDARD_SLOTS)
        return false;
    if (slot == RS_WEIGHT)
        return true;
    if (slot == RS_MASTER && param->slots[RS_WEIGHT].dtype == RS_F32)
        return false;
    bool has_own_slots = false;
    for (int own = RS_STANDARD_SLOTS; own < RS_MAX_SLOTS; own++)
        if (slot == RS_MOMENT2 && param->slots[own].shape) /* factors take its place */
            return false;
    for (int own = RS_STANDARD_SLOTS; own < RS_MAX_SLOTS; own++)
        has_own_slots |= rs_param_has_tensor(param, own) && !param->slots[own].is_average;
    if (slot > RS_MASTER && has_own_slots && !rs_param_has(param, RS_MOMENT1) &&
        !rs_param_has(param, RS_MOMENT2))
        return false;
    return others_have[slot] && rs_param_is_trained(param);
}

static rs_status check_presence(const rs_metadata *metadata, size_t index, int slot,
                                const bool *others_have, rs_error *err) {
    const rs_param *param = &metadata->model.params.items[index];
    const char *slot_name = metadata->model.slot_names[slot];
    if (lacks_slot(param, slot, others_have))
        return rs_fail(err, RS_ECORRUPT,
                       "%s: no file holds the %s of '%s'; a file is missing, or is from another "
                       "checkpoint",
                       metadata->path, slot_name, param->name);
    bool is_stored = rs_param_has_tensor(param, slot) && param->slots[slot].origin == slot;
    if (is_stored && !metadata->provide && check_slot(metadata, index, slot, err) != RS_OK)
        return rs_wrap(err, "%s: %s of '%s'", metadata->path, slot_name, param->name);
    return RS_OK;
}

rs_status rs_metadata_check(const rs_metadata *metadata, bool (*may_be_absent)(const rs_param *),
                            rs_faults *faults, rs_error *err) {
    const rs_model *model = &metadata->model;

    bool others_have[RS_MAX_SLOTS] = {false};
    RS_EACH (param, model->params)
        for (int slot = 0; slot < model->slot_count; slot++)
            others_have[slot] |= rs_param_has(param, slot);
    if (model->params.count == 0)
        return rs_fail(err, RS_ECORRUPT, "%s holds no tensors", metadata->path);
    for (size_t index = 0; index < model->params.count; index++) {
        const rs_param *param = &model->params.items[index];
        if (may_be_absent && may_be_absent(param))
            continue;
        for (int slot = 0; slot < model->slot_count; slot++) {
            rs_status status = check_presence(metadata, index, slot, others_have, err);
            RS_TRY(rs_tolerate(faults, status, err));
        }
    }
    return rs_stop_at_faults(faults, err);
}

rs_status rs_metadata_find_overlaps(rs_metadata *metadata, rs_arena *scratch, rs_error *err) {
    rs_file_index index;
    RS_TRY(rs_file_index_build(&index, metadata, metadata->files.count, scratch, err));
    for (size_t file = 0; file < metadata->files.count; file++)
        if (metadata->files.items[file]->checksums && rs_file_index_has_overlaps(&index, file))
            metadata->files.items[file]->checksums->has_overlaps = true;
    return RS_OK;
}
