/* Moving a tile between its patches and the files of the metadata, through the staging buffer. */
#include "walk.h"

/* ---- Loading. ---- */

static rs_status load_parcel(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    rs_fragment part;
    RS_TRY(rs_parcel_read(p, w->thread, w->err));
    RS_EACH (f, *s) {
        if (!rs_narrow(&part, f, p))
            continue;
        rs_matrix staged = rs_part_of(&p->staged, p->stored, part.stored);
        rs_matrix_copy(&part.values, &staged);
    }
    return RS_OK;
}

static rs_status fail_replica(const rs_parcel *p, const rs_fragment *f, rs_difference difference,
                              rs_error *err) {
    const rs_metadata *metadata = p->metadata;
    const rs_stored_box *first =
        rs_metadata_stored_boxes(metadata, f->patch->param, f->stored_box->slot).items;
    bool is_head = !rs_same(first->shard->name, f->stored_box->shard->name) &&
                   metadata->model.params.items[f->patch->param].aliases.count > 0 &&
                   rs_cell_count(&metadata->layout.topology) == 1;
    /* No accident changes most of a tensor. */
    if (is_head && difference.count > rs_rect_area(f->stored) / 2)
        return rs_fail(err, RS_EUSAGE,
                       "%s: '%s' and '%s' differ, by up to %g, though the config ties them; if "
                       "they were trained apart, give a --config with \"tie_word_embeddings\": "
                       "false",
                       metadata->path, f->stored_box->shard->name, first->shard->name,
                       difference.largest);
    uint64_t element =
        (f->stored.row + difference.row) * rs_shape_cols(&f->stored_box->shard->shape) +
        f->stored.col + difference.col;
    return rs_fail(err, RS_ECORRUPT,
                   "copies of the %s of '%s' differ: '%s' in %s is not as in %s, first at element "
                   "%" PRIu64 ", by up to %g; if the files do belong together, --replicas first "
                   "takes the first copy",
                   metadata->model.slot_names[f->stored_box->slot],
                   metadata->model.params.items[f->patch->param].name, f->stored_box->shard->name,
                   metadata->files.items[p->extent->file]->path,
                   metadata->files.items[first->extents.items[0].file]->path, element,
                   difference.largest);
}

static rs_status compare_parcel(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    rs_fragment part;
    RS_TRY(rs_parcel_read(p, w->thread, w->err));
    RS_EACH (f, *s) {
        if (!rs_narrow(&part, f, p))
            continue;
        rs_matrix staged = rs_part_of(&p->staged, p->stored, part.stored);
        rs_difference found = rs_matrix_compare(&part.values, &staged);
        if (found.count > 0)
            RS_TRY(rs_tolerate(w->metadata->faults, fail_replica(p, &part, found, w->err), w->err));
    }
    return RS_OK;
}

static rs_status ask_provider(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                              rs_error *err) {
    RS_EACH (patch, *tile) {
        const rs_slot *slots = source->model.params.items[patch->param].slots;
        int stored = slots[patch->slot].origin;
        RS_TRY(source->provide(source, &patch->values, patch->param, stored, patch->rect, err));
        if (source->files.count > 0)
            thread->bytes_read += rs_rect_area(patch->rect) * rs_dtype_size(slots[stored].dtype);
    }
    return RS_OK;
}

rs_status rs_tile_load(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                       rs_error *err) {
    if (source->provide)
        return ask_provider(source, tile, thread, err);
    RS_TRY(rs_find_source_fragments(thread, source, tile, err));
    RS_TRY(rs_walk_parcels(&(rs_walk){source, thread, RS_SOURCE_FIRSTS, load_parcel, err}));
    if (source->trusts_replicas)
        return RS_OK;
    return rs_walk_parcels(&(rs_walk){source, thread, RS_SOURCE_COPIES, compare_parcel, err});
}

/* ---- Storing. ---- */

static rs_status store_parcel(rs_walk *w, const rs_strip *s, const rs_parcel *p) {
    rs_filling filling = {*p, rs_strip_fills_in_one_pass(s, p)};
    rs_fragment part;
    RS_EACH (f, *s)
        if (rs_narrow(&part, f, p))
            RS_TRY(rs_filling_put(&filling, part.stored, &part.values, w->thread, w->err));
    return rs_filling_write(&filling, w->thread, w->err);
}

rs_status rs_tile_store(const rs_metadata *target, const rs_tile *tile, rs_thread *thread,
                        rs_error *err) {
    RS_TRY(rs_find_target_fragments(thread, target, tile, err));
    return rs_walk_parcels(&(rs_walk){target, thread, RS_TARGET_ALL, store_parcel, err});
}
