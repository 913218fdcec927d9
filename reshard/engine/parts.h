/* Writing a target in whole parts of its files. Buckets take nothing else, and a file system gets
 * long writes this way when every tensor is spread over many ranks.
 *
 * The parts are grouped into batches that fit in memory. A batch is turned back into the regions of
 * the source that its parts hold, filled by the tiles of those regions, and written. Any grouping
 * gives the same bytes; a good one has long reads, and reads little twice.
 *
 * parts.c cuts the files, batches.c groups the parts, batch_regions.c finds a batch's regions, and
 * batch_pass.c fills and writes it, from a bucket through prefetch.c. The ranks of reshard-mpi
 * divide the batches. They put their parts in a bucket themselves, and otherwise send them to each
 * file's one writer. */
#ifndef RS_ENGINE_PARTS_H
#define RS_ENGINE_PARTS_H

#include "engine/conversion.h"
#include "tensor/file_index.h"

typedef struct rs_file_part {
    uint64_t offset;
    uint64_t size;
    uint32_t file;
    uint32_t number; /* in its file, from 0 */
    uint32_t batch;
    /* It has a CRC fix-up that needs another batch's bytes. In a file that is written afterwards.
     * In a bucket the part is filled a second time, and put, once all CRCs are known. */
    bool is_late;
} rs_file_part;

typedef struct rs_batch {
    RS_ARRAY(rs_file_part *) parts; /* by file, then offset */
    /* Regions that the target does not store, which are read only to compare their replicas. */
    RS_ARRAY(const rs_region *) unstored;
    uint64_t bytes; /* of both */
} rs_batch;

typedef RS_ARRAY(rs_batch) rs_batches;

/* A batch in memory. */
typedef struct rs_filling {
    const rs_batch *batch;
    char **bytes; /* (the batch's parts) */
} rs_filling;

/* How far the parts of one file have come in this process. */
typedef struct rs_file_progress {
    _Atomic uint32_t parts_left;
    _Atomic bool is_synced; /* with all its parts */
    bool has_crcs;          /* its fix-ups are applied */
} rs_file_progress;

typedef struct rs_parts {
    const rs_conversion *conversion;
    bool is_for_bucket;
    uint64_t batch_bytes; /* of memory, for the parts of one batch */
    uint64_t fetch_bytes; /* and for what it reads from a bucket */
    int batches_at_once;
    uint64_t thread_bytes;        /* what that leaves for the buffers of all threads */
    RS_ARRAY(rs_file_part) parts; /* by file, then offset */
    size_t *first_part;           /* (files + 1) */
    /* Set by rs_parts_group. */
    rs_file_index index;
    RS_ARRAY(const rs_region *) regions; /* the conversion's, by parameter and slot */
    rs_batches batches;
    rs_file_progress *progress; /* (files) */
    uint64_t own_bytes;         /* that rs_parts_write had to do in this process */
} rs_parts;

/* ---- Planning (parts.c). ---- */

/* Cuts the target's files into parts, or gives NULL if tiles are better written as they are.
 * Refuses memory that is too small for a bucket's parts. Nothing here depends on the threads. */
rs_status rs_parts_cut(rs_parts **out, const rs_conversion *conversion,
                       const rs_resources *resources, rs_arena *arena, rs_error *err);
/* The part that has the byte at `offset` of a file. */
rs_file_part *rs_parts_find(const rs_parts *parts, size_t file, uint64_t offset);
/* Memory for a part whose address must equal its offset modulo the page size. */
uint64_t rs_part_room(const rs_file_part *part);
/* What a part has of an extent of its file; possibly no elements. */
rs_extent rs_extent_within(const rs_metadata *target, const rs_extent *extent,
                           const rs_file_part *part);
/* Those of a batch's parts that meet the bytes [begin, end) of a file. */
rs_span rs_batch_find(const rs_batch *batch, size_t file, uint64_t begin, uint64_t end);

/* ---- Grouping (batches.c). ---- */

/* Makes the batches. A rank of a group without a transport gets those of its own files. */
rs_status rs_parts_group(rs_parts *parts, rs_arena *arena, rs_error *err);
/* Batches of the late parts of this process's files. */
rs_status rs_parts_group_late(rs_batches *out, const rs_parts *parts, rs_arena *arena,
                              rs_error *err);
/* Tells apart any two ways of cutting and grouping. Never 0. */
uint64_t rs_parts_hash(const rs_parts *parts);

/* ---- From a batch to its regions (batch_regions.c). ---- */

/* The target's slot whose copy of the source's slot `origin` counts for the source's checksums, or
 * -1 if the target stores none. */
int rs_checked_slot(const rs_metadata *target, size_t param, int origin);
/* Appends disjoint regions with all that the batch's parts hold. Over all batches, each element is
 * in one region that is not `is_repeated`. With `is_second_time`, all regions are repeated. */
rs_status rs_batch_regions(rs_regions *out, const rs_parts *parts, const rs_batch *batch,
                           const rs_pass *pass, bool is_second_time, rs_arena *arena,
                           rs_error *err);

/* ---- Running (batch_pass.c). ---- */

/* As rs_pass_run for a pass that copies. The journal records batches. */
rs_status rs_parts_write(rs_parts *parts, rs_pass *pass, const rs_resources *resources,
                         rs_error *err);
/* Once this process has all CRC terms of its files: puts their late parts in the bucket. */
rs_status rs_parts_write_late(rs_parts *parts, rs_pass *pass, const rs_resources *resources,
                              rs_error *err);
/* Adds a file's CRC fix-ups to its checksums, and writes those that its parts went without. */
rs_status rs_parts_fix_crcs(const rs_parts *parts, size_t file, rs_error *err);
/* Bytes of the buffers and tables that writing will allocate. */
uint64_t rs_parts_memory(const rs_parts *parts, const rs_resources *resources);

#endif
