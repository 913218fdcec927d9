/* Reading a flex checkpoint, or one bare folder of a distributed checkpoint. */
#include "distcp.h"

/* One slot of a tensor. */
typedef struct flex_entry {
    size_t tensor; /* in the stored tensors */
    int slot;
    const rs_dist_tensor *stored;
} flex_entry;

typedef struct box_shard {
    rs_dist_box box;
    size_t shard;
} box_shard;

/* What the slots of a stored tensor share. */
typedef struct tensor {
    int ranks;    /* that its fused columns are ordered for; 0 until a slot has shown it */
    size_t whole; /* the shard in that order */
    RS_ARRAY(box_shard) boxes;
} tensor;

typedef struct flex_reader {
    rs_source *source;
    rs_metadata *metadata;
    rs_arena *scratch;
    bool is_bare;
    rs_saved *saved;
    rs_dist_tensors folders[RS_FLEX_SET_COUNT];
    RS_ARRAY(flex_entry) entries;
    rs_stored_tensors stored_tensors;
    rs_map by_name;
    tensor *tensors; /* (stored tensors) */
    rs_error *err;
} flex_reader;

static bool has_trainer_folder(const rs_source *source) {
    for (int set = 0; set < RS_SET_COUNT; set++)
        if (rs_source_has(source, rs_flex_folders[set]))
            return true;
    return false;
}

bool rs_flex_probe(const rs_source *source) {
    return rs_names_find(&source->names, "[0-9]*_[0-9]*.distcp") || has_trainer_folder(source) ||
           rs_distcp_find_metadata(&source->names);
}

/* ---- Keys. ---- */

static rs_status parse_key(const char **name, int *slot, flex_reader *r, rs_set set,
                           const char *key) {
    *name = key;
    *slot = set == RS_MODEL_SET ? RS_WEIGHT : RS_MASTER;
    if (set == RS_OPTIMIZER_SET)
        return rs_state_key_parse(name, slot, r->metadata, key, '.', r->scratch, r->err);
    /* The average is of the master, and of the weight if that is fp32. */
    if (set == RS_EMA_SET)
        RS_TRY(rs_model_slot(slot, &r->metadata->model, RS_EMA, r->metadata->arena, r->err));
    if (set == RS_MODEL_SET || (set == RS_EMA_SET && !rs_ends_with(key, RS_FLEX_MASTER_SUFFIX)))
        return RS_OK;
    if (!rs_ends_with(key, RS_FLEX_MASTER_SUFFIX))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "'%s' is not the key of a master weight, NAME" RS_FLEX_MASTER_SUFFIX, key);
    return rs_arena_printf(name, r->scratch, r->err, "%.*s",
                           (int)(strlen(key) - strlen(RS_FLEX_MASTER_SUFFIX)), key);
}

static rs_status add_named_entry(flex_reader *r, rs_set set, const rs_dist_tensor *stored,
                                 const char *name, int slot) {
    flex_entry e = {.slot = slot, .stored = stored};
    rs_stored_tensor listed = {
        .name = name, .shape = stored->shape, .has_shape = true, .path = stored->path};
    RS_TRY(rs_saved_add_key(r->metadata, set, stored->key, r->err));
    e.tensor = rs_map_get(&r->by_name, listed.name);
    if (e.tensor != RS_NONE && r->source->options->skips_optimizer)
        return RS_OK;
    if (e.tensor == RS_NONE && e.slot > RS_MASTER)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s lists '%s', but there is no such weight; the folders are from different "
                       "checkpoints",
                       stored->path, stored->key);
    if (e.tensor == RS_NONE) {
        e.tensor = r->stored_tensors.count;
        RS_TRY(rs_map_put(&r->by_name, listed.name, e.tensor, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, listed, r->scratch, r->err);
    }
    RS_PUSH(r->entries, e, r->scratch, r->err);
    return RS_OK;
}

static rs_status add_entry(flex_reader *r, rs_set set, const rs_dist_tensor *stored) {
    const char *name;
    int slot;
    if (parse_key(&name, &slot, r, set, stored->key) != RS_OK)
        return rs_wrap(r->err, "%s", stored->path);
    return add_named_entry(r, set, stored, name, slot);
}

/* The weights come first, as they give the shapes. */
static rs_status add_nested_entries(flex_reader *r, const rs_accumulator *matched) {
    const rs_dist_tensors *all = &r->folders[RS_MODEL_SET];
    size_t skipped = strlen(r->saved->flex->model_prefix);
    r->saved->flex->style.has_names = true;
    for (int is_state = 0; is_state <= 1; is_state++)
        for (size_t i = 0; i < all->count; i++)
            if ((matched[i].slot != RS_WEIGHT) == is_state)
                RS_TRY(add_named_entry(r, RS_MODEL_SET, &all->items[i],
                                       all->items[matched[i].owner].key + skipped,
                                       matched[i].slot));
    return RS_OK;
}

/* A bare folder may hold an optimizer's state_dict() beside the model's. If nothing maps its static
 * names to the weights, only a bare target can hold it. */
static rs_status add_bare_entries(flex_reader *r) {
    const rs_dist_tensors *all = &r->folders[RS_MODEL_SET];
    const char *example = NULL;
    bool has_weights = false;
    RS_EACH (stored, *all) {
        bool is_state = rs_nested_is_state(stored->key);
        example = is_state && !example ? stored->key : example;
        has_weights |= !is_state;
    }
    rs_accumulator *matched = NULL;
    if (example && has_weights)
        RS_TRY(rs_nested_match(&matched, r->saved->flex, r->metadata, all, r->scratch, r->err));
    if (matched)
        return add_nested_entries(r, matched);
    bool skips_state = has_weights && r->source->options->wants_weights_only;
    RS_EACH (stored, *all)
        if (!skips_state || !rs_nested_is_state(stored->key))
            RS_TRY(add_entry(r, RS_MODEL_SET, stored));
    if (!example)
        return RS_OK;
    r->saved->flex->has_nested_optimizer = true;
    return rs_metadata_declare(
        r->metadata,
        (rs_extra_state){
            .name = RS_STATE_OPTIMIZER, .format = RS_FLEX, .is_of_model = !has_weights},
        r->err, "the optimizer's state beside the weights, such as '%s'", example);
}

static rs_status load_folder(flex_reader *r, rs_set set) {
    RS_TRY(rs_distcp_load(&r->folders[set], set == RS_MODEL_SET ? &r->saved->flex->style : NULL,
                          r->source, r->is_bare ? NULL : rs_flex_folders[set], r->scratch, r->err));
    if (r->is_bare)
        return add_bare_entries(r);
    RS_EACH (stored, r->folders[set])
        RS_TRY(add_entry(r, set, stored));
    return RS_OK;
}

/* A job may leave out weights that have masters. Only a family can show that none is missing, and
 * so that masters which cannot be read are not needed. */
static rs_status load_needed_masters(flex_reader *r) {
    rs_status status = load_folder(r, RS_MASTER_SET);
    bool is_unreadable = status == RS_ECORRUPT || status == RS_EUNSUPPORTED;
    RS_TRY(is_unreadable && r->metadata->model.family ? RS_OK : status);
    return rs_source_ignore(r->source, rs_flex_folders[RS_MASTER_SET], r->err);
}

static rs_status load_folders(flex_reader *r) {
    size_t meta;
    RS_TRY(load_folder(r, RS_MODEL_SET));
    if (rs_source_has(r->source, RS_META_NAME)) {
        RS_TRY(rs_source_use(&meta, r->source, RS_META_NAME, r->err));
        r->saved->flex->meta = r->metadata->files.items[meta];
    }
    if (r->is_bare || (!rs_source_has(r->source, rs_flex_folders[RS_MASTER_SET]) &&
                       !rs_source_has(r->source, rs_flex_folders[RS_OPTIMIZER_SET])))
        return RS_OK;
    if (r->source->options->skips_optimizer)
        return load_needed_masters(r);
    r->saved->has_optimizer = true;
    RS_TRY(load_folder(r, RS_MASTER_SET));
    RS_TRY(load_folder(r, RS_OPTIMIZER_SET));
    /* An older EMA has no metadata, only each rank's own file, and is carried as it is. */
    rs_names names = {0};
    if (rs_source_has(r->source, rs_flex_folders[RS_EMA_SET]))
        RS_TRY(rs_source_list(&names, r->source, rs_flex_folders[RS_EMA_SET], r->err));
    return rs_distcp_find_metadata(&names) ? load_folder(r, RS_EMA_SET) : RS_OK;
}

/* ---- The order of fused columns. ---- */

/* Into how many equal parts the boxes cut an axis, or 0 if the parts are not equal. */
static uint64_t count_cuts(const rs_dist_tensor *stored, int axis) {
    uint64_t size = stored->parts.items[0].box.shape.dims[axis];
    RS_EACH (part, stored->parts)
        if (size == 0 || part->box.shape.dims[axis] != size || part->box.offset[axis] % size != 0)
            return 0;
    return stored->shape.dims[axis] % size == 0 ? stored->shape.dims[axis] / size : 0;
}

/* Without a rule, only the name can show that a tensor cut along its outputs is not fused. A
 * Trainer's must be of a layer known to be plain; a bare folder's must not look fused. */
static bool may_be_fused(const flex_reader *r, const char *name) {
    return r->is_bare
               ? rs_matches_any("*up_gate* *gate_up* *qkv* *fused*", name, 0)
               : !rs_matches_any("*.[qkv]_proj.* *.gate_proj.* *.up_proj.* *lm_head.*", name, 0);
}

static rs_status check_unruled(flex_reader *r, const flex_entry *e) {
    const rs_dist_tensor *stored = e->stored;
    const char *name = r->stored_tensors.items[e->tensor].name;
    if (rs_shape_elements(&stored->shape) <= 1 || count_cuts(stored, stored->shape.ndim - 1) == 1 ||
        !may_be_fused(r, name))
        return RS_OK;
    return rs_fail(r->err, RS_EUSAGE,
                   "%s: '%s' is cut along its outputs, so if it is fused its columns are in the "
                   "order of the tensor-parallel ranks, and no rule says whether it is; give the "
                   "model's --config, and --rules if it is not of a built-in family",
                   stored->path, name);
}

/* No file records the degree that a fused tensor is ordered for, but its boxes show it. */
static rs_status find_order(flex_reader *r, const flex_entry *e) {
    const rs_stored_tensor *listed = &r->stored_tensors.items[e->tensor];
    const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, listed->name);
    tensor *t = &r->tensors[e->tensor];
    if (!recipe)
        RS_TRY(check_unruled(r, e));
    uint64_t ranks = 1;
    if (rs_recipe_is_in_rank_order(recipe))
        ranks = count_cuts(e->stored, rs_is_flat_stack(listed->name) ? e->stored->shape.ndim - 1
                                                                     : rs_recipe_axis(recipe, 0));
    if (ranks > 1 && rs_is_flat_stack(listed->name))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is cut within its experts, so the order of its columns is unknown",
                       e->stored->path, e->stored->key);
    if (ranks == 0 || ranks > RS_MAX_DEGREE || (t->ranks && ranks != (uint64_t)t->ranks))
        return rs_fail(r->err, ranks == 0 ? RS_EUNSUPPORTED : RS_ECORRUPT,
                       "%s: '%s' is not cut into the equal parts that its weight is, so the order "
                       "of its fused columns is unknown",
                       e->stored->path, e->stored->key);
    if (t->ranks)
        return RS_OK;
    t->ranks = (int)ranks;
    t->whole = listed->shard;
    if (ranks > 1 &&
        rs_add_rank_order_shard(&t->whole, r->metadata, listed->shard, recipe, t->ranks, r->err))
        return rs_wrap(r->err, "%s", e->stored->path);
    return RS_OK;
}

/* ---- Boxes. ---- */

static rs_status find_shard(size_t *out, flex_reader *r, tensor *t, const rs_dist_box *box) {
    *out = t->whole;
    if (rs_shape_equal(&box->shape, &r->metadata->layout.shards.items[t->whole].shape))
        return RS_OK;
    RS_EACH (known, t->boxes) {
        *out = known->shard;
        if (rs_shape_equal(&known->box.shape, &box->shape) &&
            memcmp(known->box.offset, box->offset, sizeof box->offset) == 0)
            return RS_OK;
    }
    RS_TRY(rs_add_box_shard(out, r->metadata, t->whole, box, r->err));
    RS_PUSH(t->boxes, ((box_shard){.box = *box, .shard = *out}), r->scratch, r->err);
    return RS_OK;
}

static rs_status add_slot(flex_reader *r, const flex_entry *e) {
    const rs_stored_tensor *listed = &r->stored_tensors.items[e->tensor];
    bool is_scalar = rs_slot_is_scalar(e->slot, &e->stored->shape, &listed->shape);
    if (e->slot == RS_WEIGHT && r->saved->flex->model_prefix && e->stored->static_name) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, r->metadata->arena, r->err, "%s", e->stored->static_name));
        rs_set_static_name(&r->metadata->layout.shards.items[listed->shard], name);
    }
    rs_array whole = {.key = e->stored->key, .shape = e->stored->shape};
    RS_TRY(rs_paddle_check_state_shape(r->metadata, e->slot, &whole, &listed->shape,
                                       e->stored->path, r->err));
    if (!is_scalar && !rs_shape_equal(&e->stored->shape, &listed->shape))
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s gives '%s' shape %s, but its weight has %s; the folders are from "
                       "different checkpoints",
                       e->stored->path, e->stored->key, rs_shape_label(&e->stored->shape).text,
                       rs_shape_label(&listed->shape).text);
    if (!is_scalar)
        RS_TRY(find_order(r, e));
    RS_EACH (part, e->stored->parts) {
        rs_stored_array stored =
            rs_array_as_stored(&part->array, part->file, listed->shard, e->slot);
        if (!is_scalar)
            RS_TRY(find_shard(&stored.shard, r, &r->tensors[e->tensor], &part->box));
        RS_TRY(rs_source_add(r->source, &stored, part->begin, r->err));
    }
    return RS_OK;
}

/* The job's degree, which a target inherits. Tensors without rules are whole, and keep it at 1. */
static int find_tp(const flex_reader *r) {
    uint64_t tp = 1;
    RS_EACH (e, r->entries) {
        const rs_stored_tensor *listed = &r->stored_tensors.items[e->tensor];
        const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, listed->name);
        if (!recipe && listed->shard != RS_NONE)
            return 1;
        if (recipe && recipe->split >= 0 && e->slot == RS_WEIGHT)
            tp = rs_max(tp, count_cuts(e->stored, rs_recipe_axis(recipe, recipe->split)));
    }
    return tp <= RS_MAX_DEGREE ? (int)tp : 1;
}

/* The job had expert parallelism if its arguments say so, or if tp left its experts whole. */
static bool has_whole_experts(const flex_reader *r) {
    int64_t ep = 0;
    rs_json_integer(&ep, rs_paddle_argument(r->metadata, RS_EXPERT_DEGREE));
    RS_EACH (e, r->entries) {
        const char *name = r->stored_tensors.items[e->tensor].name;
        const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, name);
        if (r->metadata->layout.topology.tp > 1 && e->slot == RS_WEIGHT && recipe &&
            recipe->expert >= 0 && recipe->split >= 0)
            return count_cuts(e->stored, rs_recipe_axis(recipe, recipe->split)) == 1;
    }
    return ep > 1;
}

/* The rules give a stack of experts three axes, so its shape is checked once it has two. */
static rs_status bind_tensors(flex_reader *r) {
    bool has_stacks = rs_family_dialect(r->metadata->model.family, "paddleformers-grouped");
    RS_EACH (listed, r->stored_tensors)
        listed->has_shape =
            !has_stacks || !rs_is_flat_stack(listed->name) || listed->shape.ndim != 2;
    RS_TRY(rs_paddle_bind(r->source, &r->stored_tensors, r->err));
    RS_EACH (listed, r->stored_tensors) {
        if (listed->has_shape || listed->shard == RS_NONE)
            continue;
        rs_shard *shard = &r->metadata->layout.shards.items[listed->shard];
        rs_flatten_stack(shard);
        if (!rs_shape_equal(&shard->shape, &listed->shape))
            return rs_fail(r->err, RS_ECORRUPT,
                           "%s: '%s' has shape %s, but the model's config gives %s; the file is "
                           "from another model, or the config is wrong",
                           listed->path, listed->name, rs_shape_label(&listed->shape).text,
                           rs_shape_label(&shard->shape).text);
    }
    return RS_OK;
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    flex_reader r = {
        .source = source,
        .metadata = source->metadata,
        .scratch = scratch,
        .is_bare = !has_trainer_folder(source),
        .err = err,
    };
    if (!r.is_bare)
        RS_TRY(rs_source_adopt_outer_config(source, err));
    RS_TRY(rs_paddle_read_side_files(&r.saved, source, err));
    RS_TRY(rs_clip_attach(source, "is read only beside a hybrid checkpoint", err));
    RS_NEW(r.saved->flex, 1, r.metadata->arena, err);
    r.saved->flex->is_bare = r.is_bare;
    rs_paddle_find_trainer(source, true);
    RS_TRY(load_folders(&r));
    if (!r.is_bare)
        RS_TRY(rs_paddle_check_complete(source, rs_flex_folders[RS_OPTIMIZER_SET], err));
    RS_TRY(bind_tensors(&r));
    RS_NEW(r.tensors, r.stored_tensors.count, scratch, err);
    RS_EACH (e, r.entries)
        if (r.stored_tensors.items[e->tensor].shard != RS_NONE)
            RS_TRY(add_slot(&r, e));
    r.metadata->layout.topology.tp = find_tp(&r);
    rs_variant_set(&r.metadata->layout.variant, RS_WHOLE_EXPERTS, has_whole_experts(&r));
    rs_metadata_derive_weights(r.metadata, rs_paddle_weight_dtype(r.metadata));
    return rs_paddle_note_frozen(source, err);
}

rs_status rs_flex_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
