/* Views and keys of tensors that are stored under their structure names. */
#include "structured.h"

/* A box that is cut along a third axis takes a block for each index of the second. */
#define MOST_RUNS 65536

rs_status rs_stored_recipes(rs_recipes *out, const rs_catalog *catalog, rs_arena *arena,
                            rs_error *err) {
    *out = (rs_recipes){0};
    if (!catalog->model.family)
        return RS_OK;
    return rs_recipes_make(out, &catalog->model, &catalog->layout, arena, err);
}

const rs_recipe *rs_recipe_named(const rs_recipes *recipes, const char *name) {
    size_t index = rs_map_get(&recipes->by_name, name);
    return index == RS_NONE ? NULL : &recipes->list.items[index];
}

static rs_view without_blocks(const rs_view *view) {
    rs_view empty = *view;
    memset(&empty.blocks, 0, sizeof empty.blocks);
    return empty;
}

static rs_status add_view(size_t *out, rs_catalog *catalog, const rs_view *view, rs_error *err) {
    *out = catalog->layout.views.count;
    RS_PUSH(catalog->layout.views, *view, catalog->arena, err);
    return RS_OK;
}

rs_status rs_add_transposed_view(size_t *out, rs_catalog *catalog, size_t whole, rs_error *err) {
    const rs_view *original = &catalog->layout.views.items[whole];
    rs_view view = without_blocks(original);
    view.is_transposed = !original->is_transposed;
    view.shape = (rs_shape){2, {original->shape.dims[1], original->shape.dims[0]}};
    RS_EACH (block, original->blocks) {
        rs_block turned = {block->param, block->rect, block->stored_col, block->stored_row};
        RS_PUSH(view.blocks, turned, catalog->arena, err);
    }
    return add_view(out, catalog, &view, err);
}

/* Gives `view` what `from` has in a window of its matrix, with the window's corner at `to`. */
static rs_status take_window(rs_view *view, rs_rect to, const rs_view *from, rs_rect window,
                             rs_arena *arena, rs_error *err) {
    RS_EACH (block, from->blocks) {
        rs_rect stored = rs_block_stored(from, block, block->rect);
        rs_rect part = rs_rect_overlap(stored, window);
        if (rs_rect_area(part) == 0)
            continue;
        rs_rect rect = {part.row - stored.row, part.col - stored.col, part.rows, part.cols};
        rect = from->is_transposed ? rs_rect_transposed(rect) : rect;
        rect.row += block->rect.row;
        rect.col += block->rect.col;
        rs_block taken = {block->param, rect, part.row - window.row + to.row,
                          part.col - window.col + to.col};
        RS_PUSH(view->blocks, taken, arena, err);
    }
    return RS_OK;
}

/* The column of the whole matrix that is column `col` of a box's. */
static uint64_t column_in_whole(const rs_box *box, const rs_shape *whole, uint64_t col) {
    uint64_t column = 0;
    uint64_t stride = 1;
    for (int axis = whole->ndim - 1; axis > 0; axis--) {
        column += (box->offset[axis] + col % box->shape.dims[axis]) * stride;
        col /= box->shape.dims[axis];
        stride *= whole->dims[axis];
    }
    return column;
}

/* How many of a box's columns are neighbours in the whole matrix too. */
static uint64_t run_length(const rs_box *box, const rs_shape *whole) {
    uint64_t length = 1;
    for (int axis = whole->ndim - 1; axis > 0; axis--) {
        length *= box->shape.dims[axis];
        if (box->shape.dims[axis] != whole->dims[axis])
            break;
    }
    return length;
}

rs_status rs_add_box_view(size_t *out, rs_catalog *catalog, size_t whole, const rs_box *box,
                          rs_error *err) {
    const rs_view *original = &catalog->layout.views.items[whole];
    rs_view view = without_blocks(original);
    view.shape = box->shape;
    uint64_t cols = rs_shape_cols(&box->shape);
    uint64_t run = run_length(box, &original->shape);
    if (cols / run > MOST_RUNS)
        return rs_fail(err, RS_EUNSUPPORTED, "a piece of '%s' lies in more than %d runs of columns",
                       view.name, MOST_RUNS);
    for (uint64_t col = 0; col < cols; col += run) {
        rs_rect window = {box->offset[0], column_in_whole(box, &original->shape, col),
                          rs_shape_rows(&box->shape), run};
        RS_TRY(take_window(&view, (rs_rect){.col = col}, original, window, catalog->arena, err));
    }
    return add_view(out, catalog, &view, err);
}

rs_status rs_add_rank_order_view(size_t *out, rs_catalog *catalog, size_t whole,
                                 const rs_recipe *recipe, int ranks, rs_error *err) {
    rs_view view = without_blocks(&catalog->layout.views.items[whole]);
    rs_recipe cut = *recipe;
    cut.split = 0; /* as the files show, also where the rules leave the tensor whole */
    for (int i = 0; i < cut.part_count; i++)
        cut.units[i] = rs_shape_rows(&catalog->model.params.items[cut.parts[i]].shape);
    for (int rank = 0; rank < ranks; rank++) {
        rs_view part;
        RS_TRY(rs_recipe_view(&part, &cut, &catalog->model, rank, ranks, 0, catalog->arena, err));
        rs_rect all = {0, 0, rs_shape_rows(&part.shape), rs_shape_cols(&part.shape)};
        rs_rect to = part.is_transposed ? (rs_rect){.col = rank * all.cols}
                                        : (rs_rect){.row = rank * all.rows};
        RS_TRY(take_window(&view, to, &part, all, catalog->arena, err));
    }
    return add_view(out, catalog, &view, err);
}

rs_status rs_state_key(const char **out, const rs_model *model, const char *name, char separator,
                       int slot, rs_arena *arena, rs_error *err) {
    return rs_arena_printf(out, arena, err, "%s%c%s_0", name, separator,
                           rs_accumulator_of_slot(model->slot_names[slot]));
}

rs_status rs_state_key_parse(const char **name, int *slot, rs_catalog *catalog, const char *key,
                             char separator, rs_arena *arena, rs_error *err) {
    const char *word = strrchr(key, separator);
    if (!word || !rs_ends_with(word + 1, "_0"))
        return rs_fail(err, RS_EUNSUPPORTED, "'%s' is not an optimizer's key, NAME%cSTATE_0", key,
                       separator);
    RS_TRY(rs_arena_printf(name, arena, err, "%.*s", (int)(word - key), key));
    RS_TRY(rs_arena_printf(&word, arena, err, "%.*s", (int)(strlen(word) - 3), word + 1));
    RS_TRY(rs_model_slot(slot, &catalog->model, rs_slot_of_accumulator(word), catalog->arena, err));
    if (*slot <= RS_MASTER)
        return rs_fail(err, RS_EUNSUPPORTED, "'%s' is no state of a known optimizer", key);
    return RS_OK;
}
