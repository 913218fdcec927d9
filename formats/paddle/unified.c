/* The `paddle-unified` format, and its writer: whole tensors in three sets of safetensors files. */
#include "structured.h"

#include "codec/shard_set.h"

rs_choice rs_is_saved_as_hf(const rs_catalog *catalog, const char *name) {
    const json_object *dialect = rs_family_dialect(catalog->model.family, catalog->layout.dialect);
    const json_object *endings = rs_json_get(dialect, "saved_as_hf");
    for (size_t i = 0; i < rs_json_length(endings); i++) {
        const char *ending = rs_json_string(rs_json_at(endings, i));
        if (ending && rs_ends_with(name, ending))
            return RS_YES;
    }
    return endings ? RS_NO : RS_UNSET;
}

typedef struct writer {
    rs_target *target;
    rs_catalog *catalog;
    rs_trainer trainer;
    bool saves_as_hf;
    bool has_masters;
    rs_items weights;
    rs_items states;
    rs_items masters;
    rs_error *err;
} writer;

/* PaddleFormers expects Hugging Face's layout of the tensors that its model class lists. Where no
 * rule says which those are, all keep Paddle's, and the job must be told. */
static bool can_save_as_hf(const rs_catalog *catalog) {
    RS_EACH (view, catalog->layout.views)
        if (view->shape.ndim == 2 && (rs_view_param(view, &catalog->model)->is_opaque ||
                                      rs_is_saved_as_hf(catalog, view->name) == RS_UNSET))
            return false;
    return true;
}

static rs_status list_weight(writer *w, size_t index) {
    const rs_view *view = &w->catalog->layout.views.items[index];
    rs_item item = {.key = view->name, .view = index, .slot = RS_WEIGHT};
    item.is_numpy = !w->saves_as_hf;
    if (w->saves_as_hf && view->shape.ndim == 2 &&
        rs_is_saved_as_hf(w->catalog, view->name) == RS_YES)
        RS_TRY(rs_add_transposed_view(&item.view, w->catalog, index, w->err));
    RS_PUSH(w->weights, item, w->catalog->arena, w->err);
    return RS_OK;
}

/* A tied weight has its state under both names, and an fp32 weight is its own master. */
static rs_status list_state(writer *w, size_t index) {
    const rs_model *model = &w->catalog->model;
    const rs_view *view = &w->catalog->layout.views.items[index];
    const rs_param *param = rs_view_param(view, model);
    rs_item item = {view->name, index, rs_param_master_slot(param), .is_numpy = true};
    if (item.slot >= 0)
        RS_PUSH(w->masters, item, w->catalog->arena, w->err);
    w->has_masters |= item.slot == RS_MASTER;
    for (item.slot = RS_MOMENT1; item.slot < model->slot_count; item.slot++) {
        if (!rs_param_has(param, item.slot))
            continue;
        RS_TRY(
            rs_state_key(&item.key, model, view->name, '/', item.slot, w->catalog->arena, w->err));
        RS_PUSH(w->states, item, w->catalog->arena, w->err);
    }
    return RS_OK;
}

/* One file for each set unless more are asked for: a single process reads only the first. */
static rs_status draft_sets(writer *w) {
    const char *const paddle_layout[] = {"format", "np", NULL};
    const char *const hf_layout[] = {"format", "pt", NULL};
    rs_shard_style style = {.metadata = w->saves_as_hf ? hf_layout : paddle_layout,
                            .most_bytes = w->target->request->shard_bytes,
                            .is_always_indexed = true};
    style.most_bytes = style.most_bytes ? style.most_bytes : UINT64_MAX;
    RS_TRY(rs_shard_set_draft(w->target, RS_MODEL_STEM, &w->weights, &style, w->err));
    if (!rs_model_is_trained(&w->catalog->model))
        return RS_OK;
    style.metadata = paddle_layout;
    if (w->has_masters)
        RS_TRY(rs_shard_set_draft(w->target, RS_MASTER_STEM, &w->masters, &style, w->err));
    style.switch_name = RS_MASTER_STEM;
    style.switch_value = w->has_masters;
    return rs_shard_set_draft(w->target, RS_OPTIMIZER_STEM, &w->states, &style, w->err);
}

static rs_status add_flags(writer *w) {
    rs_text *flags = &w->target->resume_with;
    bool is_trained = rs_model_is_trained(&w->catalog->model);
    if (w->trainer != RS_PADDLENLP)
        rs_text_printf(flags, " --convert_from_hf %s", w->saves_as_hf ? "true" : "false");
    if (is_trained && !w->has_masters && rs_main_dtype(&w->catalog->model) != RS_F32)
        rs_text_printf(flags, " --unified_checkpoint_config remove_master_weight");
    if (!is_trained || !w->target->request->shard_bytes)
        return RS_OK;
    return rs_note(w->catalog, w->err,
                   "a job of one process reads only the first file of each set, so for such a job "
                   "leave out --max-shard-size");
}

static rs_status draft_unified(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    writer w = {target, catalog, rs_target_trainer(target), .err = err};
    if (w.trainer == RS_FORMERS_1 && target->request->topology.tp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "PaddleFormers 1.x cannot load a unified checkpoint under tensor "
                       "parallelism; use --to " RS_FLEX ", or another --dialect");
    RS_TRY(rs_structured_begin(target, err));
    w.saves_as_hf = w.trainer != RS_PADDLENLP && can_save_as_hf(catalog);
    for (size_t index = 0, count = catalog->layout.views.count; index < count; index++) {
        RS_TRY(list_weight(&w, index));
        RS_TRY(list_state(&w, index));
    }
    RS_TRY(draft_sets(&w));
    RS_TRY(rs_structured_finish(target, err));
    return add_flags(&w);
}

const rs_format rs_format_paddle_unified = {
    .name = RS_UNIFIED,
    .framework = RS_PADDLE,
    .cut_by_loader = RS_HAS_ALL,
    .probe = rs_unified_probe,
    .read = rs_unified_read,
    .draft = draft_unified,
    .describe = rs_structured_describe,
};
