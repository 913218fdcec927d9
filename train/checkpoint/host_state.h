/* What one rank owns, on its device and in host memory. */
#ifndef RS_TRAIN_CHECKPOINT_HOST_STATE_H
#define RS_TRAIN_CHECKPOINT_HOST_STATE_H

#include "engine/local_state.h"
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

/* A staged image is a copy in pinned memory. One of a device other than the host always is. */
rs_status rs_host_state_init(rs_host_state *host, const rs_state *state, const rs_model *model,
                             bool is_staged, rs_arena *arena, rs_error *err);
/* From the device, which may meanwhile read the state but not change it. */
rs_status rs_host_state_download(const rs_host_state *host, rs_error *err);
void rs_host_state_upload(const rs_host_state *host);

/* The side on the host, for a save or a load. */
rs_status rs_host_state_shards(rs_local_state *out, const rs_host_state *host, rs_arena *arena,
                               rs_error *err);

#endif
