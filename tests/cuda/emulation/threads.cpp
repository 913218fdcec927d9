/* A fibre for each thread of a block. A lane runs until it must meet its warp, and a warp until it
 * must meet the block, so a missing barrier shows. Blocks, warps and lanes go forwards and
 * backwards by turns, and memory that is not yet written holds NaN. */
#include "hardware.h"

#include <ucontext.h>
#include <vector>

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

constexpr size_t STACK_BYTES = 64 << 10;

enum class stop {
    at_warp,
    at_block,
    at_end
};

/* swapcontext would make a system call at each switch, so it only starts a fibre. */
using resumption = void *[5];

struct fibre {
    resumption place;
    char *stack;
    stop last_stop;
    unsigned meetings;
    std::vector<std::pair<void *, const void *>> copies;
};

fibre fibres[1024];
resumption scheduler;
const std::function<void()> *running_kernel;
offer offers[2][32]; /* a lane may reach the next meeting before the others have read this one */
alignas(16) char shared[99 << 10];
size_t shared_size;

[[gnu::noinline]] void jump(resumption to) {
    __builtin_longjmp(to, 1);
}

[[gnu::noinline]] void switch_over(resumption from, resumption to) {
    if (__builtin_setjmp(from) == 0)
        jump(to);
}

void halt(stop where) {
    fibres[threadIdx.x].last_stop = where;
    switch_over(fibres[threadIdx.x].place, scheduler);
}

void live() {
    for (;;) {
        (*running_kernel)();
        if (!fibres[threadIdx.x].copies.empty())
            breach("a thread ended with copies under way");
        halt(stop::at_end);
    }
}

[[gnu::noinline]] void create(fibre &f) {
    static ucontext_t context;
    getcontext(&context);
    f.stack = new char[STACK_BYTES + threadIdx.x % 64 * 64]; /* spread over the cache's sets */
    context.uc_stack = {f.stack, 0, STACK_BYTES + threadIdx.x % 64 * 64};
    makecontext(&context, live, 0);
    if (__builtin_setjmp(scheduler) == 0)
        setcontext(&context);
}

unsigned in_turn(unsigned i, unsigned count, bool backwards) {
    return backwards ? count - 1 - i : i;
}

/* Lanes that have ended count as present at a barrier, but not at a shuffle. */
stop run_warp(unsigned warp, bool backwards) {
    for (;;) {
        unsigned stops[3] = {};
        for (unsigned i = 0; i < 32; i++) {
            threadIdx.x = warp * 32 + in_turn(i, 32, backwards);
            fibre &f = fibres[threadIdx.x];
            if (!f.stack)
                create(f);
            else if (f.last_stop != stop::at_end)
                switch_over(scheduler, f.place);
            stops[(int)f.last_stop]++;
        }
        if (stops[(int)stop::at_warp] == 0)
            return stops[(int)stop::at_block] > 0 ? stop::at_block : stop::at_end;
        if (stops[(int)stop::at_warp] < 32)
            breach("only some lanes of a warp came to a shuffle");
    }
}

void run_block(bool backwards) {
    unsigned warps = blockDim.x / 32;
    memset(shared, 0xFF, shared_size);
    for (unsigned i = 0; i < blockDim.x; i++) {
        fibres[i].last_stop = stop::at_block;
        fibres[i].meetings = 0;
    }
    for (unsigned waiting = warps; waiting > 0;) {
        waiting = 0;
        for (unsigned i = 0; i < warps; i++)
            waiting += run_warp(in_turn(i, warps, backwards), backwards) == stop::at_block;
        if (waiting > 0 && waiting < warps)
            breach("only some warps of a block came to a barrier");
    }
}

} // namespace

void run_grid(unsigned blocks, unsigned threads, size_t bytes,
              const std::function<void()> &kernel) {
    static unsigned grids;
    if (threads % 32 != 0)
        breach("a block does not consist of whole warps");
    gridDim.x = blocks;
    blockDim.x = threads;
    shared_size = bytes;
    running_kernel = &kernel;
    grids++;
    for (unsigned i = 0; i < blocks; i++) {
        blockIdx.x = in_turn(i, blocks, __builtin_parity(grids));
        run_block(__builtin_parity(grids + i));
    }
}

void *shared_bytes(size_t needed) {
    if (needed > shared_size)
        breach("a kernel uses more shared memory than it was started with");
    return shared;
}

void copy_later(void *place, const void *global) {
    if (((uintptr_t)place | (uintptr_t)global) % 16 != 0 ||
        (size_t)((char *)place - shared) >= shared_size)
        breach("cp.async got a bad address");
    memset(place, 0xFF, 16);
    fibres[threadIdx.x].copies.emplace_back(place, global);
}

void finish_copies() {
    static const char zeros[16] = {};
    for (auto [place, global] : fibres[threadIdx.x].copies)
        memcpy(place, global ? global : zeros, 16);
    fibres[threadIdx.x].copies.clear();
}

const offer *meet_warp(const void *own, size_t bytes) {
    offer *all = offers[fibres[threadIdx.x].meetings++ % 2];
    memcpy(&all[threadIdx.x % 32], own, bytes);
    halt(stop::at_warp);
    return all;
}

void meet_block() {
    halt(stop::at_block);
}

} // namespace emulation
