/* A loop whose steps mostly wait, for a disk or a network, run on several threads. */
#ifndef RS_BASE_PARALLEL_H
#define RS_BASE_PARALLEL_H

#include "base/error.h"

typedef rs_status rs_parallel_step(void *state, size_t index, rs_error *err);

/* Calls `step` for each index below `count`, on at most `threads` threads, the caller's among them.
 * No step begins after one has failed, and the failure with the lowest index is reported. */
rs_status rs_parallel(size_t count, size_t threads, rs_parallel_step *step, void *state,
                      rs_error *err);

#endif
