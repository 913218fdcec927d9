/* Operations with a thread for each pack. */
#include "common.cuh"

static __global__ void add_kernel(rs_matrix dst, rs_matrix base, rs_matrix src,
                                  rs_dropout dropout) {
    auto [row, col] = own_pack(dst.cols);
    if (row >= dst.rows)
        return;
    pack values = load(src, row, col);
    if (dropout.rate > 0) {
        rs_mask mask = rs_dropout_mask(dropout, row, 0);
        EACH_IN_PACK (i) {
            values.at[i] *= rs_mask_factor(mask, (uint32_t)col + i);
        }
    }
    if (base.data)
        add_scaled(values, 1, load(base, row, col));
    store(dst, row, col, values);
}

static __global__ void add_fixed_kernel(rs_matrix dst, rs_matrix base, rs_matrix src) {
    uint64_t row = thread_in_grid() / dst.cols;
    uint64_t col = thread_in_grid() % dst.cols;
    if (row < dst.rows)
        *fixed_at(dst, row, col) =
            *fixed_at(src, row, col) + (base.data ? *fixed_at(base, row, col) : 0);
}

static void add(rs_device *device, rs_matrix dst, rs_matrix base, rs_matrix src,
                rs_dropout dropout) {
    if (dst.dtype == RS_FIXED)
        launch(device, add_fixed_kernel, for_elements(dst.rows * dst.cols), dst, base, src);
    else
        launch(device, add_kernel, for_packs(dst.rows, dst.cols), dst, base, src, dropout);
}

static __global__ void add_in_order_kernel(rs_matrix own, rs_matrix terms, uint64_t own_row) {
    uint64_t col = thread_in_grid() * PACK;
    if (col >= own.cols)
        return;
    pack sum = {};
    for (uint64_t row = 0; row < terms.rows; row++)
        add_scaled(sum, 1, row == own_row ? load(own, 0, col) : load(terms, row, col));
    store(own, 0, col, sum);
}

static __global__ void add_doubles_in_order_kernel(rs_matrix own, rs_matrix terms,
                                                   uint64_t own_row) {
    uint64_t col = thread_in_grid();
    if (col >= own.cols)
        return;
    double *result = (double *)own.data + col;
    double sum = 0;
    for (uint64_t row = 0; row < terms.rows; row++)
        sum += row == own_row ? *result : ((double *)terms.data)[row * terms.row_stride + col];
    *result = sum;
}

void rs_gpu_add_in_order(rs_device *device, cudaStream_t stream, rs_matrix own, rs_matrix terms,
                         uint64_t own_row) {
    bool is_double = own.dtype == RS_F64;
    launch_shape shape = is_double ? for_elements(own.cols) : for_packs(1, own.cols);
    shape.stream = stream;
    launch(device, is_double ? add_doubles_in_order_kernel : add_in_order_kernel, shape, own, terms,
           own_row);
}

static __global__ void scale_rows_kernel(rs_matrix dst, rs_matrix src, const float *scales) {
    auto [row, col] = own_pack(dst.cols);
    if (row >= dst.rows)
        return;
    pack values = load(src, row, col);
    EACH_IN_PACK (i) {
        values.at[i] *= scales[row];
    }
    store(dst, row, col, values);
}

static void scale_rows(rs_device *device, rs_matrix dst, rs_matrix src, const float *scales) {
    launch(device, scale_rows_kernel, for_packs(dst.rows, dst.cols), dst, src, scales);
}

/* A thread rotates a pack of the first half of a head with the same one of the second. */
static __global__ void rope_kernel(rs_matrix x, rs_matrix angles, uint64_t heads, float direction) {
    uint64_t pairs = angles.cols / 2;
    auto [head_of_all, col] = own_pack(pairs);
    uint64_t row = head_of_all / heads;
    if (row >= x.rows)
        return;
    rs_matrix first_half = columns(x, head_of_all % heads * angles.cols, pairs);
    rs_matrix second_half = columns(first_half, pairs, pairs);
    pack cosines = load(columns(angles, 0, pairs), row % angles.rows, col);
    pack sines = load(columns(angles, pairs, pairs), row % angles.rows, col);
    pack low = load(first_half, row, col);
    pack high = load(second_half, row, col);
    EACH_IN_PACK (i) {
        float sine = sines.at[i] * direction;
        float new_low = fmaf(low.at[i], cosines.at[i], -high.at[i] * sine);
        high.at[i] = fmaf(high.at[i], cosines.at[i], low.at[i] * sine);
        low.at[i] = new_low;
    }
    store(first_half, row, col, low);
    store(second_half, row, col, high);
}

static void rope(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    uint64_t heads = x.cols / angles.cols;
    launch(device, rope_kernel, for_packs(x.rows * heads, angles.cols / 2), x, angles, heads,
           inverse ? -1.0F : 1.0F);
}

/* A pack of a head has whole pairs. */
static __global__ void rope_interleaved_kernel(rs_matrix x, rs_matrix angles, uint64_t heads,
                                               float direction) {
    auto [head_of_all, col] = own_pack(angles.cols);
    uint64_t row = head_of_all / heads;
    if (row >= x.rows)
        return;
    rs_matrix head = columns(x, head_of_all % heads * angles.cols, angles.cols);
    pack turns = load(angles, row % angles.rows, col);
    pack values = load(head, row, col);
    UNROLLED for (int i = 0; i < PACK; i += 2) {
        float sine = turns.at[i + 1] * direction;
        float even = fmaf(values.at[i], turns.at[i], -values.at[i + 1] * sine);
        values.at[i + 1] = fmaf(values.at[i + 1], turns.at[i], values.at[i] * sine);
        values.at[i] = even;
    }
    store(head, row, col, values);
}

static void rope_interleaved(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    uint64_t heads = x.cols / angles.cols;
    launch(device, rope_interleaved_kernel, for_packs(x.rows * heads, angles.cols), x, angles,
           heads, inverse ? -1.0F : 1.0F);
}

DEVICE float sigmoid(float x) {
    return 1 / (1 + fast_exp2(-x * LOG2_E));
}

static __global__ void swiglu_kernel(rs_matrix out, rs_matrix gate, rs_matrix up) {
    auto [row, col] = own_pack(out.cols);
    if (row >= out.rows)
        return;
    pack gates = load(gate, row, col);
    pack values = load(up, row, col);
    EACH_IN_PACK (i) {
        values.at[i] *= gates.at[i] * sigmoid(gates.at[i]);
    }
    store(out, row, col, values);
}

static void swiglu(rs_device *device, rs_matrix out, rs_matrix gate, rs_matrix up) {
    launch(device, swiglu_kernel, for_packs(out.rows, out.cols), out, gate, up);
}

static __global__ void swiglu_backward_kernel(rs_matrix gate, rs_matrix up, rs_matrix d_out) {
    auto [row, col] = own_pack(gate.cols);
    if (row >= gate.rows)
        return;
    pack gates = load(gate, row, col);
    pack ups = load(up, row, col);
    pack d = load(d_out, row, col);
    EACH_IN_PACK (i) {
        float g = gates.at[i];
        float s = sigmoid(g);
        gates.at[i] = d.at[i] * ups.at[i] * s * fmaf(g, 1 - s, 1);
        ups.at[i] = d.at[i] * g * s;
    }
    store(gate, row, col, gates);
    store(up, row, col, ups);
}

static void swiglu_backward(rs_device *device, rs_matrix gate, rs_matrix up, rs_matrix d_out) {
    launch(device, swiglu_backward_kernel, for_packs(gate.rows, gate.cols), gate, up, d_out);
}

DEVICE pack load_gradients(const rs_matrix &m, uint64_t col) {
    if (m.dtype != RS_FIXED)
        return load(m, 0, col);
    pack p;
    EACH_IN_PACK (i) {
        long long units = col + i < m.cols ? (long long)*fixed_at(m, 0, col + i) : 0;
        p.at[i] = (float)units * (float)(1 / RS_FIXED_ONE);
    }
    return p;
}

static __global__ void adamw_kernel(rs_adamw op) {
    uint64_t count = op.gradient.cols;
    uint64_t col = thread_in_grid() * PACK;
    if (col >= count)
        return;
    pack master = load(floats(op.master, 1, count), 0, col);
    pack moment1 = load(floats(op.moment1, 1, count), 0, col);
    pack moment2 = load(floats(op.moment2, 1, count), 0, col);
    pack gradients = load_gradients(op.gradient, col);
    EACH_IN_PACK (i) {
        float gradient = gradients.at[i] * op.gradient_scale;
        moment1.at[i] = fmaf(op.rate1, gradient - moment1.at[i], moment1.at[i]);
        moment2.at[i] = fmaf(op.rate2, fmaf(gradient, gradient, -moment2.at[i]), moment2.at[i]);
        float change = moment1.at[i] / fmaf(sqrtf(moment2.at[i]), op.root_correction, op.epsilon);
        master.at[i] = fmaf(-op.step_size, change, master.at[i] * op.decay);
    }
    store(floats(op.master, 1, count), 0, col, master);
    store(floats(op.moment1, 1, count), 0, col, moment1);
    store(floats(op.moment2, 1, count), 0, col, moment2);
    if (op.weight.data != (char *)op.master)
        store(op.weight, 0, col, master);
}

static void adamw(rs_device *device, const rs_adamw *op) {
    launch(device, adamw_kernel, for_packs(1, op->gradient.cols), *op);
}

void rs_gpu_use_elementwise(rs_device *device) {
    device->add = add;
    device->scale_rows = scale_rows;
    device->rope = rope;
    device->rope_interleaved = rope_interleaved;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->adamw = adamw;
}
