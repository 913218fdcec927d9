/* What the parts of the GPU device share. */
#ifndef RS_CUDA_INTERNAL_H
#define RS_CUDA_INTERNAL_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/size.h"
#include "cuda/gpu.h"

/* Pinned memory through which small uploads pass, so that the host need not wait for them. One
 * half fills while the GPU reads the other. */
typedef struct rs_upload_ring {
    char *memory;
    cudaEvent_t was_read[2];
    int half;
    uint64_t used; /* of that half */
} rs_upload_ring;

typedef struct rs_gpu {
    rs_device device;
    int index;
    bool uses_tf32;
    rs_error failure;         /* the first one */
    rs_error failure_at_mark; /* the same, as the thread that takes a snapshot may read it */
    bool is_cut_off;          /* atomic */
    cudaStream_t stream;
    cudaStream_t snapshot_stream;
    cudaEvent_t snapshot_mark;
    rs_upload_ring ring;
    uint32_t *has_overflowed; /* on the device: a fixed-point term was out of range */
    void *workspace;
    uint64_t workspace_bytes;
    struct rs_blas *blas;
} rs_gpu;

static inline rs_gpu *rs_gpu_of(rs_device *device) {
    return (rs_gpu *)device;
}

/* Both remember the first failure for `finish`. */
void rs_gpu_record_status(rs_device *device, cudaError_t outcome, const char *purpose);
void rs_gpu_refuse(rs_device *device, const char *what);

/* *total += the sum of parts (count). */
void rs_gpu_add_parts(rs_device *device, double *total, const double *parts, uint64_t count);

/* Memory for one operation, with any contents. NULL, with the failure noted, if there is none. */
void *rs_gpu_workspace(rs_device *device, uint64_t bytes);

/* Each puts its operations into the table. */
rs_status rs_gpu_use_cublas(rs_device *device, rs_arena *arena, rs_error *err);
void rs_gpu_use_elementwise(rs_device *device);
void rs_gpu_use_reductions(rs_device *device);
void rs_gpu_use_vocabulary(rs_device *device);
void rs_gpu_use_attention(rs_device *device);
void rs_gpu_use_products(rs_device *device);
void rs_gpu_use_routing(rs_device *device);

#ifdef __cplusplus
}
#endif

#endif
