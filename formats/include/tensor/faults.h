/* A list of what is wrong with a checkpoint, for a check that goes on after the first fault. */
#ifndef RS_TENSOR_FAULTS_H
#define RS_TENSOR_FAULTS_H

#include "base/arena.h"

#include <pthread.h>

#define RS_MOST_LISTED_FAULTS 1000

/* Thread-safe. Start with `{.lock = PTHREAD_MUTEX_INITIALIZER}`, and free the arena. */
typedef struct rs_faults {
    pthread_mutex_t lock;
    rs_arena arena;
    rs_names listed; /* each once */
    size_t unlisted; /* beyond the limit */
} rs_faults;

/* If `status` is damage and `faults` is not NULL, lists it and gives RS_OK. Else gives `status`. */
rs_status rs_tolerate(rs_faults *faults, rs_status status, rs_error *err);

/* For a step that cannot follow a fault: fails with the last one listed, if there is any. */
rs_status rs_stop_at_faults(rs_faults *faults, rs_error *err);

/* How strictly a checkpoint is read. All zeros is the strictest. */
typedef struct rs_read_policy {
    rs_faults *faults;    /* NULL makes the first fault an error */
    bool trusts_replicas; /* the first copy counts, and the others are not compared */
} rs_read_policy;

#endif
