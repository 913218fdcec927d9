/* Finding a file's datasets, and how each is stored. */
#include "archive.h"

#define DEEPEST_GROUP 16
#define MOST_OBJECTS 4000000

/* ---- One dataset. ---- */

static rs_status find_dtype(rs_h5_dataset *d, rs_h5_call *call, hid_t dataset) {
    RS_H5_LET(stored, call, H5Dget_type(dataset));
    RS_H5_LET(type, call, H5Tcopy(stored));
    d->is_direct = H5Tget_order(type) != H5T_ORDER_BE;
    if (!d->is_direct)
        H5Tset_order(type, H5T_ORDER_LE);
    for (rs_dtype dtype = RS_NO_DTYPE + 1; dtype < RS_DTYPE_COUNT; dtype++)
        if (H5Tequal(type, call->h5->types[dtype]) > 0)
            d->array.dtype = d->coding.dtype = dtype;
    if (H5Tequal(type, call->h5->e4m3_float) > 0)
        d->array.dtype = d->coding.dtype = RS_F8_E4M3;
    if (d->array.dtype == RS_NO_DTYPE)
        return rs_fail(call->err, RS_EUNSUPPORTED, "its type is no known float, integer or bool");
    return RS_OK;
}

static rs_status make_shape(rs_shape *out, const hsize_t *dims, int ndim, rs_error *err) {
    *out = (rs_shape){0};
    for (int axis = 0; axis < ndim; axis++)
        if (!rs_shape_push(out, dims[axis]))
            return rs_fail(err, RS_EUNSUPPORTED, "it has more than %d axes, or too many elements",
                           RS_MAX_DIMS);
    return RS_OK;
}

static unsigned filter_bit(H5Z_filter_t filter) {
    if (filter == H5Z_FILTER_SHUFFLE)
        return RS_H5_SHUFFLE;
    if (filter == H5Z_FILTER_DEFLATE)
        return RS_H5_DEFLATE;
    return filter == H5Z_FILTER_FLETCHER32 ? RS_H5_FLETCHER32 : 0;
}

static rs_status find_filters(rs_h5_dataset *d, rs_h5_call *call, hid_t creation) {
    int count = H5Pget_nfilters(creation);
    RS_H5_TRY(call, count);
    for (int i = 0; i < count; i++) {
        char name[64] = "";
        unsigned value = 0;
        H5Z_filter_t filter =
            H5Pget_filter2(creation, i, NULL, &(size_t){1}, &value, sizeof name, name, NULL);
        RS_H5_TRY(call, filter);
        if (H5Zfilter_avail(filter) <= 0)
            return rs_fail(call->err, RS_EUNSUPPORTED,
                           "it needs filter %d (%s), which HDF5 lacks here; set HDF5_PLUGIN_PATH, "
                           "or write it with gzip",
                           filter, name);
        d->is_direct &= filter_bit(filter) > d->coding.filters;
        d->is_direct &= filter != H5Z_FILTER_SHUFFLE || value == rs_dtype_size(d->array.dtype);
        d->coding.filters |= filter_bit(filter);
    }
    return RS_OK;
}

/* The library would make up the values of a chunk that is absent. */
static rs_status fail_unwritten(rs_error *err) {
    return rs_fail(err, RS_ECORRUPT, "some or all of its values were never written");
}

static rs_status find_chunks(rs_h5_dataset *d, rs_h5_call *call, hid_t dataset, hid_t space,
                             hid_t creation) {
    const rs_shape *shape = &d->array.shape;
    hsize_t dims[RS_MAX_DIMS] = {0};
    rs_shape chunk;
    unsigned options = 0;
    hsize_t present = 0;
    RS_TRY(find_filters(d, call, creation));
    RS_H5_TRY(call, H5Pget_chunk(creation, shape->ndim, dims));
    RS_TRY(make_shape(&chunk, dims, shape->ndim, call->err));
    RS_H5_TRY(call, H5Pget_chunk_opts(creation, &options));
    RS_H5_TRY(call, H5Dget_num_chunks(dataset, space, &present));
    uint64_t expected = rs_shape_elements(&chunk) > 0;
    for (int axis = 0; axis < shape->ndim && expected > 0; axis++)
        expected *= rs_divide_up(shape->dims[axis], chunk.dims[axis]);
    if (present != expected || expected == 0)
        return fail_unwritten(call->err);
    d->coding.grain = rs_h5_grain(shape, &chunk);
    d->is_direct &= d->coding.grain.rows > 0 && options == 0;
    d->has_checksums = (d->coding.filters & RS_H5_FLETCHER32) && options == 0;
    return RS_OK;
}

static rs_status examine_dataset(rs_h5_dataset *d, rs_h5_call *call, hid_t dataset) {
    RS_H5_LET(creation, call, H5Dget_create_plist(dataset));
    H5D_layout_t layout = H5Pget_layout(creation);
    if (layout == H5D_VIRTUAL || H5Pget_external_count(creation) != 0)
        return rs_fail(call->err, RS_EUNSUPPORTED,
                       "its storage is external or virtual; an archive must hold its own values");
    RS_H5_LET(space, call, H5Dget_space(dataset));
    hsize_t dims[H5S_MAX_RANK];
    int ndim = H5Sget_simple_extent_dims(space, dims, NULL);
    RS_H5_TRY(call, ndim);
    RS_TRY(make_shape(&d->array.shape, dims, ndim, call->err));
    RS_TRY(find_dtype(d, call, dataset));
    if (layout == H5D_CHUNKED && rs_array_bytes(&d->array) > 0)
        return find_chunks(d, call, dataset, space, creation);
    d->is_direct = false;
    d->has_checksums = layout == H5D_COMPACT || rs_array_bytes(&d->array) == 0;
    return H5Dget_storage_size(dataset) < rs_array_bytes(&d->array) ? fail_unwritten(call->err)
                                                                    : RS_OK;
}

/* ---- All of them. ---- */

typedef struct dataset_listing {
    rs_h5_datasets *datasets;
    rs_arena *arena;
    rs_h5_call *call;
    const char *path;
    size_t objects;
    rs_status status;
} dataset_listing;

static rs_status examine(rs_h5_call *call, void *state) {
    dataset_listing *l = state;
    RS_H5_LET(object, call, H5Oopen(call->h5->id, l->path, H5P_DEFAULT));
    if (H5Iget_type(object) != H5I_DATASET)
        return RS_OK;
    rs_h5_dataset dataset = {.array.offset = l->datasets->count};
    RS_TRY(rs_arena_printf(&dataset.array.key, l->arena, call->err, "%s", l->path));
    RS_TRY(examine_dataset(&dataset, call, object));
    RS_PUSH(*l->datasets, dataset, l->arena, call->err);
    return RS_OK;
}

static rs_status follow(dataset_listing *l, H5L_type_t kind) {
    rs_error *err = l->call->err;
    int depth = 0;
    for (const char *c = l->path; *c; c++)
        depth += *c == '/';
    if (kind != H5L_TYPE_HARD)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "it is an external or soft link; an archive must hold its own values");
    if (depth > DEEPEST_GROUP || ++l->objects > MOST_OBJECTS)
        return rs_fail(err, RS_EUNSUPPORTED, "the limits are %d objects, in groups %d deep",
                       MOST_OBJECTS, DEEPEST_GROUP);
    return rs_h5_run(l->call->h5, examine, l, err);
}

static herr_t visit_link(hid_t root, const char *path, const H5L_info_t *link, void *state) {
    (void)root;
    dataset_listing *l = state;
    l->path = path;
    if (follow(l, link->type) != RS_OK)
        l->status = rs_wrap(l->call->err, "'%s'", path);
    return l->status != RS_OK;
}

/* Our root has an index by creation, which is the model's order. Asked to sort links, HDF5 1.10
 * frees uninitialised pointers when it meets damage. */
static rs_status visit_links(rs_h5_call *call, void *state) {
    dataset_listing *l = state;
    l->call = call;
    RS_H5_TRY(call, H5Lvisit(call->h5->id, H5_INDEX_CRT_ORDER, H5_ITER_NATIVE, visit_link, l));
    return l->status;
}

rs_status rs_h5_list(rs_h5_datasets *out, rs_h5 *h5, rs_arena *arena, rs_error *err) {
    *out = (rs_h5_datasets){0};
    return rs_h5_run(h5, visit_links, &(dataset_listing){.datasets = out, .arena = arena}, err);
}
