/* The `paddle-unified` format, and its writer: whole tensors in three sets of safetensors files. */
#include "structured.h"

#include "container/shard_set.h"
#include "family/adapters.h"

rs_choice rs_is_saved_as_hf(const rs_metadata *metadata, const char *name) {
    const json_object *dialect =
        rs_family_dialect(metadata->model.family, metadata->layout.dialect);
    const json_object *endings = rs_json_get(dialect, "saved_as_hf");
    for (size_t i = 0; i < rs_json_length(endings); i++) {
        const char *ending = rs_json_string(rs_json_at(endings, i));
        if (ending && rs_ends_with(name, ending))
            return RS_YES;
    }
    return endings ? RS_NO : RS_UNSET;
}

typedef struct unified_writer {
    rs_plan *target;
    rs_metadata *metadata;
    rs_trainer trainer;
    bool saves_as_hf;
    bool has_masters;
    bool has_only_masters;
    bool is_lora;                 /* adapters without their base model */
    const char *in_rank_order;    /* a fused adapter, or NULL */
    int tp;                       /* that fused adapters are ordered for */
    const rs_saved_unified *kept; /* NULL unless the same Trainer saved the source so */
    size_t *weights; /* by shard: the shard that the model files hold, which may be its transpose */
    size_t *states;  /* by shard: the one that the other sets hold */
    size_t count;    /* of the shards without those transposes */
    rs_write_items items[RS_SET_COUNT];
    rs_error *err;
} unified_writer;

/* PaddleFormers expects Hugging Face's layout of the tensors that its model class lists. Where no
 * rule says which those are, all keep Paddle's, and the job must be told. */
static bool can_save_as_hf(const rs_metadata *metadata) {
    RS_EACH (shard, metadata->layout.shards)
        if (shard->shape.ndim == 2 && (rs_shard_param(shard, &metadata->model)->is_opaque ||
                                       rs_is_saved_as_hf(metadata, shard->name) == RS_UNSET))
            return false;
    return true;
}

static rs_status list_item(unified_writer *w, rs_set set, rs_write_item item) {
    if (!rs_job_lacks(w->target, set, item.key))
        RS_PUSH(w->items[set], item, w->metadata->arena, w->err);
    return RS_OK;
}

static rs_status list_weight(unified_writer *w, size_t index) {
    const rs_shard *shard = &w->metadata->layout.shards.items[index];
    rs_write_item item = {.key = shard->name, .shard = w->weights[index], .slot = RS_WEIGHT};
    item.is_numpy = !w->saves_as_hf;
    if (w->has_only_masters && rs_param_has(rs_shard_param(shard, &w->metadata->model), RS_MASTER))
        item.slot = RS_MASTER;
    return list_item(w, RS_MODEL_SET, item);
}

/* A tied weight has its state under both names, and an fp32 weight is its own master. */
static rs_status list_state(unified_writer *w, size_t index) {
    const rs_model *model = &w->metadata->model;
    const rs_shard *shard = &w->metadata->layout.shards.items[index];
    const rs_param *param = rs_shard_param(shard, model);
    rs_write_item item = {.key = shard->name,
                          .shard = w->states[index],
                          .slot = rs_param_master_slot(param),
                          .is_numpy = true};
    const rs_topology *asked = &w->target->request->topology;
    /* One process saves no such copy, but several do. */
    if (item.slot == RS_WEIGHT && (asked->tp > 1 || asked->sharding > 1))
        RS_PUSH(w->items[RS_MASTER_SET], item, w->metadata->arena, w->err);
    else if (item.slot >= 0)
        RS_TRY(list_item(w, RS_MASTER_SET, item));
    for (item.slot = RS_MOMENT1; item.slot < model->slot_count; item.slot++) {
        if (!rs_param_has(param, item.slot))
            continue;
        RS_TRY(rs_state_key(&item.key, model, shard->name, '/', item.slot, w->metadata->arena,
                            w->err));
        RS_TRY(list_item(w, RS_OPTIMIZER_SET, item));
    }
    return RS_OK;
}

/* ---- The sets, which keep the members that the source's have beside ours. ---- */

static rs_status list_metadata(const char ***out, unified_writer *w, rs_set set,
                               const char *label) {
    const json_object *old = w->kept ? w->kept->metadata[set] : NULL;
    RS_ARRAY(const char *) words = {0};
    RS_PUSH(words, "format", w->metadata->arena, w->err);
    RS_PUSH(words, label, w->metadata->arena, w->err);
    RS_JSON_EACH (member, old) {
        if (rs_same(member.key, "format") || !rs_json_string(member.value))
            continue;
        RS_PUSH(words, member.key, w->metadata->arena, w->err);
        RS_PUSH(words, rs_json_string(member.value), w->metadata->arena, w->err);
    }
    RS_PUSH(words, NULL, w->metadata->arena, w->err);
    *out = words.items;
    return RS_OK;
}

/* The members of an index beside its list of tensors. */
static rs_status further_members(json_object **out, unified_writer *w, rs_set set) {
    const rs_saved *saved = rs_source_saved(w->target);
    const json_object *old = saved && saved->unified ? saved->unified->indexes[set] : NULL;
    bool keeps_others = !rs_request_drops(w->target->request, RS_PADDLE_CLIENT_STATE);
    rs_json_writer json = {.arena = w->metadata->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, old)
        if (rs_same(member.key, "metadata") ||
            (keeps_others && !rs_same(member.key, "ckpt_quant_stage")))
            rs_json_put_value(&json, member.key, member.value);
    if (set == RS_MODEL_SET && w->is_lora)
        rs_json_put_string(&json, "type", "lora");
    if (set == RS_OPTIMIZER_SET)
        rs_json_put_bool(&json, RS_MASTER_STEM, w->has_masters);
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, w->err);
}

/* One file for each set unless more are asked for: a single process reads only the first. */
static rs_status plan_set(unified_writer *w, rs_set set, const char *stem) {
    uint64_t most_bytes = rs_paddle_asked(w->target)->shard_bytes;
    const char **metadata;
    json_object *members;
    RS_TRY(further_members(&members, w, set));
    RS_TRY(list_metadata(&metadata, w, set, set == RS_MODEL_SET && w->saves_as_hf ? "pt" : "np"));
    rs_shard_style style = {
        .most_bytes = most_bytes ? most_bytes : UINT64_MAX,
        .metadata = metadata,
        .is_always_indexed = true,
        .index = members,
    };
    return rs_shard_set_plan(w->target, stem, &w->items[set], &style, w->err);
}

/* ---- The whole. ---- */

/* With skip_save_model_weight a job takes the model files for its masters, whatever they hold. */
static rs_status add_variant(unified_writer *w, rs_flags *flags) {
    static const char option[] = "unified_checkpoint_config";
    const char *old = rs_json_string(rs_paddle_argument(w->metadata, option));
    if (w->has_only_masters)
        return rs_flags_set_word(flags, option, "skip_save_model_weight", true, w->err);
    if (old && strstr(old, "skip_save_model_weight"))
        RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                              "take skip_save_model_weight out of the job's %s, or it loads the "
                              "weights as its masters",
                              option));
    if (!w->has_masters && rs_main_dtype(&w->metadata->model) != RS_F32)
        return rs_flags_set_word(flags, option, "remove_master_weight", true, w->err);
    return RS_OK;
}

static rs_status finish(unified_writer *w) {
    rs_flags flags;
    RS_TRY(rs_structured_finish(&flags, w->target, w->err));
    if (w->trainer != RS_PADDLENLP)
        rs_json_put_bool(&flags.given, "convert_from_hf", w->saves_as_hf);
    if (rs_model_is_trained(&w->metadata->model)) {
        RS_TRY(add_variant(w, &flags));
        if (rs_paddle_asked(w->target)->shard_bytes)
            RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                                  "resume with several processes, or leave out --max-shard-size: "
                                  "one alone reads only the first file of each set"));
    }
    if (w->in_rank_order)
        RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                              "the job must have tp %d: at any other, Paddle loads '%s' with its "
                              "columns out of order; convert with --tp for that job",
                              w->tp, w->in_rank_order));
    return rs_flags_finish(&flags, w->err);
}

static rs_status add_stored_shards(unified_writer *w) {
    w->count = w->metadata->layout.shards.count;
    RS_NEW(w->states, w->count, w->target->scratch, w->err);
    RS_NEW(w->weights, w->count, w->target->scratch, w->err);
    for (size_t index = 0; index < w->count; index++) {
        w->states[index] = index;
        RS_TRY(rs_order_adapter(&w->states[index], w->metadata, w->tp, w->err));
        const rs_shard *shard = &w->metadata->layout.shards.items[index];
        const rs_recipe *recipe = rs_layout_recipe(&w->metadata->layout, shard->name);
        w->weights[index] = w->states[index];
        if (rs_recipe_is_in_rank_order(recipe) && recipe->adapter)
            w->in_rank_order = shard->name;
        if (w->saves_as_hf && shard->shape.ndim == 2 &&
            rs_is_saved_as_hf(w->metadata, shard->name) == RS_YES)
            RS_TRY(rs_add_transposed_shard(&w->weights[index], w->metadata, index, w->err));
    }
    return RS_OK;
}

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(rs_structured_plan_layout(target, err));
    const rs_saved *saved = rs_saved_by_same_trainer(target);
    unified_writer *w;
    RS_NEW(w, 1, target->scratch, err);
    *w = (unified_writer){
        .target = target,
        .metadata = metadata,
        .trainer = rs_target_trainer(target),

        .kept = saved ? saved->unified : NULL,
        .err = err,
    };
    target->format_state = w;
    RS_EACH (param, metadata->model.params)
        w->has_masters |= rs_param_has(param, RS_MASTER);
    if (w->trainer == RS_FORMERS_1 && target->request->topology.tp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "PaddleFormers 1.x cannot load a unified checkpoint under tensor "
                       "parallelism; use --to " RS_FLEX ", or another --dialect");
    w->is_lora = rs_model_omits_base(&metadata->model);
    if (rs_model_has_adapters(&metadata->model) && (!w->is_lora || !metadata->model.adapter_config))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "a unified checkpoint holds adapters only without their base model, and "
                       "with Paddle's " RS_LORA_CONFIG_NAME "; use --to " RS_PADDLE
                       ", or give --drop " RS_STATE_ADAPTERS);
    const rs_saved *job = rs_source_saved(target);
    w->tp = target->request->topology.tp ? target->request->topology.tp
                                         : (int)rs_max(job ? job->job.degrees[RS_AXIS_TP] : 0,
                                                       target->reference->layout.topology.tp);
    w->has_only_masters = w->kept && w->kept->has_only_masters && w->has_masters;
    w->saves_as_hf = w->trainer != RS_PADDLENLP && can_save_as_hf(metadata) &&
                     (!w->kept || w->kept->is_saved_as_hf);
    return add_stored_shards(w);
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    unified_writer *w = target->format_state;
    w->err = err;
    for (size_t index = 0; index < w->count; index++) {
        RS_TRY(list_weight(w, index));
        RS_TRY(list_state(w, index));
    }
    RS_TRY(plan_set(w, RS_MODEL_SET, w->is_lora ? RS_ADAPTERS_STEM : RS_MODEL_STEM));
    RS_TRY(rs_lora_plan_config(target, w->tp, err));
    if (!w->kept || target->request->dtype != RS_NO_DTYPE ||
        !rs_same_fusion(target->source->layout.variant, target->metadata.layout.variant))
        RS_TRY(rs_paddle_lose_files(target, RS_STATE_QUANTISED_MOMENTS,
                                    "fit only the old job's tensors", err));
    if (rs_paddle_resumes(target)) {
        if (w->has_masters && !w->has_only_masters)
            RS_TRY(plan_set(w, RS_MASTER_SET, RS_MASTER_STEM));
        if (!rs_metadata_state(target->source, RS_STATE_QUANTISED_MOMENTS) ||
            !rs_plan_keeps(target, RS_STATE_QUANTISED_MOMENTS))
            RS_TRY(plan_set(w, RS_OPTIMIZER_SET, RS_OPTIMIZER_STEM));
    }
    return finish(w);
}

const rs_format rs_format_paddle_unified = {
    .name = RS_UNIFIED,
    .framework = RS_PADDLE,
    .cut_by_loader = RS_HAS_ALL,
    .capabilities = RS_HOLDS_BARE_ADAPTERS | RS_HOLDS_REDUCED_SLOTS,
    .options = rs_unified_options,
    .options_size = sizeof(rs_paddle_options),
    .saved_along =
        RS_TRAINER_FILES "config.json scaler.pdparams saved_signal_[0-9]* .checkpoint_done",
    .probe = rs_unified_probe,
    .read = rs_unified_read,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
    .describe = rs_structured_describe,
};
