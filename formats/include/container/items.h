/* Putting a target's write items into the containers that several formats share. */
#ifndef RS_CONTAINER_ITEMS_H
#define RS_CONTAINER_ITEMS_H

#include "checkpoint/plan.h"
#include "container/array.h"

/* Plans a safetensors file. `metadata` is key, value, key, value..., then NULL. */
rs_status rs_plan_safetensors(rs_plan *target, const char *name, const rs_write_items *items,
                              const char *const *metadata, rs_error *err);
/* Appends an item to a pickle, as a numpy array. */
rs_status rs_plan_pickled(rs_plan *target, size_t file, const rs_write_item *item, rs_error *err);

static inline rs_stored_array rs_array_as_stored(const rs_array *array, size_t file, size_t shard,
                                                 int slot) {
    return (rs_stored_array){.shard = shard,
                             .slot = slot,
                             .file = file,
                             .offset = array->offset,
                             .dtype = array->dtype,
                             .shape = array->shape};
}

#endif
