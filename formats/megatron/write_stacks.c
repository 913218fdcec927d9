/* The tensors of torch_dist: shards stacked over layers and experts, and cut into chunks. */
#include "write.h"

/* A shard, at its place on the leading axes. */
typedef struct stack_member {
    size_t shard;
    rs_shape place;
} stack_member;

/* One tensor of torch_dist, which has leading axes for layers and experts. */
typedef struct stack {
    const char *key;
    rs_shape leading;
    RS_ARRAY(stack_member) members;
} stack;

typedef struct rs_megatron_stacker {
    rs_megatron_writer *w;
    const json_object *keys; /* of the tensors that the job saved, or NULL */
    const rs_recipes *recipes;
    size_t *columns; /* by shard: the first of its tp parts if it is cut by columns, or else 0 */
    RS_ARRAY(stack) stacks;
    rs_map by_key;
    rs_map by_name; /* of the shards */
    bool has_latent_attention;
    int files;
    int next_file;
} stacker;

/* ---- Stacks. ---- */

/* Moves the number that `pattern` matches from a layer's name to the end of `place`. */
static rs_status take_number(const char **name, rs_shape *place, rs_megatron_writer *w,
                             const char *pattern, const char *replacement) {
    rs_name_match match;
    if (!strstr(*name, ".layers.") || !rs_name_find(&match, *name, pattern, RS_AT_ANY_BYTE))
        return RS_OK;
    place->dims[place->ndim++] = (uint16_t)match.number;
    return rs_name_replace(name, match, replacement, w->scratch, w->err);
}

static rs_status add_member(stacker *st, const char *key, stack_member m) {
    rs_megatron_writer *w = st->w;
    size_t index = rs_map_get(&st->by_key, key);
    if (index >= st->stacks.count) {
        index = st->stacks.count;
        RS_TRY(rs_map_put(&st->by_key, key, index, w->scratch, w->err));
        RS_PUSH(st->stacks, ((stack){.key = key, .leading = m.place}), w->scratch, w->err);
    }
    stack *s = &st->stacks.items[index];
    for (int axis = 0; axis < m.place.ndim; axis++)
        s->leading.dims[axis] = rs_max(s->leading.dims[axis], m.place.dims[axis] + 1);
    RS_PUSH(s->members, m, w->scratch, w->err);
    return RS_OK;
}

/* Gives a shard's key, and its place in that tensor. A job whose layers differ from one another
 * keeps their numbers in its keys. */
static rs_status find_stack(const char **key, rs_shape *place, stacker *st, bool keeps_number) {
    rs_megatron_writer *w = st->w;
    const char *of_layer = *key;
    rs_shape in_layer = *place = (rs_shape){0};
    if (rs_json_get(st->keys, *key))
        return RS_OK;
    RS_TRY(take_number(&of_layer, &in_layer, w, RS_MEGATRON_EXPERTS "{expert}.",
                       RS_MEGATRON_STACKED_EXPERTS));
    if (rs_json_get(st->keys, of_layer) || (!st->keys && keeps_number)) {
        *key = of_layer;
        *place = in_layer;
        return RS_OK;
    }
    RS_TRY(take_number(key, place, w, RS_MEGATRON_LAYERS "{layer}.", RS_MEGATRON_LAYERS));
    return take_number(key, place, w, RS_MEGATRON_EXPERTS "{expert}.", RS_MEGATRON_STACKED_EXPERTS);
}

/* Whether a job without Transformer Engine, and one with it, saves a norm under its fused name. */
static void find_fusions(bool is_fused[2], const stacker *st, const rs_megatron_norm *norm) {
    is_fused[true] = rs_map_get(&st->by_name, norm->linear) != RS_NONE;
    is_fused[false] = !st->has_latent_attention &&
                      (is_fused[true] || strstr(norm->own, RS_MEGATRON_OWN_MLP_NORM));
}

/* A norm goes under the name that the job has, or under both if that is not known. */
static rs_status add_to_stacks(stacker *st, size_t shard) {
    rs_megatron_writer *w = st->w;
    const rs_layout *layout = &w->target->metadata.layout;
    const rs_py *args = rs_py_get(w->common.root, "args");
    const char *keys[2] = {layout->shards.items[shard].name};
    const rs_recipe *recipe = rs_layout_recipe(layout, keys[0]);
    bool keeps_number =
        args ? rs_megatron_numbers_layers(args) : recipe && recipe->keeps_layer_number;
    stack_member members[2] = {{.shard = shard}, {.shard = shard}};
    bool is_wanted[2] = {true, false};
    rs_megatron_norm norm;
    RS_TRY(rs_megatron_find_norm(&norm, keys[0], w->scratch, w->err));
    if (norm.other && rs_map_get(&st->by_name, norm.other) == RS_NONE)
        keys[1] = norm.other;
    for (int i = 0; i < 2 && keys[i]; i++)
        RS_TRY(find_stack(&keys[i], &members[i].place, st, keeps_number));
    if (keys[1] && st->keys) {
        is_wanted[1] = rs_json_get(st->keys, keys[1]);
        is_wanted[0] = rs_json_get(st->keys, keys[0]) || !is_wanted[1];
    } else if (keys[1]) {
        bool has_engine = !rs_same(rs_py_string(rs_py_get(args, "transformer_impl")), "local");
        bool other_is_fused = norm.other == norm.fused;
        bool is_fused[2];
        find_fusions(is_fused, st, &norm);
        is_wanted[1] =
            is_fused[has_engine] == other_is_fused || (!args && is_fused[false] == other_is_fused);
        is_wanted[0] = !args || !is_wanted[1];
    }
    for (int i = 0; i < 2; i++)
        if (is_wanted[i])
            RS_TRY(add_member(st, keys[i], members[i]));
    return RS_OK;
}

/* The layers of the model or tower that a stack has an axis for, or 0 if it has none. Attention
 * with a kind in its name, as in self_attention_global, is stacked over that kind's layers only. */
static uint64_t count_layers(const stacker *st, const stack *s) {
    rs_name_match match;
    uint64_t layers = 0;
    if (!rs_name_find(&match, s->key, RS_MEGATRON_LAYERS, RS_AT_COMPONENT) ||
        rs_name_has(s->key, RS_MEGATRON_LAYERS "{layer}.", RS_AT_COMPONENT) ||
        rs_starts_with(s->key + match.end, "self_attention_"))
        return 0;
    RS_EACH (other, st->stacks)
        if (other->leading.ndim > 0 && strncmp(other->key, s->key, match.end) == 0)
            layers = rs_max(layers, other->leading.dims[0]);
    return layers;
}

static rs_status check_stack(const stacker *st, const stack *s) {
    uint64_t layers = count_layers(st, s);
    const rs_plan *target = st->w->target;
    const rs_shard *shards = target->metadata.layout.shards.items;
    size_t first = s->members.items[0].shard;
    bool is_full = s->members.count == rs_shape_elements(&s->leading) &&
                   s->leading.ndim + shards[first].shape.ndim <= RS_MAX_DIMS &&
                   (layers == 0 || s->leading.dims[0] == layers || rs_json_get(st->keys, s->key));
    RS_EACH (m, s->members) {
        is_full &= rs_shape_equal(&shards[m->shard].shape, &shards[first].shape);
        for (int slot = 0; slot < target->metadata.model.slot_count; slot++)
            is_full &= rs_plan_param(target, m->shard)->slots[slot].dtype ==
                       rs_plan_param(target, first)->slots[slot].dtype;
    }
    if (is_full)
        return RS_OK;
    return rs_fail(st->w->err, RS_EUNSUPPORTED,
                   "Megatron stacks '%s' over the layers, but they differ in having it, in its "
                   "type or in whether it is frozen; that is not supported",
                   s->key);
}

static rs_status make_stacks(stacker *st) {
    const rs_plan *target = st->w->target;
    const rs_layout *layout = &target->metadata.layout;
    bool has_own_names = target->metadata.model.family || st->w->common.root ||
                         rs_same(target->source->layout.framework, RS_MEGATRON);
    RS_EACH (shard, layout->shards) {
        has_own_names |= strstr(shard->name, "self_attention.linear_") != NULL;
        st->has_latent_attention |= rs_ends_with(shard->name, RS_MEGATRON_LATENT);
        RS_TRY(rs_map_put(&st->by_name, shard->name, 0, st->w->scratch, st->w->err));
    }
    RS_EACH (shard, layout->shards)
        if (!shard->is_alias)
            RS_TRY(add_to_stacks(st, shard - layout->shards.items));
    if (!has_own_names)
        return rs_fail(st->w->err, RS_EUSAGE,
                       "the tensors of %s do not have Megatron's names; give the model's --config",
                       target->source->path);
    st->w->layers = st->recipes->layers;
    RS_EACH (s, st->stacks) {
        RS_TRY(check_stack(st, s));
        if (st->recipes->layers == 0)
            st->w->layers = rs_max(st->w->layers, count_layers(st, s));
    }
    return RS_OK;
}

/* One chunk for each part that a rank holds, so that a rank reads no more than its own. */
static uint64_t chunk_count(const stacker *st, const rs_shard *whole) {
    rs_megatron_split cut = rs_megatron_split_of(st->recipes, whole);
    uint64_t parts = (uint64_t)st->w->job.tp * cut.halves;
    return cut.axis >= 0 && whole->shape.dims[cut.axis] % parts == 0 ? parts : 1;
}

/* A chunk of rows is a flat range of its shard. A chunk of columns needs a shard of its own. */
static rs_status add_column_shards(stacker *st) {
    rs_metadata *metadata = &st->w->target->metadata;
    rs_error *err = st->w->err;
    size_t count = metadata->layout.shards.count;
    RS_NEW(st->columns, count, st->w->scratch, err);
    for (size_t index = 0; index < count; index++) {
        rs_shard whole = metadata->layout.shards.items[index];
        uint64_t parts = chunk_count(st, &whole);
        int axis = rs_megatron_split_of(st->recipes, &whole).axis;
        if (whole.is_alias || parts == 1 || axis < 1)
            continue;
        uint64_t origin[RS_MAX_DIMS] = {0};
        rs_shape shape = whole.shape;
        shape.dims[axis] /= parts;
        st->columns[index] = metadata->layout.shards.count;
        for (uint64_t part = 0; part < parts; part++, origin[axis] += shape.dims[axis]) {
            rs_shard columns;
            RS_TRY(rs_shard_window(&columns, &whole, origin, &shape, RS_MOST_STORED_RUNS,
                                   metadata->arena, err));
            RS_PUSH(metadata->layout.shards, columns, metadata->arena, err);
        }
    }
    return RS_OK;
}

rs_status rs_megatron_plan_stacks(rs_megatron_writer *w, const rs_recipes *recipes) {
    const json_object *keys = w->common.root ? rs_json_get(w->index, "weights") : NULL;
    RS_NEW(w->stacker, 1, w->scratch, w->err);
    *w->stacker =
        (stacker){.w = w, .keys = rs_json_first(keys).key ? keys : NULL, .recipes = recipes};
    RS_TRY(make_stacks(w->stacker));
    return add_column_shards(w->stacker);
}

/* ---- Chunks. ---- */

/* In fully_sharded_model_space, a tensor of state has an axis for each of its weight's, which
 * numbers the equal parts, and a last one for a part's elements. */
static bool is_flattened(const rs_megatron_writer *w, int slot) {
    return w->is_model_space && w->is_distributed && slot != RS_WEIGHT;
}

static void flatten_box(rs_dcp_box *box) {
    uint64_t elements = rs_shape_elements(&box->shape);
    for (int axis = 0; axis < box->shape.ndim; axis++) {
        box->origin.dims[axis] /= rs_max(box->shape.dims[axis], 1);
        box->shape.dims[axis] = 1;
    }
    box->origin.dims[box->origin.ndim++] = 0;
    box->shape.dims[box->shape.ndim++] = elements;
}

/* Changes a stack's shape to the flattened one. The loader needs the other to cut it anew. */
static rs_status flatten_stack(rs_shape *shape, stacker *st, const char *key,
                               const rs_shard *shard) {
    rs_text *pickle = &st->w->dcp.mcore_data;
    int cut = rs_megatron_split_of(st->recipes, shard).axis;
    uint64_t parts = chunk_count(st, shard);
    if (shape->ndim == RS_MAX_DIMS)
        return rs_fail(st->w->err, RS_EUNSUPPORTED,
                       "'%s' has too many axes for " RS_MEGATRON_MODEL_SPACE, key);
    rs_pickle_string(pickle, key);
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "nd_reformulated_orig_global_shape");
    rs_pickle_begin_tuple(pickle);
    for (int axis = 0; axis < shape->ndim; axis++)
        rs_pickle_integer(pickle, (int64_t)shape->dims[axis]);
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_dict(pickle);
    for (int axis = 0; axis < shard->shape.ndim; axis++)
        shape->dims[shape->ndim - shard->shape.ndim + axis] = axis == cut ? parts : 1;
    shape->dims[shape->ndim++] = rs_shape_elements(&shard->shape) / parts;
    return RS_OK;
}

static rs_status put_member(stacker *st, const char *key, const stack_member *m, int slot) {
    rs_megatron_writer *w = st->w;
    rs_shard whole = w->target->metadata.layout.shards.items[m->shard];
    rs_megatron_split cut = rs_megatron_split_of(st->recipes, &whole);
    uint64_t parts = chunk_count(st, &whole);
    for (uint64_t part = 0; part < parts; part++) {
        rs_dcp_box box = {.file = st->next_file++ % st->files,
                          .origin = m->place,
                          .shape = m->place,
                          .shard = m->shard,
                          .slot = slot};
        for (int axis = 0; axis < m->place.ndim; axis++)
            box.shape.dims[axis] = 1;
        for (int axis = 0; axis < whole.shape.ndim; axis++) {
            uint64_t size = whole.shape.dims[axis] / (axis == cut.axis ? parts : 1);
            box.shape.dims[box.shape.ndim++] = size;
            box.origin.dims[box.origin.ndim++] = axis == cut.axis ? part * size : 0;
        }
        if (st->columns[m->shard])
            box.shard = st->columns[m->shard] + part;
        else
            box.begin = part * rs_shape_elements(&box.shape);
        if (is_flattened(w, slot))
            flatten_box(&box);
        RS_TRY(rs_dcp_put_chunk(&w->dcp, key, &box, w->err));
    }
    return RS_OK;
}

static rs_status put_stack(stacker *st, const stack *s, int slot) {
    rs_megatron_writer *w = st->w;
    size_t first = s->members.items[0].shard;
    const rs_param *param = rs_plan_param(w->target, first);
    const rs_shard *shard = &w->target->metadata.layout.shards.items[first];
    const char *kind = rs_torch_slot_key(param, &w->target->metadata.model, slot);
    const char *chain = strstr(shard->name, RS_MEGATRON_EXPERTS) ? "chained_1." : "chained_0.";
    const char *key = s->key;
    rs_shape shape = s->leading;
    if (slot == RS_MASTER)
        kind = w->is_distributed && !w->is_model_space &&
                       !(w->has_muon && rs_megatron_takes_muon(param))
                   ? "param"
                   : "fp32_param";
    if (!rs_param_has(param, slot) || (slot != RS_WEIGHT && !kind))
        return RS_OK;
    for (int axis = 0; axis < shard->shape.ndim; axis++)
        shape.dims[shape.ndim++] = shard->shape.dims[axis];
    if (slot != RS_WEIGHT)
        RS_TRY(rs_arena_printf(&key, w->scratch, w->err, "%soptimizer.state.%s.%s",
                               w->prefixes_chain ? chain : "", kind, key));
    if (is_flattened(w, slot))
        RS_TRY(flatten_stack(&shape, st, key, shard));
    rs_dcp_begin_tensor(&w->dcp, key, param->slots[slot].dtype, &shape);
    RS_EACH (m, s->members)
        RS_TRY(put_member(st, key, m, slot));
    rs_dcp_end_tensor(&w->dcp);
    return RS_OK;
}

static void put_dotted(rs_text *text, const rs_shape *numbers) {
    for (int axis = 0; axis < numbers->ndim; axis++)
        rs_text_printf(text, "%c%" PRIu64, axis ? '.' : '_', numbers->dims[axis]);
}

rs_status rs_megatron_put_none(rs_megatron_writer *w, const char *key) {
    rs_text none = {.arena = w->scratch};
    rs_pickle_begin_list(&none);
    rs_pickle_none(&none);
    rs_pickle_end_list(&none);
    return rs_dcp_put_item(&w->dcp, key, &none, w->err);
}

/* Writes None for a module at `place` in a stack of `size`, unless the reader kept a state. */
static rs_status put_extra_state(rs_megatron_writer *w, const char *module, const rs_shape *place,
                                 const rs_shape *size) {
    const json_object *kept = w->common.root ? rs_json_get(w->index, "objects") : NULL;
    rs_text key = {.arena = w->scratch};
    rs_text_printf(&key, "%s._extra_state/shard", module);
    put_dotted(&key, size->ndim > 0 ? place : &(rs_shape){1, {0}});
    put_dotted(&key, size->ndim > 0 ? size : &(rs_shape){1, {1}});
    RS_TRY(rs_text_check(&key, w->err));
    return rs_json_get(kept, key.bytes) ? RS_OK : rs_megatron_put_none(w, key.bytes);
}

/* Linear layers ask for an _extra_state, and so do Transformer Engine's attention and norms. Of
 * the parts of a mixer's in_proj, z stands for the layer. */
static rs_status put_extra_states(rs_megatron_writer *w, const stack *s) {
    const rs_recipe *recipe = rs_layout_recipe(&w->target->metadata.layout, s->key);
    const char *module;
    const char *attention;
    if ((!rs_ends_with(s->key, ".weight") && !rs_ends_with(s->key, ".weight.z")) ||
        rs_ends_with(s->key, RS_MEGATRON_EMBEDDING) || rs_ends_with(s->key, RS_MEGATRON_HEAD) ||
        (!recipe && !strstr(s->key, ".layers.") && !strstr(s->key, "layernorm")))
        return RS_OK;
    RS_TRY(rs_arena_printf(&module, w->scratch, w->err, "%.*s",
                           (int)(strstr(s->key, ".weight") - s->key), s->key));
    if (rs_same(module, "decoder.final_norm")) /* of a hybrid model, whose head asks for one too */
        RS_TRY(put_extra_state(w, "output_layer", &s->leading, &s->leading));
    attention = module;
    RS_TRY(rs_name_rewrite(&attention, "linear_proj", RS_AT_END, "core_attention", w->scratch,
                           w->err));
    if (recipe && recipe->leading.ndim == 1) { /* a stack that the dialect makes */
        for (rs_shape place = {1, {0}}; place.dims[0] < recipe->leading.dims[0]; place.dims[0]++)
            RS_TRY(put_extra_state(w, module, &place, &recipe->leading));
        return RS_OK;
    }
    RS_EACH (m, s->members) {
        RS_TRY(put_extra_state(w, module, &m->place, &s->leading));
        if (!rs_same(attention, module))
            RS_TRY(put_extra_state(w, attention, &m->place, &s->leading));
    }
    return RS_OK;
}

rs_status rs_megatron_put_stacks(rs_megatron_writer *w, int files) {
    stacker *st = w->stacker;
    st->files = files;
    RS_EACH (s, st->stacks) {
        for (int slot = 0; slot < w->target->metadata.model.slot_count; slot++)
            RS_TRY(put_stack(st, s, slot));
        if (!st->keys)
            RS_TRY(put_extra_states(w, s));
    }
    return RS_OK;
}
