/* DTensors as torch.save pickles them: one rank's part, with the whole shape and the device mesh.
 * FSDP's meshes are supported: (sharding), and (replicas, sharding) for HSDP. */
#ifndef RS_PYTORCH_DTENSOR_H
#define RS_PYTORCH_DTENSOR_H

#include "container/torch_save.h"

typedef struct rs_dtensor {
    rs_torch_tensor local;
    rs_shape shape;
    int axis;          /* that is cut, or -1 if every rank has all of it */
    int sharding;      /* the size of the mesh's last dimension; 0 for a plain tensor */
    const rs_py *mesh; /* NULL for a plain tensor */
    uint64_t origin[RS_MAX_DIMS];
} rs_dtensor;

/* The part of `size` that a rank has, as torch.chunk cuts it. Late ranks may have none. */
static inline rs_gap rs_torch_chunk(uint64_t size, int ranks, int rank) {
    uint64_t each = rs_divide_up(size, ranks);
    uint64_t begin = rs_min(each * rank, size);
    return (rs_gap){.offset = begin, .size = rs_min(each, size - begin)};
}

/* Describes a DTensor or a plain tensor that `rank` of `ranks` saved. `what` names it in errors. */
rs_status rs_dtensor_of(rs_dtensor *out, const rs_torch_archive *archive, const rs_py *value,
                        int rank, int ranks, const char *what, rs_error *err);
/* A mesh's attributes differ between releases of PyTorch. This records a job's, as members of an
 * open object, for a writer to follow. */
rs_status rs_mesh_to_json(rs_json_writer *json, const rs_py *mesh, rs_arena *scratch,
                          rs_error *err);

/* The mesh of one file. */
typedef struct rs_mesh {
    const json_object *job; /* the object that rs_mesh_to_json wrote into */
    int replicas;
    int sharding;
    int rank;
    bool is_written;
} rs_mesh;

/* Whether loading the mesh makes its process groups, and so needs all ranks of the job. */
bool rs_mesh_is_made_on_load(const rs_mesh *mesh);
/* The brackets around the local tensor of a DTensor that is cut on its first axis. The pickle must
 * have no copied values, as the mesh takes the first place in its memo. */
void rs_dtensor_begin(rs_text *pickle, rs_dtype dtype, const rs_shape *shape);
rs_status rs_dtensor_end(rs_text *pickle, rs_mesh *mesh, rs_dtype dtype, const rs_shape *shape,
                         rs_error *err);

#endif
