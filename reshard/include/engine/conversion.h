/* From a source catalog and a request to a committed checkpoint. */
#ifndef RS_ENGINE_CONVERSION_H
#define RS_ENGINE_CONVERSION_H

#include "engine/pass.h"
#include "layout/format.h"

/* Processes that have planned the same conversion, and write it together. Each file has one writer,
 * and rank 0 commits them all. All call the two functions in the same order. */
typedef struct rs_team {
    int rank;
    const int *writers; /* (the target's drafts): the rank that writes each */
    void *state;
    /* Waits for all, and fails on all if any gives a failure. */
    rs_status (*agree)(void *state, rs_status own, rs_error *err);
    void (*broadcast)(void *state, void *bytes, uint64_t size, int root);
} rs_team;

typedef struct rs_conversion {
    const rs_catalog *source;
    const rs_catalog *like; /* a checkpoint of the target job, or NULL */
    const rs_format *format;
    const rs_request *request;
    const char *destination;            /* without trailing slashes */
    const rs_open_options *verify_with; /* if not NULL, the result is read back before the commit */
    bool can_continue;                  /* after a kill, if its source is files; not for a team */
    rs_target target;                   /* set by rs_conversion_plan */
    uint64_t bytes_read;                /* set by rs_conversion_plan, as are the next */
    uint64_t bytes_written;
    rs_tasks tasks;      /* a member of a team may narrow them to what its own files need */
    const rs_team *team; /* NULL for one process, as a format with an encoder needs */
} rs_conversion;

/* Lays out every file of the target, or refuses. Touches no tensor data, and writes nothing. */
rs_status rs_conversion_plan(rs_conversion *conversion, rs_arena *arena, rs_error *err);

/* Writes and commits a planned conversion. */
rs_status rs_conversion_run(rs_conversion *conversion, bool replaces, rs_disk *disk,
                            const rs_resources *resources, rs_error *err);

#endif
