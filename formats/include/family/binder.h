/* Turning the stored tensors that a reader finds into parameters and views. */
#ifndef RS_FAMILY_BINDER_H
#define RS_FAMILY_BINDER_H

#include "tensor/metadata.h"
#include "family/family.h"

/* A stored tensor that a reader found. */
typedef struct rs_sighting {
    const char *name;
    rs_cell cell;
    rs_shape shape; /* without has_shape it may be that of all tensor-parallel ranks together */
    bool has_shape;
    bool is_split;   /* by tensor parallelism, where the files say so */
    bool is_replica; /* of the first expert rank's tensor of this name, where the files say so */
    bool has_borrowed_name; /* from the first expert rank, as no file of its own names it */
    const char *same_as; /* an earlier tensor of its cell that it is a second name for, or NULL */
    const char *path;    /* of the file that says so, for messages */
    size_t view;         /* set by rs_bind; RS_NONE if the rules say that it holds no state */
} rs_sighting;

typedef RS_ARRAY(rs_sighting) rs_sightings;

/* Adds a view for each sighting, which come cell after cell. The catalog's degrees, config and
 * family are set. This chooses the dialect of `framework` (NULL: of any) and the fusion that
 * explain the most names (of equals, the layout's own), and works out the pipeline's chunks. A
 * tensor that no rule explains becomes an opaque parameter; if the family does not fit at all, they
 * all do. Parameters lose the wrappers of their names (family/wrappers.h), and views keep them. */
rs_status rs_bind(rs_catalog *catalog, const char *framework, rs_sightings *sightings,
                  rs_error *err);

#endif
