/* What new degrees ask of a Megatron job beyond its checkpoint: where its layers lie, and how its
 * ranks share the global batch. The report tells the job so. */
#include "write.h"

#include "family/model_class.h"

void rs_megatron_ask(rs_megatron_writer *w, const char *flag, const char *override, double value) {
    const char *name = w->is_bridge ? override : flag;
    if (name)
        rs_text_printf(&w->target->report.resume_with, " %s%c%.15g", name, w->is_bridge ? '=' : ' ',
                       value);
}

void rs_megatron_ask_switch(rs_megatron_writer *w, const char *flag, const char *override) {
    const char *name = w->is_bridge ? override : flag;
    if (name)
        rs_text_printf(&w->target->report.resume_with, " %s%s", name, w->is_bridge ? "=true" : "");
}

/* Whether the job of a checkpoint would give its experts an optimizer of their own at these
 * degrees. Every release does under expert parallelism. Later ones, such as Core 0.21, also do if
 * the experts are cut otherwise than the other layers. */
static bool separates_experts(const rs_megatron_writer *w) {
    const rs_metadata *reference = w->target->reference;
    if (w->job.ep > 1)
        return true;
    if (w->expert_tp == 0 || rs_megatron_own_count(reference, "needs_model_space") ||
        rs_megatron_own_count(reference, "has_one_optimizer"))
        return false;
    return w->expert_tp != w->job.tp || rs_megatron_own_count(reference, "has_expert_shards");
}

/* The experts' degree follows tp, unless the dialect leaves them whole or the reference's job gave
 * them another. */
void rs_megatron_place_experts(rs_megatron_writer *w) {
    const rs_layout *layout = &w->target->metadata.layout;
    int64_t own = rs_megatron_own_count(w->target->reference, "expert_tp");
    bool are_whole = false;
    bool are_trained = false;
    RS_EACH (shard, layout->shards) {
        if (!strstr(shard->name, RS_MEGATRON_EXPERTS))
            continue;
        const rs_recipe *recipe = rs_layout_recipe(layout, shard->name);
        w->expert_tp = own > 0 && own <= RS_MAX_DEGREE ? (int)own : w->job.tp;
        w->has_expert_biases |= !rs_megatron_decays(shard);
        are_trained |= rs_param_is_trained(rs_shard_param(shard, &w->target->metadata.model));
        are_whole |= recipe && recipe->split < 0 && rs_ends_with(shard->name, "linear_fc1.weight");
    }
    if (are_whole)
        w->expert_tp = 1;
    w->has_expert_optimizer = separates_experts(w) && (are_trained || w->expert_tp == 0);
    /* A save that records no settings still shows what its job has. */
    if (w->common.root && w->target->reference == w->target->source && !w->has_muon &&
        w->job.tp == w->before.tp && w->job.ep == w->before.ep)
        w->has_expert_optimizer |=
            rs_megatron_optimizer_at(rs_py_get(w->common.root, "optimizer"), 1) != NULL;
}

/* Every virtual chunk gets whole layers, and the stages between the ends get as many as each other.
 */
static bool fits(const rs_megatron_stages *stages, int64_t layers, const rs_topology *job) {
    int others = job->pp - (stages->first > 0) - (stages->last > 0);
    if (stages->first < 0 || stages->last < 0 || stages->first > layers || stages->last > layers)
        return false;
    int64_t rest =
        layers + stages->counts_embedding + stages->counts_loss - stages->first - stages->last;
    if (stages->first % job->vpp != 0 || stages->last % job->vpp != 0)
        return false;
    return others > 0 && rest > 0 && rest % ((int64_t)others * job->vpp) == 0;
}

/* Even stages if the layers allow them. Otherwise the ends, which also hold the embedding and the
 * head, get fewer layers than the others, or failing that more. */
static rs_megatron_stages balance(int64_t layers, const rs_topology *job) {
    int64_t per_chunk = layers / job->vpp;
    int64_t each = per_chunk / job->pp + 1;
    if (per_chunk % job->pp == 0)
        return (rs_megatron_stages){0};
    if (job->pp == 2)
        return (rs_megatron_stages){.first = per_chunk / 2 * job->vpp};
    each -= per_chunk - each * (job->pp - 2) < 2;
    int64_t ends = per_chunk - each * (job->pp - 2);
    return (rs_megatron_stages){.first = ends / 2 * job->vpp, .last = (ends - ends / 2) * job->vpp};
}

rs_status rs_megatron_place_layers(rs_megatron_writer *w, const rs_py *settings) {
    rs_notes *notes = &w->target->report.notes;
    int64_t layers = (uint32_t)rs_megatron_integer(settings, "num_layers", (int64_t)w->layers);
    rs_megatron_stages old = {
        .first = rs_megatron_integer(
            settings, "decoder_first_pipeline_num_layers",
            rs_megatron_integer(settings, "num_layers_in_first_pipeline_stage", 0)),
        .last = rs_megatron_integer(
            settings, "decoder_last_pipeline_num_layers",
            rs_megatron_integer(settings, "num_layers_in_last_pipeline_stage", 0)),
        .counts_embedding = rs_megatron_flag(settings, "account_for_embedding_in_pipeline_split"),
        .counts_loss = rs_megatron_flag(settings, "account_for_loss_in_pipeline_split"),
    };
    bool has_layout = rs_megatron_flag(settings, "pipeline_model_parallel_layout");
    bool was_uneven = old.first || old.last || old.counts_embedding || old.counts_loss;
    bool keeps_old = was_uneven && w->job.pp > 1 && fits(&old, layers, &w->job);
    w->stages = keeps_old ? old : balance(layers, &w->job);
    if (has_layout || (was_uneven && !keeps_old))
        RS_TRY(rs_note_action(notes, w->err,
                              "Remove the job's own flags for uneven stages or a pipeline layout: "
                              "they do not fit pp %d",
                              w->job.pp));
    if (layers > 0 && !fits(&w->stages, layers, &w->job)) {
        w->stages = (rs_megatron_stages){0};
        return rs_note_action(
            notes, w->err,
            "Give the job a --pipeline-model-parallel-layout: no other flags place %" PRId64
            " layers on pp %d x vpp %d",
            layers, w->job.pp, w->job.vpp);
    }
    if (w->stages.first > 0)
        rs_megatron_ask(w, "--decoder-first-pipeline-num-layers",
                        "model.num_layers_in_first_pipeline_stage", (double)w->stages.first);
    if (w->stages.last > 0)
        rs_megatron_ask(w, "--decoder-last-pipeline-num-layers",
                        "model.num_layers_in_last_pipeline_stage", (double)w->stages.last);
    if (w->stages.counts_embedding)
        rs_megatron_ask_switch(w, "--account-for-embedding-in-pipeline-split",
                               "model.account_for_embedding_in_pipeline_split");
    if (w->stages.counts_loss)
        rs_megatron_ask_switch(w, "--account-for-loss-in-pipeline-split",
                               "model.account_for_loss_in_pipeline_split");
    return RS_OK;
}

/* Megatron needs a global batch that is a multiple of dp times the micro-batch. */
rs_status rs_megatron_keep_batch(rs_megatron_writer *w, int64_t batch) {
    rs_plan *target = w->target;
    int64_t micro = (int64_t)rs_min(rs_megatron_own_count(target->reference, "micro_batch_size"),
                                    RS_MAX_DEGREE);
    bool is_new = w->job.dp != w->before.dp && !target->drops_training;
    if (batch == 0)
        return RS_OK;
    if (is_new && batch % w->job.dp != 0)
        return rs_plan_lose(target, RS_MEGATRON_BATCH, w->err,
                            "the run's global batch of %" PRId64
                            " samples, which dp %d does not divide",
                            batch, w->job.dp);
    rs_megatron_ask(w, "--global-batch-size", "train.global_batch_size", (double)batch);
    if (!is_new || micro == 0 || batch / w->job.dp % micro == 0)
        return RS_OK;
    while (batch / w->job.dp % micro != 0)
        micro--;
    rs_megatron_ask(w, "--micro-batch-size", "train.micro_batch_size", (double)micro);
    return RS_OK;
}

/* Megatron-Bridge builds the MTP layers that a config names, but transformers saves none. */
static bool lacks_mtp(const rs_metadata *metadata) {
    RS_EACH (shard, metadata->layout.shards)
        if (rs_name_has(shard->name, RS_MEGATRON_MTP, RS_AT_COMPONENT))
            return false;
    return metadata->model.family &&
           rs_json_get(rs_json_get(metadata->model.family->rules, "stacks"), "mtp");
}

/* A job that saved its own args has its own flags for the model and its stages. */
rs_status rs_megatron_report_flags(rs_megatron_writer *w) {
    const rs_metadata *metadata = &w->target->metadata;
    rs_text *flags = &w->target->report.resume_with;
    bool keeps_stages = w->common.root && w->job.pp == w->before.pp && w->job.vpp == w->before.vpp;
    rs_text_printf(flags, w->is_bridge ? "checkpoint.load=" : "--load ");
    rs_text_shell_word(flags, metadata->path);
    rs_text_printf(flags, w->is_bridge ? " checkpoint.ckpt_format=%s" : " --ckpt-format %s",
                   w->fsdp ? RS_MEGATRON_FSDP : "torch_dist");
    if (w->fsdp) /* its loader asks for these whatever the checkpoint has */
        rs_text_printf(flags, w->is_bridge ? " checkpoint.load_rng=false" : " --no-load-rng");
    if (w->fsdp && !w->is_distributed)
        rs_text_printf(flags, w->is_bridge ? " checkpoint.load_optim=false" : " --no-load-optim");
    rs_megatron_ask(w, "--tensor-model-parallel-size", "model.tensor_model_parallel_size",
                    w->job.tp);
    rs_megatron_ask(w, "--pipeline-model-parallel-size", "model.pipeline_model_parallel_size",
                    w->job.pp);
    if (w->job.vpp > 1 && !keeps_stages)
        rs_megatron_ask(w, "--num-virtual-stages-per-pipeline-rank",
                        "model.virtual_pipeline_model_parallel_size", w->job.vpp);
    if (w->job.ep > 1)
        rs_megatron_ask(w, "--expert-model-parallel-size", "model.expert_model_parallel_size",
                        w->job.ep);
    if (w->expert_tp > 0 &&
        (w->expert_tp != w->job.tp || (w->common.root && w->job.tp != w->before.tp)))
        rs_megatron_ask(w, "--expert-tensor-parallel-size", "model.expert_tensor_parallel_size",
                        w->expert_tp);
    bool knows_model = w->is_bridge || rs_py_get(w->common.root, "args");
    rs_text unused = {.arena = w->scratch};
    if (metadata->model.family && !(knows_model && w->common.root))
        RS_TRY(rs_megatron_model_flags(knows_model ? &unused : flags, metadata, w->err));
    if (w->is_bridge && !w->common.root && lacks_mtp(metadata))
        rs_text_printf(flags, " model.mtp_num_layers=null");
    if (w->is_distributed)
        rs_megatron_ask_switch(w, "--use-distributed-optimizer",
                               "optimizer.use_distributed_optimizer");
    if (metadata->holds_remainders)
        rs_megatron_ask_switch(w, "--use-precision-aware-optimizer",
                               "optimizer.use_precision_aware_optimizer");
    return RS_OK;
}

rs_status rs_megatron_report_needs(rs_megatron_writer *w) {
    const rs_plan *target = w->target;
    rs_notes *notes = &w->target->report.notes;
    uint64_t fixed = rs_megatron_own_count(target->reference, "fixed_vocabulary");
    if (w->is_bridge && fixed > 0 && w->vocabulary_rows > 0 && w->vocabulary_rows != fixed)
        rs_megatron_ask(w, NULL, "model.vocab_size", (double)w->vocabulary_rows);
    if (!w->common.root && target->metadata.model.family &&
        rs_config_lacks_language_head(target->metadata.model.config))
        RS_TRY(rs_note_action(notes, w->err,
                              "Have the job replace output_layer by a linear layer that every rank "
                              "has whole, as Megatron-Bridge's LinearForLastLayer is"));
    if (!w->fsdp && rs_megatron_own_count(target->reference, "is_fsdp"))
        RS_TRY(rs_note_action(notes, w->err,
                              "Resume without Megatron-FSDP, which loads only " RS_MEGATRON_FSDP));
    if (w->is_distributed && w->is_model_space)
        RS_TRY(rs_note(notes, w->err,
                       "the optimizer's state is " RS_MEGATRON_MODEL_SPACE ", for Megatron-Core "
                       "before 0.14; for a later one, convert with --fully-reshardable"));
    else if (w->is_distributed && !w->fsdp && w->common.root &&
             (rs_json_get(w->index, "was_recast") ||
              rs_megatron_own_count(target->reference, "needs_model_space")))
        RS_TRY(rs_note_action(notes, w->err,
                              "Resume with Megatron-Core 0.14 or later: the optimizer's state is "
                              "now " RS_MEGATRON_RESHARDABLE));
    if (rs_megatron_own_count(target->source, "holds_remainders") && w->is_distributed &&
        !target->metadata.holds_remainders)
        RS_TRY(rs_note_action(notes, w->err,
                              "Resume without store_param_remainders: the masters are now whole"));
    return RS_OK;
}
