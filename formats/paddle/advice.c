/* What a job must be told to load a hybrid checkpoint, beside its degrees. */
#include "hybrid.h"

#include "family/adapters.h"

static rs_status add_sharding_flags(rs_flags *flags, bool is_sharded, rs_error *err) {
    const rs_topology *job = &flags->job;
    if (job->sharding == 1)
        return RS_OK;
    if (job->strategy == RS_V2 && job->pp > 1)
        RS_TRY(rs_flags_set_word(flags, "pipeline_parallel_config", "enable_sharding_comm_overlap",
                                 job->overlap, err));
    if (job->strategy == RS_V2 && !job->overlap && job->bucket_bytes % RS_MIB == 0) {
        bool is_default = job->bucket_bytes == RS_DEFAULT_BUCKET_BYTES;
        rs_json_put_integer(is_default ? &flags->implied : &flags->given,
                            "sharding_comm_buffer_size_MB",
                            is_default ? -1 : (int64_t)(job->bucket_bytes / RS_MIB));
    }
    bool is_stage1 = job->strategy <= RS_V2; /* other stages pass over both */
    rs_json_put_bool(&flags->given, "load_sharded_model", is_sharded);
    if (is_stage1)
        rs_json_put_bool(is_sharded ? &flags->given : &flags->implied, "save_sharded_model",
                         is_sharded);
    return RS_OK;
}

/* ---- Settings that PaddleNLP has no flag for. ---- */

static rs_status advise_on_sharding(rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_topology *job = &metadata->layout.topology;
    if (job->strategy == RS_V2 && !job->overlap && job->bucket_bytes % RS_MIB != 0)
        RS_TRY(rs_note_action(&target->report.notes, err,
                              "make the job close its buckets at %" PRIu64
                              " bytes: PaddleNLP's flag takes whole MiB only",
                              job->bucket_bytes));
    if (job->strategy == RS_STAGE3 && job->segment_elements != RS_DEFAULT_SEGMENT)
        RS_TRY(rs_note_action(&target->report.notes, err,
                              "the job must pass segment_size=%" PRIu64 " to Paddle's stage 3",
                              job->segment_elements));
    if (job->strategy == RS_V2 && rs_main_dtype(&metadata->model) == RS_F32)
        RS_TRY(rs_note_action(&target->report.notes, err,
                              "stock PaddleNLP runs v2 only with bf16 or fp16 weights: for it, "
                              "convert with --dtype bf16 or --strategy v1"));
    if (rs_model_omits_base(&metadata->model))
        return rs_note_action(&target->report.notes, err,
                              "only the adapters are sharded: the job must pass just them to "
                              "set_optimizer_grouped_parameters");
    bool omits_frozen = job->strategy == RS_V2 || metadata->layout.variant.omits_frozen;
    RS_EACH (shard, metadata->layout.shards) {
        if (!omits_frozen || !rs_model_is_trained(&metadata->model) || shard->is_buffer ||
            rs_param_is_trained(rs_shard_param(shard, &metadata->model)))
            continue;
        return rs_note_action(
            &target->report.notes, err,
            "only the trained tensors are sharded: the job must pass just them to "
            "set_optimizer_grouped_parameters, without '%s'",
            shard->name);
    }
    return RS_OK;
}

static rs_status advise_on_stages(rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_indices *layers = &metadata->layout.topology.stage_layers;
    rs_text starts = {.arena = metadata->arena};
    size_t item = 1;
    if (layers->count == 0 || !metadata->model.family)
        return RS_OK;
    for (size_t chunk = 0; chunk + 1 < layers->count; chunk++) {
        item += layers->items[chunk];
        rs_text_printf(&starts, ", %zu", item);
    }
    RS_TRY(rs_text_check(&starts, err));
    return rs_note_action(&target->report.notes, err,
                          "the job must pass seg_method=[0%s] to its PipelineLayer",
                          rs_text_string(&starts));
}

static rs_status advise_on_experts(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    if (!rs_paddle_resumes(target))
        RS_TRY(rs_note_action(&target->report.notes, err,
                              "from_pretrained does not look for moeNN files by itself: each rank "
                              "must pass its file's suffix as `variant`"));
    if (!metadata->model.family)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "the job needs %d data-parallel ranks, which number their experts %s; if "
                          "its model does otherwise, give --like with a plain checkpoint of it",
                          metadata->layout.topology.ep,
                          metadata->layout.variant.local_experts ? "from 0 each" : "globally");
}

static bool is_stage3(const rs_metadata *metadata) {
    const rs_topology *topology = &metadata->layout.topology;
    return rs_same(metadata->format, RS_PADDLE) && topology->sharding > 1 &&
           topology->strategy == RS_STAGE3;
}

/* The default optimizer decays by static name, and stage 3 renames the tensors that it slices. */
static rs_status advise_on_decay(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    if (is_stage3(target->source) == is_stage3(metadata) || metadata->run.weight_decay == 0)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "in stage 3 PaddleNLP's default optimizer does not decay sliced tensors: "
                          "to go on as before, give it an apply_decay_param_fun that %s",
                          is_stage3(metadata) ? "also takes their names, \"slice@...\""
                                              : "leaves out those that were sliced");
}

/* The Trainer keeps masters for 16-bit weights, and looks for their moments under other keys. */
static rs_status advise_on_masters(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_EACH (param, metadata->model.params)
        if (!rs_source_saved(target) && rs_param_is_trained(param) &&
            rs_param_master_slot(param) < 0)
            return rs_note_action(
                &target->report.notes, err,
                "give the job an optimizer without multi_precision, as the source has "
                "no master weights; or convert with --dtype fp32");
    return RS_OK;
}

static bool has_fused_buffers(const rs_metadata *metadata) {
    const rs_saved *saved = rs_same(metadata->format, RS_PADDLE) ? metadata->format_state : NULL;
    return saved && saved->hybrid->has_fused_buffers;
}

/* Paddle's loader keeps only the keys with a parameter's name, so it passes over a buffer's. */
static rs_status advise_on_fusion(rs_plan *target, rs_error *err) {
    const char *words =
        rs_json_string(rs_paddle_argument(&target->metadata, "sharding_parallel_config"));
    bool fuses = has_fused_buffers(target->source) || has_fused_buffers(target->reference) ||
                 (words && strstr(words, "enable_stage1_tensor_fusion"));
    if (!fuses || !rs_paddle_resumes(target) || target->metadata.layout.topology.strategy != RS_V1)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "take enable_stage1_tensor_fusion and enable_stage1_overlap out of the "
                          "job's sharding_parallel_config: with fused buffers, Paddle loads no "
                          "optimizer state, and reports nothing");
}

rs_status rs_hybrid_finish(rs_plan *target, bool is_sharded, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_flags flags;
    RS_TRY(rs_flags_begin(&flags, target, err));
    RS_TRY(add_sharding_flags(&flags, is_sharded, err));
    RS_TRY(rs_flags_finish(&flags, err));
    if (metadata->layout.topology.sharding > 1) {
        RS_TRY(advise_on_sharding(target, err));
        RS_TRY(advise_on_fusion(target, err));
    }
    if (metadata->layout.topology.ep > 1)
        RS_TRY(advise_on_experts(target, err));
    RS_TRY(advise_on_stages(target, err));
    RS_TRY(advise_on_masters(target, err));
    if (rs_paddle_resumes(target))
        return advise_on_decay(target, err);
    return rs_note(&target->report.notes, err,
                   "there is no optimizer state, so this starts a new run; it cannot resume one");
}
