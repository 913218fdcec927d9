/* Paddle keys optimizer state by names that each process generates as it builds its layers. A job
 * given two of them swapped resumes with the tensors swapped, so they must be exactly right. */
#include "hybrid.h"

#include "family/adapters.h"

void rs_set_static_name(rs_shard *shard, const char *name) {
    shard->runtime_name = name;
    shard->is_buffer = name && !strstr(name, ".w_") && !strstr(name, ".b_");
}

typedef struct predictor {
    const rs_recipes *recipes;
    rs_map built; /* for each kind of layer, how many this process has built */
    rs_arena *arena;
} predictor;

/* NULL if the rules give the shard no kind. */
static rs_status predict_name(const char **out, predictor *p, const rs_shard *shard,
                              rs_error *err) {
    size_t index = rs_map_get(&p->recipes->by_name, shard->name);
    *out = NULL;
    if (index == RS_NONE)
        return RS_OK;
    const rs_recipe *recipe = &p->recipes->list.items[index];
    /* A tied copy may be stored under the name of its original, but is built by its own rule. */
    RS_EACH (other, p->recipes->list)
        if (other->is_tied && shard->cell.pp > 0 && rs_same(other->name, shard->name))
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

/* Gives a name, or NULL, for each shard of the metadata. */
static rs_status predict(const char ***out, const rs_metadata *metadata, rs_arena *arena,
                         rs_error *err) {
    const rs_layout *layout = &metadata->layout;
    predictor p = {.recipes = rs_layout_recipes(layout), .arena = arena};
    const char **names;
    RS_NEW(names, layout->shards.count, arena, err);
    *out = names;
    if (!metadata->model.family)
        return RS_OK;

    /* Without the base model, the shards are too few to count its layers by. */
    bool omits_base = rs_model_omits_base(&metadata->model);
    for (size_t i = 0; i < layout->shards.count && !omits_base; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        if (i == rs_layout_cell(layout, shard->cell).begin)
            p.built = (rs_map){0};
        if (shard->is_alias)
            names[i] = names[rs_layout_original(layout, shard) - layout->shards.items];
        else
            RS_TRY(predict_name(&names[i], &p, shard, err));
    }
    return rs_lora_predict_names(names, metadata, arena, err);
}

static bool has_static_names(const rs_layout *layout) {
    RS_EACH (shard, layout->shards)
        if (!shard->runtime_name)
            return false;
    return true;
}

static bool is_sequence_parallel(const rs_layout *layout) {
    return rs_is_sequence_parallel(layout) && layout->topology.tp > 1;
}

/* Whether each process of the two jobs builds the same layers, but for their widths. */
static bool builds_same_layers(const rs_layout *a, const rs_layout *b) {
    return rs_same_stages(&a->topology, &b->topology) && a->topology.ep == b->topology.ep &&
           rs_same_fusion(a->variant, b->variant) && rs_is_paddle2(a) == rs_is_paddle2(b) &&
           is_sequence_parallel(a) == is_sequence_parallel(b) && rs_same(a->dialect, b->dialect);
}

/* A layer may build other kinds, or the same in another order, at another tp degree: a Mixtral's
 * expert builds w3 before w2 once it is split, and LoRAModel has classes for split layers. */
static rs_status builds_alike_at(bool *out, int tp, const rs_metadata *metadata, rs_arena *scratch,
                                 rs_error *err) {
    const rs_model *model = &metadata->model;
    rs_layout other = metadata->layout;
    const rs_recipes *ours = rs_layout_recipes(&metadata->layout);
    rs_recipes theirs;
    other.topology.tp = tp;
    *out = false;
    if (!model->family || model->adapter_config || rs_model_omits_base(model))
        return RS_OK;

    RS_TRY(rs_recipes_make(&theirs, model, &other, scratch, err));
    *out = ours->list.count == theirs.list.count;
    for (size_t i = 0; i < ours->list.count && *out; i++)
        *out = rs_same(ours->list.items[i].name, theirs.list.items[i].name) &&
               rs_same(ours->list.items[i].kind, theirs.list.items[i].kind);
    return RS_OK;
}

static rs_status copy_cell_names(rs_layout *layout, rs_cell cell, const rs_layout *reference,
                                 rs_arena *scratch, rs_error *err) {
    rs_span theirs = rs_layout_cell(reference, (rs_cell){0, cell.pp, cell.ep});
    rs_span ours = rs_layout_cell(layout, cell);
    rs_map by_name = {0};
    for (size_t i = theirs.begin; i < theirs.end; i++)
        RS_TRY(rs_map_put(&by_name, reference->shards.items[i].name, i, scratch, err));
    for (size_t i = ours.begin; i < ours.end; i++) {
        rs_shard *shard = &layout->shards.items[i];
        size_t match = rs_map_get(&by_name, shard->name);
        if (!shard->runtime_name && match != RS_NONE)
            rs_set_static_name(shard, reference->shards.items[match].runtime_name);
    }
    return RS_OK;
}

rs_status rs_judge_static_names(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const char **predicted;
    RS_TRY(predict(&predicted, metadata, scratch, err));
    rs_variant_set(&metadata->layout.variant, RS_CUSTOM_NAMES, false);
    RS_EACH (shard, metadata->layout.shards) {
        const char *name = predicted[shard - metadata->layout.shards.items];
        if (!name || !shard->runtime_name || rs_same(name, shard->runtime_name))
            continue;
        rs_variant_set(&metadata->layout.variant, RS_CUSTOM_NAMES, true);
        return rs_note(&source->notes, err,
                       "'%s' has the static name %s, where stock PaddleNLP has %s", shard->name,
                       shard->runtime_name, name);
    }
    return RS_OK;
}

/* A prediction is only worth trusting if it would have been right about the job that saved. */
static rs_status check_predictable(rs_plan *target, rs_error *err) {
    if (!rs_variant_has(&target->metadata.layout.variant, RS_CUSTOM_NAMES))
        return RS_OK;
    rs_variant_set(&target->metadata.layout.variant, RS_CUSTOM_NAMES, false);
    if (rs_paddle_asked(target)->predicts_names)
        return RS_OK;
    return rs_fail(
        err, RS_EUSAGE,
        "%s is from a job whose static names are not stock PaddleNLP's, so the new job's "
        "cannot be predicted; give --like with any checkpoint of the new job, --rules "
        "with its layers' kinds, or --predict-names if the new job is stock",
        target->reference->path);
}

rs_status rs_predict_static_names(rs_metadata *metadata, rs_error *err) {
    rs_layout *layout = &metadata->layout;
    const char **predicted;
    RS_TRY(predict(&predicted, metadata, metadata->arena, err));
    for (size_t i = 0; i < layout->shards.count; i++)
        rs_set_static_name(&layout->shards.items[i], predicted[i]);
    return RS_OK;
}

rs_status rs_assign_static_names(rs_plan *target, rs_error *err) {
    rs_layout *layout = &target->metadata.layout;
    const rs_layout *reference = &target->reference->layout;
    bool is_trained = rs_model_is_trained(&target->metadata.model);
    bool has_meta = rs_paddle_resumes(target) && layout->topology.sharding > 1;
    bool can_copy = has_static_names(reference) && builds_same_layers(layout, reference);
    if (can_copy && layout->topology.tp != reference->topology.tp)
        RS_TRY_IN_SCRATCH(
            s, builds_alike_at(&can_copy, reference->topology.tp, &target->metadata, &s, err));
    if (can_copy && !rs_paddle_asked(target)->predicts_names) {
        for (int index = 0; index < rs_cell_count(&layout->topology); index++)
            RS_TRY_IN_SCRATCH(scratch, copy_cell_names(layout, rs_cell_at(&layout->topology, index),
                                                       reference, &scratch, err));
    } else {
        if (is_trained)
            RS_TRY(check_predictable(target, err));
        RS_TRY(rs_predict_static_names(&target->metadata, err));
        if (is_trained)
            RS_TRY(rs_note(
                &target->report.notes, err,
                "static names are those of stock PaddleNLP %d.x, %s sequence parallelism",
                rs_is_paddle2(layout) ? 2 : 3, is_sequence_parallel(layout) ? "with" : "without"));
    }
    RS_EACH (shard, layout->shards)
        if (!shard->runtime_name && (is_trained || has_meta))
            return rs_fail(err, RS_EUSAGE,
                           "nothing says what the new job will call '%s' in its optimizer; give "
                           "--like with any checkpoint of that job, or --rules with its \"kind\"",
                           shard->name);
    return RS_OK;
}
