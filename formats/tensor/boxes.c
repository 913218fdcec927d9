/* Where boxes lie in their shards, and cutting shards into smaller ones. */
#include "tensor/layout.h"

rs_rect rs_box_stored(const rs_shard *shard, const rs_box *box, rs_rect part) {
    uint64_t step = box->gap + 1;
    rs_rect inside = {.row = (part.row - box->rect.row) * step,
                      .col = part.col - box->rect.col,
                      .rows = part.rows > 0 ? part.rows * step - box->gap : 0,
                      .cols = part.cols};
    rs_rect stored = shard->is_transposed ? rs_rect_transposed(inside) : inside;
    stored.row += box->stored_row;
    stored.col += box->stored_col;
    return stored;
}

rs_rect rs_box_logical(const rs_shard *shard, const rs_box *box, rs_rect stored) {
    rs_rect inside = rs_rect_overlap(rs_box_stored(shard, box, box->rect), stored);
    inside.row -= box->stored_row;
    inside.col -= box->stored_col;
    inside = shard->is_transposed ? rs_rect_transposed(inside) : inside;
    uint64_t first = rs_divide_up(inside.row, box->gap + 1);
    return (rs_rect){.row = box->rect.row + first,
                     .col = box->rect.col + inside.col,
                     .rows = rs_divide_up(inside.row + inside.rows, box->gap + 1) - first,
                     .cols = inside.cols};
}

rs_matrix rs_without_gaps(rs_matrix spanned, const rs_matrix *values) {
    if (values->rows > 1)
        spanned.row_stride *= (spanned.rows - 1) / (values->rows - 1);
    if (values->cols > 1)
        spanned.col_stride *= (spanned.cols - 1) / (values->cols - 1);
    spanned.rows = values->rows;
    spanned.cols = values->cols;
    return spanned;
}

rs_status rs_shard_take(rs_shard *shard, rs_rect to, const rs_shard *from, rs_rect window,
                        rs_arena *arena, rs_error *err) {
    RS_EACH (box, from->boxes) {
        rs_box taken = *box;
        taken.rect = rs_box_logical(from, box, window);
        if (rs_rect_area(taken.rect) == 0)
            continue;
        rs_rect stored = rs_box_stored(from, box, taken.rect);
        taken.stored_row = stored.row - window.row + to.row;
        taken.stored_col = stored.col - window.col + to.col;
        RS_PUSH(shard->boxes, taken, arena, err);
    }
    return RS_OK;
}

rs_status rs_shard_part(rs_shard *out, const rs_shard *shard, rs_rect rect, bool is_column_major,
                        rs_arena *arena, rs_error *err) {
    rs_rect size = is_column_major ? rs_rect_transposed(rect) : rect;
    *out = *shard;
    out->shape = (rs_shape){.ndim = 2, .dims = {size.rows, size.cols}};
    out->width = 0;
    out->is_transposed = shard->is_transposed != is_column_major;
    memset(&out->boxes, 0, sizeof out->boxes);
    RS_TRY(rs_shard_take(out, (rs_rect){0}, shard, rect, arena, err));
    for (size_t i = 0; i < out->boxes.count && is_column_major; i++) {
        rs_box *box = &out->boxes.items[i];
        uint64_t row = box->stored_row;
        box->stored_row = box->stored_col;
        box->stored_col = row;
    }
    return RS_OK;
}

/* The first of the last axes whose product is `width`, or -1. */
static int first_column_axis(const rs_shape *shape, uint64_t width) {
    uint64_t product = 1;
    int axis = shape->ndim;
    while (axis > 0 && product < width)
        product *= shape->dims[--axis];
    return product == width ? axis : -1;
}

bool rs_shard_reshape(rs_shard *shard, const rs_shape *shape, uint64_t width) {
    shard->shape = *shape;
    shard->width = width == rs_shape_cols(shape) ? 0 : width;
    return shard->width == 0 || first_column_axis(shape, width) >= 0;
}

/* What a window has of the axes that make up a matrix's rows, or its columns. */
typedef struct window_side {
    const rs_shape *whole;
    const uint64_t *origin;
    const rs_shape *shape;
    int begin; /* the axes [begin, end) */
    int end;
    uint64_t count; /* of rows or columns */
    uint64_t run;   /* so many at a time are neighbours in the whole matrix too */
} window_side;

static window_side measure_side(window_side side) {
    side.count = 1;
    side.run = 1;
    bool is_whole = true;
    for (int axis = side.end; axis-- > side.begin;) {
        side.count *= side.shape->dims[axis];
        side.run = is_whole ? side.count : side.run;
        is_whole &= side.shape->dims[axis] == side.whole->dims[axis];
    }
    return side;
}

/* The row or column of the whole matrix that is number `index` of the window's. */
static uint64_t index_in_whole(const window_side *side, uint64_t index) {
    uint64_t found = 0;
    uint64_t stride = 1;
    for (int axis = side->end; axis-- > side->begin;) {
        found += (side->origin[axis] + index % side->shape->dims[axis]) * stride;
        index /= side->shape->dims[axis];
        stride *= side->whole->dims[axis];
    }
    return found;
}

rs_status rs_shard_window(rs_shard *out, const rs_shard *shard, const uint64_t *origin,
                          const rs_shape *shape, uint64_t most_runs, rs_arena *arena,
                          rs_error *err) {
    window_side side = {.whole = &shard->shape, .origin = origin, .shape = shape};
    side.end = shard->width ? first_column_axis(side.whole, shard->width) : shape->ndim > 0;
    window_side rows = measure_side(side);
    side.begin = side.end;
    side.end = shape->ndim;
    window_side cols = measure_side(side);
    *out = *shard;
    memset(&out->boxes, 0, sizeof out->boxes);
    rs_shard_reshape(out, shape, cols.count);
    if (rs_shape_elements(shape) == 0)
        return RS_OK;
    if (rows.count / rows.run * (cols.count / cols.run) > most_runs)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "a part of '%s' with shape %s lies in more than %" PRIu64 " runs",
                       shard->name, rs_shape_label(shape).text, most_runs);
    for (rs_rect to = {0}; to.row < rows.count; to.row += rows.run) {
        for (to.col = 0; to.col < cols.count; to.col += cols.run) {
            rs_rect window = {.row = index_in_whole(&rows, to.row),
                              .col = index_in_whole(&cols, to.col),
                              .rows = rows.run,
                              .cols = cols.run};
            RS_TRY(rs_shard_take(out, to, shard, window, arena, err));
        }
    }
    return RS_OK;
}
