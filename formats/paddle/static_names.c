/* Paddle keys optimizer state by names that each process generates as it builds its layers. A job
 * given two of them swapped resumes with the tensors swapped, so they must be exactly right. */
#include "hybrid.h"

#include "family/adapters.h"

typedef struct predictor {
    rs_recipes recipes;
    rs_map built; /* for each kind of layer, how many this process has built */
    rs_arena *arena;
} predictor;

/* NULL if the rules give the view no kind. */
static rs_status predict_name(const char **out, predictor *p, const rs_view *view, rs_error *err) {
    size_t index = rs_map_get(&p->recipes.by_name, view->name);
    *out = NULL;
    if (index == RS_NONE)
        return RS_OK;
    const rs_recipe *recipe = &p->recipes.list.items[index];
    /* A tied copy may be stored under the name of its original, but is built by its own rule. */
    RS_EACH (other, p->recipes.list)
        if (other->is_tied && view->cell.pp > 0 && rs_same(other->name, view->name))
            recipe = other;
    if (!recipe->kind)
        return RS_OK;
    size_t count = rs_map_get(&p->built, recipe->kind);
    count = (count == RS_NONE ? 0 : count) + !recipe->is_bias;
    RS_TRY(rs_map_put(&p->built, recipe->kind, count, p->arena, err));
    if (rs_ends_with(recipe->kind, "#")) /* a parameter that its layer names itself */
        return rs_arena_printf(out, p->arena, err, "%.*s%zu", (int)strlen(recipe->kind) - 1,
                               recipe->kind, count - 1);
    return rs_arena_printf(out, p->arena, err, "%s_%zu.%c_0", recipe->kind, count - 1,
                           recipe->is_bias ? 'b' : 'w');
}

/* Gives a name, or NULL, for each view of a catalog. */
static rs_status predict(const char ***out, const rs_catalog *catalog, rs_arena *arena,
                         rs_error *err) {
    const rs_layout *layout = &catalog->layout;
    predictor p = {.arena = arena};
    const char **names;
    RS_NEW(names, layout->views.count, arena, err);
    *out = names;
    if (!catalog->model.family)
        return RS_OK;
    RS_TRY(rs_recipes_make(&p.recipes, &catalog->model, layout, arena, err));
    /* Without the base model, the views are too few to count its layers by. */
    bool omits_base = rs_model_omits_base(&catalog->model);
    for (size_t i = 0; i < layout->views.count && !omits_base; i++) {
        const rs_view *view = &layout->views.items[i];
        if (i == rs_layout_cell(layout, view->cell).begin)
            p.built = (rs_map){0};
        if (view->is_alias)
            names[i] = names[rs_layout_original(layout, view) - layout->views.items];
        else
            RS_TRY(predict_name(&names[i], &p, view, err));
    }
    return rs_lora_predict_names(names, catalog, arena, err);
}

static bool has_static_names(const rs_layout *layout) {
    RS_EACH (view, layout->views)
        if (!view->static_name)
            return false;
    return true;
}

static bool is_sequence_parallel(const rs_layout *layout) {
    return layout->variant.sequence_parallel && layout->topology.tp > 1;
}

/* Whether each process of the two jobs builds the same layers, but for their widths. */
static bool builds_same_layers(const rs_layout *a, const rs_layout *b) {
    return rs_same_stages(&a->topology, &b->topology) && a->topology.ep == b->topology.ep &&
           rs_same_fusion(a->variant, b->variant) &&
           a->variant.is_paddle2 == b->variant.is_paddle2 &&
           is_sequence_parallel(a) == is_sequence_parallel(b) && rs_same(a->dialect, b->dialect);
}

/* A layer may build other kinds, or the same in another order, at another tp degree: a Mixtral's
 * expert builds w3 before w2 once it is split, and LoRAModel has classes for split layers. */
static rs_status builds_alike_at(bool *out, int tp, const rs_catalog *catalog, rs_arena *scratch,
                                 rs_error *err) {
    const rs_model *model = &catalog->model;
    rs_layout other = catalog->layout;
    rs_recipes ours;
    rs_recipes theirs;
    other.topology.tp = tp;
    *out = false;
    if (!model->family || model->adapter_config || rs_model_omits_base(model))
        return RS_OK;
    RS_TRY(rs_recipes_make(&ours, model, &catalog->layout, scratch, err));
    RS_TRY(rs_recipes_make(&theirs, model, &other, scratch, err));
    *out = ours.list.count == theirs.list.count;
    for (size_t i = 0; i < ours.list.count && *out; i++)
        *out = rs_same(ours.list.items[i].name, theirs.list.items[i].name) &&
               rs_same(ours.list.items[i].kind, theirs.list.items[i].kind);
    return RS_OK;
}

static rs_status copy_cell_names(rs_layout *layout, rs_cell cell, const rs_layout *pattern,
                                 rs_arena *scratch, rs_error *err) {
    rs_span theirs = rs_layout_cell(pattern, (rs_cell){0, cell.pp, cell.ep});
    rs_span ours = rs_layout_cell(layout, cell);
    rs_map by_name = {0};
    for (size_t i = theirs.begin; i < theirs.end; i++)
        RS_TRY(rs_map_put(&by_name, pattern->views.items[i].name, i, scratch, err));
    for (size_t i = ours.begin; i < ours.end; i++) {
        rs_view *view = &layout->views.items[i];
        size_t match = rs_map_get(&by_name, view->name);
        if (!view->static_name && match != RS_NONE)
            view->static_name = pattern->views.items[match].static_name;
    }
    return RS_OK;
}

rs_status rs_judge_static_names(rs_catalog *catalog, rs_arena *scratch, rs_error *err) {
    const char **predicted;
    RS_TRY(predict(&predicted, catalog, scratch, err));
    catalog->layout.variant.custom_names = false;
    RS_EACH (view, catalog->layout.views) {
        const char *name = predicted[view - catalog->layout.views.items];
        if (!name || !view->static_name || rs_same(name, view->static_name))
            continue;
        catalog->layout.variant.custom_names = true;
        return rs_note(catalog, err, "'%s' has the static name %s, where stock PaddleNLP has %s",
                       view->name, view->static_name, name);
    }
    return RS_OK;
}

/* A prediction is only worth trusting if it would have been right about the job that saved. */
static rs_status check_predictable(rs_target *target, rs_error *err) {
    if (!target->catalog.layout.variant.custom_names)
        return RS_OK;
    target->catalog.layout.variant.custom_names = false;
    if (target->request->predicts_names)
        return RS_OK;
    return rs_fail(
        err, RS_EUSAGE,
        "%s is from a job whose static names are not stock PaddleNLP's, so the new job's "
        "cannot be predicted; give --like with any checkpoint of the new job, --rules "
        "with its layers' kinds, or --predict-names if the new job is stock",
        target->pattern->path);
}

rs_status rs_predict_static_names(rs_catalog *catalog, rs_error *err) {
    rs_layout *layout = &catalog->layout;
    const char **predicted;
    RS_TRY(predict(&predicted, catalog, catalog->arena, err));
    for (size_t i = 0; i < layout->views.count; i++)
        layout->views.items[i].static_name = predicted[i];
    return RS_OK;
}

rs_status rs_assign_static_names(rs_target *target, rs_error *err) {
    rs_layout *layout = &target->catalog.layout;
    const rs_layout *pattern = &target->pattern->layout;
    bool is_trained = rs_model_is_trained(&target->catalog.model);
    bool has_meta = rs_paddle_resumes(target) && layout->topology.sharding > 1;
    bool can_copy = has_static_names(pattern) && builds_same_layers(layout, pattern);
    if (can_copy && layout->topology.tp != pattern->topology.tp)
        RS_TRY_IN_SCRATCH(
            s, builds_alike_at(&can_copy, pattern->topology.tp, &target->catalog, &s, err));
    if (can_copy && !target->request->predicts_names) {
        for (int index = 0; index < rs_cell_count(&layout->topology); index++)
            RS_TRY_IN_SCRATCH(scratch, copy_cell_names(layout, rs_cell_at(&layout->topology, index),
                                                       pattern, &scratch, err));
    } else {
        if (is_trained)
            RS_TRY(check_predictable(target, err));
        RS_TRY(rs_predict_static_names(&target->catalog, err));
        if (is_trained)
            RS_TRY(
                rs_note(&target->catalog, err,
                        "static names are those of stock PaddleNLP %d.x, %s sequence parallelism",
                        layout->variant.is_paddle2 ? 2 : 3,
                        is_sequence_parallel(layout) ? "with" : "without"));
    }
    RS_EACH (view, layout->views)
        if (!view->static_name && (is_trained || has_meta))
            return rs_fail(err, RS_EUSAGE,
                           "nothing says what the new job will call '%s' in its optimizer; give "
                           "--like with any checkpoint of that job, or --rules with its \"kind\"",
                           view->name);
    return RS_OK;
}
