/* Computing the parts of a tile that are derived tensors, within the thread's work memory. */
#include "input_cache.h"
#include "io_item.h"
#include "pool.h"

/* The work memory of the next level of derivations. Deeper levels have their own. */
static rs_status enter_level(char **out, uint64_t bytes, rs_thread *thread, rs_error *err) {
    if (thread->depth == RS_MAX_DERIVATION_DEPTH)
        return rs_fail(err, RS_EUNSUPPORTED, "a tensor is derived in more than %d steps",
                       RS_MAX_DERIVATION_DEPTH);
    rs_work *work = &thread->work[thread->depth];
    *out = rs_arena_grow(&thread->arena, work->items, &work->capacity, rs_max(bytes, 1), 1);
    if (!*out)
        return rs_out_of_memory(err);
    work->items = *out;
    return RS_OK;
}

static rs_status load_input(const rs_evaluation *e, const rs_input *input, rs_rect rect,
                            const rs_matrix *values, rs_error *err) {
    return rs_input_load(input, rect, values, e->thread, err);
}

/* Cuts a rectangle in two between grains, keeping rows whole where it can. Returns false if it is
 * one grain. */
static bool halve(rs_rect halves[2], rs_rect rect, rs_grain grain, bool keeps_columns) {
    uint64_t rows = rs_divide_up(rect.rows, grain.rows) / 2 * grain.rows;
    uint64_t cols = rs_divide_up(rect.cols, grain.cols) / 2 * grain.cols;
    halves[0] = halves[1] = rect;
    if (rows > 0 && !(keeps_columns && cols > 0)) {
        halves[0].rows = rows;
        halves[1].row += rows;
        halves[1].rows -= rows;
    } else {
        halves[0].cols = cols;
        halves[1].col += cols;
        halves[1].cols -= cols;
    }
    return rows > 0 || cols > 0;
}

/* `whole` has the part's own values, which an operation fills directly if they have its type and
 * lie row by row. Each level of derivations gets half the memory of the one before it. */
static rs_status evaluate_rect(const rs_evaluation *whole, rs_rect rect, rs_error *err) {
    const rs_derivation *derivation = whole->derivation;
    const rs_operation *operation = derivation->operation;
    rs_thread *thread = whole->thread;
    rs_dtype dtype = whole->metadata->model.params.items[whole->param].slots[whole->slot].dtype;
    bool takes_type = whole->values.dtype == dtype || (operation->casts_result && dtype == RS_F32 &&
                                                       rs_dtype_is_castable(whole->values.dtype));
    bool is_direct = takes_type && whole->values.col_stride == 1;
    uint64_t bytes = operation->work_bytes(derivation, rect) +
                     (is_direct ? 0 : rs_work_bytes(dtype, rect.rows, rect.cols));
    bool keeps_columns =
        !operation->reads_whole_rows && (whole->values.col_stride != 1 || operation->transposes);
    rs_rect halves[2];
    if (bytes > thread->work_bytes >> (thread->depth + 1) &&
        halve(halves, rect, rs_derivation_grain(derivation), keeps_columns)) {
        RS_TRY(evaluate_rect(whole, halves[0], err));
        return evaluate_rect(whole, halves[1], err);
    }

    if (thread->pool->has_failed) /* with little memory, one tile can take long */
        return rs_fail(err, RS_ECANCELLED, "interrupted");
    rs_evaluation e = *whole;
    rs_matrix values = rs_part_of(&whole->values, whole->rect, rect);
    RS_TRY(enter_level(&e.work, bytes, thread, err));
    e.rect = rect;
    e.values = is_direct ? values : rs_evaluation_matrix(&e, dtype, rect.rows, rect.cols);
    if (e.by_product.data)
        e.by_product = rs_part_of(&whole->by_product, rs_groups_of(whole->rect, derivation->group),
                                  rs_groups_of(rect, derivation->group));
    RS_TRY(operation->evaluate(&e, err));
    if (!is_direct)
        rs_matrix_copy(&values, &e.values);
    return RS_OK;
}

bool rs_tile_is_derived(const rs_metadata *source, const rs_tile *tile) {
    RS_EACH (part, *tile)
        if (rs_derivation_of(source, part->param, part->slot))
            return true;
    return false;
}

rs_status rs_part_derive(const rs_metadata *source, const rs_tile_part *part, rs_thread *thread,
                         rs_error *err) {
    rs_evaluation whole = {
        .derivation = rs_derivation_of(source, part->param, part->slot),
        .metadata = source,
        .param = part->param,
        .slot = source->model.params.items[part->param].slots[part->slot].origin,
        .rect = part->rect,
        .values = part->values,
        .by_product = part->by_product,
        .load = load_input,
        .thread = thread,
    };
    return evaluate_rect(&whole, part->rect, err);
}

rs_status rs_tile_add_by_products(rs_tile *tile, const rs_metadata *source, rs_thread *thread,
                                  rs_error *err) {
    size_t own = tile->count;
    uint64_t bytes = 0;
    for (size_t i = 0; i < own; i++) {
        const rs_tile_part *part = &tile->items[i];
        const rs_derivation *derivation = rs_derivation_of(source, part->param, part->slot);
        if (!derivation || derivation->by_product == 0)
            continue;
        rs_rect rect = rs_groups_of(part->rect, derivation->group);
        rs_dtype dtype = source->model.params.items[derivation->by_product].slots[RS_WEIGHT].dtype;
        rs_tile_part added = {.param = derivation->by_product,
                              .slot = RS_WEIGHT,
                              .rect = rect,
                              .values = rs_dense(NULL, dtype, rect.rows, rect.cols),
                              .is_by_product = true};
        bytes += rs_work_bytes(dtype, rect.rows, rect.cols);
        tile->items[i].by_product = added.values;
        RS_PUSH(*tile, added, &thread->arena, err);
    }
    if (bytes == 0)
        return RS_OK;
    rs_work *room = &thread->by_products;
    char *next = rs_arena_grow(&thread->arena, room->items, &room->capacity, bytes, 1);
    if (!next)
        return rs_out_of_memory(err);
    room->items = next;
    for (size_t i = 0, added = own; i < own; i++) {
        rs_matrix *values = &tile->items[i].by_product;
        if (values->rows == 0)
            continue;
        values->data = tile->items[added++].values.data = next;
        next += rs_work_bytes(values->dtype, values->rows, values->cols);
    }
    return RS_OK;
}
