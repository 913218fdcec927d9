/* Shared by the files of our own two formats. */
#ifndef RS_NATIVE_NATIVE_H
#define RS_NATIVE_NATIVE_H

#include "checkpoint/format.h"

/* Adds one item for each slot of a shard, keyed "<name>" for the weight and "<name>/<slot>". */
rs_status rs_add_slot_items(rs_write_items *items, const rs_plan *target, size_t shard,
                            const rs_flat_range *flat_range, rs_arena *arena, rs_error *err);

/* In reshard.json: by parameter, the shape of each slot that has not the parameter's. */
#define RS_NATIVE_SLOT_SHAPES "slot_shapes"

/* The members of reshard.json that make a native checkpoint readable without a family. */
void rs_native_describe(rs_json_writer *json, const rs_metadata *metadata);
rs_status rs_native_read_description(rs_source *source, rs_error *err);

#endif
