/* One rank's part of a training state, as the public API offers it to other engines. */
#ifndef RS_API_SNAPSHOT_H
#define RS_API_SNAPSHOT_H

#include "command.h"
#include "engine/local_state.h"

#include <pthread.h>
#include <stdatomic.h>

/* A save, from rs_snapshot_save until rs_snapshot_wait. Its thread has it until it has ended. */
typedef struct rs_saving {
    bool is_under_way;
    bool has_thread;
    atomic_bool has_ended;
    bool has_lost_peers; /* the job's `sum` failed */
    pthread_t thread;
    rs_arena arena;
    rs_metadata source;
    const char *destination;
    rs_status status;
    rs_error failure;
} rs_saving;

struct rs_snapshot {
    rs_arena arena;
    const rs_io *io;
    rs_resources resources;
    bool replaces;
    rs_names drops; /* the state that a load may leave behind */
    rs_job job;
    int writers;       /* the ranks after these are replicas */
    rs_metadata whole; /* the model and layout of all ranks; it has no files */
    rs_local_state local;
    RS_ARRAY(rs_part) parts;
    rs_saving saving;
};

rs_status rs_snapshot_check_idle(const rs_snapshot *snapshot, rs_error *err);

#endif
