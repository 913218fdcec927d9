/* A file driver for the HDF5 library, on our own files.
 *
 * A failed write is remembered, and the library is told that it worked: HDF5 cannot close a file
 * whose flush fails, and then crashes when the process exits. The call fails in its place. */
#include "archive.h"

#include <stdlib.h>

#if __has_include(<H5FDdevelop.h>)
#include <H5FDdevelop.h>
#endif

#define PRIVATE_DRIVER_NUMBER 510

typedef struct handle {
    H5FD_t base; /* first, as the library requires */
    rs_h5 *h5;
    haddr_t allocated;
} handle;

static H5FD_t *open_handle(const char *name, unsigned flags, hid_t access, haddr_t largest) {
    (void)name;
    (void)flags;
    (void)largest;
    rs_h5 *const *h5 = H5Pget_driver_info(access);
    handle *h = h5 ? calloc(1, sizeof *h) : NULL;
    if (h)
        h->h5 = *h5;
    else if (h5)
        rs_error_set(&(*h5)->failure, RS_ENOMEM, "out of memory");
    return (H5FD_t *)h;
}

static herr_t close_handle(H5FD_t *file) {
    free(file);
    return 0;
}

static herr_t list_features(const H5FD_t *file, unsigned long *features) {
    (void)file;
    *features = H5FD_FEAT_AGGREGATE_METADATA;
    return 0;
}

static haddr_t get_allocated(const H5FD_t *file, H5FD_mem_t type) {
    (void)type;
    return ((const handle *)file)->allocated;
}

static herr_t set_allocated(H5FD_t *file, H5FD_mem_t type, haddr_t end) {
    (void)type;
    ((handle *)file)->allocated = end;
    return 0;
}

static haddr_t get_end(const H5FD_t *file, H5FD_mem_t type) {
    (void)type;
    return ((const handle *)file)->h5->end;
}

/* Whether this transfer is the one whose offset the caller wants, and which is not to be made. */
static bool divert(rs_h5 *h5, const void *bytes, uint64_t offset) {
    if (bytes != h5->diverted)
        return false;
    h5->diverted = NULL;
    h5->diverted_offset = offset;
    return true;
}

static herr_t read_bytes(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t offset, size_t size,
                         void *bytes) {
    (void)type;
    (void)transfer;
    rs_h5 *h5 = ((handle *)file)->h5;
    if (divert(h5, bytes, offset))
        return 0;
    uint64_t start = rs_min(offset, h5->end);
    uint64_t present = rs_min(size, h5->end - start);
    memset((char *)bytes + present, 0, size - present);
    if (h5->failure.status == RS_OK)
        rs_file_read(bytes, h5->file, start, present, &h5->failure);
    return h5->failure.status == RS_OK ? 0 : -1;
}

static herr_t write_bytes(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t offset,
                          size_t size, const void *bytes) {
    (void)type;
    (void)transfer;
    rs_h5 *h5 = ((handle *)file)->h5;
    h5->end = rs_max(h5->end, offset + size);
    h5->file->size = rs_max(h5->file->size, h5->end);
    if (!divert(h5, bytes, offset) && h5->failure.status == RS_OK)
        rs_file_write(h5->file, bytes, offset, size, &h5->failure);
    return 0;
}

/* Pads the file to its allocated size, since readers would otherwise report it as truncated. */
static herr_t extend(H5FD_t *file, hid_t transfer, hbool_t is_closing) {
    (void)is_closing;
    const handle *h = (handle *)file;
    if (!h->h5->is_writable || h->allocated <= h->h5->end)
        return 0;
    return write_bytes(file, H5FD_MEM_DEFAULT, transfer, h->allocated - 1, 1, "");
}

rs_status rs_h5_use_driver(rs_h5_call *call, hid_t access) {
    static const H5FD_class_t driver = {
#ifdef H5FD_CLASS_VERSION
        .version = H5FD_CLASS_VERSION,
        .value = PRIVATE_DRIVER_NUMBER,
#endif
        .name = "reshard",
        .maxaddr = INT64_MAX,
        .fc_degree = H5F_CLOSE_STRONG,
        .fapl_size = sizeof(rs_h5 *),
        .open = open_handle,
        .close = close_handle,
        .query = list_features,
        .get_eoa = get_allocated,
        .set_eoa = set_allocated,
        .get_eof = get_end,
        .read = read_bytes,
        .write = write_bytes,
        .truncate = extend,
        .fl_map = H5FD_FLMAP_DICHOTOMY,
    };
    RS_H5_TRY(call, call->h5->driver = H5FDregister(&driver));
    RS_H5_TRY(call, H5Pset_driver(access, call->h5->driver, &call->h5));
    return RS_OK;
}
