/* From slots and the run state to what a PyTorch module and its optimizer hold. */
#include "torch.h"

#include "layout/family.h"

#include <math.h>

/* torch.optim.AdamW's. */
#define DEFAULT_RATE 1e-3
#define DEFAULT_BETA1 0.9
#define DEFAULT_BETA2 0.999
#define DEFAULT_EPSILON 1e-8

const char *rs_torch_slot_key(const rs_param *param, const rs_model *model, int slot) {
    if (!rs_param_has(param, slot))
        return NULL;
    if (slot == RS_MOMENT1 || slot == RS_MOMENT2)
        return slot == RS_MOMENT1 ? "exp_avg" : "exp_avg_sq";
    return slot >= RS_STANDARD_SLOTS ? model->slot_names[slot] : NULL;
}

rs_status rs_pickle_members(rs_text *pickle, const json_object *object, rs_error *err) {
    RS_JSON_EACH (member, object) {
        rs_pickle_string(pickle, member.key);
        RS_TRY(rs_pickle_json(pickle, member.value, err));
    }
    return RS_OK;
}

void rs_pickle_key_integer(rs_text *pickle, const char *key, int64_t value) {
    rs_pickle_string(pickle, key);
    rs_pickle_integer(pickle, value);
}

void rs_pickle_key_real(rs_text *pickle, const char *key, double value) {
    rs_pickle_string(pickle, key);
    rs_pickle_real(pickle, value);
}

void rs_pickle_key_bool(rs_text *pickle, const char *key, bool value) {
    rs_pickle_string(pickle, key);
    rs_pickle_bool(pickle, value);
}

void rs_pickle_key_string(rs_text *pickle, const char *key, const char *value) {
    rs_pickle_string(pickle, key);
    if (value)
        rs_pickle_string(pickle, value);
    else
        rs_pickle_none(pickle);
}

rs_status rs_torch_widen_state(rs_target *target, rs_error *err) {
    size_t widened = 0;
    RS_EACH (param, target->catalog.model.params) {
        if (rs_param_is_trained(param) && !rs_param_has(param, RS_MASTER))
            param->slots[RS_MASTER] = param->slots[RS_WEIGHT];
        for (int slot = RS_MASTER; slot <= RS_MOMENT2; slot++) {
            rs_slot *held = &param->slots[slot];
            if (held->dtype == RS_NO_DTYPE || held->dtype == RS_F32)
                continue;
            if (!rs_dtype_is_castable(held->dtype))
                return rs_fail(err, RS_EUNSUPPORTED, "'%s' has %s state, but %s keeps fp32",
                               param->name, rs_dtype_name(held->dtype), target->catalog.format);
            held->dtype = RS_F32;
            widened++;
        }
    }
    if (widened == 0)
        return RS_OK;
    return rs_note(&target->catalog, err,
                   "%zu master weight(s) and moments are made by widening 16-bit values to fp32",
                   widened);
}

/* ---- The module. ---- */

static rs_status list_weights(rs_torch_plan *plan, rs_catalog *catalog, rs_error *err) {
    const rs_layout *layout = &catalog->layout;
    RS_EACH (view, layout->views) {
        const rs_view *holder = view->is_alias ? rs_layout_original(layout, view) : view;
        rs_torch_weight weight = {view->name, holder - layout->views.items, view->is_alias};
        RS_PUSH(plan->weights, weight, catalog->arena, err);
    }
    return RS_OK;
}

/* A job's vocabulary has the rows that its own checkpoint holds, whatever the config says. */
static rs_status fit_vocabulary(rs_target *target, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_model *job = &target->pattern->model;
    rs_recipes recipes;
    if (!catalog->model.family || !rs_same(target->pattern->layout.framework, RS_TORCH_FRAMEWORK))
        return RS_OK;
    RS_TRY(rs_recipes_make(&recipes, &catalog->model, &catalog->layout, scratch, err));
    RS_EACH (view, catalog->layout.views) {
        size_t index = rs_map_get(&recipes.by_name, view->name);
        size_t theirs = rs_map_get(&job->by_name, rs_view_param(view, &catalog->model)->name);
        if (index == RS_NONE || theirs == RS_NONE || !recipes.list.items[index].is_vocabulary)
            continue;
        rs_view padded;
        RS_TRY(rs_recipe_view(&padded, &recipes.list.items[index], &catalog->model, 0, 1,
                              rs_param_held_rows(&job->params.items[theirs]), catalog->arena, err));
        view->shape = padded.shape;
        view->blocks = padded.blocks;
    }
    return RS_OK;
}

/* ---- Groups. ---- */

typedef struct grouper {
    rs_torch_plan *plan;
    rs_target *target;
    rs_arena *arena;
    size_t *unplaced;      /* by parameter: its view while that has no group, or else RS_NONE */
    size_t *source_groups; /* by parameter: its group in the source plus 1, or 0 */
    rs_error *err;
} grouper;

static double known_or(double value, double otherwise) {
    return isnan(value) ? otherwise : value;
}

/* A job's loader needs every key that its own optimizer has: torch's, DeepSpeed's or Apex's. */
static void put_defaults(rs_json_writer *json, const rs_run_state *run, bool decays) {
    static const char *const switches[] = {"amsgrad", "maximize", "capturable", "differentiable"};
    double rate = known_or(rs_run_state_current_rate(run), DEFAULT_RATE);
    rs_json_put_real(json, "lr", rate);
    rs_json_put_real(json, "initial_lr", known_or(run->learning_rate, rate));
    rs_json_begin_object(json, "betas");
    rs_json_begin_array(json, "__tuple__");
    rs_json_put_real(json, NULL, known_or(run->beta1, DEFAULT_BETA1));
    rs_json_put_real(json, NULL, known_or(run->beta2, DEFAULT_BETA2));
    rs_json_end_array(json);
    rs_json_end_object(json);
    rs_json_put_real(json, "eps", known_or(run->epsilon, DEFAULT_EPSILON));
    rs_json_put_real(json, "weight_decay", decays ? known_or(run->weight_decay, 0) : 0);
    for (size_t i = 0; i < RS_COUNT(switches); i++)
        rs_json_put_bool(json, switches[i], false);
    rs_json_put_string(json, "foreach", NULL);
    rs_json_put_string(json, "fused", NULL);
    rs_json_put_bool(json, "decoupled_weight_decay", true);
    rs_json_put_bool(json, "bias_correction", true);
}

/* The source's settings count most, then the job's, then the defaults. */
static rs_status add_group(grouper *g, rs_indices views, const json_object *of_job,
                           const json_object *of_source, bool decays) {
    const rs_run_state *run = &g->target->catalog.run;
    const json_object *layers[] = {of_job, of_source};
    rs_text text = {.arena = g->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    put_defaults(&json, run, decays);
    for (size_t i = 0; i < RS_COUNT(layers); i++) {
        if (i == 1 && !isnan(rs_run_state_current_rate(run)))
            rs_json_put_real(&json, "lr", rs_run_state_current_rate(run));
        RS_JSON_EACH (setting, layers[i])
            if (!rs_same(setting.key, "params"))
                rs_json_put_value(&json, setting.key, setting.value);
    }
    rs_json_end_object(&json);
    rs_torch_group group = {.views = views};
    RS_TRY(rs_text_check(&text, g->err));
    RS_TRY(rs_json_parse(&group.settings, text.bytes, text.size, g->arena, g->err));
    if (views.count > 0)
        RS_PUSH(g->plan->groups, group, g->arena, g->err);
    return RS_OK;
}

static size_t member_at(const grouper *g, const json_object *group, size_t index) {
    const char *name = rs_json_string(rs_json_at(rs_json_get(group, "params"), index));
    return name ? rs_map_get(&g->target->catalog.model.by_name, name) : RS_NONE;
}

static size_t member_count(const json_object *group) {
    return rs_json_length(rs_json_get(group, "params"));
}

/* Its place in a flat buffer would be missing, and all that follow would shift. */
static rs_status check_trained(const grouper *g, size_t index) {
    const rs_param *param = &g->target->catalog.model.params.items[index];
    if (rs_param_is_trained(param) || g->target->pattern == g->target->source)
        return RS_OK;
    return rs_fail(g->err, RS_EUSAGE,
                   "the job of %s trains '%s', but %s has no optimizer state for it; freeze it in "
                   "the job, or use --weights-only",
                   g->target->pattern->path, param->name, g->target->source->path);
}

static int by_index(const void *a, const void *b) {
    return rs_compare_u64(*(const size_t *)a, *(const size_t *)b);
}

/* A model builds its experts in one order if it stacks them, and in another if not. */
static bool keeps_order(const grouper *g) {
    const rs_target *target = g->target;
    const rs_catalog *origin = target->pattern->run.groups ? target->pattern : target->source;
    return rs_same(origin->layout.dialect, RS_STACKED_DIALECT) ==
           rs_same(target->catalog.layout.dialect, RS_STACKED_DIALECT);
}

static rs_status copy_group(grouper *g, const json_object *group) {
    rs_catalog *catalog = &g->target->catalog;
    rs_indices views = {0};
    size_t origin = 0;
    bool is_mixed = false;
    for (size_t i = 0; i < member_count(group); i++) {
        size_t param = member_at(g, group, i);
        if (param != RS_NONE)
            RS_TRY(check_trained(g, param));
        if (param == RS_NONE || g->unplaced[param] == RS_NONE)
            continue;
        RS_PUSH(views, g->unplaced[param], g->arena, g->err);
        g->unplaced[param] = RS_NONE;
        origin = origin ? origin : g->source_groups[param];
        is_mixed |= origin != g->source_groups[param];
    }
    if (!keeps_order(g))
        RS_SORT(views, by_index);
    if (is_mixed)
        RS_TRY(rs_note(catalog, g->err,
                       "the job's parameter group %zu joins several of the source's, and gets the "
                       "settings of the source's group %zu",
                       g->plan->groups.count, origin - 1));
    return add_group(g, views, group, origin ? rs_json_at(catalog->run.groups, origin - 1) : NULL,
                     true);
}

static rs_status assume_groups(grouper *g) {
    rs_catalog *catalog = &g->target->catalog;
    const rs_run_state *run = &catalog->run;
    rs_indices by_decay[2] = {{0}};
    RS_EACH (view, catalog->layout.views)
        if (g->unplaced[view->blocks.items[0].param] ==
            (size_t)(view - catalog->layout.views.items))
            RS_PUSH(by_decay[view->shape.ndim > 1], view - catalog->layout.views.items, g->arena,
                    g->err);
    if (by_decay[0].count + by_decay[1].count == 0)
        return RS_OK;
    if (g->plan->groups.count > 0)
        return rs_fail(g->err, RS_EUSAGE, "'%s' has optimizer state, but is in no group of %s",
                       rs_target_param(g->target, by_decay[by_decay[1].count > 0].items[0])->name,
                       g->target->pattern->path);
    RS_TRY(add_group(g, by_decay[1], NULL, NULL, true));
    RS_TRY(add_group(g, by_decay[0], NULL, NULL, false));
    bool lacks_some =
        isnan(rs_run_state_current_rate(run) + run->beta1 + run->epsilon + run->weight_decay);
    return rs_note(
        catalog, g->err,
        "the source records no parameter groups, so there are two: matrices, then vectors without "
        "weight decay. Loading sets the job to lr %g, betas (%g, %g), eps %g and weight decay "
        "%g%s; "
        "--like takes a job's own groups and settings",
        known_or(rs_run_state_current_rate(run), DEFAULT_RATE), known_or(run->beta1, DEFAULT_BETA1),
        known_or(run->beta2, DEFAULT_BETA2), known_or(run->epsilon, DEFAULT_EPSILON),
        known_or(run->weight_decay, 0), lacks_some ? ", OF WHICH SOME ARE GUESSES" : "");
}

static bool differs(const json_object *setting, double known) {
    return setting && !isnan(known) && json_object_get_double(setting) != known;
}

/* Without groups, the source's settings are only what its Trainer was told. */
static rs_status note_changed_settings(const grouper *g) {
    rs_catalog *catalog = &g->target->catalog;
    const rs_run_state *run = &catalog->run;
    if (run->groups || g->plan->groups.count == 0)
        return RS_OK;
    const json_object *first = g->plan->groups.items[0].settings;
    const json_object *betas = rs_json_get(rs_json_get(first, "betas"), "__tuple__");
    betas = betas ? betas : rs_json_get(first, "betas");
    if (!differs(rs_json_at(betas, 0), run->beta1) && !differs(rs_json_at(betas, 1), run->beta2) &&
        !differs(rs_json_get(first, "eps"), run->epsilon) &&
        !differs(rs_json_get(first, "weight_decay"), run->weight_decay))
        return RS_OK;
    return rs_note(catalog, g->err,
                   "the source trained with betas (%g, %g), eps %g and weight decay %g, but the "
                   "job of %s has other settings, which are the ones written",
                   run->beta1, run->beta2, run->epsilon, run->weight_decay,
                   g->target->pattern->path);
}

static rs_status make_groups(grouper *g) {
    const rs_catalog *catalog = &g->target->catalog;
    const json_object *of_source = catalog->run.groups;
    const json_object *of_job = g->target->pattern->run.groups;
    RS_NEW(g->unplaced, catalog->model.params.count, g->arena, g->err);
    RS_NEW(g->source_groups, catalog->model.params.count, g->arena, g->err);
    for (size_t param = 0; param < catalog->model.params.count; param++)
        g->unplaced[param] = RS_NONE;
    RS_EACH (view, catalog->layout.views)
        if (!view->is_alias && rs_param_is_trained(rs_view_param(view, &catalog->model)))
            g->unplaced[view->blocks.items[0].param] = view - catalog->layout.views.items;
    for (size_t group = 0; group < rs_json_length(of_source); group++) {
        for (size_t i = 0; i < member_count(rs_json_at(of_source, group)); i++) {
            size_t param = member_at(g, rs_json_at(of_source, group), i);
            if (param != RS_NONE)
                g->source_groups[param] = group + 1;
        }
    }
    of_job = of_job ? of_job : of_source;
    for (size_t group = 0; group < rs_json_length(of_job); group++)
        RS_TRY(copy_group(g, rs_json_at(of_job, group)));
    RS_TRY(note_changed_settings(g));
    return assume_groups(g);
}

static rs_status note_untranslated(rs_catalog *catalog, rs_error *err) {
    static const char advice[] = "stays in reshard.json; the job must be given its own schedule";
    if (catalog->run.scheduler || catalog->run.scaler)
        RS_TRY(rs_note(catalog, err, "the state of Paddle's scheduler and loss scaler %s", advice));
    RS_JSON_EACH (own, catalog->run.by_format)
        if (!rs_same(own.key, catalog->format))
            RS_TRY(rs_note(catalog, err, "what only %s has a place for, such as a scheduler, %s",
                           own.key, advice));
    return RS_OK;
}

rs_status rs_torch_make_plan(rs_torch_plan *out, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    *out = (rs_torch_plan){
        .own = rs_json_get(catalog->run.by_format, catalog->format),
        .job = rs_json_get(target->pattern->run.by_format, catalog->format),
    };
    RS_TRY(list_weights(out, catalog, err));
    if (!rs_model_is_trained(&catalog->model))
        return RS_OK;
    if (catalog->run.step == RS_UNKNOWN)
        return rs_fail(err, RS_EUSAGE,
                       "%s has optimizer state but records no step, so a job could not resume from "
                       "it; use --weights-only",
                       target->source->path);
    out->adam_step = catalog->run.step; /* unless our trainer started its optimizer afresh */
    rs_json_integer(&out->adam_step, rs_json_get(catalog->run.trainer, "adam-steps"));
    RS_TRY(make_groups(&(grouper){out, target, catalog->arena, .err = err}));
    return note_untranslated(catalog, err);
}

rs_status rs_torch_plan_module(rs_torch_plan *out, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_shape *shapes;
    RS_TRY_IN_SCRATCH(scratch, fit_vocabulary(target, &scratch, err));
    RS_TRY(rs_join_stacks(&shapes, catalog, err));
    RS_TRY(rs_torch_make_plan(out, target, err));
    out->shapes = shapes;
    if (out->job || target->request->dialect ||
        rs_same(catalog->layout.dialect, RS_STACKED_DIALECT) ||
        !rs_family_dialect(catalog->model.family, RS_STACKED_DIALECT))
        return RS_OK;
    return rs_note(catalog, err,
                   "each expert has tensors of its own, as in transformers 4; a job on "
                   "transformers 5 needs --dialect " RS_STACKED_DIALECT);
}
