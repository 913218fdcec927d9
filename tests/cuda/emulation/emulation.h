/* A GPU made of host code, so that tests execute the kernels and the calls around them. It is as
 * unhelpful as CUDA's rules allow, and ends the process at a breach. See docs/train/design.md.
 *
 * EMULATED_GPUS, EMULATED_ARCHITECTURE and EMULATED_MIB describe the machine, and EMULATED_LOG
 * prints waits. EMULATED_STALL, EMULATED_ERROR and EMULATED_WITHOUT_CUBLAS inject faults. */
#ifndef RS_TESTS_EMULATION_H
#define RS_TESTS_EMULATION_H

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

namespace emulation {

[[noreturn]] void breach(const char *what);
/* An environment variable that holds a number. */
long setting(const char *name, long fallback);

/* ---- streams.cpp ---- */

struct operation {
    std::function<bool()> attempt;      /* false: try again later */
    std::function<bool()> is_awaited{}; /* by another process */
    std::function<void()> look_ahead{}; /* asks for what it will wait for */
};

void enqueue(cudaStream_t stream, operation op);
void enqueue_work(cudaStream_t stream, std::function<void()> work);
/* Starts a thread that runs what other processes wait for. */
void serve_peers();
void wait_for_all_streams();
int current_gpu();

/* ---- memory.cpp ---- */

/* Device memory can be touched only while this is on. */
void set_access(bool is_open);
void require_device_memory(const void *first, uint64_t bytes);
/* Looks through a kernel's argument for addresses of the host. */
void refuse_host_pointers(const void *argument, size_t bytes);

/* ---- threads.cpp ---- */

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()> &kernel);
void *shared_bytes(size_t needed);
void copy_later(void *shared, const void *global);
void finish_copies();

/* What the lanes of a warp show each other. */
struct offer {
    alignas(16) unsigned char bytes[64];
};

/* Returns when every lane has called it: the offers (32). */
const offer *meet_warp(const void *own, size_t bytes);
void meet_block();

} // namespace emulation

#endif
