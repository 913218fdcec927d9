/* Device memory is one mapping, which faults unless a stream is running.
 * Small blocks hold NaN when they are new or freed, and so does a fence after every block. */
#include "emulation.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sys/mman.h>

using namespace emulation;

namespace {

constexpr size_t SPACE = 1ULL << 34;
constexpr size_t PAGE = 4096;
constexpr size_t FENCE = 256;
constexpr size_t SMALL = 1 << 20;
constexpr int POISON = 0xFF;

char *const space =
    (char *)mmap(nullptr, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

struct blocks : std::map<const char *, size_t> {
    bool hold(const void *first, size_t bytes) const {
        auto after = upper_bound((const char *)first);
        return after != begin() &&
               (const char *)first + bytes <= std::prev(after)->first + std::prev(after)->second;
    }
};

std::mutex lock; /* of these three */
blocks on_device;
blocks pinned;
size_t used; /* the most so far */

bool is_on_device(const void *address) {
    return (uintptr_t)address - (uintptr_t)space < SPACE;
}

bool is_pinned(const void *first, size_t bytes) {
    std::lock_guard held(lock);
    return pinned.hold(first, bytes);
}

void poison(char *block, size_t bytes) {
    memset(block + (bytes <= SMALL ? 0 : bytes), POISON, (bytes <= SMALL ? bytes : 0) + FENCE);
}

/* Untouched pages cost neither memory nor time in mprotect. */
void fill(char *first, int value, size_t bytes) {
    size_t skipped = value == 0 && (uintptr_t)first % PAGE == 0 ? bytes / PAGE * PAGE : 0;
    if (skipped > 0)
        madvise(first, skipped, MADV_DONTNEED);
    memset(first + skipped, value, bytes - skipped);
}

cudaError_t reserve(void **out, size_t bytes) {
    std::lock_guard held(lock);
    size_t alignment = bytes <= SMALL ? 256 : PAGE;
    size_t at = 0;
    for (auto [block, size] : on_device) {
        if (space + at + bytes + FENCE <= block)
            break;
        at = (block - space + size + FENCE + alignment - 1) / alignment * alignment;
    }
    if (at + bytes + FENCE >= std::min<size_t>(setting("EMULATED_MIB", SPACE >> 20) << 20, SPACE))
        return cudaErrorMemoryAllocation;
    *out = space + at;
    on_device[space + at] = bytes;
    used = std::max(used, at + bytes + FENCE);
    return cudaSuccess;
}

void release(char *block) {
    std::lock_guard held(lock);
    auto found = on_device.find(block);
    if (found == on_device.end())
        breach("what was freed is no block of device memory");
    for (size_t i = 0; i < FENCE; i++)
        if ((unsigned char)block[found->second + i] != POISON)
            breach("something wrote beyond a block of device memory");
    if (found->second > SMALL)
        fill(block, 0, found->second);
    poison(block, found->second);
    on_device.erase(found);
}

/* For the calls that take no stream. */
void at_once(std::function<void()> work) {
    cudaStream_t stream;
    cudaStreamCreateWithPriority(&stream, 0, 0);
    enqueue(stream, {[&] { return work(), true; }});
    cudaStreamDestroy(stream);
}

} // namespace

void emulation::set_access(bool is_open) {
    static size_t open_bytes;
    std::lock_guard held(lock);
    size_t wanted = is_open ? (used / PAGE + 1) * PAGE : 0;
    if (wanted != open_bytes)
        mprotect(space, std::max(wanted, open_bytes), is_open ? PROT_READ | PROT_WRITE : PROT_NONE);
    open_bytes = wanted;
}

void emulation::require_device_memory(const void *first, uint64_t bytes) {
    std::lock_guard held(lock);
    if (bytes > 0 && !on_device.hold(first, bytes))
        breach("a buffer does not lie within a block of device memory");
}

void emulation::refuse_host_pointers(const void *argument, size_t bytes) {
    for (size_t at = 0; at + sizeof(uintptr_t) <= bytes; at += sizeof(uintptr_t)) {
        uintptr_t word;
        unsigned char is_resident;
        memcpy(&word, (const char *)argument + at, sizeof word);
        if (word >> 40 != 0 && word >> 48 == 0 && !is_on_device((void *)word) &&
            mincore((void *)(word / PAGE * PAGE), 1, &is_resident) == 0)
            breach("a kernel was given an address of the host");
    }
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
    cudaError_t outcome = reserve(out, bytes);
    if (outcome == cudaSuccess)
        at_once([&] { poison((char *)*out, bytes); });
    return outcome;
}

cudaError_t cudaMallocAsync(void **out, size_t bytes, cudaStream_t stream) {
    cudaError_t outcome = reserve(out, bytes);
    if (outcome == cudaSuccess)
        enqueue_work(stream, [=, block = (char *)*out] { poison(block, bytes); });
    return outcome;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *out, int) {
    *out = nullptr;
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr attribute, void *) {
    return attribute == cudaMemPoolAttrReleaseThreshold ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void *block) {
    wait_for_all_streams();
    if (block)
        at_once([&] { release((char *)block); });
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *block, cudaStream_t stream) {
    enqueue_work(stream, [=] { release((char *)block); });
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) {
    std::lock_guard held(lock);
    *out = malloc(bytes);
    if (!*out)
        return cudaErrorMemoryAllocation;
    pinned[(char *)*out] = bytes;
    if (setting("EMULATED_LOG", 0))
        fprintf(stderr, "emulation: %zu bytes are pinned\n", bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *block) {
    wait_for_all_streams();
    std::lock_guard held(lock);
    pinned.erase((char *)block);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMemset2DAsync(void *first, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
    if (width > pitch)
        return cudaErrorInvalidValue;
    require_device_memory(first, height > 0 ? (height - 1) * pitch + width : 0);
    enqueue_work(stream, [=] {
        for (size_t row = 0; row < height; row++)
            fill((char *)first + row * pitch, value, width);
    });
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *first, int value, size_t bytes, cudaStream_t stream) {
    return cudaMemset2DAsync(first, bytes, value, bytes, 1, stream);
}

/* Only a copy with pinned memory may be left for later. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    bool is_upload = kind == cudaMemcpyHostToDevice;
    const void *host = is_upload ? src : dst;
    require_device_memory(is_upload ? dst : src, bytes);
    if (is_on_device(host) || (!is_upload && kind != cudaMemcpyDeviceToHost))
        breach("a copy does not go between the host and the device");
    enqueue(stream, {[=] { return memcpy(dst, src, bytes), true; }});
    return is_pinned(host, bytes) ? cudaSuccess : cudaStreamSynchronize(stream);
}
