#include "family/binder.h"

#include "copies.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/scales.h"
#include "family/wrappers.h"
#include "pipeline.h"
#include "tensor/origin.h"

typedef struct binder {
    rs_metadata *metadata;
    rs_notes *notes;
    rs_stored_tensors *stored_tensors; /* the reader's, under names without wrappers */
    rs_names stored_names;             /* as the files have them */
    rs_names plain_names;
    const rs_recipes *recipes;     /* the layout's; empty without a family */
    size_t members[RS_MAX_STACKS]; /* of each optional stack that the files have */
    bool binds_dropped;
    bool reports_dropped; /* until the first one is reported */
    bool trains_all_rows;
    bool lacks_base;
    rs_indices items; /* for each shard, its place in the pipeline, or RS_NONE */
    rs_arena *scratch;
    rs_error *err;
} binder;

/* ---- Choosing a dialect. ---- */

typedef struct fit {
    size_t names;          /* stored tensors that have a rule */
    size_t shapes;         /* those whose shape is right too */
    const char *unmatched; /* the first stored tensor without a rule */
    const char *missing;   /* the first parameter whose recipe has no stored tensor */
    bool lacks_head;       /* `missing` is the head over the vocabulary */
} fit;

static const rs_recipe *find_recipe(const rs_recipes *recipes, const rs_topology *topology,
                                    const rs_stored_tensor *tensor) {
    size_t index = rs_map_get(&recipes->by_name, tensor->name);
    if (index >= recipes->list.count)
        return NULL;
    const rs_recipe *recipe = &recipes->list.items[index];
    int experts_each = recipes->experts / topology->ep;
    bool is_local = recipe->expert >= 0 && recipe->expert < experts_each;
    return is_local ? recipe + (size_t)tensor->cell.ep * recipe->per_rank : recipe;
}

/* The recipe of the layer that a stored tensor is an adapter of, or NULL. */
static rs_status find_adapted(const rs_recipe **out, rs_adapter_name *parsed, const binder *b,
                              const rs_recipes *recipes, const rs_layout *layout, const char *name,
                              rs_arena *arena) {
    RS_TRY(rs_adapter_parse(parsed, name, &b->metadata->model, layout, arena, b->err));
    size_t index = parsed->adapter ? rs_map_get(&recipes->by_name, parsed->base) : RS_NONE;
    bool is_linear =
        index != RS_NONE && rs_recipe_is_linear(&recipes->list.items[index], &b->metadata->model);
    *out = is_linear ? &recipes->list.items[index] : NULL;
    return RS_OK;
}

static rs_status measure_fit(fit *out, const binder *b, const rs_layout *layout, rs_arena *arena) {
    const rs_model *model = &b->metadata->model;
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, model, layout, arena, b->err));
    bool *is_stored;
    RS_NEW(is_stored, recipes.list.count, arena, b->err);
    *out = (fit){0};
    RS_EACH (tensor, *b->stored_tensors) {
        const rs_recipe *recipe = find_recipe(&recipes, &layout->topology, tensor);
        const rs_recipe *adapted = NULL;
        rs_adapter_name parsed;
        if (!recipe)
            RS_TRY(find_adapted(&adapted, &parsed, b, &recipes, layout, tensor->name, arena));
        out->names += adapted != NULL;
        if (!recipe && !adapted && !out->unmatched &&
            rs_map_get(&recipes.dropped, tensor->name) == RS_NONE)
            out->unmatched = tensor->name;
        if (!recipe || is_stored[recipe - recipes.list.items])
            continue;
        is_stored[recipe - recipes.list.items] = true;
        rs_shard shard;
        rs_error ignored;
        rs_status status = rs_recipe_shard(&shard, recipe, model, tensor->cell.tp,
                                           layout->topology.tp, 0, arena, &ignored);
        if (status == RS_ENOMEM)
            return rs_out_of_memory(b->err);
        out->names++;
        out->shapes += status == RS_OK && rs_shape_equal(&shard.shape, &tensor->shape);
    }
    RS_EACH (recipe, recipes.list) {
        if (is_stored[recipe - recipes.list.items] || recipe->is_tied || recipe->is_optional ||
            out->missing)
            continue;
        out->missing = model->params.items[recipe->parts.items[0].param].name;
        out->lacks_head = recipe->is_vocabulary && recipe->item > recipes.layers;
    }
    return RS_OK;
}

static rs_status try_dialect(fit *best, binder *b, const char *dialect) {
    rs_layout *layout = &b->metadata->layout;
    rs_variant expected = layout->variant; /* tried first, so it wins a tie */
    for (int changes = 0; changes < 4; changes++) {
        rs_layout candidate = *layout;
        candidate.dialect = dialect;
        candidate.variant.fuse_qkv = expected.fuse_qkv != (bool)(changes & 1);
        candidate.variant.fuse_ffn = expected.fuse_ffn != (bool)(changes & 2);
        fit found;
        RS_TRY_IN_SCRATCH(scratch, measure_fit(&found, b, &candidate, &scratch));
        if (found.names > best->names ||
            (found.names == best->names && found.shapes > best->shapes)) {
            *best = found;
            *layout = candidate;
        }
    }
    return RS_OK;
}

/* Says why the rules cannot describe the stored tensors, or gives NULL. Tensors that are only
 * missing are left for the check of coverage to find. */
static rs_status find_misfit(const char **out, const binder *b, const fit *best) {
    const rs_model *model = &b->metadata->model;
    rs_arena *arena = b->metadata->arena;
    const char *family = model->family->name;
    const char *first = b->stored_tensors->count > 0 ? b->stored_tensors->items[0].name : "";
    *out = NULL;
    RS_EACH (tensor, *b->stored_tensors)
        if (best->unmatched && rs_is_quantisation_name(tensor->name) &&
            rs_map_get(&model->by_name, tensor->name) == RS_NONE)
            return rs_arena_printf(out, arena, b->err, "'%s' shows that the model is quantised",
                                   tensor->name);
    if (best->unmatched && rs_config_quantisation(model->config) && !best->missing)
        return rs_arena_printf(out, arena, b->err, "the model is quantised, and has '%s'",
                               best->unmatched);
    if (rs_config_keeps_float_weights(model->config))
        return rs_arena_printf(out, arena, b->err, "the model is quantised as it runs");
    if (best->names == 0)
        return rs_arena_printf(out, arena, b->err, "family %s has no tensor named like '%s'",
                               family, first);
    if (best->missing && best->unmatched && !b->lacks_base)
        return rs_arena_printf(out, arena, b->err,
                               "family %s has no '%s', and the checkpoint has no '%s'", family,
                               best->unmatched, best->missing);
    if (best->lacks_head && rs_config_lacks_language_head(model->config))
        return rs_arena_printf(out, arena, b->err, "%s lacks the '%s' of family %s",
                               rs_config_class(model->config), best->missing, family);
    return RS_OK;
}

/* A matrix without its partner is no plain LoRA, and stays opaque. */
static rs_status add_adapter(bool *is_new, binder *b, const rs_stored_tensor *tensor,
                             const rs_map *without_rule) {
    rs_metadata *metadata = b->metadata;
    const rs_recipe *base;
    const rs_recipe *tied_to = NULL;
    rs_adapter_name parsed;
    if (tensor->same_as)
        RS_TRY(find_adapted(&tied_to, &parsed, b, b->recipes, &metadata->layout, tensor->same_as,
                            metadata->arena));
    RS_TRY(find_adapted(&base, &parsed, b, b->recipes, &metadata->layout, tensor->name,
                        metadata->arena));
    if (!base || (tensor->shape.ndim != 2 && !tied_to) ||
        rs_map_get(without_rule, parsed.partner) == RS_NONE)
        return RS_OK;
    uint64_t rank =
        tied_to ? 1 : tensor->shape.dims[(parsed.adapter == RS_LORA_B) != parsed.is_transposed];
    *is_new = true;
    if (rs_adapter_add_params(&metadata->model, base, parsed.adapter, rank, tied_to,
                              metadata->arena, b->err) != RS_OK)
        return rs_wrap(b->err, "%s: '%s'", tensor->path, tensor->name);
    return RS_OK;
}

/* Makes the layout's recipes. Adapters are recognised by the recipes of their layers, so if there
 * are any, they become parameters and the recipes are made again. */
static rs_status make_recipes(binder *b) {
    rs_metadata *metadata = b->metadata;
    rs_map without_rule = {0};
    bool has_new = false;
    RS_TRY(rs_layout_make_recipes(&metadata->layout, &metadata->model, metadata->arena, b->err));
    b->recipes = metadata->layout.recipes;
    RS_EACH (tensor, *b->stored_tensors)
        if (rs_map_get(&b->recipes->by_name, tensor->name) == RS_NONE)
            RS_TRY(rs_map_put(&without_rule, tensor->name, 0, metadata->arena, b->err));
    RS_EACH (tensor, *b->stored_tensors)
        if (rs_map_get(&without_rule, tensor->name) != RS_NONE)
            RS_TRY(add_adapter(&has_new, b, tensor, &without_rule));
    if (!has_new)
        return RS_OK;
    if (rs_adapters_check_pairs(&metadata->model, metadata->arena, b->err) != RS_OK)
        return rs_wrap(b->err, "%s", metadata->path);
    RS_TRY(rs_layout_make_recipes(&metadata->layout, &metadata->model, metadata->arena, b->err));
    b->recipes = metadata->layout.recipes;
    return RS_OK;
}

static void set_family_aside(binder *b) {
    rs_model *model = &b->metadata->model;
    rs_layout *layout = &b->metadata->layout;
    model->family = NULL;
    model->params.count = 0;
    model->by_name = (rs_map){0};
    layout->dialect = NULL;
    layout->recipes = NULL;
    b->recipes = rs_layout_recipes(layout);
}

static rs_status choose_dialect(binder *b, const char *framework, bool is_first_binding) {
    rs_model *model = &b->metadata->model;
    rs_layout *layout = &b->metadata->layout;
    fit best = {0};
    if (layout->dialect)
        RS_TRY(try_dialect(&best, b, layout->dialect));
    if (!framework || rs_same(framework, RS_LOGICAL))
        RS_TRY(try_dialect(&best, b, RS_LOGICAL));
    /* A dialect may be unable to express this model's sizes. That matters only if no other fits. */
    rs_error unusable = {.status = RS_OK};
    RS_JSON_EACH (dialect, rs_json_get(model->family->rules, "dialects")) {
        if (framework && !rs_same(framework, rs_family_framework(model->family, dialect.key)))
            continue;
        rs_status status = try_dialect(&best, b, dialect.key);
        if (status == RS_ENOMEM)
            return status;
        if (status != RS_OK && unusable.status == RS_OK)
            unusable = *b->err;
    }
    if (unusable.status != RS_OK && (best.names == 0 || best.missing)) {
        *b->err = unusable;
        return unusable.status;
    }
    if (is_first_binding)
        RS_TRY(find_misfit(&model->misfit, b, &best));
    if (model->misfit) {
        set_family_aside(b);
        return RS_OK;
    }
    layout->framework = rs_family_framework(model->family, layout->dialect);
    return make_recipes(b);
}

/* Makes the parameters again, after their config or the members of their stacks have changed. */
static rs_status remake_params(binder *b) {
    rs_model *model = &b->metadata->model;
    model->params.count = 0;
    model->by_name = (rs_map){0};
    RS_TRY(rs_family_add_stored_params(model, b->members, b->metadata->arena, b->err));
    return make_recipes(b);
}

/* Only the files say whether an optional stack is there: transformers saves no MTP layers, whatever
 * the config says. */
static rs_status count_optional_members(binder *b) {
    bool lacks_some = false;
    RS_EACH (tensor, *b->stored_tensors) {
        const rs_recipe *recipe = find_recipe(b->recipes, &b->metadata->layout.topology, tensor);
        if (recipe && recipe->is_optional)
            b->members[recipe->stack] = rs_max(b->members[recipe->stack], recipe->member + 1);
    }
    /* The dialect may have no place for a stack, so the parameters' own recipes tell what is there.
     */
    rs_layout logical = {.topology = rs_single_rank, .dialect = RS_LOGICAL};
    rs_recipes all = {0};
    if (rs_json_get(b->metadata->model.family->rules, "stacks"))
        RS_TRY(rs_recipes_make(&all, &b->metadata->model, &logical, b->scratch, b->err));
    RS_EACH (recipe, all.list)
        lacks_some |= recipe->is_optional && recipe->member >= b->members[recipe->stack];
    return lacks_some ? remake_params(b) : RS_OK;
}

static rs_status untie_copies(binder *b) {
    bool has_untied;
    RS_TRY(rs_untie_copies(&has_untied, b->metadata, b->stored_tensors, b->notes, b->err));
    if (b->metadata->model.misfit)
        set_family_aside(b);
    return has_untied ? remake_params(b) : RS_OK;
}

/* Each expert rank has its own run of experts, and all ranks number them in the same way. */
static rs_status find_expert_numbering(binder *b) {
    rs_layout *layout = &b->metadata->layout;
    const rs_stored_tensor *evidence = NULL;
    RS_EACH (tensor, *b->stored_tensors) {
        const rs_recipe *recipe = find_recipe(b->recipes, &layout->topology, tensor);
        if (!recipe || recipe->expert < 0)
            continue;
        bool is_local = !rs_same(recipe->name, tensor->name);
        bool tells = tensor->cell.ep > 0 && !tensor->has_borrowed_name && recipe->leading.ndim == 0;
        if ((int64_t)recipe->expert * layout->topology.ep / b->recipes->experts !=
                tensor->cell.ep ||
            (tells && evidence && is_local != layout->variant.local_experts))
            return rs_fail(b->err, RS_ECORRUPT,
                           "%s holds '%s', which does not fit its place among the %d expert ranks; "
                           "a file is misnamed, or is from another checkpoint",
                           tensor->path, tensor->name, layout->topology.ep);
        evidence = tells ? tensor : evidence;
        layout->variant.local_experts = tells ? is_local : layout->variant.local_experts;
    }
    return RS_OK;
}

/* ---- Vocabularies. ---- */

/* The size of a vocabulary over all ranks if the stored tensor shows spare rows, or else 0. */
static uint64_t padded_rows(const rs_recipe *recipe, const rs_stored_tensor *tensor, uint64_t rows,
                            int tp) {
    if (!recipe->is_vocabulary || !tensor->has_shape || tensor->shape.ndim <= recipe->is_transposed)
        return 0;
    uint64_t local = tensor->shape.dims[recipe->is_transposed];
    bool is_plausible = tp == 1 || (recipe->split == 0 && local < rows);
    return is_plausible && local * tp > rows ? local * tp : 0;
}

/* What the rules say of the vocabularies of the layout's framework: true if its jobs always pad
 * them, the multiple that some round up to, or NULL if they have only rows that they train. */
static const json_object *padding_rule(const rs_metadata *metadata) {
    const json_object *rules = rs_json_get(metadata->model.family->rules, "vocabulary_padding");
    return rs_json_get(rules, metadata->layout.framework);
}

/* That multiple, or 0. */
static uint64_t padding_multiple(const rs_metadata *metadata) {
    const json_object *rule = padding_rule(metadata);
    int64_t multiple = json_object_is_type(rule, json_type_int) ? json_object_get_int64(rule) : 0;
    return multiple > 0 && multiple <= RS_MAX_DEGREE ? multiple : 0;
}

/* Whether rows beyond the config's `words` are padding. */
static bool is_padding(const binder *b, const rs_recipe *recipe, uint64_t words, uint64_t rows) {
    uint64_t tp = b->metadata->layout.topology.tp;
    uint64_t multiple = padding_multiple(b->metadata);
    if (multiple == 0)
        return rs_json_is_true(padding_rule(b->metadata));
    if (b->trains_all_rows)
        multiple = 1;
    return (recipe->indivisible == RS_PAD && rows == rs_round_up(words, tp)) ||
           rows == rs_round_up(words, multiple) || rows == rs_round_up(words, multiple * tp);
}

/* Tokens were added to a model whose vocabulary has more rows than its config says. Where reshard
 * has padded one, it has recorded the true number. */
static rs_status grow_vocabulary(binder *b) {
    rs_metadata *metadata = b->metadata;
    rs_model *model = &metadata->model;
    int64_t configured = 0;
    int64_t recorded = 0;
    uint64_t grown = 0;
    rs_json_integer(&recorded, rs_json_get(model->origin, RS_ORIGIN_WORDS));
    rs_json_integer(&configured, rs_json_get(rs_model_text_config(model), "vocab_size"));
    RS_EACH (tensor, *b->stored_tensors) {
        const rs_recipe *recipe = find_recipe(b->recipes, &metadata->layout.topology, tensor);
        uint64_t words =
            recipe ? rs_shape_rows(&model->params.items[recipe->parts.items[0].param].shape) : 0;
        uint64_t rows =
            recipe ? padded_rows(recipe, tensor, words, metadata->layout.topology.tp) : 0;
        if (recorded > 0)
            rows = rs_min(rows, (uint64_t)recorded);
        if (rows <= words || (recorded <= 0 && is_padding(b, recipe, words, rows)))
            continue;
        if (words == (uint64_t)configured)
            grown = rs_max(grown, rows);
        else if (padding_multiple(metadata) == 0)
            return rs_fail(b->err, RS_EUSAGE,
                           "%s: '%s' has %" PRIu64 " trained rows, but the config gives %" PRIu64
                           "; give a --config with the grown vocabulary",
                           tensor->path, tensor->name, rows, words);
    }
    if (grown == 0)
        return RS_OK;
    RS_TRY(rs_config_with_vocabulary(&model->config, model, grown, metadata->arena, b->err));
    RS_TRY(remake_params(b));
    return rs_note(b->notes, b->err,
                   "vocab_size is %" PRIu64 ", as the tensors have it, not the config's %" PRId64,
                   grown, configured);
}

/* ---- Shards. ---- */

static rs_status bind_recipe(rs_shard *shard, binder *b, const rs_recipe *recipe,
                             const rs_stored_tensor *tensor) {
    rs_metadata *metadata = b->metadata;
    int tp = metadata->layout.topology.tp;
    rs_param *param = &metadata->model.params.items[recipe->parts.items[0].param];
    uint64_t padded = padded_rows(recipe, tensor, rs_shape_rows(&param->shape), tp);
    param->is_vocabulary = recipe->is_vocabulary;
    if (padded > rs_param_held_rows(param))
        param->spare_rows = padded - rs_shape_rows(&param->shape);
    if (rs_recipe_shard(shard, recipe, &metadata->model, tensor->cell.tp, tp, padded,
                        metadata->arena, b->err) != RS_OK)
        return rs_wrap(b->err, "%s does not agree with the model's config", tensor->path);
    if (tensor->has_shape && !rs_shape_equal(&tensor->shape, &shard->shape))
        return rs_fail(b->err, RS_ECORRUPT,
                       "%s: '%s' has shape %s, but the model's config gives %s at tp %d; the file "
                       "is from another model or topology, or the config is wrong",
                       tensor->path, tensor->name, rs_shape_label(&tensor->shape).text,
                       rs_shape_label(&shard->shape).text, tp);
    return RS_OK;
}

static const rs_shard *find_in_cell(const binder *b, const rs_stored_tensor *tensor, rs_cell place,
                                    const char *name) {
    const rs_layout *layout = &b->metadata->layout;
    int cell = rs_cell_index(&layout->topology, place);
    for (const rs_stored_tensor *other = b->stored_tensors->items; other < tensor; other++)
        if (rs_cell_index(&layout->topology, other->cell) == cell && other->shard != RS_NONE &&
            rs_same(other->name, name))
            return &layout->shards.items[other->shard];
    return NULL;
}

/* Without rules, nothing says how the cells' tensors relate, so each is a parameter of its own. */
static rs_status opaque_name(const char **out, binder *b, const rs_stored_tensor *tensor) {
    rs_metadata *metadata = b->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    rs_text name = {.arena = metadata->arena};
    rs_text_printf(&name, "%s", tensor->name);
    if (topology->tp > 1)
        rs_text_printf(&name, "@tp%02d", tensor->cell.tp);
    if (topology->ep > 1)
        rs_text_printf(&name, "@ep%02d", tensor->cell.ep);
    if (rs_map_get(&metadata->model.by_name, rs_text_string(&name)) != RS_NONE)
        rs_text_printf(&name, "@pp%02d", tensor->cell.pp);
    *out = rs_text_string(&name);
    return rs_text_check(&name, b->err);
}

static rs_status bind_opaque(rs_shard *shard, binder *b, const rs_stored_tensor *tensor,
                             const rs_shard *original) {
    rs_model *model = &b->metadata->model;
    const char *name;
    rs_cell first = {.tp = tensor->cell.tp, .pp = tensor->cell.pp};
    const rs_shard *dense =
        tensor->is_replica ? find_in_cell(b, tensor, first, tensor->name) : NULL;
    if (dense) {
        *shard = *dense;
        return RS_OK;
    }
    RS_TRY(opaque_name(&name, b, tensor));
    if (original) {
        *shard = *original;
        shard->runtime_name = NULL;
        shard->is_buffer = false;
        return rs_model_alias(model, shard->boxes.items[0].param, name, b->metadata->arena, b->err);
    }
    if (!tensor->has_shape)
        return rs_fail(b->err, RS_EUSAGE,
                       "%s records no shape for '%s', and no rule gives one; give the model's "
                       "--config, and --rules if it is not of a built-in family",
                       tensor->path, tensor->name);
    size_t param;
    RS_TRY(rs_model_add(&param, model, name, &tensor->shape, b->metadata->arena, b->err));
    model->params.items[param].is_opaque = true;
    return rs_shard_whole(shard, name, model, param, b->metadata->arena, b->err);
}

static rs_status bind_one(binder *b, rs_stored_tensor *tensor) {
    rs_metadata *metadata = b->metadata;
    tensor->shard = RS_NONE;
    if (!b->binds_dropped && rs_map_get(&b->recipes->dropped, tensor->name) != RS_NONE) {
        if (!b->reports_dropped)
            return RS_OK;
        b->reports_dropped = false;
        return rs_note(b->notes, b->err,
                       "dropped '%s' and its like in other layers: the model rebuilds these "
                       "buffers, or never reads them",
                       tensor->name);
    }
    const rs_recipe *recipe = find_recipe(b->recipes, &metadata->layout.topology, tensor);
    const rs_shard *original =
        tensor->same_as ? find_in_cell(b, tensor, tensor->cell, tensor->same_as) : NULL;
    rs_shard shard;
    RS_TRY(recipe ? bind_recipe(&shard, b, recipe, tensor)
                  : bind_opaque(&shard, b, tensor, original));
    if (original && original->boxes.items[0].param != shard.boxes.items[0].param)
        return rs_fail(b->err, RS_ECORRUPT,
                       "%s: '%s' is tied to '%s', but the model's config says that it is not",
                       tensor->path, tensor->name, tensor->same_as);
    if (!recipe || !tensor->has_borrowed_name || metadata->layout.variant.local_experts)
        RS_TRY(rs_arena_printf(&shard.name, metadata->arena, b->err, "%s",
                               b->stored_names.items[tensor - b->stored_tensors->items]));
    shard.cell = tensor->cell;
    shard.is_alias = original != NULL;
    shard.is_split |= !recipe && tensor->is_split;
    tensor->shard = metadata->layout.shards.count;
    RS_PUSH(metadata->layout.shards, shard, metadata->arena, b->err);
    RS_PUSH(b->items, recipe ? recipe->item : RS_NONE, metadata->arena, b->err);
    return RS_OK;
}

/* ---- Binding all tensors. ---- */

/* Only modules with the canonical names have wrappers, and a one-file checkpoint may be of any
 * framework. Without a config, names stay as the job knows them, but for PEFT's. */
static rs_status unwrap(binder *b, rs_binding binding, rs_arena *scratch) {
    const char *framework = binding.framework;
    rs_metadata *metadata = b->metadata;
    rs_map by_stored = {0};
    for (size_t i = 0; i < b->stored_names.count; i++)
        RS_TRY(rs_map_put(&by_stored, b->stored_names.items[i], i, scratch, b->err));
    if (framework && !rs_same(framework, RS_CANONICAL))
        return RS_OK;
    bool is_exported =
        rs_same(metadata->format, RS_CANONICAL) || rs_origin_is_export(&metadata->model);
    if (metadata->model.config)
        RS_TRY(rs_unwrap(&b->plain_names, &metadata->model, is_exported, scratch, b->err));
    else if (rs_names_are_tuned(&b->plain_names))
        RS_TRY(rs_unwrap(&b->plain_names, &metadata->model, true, scratch, b->err));
    else if (binding.unwraps_runtime)
        RS_TRY(rs_unwrap_runtime(&b->plain_names, scratch, b->err));
    RS_EACH (tensor, *b->stored_tensors) {
        size_t original = tensor->same_as ? rs_map_get(&by_stored, tensor->same_as) : RS_NONE;
        tensor->name = b->plain_names.items[tensor - b->stored_tensors->items];
        if (original != RS_NONE)
            tensor->same_as = b->plain_names.items[original];
    }
    return RS_OK;
}

/* Records the stored names if rules and plain names would not give them back. An origin from a
 * description is kept, unless the files have a PyTorch module's own names. */
static rs_status record_origin(binder *b, const char *framework) {
    rs_metadata *metadata = b->metadata;
    rs_model *model = &metadata->model;
    bool is_needed = false;
    if (rs_origin_string(model, RS_ORIGIN_FORMAT) && !rs_same(framework, RS_CANONICAL))
        return RS_OK;
    RS_EACH (param, model->params)
        is_needed |= param->is_opaque;
    for (size_t i = 0; i < b->stored_names.count; i++)
        is_needed |= !rs_same(b->stored_names.items[i], b->plain_names.items[i]);
    model->origin = NULL;
    return is_needed ? rs_origin_record(model, metadata->format, metadata->layout.framework,
                                        &b->plain_names, &b->stored_names, metadata->arena, b->err)
                     : RS_OK;
}

static rs_status note_no_family(const rs_metadata *metadata, rs_notes *notes, rs_error *err) {
    static const char outcome[] = "so tensors are taken as they are stored";
    const char *type = rs_json_string(rs_json_get(metadata->model.config, "model_type"));
    if (metadata->model.misfit)
        return rs_note(notes, err, "%s, %s", metadata->model.misfit, outcome);
    if (!type)
        return rs_note(notes, err, "no config gives a model_type, %s", outcome);
    return rs_note(notes, err, "model_type \"%s\" is of no built-in family, %s", type, outcome);
}

/* Takes the wrappers off the stored names, then chooses a dialect or sets the family aside. */
static rs_status fit_family(binder *b, rs_binding binding, const rs_stored_tensors *stored,
                            bool is_first_binding) {
    rs_metadata *metadata = b->metadata;
    RS_NEW(b->stored_tensors->items, stored->count, b->scratch, b->err);
    RS_NEW(b->stored_names.items, stored->count, b->scratch, b->err);
    RS_NEW(b->plain_names.items, stored->count, b->scratch, b->err);
    b->stored_tensors->count = b->stored_names.count = b->plain_names.count = stored->count;
    for (size_t i = 0; i < stored->count; i++) {
        b->stored_tensors->items[i] = stored->items[i];
        b->stored_names.items[i] = b->plain_names.items[i] = stored->items[i].name;
    }
    metadata->layout.framework = binding.framework ? binding.framework : RS_LOGICAL;
    if (metadata->model.family && is_first_binding)
        RS_TRY(rs_family_add_params(&metadata->model, metadata->arena, b->err));
    RS_TRY(unwrap(b, binding, b->scratch));
    return metadata->model.family ? choose_dialect(b, binding.framework, is_first_binding) : RS_OK;
}

static rs_status bind_all(rs_binding binding, rs_stored_tensors *stored, rs_arena *scratch,
                          rs_error *err) {
    rs_metadata *metadata = binding.metadata;
    const char *framework = binding.framework;
    rs_model *model = &metadata->model;
    rs_stored_tensors stored_tensors = {0};
    binder b = {.metadata = metadata,
                .notes = binding.notes,
                .binds_dropped = binding.keeps_dropped && !binding.carries_unbound,
                .reports_dropped = !binding.keeps_dropped,
                .trains_all_rows = binding.trains_all_rows,
                .lacks_base = binding.lacks_base,
                .stored_tensors = &stored_tensors,
                .scratch = scratch,
                .err = err};
    bool is_first_binding = model->params.count == 0;
    b.recipes = rs_layout_recipes(&metadata->layout);
    const rs_family *family = model->family;
    RS_TRY(fit_family(&b, binding, stored, is_first_binding));
    /* Many a class with a head has a name that ends in "Model", so a base model is tried second. */
    if (family && model->misfit && rs_config_head(model->config) == RS_NO_HEAD &&
        (!framework || rs_same(framework, RS_CANONICAL) || rs_same(framework, RS_LOGICAL))) {
        model->family = family;
        model->misfit = NULL;
        model->is_base_model = true;
        RS_TRY(fit_family(&b, binding, stored, is_first_binding));
        model->is_base_model = !model->misfit;
    }
    if (model->family && is_first_binding) {
        RS_TRY(count_optional_members(&b));
        RS_TRY(untie_copies(&b));
    }
    if (is_first_binding)
        RS_TRY(model->family ? grow_vocabulary(&b) : note_no_family(metadata, b.notes, err));
    if (metadata->layout.topology.ep > 1)
        RS_TRY(find_expert_numbering(&b));
    RS_EACH (tensor, stored_tensors) {
        RS_TRY(bind_one(&b, tensor));
        stored->items[tensor - stored_tensors.items].shard = tensor->shard;
    }
    RS_TRY(record_origin(&b, framework));
    if (metadata->layout.topology.pp <= 1 || b.items.count == 0)
        return RS_OK;
    return rs_find_chunks(metadata, b.items, b.recipes->layers, err);
}

rs_status rs_bind(rs_binding binding, rs_stored_tensors *stored_tensors, rs_error *err) {
    bool is_bound;
    RS_TRY(rs_bind_with_scales(&is_bound, binding, stored_tensors, err));
    if (!is_bound)
        RS_TRY_IN_SCRATCH(scratch, bind_all(binding, stored_tensors, &scratch, err));
    return RS_OK;
}
