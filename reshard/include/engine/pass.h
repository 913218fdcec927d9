/* The executor. A pass cuts regions of a source into tiles, and a pool of threads works through
 * them. Each tile is either copied to a target's files, or loaded and given to a visitor, which
 * compares, hashes or encodes it.
 *
 * A target's files get their full size first, which reserves the space and makes padding zero.
 * Small tiles give long runs, except in a transposition: its runs grow only with the tile's side,
 * so it takes all the memory allowed. Long runs use direct I/O, which needs the same offset within
 * a page in memory and in the file. One copy is therefore unavoidable. It is made in slices that
 * stay in the core's cache while both checksums are taken. */
#ifndef RS_ENGINE_PASS_H
#define RS_ENGINE_PASS_H

#include "store/read_log.h"
#include "store/read_terms.h"
#include "tensor/derived.h"

/* A rectangle of one slot of a parameter, which a pass is to read. The regions of a pass should not
 * share stored bytes, since checksums are cheapest when each byte is read once. */
typedef struct rs_region {
    size_t param;
    int slot;
    rs_rect rect;
    size_t other_param; /* the matching parameter and slot of the pass's `other` metadata */
    int other_slot;
    bool is_repeated; /* another region of the pass checks its bytes and compares its replicas */
} rs_region;

typedef RS_ARRAY(rs_region) rs_regions;

/* The region of a whole slot, without its spare rows. */
static inline rs_region rs_whole_region(const rs_model *model, size_t param, int slot) {
    const rs_shape *shape = rs_slot_shape(&model->params.items[param], slot);
    return (rs_region){.param = param,
                       .slot = slot,
                       .rect = rs_shape_rect(shape),
                       .other_param = param,
                       .other_slot = slot};
}

/* The shards of one stored checkpoint that a pass does not read whole and exactly once. */
typedef struct rs_uncounted_shards {
    const rs_metadata *checkpoint;
    uint16_t *slots; /* (shards), with a bit for each such slot */
} rs_uncounted_shards;

typedef RS_ARRAY(rs_uncounted_shards) rs_uncounted;

/* What a tile holds of one region. */
typedef struct rs_tile_part {
    const rs_region *region;
    size_t param; /* the region's, until a visitor changes them to load something else */
    int slot;
    rs_rect rect;     /* in the parameter */
    rs_matrix values; /* (rect.rows, rect.cols), in the thread's tile buffer */
    /* Only when a tile is copied: where a derived part's by-product goes, which is the values of a
     * further part. */
    rs_matrix by_product;
    bool is_by_product;
} rs_tile_part;

/* The unit of work. It has one part, or one for each of the parameters that are stored fused. */
typedef RS_ARRAY(rs_tile_part) rs_tile;

/* A CRC term, with the file of the source or of the target that it belongs to. */
typedef struct rs_file_term {
    rs_term term;
    uint32_t file;
    bool is_written; /* so the file is the target's */
} rs_file_term;

typedef RS_ARRAY(rs_file_term) rs_file_terms;

/* Adds `other` to `sum` if both are of one block, and says whether they are. */
static inline bool rs_file_term_merge(rs_file_term *sum, const rs_file_term *other) {
    if (sum->file != other->file || sum->is_written != other->is_written ||
        sum->term.block != other->term.block)
        return false;
    sum->term.bytes += other->term.bytes;
    sum->term.value ^= other->term.value;
    return true;
}

/* The reads or the writes of one tile; see io_item.h. */
typedef struct rs_io_plan {
    RS_ARRAY(struct rs_overlap) overlaps;
    RS_ARRAY(struct rs_io_item) items;
} rs_io_plan;

#define RS_MAX_DERIVATION_DEPTH 8

typedef RS_ARRAY(char) rs_work;

/* The state of one thread of a pass. Its arrays are reused from tile to tile. */
typedef struct rs_thread {
    struct rs_pool *pool;
    uint64_t tile_index;
    char *staging; /* holds one read item or write item; aligned for direct I/O */
    size_t staging_bytes;
    char *tile_buffer;        /* holds the tile's values, or else all its write items */
    size_t tile_buffer_bytes; /* the largest tile, and slack for the write items' alignment */
    char *second_tile;        /* as large as the largest tile, if the pass asked for it */
    rs_arena arena;           /* lives as long as the pass */
    rs_io_plan reads;
    rs_io_plan writes;
    RS_ARRAY(struct rs_rect_copy) copies; /* from one read item to the write items */
    RS_ARRAY(struct rs_chunk) chunks;     /* of the tile, for an encoded target */
    RS_ARRAY(char) encoded;               /* their bytes */
    rs_file_terms terms;                  /* what the tile added to checksums, for the journal */
    bool keeps_terms;
    rs_work work[RS_MAX_DERIVATION_DEPTH]; /* of each level of derivations */
    rs_work by_products;
    uint64_t work_bytes; /* for all levels together */
    int depth;
    const struct rs_filling *filling;     /* the parts that tiles are copied to; NULL for files */
    const struct rs_prefetch *prefetch;   /* what is already read for the tile, or NULL */
    bool is_repeating;                    /* the tile's regions are repeated */
    bool is_rereading;                    /* see rs_input */
    const rs_metadata *source;            /* the pass's */
    const struct rs_transport *transport; /* the pass's */
    rs_read_policy policy;                /* the pass's */
    rs_read_terms *read_terms;            /* the pass's */
    rs_uncounted uncounted;               /* the pass's */
    rs_read_log *read_log;                /* the pool's, as is the next */
    struct rs_input_cache *input_cache;
    uint64_t bytes_read;
} rs_thread;

/* Called about six times a second, on the calling thread. Returning false cancels the work. */
typedef bool rs_progress(void *state, uint64_t bytes_done, uint64_t bytes_total);

#define RS_DEFAULT_MEMORY (256 * RS_MIB)
#define RS_DEFAULT_BUCKET_MEMORY (384 * RS_MIB)
#define RS_LEAST_MEMORY (64 * RS_KIB)

typedef struct rs_resources {
    uint64_t memory;           /* for all buffers; 0 for the default */
    int threads;               /* 0 for the default */
    uint64_t journal_interval; /* bytes of work between records; 0 for the default */
    uint64_t part_bytes;       /* if not 0, even files are written in parts, of about this size */
    rs_progress *progress;
    void *progress_state;
} rs_resources;

typedef struct rs_pass {
    const rs_metadata *source;
    /* The target, or the other side of a comparison. Tiles are shaped to suit both. May be NULL. */
    const rs_metadata *other;
    rs_regions regions;
    struct rs_journal *journal; /* records finished tiles, and skips earlier runs'; may be NULL */
    /* If not NULL, this process does only its range of the tiles, and the caller gathers and
     * finishes the checksums. Needs a journal. */
    const struct rs_transport *transport;
    /* If not NULL, it takes the CRC terms of what is read, so the source stays unchanged and may be
     * shared. The caller then checks the blocks that were read in part. */
    rs_read_terms *read_terms;
    rs_uncounted uncounted; /* may be empty, if the regions leave out no part of a block */
    rs_read_policy policy;
    bool needs_second_tile;
    bool fills_parts; /* its target is in memory, where short runs cost little */
    /* If not 0, the pass is ordered: its tiles are cut to this size, whatever the resources, and
     * each visit calls rs_thread_run_in_order once. */
    uint64_t ordered_tile_bytes;
    bool checks_everything; /* also the checksums of bytes that no region needs */
    /* Gets each loaded tile, on several threads at once, and may change it. If NULL, each tile is
     * copied to the files of `other`, and the regions must name slots that are their own origins.
     */
    rs_status (*visit)(void *state, rs_tile *tile, rs_thread *thread, rs_error *err);
    /* For a visitor that loads more: changes a tile's parts to the slots that it will load, and
     * returns their metadata. It serves only to read ahead from a bucket. May be NULL. */
    const rs_metadata *(*second_load)(const struct rs_pass *pass, rs_tile *tile);
    void *state;
    uint64_t bytes_read; /* set by rs_pass_run */
} rs_pass;

/* The most bytes that a tile of the source may hold with these resources. */
uint64_t rs_resources_tile_bytes(const rs_resources *resources, const rs_metadata *source);
/* Bytes of the buffers that rs_pass_run would allocate. */
rs_status rs_pass_memory(uint64_t *out, const rs_pass *pass, const rs_resources *resources,
                         rs_error *err);
/* Also checks the checksums of all that it reads, and compares replicas. */
rs_status rs_pass_run(rs_pass *pass, const rs_resources *resources, rs_error *err);

/* ---- The source's checksums (source_checks.c). ---- */

/* For regions that begin at the first row of their slots, and have whole rows. */
rs_status rs_find_uncounted(rs_uncounted *out, const rs_metadata *source, rs_regions regions,
                            rs_arena *arena, rs_error *err);
bool rs_extent_is_counted(const rs_extent *extent, const rs_metadata *checkpoint,
                          rs_uncounted uncounted);
/* Checks the rest of each block that the pass has touched, or else all unchecked blocks. */
rs_status rs_pass_finish_checks(const rs_pass *pass, rs_error *err);

/* ---- For visitors. ---- */

/* Runs `step` once the steps of all earlier tiles have run. */
rs_status rs_thread_run_in_order(rs_thread *thread,
                                 rs_status (*step)(void *, rs_thread *, rs_error *), void *state,
                                 rs_error *err);

/* What to add to a part's address to reach the same place in the second tile. */
static inline ptrdiff_t rs_second_tile_shift(const rs_tile *tile, const rs_thread *thread) {
    return tile->count > 0 ? thread->second_tile - tile->items[0].values.data : 0;
}

/* Fills the values of the tile's parts from a source, and compares the source's replicas. */
rs_status rs_tile_load(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                       rs_error *err);

#endif
