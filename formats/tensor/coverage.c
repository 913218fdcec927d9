/* Finding the pieces of each slot, and checking that they cover it exactly. */
#include "tensor/metadata.h"

#include "store/checksums.h"
#include "store/file_plan.h"
#include "family/adapters.h"

static int by_position(const void *left, const void *right) {
    const rs_extent *a = left;
    const rs_extent *b = right;
    if (a->view != b->view)
        return rs_compare_u64(a->view, b->view);
    if (a->slot != b->slot)
        return a->slot - b->slot;
    return a->begin != b->begin ? rs_compare_u64(a->begin, b->begin)
                                : rs_compare_u64(a->file, b->file);
}

static int by_parameter(const void *left, const void *right) {
    const rs_piece *a = left;
    const rs_piece *b = right;
    if (a->block->param != b->block->param)
        return rs_compare_u64(a->block->param, b->block->param);
    if (a->slot != b->slot)
        return a->slot - b->slot;
    if (a->view != b->view)
        return a->view < b->view ? -1 : 1;
    return (a->block > b->block) - (a->block < b->block);
}

/* Makes the pieces of the view and slot that `first` starts, and counts their extents. */
static rs_status add_pieces(size_t *count, rs_catalog *catalog, rs_extent *first, rs_error *err) {
    const rs_extent *end = catalog->extents.items + catalog->extents.count;
    rs_extent *next = first + 1;
    for (; next < end && next->view == first->view && next->slot == first->slot; next++)
        next->is_copy = next->begin == next[-1].begin && next->count == next[-1].count;
    *count = next - first;
    const rs_view *view = &catalog->layout.views.items[first->view];
    RS_EACH (block, view->blocks) {
        rs_piece piece = {view, block, first->slot, false, {first, *count}};
        if (rs_rect_area(block->rect) > 0)
            RS_PUSH(catalog->pieces, piece, catalog->arena, err);
    }
    return RS_OK;
}

static bool repeats_earlier(const rs_piece *piece, const rs_piece *first_of_param) {
    for (const rs_piece *other = first_of_param; other < piece; other++)
        if (other->slot == piece->slot && !other->is_copy &&
            rs_rect_area(rs_rect_overlap(other->block->rect, piece->block->rect)) > 0)
            return true;
    return false;
}

rs_status rs_catalog_index(rs_catalog *catalog, rs_error *err) {
    RS_EACH (file, catalog->files)
        rs_checksums_sort(*file);
    RS_SORT(catalog->extents, by_position);
    catalog->pieces.count = 0;
    for (size_t i = 0, count = 0; i < catalog->extents.count; i += count)
        RS_TRY(add_pieces(&count, catalog, &catalog->extents.items[i], err));
    RS_SORT(catalog->pieces, by_parameter);
    RS_NEW(catalog->first_piece, catalog->model.params.count + 1, catalog->arena, err);
    rs_piece *pieces = catalog->pieces.items;
    size_t at = 0;
    for (size_t param = 0; param < catalog->model.params.count; param++) {
        for (; at < catalog->pieces.count && pieces[at].block->param == param; at++)
            pieces[at].is_copy = repeats_earlier(&pieces[at], &pieces[catalog->first_piece[param]]);
        catalog->first_piece[param + 1] = at;
    }
    return RS_OK;
}

rs_pieces rs_catalog_pieces(const rs_catalog *catalog, size_t param, int slot) {
    rs_pieces found = {0};
    if (!catalog->first_piece)
        return found;
    for (size_t i = catalog->first_piece[param]; i < catalog->first_piece[param + 1]; i++)
        if (catalog->pieces.items[i].slot == slot && found.count++ == 0)
            found.items = &catalog->pieces.items[i];
    return found;
}

static rs_status check_extents(const rs_catalog *catalog, const rs_piece *piece, rs_error *err) {
    uint64_t elements = rs_shape_elements(&piece->view->shape);
    uint64_t covered = 0;
    const char *path = catalog->path;
    RS_EACH (extent, piece->extents) {
        path = catalog->files.items[extent->file]->path;
        if (extent->is_copy)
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

static rs_status check_slot(const rs_catalog *catalog, size_t index, int slot, rs_error *err) {
    const rs_param *param = &catalog->model.params.items[index];
    uint64_t elements = rs_param_held_rows(param) * rs_shape_cols(&param->shape);
    uint64_t covered = 0;
    const rs_extent *checked = NULL;
    rs_pieces pieces = rs_catalog_pieces(catalog, index, slot);
    RS_EACH (piece, pieces) {
        if (piece->extents.items != checked)
            RS_TRY(check_extents(catalog, piece, err));
        checked = piece->extents.items;
        covered += piece->is_copy ? 0 : rs_rect_area(piece->block->rect);
    }
    if (covered != elements)
        return rs_fail(err, RS_ECORRUPT,
                       "only %" PRIu64 " of its %" PRIu64 " elements are stored; a rank's file is "
                       "missing, or is from another checkpoint",
                       covered, elements);
    return RS_OK;
}

static bool has_own_slots(const rs_param *param) {
    for (int slot = RS_STANDARD_SLOTS; slot < RS_MAX_SLOTS; slot++)
        if (rs_param_has_tensor(param, slot))
            return true;
    return false;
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
    if (slot > RS_MASTER && has_own_slots(param) && !rs_param_has(param, RS_MOMENT1) &&
        !rs_param_has(param, RS_MOMENT2))
        return false;
    return others_have[slot] && rs_param_is_trained(param);
}

static rs_status check_presence(const rs_catalog *catalog, size_t index, int slot,
                                const bool *others_have, rs_error *err) {
    const rs_param *param = &catalog->model.params.items[index];
    const char *slot_name = catalog->model.slot_names[slot];
    if (lacks_slot(param, slot, others_have))
        return rs_fail(err, RS_ECORRUPT,
                       "%s: no file holds the %s of '%s'; a file is missing, or is from another "
                       "checkpoint",
                       catalog->path, slot_name, param->name);
    bool is_stored = rs_param_has_tensor(param, slot) && param->slots[slot].origin == slot;
    if (is_stored && !catalog->provide && check_slot(catalog, index, slot, err) != RS_OK)
        return rs_wrap(err, "%s: %s of '%s'", catalog->path, slot_name, param->name);
    return RS_OK;
}

rs_status rs_catalog_check(const rs_catalog *catalog, rs_error *err) {
    const rs_model *model = &catalog->model;
    bool omits_base = rs_model_omits_base(model);
    bool others_have[RS_MAX_SLOTS] = {false};
    RS_EACH (param, model->params)
        for (int slot = 0; slot < model->slot_count; slot++)
            others_have[slot] |= rs_param_has(param, slot);
    if (model->params.count == 0)
        return rs_fail(err, RS_ECORRUPT, "%s holds no tensors", catalog->path);
    for (size_t index = 0; index < model->params.count; index++) {
        const rs_param *param = &model->params.items[index];
        if (omits_base && rs_param_is_absent(param) && !rs_adapter_named(param->name))
            continue;
        for (int slot = 0; slot < model->slot_count; slot++) {
            rs_status status = check_presence(catalog, index, slot, others_have, err);
            RS_TRY(rs_tolerate(catalog->faults, status, err));
        }
    }
    return rs_stop_at_faults(catalog->faults, err);
}

typedef RS_ARRAY(rs_gap) ranges;

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const rs_gap *)a)->offset, ((const rs_gap *)b)->offset);
}

/* For each file that `is_wanted`, the sorted ranges that its extents take. */
static rs_status list_ranges(ranges **out, const rs_catalog *catalog,
                             bool (*is_wanted)(const rs_file *), rs_arena *scratch, rs_error *err) {
    bool *is_due;
    ranges *held;
    RS_NEW(is_due, catalog->files.count, scratch, err);
    RS_NEW(held, catalog->files.count, scratch, err);
    for (size_t file = 0; file < catalog->files.count; file++)
        is_due[file] = is_wanted(catalog->files.items[file]);
    RS_EACH (extent, catalog->extents) {
        rs_gap range = {extent->offset, rs_extent_bytes(catalog, extent)};
        if (is_due[extent->file])
            RS_PUSH(held[extent->file], range, scratch, err);
    }
    for (size_t file = 0; file < catalog->files.count; file++)
        RS_SORT(held[file], by_offset);
    *out = held;
    return RS_OK;
}

static bool has_checksums(const rs_file *file) {
    return file->checksums != NULL;
}

rs_status rs_catalog_find_overlaps(rs_catalog *catalog, rs_arena *scratch, rs_error *err) {
    ranges *held;
    RS_TRY(list_ranges(&held, catalog, has_checksums, scratch, err));
    for (size_t file = 0; file < catalog->files.count; file++) {
        const rs_gap *range = held[file].items;
        for (size_t i = 1; i < held[file].count; i++)
            if (range[i].offset < range[i - 1].offset + range[i - 1].size)
                catalog->files.items[file]->checksums->has_overlaps = true;
    }
    return RS_OK;
}

static rs_status fill_between(rs_file *file, const ranges *held, void *block, rs_error *err) {
    uint64_t reach = 0;
    RS_EACH (range, *held) {
        RS_TRY(rs_checksums_fill(file, reach, range->offset, block, err));
        reach = rs_max(reach, range->offset + range->size);
    }
    return rs_checksums_fill(file, reach, file->size, block, err);
}

rs_status rs_catalog_check_padding(const rs_catalog *catalog, void *block, rs_arena *scratch,
                                   rs_error *err) {
    ranges *held;
    RS_TRY(list_ranges(&held, catalog, rs_checksums_are_partly_read, scratch, err));
    for (size_t file = 0; file < catalog->files.count; file++) {
        rs_status status = fill_between(catalog->files.items[file], &held[file], block, err);
        RS_TRY(rs_tolerate(catalog->faults, status, err));
    }
    return RS_OK;
}
