/* What writers use to plan their files and to place write items in them. */
#include "checkpoint/plan.h"

rs_status rs_plan_add_file(size_t *file, rs_plan *target, const char *name, rs_error *err) {
    rs_arena *arena = target->metadata.arena;
    rs_file_plan *file_plan;
    RS_NEW(file_plan, 1, arena, err);
    file_plan->literal.arena = arena;
    *file = target->file_plans.count;
    RS_PUSH(target->file_plans, file_plan, arena, err);
    return rs_arena_printf(&file_plan->name, arena, err, "%s", name);
}

const rs_slot *rs_write_item_slot(const rs_plan *target, const rs_write_item *item) {
    const rs_metadata *metadata = &target->metadata;
    return &rs_shard_param(&metadata->layout.shards.items[item->shard], &metadata->model)
                ->slots[item->slot];
}

rs_shape rs_write_item_shape(const rs_plan *target, const rs_write_item *item) {
    const rs_shard *shard = &target->metadata.layout.shards.items[item->shard];
    if (rs_write_item_slot(target, item)->is_scalar)
        return (rs_shape){.ndim = 1, .dims = {1}};
    if (rs_write_item_slot(target, item)->shape)
        return *rs_write_item_slot(target, item)->shape;
    if (!item->flat_range || !item->flat_range->is_flat)
        return shard->shape;
    uint64_t length = item->is_padded ? item->flat_range->length
                                      : rs_flat_range_elements(item->flat_range, shard);
    return (rs_shape){.ndim = 1, .dims = {length}};
}

rs_status rs_plan_place(rs_plan *target, const rs_write_item *item, size_t file, uint64_t offset,
                        rs_error *err) {
    const rs_shard *shard = &target->metadata.layout.shards.items[item->shard];
    rs_extent extent = {
        .begin = item->flat_range ? item->flat_range->begin : 0,
        .count = item->flat_range ? rs_flat_range_elements(item->flat_range, shard)
                                  : rs_shape_elements(&shard->shape),
        .offset = offset,
        .shard = item->shard,
        .file = file,
        .slot = item->slot,
    };
    const rs_shape *own = rs_write_item_slot(target, item)->shape;
    if (own) /* a flat range then counts the slot's own elements */
        extent.count = item->flat_range ? item->flat_range->length : rs_shape_elements(own);
    if (extent.count > 0 && !rs_write_item_slot(target, item)->is_scalar)
        RS_PUSH(target->metadata.extents, extent, target->metadata.arena, err);
    return RS_OK;
}

rs_status rs_plan_place_sliced(rs_plan *target, size_t shard, int slot,
                               const rs_partitions *partitions, uint64_t offset, rs_error *err) {
    uint64_t elements = rs_shape_elements(&target->metadata.layout.shards.items[shard].shape);
    rs_extent extent = {
        .count = elements,
        .offset = offset,
        .partitions = partitions,
        .slice = rs_divide_up(elements, partitions->count),
        .shard = shard,
        .file = RS_NO_FILE,
        .slot = slot,
    };
    if (elements > 0 && !rs_plan_param(target, shard)->slots[slot].is_scalar)
        RS_PUSH(target->metadata.extents, extent, target->metadata.arena, err);
    return RS_OK;
}

rs_status rs_plan_text_file(rs_plan *target, const char *name, const char *text, rs_error *err) {
    size_t file;
    RS_TRY(rs_plan_add_file(&file, target, name, err));
    rs_text_printf(&target->file_plans.items[file]->literal, "%s", text);
    return RS_OK;
}
