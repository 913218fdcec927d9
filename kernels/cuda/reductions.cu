/* Sums and norms. A sum over many blocks takes two kernels: each block leaves its part in the
 * workspace, and the second kernel adds the parts in order. */
#include "common.cuh"

constexpr uint64_t MOST_PARTS = 1024;

static uint64_t band_rows(uint64_t rows) {
    return rs_max(parts_of(rows, MOST_PARTS), 8);
}

/* A row for each band of the rows of `m`. */
static rs_matrix band_sums(rs_device *device, rs_matrix m) {
    uint64_t bands = parts_of(m.rows, band_rows(m.rows));
    uint64_t stride = rs_round_up(m.cols, PACK);
    void *memory = rs_gpu_workspace(device, bands * stride * sizeof(float));
    return {(char *)memory, RS_F32, bands, m.cols, stride, 1};
}

static __global__ void sum_bands_kernel(rs_matrix sums, rs_matrix src, uint64_t band) {
    auto [index, col] = own_pack(sums.cols);
    if (index >= sums.rows)
        return;
    pack sum = {};
    for (uint64_t row = index * band; row < smaller((index + 1) * band, src.rows); row++)
        add_scaled(sum, 1, load(src, row, col));
    store(sums, index, col, sum);
}

/* A warp for each pack of dst. Its lanes share the bands. */
static __global__ void add_bands_kernel(rs_matrix dst, rs_matrix sums) {
    uint64_t col = thread_in_grid() / WARP * PACK;
    if (col >= dst.cols)
        return;
    pack sum = {};
    for (uint64_t row = lane(); row < sums.rows; row += WARP)
        add_scaled(sum, 1, load(sums, row, col));
    EACH_IN_PACK (i) {
        sum.at[i] = warp_sum(sum.at[i]);
    }
    if (lane() == 0) {
        add_scaled(sum, 1, load(dst, 0, col));
        store(dst, 0, col, sum);
    }
}

static void add_bands(rs_device *device, rs_matrix dst, rs_matrix sums) {
    if (sums.rows > 0)
        launch(device, add_bands_kernel, for_packs(WARP, dst.cols), dst, sums);
}

/* A thread for each column of each band. With a norm, the terms are its weight's gradients. */
static __global__ void sum_fixed_rows_kernel(rs_matrix dst, rs_matrix src, rs_norm norm,
                                             uint64_t band, term_guard guard) {
    uint64_t first = thread_in_grid() / src.cols * band;
    uint64_t col = thread_in_grid() % src.cols;
    if (first >= src.rows)
        return;
    fixed sum = 0;
    for (uint64_t row = first; row < smaller(first + band, src.rows); row++) {
        float term = get(src, row, col);
        sum +=
            fixed_term(norm.scales ? term * get(norm.x, row, col) * norm.scales[row] : term, guard);
    }
    atomicAdd(fixed_at(dst, 0, col), sum);
}

static void sum_fixed_rows(rs_device *device, rs_matrix dst, rs_matrix src, rs_norm norm) {
    uint64_t band = 32;
    launch(device, sum_fixed_rows_kernel, for_elements(parts_of(src.rows, band) * src.cols), dst,
           src, norm, band, guard_for(device, 1));
}

static void sum_rows(rs_device *device, rs_matrix dst, rs_matrix src) {
    if (dst.dtype == RS_FIXED)
        return sum_fixed_rows(device, dst, src, {});
    rs_matrix sums = band_sums(device, src);
    launch(device, sum_bands_kernel, for_packs(sums.rows, sums.cols), sums, src,
           band_rows(src.rows));
    add_bands(device, dst, sums);
}

static __global__ void sum_squares_kernel(double *parts, rs_matrix src) {
    uint64_t stride = (uint64_t)gridDim.x * blockDim.x * PACK;
    double sum = 0;
    for (uint64_t col = thread_in_grid() * PACK; col < src.cols; col += stride) {
        pack values = load(src, 0, col);
        sum += dot(values, values);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        parts[blockIdx.x] = sum;
}

static __global__ void add_parts_kernel(double *total, const double *parts, uint64_t count) {
    double sum = 0;
    for (uint64_t i = threadIdx.x; i < count; i += blockDim.x)
        sum += parts[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        *total += sum;
}

void rs_gpu_add_parts(rs_device *device, double *total, const double *parts, uint64_t count) {
    launch(device, add_parts_kernel, for_reductions(1, count * PACK), total, parts, count);
}

static void sum_squares(rs_device *device, double *total, rs_matrix src) {
    uint64_t count = rs_min(for_packs(1, src.cols).blocks, MOST_PARTS);
    if (count == 0)
        return;
    double *parts = (double *)rs_gpu_workspace(device, count * sizeof(double));
    launch(device, sum_squares_kernel, for_reductions(count, src.cols), parts, src);
    rs_gpu_add_parts(device, total, parts, count);
}

static __global__ void sum_fixed_squares_kernel(fixed *digits, rs_matrix src) {
    fixed sums[RS_SQUARE_DIGITS] = {};
    for (uint64_t col = thread_in_grid(); col < src.cols; col += (uint64_t)gridDim.x * blockDim.x) {
        __int128 value = (long long)*fixed_at(src, 0, col);
        UNROLLED for (int i = 0; i < RS_SQUARE_DIGITS; i++) {
            sums[i] += (uint32_t)(value * value >> 32 * i);
        }
    }
    UNROLLED for (int i = 0; i < RS_SQUARE_DIGITS; i++) {
        fixed sum = warp_sum(sums[i]);
        if (lane() == 0)
            atomicAdd(&digits[i], sum);
    }
}

static void sum_fixed_squares(rs_device *device, uint64_t *digits, rs_matrix src) {
    uint64_t blocks = rs_min(for_packs(1, src.cols).blocks, MOST_PARTS);
    launch(device, sum_fixed_squares_kernel, {blocks}, (fixed *)digits, src);
}

static __global__ void dot_rows_kernel(float *dots, rs_matrix a, rs_matrix b) {
    float sum = 0;
    EACH_OWN_PACK (col, a.cols) {
        sum += dot(load(a, blockIdx.x, col), load(b, blockIdx.x, col));
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        dots[blockIdx.x] = sum;
}

static void dot_rows(rs_device *device, float *dots, rs_matrix a, rs_matrix b) {
    launch(device, dot_rows_kernel, for_reductions(a.rows, a.cols), dots, a, b);
}

/* A block for each row, which it reads the second time from the cache. */
static __global__ void norm_kernel(rs_matrix y, rs_norm op) {
    uint64_t row = blockIdx.x;
    float squares = 0;
    EACH_OWN_PACK (col, y.cols) {
        pack x = load(op.x, row, col);
        squares += dot(x, x);
    }
    float scale = 1 / sqrtf(block_sum(squares) / (float)y.cols + op.epsilon);
    if (threadIdx.x == 0)
        op.scales[row] = scale;
    EACH_OWN_PACK (col, y.cols) {
        pack values = load(op.x, row, col);
        pack weight = load(op.weight, 0, col);
        EACH_IN_PACK (i) {
            values.at[i] = values.at[i] * scale * weight.at[i];
        }
        store(y, row, col, values);
    }
}

static void norm(rs_device *device, rs_matrix y, const rs_norm *op) {
    launch(device, norm_kernel, for_reductions(y.rows, y.cols), y, *op);
}

/* A block for each band. Its row of `sums`, if there are any, gathers the band's part of the
 * weight's gradient. */
static __global__ void norm_backward_kernel(rs_matrix d_x, rs_matrix sums, rs_matrix d_y,
                                            rs_norm op, uint64_t band) {
    uint64_t first = blockIdx.x * band;
    for (uint64_t row = first; row < smaller(first + band, d_y.rows); row++) {
        float scale = op.scales[row];
        float along_x = 0;
        EACH_OWN_PACK (col, d_y.cols) {
            along_x +=
                dot(times(load(d_y, row, col), load(op.weight, 0, col)), load(op.x, row, col));
        }
        along_x = block_sum(along_x) * (scale * scale / (float)d_y.cols);
        EACH_OWN_PACK (col, d_y.cols) {
            pack x = load(op.x, row, col);
            pack d = load(d_y, row, col);
            pack change = times(d, load(op.weight, 0, col));
            pack total = load(d_x, row, col);
            add_scaled(change, -along_x, x);
            add_scaled(total, scale, change);
            store(d_x, row, col, total);
            if (!sums.data)
                continue;
            pack sum = row > first ? load(sums, blockIdx.x, col) : pack{};
            add_scaled(sum, scale, times(d, x));
            store(sums, blockIdx.x, col, sum);
        }
    }
}

static void norm_backward(rs_device *device, rs_matrix d_x, rs_matrix d_weight, rs_matrix d_y,
                          const rs_norm *op) {
    if (d_weight.dtype == RS_FIXED) {
        launch(device, norm_backward_kernel, for_reductions(d_y.rows, d_y.cols), d_x, rs_matrix{},
               d_y, *op, 1);
        return sum_fixed_rows(device, d_weight, d_y, *op);
    }
    rs_matrix sums = band_sums(device, d_y);
    launch(device, norm_backward_kernel, for_reductions(sums.rows, d_y.cols), d_x, sums, d_y, *op,
           band_rows(d_y.rows));
    add_bands(device, d_weight, sums);
}

void rs_gpu_use_reductions(rs_device *device) {
    device->sum_rows = sum_rows;
    device->sum_squares = sum_squares;
    device->sum_fixed_squares = sum_fixed_squares;
    device->dot_rows = dot_rows;
    device->norm = norm;
    device->norm_backward = norm_backward;
}
