/* What to tell PaddleNLP so that its job has the layout that was written. */
#include "hybrid.h"

#include "layout/adapters.h"

static void add_sharding(rs_text *flags, const rs_topology *topology, bool is_sharded) {
    const char *stage =
        topology->strategy <= RS_V2 ? "stage1" : rs_strategy_names[topology->strategy];
    rs_text_printf(flags, " --sharding %s --sharding_parallel_degree %d", stage,
                   topology->sharding);
    if (topology->strategy == RS_V2)
        rs_text_printf(flags, " --sharding_parallel_config split_param --amp_master_grad true");
    if (topology->overlap)
        rs_text_printf(flags, " --pipeline_parallel_config enable_sharding_comm_overlap");
    else if (topology->strategy == RS_V2 && topology->bucket_bytes != RS_DEFAULT_BUCKET_BYTES &&
             topology->bucket_bytes % RS_MIB == 0)
        rs_text_printf(flags, " --sharding_comm_buffer_size_MB %" PRIu64,
                       topology->bucket_bytes / RS_MIB);
    rs_text_printf(flags, " --load_sharded_model %s", is_sharded ? "true" : "false");
    if (is_sharded)
        rs_text_printf(flags, " --save_sharded_model true");
}

void rs_paddle_add_model_flags(rs_text *flags, const rs_catalog *catalog) {
    const rs_variant *variant = &catalog->layout.variant;
    rs_dtype dtype = rs_main_dtype(&catalog->model);
    if (dtype == RS_BF16 || dtype == RS_F16)
        rs_text_printf(flags, " --%s true --fp16_opt_level O2", rs_dtype_name(dtype));
    if (variant->fuse_qkv)
        rs_text_printf(flags, " --fuse_attention_qkv true");
    if (variant->fuse_ffn)
        rs_text_printf(flags, " --fuse_attention_ffn true");
    if (variant->sequence_parallel && catalog->layout.topology.tp > 1)
        rs_text_printf(flags, " --sequence_parallel true");
}

/* Settings that PaddleNLP has no flag for. */
static rs_status note_custom_code(rs_catalog *catalog, rs_error *err) {
    const rs_topology *topology = &catalog->layout.topology;
    bool is_sharded = topology->sharding > 1;
    if (is_sharded && topology->strategy == RS_V2 && !topology->overlap &&
        topology->bucket_bytes % RS_MIB != 0)
        RS_TRY(rs_note(catalog, err,
                       "buckets close at %" PRIu64
                       " bytes, but PaddleNLP's flag takes whole MiB only",
                       topology->bucket_bytes));
    if (is_sharded && topology->strategy == RS_STAGE3 &&
        topology->segment_elements != RS_DEFAULT_SEGMENT)
        RS_TRY(rs_note(catalog, err,
                       "the job must pass segment_size=%" PRIu64 " to Paddle's stage 3",
                       topology->segment_elements));
    if (is_sharded && topology->strategy == RS_V2 && rs_main_dtype(&catalog->model) == RS_F32)
        RS_TRY(rs_note(catalog, err, "stock PaddleNLP runs v2 only with bf16 or fp16 weights"));
    if (topology->ep > 1 && catalog->model.family)
        RS_TRY(rs_note(catalog, err,
                       "the job needs %d data-parallel ranks, which number their experts %s; if "
                       "its model does otherwise, give --like with a plain checkpoint of it",
                       topology->ep,
                       catalog->layout.variant.local_experts ? "from 0 each" : "globally"));
    if (topology->stage_layers.count == 0 || !catalog->model.family)
        return RS_OK;
    rs_text starts = {.arena = catalog->arena};
    size_t item = 1;
    for (size_t chunk = 0; chunk + 1 < topology->stage_layers.count; chunk++) {
        item += topology->stage_layers.items[chunk];
        rs_text_printf(&starts, ", %zu", item);
    }
    RS_TRY(rs_text_check(&starts, err));
    return rs_note(catalog, err, "the job must pass seg_method=[0%s] to its PipelineLayer",
                   rs_text_string(&starts));
}

static rs_status note_training_changes(rs_target *target, rs_error *err) {
    const rs_topology *from = &target->source->layout.topology;
    const rs_topology *to = &target->catalog.layout.topology;
    bool was_stage3 = from->sharding > 1 && from->strategy == RS_STAGE3;
    bool is_stage3 = to->sharding > 1 && to->strategy == RS_STAGE3;
    if (was_stage3 != is_stage3)
        RS_TRY(rs_note(&target->catalog, err,
                       "in stage 3 PaddleNLP's default optimizer does not decay sliced tensors, so "
                       "training with weight decay differs from here on"));
    if (from->sharding == to->sharding && from->dp == to->dp && from->ep == to->ep)
        return RS_OK;
    return rs_note(&target->catalog, err,
                   "keep the global batch (per-device batch x accumulation x dp x sharding) as it "
                   "was: PaddleNLP derives its place in the data from it");
}

rs_status rs_hybrid_resume_flags(rs_target *target, bool is_sharded, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_topology *topology = &catalog->layout.topology;
    bool is_trained = rs_model_is_trained(&catalog->model);
    rs_text *flags = &target->resume_with;
    const char *start =
        rs_model_omits_base(&catalog->model) ? "--lora_path" : "--model_name_or_path";
    rs_text_printf(flags, "%s ", is_trained ? "--resume_from_checkpoint" : start);
    rs_text_shell_word(flags, catalog->path);
    if (!is_trained) /* or the pretraining script takes only the config, and random weights */
        rs_text_printf(flags, " --continue_training true");
    rs_text_printf(flags, " --tensor_parallel_degree %d --pipeline_parallel_degree %d",
                   topology->tp, topology->pp);
    if (topology->vpp > 1)
        rs_text_printf(flags, " --virtual_pp_degree %d", topology->vpp);
    if (topology->ep > 1)
        rs_text_printf(flags, " --use_expert_parallel true");
    if (topology->sharding > 1)
        add_sharding(flags, topology, is_sharded);
    rs_paddle_add_model_flags(flags, catalog);
    rs_text_printf(flags, " --unified_checkpoint false");
    RS_TRY(note_custom_code(catalog, err));
    if (is_trained)
        return note_training_changes(target, err);
    if (topology->ep > 1)
        RS_TRY(rs_note(catalog, err,
                       "from_pretrained does not look for moeNN files by itself: each rank must "
                       "pass its file's suffix as `variant`"));
    return rs_note(catalog, err,
                   "there is no optimizer state, so this starts a new run; it cannot resume one");
}
