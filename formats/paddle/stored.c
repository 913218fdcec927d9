/* Shards and keys of tensors that are stored under their structure names. */
#include "structured.h"

static rs_shard without_boxes(const rs_shard *shard) {
    rs_shard empty = *shard;
    memset(&empty.boxes, 0, sizeof empty.boxes);
    return empty;
}

static rs_status add_shard(size_t *out, rs_metadata *metadata, const rs_shard *shard,
                           rs_error *err) {
    *out = metadata->layout.shards.count;
    RS_PUSH(metadata->layout.shards, *shard, metadata->arena, err);
    return RS_OK;
}

void rs_flatten_stack(rs_shard *shard) {
    const uint64_t *dims = shard->shape.dims;
    if (shard->shape.ndim == 3 && rs_is_flat_stack(shard->name))
        rs_shard_reshape(shard, &(rs_shape){2, {dims[0] * dims[1], dims[2]}}, dims[2]);
}

rs_status rs_add_transposed_shard(size_t *out, rs_metadata *metadata, size_t whole, rs_error *err) {
    const rs_shard *original = &metadata->layout.shards.items[whole];
    rs_rect all = {.rows = rs_shard_rows(original), .cols = rs_shard_cols(original)};
    rs_shard shard;
    RS_TRY(rs_shard_part(&shard, original, all, true, metadata->arena, err));
    return add_shard(out, metadata, &shard, err);
}

rs_status rs_add_box_shard(size_t *out, rs_metadata *metadata, size_t whole,
                           const rs_dist_box *dist_box, rs_error *err) {
    rs_shard shard;
    RS_TRY(rs_shard_window(&shard, &metadata->layout.shards.items[whole], dist_box->offset,
                           &dist_box->shape, RS_MOST_STORED_RUNS, metadata->arena, err));
    return add_shard(out, metadata, &shard, err);
}

rs_status rs_add_rank_order_shard(size_t *out, rs_metadata *metadata, size_t whole,
                                  const rs_recipe *recipe, int ranks, rs_error *err) {
    rs_shard shard = without_boxes(&metadata->layout.shards.items[whole]);
    rs_recipe cut = *recipe;
    cut.split = 0; /* as the files show, also where the rules leave the tensor whole */
    RS_NEW(cut.parts.items, cut.parts.count, metadata->arena, err);
    for (size_t i = 0; i < cut.parts.count; i++) {
        cut.parts.items[i] = recipe->parts.items[i];
        cut.parts.items[i].units = cut.parts.items[i].rows;
    }
    uint64_t slices = rs_max(cut.parts.count / cut.part_count, 1);
    for (int rank = 0; rank < ranks; rank++) {
        rs_shard part;
        RS_TRY(
            rs_recipe_shard(&part, &cut, &metadata->model, rank, ranks, 0, metadata->arena, err));
        rs_rect slice = {.rows = rs_shard_rows(&part) / slices, .cols = rs_shard_cols(&part)};
        for (uint64_t i = 0; i < slices; i++, slice.row += slice.rows) {
            rs_rect to = part.is_transposed
                             ? (rs_rect){.row = slice.row, .col = rank * slice.cols}
                             : (rs_rect){.row = slice.row * ranks + rank * slice.rows};
            RS_TRY(rs_shard_take(&shard, to, &part, slice, metadata->arena, err));
        }
    }
    return add_shard(out, metadata, &shard, err);
}

rs_status rs_order_adapter(size_t *shard, rs_metadata *metadata, int tp, rs_error *err) {
    const rs_recipe *recipe =
        rs_layout_recipe(&metadata->layout, metadata->layout.shards.items[*shard].name);
    if (tp <= 1 || !rs_recipe_is_in_rank_order(recipe) || !recipe->adapter)
        return RS_OK;
    return rs_add_rank_order_shard(shard, metadata, *shard, recipe, tp, err);
}

rs_status rs_state_key(const char **out, const rs_model *model, const char *name, char separator,
                       int slot, rs_arena *arena, rs_error *err) {
    return rs_arena_printf(out, arena, err, "%s%c%s_0", name, separator,
                           rs_accumulator_of_slot(model->slot_names[slot]));
}

rs_status rs_state_key_parse(const char **name, int *slot, rs_metadata *metadata, const char *key,
                             char separator, rs_arena *arena, rs_error *err) {
    const char *word = strrchr(key, separator);
    if (!word || !rs_ends_with(word + 1, "_0"))
        return rs_fail(err, RS_EUNSUPPORTED, "'%s' is not an optimizer's key, NAME%cSTATE_0", key,
                       separator);
    RS_TRY(rs_arena_printf(name, arena, err, "%.*s", (int)(word - key), key));
    RS_TRY(rs_arena_printf(&word, arena, err, "%.*s", (int)(strlen(word) - 3), word + 1));
    RS_TRY(
        rs_model_slot(slot, &metadata->model, rs_slot_of_accumulator(word), metadata->arena, err));
    if (*slot <= RS_MASTER)
        return rs_fail(err, RS_EUNSUPPORTED, "'%s' is no state of a known optimizer", key);
    return RS_OK;
}
