/* cublasGemmEx, with the argument checks and the types of its documentation. */
#include "hardware.h"

#include <cublas_v2.h>
#include <dlfcn.h>
#include <vector>

struct cublasContext {
    cudaStream_t stream = nullptr;
    bool has_workspace = false;
};

namespace {

/* Stored column by column, and used as op(it). */
struct matrix {
    const void *data;
    cudaDataType type;
    int64_t leading;
    bool is_transposed;
    int64_t rows, cols; /* as it is used */

    int64_t index(int64_t row, int64_t col) const {
        return is_transposed ? col + row * leading : row + col * leading;
    }

    bool is_valid() const {
        return rows >= 0 && cols >= 0 &&
               leading >= std::max<int64_t>(is_transposed ? cols : rows, 1);
    }

    uint64_t bytes() const {
        return rows * cols == 0 ? 0
                                : (index(rows - 1, cols - 1) + 1) * (type == CUDA_R_16BF ? 2 : 4);
    }

    float get(int64_t row, int64_t col) const {
        return type == CUDA_R_16BF ? (float)((const __nv_bfloat16 *)data)[index(row, col)]
                                   : ((const float *)data)[index(row, col)];
    }

    void set(int64_t row, int64_t col, float value) const {
        if (type == CUDA_R_16BF)
            ((__nv_bfloat16 *)data)[index(row, col)] = value;
        else
            ((float *)data)[index(row, col)] = value;
    }

    /* Column by column. TF32 keeps ten bits of the fraction. */
    std::vector<float> values(bool in_tf32) const {
        std::vector<float> all(rows * cols);
        for (int64_t i = 0; i < rows * cols; i++) {
            uint32_t bits = __float_as_uint(get(i % rows, i / rows));
            all[i] = __uint_as_float(in_tf32 ? (bits + 0x1000) & ~0x1FFFU : bits);
        }
        return all;
    }
};

void multiply(matrix c, float alpha, matrix a, matrix b, float beta, bool in_tf32) {
    std::vector<float> left = a.values(in_tf32);
    std::vector<float> right = b.values(in_tf32);
    for (int64_t col = 0; col < c.cols; col++) {
        std::vector<float> sums(c.rows);
        for (int64_t k = 0; k < a.cols; k++)
            for (int64_t row = 0; row < c.rows; row++)
                sums[row] += left[k * a.rows + row] * right[col * b.rows + k];
        for (int64_t row = 0; row < c.rows; row++)
            c.set(row, col, alpha * sums[row] + (beta == 0 ? 0 : beta * c.get(row, col)));
    }
}

} // namespace

/* The linker sends dlopen here. The stand-ins for NVIDIA's libraries are in the program itself. */
extern "C" void *__real_dlopen(const char *file, int flags);
extern "C" void *__wrap_dlopen(const char *file, int flags) {
    bool is_emulated = strstr(file, "libcublas.so") || strstr(file, "libnccl.so");
    return __real_dlopen(is_emulated ? nullptr : file, flags);
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    emulation::wait_for_all_streams();
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, false};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes) {
    emulation::require_device_memory(workspace, bytes);
    handle->has_workspace = (uintptr_t)workspace % 256 == 0;
    return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) {
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                            const void *a_data, cudaDataType a_type, int a_leading,
                            const void *b_data, cudaDataType b_type, int b_leading,
                            const void *beta, void *c_data, cudaDataType c_type, int c_leading,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
    matrix a = {a_data, a_type, a_leading, a_operation != CUBLAS_OP_N, m, k};
    matrix b = {b_data, b_type, b_leading, b_operation != CUBLAS_OP_N, k, n};
    matrix c = {c_data, c_type, c_leading, false, m, n};
    bool in_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F) ||
        (in_tf32 ? a_type != CUDA_R_32F : compute != CUBLAS_COMPUTE_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (emulation::setting("EMULATED_WITHOUT_CUBLAS", 0))
        emulation::breach("cuBLAS was called");
    if (!handle->has_workspace)
        emulation::breach("cuBLAS has no workspace, so its bits could depend on other streams");
    for (const matrix &operand : {a, b, c}) {
        if (!operand.is_valid())
            return CUBLAS_STATUS_INVALID_VALUE;
        emulation::require_device_memory(operand.data, operand.bytes());
    }
    emulation::enqueue_work(handle->stream,
                            [=, scale = *(const float *)alpha, kept = *(const float *)beta] {
                                multiply(c, scale, a, b, kept, in_tf32);
                            });
    return CUBLAS_STATUS_SUCCESS;
}
