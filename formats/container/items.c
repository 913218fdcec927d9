/* Write items as arrays of a safetensors file or of a pickle. */
#include "container/items.h"

#include "container/pickle.h"
#include "container/safetensors.h"

static rs_safetensors_entry entry_for(const rs_plan *target, const rs_write_item *item) {
    const rs_slot *slot = rs_write_item_slot(target, item);
    rs_dtype label = item->is_numpy && slot->dtype == RS_BF16 ? RS_U16 : slot->dtype;
    return (rs_safetensors_entry){
        .array = {.key = item->key, .dtype = label, .shape = rs_write_item_shape(target, item)},
        .data = slot->is_scalar ? &slot->bits : NULL,
    };
}

static rs_status plan_entries(rs_plan *target, size_t file, const rs_write_items *items,
                              const char *const *metadata, rs_arena *scratch, rs_error *err) {
    rs_safetensors_entry *entries;
    RS_NEW(entries, items->count, scratch, err);
    for (size_t i = 0; i < items->count; i++)
        entries[i] = entry_for(target, &items->items[i]);
    RS_TRY(
        rs_safetensors_plan(target->file_plans.items[file], entries, items->count, metadata, err));
    for (size_t i = 0; i < items->count; i++)
        RS_TRY(rs_plan_place(target, &items->items[i], file, entries[i].array.offset, err));
    return RS_OK;
}

rs_status rs_plan_safetensors(rs_plan *target, const char *name, const rs_write_items *items,
                              const char *const *metadata, rs_error *err) {
    size_t file;
    RS_TRY(rs_plan_add_file(&file, target, name, err));
    RS_TRY_IN_SCRATCH(scratch, plan_entries(target, file, items, metadata, &scratch, err));
    return RS_OK;
}

rs_status rs_plan_pickled(rs_plan *target, size_t file, const rs_write_item *item, rs_error *err) {
    rs_safetensors_entry entry = entry_for(target, item);
    if (rs_pickle_array(target->file_plans.items[file], &entry.array, entry.data, err) != RS_OK)
        return rs_wrap(err, "'%s'", item->key);
    return rs_plan_place(target, item, file, entry.array.offset, err);
}
