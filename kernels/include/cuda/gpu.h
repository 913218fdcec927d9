/* An NVIDIA GPU as a training device. */
#ifndef RS_CUDA_GPU_H
#define RS_CUDA_GPU_H

#include "device/device.h"

#include <cuda_runtime_api.h>

/* The GPUs that this process sees: at least one, or an error that says why there is none. */
rs_status rs_gpu_count(int *out, rs_error *err);

/* Makes GPU `index` the calling thread's, which alone may start operations. The arena owns the
 * device. `uses_tf32` lets fp32 products round their inputs to TF32. */
rs_status rs_gpu_open(rs_device **out, int index, bool uses_tf32, rs_arena *arena, rs_error *err);

/* The stream of the table's operations. */
cudaStream_t rs_gpu_stream(rs_device *device);

/* From any thread: nothing that the device gives from now on can be trusted, so `finish` and
 * `snapshot` fail. */
void rs_gpu_mark_failed(rs_device *device);

/* For the outcome of a CUDA call that was made in order to `purpose`. */
rs_status rs_gpu_status(cudaError_t outcome, const char *purpose, rs_error *err);

/* Both are owned by the arena. An urgent stream's kernels get the next free multiprocessors. */
rs_status rs_gpu_new_stream(cudaStream_t *out, bool is_urgent, rs_arena *arena, rs_error *err);
rs_status rs_gpu_new_event(cudaEvent_t *out, rs_arena *arena, rs_error *err);

/* On any stream: own (1, count) becomes the sum of the rows of `terms`, from the first on, where it
 * stands in for row `own_row`. Sums of bf16 are made in fp32. */
void rs_gpu_add_in_order(rs_device *device, cudaStream_t stream, rs_matrix own, rs_matrix terms,
                         uint64_t own_row);

typedef struct rs_symbol {
    const char *name;
    void *pointer; /* to the function pointer that receives it */
} rs_symbol;

/* A table of a library's functions has a member of the same name and type for each. */
#define RS_FUNCTION(name) __typeof__ (&(name))(name)
#define RS_SYMBOL(table, name) ((rs_symbol){#name, &(table)->name})

/* cuBLAS and NCCL are loaded on first use and stay, so that the program starts without them. */
rs_status rs_gpu_load_library(const char *file, const rs_symbol *symbols, size_t count,
                              rs_error *err);

#endif
