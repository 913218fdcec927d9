/* Writing DeepSpeed's optimizer state: a rank's file, or the entry of a stage-0 model file. */
#include "write.h"

#include "tensor/optimizers.h"

#define SCALER_MODULE "deepspeed.runtime.fp16.loss_scaler"

/* ---- The tree. ---- */

/* The source's own state_dict of the optimizer, if the target has its groups. */
static const rs_py *old_inner(const rs_zero_writer *w) {
    const rs_plan *target = w->target;
    const rs_py *state =
        w->tree ? rs_py_get(w->tree->optimizer.root, "optimizer_state_dict") : NULL;
    const rs_py *inner = rs_py_get(state, rs_zero_inner_key(w->old_stage == 3));
    if (w->old_stage == 0) {
        const rs_py *wrapper = rs_py_get(w->model, "optimizer");
        inner = rs_py_get(wrapper, "optimizer_state_dict");
        inner = inner ? inner : wrapper;
    }
    bool has_own_groups = target->reference == target->source || !target->reference->run.groups;
    size_t groups = rs_py_length(rs_py_get(inner, "param_groups"));
    return has_own_groups && groups == w->plan.groups.count ? inner : NULL;
}

/* The source's entry of "state" that a buffer's follows: the one at the same place in its group.
 * A group that now has more sub-groups than before repeats its first entry for the new ones. */
static const rs_py *old_state(bool *is_repeated, const rs_zero_writer *w, const rs_py *inner,
                              size_t buffer) {
    size_t group = w->buffers.items[buffer].group, place = 0;
    for (size_t i = 0; i < buffer; i++)
        place += w->buffers.items[i].group == group;
    const rs_py *numbers = rs_py_get(rs_py_at(rs_py_get(inner, "param_groups"), group), "params");
    *is_repeated = w->stage > 0 && place >= rs_py_length(numbers);
    int64_t number = (int64_t)buffer;
    if (w->stage > 0 && !rs_py_integer(&number, rs_py_at(numbers, *is_repeated ? 0 : place)))
        return NULL;
    return rs_py_numbered(rs_py_get(inner, "state"), number);
}

/* ---- Flat buffers. ---- */

/* The parameter whose slots stand for a buffer's. An empty buffer takes another buffer's. */
static const rs_param *first_param(const rs_zero_writer *w, const rs_zero_buffer_plan *buffer) {
    if (buffer->members.count == 0)
        for (buffer = w->buffers.items; buffer->members.count == 0;)
            buffer++;
    return rs_plan_param(w->target, buffer->members.items[0].shard);
}

static int64_t buffer_step(const rs_zero_writer *w, const rs_zero_buffer_plan *buffer) {
    return buffer->members.count > 0
               ? rs_torch_step_of(&w->plan, w->target, buffer->members.items[0].shard)
               : w->plan.adam_step;
}

/* Writes Muon's momentum for the whole of each matrix that the rank's partition touches. */
static rs_status put_whole_matrices(rs_zero_file *file, const rs_zero_buffer_plan *buffer,
                                    int slot) {
    const rs_zero_writer *w = file->w;
    rs_zero_buffer touched = {0};
    rs_shape shape = {.ndim = 1};
    uint64_t start = 0;
    RS_EACH (member, buffer->members) {
        if (rs_zero_member_range(w, buffer, member, start, file->rank).count > 0) {
            RS_PUSH(touched, *member, file->out.pickle.arena, w->err);
            shape.dims[0] += member->elements;
        }
        start += rs_zero_padded_size(w, member);
    }
    RS_TRY(
        rs_torch_put_tensor(&file->out, first_param(w, buffer)->slots[slot].dtype, &shape, w->err));
    uint64_t at = 0;
    RS_EACH (member, touched) {
        RS_TRY(rs_torch_fill(&file->out, member->shard, slot, at, 0, member->elements, w->err));
        at += member->elements;
    }
    return RS_OK;
}

/* Makes the newest storage the rank's partition of a stage-3 buffer. The first rank's file records
 * the members for all. */
static rs_status place_slices(rs_zero_file *file, const rs_zero_buffer_plan *buffer, int slot) {
    const rs_zero_writer *w = file->w;
    rs_torch_storage *storage = &file->out.storages.items[file->out.storages.count - 1];
    rs_partitions **partitions = &buffer->partitions[slot];
    if (!*partitions) {
        uint64_t offset = 0;
        RS_TRY(rs_partitions_new(partitions, w->ranks, w->arena, w->err));
        RS_EACH (member, buffer->members) {
            RS_TRY(
                rs_plan_place_sliced(w->target, member->shard, slot, *partitions, offset, w->err));
            offset += rs_zero_padded_size(w, member) * rs_dtype_size(storage->dtype);
        }
    }
    storage->partition = &(*partitions)->items[file->rank];
    return RS_OK;
}

/* Writes the rank's part of one slot of a buffer. ZeRO-1 and ZeRO-2 save the masters without the
 * padding at the buffer's end. */
static rs_status put_partition(rs_zero_file *file, const rs_zero_buffer_plan *buffer, int slot) {
    const rs_zero_writer *w = file->w;
    if (slot != RS_MASTER && (w->stage == 1 || w->stage == 2) && !w->offloads_optimizer &&
        rs_same(w->plan.groups.items[buffer->group].kind, RS_MUON))
        return put_whole_matrices(file, buffer, slot);
    uint64_t length = w->stage == 3 ? buffer->total : rs_zero_partition(buffer->total, w->ranks);
    if (w->stage < 3 && slot == RS_MASTER && !w->is_bf16_optimizer)
        length = rs_zero_group_range(0, buffer->total, length, file->rank).count;
    rs_shape shape =
        w->stage == 0
            ? w->target->metadata.layout.shards.items[buffer->members.items[0].shard].shape
            : (rs_shape){.ndim = 1, .dims = {length}};
    uint64_t start = 0;
    rs_dtype dtype = rs_slot_stored_dtype(&first_param(w, buffer)->slots[slot]);
    RS_TRY(rs_torch_put_tensor(&file->out, dtype, &shape, w->err));
    if (w->stage == 3)
        return place_slices(file, buffer, slot);
    RS_EACH (member, buffer->members) {
        rs_zero_range range = rs_zero_member_range(w, buffer, member, start, file->rank);
        if (range.count > 0)
            RS_TRY(rs_torch_fill(&file->out, member->shard, slot, range.offset, range.begin,
                                 range.count, w->err));
        start += rs_zero_padded_size(w, member);
    }
    return RS_OK;
}

static rs_status put_masters(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_list(&file->out.pickle);
    RS_EACH (buffer, file->w->buffers)
        RS_TRY(put_partition(file, buffer, RS_MASTER));
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

/* ---- The optimizer's own state_dict. ---- */

/* The key of a slot that a buffer holds a tensor for, or NULL. */
static const char *tensor_key(const rs_zero_writer *w, const rs_zero_buffer_plan *buffer,
                              int slot) {
    const rs_param *first = first_param(w, buffer);
    const char *key = rs_torch_slot_key(first, &w->target->metadata.model, slot);
    return first->slots[slot].is_scalar ? NULL : key;
}

/* An int suits DeepSpeed's optimizers, and torch's make a tensor of it as they load. The Adam
 * inside Muon is not loaded itself, so it needs the type that its job has. */
static rs_status put_step(rs_zero_file *file, const rs_zero_buffer_plan *buffer) {
    const rs_zero_writer *w = file->w;
    if (!w->has_muon || rs_json_is_true(rs_json_get(w->plan.job, "integer_steps"))) {
        rs_pickle_key_integer(&file->out.pickle, "step", buffer_step(w, buffer));
        return RS_OK;
    }
    uint64_t bits = 0;
    memcpy(&bits, &(float){(float)buffer_step(w, buffer)}, sizeof(float));
    rs_pickle_string(&file->out.pickle, "step");
    return rs_torch_put_scalar(&file->out, RS_F32, bits, w->err);
}

/* A repeated entry gets a new step: copies of a step tensor would share its storage, which each
 * sub-group adds to in place. */
static rs_status put_buffer_state(rs_zero_file *file, const rs_zero_buffer_plan *buffer,
                                  const rs_py *old, bool is_repeated) {
    const rs_zero_writer *w = file->w;
    int slots = w->target->metadata.model.slot_count;
    bool is_counted = false;
    for (int slot = 0; slot < slots; slot++)
        is_counted |= rs_torch_is_counted(tensor_key(w, buffer, slot));
    RS_TRY(rs_zero_open(file, old));
    if (!old && is_counted)
        RS_TRY(put_step(file, buffer));
    for (size_t i = 0; i < rs_py_length(old); i++) {
        const char *key = rs_py_string(rs_py_key_at(old, i));
        if (is_repeated && rs_same(key, "step")) {
            RS_TRY(put_step(file, buffer));
            continue;
        }
        int slot = -1;
        for (int each = 0; key && slot < 0 && each < slots; each++)
            if (rs_same(tensor_key(w, buffer, each), key))
                slot = each;
        if (slot < 0 && rs_zero_is_blank(rs_py_at(old, i)))
            continue;
        RS_TRY(rs_zero_copy(file, rs_py_key_at(old, i)));
        RS_TRY(slot < 0 ? rs_zero_copy(file, rs_py_at(old, i)) : put_partition(file, buffer, slot));
    }
    for (int slot = 0; slot < slots; slot++) {
        const char *key = tensor_key(w, buffer, slot);
        if (!key || rs_py_get(old, key))
            continue;
        rs_pickle_string(&file->out.pickle, key);
        RS_TRY(put_partition(file, buffer, slot));
    }
    return rs_zero_close(file, old);
}

/* Writes "state". A buffer without state gets no entry, since an optimizer makes its tensors only
 * where it finds none. */
static rs_status put_states(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    const rs_py *inner = old_inner(w);
    RS_TRY(rs_zero_open(file, old));
    for (size_t buffer = 0; buffer < w->buffers.count; buffer++) {
        bool is_repeated;
        const rs_py *state = old_state(&is_repeated, w, inner, buffer);
        bool has_tensors = false;
        for (int slot = 0; slot < w->target->metadata.model.slot_count; slot++)
            has_tensors |= tensor_key(w, &w->buffers.items[buffer], slot) != NULL;
        if (!state && !has_tensors)
            continue;
        rs_pickle_integer(&file->out.pickle, (int64_t)buffer);
        RS_TRY(put_buffer_state(file, &w->buffers.items[buffer], state, is_repeated));
    }
    return rs_zero_close(file, old);
}

static rs_status put_buffer_numbers(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_list(&file->out.pickle);
    RS_EACH (buffer, file->w->buffers)
        if (buffer->group == file->index)
            rs_pickle_integer(&file->out.pickle, buffer - file->w->buffers.items);
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

/* Writes "param_groups". A new group of Adam's also gets the step, which Apex counts there. */
static rs_status put_groups(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    rs_pickle_begin_list(&file->out.pickle);
    for (file->index = 0; file->index < w->plan.groups.count; file->index++) {
        const rs_indices *shards = &w->plan.groups.items[file->index].shards;
        const rs_param *first = shards->count ? rs_plan_param(w->target, shards->items[0])
                                              : first_param(w, w->buffers.items);
        int64_t step =
            rs_run_parameter_step(&w->target->metadata.run, first->name, w->plan.adam_step);
        const rs_zero_edit edits[] = {
            {.key = "step",
             .change = !old && rs_param_has(first, RS_MOMENT2) ? RS_ZERO_ADD : RS_ZERO_KEEP,
             .value = rs_zero_integer(step)},
            {.key = "params", .change = RS_ZERO_SET, .put = put_buffer_numbers},
        };
        const rs_py *group = rs_py_at(old, file->index);
        RS_TRY(rs_zero_open(file, group));
        if (!group)
            RS_TRY(rs_pickle_members(&file->out.pickle, w->plan.groups.items[file->index].settings,
                                     w->err));
        RS_TRY(rs_zero_put_entries(file, group, edits, RS_COUNT(edits), NULL));
        RS_TRY(rs_zero_close(file, group));
    }
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

static rs_status put_inner(rs_zero_file *file, const rs_py *old) {
    static const rs_zero_edit edits[] = {
        {.key = "state", .change = RS_ZERO_SET, .put = put_states},
        {.key = "param_groups", .change = RS_ZERO_SET, .put = put_groups},
    };
    const rs_torch_archive *source = file->source;
    old = old_inner(file->w);
    if (file->w->old_stage == 0)
        file->source = &file->w->tree->models.items[0];
    RS_TRY(rs_zero_put_dict(file, old, edits, RS_COUNT(edits)));
    file->source = source;
    return RS_OK;
}

static rs_status put_masters_by_group(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_list(&file->out.pickle);
    for (size_t group = 0; group < file->w->plan.groups.count; group++) {
        rs_pickle_begin_list(&file->out.pickle);
        RS_EACH (buffer, file->w->buffers)
            if (buffer->group == group)
                RS_TRY(put_partition(file, buffer, RS_MASTER));
        rs_pickle_end_list(&file->out.pickle);
    }
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

rs_status rs_zero_put_unsharded(rs_zero_file *file, const rs_py *old) {
    static const rs_zero_edit edits[] = {
        {.key = "optimizer_state_dict", .change = RS_ZERO_UPDATE, .put = put_inner},
        {.key = "fp32_groups", .change = RS_ZERO_UPDATE, .put = put_masters_by_group},
    };
    if (!rs_py_get(old, "optimizer_state_dict"))
        return put_inner(file, old);
    return rs_zero_put_dict(file, old, edits, RS_COUNT(edits));
}

/* ---- What stages 1 and 2 record of each group. ---- */

static rs_status put_rank_counts(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_pickle_begin_list(&file->out.pickle);
    for (size_t i = 0; i < file->w->buffers.count; i++)
        rs_pickle_integer(&file->out.pickle, file->w->ranks);
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

/* The bf16 optimizer records all of a buffer's padding on the last rank. */
static rs_status put_end_paddings(rs_zero_file *file, const rs_py *old) {
    (void)old;
    const rs_zero_writer *w = file->w;
    rs_pickle_begin_list(&file->out.pickle);
    RS_EACH (buffer, w->buffers) {
        uint64_t length = rs_zero_partition(buffer->total, w->ranks);
        uint64_t padding = length - rs_zero_group_range(0, buffer->total, length, file->rank).count;
        if (w->is_bf16_optimizer)
            padding = file->rank + 1 == w->ranks ? length * w->ranks - buffer->total : 0;
        rs_pickle_integer(&file->out.pickle, (int64_t)padding);
    }
    rs_pickle_end_list(&file->out.pickle);
    return RS_OK;
}

static rs_status put_alignment_paddings(rs_zero_file *file, const rs_py *old) {
    (void)old;
    rs_text *pickle = &file->out.pickle;
    rs_pickle_begin_list(pickle);
    RS_EACH (buffer, file->w->buffers) {
        rs_pickle_begin_list(pickle);
        RS_EACH (member, buffer->members)
            rs_pickle_integer(pickle,
                              (int64_t)(rs_zero_padded_size(file->w, member) - member->elements));
        rs_pickle_end_list(pickle);
    }
    rs_pickle_end_list(pickle);
    return RS_OK;
}

static rs_status put_slice_mappings(rs_zero_file *file, const rs_py *old) {
    rs_text *pickle = &file->out.pickle;
    rs_pickle_begin_list(pickle);
    RS_EACH (buffer, file->w->buffers) {
        uint64_t start = 0;
        RS_TRY(rs_zero_open(file, rs_py_at(old, 0)));
        RS_EACH (member, buffer->members) {
            rs_zero_range range = rs_zero_member_range(file->w, buffer, member, start, file->rank);
            start += rs_zero_padded_size(file->w, member);
            if (range.count == 0)
                continue;
            rs_pickle_string(pickle, member->name);
            rs_pickle_begin_object(pickle, "deepspeed.utils.tensor_fragment", "fragment_address");
            rs_pickle_key_integer(pickle, "numel", (int64_t)range.count);
            rs_pickle_key_integer(pickle, "start", (int64_t)range.offset);
            rs_pickle_end_object(pickle);
        }
        RS_TRY(rs_zero_close(file, rs_py_at(old, 0)));
    }
    rs_pickle_end_list(pickle);
    return RS_OK;
}

/* ---- A rank's file. ---- */

static rs_status put_scaler(rs_zero_file *file, const rs_py *old) {
    (void)old;
    const rs_zero_writer *w = file->w;
    rs_text *pickle = &file->out.pickle;
    rs_pickle_begin_object(pickle, SCALER_MODULE, w->scaler ? "DynamicLossScaler" : "LossScaler");
    if (w->scaler) {
        RS_TRY(rs_pickle_members(pickle, w->scaler, w->err));
        rs_pickle_string(pickle, "dtype");
        rs_torch_pickle_dtype(pickle, w->dtype);
    } else {
        rs_pickle_key_real(pickle, "cur_scale", 1);
        rs_pickle_key_bool(pickle, "dynamic", false);
    }
    rs_pickle_end_object(pickle);
    return RS_OK;
}

/* Writes the stage as the source has it: an int, or a member of DeepSpeed's enumeration. */
static rs_status put_stage(rs_zero_file *file, const rs_py *old) {
    bool is_member = rs_py_callee(old) != NULL;
    if (is_member) {
        RS_TRY(rs_zero_copy(file, old->object.callable));
        rs_pickle_begin_tuple(&file->out.pickle);
    }
    rs_pickle_integer(&file->out.pickle, file->w->stage);
    if (is_member)
        rs_pickle_end_call(&file->out.pickle);
    return RS_OK;
}

/* "clip_grad" is never added, nor an fp16 scaler that is not known, so the job keeps its own. */
static rs_status put_rank_state(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    bool is_stage3 = w->stage == 3;
    bool is_same_kind =
        w->is_bf16_optimizer || (rs_py_get(old, "zero_stage") && is_stage3 == (w->old_stage == 3));
    rs_zero_change recorded = is_same_kind ? RS_ZERO_UPDATE : RS_ZERO_SET;
    rs_zero_change by_group = is_stage3 ? RS_ZERO_REMOVE : recorded;
    rs_zero_change scaler = w->dtype == RS_F16 && !w->scaler ? RS_ZERO_REMOVE : recorded;
    bool has_slices =
        rs_py_get(old, "param_slice_mappings") || !rs_py_get(old, rs_zero_masters_key(false));
    scaler = w->keeps_scaler ? RS_ZERO_KEEP : scaler;
    const rs_zero_edit edits[] = {
        {.key = "zero_stage", .change = recorded, .put = put_stage},
        {.key = "loss_scaler", .change = scaler, .put = put_scaler},
        {.key = "dynamic_loss_scale", .change = scaler, .value = rs_zero_bool(w->scaler != NULL)},
        {.key = "overflow", .change = scaler, .value = rs_zero_bool(false)},
        {.key = "clip_grad", .change = is_stage3 ? RS_ZERO_REMOVE : RS_ZERO_KEEP},
        {.key = "ds_version",
         .change = is_stage3 ? RS_ZERO_KEEP : RS_ZERO_ADD,
         .put = rs_zero_put_version},
        {.key = "partition_count",
         .change = RS_ZERO_SET,
         .put = is_stage3 ? NULL : put_rank_counts,
         .value = rs_zero_integer(w->ranks)},
        {.key = "group_paddings", .change = by_group, .put = put_end_paddings},
        {.key = "param_alignment_paddings",
         .change = w->is_aligned ? RS_ZERO_SET : by_group,
         .put = put_alignment_paddings},
        {.key = "param_slice_mappings",
         .change = !is_stage3 && has_slices ? RS_ZERO_SET : RS_ZERO_REMOVE,
         .put = put_slice_mappings},
        {.key = rs_zero_inner_key(is_stage3), .change = RS_ZERO_SET, .put = put_inner},
        {.key = rs_zero_masters_key(is_stage3), .change = RS_ZERO_SET, .put = put_masters},
        {.key = rs_zero_inner_key(!is_stage3), .change = RS_ZERO_REMOVE},
        {.key = rs_zero_masters_key(!is_stage3), .change = RS_ZERO_REMOVE},
    };
    return rs_zero_put_dict(file, old, edits, RS_COUNT(edits));
}

rs_status rs_zero_fill_optimizer_file(const rs_zero_writer *w, size_t index, int rank,
                                      rs_arena *scratch) {
    const rs_torch_archive *source = w->tree ? &w->tree->optimizer : NULL;
    const rs_py *old = source ? source->root : NULL;
    rs_zero_file file = rs_zero_begin_file(w, index, rank, source, scratch);
    rs_label stem = rs_zero_optimizer_name(w->dtype == RS_BF16, rank);
    const rs_zero_edit edits[] = {
        {.key = "optimizer_state_dict", .change = RS_ZERO_SET, .put = put_rank_state},
        {.key = "ds_config",
         .change = old ? RS_ZERO_UPDATE : RS_ZERO_SET,
         .put = rs_zero_put_config},
        {.key = "ds_version",
         .change = old ? RS_ZERO_KEEP : RS_ZERO_ADD,
         .put = rs_zero_put_version},
    };
    stem.text[strlen(stem.text) - strlen(".pt")] = '\0';
    file.out.stem = stem.text;
    RS_TRY(rs_zero_put_dict(&file, old, edits, RS_COUNT(edits)));
    return rs_torch_finish(&file.out, w->err);
}
