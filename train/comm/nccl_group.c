/* NCCL adds in an order that depends on an element's place in the buffer, which a group must not.
 * So its sums serve where no order can show, for integers and for two ranks, and in the `unordered`
 * group. Otherwise each rank receives the terms of one part, adds them in rank order, and sends the
 * sums on. That gives the bits of the MPI groups, but between hosts of N GPUs it moves up to N
 * times the bytes of a ring. */
#include "comm/nccl_group.h"

#include "base/clock.h"
#include "comm/nccl_link.h"

#include <stdlib.h>

/* One collective, on a buffer (1, count). */
typedef struct call {
    const rs_nccl_group *g;
    const rs_nccl_queue *queue;
    rs_collective kind;
    rs_matrix flat;
    int root;
} call;

static void post(const rs_nccl_group *g, rs_transfer t, cudaStream_t stream) {
    uint64_t bytes = rs_buffer_bytes(t.buffer);
    if (bytes > 0 && t.is_send)
        RS_NCCL(g, ncclSend(t.buffer.data, bytes, ncclUint8, t.peer, g->comm, stream));
    else if (bytes > 0)
        RS_NCCL(g, ncclRecv(t.buffer.data, bytes, ncclUint8, t.peer, g->comm, stream));
}

static rs_matrix clipped(rs_matrix flat, uint64_t first, uint64_t limit) {
    first = rs_min(first, flat.cols);
    return rs_matrix_cols(flat, first, rs_min(limit, flat.cols - first));
}

/* The part that `rank` adds. Where we may choose, parts start at multiples of 16 bytes. */
static rs_matrix part_of(const call *c, int rank) {
    uint64_t length = rs_divide_up(c->flat.cols, c->g->group.size);
    if (c->kind == RS_ALL_REDUCE || c->kind == RS_REDUCE)
        length = rs_round_up(length, 8);
    return clipped(c->flat, rank * length, length);
}

/* Of each part, sums the elements from `first` on that fit a row of the inbox. */
static void sum_run(const call *c, rs_matrix inbox, uint64_t first) {
    const rs_nccl_group *g = c->g;
    rs_matrix own = clipped(part_of(c, g->group.rank), first, inbox.cols);
    rs_matrix terms = rs_matrix_cols(inbox, 0, own.cols);
    RS_NCCL(g, ncclGroupStart());
    for (int peer = 0; peer < g->group.size; peer++) {
        if (peer == g->group.rank)
            continue;
        rs_matrix theirs = clipped(part_of(c, peer), first, inbox.cols);
        post(g, (rs_transfer){.is_send = true, .peer = peer, .buffer = theirs}, c->queue->stream);
        post(
            g,
            (rs_transfer){.is_send = false, .peer = peer, .buffer = rs_matrix_rows(terms, peer, 1)},
            c->queue->stream);
    }
    RS_NCCL(g, ncclGroupEnd());
    rs_gpu_add_in_order(g->link->device, c->queue->stream, own, terms, g->group.rank);
}

static void distribute_sums(const call *c) {
    const rs_nccl_group *g = c->g;
    int rank = g->group.rank;
    RS_NCCL(g, ncclGroupStart());
    for (int peer = 0; peer < g->group.size; peer++) {
        if (peer != rank && (c->kind == RS_ALL_REDUCE || peer == c->root))
            post(g, (rs_transfer){.is_send = true, .peer = peer, .buffer = part_of(c, rank)},
                 c->queue->stream);
        if (peer != rank && (c->kind == RS_ALL_REDUCE || rank == c->root))
            post(g, (rs_transfer){.is_send = false, .peer = peer, .buffer = part_of(c, peer)},
                 c->queue->stream);
    }
    RS_NCCL(g, ncclGroupEnd());
}

static void sum_in_order(const call *c) {
    int size = c->g->group.size;
    uint64_t row = RS_INBOX_BYTES / size / 16 * 16 / rs_dtype_size(c->flat.dtype);
    for (uint64_t first = 0; first < part_of(c, 0).cols; first += row)
        sum_run(c, rs_dense(c->queue->inbox, c->flat.dtype, size, row), first);
    if (c->kind != RS_REDUCE_SCATTER)
        distribute_sums(c);
}

static ncclDataType_t type_of(rs_dtype dtype) {
    return dtype == RS_BF16  ? ncclBfloat16
           : dtype == RS_F32 ? ncclFloat32
           : dtype == RS_F64 ? ncclFloat64
                             : ncclUint64;
}

/* All are in place, as NCCL defines that for each. */
static void call_nccl(const call *c) {
    const rs_nccl_group *g = c->g;
    cudaStream_t stream = c->queue->stream;
    ncclDataType_t type = type_of(c->flat.dtype);
    char *all = c->flat.data;
    uint64_t count = c->flat.cols;
    uint64_t bytes = rs_buffer_bytes(c->flat);
    uint64_t part_bytes = bytes / g->group.size;
    char *own = all + g->group.rank * part_bytes;
    if (c->kind == RS_ALL_REDUCE)
        RS_NCCL(g, ncclAllReduce(all, all, count, type, ncclSum, g->comm, stream));
    else if (c->kind == RS_REDUCE)
        RS_NCCL(g, ncclReduce(all, all, count, type, ncclSum, c->root, g->comm, stream));
    else if (c->kind == RS_REDUCE_SCATTER)
        RS_NCCL(g,
                ncclReduceScatter(all, own, count / g->group.size, type, ncclSum, g->comm, stream));
    else if (c->kind == RS_BROADCAST)
        RS_NCCL(g, ncclBroadcast(all, all, bytes, ncclUint8, c->root, g->comm, stream));
    else
        RS_NCCL(g, ncclAllGather(own, all, part_bytes, ncclUint8, g->comm, stream));
}

static void enqueue(const rs_nccl_group *g, const rs_nccl_queue *queue, rs_collective kind,
                    rs_matrix buffer, int root) {
    call c = {.g = g,
              .queue = queue,
              .kind = kind,
              .flat = rs_dense(buffer.data, buffer.dtype, 1, buffer.rows * buffer.cols),
              .root = root};
    bool is_sum = kind != RS_BROADCAST && kind != RS_ALL_GATHER;
    rs_nccl_begin(g, rs_collective_names[kind]);
    if (is_sum && g->adds_in_order && buffer.dtype != RS_I64)
        sum_in_order(&c);
    else
        call_nccl(&c);
    rs_nccl_end(g, queue->stream);
}

static void run(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    const rs_nccl_group *g = (rs_nccl_group *)group;
    enqueue(g, &g->link->compute_queue, kind, buffer, root);
}

/* When a started collective ran, as the stream tells the host. */
typedef struct timed_collective {
    const rs_group *group;
    rs_collective kind;
    uint64_t bytes;
    double begin;
} timed_collective;

static void begin_span(void *argument) {
    ((timed_collective *)argument)->begin = rs_seconds();
}

static void end_span(void *argument) {
    timed_collective *s = argument;
    const rs_watch *watch = s->group->watch;
    watch->ran(watch->listener, s->group, s->kind, s->bytes, s->begin, rs_seconds());
    free(s);
}

static void start(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    const rs_nccl_group *g = (rs_nccl_group *)group;
    cudaStream_t stream = g->link->overlap_queue.stream;
    timed_collective *timed = group->watch && group->watch->ran ? malloc(sizeof *timed) : NULL;
    rs_nccl_check_cuda(g, cudaEventRecord(g->may_start, g->link->compute_queue.stream));
    rs_nccl_check_cuda(g, cudaStreamWaitEvent(stream, g->may_start, 0));
    if (timed) {
        *timed = (timed_collective){.group = group, .kind = kind, .bytes = rs_buffer_bytes(buffer)};
        rs_nccl_check_cuda(g, cudaLaunchHostFunc(stream, begin_span, timed));
    }
    enqueue(g, &g->link->overlap_queue, kind, buffer, root);
    if (timed)
        rs_nccl_check_cuda(g, cudaLaunchHostFunc(stream, end_span, timed));
    rs_nccl_check_cuda(g, cudaEventRecord(g->has_ended, stream));
}

static void await(rs_group *group) {
    const rs_nccl_group *g = (rs_nccl_group *)group;
    rs_nccl_check_cuda(g, cudaStreamWaitEvent(g->link->compute_queue.stream, g->has_ended, 0));
}

static void exchange(rs_group *group, const rs_transfer *transfers, size_t count, bool is_batched) {
    const rs_nccl_group *g = (rs_nccl_group *)group;
    cudaStream_t stream = g->link->compute_queue.stream;
    rs_nccl_begin(g, "exchange");
    if (is_batched)
        RS_NCCL(g, ncclGroupStart());
    for (size_t i = 0; i < count; i++)
        post(g, transfers[i], stream);
    if (is_batched)
        RS_NCCL(g, ncclGroupEnd());
    rs_nccl_end(g, stream);
}

static rs_status allocate_inbox(rs_nccl_queue *queue, rs_device *device, rs_arena *arena,
                                rs_error *err) {
    return queue->inbox ? RS_OK
                        : device->allocate(&queue->inbox, device, RS_INBOX_BYTES, arena, err);
}

/* All that a rank can do alone. `count` is a float on the device. */
static rs_status prepare(rs_nccl_group **out, void **count, ncclUniqueId *id, const rs_group *host,
                         rs_device *device, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 2, arena, err); /* the second is for the unordered group */
    rs_nccl_group *g = *out;
    g->group = *host;
    g->group.run = run;
    g->group.start = start;
    g->group.await = await;
    g->group.exchange = exchange;
    g->group.split = NULL;
    g->group.abort = rs_nccl_abort;
    g->adds_in_order = host->size > 2;
    RS_TRY(rs_nccl_link_open(&g->link, device, arena, err));
    RS_TRY(rs_gpu_new_event(&g->may_start, arena, err));
    RS_TRY(rs_gpu_new_event(&g->has_ended, arena, err));
    if (g->adds_in_order) {
        RS_TRY(allocate_inbox(&g->link->compute_queue, device, arena, err));
        RS_TRY(allocate_inbox(&g->link->overlap_queue, device, arena, err));
    }
    if (host->rank == 0)
        RS_NCCL(g, ncclGetUniqueId(id));
    return device->allocate(count, device, 8 * sizeof(float) * host->size, arena, err);
}

/* NCCL connects on first use. Every rank gets a part of this sum, so every pair has talked. */
static rs_status count_members(rs_group *group, void *counts, rs_device *device, rs_error *err) {
    float count = 1;
    device->upload(device, counts, &count, sizeof count);
    rs_all_reduce(group, rs_dense(counts, RS_F32, group->size, 8));
    device->download(device, &count, counts, sizeof count);
    RS_TRY(device->finish(device, err));
    if (count != (float)group->size)
        return rs_fail(err, RS_EIO, "NCCL counts %g members in the %s group, which has %d", count,
                       group->name, group->size);
    return RS_OK;
}

rs_status rs_nccl_group_new(rs_group **out, rs_group *host, rs_device *device, rs_arena *arena,
                            rs_error *err) {
    rs_nccl_group *g = NULL;
    void *counts = NULL;
    ncclUniqueId id = {0};
    rs_status prepared = prepare(&g, &counts, &id, host, device, arena, err);
    RS_TRY(rs_agree(host, prepared, err));
    RS_TRY(prepared);
    rs_broadcast_bytes(host, &id, sizeof id, 0);
    RS_TRY(rs_agree(host, rs_nccl_connect(g, id, arena, err), err));
    *out = &g->group;
    RS_TRY(count_members(*out, counts, device, err));
    if (!g->adds_in_order)
        return RS_OK;
    g[1] = g[0];
    g[1].adds_in_order = false;
    g->group.unordered = &g[1].group;
    return count_members(g->group.unordered, counts, device, err);
}
