/* One rank's part of a training state, as the public API offers it to other engines. */
#ifndef RS_API_SNAPSHOT_H
#define RS_API_SNAPSHOT_H

#include "engine/conversion.h"
#include "save.h"

/* A save, from rs_snapshot_save until rs_snapshot_wait. */
typedef struct rs_saving {
    bool is_under_way;
    rs_arena arena;
    rs_save_contents contents;
    rs_save *save; /* NULL if it could not begin, for the reason below */
    rs_status status;
    rs_error failure;
} rs_saving;

struct rs_snapshot {
    rs_arena arena;
    rs_options options; /* of its saves */
    rs_names drops;     /* the state that a load may leave behind */
    rs_job job;
    int writers;       /* the ranks after these are replicas */
    rs_metadata whole; /* the model and layout of all ranks; it has no files */
    RS_ARRAY(rs_part) parts;
    RS_ARRAY(rs_local_shard) shards; /* the same */
    rs_saving saving;
};

rs_status rs_snapshot_check_idle(const rs_snapshot *snapshot, rs_error *err);

#endif
