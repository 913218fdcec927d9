#include "weights.h"

rs_status rs_weights_read(rs_shard_set *set, rs_source *source, const char *stem, rs_arena *scratch,
                          rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_stored_tensors stored_tensors = {0};
    RS_TRY(rs_shard_set_load(set, source, stem, scratch, err));
    RS_EACH (found, set->arrays) {
        rs_stored_tensor tensor = {
            .name = found->array.key,
            .shape = found->array.shape,
            .has_shape = true,
            .path = metadata->files.items[found->file]->path,
            .file = metadata->files.items[found->file],
            .offset = found->array.offset,
            .dtype = found->array.dtype,
        };
        RS_PUSH(stored_tensors, tensor, scratch, err);
    }
    RS_TRY(rs_bind(rs_source_binding(source, RS_CANONICAL), &stored_tensors, err));
    for (size_t i = 0; i < stored_tensors.count; i++) {
        const rs_filed_array *found = &set->arrays.items[i];
        size_t shard = stored_tensors.items[i].shard;
        rs_stored_array stored = rs_array_as_stored(&found->array, found->file, shard, RS_WEIGHT);
        if (shard != RS_NONE) /* binding has checked its shape */
            RS_TRY(rs_metadata_add_part(metadata, &stored, 0, err));
    }
    return RS_OK;
}
