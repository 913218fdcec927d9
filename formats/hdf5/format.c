/* The hdf5 format: the whole logical state in one file. See docs/formats/hdf5.md. A build without
 * the HDF5 library has only this file. */
#include "checkpoint/format.h"

#ifdef RS_HAVE_HDF5
#include "archive.h"
#else
static rs_status refuse(const char *path, rs_error *err) {
    return rs_fail(err, RS_EUNSUPPORTED,
                   "%s: this reshard was built without HDF5; install the library (libhdf5-dev), "
                   "and build again with -DRESHARD_HDF5=ON",
                   path);
}

static rs_status rs_h5_read(rs_source *source, rs_error *err) {
    return refuse(source->metadata->path, err);
}

static rs_status rs_h5_plan(rs_plan *target, rs_error *err) {
    return refuse(target->metadata.path, err);
}

static const rs_encoder rs_h5_encoder;
#endif

#define SMALLEST_USER_BLOCK 512

/* The signature comes first, or after a user block whose size is a power of two. */
static bool probe(const rs_source *source) {
    static const char signature[8] = {'\x89', 'H', 'D', 'F', '\r', '\n', '\x1a', '\n'};
    char found[sizeof signature];
    for (uint64_t offset = 0;
         rs_file_read(found, source->file, offset, sizeof found, source->probe_failure) == RS_OK;
         offset = rs_max(2 * offset, SMALLEST_USER_BLOCK))
        if (memcmp(found, signature, sizeof signature) == 0)
            return true;
    return false;
}

typedef struct h5_options {
    bool compresses;
} h5_options;

static const rs_option option_table[] = {
    {.name = "compress",
     .help = "hdf5: shuffle and zlib",
     .parse = rs_parse_switch,
     .offset = offsetof(h5_options, compresses),
     .flags = RS_WRITE_OPTION},
    {0},
};

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    const h5_options *given = target->options;
    target->is_compressed = given->compresses;
    RS_TRY(rs_plan_topology(target, false, err));
    return rs_plan_shards(target, err);
}

const rs_format rs_format_hdf5 = {
    .name = "hdf5",
    .suffix = ".h5",
    .other_suffix = ".hdf5",
    .framework = RS_LOGICAL,
    .capabilities = RS_HOLDS_ANY_STATE,
    .options = option_table,
    .options_size = sizeof(h5_options),
    .probe = probe,
    .read = rs_h5_read,
    .plan_layout = plan_layout,
    .plan_files = rs_h5_plan,
    .encoder = &rs_h5_encoder,
};
