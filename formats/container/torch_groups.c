/* The parameter groups of a PyTorch optimizer. Loading a checkpoint replaces a job's settings with
 * these, so each comes from the source, --settings or --like, in that order, and none is guessed.
 */
#include "container/torch_module.h"

#include "checkpoint/adam_steps.h"
#include "checkpoint/losses.h"
#include "tensor/optimizers.h"

#include <math.h>

/* Settings that choose an implementation. They change no result, and so are the job's own. */
static const char *const kernel_keys[] = {"fused", "foreach", "capturable", "differentiable"};

typedef struct group_planner {
    rs_torch_plan *plan;
    rs_plan *target;
    rs_arena *arena;
    const json_object *of_source; /* its groups, or NULL */
    const json_object *of_job;    /* the same from --like */
    bool names_members;           /* so a group can list a parameter that has no state */
    size_t *ungrouped;     /* by parameter: its shard while that has no group, or else RS_NONE */
    size_t *source_groups; /* by parameter: its group in the source plus 1, or 0 */
    rs_error *err;
} group_planner;

/* A group of the target, with its settings in the source and in --like. Either may be NULL. */
typedef struct new_group {
    rs_indices shards;
    const json_object *of_source;
    const json_object *of_job;
    const char *kind; /* of its optimizer, or NULL if neither tells */
    size_t instance;
    bool decays; /* where the source has only one weight decay for the whole model */
} new_group;

/* ---- Settings. ---- */

static bool has_key(const json_object *settings, const char *key) {
    return json_object_object_get_ex(settings, key, NULL);
}

static bool holds_slot(const group_planner *g, const rs_indices *shards, int slot) {
    RS_EACH (shard, *shards)
        if (slot >= 0 && rs_param_has(rs_plan_param(g->target, *shard), slot))
            return true;
    return false;
}

/* Where no settings tell the kind, the slots do. A group without either is Adam's. */
static bool is_adam(const group_planner *g, const new_group *next) {
    const json_object *known = next->of_source ? next->of_source : next->of_job;
    const rs_model *model = &g->target->metadata.model;
    if (next->kind && !rs_same(next->kind, RS_OTHER_OPTIMIZER))
        return rs_same(next->kind, RS_ADAM);
    if (holds_slot(g, &next->shards, RS_MOMENT2))
        return true;
    for (int slot = RS_MOMENT1; slot < model->slot_count; slot++)
        if (holds_slot(g, &next->shards, slot) && !rs_same(model->slot_names[slot], RS_EMA))
            return false;
    return !known || has_key(known, "betas");
}

static void put_known(rs_json_writer *json, const char *key, double value) {
    if (!isnan(value))
        rs_json_put_real(json, key, value);
}

static void put_betas(rs_json_writer *json, double first, double second) {
    if (isnan(first) || isnan(second))
        return;
    rs_json_begin_object(json, "betas");
    rs_json_begin_array(json, "__tuple__");
    rs_json_put_real(json, NULL, first);
    rs_json_put_real(json, NULL, second);
    rs_json_end_array(json);
    rs_json_end_object(json);
}

static void put_members(rs_json_writer *json, const json_object *settings) {
    RS_JSON_EACH (setting, settings)
        if (!rs_same(setting.key, "params"))
            rs_json_put_value(json, setting.key, setting.value);
}

/* A job's loader needs every key that its own Adam has: torch's, DeepSpeed's or Apex's. These are
 * how the optimizers that lack such a key behave. */
static void put_adam_defaults(rs_json_writer *json, const group_planner *g, const new_group *next) {
    const rs_run_state *run = &g->target->metadata.run;
    int maximum = rs_model_find_slot(&g->target->metadata.model, "max_exp_avg_sq");
    put_known(json, "lr", rs_run_state_current_rate(run));
    if (rs_json_get(next->of_source, "lr") && !rs_json_get(next->of_source, "max_lr"))
        rs_json_put_value(json, "initial_lr", rs_json_get(next->of_source, "lr"));
    else
        put_known(json, "initial_lr", run->learning_rate);
    put_betas(json, run->beta1, run->beta2);
    put_known(json, "eps", run->epsilon);
    put_known(json, "weight_decay", next->decays ? run->weight_decay : 0);
    rs_json_put_bool(json, "amsgrad", holds_slot(g, &next->shards, maximum));
    rs_json_put_bool(json, "maximize", false);
    rs_json_put_bool(json, "capturable", false);
    rs_json_put_bool(json, "differentiable", false);
    rs_json_put_string(json, "foreach", NULL);
    rs_json_put_string(json, "fused", NULL);
    rs_json_put_bool(json, "decoupled_weight_decay", true);
    rs_json_put_bool(json, "bias_correction", true);
}

/* torch.optim.Muon's settings, at the values that are built into DeepSpeed's Muon. */
static const char muon_constants[] =
    "{\"nesterov\": true, \"ns_steps\": 5, \"eps\": 1e-7, \"adjust_lr_fn\": null,"
    " \"ns_coefficients\": {\"__tuple__\": [3.4445, -4.775, 2.0315]}}";

/* The two Muons keep the same momentum, but only PyTorch's has settings for the rest. */
static rs_status translate_muon(rs_json_writer *json, group_planner *g, const new_group *next) {
    json_object *constants;
    RS_TRY(rs_json_parse(&constants, muon_constants, strlen(muon_constants), g->arena, g->err));
    bool is_to_fixed = next->of_job ? has_key(next->of_job, "ns_method") : g->plan->has_fixed_muon;
    RS_JSON_EACH (constant, constants) {
        json_object *own = rs_json_get(next->of_source, constant.key);
        if (has_key(next->of_source, "ns_method") && !is_to_fixed)
            rs_json_put_value(json, constant.key, constant.value);
        if (is_to_fixed && own && has_key(next->of_source, "ns_steps") &&
            !json_object_equal(own, constant.value) && !rs_same(rs_json_string(own), "original"))
            RS_TRY(rs_plan_lose(g->target, "settings", g->err,
                                "Muon's setting %s, for which the job's Muon has another value "
                                "built in",
                                constant.key));
    }
    return RS_OK;
}

static double or_given(double of_source, rs_setting given) {
    return isnan(of_source) && given.is_given ? given.value : of_source;
}

/* What the source or --settings says of the whole run counts before the groups of --like. */
static void put_run_settings(rs_json_writer *json, const group_planner *g, const new_group *next) {
    const rs_run_state *own = &g->target->source->run;
    const rs_run_state *run = &g->target->metadata.run;
    const rs_settings *given = &g->target->request->settings;
    double decay = or_given(own->weight_decay, given->weight_decay);
    put_known(json, "lr", or_given(rs_run_state_current_rate(own), given->lr));
    if (!next->of_source)
        put_known(json, "initial_lr", or_given(own->learning_rate, given->lr));
    put_known(json, "weight_decay", next->decays || isnan(decay) ? decay : 0);
    if (!is_adam(g, next))
        return;
    if (!isnan(or_given(own->beta1, given->beta1)) || !isnan(or_given(own->beta2, given->beta2)))
        put_betas(json, run->beta1, run->beta2);
    put_known(json, "eps", or_given(own->epsilon, given->epsilon));
}

/* Writes the settings from the lowest precedence to the highest, as a later key replaces an earlier
 * one. A target in the source's own format gets its groups unchanged. */
static rs_status add_group(group_planner *g, const new_group *next) {
    const rs_plan *target = g->target;
    bool is_module = rs_same(target->metadata.layout.framework, RS_CANONICAL);
    bool is_own = is_module && g->plan->own && next->of_source && !next->of_job;
    rs_json_writer json = {.arena = g->arena};
    if (next->shards.count == 0 && !(is_module && (next->of_source || next->of_job)))
        return RS_OK;
    rs_json_begin_object(&json, NULL);
    if (is_adam(g, next) && !is_own)
        put_adam_defaults(&json, g, next);
    put_members(&json, next->of_job);
    if (!is_own && (is_adam(g, next) || !next->of_source))
        put_run_settings(&json, g, next);
    if (!is_own && rs_same(next->kind, RS_MUON))
        RS_TRY(translate_muon(&json, g, next));
    put_members(&json, next->of_source);
    if (!is_own && g->plan->has_fixed_muon && rs_run_has_optimizer(&target->source->run, RS_MUON))
        rs_json_put_bool(&json, "use_muon", rs_same(next->kind, RS_MUON));
    rs_choice fused = is_adam(g, next) || has_key(next->of_source, "fused")
                          ? target->request->settings.fused
                          : RS_UNSET;
    for (size_t i = 0; i < RS_COUNT(kernel_keys); i++)
        if (has_key(next->of_job, kernel_keys[i]))
            rs_json_put_value(&json, kernel_keys[i], rs_json_get(next->of_job, kernel_keys[i]));
    if (fused != RS_UNSET)
        rs_json_put_bool(&json, "fused", fused == RS_YES);
    if (fused == RS_YES) /* PyTorch refuses fused together with foreach */
        rs_json_put_string(&json, "foreach", NULL);
    rs_json_end_object(&json);
    rs_torch_group group = {.shards = next->shards,
                            .kind = is_adam(g, next) ? RS_ADAM : next->kind,
                            .instance = next->instance};
    RS_TRY(rs_json_tree(&group.settings, &json, g->err));
    RS_PUSH(g->plan->groups, group, g->arena, g->err);
    if (is_own)
        return RS_OK;

    if (!is_adam(g, next) && !next->of_source && !next->of_job)
        return rs_fail(g->err, RS_EUSAGE,
                       "%s holds the state of another optimizer than Adam, but not its settings, "
                       "and a %s checkpoint's replace the job's as it loads. Give a checkpoint of "
                       "the new job as --like",
                       target->source->path, target->metadata.format);
    if (!is_adam(g, next))
        return RS_OK;
    g->plan->lacks_fused |=
        !has_key(next->of_source, "fused") && !next->of_job && fused == RS_UNSET;
    unsigned missing = (has_key(group.settings, "lr") ? 0 : RS_SETTING_LR) |
                       (has_key(group.settings, "betas") ? 0 : RS_SETTING_BETAS) |
                       (has_key(group.settings, "eps") ? 0 : RS_SETTING_EPSILON) |
                       (has_key(group.settings, "weight_decay") ? 0 : RS_SETTING_WEIGHT_DECAY);
    return rs_plan_require_settings(target, missing, g->err);
}

/* ---- Members. ---- */

static size_t member_at(const group_planner *g, const json_object *group, size_t index) {
    const char *name = rs_json_string(rs_json_at(rs_json_get(group, "params"), index));
    return name ? rs_map_get(&g->target->metadata.model.by_name, name) : RS_NONE;
}

static size_t member_count(const json_object *group) {
    return rs_json_length(rs_json_get(group, "params"));
}

/* A member without state is frozen, or has had no gradient. Where the job trains it, its place in a
 * flat buffer would be missing, and all that follow would shift. */
static rs_status check_idle(bool *is_listed, const group_planner *g, size_t index) {
    rs_plan *target = g->target;
    const rs_param *param = &target->metadata.model.params.items[index];
    const rs_model *job = &target->reference->model;
    size_t theirs = rs_map_get(&job->by_name, param->name);
    *is_listed = rs_param_is_trained(param) || g->names_members;
    if (rs_param_is_trained(param))
        return RS_OK;
    if (g->of_job && theirs != RS_NONE && rs_param_is_trained(&job->params.items[theirs]))
        return rs_fail(g->err, RS_EUSAGE,
                       "the job of %s trains '%s', but %s has no optimizer state for it; freeze it "
                       "in the job, or use --weights-only",
                       target->reference->path, param->name, target->source->path);
    if (g->of_job || g->names_members || g->plan->own || param->is_dropped)
        return RS_OK;
    return rs_plan_lose(target, "idle-parameters", g->err,
                        "the place in the optimizer of '%s', which has no state, so that the "
                        "job must freeze it",
                        param->name);
}

static int by_index(const void *a, const void *b) {
    return rs_compare_u64(*(const size_t *)a, *(const size_t *)b);
}

static bool has_decay(const json_object *group) {
    return json_object_get_double(rs_json_get(group, "weight_decay")) != 0;
}

static bool have_same_settings(const json_object *a, const json_object *b) {
    /* Megatron also divides its groups by where their parameters lie, and by a factor of the decay.
     */
    bool has_factor = has_decay(a) || has_decay(b);
    RS_JSON_EACH (setting, a)
        if (!rs_same(setting.key, "params") && !rs_same(setting.key, "param_names") &&
            !rs_same(setting.key, "is_expert_parallel") &&
            (has_factor || !rs_same(setting.key, "wd_mult")) &&
            !json_object_equal(setting.value, rs_json_get(b, setting.key)))
            return false;
    return true;
}

/* Whether the source's weight decay applies to a group of --like. If that job has no decay at all,
 * it applies to the groups with matrices. */
static bool decays(const group_planner *g, const new_group *next) {
    if (!next->of_job || has_decay(next->of_job))
        return true;
    for (size_t i = 0; i < rs_json_length(g->of_job); i++)
        if (has_decay(rs_json_at(g->of_job, i)))
            return false;
    RS_EACH (shard, next->shards)
        if (g->target->metadata.layout.shards.items[*shard].shape.ndim > 1)
            return true;
    return false;
}

/* SGD and Muon have slots of one name, as have Adam and NAdam, so the kinds must be compared. */
static rs_status check_kind(const group_planner *g, size_t index, const char *of_job) {
    const rs_metadata *source = g->target->source;
    const rs_param *param = &g->target->metadata.model.params.items[index];
    size_t number = g->source_groups[index];
    const char *own = rs_param_has(param, RS_MOMENT2) ? RS_ADAM : RS_OTHER_OPTIMIZER;
    own = number ? rs_run_group_kind(&source->run, number - 1) : own;
    if (rs_same(own, of_job) || rs_same(own, RS_OTHER_OPTIMIZER) ||
        rs_same(of_job, RS_OTHER_OPTIMIZER))
        return RS_OK;
    return rs_fail(g->err, RS_EUSAGE,
                   "the job of %s trains '%s' with %s, but %s has the state of %s for it; give the "
                   "job the same optimizer, or give --drop " RS_STATE_OPTIMIZER,
                   g->target->reference->path, param->name, of_job, source->path, own);
}

static rs_status copy_group(group_planner *g, size_t index) {
    const rs_run_state *run = g->of_job ? &g->target->reference->run : &g->target->source->run;
    const json_object *group = rs_json_at(run->groups, index);
    new_group next = {
        .of_job = g->of_job ? group : NULL,
        .of_source = g->of_job ? NULL : group,
        .kind = rs_run_group_kind(run, index),
        .instance = rs_run_group_instance(run, index),
    };
    const char *odd = NULL; /* a member whose settings in the source are not the first one's */
    for (size_t i = 0; i < member_count(group); i++) {
        size_t param = member_at(g, group, i);
        bool is_listed = false;
        if (param != RS_NONE)
            RS_TRY(check_idle(&is_listed, g, param));
        if (!is_listed || g->ungrouped[param] == RS_NONE)
            continue;
        RS_TRY(check_kind(g, param, next.kind));
        RS_PUSH(next.shards, g->ungrouped[param], g->arena, g->err);
        g->ungrouped[param] = RS_NONE;
        size_t number = g->source_groups[param];
        const json_object *origin = number ? rs_json_at(g->of_source, number - 1) : next.of_source;
        next.of_source = next.of_source ? next.of_source : origin;
        if (!odd && origin != next.of_source && !have_same_settings(origin, next.of_source))
            odd = g->target->metadata.model.params.items[param].name;
    }
    /* A model builds its experts in one order if it stacks them, and in another if not. */
    const rs_metadata *ordered_by = g->of_job ? g->target->reference : g->target->source;
    if (rs_same(ordered_by->layout.dialect, RS_STACKED_DIALECT) !=
        rs_same(g->target->metadata.layout.dialect, RS_STACKED_DIALECT))
        RS_SORT(next.shards, by_index);
    if (odd)
        RS_TRY(rs_plan_lose(g->target, "groups", g->err,
                            "the settings of '%s', which the job's group %zu joins with "
                            "parameters that had others",
                            odd, g->plan->groups.count));
    next.decays = decays(g, &next);
    return add_group(g, &next);
}

/* Whether a source without groups decayed a parameter. The Trainers of PaddleNLP and PaddleFormers
 * leave out names with "bias" or "norm". In a known family those are the vectors, which
 * reshard-train and Megatron leave out too. */
static bool source_decays(const rs_param *param, const rs_shard *shard, bool is_paddle) {
    if (is_paddle && param->is_opaque)
        return !strstr(param->name, "bias") && !strstr(param->name, "norm");
    return shard->shape.ndim > 1;
}

/* Groups the parameters of a source that has no groups by its trainer's own rule for weight decay.
 * A source that does not even record its decay has no known rule. */
static rs_status group_by_decay(group_planner *g) {
    rs_plan *target = g->target;
    const rs_metadata *source = target->source;
    const rs_layout *layout = &target->metadata.layout;
    bool is_module = rs_same(layout->framework, RS_CANONICAL);
    bool is_paddle =
        rs_same(source->layout.framework, "paddle") || rs_json_get(source->run.by_format, "paddle");
    new_group decayed = {.decays = true};
    new_group others = {.decays = false};
    RS_EACH (shard, layout->shards) {
        size_t index = shard - layout->shards.items;
        const rs_param *param = rs_plan_param(target, index);
        if (g->ungrouped[shard->boxes.items[0].param] != index || !rs_param_is_trained(param))
            continue;
        if (g->of_job || g->of_source)
            return rs_fail(g->err, RS_EUSAGE, "'%s' has optimizer state, but is in no group of %s",
                           param->name, (g->of_job ? target->reference : source)->path);
        new_group *next = source_decays(param, shard, is_paddle && is_module) ? &decayed : &others;
        RS_PUSH(next->shards, index, g->arena, g->err);
    }
    if (decayed.shards.count + others.shards.count == 0)
        return RS_OK;
    RS_TRY(add_group(g, &decayed));
    RS_TRY(add_group(g, &others));
    if (!is_module)
        return RS_OK; /* Megatron's jobs always have these two */
    if (!is_paddle && isnan(source->run.weight_decay) && target->metadata.run.weight_decay != 0 &&
        others.shards.count > 0)
        RS_TRY(
            rs_plan_lose(target, "groups", g->err,
                         "the run's choice of parameters to decay, which the source does not "
                         "record; without a checkpoint of the job as --like, only matrices decay"));
    return rs_note_action(&target->report.notes, g->err,
                          "the source records no parameter groups, so the job needs these two: %s "
                          "without weight decay; --like takes a job's own",
                          is_paddle ? "those that Paddle's Trainer decays, then biases and norms"
                                    : "matrices, then vectors");
}

static rs_status make_groups(group_planner *g) {
    const rs_metadata *metadata = &g->target->metadata;
    RS_NEW(g->ungrouped, metadata->model.params.count, g->arena, g->err);
    RS_NEW(g->source_groups, metadata->model.params.count, g->arena, g->err);
    for (size_t param = 0; param < metadata->model.params.count; param++)
        g->ungrouped[param] = RS_NONE;
    RS_EACH (shard, metadata->layout.shards)
        if (!shard->is_alias)
            g->ungrouped[shard->boxes.items[0].param] = shard - metadata->layout.shards.items;
    for (size_t group = 0; group < rs_json_length(g->of_source); group++) {
        for (size_t i = 0; i < member_count(rs_json_at(g->of_source, group)); i++) {
            size_t param = member_at(g, rs_json_at(g->of_source, group), i);
            if (param != RS_NONE)
                g->source_groups[param] = group + 1;
        }
    }
    const json_object *groups = g->of_job ? g->of_job : g->of_source;
    for (size_t group = 0; group < rs_json_length(groups); group++)
        RS_TRY(copy_group(g, group));
    return group_by_decay(g);
}

/* Muon's settings are translated between PyTorch's and DeepSpeed's. Any other job has its own
 * names for them, which only one of its checkpoints shows. */
static rs_status check_muon(const group_planner *g) {
    const rs_plan *target = g->target;
    bool is_to_module = rs_same(target->metadata.layout.framework, RS_CANONICAL);
    for (size_t i = 0; i < rs_json_length(g->of_source) && !g->plan->own && !g->of_job; i++) {
        const json_object *group = rs_json_at(g->of_source, i);
        bool is_known = has_key(group, "ns_steps") || has_key(group, "use_muon");
        if (rs_same(rs_run_group_kind(&target->source->run, i), RS_MUON) &&
            !(is_known && is_to_module))
            return rs_fail(g->err, RS_EUSAGE,
                           "%s has the state of Muon, whose settings a %s job names differently. "
                           "Give a checkpoint of that job as --like, or give "
                           "--drop " RS_STATE_OPTIMIZER,
                           target->source->path, target->metadata.format);
    }
    return RS_OK;
}

int64_t rs_torch_step_of(const rs_torch_plan *plan, const rs_plan *target, size_t shard) {
    return rs_run_parameter_step(&target->metadata.run, rs_plan_param(target, shard)->name,
                                 plan->adam_step);
}

/* Parameters that are fused in one tensor have one count. */
static rs_status check_fused_steps(const group_planner *g) {
    const rs_metadata *metadata = &g->target->metadata;
    RS_EACH (shard, metadata->layout.shards) {
        int64_t step = rs_torch_step_of(g->plan, g->target, shard - metadata->layout.shards.items);
        for (size_t i = 1; i < shard->boxes.count && metadata->run.parameter_steps; i++) {
            const char *name = metadata->model.params.items[shard->boxes.items[i].param].name;
            if (rs_run_parameter_step(&metadata->run, name, g->plan->adam_step) != step)
                return rs_plan_lose(g->target, RS_STATE_STEP_COUNTS, g->err,
                                    "the step count of '%s', which is fused with parameters that "
                                    "have another",
                                    name);
        }
    }
    return RS_OK;
}

/* Momentum alone needs no count. Megatron's schedule still goes by the iteration. */
static bool needs_step(const rs_metadata *metadata) {
    RS_EACH (param, metadata->model.params)
        for (int slot = 0; slot < metadata->model.slot_count; slot++)
            if (rs_torch_is_counted(rs_torch_slot_key(param, &metadata->model, slot)))
                return true;
    return !rs_same(metadata->layout.framework, RS_CANONICAL);
}

rs_status rs_torch_plan_optimizer(rs_torch_plan *plan, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    if (!rs_model_is_trained(&metadata->model))
        return RS_OK;
    if (metadata->run.step == RS_UNKNOWN && needs_step(metadata))
        return rs_fail(err, RS_EUSAGE,
                       "%s has optimizer state but records no step, so a job could not resume from "
                       "it; use --weights-only",
                       target->source->path);
    if (rs_run_has_optimizer(&metadata->run, RS_ADAM_MINI))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s has the state of Paddle's adamw_mini, which no optimizer of a %s job "
                       "loads; give --drop " RS_STATE_OPTIMIZER,
                       target->source->path, metadata->format);
    RS_TRY(rs_plan_adam_steps(&plan->adam_step, target,
                              rs_same(metadata->layout.framework, RS_CANONICAL), err));
    group_planner g = {
        .plan = plan,
        .target = target,
        .arena = metadata->arena,
        .of_source = target->source->run.groups,
        .of_job = target->reference != target->source ? target->reference->run.groups : NULL,
        .names_members = plan->names_members,
        .err = err,
    };
    RS_TRY(check_muon(&g));
    RS_TRY(check_fused_steps(&g));
    RS_TRY(make_groups(&g));
    if (!plan->lacks_fused || !rs_same(metadata->layout.framework, RS_CANONICAL))
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "if the job's AdamW has fused=True, convert with --settings fused=true "
                          "or --like: the source does not tell, and loading sets fused=None");
}
