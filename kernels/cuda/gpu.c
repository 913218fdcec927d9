/* Streams, memory and copies. */
#include "internal.h"

#include <string.h>

#define RING_HALF (4 * RS_MIB)
#define OLDEST_ARCHITECTURE 8

rs_status rs_gpu_status(cudaError_t outcome, const char *purpose, rs_error *err) {
    if (outcome == cudaSuccess)
        return RS_OK;
    return rs_fail(err, outcome == cudaErrorMemoryAllocation ? RS_ENOMEM : RS_EIO,
                   "the GPU failed to %s: %s", purpose, cudaGetErrorString(outcome));
}

void rs_gpu_record_status(rs_device *device, cudaError_t outcome, const char *purpose) {
    rs_error *failure = &rs_gpu_of(device)->failure;
    if (failure->status == RS_OK)
        rs_gpu_status(outcome, purpose, failure);
}

void rs_gpu_refuse(rs_device *device, const char *what) {
    rs_error *failure = &rs_gpu_of(device)->failure;
    if (failure->status == RS_OK)
        rs_error_set(failure, RS_EUNSUPPORTED, "the GPU kernels do not take %s; use --device cpu",
                     what);
}

cudaStream_t rs_gpu_stream(rs_device *device) {
    return rs_gpu_of(device)->stream;
}

static void destroy_stream(void *stream) {
    cudaStreamDestroy(stream);
}

static void destroy_event(void *event) {
    cudaEventDestroy(event);
}

rs_status rs_gpu_new_stream(cudaStream_t *out, bool is_urgent, rs_arena *arena, rs_error *err) {
    int priority = is_urgent ? -1 : 0;
    RS_TRY(rs_gpu_status(cudaStreamCreateWithPriority(out, cudaStreamNonBlocking, priority),
                         "make a stream", err));
    return rs_arena_defer(arena, destroy_stream, *out, err);
}

rs_status rs_gpu_new_event(cudaEvent_t *out, rs_arena *arena, rs_error *err) {
    RS_TRY(
        rs_gpu_status(cudaEventCreateWithFlags(out, cudaEventDisableTiming), "make an event", err));
    return rs_arena_defer(arena, destroy_event, *out, err);
}

static void zero(rs_device *device, void *dst, uint64_t bytes) {
    if (bytes > 0)
        rs_gpu_record_status(device, cudaMemsetAsync(dst, 0, bytes, rs_gpu_stream(device)),
                             "clear memory");
}

static void free_memory(void *memory) {
    cudaFree(memory);
}

static rs_status check_allocation(cudaError_t outcome, uint64_t bytes, rs_error *err) {
    if (rs_gpu_status(outcome, "allocate", err) != RS_OK)
        return rs_advise(err, ", for %s more; lower --micro-batch, or use --recompute or more GPUs",
                         rs_bytes_label(bytes).text);
    return RS_OK;
}

static rs_status allocate(void **out, rs_device *device, uint64_t bytes, rs_arena *arena,
                          rs_error *err) {
    RS_TRY(check_allocation(cudaMalloc(out, rs_max(bytes, 1)), bytes, err));
    zero(device, *out, bytes);
    return rs_arena_defer(arena, free_memory, *out, err);
}

typedef struct brief_memory {
    rs_device *device;
    void *memory;
} brief_memory;

static void free_in_stream_order(void *resource) {
    const brief_memory *brief = resource;
    rs_gpu_record_status(brief->device, cudaFreeAsync(brief->memory, rs_gpu_stream(brief->device)),
                         "free memory");
}

static rs_status allocate_briefly(void **out, rs_device *device, uint64_t bytes, rs_arena *arena,
                                  rs_error *err) {
    brief_memory *brief;
    RS_NEW(brief, 1, arena, err);
    RS_TRY(check_allocation(cudaMallocAsync(out, rs_max(bytes, 1), rs_gpu_stream(device)), bytes,
                            err));
    *brief = (brief_memory){.device = device, .memory = *out};
    return rs_arena_defer(arena, free_in_stream_order, brief, err);
}

/* By default CUDA's pool returns what is free to the driver whenever the host waits. */
static rs_status keep_freed_memory(const rs_gpu *gpu, rs_error *err) {
    cudaMemPool_t pool;
    uint64_t all = UINT64_MAX;
    RS_TRY(rs_gpu_status(cudaDeviceGetDefaultMemPool(&pool, gpu->index), "make a pool", err));
    return rs_gpu_status(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all),
                         "make a pool", err);
}

static void free_pinned(void *memory) {
    cudaFreeHost(memory);
}

static rs_status allocate_pinned(void **out, bool *locked, rs_device *device, uint64_t bytes,
                                 rs_arena *arena, rs_error *err) {
    (void)device;
    cudaError_t outcome = cudaHostAlloc(out, rs_max(bytes, 1), cudaHostAllocDefault);
    if (rs_gpu_status(outcome, "pin host memory", err) != RS_OK)
        return rs_advise(err, ", for %s", rs_bytes_label(bytes).text);
    memset(*out, 0, bytes);
    *locked = true;
    return rs_arena_defer(arena, free_pinned, *out, err);
}

/* In stream order: cudaFree would wait for the whole GPU, and so for other ranks. */
void *rs_gpu_workspace(rs_device *device, uint64_t bytes) {
    rs_gpu *gpu = rs_gpu_of(device);
    if (gpu->workspace && bytes <= gpu->workspace_bytes)
        return gpu->workspace;
    if (gpu->workspace)
        rs_gpu_record_status(device, cudaFreeAsync(gpu->workspace, gpu->stream),
                             "free its workspace");
    gpu->workspace_bytes = rs_max(bytes, 1);
    cudaError_t outcome = cudaMallocAsync(&gpu->workspace, gpu->workspace_bytes, gpu->stream);
    rs_gpu_record_status(device, outcome, "allocate its workspace");
    if (outcome != cudaSuccess)
        gpu->workspace = NULL;
    return gpu->workspace;
}

static void free_workspace(void *resource) {
    rs_gpu *gpu = resource;
    cudaStreamSynchronize(gpu->stream);
    cudaFree(gpu->workspace);
}

static cudaError_t copy_and_wait(void *dst, const void *src, uint64_t bytes,
                                 enum cudaMemcpyKind kind, cudaStream_t stream) {
    cudaError_t outcome = bytes > 0 ? cudaMemcpyAsync(dst, src, bytes, kind, stream) : cudaSuccess;
    return outcome == cudaSuccess ? cudaStreamSynchronize(stream) : outcome;
}

/* Waits only if the GPU is still a whole half behind. */
static char *take_from_ring(rs_gpu *gpu, uint64_t bytes) {
    rs_upload_ring *ring = &gpu->ring;
    if (ring->used + bytes > RING_HALF) {
        rs_gpu_record_status(&gpu->device, cudaEventRecord(ring->was_read[ring->half], gpu->stream),
                             "upload");
        ring->half = !ring->half;
        ring->used = 0;
        rs_gpu_record_status(&gpu->device, cudaEventSynchronize(ring->was_read[ring->half]),
                             "upload");
    }
    char *place = ring->memory + ring->half * RING_HALF + ring->used;
    ring->used += rs_round_up(bytes, 256);
    return place;
}

static void upload(rs_device *device, void *dst, const void *host, uint64_t bytes) {
    rs_gpu *gpu = rs_gpu_of(device);
    cudaError_t outcome = cudaSuccess;
    if (bytes > RING_HALF) {
        outcome = copy_and_wait(dst, host, bytes, cudaMemcpyHostToDevice, gpu->stream);
    } else if (bytes > 0) {
        const void *staged = memcpy(take_from_ring(gpu, bytes), host, bytes);
        outcome = cudaMemcpyAsync(dst, staged, bytes, cudaMemcpyHostToDevice, gpu->stream);
    }
    rs_gpu_record_status(device, outcome, "upload");
}

static void download(rs_device *device, void *host, const void *src, uint64_t bytes) {
    cudaStream_t stream = rs_gpu_stream(device);
    rs_gpu_record_status(device, copy_and_wait(host, src, bytes, cudaMemcpyDeviceToHost, stream),
                         "compute");
}

static rs_status report(const rs_error *failure, rs_error *err) {
    if (failure->status != RS_OK)
        *err = *failure;
    return failure->status;
}

void rs_gpu_mark_failed(rs_device *device) {
    __atomic_store_n(&rs_gpu_of(device)->is_cut_off, true, __ATOMIC_SEQ_CST);
}

static rs_status check_connection(const rs_gpu *gpu, rs_error *err) {
    if (__atomic_load_n(&gpu->is_cut_off, __ATOMIC_SEQ_CST))
        return rs_fail(err, RS_EIO, "the GPU's communication was aborted");
    return RS_OK;
}

static rs_status finish(rs_device *device, rs_error *err) {
    rs_gpu *gpu = rs_gpu_of(device);
    uint32_t has_overflowed = false;
    download(device, &has_overflowed, gpu->has_overflowed, sizeof has_overflowed);
    RS_TRY(report(&gpu->failure, err));
    RS_TRY(check_connection(gpu, err));
    return has_overflowed ? rs_fail_overflow(err) : RS_OK;
}

static void mark_snapshot(rs_device *device) {
    rs_gpu *gpu = rs_gpu_of(device);
    const char *purpose = "begin a snapshot";
    rs_gpu_record_status(device, cudaEventRecord(gpu->snapshot_mark, gpu->stream), purpose);
    rs_gpu_record_status(device, cudaStreamWaitEvent(gpu->snapshot_stream, gpu->snapshot_mark, 0),
                         purpose);
    gpu->failure_at_mark = gpu->failure;
}

static rs_status snapshot(rs_device *device, void *host, const void *src, uint64_t bytes,
                          rs_error *err) {
    const rs_gpu *gpu = rs_gpu_of(device);
    RS_TRY(report(&gpu->failure_at_mark, err));
    RS_TRY(rs_gpu_status(cudaSetDevice(gpu->index), "serve a second thread", err));
    cudaError_t outcome =
        copy_and_wait(host, src, bytes, cudaMemcpyDeviceToHost, gpu->snapshot_stream);
    RS_TRY(rs_gpu_status(outcome, "take a snapshot", err));
    return check_connection(gpu, err);
}

rs_status rs_gpu_count(int *out, rs_error *err) {
    int driver = 0;
    cudaError_t outcome = cudaGetDeviceCount(out);
    if (outcome == cudaSuccess && *out > 0)
        return RS_OK;
    cudaDriverGetVersion(&driver);
    if (driver > 0 && outcome == cudaErrorInsufficientDriver)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "no GPU was found: the driver is for CUDA %d.%d, and this program needs %d",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return rs_fail(err, RS_EUNSUPPORTED, "no GPU was found: %s",
                   driver == 0 ? "this machine has no NVIDIA driver" : cudaGetErrorString(outcome));
}

static rs_status choose(rs_gpu *gpu, rs_arena *arena, rs_error *err) {
    struct cudaDeviceProp about;
    RS_TRY(rs_gpu_status(cudaGetDeviceProperties(&about, gpu->index), "describe itself", err));
    if (about.major < OLDEST_ARCHITECTURE)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "GPU %d (%s) has compute capability %d.%d; bf16 needs %d.0 or more",
                       gpu->index, about.name, about.major, about.minor, OLDEST_ARCHITECTURE);
    RS_TRY(rs_gpu_status(cudaSetDevice(gpu->index), "start", err));
    RS_TRY(rs_arena_printf(&gpu->device.arithmetic, arena, err, "sm_%d%d, CUDA %d.%d", about.major,
                           about.minor, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10));
    return rs_arena_printf(&gpu->device.name, arena, err, "%s", about.name);
}

static rs_status prepare_copies(rs_gpu *gpu, rs_arena *arena, rs_error *err) {
    void *memory;
    bool is_locked;
    RS_TRY(rs_gpu_new_stream(&gpu->snapshot_stream, false, arena, err));
    RS_TRY(rs_gpu_new_event(&gpu->snapshot_mark, arena, err));
    RS_TRY(rs_gpu_new_event(&gpu->ring.was_read[0], arena, err));
    RS_TRY(rs_gpu_new_event(&gpu->ring.was_read[1], arena, err));
    RS_TRY(allocate_pinned(&memory, &is_locked, &gpu->device, 2 * RING_HALF, arena, err));
    gpu->ring.memory = memory;
    RS_TRY(allocate(&memory, &gpu->device, sizeof *gpu->has_overflowed, arena, err));
    gpu->has_overflowed = memory;
    return RS_OK;
}

rs_status rs_gpu_open(rs_device **out, int index, bool uses_tf32, rs_arena *arena, rs_error *err) {
    rs_gpu *gpu;
    RS_NEW(gpu, 1, arena, err);
    gpu->index = index;
    gpu->uses_tf32 = uses_tf32;
    gpu->device = (rs_device){
        .allocate = allocate,
        .allocate_pinned = allocate_pinned,
        .allocate_briefly = allocate_briefly,
        .zero = zero,
        .upload = upload,
        .download = download,
        .mark_snapshot = mark_snapshot,
        .snapshot = snapshot,
        .finish = finish,
    };
    *out = &gpu->device;
    RS_TRY(choose(gpu, arena, err));
    RS_TRY(keep_freed_memory(gpu, err));
    RS_TRY(rs_gpu_new_stream(&gpu->stream, false, arena, err));
    RS_TRY(prepare_copies(gpu, arena, err));
    RS_TRY(rs_arena_defer(arena, free_workspace, gpu, err));
    rs_gpu_use_elementwise(*out);
    rs_gpu_use_reductions(*out);
    rs_gpu_use_vocabulary(*out);
    rs_gpu_use_attention(*out);
    rs_gpu_use_products(*out);
    rs_gpu_use_routing(*out);
    return rs_gpu_use_cublas(*out, arena, err);
}
