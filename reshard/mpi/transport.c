/* A remote write is three messages: a header, which any server thread of the file's writer takes;
 * the bytes; and the outcome. The last two carry the header's tag, which keeps threads apart. */
#include "transport.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define SERVERS 4
#define TAGS 32767 /* all that MPI promises; far more than a rank has writes under way */
#define MESSAGE_BYTES (64 * RS_MIB) /* MPI counts in ints */
#define SHORTEST_SLEEP 20000L       /* nanoseconds */
#define LONGEST_SLEEP 1000000L

typedef struct write_header {
    rs_file_runs runs;
    int64_t tag;
} write_header;

#define STOP (-1) /* as a header's tag: the sender has failed */

typedef struct server {
    pthread_t thread;
    char *buffer; /* a page, and RS_MAX_RUNS_SPAN */
} server;

typedef struct mpi_transport {
    rs_transport transport;
    MPI_Comm headers;
    MPI_Comm bytes;
    MPI_Comm outcomes;
    bool has_agreed_on_failure;
    size_t page;
    const rs_metadata *target;
    server servers[SERVERS];
    int server_count;
    atomic_bool is_open;
    atomic_bool must_stop;
    atomic_uint writes_sent;
} mpi_transport;

static mpi_transport self;

/* MPI's own waits spin, and would take the cores from the threads that have work. */
static void back_off(long *nanoseconds) {
    nanosleep(&(struct timespec){.tv_nsec = *nanoseconds}, NULL);
    *nanoseconds = (long)rs_min(*nanoseconds + *nanoseconds / 4, LONGEST_SLEEP);
}

static void wait_for(MPI_Request *request) {
    int is_done;
    long length = SHORTEST_SLEEP;
    for (MPI_Test(request, &is_done, MPI_STATUS_IGNORE); !is_done;
         MPI_Test(request, &is_done, MPI_STATUS_IGNORE))
        back_off(&length);
}

/* Synchronous: once all have closed, no message is on its way. */
static void send_bytes(const void *bytes, uint64_t size, int rank, int tag, MPI_Comm comm) {
    MPI_Request request;
    MPI_Issend(bytes, (int)size, MPI_BYTE, rank, tag, comm, &request);
    wait_for(&request);
}

static void receive_bytes(void *bytes, uint64_t size, int rank, int tag, MPI_Comm comm) {
    MPI_Request request;
    MPI_Irecv(bytes, (int)size, MPI_BYTE, rank, tag, comm, &request);
    wait_for(&request);
}

/* ---- The process group. ---- */

static void broadcast(void *state, void *bytes, uint64_t size, int root) {
    (void)state;
    for (uint64_t at = 0; at < size; at += MESSAGE_BYTES) {
        MPI_Request request;
        MPI_Ibcast((char *)bytes + at, (int)rs_min(size - at, MESSAGE_BYTES), MPI_BYTE, root,
                   MPI_COMM_WORLD, &request);
        wait_for(&request);
    }
}

/* The first real failure counts, before any cancelling that it caused. After one failure the
 * ranks return by different paths, so later calls do not communicate. */
static rs_status agree(void *state, rs_status own, rs_error *err) {
    mpi_transport *mpi = state;
    int size = mpi->transport.size;
    if (mpi->has_agreed_on_failure)
        return own;
    /* The lowest wins: failed ranks, then cancelled ones, then the rest, each in rank order. */
    int priority = mpi->transport.group.rank + (own == RS_OK           ? 2 * size
                                                : own == RS_ECANCELLED ? size
                                                                       : 0);
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &priority, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD, &request);
    wait_for(&request);
    if (priority >= 2 * size)
        return RS_OK;
    mpi->has_agreed_on_failure = true;
    broadcast(mpi, err, sizeof *err, priority % size);
    return priority > 0 && priority < size ? rs_wrap(err, "rank %d", priority)
                                           : rs_error_status(err);
}

/* ---- Remote writes. ---- */

static rs_status send_runs(void *state, int rank, rs_file_runs runs, const char *bytes,
                           rs_error *err) {
    mpi_transport *mpi = state;
    int tag = (int)(mpi->writes_sent++ % TAGS);
    rs_error outcome;
    send_bytes(&(write_header){.runs = runs, .tag = tag}, sizeof(write_header), rank, 0,
               mpi->headers);
    send_bytes(bytes, rs_file_runs_span(runs), rank, tag, mpi->bytes);
    receive_bytes(&outcome, sizeof outcome, rank, tag, mpi->outcomes);
    if (outcome.status != RS_OK)
        *err = outcome;
    return outcome.status;
}

static void serve_write(const mpi_transport *mpi, const server *s, write_header header,
                        int sender) {
    char *bytes = s->buffer + header.runs.offset % mpi->page;
    rs_error outcome = {0};
    receive_bytes(bytes, rs_file_runs_span(header.runs), sender, (int)header.tag, mpi->bytes);
    outcome.status = rs_write_runs(NULL, mpi->target, header.runs, bytes, &outcome);
    send_bytes(&outcome, sizeof outcome, sender, (int)header.tag, mpi->outcomes);
}

static void *serve(void *argument) {
    mpi_transport *mpi = &self;
    long length = SHORTEST_SLEEP;
    while (mpi->is_open) {
        int has_header;
        MPI_Message message;
        MPI_Status status;
        MPI_Improbe(MPI_ANY_SOURCE, 0, mpi->headers, &has_header, &message, &status);
        if (!has_header) {
            back_off(&length);
            continue;
        }
        write_header header;
        MPI_Mrecv(&header, sizeof header, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        if (header.tag == STOP)
            mpi->must_stop = true;
        else
            serve_write(mpi, argument, header, status.MPI_SOURCE);
        length = SHORTEST_SLEEP;
    }
    return NULL;
}

static void stop_servers(mpi_transport *mpi) {
    mpi->is_open = false;
    for (; mpi->server_count > 0; mpi->server_count--) {
        pthread_join(mpi->servers[mpi->server_count - 1].thread, NULL);
        free(mpi->servers[mpi->server_count - 1].buffer);
    }
}

static rs_status open_transport(void *state, const rs_metadata *target, rs_error *err) {
    mpi_transport *mpi = state;
    mpi->target = target;
    mpi->is_open = true;
    for (; mpi->server_count < SERVERS; mpi->server_count++) {
        server *s = &mpi->servers[mpi->server_count];
        s->buffer = aligned_alloc(mpi->page, mpi->page + rs_round_up(RS_MAX_RUNS_SPAN, mpi->page));
        if (!s->buffer || pthread_create(&s->thread, NULL, serve, s) != 0) {
            free(s->buffer);
            return rs_fail(err, RS_ENOMEM, "out of memory for the threads that write for others");
        }
    }
    return RS_OK;
}

static void wait_for_all(void) {
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    wait_for(&request);
}

/* A rank that was told to stop need not tell the others. */
static void close_transport(void *state, bool has_failed) {
    mpi_transport *mpi = state;
    for (int rank = 0; has_failed && !mpi->must_stop && rank < mpi->transport.size; rank++)
        if (rank != mpi->transport.group.rank)
            send_bytes(&(write_header){.tag = STOP}, sizeof(write_header), rank, 0, mpi->headers);
    wait_for_all();
    stop_servers(mpi);
}

static bool must_stop(void *state) {
    return ((mpi_transport *)state)->must_stop;
}

rs_status rs_mpi_init(rs_transport **out, rs_error *err) {
    mpi_transport *mpi = &self;
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    if (provided < MPI_THREAD_MULTIPLE)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "this MPI lacks MPI_THREAD_MULTIPLE; use another, or reshard on one host");
    mpi->transport = (rs_transport){
        .group = {.state = mpi, .agree = agree, .broadcast = broadcast},
        .open = open_transport,
        .close = close_transport,
        .must_stop = must_stop,
        .send = send_runs,
    };
    mpi->page = sysconf(_SC_PAGESIZE);
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi->transport.group.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &mpi->transport.size);
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi->headers);
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi->bytes);
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi->outcomes);
    *out = &mpi->transport;
    return RS_OK;
}

/* A launcher kills all ranks once one has failed, so none leaves before rank 0 has tidied up. */
void rs_mpi_finalize(void) {
    stop_servers(&self);
    wait_for_all();
    MPI_Finalize();
}
