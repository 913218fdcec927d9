#include "checkpoint/image.h"

static rs_matrix slot_on_device(const rs_tensor *tensor, int slot) {
    float *values[] = {NULL, tensor->master, tensor->moment1, tensor->moment2};
    if (slot == RS_WEIGHT)
        return rs_owned(tensor, &tensor->bucket->weights);
    return rs_dense(values[slot], RS_F32, 1, rs_param_has(tensor->param, slot) ? tensor->owned : 0);
}

static uint64_t bytes_of(rs_matrix flat) {
    return flat.cols * rs_dtype_size(flat.dtype);
}

static size_t slot_count(const rs_image *image) {
    return image->state->tensors.count * RS_TRAINED_SLOTS;
}

static rs_status stage(rs_image *image, rs_arena *arena, rs_error *err) {
    rs_device *device = image->state->device;
    void *memory;
    for (size_t i = 0; i < slot_count(image); i++)
        image->staged_bytes += bytes_of(image->on_device[i]);
    RS_NEW(image->on_host, slot_count(image), arena, err);
    RS_TRY(device->allocate_pinned(&memory, &image->is_locked, device, image->staged_bytes, arena,
                                   err));
    char *next = memory;
    for (size_t i = 0; i < slot_count(image); i++) {
        image->on_host[i] = image->on_device[i];
        image->on_host[i].data = next;
        next += bytes_of(image->on_device[i]);
    }
    return RS_OK;
}

rs_status rs_image_init(rs_image *image, const rs_state *state, const rs_model *model,
                        bool is_staged, rs_arena *arena, rs_error *err) {
    *image = (rs_image){state, .model = model};
    RS_NEW(image->on_device, slot_count(image), arena, err);
    for (size_t i = 0; i < slot_count(image); i++)
        image->on_device[i] = slot_on_device(&state->tensors.items[i / RS_TRAINED_SLOTS],
                                             (int)(i % RS_TRAINED_SLOTS));
    image->on_host = image->on_device;
    return is_staged || !state->device->is_host ? stage(image, arena, err) : RS_OK;
}

rs_status rs_image_take(const rs_image *image, rs_error *err) {
    rs_device *device = image->state->device;
    for (size_t i = 0; i < slot_count(image) && image->on_host != image->on_device; i++)
        RS_TRY(device->snapshot(device, image->on_host[i].data, image->on_device[i].data,
                                bytes_of(image->on_device[i]), err));
    return RS_OK;
}

void rs_image_upload(const rs_image *image) {
    rs_device *device = image->state->device;
    for (size_t i = 0; i < slot_count(image) && image->on_host != image->on_device; i++)
        device->upload(device, image->on_device[i].data, image->on_host[i].data,
                       bytes_of(image->on_device[i]));
}

rs_status rs_image_holding(rs_holding *out, const rs_image *image, rs_arena *arena, rs_error *err) {
    const rs_state *state = image->state;
    const rs_matrix *flat = image->on_host;
    out->model = image->model;
    RS_NEW(out->params, image->model->params.count, arena, err);
    RS_EACH (tensor, state->tensors) {
        rs_held *held = &out->params[tensor->param - image->model->params.items];
        *held = (rs_held){tensor->rect, tensor->first_owned, .count = tensor->owned};
        for (int slot = 0; slot < RS_TRAINED_SLOTS; slot++, flat++)
            held->values[slot] = flat->cols > 0 ? flat->data : NULL;
    }
    return RS_OK;
}
