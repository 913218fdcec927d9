/* Taking a tile from a source to a target without gathering it. The tile's memory holds the
 * target's parcels instead of its patches, and the source's bytes go there slice by slice. */
#include "walk.h"

#define SLICE_BYTES (256 * RS_KIB) /* stays in a core's own cache, beside its copy */
/* Every slice looks through all fragments of the target, so a tile with more is gathered. */
#define MOST_FRAGMENTS 128

/* A parcel of the target, in the tile's memory. */
typedef struct rs_outlet {
    rs_filling filling;
    rs_strip strip;
} outlet;

/* ---- Laying the target's parcels out. ---- */

typedef struct layout {
    rs_walk walk;
    bool source_fills_in_one_pass;
    uint64_t bytes;
    uint64_t fragment_count;
} layout;

static bool fits(const layout *l) {
    return l->bytes <= l->walk.thread->outlet_bytes && l->fragment_count <= MOST_FRAGMENTS;
}

static rs_status add_outlet(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    layout *l = (layout *)w;
    uint64_t start = l->bytes;
    l->bytes += rs_parcel_room(p);
    l->fragment_count += s->count;
    if (!fits(l))
        return RS_OK;
    outlet o = {{*p, l->source_fills_in_one_pass && rs_strip_fills_in_one_pass(s, p)}, *s};
    rs_parcel_place(&o.filling.parcel, w->thread->outlet_memory + start);
    RS_PUSH(w->thread->outlets, o, &w->thread->arena, w->err);
    return RS_OK;
}

static rs_status lay_out(bool *has_room, const rs_metadata *target, const rs_tile *tile,
                         rs_thread *thread, rs_error *err) {
    layout l = {{target, thread, RS_TARGET_ALL, add_outlet, err}, .source_fills_in_one_pass = true};
    RS_EACH (f, thread->source_fragments)
        l.source_fills_in_one_pass &= rs_fills_in_one_pass(f->values.dtype, &f->values);
    thread->outlets.count = 0;
    RS_TRY(rs_find_target_fragments(thread, target, tile, err));
    RS_TRY(rs_walk_parcels(&l.walk));
    *has_room = fits(&l);
    return RS_OK;
}

/* ---- Where a parcel of the source goes. ---- */

/* Takes values in a source's parcel, and the rectangle of an outlet that they belong in. */
typedef rs_status delivery(void *state, outlet *o, rs_rect rect, const rs_matrix *values);

static rs_status deliver_patch(const rs_tile_part *patch, outlet *o, delivery *deliver,
                               void *state) {
    rs_fragment f;
    rs_fragment part;
    RS_EACH (whole, o->strip) {
        if (whole->patch->region != patch->region || !rs_meet(&f, whole->stored_box, patch))
            continue;
        if (rs_narrow(&part, &f, &o->filling.parcel))
            RS_TRY(deliver(state, o, part.stored, &part.values));
    }
    return RS_OK;
}

static rs_status for_each_delivery(const rs_thread *thread, const rs_strip *s, const rs_parcel *p,
                                   delivery *deliver, void *state) {
    RS_EACH (f, *s) {
        rs_rect stored = rs_rect_overlap(f->stored, p->stored);
        if (rs_rect_area(stored) == 0)
            continue;
        rs_tile_part patch = *f->patch;
        patch.rect = rs_box_logical(f->stored_box->shard, f->stored_box->box, stored);
        patch.values = rs_part_of(&p->staged, p->stored, stored);
        if (f->stored_box->shard->is_transposed)
            patch.values = rs_matrix_transposed(patch.values);
        RS_EACH (o, thread->outlets)
            RS_TRY(deliver_patch(&patch, o, deliver, state));
    }
    return RS_OK;
}

/* What all the deliveries of one parcel have in common. */
typedef struct course {
    outlet *outlet;  /* of the first */
    ptrdiff_t shift; /* from the parcel's memory to that outlet's */
    bool is_shift;   /* each moves its bytes, unchanged, by just that */
    bool transposes;
    uint64_t elements;
} course;

static rs_status trace(void *state, outlet *o, rs_rect rect, const rs_matrix *values) {
    course *c = state;
    const rs_parcel *p = &o->filling.parcel;
    rs_matrix place = rs_part_of(&p->staged, p->stored, rect);
    ptrdiff_t shift = place.data - values->data;
    if (!c->outlet)
        *c = (course){o, shift, .is_shift = true};
    c->transposes |= values->col_stride != 1;
    c->is_shift &= o == c->outlet && shift == c->shift && values->dtype == place.dtype &&
                   values->col_stride == 1 &&
                   (rect.rows == 1 || values->row_stride == place.row_stride);
    c->elements += rs_rect_area(rect);
    return RS_OK;
}

static bool goes_straight(const course *c, const rs_parcel *p) {
    return c->is_shift && c->elements == rs_rect_area(p->stored) && rs_parcel_is_one_run(p) &&
           rs_parcel_is_one_run(&c->outlet->filling.parcel);
}

/* ---- Moving it. ---- */

/* A read from a disk must be long, and land where its offset says. One from the page cache is a
 * copy, which may be short and land anywhere. */
typedef enum method {
    WAS_FETCHED,  /* whole, into the staging buffer */
    FETCH_SLICES, /* each into the start of that buffer */
    READ_IN_PLACE,
} method;

static rs_status put(void *state, outlet *o, rs_rect rect, const rs_matrix *values) {
    rs_walk *w = state;
    return rs_filling_put(&o->filling, rect, values, w->thread, w->err);
}

static rs_status move_slice(rs_walk *w, const rs_strip *s, rs_parcel slice, method how,
                            const course *c) {
    if (how == READ_IN_PLACE)
        return rs_filling_read(&c->outlet->filling, slice.staged.data + c->shift, &slice, w->thread,
                               w->err);
    if (how == FETCH_SLICES) {
        rs_parcel_place(&slice, w->thread->staging);
        RS_TRY(rs_parcel_fetch(&slice, w->thread, w->err));
    }
    /* The copy goes first, so that it waits for the source's and the target's memory at once. */
    RS_TRY(for_each_delivery(w->thread, s, &slice, put, w));
    return rs_parcel_check(&slice, w->thread, w->err);
}

/* A transposition needs many rows at a time, and so takes its parcel as one slice. */
static rs_status move_slices(rs_walk *w, const rs_strip *s, const rs_parcel *p, method how,
                             const course *c) {
    rs_rect all = p->stored;
    uint64_t most =
        c->transposes ? rs_rect_area(all) : SLICE_BYTES / rs_dtype_size(p->staged.dtype);
    uint64_t cols = rs_min(all.cols, most);
    uint64_t rows = most / cols;
    for (uint64_t row = all.row; row < all.row + all.rows; row += rows) {
        for (uint64_t col = all.col; col < all.col + all.cols; col += cols) {
            rs_rect rect = rs_rect_overlap(all, (rs_rect){row, col, rows, cols});
            RS_TRY(move_slice(w, s, rs_parcel_part(p, rect), how, c));
        }
    }
    return RS_OK;
}

static rs_status forward_parcel(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    course c = {0};
    bool is_cached;
    RS_TRY(for_each_delivery(w->thread, s, p, trace, &c));
    RS_TRY(rs_parcel_is_cached(&is_cached, p, w->err));
    if (!is_cached) {
        RS_TRY(rs_parcel_fetch(p, w->thread, w->err));
        return move_slices(w, s, p, WAS_FETCHED, &c);
    }
    if (!goes_straight(&c, p))
        return move_slices(w, s, p, FETCH_SLICES, &c);
    /* Recording is free now, and may start if this is all that the outlet gets. */
    rs_filling *filling = &c.outlet->filling;
    filling->records_each_part |= c.elements == rs_rect_area(filling->parcel.stored);
    return move_slices(w, s, p, READ_IN_PLACE, &c);
}

/* ---- Tiles. ---- */

typedef struct search {
    rs_walk walk;
    bool has_found;
} search;

static rs_status note_parcel(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    (void)s;
    (void)p;
    ((search *)w)->has_found = true;
    return RS_OK;
}

/* Providers fill patches, and copies are compared with patches. */
static rs_status can_do_without_patches(bool *out, const rs_metadata *source, const rs_tile *tile,
                                        rs_thread *thread, rs_error *err) {
    search copies = {{source, thread, RS_SOURCE_COPIES, note_parcel, err}, .has_found = false};
    *out = false;
    if (source->provide)
        return RS_OK;
    RS_TRY(rs_find_source_fragments(thread, source, tile, err));
    if (!source->trusts_replicas)
        RS_TRY(rs_walk_parcels(&copies.walk));
    *out = !copies.has_found;
    return RS_OK;
}

rs_status rs_tile_forward(const rs_metadata *target, const rs_metadata *source, const rs_tile *tile,
                          rs_thread *thread, rs_error *err) {
    bool skips_patches;
    RS_TRY(can_do_without_patches(&skips_patches, source, tile, thread, err));
    if (skips_patches)
        RS_TRY(lay_out(&skips_patches, target, tile, thread, err));
    if (!skips_patches) {
        RS_TRY(rs_tile_load(source, tile, thread, err));
        return rs_tile_store(target, tile, thread, err);
    }
    RS_TRY(rs_walk_parcels(&(rs_walk){source, thread, RS_SOURCE_FIRSTS, forward_parcel, err}));
    RS_EACH (o, thread->outlets)
        RS_TRY(rs_filling_write(&o->filling, thread, err));
    return RS_OK;
}
