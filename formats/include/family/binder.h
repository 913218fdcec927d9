/* Turning the stored tensors that a reader finds into parameters and shards. */
#ifndef RS_FAMILY_BINDER_H
#define RS_FAMILY_BINDER_H

#include "family/family.h"
#include "tensor/metadata.h"
#include "tensor/notes.h"

/* A stored tensor that a reader found. */
typedef struct rs_stored_tensor {
    const char *name;
    rs_cell cell;
    rs_shape shape; /* without has_shape it may be that of all tensor-parallel ranks together */
    bool has_shape;
    bool is_split;   /* by tensor parallelism, where the files say so */
    bool is_replica; /* of the first expert rank's tensor of this name, where the files say so */
    bool has_borrowed_name; /* from the first expert rank, as no file of its own names it */
    const char *same_as; /* an earlier tensor of its cell that it is a second name for, or NULL */
    const char *path;    /* of the file that says so, for messages */
    rs_file *file;       /* if not NULL, it holds the whole tensor as `dtype` at `offset` */
    uint64_t offset;
    rs_dtype dtype;
    size_t shard; /* set by rs_bind; RS_NONE if the rules say that it holds no state */
} rs_stored_tensor;

typedef RS_ARRAY(rs_stored_tensor) rs_stored_tensors;

typedef struct rs_binding {
    rs_metadata *metadata; /* with its degrees, config and family set */
    rs_notes *notes;
    const char *framework; /* whose dialects are tried; NULL for any */
    /* The job's loader finds names without the wrappers of a compiled or distributed module, so
     * those go even where there is no config. */
    bool unwraps_runtime;
    /* The tensors that the rules drop reach the target. They become opaque parameters, unless the
     * reader carries whatever has no shard. */
    bool keeps_dropped;
    bool carries_unbound;
    bool trains_all_rows; /* so a vocabulary's rows are padding only where TP needs them */
    bool lacks_base;      /* so parameters that are missing do not set the family aside */
} rs_binding;

/* Adds a shard for each stored tensor; they come cell after cell. This chooses the dialect and the
 * fusion that explain the most names (in a tie, the layout's own), and finds the pipeline's chunks.
 * A tensor that no rule explains becomes an opaque parameter; if the family does not fit at all,
 * they all do. Parameters lose their wrappers (family/wrappers.h), and shards keep them. */
rs_status rs_bind(rs_binding binding, rs_stored_tensors *stored_tensors, rs_error *err);

#endif
