#include "tensor/rearrange.h"

/* Fills memory with consecutive elements of an input. */
static rs_status load_range(const rs_evaluation *e, const rs_input *input, uint64_t begin,
                            uint64_t count, rs_matrix into, rs_error *err) {
    uint64_t width = rs_shape_cols(&rs_input_param(input)->shape);
    for (uint64_t at = begin; at < begin + count;) {
        rs_rect rect = rs_rect_of_range(at, begin + count, width);
        into.rows = rect.rows;
        into.cols = into.row_stride = rect.cols;
        RS_TRY(e->load(e, input, rect, &into, err));
        at += rs_rect_area(rect);
        into.data += rs_rect_area(rect) * rs_dtype_size(into.dtype);
    }
    return RS_OK;
}

rs_status rs_load_reshaped(const rs_evaluation *e, const rs_input *input, uint64_t width,
                           rs_rect rect, const rs_matrix *values, rs_error *err) {
    if (width == rs_shape_cols(&rs_input_param(input)->shape))
        return e->load(e, input, rect, values, err);
    if (rect.cols == width && values->row_stride == width)
        return load_range(e, input, rect.row * width, rs_rect_area(rect), *values, err);
    for (uint64_t row = 0; row < rect.rows; row++) {
        rs_matrix line = *values;
        line.data = rs_matrix_at(values, row, 0);
        RS_TRY(load_range(e, input, (rect.row + row) * width + rect.col, rect.cols, line, err));
    }
    return RS_OK;
}

static rs_status reshape(rs_evaluation *e, rs_error *err) {
    return rs_load_reshaped(e, e->derivation->inputs, rs_evaluation_width(e), e->rect, &e->values,
                            err);
}

const rs_operation rs_reshape_operation = {
    .is_exact = true, .needs_whole_groups = true, .work_bytes = rs_no_work, .evaluate = reshape};

/* ---- A parameter from its shards. ---- */

static bool is_read_in_place(const rs_stored_box *from) {
    return !from->shard->is_transposed && !from->is_replica && from->box->gap == 0;
}

static uint64_t unshard_work(const rs_derivation *derivation, rs_rect rect) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < derivation->input_count; i++) {
        const rs_stored_box *from = &derivation->boxes[i];
        if (!is_read_in_place(from))
            bytes = rs_max(bytes, rs_work_bytes(rs_input_dtype(&derivation->inputs[i]),
                                                rect.rows * (from->box->gap + 1), rect.cols));
    }
    return bytes;
}

static rs_status unshard_box(rs_evaluation e, const rs_input *input, const rs_stored_box *from,
                             rs_error *err) {
    rs_rect common = rs_rect_overlap(from->box->rect, e.rect);
    if (rs_rect_area(common) == 0)
        return RS_OK;
    uint64_t width = rs_shard_cols(from->shard);
    rs_rect stored = rs_box_stored(from->shard, from->box, common);
    rs_matrix values = rs_part_of(&e.values, e.rect, common);
    if (is_read_in_place(from))
        return rs_load_reshaped(&e, input, width, stored, &values, err);
    rs_matrix loaded = rs_evaluation_matrix(&e, rs_input_dtype(input), stored.rows, stored.cols);
    RS_TRY(rs_load_reshaped(&e, input, width, stored, &loaded, err));
    if (from->shard->is_transposed)
        loaded = rs_matrix_transposed(loaded);
    loaded = rs_without_gaps(loaded, &values);
    if (!from->is_replica)
        rs_matrix_copy(&values, &loaded);
    else if (rs_matrix_compare(&values, &loaded).count > 0)
        return rs_fail(err, RS_EUSAGE,
                       "%s: '%s' and '%s' differ, though the config ties them; if they were "
                       "trained apart, give a --config with \"tie_word_embeddings\": false, or for "
                       "an MTP layer's copies with their names in the list \"" RS_UNTIED_WEIGHTS
                       "\"",
                       e.metadata->path, from->shard->name, e.derivation->boxes[0].shard->name);
    return RS_OK;
}

static rs_status unshard(rs_evaluation *e, rs_error *err) {
    for (size_t i = 0; i < e->derivation->input_count; i++)
        RS_TRY(unshard_box(*e, &e->derivation->inputs[i], &e->derivation->boxes[i], err));
    return RS_OK;
}

const rs_operation rs_unshard_operation = {
    .is_exact = true, .work_bytes = unshard_work, .evaluate = unshard};

/* ---- A shard from its parameters. ---- */

static rs_status fill_from_boxes(const rs_evaluation *e, rs_rect rect, const rs_matrix *values,
                                 rs_error *err) {
    for (size_t i = 0; i < e->derivation->input_count; i++) {
        const rs_shard *shard = e->derivation->boxes[i].shard;
        const rs_box *box = e->derivation->boxes[i].box;
        rs_rect logical = rs_box_logical(shard, box, rect);
        if (rs_rect_area(logical) == 0)
            continue;
        rs_matrix part = rs_part_of(values, rect, rs_box_stored(shard, box, logical));
        if (shard->is_transposed)
            part = rs_matrix_transposed(part);
        part = rs_without_gaps(part, &(rs_matrix){.rows = logical.rows, .cols = logical.cols});
        RS_TRY(e->load(e, &e->derivation->inputs[i], logical, &part, err));
    }
    return RS_OK;
}

/* The parameter's matrix may be wider than the shard's. Each of its rows is then a flat range. */
static rs_status make_shard(rs_evaluation *e, rs_error *err) {
    uint64_t width = rs_shard_cols(e->derivation->boxes[0].shard);
    uint64_t own_width = rs_evaluation_width(e);
    if (width == own_width)
        return fill_from_boxes(e, e->rect, &e->values, err);
    for (uint64_t row = 0; row < e->rect.rows; row++) {
        uint64_t at = (e->rect.row + row) * own_width + e->rect.col;
        rs_matrix into = e->values;
        into.data = rs_matrix_at(&e->values, row, 0);
        for (uint64_t end = at + e->rect.cols; at < end;) {
            rs_rect rect = rs_rect_of_range(at, end, width);
            into.rows = rect.rows;
            into.cols = into.row_stride = rect.cols;
            RS_TRY(fill_from_boxes(e, rect, &into, err));
            at += rs_rect_area(rect);
            into.data += rs_rect_area(rect) * rs_dtype_size(into.dtype);
        }
    }
    return RS_OK;
}

const rs_operation rs_shard_operation = {
    .is_exact = true, .work_bytes = rs_no_work, .evaluate = make_shard};
