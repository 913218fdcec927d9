/* Reading the flat buffers of ZeRO's stages 1 to 3, of which each rank's file has a partition. */
#include "optimizer.h"

#include "store/folder.h"
#include "tensor/optimizers.h"

/* One rank's part of one flat buffer. */
typedef struct partition {
    rs_zero_reader *r;
    rs_torch_archive archive;
    int rank;
    const rs_zero_buffer *buffer;
    const rs_py *paddings; /* the alignment after each member, or NULL */
} partition;

/* The elements that a member takes up: in the whole buffer below stage 3, and else on each rank. */
static uint64_t padded_size(const partition *p, size_t index) {
    int64_t padding = 0;
    uint64_t elements = p->buffer->items[index].elements;
    rs_py_integer(&padding, rs_py_at(p->paddings, index));
    return p->r->is_stage3 ? rs_divide_up(elements, p->r->ranks) : elements + (uint16_t)padding;
}

static uint64_t padded_total(const partition *p) {
    uint64_t total = 0;
    for (size_t i = 0; i < p->buffer->count; i++)
        total += padded_size(p, i);
    return total;
}

/* Below stage 3 the masters may be saved without the padding at the buffer's end. */
static rs_status check_length(const partition *p, int slot, const rs_torch_tensor *tensor,
                              const char *key, uint64_t length, uint64_t unpadded) {
    rs_zero_reader *r = p->r;
    uint64_t held = rs_shape_elements(&tensor->shape);
    if (slot != r->master_slot && (held != length || tensor->shape.ndim != 1))
        return rs_zero_refuse_optimizer(r, &p->archive, key, "is not cut as the weights are");
    if (held != length && held != unpadded)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s: '%s' of buffer %td has %" PRIu64 " elements, but rank %d of %d should "
                       "have %" PRIu64 "; the file is from another rank, model or topology",
                       p->archive.file->path, key, p->buffer - r->buffers.items, held, p->rank,
                       r->ranks, length);
    return RS_OK;
}

/* Stage 3: the first file that has a slot of a buffer gives the extents for all ranks, and the
 * others only say where their partitions begin. */
static rs_status place_slices(const partition *p, int slot, const rs_torch_tensor *tensor,
                              const char *key) {
    rs_zero_reader *r = p->r;
    rs_metadata *metadata = r->metadata;
    rs_zero_slices *slices = &r->slices[(p->buffer - r->buffers.items) * RS_MAX_SLOTS + slot];
    bool is_first = !slices->partitions;
    if (is_first)
        slices->length = padded_total(p);
    RS_TRY(check_length(p, slot, tensor, key, slices->length, slices->length));
    if (p->buffer->count > 0) /* places nothing, but checks the strides and the type */
        RS_TRY(rs_torch_place_flat(metadata, p->buffer->items[0].shard, slot, tensor, 0, 0, 0,
                                   r->err));
    if (is_first)
        RS_TRY(rs_partitions_new(&slices->partitions, r->ranks, metadata->arena, r->err));
    slices->partitions->items[p->rank] =
        (rs_partition){.offset = tensor->offset, .file = tensor->file};
    rs_stored_array stored = {
        .slot = slot, .file = tensor->file, .dtype = tensor->dtype, .shape = {.ndim = 1}};
    for (size_t i = 0; i < p->buffer->count && is_first; i++) {
        stored.shard = p->buffer->items[i].shard;
        stored.shape.dims[0] = p->buffer->items[i].elements;
        RS_TRY(rs_metadata_add_sliced(metadata, &stored, slices->partitions, padded_size(p, i),
                                      r->err));
        stored.offset += padded_size(p, i) * rs_dtype_size(tensor->dtype);
    }
    return RS_OK;
}

/* Stage 3: a slot of a buffer that one rank has, all must have. */
static rs_status check_slices(const rs_zero_reader *r) {
    for (size_t i = 0; i < r->buffers.count * RS_MAX_SLOTS; i++) {
        const rs_partitions *partitions = r->slices[i].partitions;
        for (int rank = 0; partitions && rank < r->ranks; rank++)
            if (partitions->items[rank].file == RS_NO_FILE)
                return rs_fail(r->err, RS_ECORRUPT,
                               "%s/%s%s lacks the %s of buffer %zu, which other ranks have; it is "
                               "from another checkpoint",
                               r->folder.source->folder, r->folder.prefix,
                               rs_zero_optimizer_name(r->is_bf16, rank).text,
                               r->metadata->model.slot_names[i % RS_MAX_SLOTS], i / RS_MAX_SLOTS);
    }
    return RS_OK;
}

/* Records the extents of one slot of a partition. */
static rs_status place_buffer(const partition *p, int slot, const rs_py *value, const char *key) {
    rs_zero_reader *r = p->r;
    rs_torch_tensor tensor;
    RS_TRY(rs_torch_tensor_of(&tensor, &p->archive, value, key, r->err));
    if (r->is_stage3)
        return place_slices(p, slot, &tensor, key);
    uint64_t total = padded_total(p);
    uint64_t length = rs_zero_partition(total, r->ranks);
    RS_TRY(check_length(p, slot, &tensor, key, length,
                        rs_zero_group_range(0, total, length, p->rank).count));
    uint64_t start = 0;
    RS_EACH (member, *p->buffer) {
        rs_zero_range range = rs_zero_group_range(start, member->elements, length, p->rank);
        if (range.count > 0 || p->rank == 0)
            RS_TRY(rs_torch_place_flat(r->metadata, member->shard, slot, &tensor, range.offset,
                                       range.begin, range.count, r->err));
        start += padded_size(p, member - p->buffer->items);
    }
    return RS_OK;
}

/* Below stage 3 and without offloading, a rank has Muon's momentum for the whole of each matrix
 * that its partition touches. Each element is taken from its owner, since some releases of
 * DeepSpeed reduce only that rank's part of the gradient. */
static rs_status place_whole_matrices(const partition *p, int slot, const rs_py *value,
                                      const char *key) {
    rs_zero_reader *r = p->r;
    rs_torch_tensor tensor;
    RS_TRY(rs_torch_tensor_of(&tensor, &p->archive, value, key, r->err));
    uint64_t total = padded_total(p);
    uint64_t length = rs_zero_partition(total, r->ranks);
    uint64_t start = 0;
    uint64_t at = 0;
    RS_EACH (member, *p->buffer) {
        rs_zero_range range = rs_zero_group_range(start, member->elements, length, p->rank);
        start += padded_size(p, member - p->buffer->items);
        if (range.count == 0)
            continue;
        RS_TRY(rs_torch_place_flat(r->metadata, member->shard, slot, &tensor, at + range.begin,
                                   range.begin, range.count, r->err));
        at += member->elements;
    }
    if (at != rs_shape_elements(&tensor.shape))
        return rs_zero_refuse_optimizer(r, &p->archive, key,
                                        "is not that of the rank's whole matrices");
    return RS_OK;
}

/* Refuses the variants that only a rank's file or the config shows, and a file of another job. */
static rs_status check_variant(const partition *p, const rs_py *state, const rs_py *optimizer,
                               const rs_py *masters) {
    const char *path = p->archive.file->path;
    rs_error *err = p->r->err;
    if (rs_py_length(rs_py_get(state, "ds_zero_partition_groups")) > 0)
        return rs_fail(err, RS_EUNSUPPORTED, "%s is of a job with AutoEP, which is not supported",
                       path);
    if (optimizer && optimizer->kind == RS_PY_LIST && !p->r->skips_optimizer)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s was saved with elastic_checkpoint, which is not supported", path);
    if (!masters || (!optimizer && !p->r->skips_optimizer))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s holds the state of an optimizer of DeepSpeed's that is not supported",
                       path);
    if (rs_py_length(masters) != p->r->buffers.count)
        return rs_fail(err, RS_ECORRUPT,
                       "%s has %zu flat buffers, but %s describes %zu; they are from two jobs",
                       path, rs_py_length(masters), p->r->model.file->path, p->r->buffers.count);
    int64_t shard_size = 0;
    rs_py_integer(&shard_size, rs_zero_setting(p->r, "mics_shard_size"));
    if (shard_size > 0 && shard_size != p->r->ranks)
        return rs_fail(err, RS_EUNSUPPORTED, "%s is of a job with MiCS, which is not supported",
                       path);
    if (rs_py_is_true(rs_zero_setting(p->r, "zero_quantized_nontrainable_weights")) &&
        rs_py_length(rs_py_get(p->r->model.root, "frozen_param_shapes")) > 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s is of a job with quantised frozen weights, which is not supported",
                       path);
    const rs_py *counts = rs_py_get(state, "partition_count");
    int64_t ranks = p->r->ranks;
    rs_py_integer(&ranks, rs_py_length(counts) > 0 ? rs_py_at(counts, 0) : counts);
    if (ranks != p->r->ranks)
        return rs_fail(err, RS_ECORRUPT,
                       "%s is one of %" PRId64 " partitions, but %s is of a job with %d ranks",
                       path, ranks, p->r->model.file->path, p->r->ranks);
    return RS_OK;
}

/* Below stage 3 a file also names the parameters that it has parts of, which tells its rank even
 * if it was saved through a stream. With round_robin_gradients those names are wrong. */
static rs_status check_rank(const partition *p, const rs_py *slices) {
    const char *first = rs_py_string(rs_py_key_at(slices, 0));
    uint64_t total = 0;
    uint64_t start = 0;
    const rs_zero_member *named = NULL;
    if (!first)
        return RS_OK;
    RS_EACH (member, *p->buffer) {
        if (!named && rs_same(member->name, first)) {
            named = member;
            start = total;
        }
        total += padded_size(p, member - p->buffer->items);
    }
    int64_t count = 0;
    uint64_t length = rs_zero_partition(total, p->r->ranks);
    if (!named || named->elements == 0 ||
        rs_py_is_true(rs_zero_setting(p->r, "round_robin_gradients")) ||
        !rs_py_integer(&count, rs_py_get(rs_py_at(slices, 0), "numel")) ||
        rs_zero_group_range(start, named->elements, length, p->rank).count == (uint64_t)count)
        return RS_OK;
    return rs_fail(p->r->err, RS_ECORRUPT,
                   "%s holds a part of '%s' that is not rank %d's; files were swapped or renamed",
                   p->archive.file->path, first, p->rank);
}

/* What the engine and its optimizers are known to put in a rank's state. */
static const char *const known_keys[] = {
    "optimizer_state_dict",
    "base_optimizer_state",
    "single_partition_of_fp32_groups",
    "fp32_flat_groups",
    "group_paddings",
    "param_alignment_paddings",
    "param_slice_mappings",
    "loss_scaler",
    "overflow",
    "ds_config",
    "state",
    "param_groups",
};

/* Other entries are carried as rank 0 has them, so they must be the same on each rank. */
static rs_status check_other_entries(const partition *p, const rs_py *dict, const rs_py *first) {
    rs_zero_reader *r = p->r;
    for (size_t i = 0; i < rs_py_length(dict); i++) {
        const char *key = rs_py_string(rs_py_key_at(dict, i));
        uint32_t digests[2];
        bool is_known = false;
        for (size_t j = 0; j < RS_COUNT(known_keys); j++)
            is_known |= rs_same(key, known_keys[j]);
        if (!key || is_known)
            continue;
        RS_TRY(rs_torch_digest(&digests[0], &p->archive, rs_py_at(dict, i), r->err));
        RS_TRY(rs_torch_digest(&digests[1], &r->tree->optimizer, rs_py_get(first, key), r->err));
        if (digests[0] != digests[1])
            return rs_zero_refuse_optimizer(r, &p->archive, key,
                                            "is unknown, and differs between ranks");
    }
    return RS_OK;
}

static rs_status check_optimizer(const partition *p, const rs_py *state, const rs_py *inner) {
    rs_zero_reader *r = p->r;
    const rs_py *first = r->tree->optimizer.root;
    const rs_py *groups = rs_py_get(inner, "param_groups");
    RS_TRY(rs_zero_check_states(r, &p->archive, inner, r->buffers.count));
    RS_TRY(rs_zero_read_steps(r, &p->archive, rs_py_get(inner, "state"), groups));
    RS_TRY(check_other_entries(p, p->archive.root, first));
    first = rs_py_get(first, "optimizer_state_dict");
    RS_TRY(check_other_entries(p, state, first));
    return check_other_entries(p, inner, rs_py_get(first, rs_zero_inner_key(r->is_stage3)));
}

/* Reads one rank's optimizer file. Rank 0's stays in the tree, and the others live in `header`. */
static rs_status read_rank(rs_zero_reader *r, int rank, rs_arena *header) {
    partition p = {.r = r, .rank = rank};
    RS_TRY(rs_step_folder_load(&p.archive, &r->folder,
                               rs_zero_optimizer_name(r->is_bf16, rank).text,
                               rank == 0 ? r->metadata->arena : header, r->err));
    RS_TRY(rs_torch_check_name(p.archive.file, r->err));
    const char *master_key = rs_zero_masters_key(r->is_stage3);
    const rs_py *state = rs_py_get(p.archive.root, "optimizer_state_dict");
    const rs_py *masters = rs_py_get(state, master_key);
    const rs_py *inner = rs_py_get(state, rs_zero_inner_key(r->is_stage3));
    const rs_py *groups = rs_py_get(inner, "param_groups");
    RS_TRY(check_variant(&p, state, inner, masters));
    if (rank == 0) {
        r->tree->optimizer = p.archive;
        RS_TRY(rs_zero_read_settings(r, &p.archive, state, groups));
    }
    if (!r->skips_optimizer)
        RS_TRY(check_optimizer(&p, state, inner));
    else if (r->is_stage3)
        RS_TRY(rs_zero_check_masters_step(r, &p.archive, inner));
    for (size_t i = 0; i < r->buffers.count; i++) {
        p.buffer = &r->buffers.items[i];
        p.paddings = rs_py_at(rs_py_get(state, "param_alignment_paddings"), i);
        RS_TRY(place_buffer(&p, r->master_slot, rs_py_at(masters, i), master_key));
        RS_TRY(check_rank(&p, rs_py_at(rs_py_get(state, "param_slice_mappings"), i)));
        const rs_py *slots = rs_py_numbered(rs_py_get(inner, "state"), (int64_t)i);
        for (size_t j = 0; j < rs_py_length(slots) && !r->skips_optimizer; j++) {
            const char *key = rs_py_string(rs_py_key_at(slots, j));
            int slot;
            if (!key || rs_same(key, "step") || rs_py_is_none(rs_py_at(slots, j)))
                continue;
            RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
            bool is_whole = !r->is_stage3 && !rs_zero_offloads_optimizer(r) &&
                            rs_py_is_true(rs_py_get(rs_py_at(groups, i), "use_muon"));
            RS_TRY(is_whole ? place_whole_matrices(&p, slot, rs_py_at(slots, j), key)
                            : place_buffer(&p, slot, rs_py_at(slots, j), key));
        }
    }
    return RS_OK;
}

/* Below stage 3 the weights can do without their masters. When the optimizer is skipped, the
 * masters are still read if its files are sound and only its kind is unsupported. */
static rs_status find_usable_masters(rs_zero_reader *r, rs_arena *header) {
    const char *name;
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    rs_torch_archive archive;
    RS_TRY(rs_arena_printf(&name, header, r->err, "%s%s", r->folder.prefix,
                           rs_zero_optimizer_name(r->is_bf16, 0).text));
    RS_TRY(rs_source_locate(&path, &kind, r->folder.source, name, r->err));
    if (kind != RS_PATH_FILE || rs_names_find(&r->folder.names, RS_ZERO_EXPERT_FILES))
        return RS_OK;
    RS_TRY(rs_file_open(&file, r->folder.source->disk, path, r->err));
    rs_status status = rs_torch_load_file(&archive, file, header, r->err);
    if (status != RS_OK)
        return status == RS_ECORRUPT || status == RS_EUNSUPPORTED ? RS_OK : status;
    const rs_py *state = rs_py_get(archive.root, "optimizer_state_dict");
    const rs_py *inner = rs_py_get(state, rs_zero_inner_key(false));
    size_t buffers = rs_py_length(rs_py_get(state, rs_zero_masters_key(false)));
    r->has_masters = buffers > 0 && rs_zero_check_states(r, &archive, inner, buffers) != RS_OK;
    return RS_OK;
}

rs_status rs_zero_find_masters(rs_zero_reader *r) {
    r->is_bf16 = rs_names_find(&r->folder.names, "bf16_zero_*") != NULL;
    if (r->skips_optimizer && !r->is_stage3)
        RS_TRY_IN_SCRATCH(header, find_usable_masters(r, &header));
    else
        r->has_masters = r->is_stage3 || rs_names_find(&r->folder.names, "zero") ||
                         rs_names_find(&r->folder.names, "*zero_pp_rank_*_optim_states.pt");
    return RS_OK;
}

rs_status rs_zero_read_partitions(rs_zero_reader *r) {
    if (r->is_stage3)
        RS_NEW(r->slices, r->buffers.count * RS_MAX_SLOTS + 1, r->scratch, r->err);
    for (int rank = 0; rank < r->ranks; rank++)
        RS_TRY_IN_SCRATCH(header, read_rank(r, rank, &header));
    if (r->is_stage3)
        RS_TRY(check_slices(r));
    if (r->is_stage3 && !r->skips_optimizer && rs_run_has_optimizer(&r->metadata->run, RS_MUON))
        rs_zero_widen_momentum(&r->metadata->model);
    /* If the optimizer counts no steps, as SGD and Lion do not, only the model files can show ranks
     * of two saves. */
    bool has_step = r->step != RS_UNKNOWN || r->masters_step != RS_UNKNOWN;
    return r->is_stage3 && !has_step ? rs_zero_check_model_steps(r) : RS_OK;
}
