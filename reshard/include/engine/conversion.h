/* From a source metadata and a request to a committed checkpoint. */
#ifndef RS_ENGINE_CONVERSION_H
#define RS_ENGINE_CONVERSION_H

#include "checkpoint/format.h"
#include "engine/pass.h"
#include "engine/process_group.h"

/* The parameters of a target whose values an operation gives. */
typedef struct rs_computed {
    const rs_operation *operation;
    bool is_exact;
    rs_names tensors;
} rs_computed;

typedef struct rs_conversion {
    const rs_metadata *source; /* planning may replace it by metadata that is derived from it */
    const rs_metadata *like;   /* a checkpoint of the target job, or NULL */
    const rs_format *format;
    const rs_request *request;
    const char *destination;            /* without trailing slashes */
    const rs_open_options *verify_with; /* if not NULL, the result is read back before the commit */
    rs_read_policy policy;              /* for the source */
    bool can_continue;                  /* after a kill; a group needs a transport for that */
    rs_plan target;                     /* set by rs_conversion_plan */
    uint64_t bytes_read;                /* set by rs_conversion_plan, as are the next */
    uint64_t bytes_written;
    RS_ARRAY(rs_computed) computed;
    rs_regions regions; /* a rank of a group may narrow them to what its own files need */
    rs_uncounted uncounted;
    const rs_process_group *group; /* NULL for one process, as a format with an encoder needs */
    rs_transport *transport;       /* or NULL; sets `group`, and needs `can_continue` */
} rs_conversion;

/* Lays out every file of the target, or refuses. Touches no tensor data, and writes nothing. */
rs_status rs_conversion_plan(rs_conversion *conversion, rs_arena *arena, rs_error *err);

/* Bytes of the buffers and tables that running it will allocate, in one process. */
rs_status rs_conversion_memory(uint64_t *out, const rs_conversion *conversion,
                               const rs_resources *resources, rs_error *err);

/* Writes and commits a planned conversion. */
rs_status rs_conversion_run(rs_conversion *conversion, bool replaces, rs_disk *disk,
                            const rs_resources *resources, rs_error *err);

#endif
