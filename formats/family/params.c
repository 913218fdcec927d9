/* The parameters that a family's rules describe. */
#include "walk.h"

typedef struct param_maker {
    rs_model *model;
    const size_t *stored; /* by stack, or NULL for all members */
} param_maker;

/* The owner of a tied parameter is in the same stack, or in none. */
static rs_status add_alias(rs_walk *w, const json_object *rule, const char *name) {
    const param_maker *maker = w->state;
    const char *id = rs_rule_text(rule, "tied_to");
    const char *owner = id ? rs_rule_text(rs_json_get(w->parameters, id), "name") : NULL;
    if (owner)
        RS_TRY(rs_walk_param_name(&owner, w, owner));
    size_t index = owner ? rs_map_get(&w->model->by_name, owner) : RS_NONE;
    if (index == RS_NONE)
        return rs_fail(w->err, RS_EUSAGE, "\"tied_to\" must name an earlier parameter");
    return rs_model_alias(maker->model, index, name, w->scope.arena, w->err);
}

static rs_status visit_param(rs_walk *w, const rs_rule *visited) {
    const param_maker *maker = w->state;
    const json_object *rule = visited->held.items[0].rule;
    const char *name;
    rs_shape shape;
    size_t index;
    bool is_tied;
    bool has_bias;
    if (w->stack && w->stack->is_optional && maker->stored &&
        (size_t)w->scope.index >= maker->stored[w->stack - w->stacks])
        return RS_OK;
    RS_TRY(rs_walk_param_name(&name, w, rs_rule_text(rule, "name")));
    RS_TRY(rs_walk_shape(&shape, w, rule, "shape", false));
    RS_TRY(rs_walk_holds(&is_tied, w, rule, "tied"));
    is_tied = is_tied && !rs_model_unties(w->model, name);
    RS_TRY(rs_walk_holds(&has_bias, w, rule, "bias"));
    RS_TRY(is_tied ? add_alias(w, rule, name)
                   : rs_model_add(&index, maker->model, name, &shape, w->scope.arena, w->err));
    if (!has_bias)
        return RS_OK;
    RS_TRY(rs_walk_bias_name(&name, w, name));
    shape = (rs_shape){.ndim = 1, .dims = {rs_shape_rows(&shape)}};
    return rs_model_add(&index, maker->model, name, &shape, w->scope.arena, w->err);
}

rs_status rs_family_add_stored_params(rs_model *model, const size_t stored[RS_MAX_STACKS],
                                      rs_arena *arena, rs_error *err) {
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    param_maker maker = {.model = model, .stored = stored};
    rs_walk w = {.model = model, .visit = visit_param, .state = &maker, .err = err};
    return rs_walk_run(&w, &logical, arena);
}

rs_status rs_family_add_params(rs_model *model, rs_arena *arena, rs_error *err) {
    return rs_family_add_stored_params(model, NULL, arena, err);
}
