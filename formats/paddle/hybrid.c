/* The `paddle` format: what PaddleNLP's Trainer saves without unified_checkpoint. */
#include "hybrid.h"

/* Beside weights in Hugging Face's files, an optimizer file is that format's attachment. */
static bool probe(const rs_source *source) {
    bool has_other_weights = rs_source_has(source, "model.safetensors") ||
                             rs_source_has(source, "model.safetensors.index.json");
    rs_rank_file kind;
    rs_rank rank;
    RS_EACH (name, source->names)
        if (rs_rank_file_parse(&kind, &rank, *name) &&
            (kind != RS_OPTIMIZER_FILE || !has_other_weights))
            return true;
    return rs_is_script_save(source);
}

static rs_status is_saved_over(bool *out, rs_source *source, rs_error *err) {
    static const char *const patterns[] = {"*model*.pdparams", "*.pdopt", NULL};
    return rs_paddle_is_saved_over(out, source, patterns, err);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_hybrid_reader r = {.source = source, .metadata = metadata, .scratch = scratch, .err = err};
    rs_saved *saved;
    rs_script_save *script = NULL;
    if (rs_is_script_save(source))
        RS_TRY(rs_script_save_read(&script, source, err));
    RS_TRY(rs_paddle_read_side_files(&saved, source, err));
    RS_NEW(saved->hybrid, 1, metadata->arena, err);
    saved->hybrid->script = script;
    r.job = saved->job;
    r.kept = saved->hybrid;
    if (rs_source_has(source, RS_LORA_CONFIG_NAME))
        RS_TRY(rs_source_json(&metadata->model.adapter_config, source, RS_LORA_CONFIG_NAME,
                              metadata->arena, err));
    RS_TRY(rs_hybrid_discover_ranks(&r));
    RS_TRY(rs_hybrid_read_weights(&r));
    saved->has_optimizer = r.has_optimizer && !r.takes_only_masters;
    if (saved->has_optimizer)
        RS_TRY(rs_judge_static_names(source, scratch, err));
    if (r.has_optimizer) {
        RS_TRY(rs_hybrid_read_optimizer(&r));
        RS_TRY(rs_hybrid_check_flat_ranges(&r));
        RS_TRY(rs_hybrid_check_swaps(&r));
    }
    RS_TRY(rs_entries_declare(&r));
    RS_TRY(rs_clip_read(&r));
    if (!script)
        RS_TRY(rs_paddle_check_complete(source, "optimizer.pdopt", err));
    return saved->has_optimizer ? rs_paddle_note_frozen(source, err) : RS_OK;
}

static rs_status read_hybrid(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

/* Refuses a topology that Paddle cannot run. */
static rs_status check_topology(const rs_topology *topology, rs_error *err) {
    bool is_stage1 = topology->sharding == 1 || topology->strategy <= RS_V2;
    const char *strategy = rs_strategy_names[topology->strategy];
    if (topology->vpp > 1 && topology->pp <= 2)
        return rs_fail(err, RS_EUSAGE, "Paddle runs virtual stages only with pp 3 or more");
    if (!is_stage1 && topology->pp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "Paddle cannot run %s in a pipeline; use --strategy v1 or v2", strategy);
    if (!is_stage1 && topology->strategy == RS_STAGE3 && topology->tp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "Paddle cannot run stage3 with tensor parallelism; use --strategy v1, v2 or "
                       "stage2");
    return RS_OK;
}

const rs_format rs_format_paddle = {
    .name = RS_PADDLE,
    .framework = RS_PADDLE,
    .parallelism = RS_HAS_ALL,
    .capabilities = RS_HOLDS_BARE_ADAPTERS | RS_KEYS_FOLLOW_TRAINING | RS_HOLDS_REDUCED_SLOTS |
                    RS_READS_ONE_FILE,
    .options = rs_hybrid_options,
    .options_size = sizeof(rs_paddle_options),
    .switches = rs_paddle_switches,
    .file_names =
        {
            [RS_FILE_LOG] = "vdl vdlrecords.*",
            [RS_FILE_OPTIMIZER] = "*.pdopt",
            [RS_FILE_WEIGHTS] = "model_state.*pdparams* model_state-[0-9]*-of-*.pdparams",
            [RS_FILE_TENSORS] = "*.pdparams *model_meta.json",
        },
    .saved_along =
        RS_TRAINER_FILES "config.json scaler.pdparams saved_signal_[0-9]* .checkpoint_done "
                         "adaptivenorm_clip_state*.pth",
    .set_runtime_name = rs_set_static_name,
    .probe = probe,
    .is_saved_over = is_saved_over,
    .read = read_hybrid,
    .is_job = rs_paddle_is_job,
    .read_job = rs_paddle_read_job,
    .check = check_topology,
    .plan_layout = rs_hybrid_plan_layout,
    .plan_files = rs_hybrid_plan_files,
};
