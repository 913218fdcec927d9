/* The native format: a safetensors file for each rank. docs/native-format.md specifies it. */
#include "native.h"

#include "container/items.h"
#include "container/safetensors.h"

#include <stdio.h>

static rs_label file_name(rs_cell cell, int rank) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "rank.tp%02d_pp%02d_ep%02d_shard%02d.safetensors",
             cell.tp, cell.pp, cell.ep, rank);
    return name;
}

static bool probe(const rs_source *source) {
    return rs_source_has(source, file_name((rs_cell){0}, 0).text);
}

/* ---- Reading. ---- */

typedef struct cell_reader {
    rs_source *source;
    rs_span views;
    rs_map keys;      /* to (view - views.begin) * RS_MAX_SLOTS + slot */
    uint64_t *joined; /* by the same index: elements of slices met so far */
} cell_reader;

static rs_status read_array(cell_reader *r, const rs_array *array, size_t file, rs_error *err) {
    rs_catalog *catalog = r->source->catalog;
    size_t index = rs_map_get(&r->keys, array->key);
    if (index == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s holds '%s', which belongs to no tensor of its rank",
                       catalog->files.items[file]->path, array->key);
    rs_stored stored = rs_stored_array(array, file, r->views.begin + index / RS_MAX_SLOTS,
                                       (int)(index % RS_MAX_SLOTS));
    const rs_shape *whole = &catalog->layout.views.items[stored.view].shape;
    if (array->shape.ndim != 1 || rs_shape_equal(&array->shape, whole))
        return rs_catalog_add_whole(catalog, &stored, err);
    uint64_t begin = r->joined[index];
    r->joined[index] += array->shape.dims[0];
    return rs_catalog_add(catalog, &stored, begin, err);
}

static rs_status read_rank(cell_reader *r, const char *name, rs_arena *scratch, rs_error *err) {
    size_t file;
    rs_safetensors contents;
    RS_TRY(rs_source_use(&file, r->source, name, err));
    RS_TRY(rs_safetensors_load(&contents, r->source->catalog->files.items[file], scratch, err));
    RS_EACH (array, contents.arrays)
        RS_TRY(read_array(r, array, file, err));
    return RS_OK;
}

static rs_status slot_key(const char **out, const rs_model *model, const rs_view *view, int slot,
                          rs_arena *arena, rs_error *err) {
    *out = view->name;
    if (slot == RS_WEIGHT)
        return RS_OK;
    return rs_arena_printf(out, arena, err, "%s/%s", view->name, model->slot_names[slot]);
}

static rs_status read_cell(rs_source *source, rs_cell cell, rs_arena *scratch, rs_error *err) {
    const rs_catalog *catalog = source->catalog;
    cell_reader r = {.source = source, .views = rs_layout_cell(&catalog->layout, cell)};
    RS_NEW(r.joined, (r.views.end - r.views.begin) * RS_MAX_SLOTS, scratch, err);
    for (size_t view = r.views.begin; view < r.views.end; view++) {
        for (int slot = 0; slot < catalog->model.slot_count; slot++) {
            const char *key;
            RS_TRY(slot_key(&key, &catalog->model, &catalog->layout.views.items[view], slot,
                            scratch, err));
            RS_TRY(rs_map_put(&r.keys, key, (view - r.views.begin) * RS_MAX_SLOTS + slot, scratch,
                              err));
        }
    }
    for (int rank = 0; rank < catalog->layout.topology.sharding; rank++)
        RS_TRY_IN_SCRATCH(header, read_rank(&r, file_name(cell, rank).text, &header, err));
    return RS_OK;
}

static rs_status read_native(rs_source *source, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    const rs_topology *topology = &catalog->layout.topology;
    if (!source->manifest)
        return rs_fail(err, RS_ECORRUPT, "%s/reshard.json is missing: the checkpoint is incomplete",
                       catalog->path);
    if (rs_native_read_description(catalog, source->manifest, err) != RS_OK)
        return rs_wrap(err, "%s/reshard.json", catalog->path);
    for (int index = 0; index < rs_cell_count(topology); index++)
        RS_TRY_IN_SCRATCH(keys, read_cell(source, rs_cell_at(topology, index), &keys, err));
    return RS_OK;
}

/* ---- Writing. ---- */

rs_status rs_add_slot_items(rs_items *items, const rs_target *target, size_t view,
                            const rs_share *share, rs_arena *arena, rs_error *err) {
    const rs_model *model = &target->catalog.model;
    const rs_view *stored = &target->catalog.layout.views.items[view];
    for (int slot = 0; slot < model->slot_count && !stored->is_alias; slot++) {
        rs_item item = {.view = view, .slot = slot, .share = share};
        if (!rs_param_has(rs_view_param(stored, model), slot))
            continue;
        RS_TRY(slot_key(&item.key, model, stored, slot, arena, err));
        RS_PUSH(*items, item, arena, err);
    }
    return RS_OK;
}

/* A view that the optimizer is not given goes whole to rank 0. */
static rs_status deal_view(rs_items *by_rank, const rs_target *target, size_t view,
                           rs_arena *scratch, rs_error *err) {
    const rs_layout *layout = &target->catalog.layout;
    rs_span shares = rs_layout_shares(layout, view);
    if (shares.begin == shares.end)
        return rs_add_slot_items(&by_rank[0], target, view, NULL, scratch, err);
    for (size_t i = shares.begin; i < shares.end; i++) {
        const rs_share *share = &layout->shares.items[i];
        if (i == shares.begin || rs_share_elements(share, &layout->views.items[view]) > 0)
            RS_TRY(rs_add_slot_items(&by_rank[share->rank], target, view, share, scratch, err));
    }
    return RS_OK;
}

static rs_status draft_cell(rs_target *target, rs_cell cell, rs_arena *scratch, rs_error *err) {
    static const char *const metadata[] = {"format", "pt", NULL};
    const rs_layout *layout = &target->catalog.layout;
    rs_items *by_rank;
    RS_NEW(by_rank, layout->topology.sharding, scratch, err);
    rs_span views = rs_layout_cell(layout, cell);
    for (size_t view = views.begin; view < views.end; view++)
        RS_TRY(deal_view(by_rank, target, view, scratch, err));
    for (int rank = 0; rank < layout->topology.sharding; rank++)
        RS_TRY(rs_draft_safetensors(target, file_name(cell, rank).text, &by_rank[rank], metadata,
                                    err));
    return RS_OK;
}

static rs_status draft_native(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_topology *topology = &catalog->layout.topology;
    RS_TRY(rs_layout_partition(&catalog->layout, &catalog->model, catalog->arena, err));
    for (int index = 0; index < rs_cell_count(topology); index++)
        RS_TRY_IN_SCRATCH(items, draft_cell(target, rs_cell_at(topology, index), &items, err));
    return rs_target_carry_attachments(target, err);
}

const rs_format rs_format_native = {
    .name = "native",
    .parallelism = RS_HAS_ALL,
    .holds_adapters_alone = true,
    .holds_any_state = true,
    .probe = probe,
    .read = read_native,
    .draft = draft_native,
    .describe = rs_native_describe,
};
