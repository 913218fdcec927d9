/* Groups over MPI, for host memory.
 *
 * Sums are not MPI's, which has none for bf16, and whose order depends on the root, the size and an
 * element's place. Here the owner of an element receives every term, and adds them in rank order:
 * so the bits do not depend on the sharding strategy or on the buckets. */
#include "base/clock.h"
#include "base/size.h"
#include "comm/background.h"
#include "comm/world.h"

#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>

#define INBOX_BYTES (2 * RS_MIB) /* for the terms of all ranks */
#define SMALL_SUM_BYTES (32 * RS_KIB)
#define MESSAGE_BYTES (64 * RS_MIB) /* MPI counts in ints */
#define MAX_SLEEP 0.25              /* seconds; a longer one means that the job was suspended */

typedef struct mpi_group {
    rs_group group;
    MPI_Comm comm;
    rs_background *background; /* the same for all groups */
    const char *operation;     /* what is under way, for the watchdog */
    int posted;
    MPI_Request *requests; /* (2 * size) */
    int *peers;            /* (2 * size): whom each request waits for, or -1 */
    char *inbox;           /* (size, slot_bytes) */
    uint64_t slot_bytes;
} mpi_group;

static MPI_Request *new_request(mpi_group *g, int peer) {
    g->peers[g->posted] = peer;
    return &g->requests[g->posted++];
}

/* These two post the first message of `size` bytes, if there are any. */
static void post_receive(mpi_group *g, char *bytes, uint64_t size, int peer) {
    if (size > 0)
        MPI_Irecv(bytes, (int)rs_min(size, MESSAGE_BYTES), MPI_BYTE, peer, 0, g->comm,
                  new_request(g, peer));
}

static void post_send(mpi_group *g, const char *bytes, uint64_t size, int peer) {
    if (size > 0)
        MPI_Isend(bytes, (int)rs_min(size, MESSAGE_BYTES), MPI_BYTE, peer, 0, g->comm,
                  new_request(g, peer));
}

/* The first posted request that is not complete, or the number of them. */
static int first_incomplete(mpi_group *g, int from) {
    for (int done = true; from < g->posted; from++) {
        MPI_Test(&g->requests[from], &done, MPI_STATUS_IGNORE);
        if (!done)
            break;
    }
    return from;
}

/* MPI's own waits spin, and would take the core from a rank or a writer that has work. */
static void wait_for_posted(mpi_group *g) {
    const rs_watch *watch = g->group.watch;
    double waited = 0;
    double then = rs_seconds();
    for (int next = first_incomplete(g, 0); next < g->posted; next = first_incomplete(g, next)) {
        if (watch && watch->timeout > 0 && waited > watch->timeout)
            rs_abort_on_timeout(&g->group, g->operation, g->peers[next]);
        long sleep_ns = waited < 0.016 ? (long)(waited * 1e9 / 16) : 1000000;
        if (waited < 0.001)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = sleep_ns}, NULL);
        double now = rs_seconds();
        waited += fmin(now - then, MAX_SLEEP);
        then = now;
    }
    g->posted = 0;
}

static float widen(uint16_t bf16) {
    uint32_t bits = (uint32_t)bf16 << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The sums of bf16 terms are fp32. */
static void add_terms(void *restrict sums, const void *restrict terms, rs_dtype dtype,
                      uint64_t count) {
    if (dtype == RS_F64) {
        for (uint64_t i = 0; i < count; i++)
            ((double *)sums)[i] += ((const double *)terms)[i];
    } else if (dtype == RS_I64) { /* which wrap around */
        for (uint64_t i = 0; i < count; i++)
            ((uint64_t *)sums)[i] += ((const uint64_t *)terms)[i];
    } else if (dtype == RS_F32) {
        for (uint64_t i = 0; i < count; i++)
            ((float *)sums)[i] += ((const float *)terms)[i];
    } else {
        for (uint64_t i = 0; i < count; i++)
            ((float *)sums)[i] += widen(((const uint16_t *)terms)[i]);
    }
}

/* Replaces this rank's terms with the sums of them and of those in the inbox. */
static void add_inbox(const mpi_group *g, rs_matrix mine) {
    enum {
        BLOCK = 2048
    };
    union {
        double doubles[BLOCK];
        uint64_t integers[BLOCK];
        float floats[BLOCK];
    } sums;
    rs_dtype sum_dtype = mine.dtype == RS_BF16 ? RS_F32 : mine.dtype;
    for (uint64_t first = 0; first < mine.cols; first += BLOCK) {
        rs_matrix part = rs_matrix_cols(mine, first, rs_min(BLOCK, mine.cols - first));
        rs_matrix total = rs_dense(&sums, sum_dtype, 1, part.cols);
        memset(&sums, 0, part.cols * rs_dtype_size(sum_dtype));
        for (int rank = 0; rank < g->group.size; rank++) {
            const char *received = g->inbox + rank * g->slot_bytes + (part.data - mine.data);
            add_terms(&sums, rank == g->group.rank ? part.data : received, mine.dtype, part.cols);
        }
        rs_matrix_copy(&part, &total);
    }
}

/* At most `limit` elements, from `first` on, of the part whose sum `rank` gets. */
static rs_matrix part_reduced_by(const mpi_group *g, rs_collective kind, rs_matrix flat, int root,
                                 int rank, uint64_t first, uint64_t limit) {
    uint64_t part = flat.cols / g->group.size;
    if (kind == RS_REDUCE_SCATTER)
        flat = rs_matrix_cols(flat, rank * part, part);
    else if (kind == RS_REDUCE && rank != root)
        return rs_matrix_cols(flat, 0, 0);
    return rs_matrix_cols(flat, first, rs_min(limit, flat.cols - first));
}

static void sum(mpi_group *g, rs_collective kind, rs_matrix flat, int root) {
    uint64_t size = rs_dtype_size(flat.dtype);
    uint64_t limit = g->slot_bytes / size;
    uint64_t longest = kind == RS_REDUCE_SCATTER ? flat.cols / g->group.size : flat.cols;
    for (uint64_t first = 0; first < longest; first += limit) {
        rs_matrix mine = part_reduced_by(g, kind, flat, root, g->group.rank, first, limit);
        for (int distance = 1; distance < g->group.size; distance++) {
            int peer = (g->group.rank + distance) % g->group.size;
            rs_matrix theirs = part_reduced_by(g, kind, flat, root, peer, first, limit);
            post_receive(g, g->inbox + peer * g->slot_bytes, mine.cols * size, peer);
            post_send(g, theirs.data, theirs.cols * size, peer);
        }
        wait_for_posted(g);
        add_inbox(g, mine);
    }
}

static void broadcast(mpi_group *g, char *bytes, uint64_t size, int root) {
    for (uint64_t at = 0; at < size; at += MESSAGE_BYTES) {
        MPI_Ibcast(bytes + at, (int)rs_min(MESSAGE_BYTES, size - at), MPI_BYTE, root, g->comm,
                   new_request(g, root == g->group.rank ? -1 : root));
        wait_for_posted(g);
    }
}

static void all_gather(mpi_group *g, char *bytes, uint64_t size) {
    uint64_t part = size / g->group.size;
    for (uint64_t at = 0; at < part; at += MESSAGE_BYTES) {
        for (int distance = 1; distance < g->group.size; distance++) {
            int peer = (g->group.rank + distance) % g->group.size;
            post_receive(g, bytes + peer * part + at, part - at, peer);
            post_send(g, bytes + g->group.rank * part + at, part - at, peer);
        }
        wait_for_posted(g);
    }
}

/* Every rank adds a small buffer for itself. The ranks share the work on a large one. */
static void all_reduce(mpi_group *g, rs_matrix flat) {
    uint64_t size = rs_dtype_size(flat.dtype);
    uint64_t shared = 0;
    if (flat.cols * size > SMALL_SUM_BYTES && g->group.size > 2) {
        shared = flat.cols - flat.cols % g->group.size;
        sum(g, RS_REDUCE_SCATTER, rs_matrix_cols(flat, 0, shared), 0);
        all_gather(g, flat.data, shared * size);
    }
    sum(g, RS_ALL_REDUCE, rs_matrix_cols(flat, shared, flat.cols - shared), 0);
}

static void run(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    mpi_group *g = (mpi_group *)group;
    rs_matrix flat = rs_dense(buffer.data, buffer.dtype, 1, buffer.rows * buffer.cols);
    g->operation = rs_collective_names[kind];
    if (kind == RS_ALL_REDUCE)
        all_reduce(g, flat);
    else if (kind == RS_BROADCAST)
        broadcast(g, flat.data, flat.cols * rs_dtype_size(flat.dtype), root);
    else if (kind == RS_ALL_GATHER)
        all_gather(g, flat.data, flat.cols * rs_dtype_size(flat.dtype));
    else
        sum(g, kind, flat, root);
}

static void start(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    rs_background_start(((mpi_group *)group)->background, group, kind, buffer, root);
}

static void await(rs_group *group) {
    rs_background_await(((mpi_group *)group)->background);
}

/* A long transfer is a message of a type that spans it, so that it needs only one request. */
static void post_transfer(mpi_group *g, const rs_transfer *t) {
    uint64_t size = rs_buffer_bytes(t->buffer);
    if (size == 0)
        return;
    int lengths[] = {(int)(size / MESSAGE_BYTES), (int)(size % MESSAGE_BYTES)};
    MPI_Aint offsets[] = {0, (MPI_Aint)(size - size % MESSAGE_BYTES)};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_BYTE};
    MPI_Datatype whole;
    MPI_Type_contiguous((int)MESSAGE_BYTES, MPI_BYTE, &parts[0]);
    MPI_Type_create_struct(2, lengths, offsets, parts, &whole);
    MPI_Type_commit(&whole);
    if (t->is_send)
        MPI_Issend(t->buffer.data, 1, whole, t->peer, 0, g->comm, new_request(g, t->peer));
    else
        MPI_Irecv(t->buffer.data, 1, whole, t->peer, 0, g->comm, new_request(g, t->peer));
    MPI_Type_free(&whole);
    MPI_Type_free(&parts[0]);
}

/* Sends are synchronous, as NCCL's are: buffering would hide an order that deadlocks there. */
static void exchange(rs_group *group, const rs_transfer *transfers, size_t count, bool is_batched) {
    mpi_group *g = (mpi_group *)group;
    for (size_t i = 0; i < count; i++) {
        post_transfer(g, &transfers[i]);
        g->operation = is_batched ? "exchange" : transfers[i].is_send ? "send" : "receive";
        if (!is_batched || i + 1 == count)
            wait_for_posted(g);
    }
}

static rs_status split(rs_group **out, rs_group *parent, const char *name, int color,
                       rs_arena *arena, rs_error *err);

/* Communicators are few, and last until MPI is left. */
static rs_status wrap(rs_group **out, MPI_Comm comm, const char *name, rs_background *background,
                      rs_arena *arena, rs_error *err) {
    int rank;
    int size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    mpi_group *g;
    int *world_ranks;
    RS_NEW(g, 1, arena, err);
    RS_NEW(world_ranks, size, arena, err);
    *g = (mpi_group){.group = {.name = name,
                               .rank = rank,
                               .size = size,
                               .world_ranks = world_ranks,
                               .run = run,
                               .start = start,
                               .await = await,
                               .exchange = exchange,
                               .split = split},
                     .comm = comm,
                     .background = background};
    g->slot_bytes = rs_round_up(rs_divide_up(INBOX_BYTES, size), 4 * RS_KIB);
    RS_NEW(g->requests, 2 * (size_t)size, arena, err);
    RS_NEW(g->peers, 2 * (size_t)size, arena, err);
    if (size > 1)
        RS_NEW(g->inbox, size * g->slot_bytes, arena, err);
    *out = &g->group;
    return RS_OK;
}

static rs_status split(rs_group **out, rs_group *parent, const char *name, int color,
                       rs_arena *arena, rs_error *err) {
    const mpi_group *g = (mpi_group *)parent;
    MPI_Comm comm;
    MPI_Comm_split(g->comm, color, parent->rank, &comm);
    RS_TRY(rs_agree(parent, wrap(out, comm, name, g->background, arena, err), err));
    rs_group *group = *out;
    /* The group's first collective. */
    int *world_ranks = (int *)group->world_ranks;
    MPI_Comm_rank(MPI_COMM_WORLD, &world_ranks[group->rank]);
    rs_communicate(group, RS_ALL_GATHER, rs_dense(world_ranks, RS_U8, group->size, sizeof(int)), 0);
    return RS_OK;
}

static void leave(void *unused) {
    (void)unused;
    MPI_Finalize();
}

rs_status rs_mpi_join(rs_world *out, rs_arena *arena, rs_error *err) {
    int provided;
    double begin = rs_seconds();
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    RS_TRY(rs_arena_defer(arena, leave, NULL, err));
    if (provided < MPI_THREAD_MULTIPLE)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "this MPI lacks MPI_THREAD_MULTIPLE, which background saves need");
    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &out->ranks_on_host);
    MPI_Comm_rank(host, &out->rank_on_host);
    MPI_Comm_free(&host);
    rs_background *background;
    RS_TRY(rs_background_new(&background, arena, err));
    RS_TRY(wrap(&out->group, MPI_COMM_WORLD, "world", background, arena, err));
    for (int rank = 0; rank < out->group->size; rank++)
        ((int *)out->group->world_ranks)[rank] = rank;
    out->group->connect_begin = begin;
    out->group->connect_end = rs_seconds();
    return RS_OK;
}
