/* The files of two tensor-parallel ranks, two middle stages or two stage-3 ranks have the same
 * keys and shapes, so only values can show that they were swapped. A file is refused when a few
 * of its masters round, not to their own weights, but to those of another rank. */
#include "hybrid.h"

#include "base/parallel.h"
#include "store/held.h"

#define SAMPLE_ELEMENTS 16

typedef struct sample {
    char bytes[SAMPLE_ELEMENTS * sizeof(float)];
} sample;

typedef struct swap_checker {
    rs_metadata *metadata;
    const rs_extent **weights;           /* (shards) the stored weight of each, or NULL */
    RS_ARRAY(const rs_extent *) masters; /* one of each file */
    rs_error *err;
} swap_checker;

/* Reads elements from `begin` on, and casts them to `dtype`. */
static rs_status read_sample(sample *out, const swap_checker *c, const rs_extent *extent,
                             uint64_t begin, rs_dtype dtype) {
    sample raw;
    rs_dtype stored = rs_extent_dtype(c->metadata, extent);
    size_t size = rs_dtype_size(stored);
    RS_TRY(rs_file_read(raw.bytes, c->metadata->files.items[extent->file],
                        extent->offset + (begin - extent->begin) * size, SAMPLE_ELEMENTS * size,
                        c->err));
    *out = (sample){0};
    rs_matrix_copy(&(rs_matrix){out->bytes, dtype, 1, SAMPLE_ELEMENTS, SAMPLE_ELEMENTS, 1},
                   &(rs_matrix){raw.bytes, stored, 1, SAMPLE_ELEMENTS, SAMPLE_ELEMENTS, 1});
    return RS_OK;
}

static bool can_sample(const swap_checker *c, const rs_extent *extent) {
    const rs_extent *weight = c->weights[extent->shard];
    return extent->slot == RS_MASTER && extent->count >= SAMPLE_ELEMENTS && weight &&
           weight->begin == 0 && rs_dtype_is_castable(rs_extent_dtype(c->metadata, extent)) &&
           rs_dtype_is_castable(rs_extent_dtype(c->metadata, weight));
}

/* Whether `master` rounds to the weights at the place of the master `position`. */
static rs_status fits(bool *out, const swap_checker *c, const rs_extent *master,
                      const rs_extent *position) {
    const rs_extent *weight = c->weights[position->shard];
    rs_dtype dtype = rs_extent_dtype(c->metadata, weight);
    sample rounded;
    sample stored;
    RS_TRY(read_sample(&rounded, c, master, master->begin, dtype));
    RS_TRY(read_sample(&stored, c, weight, position->begin, dtype));
    *out = memcmp(rounded.bytes, stored.bytes, sizeof stored.bytes) == 0;
    return RS_OK;
}

static rs_status check_master(void *state, size_t index, rs_error *err) {
    swap_checker own = *(const swap_checker *)state;
    const swap_checker *c = &own;
    const rs_extent *master = c->masters.items[index];
    own.err = err;
    const rs_metadata *metadata = c->metadata;
    const rs_shard *shard = &metadata->layout.shards.items[master->shard];
    bool is_fitting;
    RS_TRY(fits(&is_fitting, c, master, master));
    if (is_fitting)
        return RS_OK;
    RS_EACH (other, metadata->extents) {
        const rs_shard *other_shard = &metadata->layout.shards.items[other->shard];
        if (other->file == master->file || !can_sample(c, other) ||
            !rs_same(other_shard->runtime_name, shard->runtime_name))
            continue;
        RS_TRY(fits(&is_fitting, c, master, other));
        if (is_fitting)
            return rs_fail(
                c->err, RS_ECORRUPT,
                "%s holds masters of '%s' that belong in %s, going by the weights in %s; "
                "two ranks' files are swapped",
                metadata->files.items[master->file]->path, shard->name,
                metadata->files.items[other->file]->path,
                metadata->files.items[c->weights[other->shard]->file]->path);
    }
    return RS_OK;
}

rs_status rs_hybrid_check_swaps(rs_hybrid_reader *r) {
    rs_metadata *metadata = r->metadata;
    swap_checker c = {.metadata = metadata, .err = r->err};
    bool *is_checked;
    if (r->source->manifest || rs_paddle_trusts_file_names(r->source))
        return RS_OK;
    RS_NEW(c.weights, metadata->layout.shards.count, r->scratch, r->err);
    RS_NEW(is_checked, metadata->files.count, r->scratch, r->err);
    RS_EACH (extent, metadata->extents)
        if (extent->slot == RS_WEIGHT)
            c.weights[extent->shard] = extent;
    RS_EACH (extent, metadata->extents) {
        const rs_topology *topology = &metadata->layout.topology;
        const rs_shard *shard = &metadata->layout.shards.items[extent->shard];
        bool is_replicated = topology->tp > 1
                                 ? !shard->is_split
                                 : topology->strategy == RS_STAGE3 &&
                                       extent->count >= rs_shape_elements(&shard->shape);
        if (is_checked[extent->file] || !can_sample(&c, extent) || is_replicated)
            continue;
        is_checked[extent->file] = true;
        RS_PUSH(c.masters, extent, r->scratch, r->err);
    }
    return rs_parallel(c.masters.count, rs_header_threads(r->source->disk), check_master, &c,
                       r->err);
}
