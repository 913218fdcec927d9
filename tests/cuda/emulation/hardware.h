/* Takes the place of kernels/cuda/hardware.cuh, and of what nvcc has built in. */
#ifndef RS_CUDA_HARDWARE_CUH
#define RS_CUDA_HARDWARE_CUH

#include "emulation.h"

#include <cmath>
#include <cstring>
#include <set>

#undef __launch_bounds__
#define __launch_bounds__(threads)

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

template <typename To, typename From> static To same_bits(const From &from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* ---- Launches. ---- */

inline std::set<void *> kernels_with_more_shared_memory;

template <typename... Parameters>
static cudaError_t allow_shared_memory(void (*kernel)(Parameters...), size_t) {
    kernels_with_more_shared_memory.insert((void *)kernel);
    return cudaSuccess;
}

template <typename T> static void check_argument(T argument) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&argument);
    emulation::refuse_host_pointers(&argument, sizeof argument);
#endif
    (void)argument;
}

template <typename... Parameters, typename... Arguments>
static cudaError_t start_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                                size_t shared_bytes, cudaStream_t stream, Arguments... arguments) {
    size_t limit = kernels_with_more_shared_memory.count((void *)kernel) ? 99 << 10 : 48 << 10;
    if (blocks == 0 || threads == 0 || threads > 1024 || shared_bytes > limit)
        return cudaErrorInvalidValue;
    (check_argument(arguments), ...);
    emulation::enqueue_work(stream, [=] {
        emulation::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
    });
    return cudaSuccess;
}

/* ---- Blocks. ---- */

template <typename Layout> static Layout &shared_memory() {
    return *static_cast<Layout *>(emulation::shared_bytes(sizeof(Layout)));
}

inline void __syncthreads() {
    emulation::meet_block();
}

inline void start_copy(void *shared, const void *global, bool present) {
    emulation::copy_later(shared, present ? global : nullptr);
}

inline void await_copies() {
    emulation::finish_copies();
}

/* ---- Warps. The kernels always name all lanes. ---- */

inline void __syncwarp() {
    emulation::meet_warp("", 0);
}

template <typename T> static T __shfl_sync(unsigned, T value, int lane) {
    return same_bits<T>(emulation::meet_warp(&value, sizeof value)[lane % 32]);
}

template <typename T> static T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    return __shfl_sync(lanes, value, (int)threadIdx.x ^ distance);
}

inline uint32_t __ballot_sync(unsigned, bool vote) {
    const emulation::offer *votes = emulation::meet_warp(&vote, sizeof vote);
    uint32_t bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= (uint32_t)votes[lane].bytes[0] << lane;
    return bits;
}

void emulate_ldmatrix(uint32_t (&out)[4], const void *row, bool transposes);
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

template <bool TRANSPOSES> static void load_matrices(uint32_t (&out)[4], const void *row) {
    emulate_ldmatrix(out, row, TRANSPOSES);
}

/* ---- Single threads. ---- */

inline float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

inline float __uint_as_float(uint32_t bits) {
    return same_bits<float>(bits);
}

inline uint32_t __float_as_uint(float value) {
    return same_bits<uint32_t>(value);
}

inline int __ffs(uint32_t bits) {
    return __builtin_ffs((int)bits);
}

inline int __popc(uint32_t bits) {
    return __builtin_popcount(bits);
}

/* There is none for floating point, so a kernel that used one would not compile. */
inline void atomicAdd(unsigned long long *sum, unsigned long long term) {
    *sum += term;
}

#endif
