/* The `paddle-flex` format, and its writer: a box for each tensor-parallel rank, in three folders.
 * The loader cuts boxes again for any pipeline and sharding. */
#include "distcp.h"

const char *const rs_flex_folders[RS_SET_COUNT] = {"model_state", "optimizer_state",
                                                   "master_weight"};

typedef struct flex_writer {
    rs_plan *target;
    rs_metadata *metadata;
    rs_dist_items items[RS_SET_COUNT];
    const char *in_rank_order; /* a tensor that makes the files depend on tp, or NULL */
    bool is_padded;            /* the vocabulary has other spare rows than the source's */
    rs_arena *scratch;
    rs_error *err;
} flex_writer;

static rs_status key_of(const char **out, flex_writer *w, const char *name, int slot) {
    if (slot > RS_MASTER)
        return rs_state_key(out, &w->metadata->model, name, '.', slot, w->scratch, w->err);
    return rs_arena_printf(out, w->scratch, w->err, "%s%s", name,
                           slot == RS_MASTER ? RS_FLEX_MASTER_SUFFIX : "");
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
    RS_TRY(key_of(&part.item.key, w, shard->name, slot));
    rs_set set = slot == RS_WEIGHT   ? RS_MODEL_SET
                 : slot == RS_MASTER ? RS_MASTER_SET
                                     : RS_OPTIMIZER_SET;
    if (rs_job_lacks(w->target, set, part.item.key))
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
    if (recipe && recipe->is_vocabulary) {
        const rs_param *param = rs_shard_param(shard, model);
        uint64_t ranks = shard->is_split ? w->metadata->layout.topology.tp : 1;
        w->is_padded |=
            shard->shape.dims[shard->is_transposed] * ranks != rs_param_held_rows(param);
    }
    for (int slot = 0; slot < model->slot_count; slot++)
        if (rs_param_has(rs_shard_param(shard, model), slot))
            RS_TRY(list_slot(w, index, slot, recipe));
    return RS_OK;
}

/* The EMA's folder is carried as it is, as the Trainer cuts it for any job that has its tensors.
 * An older one has no metadata, and each rank loads its own file. */
static rs_status keep_ema(flex_writer *w, const rs_flags *flags) {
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
    bool has_metadata = rs_metadata_attachment(target->source, "ema_state/0.metadata") != NULL;
    bool has_same_order = has_same_tp || (!w->in_rank_order && !w->is_padded);
    if (!has_same_order || (!has_metadata && !has_same_ranks))
        RS_TRY(
            rs_paddle_lose_files(target, RS_PADDLE_EMA, "is laid out for the old ranks", w->err));
    if (!saved->flex->meta || target->drops_training)
        return RS_OK;
    return rs_paddle_copy_file(target, RS_META_NAME, saved->flex->meta, w->err);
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
    RS_TRY(keep_ema(w, &flags));
    if (decay && rs_metadata_state(w->target->source, RS_PADDLE_EMA) &&
        rs_plan_keeps(w->target, RS_PADDLE_EMA))
        rs_json_put_value(&flags.given, "zcc_save_ema_coef", decay);
    RS_TRY(rs_flags_finish(&flags, w->err));
    return advise(w);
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
    size_t count = rs_layout_cell(&metadata->layout, (rs_cell){0}).end;
    for (size_t index = 0; index < count; index++)
        RS_TRY(list_tensor(&w, index));
    for (int set = 0; set < (rs_paddle_resumes(target) ? RS_SET_COUNT : 1); set++)
        RS_TRY(rs_distcp_plan(target, kept && kept->is_bare ? NULL : rs_flex_folders[set],
                              kept ? &kept->style : NULL, &w.items[set], scratch, err));
    return finish(&w);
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
    .options = rs_flex_options,
    .options_size = sizeof(rs_paddle_options),
    .saved_along =
        RS_TRAINER_FILES "config.json scaler.pdparams saved_signal_[0-9]* .checkpoint_done",
    .probe = rs_flex_probe,
    .is_saved_over = is_saved_over,
    .read = rs_flex_read,
    .plan_layout = rs_structured_plan_layout,
    .plan_files = plan_files,
    .describe = rs_structured_describe,
};
