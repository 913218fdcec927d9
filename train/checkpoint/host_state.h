/* The weights and optimizer state that one rank owns, in host memory for a save or a load. */
#ifndef RS_TRAIN_CHECKPOINT_HOST_STATE_H
#define RS_TRAIN_CHECKPOINT_HOST_STATE_H

#include "reshard.h"
#include "state.h"

#define RS_TRAINED_SLOTS (RS_MOMENT2 + 1)

typedef struct rs_host_state {
    const rs_state *state;
    const rs_model *model;
    /* (tensors, RS_TRAINED_SLOTS), each (1, owned elements), or empty for an absent slot. */
    rs_matrix *on_device;
    rs_matrix *on_host; /* the same memory, unless it is staged */
    uint64_t staged_bytes;
    bool is_locked;
} rs_host_state;

/* With `is_staged`, and always for a GPU, the host side is a copy in pinned memory. Otherwise it is
 * the state's own memory. */
rs_status rs_host_state_init(rs_host_state *host, const rs_state *state, const rs_model *model,
                             bool is_staged, rs_arena *arena, rs_error *err);
/* Copies from the device, whose operations may meanwhile read the state but not change it. */
rs_status rs_host_state_download(const rs_host_state *host, rs_error *err);
void rs_host_state_upload(const rs_host_state *host);

/* A group's ranks, as the library wants them. */
rs_job rs_job_of(rs_group *group);

typedef RS_ARRAY(rs_local_shard) rs_local_shards;

/* Appends a shard on the host side for each slot of each of this rank's tensors. */
rs_status rs_host_state_declare(rs_local_shards *out, const rs_host_state *host, rs_arena *arena,
                                rs_error *err);

#endif
