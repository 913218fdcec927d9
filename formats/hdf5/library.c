/* Using the HDF5 library: its lock, its errors, its types, and opening a file. */
#include "archive.h"

#include <pthread.h>
#include <stdio.h>

#define MOST_COMPACT_ATTRIBUTES 64
#define CACHED_HEADER_BYTES (512 * RS_KIB)

static pthread_mutex_t library_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

/* ---- Calls. ---- */

/* Error printing is a setting of the thread. It stays off afterwards: at exit, the library would
 * complain of what it has leaked on a damaged file. */
rs_status rs_h5_run(rs_h5 *h5, rs_status (*body)(rs_h5_call *, void *), void *state,
                    rs_error *err) {
    rs_h5_call call = {.h5 = h5, .err = err};
    pthread_mutex_lock(&library_lock);
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    rs_status status = body(&call, state);
    rs_arena_free(&call.arena);
    if (status == RS_OK && h5->failure.status != RS_OK) {
        *err = h5->failure;
        status = rs_error_status(err);
    }
    H5Eclear2(H5E_DEFAULT);
    pthread_mutex_unlock(&library_lock);
    return status;
}

static herr_t take_innermost(unsigned depth, const H5E_error2_t *error, void *cause) {
    rs_label *label = cause;
    if (depth == 0 && error->desc)
        snprintf(label->text, sizeof label->text, "%s", error->desc);
    return 0;
}

void rs_h5_explain(rs_h5_call *call) {
    rs_label cause = {.text = "no reason"};
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, take_innermost, &cause);
    if (call->h5->failure.status != RS_OK)
        *call->err = call->h5->failure;
    else if (call->h5->is_writable)
        rs_error_set(call->err, RS_EIO, "HDF5 cannot write it (%s)", cause.text);
    else
        rs_error_set(call->err, RS_ECORRUPT, "HDF5 finds it damaged (%s); copy it again",
                     cause.text);
}

static void release_id(void *id) {
    H5Idec_ref(*(hid_t *)id);
}

rs_status rs_h5_own(rs_h5_call *call, hid_t id) {
    RS_H5_TRY(call, id);
    hid_t *owned = rs_arena_alloc(&call->arena, 1, sizeof *owned);
    if (!owned) {
        release_id(&id);
        return rs_out_of_memory(call->err);
    }
    *owned = id;
    return rs_arena_defer(&call->arena, release_id, owned, call->err);
}

/* ---- Types. ---- */

/* Bits of exponent, for the floats that are narrower than fp32. */
static const size_t exponent_bits[RS_DTYPE_COUNT] = {
    [RS_BF16] = 8,
    [RS_F16] = 5,
    [RS_F8_E4M3] = 4,
    [RS_F8_E5M2] = 5,
};

static rs_status narrow_float(rs_h5_call *call, hid_t type, rs_dtype dtype) {
    size_t exponent = exponent_bits[dtype];
    size_t sign = 8 * rs_dtype_size(dtype) - 1;
    RS_H5_TRY(call, H5Tset_fields(type, sign, sign - exponent, exponent, 0, sign - exponent));
    RS_H5_TRY(call, H5Tset_size(type, rs_dtype_size(dtype)));
    RS_H5_TRY(call, H5Tset_ebias(type, ((size_t)1 << (exponent - 1)) - 1));
    return RS_OK;
}

/* bool and complex64 are the enumeration and the compound that h5py makes of numpy's. */
static rs_status make_types(rs_h5_call *call) {
    const hid_t standard[RS_DTYPE_COUNT] = {
        [RS_F64] = H5T_IEEE_F64LE, [RS_I8] = H5T_STD_I8LE,   [RS_I16] = H5T_STD_I16LE,
        [RS_I32] = H5T_STD_I32LE,  [RS_I64] = H5T_STD_I64LE, [RS_U8] = H5T_STD_U8LE,
        [RS_U16] = H5T_STD_U16LE,  [RS_U32] = H5T_STD_U32LE, [RS_U64] = H5T_STD_U64LE,
    };
    hid_t *types = call->h5->types;
    for (rs_dtype dtype = RS_NO_DTYPE + 1; dtype < RS_DTYPE_COUNT; dtype++) {
        hid_t base = standard[dtype] ? standard[dtype] : H5T_IEEE_F32LE;
        bool is_opaque = rs_dtype_is_fp8(dtype) && !exponent_bits[dtype];
        if (is_opaque)
            types[dtype] = H5Tcreate(H5T_OPAQUE, 1);
        else if (dtype == RS_C64)
            types[dtype] = H5Tcreate(H5T_COMPOUND, rs_dtype_size(dtype));
        else
            types[dtype] = dtype == RS_BOOL ? H5Tenum_create(H5T_STD_I8LE) : H5Tcopy(base);
        RS_H5_TRY(call, types[dtype]);
        if (is_opaque)
            RS_H5_TRY(call, H5Tset_tag(types[dtype], rs_dtype_spell(dtype, RS_SPELL_LONG)));
        if (exponent_bits[dtype])
            RS_TRY(narrow_float(call, types[dtype], dtype));
    }
    RS_H5_TRY(call, H5Tenum_insert(types[RS_BOOL], "FALSE", &(int8_t){0}));
    RS_H5_TRY(call, H5Tenum_insert(types[RS_BOOL], "TRUE", &(int8_t){1}));
    RS_H5_TRY(call, H5Tinsert(types[RS_C64], "r", 0, H5T_IEEE_F32LE));
    RS_H5_TRY(call, H5Tinsert(types[RS_C64], "i", sizeof(float), H5T_IEEE_F32LE));
    /* HDF5 takes the top exponent of E4M3 for infinity, so other programs would misread magnitudes
     * from 256 up. Such a float is read, but what is written is a compound that holds the bits. */
    call->h5->e4m3_float = types[RS_F8_E4M3];
    RS_H5_TRY(call, types[RS_F8_E4M3] = H5Tcreate(H5T_COMPOUND, 1));
    RS_H5_TRY(call, H5Tinsert(types[RS_F8_E4M3], "float8_e4m3fn", 0, H5T_STD_U8LE));
    return RS_OK;
}

void rs_h5_coordinates(hsize_t *out, const rs_shape *shape, uint64_t row, uint64_t col) {
    out[0] = row;
    for (int axis = shape->ndim - 1; axis > 0; axis--) {
        out[axis] = col % shape->dims[axis];
        col /= shape->dims[axis];
    }
}

/* ---- Files. ---- */

/* In the file format of HDF5 1.10, headers and the indices of chunks have checksums. */
static rs_status create_file(rs_h5_call *call, hid_t access) {
    RS_H5_LET(creation, call, H5Pcreate(H5P_FILE_CREATE));
    RS_H5_TRY(call, H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
    RS_H5_TRY(call, H5Pset_obj_track_times(creation, false));
    RS_H5_TRY(call, H5Pset_attr_phase_change(creation, MOST_COMPACT_ATTRIBUTES, 0));
    RS_H5_TRY(call,
              H5Pset_link_creation_order(creation, H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED));
    call->h5->id = H5Fcreate(call->h5->file->path, H5F_ACC_TRUNC, creation, access);
    RS_H5_TRY(call, call->h5->id);
    return RS_OK;
}

static rs_status open_file(rs_h5_call *call, void *unused) {
    (void)unused;
    RS_TRY(make_types(call));
    RS_H5_LET(access, call, H5Pcreate(H5P_FILE_ACCESS));
    RS_TRY(rs_h5_use_driver(call, access));
    /* The library counts headers by their size on disk, but they take 30 times that in memory. */
    H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
    RS_H5_TRY(call, H5Pget_mdc_config(access, &cache));
    cache.set_initial_size = true;
    cache.initial_size = CACHED_HEADER_BYTES;
    cache.min_size = CACHED_HEADER_BYTES;
    cache.max_size = CACHED_HEADER_BYTES;
    RS_H5_TRY(call, H5Pset_mdc_config(access, &cache));
    if (call->h5->is_writable)
        return create_file(call, access);
    RS_H5_TRY(call, call->h5->id = H5Fopen(call->h5->file->path, H5F_ACC_RDONLY, access));
    return RS_OK;
}

static void release_and_clear(hid_t *id) {
    if (*id > 0)
        H5Idec_ref(*id);
    *id = 0;
}

static rs_status close_file(rs_h5_call *call, void *unused) {
    (void)unused;
    rs_h5 *h5 = call->h5;
    bool is_closed = h5->id <= 0 || H5Fclose(h5->id) >= 0;
    if (!is_closed)
        rs_h5_explain(call);
    h5->id = 0;
    release_and_clear(&h5->driver);
    release_and_clear(&h5->e4m3_float);
    for (int dtype = 0; dtype < RS_DTYPE_COUNT; dtype++)
        release_and_clear(&h5->types[dtype]);
    return is_closed ? RS_OK : rs_error_status(call->err);
}

rs_status rs_h5_close(rs_h5 *h5, rs_error *err) {
    return rs_h5_run(h5, close_file, NULL, err);
}

static void close_quietly(void *h5) {
    rs_error ignored;
    rs_h5_close(h5, &ignored);
}

rs_status rs_h5_open(rs_h5 **out, rs_file *file, bool is_writable, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    **out = (rs_h5){.file = file, .is_writable = is_writable, .end = is_writable ? 0 : file->size};
    RS_TRY(rs_arena_defer(arena, close_quietly, *out, err));
    return rs_h5_run(*out, open_file, NULL, err);
}
