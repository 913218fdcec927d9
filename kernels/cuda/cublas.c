/* Matrix products, by cuBLAS. */
#include "internal.h"

#include <cublas_v2.h>
#include <limits.h>

#define WORKSPACE_BYTES (32 * RS_MIB) /* what NVIDIA recommends for sm_90 */
#define TEXT_OF(number) #number
#define LIBRARY(major) "libcublas.so." TEXT_OF(major)

typedef struct rs_blas {
    cublasHandle_t handle;
    RS_FUNCTION(cublasCreate_v2);
    RS_FUNCTION(cublasDestroy_v2);
    RS_FUNCTION(cublasSetStream_v2);
    RS_FUNCTION(cublasSetWorkspace_v2);
    RS_FUNCTION(cublasSetMathMode);
    RS_FUNCTION(cublasGetStatusString);
    RS_FUNCTION(cublasGemmEx);
} rs_blas;

static rs_status status_of(const rs_blas *blas, cublasStatus_t outcome, rs_error *err) {
    if (outcome == CUBLAS_STATUS_SUCCESS)
        return RS_OK;
    return rs_fail(err, RS_EIO, "cuBLAS failed: %s", blas->cublasGetStatusString(outcome));
}

/* How cuBLAS, whose matrices lie column by column, reads one of ours. */
typedef struct operand {
    cublasOperation_t operation;
    uint64_t leading;
} operand;

/* The stride of an axis of one element may be anything here, but not there. */
static operand operand_of(rs_matrix m) {
    if (m.row_stride == 1 && (m.cols == 1 || m.col_stride >= m.rows))
        return (operand){.operation = CUBLAS_OP_N, .leading = rs_max(m.col_stride, m.rows)};
    return (operand){.operation = CUBLAS_OP_T, .leading = rs_max(m.row_stride, m.cols)};
}

static cudaDataType type_of(rs_matrix m) {
    return m.dtype == RS_BF16 ? CUDA_R_16BF : CUDA_R_32F;
}

/* c lies column by column. */
static rs_status multiply(const rs_gpu *gpu, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate,
                          rs_error *err) {
    operand left = operand_of(a);
    operand right = operand_of(b);
    operand result = operand_of(c);
    if ((c.rows | c.cols | a.cols | left.leading | right.leading | result.leading) > INT_MAX)
        return rs_fail(err, RS_EUNSUPPORTED, "a matrix has an axis of 2^31 elements or more");
    float alpha = 1;
    float beta = accumulate ? 1 : 0;
    bool in_tf32 = gpu->uses_tf32 && a.dtype == RS_F32;
    cublasStatus_t outcome = gpu->blas->cublasGemmEx(
        gpu->blas->handle, left.operation, right.operation, (int)c.rows, (int)c.cols, (int)a.cols,
        &alpha, a.data, type_of(a), (int)left.leading, b.data, type_of(b), (int)right.leading,
        &beta, c.data, type_of(c), (int)result.leading,
        in_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return status_of(gpu->blas, outcome, err);
}

static void clear(rs_device *device, rs_matrix columns) {
    uint64_t size = rs_dtype_size(columns.dtype);
    rs_gpu_record_status(device,
                         cudaMemset2DAsync(columns.data, operand_of(columns).leading * size, 0,
                                           columns.rows * size, columns.cols,
                                           rs_gpu_stream(device)),
                         "clear memory");
}

/* Where c lies row by row, cuBLAS makes its transpose, which is b' a'. */
static void matmul(rs_device *device, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate) {
    rs_gpu *gpu = rs_gpu_of(device);
    if (c.rows == 0 || c.cols == 0 || gpu->failure.status != RS_OK)
        return;
    if (operand_of(c).operation == CUBLAS_OP_T) {
        rs_matrix left = rs_matrix_transposed(b);
        b = rs_matrix_transposed(a);
        a = left;
        c = rs_matrix_transposed(c);
    }
    if (a.cols > 0)
        multiply(gpu, c, a, b, accumulate, &gpu->failure);
    else if (!accumulate)
        clear(device, c);
}

static rs_status load(rs_blas *blas, rs_error *err) {
    const rs_symbol symbols[] = {
        RS_SYMBOL(blas, cublasCreate_v2),    RS_SYMBOL(blas, cublasDestroy_v2),
        RS_SYMBOL(blas, cublasSetStream_v2), RS_SYMBOL(blas, cublasSetWorkspace_v2),
        RS_SYMBOL(blas, cublasSetMathMode),  RS_SYMBOL(blas, cublasGetStatusString),
        RS_SYMBOL(blas, cublasGemmEx),
    };
    return rs_gpu_load_library(LIBRARY(CUBLAS_VER_MAJOR), symbols, RS_COUNT(symbols), err);
}

static void destroy(void *resource) {
    rs_blas *blas = resource;
    blas->cublasDestroy_v2(blas->handle);
}

/* With a workspace of its own, cuBLAS repeats its bits while other streams are busy. Setting the
 * stream drops the workspace, so that comes first. */
rs_status rs_gpu_use_cublas(rs_device *device, rs_arena *arena, rs_error *err) {
    rs_blas *blas;
    void *workspace;
    RS_NEW(blas, 1, arena, err);
    RS_TRY(load(blas, err));
    RS_TRY(device->allocate(&workspace, device, WORKSPACE_BYTES, arena, err));
    RS_TRY(status_of(blas, blas->cublasCreate_v2(&blas->handle), err));
    RS_TRY(rs_arena_defer(arena, destroy, blas, err));
    RS_TRY(status_of(blas, blas->cublasSetStream_v2(blas->handle, rs_gpu_stream(device)), err));
    RS_TRY(status_of(blas, blas->cublasSetWorkspace_v2(blas->handle, workspace, WORKSPACE_BYTES),
                     err));
    rs_gpu_of(device)->blas = blas;
    device->matmul = matmul;
    return status_of(
        blas,
        blas->cublasSetMathMode(blas->handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        err);
}
