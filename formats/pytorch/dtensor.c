#include "dtensor.h"

#include "checkpoint/file_names.h"

#define MESH_MODULE "torch.distributed.device_mesh"
#define LAYOUT_MODULE "torch.distributed._mesh_layout"
#define SPEC_MODULE "torch.distributed.tensor._dtensor_spec"
#define PLACEMENT_MODULE "torch.distributed.tensor.placement_types"

/* A mesh's attributes that depend on the ranks, in the releases from PyTorch 2.4 on. */
#define RANK_TENSORS "mesh _rank_map"
#define RANK_TUPLES "_flatten_mesh_list _flatten_rank_map"

/* ---- Reading. ---- */

static bool is_made_by(const rs_py *value, const char *name) {
    const char *callee = rs_py_callee(value);
    return callee && strchr(callee, ' ') && rs_same(strchr(callee, ' ') + 1, name);
}

/* PyTorch pickles an object's attributes, and we pickle a call of its class. */
static const rs_py *field(const rs_py *object, const char *name, size_t argument) {
    const rs_py *attribute = rs_py_get(object, name);
    return attribute || !rs_py_callee(object) ? attribute
                                              : rs_py_at(object->object.arguments, argument);
}

static const rs_py *last_of(const rs_py *sequence) {
    return rs_py_at(sequence, rs_py_length(sequence) - 1);
}

/* The size of the second of a mesh's two dimensions, or 0. */
static int64_t second_size(const rs_torch_archive *archive, const rs_py *mesh) {
    const rs_py *layout = rs_py_get(mesh, "_layout");
    const rs_py *axis = last_of(rs_py_get(layout, "axes"));
    const rs_py *size = last_of(rs_py_get(axis ? axis : layout, "shape"));
    rs_torch_tensor ranks;
    rs_error ignored;
    int64_t count = axis && !size ? 1 : 0; /* a layout leaves sizes of 1 out */
    if (mesh && mesh->kind == RS_PY_OBJECT && is_made_by(mesh->object.callable, "partial"))
        size = last_of(rs_py_at(rs_py_at(mesh->object.callable->object.state, 1), 1));
    if (rs_py_get(mesh, "mesh") &&
        rs_torch_tensor_of(&ranks, archive, rs_py_get(mesh, "mesh"), "mesh", &ignored) == RS_OK)
        return ranks.shape.ndim == 2 ? (int64_t)ranks.shape.dims[1] : 0;
    rs_py_integer(&count, size);
    return count;
}

static rs_status read_spec(rs_dtensor *t, const rs_torch_archive *archive, const rs_py *spec,
                           int ranks, rs_error *err) {
    const rs_py *placements = field(spec, "placements", 1);
    const rs_py *last = last_of(placements);
    size_t count = rs_py_length(placements);
    int64_t axis = -1;
    t->mesh = field(spec, "mesh", 0);
    int64_t sharding = count == 2 ? second_size(archive, t->mesh) : ranks;
    /* Some releases pickle a Shard's axis as its whole state. */
    if (is_made_by(last, "Shard") && !rs_py_integer(&axis, field(last, "dim", 0)) &&
        !rs_py_integer(&axis, last->object.state))
        rs_py_integer(&axis, rs_py_at(last->object.state, 0));
    if (!t->mesh || count > 2 ||
        (count == 2 && !is_made_by(rs_py_at(placements, 0), "Replicate")) ||
        (axis < 0 && !is_made_by(last, "Replicate")) || sharding < 1)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "it is placed on its mesh otherwise than FSDP and HSDP do");
    if (sharding > ranks || ranks % sharding != 0 || axis >= t->shape.ndim)
        return rs_fail(err, RS_ECORRUPT,
                       "its axis %" PRId64 " is cut among %" PRId64 " ranks, which does not fit %s "
                       "on %d ranks",
                       axis, sharding, rs_shape_label(&t->shape).text, ranks);
    t->axis = axis < 0 ? -1 : (int)axis;
    t->sharding = (int)sharding;
    return RS_OK;
}

static rs_status find_origin(rs_dtensor *t, int rank, rs_error *err) {
    rs_shape expected = t->shape;
    int64_t coordinate = rank % t->sharding;
    if (t->axis >= 0) {
        rs_gap own = rs_torch_chunk(t->shape.dims[t->axis], t->sharding, (int)coordinate);
        t->origin[t->axis] = own.offset;
        expected.dims[t->axis] = own.size;
    }
    rs_py_integer(&coordinate, last_of(rs_py_get(t->mesh, "_coordinate_on_dim")));
    if (coordinate != rank % t->sharding)
        return rs_fail(err, RS_ECORRUPT,
                       "it is part %" PRId64 ", not part %d; files were swapped or renamed",
                       coordinate, rank % t->sharding);
    if (rs_shape_elements(&expected) == 0 && rs_shape_elements(&t->local.shape) == 0)
        t->local.shape = expected;
    if (rs_shape_equal(&expected, &t->local.shape))
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT, "it has shape %s, but rank %d's part of %s is %s",
                   rs_shape_label(&t->local.shape).text, rank, rs_shape_label(&t->shape).text,
                   rs_shape_label(&expected).text);
}

/* The call is _rebuild_from_type_v2(function, class, (class, dtype, shape, ...), state). */
rs_status rs_dtensor_of(rs_dtensor *out, const rs_torch_archive *archive, const rs_py *value,
                        int rank, int ranks, const char *what, rs_error *err) {
    const rs_py *arguments =
        is_made_by(value, "_rebuild_from_type_v2") ? value->object.arguments : NULL;
    const rs_py *state = rs_py_at(arguments, 3);
    state = state && state->kind == RS_PY_TUPLE ? last_of(state) : state;
    const rs_py *local = rs_py_get(state, "_local_tensor");
    *out = (rs_dtensor){.axis = -1};
    RS_TRY(rs_torch_tensor_of(&out->local, archive, local ? local : value, what, err));
    out->shape = out->local.shape;
    if (!local)
        return RS_OK;
    if (!rs_py_shape(&out->shape, rs_py_at(rs_py_at(arguments, 2), 2)))
        return rs_fail(err, RS_ECORRUPT, "%s: '%s' has no whole shape", archive->file->path, what);
    if (read_spec(out, archive, rs_py_get(state, "_spec"), ranks, err) != RS_OK ||
        find_origin(out, rank, err) != RS_OK)
        return rs_wrap(err, "%s: '%s'", archive->file->path, what);
    return RS_OK;
}

/* Only a mesh of one dimension and of plain data can be followed. */
rs_status rs_mesh_to_json(rs_json_writer *json, const rs_py *mesh, rs_arena *scratch,
                          rs_error *err) {
    const rs_py *state = mesh->kind == RS_PY_OBJECT ? mesh->object.state : NULL;
    const rs_py *layout = rs_py_get(mesh, "_layout");
    const rs_py *device =
        rs_py_get(state, rs_py_get(state, "device_type") ? "device_type" : "_device_type");
    if (!state && mesh->kind == RS_PY_OBJECT && is_made_by(mesh->object.callable, "partial"))
        device = rs_py_at(rs_py_at(mesh->object.callable->object.state, 1), 0);
    if (rs_py_string(device))
        rs_json_put_string(json, "device", rs_py_string(device));
    bool has_axes = rs_py_get(layout, "axes") || (layout && !rs_py_get(layout, "shape") &&
                                                  rs_py_length(field(layout, "axes", 0)) == 1 &&
                                                  rs_py_callee(last_of(field(layout, "axes", 0))));
    if (rs_py_length(rs_py_get(state, "_coordinate_on_dim")) != 1)
        return RS_OK;
    rs_json_writer attributes = {.arena = scratch};
    rs_json_begin_object(&attributes, NULL);
    for (size_t i = 0; i < rs_py_length(state); i++) {
        const char *key = rs_py_string(rs_py_key_at(state, i));
        json_object *plain = NULL;
        rs_status status = key ? RS_OK : RS_EUNSUPPORTED;
        if (key && !rs_matches_any(RANK_TENSORS " " RANK_TUPLES " _layout _hash", key, 0))
            status = rs_py_to_json(&plain, rs_py_at(state, i), scratch, err);
        if (status != RS_OK)
            return status == RS_ENOMEM ? status : RS_OK;
        rs_json_put_value(&attributes, key, plain);
    }
    rs_json_end_object(&attributes);
    json_object *object;
    RS_TRY(rs_json_tree(&object, &attributes, err));
    rs_json_put_value(json, "mesh", object);
    rs_json_put_bool(json, "mesh_has_axes", has_axes);
    return RS_OK;
}

/* ---- Writing. ---- */

static void put_ranks(rs_text *pickle, int count, bool is_list) {
    (is_list ? rs_pickle_begin_list : rs_pickle_begin_tuple)(pickle);
    for (int rank = 0; rank < count; rank++)
        rs_pickle_integer(pickle, rank);
    (is_list ? rs_pickle_end_list : rs_pickle_end_tuple)(pickle);
}

static void put_layout(rs_text *pickle, const rs_mesh *mesh) {
    bool has_axes = rs_json_is_true(rs_json_get(mesh->job, "mesh_has_axes"));
    rs_pickle_begin_call(pickle, LAYOUT_MODULE, "_MeshLayout");
    if (has_axes) {
        rs_pickle_begin_tuple(pickle);
        rs_pickle_begin_call(pickle, LAYOUT_MODULE, "_FlatLayout");
    }
    rs_pickle_shape(pickle, &(rs_shape){.ndim = 1, .dims = {mesh->sharding}});
    rs_pickle_shape(pickle, &(rs_shape){.ndim = 1, .dims = {1}});
    if (has_axes) {
        rs_pickle_end_call(pickle);
        rs_pickle_end_tuple(pickle);
    }
    rs_pickle_end_call(pickle);
}

/* Up to PyTorch 2.7, each dimension has (tag, ranks, name) of its process group. */
static rs_status put_group_infos(rs_text *pickle, const rs_mesh *mesh, const json_object *old,
                                 rs_error *err) {
    const json_object *info = rs_json_get(rs_json_at(old, 0), "__tuple__");
    rs_pickle_begin_list(pickle);
    rs_pickle_begin_tuple(pickle);
    RS_TRY(rs_pickle_json(pickle, rs_json_at(info, 0), err));
    put_ranks(pickle, mesh->sharding, true);
    RS_TRY(rs_pickle_json(pickle, rs_json_at(info, 2), err));
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_list(pickle);
    return RS_OK;
}

static rs_status put_attributes(rs_text *pickle, const rs_mesh *mesh, rs_error *err) {
    rs_pickle_begin_object(pickle, MESH_MODULE, "DeviceMesh");
    RS_JSON_EACH (old, rs_json_get(mesh->job, "mesh")) {
        rs_pickle_string(pickle, old.key);
        if (rs_matches_any(RANK_TENSORS, old.key, 0)) {
            rs_pickle_begin_call(pickle, "torch", "IntTensor");
            put_ranks(pickle, mesh->sharding, true);
            rs_pickle_end_call(pickle);
        } else if (rs_matches_any(RANK_TUPLES, old.key, 0)) {
            put_ranks(pickle, mesh->sharding, false);
        } else if (rs_same(old.key, "_layout")) {
            put_layout(pickle, mesh);
        } else if (rs_same(old.key, "_rank")) {
            rs_pickle_integer(pickle, mesh->rank);
        } else if (rs_same(old.key, "_coordinate_on_dim")) {
            bool is_list = !rs_json_get(old.value, "__tuple__");
            (is_list ? rs_pickle_begin_list : rs_pickle_begin_tuple)(pickle);
            rs_pickle_integer(pickle, mesh->rank);
            (is_list ? rs_pickle_end_list : rs_pickle_end_tuple)(pickle);
        } else if (rs_same(old.key, "_dim_group_infos")) {
            RS_TRY(put_group_infos(pickle, mesh, old.value, err));
        } else {
            RS_TRY(rs_pickle_json(pickle, old.value, err));
        }
    }
    rs_pickle_end_object(pickle);
    return RS_OK;
}

/* A pickled mesh finds its process groups by their numbers. A mesh of all ranks has the default
 * group, but the numbers of HSDP's depend on all that the job made before them. */
bool rs_mesh_is_made_on_load(const rs_mesh *mesh) {
    return mesh->replicas > 1 || !rs_json_get(mesh->job, "mesh");
}

/* Pickles can pass keyword arguments only through functools.partial, whose state is (function,
 * arguments, keywords, attributes). */
static void put_mesh_call(rs_text *pickle, const rs_mesh *mesh) {
    rs_shape shape = {.ndim = 2, .dims = {mesh->replicas, mesh->sharding}};
    const char *device = rs_json_string(rs_json_get(mesh->job, "device"));
    rs_pickle_begin_call(pickle, "functools", "partial");
    rs_pickle_global(pickle, MESH_MODULE, "init_device_mesh");
    rs_pickle_end_call(pickle);
    rs_pickle_begin_tuple(pickle);
    rs_pickle_global(pickle, MESH_MODULE, "init_device_mesh");
    rs_pickle_begin_tuple(pickle);
    rs_pickle_string(pickle, device ? device : "cuda");
    rs_pickle_shape(pickle,
                    mesh->replicas > 1 ? &shape : &(rs_shape){.ndim = 1, .dims = {mesh->sharding}});
    rs_pickle_end_tuple(pickle);
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "mesh_dim_names");
    rs_pickle_begin_tuple(pickle);
    if (mesh->replicas > 1)
        rs_pickle_string(pickle, "ddp");
    rs_pickle_string(pickle, "fsdp");
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_dict(pickle);
    rs_pickle_none(pickle);
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_state(pickle);
    rs_pickle_begin_tuple(pickle);
    rs_pickle_end_call(pickle);
}

static rs_status put_mesh(rs_text *pickle, rs_mesh *mesh, rs_error *err) {
    if (!mesh->is_written && rs_mesh_is_made_on_load(mesh))
        put_mesh_call(pickle, mesh);
    else if (!mesh->is_written)
        RS_TRY(put_attributes(pickle, mesh, err));
    (mesh->is_written ? rs_pickle_recall : rs_pickle_remember)(pickle, 0);
    mesh->is_written = true;
    return RS_OK;
}

static void put_strides(rs_text *pickle, const rs_shape *shape) {
    rs_shape strides = *shape;
    uint64_t stride = 1;
    for (int axis = shape->ndim; axis-- > 0; stride *= rs_max(shape->dims[axis], 1))
        strides.dims[axis] = stride;
    rs_pickle_shape(pickle, &strides);
}

/* Like an offloaded job's, it is on the CPU whatever the mesh's device is. */
void rs_dtensor_begin(rs_text *pickle, rs_dtype dtype, const rs_shape *shape) {
    rs_pickle_begin_call(pickle, "torch._tensor", "_rebuild_from_type_v2");
    rs_pickle_global(pickle, "torch._utils", "_rebuild_wrapper_subclass");
    rs_pickle_global(pickle, "torch.distributed.tensor", "DTensor");
    rs_pickle_begin_tuple(pickle);
    rs_pickle_global(pickle, "torch.distributed.tensor", "DTensor");
    rs_torch_pickle_dtype(pickle, dtype);
    rs_pickle_shape(pickle, shape);
    put_strides(pickle, shape);
    rs_pickle_integer(pickle, 0);
    rs_pickle_begin_call(pickle, "torch.serialization", "_get_layout");
    rs_pickle_string(pickle, "torch.strided");
    rs_pickle_end_call(pickle);
    rs_pickle_begin_call(pickle, "torch", "device");
    rs_pickle_string(pickle, "cpu");
    rs_pickle_end_call(pickle);
    rs_pickle_bool(pickle, false);
    rs_pickle_end_tuple(pickle);
    rs_pickle_begin_tuple(pickle);
    rs_pickle_none(pickle);
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "_local_tensor");
}

rs_status rs_dtensor_end(rs_text *pickle, rs_mesh *mesh, rs_dtype dtype, const rs_shape *shape,
                         rs_error *err) {
    rs_pickle_string(pickle, "_spec");
    rs_pickle_begin_call(pickle, SPEC_MODULE, "DTensorSpec");
    RS_TRY(put_mesh(pickle, mesh, err));
    rs_pickle_begin_tuple(pickle);
    if (mesh->replicas > 1) {
        rs_pickle_begin_call(pickle, PLACEMENT_MODULE, "Replicate");
        rs_pickle_end_call(pickle);
    }
    rs_pickle_begin_call(pickle, PLACEMENT_MODULE, "Shard");
    rs_pickle_integer(pickle, 0);
    rs_pickle_end_call(pickle);
    rs_pickle_end_tuple(pickle);
    rs_pickle_begin_call(pickle, SPEC_MODULE, "TensorMeta");
    rs_torch_pickle_size(pickle, shape);
    put_strides(pickle, shape);
    rs_torch_pickle_dtype(pickle, dtype);
    rs_pickle_end_call(pickle);
    rs_pickle_end_call(pickle);
    rs_pickle_end_dict(pickle);
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_call(pickle);
    return RS_OK;
}
