/* The read path: filling a tile's values from a source. */
#include "io_item.h"

#include "family/family.h"

static rs_status fail_replica(const rs_io_item *read, const rs_overlap *overlap,
                              rs_difference difference, rs_error *err) {
    const rs_metadata *source = read->metadata;
    const rs_stored_box *replica = overlap->stored_box;
    const rs_param *param = &source->model.params.items[overlap->part->param];
    const rs_stored_box *first =
        rs_metadata_stored_boxes(source, overlap->part->param, replica->slot).items;
    bool is_tied_head = !rs_same(first->shard->name, replica->shard->name) &&
                        param->aliases.count > 0 && rs_cell_count(&source->layout.topology) == 1;
    const rs_shard *pair[] = {first->shard, replica->shard};
    for (size_t i = 0; is_tied_head && i < RS_COUNT(pair); i++) {
        const rs_recipe *recipe = rs_layout_recipe(&source->layout, pair[i]->name);
        if (recipe && recipe->is_tied && recipe->is_optional)
            return rs_fail(
                err, RS_EUSAGE,
                "%s: '%s' is not a copy of '%s', but differs by up to %g; if they were "
                "trained apart, give a --config whose list \"" RS_UNTIED_WEIGHTS "\" has \"%s\"",
                source->path, pair[i]->name, pair[1 - i]->name, difference.largest, pair[i]->name);
    }
    /* Damage would not change most of a tensor. */
    if (is_tied_head && difference.count > rs_rect_area(overlap->stored) / 2)
        return rs_fail(err, RS_EUSAGE,
                       "%s: '%s' and '%s' differ, by up to %g, though the config ties them; if "
                       "they were trained apart, give a --config with \"tie_word_embeddings\": "
                       "false",
                       source->path, replica->shard->name, first->shard->name, difference.largest);
    uint64_t step = replica->box->gap + 1;
    uint64_t row =
        overlap->stored.row + difference.row * (replica->shard->is_transposed ? 1 : step);
    uint64_t col =
        overlap->stored.col + difference.col * (replica->shard->is_transposed ? step : 1);
    uint64_t element = row * rs_shard_cols(replica->shard) + col;
    return rs_fail(err, RS_ECORRUPT,
                   "copies of the %s of '%s' differ: '%s' in %s is not as in %s, first at element "
                   "%" PRIu64 ", by up to %g; if the files do belong together, --replicas first "
                   "takes the first copy",
                   source->model.slot_names[replica->slot], param->name, replica->shard->name,
                   source->files.items[read->extent.file]->path,
                   source->files.items[rs_extent_first_file(first->extents.items)]->path, element,
                   difference.largest);
}

/* Reads an item, and copies it into the tile, or compares it with the tile if it is a replica. */
static rs_status load_item(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    RS_TRY(rs_read_item_fetch(read, thread, err));
    RS_TRY(rs_read_item_check(read, thread, err));
    RS_EACH (whole, read->overlaps) {
        rs_overlap overlap;
        if (!rs_overlap_clip(&overlap, whole, read->stored))
            continue;
        rs_matrix stored = rs_without_gaps(rs_part_of(&read->buffer, read->stored, overlap.stored),
                                           &overlap.values);
        if (!read->is_replica) {
            rs_matrix_copy(&overlap.values, &stored);
            continue;
        }
        rs_difference difference = rs_matrix_compare(&overlap.values, &stored);
        if (difference.count > 0)
            RS_TRY(rs_tolerate(thread->policy.faults, fail_replica(read, &overlap, difference, err),
                               err));
    }
    return RS_OK;
}

/* For values that are not plain bytes in files: compressed, strided, computed, or in memory. */
static rs_status load_from_provider(const rs_metadata *source, const rs_tile *tile,
                                    rs_thread *thread, rs_error *err) {
    RS_EACH (part, *tile) {
        const rs_slot *slots = source->model.params.items[part->param].slots;
        int origin = slots[part->slot].origin;
        RS_TRY(source->provide(source, &part->values, part->param, origin, part->rect, err));
        if (source->files.count > 0)
            thread->bytes_read += rs_rect_area(part->rect) * rs_dtype_size(slots[origin].dtype);
    }
    return RS_OK;
}

static rs_status load_stored(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                             rs_error *err) {
    if (source->provide)
        return load_from_provider(source, tile, thread, err);
    RS_TRY(rs_plan_reads(thread, source, tile, err));
    RS_EACH (read, thread->reads.items)
        if (!read->is_replica)
            RS_TRY(load_item(read, thread, err));
    RS_EACH (read, thread->reads.items)
        if (read->is_replica)
            RS_TRY(load_item(read, thread, err));
    return RS_OK;
}

rs_status rs_tile_load(const rs_metadata *source, const rs_tile *tile, rs_thread *thread,
                       rs_error *err) {
    const rs_metadata *stored = rs_metadata_stored(source);
    if (!rs_tile_is_derived(source, tile))
        return load_stored(stored, tile, thread, err);
    RS_EACH (part, *tile) {
        if (!rs_derivation_of(source, part->param, part->slot))
            RS_TRY(load_stored(stored, &(rs_tile){.items = part, .count = 1}, thread, err));
        else if (!part->is_by_product)
            RS_TRY(rs_part_derive(source, part, thread, err));
    }
    return RS_OK;
}
