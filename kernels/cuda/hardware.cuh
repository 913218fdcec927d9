/* All that only nvcc understands: launches, shared memory and PTX. The rest of the kernels is
 * plain C++, which the tests also compile for the host, with a file of their own for this one. */
#ifndef RS_CUDA_HARDWARE_CUH
#define RS_CUDA_HARDWARE_CUH

#include <cuda_runtime.h>
#include <stdint.h>

template <typename... Parameters>
static cudaError_t allow_shared_memory(void (*kernel)(Parameters...), size_t bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
}

template <typename... Parameters, typename... Arguments>
static cudaError_t start_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                                size_t shared_bytes, cudaStream_t stream, Arguments... arguments) {
    cudaLaunchConfig_t config = {blocks, threads, shared_bytes, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename Layout> static __device__ Layout &shared_memory() {
    extern __shared__ uint4 block_memory[];
    return *reinterpret_cast<Layout *>(block_memory);
}

static __device__ inline float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Starts to copy 16 aligned bytes into shared memory, or zeros if they are not `present`. */
static __device__ inline void start_copy(void *shared, const void *global, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     (uint32_t)__cvta_generic_to_shared(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
                 : "memory");
}

/* Waits for the calling thread's copies only. */
static __device__ inline void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* The warp loads four 8 x 8 matrices of bf16. Lane 8 j + r gives the address of row r of matrix j.
 * Lane l gets, in out[j], columns 2 (l % 4) and the next of row l / 4 of it or of its transpose. */
template <bool TRANSPOSES>
static __device__ inline void load_matrices(uint32_t (&out)[4], const void *row) {
    uint32_t address = (uint32_t)__cvta_generic_to_shared(row);
    if (TRANSPOSES)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
}

/* The warp adds a (16, 16) b (16, 8) to c (16, 8), in the layouts of PTX's mma.m16n8k16. */
static __device__ inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                           uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
