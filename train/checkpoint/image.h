/* What one rank owns, as rectangles of logical tensors in host memory: the side of a save or a load
 * that is not a file. */
#ifndef RS_TRAIN_CHECKPOINT_IMAGE_H
#define RS_TRAIN_CHECKPOINT_IMAGE_H

#include "engine/pass.h"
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
void rs_image_take(const rs_image *image);
void rs_image_upload(const rs_image *image);

/* Adds the rectangles that this rank owns of a tensor, as copies of `task` for each. */
rs_status rs_image_add_tasks(rs_tasks *tasks, const rs_tensor *tensor, rs_task task,
                             rs_arena *arena, rs_error *err);
/* Where part of such a rectangle lies on the host. */
rs_matrix rs_image_part(const rs_image *image, size_t param, int slot, rs_rect rect);

#endif
