/* Fresh weights, as transformers draws them: normal matrices, norms of one, biases of zero. */
#include "model/network.h"
#include "random.h"

#include <math.h>

/* The Box-Muller transform of the two halves of one hash. */
static float normal(uint64_t key, uint64_t index) {
    uint64_t bits = rs_mix(key + rs_mix(index));
    float radius = sqrtf(-2 * logf(((float)(bits >> 40) + 1) * 0x1p-24F));
    return radius * cosf((float)(bits & 0xFFFFFF) * (float)(0x1p-23 * M_PI));
}

/* Elements [first, first + count) of a rank's tensor. */
static void draw(float *values, const rs_network *network, const rs_tensor *tensor, uint64_t first,
                 uint64_t count) {
    const rs_param *param = tensor->param;
    uint64_t key = rs_random_key(network->seed, param->name, 0);
    uint64_t width = rs_shape_cols(&param->shape);
    bool is_embedding = rs_ends_with(param->name, "embed_tokens.weight");
    float constant = param->shape.ndim == 1 && !rs_ends_with(param->name, ".bias") ? 1 : 0;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t row = (first + i) / tensor->rect.cols;
        uint64_t col = (first + i) % tensor->rect.cols + tensor->rect.col;
        bool is_padding = row >= tensor->rect.rows ||
                          (is_embedding && tensor->rect.row + row == network->config.padding_token);
        if (param->shape.ndim == 1 || is_padding)
            values[i] = constant;
        else
            values[i] = (float)network->config.initial_deviation *
                        normal(key, (tensor->rect.row + row) * width + col);
    }
}

rs_status rs_network_randomize(const rs_network *network, rs_error *err) {
    const uint64_t batch = 65536;
    rs_device *device = network->state->device;
    float *values;
    RS_NEW(values, batch, network->state->arena, err);
    RS_EACH (tensor, network->state->tensors) {
        for (uint64_t done = 0; done < tensor->owned; done += batch) {
            uint64_t count = rs_min(batch, tensor->owned - done);
            draw(values, network, tensor, tensor->first_owned + done, count);
            device->upload(device, tensor->master + done, values, count * sizeof *values);
        }
    }
    return RS_OK;
}
