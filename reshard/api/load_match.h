/* Matching a rank's shards with a checkpoint: what fills each, and what is missing or left over. */
#ifndef RS_API_LOAD_MATCH_H
#define RS_API_LOAD_MATCH_H

#include "engine/load.h"

/* Start with a namer that has chosen, and a loader. */
typedef struct rs_match {
    rs_namer namer;
    rs_loader loader;
    /* (parameters, slots): how many shards were declared for each. The ranks' counts add up. */
    uint64_t *declared;
    size_t declared_count;
} rs_match;

/* Gives the loader its destinations. Refuses what the checkpoint lacks, or has in another shape. */
rs_status rs_match_shards(rs_match *match, rs_declared_shards *shards, rs_error *err);
/* With the counts of all ranks: refuses what has no place, unless the request drops it. */
rs_status rs_match_check_left_over(const rs_match *match, rs_error *err);
/* Writes the member "tensors" of a dry run's report. */
rs_status rs_match_describe(rs_json_writer *json, rs_namer *namer, rs_error *err);

#endif
