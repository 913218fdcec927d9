#include "optimizer.h"

/* ---- What rank 0's state says of the job. ---- */

const rs_py *rs_zero_setting(const rs_zero_reader *r, const char *key) {
    return rs_py_get(rs_py_get(rs_py_get(r->model.root, "ds_config"), "zero_optimization"), key);
}

bool rs_zero_has_muon(const rs_py *groups) {
    for (size_t i = 0; i < rs_py_length(groups); i++)
        if (rs_py_is_true(rs_py_get(rs_py_at(groups, i), "use_muon")))
            return true;
    return false;
}

bool rs_zero_offloads_optimizer(const rs_zero_reader *r) {
    const char *device = rs_py_string(rs_py_get(rs_zero_setting(r, "offload_optimizer"), "device"));
    return (device && !rs_same(device, "none")) || rs_py_is_true(rs_zero_setting(r, "cpu_offload"));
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

rs_status rs_zero_read_settings(rs_zero_reader *r, const rs_torch_archive *archive,
                                const rs_py *state, const rs_py *groups) {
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
        recorded && stage < 3 && rs_py_is_true(rs_zero_setting(r, "round_robin_gradients"));
    double sub_group_size;
    if (r->skips_optimizer)
        return RS_OK;
    rs_json_put_bool(&r->own, "round_robin_gradients", is_round_robin);
    rs_json_put_bool(&r->own, "parameter_alignment",
                     recorded && stage < 3 &&
                         rs_py_is_true(rs_zero_setting(r, "parameter_alignment")));
    if (rs_py_real(&sub_group_size, rs_zero_setting(r, "sub_group_size")) && sub_group_size >= 0 &&
        sub_group_size < 0x1p62)
        rs_json_put_integer(&r->own, "sub_group_size", (int64_t)sub_group_size);
    if (rs_zero_has_muon(groups))
        rs_json_put_bool(&r->own, "offload_optimizer", rs_zero_offloads_optimizer(r));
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

rs_status rs_zero_read_steps(rs_zero_reader *r, const rs_torch_archive *archive,
                             const rs_py *states, const rs_py *groups) {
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
    if (highest && is_first_file && rs_zero_has_muon(groups))
        rs_json_put_bool(&r->own, "integer_steps", !rs_torch_is_tensor(highest));
    if (highest)
        RS_TRY(rs_torch_agree_on_step(&r->step, trusts_replicas, archive, highest, r->err));
    return is_first_file ? rs_torch_adopt_steps(&most, r->metadata, &steps, trusts_replicas, r->err)
                         : RS_OK;
}

rs_status rs_zero_check_masters_step(rs_zero_reader *r, const rs_torch_archive *archive,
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

rs_status rs_zero_refuse_optimizer(const rs_zero_reader *r, const rs_torch_archive *archive,
                                   const char *key, const char *why) {
    const rs_py *settings = rs_py_get(rs_py_get(r->model.root, "ds_config"), "optimizer");
    const char *type = rs_py_string(rs_py_get(settings, "type"));
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: the state of DeepSpeed's %s%soptimizer is not supported, as its '%s' %s",
                   archive->file->path, type ? type : "", type ? " " : "", key ? key : "?", why);
}

rs_status rs_zero_check_states(const rs_zero_reader *r, const rs_torch_archive *archive,
                               const rs_py *optimizer, size_t buffers) {
    const rs_py *states = rs_py_get(optimizer, "state");
    bool is_uniform = !rs_zero_has_muon(rs_py_get(optimizer, "param_groups"));
    for (size_t i = 0; i < rs_py_length(states); i++) {
        const rs_py *state = rs_py_at(states, i);
        const rs_py *next = rs_py_at(states, (i + 1) % rs_py_length(states));
        for (size_t j = 0; j < rs_py_length(state); j++) {
            const char *key = rs_py_string(rs_py_key_at(state, j));
            if (rs_same(key, "step") || rs_py_is_none(rs_py_at(state, j)))
                continue;
            if (!key || !rs_torch_is_tensor(rs_py_at(state, j)))
                return rs_zero_refuse_optimizer(r, archive, key, "is no tensor");
            if (is_uniform &&
                (rs_py_length(states) != buffers || rs_py_is_none(rs_py_get(next, key))))
                return rs_zero_refuse_optimizer(r, archive, key,
                                                "is only there for some parameters");
        }
    }
    return RS_OK;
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
            return rs_zero_refuse_optimizer(r, &r->model, key, "has not the shape of its weight");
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
        return rs_zero_refuse_optimizer(r, &r->model, "param_groups", "is missing");
    RS_TRY(rs_torch_number_params(&shards, &r->model, optimizer, r->trainable_shapes.items,
                                  r->trainable.count, r->scratch, r->err));
    RS_EACH (candidate, shards)
        *candidate = r->trainable.items[*candidate];
    RS_TRY(rs_zero_check_states(r, &r->model, optimizer, shards.count));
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
    RS_TRY(rs_zero_read_steps(r, &r->model, rs_py_get(optimizer, "state"), groups));
    return read_groups(r, &r->model, groups, false);
}
