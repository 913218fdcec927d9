/* The executor. A pass brings slots of the metadata into memory tile by tile, on several threads,
 * and hands each tile to a visitor, which writes, compares or hashes it. */
#ifndef RS_ENGINE_PASS_H
#define RS_ENGINE_PASS_H

#include "store/checksums.h"
#include "tensor/metadata.h"

/* A rectangle of one slot that a pass is to load. No two regions of a pass should read the same
 * stored bytes, since checksums are cheapest when each byte passes once. */
typedef struct rs_region {
    size_t param;
    int slot;
    rs_rect rect;
    size_t other_param; /* where the visitor takes it in the pass's other metadata, if it has one */
    int other_slot;
} rs_region;

typedef RS_ARRAY(rs_region) rs_regions;

/* Part of a region, in memory. */
typedef struct rs_tile_part {
    const rs_region *region;
    size_t param;
    int slot;
    rs_rect rect;
    rs_matrix values; /* (rect.rows, rect.cols) */
} rs_tile_part;

/* Corresponding patches of parameters that are stored fused, or else one patch. */
typedef RS_ARRAY(rs_tile_part) rs_tile;

typedef struct rs_file_term {
    rs_term term;
    uint32_t file;
    bool is_written;
} rs_file_term;

/* Adds `other` to `sum` if both are of one block, and says whether they are. */
static inline bool rs_file_term_merge(rs_file_term *sum, const rs_file_term *other) {
    if (sum->file != other->file || sum->is_written != other->is_written ||
        sum->term.block != other->term.block)
        return false;
    sum->term.bytes += other->term.bytes;
    sum->term.value ^= other->term.value;
    return true;
}

typedef RS_ARRAY(struct rs_fragment) rs_fragments;

/* One thread's memory. */
typedef struct rs_thread {
    char *staging; /* aligned for direct I/O */
    size_t staging_bytes;
    char *second_tile;   /* as large as the first, if the pass asked for it */
    char *outlet_memory; /* the tile's and more, for the target's parcels in a pass that forwards */
    size_t outlet_bytes;
    rs_arena arena; /* lives as long as the pass */
    rs_fragments source_fragments;
    rs_fragments target_fragments;
    RS_ARRAY(struct rs_outlet) outlets;
    RS_ARRAY(struct rs_chunk) chunks; /* of the tile, for an encoded target */
    RS_ARRAY(char) coded;             /* their bytes */
    RS_ARRAY(rs_file_term) terms;     /* what the tile has added to checksums, for a journal */
    bool keeps_terms;
    const struct rs_transport
        *transport; /* takes what is stored to the files' writers; may be NULL */
    uint64_t bytes_read;
} rs_thread;

/* Called about six times a second, on the calling thread. Returning false cancels the work. */
typedef bool rs_progress(void *state, uint64_t bytes_done, uint64_t bytes_total);

#define RS_DEFAULT_MEMORY (256 * RS_MIB)
#define RS_LEAST_MEMORY (64 * RS_KIB)

typedef struct rs_resources {
    uint64_t memory;           /* for all buffers; 0 for the default */
    int threads;               /* 0 for the default */
    uint64_t journal_interval; /* bytes of work between records; 0 for the default */
    rs_progress *progress;
    void *progress_state;
} rs_resources;

typedef struct rs_pass {
    const rs_metadata *source;
    const rs_metadata *other; /* tiles are shaped to suit this one too; may be NULL */
    rs_regions regions;
    struct rs_journal *journal; /* its finished tiles are skipped; may be NULL */
    /* If not NULL, the pass has this member's share of the tiles, and leaves the checksums to be
     * gathered and finished. It needs a journal. */
    const struct rs_transport *transport;
    bool needs_second_tile;
    /* If not 0, the pass is ordered: its tiles are cut to this size, whatever the resources, and
     * each visit calls rs_thread_run_in_order once. */
    uint64_t ordered_tile_bytes;
    bool checks_everything; /* also the checksums of bytes that no region needs */
    /* Called from several threads at once. May change the tile. If NULL, the regions name stored
     * slots, and each tile is forwarded to the other metadata. */
    rs_status (*visit)(void *state, rs_tile *tile, rs_thread *thread, rs_error *err);
    void *state;
    uint64_t bytes_read; /* set by rs_pass_run */
} rs_pass;

/* The most that a tile may hold with these resources. */
uint64_t rs_resources_tile_bytes(const rs_resources *resources);
/* Bytes of the buffers that rs_pass_run would allocate. */
rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err);

/* Also checks the checksums of all that it reads, and compares replicas. */
rs_status rs_pass_run(rs_pass *pass, const rs_resources *resources, rs_error *err);

/* Runs `step` once the steps of all earlier tiles have run. */
rs_status rs_thread_run_in_order(rs_thread *thread,
                                 rs_status (*step)(void *, rs_thread *, rs_error *), void *state,
                                 rs_error *err);

/* What to add to a patch's address to reach the same place in the second tile. */
static inline ptrdiff_t rs_second_tile_shift(const rs_tile *tile, const rs_thread *thread) {
    return tile->count > 0 ? thread->second_tile - tile->items[0].values.data : 0;
}

/* Fills the patches from a source. */
rs_status rs_tile_load(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                       rs_error *err);
/* Writes the patches to every extent of a target whose slot has its origin in theirs. */
rs_status rs_tile_store(const rs_metadata *target, const rs_tile *tile, rs_thread *thread,
                        rs_error *err);
/* Has the effect of both on the files, but leaves nothing of use in the patches. */
rs_status rs_tile_forward(const rs_metadata *target, const rs_metadata *source, const rs_tile *tile,
                          rs_thread *thread, rs_error *err);

/* Checks the rest of each checksum block that was read in part, or else all unchecked blocks. */
rs_status rs_metadata_finish_checks(const rs_metadata *source, bool checks_all, rs_error *err);

/* The region for a whole slot, without its spare rows. */
static inline rs_region rs_whole_region(const rs_model *model, size_t param, int slot) {
    const rs_shape *shape = &model->params.items[param].shape;
    return (rs_region){
        param, slot, {0, 0, rs_shape_rows(shape), rs_shape_cols(shape)}, param, slot};
}

#endif
