/* Working out a dialect's rules into recipes. */
#include "family/adapters.h"
#include "walk.h"

#include <ctype.h>
#include <stdlib.h>

#define MOST_GROUPS (1 << 20)
#define MOST_ROW_RANGES 65536

static const char *const indivisible_names[] = {"refuse", "copy", "pad"};

typedef struct recipe_maker {
    const rs_layout *adapted; /* the layout, if the model has adapters */
    rs_map open_stacks;       /* by expert rank and name, the recipe that takes the next slice */
} recipe_maker;

/* ---- Parts. ---- */

static rs_status evaluate_permutation(rs_held_rows *part, rs_walk *w, const json_object *rule) {
    const json_object *order = rs_json_get(rule, "permute");
    rs_permutation *permutation;
    RS_NEW(permutation, 1, w->scope.arena, w->err);
    RS_TRY(rs_walk_shape(&permutation->shape, w, rule, "view", false));
    int ndim = permutation->shape.ndim;
    unsigned seen = 0;
    for (int i = 0; i < ndim; i++) {
        int64_t axis = -1;
        if (rs_json_integer(&axis, rs_json_at(order, i)) && axis >= 0 && axis < ndim)
            seen |= 1U << axis;
        permutation->order[i] = (int)axis;
    }
    if (ndim == 0 || seen + 1 != 1U << ndim || rs_json_length(order) != (size_t)ndim)
        return rs_fail(w->err, RS_EUSAGE, "\"permute\" must list each axis of \"view\" once");
    if (rs_shape_elements(&permutation->shape) != part->rows)
        return rs_fail(w->err, RS_EUSAGE, "%s is no \"view\" of %" PRIu64 " rows of '%s'",
                       rs_shape_label(&permutation->shape).text, part->rows,
                       w->model->params.items[part->param].name);
    part->permutation = permutation;
    return RS_OK;
}

/* Narrows a whole parameter to one of its named parts. */
static rs_status find_named_part(rs_held_rows *part, rs_walk *w, const json_object *rule,
                                 const char *name) {
    int64_t groups = 1;
    uint64_t all = part->rows;
    uint64_t listed = 0;
    RS_TRY(rs_walk_integer(&groups, w, rule, "groups"));
    RS_JSON_EACH (member, rs_json_get(rule, "parts")) {
        int64_t rows = 0;
        RS_TRY(rs_evaluate_integer(&rows, &w->scope, member.value, w->err));
        if (groups < 1 || rows < 1 || (uint64_t)rows > all || rows % groups != 0)
            return rs_fail(w->err, RS_EUSAGE,
                           "part \"%s\" cannot have %" PRId64 " rows in %" PRId64 " group(s)",
                           member.key, rows, groups);
        if (rs_same(member.key, name))
            *part = (rs_held_rows){.param = part->param,
                                   .rows = rows,
                                   .first = listed / groups,
                                   .run = rows / groups,
                                   .period = all / groups};
        listed += rows;
    }
    if (listed == all)
        return RS_OK;
    return rs_fail(w->err, RS_EUSAGE,
                   "the parts of '%s' have %" PRIu64 " rows, but it has %" PRIu64,
                   w->model->params.items[part->param].name, listed, all);
}

static rs_status evaluate_unused(rs_held_rows *part, rs_walk *w, const json_object *rule) {
    int64_t rows = 0;
    RS_TRY(rs_walk_integer(&rows, w, rule, "unused"));
    if (rows < 1 || (uint64_t)rows > part->rows)
        return rs_fail(w->err, RS_EUSAGE, "\"unused\" must be 1 to the %" PRIu64 " rows of '%s'",
                       part->rows, w->model->params.items[part->param].name);
    part->rows = rows;
    part->is_unused = true;
    return RS_OK;
}

static rs_status add_part(rs_recipe *recipe, rs_walk *w, rs_held held) {
    const char *name;
    RS_TRY(rs_walk_param_name(&name, w, rs_rule_text(held.rule, "name")));
    if (recipe->is_bias)
        RS_TRY(rs_walk_bias_name(&name, w, name));
    size_t index = rs_map_get(&w->model->by_name, name);
    if (index == RS_NONE)
        return rs_fail(w->err, RS_EUSAGE, "the checkpoint has no '%s'", name);
    const rs_param *param = &w->model->params.items[index];
    const rs_param *first =
        recipe->parts.count > 0 ? &w->model->params.items[recipe->parts.items[0].param] : param;
    uint64_t rows = rs_shape_rows(&param->shape);
    rs_held_rows part = {.param = index, .rows = rows, .run = rows, .period = rows};
    if (held.part)
        RS_TRY(find_named_part(&part, w, held.rule, held.part));
    if (rs_json_get(held.order, "unused"))
        RS_TRY(evaluate_unused(&part, w, held.order));
    else if (held.order)
        RS_TRY(evaluate_permutation(&part, w, held.order));
    if (recipe->split >= param->shape.ndim)
        return rs_fail(w->err, RS_EUSAGE, "\"split\" must be -1 or an axis of '%s', of shape %s",
                       name, rs_shape_label(&param->shape).text);
    if ((recipe->is_transposed && param->shape.ndim != 2) ||
        rs_shape_cols(&param->shape) != rs_shape_cols(&first->shape) ||
        (recipe->split > 0 &&
         param->shape.dims[recipe->split] != first->shape.dims[recipe->split]) ||
        part.rows % recipe->groups != 0)
        return rs_fail(w->err, RS_EUSAGE, "'%s' has shape %s, which cannot be stored that way",
                       name, rs_shape_label(&param->shape).text);
    int64_t units = (int64_t)(recipe->split > 0 ? param->shape.dims[recipe->split] : part.rows);
    RS_TRY(rs_walk_integer(&units, w, held.rule, "units"));
    part.units = units;
    recipe->is_tied = !rs_same(param->name, name);
    RS_PUSH(recipe->parts, part, w->scope.arena, w->err);
    recipe->part_count++;
    return RS_OK;
}

/* A parameter with named parts that is stored alone and as it is has each of them cut. */
static const json_object *own_parts(const rs_rule *rule) {
    const rs_held *held = rule->held.items;
    bool is_plain = rule->held.count == 1 && !held->part && !held->order &&
                    !rs_json_get(rule->tensor, "groups");
    return is_plain ? rs_json_get(held->rule, "parts") : NULL;
}

static rs_status find_parts(rs_recipe *recipe, rs_walk *w, const rs_rule *rule) {
    memset(&recipe->parts, 0, sizeof recipe->parts);
    recipe->part_count = 0;
    RS_JSON_EACH (part, own_parts(rule))
        RS_TRY(add_part(recipe, w, (rs_held){.rule = rule->held.items[0].rule, .part = part.key}));
    if (recipe->part_count == 0)
        RS_EACH (held, rule->held)
            RS_TRY(add_part(recipe, w, *held));
    return RS_OK;
}

/* ---- Stacks. A name that ends in indices, as "experts.down_proj[3]" does, is one slice. ---- */

/* Takes the indices off the end of a name. */
static rs_status take_indices(rs_shape *out, const char **name, rs_walk *w) {
    const char *start = rs_ends_with(*name, "]") ? strchr(*name, '[') : NULL;
    *out = (rs_shape){0};
    for (const char *at = start; at && *at; at++) {
        char *end = NULL;
        if (at[0] == '[' && isdigit((unsigned char)at[1]) && out->ndim < RS_MAX_DIMS)
            out->dims[out->ndim++] = rs_min(strtoull(at + 1, &end, 10), UINT32_MAX);
        if (!end || *end != ']')
            return rs_fail(w->err, RS_EUSAGE, "'%s' must end in indices such as [0][1]", *name);
        at = end;
    }
    if (!start)
        return RS_OK;
    return rs_arena_printf(name, w->scope.arena, w->err, "%.*s", (int)(start - *name), *name);
}

static bool have_same_map(const rs_recipe *a, const rs_recipe *b, const rs_model *model) {
    bool is_same = a->part_count == b->part_count && a->groups == b->groups &&
                   a->split == b->split && a->is_transposed == b->is_transposed &&
                   a->value_offset == b->value_offset;
    for (int i = 0; i < a->part_count && is_same; i++)
        is_same = a->parts.items[i].rows == b->parts.items[i].rows &&
                  rs_shape_equal(&model->params.items[a->parts.items[i].param].shape,
                                 &model->params.items[b->parts.items[i].param].shape);
    return is_same;
}

static rs_status append_slice(rs_recipe *stack, rs_walk *w, const rs_recipe *slice,
                              const rs_shape *index) {
    uint64_t position = 0;
    for (int axis = 0; axis < index->ndim; axis++) {
        stack->leading.dims[axis] = rs_max(stack->leading.dims[axis], index->dims[axis] + 1);
        position = position * stack->leading.dims[axis] + index->dims[axis];
    }
    if (index->ndim != stack->leading.ndim || position != stack->parts.count / stack->part_count)
        return rs_fail(w->err, RS_EUSAGE,
                       "the slices of '%s' must come in order, from 0, but %s does not",
                       stack->name, rs_shape_label(index).text);
    if (position > 0 && !have_same_map(stack, slice, w->model))
        return rs_fail(w->err, RS_EUSAGE, "slice %s of '%s' is not shaped and cut as the first is",
                       rs_shape_label(index).text, stack->name);
    if (stack->item != slice->item && w->scope.topology->pp > 1)
        return rs_fail(w->err, RS_EUSAGE, "'%s' stacks several layers, so it needs pp 1",
                       stack->name);
    RS_EACH (part, slice->parts)
        RS_PUSH(stack->parts, *part, w->scope.arena, w->err);
    return RS_OK;
}

static rs_status add_recipe(rs_walk *w, rs_recipe recipe) {
    rs_recipes *recipes = w->recipes;
    if (rs_map_get(&recipes->by_name, recipe.name) == RS_NONE)
        RS_TRY(rs_map_put(&recipes->by_name, recipe.name, recipes->list.count, w->scope.arena,
                          w->err));
    RS_PUSH(recipes->list, recipe, w->scope.arena, w->err);
    return RS_OK;
}

/* Each expert rank starts a stack of its own, in which its experts are numbered from 0. */
static rs_status add_tensor(rs_walk *w, rs_recipe recipe) {
    recipe_maker *maker = w->state;
    rs_shape index;
    RS_TRY(take_indices(&index, &recipe.name, w));
    if (index.ndim == 0)
        return add_recipe(w, recipe);
    const char *key;
    RS_TRY(rs_arena_printf(&key, w->scope.arena, w->err, "%" PRId64 " %s",
                           recipe.expert < 0 ? 0 : recipe.expert / w->experts_each, recipe.name));
    size_t open = rs_map_get(&maker->open_stacks, key);
    if (open == RS_NONE) {
        rs_recipe stack = recipe;
        memset(&stack.parts, 0, sizeof stack.parts);
        stack.leading.ndim = index.ndim;
        open = w->recipes->list.count;
        RS_TRY(rs_map_put(&maker->open_stacks, key, open, w->scope.arena, w->err));
        RS_TRY(add_recipe(w, stack));
    }
    return append_slice(&w->recipes->list.items[open], w, &recipe, &index);
}

static rs_status tensor_name(const char **out, rs_walk *w, const char *pattern) {
    int64_t expert = w->scope.expert;
    if (rs_ends_with(pattern, "]"))
        w->scope.expert %= w->experts_each;
    RS_TRY(rs_walk_stored_name(out, w, pattern));
    w->scope.expert = expert;
    return RS_OK;
}

/* ---- One rule. ---- */

static rs_status evaluate_cut(rs_recipe *recipe, rs_walk *w, const rs_rule *rule) {
    const json_object *first = rule->held.items[0].rule;
    int64_t split = -1;
    int64_t groups = 1;
    const char *word;
    int indivisible = RS_REFUSE;
    RS_TRY(rs_walk_integer(&split, w, first, "split"));
    RS_TRY(rs_walk_integer(&split, w, rule->tensor, "split"));
    RS_TRY(rs_walk_integer(&groups, w, own_parts(rule) ? first : rule->tensor, "groups"));
    if (split < -1 || split >= RS_MAX_DIMS || groups < 1 || groups > MOST_GROUPS)
        return rs_fail(w->err, RS_EUSAGE, "\"split\" must be an axis or -1, and \"groups\" 1 to %d",
                       MOST_GROUPS);
    RS_TRY(rs_expand(&word, &w->scope, rs_rule_text(first, "indivisible"), w->err));
    if (word)
        RS_TRY(rs_walk_choose(&indivisible, word, indivisible_names, RS_COUNT(indivisible_names),
                              w->err));
    recipe->split = (int)split;
    recipe->groups = groups;
    recipe->indivisible = rule->held.count == 1 ? indivisible : RS_REFUSE;
    RS_TRY(rs_walk_holds(&recipe->is_vocabulary, w, first, "vocabulary"));
    if (recipe->indivisible == RS_PAD && !(recipe->is_vocabulary && split == 0))
        return rs_fail(w->err, RS_EUSAGE, "only a \"vocabulary\" split on axis 0 can be padded");
    return rs_walk_holds(&recipe->is_transposed, w, rule->tensor, "transposed");
}

static rs_status evaluate_recipe(rs_recipe *recipe, rs_walk *w, const rs_rule *rule) {
    const json_object *first = rule->held.items[0].rule;
    const char *own_name = rs_rule_text(rule->tensor, "name");
    int64_t offset = 0;
    *recipe = (rs_recipe){
        .is_optional = w->stack && w->stack->is_optional,
        .stack = w->stack ? (int)(w->stack - w->stacks) : -1,
        .member = w->stack ? w->scope.index : 0,
        .item = w->item,
        .expert = rule->is_per_expert ? (int)w->scope.expert : -1,
    };
    RS_TRY(tensor_name(&recipe->name, w, own_name ? own_name : rs_rule_text(first, "name")));
    RS_TRY(rs_expand(&recipe->kind, &w->scope, rs_rule_text(rule->tensor, "kind"), w->err));
    RS_TRY(evaluate_cut(recipe, w, rule));
    const json_object *typed = rs_json_get(rule->tensor, "fp32") ? rule->tensor : first;
    RS_TRY(rs_walk_holds(&recipe->keeps_fp32, w, typed, "fp32"));
    RS_TRY(rs_walk_holds(&recipe->is_buffer, w, first, "buffer"));
    RS_TRY(rs_walk_holds(&recipe->keeps_layer_number, w, w->dialect, "numbered_layers"));
    RS_TRY(rs_walk_integer(&offset, w, rule->tensor, "offset"));
    recipe->value_offset = (float)offset;
    if (rs_json_get(rule->tensor, "shape")) {
        rs_shape *shape;
        RS_NEW(shape, 1, w->scope.arena, w->err);
        RS_TRY(rs_walk_shape(shape, w, rule->tensor, "shape", true));
        recipe->shape = shape;
    }
    RS_TRY(find_parts(recipe, w, rule));
    const rs_held_rows *part = recipe->parts.items;
    if (recipe->is_vocabulary && (part->run != part->period || part->permutation || recipe->shape))
        return rs_fail(w->err, RS_EUSAGE,
                       "a \"vocabulary\" cannot be parted, permuted or reshaped");
    return RS_OK;
}

static rs_status add_bias(rs_walk *w, const rs_rule *rule, rs_recipe bias) {
    const char *own_name = rs_rule_text(rule->tensor, "bias_name");
    bias.is_bias = true;
    bias.is_transposed = false;
    bias.split = bias.split == 0 ? 0 : -1;
    bias.shape = NULL;
    bias.value_offset = 0;
    RS_TRY(own_name ? tensor_name(&bias.name, w, own_name)
                    : rs_walk_bias_name(&bias.name, w, bias.name));
    RS_TRY(find_parts(&bias, w, rule));
    return add_tensor(w, bias);
}

/* Stores a parameter's rows in several tensors, as torch.chunk cuts them, with each one's number in
 * place of the "#" in its name. */
static rs_status add_row_ranges(rs_walk *w, rs_recipe whole, int64_t count) {
    const rs_held_rows *all = whole.parts.items;
    const char *mark = strchr(whole.name, '#');
    if (!mark || count < 1 || count > MOST_ROW_RANGES || whole.part_count > 1 || whole.split == 0 ||
        whole.groups > 1 || whole.is_vocabulary || all->run != all->period || all->permutation)
        return rs_fail(w->err, RS_EUSAGE,
                       "\"row_ranges\" must be 1 to %d, and needs a \"#\" in the name and one "
                       "parameter whose rows are neither split nor reordered",
                       MOST_ROW_RANGES);
    uint64_t each = rs_divide_up(all->rows, count);
    for (uint64_t first = 0; first < all->rows; first += each) {
        rs_recipe range = whole;
        rs_held_rows part = *all;
        part.first = first;
        part.rows = part.run = rs_min(each, all->rows - first);
        memset(&range.parts, 0, sizeof range.parts);
        RS_PUSH(range.parts, part, w->scope.arena, w->err);
        RS_TRY(rs_arena_printf(&range.name, w->scope.arena, w->err, "%.*s%" PRIu64 "%s",
                               (int)(mark - whole.name), whole.name, first / each, mark + 1));
        RS_TRY(add_recipe(w, range));
        w->visits++;
    }
    return RS_OK;
}

static rs_status is_absent(bool *out, rs_walk *w, const rs_rule *rule) {
    const char *name;
    RS_TRY(rs_walk_param_name(&name, w, rs_rule_text(rule->held.items[0].rule, "name")));
    size_t index = rs_map_get(&w->model->by_name, name);
    *out = index == RS_NONE || w->model->params.items[index].is_opaque ||
           w->model->params.items[index].is_dropped;
    return RS_OK;
}

static rs_status visit_tensor(rs_walk *w, const rs_rule *rule) {
    const recipe_maker *maker = w->state;
    rs_recipe recipe;
    bool is_left_out = false;
    bool has_bias;
    if (w->stack && w->stack->is_optional)
        RS_TRY(is_absent(&is_left_out, w, rule));
    if (is_left_out)
        return RS_OK;
    RS_TRY(evaluate_recipe(&recipe, w, rule));
    int64_t ranges = 0;
    RS_TRY(rs_walk_integer(&ranges, w, rule->tensor, "row_ranges"));
    RS_TRY(ranges ? add_row_ranges(w, recipe, ranges) : add_tensor(w, recipe));
    RS_TRY(rs_walk_holds(&has_bias, w, rule->held.items[0].rule, "bias"));
    if (has_bias)
        RS_TRY(add_bias(w, rule, recipe));

    if (!maker->adapted || !rs_recipe_is_linear(&recipe, w->model))
        return RS_OK;
    for (rs_adapter adapter = RS_LORA_A; adapter <= RS_LORA_B; adapter++) {
        rs_recipe matrix;
        RS_TRY(rs_adapter_recipe(&matrix, &recipe, adapter, w->model, maker->adapted,
                                 w->scope.arena, w->err));
        if (matrix.name)
            RS_TRY(add_recipe(w, matrix));
    }
    return RS_OK;
}

rs_status rs_recipes_make(rs_recipes *out, const rs_model *model, const rs_layout *layout,
                          rs_arena *arena, rs_error *err) {
    *out = (rs_recipes){0};
    recipe_maker maker = {.adapted = rs_model_has_adapters(model) ? layout : NULL};
    rs_walk w = {
        .model = model, .visit = visit_tensor, .recipes = out, .state = &maker, .err = err};
    RS_TRY(rs_walk_run(&w, layout, arena));
    out->layers = w.layers;
    out->experts = (int)w.experts;
    RS_EACH (recipe, out->list)
        if (rs_shape_elements(&recipe->leading) * recipe->part_count != recipe->parts.count)
            return rs_fail(err, RS_EUSAGE, "the rules of %s leave out slices of '%s'",
                           model->family->name, recipe->name);

    const json_object *patterns = rs_json_get(w.dialect, "drop");
    for (size_t i = 0; i < rs_json_length(patterns); i++) {
        const char *pattern = rs_json_string(rs_json_at(patterns, i));
        for (w.scope.layer = 0; pattern && w.scope.layer < w.layers; w.scope.layer++) {
            const char *name;
            RS_TRY(rs_walk_stored_name(&name, &w, pattern));
            RS_TRY(rs_map_put(&out->dropped, name, i, arena, err));
        }
    }
    return RS_OK;
}

rs_status rs_layout_make_recipes(rs_layout *layout, const rs_model *model, rs_arena *arena,
                                 rs_error *err) {
    rs_recipes *recipes;
    layout->recipes = NULL;
    if (!model->family)
        return RS_OK;
    RS_NEW(recipes, 1, arena, err);
    RS_TRY(rs_recipes_make(recipes, model, layout, arena, err));
    layout->recipes = recipes;
    return RS_OK;
}

const rs_recipes *rs_layout_recipes(const rs_layout *layout) {
    static const rs_recipes none;
    return layout->recipes ? layout->recipes : &none;
}

const rs_recipe *rs_layout_recipe(const rs_layout *layout, const char *name) {
    const rs_recipes *recipes = rs_layout_recipes(layout);
    size_t index = rs_map_get(&recipes->by_name, name);
    return index < recipes->list.count ? &recipes->list.items[index] : NULL;
}
