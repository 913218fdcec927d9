/* The training thread cannot poll for errors: behind a collective that never ends, it blocks in
 * whichever launch fills the GPU's queue. */
#include "comm/nccl_link.h"

#include <pthread.h>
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
    pthread_mutex_t lock; /* of all below */
    pthread_cond_t closing;
    bool is_open;
    rs_nccl_group *groups;
    operation operations[TRACKED];
    uint64_t begun, queued, ended; /* counts of operations */
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER, .closing = PTHREAD_COND_INITIALIZER};

static void *abort_each(void *unused) {
    cudaSetDevice(shared.gpu);
    for (const rs_nccl_group *group = shared.groups; group; group = group->next)
        shared.link.ncclCommAbort(group->comm);
    return unused;
}

/* With the lock, which is kept until the exit. Aborted operations leave anything in their buffers,
 * so the device is marked as failed first. An abort can itself hang. */
static void abort_communicators(void) {
    pthread_t thread;
    struct timespec limit = {.tv_sec = time(NULL) + ABORT_SECONDS};
    rs_gpu_mark_failed(shared.link.device);
    if (pthread_create(&thread, NULL, abort_each, NULL) == 0)
        pthread_timedjoin_np(thread, NULL, &limit);
}

static _Noreturn void fail(const rs_nccl_group *group, const char *library, const char *reason) {
    abort_communicators();
    rs_abort_job(&group->group, "%s failed on the %s group: %s", library, group->group.name,
                 reason);
}

void rs_nccl_check(const rs_nccl_group *group, ncclResult_t outcome) {
    if (outcome == ncclSuccess)
        return;
    pthread_mutex_lock(&shared.lock);
    fail(group, "NCCL", shared.link.ncclGetErrorString(outcome));
}

void rs_nccl_check_cuda(const rs_nccl_group *group, cudaError_t outcome) {
    if (outcome == cudaSuccess)
        return;
    pthread_mutex_lock(&shared.lock);
    fail(group, "the GPU", cudaGetErrorString(outcome));
}

/* NCCL may block the caller while it connects, so an operation counts from before its calls. */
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

static void poll_errors(void) {
    for (const rs_nccl_group *group = shared.groups; group; group = group->next) {
        ncclResult_t state = ncclSuccess;
        ncclResult_t outcome = shared.link.ncclCommGetAsyncError(group->comm, &state);
        outcome = outcome == ncclSuccess ? state : outcome;
        if (outcome != ncclSuccess && outcome != ncclInProgress)
            fail(group, "NCCL", shared.link.ncclGetErrorString(outcome));
    }
}

/* The first operation that has not ended, or NULL. */
static const operation *oldest_operation(void) {
    for (; shared.ended < shared.queued; shared.ended++) {
        const operation *oldest = &shared.operations[shared.ended % TRACKED];
        cudaError_t outcome = cudaEventQuery(oldest->has_ended);
        if (outcome == cudaErrorNotReady)
            break;
        if (outcome != cudaSuccess)
            fail(oldest->group, "the GPU", cudaGetErrorString(outcome));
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
        if (watch && watch->timeout > 0 && waited > watch->timeout) {
            abort_communicators();
            rs_abort_on_timeout(&oldest->group->group, oldest->name, -1);
        }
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
        RS_SYMBOL(link, ncclGetUniqueId),
        RS_SYMBOL(link, ncclCommInitRank),
        RS_SYMBOL(link, ncclCommDestroy),
        RS_SYMBOL(link, ncclCommAbort),
        RS_SYMBOL(link, ncclCommGetAsyncError),
        RS_SYMBOL(link, ncclGetErrorString),
        RS_SYMBOL(link, ncclGroupStart),
        RS_SYMBOL(link, ncclGroupEnd),
        RS_SYMBOL(link, ncclSend),
        RS_SYMBOL(link, ncclRecv),
        RS_SYMBOL(link, ncclAllReduce),
        RS_SYMBOL(link, ncclReduce),
        RS_SYMBOL(link, ncclReduceScatter),
        RS_SYMBOL(link, ncclBroadcast),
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
    pthread_mutex_lock(&shared.lock);
    shared.groups = group->next;
    pthread_mutex_unlock(&shared.lock);
    shared.link.ncclCommDestroy(group->comm);
}

rs_status rs_nccl_connect(rs_nccl_group *group, ncclUniqueId id, rs_arena *arena, rs_error *err) {
    rs_nccl_begin(group, "connecting");
    rs_nccl_check(group, shared.link.ncclCommInitRank(&group->comm, group->group.size, id,
                                                      group->group.rank));
    rs_nccl_end(group, shared.link.compute_queue.stream);
    pthread_mutex_lock(&shared.lock);
    group->next = shared.groups;
    shared.groups = group;
    pthread_mutex_unlock(&shared.lock);
    return rs_arena_defer(arena, disconnect, group, err);
}
