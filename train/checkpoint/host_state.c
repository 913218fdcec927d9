#include "checkpoint/host_state.h"

static rs_matrix slot_on_device(const rs_tensor *tensor, int slot) {
    float *values[] = {NULL, tensor->master, tensor->moment1, tensor->moment2};
    if (slot == RS_WEIGHT)
        return rs_owned(tensor, &tensor->bucket->weights);
    return rs_dense(values[slot], RS_F32, 1, rs_param_has(tensor->param, slot) ? tensor->owned : 0);
}

static uint64_t bytes_of(rs_matrix flat) {
    return flat.cols * rs_dtype_size(flat.dtype);
}

static size_t slot_count(const rs_host_state *host) {
    return host->state->tensors.count * RS_TRAINED_SLOTS;
}

rs_status rs_host_state_init(rs_host_state *host, const rs_state *state, const rs_model *model,
                             bool is_staged, rs_arena *arena, rs_error *err) {
    *host = (rs_host_state){.state = state, .model = model};
    RS_NEW(host->on_device, slot_count(host), arena, err);
    for (size_t i = 0; i < slot_count(host); i++)
        host->on_device[i] = slot_on_device(&state->tensors.items[i / RS_TRAINED_SLOTS],
                                            (int)(i % RS_TRAINED_SLOTS));
    host->on_host = host->on_device;
    if (!is_staged && state->device->is_host)
        return RS_OK;

    rs_device *device = state->device;
    void *memory;
    for (size_t i = 0; i < slot_count(host); i++)
        host->staged_bytes += bytes_of(host->on_device[i]);
    RS_NEW(host->on_host, slot_count(host), arena, err);
    RS_TRY(
        device->allocate_pinned(&memory, &host->is_locked, device, host->staged_bytes, arena, err));
    char *next = memory;
    for (size_t i = 0; i < slot_count(host); i++) {
        host->on_host[i] = host->on_device[i];
        host->on_host[i].data = next;
        next += bytes_of(host->on_device[i]);
    }
    return RS_OK;
}

rs_status rs_host_state_download(const rs_host_state *host, rs_error *err) {
    rs_device *device = host->state->device;
    for (size_t i = 0; i < slot_count(host) && host->on_host != host->on_device; i++)
        RS_TRY(device->snapshot(device, host->on_host[i].data, host->on_device[i].data,
                                bytes_of(host->on_device[i]), err));
    return RS_OK;
}

void rs_host_state_upload(const rs_host_state *host) {
    rs_device *device = host->state->device;
    for (size_t i = 0; i < slot_count(host) && host->on_host != host->on_device; i++)
        device->upload(device, host->on_device[i].data, host->on_host[i].data,
                       bytes_of(host->on_device[i]));
}

rs_status rs_host_state_declare(rs_local_shards *out, const rs_host_state *host, rs_arena *arena,
                                rs_error *err) {
    for (size_t i = 0; i < slot_count(host); i++) {
        const rs_tensor *tensor = &host->state->tensors.items[i / RS_TRAINED_SLOTS];
        const rs_shape *shape = &tensor->param->shape;
        int slot = (int)(i % RS_TRAINED_SLOTS);
        rs_local_shard shard = {
            .struct_size = sizeof shard,
            .name = tensor->param->name,
            .slot = host->model->slot_names[slot],
            .dtype = rs_dtype_name(host->on_host[i].dtype),
            .ndim = shape->ndim, /* 1 or 2 */
            .shape = {shape->dims[0], shape->dims[1]},
            .start = {tensor->rect.row, tensor->rect.col},
            .count = {tensor->rect.rows, tensor->rect.cols},
            .is_flat = true,
            .first = tensor->first_owned,
            .length = tensor->owned,
            .values = host->on_host[i].data,
        };
        if (rs_param_has(tensor->param, slot))
            RS_PUSH(*out, shard, arena, err);
    }
    return RS_OK;
}

static bool sum(void *group, uint64_t *values, size_t count) {
    rs_all_reduce(group, rs_dense(values, RS_I64, 1, count));
    return true;
}

rs_job rs_job_of(rs_group *group) {
    return (rs_job){.rank = group->rank, .ranks = group->size, .sum = sum, .state = group};
}
