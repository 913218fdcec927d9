/* What torch.save writes: a zip with one pickle, and an entry for each storage that it names. */
#ifndef RS_CONTAINER_TORCH_SAVE_H
#define RS_CONTAINER_TORCH_SAVE_H

#include "checkpoint/plan.h"
#include "checkpoint/read_ahead.h"
#include "container/pickle.h"
#include "container/zip.h"

/* ---- Reading. ---- */

typedef struct rs_torch_archive {
    rs_file *file;
    size_t index; /* in metadata->files */
    rs_py *root;
    rs_zip zip;
    rs_map storages;  /* keys to entries */
    const char *stem; /* of the file that it was saved as; "archive" for a stream */
} rs_torch_archive;

/* A strided tensor on a storage. Several tensors may share one storage. */
typedef struct rs_torch_tensor {
    size_t file; /* in metadata->files */
    rs_dtype dtype;
    rs_shape shape;
    uint64_t strides[RS_MAX_DIMS]; /* in elements */
    uint64_t offset;               /* in the file, of its first element; all lie in the storage */
} rs_torch_tensor;

/* Parses the archive in a range of one of the metadata's files, and checks its pickle's CRC. Its
 * storages' CRCs become the file's checksums. `scratch` owns the result. Errors name the file. */
rs_status rs_torch_load(rs_torch_archive *out, rs_metadata *metadata, size_t file, rs_gap range,
                        rs_arena *scratch, rs_error *err);
/* The same for a whole file of a source, which it marks as used. */
rs_status rs_torch_open(rs_torch_archive *out, rs_source *source, const char *name,
                        rs_arena *scratch, rs_error *err);

/* Parses a whole file that is in no metadata, such as an attachment. */
rs_status rs_torch_load_file(rs_torch_archive *out, rs_file *file, rs_arena *scratch,
                             rs_error *err);
/* The same for a range of such a file. */
rs_status rs_torch_load_range(rs_torch_archive *out, rs_file *file, rs_gap range, rs_arena *scratch,
                              rs_error *err);
/* The rs_header_scan of a file that is one archive. */
rs_status rs_torch_scan(rs_file *view, rs_arena *scratch, rs_error *err);
/* torch.save names an archive's inner folder after its file. This refuses a file whose inner name
 * differs from its own in numbers alone, as that of another rank does. Any other inner name is that
 * of a stream or of a temporary file, and says nothing. */
rs_status rs_torch_check_name(rs_file *file, rs_error *err);

bool rs_torch_is_tensor(const rs_py *value);
/* `what` names the value in errors. */
rs_status rs_torch_tensor_of(rs_torch_tensor *out, const rs_torch_archive *archive,
                             const rs_py *value, const char *what, rs_error *err);
/* An int, a float or a tensor of one element; and one that must be a count. */
rs_status rs_torch_number(double *out, const rs_torch_archive *archive, const rs_py *value,
                          rs_error *err);
rs_status rs_torch_count(int64_t *out, const rs_torch_archive *archive, const rs_py *value,
                         const char *what, rs_error *err);
/* A checksum of a value and of its storages, which does not depend on their keys or devices. */
rs_status rs_torch_digest(uint32_t *out, const rs_torch_archive *archive, const rs_py *value,
                          rs_error *err);
bool rs_torch_is_dense(const rs_torch_tensor *tensor);
/* Whether two are the same elements of the same storage, as tied weights are. */
bool rs_torch_same_tensor(const rs_torch_tensor *a, const rs_torch_tensor *b);

/* Adds tensors to the metadata. A box that is not whole rows of its shard gets a shard of its own.
 */
typedef struct rs_torch_placer {
    rs_metadata *metadata;
    rs_map parts; /* the shards that were added */
} rs_torch_placer;

/* Records a tensor that holds the box of a shard that starts at `origin`; NULL for all of it. */
rs_status rs_torch_place(rs_torch_placer *placer, size_t shard, int slot,
                         const rs_torch_tensor *tensor, const uint64_t *origin, rs_error *err);
/* Records that `count` elements of a dense tensor, from `at` on, are a shard's from `begin` on. */
rs_status rs_torch_place_flat(rs_metadata *metadata, size_t shard, int slot,
                              const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                              uint64_t count, rs_error *err);
/* The shard of a rectangle of another, or RS_NONE if that is all padding. */
rs_status rs_torch_part(size_t *out, rs_torch_placer *placer, size_t shard, rs_rect rect,
                        bool is_column_major, rs_error *err);

/* ---- Writing. Start, append one value to `pickle`, and finish. ---- */

typedef struct rs_torch_storage {
    rs_dtype dtype;
    uint64_t elements;
    bool is_scalar;
    uint64_t bits;
    uint64_t offset; /* in the file, once finished */
    rs_file *source; /* with `entry`, for a storage that is copied; else NULL */
    rs_zip_entry entry;
    rs_partition *partition; /* is told the file and the offset; may be NULL */
} rs_torch_storage;

typedef struct rs_torch_writer {
    rs_plan *target;
    size_t file;
    rs_text pickle;
    RS_ARRAY(rs_torch_storage) storages;
    RS_ARRAY(struct rs_torch_fill) fills;
    const char *stem; /* "archive", unless the caller sets it */
    rs_pickle_copier copier;
    const rs_torch_archive *source; /* of the values that are being copied */
    rs_map copied;                  /* storages, by their source and key */
} rs_torch_writer;

rs_torch_writer rs_torch_begin(rs_plan *target, size_t file, rs_arena *scratch);
/* Appends a dense tensor with a new storage, which is zero but for what is filled. */
rs_status rs_torch_put_tensor(rs_torch_writer *w, rs_dtype dtype, const rs_shape *shape,
                              rs_error *err);
/* Appends a dense tensor on an earlier storage. */
void rs_torch_put_again(rs_torch_writer *w, size_t storage, const rs_shape *shape);
/* Appends a tensor without axes. */
rs_status rs_torch_put_scalar(rs_torch_writer *w, rs_dtype dtype, uint64_t bits, rs_error *err);
/* Puts `count` elements of a shard, from `begin` on, at element `at` of the newest storage. */
rs_status rs_torch_fill(rs_torch_writer *w, size_t shard, int slot, uint64_t at, uint64_t begin,
                        uint64_t count, rs_error *err);
/* Appends a value of an archive as it was, with a copy of each storage that it names. */
rs_status rs_torch_copy(rs_torch_writer *w, const rs_torch_archive *archive, const rs_py *value,
                        rs_error *err);
/* The writer's copier, set to copy from an archive: for rs_pickle_open_like. */
rs_pickle_copier *rs_torch_copier(rs_torch_writer *w, const rs_torch_archive *archive);
/* The bytes of all storages so far. */
uint64_t rs_torch_storage_bytes(const rs_torch_writer *w);
/* For a writer that was begun without a target: appends the whole archive to `out`. Its storages
 * must be copies, scalars or empty. */
rs_status rs_torch_finish_in_memory(rs_text *out, rs_torch_writer *w, rs_error *err);
/* Appends the archive to the file plan. */
rs_status rs_torch_finish(rs_torch_writer *w, rs_error *err);

void rs_torch_pickle_size(rs_text *pickle, const rs_shape *shape);
void rs_torch_pickle_dtype(rs_text *pickle, rs_dtype dtype);
/* RS_NO_DTYPE unless the value is a global such as torch.float32. */
rs_dtype rs_torch_dtype(const rs_py *value);

#endif
