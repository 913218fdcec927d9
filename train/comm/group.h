/* Groups of ranks, and their collectives. A group of one rank needs no library, and does nothing.
 *
 * Every member makes the same calls in the same order, from one thread. Buffers are dense, and are
 * changed in place. A failure of the transport ends all ranks; any other goes through rs_agree. */
#ifndef RS_TRAIN_COMM_GROUP_H
#define RS_TRAIN_COMM_GROUP_H

#include "device/device.h"

typedef enum rs_collective {
    RS_ALL_REDUCE,     /* everyone gets the sum */
    RS_REDUCE,         /* the root gets the sum */
    RS_REDUCE_SCATTER, /* rank r gets the sum of the r-th of equal parts */
    RS_BROADCAST,      /* everyone gets the root's buffer */
    RS_ALL_GATHER,     /* everyone gets the r-th of equal parts from rank r */
} rs_collective;

typedef struct rs_group rs_group;

/* A transport that needs state has the group as the first member of a larger struct. */
struct rs_group {
    const char *name;
    int rank;
    int size;
    /* Sums are of bf16, fp32 or fp64. `root` counts for RS_REDUCE and RS_BROADCAST. */
    void (*run)(rs_group *, rs_collective, rs_matrix buffer, int root);
    /* A group of the members that give the same colour, in their present order. */
    rs_status (*split)(rs_group **out, rs_group *, const char *name, int colour, rs_arena *,
                       rs_error *);
};

static inline void rs_communicate(rs_group *group, rs_collective kind, rs_matrix buffer, int root) {
    if (group->size > 1 && buffer.rows * buffer.cols > 0)
        group->run(group, kind, buffer, root);
}

static inline void rs_all_reduce(rs_group *group, rs_matrix buffer) {
    rs_communicate(group, RS_ALL_REDUCE, buffer, 0);
}

static inline void rs_broadcast_bytes(rs_group *group, void *bytes, uint64_t size, int root) {
    rs_communicate(group, RS_BROADCAST, rs_dense(bytes, RS_U8, 1, size), root);
}

/* The group of this process alone. */
rs_group *rs_group_alone(void);

/* How many members give true. */
int rs_count_members(rs_group *group, bool condition);
/* Takes each member's own outcome. If any failed, all return the error of one that did. */
rs_status rs_agree(rs_group *group, rs_status status, rs_error *err);
/* The same for work that the first member did for all: only its outcome counts. */
rs_status rs_follow_first(rs_group *group, rs_status status, rs_error *err);

#endif
