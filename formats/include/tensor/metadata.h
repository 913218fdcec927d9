/* Everything that the headers of one checkpoint say: its logical content, and where each part of
 * it lies. A reader builds one from files; a writer builds one for files that do not exist yet. */
#ifndef RS_TENSOR_METADATA_H
#define RS_TENSOR_METADATA_H

#include "copy/matrix.h"
#include "tensor/extent.h"
#include "tensor/faults.h"
#include "tensor/layout.h"
#include "tensor/run_state.h"

/* One box of a shard, with the extents that hold one slot of it. */
typedef struct rs_stored_box {
    const rs_shard *shard;
    const rs_box *box;
    int slot;
    bool is_replica; /* repeats elements that earlier stored boxes hold */
    struct {
        const rs_extent *items;
        size_t count;
    } extents;
} rs_stored_box;

typedef struct rs_stored_boxes {
    const rs_stored_box *items;
    size_t count;
} rs_stored_boxes;

/* What an attachment belongs to, and so how far it travels. */
typedef enum rs_belonging {
    RS_OF_MODEL,   /* goes everywhere */
    RS_OF_RUN,     /* stays behind when only weights are wanted */
    RS_OF_RANKS,   /* random streams, which have meaning only in the same format and topology */
    RS_OF_USER,    /* an unknown file, which is not exported from a training checkpoint */
    RS_OF_WEIGHTS, /* another copy of them, which stays true only in the same format and type */
    RS_OF_READER,  /* a reader's record for its writer, which only our own formats store */
    RS_BELONGING_COUNT,
} rs_belonging;

/* A file that travels with a checkpoint unchanged: a tokenizer, a training log. */
typedef struct rs_attachment {
    const char *name; /* relative to the checkpoint's folder */
    rs_file *file;
    rs_belonging belonging;
    const char *state; /* if not NULL, it travels only where the state of this name is kept */
    /* For random states that one of our own formats keeps: the format and degrees that they fit. */
    const char *ranks;
    /* For a reader's record that stands for random states: the format that can restore them. */
    const char *random_states_for;
} rs_attachment;

/* State beside the parameters and their slots, which not every target can hold. */
typedef struct rs_extra_state {
    const char *name; /* the word for --drop */
    const char *what; /* a phrase for messages */
    const char
        *format; /* those formats or subformats whose jobs resume from it, with commas; or NULL */
    const char *degrees; /* of the job that saved it, if that is not this checkpoint's */
    bool is_per_rank;    /* so a job with other degrees cannot load it */
    bool is_portable;    /* all of it is in attachments or the run state, for our own formats */
    bool is_of_model;    /* so asking for weights only does not accept its loss */
} rs_extra_state;

/* The size of the chunks, on a grid from (0, 0), that a parameter can only be read or written in.
 * Zero if any rectangle will do. */
typedef struct rs_grain {
    uint64_t rows;
    uint64_t cols;
} rs_grain;

typedef struct rs_metadata rs_metadata;

/* Fills `values` with a rectangle of one slot of a parameter. Thread-safe. */
typedef rs_status rs_provider(const rs_metadata *metadata, const rs_matrix *values, size_t param,
                              int slot, rs_rect rect, rs_error *err);

struct rs_metadata {
    rs_arena *arena; /* owns everything below */
    const char *path;
    const char *format;
    const char *subformat; /* its own word for one of several forms that the format has, or NULL */
    rs_model model;
    rs_layout layout;
    rs_run_state run;
    RS_ARRAY(rs_file *) files;
    rs_extents extents;
    RS_ARRAY(rs_attachment) attachments;
    RS_ARRAY(rs_extra_state) extra_states; /* see checkpoint/losses.h */
    void *format_state;                    /* the reader's own, for a writer of the same format */
    void *tool_state;      /* the same for a writer of the same subformat, in any format */
    bool has_checksums;    /* reshard's own, which tie its files together */
    bool holds_remainders; /* in place of masters; see tensor/remainders.h */
    bool is_job_output;    /* a model in a job's output folder, whose unknown files are the job's */
    /* For values that are not plain bytes in files. The provider then defines what the
     * offsets of any extents mean. */
    rs_provider *provide;
    void *provider_state;
    /* If it has derived slots: the stored checkpoints that it reads. The first holds its other
     * slots, and `files` has the files of all. */
    RS_ARRAY(const rs_metadata *) checkpoints;
    rs_grain *grains; /* (parameters, RS_MAX_SLOTS), or NULL; see rs_metadata_grain */
    RS_ARRAY(rs_stored_box) stored_boxes; /* by parameter, then slot; made by rs_metadata_index */
    size_t *first_stored_box;             /* (parameters + 1) */
};

void rs_metadata_init(rs_metadata *metadata, rs_arena *arena);
/* NULL if there is none of that name. */
const rs_attachment *rs_metadata_attachment(const rs_metadata *metadata, const char *name);
/* Removes the attachment of that name, if there is one. The list must be this metadata's own. */
void rs_metadata_detach(rs_metadata *metadata, const char *name);
/* Adds an attachment that is on no disk. Its name and bytes must outlive the metadata. */
rs_status rs_metadata_attach_bytes(rs_metadata *metadata, rs_attachment attachment,
                                   const void *bytes, uint64_t size, rs_disk *disk, rs_error *err);

/* A stored array, as a reader found it. */
typedef struct rs_stored_array {
    size_t shard;
    int slot;
    size_t file;
    uint64_t offset;
    rs_dtype dtype;
    rs_shape shape;
    const void *scalar; /* its value, if it is a scalar that the file does not hold at `offset` */
} rs_stored_array;

/* Records an array that holds a shard's elements from `begin` on. What lies past the shard's end is
 * padding. A scalar is read at once, and compared with its other copies unless they are trusted. */
rs_status rs_metadata_add(rs_metadata *metadata, const rs_stored_array *stored, uint64_t begin,
                          bool trusts_replicas, rs_error *err);
/* The same for a part of a tensor, which is no scalar even if it has one element. */
rs_status rs_metadata_add_part(rs_metadata *metadata, const rs_stored_array *stored, uint64_t begin,
                               rs_error *err);
/* Records a whole tensor of which each rank has `slice` elements. `stored` has the tensor's length,
 * an offset in the partitions, and any of their files. */
rs_status rs_metadata_add_sliced(rs_metadata *metadata, const rs_stored_array *stored,
                                 const rs_partitions *partitions, uint64_t slice, rs_error *err);
/* As rs_metadata_add, for an array that must have the shard's shape unless it is a scalar. */
rs_status rs_metadata_add_whole(rs_metadata *metadata, const rs_stored_array *stored,
                                bool trusts_replicas, rs_error *err);
/* Whether a shard holds one parameter's elements in their own order, so that state which is reduced
 * over its rows or columns is the parameter's too. */
bool rs_shard_keeps_order(const rs_shard *shard);
/* Records the elements from `begin` on of a slot whose shape, `whole`, is not its parameter's. The
 * shard must hold only that parameter, unless `whole` is () or (1), which makes a scalar. All parts
 * of the slot must name the same shard. */
rs_status rs_metadata_add_reduced(rs_metadata *metadata, const rs_stored_array *stored,
                                  const rs_shape *whole, uint64_t begin, bool trusts_replicas,
                                  rs_error *err);
/* Gives a weight that the format omits the values of its master, rounded to `dtype`. */
void rs_metadata_derive_weights(rs_metadata *metadata, rs_dtype dtype);

/* Sorts the extents, and builds the stored boxes. */
rs_status rs_metadata_index(rs_metadata *metadata, rs_error *err);
/* For an indexed source: every parameter has a weight and the same optimizer state as the others,
 * and the stored boxes cover each slot exactly. `may_be_absent` may be NULL; it names the
 * parameters that need no slot at all. */
rs_status rs_metadata_check(const rs_metadata *metadata, bool (*may_be_absent)(const rs_param *),
                            rs_faults *faults, rs_error *err);
/* Tells the checksums of each file whether its tensors share bytes. */
rs_status rs_metadata_find_overlaps(rs_metadata *metadata, rs_arena *scratch, rs_error *err);
/* Counts each slice of a sliced extent. */
uint64_t rs_metadata_count_extents(const rs_metadata *metadata);
rs_stored_boxes rs_metadata_stored_boxes(const rs_metadata *metadata, size_t param, int slot);

/* The rectangle `part` of a matrix that holds the rectangle `whole`. */
static inline rs_matrix rs_part_of(const rs_matrix *matrix, rs_rect whole, rs_rect part) {
    rs_matrix result = *matrix;
    result.data = rs_matrix_at(matrix, part.row - whole.row, part.col - whole.col);
    result.rows = part.rows;
    result.cols = part.cols;
    return result;
}

/* The slots that have their parameter's shape share the weight's grain. */
static inline rs_grain *rs_metadata_grain(const rs_metadata *metadata, size_t param, int slot) {
    bool is_own = metadata->model.params.items[param].slots[slot].shape != NULL;
    return &metadata->grains[param * RS_MAX_SLOTS + (is_own ? slot : RS_WEIGHT)];
}

static inline rs_dtype rs_extent_dtype(const rs_metadata *metadata, const rs_extent *extent) {
    const rs_shard *shard = &metadata->layout.shards.items[extent->shard];
    return rs_slot_stored_dtype(&rs_shard_param(shard, &metadata->model)->slots[extent->slot]);
}

static inline uint64_t rs_extent_bytes(const rs_metadata *metadata, const rs_extent *extent) {
    return extent->count * rs_dtype_size(rs_extent_dtype(metadata, extent));
}

#endif
