/* Collectives among a job's ranks, all built on the one `sum` that the job gives. */
#ifndef RS_API_JOB_H
#define RS_API_JOB_H

#include "engine/process_group.h"
#include "reshard.h"

typedef struct rs_peers {
    rs_job job;
    size_t most_words; /* in one call of `sum`; 0 for a default */
    bool are_lost;     /* `sum` has failed. It is not called again, and rs_peers_agree fails */
} rs_peers;

/* Refuses a rank that the job does not have, and several ranks without a `sum`. */
rs_status rs_job_check(const rs_job *job, rs_error *err);

void rs_peers_sum(rs_peers *peers, uint64_t *values, size_t count);
void rs_peers_broadcast(rs_peers *peers, void *bytes, uint64_t size, int root);
/* Takes each rank's own outcome. If any failed, all return the error of the lowest that did. */
rs_status rs_peers_agree(rs_peers *peers, rs_status own, rs_error *err);

typedef RS_ARRAY(uint64_t) rs_words;

/* Gives the words of each rank, as (ranks) arrays. Fails on all ranks or on none. */
rs_status rs_peers_gather(rs_words **out, rs_peers *peers, rs_words own, rs_arena *arena,
                          rs_error *err);

/* The same ranks for the executor. The caller sets `writers`. */
rs_process_group rs_peers_group(rs_peers *peers);

#endif
