#include "norms.h"

#include <math.h>

rs_status rs_norms_init(rs_norms *norms, rs_state *state, const rs_model *model, rs_error *err) {
    size_t count = model->params.count;
    rs_matrix shape = state->grain ? rs_dense(NULL, RS_I64, count, RS_SQUARE_DIGITS)
                                   : rs_dense(NULL, RS_F64, count, 1);
    void *memory;
    RS_TRY(rs_state_allocate(&memory, state, RS_FOR_ACTIVATIONS, rs_buffer_bytes(shape), err));
    *norms = (rs_norms){.state = state, .model = model, .squares = shape, .squares_on_host = shape};
    norms->squares.data = memory;
    RS_NEW(norms->squares_on_host.data, rs_buffer_bytes(shape), state->arena, err);
    RS_NEW(norms->of_params, count, state->arena, err);
    return RS_OK;
}

/* Carries are propagated before rounding, since the uncarried digits depend on how the elements are
 * divided among ranks. */
static double value_of_digits(const uint64_t *digits) {
    unsigned __int128 carry = 0;
    double value = 0;
    for (int i = 0; i < RS_SQUARE_DIGITS; i++) {
        carry += digits[i];
        value += ldexp((double)(i + 1 < RS_SQUARE_DIGITS ? (uint32_t)carry : carry), 32 * i);
        carry >>= 32;
    }
    return value / RS_FIXED_ONE / RS_FIXED_ONE;
}

void rs_norms_measure(rs_norms *norms) {
    const rs_state *state = norms->state;
    rs_device *device = state->device;
    uint64_t bytes = rs_buffer_bytes(norms->squares);
    device->zero(device, norms->squares.data, bytes);
    RS_EACH (tensor, state->tensors) {
        if (!rs_is_main_replica(state, tensor))
            continue;
        void *sum = rs_matrix_at(&norms->squares, tensor->param - norms->model->params.items, 0);
        rs_matrix gradient = rs_owned(tensor, &tensor->bucket->gradients);
        if (state->grain)
            device->sum_fixed_squares(device, sum, gradient);
        else
            device->sum_squares(device, sum, gradient);
    }
    device->download(device, norms->squares_on_host.data, norms->squares.data, bytes);
    rs_all_reduce(state->grid->world, norms->squares_on_host);
    double total = 0;
    for (size_t i = 0; i < norms->model->params.count; i++) {
        const void *sum = rs_matrix_at(&norms->squares_on_host, i, 0);
        double squares = state->grain ? value_of_digits(sum) : *(const double *)sum;
        norms->of_params[i] = sqrt(squares) * state->gradient_scale;
        total += squares;
    }
    norms->global = sqrt(total) * state->gradient_scale;
}
