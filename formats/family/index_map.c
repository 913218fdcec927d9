/* Lowering a recipe's index map to the boxes of one tensor-parallel rank's shard. */
#include "family/family.h"

#define MOST_BOXES (1 << 22)

int rs_recipe_axis(const rs_recipe *recipe, int axis) {
    int stored = recipe->is_transposed ? 1 - axis : axis;
    for (int i = 0; recipe->shape && i < recipe->shape->ndim; i++)
        stored = recipe->shape->dims[i] == 0 ? i : stored;
    return recipe->leading.ndim + stored;
}

/* The first count of a recipe that `tp` does not divide, or 0. */
static uint64_t indivisible_count(const rs_recipe *recipe, const rs_model *model, int tp) {
    for (int i = 0; i < recipe->part_count && recipe->split >= 0; i++) {
        const rs_held_rows *part = &recipe->parts.items[i];
        uint64_t size = recipe->split == 0
                            ? part->rows
                            : model->params.items[part->param].shape.dims[recipe->split];
        if (part->units % tp != 0)
            return part->units;
        if (size % tp != 0)
            return size;
    }
    bool cuts_groups = recipe->split == 0 && recipe->groups > 1;
    return cuts_groups && recipe->groups % tp != 0 ? recipe->groups : 0;
}

rs_status rs_recipe_check(const rs_recipe *recipe, const rs_model *model, int tp, rs_error *err) {
    uint64_t count = indivisible_count(recipe, model, tp);
    if (count == 0 || recipe->indivisible != RS_REFUSE)
        return RS_OK;
    const rs_held_rows *first = recipe->parts.items;
    bool is_heads = count != model->params.items[first->param].shape.dims[recipe->split] &&
                    (recipe->split > 0 || count != first->rows);
    return rs_fail(err, RS_EUSAGE, "tp %d does not divide the %" PRIu64 " %s of '%s'", tp, count,
                   is_heads ? "heads" : "features", recipe->name);
}

/* Until a slice is transposed, its rows are the parameters' rows. */
typedef struct lowering {
    rs_shard *shard;
    const rs_model *model;
    uint64_t row_rank; /* and `row_ranks` are 0 and 1 unless the first axis is cut */
    uint64_t row_ranks;
    uint64_t groups;     /* on this rank */
    uint64_t group_rows; /* of all parts together */
    bool alternates;     /* each part has one row in each group */
    /* The rank has `col_runs` runs of `cols` columns, `col_period` apart, from `first_col` on. */
    uint64_t first_col;
    uint64_t cols;
    uint64_t col_runs;
    uint64_t col_period;
    uint64_t slice_row; /* where the current slice starts in the shard's matrix */
    rs_arena *arena;
    rs_error *err;
} lowering;

/* Neighbouring rows, which go to evenly spaced places. */
typedef struct row_run {
    uint64_t row;
    uint64_t count;
    uint64_t place;
    uint64_t step;
} row_run;

/* `run` has rows of a parameter, and their places in the slice. Rows beyond those that the source
 * holds are padding. */
static rs_status add_boxes(lowering *l, size_t index, row_run run) {
    const rs_param *param = &l->model->params.items[index];
    rs_rect held = {.rows = rs_param_held_rows(param), .cols = rs_shape_cols(&param->shape)};
    bool is_transposed = l->shard->is_transposed;
    if (l->shard->boxes.count + l->col_runs > MOST_BOXES)
        return rs_fail(l->err, RS_EUSAGE, "the rules cut '%s' into more than %d boxes",
                       l->shard->name, MOST_BOXES);
    for (uint64_t i = 0; i < l->col_runs; i++) {
        rs_rect rect = {.row = run.row,
                        .col = l->first_col + i * l->col_period,
                        .rows = run.count,
                        .cols = l->cols};
        rs_box box = {.param = index,
                      .rect = rs_rect_overlap(rect, held),
                      .stored_row = l->slice_row + (is_transposed ? 0 : run.place),
                      .stored_col = is_transposed ? run.place : i * l->cols,
                      .gap = run.count > 1 ? run.step - 1 : 0};
        RS_PUSH(l->shard->boxes, box, l->arena, l->err);
    }
    return RS_OK;
}

/* `run` has rows of a part, and their places in it once it is permuted. Takes the rank's share of
 * them, and breaks it where it leaves a group of the parameter, or one of the stored tensor. */
static rs_status place_run(lowering *l, const rs_held_rows *part, uint64_t before, row_run run) {
    uint64_t share = part->rows / l->row_ranks;
    uint64_t height = share / l->groups;
    uint64_t low = l->row_rank * share;
    uint64_t done = run.place < low ? rs_divide_up(low - run.place, run.step) : 0;
    while (done < run.count && run.place + done * run.step < low + share) {
        uint64_t row = run.row + done;
        uint64_t place = run.place + done * run.step - low;
        uint64_t room = l->alternates ? share - place : height - place % height;
        row_run placed = {
            .row = row / part->run * part->period + part->first + row % part->run,
            .count = rs_min(rs_min(run.count - done, rs_divide_up(room, run.step)),
                            part->run - row % part->run),
            .place = place / height * l->group_rows + before + place % height,
            .step = l->alternates ? run.step * l->group_rows : run.step,
        };
        RS_TRY(add_boxes(l, part->param, placed));
        done += placed.count;
    }
    return RS_OK;
}

/* `before` counts the rows that earlier parts have in each group. The last axis of a permutation's
 * view is a run of neighbouring rows, and so are last axes that stay in order. */
static rs_status place_part(lowering *l, const rs_held_rows *part, uint64_t before) {
    if (!part->permutation)
        return place_run(l, part, before, (row_run){.count = part->rows, .step = 1});
    const rs_shape *view = &part->permutation->shape;
    uint64_t steps[RS_MAX_DIMS] = {0}; /* by axis of the view, in the permuted rows */
    uint64_t step = 1;
    for (int i = view->ndim; i-- > 0; step *= view->dims[part->permutation->order[i]])
        steps[part->permutation->order[i]] = step;
    int inner = view->ndim - 1;
    row_run run = {.count = view->dims[inner], .step = steps[inner]};
    while (inner > 0 && steps[inner - 1] == run.count * run.step)
        run.count *= view->dims[--inner];
    for (; run.row < part->rows; run.row += run.count) {
        uint64_t rest = run.row / run.count;
        run.place = 0;
        for (int axis = inner; axis-- > 0; rest /= view->dims[axis])
            run.place += rest % view->dims[axis] * steps[axis];
        RS_TRY(place_run(l, part, before, run));
    }
    return RS_OK;
}

static int by_stored_position(const void *left, const void *right) {
    const rs_box *a = left;
    const rs_box *b = right;
    return a->stored_row != b->stored_row ? rs_compare_u64(a->stored_row, b->stored_row)
                                          : rs_compare_u64(a->stored_col, b->stored_col);
}

/* Sorts the boxes, and joins those that continue each other, as the parts of one parameter may. */
static void join_boxes(rs_shard *shard) {
    RS_SORT(shard->boxes, by_stored_position);
    rs_box *last = shard->boxes.items;
    for (size_t i = 1; i < shard->boxes.count; i++) {
        const rs_box *box = &shard->boxes.items[i];
        rs_box next = *last;
        next.rect.row += last->rect.rows;
        next.rect.rows = box->rect.rows;
        *(shard->is_transposed ? &next.stored_col : &next.stored_row) += last->rect.rows;
        if (box->gap == 0 && memcmp(box, &next, sizeof next) == 0)
            last->rect.rows += box->rect.rows;
        else
            *++last = *box;
    }
    shard->boxes.count = last + 1 - shard->boxes.items;
}

/* Gives the shard the shape that the rules ask of a slice, behind the axes of its stack. */
static rs_status set_shape(rs_shard *shard, const rs_recipe *recipe, const rs_shape *slice,
                           rs_error *err) {
    const rs_shape *wanted = recipe->shape ? recipe->shape : slice;
    rs_shape shape = recipe->leading;
    uint64_t rest = rs_shape_elements(slice);
    for (int axis = 0; axis < wanted->ndim; axis++)
        rest /= rs_max(wanted->dims[axis], 1);
    bool fits = true;
    for (int axis = 0; axis < wanted->ndim; axis++)
        fits &= rs_shape_push(&shape, wanted->dims[axis] ? wanted->dims[axis] : rest);
    if (fits &&
        rs_shape_elements(&shape) / rs_shape_elements(&recipe->leading) ==
            rs_shape_elements(slice) &&
        rs_shard_reshape(shard, &shape, rs_shape_cols(slice)))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "'%s' has shape %s on a rank, and cannot have %s: its last axes must make up a "
                   "row, and the axis that is split must be -1",
                   recipe->name, rs_shape_label(slice).text, rs_shape_label(&shape).text);
}

/* Sets the rank's rows and columns, and takes its share from the shape of a parameter. */
static void cut_axis(lowering *l, rs_shape *slice, int axis, uint64_t rank, uint64_t ranks) {
    if (axis == 0) {
        l->row_rank = rank;
        l->row_ranks = ranks;
        return;
    }
    for (int outer = 1; outer < axis; outer++)
        l->col_runs *= slice->dims[outer];
    l->col_period = l->cols / l->col_runs;
    l->cols = l->col_period / ranks;
    l->first_col = rank * l->cols;
    slice->dims[axis] /= ranks;
}

static rs_held_rows padded_part(const rs_recipe *recipe, size_t index, uint64_t padded_rows) {
    rs_held_rows part = recipe->parts.items[index];
    if (padded_rows)
        part.rows = part.run = part.period = padded_rows;
    return part;
}

rs_status rs_recipe_shard(rs_shard *out, const rs_recipe *recipe, const rs_model *model,
                          int tp_rank, int tp, uint64_t padded_rows, rs_arena *arena,
                          rs_error *err) {
    rs_shape slice = model->params.items[recipe->parts.items[0].param].shape;
    bool divides = padded_rows != 0 || indivisible_count(recipe, model, tp) == 0;
    if (!divides)
        RS_TRY(rs_recipe_check(recipe, model, tp, err));
    if (!divides && recipe->indivisible == RS_PAD)
        padded_rows = rs_round_up(rs_shape_rows(&slice), tp);
    *out = (rs_shard){
        .name = recipe->name,
        .is_transposed = recipe->is_transposed,
        .is_split = tp > 1 && recipe->split >= 0 && (divides || recipe->indivisible == RS_PAD),
        .is_buffer = recipe->is_buffer,
        .value_offset = recipe->value_offset,
    };
    lowering l = {.shard = out,
                  .model = model,
                  .row_ranks = 1,
                  .cols = rs_shape_cols(&slice),
                  .col_runs = 1,
                  .arena = arena,
                  .err = err};
    if (out->is_split)
        cut_axis(&l, &slice, recipe->split, tp_rank, tp);
    l.groups = rs_max(recipe->groups / l.row_ranks, 1);
    for (int i = 0; i < recipe->part_count; i++)
        l.group_rows += padded_part(recipe, i, padded_rows).rows / l.row_ranks / l.groups;
    l.alternates = l.group_rows == (uint64_t)recipe->part_count;
    if (slice.ndim > 0 || l.groups * l.group_rows > 1) {
        slice.ndim = (int)rs_max(slice.ndim, 1);
        slice.dims[0] = l.groups * l.group_rows;
    }
    if (out->is_transposed)
        slice = (rs_shape){.ndim = 2, .dims = {slice.dims[1], slice.dims[0]}};
    RS_TRY(set_shape(out, recipe, &slice, err));
    for (size_t first = 0; first < recipe->parts.count; first += recipe->part_count) {
        uint64_t before = 0;
        for (int i = 0; i < recipe->part_count; i++) {
            rs_held_rows part = padded_part(recipe, first + i, padded_rows);
            if (!part.is_unused)
                RS_TRY(place_part(&l, &part, before));
            before += part.rows / l.row_ranks / l.groups;
        }
        l.slice_row += rs_shape_rows(&slice);
    }
    if (out->boxes.count == 0) /* it is all padding, but has its parameter's slots */
        RS_PUSH(out->boxes, ((rs_box){.param = recipe->parts.items[0].param}), arena, err);
    join_boxes(out);
    return RS_OK;
}
