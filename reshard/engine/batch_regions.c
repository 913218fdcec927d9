/* From the parts of a batch back to regions of the source.
 *
 * A target may store an element several times, in different batches, and the source's checksums
 * must see it once. So one of its places counts as the first, and the batch with that place checks
 * the element. Another batch that needs it reads it in a repeated region. */
#include "parts.h"

#include "tiling.h"

/* A rectangle that a batch needs, within one of the conversion's regions. It is transposed if the
 * source is, so that its rows are the source's. */
typedef struct needed_rect {
    const rs_region *region;
    rs_rect rect;
    bool is_checked;
} needed_rect;

typedef RS_ARRAY(needed_rect) needed_rects;

typedef struct inversion {
    const rs_parts *parts;
    const rs_pass *pass;
    bool is_second_time;
    needed_rects needs;
    RS_ARRAY(rs_region *) by_products; /* regions that the conversion does not have */
    rs_arena *arena;
} inversion;

int rs_checked_slot(const rs_metadata *target, size_t param, int origin) {
    const rs_param *own = &target->model.params.items[param];
    int found = -1;
    for (int slot = 0; slot < target->model.slot_count; slot++)
        if (rs_param_has_tensor(own, slot) && own->slots[slot].origin == origin &&
            (found < 0 || slot == origin) &&
            rs_metadata_stored_boxes(target, param, slot).count > 0)
            found = slot;
    return found;
}

/* ---- What the parts hold. ---- */

/* Moves the edges of a range to those of the grains that begin at `first`: its end up, and its
 * start down or up. Ranges that cover a region once still do so with their starts moved up. */
static void snap(uint64_t *start, uint64_t *size, uint64_t first, uint64_t count, uint64_t grain,
                 bool moves_up) {
    uint64_t end = rs_min(rs_round_up(*start + *size - first, grain), count);
    uint64_t begin = rs_min((*start - first + (moves_up ? grain - 1 : 0)) / grain * grain, end);
    *start = first + begin;
    *size = end - begin;
}

static rs_status add_need(inversion *in, const rs_region *region, rs_rect rect, bool is_checked,
                          rs_error *err) {
    rs_rect whole = region->rect;
    rs_rect common = rs_rect_overlap(rect, whole);
    if (rs_rect_area(common) == 0)
        return RS_OK;
    rs_grain grain = rs_region_grain(in->pass, region);
    bool is_column_major = rs_region_is_column_major(in->pass, region);
    for (int checks = is_checked && grain.rows * grain.cols == 1; checks <= is_checked; checks++) {
        rs_rect r = common;
        snap(&r.row, &r.rows, whole.row, whole.rows, grain.rows, checks);
        snap(&r.col, &r.cols, whole.col, whole.cols, grain.cols, checks);
        needed_rect added = {.region = region,
                             .rect = is_column_major ? rs_rect_transposed(r) : r,
                             .is_checked = checks};
        if (rs_rect_area(r) > 0)
            RS_PUSH(in->needs, added, in->arena, err);
    }
    return RS_OK;
}

/* Its operation's other results may lie in any batch, so here it is computed on its own. */
static rs_status add_by_product(inversion *in, size_t param, int slot, rs_rect rect,
                                rs_error *err) {
    RS_EACH (region, in->by_products)
        if ((*region)->param == param)
            return add_need(in, *region, rect, false, err);
    rs_region *region;
    RS_NEW(region, 1, in->arena, err);
    *region = rs_whole_region(&in->pass->other->model, param, slot);
    RS_PUSH(in->by_products, region, in->arena, err);
    return add_need(in, region, rect, false, err);
}

static rs_status add_rect(inversion *in, size_t param, int slot, rs_rect rect, bool is_replica,
                          rs_error *err) {
    const rs_metadata *target = in->pass->other;
    const rs_region *const *regions = in->parts->regions.items;
    int origin = target->model.params.items[param].slots[slot].origin;
    const rs_derivation *derivation = rs_derivation_of(in->pass->source, param, origin);
    if (derivation && derivation->operation->is_by_product)
        return add_by_product(in, param, origin, rect, err);
    bool is_checked =
        !is_replica && !in->is_second_time && slot == rs_checked_slot(target, param, origin);
    size_t low = 0;
    for (size_t high = in->parts->regions.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (regions[middle]->param < param)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < in->parts->regions.count && regions[low]->param == param; low++)
        if (regions[low]->slot == origin)
            RS_TRY(add_need(in, regions[low], rect, is_checked, err));
    return RS_OK;
}

/* The stored box of one box of an extent's shard, or NULL. They are sorted by shard, then box. A
 * slot with a shape of its own has one, whose box is not the shard's. */
static const rs_stored_box *find_stored_box(const rs_metadata *target, const rs_extent *extent,
                                            const rs_box *box) {
    rs_stored_boxes all = rs_metadata_stored_boxes(target, box->param, extent->slot);
    bool has_own_shape = target->model.params.items[box->param].slots[extent->slot].shape;
    for (size_t low = 0, high = all.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const rs_stored_box *found = &all.items[middle];
        uint32_t shard = found->extents.items[0].shard;
        if (shard == extent->shard && (has_own_shape || found->box == box))
            return found;
        if (shard != extent->shard ? shard < extent->shard : found->box < box)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

static rs_status add_extent(inversion *in, const rs_extent *extent, rs_error *err) {
    const rs_metadata *target = in->pass->other;
    RS_EACH (box, target->layout.shards.items[extent->shard].boxes) {
        const rs_stored_box *stored = find_stored_box(target, extent, box);
        for (uint64_t at = extent->begin; stored && at < extent->begin + extent->count;) {
            rs_rect rows =
                rs_rect_of_range(at, extent->begin + extent->count, rs_shard_cols(stored->shard));
            rs_rect rect = rs_box_logical(stored->shard, stored->box, rows);
            at += rs_rect_area(rows);
            if (rs_rect_area(rect) > 0)
                RS_TRY(add_rect(in, box->param, extent->slot, rect,
                                extent->is_replica || stored->is_replica, err));
        }
    }
    return RS_OK;
}

static int by_element(const void *left, const void *right) {
    const rs_extent *a = left;
    const rs_extent *b = right;
    if (a->shard != b->shard)
        return rs_compare_u64(a->shard, b->shard);
    if (a->slot != b->slot || a->is_replica != b->is_replica)
        return a->slot != b->slot ? a->slot - b->slot : a->is_replica - b->is_replica;
    return rs_compare_u64(a->begin, b->begin);
}

/* Joins the flat ranges of neighbouring ranks first, which leaves few rectangles. */
static rs_status add_parts(inversion *in, const rs_batch *batch, rs_error *err) {
    rs_extents held = {0};
    rs_extents found = {0};
    RS_EACH (pointer, batch->parts) {
        const rs_file_part *part = *pointer;
        RS_TRY(rs_file_index_find(&found, &in->parts->index, part->file, part->offset,
                                  part->offset + part->size, in->arena, err));
        RS_EACH (extent, found)
            RS_PUSH(held, rs_extent_within(in->pass->other, extent, part), in->arena, err);
    }
    RS_SORT(held, by_element);
    for (size_t i = 0; i < held.count;) {
        rs_extent joined = held.items[i];
        for (i++; i < held.count; i++) {
            const rs_extent *next = &held.items[i];
            if (next->shard != joined.shard || next->slot != joined.slot ||
                next->is_replica != joined.is_replica || next->begin > joined.begin + joined.count)
                break;
            joined.count = rs_max(joined.count, next->begin + next->count - joined.begin);
        }
        RS_TRY(add_extent(in, &joined, err));
    }
    return RS_OK;
}

/* ---- The union of the needs of one region, as disjoint rectangles with the longest rows. ---- */

/* A column at which a need begins or ends. */
typedef struct edge {
    uint64_t col;
    int change;
    bool is_checked;
} edge;

typedef struct sweep {
    RS_ARRAY(uint64_t) rows; /* at which needs begin or end */
    RS_ARRAY(edge) edges;    /* of the needs that cross one band of rows */
    needed_rects united;
    rs_arena *arena;
} sweep;

static int by_number(const void *a, const void *b) {
    return rs_compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

static int by_column(const void *a, const void *b) {
    return rs_compare_u64(((const edge *)a)->col, ((const edge *)b)->col);
}

/* Whether `b` lies under `a`, with the same columns, and no rows between them. */
static bool continues(const needed_rect *a, const needed_rect *b) {
    return a->region == b->region && a->is_checked == b->is_checked && a->rect.col == b->rect.col &&
           a->rect.cols == b->rect.cols && b->rect.row - a->rect.row <= a->rect.rows;
}

static rs_status add_run(sweep *s, needed_rect run, rs_error *err) {
    for (size_t i = s->united.count; i-- > 0;) {
        if (continues(&s->united.items[i], &run)) {
            s->united.items[i].rect.rows += run.rect.rows;
            return RS_OK;
        }
    }
    RS_PUSH(s->united, run, s->arena, err);
    return RS_OK;
}

static rs_status unite_band(sweep *s, const needed_rects *all, uint64_t row, uint64_t end,
                            rs_error *err) {
    s->edges.count = 0;
    RS_EACH (n, *all) {
        if (n->rect.row > row || n->rect.row + n->rect.rows < end)
            continue;
        edge left = {.col = n->rect.col, .change = 1, .is_checked = n->is_checked};
        edge right = {.col = left.col + n->rect.cols, .change = -1, .is_checked = n->is_checked};
        RS_PUSH(s->edges, left, s->arena, err);
        RS_PUSH(s->edges, right, s->arena, err);
    }
    RS_SORT(s->edges, by_column);
    int depth[2] = {0}; /* of the repeated needs, and of the checked */
    needed_rect run = {.region = all->items[0].region, .rect = {.row = row, .rows = end - row}};
    bool is_open = false;
    for (size_t i = 0; i < s->edges.count; i++) {
        const edge *e = &s->edges.items[i];
        depth[e->is_checked] += e->change;
        bool is_needed = depth[false] + depth[true] > 0;
        if ((i + 1 < s->edges.count && e[1].col == e->col) ||
            (is_open && is_needed && run.is_checked == (depth[true] > 0)))
            continue;
        run.rect.cols = e->col - run.rect.col;
        if (is_open)
            RS_TRY(add_run(s, run, err));
        is_open = is_needed;
        run.rect.col = e->col;
        run.is_checked = depth[true] > 0;
    }
    return RS_OK;
}

static rs_status unite(sweep *s, const needed_rects *all, rs_error *err) {
    s->rows.count = 0;
    s->united.count = 0;
    RS_EACH (n, *all) {
        RS_PUSH(s->rows, n->rect.row, s->arena, err);
        RS_PUSH(s->rows, n->rect.row + n->rect.rows, s->arena, err);
    }
    RS_SORT(s->rows, by_number);
    for (size_t i = 1; i < s->rows.count; i++)
        if (s->rows.items[i - 1] < s->rows.items[i])
            RS_TRY(unite_band(s, all, s->rows.items[i - 1], s->rows.items[i], err));
    return RS_OK;
}

static int by_region_and_columns(const void *left, const void *right) {
    const needed_rect *a = left;
    const needed_rect *b = right;
    const uint64_t keys[][2] = {{(uintptr_t)a->region, (uintptr_t)b->region},
                                {a->is_checked, b->is_checked},
                                {a->rect.col, b->rect.col},
                                {a->rect.cols, b->rect.cols},
                                {a->rect.row, b->rect.row}};
    for (size_t i = 0; i < RS_COUNT(keys); i++)
        if (keys[i][0] != keys[i][1])
            return rs_compare_u64(keys[i][0], keys[i][1]);
    return 0;
}

/* The sweep is quadratic, so needs that lie under each other are joined before it. */
static void join_rows(needed_rects *all) {
    size_t kept = 0;
    RS_SORT(*all, by_region_and_columns);
    RS_EACH (n, *all) {
        needed_rect *last = kept > 0 ? &all->items[kept - 1] : NULL;
        if (last && continues(last, n))
            last->rect.rows = rs_max(last->rect.rows, n->rect.row + n->rect.rows - last->rect.row);
        else
            all->items[kept++] = *n;
    }
    all->count = kept;
}

rs_status rs_batch_regions(rs_regions *out, const rs_parts *parts, const rs_batch *batch,
                           const rs_pass *pass, bool is_second_time, rs_arena *arena,
                           rs_error *err) {
    inversion in = {.parts = parts, .pass = pass, .is_second_time = is_second_time, .arena = arena};
    sweep s = {.arena = arena};
    RS_TRY(add_parts(&in, batch, err));
    join_rows(&in.needs);
    for (size_t at = 0; at < in.needs.count;) {
        needed_rects same = {.items = &in.needs.items[at]};
        for (; at < in.needs.count && in.needs.items[at].region == same.items->region; at++)
            same.count++;
        RS_TRY(unite(&s, &same, err));
        bool is_column_major = rs_region_is_column_major(pass, same.items->region);
        RS_EACH (n, s.united) {
            rs_region region = *n->region;
            region.rect = is_column_major ? rs_rect_transposed(n->rect) : n->rect;
            region.is_repeated = !n->is_checked;
            RS_PUSH(*out, region, arena, err);
        }
    }
    RS_EACH (region, batch->unstored)
        RS_PUSH(*out, **region, arena, err);
    return RS_OK;
}
