/* The `paddle-flex` format, and its writer: a box for each tensor-parallel rank, in three folders.
 * The loader cuts boxes again for any pipeline and sharding. */
#include "distcp.h"

const char *const rs_flex_folders[RS_FLEX_PART_COUNT] = {"model_state", "optimizer_state",
                                                         "master_weight"};

typedef struct writer {
    rs_catalog *catalog;
    rs_recipes recipes;
    rs_dist_items items[RS_FLEX_PART_COUNT];
    const char *in_rank_order; /* a tensor that makes the files depend on tp, or NULL */
    rs_arena *scratch;
    rs_error *err;
} writer;

static rs_status key_of(const char **out, writer *w, const char *name, int slot) {
    if (slot > RS_MASTER)
        return rs_state_key(out, &w->catalog->model, name, '.', slot, w->scratch, w->err);
    return rs_arena_printf(out, w->scratch, w->err, "%s%s", name,
                           slot == RS_MASTER ? RS_FLEX_MASTER_SUFFIX : "");
}

/* `first` is rank 0's view. Every rank has the same tensors in the same order. */
static rs_status list_slot(writer *w, size_t first, int slot, const rs_recipe *recipe) {
    const rs_layout *layout = &w->catalog->layout;
    const rs_view *view = &layout->views.items[first];
    bool is_scalar = rs_view_param(view, &w->catalog->model)->slots[slot].is_scalar;
    int ranks = recipe && view->is_split && !is_scalar ? layout->topology.tp : 1;
    int axis = ranks > 1 ? recipe->split != recipe->is_transposed : 0;
    rs_dist_item part = {.item.slot = slot, .box.shape = view->shape};
    if (is_scalar)
        part.box.shape = (rs_shape){1, {1}};
    part.whole = part.box.shape;
    part.whole.dims[axis] *= ranks;
    RS_TRY(key_of(&part.item.key, w, view->name, slot));
    rs_flex_part folder = slot == RS_MASTER ? RS_FLEX_MASTER : RS_FLEX_OPTIMIZER;
    for (part.rank = 0; part.rank < ranks; part.rank++) {
        part.item.view = rs_layout_cell(layout, (rs_cell){.tp = part.rank}).begin + first;
        part.box.offset[axis] = part.rank * part.box.shape.dims[axis];
        RS_PUSH(w->items[slot == RS_WEIGHT ? RS_FLEX_MODEL : folder], part, w->scratch, w->err);
    }
    return RS_OK;
}

/* A tied weight has its state under both names: which one a job asks for depends on its stages. */
static rs_status list_tensor(writer *w, size_t index) {
    const rs_model *model = &w->catalog->model;
    const rs_view *view = &w->catalog->layout.views.items[index];
    const rs_recipe *recipe = rs_recipe_named(&w->recipes, view->name);
    if (!recipe && w->catalog->layout.topology.tp > 1)
        return rs_fail(w->err, RS_EUSAGE,
                       "no rule says how the tensor-parallel ranks share '%s'; give the model's "
                       "--config, and --rules if it is not of a built-in family",
                       view->name);
    if (rs_recipe_is_in_rank_order(recipe) && recipe->split == 0 && !w->in_rank_order)
        w->in_rank_order = view->name;
    for (int slot = 0; slot < model->slot_count; slot++)
        if (rs_param_has(rs_view_param(view, model), slot))
            RS_TRY(list_slot(w, index, slot, recipe));
    return RS_OK;
}

static rs_status add_notes(writer *w, rs_target *target) {
    rs_catalog *catalog = w->catalog;
    if (w->in_rank_order)
        RS_TRY(rs_note(catalog, w->err,
                       "the job must have tp %d: at any other, Paddle loads '%s' with its columns "
                       "out of order, and reports nothing; convert with --tp for that job",
                       catalog->layout.topology.tp, w->in_rank_order));
    if (!rs_model_is_trained(&catalog->model)) {
        target->resume_with = (rs_text){.arena = catalog->arena};
        return rs_note(catalog, w->err,
                       "there is no optimizer state, so only paddle.distributed.load_state_dict "
                       "reads model_state; a Trainer starts from --to hf");
    }
    if (w->items[RS_FLEX_MASTER].count > 0 || rs_main_dtype(&catalog->model) == RS_F32)
        return RS_OK;
    return rs_note(catalog, w->err,
                   "there are no master weights, so a job that keeps them cannot resume from this");
}

static rs_status draft_all(rs_target *target, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    writer w = {.catalog = catalog, .scratch = scratch, .err = err};
    RS_TRY(rs_structured_begin(target, err));
    RS_TRY(rs_stored_recipes(&w.recipes, catalog, scratch, err));
    size_t count = rs_layout_cell(&catalog->layout, (rs_cell){0}).end;
    for (size_t index = 0; index < count; index++)
        RS_TRY(list_tensor(&w, index));
    int folders = rs_model_is_trained(&catalog->model) ? RS_FLEX_PART_COUNT : 1;
    for (int part = 0; part < folders; part++)
        RS_TRY(rs_distcp_draft(target, rs_flex_folders[part], &w.items[part], scratch, err));
    RS_TRY(rs_structured_finish(target, err));
    return add_notes(&w, target);
}

static rs_status draft_flex(rs_target *target, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, draft_all(target, &scratch, err));
    return RS_OK;
}

const rs_format rs_format_paddle_flex = {
    .name = RS_FLEX,
    .framework = RS_PADDLE,
    .parallelism = RS_HAS_TP,
    .cut_by_loader = RS_HAS_ALL,
    .probe = rs_flex_probe,
    .read = rs_flex_read,
    .draft = draft_flex,
    .describe = rs_structured_describe,
};
