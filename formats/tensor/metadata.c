/* Filling the metadata. */
#include "tensor/metadata.h"

#include "store/folder.h"

void rs_metadata_init(rs_metadata *metadata, rs_arena *arena) {
    *metadata = (rs_metadata){
        .arena = arena,
        .layout = {.topology = rs_single_rank, .framework = RS_LOGICAL},
    };
    rs_model_init(&metadata->model);
    rs_run_state_init(&metadata->run);
}

const rs_attachment *rs_metadata_attachment(const rs_metadata *metadata, const char *name) {
    RS_EACH (attachment, metadata->attachments)
        if (rs_same(attachment->name, name))
            return attachment;
    return NULL;
}

void rs_metadata_detach(rs_metadata *metadata, const char *name) {
    size_t kept = 0;
    RS_EACH (attachment, metadata->attachments)
        if (!rs_same(attachment->name, name))
            metadata->attachments.items[kept++] = *attachment;
    metadata->attachments.count = kept;
}

rs_status rs_metadata_attach_bytes(rs_metadata *metadata, rs_attachment attachment,
                                   const void *bytes, uint64_t size, rs_disk *disk, rs_error *err) {
    const char *path;
    RS_TRY(rs_path_join(&path, metadata->path, attachment.name, metadata->arena, err));
    RS_TRY(rs_file_in_memory(&attachment.file, disk, path, size ? bytes : "", size, err));
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

/* Every copy and part of a slot must have the same type, and a scalar the same value. */
static rs_status merge_slot(rs_slot *known, rs_slot found, bool trusts_replicas, rs_error *err) {
    if (known->dtype == RS_NO_DTYPE)
        *known = found;
    if (known->dtype != found.dtype || known->is_scalar != found.is_scalar)
        return rs_fail(err, RS_ECORRUPT, "it is %s%s here, but %s%s in another file",
                       found.is_scalar ? "one " : "", rs_dtype_name(found.dtype),
                       known->is_scalar ? "one " : "", rs_dtype_name(known->dtype));
    if (!known->shape != !found.shape ||
        (found.shape && !rs_shape_equal(known->shape, found.shape)))
        return rs_fail(err, RS_ECORRUPT, "it has another shape in another file");
    if (known->bits != found.bits && !trusts_replicas)
        return rs_fail(err, RS_ECORRUPT,
                       "it is %.9g here, but %.9g in an earlier file; one of them is from another "
                       "step or another run (if not, --replicas first takes the first copy)",
                       rs_element_value(&found.bits, found.dtype),
                       rs_element_value(&known->bits, known->dtype));
    return RS_OK;
}

/* `slot` says whether it is a scalar, or has a shape of its own. */
static rs_status add_array(rs_metadata *metadata, const rs_stored_array *stored, uint64_t begin,
                           rs_slot slot, bool trusts_replicas, rs_error *err) {
    const rs_shard *shard = &metadata->layout.shards.items[stored->shard];
    uint64_t length = rs_shape_elements(&stored->shape);
    uint64_t elements = rs_shape_elements(slot.shape ? slot.shape : &shard->shape);
    slot.dtype = stored->dtype;
    slot.origin = stored->slot;
    slot.is_average = rs_same(metadata->model.slot_names[stored->slot], RS_EMA);
    if (slot.is_scalar && length != 1)
        return rs_fail(err, RS_ECORRUPT, "it has shape %s, but should be one number",
                       rs_shape_label(&stored->shape).text);
    if (slot.is_scalar && stored->scalar)
        memcpy(&slot.bits, stored->scalar, rs_dtype_size(slot.dtype));
    else if (slot.is_scalar)
        RS_TRY(rs_file_read(&slot.bits, metadata->files.items[stored->file], stored->offset,
                            rs_dtype_size(slot.dtype), err));
    RS_EACH (box, shard->boxes) {
        rs_slot *known = &metadata->model.params.items[box->param].slots[stored->slot];
        RS_TRY(merge_slot(known, slot, trusts_replicas, err));
    }
    rs_extent extent = {
        .begin = begin,
        .count = rs_min(length, elements - rs_min(begin, elements)),
        .offset = stored->offset,
        .shard = stored->shard,
        .file = stored->file,
        .slot = stored->slot,
    };
    if (!slot.is_scalar && extent.count > 0)
        RS_PUSH(metadata->extents, extent, metadata->arena, err);
    return RS_OK;
}

static rs_status name_array_in_error(const rs_metadata *metadata, const rs_stored_array *stored,
                                     rs_error *err) {
    return rs_wrap(err, "%s: %s of '%s'", metadata->files.items[stored->file]->path,
                   metadata->model.slot_names[stored->slot],
                   metadata->layout.shards.items[stored->shard].name);
}

rs_status rs_metadata_add(rs_metadata *metadata, const rs_stored_array *stored, uint64_t begin,
                          bool trusts_replicas, rs_error *err) {
    const rs_shape *whole = &metadata->layout.shards.items[stored->shard].shape;
    rs_slot slot = {.is_scalar = rs_slot_is_scalar(stored->slot, &stored->shape, whole)};
    return add_array(metadata, stored, begin, slot, trusts_replicas, err)
               ? name_array_in_error(metadata, stored, err)
               : RS_OK;
}

rs_status rs_metadata_add_part(rs_metadata *metadata, const rs_stored_array *stored, uint64_t begin,
                               rs_error *err) {
    return add_array(metadata, stored, begin, (rs_slot){0}, false, err)
               ? name_array_in_error(metadata, stored, err)
               : RS_OK;
}

rs_status rs_metadata_add_sliced(rs_metadata *metadata, const rs_stored_array *stored,
                                 const rs_partitions *partitions, uint64_t slice, rs_error *err) {
    size_t index = metadata->extents.count;
    RS_TRY(rs_metadata_add_part(metadata, stored, 0, err));
    if (index == metadata->extents.count) /* it has no elements */
        return RS_OK;
    rs_extent *added = &metadata->extents.items[index];
    added->partitions = partitions;
    added->slice = slice;
    added->file = RS_NO_FILE;
    return RS_OK;
}

uint64_t rs_metadata_count_extents(const rs_metadata *metadata) {
    uint64_t count = 0;
    RS_EACH (extent, metadata->extents)
        count += extent->partitions ? rs_divide_up(extent->count, extent->slice) : 1;
    return count;
}

rs_status rs_metadata_add_whole(rs_metadata *metadata, const rs_stored_array *stored,
                                bool trusts_replicas, rs_error *err) {
    const rs_shape *expected = &metadata->layout.shards.items[stored->shard].shape;
    if (rs_shape_equal(&stored->shape, expected) ||
        rs_slot_is_scalar(stored->slot, &stored->shape, expected))
        return rs_metadata_add(metadata, stored, 0, trusts_replicas, err);
    rs_error_set(
        err, RS_ECORRUPT,
        "it has shape %s, where %s is expected; the file is from another model or topology",
        rs_shape_label(&stored->shape).text, rs_shape_label(expected).text);
    return name_array_in_error(metadata, stored, err);
}

bool rs_shard_keeps_order(const rs_shard *shard) {
    return shard->boxes.count == 1 && !shard->is_transposed && shard->width == 0 &&
           shard->boxes.items[0].gap == 0;
}

static rs_status add_reduced(rs_metadata *metadata, const rs_stored_array *stored,
                             const rs_shape *whole, uint64_t begin, bool trusts_replicas,
                             rs_error *err) {
    const rs_shard *shard = &metadata->layout.shards.items[stored->shard];
    rs_slot slot = {.is_scalar = whole->ndim <= 1 && rs_shape_elements(whole) == 1};
    bool is_own = stored->slot >= RS_STANDARD_SLOTS &&
                  !rs_same(metadata->model.slot_names[stored->slot], RS_EMA);
    if (!is_own && !(slot.is_scalar && stored->slot >= RS_MOMENT2))
        return rs_fail(err, RS_ECORRUPT,
                       "it has shape %s, where %s is expected; the file is from another model or "
                       "topology",
                       rs_shape_label(whole).text, rs_shape_label(&shard->shape).text);
    if (slot.is_scalar)
        return add_array(metadata, stored, 0, slot, trusts_replicas, err);
    RS_EACH (box, shard->boxes)
        if (box->param != shard->boxes.items[0].param)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "it has shape %s, and cannot be shared out among the parameters that "
                           "are fused in that tensor",
                           rs_shape_label(whole).text);
    rs_shape *shape;
    RS_NEW(shape, 1, metadata->arena, err);
    *shape = *whole;
    slot.shape = shape;
    return add_array(metadata, stored, begin, slot, trusts_replicas, err);
}

rs_status rs_metadata_add_reduced(rs_metadata *metadata, const rs_stored_array *stored,
                                  const rs_shape *whole, uint64_t begin, bool trusts_replicas,
                                  rs_error *err) {
    return add_reduced(metadata, stored, whole, begin, trusts_replicas, err)
               ? name_array_in_error(metadata, stored, err)
               : RS_OK;
}

void rs_metadata_derive_weights(rs_metadata *metadata, rs_dtype dtype) {
    RS_EACH (param, metadata->model.params)
        if (!rs_param_has(param, RS_WEIGHT) && rs_dtype_is_castable(param->slots[RS_MASTER].dtype))
            param->slots[RS_WEIGHT] = (rs_slot){.dtype = dtype, .origin = RS_MASTER};
}
