/* Between buckets.c, which reads the flat buffers, and rank_order.c, which says what is in them. */
#ifndef RS_MEGATRON_BUCKETS_H
#define RS_MEGATRON_BUCKETS_H

#include "megatron.h"

static inline const rs_shard *shard_at(const rs_megatron_reader *r, size_t shard) {
    return &r->metadata->layout.shards.items[shard];
}

static inline bool is_of_expert(const rs_megatron_reader *r, size_t shard, const char *layer) {
    const char *name = shard_at(r, shard)->name;
    return strstr(name, RS_MEGATRON_EXPERTS) && strstr(name, layer);
}

/* Whether two shards are parts of one of the job's parameters. */
bool rs_megatron_are_fused(const rs_megatron_reader *r, size_t shard, size_t other);
bool rs_megatron_has_mtp(const rs_megatron_reader *r);
/* Sets the layers of each of the pipeline's chunks, from the job's arguments. */
rs_status rs_megatron_find_chunks(rs_topology *job, const rs_megatron_reader *r, size_t layers);
/* Appends the shards that an expert rank has in a chunk, in order of registration. */
rs_status rs_megatron_list_chunk(rs_indices *out, rs_megatron_reader *r, const rs_topology *job,
                                 int chunk, int ep_rank);

#endif
