/* From slots to what a PyTorch module holds. */
#include "container/torch_module.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "family/family.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

rs_status rs_torch_widen_state(rs_plan *target, rs_error *err) {
    size_t widened = 0;
    RS_EACH (param, target->metadata.model.params) {
        if (rs_param_is_trained(param) && !rs_param_has(param, RS_MASTER))
            param->slots[RS_MASTER] = param->slots[RS_WEIGHT];
        for (int slot = RS_MASTER; slot <= RS_MOMENT2; slot++) {
            rs_slot *held = &param->slots[slot];
            if (held->dtype == RS_NO_DTYPE || held->dtype == RS_F32)
                continue;
            if (!rs_dtype_is_castable(held->dtype))
                return rs_fail(err, RS_EUNSUPPORTED, "'%s' has %s state, but %s keeps fp32",
                               param->name, rs_dtype_name(held->dtype), target->metadata.format);
            held->dtype = RS_F32;
            widened++;
        }
    }
    if (widened == 0)
        return RS_OK;
    return rs_note(&target->report.notes, err,
                   "%zu master weight(s) and moments are made by widening 16-bit values to fp32",
                   widened);
}

/* ---- The module. ---- */

/* Leaves out a tied head that the job's module does not have. */
static rs_status drop_absent_aliases(rs_plan *target, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_metadata *reference = target->reference;
    bool is_like_job = rs_same(reference->format, metadata->format);
    size_t *stored;
    RS_NEW(stored, metadata->model.params.count, scratch, err);
    RS_EACH (shard, reference->layout.shards) {
        const char *name = rs_shard_param(shard, &reference->model)->name;
        size_t param = rs_map_get(&metadata->model.by_name, name);
        if (param != RS_NONE)
            stored[param]++;
    }
    size_t kept = 0;
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *param = rs_shard_param(shard, &metadata->model);
        bool is_absent = is_like_job ? stored[shard->boxes.items[0].param] < 2
                                     : rs_config_lacks_language_head(metadata->model.config);
        if (!shard->is_alias || param->is_opaque || rs_adapter_named(param->name) || !is_absent)
            metadata->layout.shards.items[kept++] = *shard;
    }
    metadata->layout.shards.count = kept;
    return RS_OK;
}

/* Gives the shards the wrappers that they had. Those of a compiled or distributed model are seen
 * only in the format that recorded them. */
static rs_status restore_wrappers(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_metadata *reference = target->reference;
    bool is_like_module =
        reference != target->source && rs_same(reference->layout.framework, RS_CANONICAL);
    const rs_model *job = is_like_module ? &reference->model : &metadata->model;
    const json_object *wrapped = rs_json_get(job->origin, RS_ORIGIN_NAMES);
    rs_names names = {0};
    if (!wrapped)
        return RS_OK;
    RS_EACH (shard, metadata->layout.shards) {
        const char *name = rs_json_string(rs_json_get(wrapped, shard->name));
        RS_PUSH(names, name ? name : shard->name, metadata->arena, err);
    }
    if (!rs_same(rs_origin_string(job, RS_ORIGIN_FORMAT), metadata->format))
        RS_TRY(rs_unwrap_runtime(&names, metadata->arena, err));
    for (size_t i = 0; i < names.count; i++)
        metadata->layout.shards.items[i].name = names.items[i];
    return RS_OK;
}

/* A module of adapters alone has no other tensors. PEFT's files leave out a part of the names that
 * its optimizer and DeepSpeed have. */
static rs_status name_adapters(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_model *model = &metadata->model;
    bool is_as_saved = rs_same(target->reference->format, metadata->format) && !metadata->subformat;
    size_t kept = 0;
    if (!rs_model_lacks_base(model))
        return RS_OK;
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *param = rs_shard_param(shard, model);
        const char *weight = param->name;
        if (rs_param_is_absent(param))
            continue;
        RS_TRY(rs_name_rewrite(&weight, ".bias", RS_AT_END, ".weight", target->scratch, err));
        size_t module = rs_map_get(&model->by_name, weight);
        bool is_saved_module =
            module != RS_NONE && rs_param_is_trained(&model->params.items[module]);
        if (!is_as_saved && strstr(shard->name, rs_known_tuned_model[0]))
            RS_TRY(rs_adapter_live_name(&shard->name, shard->name, is_saved_module, metadata->arena,
                                        err));
        metadata->layout.shards.items[kept++] = *shard;
    }
    metadata->layout.shards.count = kept;
    return RS_OK;
}

/* A job's vocabulary has the rows that its own checkpoint holds, whatever the config says. */
static rs_status pad_vocabulary(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_model *job = &target->reference->model;

    if (!metadata->model.family || !rs_same(target->reference->layout.framework, RS_CANONICAL))
        return RS_OK;

    RS_EACH (shard, metadata->layout.shards) {
        const rs_recipe *recipe = rs_layout_recipe(&metadata->layout, shard->name);
        size_t theirs = rs_map_get(&job->by_name, rs_shard_param(shard, &metadata->model)->name);
        if (!recipe || theirs == RS_NONE || !recipe->is_vocabulary)
            continue;
        rs_shard padded;
        RS_TRY(rs_recipe_shard(&padded, recipe, &metadata->model, 0, 1,
                               rs_param_held_rows(&job->params.items[theirs]), metadata->arena,
                               err));
        shard->shape = padded.shape;
        shard->boxes = padded.boxes;
    }
    return RS_OK;
}

/* Of the classes for pretraining, those with a bias over the vocabulary have such a head. */
static bool has_language_head(const rs_model *model, uint64_t words) {
    static const char *const suffixes[] = {
        "ForCausalLM",        "LMHeadModel",      "ForMaskedLM", "ForConditionalGeneration",
        "ForImageTextToText", "DoubleHeadsModel", "WithLMHead",  "ForSpeechToText",
        "ForTextToText"};
    const char *class = rs_config_class(model->config);
    for (size_t i = 0; class && i < RS_COUNT(suffixes); i++)
        if (rs_ends_with(class, suffixes[i]))
            return true;
    RS_EACH (param, model->params)
        if (class && strstr(class, "PreTraining") && param->shape.ndim == 1 &&
            param->shape.dims[0] == words)
            return true;
    return false;
}

/* save_pretrained stores a tied weight once, but a state dict has it under each of its names, which
 * only a family's rules know. A head is tied unless the config denies it, and an encoder and a
 * decoder each have their own name for the embedding called "shared". */
static rs_status check_ties(rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    const json_object *text = rs_json_get(model->config, "text_config");
    const json_object *flag = rs_json_get(model->config, "tie_word_embeddings");
    int64_t words;
    if (model->family || rs_json_get(target->reference->run.by_format, target->metadata.format) ||
        !rs_json_integer(&words, rs_json_get(text ? text : model->config, "vocab_size")))
        return RS_OK;
    flag = flag ? flag : rs_json_get(text, "tie_word_embeddings");
    bool has_head = has_language_head(model, (uint64_t)words);
    size_t stacks = rs_json_is_true(rs_json_get(model->config, "is_encoder_decoder")) ? 2 : 1;
    size_t needed = has_head && (!flag || rs_json_is_true(flag)) ? 2 : 0;
    size_t names = 0;
    const char *embedding = NULL;
    RS_EACH (param, model->params) {
        if (param->shape.ndim != 2 || param->shape.dims[0] != (uint64_t)words)
            continue;
        names += 1 + param->aliases.count;
        embedding = param->name;
        if (rs_same(param->name, "shared.weight") || rs_ends_with(param->name, ".shared.weight"))
            needed = 1 + stacks + has_head;
    }
    if (!embedding || names >= needed)
        return RS_OK;
    return rs_plan_lose(target, "tied-names", err,
                        "the further names of tied weights such as '%s', which a job's state "
                        "dict has and no rule gives; --rules can, or else the job must load "
                        "without strict checks",
                        embedding);
}

static rs_status begin_plan(rs_torch_plan *out, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    *out = (rs_torch_plan){
        .own = rs_json_get(metadata->run.by_format, metadata->format),
        .job = rs_json_get(target->reference->run.by_format, metadata->format),
    };
    const rs_layout *layout = &metadata->layout;
    RS_EACH (shard, layout->shards) {
        const rs_shard *original = shard->is_alias ? rs_layout_original(layout, shard) : shard;
        rs_torch_weight weight = {.name = shard->name,
                                  .shard = original - layout->shards.items,
                                  .is_alias = shard->is_alias};
        RS_PUSH(out->weights, weight, metadata->arena, err);
    }
    return RS_OK;
}

rs_status rs_torch_make_plan(rs_torch_plan *out, rs_plan *target, rs_error *err) {
    RS_TRY(begin_plan(out, target, err));
    return rs_torch_plan_optimizer(out, target, err);
}

rs_status rs_torch_plan_weights(rs_torch_plan *out, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(drop_absent_aliases(target, target->scratch, err));
    RS_TRY(restore_wrappers(target, err));
    RS_TRY(name_adapters(target, err));
    RS_TRY(pad_vocabulary(target, err));
    RS_TRY(begin_plan(out, target, err));
    RS_TRY(check_ties(target, err));
    if (!out->job && !metadata->model.family && metadata->model.config &&
        rs_origin_is_export(&metadata->model))
        RS_TRY(rs_note_action(
            &target->report.notes, err,
            "check that the job's state_dict has the names of the source's files: transformers 5 "
            "renames those of some models as it loads them, such as GPT-NeoX, ViT and LLaVA"));
    if (out->job || target->request->dialect ||
        rs_same(metadata->layout.dialect, RS_STACKED_DIALECT) ||
        !rs_family_dialect(metadata->model.family, RS_STACKED_DIALECT))
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "each expert has tensors of its own, as in transformers 4; a job on "
                          "transformers 5 needs --dialect " RS_STACKED_DIALECT);
}
