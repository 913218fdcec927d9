/* Shards and keys of tensors that are stored under their structure names. */
#include "structured.h"

/* A part that is cut along a third axis needs one box for each index of the second. */
#define MOST_RUNS 65536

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

rs_status rs_add_transposed_shard(size_t *out, rs_metadata *metadata, size_t whole, rs_error *err) {
    const rs_shard *original = &metadata->layout.shards.items[whole];
    rs_shard shard = without_boxes(original);
    shard.is_transposed = !original->is_transposed;
    shard.shape = (rs_shape){2, {original->shape.dims[1], original->shape.dims[0]}};
    RS_EACH (box, original->boxes) {
        rs_box turned = {box->param, box->rect, box->stored_col, box->stored_row};
        RS_PUSH(shard.boxes, turned, metadata->arena, err);
    }
    return add_shard(out, metadata, &shard, err);
}

/* Gives `shard` what `from` has in a window of its matrix, with the window's corner at `to`. */
static rs_status take_window(rs_shard *shard, rs_rect to, const rs_shard *from, rs_rect window,
                             rs_arena *arena, rs_error *err) {
    RS_EACH (box, from->boxes) {
        rs_rect stored = rs_box_stored(from, box, box->rect);
        rs_rect part = rs_rect_overlap(stored, window);
        if (rs_rect_area(part) == 0)
            continue;
        rs_rect rect = {part.row - stored.row, part.col - stored.col, part.rows, part.cols};
        rect = from->is_transposed ? rs_rect_transposed(rect) : rect;
        rect.row += box->rect.row;
        rect.col += box->rect.col;
        rs_box taken = {box->param, rect, part.row - window.row + to.row,
                        part.col - window.col + to.col};
        RS_PUSH(shard->boxes, taken, arena, err);
    }
    return RS_OK;
}

/* The column of the whole matrix that is column `col` of a box's. */
static uint64_t column_in_whole(const rs_dist_box *dist_box, const rs_shape *whole, uint64_t col) {
    uint64_t column = 0;
    uint64_t stride = 1;
    for (int axis = whole->ndim - 1; axis > 0; axis--) {
        column += (dist_box->offset[axis] + col % dist_box->shape.dims[axis]) * stride;
        col /= dist_box->shape.dims[axis];
        stride *= whole->dims[axis];
    }
    return column;
}

/* How many of a box's columns are neighbours in the whole matrix too. */
static uint64_t run_length(const rs_dist_box *dist_box, const rs_shape *whole) {
    uint64_t length = 1;
    for (int axis = whole->ndim - 1; axis > 0; axis--) {
        length *= dist_box->shape.dims[axis];
        if (dist_box->shape.dims[axis] != whole->dims[axis])
            break;
    }
    return length;
}

rs_status rs_add_box_shard(size_t *out, rs_metadata *metadata, size_t whole,
                           const rs_dist_box *dist_box, rs_error *err) {
    const rs_shard *original = &metadata->layout.shards.items[whole];
    rs_shard shard = without_boxes(original);
    shard.shape = dist_box->shape;
    uint64_t cols = rs_shape_cols(&dist_box->shape);
    uint64_t run = run_length(dist_box, &original->shape);
    if (cols / run > MOST_RUNS)
        return rs_fail(err, RS_EUNSUPPORTED, "a part of '%s' lies in more than %d runs of columns",
                       shard.name, MOST_RUNS);
    for (uint64_t col = 0; col < cols; col += run) {
        rs_rect window = {dist_box->offset[0], column_in_whole(dist_box, &original->shape, col),
                          rs_shape_rows(&dist_box->shape), run};
        RS_TRY(take_window(&shard, (rs_rect){.col = col}, original, window, metadata->arena, err));
    }
    return add_shard(out, metadata, &shard, err);
}

rs_status rs_add_rank_order_shard(size_t *out, rs_metadata *metadata, size_t whole,
                                  const rs_recipe *recipe, int ranks, rs_error *err) {
    rs_shard shard = without_boxes(&metadata->layout.shards.items[whole]);
    rs_recipe cut = *recipe;
    cut.split = 0; /* as the files show, also where the rules leave the tensor whole */
    for (int i = 0; i < cut.part_count; i++)
        cut.units[i] = rs_shape_rows(&metadata->model.params.items[cut.parts[i]].shape);
    for (int rank = 0; rank < ranks; rank++) {
        rs_shard part;
        RS_TRY(
            rs_recipe_shard(&part, &cut, &metadata->model, rank, ranks, 0, metadata->arena, err));
        rs_rect all = {0, 0, rs_shape_rows(&part.shape), rs_shape_cols(&part.shape)};
        rs_rect to = part.is_transposed ? (rs_rect){.col = rank * all.cols}
                                        : (rs_rect){.row = rank * all.rows};
        RS_TRY(take_window(&shard, to, &part, all, metadata->arena, err));
    }
    return add_shard(out, metadata, &shard, err);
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
