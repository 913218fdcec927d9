#include "tensor/optimizers.h"

#include <math.h>

#define LION "lion"
#define RADAM "radam"

static bool has(const json_object *settings, const char *key) {
    return json_object_object_get_ex(settings, key, NULL);
}

/* The kind that a group's settings show. */
static const char *kind_of(const json_object *settings) {
    /* The first of these settings that a group has tells its optimizer. */
    static const struct {
        const char *key;
        const char *kind;
    } signs[] = {
        {"ns_steps", RS_MUON},        {"num_ns_steps", RS_MUON},   {"beta2_decay", RS_ADAFACTOR},
        {"decay_rate", RS_ADAFACTOR}, {"momentum_decay", "nadam"}, {"dampening", RS_SGD},
        {"centered", "rmsprop"},      {"lr_decay", "adagrad"},     {"rho", "adadelta"},
        {"max_coeff", "lamb"},        {"trust_clip", "lamb"},      {"norm_type", "novograd"},
        {"grad_averaging", "lamb"},
    };
    if (has(settings, "use_muon"))
        return rs_json_is_true(rs_json_get(settings, "use_muon")) ? RS_MUON : RS_ADAM;
    for (size_t i = 0; i < RS_COUNT(signs); i++)
        if (has(settings, signs[i].key))
            return signs[i].kind;
    if (!has(settings, "betas"))
        return RS_OTHER_OPTIMIZER;
    /* torch.optim's Adam and AdamW have always had "amsgrad". */
    if (has(settings, "differentiable") && !has(settings, "amsgrad") &&
        !has(settings, "bias_correction"))
        return RADAM;
    return has(settings, "eps") ? RS_ADAM : LION;
}

/* NULL for a group of a checkpoint that lists no optimizers. */
static const json_object *optimizer_of(const rs_run_state *run, size_t group) {
    for (size_t i = 0; i < rs_json_length(run->optimizers); i++) {
        const json_object *indices = rs_json_get(rs_json_at(run->optimizers, i), "groups");
        for (size_t j = 0; j < rs_json_length(indices); j++)
            if (json_object_get_uint64(rs_json_at(indices, j)) == group)
                return rs_json_at(run->optimizers, i);
    }
    return NULL;
}

const char *rs_run_group_kind(const rs_run_state *run, size_t group) {
    const char *kind = rs_json_string(rs_json_get(optimizer_of(run, group), "kind"));
    return kind ? kind : kind_of(rs_json_at(run->groups, group));
}

size_t rs_run_group_instance(const rs_run_state *run, size_t group) {
    return json_object_get_uint64(rs_json_get(optimizer_of(run, group), "instance"));
}

bool rs_run_has_optimizer(const rs_run_state *run, const char *kind) {
    for (size_t i = 0; i < rs_json_length(run->optimizers); i++)
        if (rs_same(rs_json_string(rs_json_get(rs_json_at(run->optimizers, i), "kind")), kind))
            return true;
    for (size_t group = 0; !run->optimizers && group < rs_json_length(run->groups); group++)
        if (rs_same(rs_run_group_kind(run, group), kind))
            return true;
    return false;
}

int64_t rs_run_parameter_step(const rs_run_state *run, const char *name, int64_t usual) {
    int64_t step;
    bool is_own = rs_json_integer(&step, rs_json_get(run->parameter_steps, name));
    return is_own && step >= 0 ? step : usual;
}

static void take_real(double *out, const json_object *value) {
    if (json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int))
        *out = json_object_get_double(value);
}

/* The rate is the first group's. The rest is Adam's alone, since Muon has an epsilon too, and Lion
 * has betas. */
static void summarise(rs_run_state *run) {
    const json_object *first = rs_json_at(run->groups, 0);
    take_real(&run->learning_rate, rs_json_get(first, "lr"));
    take_real(&run->learning_rate, rs_json_get(first, "initial_lr"));
    take_real(&run->learning_rate, rs_json_get(first, "max_lr"));
    bool has_adam = rs_run_has_optimizer(run, RS_ADAM);
    bool is_first = true;
    run->weight_decay = NAN;
    for (size_t i = 0; i < rs_json_length(run->groups) && !(run->weight_decay > 0); i++) {
        const json_object *group = rs_json_at(run->groups, i);
        if (has_adam && !rs_same(rs_run_group_kind(run, i), RS_ADAM))
            continue;
        take_real(&run->weight_decay, rs_json_get(group, "weight_decay"));
        if (!has_adam || !is_first)
            continue;
        const json_object *betas = rs_json_get(group, "betas");
        betas = rs_json_get(betas, "__tuple__") ? rs_json_get(betas, "__tuple__") : betas;
        take_real(&run->beta1, rs_json_at(betas, 0));
        take_real(&run->beta2, rs_json_at(betas, 1));
        take_real(&run->epsilon, rs_json_get(group, "eps"));
        is_first = false;
    }
}

static bool trains_with_slot(const rs_run_state *run, const json_object *optimizer,
                             const rs_model *model, int slot) {
    const json_object *indices = rs_json_get(optimizer, "groups");
    for (size_t i = 0; slot >= 0 && i < rs_json_length(indices); i++) {
        size_t group = json_object_get_uint64(rs_json_at(indices, i));
        const json_object *members = rs_json_get(rs_json_at(run->groups, group), "params");
        for (size_t j = 0; j < rs_json_length(members); j++) {
            const char *name = rs_json_string(rs_json_at(members, j));
            size_t param = name ? rs_map_get(&model->by_name, name) : RS_NONE;
            if (param != RS_NONE && rs_param_has(&model->params.items[param], slot))
                return true;
        }
    }
    return false;
}

rs_status rs_run_refine_optimizers(rs_run_state *run, const rs_model *model, rs_arena *arena,
                                   rs_error *err) {
    rs_json_writer json = {.arena = arena};
    bool has_changed = false;
    rs_json_begin_array(&json, NULL);
    for (size_t i = 0; i < rs_json_length(run->optimizers); i++) {
        const json_object *optimizer = rs_json_at(run->optimizers, i);
        const char *kind = rs_json_string(rs_json_get(optimizer, "kind"));
        const char *refined = NULL;
        if (rs_same(kind, LION) && trains_with_slot(run, optimizer, model, RS_MOMENT2))
            refined = RS_ADAM;
        if ((rs_same(kind, RADAM) || rs_same(kind, RS_ADAM)) &&
            trains_with_slot(run, optimizer, model, rs_model_find_slot(model, "exp_inf")))
            refined = "adamax";
        rs_json_begin_object(&json, NULL);
        RS_JSON_EACH (member, optimizer)
            rs_json_put_value(&json, member.key, member.value);
        if (refined)
            rs_json_put_string(&json, "kind", refined);
        rs_json_end_object(&json);
        has_changed |= refined != NULL;
    }
    rs_json_end_array(&json);
    if (!has_changed)
        return RS_OK;
    RS_TRY(rs_json_tree(&run->optimizers, &json, err));
    summarise(run);
    return RS_OK;
}

static void begin_copy(rs_json_writer *json, const json_object *list) {
    rs_json_begin_array(json, NULL);
    for (size_t i = 0; i < rs_json_length(list); i++)
        rs_json_put_value(json, NULL, rs_json_at(list, i));
}

rs_status rs_run_add_optimizer(rs_run_state *run, const char *kind, size_t instance,
                               const json_object *groups, rs_arena *arena, rs_error *err) {
    rs_json_writer all = {.arena = arena};
    rs_json_writer optimizers = {.arena = arena};
    size_t before = rs_json_length(run->groups);
    size_t count = rs_json_length(groups);
    if (count == 0 && !kind)
        return RS_OK;
    begin_copy(&all, run->groups);
    begin_copy(&optimizers, run->optimizers);
    size_t next = 0;
    do { /* an entry for each stretch of groups of one kind */
        const char *own = kind ? kind : kind_of(rs_json_at(groups, next));
        rs_json_begin_object(&optimizers, NULL);
        rs_json_put_string(&optimizers, "kind", own);
        rs_json_put_integer(&optimizers, "instance", (int64_t)instance);
        rs_json_begin_array(&optimizers, "groups");
        for (; next < count && (kind || rs_same(own, kind_of(rs_json_at(groups, next)))); next++) {
            rs_json_put_integer(&optimizers, NULL, (int64_t)(before + next));
            rs_json_put_value(&all, NULL, rs_json_at(groups, next));
        }
        rs_json_end_array(&optimizers);
        rs_json_end_object(&optimizers);
    } while (next < count);
    rs_json_end_array(&all);
    rs_json_end_array(&optimizers);
    RS_TRY(rs_json_tree(&run->optimizers, &optimizers, err));
    if (count == 0)
        return RS_OK;
    RS_TRY(rs_json_tree(&run->groups, &all, err));
    summarise(run);
    return RS_OK;
}
