/* For a one-file format that stores tensors as coded chunks, whose sizes and places are not known
 * beforehand. Its plan_files sets the metadata's grains, and gives each slot one extent whose
 * offset means what the encoder likes. The executor has chunks coded on all threads, has them
 * placed in the order of their tiles, and writes them. Without compression their places must not
 * depend on that order, as tiles then shrink to fit the memory. */
#ifndef RS_CHECKPOINT_ENCODER_H
#define RS_CHECKPOINT_ENCODER_H

#include "checkpoint/plan.h"

/* One cell of a parameter's grid, in one slot. */
typedef struct rs_chunk {
    const rs_stored_box *stored_box;
    rs_rect rect;     /* less than a grain at the parameter's edges */
    rs_matrix values; /* (rect.rows, rect.cols), still to be cast */
    char *bytes;      /* room for rs_chunk_room */
    uint64_t size;    /* set by encode */
    uint64_t offset;  /* in the file; set by place */
} rs_chunk;

/* The most that coding may make of so many bytes. */
static inline uint64_t rs_chunk_room(uint64_t bytes) {
    return rs_round_up(bytes + bytes / 512 + 64, 64);
}

typedef struct rs_encoder {
    /* Creates the file, first in metadata.files. The arena is freed on success and on failure. */
    rs_status (*begin)(rs_plan *target, rs_disk *disk, const char *path, rs_arena *arena,
                       rs_error *err);
    /* Thread-safe. */
    rs_status (*encode)(const rs_plan *target, rs_chunk *chunks, size_t count, rs_error *err);
    /* Leaves the chunks in the file's order. May write one itself, and then sets its size to 0. */
    rs_status (*place)(const rs_plan *target, rs_chunk *chunks, size_t count, rs_error *err);
    /* Writes all that remains, and sets the file's size. */
    rs_status (*finish)(rs_plan *target, rs_error *err);
} rs_encoder;

#endif
