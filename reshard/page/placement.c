#include "placement.h"

#include "engine/balance.h"
#include "holders.h"

typedef struct placement {
    const rs_metadata *metadata;
    rs_json_writer *json;
    rs_arena *arena;
    rs_holders holders;
    rs_names shared; /* as JSON */
    rs_map by_text;
} placement;

/* Ends a list, and gives its index among the shared ones. */
static rs_status intern_list(size_t *index, placement *p, rs_text *list, rs_error *err) {
    rs_text_printf(list, "]");
    RS_TRY(rs_text_check(list, err));
    *index = rs_map_get(&p->by_text, list->bytes);
    if (*index != RS_NONE)
        return RS_OK;
    const char *copy;
    *index = p->shared.count;
    RS_TRY(rs_arena_printf(&copy, p->arena, err, "%s", list->bytes));
    RS_PUSH(p->shared, copy, p->arena, err);
    return rs_map_put(&p->by_text, copy, *index, p->arena, err);
}

static void add_row(rs_text *list, const uint64_t *numbers, size_t count) {
    rs_text_printf(list, "%s", list->size > 1 ? "," : "");
    for (size_t i = 0; i < count; i++)
        rs_text_printf(list, "%c%" PRIu64, i ? ',' : '[', numbers[i]);
    rs_text_printf(list, "]");
}

static rs_status intern_runs(size_t *index, placement *p, const rs_stored_box *stored_box,
                             rs_arena *scratch, rs_error *err) {
    const size_t *holder = p->holders.of_file;
    rs_extents plain = {0};
    RS_EACH_EXTENT (extent, stored_box->extents)
        RS_PUSH(plain, *extent, scratch, err);
    rs_text list = {.arena = scratch};
    rs_text_printf(&list, "[");
    for (size_t at = 0; at < plain.count;) {
        const rs_extent *first = &plain.items[at];
        const rs_extent *end = plain.items + plain.count;
        uint64_t step = first + 1 < end ? first[1].begin - first->begin : 0;
        uint64_t n = 1;
        while (first + n < end && holder[first[n].file] == holder[first->file] + n &&
               first[n].count == first->count && first[n].begin == first->begin + n * step)
            n++;
        uint64_t run[] = {holder[first->file], first->begin, first->count, n, n > 1 ? step : 0};
        add_row(&list, run, RS_COUNT(run));
        at += n;
    }
    return intern_list(index, p, &list, err);
}

static rs_status intern_stored_boxes(size_t *index, placement *p, rs_stored_boxes stored_boxes,
                                     rs_arena *scratch, rs_error *err) {
    rs_text list = {.arena = scratch};
    rs_text_printf(&list, "[");
    RS_EACH (stored_box, stored_boxes) {
        const rs_box *b = stored_box->box;
        size_t runs;
        RS_TRY(intern_runs(&runs, p, stored_box, scratch, err));
        uint64_t row[] = {b->rect.row,
                          b->rect.col,
                          b->rect.rows,
                          b->rect.cols,
                          b->stored_row,
                          b->stored_col,
                          stored_box->shard->is_transposed,
                          rs_shard_cols(stored_box->shard),
                          runs};
        add_row(&list, row, RS_COUNT(row));
    }
    return intern_list(index, p, &list, err);
}

static rs_status put_tensor(placement *p, size_t index, rs_error *err) {
    const rs_model *model = &p->metadata->model;
    const rs_param *param = &model->params.items[index];
    rs_json_begin_object(p->json, NULL);
    rs_json_put_string(p->json, "name", param->name);
    rs_json_put_shape(p->json, "shape", &param->shape);
    rs_json_begin_array(p->json, "slots");
    for (int slot = 0; slot < model->slot_count; slot++) {
        rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(p->metadata, index, slot);
        size_t list;
        if (!rs_param_has_tensor(param, slot))
            continue;
        RS_TRY_IN_SCRATCH(scratch, intern_stored_boxes(&list, p, stored_boxes, &scratch, err));
        rs_json_begin_array(p->json, NULL);
        rs_json_put_string(p->json, NULL, model->slot_names[slot]);
        rs_json_put_string(p->json, NULL, rs_dtype_name(param->slots[slot].dtype));
        rs_json_put_integer(p->json, NULL, (int64_t)list);
        rs_json_end_array(p->json);
    }
    rs_json_end_array(p->json);
    rs_json_end_object(p->json);
    return RS_OK;
}

typedef struct holder_totals {
    rs_names files;
    uint64_t stored[RS_MAX_SLOTS];
} holder_totals;

static rs_status add_up(holder_totals **out, const placement *p, rs_error *err) {
    const rs_metadata *metadata = p->metadata;
    const size_t *holder = p->holders.of_file;
    RS_NEW(*out, p->holders.count, p->arena, err);
    RS_EACH_EXTENT (extent, metadata->extents)
        (*out)[holder[extent->file]].stored[extent->slot] += rs_extent_bytes(metadata, extent);
    for (size_t file = 0; file < metadata->files.count; file++)
        if (holder[file] != RS_NONE)
            RS_PUSH((*out)[holder[file]].files, rs_short_file_name(metadata, file), p->arena, err);
    return RS_OK;
}

static rs_status put_holders(placement *p, rs_error *err) {
    rs_json_writer *json = p->json;
    rs_rank_bytes in_job;
    holder_totals *all;
    RS_TRY(add_up(&all, p, err));
    RS_TRY(rs_count_rank_bytes(&in_job, p->metadata, p->arena, err));
    rs_json_begin_array(json, "holders");
    for (size_t holder = 0; holder < p->holders.count; holder++) {
        rs_json_begin_object(json, NULL);
        rs_json_begin_array(json, "files");
        RS_EACH (name, all[holder].files)
            rs_json_put_string(json, NULL, *name);
        rs_json_end_array(json);
        rs_json_begin_array(json, "stored");
        for (int slot = 0; slot < p->metadata->model.slot_count; slot++)
            rs_json_put_integer(json, NULL, (int64_t)all[holder].stored[slot]);
        rs_json_end_array(json);
        if (p->holders.are_ranks)
            rs_json_put_integer(json, "in_job", (int64_t)in_job.items[holder]);
        rs_json_end_object(json);
    }
    rs_json_end_array(json);
    return RS_OK;
}

rs_status rs_placement_to_json(rs_json_writer *json, const rs_metadata *metadata, rs_arena *arena,
                               rs_error *err) {
    const rs_model *model = &metadata->model;
    placement p = {.metadata = metadata, .json = json, .arena = arena};
    RS_TRY(rs_holders_find(&p.holders, metadata, arena, err));
    rs_json_put_bool(json, "are_ranks", p.holders.are_ranks);
    rs_json_begin_array(json, "slot_names");
    for (int slot = 0; slot < model->slot_count; slot++)
        rs_json_put_string(json, NULL, model->slot_names[slot]);
    rs_json_end_array(json);
    RS_TRY(put_holders(&p, err));
    rs_json_begin_array(json, "tensors");
    for (size_t index = 0; index < model->params.count; index++)
        if (rs_param_has_tensor(&model->params.items[index], RS_WEIGHT))
            RS_TRY(put_tensor(&p, index, err));
    rs_json_end_array(json);
    rs_json_begin_array(json, "shared");
    RS_EACH (list, p.shared)
        rs_text_printf(json->text, "%s%s", list == p.shared.items ? "" : ",", *list);
    rs_json_end_array(json);
    return RS_OK;
}
