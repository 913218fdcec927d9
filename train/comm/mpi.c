/* Groups over MPI, for host memory.
 *
 * Sums are not MPI's, which has none for bf16, and whose order depends on the root, the size and an
 * element's place. Here the owner of an element receives every term, and adds them in rank order:
 * so the bits do not depend on the sharding strategy or on the buckets. */
#include "base/size.h"
#include "clock.h"
#include "comm/world.h"

#include <mpi.h>
#include <sched.h>
#include <string.h>

#define INBOX_BYTES (2 * RS_MIB) /* for the terms of all ranks */
#define SMALL_SUM_BYTES (32 * RS_KIB)
#define MESSAGE_BYTES (64 * RS_MIB) /* MPI counts in ints */

typedef struct mpi_group {
    rs_group group;
    MPI_Comm comm;
    MPI_Request *requests; /* (2 * size) */
    char *inbox;           /* (size, slot_bytes) */
    uint64_t slot_bytes;
} mpi_group;

/* MPI's own waits spin, and would take the core from a rank or a writer that has work. */
static void wait_for(mpi_group *g, int request_count) {
    double start = rs_seconds();
    for (;;) {
        int done;
        MPI_Testall(request_count, g->requests, &done, MPI_STATUSES_IGNORE);
        if (done)
            return;
        double waited = rs_seconds() - start;
        long nap = waited < 0.016 ? (long)(waited * 1e9 / 16) : 1000000;
        if (waited < 0.001)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
    }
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
        float floats[BLOCK];
    } sums;
    rs_dtype sum_dtype = mine.dtype == RS_F64 ? RS_F64 : RS_F32;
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
static rs_matrix owed(const mpi_group *g, rs_collective kind, rs_matrix flat, int root, int rank,
                      uint64_t first, uint64_t limit) {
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
        rs_matrix mine = owed(g, kind, flat, root, g->group.rank, first, limit);
        int posted = 0;
        for (int distance = 1; distance < g->group.size; distance++) {
            int peer = (g->group.rank + distance) % g->group.size;
            rs_matrix theirs = owed(g, kind, flat, root, peer, first, limit);
            if (mine.cols > 0)
                MPI_Irecv(g->inbox + peer * g->slot_bytes, (int)(mine.cols * size), MPI_BYTE, peer,
                          0, g->comm, &g->requests[posted++]);
            if (theirs.cols > 0)
                MPI_Isend(theirs.data, (int)(theirs.cols * size), MPI_BYTE, peer, 0, g->comm,
                          &g->requests[posted++]);
        }
        wait_for(g, posted);
        add_inbox(g, mine);
    }
}

static void broadcast(mpi_group *g, char *bytes, uint64_t size, int root) {
    for (uint64_t at = 0; at < size; at += MESSAGE_BYTES) {
        MPI_Ibcast(bytes + at, (int)rs_min(MESSAGE_BYTES, size - at), MPI_BYTE, root, g->comm,
                   g->requests);
        wait_for(g, 1);
    }
}

static void all_gather(mpi_group *g, char *bytes, uint64_t size) {
    uint64_t part = size / g->group.size;
    for (uint64_t at = 0; at < part; at += MESSAGE_BYTES) {
        MPI_Datatype message;
        MPI_Datatype spaced; /* one rank's message lies a part after the previous rank's */
        MPI_Type_contiguous((int)rs_min(MESSAGE_BYTES, part - at), MPI_BYTE, &message);
        MPI_Type_create_resized(message, 0, (MPI_Aint)part, &spaced);
        MPI_Type_commit(&spaced);
        MPI_Iallgather(MPI_IN_PLACE, 1, spaced, bytes + at, 1, spaced, g->comm, g->requests);
        wait_for(g, 1);
        MPI_Type_free(&spaced);
        MPI_Type_free(&message);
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
    if (kind == RS_ALL_REDUCE)
        all_reduce(g, flat);
    else if (kind == RS_BROADCAST)
        broadcast(g, flat.data, flat.cols * rs_dtype_size(flat.dtype), root);
    else if (kind == RS_ALL_GATHER)
        all_gather(g, flat.data, flat.cols * rs_dtype_size(flat.dtype));
    else
        sum(g, kind, flat, root);
}

static rs_status split(rs_group **out, rs_group *parent, const char *name, int colour,
                       rs_arena *arena, rs_error *err);

/* Communicators are few, and last until MPI is left. */
static rs_status wrap(rs_group **out, MPI_Comm comm, const char *name, rs_arena *arena,
                      rs_error *err) {
    mpi_group *g;
    RS_NEW(g, 1, arena, err);
    *g = (mpi_group){.group = {.name = name, .run = run, .split = split}, .comm = comm};
    MPI_Comm_rank(comm, &g->group.rank);
    MPI_Comm_size(comm, &g->group.size);
    g->slot_bytes = rs_round_up(rs_divide_up(INBOX_BYTES, g->group.size), 4 * RS_KIB);
    RS_NEW(g->requests, 2 * (size_t)g->group.size, arena, err);
    if (g->group.size > 1)
        RS_NEW(g->inbox, g->group.size * g->slot_bytes, arena, err);
    *out = &g->group;
    return RS_OK;
}

static rs_status split(rs_group **out, rs_group *parent, const char *name, int colour,
                       rs_arena *arena, rs_error *err) {
    MPI_Comm comm;
    MPI_Comm_split(((mpi_group *)parent)->comm, colour, parent->rank, &comm);
    return rs_agree(parent, wrap(out, comm, name, arena, err), err);
}

static void leave(void *unused) {
    (void)unused;
    MPI_Finalize();
}

rs_status rs_mpi_join(rs_world *out, rs_arena *arena, rs_error *err) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    RS_TRY(rs_arena_defer(arena, leave, NULL, err));
    if (provided < MPI_THREAD_MULTIPLE)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "this MPI lacks MPI_THREAD_MULTIPLE, which background saves need");
    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &out->ranks_on_host);
    MPI_Comm_free(&host);
    return wrap(&out->group, MPI_COMM_WORLD, "world", arena, err);
}
