/* The training thread cannot poll for errors: behind a collective that never ends, it blocks in
 * whichever launch fills the GPU's queue. */
#include "comm/nccl_link.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

#define TRACKED 1024      /* operations; of more, the oldest are forgotten */
#define POLL_SECONDS 0.05 /* a wait is counted in polls, so suspended time does not count */
#define ABORT_SECONDS 10

typedef struct operation {
    const rs_nccl_group *group;
    const char *name;
    cudaEvent_t has_ended;
} operation;

static struct {
    rs_nccl_link link;
    int gpu;
    pthread_t watchdog;
    pthread_mutex_t calls; /* held inside NCCL; whoever needs both takes `lock` first */
    rs_nccl_group *groups; /* changed under `calls` */
    pthread_mutex_t lock;  /* of all below, and kept by the thread that reports a failure */
    pthread_cond_t closing;
    bool is_open;
    operation operations[TRACKED];
    uint64_t begun, queued, ended; /* counts of operations */
} shared = {.calls = PTHREAD_MUTEX_INITIALIZER,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .closing = PTHREAD_COND_INITIALIZER};

/* Keeps `calls`, so that no thread uses a freed communicator. */
static void *abort_each(void *unused) {
    cudaSetDevice(shared.gpu);
    pthread_mutex_lock(&shared.calls);
    for (const rs_nccl_group *group = shared.groups; group; group = group->next)
        shared.link.ncclCommAbort(group->comm);
    return unused;
}

/* Aborted operations leave anything in their buffers, so the device is marked as failed first. An
 * abort can itself hang, as can the call that it waits for. */
void rs_nccl_abort(const rs_group *group) {
    (void)group;
    pthread_t thread;
    struct timespec limit = {.tv_sec = time(NULL) + ABORT_SECONDS};
    rs_gpu_mark_failed(shared.link.device);
    if (pthread_create(&thread, NULL, abort_each, NULL) == 0)
        pthread_timedjoin_np(thread, NULL, &limit);
}

/* These two need `lock`. NCCL's two texts are read without a communicator. */
static _Noreturn void fail_nccl(const rs_nccl_group *group, ncclResult_t outcome) {
    const char *cause = shared.link.ncclGetLastError(NULL);
    rs_abort_job(&group->group, "NCCL failed on the %s group: %s%s%s", group->group.name,
                 shared.link.ncclGetErrorString(outcome), *cause ? ": " : "", cause);
}

static _Noreturn void fail_cuda(const rs_nccl_group *group, cudaError_t outcome) {
    rs_abort_job(&group->group, "the GPU failed on the %s group: %s", group->group.name,
                 cudaGetErrorString(outcome));
}

/* Needs `calls`. */
static ncclResult_t state_of(const rs_nccl_group *group) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t outcome = shared.link.ncclCommGetAsyncError(group->comm, &state);
    return outcome == ncclSuccess ? state : outcome;
}

void rs_nccl_enter(void) {
    pthread_mutex_lock(&shared.calls);
}

/* Until a call is no longer in progress, its kernels may not be on the stream. */
void rs_nccl_leave(const rs_nccl_group *group, ncclResult_t outcome) {
    pthread_mutex_unlock(&shared.calls);
    while (outcome == ncclInProgress) {
        sched_yield();
        pthread_mutex_lock(&shared.calls);
        outcome = state_of(group);
        pthread_mutex_unlock(&shared.calls);
    }
    if (outcome == ncclSuccess)
        return;
    pthread_mutex_lock(&shared.lock);
    fail_nccl(group, outcome);
}

void rs_nccl_check_cuda(const rs_nccl_group *group, cudaError_t outcome) {
    if (outcome == cudaSuccess)
        return;
    pthread_mutex_lock(&shared.lock);
    fail_cuda(group, outcome);
}

/* A call stays in progress while NCCL connects, so an operation counts from before its calls. */
void rs_nccl_begin(const rs_nccl_group *group, const char *name) {
    pthread_mutex_lock(&shared.lock);
    operation *next = &shared.operations[shared.begun++ % TRACKED];
    next->group = group;
    next->name = name;
    if (shared.begun - shared.ended > TRACKED)
        shared.ended++;
    pthread_mutex_unlock(&shared.lock);
}

void rs_nccl_end(const rs_nccl_group *group, cudaStream_t stream) {
    cudaEvent_t event = shared.operations[shared.queued % TRACKED].has_ended;
    rs_nccl_check_cuda(group, cudaEventRecord(event, stream));
    pthread_mutex_lock(&shared.lock);
    shared.queued++;
    pthread_mutex_unlock(&shared.lock);
}

/* Does not wait for a call, which may be stuck behind the GPU's queue. */
static void poll_errors(void) {
    if (pthread_mutex_trylock(&shared.calls) != 0)
        return;
    for (const rs_nccl_group *group = shared.groups; group; group = group->next) {
        ncclResult_t state = state_of(group);
        if (state != ncclSuccess && state != ncclInProgress) {
            pthread_mutex_unlock(&shared.calls);
            fail_nccl(group, state);
        }
    }
    pthread_mutex_unlock(&shared.calls);
}

/* The first operation that has not ended, or NULL. */
static const operation *oldest_operation(void) {
    for (; shared.ended < shared.queued; shared.ended++) {
        const operation *oldest = &shared.operations[shared.ended % TRACKED];
        cudaError_t outcome = cudaEventQuery(oldest->has_ended);
        if (outcome == cudaErrorNotReady)
            break;
        if (outcome != cudaSuccess)
            fail_cuda(oldest->group, outcome);
    }
    return shared.ended < shared.begun ? &shared.operations[shared.ended % TRACKED] : NULL;
}

static void wait_for_next_poll(void) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long nanoseconds = until.tv_nsec + (long)(POLL_SECONDS * 1e9);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&shared.closing, &shared.lock, &until);
}

static void *run_watchdog(void *unused) {
    uint64_t awaited = UINT64_MAX;
    double waited = 0;
    cudaSetDevice(shared.gpu);
    pthread_mutex_lock(&shared.lock);
    for (; shared.is_open; wait_for_next_poll()) {
        poll_errors();
        const operation *oldest = oldest_operation();
        const rs_watch *watch = oldest ? oldest->group->group.watch : NULL;
        waited = oldest && shared.ended == awaited ? waited + POLL_SECONDS : 0;
        awaited = shared.ended;
        if (watch && watch->timeout > 0 && waited > watch->timeout)
            rs_abort_on_timeout(&oldest->group->group, oldest->name, -1);
    }
    pthread_mutex_unlock(&shared.lock);
    return unused;
}

static void close_link(void *unused) {
    (void)unused;
    pthread_mutex_lock(&shared.lock);
    shared.is_open = false;
    pthread_cond_signal(&shared.closing);
    pthread_mutex_unlock(&shared.lock);
    pthread_join(shared.watchdog, NULL);
}

static rs_status load(rs_nccl_link *link, rs_error *err) {
    const rs_symbol symbols[] = {
        RS_SYMBOL(link, ncclGetUniqueId),    RS_SYMBOL(link, ncclCommInitRankConfig),
        RS_SYMBOL(link, ncclCommFinalize),   RS_SYMBOL(link, ncclCommDestroy),
        RS_SYMBOL(link, ncclCommAbort),      RS_SYMBOL(link, ncclCommGetAsyncError),
        RS_SYMBOL(link, ncclGetErrorString), RS_SYMBOL(link, ncclGetLastError),
        RS_SYMBOL(link, ncclGroupStart),     RS_SYMBOL(link, ncclGroupEnd),
        RS_SYMBOL(link, ncclSend),           RS_SYMBOL(link, ncclRecv),
        RS_SYMBOL(link, ncclAllReduce),      RS_SYMBOL(link, ncclReduce),
        RS_SYMBOL(link, ncclReduceScatter),  RS_SYMBOL(link, ncclBroadcast),
        RS_SYMBOL(link, ncclAllGather),
    };
    return rs_gpu_load_library("libnccl.so.2", symbols, RS_COUNT(symbols), err);
}

rs_status rs_nccl_link_open(rs_nccl_link **out, rs_device *device, rs_arena *arena, rs_error *err) {
    *out = &shared.link;
    if (shared.is_open)
        return RS_OK;
    shared.link = (rs_nccl_link){.device = device, .compute_queue.stream = rs_gpu_stream(device)};
    shared.begun = shared.queued = shared.ended = 0;
    RS_TRY(load(&shared.link, err));
    RS_TRY(rs_gpu_status(cudaGetDevice(&shared.gpu), "name itself", err));
    RS_TRY(rs_gpu_new_stream(&shared.link.overlap_queue.stream, true, arena, err));
    for (size_t i = 0; i < TRACKED; i++)
        RS_TRY(rs_gpu_new_event(&shared.operations[i].has_ended, arena, err));
    shared.is_open = true;
    if (pthread_create(&shared.watchdog, NULL, run_watchdog, NULL) == 0)
        return rs_arena_defer(arena, close_link, NULL, err);
    shared.is_open = false;
    return rs_fail(err, RS_ENOMEM, "cannot start the thread that watches NCCL");
}

/* An arena frees the newest group first. */
static void disconnect(void *resource) {
    rs_nccl_group *group = resource;
    cudaStreamSynchronize(shared.link.overlap_queue.stream);
    cudaStreamSynchronize(shared.link.compute_queue.stream);
    rs_nccl_begin(group, "disconnecting");
    RS_NCCL(group, ncclCommFinalize(group->comm));
    pthread_mutex_lock(&shared.lock);
    shared.ended = shared.queued = shared.begun; /* so that the watchdog forgets the group */
    pthread_mutex_unlock(&shared.lock);
    rs_nccl_enter();
    shared.groups = group->next;
    shared.link.ncclCommDestroy(group->comm);
    rs_nccl_leave(group, ncclSuccess);
}

rs_status rs_nccl_connect(rs_nccl_group *group, ncclUniqueId id, rs_arena *arena, rs_error *err) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    rs_nccl_begin(group, "connecting");
    rs_nccl_enter();
    ncclResult_t outcome = shared.link.ncclCommInitRankConfig(&group->comm, group->group.size, id,
                                                              group->group.rank, &config);
    if (group->comm) { /* so that one that never connects is aborted too */
        group->next = shared.groups;
        shared.groups = group;
    }
    /* Some versions answer ncclSuccess while they are still connecting. */
    rs_nccl_leave(group, outcome == ncclSuccess ? ncclInProgress : outcome);
    rs_nccl_end(group, shared.link.compute_queue.stream);
    return rs_arena_defer(arena, disconnect, group, err);
}
