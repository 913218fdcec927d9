/* A save is a conversion whose source is the memory of a job's ranks. Every rank describes that
 * source from the shards of all, and plans the same target. */
#ifndef RS_ENGINE_JOB_SOURCE_H
#define RS_ENGINE_JOB_SOURCE_H

#include "engine/conversion.h"
#include "engine/local_shards.h"

/* ---- job_source.c ---- */

typedef struct rs_job_shards {
    int rank;
    int ranks;
    /* (ranks). Those of other ranks have values only if their tensors have one element. */
    const rs_declared_shards *by_rank;
    const char *dialect; /* of their names and shapes; NULL for the logical ones */
} rs_job_shards;

/* Completes metadata that has the model's config and family, if any, and its variant. Refuses
 * shards that contradict each other or leave a gap. The result provides this rank's values. */
rs_status rs_job_source_make(rs_metadata *source, const rs_job_shards *shards, rs_notes *notes,
                             rs_error *err);
/* What this rank holds of one slot of a parameter. The boxes do not overlap. */
const rs_local_boxes *rs_job_source_held(const rs_metadata *source, size_t param, int slot);

/* ---- job_writers.c ---- */

/* Sets a bit for each file of a planned target whose tensors this rank does not hold whole. */
void rs_mark_foreign_files(uint64_t *bits, const rs_conversion *save);
/* From the bits of each rank, gives every file a writer, so that all write about as many bytes.
 * Gives NULL if some file needs the memory of several ranks. */
rs_status rs_choose_writers(const int **out, const rs_plan *target, const uint64_t *const *bits,
                            int ranks, rs_arena *arena, rs_error *err);
/* Narrows the regions to what the files of this rank of the conversion's group need. */
rs_status rs_keep_own_regions(rs_conversion *save, rs_arena *arena, rs_error *err);

/* ---- job_spill.c ---- */

/* For a target whose files need the memory of several ranks: each rank first writes its boxes as
 * they are, in this format, which has no reader. */
extern const rs_format rs_format_spill;
/* Gives those files, once they are committed, as the source of a conversion in one process. */
rs_status rs_spill_open(const rs_metadata **out, const rs_conversion *spill,
                        const rs_metadata *source, rs_disk *disk, rs_error *err);

#endif
