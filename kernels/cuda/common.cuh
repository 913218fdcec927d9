/* Launching, 128-bit accesses and reductions.
 *
 * A thread works on packs of 8 neighbouring elements. An aligned, whole pack moves in 128-bit
 * accesses and any other one by elements, so that alignment changes the speed but never a bit. */
#ifndef RS_CUDA_COMMON_CUH
#define RS_CUDA_COMMON_CUH

#include "hardware.cuh"
#include "internal.h"

#include <cuda_bf16.h>
#include <limits.h>
#include <math.h>

#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr int THREADS = 256; /* of most blocks */
constexpr int PACK = 8;
constexpr size_t MOST_SHARED_BYTES = 99 * RS_KIB; /* of a block on sm_86, which has the least */
constexpr uint64_t LONGEST_AXIS = 1 << 30;        /* where a kernel counts in ints */
constexpr float LOG2_E = 1.4426950408889634F;

struct launch_shape {
    uint64_t blocks;
    unsigned threads = THREADS;
    size_t shared_bytes = 0;
    cudaStream_t stream = nullptr; /* the device's own */
};

template <typename... Parameters, typename... Arguments>
static void launch(rs_device *device, void (*kernel)(Parameters...), launch_shape shape,
                   Arguments... arguments) {
    const char *purpose = "start a kernel";
    if (shape.blocks == 0 || rs_gpu_of(device)->failure.status != RS_OK)
        return;
    if (shape.blocks > INT_MAX)
        return rs_gpu_record_status(device, cudaErrorInvalidConfiguration, purpose);
    if (shape.shared_bytes > 48 * RS_KIB)
        rs_gpu_record_status(device, allow_shared_memory(kernel, shape.shared_bytes), purpose);
    rs_gpu_record_status(
        device,
        start_kernel(kernel, (unsigned)shape.blocks, shape.threads, shape.shared_bytes,
                     shape.stream ? shape.stream : rs_gpu_stream(device), arguments...),
        purpose);
}

template <typename T> RS_ANYWHERE static inline T smaller(T a, T b) {
    return a < b ? a : b;
}

RS_ANYWHERE static inline uint64_t parts_of(uint64_t count, uint64_t part) {
    return (count + part - 1) / part;
}

DEVICE uint64_t thread_in_grid() {
    return (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE int lane() {
    return threadIdx.x % WARP;
}

DEVICE int warp() {
    return threadIdx.x / WARP;
}

/* ---- Elements and packs. ---- */

DEVICE char *address(const rs_matrix &m, uint64_t row, uint64_t col) {
    return m.data + (row * m.row_stride + col) * (m.dtype == RS_BF16 ? 2 : 4);
}

DEVICE float get(const rs_matrix &m, uint64_t row, uint64_t col) {
    const char *at = address(m, row, col);
    return m.dtype == RS_BF16 ? __bfloat162float(*(const __nv_bfloat16 *)at) : *(const float *)at;
}

DEVICE void set(const rs_matrix &m, uint64_t row, uint64_t col, float value) {
    if (m.dtype == RS_BF16)
        *(__nv_bfloat16 *)address(m, row, col) = __float2bfloat16_rn(value);
    else
        *(float *)address(m, row, col) = value;
}

DEVICE uint32_t narrow_pair(float low, float high) {
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

/* Columns [first, first + count) of a matrix. */
DEVICE rs_matrix columns(const rs_matrix &m, uint64_t first, uint64_t count) {
    return {address(m, 0, first), m.dtype, m.rows, count, m.row_stride, 1};
}

RS_ANYWHERE static inline rs_matrix floats(float *values, uint64_t rows, uint64_t cols) {
    return {(char *)values, RS_F32, rows, cols, cols, 1};
}

struct pack {
    float at[PACK];
};

#define EACH_IN_PACK(i) UNROLLED for (int i = 0; i < PACK; i++)

DEVICE bool is_whole_pack(const rs_matrix &m, uint64_t row, uint64_t col) {
    return col + PACK <= m.cols && (uintptr_t)address(m, row, col) % 16 == 0;
}

/* Zeros lie beyond the end of the row. */
DEVICE pack load(const rs_matrix &m, uint64_t row, uint64_t col) {
    pack p;
    if (!is_whole_pack(m, row, col)) {
        EACH_IN_PACK (i) {
            p.at[i] = col + i < m.cols ? get(m, row, col + i) : 0;
        }
    } else if (m.dtype == RS_BF16) {
        uint4 bits = *(const uint4 *)address(m, row, col);
        uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
        EACH_IN_PACK (i) {
            p.at[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
        }
    } else {
        float4 low = ((const float4 *)address(m, row, col))[0];
        float4 high = ((const float4 *)address(m, row, col))[1];
        p = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    return p;
}

DEVICE void store(const rs_matrix &m, uint64_t row, uint64_t col, const pack &p) {
    if (!is_whole_pack(m, row, col)) {
        EACH_IN_PACK (i) {
            if (col + i < m.cols)
                set(m, row, col + i, p.at[i]);
        }
    } else if (m.dtype == RS_BF16) {
        *(uint4 *)address(m, row,
                          col) = {narrow_pair(p.at[0], p.at[1]), narrow_pair(p.at[2], p.at[3]),
                                  narrow_pair(p.at[4], p.at[5]), narrow_pair(p.at[6], p.at[7])};
    } else {
        ((float4 *)address(m, row, col))[0] = {p.at[0], p.at[1], p.at[2], p.at[3]};
        ((float4 *)address(m, row, col))[1] = {p.at[4], p.at[5], p.at[6], p.at[7]};
    }
}

DEVICE void add_scaled(pack &sums, float factor, const pack &terms) {
    EACH_IN_PACK (i) {
        sums.at[i] = fmaf(factor, terms.at[i], sums.at[i]);
    }
}

DEVICE pack times(pack a, const pack &b) {
    EACH_IN_PACK (i) {
        a.at[i] *= b.at[i];
    }
    return a;
}

DEVICE float dot(const pack &a, const pack &b) {
    float sum = 0;
    EACH_IN_PACK (i) {
        sum = fmaf(a.at[i], b.at[i], sum);
    }
    return sum;
}

/* ---- Fixed point. Its sums may use atomics, since their order changes no bit. ---- */

using fixed = unsigned long long;

struct term_guard {
    float limit;
    uint32_t *has_overflowed;
};

static inline term_guard guard_for(rs_device *device, uint64_t tokens) {
    return {device->term_limit * (float)tokens, rs_gpu_of(device)->has_overflowed};
}

DEVICE fixed *fixed_at(const rs_matrix &m, uint64_t row, uint64_t col) {
    return (fixed *)m.data + row * m.row_stride + col;
}

DEVICE fixed fixed_term(float term, const term_guard &guard) {
    if (fabsf(term) <= guard.limit)
        return (fixed)llrintf(term * (float)RS_FIXED_ONE);
    *guard.has_overflowed = 1;
    return 0;
}

/* ---- Kernels with a thread for each pack. ---- */

static inline launch_shape for_packs(uint64_t rows, uint64_t cols) {
    return {parts_of(rows * parts_of(cols, PACK), THREADS)};
}

static inline launch_shape for_elements(uint64_t count) {
    return {parts_of(count, THREADS)};
}

/* The row may lie beyond the last. */
struct pack_position {
    uint64_t row;
    uint64_t col;
};

DEVICE pack_position own_pack(uint64_t cols) {
    uint64_t packs = parts_of(cols, PACK);
    return {thread_in_grid() / packs, thread_in_grid() % packs * PACK};
}

/* ---- Reductions, in a fixed order. Every thread that takes part gets the same bits. ---- */

/* Over each aligned run of LANES lanes. The whole warp must call these. */
template <int LANES = WARP, typename T> DEVICE T warp_sum(T value) {
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

template <int LANES = WARP> DEVICE float warp_max(float value) {
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

/* The shared memory of a kernel that reduces over its block. */
template <typename T> struct warp_results { T at[THREADS / WARP]; };

/* Makes the value of each warp known to all. */
template <typename T> DEVICE const warp_results<T> &publish(T value) {
    warp_results<T> &results = shared_memory<warp_results<T>>();
    __syncthreads(); /* the previous results have been read */
    if (lane() == 0)
        results.at[warp()] = value;
    __syncthreads();
    return results;
}

template <typename T> DEVICE T block_sum(T value) {
    const warp_results<T> &results = publish(warp_sum(value));
    T sum = 0;
    for (unsigned i = 0; i < blockDim.x / WARP; i++)
        sum += results.at[i];
    return sum;
}

DEVICE float block_max(float value) {
    const warp_results<float> &results = publish(warp_max(value));
    for (unsigned i = 0; i < blockDim.x / WARP; i++)
        value = fmaxf(value, results.at[i]);
    return value;
}

/* For blocks that each go through `cols` elements and reduce them. The width alone decides the
 * threads, and so the order of the sums. */
static inline launch_shape for_reductions(uint64_t blocks, uint64_t cols) {
    uint64_t warps = rs_min(rs_max(parts_of(cols, PACK * WARP), 1), THREADS / WARP);
    return {blocks, (unsigned)warps * WARP, sizeof(warp_results<double>)};
}

/* The packs of a row that are this thread's, where the block shares it. */
#define EACH_OWN_PACK(col, cols)                                                                   \
    for (uint64_t col = threadIdx.x * PACK; col < (cols); col += blockDim.x * PACK)

#endif
