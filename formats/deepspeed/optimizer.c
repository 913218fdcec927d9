/* Reading DeepSpeed's optimizer state: ranks' partitions, Universal's folders, or stage 0's. */
#include "deepspeed.h"

#include "store/folder.h"
#include "tensor/optimizers.h"

/* ---- What rank 0's state says of the job. ---- */

static const rs_py *zero_setting(const rs_zero_reader *r, const char *key) {
    return rs_py_get(rs_py_get(rs_py_get(r->model.root, "ds_config"), "zero_optimization"), key);
}

static bool has_muon(const rs_py *groups) {
    for (size_t i = 0; i < rs_py_length(groups); i++)
        if (rs_py_is_true(rs_py_get(rs_py_at(groups, i), "use_muon")))
            return true;
    return false;
}

static bool offloads_optimizer(const rs_zero_reader *r) {
    const char *device = rs_py_string(rs_py_get(zero_setting(r, "offload_optimizer"), "device"));
    return (device && !rs_same(device, "none")) || rs_py_is_true(zero_setting(r, "cpu_offload"));
}

/* The first of some dicts that counts steps, or NULL. Muon's do not. */
static const rs_py *first_count(const rs_py *dicts) {
    for (size_t i = 0; i < rs_py_length(dicts); i++)
        if (rs_py_get(rs_py_at(dicts, i), "step"))
            return rs_py_get(rs_py_at(dicts, i), "step");
    return NULL;
}

/* Records each group's settings and parameters. Its "params" are the numbers of its buffers. */
static rs_status read_groups(rs_zero_reader *r, const rs_torch_archive *archive,
                             const rs_py *groups, bool is_round_robin) {
    rs_json_writer json = {.arena = r->metadata->arena};
    rs_json_begin_array(&json, NULL);
    for (size_t i = 0; i < rs_py_length(groups); i++) {
        const rs_py *buffers = rs_py_get(rs_py_at(groups, i), "params");
        rs_json_begin_object(&json, NULL);
        RS_TRY(rs_torch_put_settings(&json, r->metadata, archive, rs_py_at(groups, i), r->err));
        rs_json_begin_array(&json, "params");
        for (size_t j = 0; j < rs_py_length(buffers); j++) {
            int64_t index = -1;
            rs_py_integer(&index, rs_py_at(buffers, j));
            if (index < 0 || (size_t)index >= r->buffers.count)
                return rs_fail(r->err, RS_ECORRUPT,
                               "%s has no shapes for the optimizer's buffer %" PRId64,
                               r->model.file->path, index);
            const rs_zero_buffer *buffer = &r->buffers.items[index];
            for (size_t k = 0; k < buffer->count; k++) {
                size_t place = is_round_robin ? rs_zero_round_robin(k, buffer->count, r->ranks) : k;
                rs_torch_put_members(&json, r->metadata, buffer->items[place].shard);
            }
        }
        rs_json_end_array(&json);
        rs_json_end_object(&json);
    }
    rs_json_end_array(&json);
    return rs_torch_adopt_groups(r->metadata, &json, r->err);
}

/* Records the fields of a dynamic loss scaler. A static one has no state. */
static rs_status keep_scaler(rs_zero_reader *r, const rs_torch_archive *archive,
                             const rs_py *scaler) {
    if (!rs_py_callee(scaler) || !rs_ends_with(rs_py_callee(scaler), " DynamicLossScaler"))
        return RS_OK;
    const rs_py *fields = scaler->object.state;
    r->has_scaler = true;
    rs_json_begin_object(&r->own, "loss_scaler");
    for (size_t i = 0; i < rs_py_length(fields); i++) {
        const char *key = rs_py_string(rs_py_key_at(fields, i));
        const rs_py *value = rs_py_at(fields, i);
        if (key && value->kind != RS_PY_GLOBAL && value->kind != RS_PY_OBJECT)
            RS_TRY(rs_torch_put_plain(&r->own, key, r->metadata, archive, value, r->err));
    }
    rs_json_end_object(&r->own);
    return RS_OK;
}

/* Reads the stage, the settings that shape the flat buffers, the scaler and the groups. The bf16
 * optimizer records no stage, and ignores round_robin_gradients. */
static rs_status read_job(rs_zero_reader *r, const rs_torch_archive *archive, const rs_py *state,
                          const rs_py *groups) {
    rs_topology *topology = &r->metadata->layout.topology;
    const rs_py *recorded = rs_py_get(state, "zero_stage");
    int64_t stage = 1;
    rs_py_integer(&stage,
                  rs_py_callee(recorded) ? rs_py_at(recorded->object.arguments, 0) : recorded);
    if ((stage == 3) != r->is_stage3)
        return rs_fail(r->err, RS_ECORRUPT, "%s is of ZeRO stage %" PRId64 ", but %s is not",
                       archive->file->path, stage, r->model.file->path);
    r->stage = stage == 3 || stage == 2 ? (int)stage : 1;
    topology->sharding = r->ranks;
    topology->strategy = stage == 3 ? RS_STAGE3 : stage == 2 ? RS_STAGE2 : RS_V1;
    bool is_round_robin =
        recorded && stage < 3 && rs_py_is_true(zero_setting(r, "round_robin_gradients"));
    double sub_group_size;
    if (r->skips_optimizer)
        return RS_OK;
    rs_json_put_bool(&r->own, "round_robin_gradients", is_round_robin);
    rs_json_put_bool(&r->own, "parameter_alignment",
                     recorded && stage < 3 &&
                         rs_py_is_true(zero_setting(r, "parameter_alignment")));
    if (rs_py_real(&sub_group_size, zero_setting(r, "sub_group_size")) && sub_group_size >= 0 &&
        sub_group_size < 0x1p62)
        rs_json_put_integer(&r->own, "sub_group_size", (int64_t)sub_group_size);
    if (has_muon(groups))
        rs_json_put_bool(&r->own, "offload_optimizer", offloads_optimizer(r));
    RS_TRY(keep_scaler(r, archive, rs_py_get(state, "loss_scaler")));
    return read_groups(r, archive, groups, is_round_robin);
}

static rs_status add_steps(rs_torch_steps *steps, rs_zero_reader *r, const rs_py *buffer_number,
                           int64_t step) {
    int64_t index = -1;
    rs_py_integer(&index, buffer_number);
    if (index >= 0 && (size_t)index < r->buffers.count)
        RS_EACH (member, r->buffers.items[index])
            RS_PUSH(*steps, ((rs_torch_step){.shard = member->shard, .step = step}), r->scratch,
                    r->err);
    return RS_OK;
}

/* An optimizer counts steps for each buffer. Apex's counts for each group instead, and other
 * optimizers save a group's count as they loaded it, so it may be stale. Counts that differ within
 * a file are no damage, and are taken from the first file. */
static rs_status read_steps(rs_zero_reader *r, const rs_torch_archive *archive, const rs_py *states,
                            const rs_py *groups) {
    const rs_py *list = first_count(states) ? states : groups;
    bool trusts_replicas = r->folder.source->options->trusts_replicas;
    bool is_first_file = r->step == RS_UNKNOWN;
    const rs_py *highest = NULL;
    int64_t most = RS_UNKNOWN;
    rs_torch_steps steps = {0};
    for (size_t i = 0; i < rs_py_length(list); i++) {
        const rs_py *value = rs_py_get(rs_py_at(list, i), "step");
        const rs_py *numbers = rs_py_get(rs_py_at(list, i), "params");
        int64_t step;
        if (rs_py_is_none(value))
            continue;
        RS_TRY(rs_torch_count(&step, archive, value, "step", r->err));
        highest = step > most ? value : highest;
        most = step > most ? step : most;
        if (is_first_file && list == states)
            RS_TRY(add_steps(&steps, r, rs_py_key_at(list, i), step));
        for (size_t j = 0; is_first_file && j < rs_py_length(numbers); j++)
            RS_TRY(add_steps(&steps, r, rs_py_at(numbers, j), step));
    }
    if (highest && is_first_file && has_muon(groups))
        rs_json_put_bool(&r->own, "integer_steps", !rs_torch_is_tensor(highest));
    if (highest)
        RS_TRY(rs_torch_agree_on_step(&r->step, trusts_replicas, archive, highest, r->err));
    return is_first_file ? rs_torch_adopt_steps(&most, r->metadata, &steps, trusts_replicas, r->err)
                         : RS_OK;
}

/* In stage 3 the masters are the only weights, so their files must be of one step even when the
 * optimizer is skipped. An optimizer without a usable count gives no evidence. */
static rs_status check_masters_step(rs_zero_reader *r, const rs_torch_archive *archive,
                                    const rs_py *inner) {
    const rs_py *value = first_count(rs_py_get(inner, "state"));
    int64_t step;
    if (!value)
        value = first_count(rs_py_get(inner, "param_groups"));
    if (rs_py_is_none(value))
        return RS_OK;
    rs_status status = rs_torch_count(&step, archive, value, "step", r->err);
    if (status != RS_OK)
        return status == RS_ECORRUPT || status == RS_EUNSUPPORTED ? RS_OK : status;
    return rs_torch_agree_on_step(&r->masters_step, r->folder.source->options->trusts_replicas,
                                  archive, value, r->err);
}

static rs_status refuse_optimizer(const rs_zero_reader *r, const rs_torch_archive *archive,
                                  const char *key, const char *why) {
    const rs_py *settings = rs_py_get(rs_py_get(r->model.root, "ds_config"), "optimizer");
    const char *type = rs_py_string(rs_py_get(settings, "type"));
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: the state of DeepSpeed's %s%soptimizer is not supported, as its '%s' %s",
                   archive->file->path, type ? type : "", type ? " " : "", key ? key : "?", why);
}

/* A buffer has only tensors and its count of steps. Unless some are Muon's, all have the same. */
static rs_status check_states(const rs_zero_reader *r, const rs_torch_archive *archive,
                              const rs_py *optimizer, size_t buffers) {
    const rs_py *states = rs_py_get(optimizer, "state");
    bool is_uniform = !has_muon(rs_py_get(optimizer, "param_groups"));
    for (size_t i = 0; i < rs_py_length(states); i++) {
        const rs_py *state = rs_py_at(states, i);
        const rs_py *next = rs_py_at(states, (i + 1) % rs_py_length(states));
        for (size_t j = 0; j < rs_py_length(state); j++) {
            const char *key = rs_py_string(rs_py_key_at(state, j));
            if (rs_same(key, "step") || rs_py_is_none(rs_py_at(state, j)))
                continue;
            if (!key || !rs_torch_is_tensor(rs_py_at(state, j)))
                return refuse_optimizer(r, archive, key, "is no tensor");
            if (is_uniform &&
                (rs_py_length(states) != buffers || rs_py_is_none(rs_py_get(next, key))))
                return refuse_optimizer(r, archive, key, "is only there for some parameters");
        }
    }
    return RS_OK;
}

/* ---- Partitions. ---- */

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

/* Below stage 3 the masters may be saved without the padding at the buffer's end. */
static rs_status check_length(const partition *p, int slot, const rs_torch_tensor *tensor,
                              const char *key, uint64_t length, uint64_t unpadded) {
    rs_zero_reader *r = p->r;
    uint64_t held = rs_shape_elements(&tensor->shape);
    if (slot != r->master_slot && (held != length || tensor->shape.ndim != 1))
        return refuse_optimizer(r, &p->archive, key, "is not cut as the weights are");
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
    for (size_t i = 0; i < p->buffer->count && is_first; i++)
        slices->length += padded_size(p, i);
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
    uint64_t total = 0;
    RS_TRY(rs_torch_tensor_of(&tensor, &p->archive, value, key, r->err));
    if (r->is_stage3)
        return place_slices(p, slot, &tensor, key);
    for (size_t i = 0; i < p->buffer->count; i++)
        total += padded_size(p, i);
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
    uint64_t total = 0;
    RS_TRY(rs_torch_tensor_of(&tensor, &p->archive, value, key, r->err));
    for (size_t i = 0; i < p->buffer->count; i++)
        total += padded_size(p, i);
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
        return refuse_optimizer(r, &p->archive, key, "is not that of the rank's whole matrices");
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
    rs_py_integer(&shard_size, zero_setting(p->r, "mics_shard_size"));
    if (shard_size > 0 && shard_size != p->r->ranks)
        return rs_fail(err, RS_EUNSUPPORTED, "%s is of a job with MiCS, which is not supported",
                       path);
    if (rs_py_is_true(zero_setting(p->r, "zero_quantized_nontrainable_weights")) &&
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
        rs_py_is_true(zero_setting(p->r, "round_robin_gradients")) ||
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
            return refuse_optimizer(r, &p->archive, key, "is unknown, and differs between ranks");
    }
    return RS_OK;
}

static rs_status check_optimizer(const partition *p, const rs_py *state, const rs_py *inner) {
    rs_zero_reader *r = p->r;
    const rs_py *first = r->tree->optimizer.root;
    const rs_py *groups = rs_py_get(inner, "param_groups");
    RS_TRY(check_states(r, &p->archive, inner, r->buffers.count));
    RS_TRY(read_steps(r, &p->archive, rs_py_get(inner, "state"), groups));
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
        RS_TRY(read_job(r, &p.archive, state, groups));
    }
    if (!r->skips_optimizer)
        RS_TRY(check_optimizer(&p, state, inner));
    else if (r->is_stage3)
        RS_TRY(check_masters_step(r, &p.archive, inner));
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
            bool is_whole = !r->is_stage3 && !offloads_optimizer(r) &&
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
    r->has_masters = buffers > 0 && check_states(r, &archive, inner, buffers) != RS_OK;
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

/* ---- Universal: a folder for each parameter, with a file for each kind of state. ---- */

static rs_status read_state_file(rs_zero_reader *r, const rs_step_folder *folder, const char *name,
                                 const rs_zero_member *member, rs_arena *header) {
    rs_torch_archive archive;
    rs_torch_tensor tensor;
    const char *key;
    int slot = r->master_slot;
    RS_TRY(rs_step_folder_load(&archive, folder, name, header, r->err));
    RS_TRY(
        rs_arena_printf(&key, header, r->err, "%.*s", (int)(strlen(name) - strlen(".pt")), name));
    if (rs_same(key, "step"))
        return rs_torch_agree_on_step(&r->step, r->folder.source->options->trusts_replicas,
                                      &archive, archive.root, r->err);
    if (!rs_same(key, "fp32"))
        RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
    const rs_py *value =
        rs_torch_is_tensor(archive.root) ? archive.root : rs_py_get(archive.root, "param");
    RS_TRY(rs_torch_tensor_of(&tensor, &archive, value, "param", r->err));
    if (tensor.shape.ndim != 1 || tensor.shape.dims[0] != member->elements)
        return rs_torch_place(&r->placer, member->shard, slot, &tensor, NULL, r->err);
    return rs_torch_place_flat(r->metadata, member->shard, slot, &tensor, 0, 0, member->elements,
                               r->err);
}

static rs_status read_parameter(rs_zero_reader *r, const rs_zero_member *member) {
    rs_step_folder folder;
    const char *path;
    RS_TRY(rs_arena_printf(&path, r->scratch, r->err, "%szero/%s", r->folder.prefix, member->name));
    if (!rs_path_is_confined(path))
        return rs_fail(r->err, RS_ECORRUPT, "%s: '%s' is no name for a folder", r->model.file->path,
                       member->name);
    RS_TRY(rs_step_folder_enter(&folder, r->folder.source, path, r->err));
    RS_TRY_IN_SCRATCH(header, read_state_file(r, &folder, "fp32.pt", member, &header));
    RS_EACH (name, folder.names)
        if (rs_ends_with(*name, ".pt") && !rs_same(*name, "fp32.pt") && !r->skips_optimizer)
            RS_TRY_IN_SCRATCH(header, read_state_file(r, &folder, *name, member, &header));
    return RS_OK;
}

/* Lists the parameters' folders, and names their files in the order in which they are read. */
static rs_status expect_parameters(rs_zero_reader *r) {
    rs_source *source = r->folder.source;
    rs_names folders = {0};
    rs_names files = {0};
    const char *path;
    RS_EACH (buffer, r->buffers) {
        RS_EACH (member, *buffer) {
            RS_TRY(rs_arena_printf(&path, r->scratch, r->err, "%szero/%s", r->folder.prefix,
                                   member->name));
            RS_PUSH(folders, path, r->scratch, r->err);
        }
    }
    RS_TRY(rs_source_list_ahead(source, &folders, r->err));
    RS_EACH (folder, folders) {
        const rs_names *names = rs_source_listed_ahead(source, *folder);
        RS_TRY(rs_path_join(&path, *folder, "fp32.pt", r->scratch, r->err));
        RS_PUSH(files, path, r->scratch, r->err);
        for (size_t i = 0; names && i < names->count && !r->skips_optimizer; i++) {
            RS_TRY(rs_path_join(&path, *folder, names->items[i], r->scratch, r->err));
            if (rs_ends_with(path, ".pt"))
                RS_PUSH(files, path, r->scratch, r->err);
        }
    }
    return rs_source_expect(source, &files, r->err);
}

/* Universal's optimizer_state.pt is rank 0's state with the groups at the top. This rearranges it
 * as a rank's file, for the tree. */
static rs_status keep_shared_state(rs_zero_reader *r, rs_torch_archive archive) {
    rs_arena *arena = r->metadata->arena;
    const char *inner_key = rs_zero_inner_key(r->is_stage3);
    const rs_py empty = {.kind = RS_PY_DICT, .children = {0}};
    rs_py *state = archive.root;
    const rs_py *groups = rs_py_get(state, "param_groups");
    const rs_py *version = rs_py_get(r->model.root, "ds_version");
    if (!rs_py_get(state, inner_key)) {
        RS_TRY(rs_py_set(state, inner_key, empty, arena, r->err));
        RS_TRY(rs_py_set(rs_py_get(state, inner_key), "param_groups", groups ? *groups : empty,
                         arena, r->err));
    }
    rs_py_remove(state, "param_groups");
    RS_NEW(archive.root, 1, arena, r->err);
    *archive.root = empty;
    RS_TRY(rs_py_set(archive.root, "optimizer_state_dict", *state, arena, r->err));
    RS_TRY(rs_py_set(archive.root, "ds_config", rs_zero_blank, arena, r->err));
    if (rs_py_string(version))
        RS_TRY(rs_py_set(archive.root, "ds_version", *version, arena, r->err));
    r->tree->optimizer = archive;
    return RS_OK;
}

rs_status rs_zero_read_universal(rs_zero_reader *r) {
    rs_torch_archive archive;
    RS_TRY(rs_step_folder_load(&archive, &r->folder, "zero/optimizer_state.pt", r->metadata->arena,
                               r->err));
    const rs_py *groups = rs_py_get(archive.root, "param_groups");
    if (!r->skips_optimizer && has_muon(groups))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: DeepSpeed's Muon is not supported in a Universal checkpoint; convert "
                       "the job's own",
                       archive.file->path);
    RS_TRY(read_job(r, &archive, archive.root, groups));
    RS_TRY(expect_parameters(r));
    RS_EACH (buffer, r->buffers)
        RS_EACH (member, *buffer)
            RS_TRY(read_parameter(r, member));
    const rs_py *states = rs_py_get(rs_py_get(archive.root, "optimizer_state_dict"), "state");
    if (r->step == RS_UNKNOWN && !r->skips_optimizer)
        RS_TRY(read_steps(r, &archive, states, groups));
    if (!rs_py_is_true(zero_setting(r, "round_robin_gradients")) || r->is_stage3 || r->ranks == 1)
        return keep_shared_state(r, archive);
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s was made from a job with round_robin_gradients, whose state ds_to_universal "
                   "scrambles; convert the job's own checkpoint",
                   r->metadata->path);
}

/* ---- Stage 0: the optimizer's own state_dict, in a wrapper if the weights have 16 bits. ---- */

/* Records the extents of one parameter's state. `master` is NULL in an fp32 job. */
static rs_status place_numbered(rs_zero_reader *r, size_t shard, const rs_py *state,
                                const rs_py *master) {
    rs_torch_tensor tensor;
    if (master) {
        RS_TRY(rs_torch_tensor_of(&tensor, &r->model, master, "fp32_groups", r->err));
        RS_TRY(rs_torch_place(&r->placer, shard, RS_MASTER, &tensor, NULL, r->err));
    }
    for (size_t i = 0; i < rs_py_length(state); i++) {
        const char *key = rs_py_string(rs_py_key_at(state, i));
        int slot;
        if (!key || rs_same(key, "step") || rs_py_is_none(rs_py_at(state, i)))
            continue;
        RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
        RS_TRY(rs_torch_tensor_of(&tensor, &r->model, rs_py_at(state, i), key, r->err));
        if (rs_shape_elements(&tensor.shape) !=
            rs_shape_elements(&r->metadata->layout.shards.items[shard].shape))
            return refuse_optimizer(r, &r->model, key, "has not the shape of its weight");
        RS_TRY(rs_torch_place(&r->placer, shard, slot, &tensor, NULL, r->err));
    }
    return RS_OK;
}

rs_status rs_zero_read_unsharded(rs_zero_reader *r) {
    const rs_py *wrapper = rs_py_get(r->model.root, "optimizer");
    const rs_py *inner = rs_py_get(wrapper, "optimizer_state_dict");
    const rs_py *optimizer = inner ? inner : wrapper;
    const rs_py *groups = rs_py_get(optimizer, "param_groups");
    rs_indices shards = {0};
    if (rs_py_get(wrapper, "fp32_groups_flat"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s is of the fused FP16_Optimizer without ZeRO, whose flat buffers name no "
                       "parameters; that is not supported",
                       r->model.file->path);
    if (rs_py_length(groups) == 0)
        return refuse_optimizer(r, &r->model, "param_groups", "is missing");
    RS_TRY(rs_torch_number_params(&shards, &r->model, optimizer, r->trainable_shapes.items,
                                  r->trainable.count, r->scratch, r->err));
    RS_EACH (candidate, shards)
        *candidate = r->trainable.items[*candidate];
    RS_TRY(check_states(r, &r->model, optimizer, shards.count));
    r->has_scaler = rs_py_is_true(rs_py_get(wrapper, "dynamic_loss_scale"));
    r->buffers.count = 0;
    for (size_t group = 0; group < rs_py_length(groups); group++) {
        const rs_py *masters = rs_py_at(rs_py_get(wrapper, "fp32_groups"), group);
        for (size_t i = 0; i < rs_py_length(rs_py_get(rs_py_at(groups, group), "params")); i++) {
            size_t number = r->buffers.count;
            rs_zero_buffer alone = {0};
            RS_PUSH(alone, ((rs_zero_member){.shard = shards.items[number]}), r->scratch, r->err);
            RS_PUSH(r->buffers, alone, r->scratch, r->err);
            RS_TRY(place_numbered(r, shards.items[number],
                                  rs_py_numbered(rs_py_get(optimizer, "state"), (int64_t)number),
                                  rs_py_at(masters, i)));
        }
    }
    RS_TRY(read_steps(r, &r->model, rs_py_get(optimizer, "state"), groups));
    return read_groups(r, &r->model, groups, false);
}
