/* A thread that runs collectives on host memory while its rank computes. MPI's own non-blocking
 * calls would make no progress meanwhile. */
#ifndef RS_TRAIN_COMM_BACKGROUND_H
#define RS_TRAIN_COMM_BACKGROUND_H

#include "comm/group.h"

typedef struct rs_background rs_background;

/* The thread starts with the first collective, and ends when the arena is freed. */
rs_status rs_background_new(rs_background **out, rs_arena *arena, rs_error *err);
/* Has the thread call the group's `run`, after all that it was given before. */
void rs_background_start(rs_background *background, rs_group *group, rs_collective kind,
                         rs_matrix buffer, int root);
void rs_background_await(rs_background *background);

#endif
