/* Groups of ranks, and what they send to each other. A group of one rank needs no library, and does
 * nothing.
 *
 * Every member makes the same collective calls in the same order, from one thread. Buffers are
 * dense, and are changed in place. On a group that carries device memory, a call takes its place
 * among the device's operations, and may return before it is done. A failure of the transport ends
 * all ranks; any other goes through rs_agree. */
#ifndef RS_TRAIN_COMM_GROUP_H
#define RS_TRAIN_COMM_GROUP_H

#include "device/device.h"

typedef enum rs_collective {
    RS_ALL_REDUCE,     /* everyone gets the sum */
    RS_REDUCE,         /* the root gets the sum */
    RS_REDUCE_SCATTER, /* rank r gets the sum of the r-th of equal parts */
    RS_BROADCAST,      /* everyone gets the root's buffer */
    RS_ALL_GATHER,     /* everyone gets the r-th of equal parts from rank r */
    RS_COLLECTIVES,
} rs_collective;

extern const char *const rs_collective_names[RS_COLLECTIVES];

/* One end of a message. There are no tags: the n-th send to a peer meets its n-th receive from this
 * rank, which has as many bytes. A send may last until then. Empty ones are skipped. */
typedef struct rs_transfer {
    bool is_send;
    int peer;
    rs_matrix buffer;
} rs_transfer;

typedef struct rs_group rs_group;

/* The timeout and the profiler's hook for a rank's collectives. Groups inherit their parent's. */
typedef struct rs_watch {
    double timeout; /* the seconds after which a wait calls rs_abort_on_timeout; 0 for no limit */
    /* If not NULL, is told when each started collective ran, by rs_seconds. Thread-safe. */
    void (*ran)(void *listener, const rs_group *, rs_collective, uint64_t bytes, double begin,
                double end);
    void *listener;
} rs_watch;

/* A transport that needs state has the group as the first member of a larger struct. */
struct rs_group {
    const char *name;
    int rank;
    int size;
    const int *world_ranks; /* (size) */

    /* Sums are of bf16, fp32, fp64 or wrapping int64, and their bits do not depend on the kind of
     * collective or on an element's place: copies of a weight in different buckets must stay equal.
     * `root` counts for RS_REDUCE and RS_BROADCAST. */
    void (*run)(rs_group *, rs_collective, rs_matrix buffer, int root);
    /* The same beside the device's later operations, and after its earlier ones. All that a rank
     * starts, on any of its groups, runs in that order. Until `await`, the group gets no other kind
     * of call, and the buffer is not touched. */
    void (*start)(rs_group *, rs_collective, rs_matrix buffer, int root);
    /* The device's later operations come after all that was started on this group. */
    void (*await)(rs_group *);
    /* At most max(4, 2 * size) transfers. Batched ones proceed together, and may include a rank's
     * own; others go one after the other. */
    void (*exchange)(rs_group *, const rs_transfer *, size_t count, bool is_batched);
    /* For host memory only: a group of the members that give the same color, in their present
     * order. It has been through a first collective, so its connections exist. */
    rs_status (*split)(rs_group **out, rs_group *, const char *name, int color, rs_arena *,
                       rs_error *);

    /* If not NULL, is called by rs_abort_job once it has printed, to stop what is under way. */
    void (*abort)(const rs_group *);
    /* If not NULL, the same group with faster sums, whose bits may depend on an element's place and
     * on the ranks' links. What is started on either is awaited on either. */
    rs_group *unordered;

    /* Set by rs_group_split. */
    rs_watch *watch;        /* may be NULL */
    rs_transfer *transfers; /* (2 * size), for rs_all_to_all */

    /* By rs_seconds: from its creation through its first collective. */
    double connect_begin;
    double connect_end;
};

/* The group of this process alone. */
rs_group *rs_group_alone(void);
rs_status rs_group_split(rs_group **out, rs_group *parent, const char *name, int color,
                         rs_arena *arena, rs_error *err);

static inline uint64_t rs_buffer_bytes(rs_matrix buffer) {
    return buffer.rows * buffer.cols * rs_dtype_size(buffer.dtype);
}

static inline void rs_communicate(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    if (group->size > 1 && buffer.rows * buffer.cols > 0)
        group->run(group, kind, buffer, root);
}

static inline void rs_start_collective(rs_group *group, rs_collective kind, rs_matrix buffer,
                                       int root) {
    if (group->size > 1 && buffer.rows * buffer.cols > 0)
        group->start(group, kind, buffer, root);
}

static inline void rs_await_collectives(rs_group *group) {
    if (group->size > 1)
        group->await(group);
}

static inline void rs_all_reduce(rs_group *group, rs_matrix buffer) {
    rs_communicate(group, RS_ALL_REDUCE, buffer, 0);
}

static inline void rs_broadcast_bytes(rs_group *group, void *bytes, uint64_t size, int root) {
    rs_communicate(group, RS_BROADCAST, rs_dense(bytes, RS_U8, 1, size), root);
}

/* Sends each member its run of the rows of `sent`, and fills `received` with the members' runs, in
 * rank order. The counts (size) are on the host; NULL means equal runs. Not for a group of one. */
void rs_all_to_all(rs_group *group, rs_matrix received, const uint64_t *received_rows,
                   rs_matrix sent, const uint64_t *sent_rows);

/* For a fault that the ranks cannot agree on: prints it, and exits with status 2, at which the
 * launcher ends the other ranks. */
_Noreturn void rs_abort_job(const rs_group *group, const char *format, ...) RS_PRINTF(2);
/* The same when a wait exceeds the timeout. `peer` is a member, or -1 if it is not known. */
_Noreturn void rs_abort_on_timeout(const rs_group *group, const char *operation, int peer);

/* These three take a group that carries host memory. */

/* How many members give true. */
int rs_count_members(rs_group *group, bool condition);
/* Takes each member's own outcome. If any failed, all return the error of one that did. */
rs_status rs_agree(rs_group *group, rs_status status, rs_error *err);
/* For work that only the first member did: all return its status and error. */
rs_status rs_broadcast_status(rs_group *group, rs_status status, rs_error *err);

#endif
