/* Optimizer.state_dict() numbers its parameters and names none. Each group keeps the model's order,
 * so it is a subsequence of the model's tensors, of which we know the shapes. A number gets a name
 * only if no other reading is possible; otherwise the optimizer is left unread. */
#include "tree.h"

#include "family/adapters.h"

#include <stdio.h>

#define MOST_COMPARISONS (UINT64_C(1) << 28)

typedef struct trainable {
    const rs_stored_tensor *weight;
    size_t order;      /* in the model */
    bool is_ordered;   /* so `order` is known */
    bool is_undecayed; /* by the Trainer, for its name */
    bool is_taken;
    bool is_of_earlier; /* an earlier optimizer has taken it */
} trainable;

typedef struct position {
    int64_t number;
    size_t group;
    rs_shape shape;
    bool has_shape;   /* a parameter without state could be any */
    int axes;         /* without a shape: 1 for a vector, 2 for any with more axes, or 0 */
    const char *name; /* once it is certain */
    size_t found;     /* then its candidate, if that is ordered; else RS_NONE */
    size_t earliest;
} position;

typedef struct matcher {
    rs_tree_reader *r;
    const char *root;
    RS_ARRAY(trainable) candidates;
    RS_ARRAY(position) positions;
    bool has_trainer_groups; /* the first of which has no bias and no norm */
    uint64_t comparisons;
} matcher;

static int by_order(const void *a, const void *b) {
    return rs_compare_u64(((const trainable *)a)->order, ((const trainable *)b)->order);
}

/* A pickled state dict has the model's order. safetensors sorts by name, so there only a family's
 * rules tell it: by `recipes`, or for adapters, where that is NULL, by the parameters. */
static rs_status list_candidates(matcher *m, const rs_recipes *recipes) {
    static const char buffers[] = "*running_mean *running_var *inv_freq";
    static const char undecayed[] = "*bias* *layernorm* *rmsnorm* norm.* *[._]norm.*";
    rs_tree_reader *r = m->r;
    const rs_metadata *metadata = r->metadata;
    bool is_pickled = rs_profile_container(r->profile, RS_PART_MODEL) == RS_IN_ARCHIVE;
    bool *is_listed;
    RS_NEW(is_listed, metadata->model.params.count, r->scratch, r->err);
    m->candidates.count = 0;
    RS_EACH (weight, r->stored_tensors) {
        if (weight->shard == RS_NONE || (recipes && rs_map_get(&r->weights, weight->name) !=
                                                        (size_t)(weight - r->stored_tensors.items)))
            continue;
        size_t index = metadata->layout.shards.items[weight->shard].boxes.items[0].param;
        const rs_param *param = &metadata->model.params.items[index];
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        bool is_float = rs_dtype_is_castable(dtype) || dtype == RS_F64 || dtype == RS_C64;
        size_t order = is_pickled ? m->candidates.count
                       : recipes  ? rs_map_get(&recipes->by_name, weight->name)
                                  : rs_param_order(&metadata->model, index);
        if (is_listed[index] || !is_float || (order == RS_NONE && !param->is_opaque) ||
            metadata->layout.shards.items[weight->shard].is_buffer ||
            rs_matches_any(buffers, weight->name, 0) ||
            rs_map_get(&rs_layout_recipes(&metadata->layout)->dropped, param->name) != RS_NONE)
            continue;
        is_listed[index] = true;
        trainable next = {.weight = weight,
                          .order = order,
                          .is_ordered = is_pickled || !param->is_opaque,
                          .is_undecayed = rs_matches_any(undecayed, weight->name, 0)};
        RS_PUSH(m->candidates, next, r->scratch, r->err);
    }
    RS_SORT(m->candidates, by_order);
    return RS_OK;
}

/* Adds a shard, for the optimizer's slots alone, for each tensor that only the running model has.
 * save_pretrained gives each expert tensors of its own, though transformers 5 trains them stacked.
 */
static rs_status add_live_tensors(rs_tree_reader *r, const rs_recipes *recipes) {
    rs_metadata *metadata = r->metadata;
    RS_EACH (recipe, recipes->list) {
        bool is_stored = !recipe->is_tied;
        RS_EACH (part, recipe->parts)
            is_stored &= rs_param_has(&metadata->model.params.items[part->param], RS_WEIGHT);
        const rs_recipe *saved = rs_layout_recipe(&metadata->layout, recipe->name);
        if (!is_stored || (saved && saved->is_transposed == recipe->is_transposed &&
                           rs_map_get(&r->weights, recipe->name) != RS_NONE))
            continue;
        rs_shard shard;
        RS_TRY(rs_recipe_shard(&shard, recipe, &metadata->model, 0, 1, 0, metadata->arena, r->err));
        rs_stored_tensor tensor = {.name = recipe->name,
                                   .shape = shard.shape,
                                   .has_shape = true,
                                   .path = r->tree.path,
                                   .shard = metadata->layout.shards.count};
        RS_PUSH(metadata->layout.shards, shard, metadata->arena, r->err);
        RS_TRY(rs_map_put(&r->weights, tensor.name, r->stored_tensors.count, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, tensor, r->scratch, r->err);
    }
    return RS_OK;
}

static rs_status find_state(const rs_state_entry **out, matcher *m, int64_t number,
                            const char *key) {
    RS_TRY(rs_arena_printf(&key, m->r->scratch, m->r->err, "%sstate.%" PRId64 ".%s", m->root,
                           number, key));
    *out = rs_state_find(&m->r->tree, key);
    return RS_OK;
}

/* A parameter's shape is that of its elementwise state, or follows from Adafactor's two factors. */
static rs_status find_shape(position *p, matcher *m) {
    static const char *const elementwise[] = {
        "exp_avg", "momentum_buffer", "m", "square_avg", "sum", "variance", "exp_avg_sq"};
    static const char *const factors[][2] = {{"row_var", "col_var"},
                                             {"exp_avg_sq_row", "exp_avg_sq_col"}};
    const rs_state_entry *state;
    const rs_state_entry *columns;
    for (size_t i = 0; i < RS_COUNT(elementwise) && !p->has_shape; i++) {
        RS_TRY(find_state(&state, m, p->number, elementwise[i]));
        p->has_shape = state && state->dtype != RS_NO_DTYPE;
        p->shape = p->has_shape ? state->shape : p->shape;
    }
    for (size_t i = 0; i < RS_COUNT(factors) && !p->has_shape; i++) {
        RS_TRY(find_state(&state, m, p->number, factors[i][0]));
        RS_TRY(find_state(&columns, m, p->number, factors[i][1]));
        p->has_shape = state && columns && state->shape.ndim == (i == 0 ? 2 : 1);
        if (p->has_shape)
            p->shape = (rs_shape){
                .ndim = 2,
                .dims = {rs_shape_elements(&state->shape), rs_shape_elements(&columns->shape)}};
    }
    return RS_OK;
}

/* From PyTorch 2.6 on, an optimizer that was given named_parameters() has "param_names". */
static rs_status list_positions(matcher *m, const rs_py *groups) {
    rs_tree_reader *r = m->r;
    for (size_t group = 0; group < rs_py_length(groups); group++) {
        const rs_py *numbers = rs_py_get(rs_py_at(groups, group), "params");
        const rs_py *names = rs_py_get(rs_py_at(groups, group), "param_names");
        for (size_t i = 0; i < rs_py_length(numbers); i++) {
            position next = {.group = group, .found = RS_NONE};
            const rs_stored_tensor *named = NULL;
            if (!rs_py_integer(&next.number, rs_py_at(numbers, i))) {
                m->positions.count = 0;
                return RS_OK;
            }
            if (m->positions.count > 2 * r->stored_tensors.count)
                return RS_OK; /* too many to match */
            if (rs_py_string(rs_py_at(names, i)))
                RS_TRY(rs_tree_find_weight(&named, r, rs_py_string(rs_py_at(names, i))));
            next.name = named ? named->name : NULL;
            RS_TRY(find_shape(&next, m));
            RS_PUSH(m->positions, next, r->scratch, r->err);
        }
    }
    return RS_OK;
}

/* The Trainer's own two groups are what it decays, and then the biases and norms. Without any
 * state, as in plain SGD, they are taken for matrices and vectors if both counts agree. */
static void assume_trainer_groups(matcher *m, const rs_py *groups) {
    size_t counts[2] = {0};
    double decay;
    m->has_trainer_groups = m->r->profile->tool == &rs_tool_trainer && rs_py_length(groups) == 2 &&
                            rs_py_real(&decay, rs_py_get(rs_py_at(groups, 1), "weight_decay")) &&
                            decay == 0;
    if (!m->has_trainer_groups || m->positions.count != m->candidates.count)
        return;
    RS_EACH (c, m->candidates)
        counts[c->weight->shape.ndim < 2]++;
    RS_EACH (p, m->positions)
        if (p->has_shape || counts[p->group]-- == 0)
            return;
    RS_EACH (p, m->positions)
        p->axes = p->group == 0 ? 2 : 1;
}

static bool fits(matcher *m, const position *p, const trainable *c) {
    const rs_shape *shape = &c->weight->shape;
    m->comparisons++;
    if (c->is_taken || (m->has_trainer_groups && p->group == 0 && c->is_undecayed))
        return false;
    if (p->axes)
        return (p->axes == 2) == (shape->ndim >= 2);
    return !p->has_shape || rs_shape_equal(&p->shape, shape);
}

/* Compares two names by their numbers, such as those of layers. Gives 0 if they differ otherwise.
 */
static int compare_numbered(const char *a, const char *b) {
    int order = 0;
    for (char before = '.'; *a && *b;) {
        size_t ours = before == '.' ? strspn(a, "0123456789") : 0;
        size_t theirs = before == '.' ? strspn(b, "0123456789") : 0;
        if (ours && theirs) {
            order = order            ? order
                    : ours != theirs ? rs_compare_u64(ours, theirs)
                                     : memcmp(a, b, ours);
            a += ours;
            b += theirs;
            before = '0';
        } else if (*a == *b++) {
            before = *a++;
        } else {
            return 0;
        }
    }
    return *a || *b ? 0 : order;
}

/* The candidate of a position that a tensor of unknown order fits, or NULL while that is in doubt.
 * It must be the only one of its shape; or else the first of one tensor's copies in a list of
 * layers, all of which the position's group trains. */
static trainable *find_unordered(bool *is_open, matcher *m, const position *p) {
    trainable *first = NULL;
    size_t count = 0;
    bool is_list = p->has_shape;
    *is_open = false;
    RS_EACH (c, m->candidates) {
        if (!fits(m, p, c))
            continue;
        int order = first ? compare_numbered(c->weight->name, first->weight->name) : -1;
        first = order < 0 ? c : first;
        is_list &= order != 0 && !c->is_ordered;
        *is_open |= !c->is_ordered;
        count++;
    }
    if (!*is_open || count == 1)
        return *is_open ? first : NULL;
    m->comparisons += m->positions.count;
    for (const position *other = p; other < m->positions.items + m->positions.count; other++)
        count -= !other->name && other->group == p->group && other->has_shape &&
                 rs_shape_equal(&other->shape, &p->shape);
    return is_list && count == 0 ? first : NULL;
}

/* Positions without state come last, as they fit whatever is left. */
static bool match_unordered(matcher *m) {
    for (int has_shape = 1; has_shape >= 0; has_shape--) {
        RS_EACH (p, m->positions) {
            bool is_open = false;
            trainable *found =
                p->name || p->has_shape != has_shape ? NULL : find_unordered(&is_open, m, p);
            if ((is_open && !found) || m->comparisons > MOST_COMPARISONS)
                return false;
            if (found) {
                found->is_taken = true;
                p->name = found->weight->name;
            }
        }
    }
    return true;
}

/* Lays a group's positions on the candidates as early as they fit, and then as late. Where both
 * agree, every reading does. Returns false if they do not fit at all. */
static bool match_group(bool *has_progressed, matcher *m, position *first, position *end) {
    trainable *candidates = m->candidates.items;
    size_t at = 0;
    for (position *p = first; p < end; p++) {
        if (p->name && p->found == RS_NONE)
            continue;
        while (at < m->candidates.count &&
               (p->name ? at != p->found : !fits(m, p, &candidates[at])))
            at++;
        if (at == m->candidates.count)
            return false;
        p->earliest = at++;
    }
    at = m->candidates.count;
    for (position *p = end; p-- > first;) {
        if (p->name && p->found == RS_NONE)
            continue;
        for (at--; p->name ? at != p->found : !fits(m, p, &candidates[at]);)
            at--;
        if (p->name || at != p->earliest)
            continue;
        p->found = at;
        p->name = candidates[at].weight->name;
        candidates[at].is_taken = *has_progressed = true;
    }
    return true;
}

/* What one group is certain of is no longer open to the others, so this repeats. */
static bool match(matcher *m) {
    position *end = m->positions.items + m->positions.count;
    if (!match_unordered(m))
        return false;
    for (bool has_progressed = true; has_progressed;) {
        has_progressed = false;
        for (position *first = m->positions.items, *next = first; first < end; first = next) {
            while (next < end && next->group == first->group)
                next++;
            m->comparisons += m->candidates.count;
            if (m->comparisons > MOST_COMPARISONS || !match_group(&has_progressed, m, first, next))
                return false;
        }
    }
    RS_EACH (p, m->positions)
        if (!p->name)
            return false;
    return true;
}

/* ---- Giving the tree the names. Its paths keep the numbers. ---- */

static rs_status name_groups(matcher *m, rs_state_chunk *chunk) {
    rs_tree_reader *r = m->r;
    const rs_py *groups = chunk->value;
    const position *p = m->positions.items;
    RS_NEW(chunk->value, 1, r->scratch, r->err);
    chunk->value->kind = RS_PY_LIST;
    for (size_t group = 0; group < rs_py_length(groups); group++) {
        const rs_py *old = rs_py_at(groups, group);
        rs_py names = {.kind = RS_PY_LIST};
        rs_py *copy;
        RS_NEW(copy, 1, r->scratch, r->err);
        copy->kind = RS_PY_DICT;
        for (size_t i = 0; old->kind == RS_PY_DICT && i < old->children.count; i++)
            RS_PUSH(copy->children, old->children.items[i], r->scratch, r->err);
        for (; p < m->positions.items + m->positions.count && p->group == group; p++) {
            rs_py *name;
            RS_NEW(name, 1, r->scratch, r->err);
            *name = (rs_py){.kind = RS_PY_STRING, .text = p->name};
            RS_PUSH(names.children, name, r->scratch, r->err);
        }
        RS_TRY(rs_py_set(copy, "params", names, r->scratch, r->err));
        RS_PUSH(chunk->value->children, copy, r->scratch, r->err);
    }
    return RS_OK;
}

static rs_status name_states(matcher *m) {
    rs_tree_reader *r = m->r;
    rs_map numbers = {0};
    const char *start;
    RS_TRY(rs_arena_printf(&start, r->scratch, r->err, "%sstate.", m->root));
    RS_EACH (p, m->positions) {
        const char *number;
        RS_TRY(rs_arena_printf(&number, r->scratch, r->err, "%" PRId64, p->number));
        RS_TRY(rs_map_put(&numbers, number, p - m->positions.items, r->scratch, r->err));
    }
    RS_EACH (entry, r->tree.entries) {
        if (!rs_starts_with(entry->key, start))
            continue;
        const char *rest = entry->key + strlen(start);
        rs_label number;
        snprintf(number.text, sizeof number.text, "%.*s", (int)strcspn(rest, "."), rest);
        size_t index = rs_map_get(&numbers, number.text);
        if (index == RS_NONE)
            continue;
        RS_TRY(rs_arena_printf(&entry->key, r->scratch, r->err, "%s%s%s", start,
                               m->positions.items[index].name, rest + strlen(number.text)));
        RS_TRY(rs_map_put(&r->tree.by_key, entry->key, entry - r->tree.entries.items, r->scratch,
                          r->err));
    }
    return RS_OK;
}

/* Shapes and order count first, and only then the Trainer's habits. */
static rs_status try_match(bool *is_matched, matcher *m, const rs_py *groups) {
    *is_matched = m->has_trainer_groups = false;
    for (int attempt = 0; attempt < 2 && !*is_matched; attempt++) {
        m->positions.count = 0;
        RS_TRY(list_positions(m, groups));
        if (attempt > 0)
            assume_trainer_groups(m, groups);
        *is_matched = m->positions.count <= m->candidates.count && match(m);
        RS_EACH (c, m->candidates)
            c->is_taken &= *is_matched || c->is_of_earlier;
    }
    RS_EACH (c, m->candidates)
        c->is_of_earlier = c->is_taken;
    return RS_OK;
}

/* If save_pretrained stored the model in another dialect than it runs in, lists the running
 * model's tensors as the candidates. */
static rs_status list_live_candidates(matcher *m) {
    rs_tree_reader *r = m->r;
    const rs_model *model = &r->metadata->model;
    rs_layout live = r->metadata->layout;
    live.dialect = rs_family_live_dialect(model->family, r->metadata->format);
    if (!live.dialect || rs_same(live.dialect, r->metadata->layout.dialect))
        return RS_OK;
    RS_TRY(rs_layout_make_recipes(&live, model, r->metadata->arena, r->err));
    r->live_dialect = live.dialect;
    r->live_recipes = live.recipes;
    RS_TRY(add_live_tensors(r, live.recipes));
    return list_candidates(m, live.recipes);
}

rs_status rs_tree_name_positions(rs_tree_reader *r) {
    matcher m = {.r = r};
    const rs_model *model = &r->metadata->model;
    bool follows_recipes = rs_profile_container(r->profile, RS_PART_MODEL) == RS_IN_SAFETENSORS &&
                           model->family && !rs_model_first_tuning(model);
    RS_TRY(list_candidates(&m, follows_recipes ? r->metadata->layout.recipes : NULL));
    RS_EACH (root, r->optimizers) {
        const char *key;
        bool is_matched;
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err, "%sparam_groups", *root));
        const rs_state_entry *groups = rs_state_find(&r->tree, key);
        if (!groups || groups->chunks.count != 1 || !groups->chunks.items[0].value)
            continue;
        m.root = *root;
        RS_TRY(try_match(&is_matched, &m, groups->chunks.items[0].value));
        if (m.positions.count == 0)
            continue;
        r->is_by_position = true;
        if (!is_matched && follows_recipes && r->optimizers.count == 1) {
            RS_TRY(list_live_candidates(&m));
            RS_TRY(try_match(&is_matched, &m, groups->chunks.items[0].value));
        }
        if (!is_matched)
            return rs_arena_printf(&r->unread, r->scratch, r->err,
                                   "it numbers its %zu parameters without naming them, and shapes "
                                   "and order leave in doubt which of the model's %zu tensors each "
                                   "is (an optimizer that is given named_parameters() names them)",
                                   m.positions.count, m.candidates.count);
        RS_TRY(name_groups(&m, groups->chunks.items));
        RS_TRY(name_states(&m));
    }
    return RS_OK;
}
