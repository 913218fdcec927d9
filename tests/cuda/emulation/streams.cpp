/* Streams and events. An operation runs only when something waits for it: the host, an event or
 * another process. What several streams may do in either order goes one way on even GPUs and the
 * other way on odd ones. */
#include "emulation.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <unistd.h>
#include <utility>

using namespace emulation;
using namespace std::chrono;

/* Positions count operations. */
struct CUstream_st {
    std::deque<operation> queue;
    uint64_t done = 0;
    uint64_t demanded = 0;

    uint64_t end() const {
        return done + queue.size();
    }

    void demand(uint64_t position) {
        demanded = std::max(demanded, position);
    }
};

struct CUevent_st {
    cudaStream_t stream = nullptr;
    uint64_t position = 0;

    bool has_happened() const {
        return !stream || stream->done >= position;
    }
};

namespace {

/* Neither is destroyed, since the thread that serves peers outlives main. */
std::mutex &lock = *new std::mutex;
std::list<CUstream_st> &streams = *new std::list<CUstream_st>; /* the newest first */

int chosen_gpu;
thread_local int gpu_of_thread = -1;
std::atomic<steady_clock::time_point> last_sign_of_main;
bool has_new_work;

bool is_main_thread() {
    return gettid() == getpid();
}

void note_sign_of_life() {
    if (is_main_thread())
        last_sign_of_main = steady_clock::now();
}

void gather_demands(CUstream_st &stream) {
    uint64_t position = stream.done;
    for (const operation &op : stream.queue) {
        position++;
        if (position > stream.demanded && op.is_awaited && op.is_awaited())
            stream.demand(position);
        if (position <= stream.demanded && op.look_ahead && chosen_gpu % 2 == 1)
            op.look_ahead();
    }
}

/* Runs all that is demanded and can run. */
void advance() {
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (CUstream_st &stream : streams)
            gather_demands(stream);
        for (CUstream_st &stream : streams) {
            for (; stream.done < stream.demanded; stream.done++) {
                set_access(true);
                if (!stream.queue.front().attempt())
                    break;
                stream.queue.pop_front();
                has_moved = true;
            }
        }
    }
    set_access(false);
}

/* A second thread's copy is as late as can be: after all that the main thread does without it. */
void let_others_pass(cudaStream_t held_back) {
    while (steady_clock::now() - last_sign_of_main.load() < 100ms)
        std::this_thread::sleep_for(5ms);
    std::lock_guard held(lock);
    for (CUstream_st &stream : streams)
        if (&stream != held_back)
            stream.demand(stream.end());
    advance();
}

void wait_for(CUevent_st event) {
    if (!is_main_thread())
        let_others_pass(event.stream);
    else if (std::exchange(has_new_work, false) && setting("EMULATED_LOG", 0))
        fprintf(stderr, "emulation: the host waits for GPU %d\n", chosen_gpu);
    for (int attempts = 0; event.stream; attempts++) {
        std::unique_lock held(lock);
        event.stream->demand(event.position);
        advance();
        note_sign_of_life();
        if (event.has_happened())
            return;
        held.unlock();
        std::this_thread::sleep_for(std::min(attempts, 50) * 20us);
    }
}

CUevent_st end_of(cudaStream_t stream) {
    std::lock_guard held(lock);
    return {stream, stream->end()};
}

} // namespace

void emulation::breach(const char *what) {
    fprintf(stderr, "emulation: %s\n", what);
    abort();
}

long emulation::setting(const char *name, long fallback) {
    return getenv(name) ? atol(getenv(name)) : fallback;
}

int emulation::current_gpu() {
    return chosen_gpu;
}

void emulation::enqueue(cudaStream_t stream, operation op) {
    if (!stream)
        breach("the default stream was used");
    if (gpu_of_thread != chosen_gpu)
        breach("a thread has not chosen its GPU");
    note_sign_of_life();
    std::lock_guard held(lock);
    stream->queue.push_back(std::move(op));
}

void emulation::enqueue_work(cudaStream_t stream, std::function<void()> work) {
    has_new_work = true;
    enqueue(stream, {[work = std::move(work)] { return work(), true; }});
}

void emulation::serve_peers() {
    static std::once_flag once;
    std::call_once(once, [] {
        std::thread([] {
            for (;; std::this_thread::sleep_for(2ms)) {
                std::lock_guard held(lock);
                advance();
            }
        }).detach();
    });
}

void emulation::wait_for_all_streams() {
    for (CUstream_st &stream : streams)
        wait_for(end_of(&stream));
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = (int)setting("EMULATED_GPUS", 8);
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *about, int) {
    *about = {};
    strcpy(about->name, "emulated GPU");
    about->major = (int)setting("EMULATED_ARCHITECTURE", 8);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    if (index < 0 || index >= setting("EMULATED_GPUS", 8))
        return cudaErrorInvalidDevice;
    if (is_main_thread())
        chosen_gpu = index;
    gpu_of_thread = index;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *index) {
    *index = std::max(gpu_of_thread, 0);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory"
           : error == cudaErrorNoDevice       ? "no CUDA-capable device is detected"
                                              : "invalid argument";
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    std::lock_guard held(lock);
    *stream = &streams.emplace_front();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    wait_for(end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    wait_for(end_of(stream));
    std::lock_guard held(lock);
    streams.remove_if([&](const CUstream_st &other) { return &other == stream; });
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    auto ask = [awaited = *event] {
        if (awaited.stream)
            awaited.stream->demand(awaited.position);
    };
    enqueue(stream, {[ask, awaited = *event] { return ask(), awaited.has_happened(); }, {}, ask});
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    enqueue(stream, {[=] { return function(argument), true; }});
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    std::lock_guard held(lock);
    *event = {stream, stream->end()};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    wait_for(*event);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    std::lock_guard held(lock);
    return event->has_happened() ? cudaSuccess : cudaErrorNotReady;
}
