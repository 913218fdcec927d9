/* The `paddle-flex` format, and its writer: a box for each tensor-parallel rank, in three folders.
 * The loader cuts boxes again for any pipeline and sharding. */
#include "distcp.h"

const char *const rs_flex_folders[RS_FLEX_SET_COUNT] = {"model_state", "optimizer_state",
                                                        "master_weight", "ema_state"};

typedef struct flex_writer {
    rs_plan *target;
    rs_metadata *metadata;
    rs_dist_items items[RS_FLEX_SET_COUNT];
    const rs_saved_flex
        *nested;               /* the source, if it nests its optimizer and the target follows it */
    const char *in_rank_order; /* a tensor that makes the files depend on tp, or NULL */
    rs_arena *scratch;
    rs_error *err;
} flex_writer;

static rs_status key_of(const char **out, rs_set *set, flex_writer *w, const rs_shard *shard,
                        int slot) {
    const rs_model *model = &w->metadata->model;
    const rs_param *param = rs_shard_param(shard, model);
    *set = RS_MODEL_SET;
    if (w->nested) {
        RS_TRY(rs_nested_key(out, w->nested, shard->name, slot, w->scratch, w->err));
        bool is_rekeyed = slot > RS_WEIGHT && w->target->request->dtype != RS_NO_DTYPE;
        if (is_rekeyed || (!*out && param->aliases.count == 0))
            return rs_fail(
                w->err, RS_EUNSUPPORTED,
                "%s keys its optimizer by static names and types that the new job will not have; "
                "give --like with a checkpoint of that job, or --drop " RS_STATE_OPTIMIZER,
                w->target->source->path);
        return RS_OK;
    }
    if (slot != RS_WEIGHT)
        *set = slot == RS_MASTER               ? RS_MASTER_SET
               : param->slots[slot].is_average ? RS_EMA_SET
                                               : RS_OPTIMIZER_SET;
    if (*set == RS_OPTIMIZER_SET)
        return rs_state_key(out, model, shard->name, '.', slot, w->scratch, w->err);
    bool is_of_master = slot != RS_WEIGHT && rs_param_has(param, RS_MASTER);
    return rs_arena_printf(out, w->scratch, w->err, "%s%s", shard->name,
                           is_of_master ? RS_FLEX_MASTER_SUFFIX : "");
}

/* `first` is rank 0's shard. Every rank has the same tensors in the same order. */
static rs_status list_slot(flex_writer *w, size_t first, int slot, const rs_recipe *recipe) {
    const rs_layout *layout = &w->metadata->layout;
    const rs_shard *shard = &layout->shards.items[first];
    bool is_scalar = rs_shard_param(shard, &w->metadata->model)->slots[slot].is_scalar;
    int ranks = recipe && shard->is_split && !is_scalar ? layout->topology.tp : 1;
    int axis = ranks > 1 ? rs_recipe_axis(recipe, recipe->split) : 0;
    rs_dist_item part = {.item.slot = slot, .box.shape = shard->shape};
    if (is_scalar)
        part.box.shape = (rs_shape){1, {1}};
    part.whole = part.box.shape;
    part.whole.dims[axis] *= ranks;
    rs_set set;
    RS_TRY(key_of(&part.item.key, &set, w, shard, slot));
    if (!part.item.key || rs_job_lacks(w->target, set, part.item.key))
        return RS_OK;
    for (part.rank = 0; part.rank < ranks; part.rank++) {
        part.item.shard = rs_layout_cell(layout, (rs_cell){.tp = part.rank}).begin + first;
        part.box.offset[axis] = part.rank * part.box.shape.dims[axis];
        RS_PUSH(w->items[set], part, w->scratch, w->err);
    }
    return RS_OK;
}

/* A tied weight has its state under both names: which one a job asks for depends on its stages. */
static rs_status list_tensor(flex_writer *w, size_t index) {
    const rs_model *model = &w->metadata->model;
    const rs_shard *shard = &w->metadata->layout.shards.items[index];
    const rs_recipe *recipe = rs_layout_recipe(&w->metadata->layout, shard->name);
    if (!recipe && w->metadata->layout.topology.tp > 1)
        return rs_fail(w->err, RS_EUSAGE,
                       "no rule says how the tensor-parallel ranks share '%s'; give the model's "
                       "--config, and --rules if it is not of a built-in family",
                       shard->name);
    if (rs_recipe_is_in_rank_order(recipe) && recipe->split == 0 && !w->in_rank_order)
        w->in_rank_order = shard->name;
    for (int slot = 0; slot < model->slot_count; slot++)
        if (rs_param_has(rs_shard_param(shard, model), slot))
            RS_TRY(list_slot(w, index, slot, recipe));
    return RS_OK;
}

/* An older EMA has no metadata, and each rank loads its own file of it. */
static rs_status keep_ema_files(flex_writer *w, const rs_flags *flags) {
    rs_plan *target = w->target;
    const rs_saved *saved = rs_saved_by_same_trainer(target);
    const rs_layout *old = &target->source->layout;
    const rs_layout *layout = &w->metadata->layout;
    if (!saved || !saved->flex || !rs_same_fusion(old->variant, layout->variant) ||
        target->request->dtype != RS_NO_DTYPE)
        return rs_paddle_lose_files(target, RS_PADDLE_EMA, "has other tensors than the new job",
                                    w->err);
    const int *degrees = saved->job.degrees;
    bool has_same_tp = old->topology.tp == layout->topology.tp;
    bool has_same_ranks = has_same_tp && flags->job.pp <= (int)rs_max(degrees[RS_AXIS_PP], 1) &&
                          flags->job.pp >= degrees[RS_AXIS_PP] &&
                          flags->job.sharding == (int)rs_max(degrees[RS_AXIS_SHARD], 1) &&
                          (int)flags->job.strategy + 1 == (int)rs_max(saved->job.strategy, 1);
    if (!has_same_ranks)
        RS_TRY(
            rs_paddle_lose_files(target, RS_PADDLE_EMA, "is laid out for the old ranks", w->err));
    if (!saved->flex->meta || target->drops_training)
        return RS_OK;
    return rs_paddle_copy_file(target, RS_META_NAME, saved->flex->meta, w->err);
}

/* With enable_zero_cost_checkpoint, a job whose degrees are those in model_meta.json gives each
 * rank the EMA's file of that rank's number. Ours are not cut so, and a key that the job does not
 * know makes it go by the metadata. */
static rs_status plan_ema_meta(flex_writer *w) {
    size_t file;
    RS_TRY(rs_plan_add_file(&file, w->target, RS_META_NAME, w->err));
    rs_json_writer json = {.text = &w->target->file_plans.items[file]->literal};
    rs_json_begin_object(&json, NULL);
    rs_json_begin_object(&json, "parallel_config");
    rs_json_put_bool(&json, "resharded", true);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    return RS_OK;
}

static rs_status advise(flex_writer *w) {
    rs_metadata *metadata = w->metadata;
    if (w->in_rank_order)
        RS_TRY(rs_note_action(
            &w->target->report.notes, w->err,
            "the job must have tp %d: at any other, Paddle loads '%s' with its columns "
            "out of order, and reports nothing; convert with --tp for that job",
            metadata->layout.topology.tp, w->in_rank_order));
    if (!rs_paddle_resumes(w->target)) {
        w->target->report.resume_with = (rs_text){.arena = metadata->arena};
        return rs_note(&w->target->report.notes, w->err,
                       "paddle.distributed.load_state_dict reads these weights; a Trainer starts "
                       "from --to hf");
    }
    if (w->items[RS_MASTER_SET].count > 0 || rs_main_dtype(&metadata->model) == RS_F32 ||
        !rs_model_is_trained(&metadata->model))
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "resume in a job that keeps no master weights, as the source has none; "
                          "or convert with --dtype fp32");
}

static rs_status finish(flex_writer *w) {
    const json_object *decay = rs_paddle_argument(w->metadata, "zcc_save_ema_coef");
    rs_flags flags;
    RS_TRY(rs_structured_finish(&flags, w->target, w->err));
    RS_TRY(w->items[RS_EMA_SET].count > 0 ? plan_ema_meta(w) : keep_ema_files(w, &flags));
    bool has_ema =
        w->items[RS_EMA_SET].count > 0 || (rs_metadata_state(w->target->source, RS_PADDLE_EMA) &&
                                           rs_plan_keeps(w->target, RS_PADDLE_EMA));
    if (has_ema && decay)
        rs_json_put_value(&flags.given, "zcc_save_ema_coef", decay);
    else if (has_ema)
        RS_TRY(rs_note_action(
            &w->target->report.notes, w->err,
            "give the job the average's decay as --zcc_save_ema_coef, or it loads no EMA"));
    RS_TRY(rs_flags_finish(&flags, w->err));
    return advise(w);
}

static const rs_saved_flex *nested_source(const rs_plan *target) {
    const rs_saved *saved = rs_source_saved(target);
    bool is_followed = saved && saved->flex && target->reference == target->source;
    return is_followed && saved->flex->model_prefix ? saved->flex : NULL;
}

/* A nested optimizer keeps its keys, and so the weights keep their static names. */
static rs_status plan_layout(rs_plan *target, rs_error *err) {
    const rs_layout *old = &target->source->layout;
    rs_map by_name = {0};
    RS_TRY(rs_structured_plan_layout(target, err));
    RS_EACH (shard, target->metadata.layout.shards)
        if (rs_layout_recipe(&target->metadata.layout, shard->name))
            rs_flatten_stack(shard);
    if (!nested_source(target))
        return RS_OK;
    RS_EACH (shard, old->shards)
        if (shard->runtime_name)
            RS_TRY(
                rs_map_put(&by_name, shard->name, shard - old->shards.items, target->scratch, err));
    RS_EACH (shard, target->metadata.layout.shards) {
        size_t index = rs_map_get(&by_name, shard->name);
        shard->runtime_name = index == RS_NONE ? NULL : old->shards.items[index].runtime_name;
    }
    return RS_OK;
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    rs_arena *scratch = target->scratch;
    rs_metadata *metadata = &target->metadata;
    const rs_saved *saved = rs_source_saved(target);
    const rs_saved_flex *kept = saved && target->reference == target->source ? saved->flex : NULL;
    flex_writer w = {.target = target, .metadata = metadata, .scratch = scratch, .err = err};
    if (saved && saved->flex && saved->flex->has_nested_optimizer &&
        (!kept || target->request->dtype != RS_NO_DTYPE))
        RS_TRY(rs_paddle_lose_files(target, RS_STATE_OPTIMIZER,
                                    "is carried only without --dtype and --like", err));
    w.nested = nested_source(target);
    size_t count = rs_layout_cell(&metadata->layout, (rs_cell){0}).end;
    for (size_t index = 0; index < count; index++)
        RS_TRY(list_tensor(&w, index));
    for (int set = 0; set < RS_FLEX_SET_COUNT; set++)
        if (set == RS_EMA_SET ? w.items[set].count > 0
                              : set == RS_MODEL_SET || (rs_paddle_resumes(target) && !w.nested))
            RS_TRY(rs_distcp_plan(target, kept && kept->is_bare ? NULL : rs_flex_folders[set],
                                  kept ? &kept->style : NULL, &w.items[set], scratch, err));
    if (!w.nested)
        return finish(&w);
    RS_TRY(rs_note(&target->report.notes, err,
                   "paddle.distributed.load_state_dict reads it into the dict that the job saved"));
    RS_TRY(rs_plan_config(target, NULL, err));
    return rs_plan_carry_attachments(target, err);
}

static rs_status is_saved_over(bool *out, rs_source *source, rs_error *err) {
    static const char *const patterns[] = {"0.metadata", "model_state/0.metadata",
                                           "optimizer_state/0.metadata", "master_weight/0.metadata",
                                           NULL};
    return rs_paddle_is_saved_over(out, source, patterns, err);
}

const rs_format rs_format_paddle_flex = {
    .name = RS_FLEX,
    .framework = RS_PADDLE,
    .parallelism = RS_HAS_TP,
    .cut_by_loader = RS_HAS_ALL,
    .capabilities = RS_HOLDS_EMA,
    .options = rs_flex_options,
    .options_size = sizeof(rs_paddle_options),
    .saved_along =
        RS_TRAINER_FILES "config.json scaler.pdparams saved_signal_[0-9]* .checkpoint_done",
    .probe = rs_flex_probe,
    .is_saved_over = is_saved_over,
    .read = rs_flex_read,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
    .describe = rs_structured_describe,
};
