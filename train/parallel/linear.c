#include "parallel/linear.h"

void rs_sum_over_parts(const rs_state *state, const rs_tensor *tensor, rs_matrix terms) {
    if (tensor->is_split)
        rs_all_reduce(state->grid->tp, terms);
}

void rs_linear_forward(const rs_state *state, rs_matrix y, const rs_linear *linear, rs_matrix x) {
    rs_device *device = state->device;
    device->matmul(device, y, x, rs_matrix_transposed(rs_weight(linear->weight)), false);
    if (x.cols < rs_shape_cols(&linear->weight->param->shape))
        rs_sum_over_parts(state, linear->weight, y);
    if (linear->bias) {
        rs_matrix bias = rs_weight(linear->bias);
        bias.row_stride = 0;
        device->add(device, y, bias, y, RS_NO_DROPOUT);
    }
}

void rs_linear_input_gradient(const rs_state *state, rs_matrix d_x, const rs_linear *linear,
                              rs_matrix d_y, bool accumulate) {
    state->device->matmul(state->device, d_x, d_y, rs_weight(linear->weight), accumulate);
}

void rs_linear_weight_gradient(const rs_state *state, const rs_linear *linear, rs_matrix d_y,
                               rs_matrix x) {
    rs_device *device = state->device;
    device->matmul(device, rs_gradient(linear->weight), rs_matrix_transposed(d_y), x, true);
    if (linear->bias)
        device->sum_rows(device, rs_gradient(linear->bias), d_y);
}
