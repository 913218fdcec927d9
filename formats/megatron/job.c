/* What new degrees ask of a Megatron job beyond its checkpoint: where its layers lie, and how its
 * ranks share the global batch. */
#include "write.h"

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
