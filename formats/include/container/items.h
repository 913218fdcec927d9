/* Putting a target's items into the containers that several formats share. */
#ifndef RS_CONTAINER_ITEMS_H
#define RS_CONTAINER_ITEMS_H

#include "container/array.h"
#include "checkpoint/target.h"

/* Drafts a safetensors file. `metadata` is key, value, key, value..., then NULL. */
rs_status rs_draft_safetensors(rs_target *target, const char *name, const rs_items *items,
                               const char *const *metadata, rs_error *err);
/* Appends an item to a pickle, as a numpy array. */
rs_status rs_draft_pickled(rs_target *target, size_t file, const rs_item *item, rs_error *err);

static inline rs_stored rs_stored_array(const rs_array *array, size_t file, size_t view, int slot) {
    return (rs_stored){view, slot, file, array->offset, array->dtype, array->shape, NULL};
}

#endif
