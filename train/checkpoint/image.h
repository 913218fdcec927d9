/* What one rank owns, on its device and in host memory. */
#ifndef RS_TRAIN_CHECKPOINT_IMAGE_H
#define RS_TRAIN_CHECKPOINT_IMAGE_H

#include "engine/holding.h"
#include "state.h"

#define RS_TRAINED_SLOTS (RS_MOMENT2 + 1)

typedef struct rs_image {
    const rs_state *state;
    const rs_model *model;
    /* (tensors, RS_TRAINED_SLOTS), each (1, owned elements), or empty for an absent slot. */
    rs_matrix *on_device;
    rs_matrix *on_host; /* the same memory, unless it is staged */
    uint64_t staged_bytes;
    bool is_locked;
} rs_image;

/* A staged image is a copy in pinned memory. One of a device other than the host always is. */
rs_status rs_image_init(rs_image *image, const rs_state *state, const rs_model *model,
                        bool is_staged, rs_arena *arena, rs_error *err);
/* From the device, which may meanwhile read the state but not change it. */
rs_status rs_image_take(const rs_image *image, rs_error *err);
void rs_image_upload(const rs_image *image);

/* The side on the host, for a save or a load. */
rs_status rs_image_holding(rs_holding *out, const rs_image *image, rs_arena *arena, rs_error *err);

#endif
